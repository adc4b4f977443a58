"""The filter that published counts pass: none from 1 to k-1 is shown, or follows from the others.

A count in a table is hidden. Ordered counts, such as the steps of a curve, are joined instead.
With a `least` of 1 the guard is off, and nothing changes.
"""

from collections.abc import Sequence

import numpy as np

from p2p_gnb.batch import Array, Ints

HIDDEN = "*"  # a count that is not small itself, but would give one back

_CANDIDATES = 12  # rows and columns tried for each small count
_COSTLY = 1 << 50


def is_small(people: Ints, least: int) -> Array:
    return (people > 0) & (people < least)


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


def with_totals(inner: Ints) -> Ints:
    """Add a last column of the rows' totals, and a last row of the columns'."""
    across = np.column_stack([inner, inner.sum(axis=1)])
    return np.vstack([across, across.sum(axis=0)])


def hidden(table: Ints, least: int) -> Array:
    """Mark the counts to hide in a table `with_totals`.

    Each small count is hidden with three others, at the corners of a rectangle. One person could
    then be moved round its corners without changing anything that is shown. The last row is taken
    to be public, as a study's group sizes are.
    """
    marks = is_small(table, least)
    # A reader can tell a small count from another, so a move must leave each as it was.
    can_rise = (table > 0) & (table != least - 1)
    can_fall = (table > 1) & (table != least)
    is_total = np.zeros(table.shape, bool)
    is_total[-1] ^= True
    is_total[:, -1] ^= True
    up, down = np.where(is_total, can_fall, can_rise), np.where(is_total, can_rise, can_fall)
    cost = np.where(marks, 0, np.where(table > 0, table, _COSTLY))
    cost[-1] += _COSTLY >> 4
    for row, column in np.argwhere(marks).tolist():
        rows, columns = _cheapest(cost[:, column], row), _cheapest(cost[row], column)
        far = np.ix_(rows, columns)
        can_move = [
            one[row, column] & one[far] & other[rows, column, None] & other[row, columns]
            for one, other in ((up, down), (down, up))
        ]
        costs = cost[far] + cost[rows, column, None] + cost[row, columns]
        costs += np.where(can_move[0] | can_move[1], 0, _COSTLY >> 8)
        i, j = np.unravel_index(costs.argmin(), costs.shape)
        corners = np.ix_(np.append(row, rows[i]), np.append(column, columns[j]))
        marks[corners] = True
        cost[corners] &= _COSTLY >> 4  # only a public total still costs anything
    return marks


def _cheapest(costs: Ints, own: int) -> Ints:
    """The total is always among them, since it is the one count that cannot be 0."""
    places = np.append(np.argsort(costs, kind="stable")[:_CANDIDATES], len(costs) - 1)
    return np.asarray(places[places != own])


def published(count: int, is_hidden: bool, least: int) -> int | str:
    """Return a table's count, or what stands in its place."""
    if not is_hidden:
        return count
    return f"<{least}" if 0 < count < least else HIDDEN
