"""A feature's values as up to 256 bins, the last of which holds its gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.trees.kernels.rows import find_bins
from p2p_gnb.analyses.trees.tree import ANY_VALUE, LEAF, MAX_BINS, Split
from p2p_gnb.batch import Array, Floats, Ints


class OfNumber(NamedTuple):
    edges: Floats

    @property
    def size(self) -> int:
        return len(self.edges) + 2

    def fill(self, values: Floats, bins: Array) -> None:
        find_bins(np.require(values, float, "W"), self.edges, bins)


class OfCategories(NamedTuple):
    """`places` has the bin of each category, and then that of gaps. Only some were `seen`."""

    places: Array
    seen: Array

    @classmethod
    def by_frequency(cls, people: Floats) -> "OfCategories":
        """The commonest come first, so that rare ones lie together. Past the limit, they share."""
        count = min(max(int(np.count_nonzero(people)), 1), MAX_BINS)
        rank = np.argsort(np.argsort(-people, kind="stable"))
        return cls(np.append(np.minimum(rank, count - 1), count).astype(np.uint8), people > 0)

    @property
    def size(self) -> int:
        return int(self.places[-1]) + 1

    def fill(self, values: Floats, bins: Array) -> None:
        bins[:] = self.places[np.nan_to_num(values, nan=-1).astype(np.intp)]

    def split(self, left: Array) -> list[int]:
        """Return the categories that are in the marked bins."""
        return (left.take(self.places[:-1]) & self.seen).nonzero()[0].tolist()


class Bins:
    """A histogram has a *cell* for each bin of each feature, whose first is at its start."""

    def __init__(self, features: Sequence[OfNumber | OfCategories]) -> None:
        self.features = features
        self.sizes = np.array([feature.size for feature in features])
        self.starts: Ints = np.cumsum([0, *self.sizes])
        self.cells = int(self.starts[-1])
        self.categorical = np.array([isinstance(each, OfCategories) for each in features])
        self._ends = np.full(self.cells, ANY_VALUE)  # of each number's bins
        for start, each in zip(self.starts, features, strict=False):
            if isinstance(each, OfNumber):
                self._ends[start : start + len(each.edges)] = each.edges

    def fill(self, values: Floats, bins: Array) -> None:
        """`bins` is (rows, features)."""
        for place, feature in enumerate(self.features):
            feature.fill(values[place], bins[:, place])

    def rules(self, feature: Ints, left: Array) -> tuple[list[Split], Array, Ints]:
        """Return a tree's `split`, `gaps` and `left`, from the bins that its splits send left."""
        (inner,), rules = (feature != LEAF).nonzero(), list[Split]([None] * len(feature))
        places, gaps = feature[inner], np.zeros(len(feature), bool)
        gaps[inner] = gaps_left = left[np.arange(len(inner)), self.sizes[places] - 1]
        thresholds = self._ends.take(self.starts[places] + left.sum(axis=1) - gaps_left - 1)
        each = zip(inner.tolist(), places.tolist(), thresholds.tolist(), strict=True)
        for number, (node, place, threshold) in enumerate(each):
            bins = self.features[place]
            rules[node] = bins.split(left[number]) if isinstance(bins, OfCategories) else threshold
        children = np.zeros_like(feature)
        children[inner] = 1 + 2 * np.arange(len(inner))
        return rules, gaps, children
