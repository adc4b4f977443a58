"""The filter that published counts pass: none from 1 to k-1 is shown, or follows from the others.

A count in a table is hidden. Ordered counts, such as the steps of a curve, are joined instead.
With a `least` of 1 the guard is off, and nothing changes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from p2p_gnb.batch import Array, Ints

HIDDEN = "*"  # which may stand for any count
SHOWN, UNDER_K, STARRED = range(3)

_CANDIDATES = 4  # rows and columns tried for each small count
_COSTLY = 1 << 50


def is_small(people: Ints, least: int) -> Array:
    return (people > 0) & (people < least)


def rows_needed(least: int, most_of_a_person: int) -> int:
    """Return how many rows are sure to be those of `least` people."""
    return (least - 1) * most_of_a_person + 1


def shown(count: int, least: int) -> str:
    return f"<{least}" if 0 < count < least else f"{count:,}"


def joined(people: Sequence[int] | Ints, least: int) -> list[int]:
    """Return the first bin of each group, when neighbours are joined until none is small.

    There are no groups if all the bins together are small.
    """
    before = [0, *np.cumsum(people).tolist()]
    return kept_cuts(before, list(range(len(people))), len(people), least)


def kept_cuts(before: list[int], possible: list[int], end: int, size: int) -> list[int]:
    """Keep the cuts that leave each group empty or with `size` people; none if all have fewer.

    `before` has the people before each place, and the last group runs to `end`.
    """
    kept = possible[:1]
    for cut in possible[1:]:
        if not 0 < before[cut] - before[kept[-1]] < size:
            kept.append(cut)
    while kept and 0 < before[end] - before[kept[-1]] < size:
        kept.pop()
    return kept


def marks(counts: Ints, least: int) -> Ints:
    """Say how to show each count of a table, and in one more column each row's total.

    The columns' totals are public, as a study's group sizes are. So may the rows' be, in another
    table, and whether one is hidden therefore depends on those totals alone.
    """
    totals = counts.sum(axis=1)
    found = np.where(is_small(counts, least), UNDER_K, SHOWN)
    of_totals = np.where(is_small(totals, least), UNDER_K, SHOWN)
    if of_totals.any() and (totals >= least).any():
        of_totals[np.where(totals >= least, totals, _COSTLY).argmin()] = STARRED
    # A rare category's zeros go too, or two groups that are not 0 would have one person each.
    whole_rows = of_totals > SHOWN
    found[whole_rows] = np.where(counts.any(axis=0), of_totals[whole_rows, None], SHOWN)
    for row, column in np.argwhere((found == UNDER_K) & ~whole_rows[:, None]).tolist():
        _cover(counts, found, least, row, column)
    return np.column_stack([found, of_totals])


def _cover(counts: Ints, found: Ints, least: int, row: int, column: int) -> None:
    """Hide a small count with three others, at the corners of a rectangle.

    One person could then be moved round the corners without changing anything that is shown. If a
    reader could rule that out, by knowing which of them are small, none is marked as small.
    """

    def cost(at: tuple[Any, Any]) -> Ints:
        return np.where(found[at] > SHOWN, 0, np.where(counts[at] > 0, counts[at], _COSTLY))

    rows = [i for i in np.argsort(cost(np.s_[:, column]), kind="stable")[:_CANDIDATES] if i != row]
    columns = [
        j for j in np.argsort(cost(np.s_[row, :]), kind="stable")[:_CANDIDATES] if j != column
    ]
    options = []
    for corners in (([row, i, row, i], [column, j, j, column]) for i in rows for j in columns):
        now = counts[corners]
        moved = [now + step * np.array([1, 1, -1, -1]) for step in (1, -1)]
        possible = [each for each in moved if each.min() >= 0]
        is_plausible = any(
            (is_small(each, least) == is_small(now, least)).all() for each in possible
        )
        options.append((not possible, not is_plausible, int(cost(corners).sum()), corners))
    if options:
        _, is_telling, _, corners = min(options)
        found[corners] = np.where((found[corners] == UNDER_K) & (not is_telling), UNDER_K, STARRED)


def published(count: int, mark: int, least: int) -> int | str:
    """Return a table's count, or what stands in its place."""
    return count if mark == SHOWN else f"<{least}" if mark == UNDER_K else HIDDEN
