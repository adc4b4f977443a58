"""Merging neighbouring bins until no member finds any thin, with one sum of vetoes.

A *line* is (stretches, bins) of people, in order. A *cut* is the place of the first bin of a
group. Joining two groups that are safe for a member gives a third, so the cuts that nobody vetoes
are safe for all. Few of those may be left if the groups on offer are small, so a ladder of ever
coarser offers is put to the members at once, and the one that keeps most cuts is taken.
"""

from itertools import pairwise

import numpy as np

from p2p_gnb.batch import Ints

Cuts = list[int]


class Ballot:
    """Made from the totals alone: all members' `people` in (..., stretches, bins)."""

    def __init__(self, people: Ints, least: int) -> None:
        self._shape, self._least = people.shape, least
        self._lines = self._each_line(people)
        self._offers = [_offers(line, least) for line in self._lines]
        self.size = sum(len(cuts) for offers in self._offers for cuts in offers)

    def _each_line(self, people: Ints) -> Ints:
        return people.reshape(-1, *self._shape[-2:])

    def vetoes(self, watched: Ints) -> list[bool]:
        """Mark each cut of each offer that a member with these people cannot let stand."""
        marks = []
        for line, offers in zip(self._each_line(watched), self._offers, strict=True):
            before, least = _running(line), self._least
            for cuts in offers:
                kept = {*_cut(before, line.shape[1], cuts, line.size, least, least)}
                marks += [cut not in kept for cut in cuts]
        return marks

    def outcome(self, vetoed: Ints) -> list[Cuts] | None:
        """Return each line's cuts, or None if some line is thin as a whole."""
        marks = iter(vetoed.tolist())
        left = [
            max(([cut for cut in cuts if not next(marks)] for cuts in offers), key=len)
            for offers in self._offers
        ]
        return left if all(cuts[:1] == [0] for cuts in left) else None

    def into(self, agreed: list[Cuts], own: Ints) -> Ints:
        """Return the bin in which a site with these people is to count each of its bins.

        That is the middle one of its group. But a site with rows enough for several groups of its
        own puts only one of those there, so that small sites do not blur a large one's detail.
        """
        into = np.empty((len(agreed), self._lines[0].size), np.int64)
        each = zip(self._lines, self._each_line(own), agreed, into, strict=True)
        for line, mine, cuts, places in each:
            before, occupied = _running(mine), _possible(mine)
            for start, end in pairwise([*cuts, line.size]):
                places[start:end] = middle = _middle(line, start, end)
                possible = [start, *(cut for cut in occupied if start < cut < end)]
                finer = _cut(before, mine.shape[1], possible, end, self._least, self._least)
                parts = [(a, b) for a, b in pairwise([*finer, end]) if before[b] > before[a]]
                parts.sort(key=lambda part: max(part[0] - middle, middle - part[1] + 1))
                for a, b in parts[1:]:
                    places[a:b] = _middle(mine, a, b)
        return into.reshape(*self._shape[:-2], -1)


def _middle(line: Ints, start: int, end: int) -> int:
    so_far = np.cumsum(line.ravel()[start:end])
    return start + int(np.searchsorted(2 * so_far, so_far[-1]))


def _running(line: Ints) -> list[int]:
    """The people before each place."""
    return [0, *np.cumsum(line).tolist()]


def _possible(line: Ints) -> Cuts:
    return sorted({*range(0, line.size, line.shape[1]), *np.flatnonzero(line)[1:].tolist()})


def _offers(line: Ints, least: int) -> list[Cuts]:
    """Every offer starts with the cut at 0, which is vetoed only if the whole line is thin."""
    before, possible = _running(line), _possible(line)
    sizes = [least << step for step in range(max(1, (before[-1] // least).bit_length()))]
    return [_cut(before, line.shape[1], possible, line.size, least, size) or [0] for size in sizes]


def _cut(before: list[int], width: int, possible: Cuts, end: int, least: int, size: int) -> Cuts:
    """Make groups of `size`. A stretch is joined to another only if it has under `least`."""
    edges = [possible[0], *(cut for cut in possible[1:] if cut % width == 0)]
    return [
        cut
        for a, b in pairwise([*_greedy(before, edges, end, least), end])
        for cut in _greedy(before, [c for c in possible if a <= c < b], b, size) or [a]
    ]


def _greedy(before: list[int], possible: Cuts, end: int, size: int) -> Cuts:
    """Keep the cuts that leave each group empty or with `size` people; none if all have fewer."""
    kept = possible[:1]
    for cut in possible[1:]:
        if not 0 < before[cut] - before[kept[-1]] < size:
            kept.append(cut)
    while kept and 0 < before[end] - before[kept[-1]] < size:
        kept.pop()
    return kept
