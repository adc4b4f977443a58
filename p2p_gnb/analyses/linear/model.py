"""What every fitted regression has: a coefficient for each term, in the columns' own units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.analyses.linear.terms import Term, terms_in
from p2p_gnb.batch import Array, Floats
from p2p_gnb.evaluation.predictor import Parameters, Predictor
from p2p_gnb.federation.schema import Category, Column, Schema
from p2p_gnb.stats.linear.design import Design, terms_of

MOST_LOG = 600  # of a rate or a hazard, so that no exposure makes it overflow


@dataclass
class LinearModel(Predictor):
    """There is one of the `coefficients` for each term, and a `mean` and `sd` for each number.

    `unseen` names the categories that no training row had, as terms. They have no estimate.
    Without classes, `class_count` has one entry. `figures` are those of the fit.
    """

    schema: Schema
    exposure: str | None
    intercept: float
    coefficients: Floats
    mean: Floats
    sd: Floats
    unseen: list[str]
    class_count: Floats
    figures: dict[str, float]

    def __post_init__(self) -> None:
        self.class_prior = self.class_count / self.class_count.sum()

    @classmethod
    def of(cls, family: Family, estimates: Floats, /, **more: Any) -> Self:
        """`estimates` are by input, and `more` are a subclass's own fields."""
        terms, summary = family.terms, family.summary
        numbers = slice(len(terms.schema.numeric))
        intercept = float(estimates[-1]) if family.has_intercept else 0.0
        slopes = estimates[[term.place for term in terms.each if term.feature]]
        mean, sd = summary.overall_mean[numbers], np.sqrt(summary.overall_variance[numbers])
        fitted = intercept, slopes, mean, sd, terms.unseen, summary.rows
        return cls(terms.schema, terms.exposure, *fitted, {}, **more)

    @classmethod
    def read(cls, schema: Schema, stored: Parameters, intercept: float, **more: Any) -> Self:
        read, numbers, exposure = stored.numbers, len(schema.numeric), stored.plain("exposure")
        mean, sd = read("mean", numbers), read("sd", numbers, least=0)
        names = [term.name for term in terms_in(Design(schema, mean, sd), exposure)]
        if stored.plain("terms") != names:
            raise ValueError("terms does not match the schema")
        unseen, known = stored.plain("unseen") or [], terms_of(schema)
        if not isinstance(unseen, list) or any(name not in known for name in unseen):
            raise ValueError("unseen does not match the schema")
        fitted = (
            read("coefficients", len(names)),
            mean,
            sd,
            unseen,
            stored.class_count(schema.strata),
        )
        return cls(schema, exposure, intercept, *fitted, stored.named_numbers("fit"), **more)

    def parameters(self) -> dict[str, Any]:
        """Their order is part of a model's digest."""
        return {
            "class_count": self.class_count.tolist(),
            "terms": self.terms,
            **({"unseen": self.unseen} if self.unseen else {}),
            **({} if self.schema.outcomes else {"intercept": self.intercept}),
            "coefficients": self.coefficients.tolist(),
            "mean": self.mean.tolist(),
            "sd": self.sd.tolist(),
            "fit": self.figures,
        }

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
