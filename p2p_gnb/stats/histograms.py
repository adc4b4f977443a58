"""How many values lie between given cuts. The cuts are round numbers, never any site's values."""

import math
from dataclasses import dataclass, replace
from itertools import count, pairwise
from operator import floordiv, gt
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.stats.bounded import ONE, wide
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally

ALL = -1


class Line(NamedTuple):
    """A column's values in the rows of one class, or of ALL. A value on a cut is above it."""

    place: int
    label: int
    cuts: tuple[float, ...]


@dataclass(frozen=True)
class Histograms(Statistic[list[Floats]]):
    """For each line: the values below its first cut, between each two, and from the last up."""

    lines: tuple[Line, ...]
    noisy: bool = False

    @property
    def size(self) -> int:
        return sum(len(line.cuts) + 1 for line in self.lines)

    def tally(self, rows: Rows) -> Tally:
        people = rows.reduce(self._count)
        return Tally(people=wide(people, ONE) if self.noisy else Part(people))

    def _count(self, batch: Batch) -> Ints:
        rows = {label: np.flatnonzero(batch.labels == label) for _, label, _ in self.lines}
        found = [np.zeros(0, np.int64)]
        for place, label, cuts in self.lines:
            values = batch.values[place] if label == ALL else batch.values[place, rows[label]]
            # Gaps sort after infinity, so they are in no cell.
            found.append(np.diff(np.sort(values).searchsorted([*cuts, np.inf]), prepend=0))
        return np.concatenate(found)

    def read(self, total: Tally, noise: float) -> list[Floats]:
        people = total["people"].astype(float) / (ONE if self.noisy else 1)
        ends = np.cumsum([0, *(len(line.cuts) + 1 for line in self.lines)])
        return [people[start:end] for start, end in pairwise(ends)]

    def bounded(self) -> "Histograms":
        return replace(self, noisy=True)

    def sensitivity(self) -> float:
        """A row is in one cell of each line that is of all rows, and of one class's lines."""
        return ONE * math.sqrt(len({(place, label == ALL) for place, label, _ in self.lines}))


def round_cuts(low: float, high: float, pieces: int) -> list[float]:
    """Return the multiples of 1, 2 or 5 times a power of ten that lie strictly between.

    They make about `pieces` cells, and at least two if there is any float between.
    """
    if math.nextafter(low, high) >= high:
        return []
    # Whole numbers keep this exact, over a common denominator.
    (a, b), (c, d) = low.as_integer_ratio(), high.as_integer_ratio()
    start, end, unit = a * d, c * b, b * d
    top = int(f"{high - low:e}".partition("e")[2])  # as log10 might differ between CPUs
    steps = pairwise((power, factor) for power in count(top, -1) for factor in (5, 2, 1))

    def in_steps(length: int, power: int, factor: int) -> tuple[int, int]:
        return length * 10 ** max(-power, 0), unit * factor * 10 ** max(power, 0)

    cuts: list[float] = []
    while not cuts:
        (power, factor), finer = next(steps)
        if gt(*in_steps(end - start, finer[0], finer[1] * pieces)):  # that would make too many
            first, last = (floordiv(*in_steps(x, power, factor)) for x in (start, end))
            multiples = (float(f"{i * factor}e{power}") for i in range(first, last + 2))
            cuts = sorted({x for x in multiples if low < x < high})
    return cuts
