"""Growing a tree's shape on one site's rows, to propose to the other members.

A shape tells of the site, so it rests on gradients with secret noise, and on no small group: each
leaf, each category that it names, and any missing values that it sends their own way have at least
`fewest` rows.
"""

import math

import numpy as np

from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels import rows as loops
from p2p_gnb.analyses.trees.kernels import splits
from p2p_gnb.analyses.trees.kernels.gradients import BLOCK_BITS, CLASS_BITS
from p2p_gnb.analyses.trees.losses import Loss
from p2p_gnb.analyses.trees.settings import Settings
from p2p_gnb.analyses.trees.shapes import Shapes
from p2p_gnb.analyses.trees.shards import Partition, Shards
from p2p_gnb.analyses.trees.tree import LEAF, MAX_BINS
from p2p_gnb.batch import Array, Ints
from p2p_gnb.stats import draws

MOST_ROWS = 15_000  # that a shape is grown on: more take longer, and gain little
# The share of the features that a tree sees is drawn from this range. With all of them, a proposer
# would keep fitting the same chance patterns in its own rows.
_SHARE = 0.05, 0.75
_NOISE = 0.4  # in a row's gradient, as a share of the standard deviation of one
_PENALTY = 3  # on a leaf's value, in rows
_UNIT, _LARGEST = 4 * 2.0**-CLASS_BITS, 2**CLASS_BITS - 1  # so a gradient is clipped to 4


class Proposer:
    def __init__(
        self, rows: Shards, bins: Bins, loss: Loss, settings: Settings, fewest: int
    ) -> None:
        self._rows, self._bins, self._loss, self._depth = rows, bins, loss, settings.depth
        self._leaves = settings.leaves(loss.rows)
        self._stride = max(1, math.ceil(rows.training / MOST_ROWS))
        own = rows.training // self._stride
        # Half of a leaf's rows are summed, and a site with under `fewest` of them adds nothing.
        share = math.ceil(settings.usual_leaf(loss.rows) * own / loss.rows)
        self._limits, self._is_too_small = (max(share, 2 * fewest), fewest), own < 4 * fewest
        self._random = np.random.default_rng(draws.fresh_bytes(16))  # for what protects nobody

    def propose(self, shapes: Shapes, tree: int, dispersion: float) -> None:
        """Fill in one of the shapes, by the gradients as last measured."""
        if self._leaves == 1:
            return
        count, random = len(self._bins.features), self._random
        if self._is_too_small:  # its turn can still serve the others
            place, seed = random.integers([count, 2**32]).tolist()
            shapes.draw(tree, place, self._bins, seed, most=2, has_missing=False)
            return
        some, parts = slice(random.integers(self._stride), None, self._stride), self._rows.parts
        words = np.concatenate([part.words[tree % len(part.words), some] for part in parts])
        share = random.uniform(*_SHARE)
        if words.min() >= 0 or words.max() < 0:  # rows of one class say little of interactions
            share *= share / _SHARE[1]
        places = random.permutation(count)[: max(1, round(count * share))]
        columns = np.resize(places, loops.padded(len(places)))
        bins = np.concatenate([part.bins[some].take(columns, axis=1) for part in parts])
        feature, left = self._grow(bins, *self._with_noise(words, dispersion), places)
        inner = np.flatnonzero(feature != LEAF)
        shapes.feature[tree, inner] = places[feature[inner]]
        shapes.left[tree, : len(inner)] = left[inner, : shapes.left.shape[2]]

    def _with_noise(self, words: Ints, dispersion: float) -> tuple[Ints, float]:
        """Return the words with other gradients, and the mean Hessian."""
        loss, shift = self._loss, 2 * BLOCK_BITS + self._loss.hessian_bits
        rest = words & ((1 << shift) - 1)
        hessian = (rest >> BLOCK_BITS) * loss.hessian_unit
        gradient = (words >> shift) * loss.gradient_unit
        gradient += _NOISE * np.sqrt(dispersion * hessian) * draws.fresh_normal(len(words))
        # What sets the whole site apart, such as having one class, is no reason to split.
        gradient -= hessian * (gradient.sum() / hessian.sum())
        whole = np.clip(gradient / _UNIT, -_LARGEST, _LARGEST).astype(np.int64)
        return (whole << shift) + rest, float(hessian.mean())

    def _grow(self, bins: Array, words: Ints, hessian: float, places: Ints) -> tuple[Ints, Array]:
        """Return each node's feature, as an index into `places`, and the bins that go left."""
        most = 2 * self._leaves - 1
        nodes = 2 * most + 1  # room for a child on each side of every node that may be kept
        starts = np.append(0, np.cumsum(self._bins.sizes[places]))
        units = _UNIT, self._loss.hessian_unit, _PENALTY * hessian, self._loss.count_bits
        rules = starts, self._bins.categorical[places], units, self._limits
        totals, feature = np.empty((nodes, 2), np.int64), np.full(nodes, LEAF)
        gain, left = np.zeros(nodes), np.empty((nodes, MAX_BINS + 1), bool)
        rows = Partition(bins, words[None], starts, self._loss, nodes, copies=False)
        rows.plant()
        first, end, histograms = 0, 1, rows.add_up(np.arange(1))
        totals[0] = histograms[0, : starts[1]].sum(axis=0)
        for depth in range(1, self._depth + 1):
            level = slice(first, end)
            found = totals[first:], feature[level], gain[level], left[level]
            children = splits.split_level(histograms, *rules, *found)
            if not children or end + children >= most:  # then the best take what room is left
                feature[level][np.argsort(-gain[level])[(most - end) // 2 :]] = LEAF
                break
            if depth < self._depth:
                rows.divide(first, feature[level], left[level])
                first, end = end, end + children
                parents = histograms[feature[level] != LEAF]
                histograms = self._of_children(rows, parents, totals[first:end], first)
        return feature, left

    def _of_children(self, rows: Partition, parents: Ints, totals: Ints, first: int) -> Ints:
        """Return their histograms. The larger of each pair is its parent less the smaller."""
        counts = totals[:, 1] & ((1 << self._loss.count_bits) - 1)
        smaller = np.arange(0, len(counts), 2) + (counts[1::2] < counts[::2])
        histograms = np.empty((len(counts), *parents.shape[1:]), np.int64)
        histograms[smaller] = summed = rows.add_up(first + smaller)
        histograms[smaller ^ 1] = parents - summed
        return histograms
