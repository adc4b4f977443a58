"""A forest plot in SVG: a row for each name, and a panel for each figure."""

from collections.abc import Iterator

from p2p_gnb.report.charts import COLOURS, labels_of, placed, ticks_of
from p2p_gnb.report.markup import Markup, tag
from p2p_gnb.sections import Forest, Panel

_WIDTH, _TOP, _ROW, _GAP = 924, 26, 24, 36
_LONGEST_NAME, _LETTER = 32, 8


def drawn(forest: Forest) -> Markup:
    names = [n if len(n) <= _LONGEST_NAME else f"{n[: _LONGEST_NAME - 1]}…" for n in forest.names]
    left = _LETTER * max(map(len, names)) + _GAP // 2
    width, bottom = (_WIDTH - left) // len(forest.panels), _TOP + _ROW * len(names)
    parts = []
    for row, name in enumerate(names, 1):
        kind = "text.name.last" if forest.pooled and row == len(names) else "text.name"
        parts.append(tag(kind, name, x=0, y=_middle(row) + 4))
    for number, panel in enumerate(forest.panels):
        start = left + number * width + _GAP // 2
        parts += _panel(panel, start, start + width - _GAP, bottom, forest.pooled)
    title = ", ".join(panel.axis.title or "" for panel in forest.panels)
    box = f"0 0 {_WIDTH} {bottom + 22}"
    picture = tag("svg.forest", parts, viewBox=box, role="img", aria_label=title)
    return tag("figure.scroll", picture)


def _middle(row: int) -> int:
    return _TOP + _ROW * row - _ROW // 2


def _panel(panel: Panel, left: int, right: int, bottom: int, pooled: bool) -> Iterator[Markup]:
    axis, ticks = panel.axis, ticks_of(panel.axis)
    yield tag("text.title", axis.title or "", x=(left + right) // 2, y=_TOP - 10)
    for text, at in zip(labels_of(ticks), placed(axis, ticks, left, right), strict=True):
        yield tag("path.grid", d=f"M{at} {_TOP}V{bottom}")
        yield tag("text", text, x=at, y=bottom + 16)
    for row in range(1, len(panel.estimates) + 1):
        yield tag("path.grid", d=f"M{left} {_middle(row)}H{right}")
    yield tag("path.axis", d=f"M{left} {bottom}H{right}")
    if panel.line is not None:
        (at,) = placed(axis, [panel.line], left, right)
        yield tag("path.chance", d=f"M{at} {_TOP}V{bottom}")
    for row, (value, interval) in enumerate(panel.estimates, 1):
        if value is None:
            continue
        y, is_last = _middle(row), pooled and row == len(panel.estimates)
        (x, *ends), colour = (
            placed(axis, [value, *(interval or ())], left, right),
            COLOURS[-is_last],
        )
        if ends:
            yield tag("path", d=f"M{ends[0]} {y}H{ends[1]}", stroke=colour, stroke_width=2)
        if is_last:
            yield tag("path", d=f"M{x - 6} {y}l6 -6l6 6l-6 6z", fill=colour)
        else:
            yield tag("circle", cx=x, cy=y, r=4, fill=colour)
