"""Trees from their shapes and the totals of their leaves, wherever the shapes came from."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels import leaves as loops
from p2p_gnb.analyses.trees.kernels.gradients import BLOCK_BITS
from p2p_gnb.analyses.trees.kernels.leaves import COUNT, Shrinkage
from p2p_gnb.analyses.trees.losses import Loss
from p2p_gnb.analyses.trees.settings import Settings
from p2p_gnb.analyses.trees.shapes import Shapes
from p2p_gnb.analyses.trees.shards import Shard, Shards
from p2p_gnb.analyses.trees.tree import Tree
from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.stats import draws

_DECIMALS = 6  # of a value, for an outcome near 1: more would only lengthen the model's file


class Leaves:
    """A site's rows in the leaves of one round's shapes, which take the outputs in turn.

    With `halves`, each tree's totals are over a secret half of the rows, drawn for it alone.
    """

    def __init__(
        self, shapes: Shapes, rows: Shards, bins: Bins, loss: Loss, settings: Settings, halves: bool
    ) -> None:
        self._halves = halves
        self._shapes, self._rows, self._bins = shapes, rows, bins
        self._loss, self._settings, self._is_leaf = loss, settings, shapes.is_leaf
        self.count = int(self._is_leaf.sum())
        self._reached = rows.each(self._descend, rows.parts)

    def _descend(self, part: Shard) -> Array:
        reached = np.empty((len(self._shapes.feature), len(part.bins)), np.uint8)
        loops.descend(part.bins, *self._shapes, reached)
        return reached

    def add_up(self) -> Ints:
        """Return (leaves, 3) totals: the gradients as last measured, the Hessians and the rows."""
        nodes, bits = self._is_leaf.shape[1], (BLOCK_BITS, self._loss.hessian_bits)
        sizes = [len(part.bins) for part in self._rows.parts]
        coins = [draws.fresh_bytes(n) if self._halves else np.full(n, 255, np.uint8) for n in sizes]

        def of_part(part: Shard, reached: Array, own: Array) -> Ints:
            return loops.add_up_leaves(part.words, reached, own, nodes, bits)

        totals = reduce(np.add, self._rows.each(of_part, self._rows.parts, self._reached, coins))
        return np.asarray(totals[self._is_leaf])

    def grow(self, totals: Floats, shrinkage: Shrinkage) -> list[Tree]:
        """Value the leaves by all members' (leaves, 3) totals, and add that to the rows' scores."""
        feature, rows = self._shapes.feature, self._rows
        nodes = np.zeros((*feature.shape, 3))
        nodes[self._is_leaf] = totals
        # Whole numbers of rows for the leaves, so that each node has just its children's.
        counted = np.rint(np.maximum(nodes[..., COUNT], 0))
        scale = self._loss.rows / np.maximum(counted.sum(axis=1, keepdims=True), 1)
        nodes[..., COUNT] = np.maximum(np.rint(counted * scale), self._is_leaf)
        value, gain = np.zeros((2, *feature.shape))
        loops.estimate(feature, nodes, (*shrinkage, self._settings.l2), value, gain)
        value *= self._settings.learning_rate
        if self._halves:
            gain *= 2

        def add(part: Shard, reached: Array) -> None:
            loops.add_leaf_values(reached, value, part.scores)

        rows.each(add, rows.parts, self._reached)
        add(rows.held_out, self._descend(rows.held_out))
        return list(self._trees(value, nodes[..., COUNT].astype(np.int64), gain))

    def _trees(self, value: Floats, rows: Ints, gain: Floats) -> Iterator[Tree]:
        outputs, scale = self._loss.outputs.tolist(), self._loss.scale
        power = int(f"{scale:e}".partition("e")[2])  # as log10 might differ between CPUs
        value = np.round(value * scale, _DECIMALS - power) + 0.0  # and so never -0.0
        gain = np.round(gain * scale * scale, _DECIMALS - 2 * power)
        for tree, size in enumerate(self._shapes.sizes.tolist()):
            own = tree, slice(size)
            feature, output = self._shapes.feature[own], outputs[tree % len(outputs)]
            rules = self._bins.rules(feature, self._shapes.left[tree, : size // 2])
            yield Tree(output, feature, *rules, value[own], rows[own], gain[own])
