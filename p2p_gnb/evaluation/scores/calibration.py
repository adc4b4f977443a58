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

    def mirrored(self) -> "_Bins":
        rows = self.rows[::-1]
        expected = np.maximum(rows - self.expected[::-1], 0)
        return _Bins(rows, rows - self.observed[::-1], expected)


def groups(folds: Sequence[Tally], priors: Sequence[Floats]) -> list[dict[str, Any]]:
    """Return each class's groups of about equal rows. Each fold was binned about its prior."""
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
    found = [_Bins(rows[i], observed[i], expected[i]) for i in lines]
    return [*map(_grouped, [found[0].mirrored(), *found] if first else found)]


def _grouped(bins: _Bins) -> dict[str, Any]:
    """A group is made of whole bins, so it shows nothing that they do not."""
    whole = int(bins.rows.sum())
    count = min(GROUPS, max(1, whole // LEAST_GROUP))
    group = count * (2 * np.cumsum(bins.rows) - bins.rows) // max(2 * whole, 1)
    sums = np.array([np.bincount(group, part) for part in bins])  # added in order, on any CPU
    rows, observed, expected = sums[:, sums[0] > 0]
    return {
        "rows": rows.astype(np.int64).tolist(),
        "predicted": rounded(expected / rows),
        "observed": rounded(observed / rows),
    }
