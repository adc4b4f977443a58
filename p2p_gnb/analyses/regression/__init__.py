"""Unpenalised linear, logistic and Poisson regression, with standard errors, as in R's `glm`.

`families.py` has the three likelihoods, and `analyses/linear/` the engine that fits them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import options, outcomes
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.linear.analysis import EffectsModel
from p2p_gnb.analyses.linear.fitting import Account, RegressionFit
from p2p_gnb.analyses.linear.glm import GLM
from p2p_gnb.analyses.linear.model import MAX_LOG_RATE, Family, LinearModel
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.regression.families import BINOMIAL, FAMILIES, GAUSSIAN
from p2p_gnb.batch import Floats
from p2p_gnb.config.element import Element, Fields
from p2p_gnb.config.schema import Column, Floor, Schema
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.predictor import (
    NO_DERIVED_TERMS,
    Equivalent,
    Parameters,
    Rate,
    ScoreSums,
    Sum,
    fills_of,
    linear_sum,
)
from p2p_gnb.util.text import quoted


@dataclass(frozen=True)
class Regression(EffectsModel):
    """The `regression` analysis: a generalised linear model of the rows with no missing value.

    An `exposure` column is read along with the features, but is an offset and gets no coefficient.
    """

    kind = "regression"
    title = "Regression"

    family: str | None = options.choice(None, FAMILIES)  # `parse` fills in the default
    exposure: str | None = None

    @staticmethod
    def load(schema: Schema, stored: Parameters) -> "RegressionModel":
        return RegressionModel.from_parameters(schema, stored)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        family = entry.get("family") if entry else None
        if family:
            return [FAMILIES[family.choice(FAMILIES)].outcome]
        return [outcomes.EVENT, outcomes.NUMBER]

    @classmethod
    def keys(cls) -> list[str]:
        return [*super().keys(), "fixed", "random", "firth"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        analysis = super().read(entry)
        is_count = analysis.family_type.is_count
        schema = analysis.schema
        if "exposure" in entry.fields:
            exposure = _read_exposure(entry, analysis)
            features = [c for c in entry.schema.columns if c == exposure or c in schema.features]
            schema = schema._replace(features=tuple(features))
            analysis = replace(analysis, exposure=exposure.name)
        schema = _with_row_rules(schema, is_count, analysis.exposure)
        return replace(analysis, schema=schema).with_common_keys(entry)

    @classmethod
    def parse(cls, fields: Fields, schema: Schema) -> Self:
        analysis = super().parse(fields, schema)
        default = GAUSSIAN if schema.has_numeric_label else BINOMIAL
        return replace(analysis, family=analysis.family or default)

    @property
    def family_type(self) -> type[GLM]:
        return FAMILIES[str(self.family)]

    @property
    def offset(self) -> str | None:
        return self.exposure

    def build_model(self, family: Family, estimates: Floats) -> "RegressionModel":
        event = family.terms.schema.event
        return RegressionModel.from_fit(family, estimates, family=self.family, event=event)

    def conclude(
        self, cohort: Cohort, fit: RegressionFit, estimates: Floats, account: Account
    ) -> "RegressionModel":
        family = fit.family
        assert isinstance(family, GLM)
        statistics = family.fit_statistics(
            fit.inference.loss, fit.optimum.null_loss, fit.information.saturated, fit.n_parameters
        )
        statistics = {key: value for key, value in statistics.items() if fit.has_statistic(key)}
        if text := ", ".join(family.describe_fit(statistics)):
            account.notes.insert(0, f"{text[0].upper()}{text[1:]}.")
        return replace(self.build_model(family, estimates), fit_statistics=statistics)


@dataclass
class RegressionModel(LinearModel):
    """A fitted generalised linear model."""

    kind = Regression.kind

    family: str  # its key in `FAMILIES`
    event: int  # if the outcome has classes, the index of the one whose log-odds are modelled

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        """Rebuild a model from its stored `parameters`. Raise ValueError if they are damaged."""
        family = stored.text("family")
        if family not in FAMILIES:
            raise ValueError(f"its family, {quoted(family)}, is not one that this release has")
        classes = schema.class_names
        if len(classes) != FAMILIES[family].outcome.max_classes:
            raise ValueError("family does not suit the outcome")
        is_count = FAMILIES[family].is_count
        exposure = stored.plain("exposure")
        numeric = [schema.features[index].name for index in schema.numeric]
        if exposure is not None and (exposure not in numeric or not is_count):
            raise ValueError("exposure is not a numeric column of a Poisson model")
        if classes and stored.text("event") not in classes:
            raise ValueError("event is not one of the classes")
        if not stored.class_count(schema.strata).all():
            raise ValueError("class_count has a zero")
        event = classes.index(stored.text("event")) if classes else 1
        schema = _with_row_rules(schema, is_count, exposure)
        intercept = float(stored.numbers("intercept"))
        return cls._from_stored(schema, stored, intercept, family=family, event=event)

    def parameters(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"family": self.family}
        if self.exposure:
            stored["exposure"] = self.exposure
        if self.schema.class_names:
            stored["event"] = self.schema.class_names[self.event]
        return stored | super().parameters()

    def attributes(self) -> dict[str, Any]:
        attributes = self._sklearn_attributes(self.coefficients)
        if self.schema.class_names:
            attributes["class_count_"] = self.class_count
        return attributes

    def _sklearn_attributes(self, coefficients: Floats) -> dict[str, Any]:
        if not self.schema.class_names:
            return {"coef_": coefficients.copy(), "intercept_": self.intercept}
        sign = 1 if self.event else -1  # scikit-learn gives the log-odds of the second class
        return {"coef_": sign * coefficients[None], "intercept_": np.array([sign * self.intercept])}

    def equivalent(self) -> Equivalent | None:
        estimator = FAMILIES[self.family].estimator
        if not estimator:
            return None
        difference = NO_DERIVED_TERMS if self.expansion.derived else ""
        if self.exposure:
            difference = (
                f"predicts the count for one unit of {quoted(self.exposure)}, whatever a row's "
                "value of it"
            )
        attributes = self._sklearn_attributes(self._weights[:-1])
        return Equivalent(f"sklearn.linear_model.{estimator}", attributes, difference)

    @cached_property
    def _centred_weights(self) -> Floats:
        """The weights, with the intercept moved to suit inputs that are centred on their means."""
        weights = self._weights.copy()
        weights[-1] += weights[self._design.starts[self._design.schema.numeric]] @ self.mean
        return weights

    @cached_property
    def _rate(self) -> Rate | None:
        """How a count model turns its linear predictor into a count; None for any other model."""
        for index, mean in zip(self.schema.numeric, self.mean, strict=False):
            if self.schema.features[index].name == self.exposure:
                return Rate(MAX_LOG_RATE, index, mean)
        return Rate(MAX_LOG_RATE) if FAMILIES[self.family].is_count else None

    @property
    def _score_row(self) -> int:
        """The index in `scores` that holds the prediction: the event's class, or else 0."""
        return self.event if self.schema.class_names else 0

    def scores(self, values: Floats) -> Floats:
        family = FAMILIES[self.family]
        scores = np.zeros((self.schema.strata, values.shape[1]))
        for rows, inputs in self._design.slices(self._expanded(values)):
            scores[self._score_row, rows] = family.predicted(self._centred_weights @ inputs)
        rate = self._rate
        if rate is None:
            return scores
        counts = np.exp(np.minimum(scores, MAX_LOG_RATE))
        if rate.exposure is not None:
            counts *= np.nan_to_num(values[rate.exposure], nan=rate.mean)
        return counts

    def sums(self) -> ScoreSums:
        if not FAMILIES[self.family].estimator:
            raise InputError(
                f"a {self.family} regression cannot be exported",
                "score rows with `p2p-gnb predict`",
            )
        class_sums = [Sum(0.0)] * self.schema.strata
        class_sums[self._score_row] = linear_sum(
            self._design, self._centred_weights, self.expansion
        )
        return ScoreSums(class_sums, self._rate, fills_of(self.schema, self._expanded))


def _with_row_rules(schema: Schema, is_count: bool, exposure: str | None) -> Schema:
    """Restrict a schema to complete rows, and refuse negative counts and exposures of 0 or less."""
    floors = []
    if schema.label and is_count:
        floors.append(Floor(schema.label.name, "a count"))
    if exposure:
        floors.append(Floor(exposure, "an exposure", strict=True))
    return schema.on_complete_rows()._replace(floors=tuple(floors))


def _read_exposure(entry: Entry, analysis: Regression) -> Column:
    column = entry.column("exposure")
    element = entry.fields["exposure"]
    schema = analysis.schema
    name = quoted(column.name)
    if not analysis.family_type.is_count:
        raise element.error(
            "only a Poisson regression can have an `exposure`",
            "add `family: poisson`, or remove `exposure`",
        )
    if column.categories or column == schema.label:
        raise element.error(
            f"the exposure must be a numeric column other than the outcome, which {name} is not",
            "name the time that each row was at risk, or the size of its population",
        )
    if column in schema.features and ("features" in entry.fields or len(schema.features) == 1):
        problem = f"{name} cannot be both the exposure and a feature"
        raise element.error(problem, "list `features` that do not include it")
    return column
