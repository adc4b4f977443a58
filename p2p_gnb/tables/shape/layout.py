"""Finding where a table starts among the first rows of a file or a sheet: below any titles."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Column
from p2p_gnb.tables import cells
from p2p_gnb.tables.grid import MAX_COLUMNS, Expected
from p2p_gnb.tables.header import lookup_of
from p2p_gnb.tables.shape import headings
from p2p_gnb.tables.spellings import Lookup

HEAD_ROWS = 100  # the table must start within these


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class Layout(NamedTuple):
    """Of the ways to read a file, the highest `fit` wins. `header_line` is 0 if there is none."""

    header: list[str]
    header_line: int
    first_line: int
    fit: tuple[int, ...]
    sure: bool = False

    def place(self, name: str, unit: str) -> str:
        return f"{name}, {unit} {self.header_line}" if self.header_line else f"{name}, --columns"

    def fact(self, unit: str) -> str:
        if self.header_line:
            return f"header on {unit} {self.header_line}"
        return f"no header, data from {unit} {self.first_line}"


def is_blank(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip()


def warn_of_blanks(spans: Iterable[tuple[int, int]], where: str) -> None:
    """`spans` are each row's first and last line. Predictions are often pasted beside the rows."""
    if line := next((last + 1 for (_, last), (first, _) in pairwise(spans) if first > last + 1), 0):
        text = (
            "is blank and gets no prediction, so match the output to the table by a --keep column"
        )
        events.warn(Topic.TABLES, f"{where} {line} {text}")


def filled_width(row: Sequence[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((i for i in range(len(row), 0, -1) if row[i - 1].strip()), 0)


def find(
    rows: Iterable[Row], expected: Expected, columns: Sequence[str], name: str
) -> Layout | None:
    """`rows` are the first that are not blank. `columns` are given if there is no header."""
    found = (
        _without_header([*rows], expected, columns, name) if columns else _header(rows, expected)
    )
    if found and len(found.header) > MAX_COLUMNS:
        problem = f"{name} has {len(found.header):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise InputError(problem, "export only the columns that the schema uses")
    return found


def below_headings(found: Layout, rows: list[Row], expected: Expected, where: str) -> Layout:
    """`rows` are the first below the header, and `where` is the file's name and `line` or `row`."""
    if not rows or not found.header_line or not found.fit[0]:
        return found
    cells = [row.cells for row in rows]
    more = headings.further_rows(found.header, cells, expected, f"{where} {rows[0].line}")
    return found._replace(first_line=rows[more - 1].last_line + 1) if more else found


def _header(rows: Iterable[Row], expected: Expected) -> Layout | None:
    """The header is the row with the most expected names; then the widest, then the first."""
    lookup, best = lookup_of(expected.columns), None
    for row, after in pairwise(_then_none(rows)):
        assert row
        if after and (both := headings.joined(row.cells, after.cells, expected)):
            row, after = Row(row.line, after.last_line, both), None
        names = len({lookup.find(cell) for cell in row.cells} - {None})
        filled = sum(bool(cell.strip()) for cell in row.cells)
        # The label may be absent, when predicting.
        sure = filled > 1 and names >= max(1, len(expected.columns) - 1)
        sure = sure and (after is None or filled_width(after.cells) <= filled_width(row.cells))
        if best is None or (names, filled) > best.fit:
            best = Layout(row.cells, row.line, row.last_line + 1, (names, filled), sure)
        if best.sure:
            break
    return best


def _then_none(rows: Iterable[Row]) -> Iterable[Row | None]:
    yield from rows
    yield None


def _without_header(
    rows: list[Row], expected: Expected, columns: Sequence[str], name: str
) -> Layout | None:
    width, given = len(columns), lookup_of([Column(column) for column in columns])
    fit = sum(filled_width(row.cells) <= width <= len(row.cells) for row in rows)
    values = Lookup.of([category for column in expected.columns for category in column.categories])
    knows_values = any(column.categories for column in expected.columns)
    for row in rows:
        filled = [cell for cell in row.cells if cell.strip()]
        places = [given.find(cell) for cell in row.cells[:width]]
        is_data = any(
            values.find(cell) is not None or cells.either_number(cell) is not None
            for cell in filled
        )
        if not is_data and sum(place is not None for place in places) > width / 2:
            if any(place not in (None, i) for i, place in enumerate(places)):
                raise InputError(
                    f"{name}, line {row.line}: this header has the columns in another order",
                    "leave out --columns",
                )
            return Layout([*columns], row.line, row.last_line + 1, (fit,))
        ragged = len(row.cells) != width and (knows_values or len(filled) <= width / 2)
        if is_data or not (ragged or len(filled) == 1 < width):
            return Layout([*columns], 0, row.line, (fit,))
    return None
