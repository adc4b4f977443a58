"""A fitted Cox model, in the columns' own units. It has no baseline: those stay at the sites."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses.linear.terms import Term, Terms, terms_in
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.analyses.survival.cox.pairs import Hazards
from p2p_gnb.analyses.survival.cox.yardstick import OfHazards
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.predictor import Parameters
from p2p_gnb.evaluation.sums import Rate, Sums, linear
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.summary import Summary

_MOST_LOG = 600
_TESTS = "proportional_hazards"


@dataclass
class CoxModel(Hazards):
    """There is one of the `coefficients` for each term, and a `mean` and `sd` for each number.

    A hazard is relative to that of someone with those means and the reference categories.
    """

    kind, judged_by = "cox", OfHazards

    schema: Schema
    coefficients: Floats
    mean: Floats
    sd: Floats
    class_count: Floats
    figures: dict[str, float] = field(default_factory=dict)
    proportional: list[ChiSquare] = field(default_factory=list)

    @classmethod
    def of(cls, terms: Terms, summary: Summary, estimates: Floats) -> Self:
        """`estimates` are by input."""
        coefficients, sd = (
            estimates[[t.place for t in terms.each]],
            np.sqrt(summary.overall_variance),
        )
        return cls(terms.schema, coefficients, summary.overall_mean, sd, summary.rows)

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        read, numbers = stored.numbers, len(schema.numeric)
        if len(schema.class_names) != 2 or schema.outcomes[0].categories:
            raise ValueError("the schema does not have an event and a time")
        if stored.text("event") != schema.class_names[schema.event]:
            raise ValueError("event does not match the schema")
        mean, sd = read("mean", numbers), read("sd", numbers, least=0)
        names = [term.name for term in terms_in(Design(schema, mean, sd), None)]
        if stored.plain("terms") != names:
            raise ValueError("terms does not match the schema")
        fitted = read("coefficients", len(names)), mean, sd, stored.class_count(2)
        tests = map(ChiSquare._make, read(_TESTS, len(schema.features) + 1, 3, least=0).tolist())
        return cls(outcome.with_rules(schema), *fitted, stored.named_numbers("fit"), [*tests])

    def parameters(self) -> dict[str, Any]:
        return {
            "event": self.schema.class_names[self.schema.event],
            "class_count": self.class_count.tolist(),
            "terms": self.terms,
            "coefficients": self.coefficients.tolist(),
            "mean": self.mean.tolist(),
            "sd": self.sd.tolist(),
            "fit": self.figures,
            _TESTS: [*map(list, self.proportional)],
        }

    @cached_property
    def _design(self) -> Design:
        return Design(self.schema, self.mean, np.ones(len(self.mean)))

    @cached_property
    def _terms(self) -> list[Term]:
        return terms_in(self._design, None)

    @property
    def terms(self) -> list[str]:
        return [term.name for term in self._terms]

    @cached_property
    def _weights(self) -> Floats:
        """By input, with 0 for a reference and for the constant."""
        weights = np.zeros(self._design.size)
        weights[[term.place for term in self._terms]] = self.coefficients
        return weights

    def attributes(self) -> dict[str, Any]:
        return {"coef_": self.coefficients.copy()}

    def training_moments(self) -> tuple[Floats, Floats]:
        return self.mean, self.sd

    def scores(self, values: Floats) -> Floats:
        return np.exp(np.minimum(self.logs(values)[None], _MOST_LOG))

    def logs(self, values: Floats) -> Floats:
        """A feature at a time. A product of matrices may round like rows unlike, and break ties."""
        schema, starts, logs = self.schema, self._design.starts, np.zeros(values.shape[1])
        for place, mean in zip(schema.numeric, self.mean, strict=True):
            logs += self._weights[starts[place]] * np.nan_to_num(values[place] - mean)
        for place in schema.categorical:
            codes = np.nan_to_num(values[place], nan=schema.features[place].reference_place)
            logs += self._weights[starts[place] + codes.astype(np.intp)]
        return logs

    def sums(self) -> Sums:
        return Sums([linear(self._design, self._weights)], Rate(_MOST_LOG))
