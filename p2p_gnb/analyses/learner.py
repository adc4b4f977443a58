"""An analysis that fits a predictor.

A learner says only how to fit one. Testing it, cross-validating it and comparing it with training
alone are the same for all, on views of the cohort.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

from p2p_gnb.analyses import outcomes, tested
from p2p_gnb.analyses.contract import TABLE, Analysis, Cohort
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.tested import Tested
from p2p_gnb.errors import FederationError, RunLost
from p2p_gnb.evaluation import predictor
from p2p_gnb.evaluation.predictor import MODEL, Parameters, Predictor, read_threshold
from p2p_gnb.events import Topic
from p2p_gnb.federation.element import Element, Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Section
from p2p_gnb.stats.release import Release, Side

_TESTS_BUDGET = 0.25  # of the fit's, so a fifth of the whole


class Fit(NamedTuple):
    """Only the final model's `warnings` and `sections` are used, so let them be generators.

    Its `table` is the text of `table.csv`. Its `findings` go ahead of the test's figures. `learnt`
    is whatever `refit` may use again, such as the curvature.
    """

    model: Predictor
    rows: float
    warnings: Iterable[str] = ()
    sections: Iterable[Section] = ()
    converged: bool = True
    cut_short: RunLost | None = None  # if so, the model is the best so far, and says that it is
    table: bytes = b""
    findings: Sequence[Section] = ()
    learnt: Any = None


@dataclass(frozen=True)
class Learner(Analysis):
    if_unconverged: ClassVar[str] = "training had not converged"

    threshold: float | None = field(default=None, kw_only=True)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        return [outcomes.CLASSES]

    @classmethod
    def parse(cls, fields: Fields, schema: Schema) -> Self:
        threshold = read_threshold(fields.get("threshold"), schema)
        return replace(cls.parse_own(fields, schema), threshold=threshold)

    @classmethod
    def parse_own(cls, fields: Fields, schema: Schema) -> Self:
        """Read the keys that are this kind's alone."""
        return cls(schema)

    @abstractmethod
    def fit_releases(self) -> list[Release]:
        """The sums of one fit, over its training rows."""

    @abstractmethod
    def fit(self, cohort: Cohort) -> Fit: ...

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit on each view of the cohort: without a fold, or at this site alone.

        Only the predictions count, and they must owe nothing to the outcomes of other rows.
        """
        fits = []
        for view in views:
            fits.append(self.fit(view))
            if cohort.folds:
                view.progress("training", 1)
            if error := fits[-1].cut_short:
                raise error
        return fits

    @staticmethod
    @abstractmethod
    def load(schema: Schema, stored: Parameters) -> Predictor:
        """Rebuild a predictor from its model file."""

    def releases(self) -> list[Release]:
        fitting = [release._replace(side=Side.TRAINING) for release in self.fit_releases()]
        budget = _TESTS_BUDGET * sum(release.budget for release in fitting)
        return [*fitting, tested.release(self.schema, budget, Side.TEST)]

    def run(self, cohort: Cohort) -> Tested:
        fit = self.fit(cohort)
        model = self._models(cohort, [fit])[0]
        if fit.cut_short:
            cohort.keep(MODEL, predictor.dump(model))
            text = "the model is unfinished: it is the best point that the rounds had reached"
            cohort.tell(Topic.MODEL, text)
            raise fit.cut_short
        for warning in fit.warnings:
            cohort.warn(warning)
        cohort.keep(MODEL, predictor.dump(model))
        if fit.table:
            cohort.keep(TABLE, fit.table)
        cohort.tell(Topic.MODEL, "wrote the model")

        folds = self.refit(cohort, _folds(cohort), fit) if cohort.folds else []
        if short := sum(not fold.converged for fold in folds):
            which = f"{short} of the {len(folds)} folds" if folds[1:] else "the model under test"
            cohort.warn(f"for {which}, {self.if_unconverged}")
        # A table of effects is not there to predict, so it gets no advice on how to.
        result = tested.run(cohort, model, self._models(cohort, folds), warns=not self.infers)
        return replace(
            result,
            training_rows=folds[0].rows if len(folds) == 1 else fit.rows,  # of the model under test
            findings=fit.findings,
            training=fit.sections,
            fit_alone=partial(self._alone, cohort.alone(), fit) if cohort.compares_alone else None,
        )

    def _alone(self, alone: Cohort, final: Fit) -> list[Predictor]:
        try:
            return self._models(alone, self.refit(alone, _folds(alone) or [alone], final))
        except FederationError:  # too few rows
            alone.progress("cross-validating" if alone.folds else "training", 1)
            return []

    def _models(self, cohort: Cohort, fits: Iterable[Fit]) -> list[Predictor]:
        models = (fit.model.without_categories(cohort.emptied) for fit in fits)
        return [model.with_threshold(self.threshold) for model in models]


def _folds(cohort: Cohort) -> list[Cohort]:
    return [cohort.without(fold) for fold in range(cohort.folds)]
