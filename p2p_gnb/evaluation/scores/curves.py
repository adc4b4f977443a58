"""ROC and precision-recall curves of one class, and the area, from its summed histogram."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.stats import small_counts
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


def steps(histograms: Ints, least: int) -> list[Ints]:
    """Return, for each class, the first bin of each step. Each step has `least` rows, or more."""
    found = []
    for people in histograms.sum(axis=1):
        used = np.flatnonzero(people)
        found.append(used[small_counts.joined(people[used], least)] if least > 1 else used)
    if len(found) == 2 and len(found[1]):  # two sets of steps would differ by a few rows
        used = np.flatnonzero(histograms[1].any(axis=0))
        lasts = used[np.append(used.searchsorted(found[1][1:]), len(used)) - 1]
        found[0] = histograms.shape[-1] - 1 - lasts[::-1] if least > 1 else found[0]
    return found


def ranking(histogram: Ints, edges: Floats, firsts: Ints) -> dict[str, Any] | None:
    """A point for each step. `recall` is also the ROC curve's true positive rate.

    `edges` are the probabilities at which the bins begin, and `firsts` the bins that begin a step.
    """
    negatives, positives = _occupied(histogram)
    if not (sum(negatives) and sum(positives) and len(firsts)):
        return None
    true = np.cumsum(positives)
    precision = true / (true + np.cumsum(negatives))
    average_precision = math.fsum(precision * positives) / sum(positives)
    false, true = np.cumsum(np.add.reduceat(histogram, firsts, axis=1)[:, ::-1], axis=1)
    # Any edge between two bins would do, but merged bins reach about halfway to each other.
    used = np.flatnonzero(histogram.any(axis=0))
    below = used[used.searchsorted(firsts[1:]) - 1]
    return {
        "average_precision": average_precision,
        "false_positive_rate": rounded(false / false[-1]),
        "recall": rounded(true / true[-1]),
        "precision": rounded(true / (true + false)),
        "threshold": [*edges[(firsts[1:] + below + 1) // 2][::-1].tolist(), 0.0],
    }


def rounded(shares: Array) -> list[float]:
    return list((np.rint(shares * 1e6) / 1e6).tolist())
