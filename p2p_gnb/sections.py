"""A result described as plain data, which the report and the terminal both draw.

Every string is text, never markup. The terminal passes over charts.
"""

from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Literal, NamedTuple

from p2p_gnb.batch import Array

MAX_SERIES = 14  # that can be told apart in one chart
MAX_TERMINAL_COLUMNS = 12


class Cell(NamedTuple):
    """A cell with more than text. `shade`, from 0 to 1, colours it: red if `bad`, else blue."""

    text: str
    note: str = ""
    shade: float | None = None
    bad: bool = False
    code: bool = False


class Table(NamedTuple):
    """The first cell of each row heads it."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    style: Literal["figures", "words", "heat"] = "figures"


class Series(NamedTuple):
    """`style` is the series' place in the legend. A `band` is an outline, to shade."""

    style: int
    x: Sequence[float] | Array
    y: Sequence[float] | Array
    band: bool = False


class Axis(NamedTuple):
    """An axis without a title has no ticks either."""

    title: str | None
    low: float = 0.0
    high: float = 1.0
    logarithmic: bool = False


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    height: int = 280
    diagonal: bool = False
    dots: bool = False
    filled: bool = False
    level: float | None = None  # of a dashed line across it
    wide: bool = False  # if so, it has a row to itself


class Charts(NamedTuple):
    charts: Sequence[Chart]
    legend: Sequence[str] = ()


class Estimate(NamedTuple):
    value: float | None
    interval: Sequence[float] | None = None


class Panel(NamedTuple):
    """One figure for each row of a forest, and a dashed line to compare them with."""

    axis: Axis
    estimates: Sequence[Estimate]
    line: float | None = None


class Forest(NamedTuple):
    """A forest plot. If it is `pooled`, its last row sums up the others."""

    names: Sequence[str]
    panels: Sequence[Panel]
    pooled: bool = True


class Card(NamedTuple):
    key: str
    title: str
    value: str
    note: str = ""


class Cards(NamedTuple):
    cards: Sequence[Card]


class Lines(NamedTuple):
    """A list of short statements."""

    lines: Sequence[str]


Content = str | Table | Charts | Forest | Cards | Lines


class Medium(Flag):
    PAGE = auto()
    TERMINAL = auto()
    BOTH = PAGE | TERMINAL


class Section(NamedTuple):
    """`key` is its anchor in the page. A `local` one has figures that never left this site."""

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
    """For a figure in some column's own unit, which may be of any size."""
    if value is None:
        return "–"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e9 else f"{value:#.4g}" if value else "0"


def span(interval: Sequence[float] | None, shown: Callable[[float], str] = decimal) -> str:
    return " to ".join(map(shown, interval or ()))


def figure(value: float | None) -> str:
    """As the terminal shows a metric."""
    return "-" if value is None else f"{value:.4f}"
