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
            for cuts in offers:
                kept = {*_cut(line, cuts, self._least, self._least)}
                marks += [cut not in kept for cut in cuts]
        return marks

    def outcome(self, vetoed: Ints) -> Ints | None:
        """Return the middle bin of each bin's group, or None if some line is thin as a whole."""
        marks, into = iter(vetoed.tolist()), []
        for line, offers in zip(self._lines, self._offers, strict=True):
            left = max(([cut for cut in cuts if not next(marks)] for cuts in offers), key=len)
            if left[:1] != [0]:
                return None
            for start, end in pairwise([*left, line.size]):
                so_far = np.cumsum(line.ravel()[start:end])
                into += [start + np.searchsorted(2 * so_far, so_far[-1])] * (end - start)
        return np.array(into, np.int64).reshape(*self._shape[:-2], -1)


def _offers(line: Ints, least: int) -> list[Cuts]:
    """Every offer starts with the cut at 0, which is vetoed only if the whole line is thin."""
    edges = range(0, line.size, line.shape[1])
    possible = sorted({*edges, *np.flatnonzero(line)[1:].tolist()})
    sizes = [least << step for step in range(max(1, (int(line.sum()) // least).bit_length()))]
    return [_cut(line, possible, least, size) or [0] for size in sizes]


def _cut(line: Ints, possible: Cuts, least: int, size: int) -> Cuts:
    """Make groups of `size`. A stretch is joined to another only if it has under `least`."""
    before, width = [0, *np.cumsum(line).tolist()], line.shape[1]
    edges = _greedy(before, [cut for cut in possible if cut % width == 0], line.size, least)
    return [
        cut
        for start, end in pairwise([*edges, line.size])
        for cut in _greedy(before, [c for c in possible if start <= c < end], end, size) or [start]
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
