"""`Learner`, the base of every analysis that fits a predictive model, and the testing of a model.

A subclass says only how to fit its model to a cohort. Testing it, cross-validating it and comparing
it with a model of one site's rows are written once, here: each repeats that fit on a subset of the
rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

from p2p_gnb.analyses import outcomes
from p2p_gnb.analyses.contract import Analysis, Cohort, Result
from p2p_gnb.analyses.effects import EffectsSummary
from p2p_gnb.analyses.outcomes.base import ModelTest, Outcome
from p2p_gnb.config.element import Element, Fields
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import FederationError, RunLost
from p2p_gnb.evaluation import figures, predictor
from p2p_gnb.evaluation.figures import FigureSet, Gain
from p2p_gnb.evaluation.metrics import Metrics, without_intervals
from p2p_gnb.evaluation.predictor import METRICS, MODEL, Parameters, Predictor, read_threshold
from p2p_gnb.json_text import to_json
from p2p_gnb.sections import Cards, Content, Medium, Section, figure
from p2p_gnb.stats.release import Release, Side
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally
from p2p_gnb.util.events import Topic

TEST_SUM = "test counts"

_TEST_BUDGET = 0.25  # of the fit's privacy budget, so a fifth of the whole
# A step of a published curve needs more rows than the usual `min_count`, because it also shows how
# many of them were in each class.
_MIN_ROWS_IN_CURVE_STEP = 10

_NO_INTERVALS = "The test metrics have no intervals, because some people have several rows."
_UNTESTED = "There are no figures on test rows, so nothing here says how good the model is."


class Fit(NamedTuple):
    """The result of one call of `Learner.fit`: a model, and what to report about it.

    Only the final model's `warnings` and `sections` are read. Pass generators, so that the fits of
    the folds do not pay for them.
    """

    model: Predictor
    rows: float  # how many it was trained on
    warnings: Iterable[str] = ()
    sections: Iterable[Section] = ()  # shown after the test metrics
    converged: bool = True
    cut_short: RunLost | None = None  # set if the run was lost; the model is then the best so far
    tables: Mapping[str, bytes] = MappingProxyType({})  # such as `table.csv`, by name
    findings: Sequence[Section] = ()  # shown before the test metrics
    effects: EffectsSummary | None = None
    refit_state: Any = None  # whatever `refit` can use again, such as the curvature


@dataclass(frozen=True)
class Learner(Analysis):
    """An analysis that fits a `Predictor`. A subclass gives `fit_releases`, `fit` and `load`."""

    # This ends the warning "for 2 of the 5 folds, ...".
    unconverged_warning: ClassVar[str] = "training had not converged"

    threshold: float | None = field(default=None, kw_only=True)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        return [outcomes.CLASSES]

    @classmethod
    def parse(cls, fields: Fields, schema: Schema) -> Self:
        threshold = read_threshold(fields.get("threshold"), schema)
        return replace(super().parse(fields, schema), threshold=threshold)

    @abstractmethod
    def fit_releases(self) -> list[Release]:
        """Declare the sums that one fit makes over its training rows."""

    @abstractmethod
    def fit(self, cohort: Cohort) -> Fit:
        """Fit a model to the cohort's training rows, using only the declared sums."""

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit a model to each of the `views`: the cohort without one fold, or this site alone.

        These models are used only to predict test rows. An override may reuse work from the
        `final` fit, but its predictions must not depend on the outcomes of rows outside the view.
        """
        fits = []
        for view in views:
            fit = self.fit(view)
            if cohort.folds:
                view.progress("training", 1)
            if fit.cut_short:
                raise fit.cut_short
            fits.append(fit)
        return fits

    @staticmethod
    @abstractmethod
    def load(schema: Schema, stored: Parameters) -> Predictor:
        """Rebuild a model from the entries of its `model.json`."""

    def releases(self) -> list[Release]:
        training = [release._replace(side=Side.TRAINING) for release in self.fit_releases()]
        budget = _TEST_BUDGET * sum(release.budget for release in training)
        return [*training, metrics_release(self.schema, budget, Side.TEST)]

    def run(self, cohort: Cohort) -> "TestedModel":
        """Fit and save the final model, fit one for each fold, and test them."""
        fit = self.fit(cohort)
        model = self._predictor(cohort, fit)
        model_file = predictor.dump(model)
        if fit.cut_short:
            cohort.save(MODEL, model_file)
            text = "the model is unfinished: the run broke off, so the best fit so far was saved"
            cohort.tell(Topic.MODEL, text)
            raise fit.cut_short
        for warning in fit.warnings:
            cohort.warn(warning)
        cohort.save(MODEL, model_file)
        for name, content in fit.tables.items():
            cohort.save(name, content)
        cohort.tell(Topic.MODEL, "wrote the model")
        # Otherwise the metrics could add up the scores of different models.
        cohort.require_same(b"".join([model_file, *fit.tables.values()]))

        fold_fits = self._fit_folds(cohort, fit)
        fold_models = [self._predictor(cohort, fold_fit) for fold_fit in fold_fits]
        # A table of effects is not meant to predict, so it gets no warnings about predicting badly.
        tested = test_model(cohort, model, fold_models, warns=not self.infers)
        # With a single fold, report the size of the model that was tested and not of the final one.
        training_rows = fold_fits[0].rows if len(fold_fits) == 1 else fit.rows
        fit_alone = partial(self._fit_alone, cohort.alone(), fit) if cohort.compares_alone else None
        return replace(
            tested,
            training_rows=training_rows,
            untested_rows=fit.rows - tested.metrics["rows"] if fold_fits else fit.rows,
            findings=fit.findings,
            summary=fit.effects,
            training_sections=fit.sections,
            fit_alone=fit_alone,
        )

    def _fit_folds(self, cohort: Cohort, final: Fit) -> list[Fit]:
        if not cohort.folds:
            return []
        fits = self.refit(cohort, _fold_views(cohort), final)
        if unconverged := sum(not fit.converged for fit in fits):
            which = "the model under test"
            if len(fits) > 1:
                which = f"{unconverged} of the {len(fits)} folds"
            cohort.warn(f"for {which}, {self.unconverged_warning}")
        return fits

    def _fit_alone(self, alone: Cohort, final: Fit) -> list[Predictor]:
        """Fit a model to this site's rows alone for each fold. Return [] if they are too few."""
        try:
            fits = self.refit(alone, _fold_views(alone) or [alone], final)
        except FederationError:
            alone.progress("cross-validating" if alone.folds else "training", 1)
            return []
        return [self._predictor(alone, fit) for fit in fits]

    def _predictor(self, cohort: Cohort, fit: Fit) -> Predictor:
        """Return the model with its threshold, and a list of the categories left out as rare."""
        return fit.model.without_categories(cohort.emptied).with_threshold(self.threshold)


