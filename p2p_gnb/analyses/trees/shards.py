"""A site's training rows as trees grow on them: their bins, their scores and the node each is in.

Every total is of whole numbers, so neither the order of the rows nor their division among threads
can change it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import pairwise
from typing import TypeVar

import numpy as np

from p2p_gnb.analyses.trees import kernels
from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels import rows as loops
from p2p_gnb.analyses.trees.kernels.gradients import BLOCK_BITS
from p2p_gnb.analyses.trees.losses import Loss
from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows

T = TypeVar("T")

_FEWEST_ROWS = 50_000  # for which another thread is worth waking
_COPIED_BYTES = 64 << 20  # up to which bins are kept by column too, which a split reads sooner


class _Shard:
    """One thread's rows. Each of a round's nodes has a span of their `order`."""

    def __init__(
        self, bins: Array, outcome: Array, layout: Bins, loss: Loss, nodes: int, copies: bool
    ) -> None:
        self._bins, self._outcome, self._layout, self._loss = bins, outcome, layout, loss
        self._scores = np.repeat(loss.start.astype(np.float32)[:, None], len(bins), axis=1)
        self._words = np.empty(self._scores.shape, np.int64)
        self._order = np.empty(2 * self._scores.size, np.uint32)
        self._spans = np.empty((nodes, 2), np.int64)
        self._columns = bins.T.copy() if copies else bins.T

    def plant(self) -> int:
        loops.plant(self._order, self._spans[: len(self._scores)])
        return self._loss.kernel(self._scores, self._outcome, self._loss.hessian_bits, self._words)

    def add_up(self, nodes: Ints) -> Ints:
        bits = BLOCK_BITS, self._loss.hessian_bits, self._loss.count_bits
        spans, starts = self._spans.take(nodes, axis=0), self._layout.starts
        return loops.add_up(self._bins, self._words, self._order, spans, starts, bits)

    def divide(self, first: int, feature: Ints, left: Array) -> None:
        loops.divide(self._columns, self._order, self._spans[first:], feature, left)

    def harvest(self, leaves: Ints, values: Floats) -> None:
        loops.add_values(self._order, self._spans[leaves], values, self._scores)


class Shards:
    def __init__(
        self, rows: Rows, count: int, layout: Bins, loss: Loss, nodes: int, cores: int
    ) -> None:
        """There are `count` rows, which take a byte for each feature, and up to so many `nodes`."""
        width = len(layout.features) + -len(layout.features) % loops.ABREAST
        bins, outcome = np.zeros((count, width), np.uint8), np.empty(count, np.float32)
        lock, filled = threading.Lock(), 0

        def keep(batch: Batch) -> int:
            nonlocal filled
            with lock:
                place, filled = slice(filled, filled + batch.rows), filled + batch.rows
            outcome[place] = loss.outcome(batch)  # first, since no kernel checks that there is room
            layout.fill(batch.values, bins[place])
            return batch.rows

        kept = rows.reduce(keep)
        assert kept == count
        threads = max(1, min(cores, kernels.THREADS, count // _FEWEST_ROWS))
        ends = pairwise(count * i // threads for i in range(threads + 1))
        shared = layout, loss, nodes, bins.nbytes <= _COPIED_BYTES
        self._shards = [_Shard(bins[a:b], outcome[a:b], *shared) for a, b in ends]
        self._pool = ThreadPoolExecutor(threads)

    def _each(self, work: Callable[[_Shard], T]) -> list[T]:
        others = [self._pool.submit(work, shard) for shard in self._shards[1:]]
        return [work(self._shards[0]), *(other.result() for other in others)]

    def plant(self) -> int:
        """Begin a round, with a root for each output. Returns the loss so far."""
        return sum(self._each(_Shard.plant))

    def add_up(self, nodes: Ints) -> Ints:
        """Return (nodes, cells, 2) histograms."""
        return reduce(np.ndarray.__iadd__, self._each(lambda shard: shard.add_up(nodes)))

    def divide(self, first: int, feature: Ints, left: Array) -> None:
        """Split the level that begins at the `first` node."""
        self._each(lambda shard: shard.divide(first, feature, left))

    def harvest(self, leaves: Ints, values: Floats) -> None:
        self._each(lambda shard: shard.harvest(leaves, values))

    def close(self) -> None:
        self._pool.shutdown()
