"""Joining neighbouring cells of many lines at once, until no member finds a group that shows few.

Where the members know a whole already, the total of one *side* of it gives the other side too.
Taking some of the whole's known cells from a group's total then leaves, of each cell, one side or
the other. So a group shows as few people as its cells' smaller sides have together, and it is safe
if that is none, or enough.

Joining two groups that are safe for a member gives a third, so the cuts that nobody vetoes are safe
for all. As in `bins`, ever coarser offers are put at once, and each line takes the best of them.
"""

import numpy as np

from p2p_gnb.batch import Array, Ints

_OFFERS = (1, 2, 4, 16)  # times the least


class Ballot:
    """Made from the totals alone: all members' `people` in (sides, cells), and each cell's line."""

    def __init__(self, people: Ints, lines: Ints, least: int) -> None:
        _, self._starts, self._line, lengths = np.unique(
            lines, return_index=True, return_inverse=True, return_counts=True
        )
        # Each step takes one more cell from the end of every line that has any left.
        ends = (self._starts + lengths)[np.argsort(-lengths, kind="stable")]
        left = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
        self._steps = [ends[:count] - back for back, count in enumerate(left.tolist(), 1)]
        self._least, anywhere = least, np.ones((len(lines), len(_OFFERS)), bool)
        self._offered = self._cuts(people, anywhere, least * np.array(_OFFERS))
        self.size = int(np.count_nonzero(self._offered))

    def vetoes(self, watched: Ints) -> Array:
        """Mark each cut on offer that a member with these people cannot let stand."""
        return np.asarray(~self._cuts(watched, self._offered, self._least)[self._offered])

    def outcome(self, vetoed: Ints) -> Array:
        """Mark the cells that begin a group."""
        kept = self._offered.copy()
        kept[self._offered] = vetoed == 0
        best = np.add.reduceat(kept, self._starts, dtype=np.int64).argmax(axis=1)
        return np.asarray(kept[np.arange(len(kept)), best[self._line]])

    def _cuts(self, sides: Ints, possible: Array, size: Ints | int) -> Array:
        """Return (cells, offers): cuts that leave each group empty, or with `size` people.

        Groups are made from the far end, where gaps and rare categories lie. A line that is thin
        as a whole is one group, whose total is that of any other line of the same rows.
        """
        people, kept = sides.min(axis=0)[:, None], np.empty_like(possible)
        held = np.zeros((len(self._starts), len(_OFFERS)), np.int64)
        for cells in self._steps:
            held = held[: len(cells)] + people.take(cells, axis=0)
            kept[cells] = cut = possible.take(cells, axis=0) & ((held == 0) | (held >= size))
            held[cut] = 0
        before = np.cumsum(people, axis=0) - people
        before -= before[self._starts][self._line]
        kept &= (before == 0) | (before >= size)
        kept[self._starts] = True
        return kept
