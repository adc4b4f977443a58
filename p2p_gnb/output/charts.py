"""Line charts and forest plots in SVG.

They are drawn without a plotting library, so that a report takes only milliseconds.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from p2p_gnb.batch import Array
from p2p_gnb.output.markup import Markup, tag
from p2p_gnb.sections import Axis, Chart, Forest, Panel

# Okabe and Ito's colours, which suit colour-blind readers. Further lines reuse them, dashed.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_DASHES = ("none", "60 30")

# Sizes in pixels.
_WIDTH = 300
_FULL_WIDTH = 760

_FOREST_WIDTH = 924
_FOREST_TOP = 26
_ROW_HEIGHT = 24
_PANEL_SPACING = 36
_LETTER_WIDTH = 8

_LONGEST_NAME = 44  # characters in the name of a forest plot's row


def line_chart(chart: Chart) -> Markup:
    title, height = chart.title, chart.height
    x, y = chart.x, chart.y
    longest = max([3, *map(len, _tick_labels(_ticks(y)))])
    width = _FULL_WIDTH if chart.wide else _WIDTH
    left = 23 + 7 * longest if y.title else 12
    right = width - 12
    top = 8
    bottom = height - (40 if x.title else 22)
    parts = [tag("path.axis", d=f"M{left} {bottom}H{right}")]
    ticks = _ticks(x)
    for text, at in zip(_tick_labels(ticks), _pixels(x, ticks, left, right), strict=True):
        parts += [
            tag("path.grid", d=f"M{at} {top}V{bottom}"),
            tag("text", text, x=at, y=bottom + 15),
        ]
    ticks = _ticks(y)
    for text, at in zip(_tick_labels(ticks), _pixels(y, ticks, bottom, top), strict=True):
        parts += [
            tag("path.grid", d=f"M{left} {at}H{right}"),
            tag("text.end", text, x=left - 6, y=at + 4),
        ]
    parts.append(tag("text.title", x.title or "", x=(left + right) / 2, y=height - 6))
    parts.append(
        tag("text.title", y.title or "", transform=f"translate(11 {bottom / 2}) rotate(-90)")
    )
    if chart.diagonal:
        parts.append(tag("path.chance", d=f"M{left} {bottom}L{right} {top}"))
    if chart.level is not None:
        (at,) = _pixels(y, [chart.level], bottom, top)
        parts.append(tag("path.chance", d=f"M{left} {at}H{right}"))
    for style, xs, ys, band in chart.series:
        # In tenths of a pixel, since integers are much quicker to print than floats.
        across, up = _pixels(x, xs, 10 * left, 10 * right), _pixels(y, ys, 10 * bottom, 10 * top)
        points = [point for point, _ in groupby(zip(across, up, strict=True))]
        stroke = _stroke(style)
        path = " ".join([f"{a},{b}" for a, b in points])
        fill = stroke["stroke"] if chart.filled or band else "none"
        parts.append(tag("polyline.band" if band else "polyline", points=path, fill=fill, **stroke))
        if chart.dots:
            parts += [
                tag("circle", cx=a / 10, cy=b / 10, r=2.5, fill=stroke["stroke"]) for a, b in points
            ]
    picture = tag("svg", parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
    return tag("figure.wide" if chart.wide else "figure", tag("figcaption", title), picture)


def legend(names: Sequence[str]) -> Markup:
    keys = (
        tag("svg", tag("path", d="M0 50h220", **_stroke(i)), viewBox="0 0 220 100")
        for i in range(len(names))
    )
    return tag("ul.legend", [tag("li", key, name) for key, name in zip(keys, names, strict=True)])


def forest_plot(forest: Forest) -> Markup:
    names = [n if len(n) <= _LONGEST_NAME else f"{n[: _LONGEST_NAME - 1]}…" for n in forest.names]
    left = _LETTER_WIDTH * max(map(len, names)) + _PANEL_SPACING // 2
    width = (_FOREST_WIDTH - left) // len(forest.panels)
    bottom = _FOREST_TOP + _ROW_HEIGHT * len(names)
    parts = []
    for row, name in enumerate(names, 1):
        kind = "text.name.last" if forest.pooled and row == len(names) else "text.name"
        parts.append(tag(kind, name, x=0, y=_middle(row) + 4))
    for number, panel in enumerate(forest.panels):
        start = left + number * width + _PANEL_SPACING // 2
        parts += _panel(panel, start, start + width - _PANEL_SPACING, bottom, forest.pooled)
    title = ", ".join(panel.axis.title or "" for panel in forest.panels)
    box = f"0 0 {_FOREST_WIDTH} {bottom + 22}"
    picture = tag("svg.forest", parts, viewBox=box, role="img", aria_label=title)
    return tag("figure.scroll", picture)


def _panel(panel: Panel, left: int, right: int, bottom: int, pooled: bool) -> Iterator[Markup]:
    axis = panel.axis
    ticks = _ticks(axis)
    yield tag("text.title", axis.title or "", x=(left + right) // 2, y=_FOREST_TOP - 10)
    for text, at in zip(_tick_labels(ticks), _pixels(axis, ticks, left, right), strict=True):
        yield tag("path.grid", d=f"M{at} {_FOREST_TOP}V{bottom}")
        yield tag("text", text, x=at, y=bottom + 16)
    for row in range(1, len(panel.estimates) + 1):
        yield tag("path.grid", d=f"M{left} {_middle(row)}H{right}")
    yield tag("path.axis", d=f"M{left} {bottom}H{right}")
    if panel.line is not None:
        (at,) = _pixels(axis, [panel.line], left, right)
        yield tag("path.chance", d=f"M{at} {_FOREST_TOP}V{bottom}")
    for row, (value, interval) in enumerate(panel.estimates, 1):
        if value is None:
            continue
        is_last = pooled and row == len(panel.estimates)
        x, *ends = _pixels(axis, [value, *(interval or ())], left, right)
        y = _middle(row)
        colour = _COLOURS[-1] if is_last else _COLOURS[0]
        if ends:
            yield tag("path", d=f"M{ends[0]} {y}H{ends[1]}", stroke=colour, stroke_width=2)
        if is_last:
            yield tag("path", d=f"M{x - 6} {y}l6 -6l6 6l-6 6z", fill=colour)
        else:
            yield tag("circle", cx=x, cy=y, r=4, fill=colour)


def _middle(row: int) -> int:
    """Return the y of a forest plot's row, counting the rows from 1."""
    return _FOREST_TOP + _ROW_HEIGHT * row - _ROW_HEIGHT // 2


