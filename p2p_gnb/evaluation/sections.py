"""The report's sections on how good a predictor is."""

from collections.abc import Iterator
from typing import Any

from p2p_gnb.evaluation.metrics import Metrics, ratio, right
from p2p_gnb.sections import (
    MAX_SERIES,
    Axis,
    Card,
    Cards,
    Cell,
    Chart,
    Charts,
    Section,
    Series,
    Table,
    decimal,
    percent,
)

_MAX_MATRIX_CLASSES = 16


def quality(metrics: Metrics, training_rows: float) -> Iterator[Section]:
    yield _headline(metrics, training_rows)
    if not metrics["rows"]:
        return
    yield Section(
        "classes",
        "Where it is right and wrong",
        "Recall (sensitivity) is the share of a class that the model finds. Precision "
        "(predictive value) is how often it is right when it names that class. Specificity is "
        "the share of the other rows that it does not mistake for that class.",
        [_confusion(metrics), _per_class(metrics)],
    )
    yield _curves(metrics)
    if metrics["folds"]:
        yield _folds(metrics["folds"])


def _range(interval: list[float] | None) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else ""


def _headline(metrics: Metrics, training_rows: float) -> Section:
    rows, interval = metrics["rows"], (metrics["intervals"] or {}).get("accuracy")
    tested = f"in {len(metrics['folds'])} folds" if metrics["folds"] else "at all sites together"
    within = f"95% interval: {_range(interval)}" if interval else ""
    cards = [
        Card("accuracy", "Accuracy", percent(metrics["accuracy"]), within),
        Card("auc", "ROC AUC", decimal(metrics["roc_auc"]), "0.5 is chance, 1 is perfect"),
        Card("tested", "Test rows", f"{rows:,}", tested),
        Card("trained", "Training rows", f"{training_rows:,.0f}", "at all sites together"),
    ]
    sentence = "There are no figures on test rows, so nothing here says how good the model is."
    if rows:
        commonest = max(figures["support"] for figures in metrics["per_class"].values())
        sentence = (
            f"The model was right for {right(metrics):,} of {rows:,} test rows. Always answering "
            f"with the commonest class would have been right for {percent(commonest / rows)}."
        )
    if metrics["privacy"]:
        noted = f"{sentence} These figures include noise, added for privacy."
        sentence = noted if rows else "This private run released no figures on test rows."
    return Section("headline", "", "", [Cards(cards), sentence])


def _confusion(metrics: Metrics) -> Table:
    names, matrix = [*metrics["per_class"]], metrics["confusion_matrix"]
    if len(names) > _MAX_MATRIX_CLASSES:
        cells = [
            (n, i, j) for i, row in enumerate(matrix) for j, n in enumerate(row) if n and i != j
        ]
        worst = [[names[i], names[j], f"{n:,}"] for n, i, j in sorted(cells, reverse=True)[:10]]
        return Table(["Commonest mistakes: true class", "Predicted", "Rows"], worst)
    rows: list[list[str | Cell]] = []
    for i, (name, row) in enumerate(zip(names, matrix, strict=True)):
        whole = max(sum(row), 1)
        rows.append([name, *(Cell(f"{n:,}", "", n / whole, i != j) for j, n in enumerate(row))])
    return Table(["True ↓ Predicted →", *names], rows, "heat")


def _per_class(metrics: Metrics) -> Table:
    intervals, rows = metrics["intervals"], []
    for name, found in metrics["per_class"].items():
        shares = [
            Cell(percent(found[key]), _range(intervals[key][name]) if intervals else "")
            for key in ("recall", "precision")
        ]
        specificity = percent(ratio(found["tn"], found["tn"] + found["fp"]))
        scores = map(decimal, (found["f1"], found["roc_auc"]))
        rows.append([name, f"{found['support']:,}", *shares, specificity, *scores])
    header = ["Class", "Test rows", "Recall", "Precision", "Specificity", "F1", "ROC AUC"]
    return Table(header, rows)


def _curves(metrics: Metrics) -> Section:
    support = {name: found["support"] for name, found in metrics["per_class"].items()}
    largest = sorted(support, key=lambda name: -support[name])[:MAX_SERIES]
    names = [name for name in support if name in largest]
    roc, precision, calibration = [], [], []
    for style, name in enumerate(names):
        if curve := metrics["curves"][name]:
            recall = [0, *curve["recall"]]
            roc.append(Series(style, [0, *curve["false_positive_rate"]], recall))
            precision.append(Series(style, recall, [curve["precision"][0], *curve["precision"]]))
        if found := (metrics["calibration"] or {}).get(name):
            enough = [i for i, rows in enumerate(found["rows"]) if rows >= 5]
            x, y = ([found[key][i] for i in enough] for key in ("predicted", "observed"))
            calibration.append(Series(style, x, y))
    charts = [
        Chart("ROC", Axis("False positive rate"), Axis("Recall"), roc, diagonal=True),
        Chart("Precision and recall", Axis("Recall"), Axis("Precision"), precision),
    ]
    lead = "Each line is one class against the rest. In the first two, higher is better."
    if calibration:
        axes = Axis("Predicted probability"), Axis("Observed share")
        charts.append(Chart("Calibration", *axes, calibration, diagonal=True, dots=True))
        lead += (
            " Probabilities can be taken at face value where the third, which shows groups of five "
            "or more rows, follows the diagonal."
        )
    if len(names) < len(support):
        lead += f" These are the {len(names)} largest classes."
    log_loss, brier = decimal(metrics["log_loss"]), decimal(metrics["brier"])
    losses = f"Log loss {log_loss}, Brier score {brier}. For both, lower is better."
    return Section("curves", "Curves", lead, [Charts(charts, names), losses])


def _folds(folds: list[dict[str, Any]]) -> Section:
    rows = [
        [
            str(number),
            f"{fold['rows']:,}",
            percent(fold["accuracy"]),
            *map(decimal, (fold["macro"]["f1"], fold["roc_auc"], fold["log_loss"])),
        ]
        for number, fold in enumerate(folds, 1)
    ]
    return Section(
        "folds",
        "Cross-validation",
        "Each fold was tested with a model trained on the others. The final model uses every row.",
        [Table(["Fold", "Rows", "Accuracy", "Macro F1", "ROC AUC", "Log loss"], rows)],
    )


def comparison(together: Metrics, alone: Metrics | None) -> Section:
    """Both are on this site's own test rows."""
    section = Section("comparison", "Was joining worth it?", "", local=True)
    if alone is None:
        return section._replace(lead="A site needs both training and test rows of its own to tell.")
    gain = right(together) - right(alone)
    verdict = f"{abs(gain):,} {'more' if gain > 0 else 'fewer'}" if gain else "the same number"
    lead = (
        f"On this site's {together['rows']:,} test rows, the federated model gets {verdict} right, "
        "compared with the model that the site would have trained alone. A few rows either way "
        "may be chance."
    )
    rows = [
        [
            label,
            f"{right(m):,}",
            percent(m["accuracy"]),
            percent(m["macro"]["recall"]),
            decimal(m["macro"]["f1"]),
        ]
        for label, m in (("Together", together), ("Alone", alone))
    ]
    header = ["Trained", "Rows right", "Accuracy", "Mean recall", "Macro F1"]
    return section._replace(lead=lead, content=[Table(header, rows)])
