"""What is shown of a classifier beside its figures: in the report, and on the terminal."""

from collections.abc import Callable, Iterator

from p2p_gnb.evaluation.figures import sizes
from p2p_gnb.evaluation.metrics import (
    Metrics,
    average_precision,
    interval,
    rare_class,
    ratio,
    right,
    supports,
)
from p2p_gnb.evaluation.scores.calibration import LEAST_GROUP
from p2p_gnb.sections import (
    MAX_SERIES,
    MAX_TERMINAL_COLUMNS,
    Axis,
    Card,
    Cards,
    Cell,
    Chart,
    Charts,
    Content,
    Lines,
    Section,
    Series,
    Table,
    decimal,
    figure,
    percent,
    span,
)
from p2p_gnb.text import quoted

_MAX_MATRIX_CLASSES = 16
_SHARES = ("precision", "recall", "f1")
_COUNTS = ("support", "tp", "fp", "tn", "fn")


def details(metrics: Metrics) -> Iterator[Section]:
    yield Section(
        "classes",
        "Where it is right and wrong",
        "Recall (sensitivity) is the share of a class that the model finds. Precision "
        "(predictive value) is how often it is right when it names that class. Specificity is "
        "the share of the other rows that it does not mistake for that class.",
        [_confusion(metrics), _per_class(metrics)],
    )
    yield _curves(metrics)


def _within(ends: list[float] | None, shown: Callable[[float], str] = percent) -> str:
    return f"95% interval: {span(ends, shown)}" if ends else ""


def headline(metrics: Metrics, training_rows: float | None) -> list[Content]:
    rows, rare = metrics["rows"], rare_class(metrics)
    note = _within(interval(metrics, "roc_auc"), decimal) or "0.5 is chance, 1 is perfect"
    auc = Card("auc", "ROC AUC", decimal(metrics["roc_auc"]), note)
    if rare:
        cards = [auc, *_rare_cards(metrics, rare)]
        sentences = [_of_rare(metrics, rare)]
        if training_rows is not None:
            sentences += [f"The model was trained on {training_rows:,.0f} rows."]
    else:
        note = _within(interval(metrics, "accuracy"))
        accuracy = Card("accuracy", "Accuracy", percent(metrics["accuracy"]), note)
        cards = [accuracy, auc, *sizes(metrics, training_rows)]
        sentences = [f"The model was right for {right(metrics):,} of {rows:,} test rows."]
        sentences.append(_always(metrics))
    if (threshold := metrics["threshold"]) is not None:
        sentences += [
            f"It predicts {quoted(metrics['event'])} from a probability of {threshold} up."
        ]
    if metrics["privacy"]:
        sentences += ["These figures include noise, added for privacy."]
    return [Cards(cards), " ".join(sentences)]


def _rare_cards(metrics: Metrics, name: str) -> list[Card]:
    found = metrics["per_class"][name]
    tp, support, average = found["tp"], found["support"], average_precision(metrics, name)
    chance = f"guessing gives {decimal(support / metrics['rows'])}"
    named = f"{tp:,} right of {tp + found['fp']:,} predicted"
    return [
        Card("average-precision", "Average precision", decimal(average), chance),
        Card(
            "recall",
            f"Recall of {quoted(name, 20)}",
            percent(found["recall"]),
            f"{tp:,} found of {support:,}",
        ),
        Card("precision", "Precision", percent(found["precision"]), named),
    ]


def _always(metrics: Metrics) -> str:
    share = percent(max(supports(metrics).values()) / metrics["rows"])
    return f"Always answering with the commonest class would have been right for {share}."


