"""ROC, precision-recall and calibration curves of one class, from summed histograms."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from p2p_gnb.batch import Array, Ints
from p2p_gnb.evaluation.scoring import UNIT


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


def ranking(histogram: Ints) -> dict[str, Any] | None:
    """A point for each threshold. `recall` is also the ROC curve's true positive rate."""
    negatives, positives = _occupied(histogram)
    if not (sum(negatives) and sum(positives)):
        return None
    false, true = np.cumsum(negatives), np.cumsum(positives)
    precision = true / (true + false)
    return {
        "average_precision": math.fsum(precision * positives) / sum(positives),
        "false_positive_rate": _rounded(false / false[-1]),
        "recall": _rounded(true / true[-1]),
        "precision": _rounded(precision),
    }


def calibration(counts: Ints, predicted: Array) -> dict[str, Any]:
    """For each tenth of probability that has rows: what the model said, and what was so."""
    rows = counts.sum(axis=0)
    used = rows > 0
    return {
        "rows": rows[used].tolist(),
        "predicted": _rounded(predicted[used].astype(float) / UNIT / rows[used]),
        "observed": _rounded(counts[1, used] / rows[used]),
    }


def _rounded(shares: Array) -> list[float]:
    return list((np.rint(shares * 1e6) / 1e6).tolist())
