"""The sums of pooled splits: for each level, histograms of the gradients in its nodes.

A site's rows are binned already, so each sum is given a function for its `own` histograms. That is
not called in a replay.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from p2p_gnb.analyses.trees.kernels import cells
from p2p_gnb.analyses.trees.kernels.cells import Bits
from p2p_gnb.batch import Ints, Rows
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally, lanes


@dataclass(frozen=True)
class Roots(Statistic[tuple[Ints, int]]):
    """The histograms have this `shape`. The site's `loss` so far goes with them."""

    own: Callable[[], Ints]
    shape: tuple[int, int, int]
    loss: int

    def tally(self, rows: Rows) -> Tally:
        return lanes(cells=self.own(), loss=np.array([self.loss]))

    def blank(self, no_rows: Rows) -> Tally:
        return lanes(cells=np.zeros(self.shape, np.int64), loss=np.array([0]))

    def read(self, total: Tally, noise: float) -> tuple[Ints, int]:
        return total["cells"].view(np.int64), int(total["loss"][0])


@dataclass(frozen=True)
class Children(Statistic[Ints]):
    """Only the smaller of two is summed, in the `places` where their parent has any rows.

    The parent's cells there, the `wholes`, also bound the child's, which so take half the words.
    """

    own: Callable[[], Ints]
    places: Ints
    wholes: Ints
    bits: Bits

    def tally(self, rows: Rows) -> Tally:
        parts = self.own().reshape(-1, 2).take(self.places, axis=0)
        return lanes(cells=cells.packed(parts, self.wholes, self.bits))

    def blank(self, no_rows: Rows) -> Tally:
        return lanes(cells=cells.packed(np.zeros_like(self.wholes), self.wholes, self.bits))

    def read(self, total: Tally, noise: float) -> Ints:
        return cells.unpacked(total["cells"].view(np.int64), self.wholes, self.bits)


@dataclass(frozen=True)
class LastLoss(Statistic[int]):
    """No roots follow the last round, so its loss goes by itself."""

    loss: int

    def tally(self, rows: Rows) -> Tally:
        return lanes(loss=np.array([self.loss]))

    def read(self, total: Tally, noise: float) -> int:
        return int(total["loss"][0])
