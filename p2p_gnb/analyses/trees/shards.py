"""A site's training rows as trees grow on them: their bins, their scores and their gradients.

Every total is of whole numbers, so neither the order of the rows nor their division among threads
can change it.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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


class Shard:
    """One thread's rows. `scores` and `words` are (outputs, rows)."""

    def __init__(self, bins: Array, outcome: Array, loss: Loss) -> None:
        self.bins, self._outcome, self._loss = bins, outcome, loss
        self.scores = np.repeat(loss.start.astype(np.float32)[:, None], len(bins), axis=1)
        self.words = np.empty(self.scores.shape, np.int64)

    def measure(self) -> int:
        """Work out the `words` of the scores as they are, and return the total loss."""
        return self._loss.kernel(self.scores, self._outcome, self._loss.hessian_bits, self.words)


class Shards:
    """The rows that train, in `parts`, and any that are `held_out` to judge the trees by."""

    def __init__(self, bins: Array, outcome: Array, training: int, loss: Loss, cores: int) -> None:
        threads = max(1, min(cores, kernels.THREADS, training // _FEWEST_ROWS))
        ends = pairwise(training * i // threads for i in range(threads + 1))
        self.parts = [Shard(bins[a:b], outcome[a:b], loss) for a, b in ends]
        self.held_out = Shard(bins[training:], outcome[training:], loss)
        self._none = Shard(bins[:0], outcome[:0], loss)
        self.training, self._pool = training, ThreadPoolExecutor(threads)

    def each(self, work: Callable[..., T], *arguments: Sequence[object]) -> list[T]:
        """Like `map`, with a thread for each of the `parts`."""
        first, *rest = zip(*arguments, strict=True)
        others = [self._pool.submit(work, *each) for each in rest]
        return [work(*first), *(other.result() for other in others)]

    def measure(self) -> int:
        return sum(self.each(Shard.measure, self.parts))

    def release(self) -> None:
        """Let the held-out rows train from now on."""
        self.parts.append(self.held_out)
        self.held_out = self._none

    def close(self) -> None:
        self._pool.shutdown()


def binned(
    rows: Rows, count: int, layout: Bins, loss: Loss, held_out: Callable[[Ints], Array] | None
) -> tuple[Array, Array, int]:
    """Return the (rows, features) bins of `count` rows, their outcomes, and how many train.

    Those come first. `held_out` marks the others, by their positions.
    """
    bins = np.zeros((count, loops.padded(len(layout.features))), np.uint8)
    outcome, lock = np.empty(count, np.float32), threading.Lock()
    training, first_held_out = 0, count

    def keep(batch: Batch) -> int:
        nonlocal training, first_held_out
        own, outcomes = np.zeros((batch.rows, bins.shape[1]), np.uint8), loss.outcome(batch)
        layout.fill(batch.values, own)
        marks = held_out(batch.positions) if held_out else np.zeros(batch.rows, bool)
        trains, waits = np.flatnonzero(~marks), np.flatnonzero(marks)
        with lock:
            training, first_held_out = training + len(trains), first_held_out - len(waits)
            starts = training - len(trains), first_held_out
        for start, some in zip(starts, (trains, waits), strict=True):
            place = slice(start, start + len(some))
            bins[place], outcome[place] = own.take(some, axis=0), outcomes[some]
        return batch.rows

    kept = rows.reduce(keep)
    assert kept == count
    return bins, outcome, training


class Partition:
    """Some rows, divided among up to so many `nodes`. Each node has a span of their `order`.

    If it `copies` the bins by column too, a split reads them sooner.
    """

    def __init__(
        self, bins: Array, words: Ints, starts: Ints, loss: Loss, nodes: int, copies: bool
    ) -> None:
        self._bins, self._words, self._starts = bins, words, starts
        self._bits = BLOCK_BITS, loss.hessian_bits, loss.count_bits
        self._order = np.empty(2 * words.size, np.uint32)
        self._spans = np.empty((nodes, 2), np.int64)
        self._columns = bins.T.copy() if copies else bins.T

    def plant(self) -> None:
        """Begin with a root for each output."""
        loops.plant(self._order, self._spans[: len(self._words)])

    def add_up(self, nodes: Ints) -> Ints:
        """Return (nodes, cells, 2) histograms."""
        spans = self._spans.take(nodes, axis=0)
        return loops.add_up(self._bins, self._words, self._order, spans, self._starts, self._bits)

    def divide(self, first: int, feature: Ints, left: Array) -> None:
        """Split the level that begins at the `first` node."""
        loops.divide(self._columns, self._order, self._spans[first:], feature, left)

    def add_values(self, leaves: Ints, values: Floats, scores: Array) -> None:
        loops.add_values(self._order, self._spans[leaves], values, scores)
