"""Warnings about a tested classifier. They come from the totals, so all members give the same."""

from collections.abc import Iterator

from p2p_gnb.evaluation.metrics import Metrics, interval, rare_class, right, supports
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Schema
from p2p_gnb.text import listed, quoted

_LEAST_THRESHOLD = 1e-6
_MUCH_LOWER = 0.05  # than the pooled AUC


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
    if worse := _worse(metrics, surely=True):
        yield f"the pooled AUC of {metrics['roc_auc']:.3f} hides a much lower one at {worse}"


def about_sites(metrics: Metrics) -> list[str]:
    """Return what to say under the table of each site's figures."""
    sure, unsure, said = _worse(metrics, surely=True), _worse(metrics, surely=False), []
    if sure:
        said.append(f"The pooled AUC of {metrics['roc_auc']:.3f} hides a much lower one at {sure}.")
    if unsure:
        why = "that may be noise" if metrics["privacy"] else "with those rows it may be chance"
        said.append(f"The AUC is {'also ' if sure else ''}much lower at {unsure}, but {why}.")
    if metrics["privacy"]:
        said.append("The figures include noise.")
    elif metrics["intervals"]:
        said.append("AUCs have 95% intervals.")
    if metrics["calibration_fit"]:
        said.append(
            "A calibration slope below 1 means that the probabilities are too extreme. O/E is the "
            f"rows of {quoted(metrics['event'])} observed, over those that the model expected."
        )
    return [" ".join(said)] if said else []


def _worse(metrics: Metrics, surely: bool) -> str:
    """List the sites with a much lower AUC. It is `surely` so if the whole interval is lower."""
    pooled, found = metrics["roc_auc"], []
    for name, site in (metrics["sites"] or {}).items():
        area, ends = site["roc_auc"], interval(site, "roc_auc")
        is_lower = None not in (pooled, area) and area <= pooled - _MUCH_LOWER
        if is_lower and bool(ends and ends[1] < pooled) == surely:
            found.append((area, name))
    return listed([f"{name} ({area:.3f})" for area, name in sorted(found)], 4)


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
