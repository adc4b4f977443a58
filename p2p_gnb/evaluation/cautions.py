"""Warnings about a tested model. They come from the totals, so all members give the same."""

from collections.abc import Iterator

from p2p_gnb.evaluation import sites
from p2p_gnb.evaluation.metrics import Metrics, interval, rare_class, right, supports
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Schema
from p2p_gnb.text import listed, quoted

_LEAST_THRESHOLD = 1e-6


def cautions(metrics: Metrics, schema: Schema) -> Iterator[str]:
    if len(support := supports(metrics)) < 2:
        return
    event, rare = metrics["event"], rare_class(metrics)
    if event and rare and rare != event and schema.label and not schema.label.reference:
        reference = flow({"name": schema.label.name, "reference": event})
        yield (
            f"the calibration and any threshold are those of {quoted(event)}, and not of the rare "
            f"{quoted(rare)}: to turn them round, add a reference to the column's entry in the "
            f"schema, as in `{reference}`"
        )
    subject = "by the noisy counts, the model" if metrics["privacy"] else "the model"
    classes, rows = metrics["per_class"], metrics["rows"]
    commonest = max(support, key=support.__getitem__)
    if never := [name for name in support if not classes[name]["tp"] + classes[name]["fp"]]:
        missed = sum(support[name] for name in never)
        yield (
            f"{subject} never predicts {listed([*map(quoted, never)], 4)}, the true class "
            f"of {missed:,} of the {rows:,} test rows: {_advice(metrics)}"
        )
    # Whoever sets a threshold has chosen to give up accuracy.
    elif right(metrics) <= support[commonest] and metrics["threshold"] is None:
        yield (
            f"{subject} is right for {metrics['accuracy']:.1%} of the test rows, no better than "
            f"always answering {quoted(commonest)} ({support[commonest] / rows:.1%}): "
            f"{_advice(metrics)}"
        )
    if worse := sites.worse(metrics, surely=True):
        yield f"the pooled AUC of {metrics['roc_auc']:.3f} hides a much lower one at {worse}"


def _advice(metrics: Metrics) -> str:
    if (event := metrics["event"]) is None:
        return "try other features or another kind of model, or join rare classes under `classes`"
    if (ends := interval(metrics, "roc_auc")) and ends[0] <= 0.5:
        return f"an AUC of {metrics['roc_auc']:.2f} shows no skill, so try other features"
    share = metrics["per_class"][event]["support"] / metrics["rows"]
    advice = f"try `threshold: {_short(share)}`"
    # A noisy curve is too coarse to choose from.
    if not metrics["privacy"] and (best := _best_point(metrics["curves"][event])):
        threshold, recall, alarms = best
        advice = (
            f"try `threshold: {_short(threshold)}`, which would predict {quoted(event)} for about "
            f"{recall:.0%} of the rows that are, and {alarms:.0%} of those that are not"
        )
    return advice


def _best_point(curve: dict[str, list[float]]) -> tuple[float, float, float] | None:
    """Of the thresholds that are worth typing, the one with the highest Youden's index."""
    points = zip(curve["threshold"], curve["recall"], curve["false_positive_rate"], strict=True)
    useful = (p for p in points if min(p[0], 1 - p[0]) >= _LEAST_THRESHOLD and p[1] > p[2])
    return max(useful, key=lambda point: point[1] - point[2], default=None)


def _short(probability: float) -> str:
    """Three figures of its distance from 0 or 1, without an exponent."""
    near = float(f"{max(min(probability, 1 - probability), _LEAST_THRESHOLD):.3g}")
    return f"{near if probability < 0.5 else 1 - near:.8f}".rstrip("0")
