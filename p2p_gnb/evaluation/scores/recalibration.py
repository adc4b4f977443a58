"""The calibration slope and intercept: a logistic fit of the second of two classes on its log-odds.

Every member works it out, so it uses portable arithmetic alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Floats
from p2p_gnb.evaluation.scores.scoring import STEPS, centres, log_odds_at
from p2p_gnb.stats import portable
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.tally import Tally

_MAX_STEPS = 200
_CLOSE = 1e-7  # a gain, as a share of the loss, after which one more step is enough
_SHARINGS = 4


class Line(NamedTuple):
    intercept: float
    slope: float


class _Points(NamedTuple):
    """The rows of each class at each of the log-odds."""

    first: Array
    second: Array
    log_odds: Floats


def line(folds: Sequence[Tally], priors: Sequence[Floats]) -> Line | None:
    """There is none unless the classes' log-odds overlap. Each fold was binned about its prior."""
    stacked, centre = Tally.stack(folds), centres(np.array(priors))[:, 1]
    histogram = stacked["histogram"][:, 1]
    used = fold, _ = np.nonzero(histogram.any(axis=1))
    first, second, steps = histogram[:, 0][used], histogram[:, 1][used], STEPS * histogram.shape[-1]
    place = stacked["places"][:, 0][used] / (first + second) + 0.5
    z = log_odds_at(place / steps) + centre[fold]
    of_first, of_second = z[first > 0], z[second > 0]
    if not (len(of_first) and len(of_second)):
        return None
    if of_first.max() <= of_second.min() or of_second.max() <= of_first.min():
        return None
    found = _fit(_Points(first, second, z))
    if "unmerged" not in stacked.parts:
        return found
    # A merged bin can run from log-odds of 800 to 5,000, and it matters which end its one mistake
    # is at. That stays hidden, so share out its classes as the line expects, and fit again (EM).
    merged, rows, middle = _pieces(first + second, stacked["unmerged"][:, 0])
    middle += (place - np.bincount(merged, rows * middle) / (first + second))[merged]
    z = log_odds_at(np.clip(middle / steps, 0, 1)) + centre[fold[merged]]
    for _ in range(_SHARINGS):
        if found is None:
            break
        fitted = np.clip(found.intercept + found.slope * z, -600, 600)
        weights = rows * portable.expit(-fitted), rows * portable.expit(fitted)
        shares = [weight / np.bincount(merged, weight)[merged] for weight in weights]
        found = _fit(_Points(first[merged] * shares[0], second[merged] * shares[1], z))
    return found


def _pieces(merged: Array, unmerged: Array) -> tuple[Array, Array, Array]:
    """Match the merged bins' rows, in order, with the counts by fold and bin that they came from.

    Return each piece's merged bin, its rows, and the place of its own bin's middle.
    """
    used = np.nonzero(unmerged)
    ends, own_ends = np.cumsum(merged), np.cumsum(unmerged[used])
    cuts = np.array(sorted({*ends.tolist(), *own_ends.tolist()}))
    middles = (used[1][np.searchsorted(own_ends, cuts)] + 0.5) * STEPS
    return np.searchsorted(ends, cuts), np.diff(cuts, prepend=0), middles


def _fit(points: _Points) -> Line | None:
    order = np.argsort(points.log_odds, kind="stable")
    so_far = np.cumsum((points.first + points.second)[order])
    median = float(points.log_odds[order[np.searchsorted(2 * so_far, so_far[-1])]])
    points = points._replace(log_odds=points.log_odds - median)
    level = float(portable.log(np.array([total(points.second) / total(points.first)]))[0])
    # Naive Bayes can need a slope of 1e-9. Newton's method cannot cross so many scales.
    slope, loss = 1.0, _loss(points, level, 1.0)
    while (lower := _loss(points, level, slope / 4)) < loss:
        slope, loss = slope / 4, lower
    for _ in range(_MAX_STEPS):
        rise, turn, gain = _newton(points, level, slope)
        while gain > _CLOSE * loss and (lower := _loss(points, level + rise, slope + turn)) >= loss:
            rise, turn, gain = rise / 2, turn / 2, gain / 2
        if gain <= _CLOSE * loss:
            return Line(level + rise - (slope + turn) * median, slope + turn)
        level, slope, loss = level + rise, slope + turn, lower
    return None


def _loss(points: _Points, level: float, slope: float) -> float:
    z = level + slope * points.log_odds
    rows, mistaken = points.first + points.second, np.where(z < 0, points.second, points.first)
    return total(rows * portable.log(1 + portable.exp(-np.abs(z))) + mistaken * np.abs(z))


def _newton(points: _Points, level: float, slope: float) -> tuple[float, float, float]:
    """Return the step in each parameter, and twice the fall in the loss that it promises."""
    rows, p = points.first + points.second, portable.expit(level + slope * points.log_odds)
    # The floor keeps a step finite where every probability has rounded to 0 or 1.
    residual, weight = points.second - rows * p, rows * np.maximum(p * (1 - p), 1e-60)
    excess, whole = total(residual), total(weight)
    mean = total(weight * points.log_odds) / whole
    x = points.log_odds - mean
    tilt, spread = total(residual * x), total(weight * x * x)
    turn = tilt / spread if spread else 0.0
    return excess / whole - turn * mean, turn, excess * excess / whole + turn * tilt