def _fold_views(cohort: Cohort) -> list[Cohort]:
    return [cohort.without(fold) for fold in range(cohort.folds)]


def metrics_release(schema: Schema, budget: float, side: Side) -> Release:
    """Declare the sum over the test rows, from which a model's metrics are computed."""
    outcome = outcomes.type_of(schema)
    budget = budget if outcome.takes_noise else 0
    return Release(TEST_SUM, (outcome.reveals,), outcome.size(schema), budget=budget, side=side)


def test_model(
    cohort: Cohort, model: Predictor, fold_models: Sequence[Predictor], warns: bool
) -> "TestedModel":
    """Test a model on all members' test rows, wherever it was fitted.

    Each fold's rows are scored by its entry in `fold_models`. If there are none, `model` scores all
    the test rows. If `warns` is true, poor predictions raise a warning.
    """
    outcome = outcomes.type_of(model.schema)
    sites = cohort.sites if len(fold_models) > 1 else ()
    min_step_rows = max(cohort.least, _MIN_ROWS_IN_CURVE_STEP) if cohort.least > 1 else 1
    test = ModelTest(model, fold_models or [model], sites, min_step_rows)
    statistics = outcome.statistics(test)
    metrics = outcome.metrics(test, cohort.totals_by_fold(TEST_SUM, statistics), cohort.guarantee)
    if metrics["rows"]:
        cohort.tell(Topic.METRICS, "tested the model")
    if warns:
        for warning in outcome.warnings(model.schema, metrics):
            cohort.warn(warning)
    if cohort.has_repeats:  # the intervals assume independent rows
        metrics = without_intervals(metrics)
    return TestedModel(outcome, test, statistics, metrics, cohort.has_repeats)


