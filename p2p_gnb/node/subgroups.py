"""The subgroups that may nearly add up to other rows of a study, and the rows that then remain.

The totals of `age < 75` and of `age > 75`, subtracted from everyone's, are those of the people who
are 75. Such a *remainder* has the rows that are in none of the subgroups, or in more than one, so
it must not be a small cell, nor one site's rows. Fifty subgroups have too many subsets to try, so
in a large study only the likely ones are.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import combinations

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.config.schema import Population, columns_read_by

MAX_FOR_EVERY_SUBSET = 6


def remainders(populations: Sequence[Population]) -> list[tuple[int, ...]]:
    """Return the subtractions to check, each as the index of a whole and then those of its parts.

    The parts are two or more subgroups with different conditions. The whole has no conditions, or
    else its conditions read only columns that those of every part read too.
    """
    read = [frozenset(c.name for c in columns_read_by(each.conditions)) for each in populations]
    subgroups = [index for index, columns in enumerate(read) if columns]
    families: dict[Hashable, list[int]] = {}
    if len(subgroups) <= MAX_FOR_EVERY_SUBSET:
        families["all"] = subgroups
    for index in subgroups:
        label = populations[index].label
        for column in sorted(read[index]):
            families.setdefault(column, []).append(index)
            families.setdefault((column, label), []).append(index)
        families.setdefault((read[index], label), []).append(index)

    found = []
    for family in families.values():
        is_small = len(family) <= MAX_FOR_EVERY_SUBSET
        wholes = [index for index, columns in enumerate(read) if is_small or not columns]
        for parts in _subsets(family):
            conditions = {populations[index].conditions for index in parts}
            if len(conditions) < len(parts):
                continue
            in_common = frozenset.intersection(*(read[index] for index in parts))
            for whole in wholes:
                if read[whole] <= in_common and populations[whole].conditions not in conditions:
                    found.append((whole, *parts))
    return list(dict.fromkeys(found))


def _subsets(family: list[int]) -> Iterator[tuple[int, ...]]:
    """Yield every subset of two or more. In a large family, yield the pairs and the neighbours."""
    for size in range(2, len(family) + 1):
        if size == 2 or len(family) <= MAX_FOR_EVERY_SUBSET:
            yield from combinations(family, size)
        else:
            for start in range(len(family) - size + 1):
                yield tuple(family[start : start + size])


class RowPatterns:
    """Groups rows by which of some sets they are in, so that few need be looked at afterwards.

    It is given a mask of shape (sets, rows). `inside` is (sets, patterns), and holds 0 or 1.
    """

    def __init__(self, masks: Array) -> None:
        packed = np.ascontiguousarray(np.packbits(masks, axis=0).T)
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, firsts, self._pattern_of_row = np.unique(keys, return_index=True, return_inverse=True)
        self.inside: Floats = masks[:, firsts].astype(float)

    def rows(self, mask: Array | None = None) -> Floats:
        """Return how many rows have each pattern, among those in the `mask` if one is given."""
        return np.bincount(self._pattern_of_row, mask, self.inside.shape[1]).astype(float)

    def remain(self, sets: Sequence[int]) -> Array:
        """Return a mask of the patterns that are left by taking the other sets from the first."""
        whole, *parts = sets
        return np.asarray(self.inside[whole] != self.inside[parts].sum(axis=0))


def count_remainders(masks: Array, subtractions: Sequence[Sequence[int]]) -> Ints:
    """Return the rows in each remainder, given a mask of shape (populations, rows)."""
    if not subtractions:
        return np.zeros(0, np.int64)
    patterns = RowPatterns(masks)
    rows = patterns.rows()
    return np.array([rows[patterns.remain(sets)].sum() for sets in subtractions], np.int64)
