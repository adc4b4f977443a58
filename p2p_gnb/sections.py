"""A result described as plain data, which the HTML report and the terminal both draw.

An analysis returns `Section`s, each holding paragraphs, tables and charts. Every string is plain
text, never markup. The terminal skips charts.
"""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Literal, NamedTuple

from p2p_gnb.batch import Array

MAX_SERIES = 14  # the most lines that a reader can tell apart in one chart
MAX_TERMINAL_COLUMNS = 12


class Cell(NamedTuple):
    """A table cell that needs more than a plain string."""

    text: str
    note: str = ""  # shown after the text, in small print or in brackets
    shade: float | None = None  # the strength of the background colour, from 0 to 1
    bad: bool = False  # whether that colour is red instead of blue
    code: bool = False  # whether the text is set in a fixed-width font
    indented: bool = False  # whether it is a row's heading that belongs under the one above


class Table(NamedTuple):
    """A table in which the first cell of each row is that row's heading.

    The style is "figures" for numbers, "words" for left-aligned text, or "heat" for shaded cells.
    Tables of "metrics" are figures whose columns line up from one table to the next. The first
    `text_columns` are aligned left in any style.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    style: Literal["figures", "words", "heat", "metrics"] = "figures"
    text_columns: int = 1

    def without_empty_columns(self) -> "Table":
        """Return the table less any column that has nothing below its heading."""
        kept = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return self._replace(
            header=[self.header[i] for i in kept],
            rows=[[row[i] for i in kept] for row in self.rows],
            text_columns=sum(i < self.text_columns for i in kept),
        )


class Series(NamedTuple):
    """One line of a chart.

    `style` is the line's index in the legend, and picks its colour. If `band` is true, the points
    are the outline of an area to shade, such as a confidence band.
    """

    style: int
    x: Sequence[float] | Array
    y: Sequence[float] | Array
    band: bool = False


class Axis(NamedTuple):
    """A chart's axis, from `low` to `high`. An axis without a title has no ticks either."""

    title: str | None
    low: float = 0.0
    high: float = 1.0
    logarithmic: bool = False


class Chart(NamedTuple):
    """A line chart."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    height: int = 280
    diagonal: bool = False  # whether to draw a dashed line from corner to corner
    dots: bool = False  # whether to mark each point
    filled: bool = False  # whether to fill the area that each line encloses
    level: float | None = None  # the y of a dashed horizontal line
    wide: bool = False  # whether the chart takes the full width of the page


class Charts(NamedTuple):
    """Charts that are drawn side by side and share one legend."""

    charts: Sequence[Chart]
    legend: Sequence[str] = ()


class Estimate(NamedTuple):
    """A point estimate, with the two ends of its confidence interval if it has one."""

    value: float | None
    interval: Sequence[float] | None = None


class Panel(NamedTuple):
    """One column of a forest plot: an estimate for each row, and a dashed reference `line`."""

    axis: Axis
    estimates: Sequence[Estimate]
    line: float | None = None


class Forest(NamedTuple):
    """A forest plot with a row for each name. If `pooled`, the last row summarises the others."""

    names: Sequence[str]
    panels: Sequence[Panel]
    pooled: bool = True


class Card(NamedTuple):
    """A headline figure, shown large in a box. `key` is its `id` in the HTML page."""

    key: str
    title: str
    value: str
    note: str = ""


class Cards(NamedTuple):
    """A row of headline figures."""

    cards: Sequence[Card]


class Lines(NamedTuple):
    """A list of short statements."""

    lines: Sequence[str]


Content = str | Table | Charts | Forest | Cards | Lines


class Medium(Flag):
    """Where a section is shown: in the HTML report, on the terminal, or in both."""

    PAGE = auto()
    TERMINAL = auto()
    BOTH = PAGE | TERMINAL


class Section(NamedTuple):
    """One part of a result: a title, an opening paragraph (`lead`) and the content below it.

    `key` is the section's `id` in the HTML page. A `local` section holds figures that never left
    this site, so the public report omits it.
    """

    key: str
    title: str
    lead: str
    content: Sequence[Content] = ()
    medium: Medium = Medium.PAGE
    local: bool = False


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def decimal(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def significant(value: float | None) -> str:
    """Format a value to four significant figures, but one from 1,000 to 1e9 as a whole number."""
    if value is None:
        return "–"
    if value == 0:
        return "0"
    if 999.95 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:#.4g}"


def span(interval: Sequence[float] | None, shown: Callable[[float], str] = decimal) -> str:
    """Format an interval as "LOW to HIGH". Return an empty string if there is no interval."""
    return " to ".join(map(shown, interval or ()))


def figure(value: float | None) -> str:
    """Format a metric for the terminal, with four decimals."""
    return "-" if value is None else f"{value:.4f}"
