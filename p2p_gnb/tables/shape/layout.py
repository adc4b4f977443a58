"""Finding where a table starts among the first rows of a file or a sheet: below any titles."""

from collections import Counter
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
from p2p_gnb.tables.shape import headings, names_or_values
from p2p_gnb.tables.spellings import Lookup
from p2p_gnb.text import counted

HEAD_ROWS = 100  # the table must start within these


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


class Layout(NamedTuple):
    """Of the ways to read a file, the highest `fit` wins. `header_line` is 0 if there is none.

    The first entry of `fit` is 0 if nothing shows that this is the table.
    """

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
    if columns:
        found = _without_header(list(rows), expected, columns, name)
    elif expected.drafting:
        found = _header_of_a_draft(list(rows), expected)
    else:
        found = _header(rows, expected)
    if found and len(found.header) > MAX_COLUMNS:
        problem = f"{name} has {len(found.header):,} columns, and the limit is {MAX_COLUMNS:,}"
        raise InputError(problem, "export only the columns that the schema uses")
    return found


def refuse_doubt(found: Layout, expected: Expected, columns: Sequence[str], place: str) -> None:
    """Refuse the best reading of a table, if nothing bears it out.

    With a schema and no `columns`, the names that are absent make a better message.
    """
    if found.fit[0]:
        return
    if columns:
        problem = f"it names {counted(len(columns), 'column')}, and most rows have {found.fit[1]}"
        raise InputError(f"{place}: {problem}", "name every column, from the first on")
    if expected.drafting:
        raise InputError(
            f"{place}: the table seems to have no header line, since this looks like any other row",
            "name every column with --columns A,B,C; a header line with those names is passed over",
        )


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


def _header_of_a_draft(rows: list[Row], expected: Expected) -> Layout | None:
    """The header is the widest row of names above the first row of values. Narrow rows are titles.

    The analysis has no say in this. The label's name can only rescue a table in which no row is
    plainly the header, such as one with only text.
    """
    if not rows:
        return None
    lookup, width = lookup_of(expected.columns), _usual_width(rows)
    best: Row | None = None
    for place, row in enumerate(rows):
        below = _below(row.cells, rows[place + 1 :])
        if below and (both := headings.joined(row.cells, below[0], expected)):
            row, below = Row(row.line, rows[place + 1].last_line, both), below[1:]
        if _is_a_title(row.cells, width):
            continue
        if below and len(below[0]) == len(row.cells) + 1:  # as under R's row names
            below = [cells[1:] if cells[-1].strip() else cells for cells in below]
        if not names_or_values.are_names(row.cells, below):
            break
        if best is None or filled_width(row.cells) > filled_width(best.cells):
            best = row
    named = _header(rows, expected)
    assert named
    if best and filled_width(best.cells) <= max(len(row.cells) for row in rows[-2:]):
        has_label = any(lookup.find(cell) is not None for cell in best.cells)
        fit = 1 + 2 * has_label, filled_width(best.cells)
        if has_label or not named.fit[0]:
            return Layout(best.cells, best.line, best.last_line + 1, fit)
    below = _below(named.header, [row for row in rows if row.line >= named.first_line])
    for place, cell in enumerate(named.header):
        if lookup.find(cell) is None:
            continue
        is_a_value = names_or_values.is_among(cell, below, place)
        if not is_a_value or names_or_values.are_names(named.header, below, has_label=True):
            return named._replace(fit=(2, filled_width(named.header)))
    first = next((row for row in rows if not _is_a_title(row.cells, width)), rows[0])
    return Layout(first.cells, first.line, first.last_line + 1, (0, width))


def _below(header: list[str], rows: Sequence[Row]) -> list[list[str]]:
    """Leave out any repeat of the header, which has an error of its own."""
    return [row.cells for row in rows if row.cells != header]


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(filled_width(row.cells) for row in reversed(rows))  # a title loses a tie
    return widths.most_common(1)[0][0]


def _is_a_title(row: Sequence[str], width: int) -> bool:
    """A header may leave row names unnamed, but it names at least half of the columns."""
    filled = sum(bool(cell.strip()) for cell in row)
    return filled_width(row) < min(width, max(2, width - 1)) or 2 * filled < width


def _then_none(rows: Iterable[Row]) -> Iterable[Row | None]:
    yield from rows
    yield None


def _without_header(
    rows: list[Row], expected: Expected, columns: Sequence[str], name: str
) -> Layout | None:
    """The `fit` is the rows that have as many cells as `columns`, and then the usual number."""
    if not rows:
        return None
    width, given = len(columns), lookup_of([Column(column) for column in columns])
    fitting = sum(filled_width(row.cells) <= width <= len(row.cells) for row in rows)
    usual = _usual_width(rows)
    fit = (fitting if usual <= width else 0), usual
    values = Lookup.of([category for column in expected.columns for category in column.categories])
    knows_values = any(column.categories for column in expected.columns)
    for row in rows:
        filled = [cell for cell in row.cells if cell.strip()]
        places = [given.find(cell) if cell.strip() else None for cell in row.cells[:width]]
        named = [(place, i) for i, place in enumerate(places) if place is not None]
        is_data = any(
            values.find(cell) is not None or cells.either_number(cell) is not None
            for cell in filled
        )
        if len(named) > width / 2 and (len(named) == len(filled) or not is_data):
            # R leaves the first column, of row names, out of its header.
            shifts = (0, 1) if len(row.cells) == width - 1 else (0,)
            if not any(all(place == i + shift for place, i in named) for shift in shifts):
                if not fit[0]:
                    break
                raise InputError(
                    f"{name}, line {row.line}: this header has the columns in another order",
                    "leave out --columns",
                )
            return Layout([*columns], row.line, row.last_line + 1, fit)
        ragged = len(row.cells) != width and (knows_values or len(filled) <= width / 2)
        if is_data or not (ragged or len(filled) == 1 < width):
            below = [other.cells for other in rows if other.line > row.line]
            if fit[0] and below and names_or_values.are_names(row.cells, below):
                raise InputError(
                    f"{name}, line {row.line}: this looks like a header, with other names than "
                    "--columns gives",
                    "leave out --columns, or remove the line; if it is a row of the table, put a "
                    "header line above it",
                )
            return Layout([*columns], 0, row.line, fit)
    return Layout([*columns], 0, rows[0].line, (0, usual))
