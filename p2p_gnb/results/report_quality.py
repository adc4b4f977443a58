"""The report's sections on how good the model is."""

from collections.abc import Iterator
from typing import Any

from p2p_gnb.learning.metrics import Metrics, right
from p2p_gnb.results import charts
from p2p_gnb.results.charts import Axis, Series
from p2p_gnb.results.markup import (
    Content,
    Markup,
    decimal,
    join,
    percent,
    section,
    shaded,
    table,
    tag,
)

_MAX_MATRIX_CLASSES = 16


def _range(interval: list[float] | None) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}" if interval else ""


def headline(metrics: Metrics, training_rows: float) -> Markup:
    rows, interval = metrics["rows"], (metrics["intervals"] or {}).get("accuracy")
    tested = f"in {len(metrics['folds'])} folds" if metrics["folds"] else "at all sites together"
    cards = [
        (
            "accuracy",
            "Accuracy",
            percent(metrics["accuracy"]),
            interval and f"95% interval: {_range(interval)}",
        ),
        ("auc", "ROC AUC", decimal(metrics["roc_auc"]), "0.5 is chance, 1 is perfect"),
        ("tested", "Test rows", f"{rows:,}", tested),
        ("trained", "Training rows", f"{training_rows:,.0f}", "at all sites together"),
    ]
    sentence = "No rows were tested, so nothing here says how good the model is."
    if rows:
        commonest = max(figures["support"] for figures in metrics["per_class"].values())
        sentence = (
            f"The model was right for {right(metrics):,} of {rows:,} test rows. Always answering "
            f"with the commonest class would have been right for {percent(commonest / rows)}."
        )
    if metrics["privacy"]:
        noted = f"{sentence} These figures include noise, added for privacy."
        sentence = noted if rows else "This private run released no figures on test rows."
    boxes = [
        tag("div.card", name, tag("b", value, id=key), tag("small", note or ""))
        for key, name, value, note in cards
    ]
    return join(tag("div.cards", boxes), tag("p", sentence))


def sections(metrics: Metrics) -> Iterator[Markup]:
    if metrics["rows"]:
        yield section(
            "classes",
            "Where it is right and wrong",
            "Recall (sensitivity) is the share of a class that the model finds. Precision "
            "(predictive value) is how often it is right when it names that class. Specificity is "
            "the share of the other rows that it does not mistake for that class.",
            _confusion(metrics),
            _per_class(metrics),
        )
        yield _curves(metrics)
    if metrics["rows"] and metrics["folds"]:
        yield _folds(metrics["folds"])


def _confusion(metrics: Metrics) -> Markup:
    names, matrix = [*metrics["per_class"]], metrics["confusion_matrix"]
    if len(names) > _MAX_MATRIX_CLASSES:
        cells = [
            (n, i, j) for i, row in enumerate(matrix) for j, n in enumerate(row) if n and i != j
        ]
        worst = [[names[i], names[j], f"{n:,}"] for n, i, j in sorted(cells, reverse=True)[:10]]
        return table(["Commonest mistakes: true class", "Predicted", "Rows"], worst)
    rows = [
        [
            name,
            *(
                shaded(f"{n:,}", n / max(sum(row), 1), "blue" if i == j else "red")
                for j, n in enumerate(row)
            ),
        ]
        for i, (name, row) in enumerate(zip(names, matrix, strict=True))
    ]
    return table(["True ↓ Predicted →", *names], rows, "heat")


def _per_class(metrics: Metrics) -> Markup:
    intervals, rows = metrics["intervals"], []
    for name, found in metrics["per_class"].items():
        shares: list[Content] = [
            [
                percent(found[key]),
                " ",
                tag("small", _range(intervals[key][name]) if intervals else ""),
            ]
            for key in ("recall", "precision")
        ]
        others = found["tn"] + found["fp"]
        specificity = percent(found["tn"] / others if others else None)
        rows.append(
            [
                name,
                f"{found['support']:,}",
                *shares,
                specificity,
                decimal(found["f1"]),
                decimal(found["roc_auc"]),
            ]
        )
    return table(
        ["Class", "Test rows", "Recall", "Precision", "Specificity", "F1", "ROC AUC"], rows
    )


