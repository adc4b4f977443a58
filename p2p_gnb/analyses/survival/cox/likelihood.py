"""One site's partial likelihood, with Efron's ties, in time proportional to its rows.

Each event is set against those still at risk. Of d events at one time, the l-th (from 0) finds a
share l/d of each of them gone. So a sum over its risk set mixes two sums from some row onwards.

One extreme value can give a row a hazard of e^1000, which no float holds. Only ratios within a
risk set matter, so hazards are measured in units that shrink as the highest rows leave.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from p2p_gnb.batch import Batch, Floats, M, Rows
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.linear.likelihood import Summariser
from p2p_gnb.stats.survival import Ordering, times_and_events

_UNIT_STEP = 200.0  # in the log of a hazard: so far may the highest fall before the unit follows
_SLICE = 4096


class PartialLikelihood:
    """A `Likelihood` for one set of rows, which it sorts once. They are in memory during a call."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self._order: Ordering | None = None
        self._latest: dict[bytes, RiskSets] = {}

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        batches = rows.reduce(_listed)
        found = self._risk_sets(batches, weights, np.empty((0, self._design.size)))
        excess = np.zeros(sum(batch.rows for batch in batches))
        excess[found.order.rows] = found.excess()
        gradient, start = np.zeros(weights.shape), 0
        for batch in batches:
            for _, x in self._design.slices(batch.values):
                gradient += x @ excess[start : start + x.shape[1]]
                start += x.shape[1]
        return found.loss, gradient

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        """Only differences within a risk set tell, so these are the information at zero."""
        size = self._design.size
        basis = np.eye(size) if basis is None else basis
        return self._risk_sets(rows.reduce(_listed), np.zeros((1, size)), basis).hessian()

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        return self.risk_sets(rows, weights, basis).hessian()

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        self._latest.clear()  # to make room
        whose = np.concatenate(rows.reduce(lambda batch: [batch.positions.copy()]))
        residuals = self._risk_sets(rows.reduce(_listed), weights, basis).residuals()
        assert self._order
        scores = np.zeros((len(basis), len(whose)))  # a row in no risk set is still someone's
        scores[:, self._order.rows] = residuals
        return summarise(Batch(scores, np.zeros_like(whose), whose))

    def risk_sets(self, rows: Rows, weights: Floats, basis: Floats) -> "RiskSets":
        """The latest are kept, since the test of proportional hazards follows the information."""
        if (key := weights.tobytes() + basis.tobytes()) not in self._latest:
            self._latest = {key: self._risk_sets(rows.reduce(_listed), weights, basis)}
        return self._latest[key]

    def _risk_sets(self, batches: list[Batch], weights: Floats, basis: Floats) -> "RiskSets":
        if self._order is None:
            each = [times_and_events(self._design.schema, batch) for batch in batches]
            self._order = Ordering.of(*map(np.concatenate, zip(*each, strict=True)))
        factors, start = np.vstack([weights, basis]), 0
        lines = np.empty((len(factors), sum(batch.rows for batch in batches)))
        for batch in batches:
            for _, x in self._design.slices(batch.values):
                lines[:, start : start + x.shape[1]] = factors @ x
                start += x.shape[1]
        kept = len(self._order.rows)
        for line in lines:  # in place, to save memory
            line[:kept] = line.take(self._order.rows)
            line -= line[:kept].sum() / max(kept, 1)  # the baseline absorbs a shift
        return RiskSets(self._order, lines[0, :kept], lines[1:, :kept])


def _listed(batch: Batch) -> list[Batch]:
    return [batch]


