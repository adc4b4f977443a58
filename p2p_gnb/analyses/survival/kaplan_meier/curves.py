"""From counts to curves, medians and the log-rank test. All members sign the curves: `portable`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.entry import EVERYONE
from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.analyses.survival.kaplan_meier.counts import Counts
from p2p_gnb.batch import Floats, Ints
from p2p_gnb.evaluation.metrics import Z_95
from p2p_gnb.stats import portable

_ROUNDING = 1e-12  # for a product of fractions that is exactly a half
_NEARLY_NONE = 1e-3  # stands for 0, which no even hazard reaches
_POINTS = 100


class Curve(NamedTuple):
    """By interval. `at_risk` are those who entered it, and `left` those still followed after it.

    A figure is NaN once nobody is followed, unless all had the event; and an interval is then too.
    """

    at_risk: Ints
    events: Ints
    left: Ints
    survival: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def of(cls, events: Ints, censored: Ints) -> "Curve":
        """The intervals are Greenwood's, on the scale of log(-log), so they stay within 0 and 1."""
        onwards = np.cumsum((np.append(events, 0) + censored)[::-1])[::-1]
        at_risk = onwards[:-1]
        entered, spared = np.maximum(at_risk, 1.0), np.maximum(at_risk - events, 1.0)
        survival = np.cumprod((entered - events) / entered)
        spread = Z_95 * np.sqrt(np.cumsum(events / (entered * spared)))
        is_between = (survival > 0) & (survival < 1)
        log = portable.log(np.where(is_between, survival, 0.5))
        lower, upper = (portable.exp(log * portable.exp(side * spread / log)) for side in (-1, 1))
        is_known = (at_risk > 0) | (survival == 0)
        edge = np.where(survival == 1, 1, np.nan)
        figures = survival, *(np.where(is_between, end, edge) for end in (lower, upper))
        return cls(at_risk, events, onwards[1:], *(np.where(is_known, f, np.nan) for f in figures))

    def medians(self, times: Sequence[float]) -> list[float | None]:
        """Return the median, and Brookmeyer and Crowley's interval from the ends of the band."""
        lower = np.where(self.survival == 0, 0, self.lower)
        return [_median(line, times) for line in (self.survival, lower, self.upper)]

    def by_estimates_of(self, finer: "Curve", places: Ints) -> "Curve":
        """They are rounded, since all their digits would give the finer counts away."""
        places = np.minimum(places, np.count_nonzero(finer.at_risk) - 1)
        figures = np.array([[*map(_rough, line[places])] for line in finer[3:]])
        return Curve(*self[:3], *np.where((self.at_risk > 0) | (figures[0] == 0), figures, np.nan))


def _median(levels: Floats, times: Sequence[float]) -> float | None:
    """Return when a curve falls to a half. If it rests there, R takes the middle of that step."""
    reached, passed = (np.flatnonzero(levels <= 0.5 + side * _ROUNDING) for side in (1, -1))
    if not len(reached):
        return None
    if not len(passed):
        return float(times[reached[0]])
    return float(times[reached[0]] + times[passed[0]]) / 2


def _rough(share: float) -> float:
    """Three significant digits of the share, or of the rest if that is less."""
    if not 0 < share < 1:
        return share
    return round(float(share), 2 - int(f"{min(share, 1 - share):e}".partition("e")[2]))


class Curves(NamedTuple):
    """`each` is by the name of its group, after that of everyone.

    If it `is_sparse`, it lacks some agreed times, and the hazard is taken as even between the rest.
    """

    times: list[float]
    each: dict[str, Curve]
    is_sparse: bool = False

    @classmethod
    def of(cls, counts: Counts, agreed: Sequence[float], names: Sequence[str]) -> "Curves":
        ends, events, censored = counts
        each = {EVERYONE: Curve.of(events.sum(axis=0), censored.sum(axis=0))}
        each |= zip(names, map(Curve.of, events, censored), strict=False)
        return cls([agreed[end] for end in ends], each)

    def by_estimates_of(self, finer: "Curves", agreed: int) -> "Curves":
        """A wide interval's own counts would overstate survival, by those censored in it."""
        places = np.searchsorted(finer.times, self.times)
        each = {k: curve.by_estimates_of(finer.each[k], places) for k, curve in self.each.items()}
        return Curves(self.times, each, len(self.times) < agreed)

    def outline(self, levels: Floats) -> tuple[Floats, Floats]:
        """Return points to draw, as far as the levels are known."""
        known = int(np.count_nonzero(~np.isnan(levels)))
        x, y = np.append(0, self.times[:known]), np.append(1, levels[:known])
        if not self.is_sparse:
            return x.repeat(2)[1:], y.repeat(2)[:-1]
        dense = np.union1d(x, np.linspace(0, x[-1], _POINTS))
        return dense, portable.exp(np.interp(dense, x, portable.log(np.maximum(y, _NEARLY_NONE))))

    @property
    def occupied(self) -> dict[str, Curve]:
        return {name: curve for name, curve in self.each.items() if curve.at_risk[0]}

    @property
    def groups(self) -> dict[str, Curve]:
        """Those that have anyone in them."""
        return {name: curve for name, curve in self.occupied.items() if name != EVERYONE}


def log_rank(curves: list[Curve]) -> tuple[ChiSquare, Floats]:
    """Return the test, and the events that each group would have had if all were alike."""
    at_risk, events = (np.array([curve[i] for curve in curves], float) for i in (0, 1))
    entered, had = at_risk.sum(axis=0), events.sum(axis=0)
    shares = at_risk / np.maximum(entered, 1)
    weights, expected = had * (entered - had) / np.maximum(entered - 1, 1), shares @ had
    variance = np.diag(shares @ weights) - shares * weights @ shares.T
    return ChiSquare.of_scores(events.sum(axis=1) - expected, variance, had.sum()), expected
