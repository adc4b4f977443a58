"""A classifier's metrics, for the terminal."""

from collections.abc import Iterator

from p2p_gnb.evaluation.metrics import Metrics, average_precision, interval, rare_class, right
from p2p_gnb.sections import MAX_TERMINAL_COLUMNS, Content, Lines, Table, figure, span
from p2p_gnb.text import quoted

_SHARES = ("precision", "recall", "f1")
_COUNTS = ("support", "tp", "fp", "tn", "fn")


def classification_report(metrics: Metrics) -> list[Content]:
    """As scikit-learn prints it. A rare class goes first, since accuracy would hide it."""
    content: list[Content] = [_per_class(metrics), *_confusion(metrics)]
    if rare := rare_class(metrics):
        content.insert(0, _rare(metrics, rare))
    return [*content, Lines(list(_overall(metrics)))]


def _per_class(metrics: Metrics) -> Table:
    rows = [
        [name, *(figure(found[k]) for k in _SHARES), *(f"{found[k]:,}" for k in _COUNTS)]
        for name, found in metrics["per_class"].items()
    ]
    for mean in ("macro", "weighted"):
        shares = (figure(metrics[mean][k]) for k in _SHARES)
        rows.append([f"{mean} avg", *shares, f"{metrics['rows']:,}", *[""] * 4])
    return Table(["class", *_SHARES, "support", "TP", "FP", "TN", "FN"], rows)


def _confusion(metrics: Metrics) -> list[Table]:
    names = [*metrics["per_class"]]
    if len(names) > MAX_TERMINAL_COLUMNS:
        return []
    counts = zip(names, metrics["confusion_matrix"], strict=True)
    rows = [[name, *(f"{n:,}" for n in row)] for name, row in counts]
    return [Table(["true \\ predicted", *names], rows)]


def _within(ends: list[float] | None) -> str:
    return f" (95% interval {span(ends, figure)})" if ends else ""


def _rare(metrics: Metrics, name: str) -> Lines:
    found = metrics["per_class"][name]
    support, rows = found["support"], metrics["rows"]
    return Lines(
        [
            f"{quoted(name)} is rare: {support:,} of {rows:,} test rows",
            f"ROC AUC {figure(metrics['roc_auc'])}{_within(interval(metrics, 'roc_auc'))}",
            f"average precision {figure(average_precision(metrics, name))}, "
            f"where guessing gives {figure(support / rows)}",
            f"found {found['tp']:,} of {support:,} (recall {figure(found['recall'])}), "
            f"with {found['fp']:,} false (precision {figure(found['precision'])})",
        ]
    )


def _overall(metrics: Metrics) -> Iterator[str]:
    accuracy, rows, event = figure(metrics["accuracy"]), metrics["rows"], metrics["event"]
    if metrics["threshold"] is not None:
        yield f"{quoted(event)} is predicted from a probability of {metrics['threshold']} up"
    within = _within(interval(metrics, "accuracy"))
    yield f"accuracy {accuracy}: {right(metrics):,} of {rows:,} test rows right{within}"
    yield f"ROC AUC {figure(metrics['roc_auc'])}, log loss {figure(metrics['log_loss'])}"
    if ends := interval(metrics, "roc_auc"):
        yield f"95% interval of the AUC: {span(ends, figure)}"
    if fit := metrics["calibration_fit"]:
        yield (
            f"calibration for {quoted(event)}: slope {figure(fit['slope'])}, intercept "
            f"{figure(fit['intercept'])}, observed/expected {figure(fit['observed_expected'])}"
        )
    if privacy := metrics["privacy"]:
        yield f"These figures include noise, for privacy (epsilon {privacy['epsilon']:g})."
