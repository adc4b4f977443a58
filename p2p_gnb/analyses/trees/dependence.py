"""Partial dependence: the mean score, if every training row had one value of a feature.

A split on any other feature goes both ways, in the shares that the training rows did. So only a
split on the feature itself moves the mean: by its child's mean less its own, for the rows that
would reach it. All the trees are worked on at once, since there may be thousands.
"""

import numpy as np

from p2p_gnb.analyses.trees.model import TreesModel
from p2p_gnb.analyses.trees.tree import ANY_VALUE
from p2p_gnb.batch import Array, Floats, Ints


class Dependence:
    def __init__(self, model: TreesModel) -> None:
        nodes = self._nodes = model.nodes
        self._features = model.schema.features
        self._rows = np.maximum(np.concatenate([tree.rows for tree in model.trees]), 1)
        self._gain = np.concatenate([tree.gain for tree in model.trees])
        sizes = np.diff(nodes.roots, append=len(nodes.left))
        self._output, self._root = nodes.outputs.repeat(sizes), nodes.roots.repeat(sizes)
        self._is_split = nodes.left != np.arange(len(nodes.left))
        splits = np.flatnonzero(self._is_split)
        self._parent = np.full(len(nodes.left), -1)
        self._parent[nodes.left[splits]] = self._parent[nodes.left[splits] + 1] = splits

        self._mean, left = nodes.value.copy(), nodes.left[splits]
        share = self._rows[left] / self._rows[splits]
        for _ in range(nodes.depths.max()):  # each pass puts one more level right
            self._mean[splits] = share * self._mean[left] + (1 - share) * self._mean[left + 1]

    def of_values(self, output: int, place: int) -> tuple[Floats, float]:
        """Return the thresholds on a number, and the gain of the splits that divide any values.

        The other splits on the feature only set its missing values apart.
        """
        splits, categories = self._splits(output, place), len(self._features[place].categories)
        if categories:
            right = self._goes_right(splits, np.arange(categories))
            divides = right.any(axis=1) & ~right.all(axis=1)
        else:
            divides = self._nodes.threshold[splits] < ANY_VALUE
        return np.unique(self._nodes.threshold[splits[divides]]), self._gain[splits[divides]].sum()

    def curve(self, output: int, place: int, values: Array) -> Floats:
        """Return the mean score at each value, less that of the training rows.

        For categories, the values are their indices. One past the last is any that no split names.
        """
        splits = self._splits(output, place)
        right, left = self._goes_right(splits, values), self._nodes.left[splits]
        # The share of the rows with each value that would reach each split, found by climbing.
        reach = (
            np.ones(right.shape) * (self._rows[splits] / self._rows[self._root[splits]])[:, None]
        )
        child = splits
        while (child >= 0).any():
            parent = np.where(child >= 0, self._parent[child], -1)
            (below,) = ((parent >= 0) & (self._nodes.feature[parent] == place)).nonzero()
            step, above = child[below], parent[below]
            is_right = step != self._nodes.left[above]
            passes = right[splits.searchsorted(above)] == is_right[:, None]
            reach[below] *= passes * (self._rows[above] / self._rows[step])[:, None]
            child = parent
        to_left, to_right = (self._mean[left + side] - self._mean[splits] for side in (0, 1))
        moves = np.where(right, to_right[:, None], to_left[:, None])
        return np.asarray((reach * moves).sum(axis=0))

    def _splits(self, output: int, place: int) -> Ints:
        is_own = (self._nodes.feature == place) & (self._output == output)
        return np.flatnonzero(is_own & self._is_split)

    def _goes_right(self, splits: Ints, values: Array) -> Array:
        """Return (splits, values) marks, for splits that are all on one feature."""
        nodes = self._nodes
        if not (count := len(self._features[nodes.feature[splits[0]]].categories)):
            return np.asarray(values >= nodes.threshold[splits, None])
        named = nodes.goes_right[nodes.start[splits, None] + np.minimum(values, count - 1)]
        return np.asarray(named | (values == count))
