"""Counts, means and variances for each class and feature: exact, or in a form that can take noise.

Exact moments cannot be summed as floats: on a column of timestamps, the sums of x and x^2 cancel to
rounding error. So each batch is summed about a shift c near its values, where float64 is accurate,
and then expanded in integers. Division comes last, and rounds once.

    sum(x) = n c + sum(x - c)
    sum(x^2) = n c^2 + 2 c sum(x - c) + sum((x - c)^2)
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows
from p2p_gnb.config.schema import Schema
from p2p_gnb.stats.distributions import Sample
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally, fixed

ONE = 1 << 36  # the fixed-point value of a count of one, in a tally that takes noise

_NOISY_BYTES = 13
# A missing value adds as much to the length of a row's contribution as the largest value does.
_MISSING = math.isqrt(2 * ONE * ONE)

FRACTION_BITS = 192
# A sum needs the fraction bits, 129 bits for a value, 47 for a site's rows and 9 for the members.
_SUM_BYTES = 48
_SQUARE_BYTES = 88


class Summary(NamedTuple):
    """The counts, means and variances of all members' rows together.

    `rows` has shape (classes,). `known`, which counts the values that are not missing, `mean` and
    `variance` have shape (classes, numeric features). The overall mean and variance have shape
    (numeric features,). `categories` holds a (classes, categories) array of counts for each
    categorical feature.
    """

    rows: Floats
    known: Floats
    mean: Floats
    variance: Floats
    overall_mean: Floats
    overall_variance: Floats
    categories: list[Floats]
    noise_rows: float = 0.0  # the standard deviation of the noise in a count

    @property
    def shows_one_value(self) -> Array:
        """A (classes, numeric features) mask of where the mean would reveal one person's value.

        That is so if all values but one are 0: ten values with mean 4 and variance 144 include a
        40.
        """
        variance_if_so = (self.known - 1) * self.mean**2
        return (variance_if_so > 0) & np.isclose(self.variance, variance_if_so, rtol=1e-9, atol=0)

    def only(self, numeric: list[int], categorical: list[int]) -> "Summary":
        """Return the summary of some columns, given their places among those of their kind."""
        return self._replace(
            known=self.known[:, numeric],
            mean=self.mean[:, numeric],
            variance=self.variance[:, numeric],
            overall_mean=self.overall_mean[numeric],
            overall_variance=self.overall_variance[numeric],
            categories=[self.categories[place] for place in categorical],
        )

    def with_numeric(self, place: int, other: "Summary") -> "Summary":
        """Insert the numeric columns of a summary that has no classes, before the one at `place`.

        Every class takes their overall means and variances.
        """
        places = [place] * len(other.overall_mean)
        shares = self.rows[:, None] / self.rows.sum()
        return self._replace(
            known=np.insert(self.known, places, shares * other.known, axis=1),
            mean=np.insert(self.mean, places, other.mean, axis=1),
            variance=np.insert(self.variance, places, other.variance, axis=1),
            overall_mean=np.insert(self.overall_mean, places, other.overall_mean),
            overall_variance=np.insert(self.overall_variance, places, other.overall_variance),
        )

    @property
    def is_binary(self) -> Array:
        """A mask of the numeric columns that have the mean and variance of a mix of 0s and 1s."""
        mean = self.overall_mean
        return (self.overall_variance > 0) & (
            abs(self.overall_variance - mean * (1 - mean)) < 1e-14
        )

    def samples(self) -> list[Sample]:
        """Return each numeric feature's count, mean and standard deviation over all classes."""
        figures = [self.known.sum(axis=0), self.overall_mean, np.sqrt(self.overall_variance)]
        return [Sample(people, mean, sd) for people, mean, sd in np.array(figures).T.tolist()]


@dataclass(frozen=True)
class Moments(Statistic[Summary]):
    """The exact counts, means, variances and category counts of each class."""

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
        """Pool every total into the first class, except the number of rows in each class."""

        def pooled(by_class: Array) -> Array:
            values = np.zeros_like(by_class)
            values[0] = by_class.sum(axis=0)
            return values

        return Tally(**tally.map(pooled).parts | {"rows": tally.parts["rows"]})

    def bounded(self) -> "BoundedMoments":
        return BoundedMoments(self.schema)


def tally_moments(schema: Schema, batch: Batch) -> Tally:
    """Return the exact moments of a batch of labelled rows, skipping missing values."""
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
        categories=Part(_count_categories(schema, batch)),
    )


def _exact_sums(x: Floats) -> tuple[Ints, Array, Array]:
    """Return each feature's count, and its sum and sum of squares in fixed point. Overwrites `x`.

    `x` has shape (features, rows), since NumPy sums a contiguous axis pairwise, with less rounding.
    """
    count = np.full(len(x), x.shape[1])
    total = x.sum(axis=1)
    missing = np.isnan(x) if np.isnan(total).any() else None
    if missing is not None:
        x[missing] = 0
        count = count - missing.sum(axis=1)
        total = x.sum(axis=1)
    shift = total / np.maximum(count, 1)
    x -= shift[:, None]
    if missing is not None:
        x[missing] = 0
    first = fixed(x.sum(axis=1), FRACTION_BITS)
    second = fixed(np.square(x, out=x).sum(axis=1), 2 * FRACTION_BITS)
    c = fixed(shift, FRACTION_BITS)
    sums = count.astype(object) * c + first
    return count, sums, c * (sums + first) + second


