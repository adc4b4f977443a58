"""Whether a row holds the columns' names or a person's values, when no schema can say.

A draft is sent to every site, and it lists the header's cells. So a row counts as names only if it
is plainly unlike the rows below it: words above numbers, or above values that repeat.
"""

import re
from collections.abc import Sequence

from p2p_gnb.tables.cells import either_number
from p2p_gnb.tables.spellings import WORDS_FOR_MISSING, code, is_word

Cells = Sequence[str]

_ROWS, _COLUMNS = 50, 300  # that are looked at
_CONVINCING_CATEGORIES = 3  # one person may well have a rare value in a column or two
_BEYOND_A_LIMIT = re.compile(r"\s*[<>≤≥]=?[\d.,\s]+")
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")


def are_names(row: Cells, below: Sequence[Cells], has_label: bool = False) -> bool:
    """If the row `has_label`, its words may recur, as `died` does above `died` and `alive`."""
    if _counts_columns(row):
        return True
    if not below:  # a site may have no rows, and no column is drafted from its table alone
        return all(either_number(cell) is None for cell in row)
    alike = above_numbers = above_categories = 0
    for place, cell in enumerate(row[:_COLUMNS]):
        column = _column(below, place)
        if not column or not cell.strip():
            continue
        numbers = [other for other in column if either_number(other) is not None]
        is_numeric = 2 * len(numbers) > len(column)
        if is_among(cell, below, place):
            alike += is_numeric or not has_label
        elif either_number(cell) is not None:
            is_a_years_column = _YEAR.fullmatch(cell) and not any(map(_YEAR.fullmatch, numbers))
            alike += is_numeric and not is_a_years_column
        elif is_numeric and _BEYOND_A_LIMIT.fullmatch(cell):
            alike += 1
        elif is_word(cell) and is_numeric:
            above_numbers += not re.fullmatch(WORDS_FOR_MISSING, code(cell))
        elif is_word(cell):
            above_categories += 2 * len(set(column)) <= len(column)
    if not above_numbers and above_categories < _CONVINCING_CATEGORIES:
        return False
    # A survey's tick box repeats its own heading, and a person's row may have a word for a number.
    return above_numbers + above_categories > 2 * alike


def is_among(cell: str, below: Sequence[Cells], place: int) -> bool:
    """Whether a cell comes again in its column."""
    return code(cell) in map(code, _column(below, place))


def _column(rows: Sequence[Cells], place: int) -> list[str]:
    return [row[place] for row in rows[:_ROWS] if place < len(row) and row[place].strip()]


def _counts_columns(row: Cells) -> bool:
    """pandas numbers the columns that have no names, from 0."""
    names = [cell.strip() for cell in row if cell.strip()]
    return len(names) > 2 and names == [str(number) for number in range(len(names))]
