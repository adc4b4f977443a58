"""A fitted regression, in the columns' own units."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses.linear.model import MOST_LOG, LinearModel
from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.analyses.regression.families import FAMILIES, POISSON
from p2p_gnb.batch import Floats
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.predictor import Equivalent, Parameters
from p2p_gnb.evaluation.sums import Rate, Sum, Sums, linear
from p2p_gnb.federation.schema import Floor, Schema
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import quoted


def with_rules(schema: Schema, family: str, exposure: str | None) -> Schema:
    """Return the schema on complete rows, and with the floors of a count and its exposure."""
    floors = [Floor(schema.label.name, "a count")] if schema.label and family == POISSON else []
    floors += [Floor(exposure, "an exposure", strict=True)] if exposure else []
    return schema.on_complete_rows()._replace(floors=(*floors,))


@dataclass
class RegressionModel(LinearModel):
    """`event` is the class whose log-odds it gives. Without any, `class_count` has one entry."""

    kind = "regression"

    schema: Schema
    family: str
    exposure: str | None
    event: int
    intercept: float
    coefficients: Floats
    mean: Floats
    sd: Floats
    unseen: list[str]
    class_count: Floats
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.class_prior = self.class_count / self.class_count.sum()

    @classmethod
    def of(cls, terms: Terms, family: str, summary: Summary, estimates: Floats) -> Self:
        schema, numbers = terms.schema, slice(len(terms.schema.numeric))
        intercept, *others = estimates[[term.place for term in terms.each]].tolist()
        mean, sd = summary.overall_mean[numbers], np.sqrt(summary.overall_variance[numbers])
        fitted = intercept, np.array(others), mean, sd, terms.unseen, summary.rows
        return cls(schema, family, terms.exposure, schema.event, *fitted)

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        read, family, classes = stored.numbers, stored.text("family"), schema.class_names
        if family not in FAMILIES or len(classes) != FAMILIES[family].outcome.most_classes:
            raise ValueError("family does not suit the outcome")
        exposure = stored.plain("exposure")
        numbers = [schema.features[place].name for place in schema.numeric]
        if exposure is not None and (exposure not in numbers or family != POISSON):
            raise ValueError("exposure is not a number of a Poisson model")
        if classes and stored.text("event") not in classes:
            raise ValueError("event is not one of the classes")
        if not (class_count := read("class_count", schema.strata, least=0)).all():
            raise ValueError("class_count has a zero")
        coefficients, mean, sd = cls.read(schema, stored, exposure)
        event = classes.index(stored.text("event")) if classes else 1
        unseen = cls.read_unseen(schema, stored)
        fitted = float(read("intercept")), coefficients, mean, sd, unseen, class_count
        schema = with_rules(schema, family, exposure)
        return cls(schema, family, exposure, event, *fitted, stored.named_numbers("fit"))

    def parameters(self) -> dict[str, Any]:
        classes = self.schema.class_names
        return {
            "family": self.family,
            **({"exposure": self.exposure} if self.exposure else {}),
            **({"event": classes[self.event]} if classes else {}),
            "class_count": self.class_count.tolist(),
            "terms": self.terms,
            **({"unseen": self.unseen} if self.unseen else {}),
            "intercept": self.intercept,
            "coefficients": self.coefficients.tolist(),
            "mean": self.mean.tolist(),
            "sd": self.sd.tolist(),
            "fit": self.figures,
        }

    def attributes(self) -> dict[str, Any]:
        fitted = self._as_in_scikit_learn(self.coefficients)
        return fitted | ({"class_count_": self.class_count} if self.schema.class_names else {})

    def _as_in_scikit_learn(self, coefficients: Floats) -> dict[str, Any]:
        if not self.schema.class_names:
            return {"coef_": coefficients.copy(), "intercept_": self.intercept}
        sign = 1 if self.event else -1  # it gives the log-odds of the second class
        return {"coef_": sign * coefficients[None], "intercept_": np.array([sign * self.intercept])}

    def equivalent(self) -> Equivalent | None:
        if not (estimator := FAMILIES[self.family].estimator):
            return None
        path, unlike = f"sklearn.linear_model.{estimator}", ""
        if self.exposure:
            unlike = f"predicts the count for one unit of {quoted(self.exposure)}, whatever it is"
        return Equivalent(path, self._as_in_scikit_learn(self._weights[:-1]), unlike)

    @cached_property
    def _centred(self) -> Floats:
        """The weights for the design's inputs, which are measured from their means."""
        weights = self._weights.copy()
        weights[-1] += weights[self._design.starts[self.schema.numeric]] @ self.mean
        return weights

    @cached_property
    def _rate(self) -> Rate | None:
        for place, mean in zip(self.schema.numeric, self.mean, strict=True):
            if self.schema.features[place].name == self.exposure:
                return Rate(MOST_LOG, place, mean)
        return Rate(MOST_LOG) if self.family == POISSON else None

    @property
    def _scored(self) -> int:
        """The one row of `scores` that is not zero."""
        return self.event if self.schema.class_names else 0

    def scores(self, values: Floats) -> Floats:
        scores = np.zeros((self.schema.strata, values.shape[1]))
        for rows, inputs in self._design.slices(values):
            scores[self._scored, rows] = FAMILIES[self.family].log_odds(self._centred @ inputs)
        if not (rate := self._rate):
            return scores
        rates = np.exp(np.minimum(scores, rate.most_log))
        if rate.exposure is not None:
            rates *= np.nan_to_num(values[rate.exposure], nan=rate.mean)
        return rates

    def sums(self) -> Sums:
        if not FAMILIES[self.family].estimator:
            raise InputError(f"a {self.family} regression cannot be exported", "use `predict`")
        each = [Sum(0.0)] * self.schema.strata
        each[self._scored] = linear(self._design, self._centred)
        return Sums(each, self._rate)
