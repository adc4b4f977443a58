"""Quantiles from summed counts, by cutting again only the cells that hold one.

A cut is counted twice, as the values below it and the values up to it. So a value that many rows
share is found exactly, and the search ends there. With nobody to guard, it goes on until it has the
two values around each quartile, and interpolates between them as R and pandas do.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.stats.histograms import round_cuts

QUARTILES = (0.25, 0.5, 0.75)
MOST_CUTS = 400  # in one round: two for each piece of six cells

_PIECES = 32
_RANK_ERROR = 0.001
_REACH = 2.1  # standard deviations: by Cantelli's inequality, under a fifth lie beyond either end


class Search:
    """For one column of `people` values. A cell of `least` people or fewer is never cut."""

    def __init__(self, people: int, mean: float, sd: float, least: int) -> None:
        self._people, self._least, self._mean = people, least, mean
        if least > 1:
            self._slack = max(_RANK_ERROR * people, least / 2)
            self._ranks = [share * people for share in QUARTILES]
        else:  # only the value at place k, from 0, has the rank k + 0.5
            places = [share * (people - 1) for share in QUARTILES]
            self._slack = 0.0
            self._ranks = [side(at) + 0.5 for at in places for side in (math.floor, math.ceil)]
        reach = _REACH * sd + 4 * math.ulp(mean)
        self._ends, self._varies = (mean - reach, mean + reach), sd > 0
        # Few people are cut coarsely at first, so that their values stay vague.
        self._fewest_pieces = 4 if least > 1 else _PIECES
        self._counts: dict[float, tuple[float, float]] = {}
        self._cuts: list[float] = []  # the keys of those, in order

    def cuts(self) -> tuple[float, ...]:
        """Return where to count next; nowhere, once every quartile is found."""
        cells = {self._cell(rank) for rank in self._ranks if self._varies and not self._near(rank)}
        cuts: set[float] = set()
        for low, high in cells:
            inside = self._counts.get(high, [self._people])[0] - self._counts.get(low, [0])[-1]
            pieces = max(int(inside) // self._least, self._fewest_pieces)
            cuts.update(round_cuts(low, high, min(pieces, _PIECES)))
        return (*(x for cut in sorted(cuts) for x in (cut, math.nextafter(cut, math.inf))),)

    def learn(self, cuts: Sequence[float], people: Floats) -> None:
        below, self._fewest_pieces = np.cumsum(people).tolist(), self._fewest_pieces + 1
        self._counts |= zip(cuts[::2], zip(below[:-1:2], below[1::2], strict=True), strict=True)
        self._cuts = sorted(self._counts)

    def quartiles(self) -> list[float]:
        if not self._counts:
            return [self._mean] * len(QUARTILES)
        found = [self._best(rank) for rank in self._ranks]
        if self._least > 1:
            return found
        around = zip(QUARTILES, found[::2], found[1::2], strict=True)
        return [low + share * (self._people - 1) % 1 * (high - low) for share, low, high in around]

    def _miss(self, rank: float, cut: float) -> float:
        """By how many rows a cut is too low (negative) or too high."""
        below, up_to = self._counts[cut]
        return max(below - rank, 0) + min(up_to - rank, 0)

    def _near(self, rank: float) -> bool:
        counted = (cut for cut in self._cell(rank) if cut in self._counts)
        return any(abs(self._miss(rank, cut)) <= self._slack for cut in counted)

    def _cell(self, rank: float) -> tuple[float, float]:
        place = bisect_left(self._cuts, 0.0, key=lambda cut: self._miss(rank, cut))
        low = self._cuts[place - 1] if place else self._ends[0]
        return low, self._cuts[place] if place < len(self._cuts) else self._ends[1]

    def _best(self, rank: float) -> float:
        if exact := [cut for cut in self._counts if not self._miss(rank, cut)]:
            return (min(exact) + max(exact)) / 2
        counted = (cut for cut in self._cell(rank) if cut in self._counts)
        return min(counted, key=lambda cut: abs(self._miss(rank, cut)))


def interpolated(edges: Sequence[float], people: Floats) -> list[float]:
    """Return the quartiles of one histogram, whose counts may hold noise and be negative."""
    below = np.maximum.accumulate(np.cumsum([0, *people])).tolist()
    found = []
    for share in QUARTILES:
        rank = share * max(math.fsum(people), 0)
        i = max(bisect_left(below, rank), 1)
        within = (rank - below[i - 1]) / (below[i] - below[i - 1] or 1)
        found.append(edges[i - 1] + within * (edges[i] - edges[i - 1]))
    return found
