"""Small-cell suppression: no published count from 1 to k-1 is shown, or follows from the others.

k is `min_count`, called `least` here. A small count in a table is hidden. Ordered counts, such as
the steps of a curve, are merged with their neighbours instead. With k = 1 nothing changes.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from p2p_gnb.batch import Array, Ints

HIDDEN = "*"  # may stand for any count, small or not

# A report is public, so it never says which categories `min_count` emptied: that would reveal that
# someone has a rare value. Beside any empty category, it gives this note.
EMPTY_CATEGORY_NOTE = "A category with 0 rows may have had a few, which min_count left out."
# The ways to publish a count: as it is, as "<k", or as HIDDEN.
SHOWN, UNDER_K, STARRED = range(3)

_CANDIDATES = 4  # rows and columns tried for each small count
_COSTLY = 1 << 50  # the cost of a cell that is hidden only as a last resort


def is_small(people: Ints, least: int | Ints) -> Array:
    """Return a mask of the counts from 1 to `least` - 1. A count of 0 is not small."""
    return (people > 0) & (people < least)


def rows_needed(least: int, most_of_a_person: int) -> int:
    """Return how many rows it takes to be sure that they come from at least `least` people.

    For 3 people who each have at most 4 rows, that is 9.
    """
    return (least - 1) * most_of_a_person + 1


def format_count(count: int, least: int) -> str:
    """Format a count, as "<3" if it is small and `least` is 3."""
    return f"<{least}" if 0 < count < least else f"{count:,}"


def merge_small_bins(people: Sequence[int] | Ints, least: int) -> list[int]:
    """Merge neighbouring bins until none is small, and return the first bin of each group.

    The list is empty if all the bins together are small.
    """
    before = [0, *np.cumsum(people).tolist()]
    return kept_cuts(before, list(range(len(people))), len(people), least)


def kept_cuts(before: list[int], possible: list[int], end: int, size: int) -> list[int]:
    """Return the `possible` cuts that leave each group empty or with at least `size` people.

    A cut is the index of a group's first bin, and the last group runs up to bin `end`. `before[i]`
    counts the people in the bins before i. The list is empty if all the groups together are small.
    """
    kept = possible[:1]
    for cut in possible[1:]:
        if not 0 < before[cut] - before[kept[-1]] < size:
            kept.append(cut)
    while kept and 0 < before[end] - before[kept[-1]] < size:
        kept.pop()
    return kept


def suppression_marks(counts: Ints, least: int) -> Ints:
    """Decide which counts of a table to hide, so that none under `least` can be worked out.

    Return SHOWN, UNDER_K or STARRED for each count, with a last column for the row totals. Column
    totals are taken to be public, as a study's group sizes are. Another table may publish the same
    row totals, so whether one is hidden depends on the row totals alone.
    """
    totals = counts.sum(axis=1)
    cell_marks = np.where(is_small(counts, least), UNDER_K, SHOWN)
    total_marks = np.where(is_small(totals, least), UNDER_K, SHOWN)
    if total_marks.any() and (totals >= least).any():
        total_marks[np.where(totals >= least, totals, _COSTLY).argmin()] = STARRED
    # A rare category's zeros are hidden too. Otherwise, two "<3" cells beside a total of "<3"
    # would show that each holds one person.
    whole_rows = total_marks > SHOWN
    cell_marks[whole_rows] = np.where(counts.any(axis=0), total_marks[whole_rows, None], SHOWN)
    for row, column in np.argwhere((cell_marks == UNDER_K) & ~whole_rows[:, None]).tolist():
        _hide_rectangle(counts, cell_marks, least, row, column)
    return np.column_stack([cell_marks, total_marks])


def _hide_rectangle(counts: Ints, cell_marks: Ints, least: int, row: int, column: int) -> None:
    """Protect the small count at (`row`, `column`) by hiding three more, in a rectangle with it.

    This updates `cell_marks`. Adding 1 to two opposite corners and taking 1 from the others then
    changes nothing shown. If a "<k" label would rule out that change, all four get "*" instead.
    """

    def cost(at: tuple[Any, Any]) -> Ints:
        return np.where(cell_marks[at] > SHOWN, 0, np.where(counts[at] > 0, counts[at], _COSTLY))

    def cheapest(line: tuple[Any, Any], other_than: int) -> list[int]:
        order = np.argsort(cost(line), kind="stable")
        return [index for index in order[:_CANDIDATES] if index != other_than]

    options = []
    for i, j in product(cheapest(np.s_[:, column], row), cheapest(np.s_[row, :], column)):
        corners = [row, i, row, i], [column, j, j, column]
        actual = counts[corners]
        moved = [actual + step * np.array([1, 1, -1, -1]) for step in (1, -1)]
        possible = [other for other in moved if other.min() >= 0]
        is_plausible = any(
            (is_small(other, least) == is_small(actual, least)).all() for other in possible
        )
        options.append((not possible, not is_plausible, int(cost(corners).sum()), corners))
    if options:
        _, is_revealing, _, corners = min(options)
        stays_under_k = (cell_marks[corners] == UNDER_K) & (not is_revealing)
        cell_marks[corners] = np.where(stays_under_k, UNDER_K, STARRED)


def published_count(count: int, mark: int, least: int) -> int | str:
    """Return what a table shows for a count with this mark: the count, "<k" or "*"."""
    if mark == SHOWN:
        return count
    return f"<{least}" if mark == UNDER_K else HIDDEN
