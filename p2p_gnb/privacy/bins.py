"""The one merger of ordered bins, for test scores, histograms, quartiles and survival times.

The members sum the people in each bin, vote once, and sum everything else over merged bins.

A *line* is (stretches, bins) of people, in order. A *cut* is the first bin of a merged one. Joining
two bins that are safe for a member gives a third, so the cuts that nobody vetoes are safe for all.
Few may be left if the bins on offer are narrow, so several ever coarser offers are put to the
members at once, and the one that keeps most cuts is taken.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from p2p_gnb.batch import Ints
from p2p_gnb.stats.small_counts import kept_cuts

Cuts = list[int]


class Merger:
    """Made from the totals alone, so every member has the same."""

    def __init__(self, lines: Sequence[Ints], least: int) -> None:
        self.lines, self._least = lines, least
        self._offers = [_offers(line, least) for line in lines]
        self.size = sum(len(cuts) for offers in self._offers for cuts in offers)

    def vetoes(self, watched: Sequence[Ints]) -> list[bool]:
        """Mark each cut of each offer that a member with these people cannot let stand."""
        marks = []
        for line, offers in zip(watched, self._offers, strict=True):
            before, least = _running(line), self._least
            for cuts in offers:
                kept = {*_cut(before, line.shape[1], cuts, line.size, least, least)}
                marks += [cut not in kept for cut in cuts]
        return marks

    def outcome(self, vetoed: Ints) -> list[Cuts]:
        """Return each line's cuts. A line that is small as a whole has none."""
        marks = iter(vetoed.tolist())
        left = [
            max(([cut for cut in cuts if not next(marks)] for cuts in offers), key=len)
            for offers in self._offers
        ]
        return [cuts if cuts[:1] == [0] else [] for cuts in left]

    def into(self, agreed: list[Cuts], own: Sequence[Ints]) -> Ints:
        """Return the bin in which a site with these people is to count each of its bins.

        That is the middle one of its group. But a site with rows enough for several groups of its
        own puts only one of those there, so that small sites do not blur a large one's detail.
        """
        into = np.empty((len(agreed), self.lines[0].size), np.int64)
        each = zip(self.lines, own, agreed, into, strict=True)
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
        return into


def _middle(line: Ints, start: int, end: int) -> int:
    so_far = np.cumsum(line.ravel()[start:end])
    return start + int(np.searchsorted(2 * so_far, so_far[-1]))


def _running(line: Ints) -> list[int]:
    """The people before each place."""
    return [0, *np.cumsum(line).tolist()]


def _possible(line: Ints) -> Cuts:
    return sorted({*range(0, line.size, line.shape[1]), *np.flatnonzero(line)[1:].tolist()})


def _offers(line: Ints, least: int) -> list[Cuts]:
    """Every offer starts with the cut at 0, which is vetoed only if the whole line is small."""
    before, possible = _running(line), _possible(line)
    sizes = [least << step for step in range(max(1, (before[-1] // least).bit_length()))]
    return [_cut(before, line.shape[1], possible, line.size, least, size) or [0] for size in sizes]


def _cut(before: list[int], width: int, possible: Cuts, end: int, least: int, size: int) -> Cuts:
    """Make groups of `size`. A stretch is joined to another only if it has under `least`."""
    edges = [possible[0], *(cut for cut in possible[1:] if cut % width == 0)]
    return [
        cut
        for a, b in pairwise([*kept_cuts(before, edges, end, least), end])
        for cut in kept_cuts(before, [c for c in possible if a <= c < b], b, size) or [a]
    ]
