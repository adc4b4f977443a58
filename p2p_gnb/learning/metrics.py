"""Metrics from summed counts, never from averaged scores. An undefined figure is None."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from p2p_gnb.learning.tally import Part, Tally
from p2p_gnb.schema import Floats, Ints, Schema

FORMAT = 1
_AVERAGED = ("precision", "recall", "f1")


def tally_scores(scores: Floats, labels: Ints) -> Tally:
    """Count a model's (classes, rows) scores against the true labels."""
    classes = len(scores)
    cells = np.bincount(labels * classes + scores.argmax(axis=0), minlength=classes * classes)
    return Tally(confusion=Part(cells.reshape(classes, classes)))


def metrics(schema: Schema, total: Tally) -> dict[str, Any]:
    confusion = total["confusion"]
    rows = int(confusion.sum())
    per_class = [_class_metrics(confusion, label) for label in range(len(confusion))]
    support = [figures["support"] for figures in per_class]
    # As in scikit-learn, the averages cover the classes that occur or are predicted.
    occurs = [figures["support"] + figures["fp"] > 0 for figures in per_class]
    return {
        "format": FORMAT,
        "classes": schema.classes,
        "rows": rows,
        "confusion_matrix": confusion.tolist(),
        "accuracy": ratio(int(confusion.trace()), rows),
        "per_class": dict(zip(schema.class_names, per_class, strict=True)),
        "macro": {key: _average(per_class, key, occurs) for key in _AVERAGED},
        "weighted": {key: _average(per_class, key, support) for key in _AVERAGED},
    }


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _class_metrics(confusion: Ints, label: int) -> dict[str, Any]:
    tp = int(confusion[label, label])
    fp, fn = int(confusion[:, label].sum()) - tp, int(confusion[label].sum()) - tp
    return {
        "precision": ratio(tp, tp + fp),
        "recall": ratio(tp, tp + fn),
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
        "support": tp + fn,
        "tp": tp,
        "fp": fp,
        "tn": int(confusion.sum()) - tp - fp - fn,
        "fn": fn,
    }


def _average(per_class: list[dict[str, Any]], key: str, weights: Sequence[int]) -> float | None:
    """An undefined figure counts as 0, so that never predicting a class cannot raise a mean."""
    terms = [
        (figures[key] or 0) * weight for figures, weight in zip(per_class, weights, strict=True)
    ]
    return ratio(math.fsum(terms), sum(weights))
