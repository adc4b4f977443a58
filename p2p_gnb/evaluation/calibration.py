"""Whether a model's probabilities can be taken at face value, from summed histograms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Floats, Ints
from p2p_gnb.evaluation.curves import rounded
from p2p_gnb.evaluation.scoring import STEPS, UNIT, centres, log_odds_at
from p2p_gnb.stats import portable
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.tally import Tally

GROUPS = 10
LEAST_GROUP = 5  # rows: with too few for ten such groups, there are fewer

_MAX_STEPS = 200


class Bins(NamedTuple):
    """One class's bins that have rows, from every fold, in order of their mean log-odds.

    `observed` are the rows of that class in each, and `expected` the sum of its probabilities.
    """

    rows: Ints
    observed: Ints
    expected: Floats
    log_odds: Floats

    def mirrored(self) -> "Bins":
        rows = self.rows[::-1]
        expected = np.maximum(rows - self.expected[::-1], 0)
        return Bins(rows, rows - self.observed[::-1], expected, -self.log_odds[::-1])


def by_class(folds: Sequence[Tally], priors: Sequence[Floats]) -> list[Bins]:
    """`priors` are those about which each fold was binned."""
    stacked, first = Tally.stack(folds), int(len(priors[0]) == 2)
    histogram = stacked["histogram"][:, first:]
    used = fold, line, _ = np.nonzero(histogram.any(axis=2))
    rows, observed = histogram.sum(axis=2)[used], histogram[:, :, 1][used]
    shares = (stacked["places"][used] / rows + 0.5) / (STEPS * histogram.shape[-1])
    log_odds = log_odds_at(shares) + centres(np.array(priors))[fold, line + first]
    if "predicted" in stacked.parts:  # a merged bin is too wide to stand at one point
        expected = stacked["predicted"][used].astype(float) / UNIT
    else:
        expected = rows * portable.expit(log_odds)
    order = np.lexsort((log_odds, line))
    lines = np.split(order, np.searchsorted(line[order], range(1, histogram.shape[1])))
    found = [Bins(rows[i], observed[i], expected[i], log_odds[i]) for i in lines]
    return [found[0].mirrored(), *found] if first else found


def groups(bins: Bins) -> dict[str, Any]:
    """For groups of about equal rows: what the model said, and what was so.

    A group is made of whole bins, so it shows nothing that they do not.
    """
    whole = int(bins.rows.sum())
    count = min(GROUPS, max(1, whole // LEAST_GROUP))
    group = count * (2 * np.cumsum(bins.rows) - bins.rows) // max(2 * whole, 1)
    within = [group == number for number in dict.fromkeys(group.tolist())]
    rows, observed, expected = (np.array([total(part[w]) for w in within]) for part in bins[:3])
    return {
        "rows": rows.astype(np.int64).tolist(),
        "predicted": rounded(expected / rows),
        "observed": rounded(observed / rows),
    }


def line(bins: Bins) -> tuple[float, float] | None:
    """Return the intercept and slope of a logistic fit of the class on its log-odds.

    There is none unless the class's log-odds overlap the others'.
    """
    own, others = bins.log_odds[bins.observed > 0], bins.log_odds[bins.observed < bins.rows]
    if not (len(own) and len(others) and own[0] < others[-1] and others[0] < own[-1]):
        return None
    so_far = np.cumsum(bins.rows)
    median = float(bins.log_odds[np.searchsorted(2 * so_far, so_far[-1])])
    bins = bins._replace(log_odds=bins.log_odds - median)
    level, slope = float(portable.logit(bins.observed.sum(keepdims=True) / so_far[-1])[0]), 1.0
    # Naive Bayes can need a slope of 1e-9. Newton's method cannot cross so many scales.
    loss = _loss(bins, level, slope)
    while (lower := _loss(bins, level, slope / 4)) < loss:
        slope, loss = slope / 4, lower
    for _ in range(_MAX_STEPS):
        rise, turn, gain = _newton(bins, level, slope)
        while gain > 1e-13 * loss and (lower := _loss(bins, level + rise, slope + turn)) >= loss:
            rise, turn, gain = rise / 2, turn / 2, gain / 2
        if gain <= 1e-13 * loss:
            return level - slope * median, slope
        level, slope, loss = level + rise, slope + turn, lower
    return None


def _loss(bins: Bins, level: float, slope: float) -> float:
    z = level + slope * bins.log_odds
    mistaken = np.where(z < 0, bins.observed, bins.rows - bins.observed)
    return total(bins.rows * portable.log(1 + portable.exp(-np.abs(z))) + mistaken * np.abs(z))


def _newton(bins: Bins, level: float, slope: float) -> tuple[float, float, float]:
    """Return the step in each parameter, and twice the fall in the loss that it promises."""
    p = portable.expit(level + slope * bins.log_odds)
    # The floor keeps a step finite where every probability has rounded to 0 or 1.
    residual, weight = bins.observed - bins.rows * p, bins.rows * np.maximum(p * (1 - p), 1e-60)
    excess, whole = total(residual), total(weight)
    mean = total(weight * bins.log_odds) / whole
    x = bins.log_odds - mean
    tilt = total(residual * x)
    turn = tilt / total(weight * x * x)
    return excess / whole - turn * mean, turn, excess * excess / whole + turn * tilt
