"""Rows of totals, which would otherwise be taken for a very large person.

A word alone is weak evidence, as `Total`, `Average` and `N` are also categories. So it must not
recur, nor be in the schema, and unless it plainly heads its row the numbers must bear it out.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import MAX_MAGNITUDE
from p2p_gnb.tables.cells import as_text, either_number
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.spellings import is_word
from p2p_gnb.text import normalise

Cells = Sequence[Any]
Place = Callable[[int], str]

SEARCHED_ROWS = 2000  # for the first subtotal

_TOTAL = (
    r"(.* total|(grand |sub-? ?)?tota(ls?|le|al|ux)|sum|summe|suma|somme|gesamt|razem|celkem"
    r"|итого|всего|合计|总计|小计|合計|総計|小計|합계)( ?[:(].*)?"
)
_SUMMARY = (
    rf"{_TOTAL}|(all( \w+)?|overall|mean|average|平均|median|min|max|sd|std|stdev|count|n)"
    r"( ?[:(].*)?"
)
_STATISTICS: dict[str, Callable[[list[float]], Any]] = {
    **dict.fromkeys(["mean", "average", "平均", "all", "overall"], np.mean),
    "median": np.median,
    "min": min,
    "max": max,
}
_CONVINCING_TERMS = 20  # in sums that no word announces


def may_end(above: Sequence[Cells], last: Cells, is_whole: bool) -> bool:
    """A quick look at a table's last row, beside a few of the others."""
    if (at := _mark(last, _SUMMARY)) is not None:
        return last[at] not in _column(above, at)
    return is_whole and _stands_out(above, last)


def rows_above(
    rows: Sequence[Cells], earlier: Sequence[Cells], expected: Expected, place: Place
) -> int:
    """Return how many of a table's last `rows` are not totals. `earlier` are a sample of others."""
    end, known, named = len(rows), [*earlier, *rows], list[tuple[Cells, int]]()
    listed = {*map(normalise, expected.words())}
    while end and (at := _mark(row := rows[end - 1], _SUMMARY)) is not None:
        if _column(known, at).count(row[at]) > 1 or normalise(row[at]) in listed:
            break
        end, named = end - 1, [*named, (row, at)]
    if not any(_is_borne_out(known[: len(earlier) + end], *each) for each in named):
        end = len(rows)
    if end == len(rows) > 0 and not earlier and _stands_out(rows[:-1], rows[-1]):
        end -= _adds_up(rows[:-1], rows[-1], _CONVINCING_TERMS)
    if end < len(rows):
        events.warn(Topic.TABLES, f"{place(end)}: left out the totals below the table")
    return end


def first_subtotal(rows: Sequence[Cells]) -> int | None:
    marks = (_mark(row, _TOTAL) for row in rows[:SEARCHED_ROWS])
    return next((i for i, at in enumerate(marks) if at is not None), None)


def refuse_subtotals(rows: Sequence[Cells], place: Place) -> None:
    """`rows` are a table's first."""
    at = first_subtotal(rows)
    if at is not None and _adds_up(rows[:at] or rows[1:], rows[at], 5):
        problem = f"{place(at)}: this row holds the totals of other rows"
        raise InputError(problem, "remove the rows of totals and subtotals")


def _mark(row: Cells, pattern: str) -> int | None:
    """Return the place of a row's one word, if it fits the pattern and the rest are numbers."""
    words = (at for at, cell in enumerate(row) if _is_word(cell))
    if (at := next(words, None)) is None or not re.fullmatch(pattern, normalise(row[at])):
        return None
    return at if next(words, None) is None and any(map(_number, row)) else None


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip("-+.,0123456789 ")) and is_word(cell)


def _is_borne_out(rows: Sequence[Cells], last: Cells, at: int) -> bool:
    """Whether the `last` row, whose word stands `at` that place, sums up the others."""
    word, words = normalise(last[at]), [*filter(_is_word, _column(rows, at))]
    leads = not any(map(_number, last[:at])) and len({*words}) == len(words)
    if (leads and re.fullmatch(rf"{_TOTAL}|mean\b.*", word)) or _stands_out(rows, last):
        return True
    if not (statistic := _STATISTICS.get(re.split(r"\W", word)[0])):
        return False
    agree = []
    for place, number in enumerate(map(_number, last)):
        cells = map(_number, _column(rows, place))
        numbers = [n for n in cells if n is not None and abs(n) <= MAX_MAGNITUDE]
        if number is not None and numbers:
            agree.append(math.isclose(statistic(numbers), number, rel_tol=0.01, abs_tol=0.05))
    return sum(agree) >= max(2, 0.75 * len(agree))


def _stands_out(rows: Sequence[Cells], last: Cells) -> bool:
    """Whether half of a row's first numbers are far larger than those at both ends of `rows`."""
    numbers = [(at, abs(number)) for at, cell in enumerate(last[:12]) if (number := _number(cell))]
    others = [*rows[:8], *rows[-1:]]
    large = sum(
        all(2 * abs(_number(cell) or 0) < number for cell in _column(others, at))
        for at, number in numbers
    )
    return 0 < len(numbers) <= 2 * large


def _adds_up(rows: Sequence[Cells], total: Cells, least_terms: int) -> bool:
    """Whether half of a row's numbers are the sums of their columns."""
    counts = []
    for at, cell in enumerate(total):
        if number := _number(cell):
            terms = [*filter(None, map(_number, _column(rows, at)))]
            is_sum = len(terms) > 1 and math.isclose(sum(terms), number, rel_tol=1e-6)
            counts.append(len(terms) if is_sum else 0)
    return sum(counts) >= least_terms and 2 * sum(map(bool, counts)) >= len(counts)


def _column(rows: Sequence[Cells], at: int) -> list[Any]:
    return [row[at] for row in rows if at < len(row)]


def _number(cell: Any) -> float | None:
    return either_number(as_text(cell))
