"""A feature's values as up to 256 bins, the last of which holds its gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.trees.kernels.rows import find_bins
from p2p_gnb.analyses.trees.tree import ANY_VALUE, MAX_BINS, Split
from p2p_gnb.batch import Array, Floats, Ints


class OfNumber(NamedTuple):
    edges: Floats

    @property
    def size(self) -> int:
        return len(self.edges) + 2

    def fill(self, values: Floats, bins: Array) -> None:
        find_bins(np.require(values, float, "W"), self.edges, bins)

    def split(self, left: Array) -> Split:
        """The rule that sends the marked bins left."""
        below = np.count_nonzero(left[: len(self.edges) + 1])
        return float(self.edges[below - 1]) if below <= len(self.edges) else ANY_VALUE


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

    def split(self, left: Array) -> Split:
        return (left.take(self.places[:-1]) & self.seen).nonzero()[0].tolist()


class Bins:
    """A histogram has a *cell* for each bin of each feature, whose first is at its start."""

    def __init__(self, features: Sequence[OfNumber | OfCategories]) -> None:
        self.features = features
        self.sizes = np.array([feature.size for feature in features])
        self.starts: Ints = np.cumsum([0, *self.sizes])
        self.cells = int(self.starts[-1])
        self.categorical = np.array([isinstance(each, OfCategories) for each in features])

    def fill(self, values: Floats, bins: Array) -> None:
        """`bins` is (rows, features)."""
        for place, feature in enumerate(self.features):
            feature.fill(values[place], bins[:, place])
