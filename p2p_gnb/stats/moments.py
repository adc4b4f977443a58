"""Exact counts, means and variances for each class and feature.

Floats would not do: sums of x and x squared cancel to noise on a column of timestamps. So each
batch is summed about a shift c near its values, where float64 is accurate, and then expanded in
integers:  sum(x) = n c + sum(x - c),  sum(x^2) = n c^2 + 2 c sum(x - c) + sum((x - c)^2).
Division comes last, and rounds once.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.bounded import BoundedMoments
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.summary import Summary, count_categories, split_categories
from p2p_gnb.stats.tally import Part, Tally, fixed

FRACTION_BITS = 192
# Fraction bits, 129 for a value's magnitude, 47 for the rows and 9 for the sum over members.
_SUM_BYTES = 48
_SQUARE_BYTES = 88


@dataclass(frozen=True)
class Moments(Statistic[Summary]):
    schema: Schema

    @property
    def size(self) -> int:
        schema = self.schema
        categories = sum(len(feature.categories) for feature in schema.features)
        return schema.strata * (1 + 3 * len(schema.numeric) + categories)

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(partial(tally_moments, self.schema))

    def read(self, total: Tally, noise: float) -> Summary:
        return summarise(self.schema, total)

    def without_classes(self, tally: Tally) -> Tally:
        """Only the rows are still counted by class. The first class takes everything else."""

        def pooled(by_class: Array) -> Array:
            values = np.zeros_like(by_class)
            values[0] = by_class.sum(axis=0)
            return values

        return Tally(**tally.map(pooled).parts | {"rows": tally.parts["rows"]})

    def bounded(self) -> BoundedMoments:
        return BoundedMoments(self.schema)


def tally_moments(schema: Schema, batch: Batch) -> Tally:
    """Summarise labelled rows. A missing cell counts for nothing."""
    numeric = schema.numeric
    values = batch.values if len(numeric) == len(batch.values) else batch.values[numeric]
    rows = np.bincount(batch.labels, minlength=schema.strata)
    known = np.zeros((len(rows), len(numeric)), np.int64)
    sums, squares = np.zeros((2, *known.shape), object)
    for label in np.flatnonzero(rows):
        of_class = values.take(np.flatnonzero(batch.labels == label), axis=1)
        known[label], sums[label], squares[label] = _exact_sums(of_class)
    return Tally(
        rows=Part(rows),
        known=Part(known),
        sums=Part(sums, _SUM_BYTES),
        squares=Part(squares, _SQUARE_BYTES),
        categories=Part(count_categories(schema, batch)),
    )


def _exact_sums(x: Floats) -> tuple[Ints, Array, Array]:
    """Overwrites `x`, which is (features, rows): NumPy sums a contiguous axis pairwise."""
    count, total = np.full(len(x), x.shape[1]), x.sum(axis=1)
    gaps = np.isnan(x) if np.isnan(total).any() else None
    if gaps is not None:
        x[gaps] = 0
        count, total = count - gaps.sum(axis=1), x.sum(axis=1)
    shift = total / np.maximum(count, 1)
    x -= shift[:, None]
    if gaps is not None:
        x[gaps] = 0
    first = fixed(x.sum(axis=1), FRACTION_BITS)
    second = fixed(np.square(x, out=x).sum(axis=1), 2 * FRACTION_BITS)
    c = fixed(shift, FRACTION_BITS)
    sums = count.astype(object) * c + first
    return count, sums, c * (sums + first) + second


def summarise(schema: Schema, total: Tally) -> Summary:
    """A class with no value of a feature takes the feature's overall mean and variance."""
    known, sums, squares = total["known"], total["sums"], total["squares"]
    mean, variance = _divide(known, sums, squares)
    overall_mean, overall_variance = _divide(known.sum(0), sums.sum(0), squares.sum(0))
    return Summary(
        total["rows"].astype(float),
        known.astype(float),
        np.where(known > 0, mean, overall_mean),
        np.where(known > 0, variance, overall_variance),
        overall_mean,
        overall_variance,
        split_categories(schema, total["categories"].astype(float)),
    )


def _divide(count: Ints, sums: Array, squares: Array) -> tuple[Floats, Floats]:
    n = np.maximum(count, 1).astype(object)
    # Small divisors are quicker, and scaling by a power of two afterwards rounds nothing.
    mean, variance = (sums / n).astype(float), ((n * squares - sums * sums) / (n * n)).astype(float)
    return np.ldexp(mean, -FRACTION_BITS), np.ldexp(np.maximum(variance, 0.0), -2 * FRACTION_BITS)