def _of_rare(metrics: Metrics, name: str) -> str:
    found = metrics["per_class"][name]
    return (
        f"The class {quoted(name)} is rare: {found['support']:,} of {metrics['rows']:,} test rows, "
        f"and the model found {found['tp']:,} of them. Its accuracy of "
        f"{percent(metrics['accuracy'])} says little. {_always(metrics)}"
    )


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
            Cell(percent(found[key]), span(intervals[key][name], percent) if intervals else "")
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
    lead, chance = "Each line is one class against the rest.", None
    if metrics["event"]:  # the other class's lines would mirror these, and stretch the axes
        names = [rare_class(metrics) or metrics["event"]]
        lead = f"These are for {quoted(names[0])}."
        chance = support[names[0]] / metrics["rows"]
    roc, precision, calibration = [], [], []
    for style, name in enumerate(names):
        if curve := metrics["curves"][name]:
            recall = [0, *curve["recall"]]
            roc.append(Series(style, [0, *curve["false_positive_rate"]], recall))
            precision.append(Series(style, recall, [curve["precision"][0], *curve["precision"]]))
        if found := (metrics["calibration"] or {}).get(name):
            enough = [i for i, rows in enumerate(found["rows"]) if rows >= LEAST_GROUP]
            x, y = ([found[key][i] for i in enough] for key in ("predicted", "observed"))
            calibration += [Series(style, x, y)] * bool(enough)
    _, highest = _fitted([value for series in precision for value in series.y])
    axes = Axis("Recall"), Axis("Precision", 0, highest)
    charts = [
        Chart("ROC", Axis("False positive rate"), Axis("Recall"), roc, diagonal=True),
        Chart("Precision and recall", *axes, precision, level=chance),
    ]
    lead += " In the first two, higher is better, and a dashed line is chance."
    if calibration:
        ends = _fitted([value for line in calibration for value in (*line.x, *line.y)])
        axes = Axis("Predicted probability", *ends), Axis("Observed share", *ends)
        charts.append(Chart("Calibration", *axes, calibration, diagonal=True, dots=True))
        lead += (
            " Probabilities can be taken at face value where the third, which shows groups of "
            "about equal size, follows the diagonal."
        )
    if 1 < len(names) < len(support):
        lead += f" These are the {len(names)} largest classes."
    log_loss, brier = decimal(metrics["log_loss"]), decimal(metrics["brier"])
    losses = f"Log loss {log_loss}, Brier score {brier}. For both, lower is better."
    drawn = Charts(charts, names if len(names) > 1 else ())
    return Section("curves", "Curves", lead, [drawn, losses, *_fit(metrics)])


def _fitted(shares: list[float]) -> tuple[float, float]:
    """The ends of an axis that holds these with a little room, and starts at 0 if near it."""
    low, high = min(shares, default=0), max(shares, default=1)
    room = max(high - low, high / 10, 1e-5) / 10
    return low - room if low > high / 2 else 0, min(high + room, 1)


def _fit(metrics: Metrics) -> Iterator[str]:
    if fit := metrics["calibration_fit"]:
        yield (
            f"For {quoted(metrics['event'])}, the calibration slope is {decimal(fit['slope'])} and "
            f"the intercept {decimal(fit['intercept'])}, where 1 and 0 are ideal; a slope below 1 "
            "means that the probabilities are too extreme. Observed over expected is "
            f"{decimal(fit['observed_expected'])}; above 1, the model expects too few."
        )


def classification_report(metrics: Metrics) -> list[Content]:
    """As scikit-learn prints it. A rare class goes first, since accuracy would hide it."""
    content: list[Content] = [_printed_classes(metrics), *_printed_confusion(metrics)]
    if rare := rare_class(metrics):
        content.insert(0, _rare(metrics, rare))
    return [*content, Lines(list(_overall(metrics)))]


def _printed_classes(metrics: Metrics) -> Table:
    rows = [
        [name, *(figure(found[k]) for k in _SHARES), *(f"{found[k]:,}" for k in _COUNTS)]
        for name, found in metrics["per_class"].items()
    ]
    for mean in ("macro", "weighted"):
        shares = (figure(metrics[mean][k]) for k in _SHARES)
        rows.append([f"{mean} avg", *shares, f"{metrics['rows']:,}", *[""] * 4])
    return Table(["class", *_SHARES, "support", "TP", "FP", "TN", "FN"], rows)


def _printed_confusion(metrics: Metrics) -> list[Table]:
    names = [*metrics["per_class"]]
    if len(names) > MAX_TERMINAL_COLUMNS:
        return []
    counts = zip(names, metrics["confusion_matrix"], strict=True)
    rows = [[name, *(f"{n:,}" for n in row)] for name, row in counts]
    return [Table(["true \\ predicted", *names], rows)]


def _in_brackets(ends: list[float] | None) -> str:
    return f" (95% interval {span(ends, figure)})" if ends else ""


def _rare(metrics: Metrics, name: str) -> Lines:
    found = metrics["per_class"][name]
    support, rows = found["support"], metrics["rows"]
    return Lines(
        [
            f"{quoted(name)} is rare: {support:,} of {rows:,} test rows",
            f"ROC AUC {figure(metrics['roc_auc'])}{_in_brackets(interval(metrics, 'roc_auc'))}",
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
    within = _in_brackets(interval(metrics, "accuracy"))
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
