"""What every fitted regression has: a coefficient for each term, in the columns' own units."""

from functools import cached_property

import numpy as np

from p2p_gnb.analyses.linear.terms import Term, terms_in
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.predictor import Parameters, Predictor
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear.design import Design

MOST_LOG = 600  # of a rate or a hazard, so that no exposure makes it overflow


class LinearModel(Predictor):
    """There is one of the `coefficients` for each term, and a `mean` and `sd` for each number."""

    exposure: str | None
    intercept: float
    coefficients: Floats
    mean: Floats
    sd: Floats

    @staticmethod
    def read(schema: Schema, stored: Parameters, exposure: str | None) -> tuple[Floats, ...]:
        """Return those three from a model file."""
        read, numbers = stored.numbers, len(schema.numeric)
        mean, sd = read("mean", numbers), read("sd", numbers, least=0)
        names = [term.name for term in terms_in(Design(schema, mean, sd), exposure)]
        if stored.plain("terms") != names:
            raise ValueError("terms does not match the schema")
        return read("coefficients", len(names)), mean, sd

    @cached_property
    def _design(self) -> Design:
        return Design(self.schema, self.mean, np.ones(len(self.mean)))

    @cached_property
    def _terms(self) -> list[Term]:
        return terms_in(self._design, self.exposure)

    @property
    def terms(self) -> list[str]:
        return [term.name for term in self._terms]

    @cached_property
    def _weights(self) -> Floats:
        """By input, with 0 for a reference or the exposure, and the intercept last."""
        weights = np.append(np.zeros(self._design.size - 1), self.intercept)
        weights[[term.place for term in self._terms]] = self.coefficients
        return weights

    def training_moments(self) -> tuple[Floats, Floats]:
        return self.mean, self.sd
