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
        _, first, line = np.unique(lines, return_index=True, return_inverse=True)
        self._places, self._least = (np.arange(len(lines)) - first[line], line), least
        self._shape = int(self._places[0].max()) + 1, len(first)
        sizes = least * np.array(_OFFERS)[:, None]
        everywhere = self._laid_out(np.ones((1, len(lines)), bool))
        self._offered = _cuts(self._laid_out(people), everywhere, sizes)
        self.size = int(np.count_nonzero(self._offered))

    def _laid_out(self, sides: Array) -> Array:
        """Return the smaller side in (places, 1, lines)."""
        grid = np.zeros(self._shape, sides.dtype)
        grid[self._places] = sides.min(axis=0)
        return grid[:, None]

    def vetoes(self, watched: Ints) -> Array:
        """Mark each cut on offer that a member with these people cannot let stand."""
        return ~_cuts(self._laid_out(watched), self._offered, self._least)[self._offered]

    def outcome(self, vetoed: Ints) -> Array:
        """Mark the cells that begin a group."""
        kept = self._offered.copy()
        kept[self._offered] = vetoed == 0
        place, line = self._places
        return np.asarray(kept[place, kept.sum(axis=0).argmax(axis=0)[line], line])


def _cuts(people: Ints, possible: Array, size: Ints | int) -> Array:
    """Return (places, offers, lines): cuts that leave each group empty, or with `size` people.

    Groups are made from the far end, where gaps and rare categories lie. A line that is thin as a
    whole is one group, whose total is that of any other line of the same rows.
    """
    kept = np.empty((len(people), len(_OFFERS), people.shape[-1]), bool)
    held = np.zeros(kept.shape[1:], np.int64)
    for place in reversed(range(len(people))):
        held += people[place]
        kept[place] = possible[place] & ((held == 0) | (held >= size))
        held *= ~kept[place]
    before = np.cumsum(people, axis=0) - people
    kept &= (before == 0) | (before >= size)
    kept[0] = True
    return kept
