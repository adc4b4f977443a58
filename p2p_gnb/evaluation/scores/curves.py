"""ROC and precision-recall curves of one class, and the area, from its summed histogram."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.stats.portable import total


def _occupied(histogram: Ints) -> tuple[list[int], list[int]]:
    """Return the negatives and positives of each bin that has any, from the highest score down."""
    negatives, positives = histogram[:, histogram.any(axis=0)][:, ::-1].tolist()
    return negatives, positives


def roc_auc(histogram: Ints) -> float | None:
    """Pairs that share a bin count as ties."""
    negatives, positives = _occupied(histogram)
    if not (pairs := sum(negatives) * sum(positives)):
        return None
    bins = zip(negatives, positives, accumulate(positives), strict=True)
    return sum(n * (2 * so_far - p) for n, p, so_far in bins) / (2 * pairs)


def influence(histogram: Ints) -> Floats:
    """Return, in the histogram's shape, how far a row there moves the AUC.

    That is its placement (the share of the other side that it is rightly ranked against) less the
    AUC, scaled so that the squares over all rows add up to DeLong's variance.
    """
    if not (sizes := histogram.sum(axis=1, keepdims=True).astype(float)).all():
        return np.zeros(histogram.shape)
    below = (np.cumsum(histogram, axis=1) - histogram / 2) / sizes
    placements = np.array([1 - below[1], below[0]])
    area = total((histogram[1] * below[0])[histogram[1] > 0]) / sizes[1]
    return np.asarray((placements - area) / np.sqrt(sizes * np.maximum(sizes - 1, 1)))


def auc_error(histogram: Ints) -> float | None:
    """DeLong's standard error, which needs two rows on each side."""
    if histogram.sum(axis=1).min() < 2:
        return None
    histogram = histogram[:, histogram.any(axis=0)]
    return math.sqrt(total((histogram * np.square(influence(histogram))).ravel()))


def ranking(histogram: Ints, edges: Floats) -> dict[str, Any] | None:
    """A point for each threshold. `recall` is also the ROC curve's true positive rate.

    `edges` are the probabilities at which the bins begin.
    """
    negatives, positives = _occupied(histogram)
    if not (sum(negatives) and sum(positives)):
        return None
    false, true = np.cumsum(negatives), np.cumsum(positives)
    precision = true / (true + false)
    # Any edge between two bins would do, but merged bins reach about halfway to each other.
    used = np.flatnonzero(histogram.any(axis=0))[::-1]
    return {
        "average_precision": math.fsum(precision * positives) / sum(positives),
        "false_positive_rate": rounded(false / false[-1]),
        "recall": rounded(true / true[-1]),
        "precision": rounded(precision),
        "threshold": [*edges[(used[:-1] + used[1:] + 1) // 2].tolist(), 0.0],
    }


def rounded(shares: Array) -> list[float]:
    return list((np.rint(shares * 1e6) / 1e6).tolist())