def summarise(schema: Schema, total: Tally) -> Summary:
    """Turn a total of exact moments into means and variances.

    A class that has no value of a feature takes that feature's overall mean and variance.
    """
    known = total["known"]
    sums, squares = total["sums"], total["squares"]
    mean, variance = _mean_and_variance(known, sums, squares)
    overall_mean, overall_variance = _mean_and_variance(known.sum(0), sums.sum(0), squares.sum(0))
    return Summary(
        total["rows"].astype(float),
        known.astype(float),
        np.where(known > 0, mean, overall_mean),
        np.where(known > 0, variance, overall_variance),
        overall_mean,
        overall_variance,
        _split_categories(schema, total["categories"].astype(float)),
    )


def _mean_and_variance(count: Ints, sums: Array, squares: Array) -> tuple[Floats, Floats]:
    n = np.maximum(count, 1).astype(object)
    # Small divisors are quicker, and scaling by a power of two afterwards rounds nothing.
    mean = (sums / n).astype(float)
    variance = ((n * squares - sums * sums) / (n * n)).astype(float)
    return np.ldexp(mean, -FRACTION_BITS), np.ldexp(np.maximum(variance, 0.0), -2 * FRACTION_BITS)


@dataclass(frozen=True)
class BoundedMoments(Statistic[Summary]):
    """Moments that can take noise. Values are clipped to their bounds, to limit one row's effect.

    Each row's contribution is rounded to integers by itself, so the sensitivity holds exactly.
    Everything after the sum is post-processing, and may use only the totals and `peers.yaml`.
    """

    schema: Schema

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(partial(_tally_bounded, self.schema))

    def read(self, total: Tally, noise: float) -> Summary:
        return _summarise_bounded(self.schema, total, noise)

    def sensitivity(self) -> float:
        return ONE * math.sqrt(1 + 2 * len(self.schema.numeric) + len(self.schema.categorical))


def _tally_bounded(schema: Schema, batch: Batch) -> Tally:
    """Return a batch's moments, with each value clipped to its bounds and scaled to u in [-1, 1].

    For each class it sums u and 2u^2 - 1, and counts the rows, missing values and categories.
    """
    low, high = (end[:, None] for end in feature_bounds(schema))
    u = 2 * (np.clip(batch.values[schema.numeric], low, high) - low) / (high - low) - 1
    known = np.nan_to_num(np.rint(ONE * np.array([u, 2 * u * u - 1]))).astype(np.int64)
    each_row = np.concatenate([known, np.isnan(u)[None] * _MISSING])
    classes = schema.strata
    by_class = [each_row[:, :, batch.labels == label].sum(axis=2) for label in range(classes)]
    return Tally(
        rows=wide_part(np.bincount(batch.labels, minlength=classes), ONE),
        numbers=wide_part(np.stack(by_class, axis=1)),
        categories=wide_part(_count_categories(schema, batch), ONE),
    )


def _summarise_bounded(schema: Schema, total: Tally, noise: float) -> Summary:
    sigma = noise / ONE
    low, high = feature_bounds(schema)
    rows = np.maximum(np.rint(total["rows"].astype(float) / ONE), 1)
    units = np.array([ONE, ONE, _MISSING])[:, None, None]
    first, second, missing = total["numbers"].astype(float) / units
    # Most features have no missing values, so a count that noise could explain is taken as 0.
    missing = np.where(missing > 3 * noise / _MISSING, np.rint(missing), 0)
    known = np.maximum(rows[:, None] - missing, 1)
    mean = np.clip(first / known, -1, 1)
    # A variance below its own noise would make the model sure of what it cannot know.
    floor = sigma / known * np.sqrt(0.25 + 4 * mean * mean)
    variance = np.minimum(np.maximum((second / known + 1) / 2 - mean * mean, floor), 1)
    weights = known / known.sum(axis=0)
    overall = (weights * mean).sum(axis=0)
    spread = (weights * (variance + np.square(mean - overall))).sum(axis=0)
    half = (high - low) / 2
    categories = np.maximum(np.rint(total["categories"].astype(float) / ONE), 0)
    return Summary(
        rows,
        known,
        low + half * (mean + 1),
        half * half * variance,
        low + half * (overall + 1),
        half * half * spread,
        _split_categories(schema, categories),
        sigma,
    )


def wide_part(values: Ints, weight: int | list[int] = 1) -> Part:
    """Return `values * weight` as a tally's array, with enough bytes in each integer for noise."""
    return Part(values.astype(object) * weight, _NOISY_BYTES)


def feature_bounds(schema: Schema) -> tuple[Floats, Floats]:
    """Return the lower and the upper bounds that the schema gives its numeric features."""
    ends = np.array([schema.features[i].bounds for i in schema.numeric], float).reshape(-1, 2)
    return ends[:, 0], ends[:, 1]


def _count_categories(schema: Schema, batch: Batch) -> Ints:
    """Return (classes, categories) row counts, with the categorical features side by side."""
    classes = schema.strata
    counts = [np.zeros((classes, 0), np.int64)]
    for feature in schema.categorical:
        size = len(schema.features[feature].categories)
        codes = batch.values[feature]
        known = ~np.isnan(codes)
        cells = batch.labels[known] * size + codes[known].astype(np.int64)
        counts.append(np.bincount(cells, minlength=classes * size).reshape(classes, size))
    return np.hstack(counts)


def _split_categories(schema: Schema, counts: Floats) -> list[Floats]:
    sizes = [len(schema.features[feature].categories) for feature in schema.categorical]
    return [counts[:, start:end] for start, end in pairwise(np.cumsum([0, *sizes]))]
