"""Cox regression with a baseline hazard for each site, as R's `coxph` with `strata(site)`.

No risk set spans two sites, so the partial likelihood and its derivatives are sums of the sites'
own, and the engine in `analyses/linear/` can fit it. The likelihood uses only the order of the
times within each site, and handles ties by Efron's method.

The file has the analysis and its model, then the tests of the fit, then one site's likelihood.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses import outcomes
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.effects import ChiSquare
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.linear.analysis import EffectsModel
from p2p_gnb.analyses.linear.checks import CannotFit, quoted_list
from p2p_gnb.analyses.linear.fitting import Account, RegressionFit
from p2p_gnb.analyses.linear.model import MAX_LOG_RATE, Family, LinearModel, Terms
from p2p_gnb.analyses.outcomes import time_to_event
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.outcomes.time_to_event import CONCORDANCE, ConcordantPairs
from p2p_gnb.batch import Batch, Floats, M, Rows, batches_of
from p2p_gnb.config.element import Element
from p2p_gnb.config.schema import Schema
from p2p_gnb.evaluation.metrics import interval
from p2p_gnb.evaluation.predictor import Parameters, Rate, ScoreSums, fills_of, linear_sum
from p2p_gnb.sections import Medium, Section, Table, figure, span
from p2p_gnb.stats.likelihood import Design, Summariser
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals, symmetric, upper_half
from p2p_gnb.stats.survival import Ordering, times_and_events
from p2p_gnb.util.text import counted

_TRENDS_SUM = "trends"
_PAIRS_SUM = "pairs"

_SMALL_P = 0.05
_LOG_UNIT_STEP = 200.0  # the log of a hazard's unit is a multiple of this; see `_RiskSets`
_SLICE_ROWS = 4096


class CoxFamily(Family):
    """The likelihood and report wording of a Cox model. Site baselines replace the intercept."""

    ratio = "Hazard ratio"
    has_intercept = False
    robust_errors_name = "Lin and Wei's"
    compared = "the people at risk of an event"
    divergence_name = "an infinite estimate"
    divergence_cause = "some events are predicted perfectly"

    def __init__(self, terms: Terms, summary: Summary) -> None:
        super().__init__(terms, summary)
        self._event = terms.schema.event
        self.events = float(summary.rows[self._event])
        self.size = self.events  # the loss is a mean over the events
        if not self.events:
            detail, hint = time_to_event.no_events_message(terms.schema, int(self.rows))
            raise CannotFit.because("no events", detail, hint)
        self.likelihood = _PartialLikelihood(terms.design)
        self.subject = (
            f"Cox regression for the hazard that {time_to_event.describe_event(terms.schema)} "
            f"({counted(int(self.events), 'event')}), with Efron's ties"
        )

    def category_problem(self, class_rows: Floats) -> str:
        if class_rows[self._event]:
            return ""
        return "no row with {} has the event, so a hazard ratio would be 0 or infinite"


@dataclass(frozen=True)
class Cox(EffectsModel):
    """The `cox` analysis. `time` and `event` name the follow-up time and event columns."""

    kind = "cox"
    title = "Cox regression"
    family_type = CoxFamily

    time: str = ""
    event: str = ""

    @staticmethod
    def load(schema: Schema, stored: Parameters) -> "CoxModel":
        return CoxModel.from_parameters(schema, stored)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        return [outcomes.TIME_TO_EVENT]

    @classmethod
    def keys(cls) -> list[str]:
        keys = super().keys()
        keys.remove("threshold")
        return keys

    @property
    def holds_rows(self) -> bool:
        return True

    @classmethod
    def read(cls, entry: Entry) -> Self:
        schema = time_to_event.with_row_rules(outcomes.read(entry, cls.outcome_types(None)))
        assert schema.label
        analysis = cls(schema, time=schema.outcomes[0].name, event=schema.label.name)
        return analysis.with_common_keys(entry)

    def fit_releases(self) -> list[Release]:
        reveals = f"on the training rows, {time_to_event.CONCORDANCE_REVEALS}"
        pairs = Release(_PAIRS_SUM, (reveals,), time_to_event.CONCORDANCE_SIZE)
        return [*super().fit_releases(), _trends_release(self.n_inputs), pairs]

    def build_model(self, family: Family, estimates: Floats) -> "CoxModel":
        return CoxModel.from_fit(family, estimates)

    def conclude(
        self, cohort: Cohort, fit: RegressionFit, estimates: Floats, account: Account
    ) -> "CoxModel":
        account.site_adjustment = "each has its own baseline hazard, which stays there"
        model = self.build_model(fit.family, estimates)
        if not fit.has_likelihood:
            untested = [ChiSquare()] * (len(model.schema.features) + 1)
            return replace(model, proportional_hazards=untested)

        tests = _test_fit(cohort, model.schema, fit)
        pairs = cohort.total(_PAIRS_SUM, ConcordantPairs(model))
        metrics = time_to_event.concordance_metrics(pairs)
        log_likelihood = -fit.inference.loss * fit.family.events
        statistics = {
            "log_likelihood": log_likelihood,
            "null_log_likelihood": log_likelihood - tests.likelihood_ratio.statistic / 2,
            "aic": 2 * fit.n_parameters - 2 * log_likelihood,
        }
        text = f"Log partial likelihood {log_likelihood:,.2f}, AIC {statistics['aic']:,.2f}."
        # This test and the interval below assume that each row is a different person.
        if not cohort.has_repeats:
            text += f" Likelihood ratio test: {tests.likelihood_ratio}."
        if metrics[CONCORDANCE] is not None:
            statistics[CONCORDANCE] = metrics[CONCORDANCE]
            ends = "" if cohort.has_repeats else span(interval(metrics, CONCORDANCE))
            text += f" Concordance on these rows, within sites: {figure(metrics[CONCORDANCE])}"
            text += f" ({ends})." if ends else "."
        account.notes.insert(0, text)
        proportional = tests.proportional_hazards
        account.sections.append(_proportional_hazards_section(self.schema, proportional))
        return replace(model, fit_statistics=statistics, proportional_hazards=proportional)


@dataclass
class CoxModel(LinearModel):
    """A fitted Cox model. It predicts relative hazards, since the baselines stay at the sites.

    The hazard is 1 for someone with the mean of each numeric feature and the reference categories.
    """

    kind = Cox.kind

    proportional_hazards: Sequence[ChiSquare] = ()  # a test for each feature, then one for all

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        """Rebuild a model from its stored `parameters`. Raise ValueError if they are damaged."""
        has_time = len(schema.outcomes) == 1 and not schema.outcomes[0].categories
        if len(schema.class_names) != 2 or not has_time:
            raise ValueError("the schema does not have an event and a time")
        if stored.text("event") != schema.class_names[schema.event] or stored.plain("exposure"):
            raise ValueError("event does not match the schema")
        rows = stored.numbers("proportional_hazards", len(schema.features) + 1, 3, least=0)
        tests = [ChiSquare(*row) for row in rows.tolist()]
        schema = time_to_event.with_row_rules(schema)
        return cls._from_stored(schema, stored, intercept=0.0, proportional_hazards=tests)

    def parameters(self) -> dict[str, Any]:
        return {
            "event": self.schema.class_names[self.schema.event],
            **super().parameters(),
            "proportional_hazards": [list(test) for test in self.proportional_hazards],
        }

    def attributes(self) -> dict[str, Any]:
        return {"coef_": self.coefficients.copy()}

    def scores(self, values: Floats) -> Floats:
        return np.exp(np.minimum(self.ranking(values)[None], MAX_LOG_RATE))

    def ranking(self, values: Floats) -> Floats:
        """Return each row's log relative hazard, which unlike `scores` is never capped.

        It adds one feature at a time. A matrix product could round two identical rows differently,
        and so break their tie.
        """
        schema = self._design.schema
        starts = self._design.starts
        values = self._expanded(values)
        log_hazards = np.zeros(values.shape[1])
        for index, mean in zip(schema.numeric, self.mean, strict=True):
            log_hazards += self._weights[starts[index]] * np.nan_to_num(values[index] - mean)
        for index in schema.categorical:
            codes = np.nan_to_num(values[index], nan=schema.features[index].reference_index)
            log_hazards += self._weights[starts[index] + codes.astype(np.intp)]
        return log_hazards

    def sums(self) -> ScoreSums:
        log_hazard = linear_sum(self._design, self._weights, self.expansion)
        return ScoreSums([log_hazard], Rate(MAX_LOG_RATE), fills_of(self.schema, self._expanded))


class _CoxTests(NamedTuple):
    likelihood_ratio: ChiSquare
    proportional_hazards: list[ChiSquare]  # one for each feature, then one for all together


class _Trends(NamedTuple):
    """The Cox loss's derivatives, with each event weighted by g, a function of its time.

    The test of proportional hazards needs them. All are means over the events, and the Hessians are
    flattened upper triangles.
    """

    gradient: Floats  # weighted by g
    hessian: Floats  # weighted by g
    squared_hessian: Floats  # weighted by g squared


def _trends_release(n_inputs: int) -> Release:
    """Declare the sum of time-weighted derivatives, for testing proportional hazards."""
    reveals = (
        "the gradient and curvature again, with each event weighted by how late it came at its "
        "site (which singles out those events, if only a few came after their site's first)"
    )
    return Release(_TRENDS_SUM, (reveals,), n_inputs * (n_inputs + 2), update=3 * (n_inputs + 2))


def _test_fit(cohort: Cohort, schema: Schema, fit: RegressionFit) -> _CoxTests:
    """Make the likelihood ratio test, and the tests of proportional hazards.

    The latter are Grambsch and Therneau's, in the exact form: a score test of adding each term
    times a function of time. The function is 1 minus each site's own Kaplan-Meier curve, so it
    depends only on the order of that site's times.
    """
    ((likelihood, rows),) = fit.optimum.datasets
    assert isinstance(likelihood, _PartialLikelihood)
    events = fit.family.size
    basis = fit.optimum.basis
    # The inputs to test: each feature's, and then all of them.
    groups = [
        [term.input for term in fit.terms.estimated if term.feature == feature.name]
        for feature in schema.features
    ]
    groups.append([term.input for term in fit.terms.estimated])

    def site_part(_: Rows) -> _Trends:
        risk_sets = likelihood.cached_risk_sets(rows, fit.optimum.weights[0], basis)
        g = risk_sets.order.elapsed()
        return _Trends(
            risk_sets.gradient(g) / events,
            upper_half(risk_sets.hessian(g)) / events,
            upper_half(risk_sets.hessian(g * g)) / events,
        )

    blank_hessian = np.zeros(len(fit.information.upper_hessian))
    blank = _Trends(np.zeros(len(basis)), blank_hessian, blank_hessian)
    trends = cohort.total(_TRENDS_SUM, Reals(blank, site_part, FINE_BYTES))

    def compute() -> _CoxTests:
        inverse, step = fit.information.newton()
        cross = symmetric(trends.hessian)  # between the fitted terms and the added ones
        scores = events * (trends.gradient - cross @ step)
        variance = events * (symmetric(trends.squared_hessian) - cross @ inverse @ cross)
        to_inputs = np.linalg.pinv(basis)
        tests = []
        for inputs in groups:
            axes = np.linalg.qr(to_inputs[inputs].T)[0]  # the same span, well conditioned
            tests.append(ChiSquare.score_test(scores @ axes, axes.T @ variance @ axes, events))
        improvement = fit.optimum.null_loss - fit.inference.loss
        return _CoxTests(ChiSquare.from_statistic(2 * events * improvement, len(basis)), tests)

    return cohort.agree(_CoxTests(ChiSquare(), [ChiSquare()] * len(groups)), compute)


def _proportional_hazards_section(schema: Schema, tests: Sequence[ChiSquare]) -> Section:
    names = [feature.name for feature in schema.features]
    by_feature = dict(zip(names, tests[:-1], strict=True))
    lead = (
        "A small p suggests that a hazard ratio changes with time, so that its estimate is an "
        "average over the follow-up. This is Grambsch and Therneau's test, with time measured by "
        "each site's own Kaplan-Meier curve."
    )
    if changing := [name for name, test in by_feature.items() if test.p_value < _SMALL_P]:
        lead += f" Here p is below {_SMALL_P} for {quoted_list(changing)}."
    rows = [[name, *test.cells()] for name, test in by_feature.items()]
    rows.append(["All together", *tests[-1].cells()])
    table = Table(["Feature", "Chi-square", "Degrees of freedom", "p"], rows)
    return Section("proportional", "Proportional hazards", lead, [table], Medium.BOTH)


class _PartialLikelihood:
    """The Cox `Likelihood` of one site's rows, whose times must be the same in every call.

    It sorts them once, and after that a call takes time in proportion to their number. All of them
    are in memory during a call.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self._order: Ordering | None = None
        self._cache: dict[tuple[int, bytes], _RiskSets] = {}  # holds only the latest

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        batches = batches_of(rows)
        risk_sets = self._risk_sets(batches, weights, np.empty((0, self._design.size)))
        slopes = np.zeros(sum(batch.rows for batch in batches))
        slopes[risk_sets.order.rows] = risk_sets.slopes()
        gradient = np.zeros(weights.shape)
        start = 0
        for batch in batches:
            for _, x in self._design.slices(batch.values):
                gradient += x @ slopes[start : start + x.shape[1]]
                start += x.shape[1]
        return risk_sets.loss, gradient

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        """Return the information matrix at coefficients of 0, which stands in for X'X."""
        size = self._design.size
        if basis is None:
            basis = np.eye(size)
        return self._risk_sets(batches_of(rows), np.zeros((1, size)), basis).hessian()

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        return self.cached_risk_sets(rows, weights, basis).hessian()

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        self._cache.clear()  # to free its memory
        positions = np.concatenate(rows.reduce(lambda batch: [batch.positions.copy()]))
        residuals = self._risk_sets(batches_of(rows), weights, basis).score_residuals()
        assert self._order
        # A row that is in no risk set has a score of 0, but its id still counts as a cluster.
        scores = np.zeros((len(basis), len(positions)))
        scores[:, self._order.rows] = residuals
        return summarise(Batch(scores, np.zeros_like(positions), positions))

    def cached_risk_sets(self, rows: Rows, weights: Floats, basis: Floats) -> "_RiskSets":
        """Return the site's partial likelihood at these `weights`, caching the latest result."""
        key = id(rows), weights.tobytes() + basis.tobytes()
        if key not in self._cache:
            self._cache = {key: self._risk_sets(batches_of(rows), weights, basis)}
        return self._cache[key]

    def _risk_sets(self, batches: list[Batch], weights: Floats, basis: Floats) -> "_RiskSets":
        if self._order is None:
            by_batch = [times_and_events(self._design.schema, batch) for batch in batches]
            times, events = zip(*by_batch, strict=True)
            self._order = Ordering.of(np.concatenate(times), np.concatenate(events))
        # The first of these vectors is the rows' scores, and the rest are the basis's combinations.
        factors = np.vstack([weights, basis])
        vectors = np.empty((len(factors), sum(batch.rows for batch in batches)))
        start = 0
        for batch in batches:
            for _, x in self._design.slices(batch.values):
                vectors[:, start : start + x.shape[1]] = factors @ x
                start += x.shape[1]
        kept = len(self._order.rows)
        for vector in vectors:  # sort and centre each in place, to save memory
            vector[:kept] = vector.take(self._order.rows)
            vector -= vector[:kept].sum() / max(kept, 1)  # the baseline absorbs any shift
        row_weights = None
        if given := [batch.row_weights for batch in batches if batch.row_weights is not None]:
            row_weights = np.concatenate(given).take(self._order.rows)
        return _RiskSets(self._order, vectors[0, :kept], vectors[1:, :kept], row_weights)


