"""An analysis that fits a predictor.

A learner says only how to fit one. Testing it, cross-validating it and comparing it with training
alone are the same for all, on views of the cohort.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

from p2p_gnb.analyses.contract import Analysis, Cohort, Result
from p2p_gnb.errors import FederationError, RunLost
from p2p_gnb.evaluation import brief, metrics, predictor, sections
from p2p_gnb.evaluation.counts import Confusion, Scores
from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.predictor import METRICS, MODEL, Parameters, Predictor
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.json_text import to_json
from p2p_gnb.sections import Section, figure
from p2p_gnb.stats.release import Release, Side

_TESTS = "test counts"
_TESTS_BUDGET = 0.25  # of the fit's, so a fifth of the whole


class Fit(NamedTuple):
    """Only the final model's `cautions` and `sections` are used, so let them be generators."""

    model: Predictor
    rows: float
    cautions: Iterable[str] = ()
    sections: Iterable[Section] = ()
    converged: bool = True
    cut_short: RunLost | None = None  # if so, the model is the best so far, and says that it is


class Learner(Analysis):
    explains = True

    @abstractmethod
    def fit_releases(self) -> list[Release]:
        """The sums of one fit, over its training rows."""

    @abstractmethod
    def fit(self, cohort: Cohort) -> Fit: ...

    @staticmethod
    @abstractmethod
    def load(schema: Schema, stored: Parameters) -> Predictor:
        """Rebuild a predictor from its model file."""

    def releases(self) -> list[Release]:
        fitting = [release._replace(side=Side.TRAINING) for release in self.fit_releases()]
        testing = Release(
            _TESTS,
            ("counts and histograms of the model's results on test rows",),
            Scores.size(len(self.schema.class_names)),
            budget=_TESTS_BUDGET * sum(release.budget for release in fitting),
            side=Side.TEST,
        )
        return [*fitting, testing]

    def run(self, cohort: Cohort) -> "Tested":
        fit = self.fit(cohort)
        if fit.cut_short:
            cohort.keep(MODEL, predictor.dump(fit.model))
            cohort.warn("the model is unfinished: it is the best point that the rounds had reached")
            raise fit.cut_short
        for caution in fit.cautions:
            cohort.warn(caution)
        cohort.keep(MODEL, predictor.dump(fit.model))
        cohort.tell(Topic.MODEL, "wrote the model")

        folds = self.fit_folds(cohort)
        if short := sum(not fold.converged for fold in folds):
            cohort.warn(f"for {short} of the {len(folds)} folds, training had not converged")
        scores = [Scores(fold.model) for fold in folds or [fit]]
        pooled = cohort.totals_by_fold(_TESTS, scores)
        cohort.tell(Topic.METRICS, "tested the model")
        found = metrics.of_folds(self.schema, pooled, cohort.guarantee)
        return Tested(self, fit, found, scores, cohort.alone())

    def fit_folds(self, cohort: Cohort) -> list[Fit]:
        """For each fold, a model that has not seen it."""
        fits = []
        for fold in range(cohort.folds):
            fits.append(self.fit(cohort.without(fold)))
            if error := fits[-1].cut_short:
                raise error
        return fits


class Tested(Result):
    """A predictor, with its metrics on all members' test rows and on this site's."""

    def __init__(
        self, learner: Learner, fit: Fit, pooled: Metrics, scores: list[Scores], alone: Cohort
    ) -> None:
        self.model, self.metrics = fit.model, pooled
        self._learner, self._fit, self._scores, self._alone = learner, fit, scores, alone

    @cached_property
    def local_metrics(self) -> Metrics:
        return metrics.of_folds(self.model.schema, self._alone.totals_by_fold(_TESTS, self._scores))

    def files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.metrics)}

    def local_files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.local_metrics)}

    @cached_property
    def _trained_alone(self) -> Metrics | None:
        """On this site's test rows, the metrics of the model that its own rows would have given."""
        if not self.local_metrics["rows"]:
            return None
        try:
            fits = self._learner.fit_folds(self._alone) or [self._learner.fit(self._alone)]
        except FederationError:  # too few rows
            return None
        folds = self._alone.totals_by_fold(_TESTS, [Confusion(fit.model) for fit in fits])
        return metrics.of_confusion(self.model.schema, reduce(add, folds)["confusion"])

    def sections(self) -> Iterator[Section]:
        yield from sections.quality(self.metrics, self._fit.rows)
        yield from self._fit.sections
        yield sections.comparison(self.local_metrics, self._trained_alone)
        yield brief.classification_report(self.metrics, withheld=bool(self.local_metrics["rows"]))
        if self._trained_alone:
            yield brief.comparison(self.local_metrics, self._trained_alone)

    def figures(self) -> dict[str, str]:
        return brief.main_figures(self.metrics)

    def local_figures(self) -> dict[str, str]:
        alone = self._trained_alone["accuracy"] if self._trained_alone else None
        return {"alone": figure(alone), "together": figure(self.local_metrics["accuracy"])}
