"""Growing a round of trees, one for each output, a level at a time.

Every member picks the same splits from the same totals, so nothing else passes between them.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels import cells, splits
from p2p_gnb.analyses.trees.levels import Children, Roots
from p2p_gnb.analyses.trees.losses import Loss
from p2p_gnb.analyses.trees.settings import LEVEL, Settings
from p2p_gnb.analyses.trees.shards import Shards
from p2p_gnb.analyses.trees.tree import LEAF, MAX_BINS, Split, Tree
from p2p_gnb.batch import Floats, Ints


class _Level(NamedTuple):
    """The nodes from `first` on, and their (nodes, cells, 2) histograms.

    Where min_count has joined cells, the first holds their total, and all are counted `into` it.
    """

    first: int
    histograms: Ints
    into: Ints | None


class Grower:
    """A round's nodes are numbered level by level, across its trees."""

    def __init__(
        self, cohort: Cohort, rows: Shards, bins: Bins, loss: Loss, settings: Settings
    ) -> None:
        self._cohort, self._rows, self._bins = cohort, rows, bins
        self._loss, self._settings = loss, settings
        self._units = loss.gradient_unit, loss.hessian_unit, settings.l2, loss.count_bits
        self._bits, self._counts = (loss.count_bits, loss.gradient_bits), (1 << loss.count_bits) - 1
        nodes = settings.nodes * len(loss.outputs)
        self._totals, self._feature = np.empty((nodes, 2), np.int64), np.empty(nodes, np.int64)
        self._gain, self._left = np.empty(nodes), np.empty((nodes, MAX_BINS + 1), bool)

    def grow(self) -> tuple[list[Tree], int]:
        """Return the trees, and the members' total loss before them."""
        self._feature[:], self._gain[:] = LEAF, 0
        level, loss = self._sum_roots()
        for depth in range(1, self._settings.depth + 1):
            end = self._split(level)
            if depth == self._settings.depth or not (below := self._sum_children(level, end)):
                break
            level = below
        values, leaves = self._values(end), np.flatnonzero(self._feature[:end] == LEAF)
        self._rows.harvest(leaves, values[leaves])
        return [*self._trees(values)], loss

    def _split(self, level: _Level) -> int:
        """Return how many nodes there now are."""
        bins, (first, histograms, into) = self._bins, level
        nodes = slice(first, first + len(histograms))
        feature, left = self._feature[nodes], self._left[nodes]
        rules = bins.starts, bins.categorical, self._units, self._settings.min_leaf
        found = self._totals[first:], feature, self._gain[nodes], left
        children = splits.split_level(histograms, *rules, *found)
        if into is not None:  # bins that were joined go the same way
            for node in np.flatnonzero(feature != LEAF).tolist():
                start, end = bins.starts[feature[node] :][:2]
                left[node, : end - start] = left[node, into[node, start:end] - start]
        self._rows.divide(first, feature, left)
        return nodes.stop + children

    def _own(self, nodes: Ints, siblings: Ints) -> Callable[[bool], Ints]:
        """Nothing is added up unless it is asked for, as it is not in a replay."""
        return cache(lambda of_siblings: self._rows.add_up(siblings if of_siblings else nodes))

    def _sum_roots(self) -> tuple[_Level, int]:
        roots, loss = np.arange(len(self._loss.outputs)), self._rows.plant()
        histograms = np.zeros((len(roots), self._bins.cells, 2), np.int64)
        asked = np.arange(histograms.size // 2)
        level = Roots(self._own(roots, roots), self._bins, self._bits, asked, loss)
        firsts, groups, _, loss = self._cohort.total(LEVEL, level)
        histograms.reshape(-1, 2)[firsts] = groups
        self._totals[roots] = histograms[:, : self._bins.starts[1]].sum(axis=1)
        return _Level(0, histograms, self._joined(None, len(roots), asked, firsts)), loss

    def _sum_children(self, above: _Level, end: int) -> _Level | None:
        """Nothing is asked of two children too small to split, nor of a parent's empty cells."""
        first = above.first + len(above.histograms)
        people = self._totals[first:end, 1] & self._counts
        lefts, rights = people[::2], people[1::2]
        (pairs,) = (np.maximum(lefts, rights) >= 2 * self._settings.min_leaf).nonzero()
        if not len(pairs):
            return None
        parents = (self._feature[above.first : first] != LEAF).nonzero()[0][pairs]
        smaller = 2 * pairs + (rights < lefts)[pairs]
        asked, wholes = cells.occupied(above.histograms, parents)
        own = self._own(first + smaller, first + (smaller ^ 1))
        totals = self._cohort.total(LEVEL, Children(own, self._bins, self._bits, asked, wholes))
        assert totals.wholes is not None
        histograms = np.zeros((end - first, self._bins.cells, 2), np.int64)
        cells.share_out(totals.wholes, totals.groups, totals.firsts, smaller, histograms)
        earlier, into = None if above.into is None else above.into[parents], None
        if (of_pairs := self._joined(earlier, len(pairs), asked, totals.firsts)) is not None:
            into = np.zeros(histograms.shape[:2], np.int64)
            into[smaller] = into[smaller ^ 1] = of_pairs
        return _Level(first, histograms, into)

    def _joined(self, into: Ints | None, nodes: int, asked: Ints, firsts: Ints) -> Ints | None:
        """Return the cell that each now counts into, if only `firsts` of those asked for came."""
        if len(firsts) == len(asked):
            return into
        places = np.arange(nodes * self._bins.cells)
        places[asked] = firsts[firsts.searchsorted(asked, "right") - 1]
        now = places.reshape(nodes, -1) % self._bins.cells
        return now if into is None else np.take_along_axis(now, into, axis=1)

    def _values(self, end: int) -> Floats:
        """Each node's is Newton's step, shortened by the learning rate."""
        (gradient, rest), (unit, hessian_unit, l2, count_bits) = self._totals[:end].T, self._units
        step = gradient * unit / ((rest >> count_bits) * hessian_unit + l2)
        return np.asarray(0.0 - self._settings.learning_rate * step)

    def _trees(self, values: Floats) -> Iterator[Tree]:
        features, scale, outputs = self._bins.features, self._loss.scale, self._loss.outputs
        whose = outputs.tolist()
        for parent in np.flatnonzero(self._feature != LEAF).tolist():
            whose += [whose[parent]] * 2
        for output in outputs.tolist():
            nodes = np.flatnonzero(np.equal(whose, output))
            feature, split = self._feature[nodes], list[Split]([None] * len(nodes))
            inner = np.flatnonzero(feature != LEAF)
            gaps, children = np.zeros(len(nodes), bool), np.zeros_like(nodes)
            left, places = self._left[nodes[inner]], feature[inner]
            gaps[inner] = left[np.arange(len(left)), self._bins.sizes[places] - 1]
            children[inner] = 1 + 2 * np.arange(len(inner))
            for node, place, marks in zip(inner.tolist(), places.tolist(), left, strict=True):
                split[node] = features[place].split(marks)
            rows, gain = self._totals[nodes, 1] & self._counts, self._gain[nodes] * scale * scale
            yield Tree(output, feature, split, gaps, children, values[nodes] * scale, rows, gain)
