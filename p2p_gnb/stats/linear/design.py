"""The design matrix of a linear model."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Floats, Ints
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.summary import Summary

_SLICE_CELLS = 1 << 19
_SLICE_ROWS = 4096  # so that a narrow design stays in the CPU's cache


def inputs_of(schema: Schema) -> int:
    """How many a design has, with the constant."""
    return 1 + sum(len(feature.categories) or 1 for feature in schema.features)


def terms_of(schema: Schema) -> list[str]:
    """A name for each input but the constant, such as `age` or `cp=2`."""
    return [
        term
        for f in schema.features
        for term in [f"{f.name}={category.name}" for category in f.categories] or [f.name]
    ]


class Design(NamedTuple):
    """Raw rows as inputs: a standardised number, or a column for each category, in schema order.

    A missing number takes the pooled mean, and a missing category sets none of its columns.
    """

    schema: Schema
    mean: Floats
    scale: Floats

    @classmethod
    def of(cls, schema: Schema, summary: Summary) -> "Design":
        variance = summary.overall_variance
        return cls(schema, summary.overall_mean, np.where(variance > 0, np.sqrt(variance), 1.0))

    @property
    def starts(self) -> Ints:
        """Each feature's first input. The last input, after these, is the constant 1."""
        return np.cumsum([0, *(len(f.categories) or 1 for f in self.schema.features)])

    @property
    def size(self) -> int:
        return inputs_of(self.schema)

    def category_counts(self, summary: Summary) -> Floats:
        """Return, by input, the rows in each category; and 0 for the other inputs."""
        counts, starts = np.zeros(self.size), self.starts[self.schema.categorical]
        for start, by_class in zip(starts, summary.categories, strict=True):
            counts[start : start + by_class.shape[1]] = by_class.sum(axis=0)
        return counts

    def slices(self, values: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield (inputs, rows) a few rows at a time, since categories can make it very wide.

        Each slice overwrites the one before, which saves more time than all the arithmetic takes.
        """
        starts, numeric, categorical = self.starts, self.schema.numeric, self.schema.categorical
        step = min(max(16, _SLICE_CELLS // starts[-1]), _SLICE_ROWS)
        mean, factor = self.mean[:, None], 1 / self.scale[:, None]
        memory = np.empty((starts[-1] + 1, min(step, values.shape[1])))
        memory[-1] = 1
        for first in range(0, values.shape[1], step):
            rows = slice(first, first + step)
            x = values[:, rows]
            inputs = memory[:, : x.shape[1]]
            if categorical:
                numbers = x[numeric] - mean
            else:
                numbers = np.subtract(x[: len(numeric)], mean, out=inputs[:-1])
            numbers *= factor
            if np.isnan(numbers.min(initial=0)):
                numbers[np.isnan(numbers)] = 0
            if categorical:
                inputs[:-1] = 0
                inputs[starts[numeric]] = numbers
            for feature in categorical:
                known = np.flatnonzero(~np.isnan(x[feature]))
                inputs[starts[feature] + x[feature, known].astype(np.intp), known] = 1
            yield rows, inputs