class _RiskSets:
    """One site's negative log partial likelihood at given scores, and its derivatives.

    `scores` (log hazards) is (rows,) and `x` is (terms, rows), both sorted by time. A method that
    takes `weights` multiplies each event's contribution by its weight. With `row_weights`, the risk
    sets of tied events each count for those events' mean weight, as in R.

    One extreme value can give a row a hazard of e^1000, which no float holds. Only ratios within a
    risk set matter, so each row's hazard is stored divided by a *unit*: a number near the highest
    hazard among that row and the later ones.
    """

    def __init__(
        self, order: Ordering, scores: Floats, x: Floats, row_weights: Floats | None
    ) -> None:
        self.order = order
        self._scores = scores
        self._x = x
        self._event_rows = order.at
        highest_onwards = np.maximum.accumulate(scores[::-1])[::-1]
        self._log_units = np.rint(highest_onwards / _LOG_UNIT_STEP) * _LOG_UNIT_STEP
        self._hazards = np.exp(scores - self._log_units)
        self._own_weights: Floats | float = 1.0  # for each event
        self._tied_weights: Floats | float = 1.0
        if row_weights is not None:
            self._hazards *= row_weights
            self._own_weights = row_weights[order.at]
            self._tied_weights = self._tied_means(row_weights[order.at])
        self._sums = _EfronSums(order, self._log_units)
        self._hazard_at_risk = self._sums.over_rows(self._hazards)  # for each event

    @property
    def loss(self) -> float:
        log_hazards = self._scores[self._event_rows] - self._log_units[self.order.first]
        at_risk = self._tied_weights * np.log(self._hazard_at_risk)
        return float((at_risk - self._own_weights * log_hazards).sum())

    def _tied_means(self, values: Floats) -> Floats:
        """Replace each event's value by the mean over the events at the same time."""
        order = self.order
        return np.asarray(
            np.bincount(order.first, values)[order.first] / (order.after - order.first)
        )

    @cached_property
    def _means(self) -> Floats:
        """Each term's hazard-weighted mean over each event's risk set, as (terms, events)."""
        means = np.empty((len(self._x), len(self._event_rows)))
        for term, mean in zip(self._x, means, strict=True):
            mean[:] = self._sums.over_rows(self._hazards * term) / self._hazard_at_risk
        return means

    def _expected_events(self, weights: Floats | float) -> Floats:
        return self._hazards * self._sums.over_events(
            weights * self._tied_weights / self._hazard_at_risk
        )

    def slopes(self, weights: Floats | float = 1.0) -> Floats:
        """Return the loss's derivative in each row's log hazard: expected minus observed events."""
        slopes = self._expected_events(weights)
        slopes[self._event_rows] -= weights * self._own_weights
        return slopes

    def gradient(self, weights: Floats) -> Floats:
        return self._x @ self.slopes(weights)

    def hessian(self, weights: Floats | float = 1.0) -> Floats:
        over_rows = _weighted_products(self._x, self._expected_events(weights))
        event_weights = np.broadcast_to(weights * self._tied_weights, self._event_rows.shape)
        return over_rows - _weighted_products(self._means, event_weights)

    def score_residuals(self) -> Floats:
        """Return each row's part in the log-likelihood's gradient (Lin and Wei): (terms, rows)."""
        order = self.order
        expected = self._expected_events(1.0)
        residuals = np.empty_like(self._x)
        for term, means, residual in zip(self._x, self._means, residuals, strict=True):
            residual[:] = self._expected_events(means) - term * expected
            residual[order.at] += self._own_weights * (term[order.at] - self._tied_means(means))
        return residuals


