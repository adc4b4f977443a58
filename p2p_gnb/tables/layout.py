"""Finding where a table starts among the first rows of a file or a sheet: below any titles."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.schema import Column, Lookup
from p2p_gnb.tables import cells
from p2p_gnb.tables.blocks import Row
from p2p_gnb.tables.grid import MAX_COLUMNS, Sought
from p2p_gnb.tables.header import lookup_of

HEAD_ROWS = 100  # the table must start within these


class Layout(NamedTuple):
    """`fit` ranks rival readings of one file. `header_line` is 0 if the file has no header."""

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


def filled_width(row: Sequence[str]) -> int:
    """The number of cells up to the last that is not blank."""
    return next((i for i in range(len(row), 0, -1) if row[i - 1].strip()), 0)


def find(rows: Iterable[Row], sought: Sought, columns: Sequence[str], name: str) -> Layout | None:
    """`rows` are the first that are not blank. `columns` are given if there is no header."""
    found = _without_header([*rows], sought, columns, name) if columns else _header(rows, sought)
    if found and len(found.header) > MAX_COLUMNS:
        problem = f"{name} has {len(found.header):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise InputError(problem, "export only the columns that the schema uses")
    return found


def _header(rows: Iterable[Row], sought: Sought) -> Layout | None:
    """The header is the row with the most of the names sought; then the widest, then the first."""
    lookup, best = lookup_of(sought.columns), None
    for row, after in pairwise(_then_none(rows)):
        assert row
        names = len({lookup.find(cell) for cell in row.cells} - {None})
        filled = sum(bool(cell.strip()) for cell in row.cells)
        # The label may be absent, when predicting.
        sure = filled > 1 and names >= max(1, len(sought.columns) - 1)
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
    rows: list[Row], sought: Sought, columns: Sequence[str], name: str
) -> Layout | None:
    width, given = len(columns), lookup_of([Column(column) for column in columns])
    fit = sum(filled_width(row.cells) <= width <= len(row.cells) for row in rows)
    values = Lookup.of([category for column in sought.columns for category in column.categories])
    knows_values = any(column.categories for column in sought.columns)
    for row in rows:
        filled = [cell for cell in row.cells if cell.strip()]
        places = [given.find(cell) for cell in row.cells[:width]]
        is_data = any(
            values.find(cell) is not None or any(cells.to_number(cell, m) is not None for m in ".,")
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
