"""A predictor's metrics in brief: for the terminal, and for setting beside others'."""

from p2p_gnb.evaluation.metrics import Metrics, right
from p2p_gnb.sections import MAX_TERMINAL_COLUMNS, Content, Lines, Medium, Section, Table, figure

_SHARES = ("precision", "recall", "f1")
_COUNTS = ("support", "tp", "fp", "tn", "fn")


def classification_report(metrics: Metrics, withheld: bool = False) -> Section:
    """As scikit-learn prints it. `metrics` need hold no more than a confusion matrix gives."""
    content: list[Content] = ["No test rows, so no metrics."]
    if metrics["rows"]:
        content = [_per_class(metrics), *_confusion(metrics), _overall(metrics)]
    elif withheld or metrics.get("privacy"):
        content = ["No global metrics were released."]
    return Section("classification", "", "", content, Medium.TERMINAL)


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


def _overall(metrics: Metrics) -> Lines:
    accuracy, rows = figure(metrics["accuracy"]), metrics["rows"]
    lines = [f"accuracy {accuracy}: {right(metrics):,} of {rows:,} test rows right"]
    if interval := (metrics.get("intervals") or {}).get("accuracy"):
        lines[0] += f" (95% interval {figure(interval[0])} to {figure(interval[1])})"
    if "roc_auc" in metrics:
        lines += [f"ROC AUC {figure(metrics['roc_auc'])}, log loss {figure(metrics['log_loss'])}"]
    if privacy := metrics.get("privacy"):
        lines += [f"These figures include noise, for privacy (epsilon {privacy['epsilon']:g})."]
    return Lines(lines)


def comparison(together: Metrics, alone: Metrics) -> Section:
    accuracies = f"{figure(together['accuracy'])} together, {figure(alone['accuracy'])} alone"
    line = f"Accuracy on this site's own test rows: {accuracies}"
    return Section("own-accuracy", "", "", [line], Medium.TERMINAL, local=True)


def main_figures(metrics: Metrics) -> dict[str, str]:
    keys = {"Accuracy": "accuracy", "ROC AUC": "roc_auc", "Log loss": "log_loss", "Brier": "brier"}
    figures = {title: figure(metrics[key]) for title, key in keys.items()}
    return {"Test rows": f"{metrics['rows']:,}", **figures}
