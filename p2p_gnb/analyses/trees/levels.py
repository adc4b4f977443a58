"""The sum for one level of a round's trees: histograms of the gradients in its nodes.

Of two children only the smaller is summed, since the other is their parent less that one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels.splits import grouped
from p2p_gnb.batch import Array, Ints, Rows
from p2p_gnb.stats.statistic import Joinable, Statistic
from p2p_gnb.stats.tally import Part, Tally

_LANE = 8  # bytes, in which unsigned words add as they are: `MAX_ROWS` keeps their totals in range


class Totals(NamedTuple):
    """`cells` is (groups, 2). Each group runs from one of the `firsts` to the next."""

    firsts: Ints
    cells: Ints
    loss: int


@dataclass(frozen=True)
class Level(Joinable[Totals]):
    """`firsts` are places among the cells of all the `nodes` in turn. Only they can have rows.

    The site's rows are binned already, so it is given `own`: its histograms of the nodes, or of
    their siblings. Roots have none, and carry the site's `loss`.
    """

    rows = "the trees' histograms"

    own: Callable[[bool], Ints]
    bins: Bins
    firsts: Ints
    count_bits: int
    is_root: bool
    loss: int = 0

    def _cells(self, of_siblings: bool = False) -> Ints:
        return grouped(self.own(of_siblings).reshape(-1, 2), self.firsts)

    def tally(self, rows: Rows) -> Tally:
        return _tally(self._cells(), self.loss)

    def blank(self, no_rows: Rows) -> Tally:
        return _tally(np.zeros((len(self.firsts), 2), np.int64), 0)

    def read(self, total: Tally, noise: float) -> Totals:
        return Totals(self.firsts, total["cells"].view(np.int64), int(total["loss"][0]))

    def lines(self) -> Ints:
        nodes, cells = np.divmod(self.firsts, self.bins.cells)
        starts = self.bins.starts
        return np.asarray(nodes * len(starts) + starts.searchsorted(cells, "right"))

    @property
    def sides(self) -> int:
        return 1 if self.is_root else 2

    def people(self) -> Ints:
        both = [self._cells(bool(side))[:, 1] for side in range(self.sides)]
        return np.array(both) & ((1 << self.count_bits) - 1)

    def joined(self, kept: Array) -> Self:
        return replace(self, firsts=self.firsts[kept])


def _tally(cells: Ints, loss: int) -> Tally:
    return Tally(
        cells=Part(cells.view(np.uint64), _LANE), loss=Part(np.array([loss], np.uint64), _LANE)
    )


class LastLoss(Statistic[int]):
    """No root follows the last round, so its loss goes by itself."""

    def __init__(self, loss: int) -> None:
        self._loss = loss

    def tally(self, rows: Rows) -> Tally:
        return Tally(loss=Part(np.array([self._loss], np.uint64), _LANE))

    def read(self, total: Tally, noise: float) -> int:
        return int(total["loss"][0])