class _Sums:
    """Sums over the risk sets, of values that are each in their own row's unit.

    `log_units` never rise from one row to the next, and nearly always are all the same. A sum over
    an event's risk set is in the unit of that set's first row.
    """

    def __init__(self, order: Ordering, log_units: Floats) -> None:
        self._order, self._size = order, len(log_units)
        changes = np.flatnonzero(np.diff(log_units)) + 1
        self._stretches = list(pairwise([0, *changes.tolist(), self._size]))
        self._shrinks = np.exp(log_units[changes] - log_units[changes - 1]).tolist()
        after = np.minimum(order.after, self._size - 1)
        gone = (order.at - order.first) / (order.after - order.first)
        self._of_first = 1 - gone
        self._of_after = gone * np.exp(log_units[after] - log_units[order.first])

    def over_rows(self, values: Floats) -> Floats:
        """For each event, add up a value of each row at risk."""
        onwards = np.zeros(self._size + 1)
        for (start, end), shrink in zip(
            self._stretches[::-1], [0, *self._shrinks[::-1]], strict=True
        ):
            onwards[start:end] = np.cumsum(values[start:end][::-1])[::-1] + shrink * onwards[end]
        order = self._order
        return np.asarray(
            self._of_first * onwards[order.first] + self._of_after * onwards[order.after]
        )

    def over_events(self, values: Floats) -> Floats:
        """For each row, add up a value of each event that it was at risk of, per unit of hazard."""
        steps = np.bincount(self._order.first, self._of_first * values, self._size + 1)
        steps += np.bincount(self._order.after, self._of_after * values, self._size + 1)
        # It is one place late, so that each stretch finds what came before.
        so_far = np.zeros(self._size + 1)
        for (start, end), shrink in zip(self._stretches, [0, *self._shrinks], strict=True):
            so_far[start + 1 : end + 1] = np.cumsum(steps[start:end]) + shrink * so_far[start]
        return so_far[1:]


class RiskSets:
    """The minus log-likelihood at some scores, and its derivatives, which may weigh each event.

    The scores and `x`, which is (terms, rows), are sorted by the `order`.
    """

    def __init__(self, order: Ordering, scores: Floats, x: Floats) -> None:
        self.order, self._scores, self._x, self._at = order, scores, x, order.at
        highest = np.maximum.accumulate(self._scores[::-1])[::-1]  # of the rows still at risk
        self._log_units = np.rint(highest / _UNIT_STEP) * _UNIT_STEP
        self._hazards = np.exp(self._scores - self._log_units)
        self._sums = _Sums(order, self._log_units)
        self._at_risk = self._sums.over_rows(self._hazards)

    @property
    def loss(self) -> float:
        own = self._scores[self._at] - self._log_units[self.order.first]
        return float((np.log(self._at_risk) - own).sum())

    @cached_property
    def _means(self) -> Floats:
        """(terms, events): of those at risk, weighted by their hazards."""
        means = np.empty((len(self._x), len(self._at)))
        for term, mean in zip(self._x, means, strict=True):
            mean[:] = self._sums.over_rows(self._hazards * term) / self._at_risk
        return means

    def _expected(self, weights: Floats | float) -> Floats:
        """Each row's share of the events, by the model."""
        return self._hazards * self._sums.over_events(weights / self._at_risk)

    def excess(self, weights: Floats | float = 1.0) -> Floats:
        """Each row's expected events less its own: the derivative in its score."""
        excess = self._expected(weights)
        excess[self._at] -= weights
        return excess

    def gradient(self, weights: Floats) -> Floats:
        return self._x @ self.excess(weights)

    def hessian(self, weights: Floats | float = 1.0) -> Floats:
        of_events = np.broadcast_to(weights, self._at.shape)
        return _products(self._x, self._expected(weights)) - _products(self._means, of_events)

    def residuals(self) -> Floats:
        """(terms, rows): each row's part in the slope of the log-likelihood, as Lin and Wei's."""
        order, expected, found = self.order, self._expected(1.0), np.empty_like(self._x)
        for term, means, line in zip(self._x, self._means, found, strict=True):
            line[:] = self._expected(means) - term * expected
            tied = np.bincount(order.first, means)[order.first] / (order.after - order.first)
            line[order.at] += term[order.at] - tied
        return found


def _products(x: Floats, weights: Floats) -> Floats:
    found = np.zeros((len(x), len(x)))
    for start in range(0, len(weights), _SLICE):
        weighted = x[:, start : start + _SLICE] * np.sqrt(weights[start : start + _SLICE])
        found += weighted @ weighted.T
    return found