class _EfronSums:
    """Sums over a Cox model's risk sets, with Efron's correction for tied event times.

    Of d events at one time, the l-th (counting from 0) has a risk set in which each of the d has a
    weight of 1 - l/d. A sum over that set is therefore a mix of two cumulative sums: one from the
    first tied row onwards, and one from just after the last.

    To avoid overflow, row i's value comes divided by exp(log_units[i]), and a risk set's sum by
    that of its first row. `log_units` never rise from row to row, and are usually all equal.
    """

    def __init__(self, order: Ordering, log_units: Floats) -> None:
        self._order = order
        self._n_rows = len(log_units)
        # A segment is a run of rows with the same unit.
        changes = np.flatnonzero(np.diff(log_units)) + 1
        self._segments = list(pairwise([0, *changes.tolist(), self._n_rows]))
        self._unit_ratios = np.exp(log_units[changes] - log_units[changes - 1]).tolist()
        after = np.minimum(order.after, self._n_rows - 1)
        fraction = (order.at - order.first) / (order.after - order.first)  # l/d
        self._first_weight = 1 - fraction
        self._after_weight = fraction * np.exp(log_units[after] - log_units[order.first])

    def over_rows(self, values: Floats) -> Floats:
        """Given a value for each row, return each event's sum over the rows at risk."""
        onwards = np.zeros(self._n_rows + 1)
        ratios = [0, *reversed(self._unit_ratios)]
        for (start, end), ratio in zip(reversed(self._segments), ratios, strict=True):
            onwards[start:end] = np.cumsum(values[start:end][::-1])[::-1] + ratio * onwards[end]
        order = self._order
        return np.asarray(
            self._first_weight * onwards[order.first] + self._after_weight * onwards[order.after]
        )

    def over_events(self, values: Floats) -> Floats:
        """Given a value for each event, return each row's sum over the events it was at risk of.

        The sum is scaled so that multiplying by the row's stored hazard cancels the `log_units`.
        """
        steps = np.bincount(self._order.first, self._first_weight * values, self._n_rows + 1)
        steps += np.bincount(self._order.after, self._after_weight * values, self._n_rows + 1)
        so_far = np.zeros(self._n_rows + 1)  # entry i is the total before row i
        for (start, end), ratio in zip(self._segments, [0, *self._unit_ratios], strict=True):
            so_far[start + 1 : end + 1] = np.cumsum(steps[start:end]) + ratio * so_far[start]
        return so_far[1:]


def _weighted_products(x: Floats, weights: Floats) -> Floats:
    """Return x diag(weights) x', a slice at a time so that `x` is never copied whole."""
    products = np.zeros((len(x), len(x)))
    for start in range(0, len(weights), _SLICE_ROWS):
        rows = slice(start, start + _SLICE_ROWS)
        weighted = x[:, rows] * np.sqrt(weights[rows])
        products += weighted @ weighted.T
    return products