def _curves(metrics: Metrics) -> Markup:
    support = {name: found["support"] for name, found in metrics["per_class"].items()}
    largest = sorted(support, key=lambda name: -support[name])[: charts.MAX_SERIES]
    names = [name for name in support if name in largest]
    roc, precision, calibration = [], [], []
    for style, name in enumerate(names):
        if curve := metrics["curves"][name]:
            roc.append(Series(style, [0, *curve["false_positive_rate"]], [0, *curve["recall"]]))
            precision.append(
                Series(style, [0, *curve["recall"]], [curve["precision"][0], *curve["precision"]])
            )
        if found := (metrics["calibration"] or {}).get(name):
            enough = [i for i, rows in enumerate(found["rows"]) if rows >= 5]
            calibration.append(
                Series(
                    style, *([found[key][i] for i in enough] for key in ("predicted", "observed"))
                )
            )
    figures = [
        charts.lines("ROC", Axis("False positive rate"), Axis("Recall"), roc, marks="diagonal"),
        charts.lines("Precision and recall", Axis("Recall"), Axis("Precision"), precision),
    ]
    explanation = "Each line is one class against the rest. In the first two, higher is better."
    if calibration:
        axes = Axis("Predicted probability"), Axis("Observed share")
        figures.append(charts.lines("Calibration", *axes, calibration, marks="diagonal dots"))
        explanation += (
            " Probabilities can be taken at face value where the third, which shows groups of five "
            "or more rows, follows the diagonal."
        )
    if len(names) < len(support):
        explanation += f" These are the {len(names)} largest classes."
    log_loss, brier = decimal(metrics["log_loss"]), decimal(metrics["brier"])
    losses = f"Log loss {log_loss}, Brier score {brier}. For both, lower is better."
    return section(
        "curves",
        "Curves",
        explanation,
        charts.legend(names),
        tag("div.charts", figures),
        tag("p.lead", losses),
    )


def _folds(folds: list[dict[str, Any]]) -> Markup:
    rows = [
        [
            str(number),
            f"{fold['rows']:,}",
            percent(fold["accuracy"]),
            *map(decimal, (fold["macro"]["f1"], fold["roc_auc"], fold["log_loss"])),
        ]
        for number, fold in enumerate(folds, 1)
    ]
    explanation = (
        "Each fold was tested with a model trained on the others. The final model uses every row."
    )
    return section(
        "folds",
        "Cross-validation",
        explanation,
        table(["Fold", "Rows", "Accuracy", "Macro F1", "ROC AUC", "Log loss"], rows),
    )


def comparison(name: str, together: Metrics, alone: Metrics | None) -> Markup:
    title = ["Was joining worth it? ", tag("span.badge", "this site's own; never sent")]
    rows = together["rows"]
    if alone is None or not rows:
        return section(
            "comparison", title, f"{name} needs both training and test rows of its own to tell."
        )
    gain = right(together) - right(alone)
    verdict = f"{abs(gain):,} {'more' if gain > 0 else 'fewer'}" if gain else "the same number"
    explanation = (
        f"On the {rows:,} test rows of {name}, the federated model gets {verdict} right, compared "
        f"with the model that {name} would have trained alone. A few rows either way may be chance."
    )
    lines = [
        [
            label,
            f"{right(m):,}",
            percent(m["accuracy"]),
            percent(m["macro"]["recall"]),
            decimal(m["macro"]["f1"]),
        ]
        for label, m in (("Together", together), ("Alone", alone))
    ]
    return section(
        "comparison",
        title,
        explanation,
        table(["Trained", "Rows right", "Accuracy", "Mean recall", "Macro F1"], lines),
    )
