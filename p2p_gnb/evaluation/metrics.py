"""Metrics from summed counts, never from averaged scores. An undefined figure is None."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from p2p_gnb.batch import Ints
from p2p_gnb.evaluation import curves
from p2p_gnb.evaluation.scoring import UNIT
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.tally import Tally

Metrics = dict[str, Any]

FORMAT = 1
_AVERAGED = ("precision", "recall", "f1")
_PER_FOLD = ("rows", "confusion_matrix", "accuracy", "macro", "roc_auc", "log_loss", "brier")
_Z_95 = 1.959963984540054


def of_folds(
    schema: Schema, folds: Sequence[Tally], guarantee: dict[str, float] | None = None
) -> Metrics:
    """The contents of `metrics.json`. Without cross-validation there is a single fold.

    Counts that come with a `guarantee` hold noise.
    """
    total, names = reduce(add, folds), schema.class_names
    found = of_scores(schema, total)
    per_fold = [of_scores(schema, fold) for fold in folds] if len(folds) > 1 else []
    return found | {
        "privacy": guarantee,
        "folds": [{key: fold[key] for key in _PER_FOLD} for fold in per_fold] or None,
        "intervals": None if guarantee else _intervals(found),  # they would ignore the noise
        "curves": dict(zip(names, map(curves.ranking, total["histogram"]), strict=True)),
        "calibration": None if guarantee else _calibration(names, total),
    }


def _calibration(names: list[str], total: Tally) -> dict[str, Any]:
    each = map(curves.calibration, total["calibration"], total["predicted"])
    return dict(zip(names, each, strict=True))


def of_scores(schema: Schema, total: Tally) -> Metrics:
    found = of_confusion(schema, total["confusion"])
    areas = [*map(curves.roc_auc, total["histogram"])]
    for figures, area in zip(found["per_class"].values(), areas, strict=True):
        figures["roc_auc"] = area
    defined, (log_loss, squares) = [a for a in areas if a is not None], total["losses"]
    return found | {
        "roc_auc": ratio(math.fsum(defined), len(defined)),
        "log_loss": ratio(log_loss, UNIT * found["rows"]),
        # Halved for two classes, as scikit-learn does.
        "brier": ratio(squares, UNIT * found["rows"] * (2 if len(areas) == 2 else 1)),
    }


def of_confusion(schema: Schema, confusion: Ints) -> Metrics:
    rows = int(confusion.sum())
    hits, truths, calls = (x.tolist() for x in (confusion.diagonal(), *map(confusion.sum, (1, 0))))
    per_class = [
        _of_class(tp, called - tp, true - tp, rows)
        for tp, true, called in zip(hits, truths, calls, strict=True)
    ]
    # As in scikit-learn, the averages cover the classes that occur or are predicted.
    occurs = [true + called > 0 for true, called in zip(truths, calls, strict=True)]
    return {
        "format": FORMAT,
        "classes": schema.classes,
        "rows": rows,
        "confusion_matrix": confusion.tolist(),
        "accuracy": ratio(sum(hits), rows),
        "per_class": dict(zip(schema.class_names, per_class, strict=True)),
        "macro": {key: _average(per_class, key, occurs) for key in _AVERAGED},
        "weighted": {key: _average(per_class, key, truths) for key in _AVERAGED},
    }


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def right(metrics: Metrics) -> int:
    """The number of test rows predicted correctly."""
    return sum(figures["tp"] for figures in metrics["per_class"].values())


def _of_class(tp: int, fp: int, fn: int, rows: int) -> dict[str, Any]:
    return {
        "precision": ratio(tp, tp + fp),
        "recall": ratio(tp, tp + fn),
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
        "support": tp + fn,
        "tp": tp,
        "fp": fp,
        "tn": rows - tp - fp - fn,
        "fn": fn,
    }


def _average(per_class: list[dict[str, Any]], key: str, weights: Sequence[int]) -> float | None:
    """An undefined figure counts as 0, so that never predicting a class cannot raise a mean."""
    terms = [(found[key] or 0) * weight for found, weight in zip(per_class, weights, strict=True)]
    return ratio(math.fsum(terms), sum(weights))


def _intervals(found: Metrics) -> dict[str, Any]:
    classes = found["per_class"].items()
    return {
        "accuracy": wilson(right(found), found["rows"]),
        "precision": {name: wilson(c["tp"], c["tp"] + c["fp"]) for name, c in classes},
        "recall": {name: wilson(c["tp"], c["support"]) for name, c in classes},
    }


def wilson(hits: int, trials: int) -> list[float] | None:
    """The 95% Wilson score interval of a share."""
    if not trials:
        return None
    z2 = _Z_95 * _Z_95
    spread = _Z_95 * math.sqrt(hits * (trials - hits) / trials + z2 / 4)
    return [
        min(1.0, max(0.0, (hits + z2 / 2 + side) / (trials + z2))) for side in (-spread, spread)
    ]
