"""Taking rows down many trees at once, a level at a time."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from p2p_gnb.analyses.trees.tree import LEAF, Tree
from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.federation.schema import Schema

_AT_ONCE = 1 << 14  # trees times rows, to stay in the CPU's cache


class Nodes(NamedTuple):
    """All the trees' nodes in one list. Each leaf leads to itself, so no row need stop early.

    A split of categories has its own stretch of `goes_right`, from its `start`; other nodes have
    a start of 0, and a `threshold`.
    """

    roots: Ints
    outputs: Ints
    depths: Ints
    feature: Ints
    threshold: Floats
    start: Ints
    goes_right: Array
    gaps_go_right: Array
    left: Ints
    value: Floats

    @classmethod
    def of(cls, trees: Sequence[Tree], schema: Schema) -> Self:
        sizes = [len(tree.feature) for tree in trees]
        roots, splits = np.cumsum([0, *sizes[:-1]]), [s for tree in trees for s in tree.split]
        feature, gaps, left, value = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("feature", "gaps", "left", "value")
        )
        inner = feature != LEAF
        widths = np.array([len(each.categories) for each in schema.features])[feature] * inner
        start = (1 + np.cumsum(widths) - widths) * (widths > 0)
        threshold, goes_right = np.full(len(feature), np.inf), np.ones(1 + widths.sum(), bool)
        numeric = np.flatnonzero(inner & (widths == 0))
        threshold[numeric] = [splits[node] for node in numeric.tolist()]
        named = [(at, s) for at, s in zip(start.tolist(), splits, strict=True) if at]
        goes_right[[at + i for at, s in named if isinstance(s, list) for i in s]] = False
        return cls(
            roots,
            np.array([tree.output for tree in trees]),
            np.array([tree.depth for tree in trees]),
            feature * inner,
            threshold,
            start,
            goes_right,
            inner & ~gaps,
            np.where(inner, left + np.repeat(roots, sizes), np.arange(len(feature))),
            value,
        )


def walk(nodes: Nodes, values: Floats, scores: Floats) -> None:
    """Add each tree's leaves to (outputs, rows) `scores`, in the trees' order."""
    for first in range(0, values.shape[1], _AT_ONCE):
        rows = slice(first, first + _AT_ONCE)
        some, step = np.ascontiguousarray(values[:, rows]), _AT_ONCE // values[0, rows].size
        for tree in range(0, len(nodes.roots), step):
            leaves = _leaves(nodes, slice(tree, tree + step), some)
            for output, added in zip(nodes.outputs[tree:], nodes.value[leaves], strict=False):
                scores[output, rows] += added


def _leaves(nodes: Nodes, trees: slice, values: Floats) -> Ints:
    """Return (trees, rows)."""
    rows = np.arange(values.shape[1])
    node = np.repeat(nodes.roots[trees, None], len(rows), axis=1)
    for _ in range(nodes.depths[trees].max()):
        x = values.take(nodes.feature.take(node) * len(rows) + rows)
        right, gaps = x >= nodes.threshold.take(node), np.isnan(x)
        if len(nodes.goes_right) > 1:
            start = nodes.start.take(node)
            named = np.flatnonzero((start > 0) & ~gaps)
            right.put(named, nodes.goes_right[start.take(named) + x.take(named).astype(np.intp)])
        if gaps.any():
            right |= gaps & nodes.gaps_go_right.take(node)
        node = nodes.left.take(node) + right
    return node