def _ticks(axis: Axis) -> list[float]:
    if axis.title is None:
        return []
    if axis.logarithmic and axis.high > 5 * axis.low:
        return _log_ticks(axis)
    rough = (axis.high - axis.low) / 5.01
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
    first, last = math.ceil(axis.low / step), math.floor(axis.high / step + 1e-9)
    return [i * step for i in range(first, last + 1)]


def _log_ticks(axis: Axis) -> list[float]:
    first, last = math.floor(math.log10(axis.low)), math.ceil(math.log10(axis.high))
    powers = [p for p in range(first, last + 1) if p % (1 + (last - first) // 10) == 0]
    ticks = (n * 10.0**p for p in powers for n in ((1, 2, 5) if last - first <= 4 else (1,)))
    return [tick for tick in ticks if axis.low <= tick <= axis.high]


def _pixels(axis: Axis, values: Sequence[float] | Array, start: int, end: int) -> list[int]:
    """Return the pixel of each value on an axis from `start` to `end`, clipped to that range."""
    if axis.logarithmic:
        axis = Axis(axis.title, math.log(axis.low), math.log(axis.high))
        values = np.log(np.maximum(values, 1e-300))
    shares = (np.asarray(values, float) - axis.low) / (axis.high - axis.low)
    shares = np.minimum(np.maximum(shares, 0), 1)
    return list((start + shares * (end - start) + 0.5).astype(int).tolist())


def _stroke(style: int) -> dict[str, str]:
    dash, colour = divmod(style, len(_COLOURS))
    return {"stroke": _COLOURS[colour], "stroke_dasharray": _DASHES[dash]}


def _tick_labels(ticks: list[float]) -> list[str]:
    """Label ticks with as few digits as tell them apart. If labels are long, blank every other."""
    for digits in range(4, 18):
        labels = [f"{tick:.{digits}g}" for tick in ticks]
        if len(set(labels)) == len(labels):
            break
    crowded = max(map(len, labels), default=0) > 8
    return ["" if crowded and i % 2 else label for i, label in enumerate(labels)]
