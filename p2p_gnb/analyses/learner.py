"""An analysis that fits a predictor.

A learner says only how to fit one. Testing it, cross-validating it and comparing it with training
alone are the same for all, on views of the cohort.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

from p2p_gnb.analyses import tested
from p2p_gnb.analyses.contract import TABLE, Analysis, Cohort, Result
from p2p_gnb.analyses.tested import Tested
from p2p_gnb.errors import FederationError, RunLost
from p2p_gnb.evaluation import joining, predictor
from p2p_gnb.evaluation.joining import Gain
from p2p_gnb.evaluation.predictor import MODEL, Parameters, Predictor, read_threshold
from p2p_gnb.evaluation.yardstick import Yardstick, yardstick_for
from p2p_gnb.events import Topic
from p2p_gnb.federation.element import Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Section
from p2p_gnb.stats.release import Release, Side

_TESTS_BUDGET = 0.25  # of the fit's, so a fifth of the whole


class Fit(NamedTuple):
    """Only the final model's `cautions` and `sections` are used, so let them be generators.

    Its `table` is the text of `table.csv`. Its `findings` go ahead of the test's figures.
    """

    model: Predictor
    rows: float
    cautions: Iterable[str] = ()
    sections: Iterable[Section] = ()
    converged: bool = True
    cut_short: RunLost | None = None  # if so, the model is the best so far, and says that it is
    table: bytes = b""
    findings: Iterable[Section] = ()


@dataclass(frozen=True)
class Learner(Analysis):
    explains = True
    if_unconverged: ClassVar[str] = "training had not converged"
    more_outcomes: ClassVar[int] = 0  # in its schema's `outcomes`, to explain with the label

    threshold: float | None = field(default=None, kw_only=True)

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

    def refit(self, cohort: Cohort) -> Fit:
        """Fit on a fold's training rows, or on this site's alone: only the predictions count."""
        return self.fit(cohort)

    @staticmethod
    @abstractmethod
    def load(schema: Schema, stored: Parameters) -> Predictor:
        """Rebuild a predictor from its model file."""

    def judged_by(self) -> type[Yardstick]:
        """As its predictors are."""
        return yardstick_for(self.schema)

    def releases(self) -> list[Release]:
        fitting = [release._replace(side=Side.TRAINING) for release in self.fit_releases()]
        budget = _TESTS_BUDGET * sum(release.budget for release in fitting)
        return [*fitting, tested.release(self.judged_by(), self.schema, budget, Side.TEST)]

    def run(self, cohort: Cohort) -> "Trained":
        fit = self.with_threshold(self.fit(cohort))
        if fit.cut_short:
            cohort.keep(MODEL, predictor.dump(fit.model))
            text = "the model is unfinished: it is the best point that the rounds had reached"
            cohort.tell(Topic.MODEL, text)
            raise fit.cut_short
        for caution in fit.cautions:
            cohort.warn(caution)
        cohort.keep(MODEL, predictor.dump(fit.model))
        if fit.table:
            cohort.keep(TABLE, fit.table)
        cohort.tell(Topic.MODEL, "wrote the model")

        folds = self.fit_folds(cohort)
        if short := sum(not fold.converged for fold in folds):
            which = f"{short} of the {len(folds)} folds" if folds[1:] else "the model under test"
            cohort.warn(f"for {which}, {self.if_unconverged}")
        result = tested.run(cohort, fit.model, [fold.model for fold in folds])
        if len(folds) == 1:  # beside the test's figures stand the rows of the model under test
            fit = fit._replace(rows=folds[0].rows)
        return Trained(self, fit, result, cohort.alone())

    def with_threshold(self, fit: Fit) -> Fit:
        return fit._replace(model=fit.model.with_threshold(self.threshold))

    def fit_folds(self, cohort: Cohort) -> list[Fit]:
        """For each fold, a model that has not seen it."""
        fits = []
        for fold in range(cohort.folds):
            fits.append(self.with_threshold(self.refit(rest := cohort.without(fold))))
            rest.progress("training", 1)
            if error := fits[-1].cut_short:
                raise error
        return fits


class Trained(Result):
    """A tested predictor, with how it was fitted and whether this site gained by joining."""

    def __init__(self, learner: Learner, fit: Fit, result: Tested, alone: Cohort) -> None:
        self.tested, self._learner, self._fit, self._alone = result, learner, fit, alone

    def files(self) -> dict[str, bytes]:
        return self.tested.files()

    def local_files(self) -> dict[str, bytes]:
        return self.tested.local_files()

    @cached_property
    def _gain(self) -> Gain | None:
        """Over the model that this site's own rows would have given."""
        learner, alone = self._learner, self._alone
        if alone.sites or not self.tested.local_metrics["rows"]:
            return None
        try:
            fits = learner.fit_folds(alone) or [learner.with_threshold(learner.refit(alone))]
        except FederationError:  # too few rows
            alone.progress("training", 1)
            return None
        return self.tested.against([fit.model for fit in fits])

    @property
    def _is_only_a_table(self) -> bool:
        return self._learner.infers and not self.tested.metrics["rows"]

    def sections(self) -> Iterator[Section]:
        result, alone = self.tested, self._alone
        yield from self._fit.findings
        if self._is_only_a_table:
            return
        yield from result.shared_sections(self._fit.rows, self._fit.sections)
        if alone.sites and result.local_metrics["rows"]:
            yield from result.yardstick.own(result.local_metrics, joining.HELD_OUT)
        else:
            yield from joining.sections(self._gain, alone.has_repeats)

    def figures(self) -> dict[str, str]:
        return {} if self._is_only_a_table else self.tested.figures()

    def local_figures(self) -> dict[str, str]:
        if self._is_only_a_table:
            return {}
        if self._alone.sites:
            return self.tested.local_figures()
        gain, yardstick = self._gain, self.tested.yardstick
        return {
            f"{yardstick.headline} alone": yardstick.main_figure(gain.alone if gain else None),
            "together": yardstick.main_figure(self.tested.local_metrics),
            "verdict": joining.in_a_word(gain),
        }
