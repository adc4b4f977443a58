"""Growing a round of trees, one for each output, a level at a time.

Every member picks the same splits from the same totals, so nothing else passes between them.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels import splits
from p2p_gnb.analyses.trees.levels import Level, Totals
from p2p_gnb.analyses.trees.losses import Loss
from p2p_gnb.analyses.trees.settings import LEVEL, Settings
from p2p_gnb.analyses.trees.shards import Shards
from p2p_gnb.analyses.trees.tree import LEAF, MAX_BINS, Split, Tree
from p2p_gnb.batch import Array, Floats, Ints


class _Nodes(NamedTuple):
    """One level's nodes, or all of them. `left` marks the bins that each sends that way."""

    output: Ints
    rows: Ints
    value: Floats
    feature: Ints
    gain: Floats
    left: Array


class _Known(NamedTuple):
    """What the members know of a level's nodes.

    Once min_count has joined bins, the first holds their total, and all are counted `into` it.
    """

    histograms: Ints
    into: Ints | None


class Grower:
    def __init__(
        self, cohort: Cohort, rows: Shards, bins: Bins, loss: Loss, settings: Settings
    ) -> None:
        self._cohort, self._rows = cohort, rows
        self._bins, self._loss, self._settings = bins, loss, settings
        self._units = loss.gradient_unit, loss.hessian_unit, settings.l2, loss.count_bits

    def grow(self) -> tuple[list[Tree], int]:
        """Return the trees, and the members' total loss before them."""
        output, levels = self._loss.outputs, list[_Nodes]()
        known: _Known | None
        known, loss = self._sum_roots()
        totals = known.histograms[:, : self._bins.starts[1]].sum(axis=1)
        for remaining in reversed(range(self._settings.depth + 1)):
            nodes = self._leaves(output, totals)
            if known:
                totals = self._split(nodes, known)
            levels.append(nodes)
            parents = nodes.feature != LEAF
            self._rows.descend(nodes.value, parents, nodes.feature[parents], nodes.left[parents])
            if not parents.any():
                break
            output, totals = output[parents].repeat(2), totals[parents.repeat(2)]
            known = self._sum_children(known, parents, totals) if known and remaining > 1 else None
        return [*self._trees(_Nodes(*map(np.concatenate, zip(*levels, strict=True))))], loss

    def _people(self, totals: Ints) -> Ints:
        return totals[..., 1] & ((1 << self._loss.count_bits) - 1)

    def _leaves(self, output: Ints, totals: Ints) -> _Nodes:
        """Each takes Newton's step, shortened by the learning rate."""
        gradient_unit, hessian_unit, l2, count_bits = self._units
        hessian = (totals[:, 1] >> count_bits) * hessian_unit + l2
        value = -self._settings.learning_rate * (totals[:, 0] * gradient_unit) / hessian + 0.0
        size = len(output)
        no_split = np.full(size, LEAF), np.zeros(size), np.zeros((size, MAX_BINS + 1), bool)
        return _Nodes(output, self._people(totals), value, *no_split)

    def _split(self, nodes: _Nodes, known: _Known) -> Ints:
        """Fill in the splits of those nodes that have one, and return all children's totals."""
        bins, totals = self._bins, np.zeros((2 * len(nodes.rows), 2), np.int64)
        rules = bins.starts, bins.categorical, self._units, self._settings.min_leaf
        splits.find_best(known.histograms, *rules, nodes.feature, nodes.gain, nodes.left, totals)
        if known.into is not None:  # bins that were joined go the same way
            for node in np.flatnonzero(nodes.feature != LEAF).tolist():
                left, (start, end) = nodes.left[node], bins.starts[nodes.feature[node] :][:2]
                left[: end - start] = left[known.into[node, start:end] - start]
        return totals

    def _sum(self, nodes: Ints, firsts: Ints, loss: int | None = None) -> Totals:
        own = cache(lambda of_siblings: self._rows.add_up(nodes ^ of_siblings))
        level = Level(own, self._bins, firsts, self._loss.count_bits, loss is not None, loss or 0)
        return self._cohort.total(LEVEL, level)

    def _sum_roots(self) -> tuple[_Known, int]:
        roots = np.arange(len(self._loss.outputs))
        histograms = np.zeros((len(roots), self._bins.cells, 2), np.int64)
        asked = np.arange(histograms.size // 2)
        firsts, cells, loss = self._sum(roots, asked, self._rows.plant())
        histograms.reshape(-1, 2)[firsts] = cells
        return _Known(histograms, self._joined(None, len(roots), asked, firsts)), loss

    def _sum_children(self, known: _Known, parents: Array, totals: Ints) -> _Known | None:
        """Nothing is asked of two children too small to split, nor of a parent's empty cells."""
        people = self._people(totals).reshape(-1, 2)
        if not len(pairs := np.flatnonzero(people.max(axis=1) >= 2 * self._settings.min_leaf)):
            return None
        above, smaller = np.flatnonzero(parents)[pairs], 2 * pairs + people[pairs].argmin(axis=1)
        wholes = known.histograms[above].reshape(-1, 2)
        firsts, cells, _ = self._sum(smaller, asked := np.flatnonzero(wholes[:, 1] != 0))
        histograms = np.zeros((len(totals), self._bins.cells, 2), np.int64)
        splits.share_out(splits.grouped(wholes, firsts), cells, firsts, smaller, histograms)
        earlier = None if known.into is None else known.into[above]
        if (of_pairs := self._joined(earlier, len(pairs), asked, firsts)) is None:
            return _Known(histograms, None)
        into = np.zeros(histograms.shape[:2], np.int64)
        into[smaller] = into[smaller ^ 1] = of_pairs
        return _Known(histograms, into)

    def _joined(self, into: Ints | None, nodes: int, asked: Ints, firsts: Ints) -> Ints | None:
        """Return the cell that each now counts into, if only `firsts` of those asked for came."""
        if len(firsts) == len(asked):
            return into
        places = np.arange(nodes * self._bins.cells)
        places[asked] = firsts[firsts.searchsorted(asked, "right") - 1]
        now = places.reshape(nodes, -1) % self._bins.cells
        return now if into is None else np.take_along_axis(now, into, axis=1)

    def _trees(self, nodes: _Nodes) -> Iterator[Tree]:
        features, scale = self._bins.features, self._loss.scale
        for output in self._loss.outputs.tolist():
            _, rows, value, feature, gain, left = (each[nodes.output == output] for each in nodes)
            inner, split = np.flatnonzero(feature != LEAF), list[Split]([None] * len(rows))
            gaps, children = np.zeros(len(rows), bool), np.zeros(len(rows), np.int64)
            gaps[inner] = left[inner, np.diff(self._bins.starts)[feature[inner]] - 1]
            children[inner] = 1 + 2 * np.arange(len(inner))
            for node, place in zip(inner.tolist(), feature[inner].tolist(), strict=True):
                split[node] = features[place].split(left[node])
            yield Tree(
                output, feature, split, gaps, children, value * scale, rows, gain * scale * scale
            )
