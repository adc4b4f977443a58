"""One site's partial likelihood, with Efron's ties, in time proportional to its rows.

Each event is set against those still at risk. Of d events at one time, the l-th (from 0) finds a
share l/d of each of them gone. So a sum over its risk set mixes two sums from some row onwards.
"""

from functools import cached_property

import numpy as np

from p2p_gnb.analyses.survival.cox.ordering import Ordering
from p2p_gnb.batch import Floats

_MOST_LOG = 300.0  # of a relative hazard, so that the ratio of any two is a float
_NEAR_IT = 250.0
_SLICE = 4096


class RiskSets:
    """`x` is (terms, rows), in the order's own."""

    def __init__(self, order: Ordering, x: Floats) -> None:
        self.order, self.x = order, x
        self._gone = (order.at - order.first) / (order.after - order.first)

    def over_rows(self, values: Floats) -> Floats:
        """For each event, add up a value of each row at risk."""
        onwards, gone = np.append(np.cumsum(values[::-1])[::-1], 0), self._gone
        return np.asarray((1 - gone) * onwards[self.order.first] + gone * onwards[self.order.after])

    def over_events(self, values: Floats) -> Floats:
        """For each row, add up a value of each event that it was at risk of."""
        order, size = self.order, len(self.order.rows) + 1
        steps = np.bincount(order.first, (1 - self._gone) * values, size)
        return np.cumsum(steps + np.bincount(order.after, self._gone * values, size))[:-1]


class AtPoint:
    """The minus log-likelihood at some coefficients. Its derivatives may weigh each event."""

    def __init__(self, sets: RiskSets, point: Floats) -> None:
        self._sets, self._x, self._at = sets, sets.x, sets.order.at
        self._scores = np.clip(point @ sets.x, -_MOST_LOG, _MOST_LOG)
        self._hazards = np.exp(self._scores)
        self._at_risk = sets.over_rows(self._hazards)

    @property
    def loss(self) -> float:
        return float((np.log(self._at_risk) - self._scores[self._at]).sum())

    @property
    def is_extreme(self) -> bool:
        """Whether clipping may have told. A censored row with no hazard counts for nothing."""
        return bool((self._scores > _NEAR_IT).any() or (self._scores[self._at] < -_NEAR_IT).any())

    @cached_property
    def _means(self) -> Floats:
        """(terms, events): of those at risk, weighted by their hazards."""
        means = np.empty((len(self._x), len(self._at)))
        for term, mean in zip(self._x, means, strict=True):
            mean[:] = self._sets.over_rows(self._hazards * term) / self._at_risk
        return means

    def _expected(self, weights: Floats | float) -> Floats:
        """Each row's share of the events, by the model."""
        return self._hazards * self._sets.over_events(weights / self._at_risk)

    def gradient(self, weights: Floats | float = 1.0) -> Floats:
        excess = self._expected(weights)
        excess[self._at] -= weights
        return self._x @ excess

    def hessian(self, weights: Floats | float = 1.0) -> Floats:
        of_events = np.broadcast_to(weights, self._at.shape)
        return _products(self._x, self._expected(weights)) - _products(self._means, of_events)

    def residuals(self) -> Floats:
        """(terms, rows): each row's part in the slope of the log-likelihood, as Lin and Wei's."""
        order, expected, found = self._sets.order, self._expected(1.0), np.empty_like(self._x)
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
