"""Rows of totals, which would otherwise be taken for a very large person.

A word alone is weak evidence, as `Total` and `Average` are also categories. So below the table it
must be the only one in its column, and anywhere else the numbers must add up.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic
from p2p_gnb.tables.cells import as_text, either_number
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.spellings import is_word
from p2p_gnb.text import normalise

Cells = Sequence[Any]

_TOTAL = (
    r"((grand |sub-? ?)?tota(ls?|le|al|ux)|sum|summe|suma|somme|gesamt|razem|celkem|mean|average"
    r"|итого|всего|合计|总计|小计|合計|総計|小計|平均|합계)( ?[:(].*)?"
)
_SUMMARY = rf"{_TOTAL}|.* (total|average)|(median|min|max|sd|std|stdev|count|n):?"
_SEARCHED_ROWS = 2000  # for the first subtotal
_CONVINCING_TERMS = 20  # in sums that no word announces


def may_be_in(sample: Sequence[Cells], last: Cells) -> bool:
    """A quick look at some rows from a table's start, and at its last."""
    return any(map(_marks, [last, *sample])) or _stands_out(sample, last)


def rows_above(rows: Sequence[Cells], expected: Expected, place: Callable[[int], str]) -> int:
    """Return how many of a table's last rows are left when its totals are not."""
    end = len(rows)
    while end and _marks(rows[end - 1]):
        end -= 1
    first = next((i for i in range(end, len(rows)) if _is_named_total(rows, i, expected)), None)
    if first is None and rows and _stands_out(rows[:-1], rows[-1]):
        first = len(rows) - 1 if _adds_up(rows[:-1], rows[-1], _CONVINCING_TERMS) else None
    if first is None:
        return len(rows)
    events.warn(Topic.TABLES, f"{place(first)}: left out the totals below the table")
    return first


def refuse_subtotals(rows: Sequence[Cells], place: Callable[[int], str]) -> None:
    """`rows` are a table's first."""
    at = next((i for i, row in enumerate(rows[:_SEARCHED_ROWS]) if _marks(row)), None)
    if at is not None and _adds_up(rows[:at] or rows[1:], rows[at], 4):
        problem = f"{place(at)}: this row holds the totals of other rows"
        raise InputError(problem, "remove the rows of totals and subtotals")


def _marks(row: Cells) -> list[int]:
    """Return the places of a row's words, if each is one such as `Total` and the rest numbers."""
    places = []
    for place, cell in enumerate(row):
        if isinstance(cell, str) and not cell[-1:].isdigit() and cell.strip("- "):
            if re.fullmatch(_SUMMARY, normalise(cell)):
                places.append(place)
            elif is_word(cell):
                return []
    return places if places and any(_number(cell) is not None for cell in row) else []


def _is_named_total(rows: Sequence[Cells], at: int, expected: Expected) -> bool:
    place = _marks(rows[at])[0]
    word = normalise(rows[at][place])
    if not re.fullmatch(_TOTAL, word) or word in map(normalise, expected.words()):
        return False
    return sum(row[place : place + 1] == rows[at][place : place + 1] for row in rows) == 1


def _stands_out(rows: Sequence[Cells], last: Cells) -> bool:
    """Whether half of a row's first numbers are far larger than those of the first rows."""
    numbers = [(at, abs(number)) for at, cell in enumerate(last[:12]) if (number := _number(cell))]
    large = sum(
        all(2 * abs(_number(row[at]) or 0) < number for row in rows[:8] if at < len(row))
        for at, number in numbers
    )
    return 0 < len(numbers) <= 2 * large


def _adds_up(rows: Sequence[Cells], total: Cells, least_terms: int) -> bool:
    places = [place for place, cell in enumerate(total) if _number(cell)]
    columns = ([row[place] for row in rows if place < len(row)] for place in places)
    terms = [_terms(cells, total[place]) for place, cells in zip(places, columns, strict=True)]
    return sum(terms) >= least_terms and 2 * sum(map(bool, terms)) >= len(places)


def _terms(cells: Cells, cell: Any) -> int:
    """Count the numbers, if `cell` is the sum of several."""
    total, terms = _number(cell) or 0, [*filter(None, map(_number, cells))]
    found = math.fsum(terms) if all(abs(term) < 1e300 for term in terms) else math.nan
    return len(terms) if len(terms) > 1 and math.isclose(found, total, rel_tol=1e-6) else 0


def _number(cell: Any) -> float | None:
    return either_number(as_text(cell))
