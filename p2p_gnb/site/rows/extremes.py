"""Each column's least and greatest value. They are some person's, so they never leave a site."""

from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Floats, Ints
from p2p_gnb.federation.schema import LIKELY_GAP_CODES

_CODES = np.array([*LIKELY_GAP_CODES, 9])  # 9 is too common to doubt at sight, but not when far out


class Extremes(NamedTuple):
    """Both are (2, columns). `coded` counts the rows at an end, if that is a likely gap code."""

    ends: Floats
    coded: Ints

    @classmethod
    def of(cls, values: Floats) -> "Extremes":
        low = np.fmin.reduce(values, 1, initial=np.inf)
        ends = np.array([low, np.fmax.reduce(values, 1, initial=-np.inf)])
        coded = np.zeros(ends.shape, np.int64)
        for end, column in np.argwhere((ends[..., None] == _CODES).any(axis=-1)).tolist():
            coded[end, column] = np.count_nonzero(values[column] == ends[end, column])
        return cls(ends, coded)

    @property
    def low(self) -> Floats:
        return np.asarray(self.ends[0])

    @property
    def high(self) -> Floats:
        return np.asarray(self.ends[1])

    def merged(self, other: "Extremes") -> "Extremes":
        ends = np.array([np.minimum(self.low, other.low), np.maximum(self.high, other.high)])
        coded = self.coded * (self.ends == ends) + other.coded * (other.ends == ends)
        return Extremes(ends, coded)
