"""One tree, as columns with an entry for each node: the root first, and then level by level."""

from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.evaluation.predictor import Parameters
from p2p_gnb.federation.schema import Column, Schema

LEAF = -1
ANY_VALUE = 1e39  # above every number that a table may hold: such a split sets only gaps apart
MAX_DEPTH = 12
MAX_BINS = 255  # with one more for gaps, they fill a byte

PROPOSED, POOLED, RANDOM = "proposed", "pooled", "random"  # where the splits come from

_MAX_VALUE = 1e100  # far above any leaf's, and so that no sum of them overflows

Split = float | list[int] | None


class Tree(NamedTuple):
    """A row goes left if its number is below the `split`, or its category's index is in it.

    `gaps` marks the nodes that send a gap left. The right child follows the `left` one. `value`
    is what a node would add to the score of its `output`, and only a leaf's counts. `rows` are
    the training rows that reached it, and `gain` is how far its split lowered their loss.
    """

    output: int
    feature: Ints
    split: list[Split]
    gaps: Array
    left: Ints
    value: Floats
    rows: Ints
    gain: Floats

    @property
    def inner(self) -> Ints:
        """The nodes that are split."""
        return np.flatnonzero(self.feature != LEAF)

    @property
    def depth(self) -> int:
        """The last node is among the deepest."""
        node, depth, parents = len(self.feature) - 1, 0, self.inner
        while node:
            node, depth = parents[(node - 1) // 2], depth + 1
        return depth

    def plain(self) -> dict[str, Any]:
        # As a tuple, the splits are written on one line.
        columns = self._asdict() | {"split": (*self.split,), "gaps": self.gaps.astype(int)}
        return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in columns.items()}

    @classmethod
    def read(cls, entry: Any, schema: Schema, outputs: int) -> Self:
        """A fault raises ValueError."""
        if not isinstance(entry, dict) or not isinstance(split := entry.get("split"), list):
            raise ValueError("split is missing")
        stored, size = Parameters(entry), len(split)

        def whole(name: str, least: int, end: float, *shape: int) -> Ints:
            numbers = stored.numbers(name, *shape, least=least)
            if (numbers >= end).any() or (numbers % 1).any():
                raise ValueError(f"{name} holds a number out of range")
            return numbers.astype(np.int64)

        tree = cls(
            int(whole("output", 0, outputs)),
            whole("feature", LEAF, len(schema.features), size),
            split,
            whole("gaps", 0, 2, size).astype(bool),
            whole("left", 0, size, size),
            stored.numbers("value", size),
            whole("rows", 0, 2**53, size),
            stored.numbers("gain", size, least=0),
        )
        if np.abs(tree.value).max(initial=0) > _MAX_VALUE:
            raise ValueError("value holds a number out of range")
        inner = tree.inner
        left = 1 + 2 * np.arange(len(inner))
        if size != 1 + 2 * len(inner) or (tree.left[inner] != left).any() or (left <= inner).any():
            raise ValueError("the nodes do not make a tree, level by level")
        if tree.depth > MAX_DEPTH:
            raise ValueError(f"the depth is over the limit of {MAX_DEPTH}")
        for node, place in zip(inner.tolist(), tree.feature[inner].tolist(), strict=True):
            if not _fits(split[node], schema.features[place]):
                raise ValueError(f"the split of node {node} does not suit its feature")
        return tree


class Round(NamedTuple):
    """The trees that were grown together, and any mean losses that were learnt with them."""

    trees: list[Tree]
    losses: list[float]


def _fits(split: Any, feature: Column) -> bool:
    if not (count := len(feature.categories)):
        return type(split) in (int, float) and abs(split) <= ANY_VALUE
    return isinstance(split, list) and all(type(i) is int and 0 <= i < count for i in split)
