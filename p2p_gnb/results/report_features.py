"""The report's section on how the features differ between the classes."""

import numpy as np

from p2p_gnb.learning.moments import Summary
from p2p_gnb.results import charts
from p2p_gnb.results.charts import Axis, Series
from p2p_gnb.results.markup import Markup, section, shaded, table, tag
from p2p_gnb.schema import Column, Floats, Schema

_MAX_NUMERIC = 12
_MAX_CATEGORICAL = 6
_MAX_CATEGORIES = 10
_STEPS = np.linspace(-3.5, 3.5, 29)  # standard deviations


def features(schema: Schema, summary: Summary) -> Markup:
    classes = np.sort(np.argsort(-summary.rows, kind="stable")[: charts.MAX_SERIES])
    names = [schema.class_names[label] for label in classes]
    shares = summary.rows / summary.rows.sum()
    between = shares @ np.square(summary.mean - shares @ summary.mean)
    varied = np.flatnonzero(summary.overall_variance > 0)
    ranked = varied[np.argsort(-between[varied] / summary.overall_variance[varied], kind="stable")]
    numeric = schema.numeric
    bells = [
        _bells(schema.features[numeric[i]], summary, classes, i) for i in ranked[:_MAX_NUMERIC]
    ]
    counted = sorted(
        zip(schema.categorical, summary.categories, strict=True),
        key=lambda pair: -_unevenness(pair[1]),
    )
    tables = [
        _shares(schema.features[i], names, counts[classes])
        for i, counts in counted[:_MAX_CATEGORICAL]
    ]
    explanation = "From all sites' training rows, with the most telling features first."
    if bells:
        explanation += " A bell shows a class's mean and spread, not its true shape."
    if (shown := len(bells) + len(tables)) < len(schema.features):
        explanation += f" These are {shown} of {len(schema.features):,} features."
    legend = charts.legend(names) if bells else ""
    return section(
        "features",
        "What sets the classes apart",
        explanation,
        legend,
        tag("div.charts", bells),
        tables,
    )


def _bells(feature: Column, summary: Summary, classes: np.ndarray, index: int) -> Markup:
    # A class that is nearly constant would be a spike that flattens all the others.
    least = max(
        np.sqrt(summary.overall_variance[index]) / 6, abs(summary.overall_mean[index]) * 1e-12
    )
    series = []
    for style, label in enumerate(classes):
        if summary.known[label, index]:
            spread = max(np.sqrt(summary.variance[label, index]), least)
            x = summary.mean[label, index] + spread * _STEPS
            series.append(Series(style, x, np.exp(-0.5 * _STEPS**2) / spread))
    if not series:
        return Markup("")
    xs, ys = np.array([s.x for s in series]), np.array([s.y for s in series])
    return charts.lines(
        feature.name, Axis("", xs.min(), xs.max()), Axis(None, 0, ys.max()), series, 120, "fill"
    )


def _unevenness(counts: Floats) -> float:
    """How far the classes' shares of the categories are from the overall ones."""
    total = max(counts.sum(), 1)
    return float(np.abs(counts - np.outer(counts.sum(axis=1), counts.sum(axis=0)) / total).sum())


def _shares(feature: Column, names: list[str], counts: Floats) -> Markup:
    common = np.sort(np.argsort(-counts.sum(axis=0), kind="stable")[:_MAX_CATEGORIES])
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[:, common]
    rows = [
        [name, *(shaded(f"{share:.0%}", share) for share in row)]
        for name, row in zip(names, shares, strict=True)
    ]
    return table([feature.name, *(feature.categories[i].name for i in common)], rows, "heat")
