"""One site's partial likelihood, with Efron's ties, in time proportional to its rows.

Each event is set against those still at risk. Of d events at one time, the l-th (from 0) finds a
share l/d of each of them gone. So a sum over its risk set mixes two sums from some row onwards.

One extreme value can give a row a hazard of e^1000, which no float holds. Only ratios within a
risk set matter, so hazards are measured in units that shrink as the highest rows leave.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from p2p_gnb.analyses.survival.cox.ordering import Ordering
from p2p_gnb.batch import Floats

_UNIT_STEP = 200.0  # in the log of a hazard: so far may the highest fall before the unit follows
_SLICE = 4096


class RiskSets:
    """`x` is (terms, rows), in the order's own."""

    def __init__(self, order: Ordering, x: Floats) -> None:
        self.order, self.x = order, x
        self.gone = (order.at - order.first) / (order.after - order.first)


class _Sums:
    """Sums over the risk sets, of values that are each in their own row's unit.

    `log_units` never rise from one row to the next, and nearly always are all the same. A sum over
    an event's risk set is in the unit of that set's first row.
    """

    def __init__(self, sets: RiskSets, log_units: Floats) -> None:
        self._order, self._size = sets.order, len(log_units)
        changes = np.flatnonzero(np.diff(log_units)) + 1
        self._stretches = list(pairwise([0, *changes.tolist(), self._size]))
        self._shrinks = np.exp(log_units[changes] - log_units[changes - 1]).tolist()
        after = np.minimum(sets.order.after, self._size - 1)
        self._of_first = 1 - sets.gone
        self._of_after = sets.gone * np.exp(log_units[after] - log_units[sets.order.first])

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


class AtPoint:
    """The minus log-likelihood at some coefficients. Its derivatives may weigh each event."""

    def __init__(self, sets: RiskSets, point: Floats) -> None:
        self._order, self._x, self._at = sets.order, sets.x, sets.order.at
        self._scores = point @ sets.x
        highest = np.maximum.accumulate(self._scores[::-1])[::-1]  # of the rows still at risk
        self._log_units = np.rint(highest / _UNIT_STEP) * _UNIT_STEP
        self._hazards = np.exp(self._scores - self._log_units)
        self._sums = _Sums(sets, self._log_units)
        self._at_risk = self._sums.over_rows(self._hazards)

    @property
    def loss(self) -> float:
        own = self._scores[self._at] - self._log_units[self._order.first]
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

    def gradient(self, weights: Floats | float = 1.0) -> Floats:
        excess = self._expected(weights)
        excess[self._at] -= weights
        return self._x @ excess

    def hessian(self, weights: Floats | float = 1.0) -> Floats:
        of_events = np.broadcast_to(weights, self._at.shape)
        return _products(self._x, self._expected(weights)) - _products(self._means, of_events)

    def residuals(self) -> Floats:
        """(terms, rows): each row's part in the slope of the log-likelihood, as Lin and Wei's."""
        order, expected, found = self._order, self._expected(1.0), np.empty_like(self._x)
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
