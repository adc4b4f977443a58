"""Trees without their values: how a site sends those that it proposes, and how to draw some."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.tree import LEAF
from p2p_gnb.batch import Array, Ints, Words
from p2p_gnb.errors import FederationError
from p2p_gnb.stats import draws

_RANDOM_RANGES = 7  # the most that a number is divided into at random


class Shapes(NamedTuple):
    """`feature` is (trees, nodes), level by level, and LEAF past a tree's last node too.

    `left` is (trees, splits, bins), and marks the bins that each split in turn sends left.
    """

    feature: Ints
    left: Array

    @classmethod
    def unsplit(cls, trees: int, leaves: int, bins: Bins) -> "Shapes":
        """Return roots alone, with room for so many `leaves` each."""
        left = np.zeros((trees, leaves - 1, bins.sizes.max()), bool)
        return cls(np.full((trees, 2 * leaves - 1), LEAF), left)

    @property
    def sizes(self) -> Ints:
        """Each tree's nodes."""
        return np.asarray(1 + 2 * (self.feature != LEAF).sum(axis=1))

    @property
    def is_leaf(self) -> Array:
        is_node = np.arange(self.feature.shape[1]) < self.sizes[:, None]
        return np.asarray(is_node & (self.feature == LEAF))

    def to_words(self) -> Words:
        """A root alone is all zeros, so the members' words add up to the shapes of them all."""
        data = (self.feature - LEAF).astype("<u2").tobytes() + np.packbits(self.left).tobytes()
        return np.frombuffer(data + bytes(-len(data) % 8), "<u8")

    def from_words(self, words: Words, bins: Bins) -> "Shapes":
        """Return the shapes that `words` hold, which are as many and as large as these."""
        data, end = words.astype("<u8").view(np.uint8), 2 * self.feature.size
        feature = data[:end].view("<u2").reshape(self.feature.shape).astype(np.int64) + LEAF
        left = np.unpackbits(data[end:], count=self.left.size).view(bool)
        shapes = Shapes(feature, left.reshape(self.left.shape))
        shapes._check(bins)
        return shapes

    def _check(self, bins: Bins) -> None:
        """The compiled loops would follow a wrong shape out of their arrays."""
        is_split, nodes = self.feature != LEAF, np.arange(self.feature.shape[1])
        has_parent = nodes <= 2 * (np.cumsum(is_split, axis=1) - is_split)
        is_whole = (has_parent | ~is_split).all() and (self.sizes <= len(nodes)).all()
        if not is_whole or (self.feature >= len(bins.features)).any():
            hint = "check that every site runs the same release, unchanged"
            raise FederationError("a member proposed a shape that is not a tree", hint)

    def draw(
        self, tree: int, place: int, bins: Bins, seed: int, most: int, has_missing: bool
    ) -> None:
        """Make a tree divide one feature into at `most` so many leaves, by a public seed."""
        size, most = int(bins.sizes[place]), min(most, self.left.shape[1] + 1)
        order = np.argsort(draws.seeded(seed, np.arange(size)), kind="stable")
        if bins.categorical[place]:
            order = order if has_missing else order[order < size - 1]
            groups = np.array_split(order, min(len(order), most))
        else:
            cuts = order[(order > 0) & (order < size - 1)][: _RANDOM_RANGES - 1].tolist()
            if has_missing:
                cuts.insert(min(1, len(cuts)), size - 1)
            groups = np.split(np.arange(size), sorted(cuts[: most - 1]))
        self._divide(tree, place, groups, is_ordered=not bins.categorical[place])

    def _divide(self, tree: int, place: int, groups: Sequence[Ints], is_ordered: bool) -> None:
        """Give each group of bins a leaf, by halving the list of them."""
        nodes = [groups]
        for node, own in enumerate(nodes):  # which grows
            if half := len(own) // 2:
                self.feature[tree, node] = place
                marks = self.left[tree, len(nodes) // 2]
                marks[np.concatenate(own[:half])] = True
                if is_ordered:  # a threshold sends left all that is below it
                    marks[: own[0][0]] = True
                nodes += [own[:half], own[half:]]
