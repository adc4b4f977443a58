"""Metrics as records, and the one way in which they are drawn, whatever the outcome."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.sections import (
    Axis,
    Card,
    Cards,
    Cell,
    Estimate,
    Forest,
    Panel,
    Table,
    decimal,
    figure,
    significant,
    span,
)
from p2p_gnb.text import counted


class Figure(NamedTuple):
    """One metric of some rows. With an `axis`, it is plotted site by site.

    That plot has a line at the `ideal` value, or else at the pooled one. A metric of `any_size`
    is shown to four significant figures. `better` is 1 if a higher one is, and otherwise -1.
    """

    key: str
    title: str
    value: float | None = None
    interval: Sequence[float] | None = None
    note: str = ""
    axis: Literal["from 0", "to 1"] | None = None
    ideal: float | None = None
    any_size: bool = False
    better: int = -1
    name: str = ""  # within a sentence, if it is compared

    def text(self, shown: Callable[[float | None], str] = decimal) -> str:
        if isinstance(self.value, int):
            return f"{self.value:,}"
        return significant(self.value) if self.any_size else shown(self.value)


class Part(NamedTuple):
    """The figures of a fold, a site or all the rows."""

    name: str
    rows: int
    figures: Sequence[Figure]


def cards(figures: Sequence[Figure], metrics: Metrics, training_rows: float | None) -> Cards:
    each = []
    for found in figures:
        note = f"95% interval: {span(found.interval)}" if found.interval else found.note
        each.append(Card(found.key, found.title, found.text(), note))
    return Cards([*each, *sizes(metrics, training_rows)])


def sizes(metrics: Metrics, training_rows: float | None) -> Iterator[Card]:
    """`training_rows` are None if this run trained nothing."""
    tested = everywhere = "at all sites together"
    if training_rows is not None and metrics["folds"]:
        tested = f"in {len(metrics['folds'])} folds"
    elif training_rows is not None and metrics["sites"]:
        tested = "each site held out in turn"
    if metrics["rows"]:
        yield Card("tested", "Test rows", f"{metrics['rows']:,}", tested)
    if training_rows is not None:
        yield Card("trained", "Training rows", f"{training_rows:,.0f}", everywhere)


def in_a_line(figures: Sequence[Figure], rows: int, whose: str = "") -> str:
    each = ", ".join(f"{found.title} {found.text(figure)}" for found in figures)
    return f"On {whose}{counted(rows, 'test row')}: {each}"


def table(heading: str, parts: Sequence[Part]) -> Table:
    rows: list[list[str | Cell]] = [
        [name, f"{count:,}", *(Cell(found.text(), span(found.interval)) for found in figures)]
        for name, count, figures in parts
    ]
    return Table([heading, "Rows", *(found.title for found in parts[0].figures)], rows)


def forest(parts: Sequence[Part]) -> Forest:
    """The last part is the whole."""
    columns = zip(*(part.figures for part in parts), strict=True)
    panels = [_panel(column) for column in columns if column[-1].axis]
    return Forest([part.name for part in parts], panels)


def _panel(figures: Sequence[Figure]) -> Panel:
    pooled = figures[-1]
    line = pooled.value if pooled.ideal is None else pooled.ideal
    reached = [x for f in figures for x in (line, f.value, *(f.interval or ())) if x is not None]
    if pooled.axis == "to 1":
        axis = Axis(pooled.title, max(min([0.5, *reached]) - 0.02, 0), 1)
    else:
        axis = Axis(pooled.title, min([0, *reached]), 1.15 * max(reached, default=0) or 1)
    return Panel(axis, [Estimate(found.value, found.interval) for found in figures], line)
