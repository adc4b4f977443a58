"""A site's training rows as trees grow on them: their bins, their scores and the node each is in.

Every total is of whole numbers, so neither the order of the rows nor their division among threads
can change it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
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


class _Shard:
    """One thread's rows. The nodes of the current level each have a span of `order`."""

    def __init__(self, bins: Array, outcome: Array, layout: Bins, loss: Loss) -> None:
        self._bins, self._outcome, self._layout, self._loss = bins, outcome, layout, loss
        self._scores = np.repeat(loss.start.astype(np.float32)[:, None], len(bins), axis=1)
        self._words = np.empty(self._scores.shape, np.int64)
        self._order = np.empty(self._scores.size, np.uint32)
        self._spare, self._spans = np.empty(len(bins), np.uint32), np.empty((0, 2), np.int64)

    def plant(self) -> int:
        outputs, rows = self._scores.shape
        self._order.reshape(outputs, rows)[:] = np.arange(rows, dtype=np.uint32)
        self._spans = rows * (np.arange(outputs)[:, None] + [0, 1])
        return self._loss.kernel(self._scores, self._outcome, self._loss.hessian_bits, self._words)

    def add_up(self, nodes: Ints) -> Ints:
        histograms = np.zeros((len(nodes), self._layout.cells, 2), np.int64)
        bits, spans = (BLOCK_BITS, self._loss.hessian_bits, self._loss.count_bits), self._spans
        rows = self._bins, self._words, self._order, spans[nodes]
        loops.add_up(*rows, self._layout.starts, bits, histograms)
        return histograms

    def descend(self, values: Floats, splits: Array, feature: Ints, left: Array) -> None:
        loops.add_values(self._order, self._spans[~splits], values[~splits], self._scores)
        parents, self._spans = self._spans[splits], np.empty((2 * len(feature), 2), np.int64)
        loops.divide(self._bins, self._order, self._spare, parents, feature, left, self._spans)


class Shards:
    def __init__(self, rows: Rows, count: int, layout: Bins, loss: Loss, pool: Executor) -> None:
        """There are `count` rows, which take a byte for each feature."""
        bins, outcome = np.empty((count, len(layout.features)), np.uint8), np.empty(count, "f4")
        lock, filled = threading.Lock(), 0

        def keep(batch: Batch) -> int:
            nonlocal filled
            with lock:
                place, filled = slice(filled, filled + batch.rows), filled + batch.rows
            bins[place], outcome[place] = layout.of(batch.values), loss.outcome(batch)
            return batch.rows

        kept = rows.reduce(keep)
        assert kept == count
        threads = max(1, min(kernels.THREADS, count // _FEWEST_ROWS))
        ends = pairwise(count * i // threads for i in range(threads + 1))
        self._shards = [_Shard(bins[a:b], outcome[a:b], layout, loss) for a, b in ends]
        self._pool = pool

    def _each(self, work: Callable[[_Shard], T]) -> list[T]:
        others = [self._pool.submit(work, shard) for shard in self._shards[1:]]
        return [work(self._shards[0]), *(other.result() for other in others)]

    def plant(self) -> int:
        """Begin a round, with a root for each output. Returns the loss so far."""
        return sum(self._each(_Shard.plant))

    def add_up(self, nodes: Ints) -> Ints:
        """Return (nodes, cells, 2) histograms."""
        return reduce(np.ndarray.__iadd__, self._each(lambda shard: shard.add_up(nodes)))

    def descend(self, values: Floats, splits: Array, feature: Ints, left: Array) -> None:
        """Go down a level. The rows of each node that has no split take its value."""
        self._each(lambda shard: shard.descend(values, splits, feature, left))
