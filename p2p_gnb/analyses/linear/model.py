"""What every fitted regression has: a coefficient for each term, in the columns' own units."""

from functools import cached_property

import numpy as np

from p2p_gnb.analyses.linear.terms import Term, terms_in
from p2p_gnb.batch import Array, Floats
from p2p_gnb.evaluation.predictor import Parameters, Predictor
from p2p_gnb.federation.schema import Category, Column, Schema
from p2p_gnb.stats.linear.design import Design, terms_of

MOST_LOG = 600  # of a rate or a hazard, so that no exposure makes it overflow


class LinearModel(Predictor):
    """There is one of the `coefficients` for each term, and a `mean` and `sd` for each number.

    `unseen` names the categories that no training row had, as terms. They have no estimate.
    """

    exposure: str | None
    intercept: float
    coefficients: Floats
    mean: Floats
    sd: Floats
    unseen: list[str]

    @staticmethod
    def read(schema: Schema, stored: Parameters, exposure: str | None) -> tuple[Floats, ...]:
        """Return those three from a model file."""
        read, numbers = stored.numbers, len(schema.numeric)
        mean, sd = read("mean", numbers), read("sd", numbers, least=0)
        names = [term.name for term in terms_in(Design(schema, mean, sd), exposure)]
        if stored.plain("terms") != names:
            raise ValueError("terms does not match the schema")
        return read("coefficients", len(names)), mean, sd

    @staticmethod
    def read_unseen(schema: Schema, stored: Parameters) -> list[str]:
        unseen, terms = stored.plain("unseen") or [], terms_of(schema)
        if not isinstance(unseen, list) or any(name not in terms for name in unseen):
            raise ValueError("unseen does not match the schema")
        return unseen

    def has_seen(self, feature: Column, category: Category) -> bool:
        return f"{feature.name}={category.name}" not in self.unseen

    def lacks(self, values: Floats) -> Array:
        lacking = super().lacks(values)
        for place in self.schema.categorical if self.unseen else ():
            feature = self.schema.features[place]
            is_unseen = [not self.has_seen(feature, category) for category in feature.categories]
            lacking |= np.isin(values[place], np.flatnonzero(is_unseen))
        return lacking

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