@dataclass(frozen=True)
class TestedModel(Result):
    """The result of testing a model: its metrics on all members' test rows, and on this site's."""

    outcome: Outcome
    test: ModelTest
    statistics: Sequence[Statistic[Tally]]  # what was summed for each fold
    metrics: Metrics
    has_repeats: bool  # whether some people have several rows

    training_rows: float | None = None  # None if this run trained nothing
    untested_rows: float = 0  # the rows that were trained on, and never tested on
    findings: Sequence[Section] = ()  # shown before the metrics
    training_sections: Iterable[Section] = ()  # shown after them
    summary: EffectsSummary | None = None
    # Set if the site is to compare the model with training alone. It fits a model of the site's
    # own rows for each fold, or returns none if the site has too few.
    fit_alone: Callable[[], Sequence[Predictor]] | None = None

    # `with_own_figures` fills these in.
    local_metrics: Metrics | None = None
    gain: Gain | None = None  # over training alone

    @property
    def model(self) -> Predictor:
        return self.test.model

    @property
    def local_test_rows(self) -> int:
        return self.local_metrics["rows"] if self.local_metrics else 0

    def with_own_figures(self, alone: Cohort) -> Self:
        totals = alone.totals_by_fold(TEST_SUM, self.statistics)
        local = self.outcome.metrics(self.test._replace(min_step_rows=1), totals, None)
        if local["sites"]:  # the other sites' folds are empty here
            local["sites"] = {name: site for name, site in local["sites"].items() if site["rows"]}
        if self.has_repeats:
            local = without_intervals(local)
        result = replace(self, local_metrics=local, training_sections=list(self.training_sections))
        if not self.fit_alone or not local["rows"]:
            return result
        if local_models := self.fit_alone():
            return replace(result, gain=self._gain_over(local_models, alone, local))
        return result

    def _gain_over(self, local_models: Sequence[Predictor], alone: Cohort, local: Metrics) -> Gain:
        """Compare the federated model with this site's own models, on this site's test rows."""

        def total(statistics: Sequence[Statistic[Tally]]) -> Tally:
            return reduce(add, alone.totals_by_fold(TEST_SUM, statistics))

        outcome = self.outcome
        rival = ModelTest(local_models[0], local_models)
        rival_total = total(outcome.statistics(rival))
        rival_metrics = outcome.metrics_from_total(self.model.schema, rival_total)
        differences = outcome.differences(self.test, rival, total)
        if self.has_repeats:
            differences = {key: value._replace(interval=None) for key, value in differences.items()}
        return Gain(
            rival_metrics, outcome.compared(local), outcome.compared(rival_metrics), differences
        )

    def files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.metrics)}

    def local_files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.local_metrics)}

    def figures(self) -> dict[str, str]:
        if not self.metrics["rows"]:
            return {}
        texts = {"Test rows": f"{self.metrics['rows']:,}"}
        for metric in self.outcome.summary(self.metrics):
            texts[metric.title] = metric.text(figure)
        return texts

    def rows_used(self) -> int:
        if self.summary:
            return self.summary.rows
        return round(self.untested_rows + int(self.metrics["rows"]))

    def effects(self) -> EffectsSummary | None:
        return self.summary

    def local_figures(self) -> dict[str, str]:
        if not (self.local_metrics and self.local_test_rows):
            return {}
        main = self.outcome.figures(self.local_metrics)[0]
        title = main.title.removeprefix("ROC ")
        if not self.gain:
            return {title: main.text(figure)}
        return {
            f"{title} alone": self.outcome.figures(self.gain.metrics_alone)[0].text(figure),
            "together": main.text(figure),
            "verdict": self.gain.short_verdict(),
        }

    def sections(self) -> Iterator[Section]:
        yield from self.findings
        if self.metrics["rows"]:
            yield from self._pooled_sections()
        elif not self.findings:
            yield from self._untested_sections()
        if self.gain:
            yield from self.gain.sections(self.has_repeats)
        elif self.local_metrics and self.local_test_rows:
            yield from self._local_sections(self.local_metrics)
        if self.fit_alone and not self.gain:
            yield figures.CANNOT_COMPARE

    def _pooled_sections(self) -> Iterator[Section]:
        """Yield the sections on all members' test rows together, by site and by fold."""
        outcome, metrics = self.outcome, self.metrics
        was_trained = self.training_rows is not None
        yield Section("headline", "", "", outcome.headline(metrics, self.training_rows))

        by_site: list[Content] = []
        site_lead = "The same model was tested at each site."
        if was_trained:
            site_lead = "Each site was tested with a model trained on the others. "
            site_lead += "The final model uses every site."
        if metrics["sites"]:
            sites = [self._figure_set(name, site) for name, site in metrics["sites"].items()]
            sites.append(self._figure_set("All sites", metrics))
            by_site = [figures.table("Site", sites), *outcome.about_sites(metrics)]
            yield Section("sites", "Site by site", site_lead, [figures.forest(sites), *by_site])

        yield from outcome.details(metrics)
        if metrics["folds"] and was_trained:
            folds = [self._figure_set(str(i), fold) for i, fold in enumerate(metrics["folds"], 1)]
            lead = "Each fold was tested with a model trained on the others. "
            lead += "The final model uses every row."
            yield Section("folds", "Cross-validation", lead, [figures.table("Fold", folds)])
        if self.has_repeats and "intervals" in metrics:
            yield Section("no-intervals", "", "", [_NO_INTERVALS], Medium.BOTH)
        yield from self.training_sections
        yield Section("metrics", "", "", outcome.printed(metrics), Medium.TERMINAL)
        if by_site:
            yield Section("site-figures", "", site_lead, by_site, Medium.TERMINAL)

    def _untested_sections(self) -> Iterator[Section]:
        in_report = _UNTESTED
        on_terminal = "No test rows, so no metrics."
        if self.local_test_rows or self.metrics.get("privacy"):
            on_terminal = "There are no test metrics for all sites together."
        if self.metrics.get("privacy"):
            in_report = "This private run released no figures on test rows."
        sizes = Cards(list(figures.size_cards(self.metrics, self.training_rows)))
        yield Section("headline", "", "", [sizes, in_report])
        yield from self.training_sections
        yield Section("metrics", "", on_terminal, medium=Medium.TERMINAL)

    def _local_sections(self, local_metrics: Metrics) -> Iterator[Section]:
        local = self._figure_set("This site", local_metrics)
        is_held_out = self.test.sites and self.training_rows is not None
        lead = "The other sites' model had seen none of these rows." if is_held_out else ""
        yield Section("own", "At this site", lead, [figures.table("Site", [local])], local=True)
        line = figures.summary_line(local.figures[:3], local.rows, "this site's ")
        yield Section("own-figures", "", line, medium=Medium.TERMINAL, local=True)

    def _figure_set(self, name: str, metrics: Metrics) -> FigureSet:
        return FigureSet(name, metrics["rows"], self.outcome.figures(metrics))
