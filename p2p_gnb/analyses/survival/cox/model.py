"""A fitted Cox model, in the columns' own units. It has no baseline: those stay at the sites."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses.linear.model import MOST_LOG, LinearModel
from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.analyses.outcomes.time_to_event import with_rules
from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.predictor import Parameters
from p2p_gnb.evaluation.sums import Rate, Sums, linear
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.summary import Summary

_TESTS = "proportional_hazards"


@dataclass
class CoxModel(LinearModel):
    """A hazard is relative to that of someone with the numbers' means and the references."""

    kind = "cox"
    exposure, intercept = None, 0.0

    schema: Schema
    coefficients: Floats
    mean: Floats
    sd: Floats
    unseen: list[str]
    class_count: Floats
    figures: dict[str, float] = field(default_factory=dict)
    proportional: list[ChiSquare] = field(default_factory=list)

    @classmethod
    def of(cls, terms: Terms, summary: Summary, estimates: Floats) -> Self:
        """`estimates` are by input."""
        coefficients = estimates[[term.place for term in terms.each]]
        sd = np.sqrt(summary.overall_variance)
        return cls(terms.schema, coefficients, summary.overall_mean, sd, terms.unseen, summary.rows)

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        if len(schema.class_names) != 2 or [c.categories for c in schema.outcomes] != [()]:
            raise ValueError("the schema does not have an event and a time")
        if stored.text("event") != schema.class_names[schema.event]:
            raise ValueError("event does not match the schema")
        coefficients, mean, sd = cls.read(schema, stored, None)
        unseen = cls.read_unseen(schema, stored)
        fitted = coefficients, mean, sd, unseen, stored.class_count(2), stored.named_numbers("fit")
        tests = stored.numbers(_TESTS, len(schema.features) + 1, 3, least=0).tolist()
        return cls(with_rules(schema), *fitted, [*map(ChiSquare._make, tests)])

    def parameters(self) -> dict[str, Any]:
        return {
            "event": self.schema.class_names[self.schema.event],
            "class_count": self.class_count.tolist(),
            "terms": self.terms,
            **({"unseen": self.unseen} if self.unseen else {}),
            "coefficients": self.coefficients.tolist(),
            "mean": self.mean.tolist(),
            "sd": self.sd.tolist(),
            "fit": self.figures,
            _TESTS: [*map(list, self.proportional)],
        }

    def attributes(self) -> dict[str, Any]:
        return {"coef_": self.coefficients.copy()}

    def scores(self, values: Floats) -> Floats:
        return np.exp(np.minimum(self.ranking(values)[None], MOST_LOG))

    def ranking(self, values: Floats) -> Floats:
        """Return each row's log relative hazard, which keeps its order however large it is.

        It goes a feature at a time: a product of matrices may round like rows unlike.
        """
        schema, starts, logs = self.schema, self._design.starts, np.zeros(values.shape[1])
        for place, mean in zip(schema.numeric, self.mean, strict=True):
            logs += self._weights[starts[place]] * np.nan_to_num(values[place] - mean)
        for place in schema.categorical:
            codes = np.nan_to_num(values[place], nan=schema.features[place].reference_place)
            logs += self._weights[starts[place] + codes.astype(np.intp)]
        return logs

    def sums(self) -> Sums:
        return Sums([linear(self._design, self._weights)], Rate(MOST_LOG))
