"""Naive Bayes's own section: how the features differ between the classes."""

from collections.abc import Iterator

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.sections import MAX_SERIES, Axis, Cell, Chart, Charts, Section, Series, Table
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.summary import Summary

_MAX_NUMERIC = 12
_MAX_CATEGORICAL = 6
_MAX_CATEGORIES = 10
_STEPS = np.linspace(-3.5, 3.5, 29)  # standard deviations


def sections(schema: Schema, summary: Summary, least: int) -> Iterator[Section]:
    classes = np.sort(np.argsort(-summary.rows, kind="stable")[:MAX_SERIES])
    names = [schema.class_names[label] for label in classes]
    shares = summary.rows / summary.rows.sum()
    between = shares @ np.square(summary.mean - shares @ summary.mean)
    varied = np.flatnonzero(summary.overall_variance > 0)
    ranked = varied[np.argsort(-between[varied] / summary.overall_variance[varied], kind="stable")]
    numeric = schema.numeric
    drawn, is_lone = ranked[:_MAX_NUMERIC], summary.shows_one_value & (least > 1)
    bells = [_bells(schema.features[numeric[i]], summary, classes, i, is_lone) for i in drawn]
    counted = sorted(
        zip(schema.categorical, summary.categories, strict=True),
        key=lambda pair: -_unevenness(pair[1]),
    )
    tables = [
        _shares(schema.features[i], names, counts, summary.rows, classes, least)
        for i, counts in counted[:_MAX_CATEGORICAL]
    ]
    lead = "From all sites' training rows, with the most telling features first."
    if bells:
        lead += " A bell shows a class's mean and spread, not its true shape."
    if is_lone[classes][:, drawn].any():
        lead += " A bell that would give one person's value is left out."
    if (shown := len(bells) + len(tables)) < len(schema.features):
        lead += f" These are {shown} of {len(schema.features):,} features."
    if any(small_counts.HIDDEN in row for table in tables for row in table.rows):
        lead += f" A share that would show a small count is {small_counts.HIDDEN}."
    charts = [Charts([*filter(None, bells)], names)] if bells else []
    yield Section("features", "What sets the classes apart", lead, [*charts, *tables])


def _bells(
    feature: Column, summary: Summary, classes: Ints, index: int, is_lone: Array
) -> Chart | None:
    # A class that is nearly constant would be a spike that flattens all the others.
    least = max(
        np.sqrt(summary.overall_variance[index]) / 6, abs(summary.overall_mean[index]) * 1e-12
    )
    series = []
    for style, label in enumerate(classes):
        if summary.known[label, index] and not is_lone[label, index]:
            spread = max(np.sqrt(summary.variance[label, index]), least)
            x = summary.mean[label, index] + spread * _STEPS
            series.append(Series(style, x, np.exp(-0.5 * _STEPS**2) / spread))
    if not series:
        return None
    xs, ys = np.array([s.x for s in series]), np.array([s.y for s in series])
    axes = Axis("", xs.min(), xs.max()), Axis(None, 0, ys.max())
    return Chart(feature.name, *axes, series, 120, filled=True)


def _unevenness(counts: Floats) -> float:
    """How far the classes' shares of the categories are from the overall ones."""
    total = max(counts.sum(), 1)
    return float(np.abs(counts - np.outer(counts.sum(axis=1), counts.sum(axis=0)) / total).sum())


def _shares(
    feature: Column, names: list[str], counts: Floats, sizes: Floats, classes: Ints, least: int
) -> Table:
    """A share of a class gives its count back, so it passes the same filter as a description's."""
    with_missing = np.vstack([counts.T, sizes - counts.sum(axis=1)]).astype(np.int64)
    is_hidden = small_counts.marks(with_missing, least).T > small_counts.SHOWN
    common = np.sort(np.argsort(-counts[classes].sum(axis=0), kind="stable")[:_MAX_CATEGORIES])
    rows: list[list[str | Cell]] = []
    for name, label in zip(names, classes, strict=True):
        shares = np.where(
            is_hidden[label, :-1], np.nan, counts[label] / max(counts[label].sum(), 1)
        )
        cells = (
            small_counts.HIDDEN if np.isnan(x) else Cell(f"{x:.0%}", shade=x)
            for x in shares[common]
        )
        rows.append([name, *cells])
    return Table([feature.name, *(feature.categories[i].name for i in common)], rows, "heat")
