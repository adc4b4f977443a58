"""From intervals to curves, medians and the log-rank test. All members sign the curves: `portable`.

The people who left in an interval are spread over it so as to keep their mean time, and with it
the person-time. An interval that holds one time gives the plain Kaplan-Meier estimate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.analyses.survival.kaplan_meier.counts import Intervals, Leavers
from p2p_gnb.batch import Floats, Ints
from p2p_gnb.evaluation.metrics import Z_95
from p2p_gnb.stats import portable

_ROUNDING = 1e-12  # for a product of fractions that is exactly a half
_NOBODY = 1e-6  # what rounding leaves of the people at risk
_STEPS = 16  # in an interval
# No band is wider than after one whole event. A fraction of one would take it down to 0.
_WIDEST = 1.03 * Z_95


def _spread(intervals: Intervals) -> tuple[Floats, Floats]:
    """Return some times, and how many people left at each.

    They leave evenly, but for a share that leaves at the end which their mean is nearer. That share
    is all of them if the interval is really one tie. If it has no end, they leave at a steady rate.
    """
    start, end, _, people = intervals
    is_open, width, tilt = np.isinf(end), intervals.width, intervals.tilt
    at_an_end = np.abs(tilt)
    steps = (np.arange(_STEPS)[:, None] + 0.5) / _STEPS
    waits = -portable.log(1 - steps)
    offsets = np.where(is_open, waits * _STEPS / (2 * portable.total(waits.ravel())), steps)
    times = np.vstack([np.where((tilt > 0) & ~is_open, end, start), start + offsets * width])
    leaving = people * np.vstack([at_an_end, np.tile((1 - at_an_end) / _STEPS, (_STEPS, 1))])
    return times[leaving > 0], leaving[leaving > 0]


class Curve(NamedTuple):
    """The estimate just after each of the `times`, with the people who were at risk at it."""

    times: Floats
    at_risk: Floats
    events: Floats
    survival: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def of(cls, times: Floats, leaving: Floats, events: Floats) -> "Curve":
        """The intervals are Greenwood's, on the scale of log(-log), so they stay within 0 and 1."""
        at_risk = np.cumsum(leaving[::-1])[::-1]
        entered = np.maximum(at_risk, _NOBODY)
        spared = np.where(entered - events < _NOBODY, 0, entered - events)
        survival = np.cumprod(np.where(events > 0, spared / entered, 1), dtype=float)
        spread = Z_95 * np.sqrt(np.cumsum(events / (entered * np.maximum(spared, _NOBODY))))
        is_between = (survival > 0) & (survival < 1)
        log = portable.log(np.where(is_between, survival, 0.5))
        reach = np.maximum(spread / log, -_WIDEST)
        lower, upper = (portable.exp(log * portable.exp(side * reach)) for side in (-1, 1))
        edge = np.where(survival == 1, 1, np.nan)
        ends = (np.where(is_between, end, edge) for end in (lower, upper))
        return cls(times, at_risk, events, survival, *ends)

    def medians(self) -> list[float | None]:
        """Return the median, and Brookmeyer and Crowley's interval from the ends of the band."""
        lower = np.where(self.survival == 0, 0, self.lower)
        return [_median(line, self.times) for line in (self.survival, lower, self.upper)]

    def reported(self, times: Floats) -> Floats:
        """Return the survival and its two ends at these times, as (3, times).

        They are NaN if nobody was followed past the time before, unless all had the event.
        """
        places = self.times.searchsorted(times, "right")
        figures = np.array([np.append(1, line)[places] for line in self[3:]])
        is_followed = np.append(self.at_risk, 0)[np.append(0, places[:-1])] > _NOBODY
        return np.where(is_followed | (figures[0] == 0), figures, np.nan)


def estimated(groups: Sequence[Leavers]) -> list[Curve]:
    """Return the curve of everyone, and then each group's, all on the same times."""
    lines = [_spread(intervals) for group in groups for intervals in group]
    times = np.unique(np.concatenate([when for when, _ in lines]))
    people = [np.bincount(times.searchsorted(when), each, len(times)) for when, each in lines]
    # Running totals add the groups in order, and so alike on any CPU.
    events, censored = (np.array(people[outcome::2], float) for outcome in (0, 1))
    events, censored = (np.vstack([each.cumsum(axis=0)[-1], each]) for each in (events, censored))
    return [Curve.of(times, e + c, e) for e, c in zip(events, censored, strict=True)]


def _median(levels: Floats, times: Floats) -> float | None:
    """Return when a curve falls to a half. If it rests there, R takes the middle of that step."""
    reached, passed = (np.flatnonzero(levels <= 0.5 + side * _ROUNDING) for side in (1, -1))
    if not len(reached):
        return None
    if not len(passed):
        return float(times[reached[0]])
    return float(times[reached[0]] + times[passed[0]]) / 2


def between(group: Leavers, times: Floats) -> Ints:
    """Return (2, times + 1): the events and the censored up to each time, and after the last."""
    found = []
    for when, people in map(_spread, group):
        each = np.bincount(times.searchsorted(when), people, len(times) + 1)
        found.append(np.diff(np.rint(np.cumsum(each)), prepend=0))
    return np.array(found, np.int64)


def log_rank(curves: Sequence[Curve]) -> tuple[ChiSquare, Floats]:
    """Return the test, and the events that each group would have had if all were alike."""
    at_risk = np.array([curve.at_risk for curve in curves])
    events = np.array([curve.events for curve in curves])
    entered, had = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / np.maximum(entered, _NOBODY)
    for_ties = np.minimum((entered - had) / np.maximum(entered - 1, 1), 1)
    weights, expected = had * for_ties, shares @ had
    variance = np.diag(shares @ weights) - shares * weights @ shares.T
    return ChiSquare.of_scores(events.sum(axis=1) - expected, variance, had.sum()), expected
