"""Calibration groups: what a model said beside what was so, from summed histograms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Floats, Ints
from p2p_gnb.evaluation.scores.curves import rounded
from p2p_gnb.evaluation.scores.scoring import STEPS, UNIT, centres, log_odds_at
from p2p_gnb.stats import portable
from p2p_gnb.stats.tally import Tally

GROUPS = 10
LEAST_GROUP = 5  # rows: with too few for ten such groups, there are fewer


class _Bins(NamedTuple):
    """One class's bins that have rows, from every fold, in order of their mean log-odds.

    `observed` are the rows of that class in each, and `expected` the sum of its probabilities.
    """

    rows: Ints
    observed: Ints
    expected: Floats


def groups(folds: Sequence[Tally], priors: Sequence[Floats]) -> list[dict[str, Any]]:
    """Return each class's groups of about equal rows. Each fold was binned about its prior."""
    stacked, first = Tally.stack(folds), int(len(priors[0]) == 2)
    histogram = stacked["histogram"][:, first:]
    used = fold, line, _ = np.nonzero(histogram.any(axis=2))
    rows, observed = histogram.sum(axis=2)[used], histogram[:, :, 1][used]
    shares = (stacked["places"][used] / rows + 0.5) / (STEPS * histogram.shape[-1])
    log_odds = log_odds_at(shares) + centres(np.array(priors))[fold, line + first]
    expected = rows * portable.expit(log_odds)
    order = np.lexsort((log_odds, line))
    lines = np.split(order, np.searchsorted(line[order], range(1, histogram.shape[1])))
    found = [_Bins(rows[i], observed[i], expected[i]) for i in lines]
    return _for_each_class(found)


def of_steps(total: Tally, steps: Sequence[Ints]) -> list[dict[str, Any]]:
    """Under the guard, a group is made of whole steps of the curve, or the two would differ by a
    few rows. A merged bin is too wide to stand at one point, so its probabilities were summed."""
    first, found = int(len(steps) == 2), []
    lines = zip(total["histogram"][first:], total["predicted"], steps[first:], strict=True)
    for histogram, predicted, firsts in lines:
        parts = histogram.sum(axis=0), histogram[1], predicted.astype(float) / UNIT
        step = firsts.searchsorted(np.arange(len(predicted)), "right")
        rows, observed, expected = (np.bincount(step, part)[1:] for part in parts)
        found.append(
            _Bins(rows.astype(np.int64), observed.astype(np.int64), expected.astype(float))
        )
    return _for_each_class(found)


def _for_each_class(lines: list[_Bins]) -> list[dict[str, Any]]:
    """Two classes have one line. The first's groups mirror the second's exactly."""
    found = [_grouped(bins) for bins in lines]
    if len(lines) == 1:
        rows, observed, expected = found[0][:, ::-1]
        found.insert(0, np.array([rows, rows - observed, np.maximum(rows - expected, 0)]))
    return [
        {
            "rows": rows.astype(np.int64).tolist(),
            "predicted": rounded(expected / rows),
            "observed": rounded(observed / rows),
        }
        for rows, observed, expected in found
    ]


def _grouped(bins: _Bins) -> Floats:
    """A group is made of whole bins, so it shows nothing that they do not."""
    whole = int(bins.rows.sum())
    count = min(GROUPS, max(1, whole // LEAST_GROUP))
    group = count * (2 * np.cumsum(bins.rows) - bins.rows) // max(2 * whole, 1)
    sums = np.array([np.bincount(group, part) for part in bins])  # added in order, on any CPU
    return np.asarray(sums[:, sums[0] > 0])
