"""The sums of a round of trees: for each level, histograms of the gradients in its nodes.

A site's rows are binned already, so each sum is given its `own` histograms: of the nodes, or if
asked, of their siblings. `firsts` are places among the cells of all those nodes in turn. Each
begins a group, which without min_count has no other cell with any rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels import cells
from p2p_gnb.analyses.trees.kernels.cells import Bits
from p2p_gnb.batch import Array, Ints, Rows
from p2p_gnb.stats.statistic import Joinable, Statistic
from p2p_gnb.stats.tally import Part, Tally


class Totals(NamedTuple):
    """`groups` is (firsts, 2), as are the `wholes` that children's groups are parts of."""

    firsts: Ints
    groups: Ints
    wholes: Ints | None = None
    loss: int = 0


@dataclass(frozen=True)
class _Level(Joinable[Totals]):
    rows = "the trees' histograms"

    own: Callable[[bool], Ints]
    bins: Bins
    bits: Bits
    firsts: Ints

    def _groups(self, of_siblings: bool = False) -> Ints:
        return cells.grouped(self.own(of_siblings).reshape(-1, 2), self.firsts)

    def _no_groups(self) -> Ints:
        return np.zeros((len(self.firsts), 2), np.int64)

    def lines(self) -> Ints:
        (nodes, places), starts = np.divmod(self.firsts, self.bins.cells), self.bins.starts
        return np.asarray(nodes * len(starts) + starts.searchsorted(places, "right"))

    def people(self) -> Ints:
        sides = [self._groups(bool(side))[:, 1] for side in range(self.sides)]
        return np.array(sides) & ((1 << self.bits[0]) - 1)


@dataclass(frozen=True)
class Roots(_Level):
    """The site's `loss` so far goes with them."""

    sides = 1

    loss: int

    def tally(self, rows: Rows) -> Tally:
        return _words(groups=self._groups(), loss=np.array([self.loss]))

    def blank(self, no_rows: Rows) -> Tally:
        return _words(groups=self._no_groups(), loss=np.array([0]))

    def read(self, total: Tally, noise: float) -> Totals:
        return Totals(self.firsts, total["groups"].view(np.int64), loss=int(total["loss"][0]))

    def joined(self, kept: Array) -> Self:
        return replace(self, firsts=self.firsts[kept])


@dataclass(frozen=True)
class Children(_Level):
    """Only the smaller of two is summed: the other is their parent less that one.

    The parent's groups, the `wholes`, also bound the child's, which so take half the words.
    """

    sides = 2

    wholes: Ints

    def tally(self, rows: Rows) -> Tally:
        return _words(groups=cells.packed(self._groups(), self.wholes, self.bits))

    def blank(self, no_rows: Rows) -> Tally:
        return _words(groups=cells.packed(self._no_groups(), self.wholes, self.bits))

    def read(self, total: Tally, noise: float) -> Totals:
        groups = cells.unpacked(total["groups"].view(np.int64), self.wholes, self.bits)
        return Totals(self.firsts, groups, self.wholes)

    def joined(self, kept: Array) -> Self:
        wholes = cells.grouped(self.wholes, np.flatnonzero(kept))
        return replace(self, firsts=self.firsts[kept], wholes=wholes)


@dataclass(frozen=True)
class LastLoss(Statistic[int]):
    """No roots follow the last round, so its loss goes by itself."""

    loss: int

    def tally(self, rows: Rows) -> Tally:
        return _words(loss=np.array([self.loss]))

    def read(self, total: Tally, noise: float) -> int:
        return int(total["loss"][0])


def _words(**parts: Ints) -> Tally:
    """Unsigned words are added as they are. `MAX_ROWS` keeps their totals in range."""
    return Tally(**{name: Part(words.view(np.uint64), 8) for name, words in parts.items()})
