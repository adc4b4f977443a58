"""What a private run sums, how far one row can move it, and what is made of the noisy totals.

Each row's part is rounded to integers by itself, so the sensitivities hold exactly. Everything
after the sum is post-processing, and may use only the totals and `peers.yaml`.
"""

import math

import numpy as np

from p2p_gnb.learning import scores
from p2p_gnb.learning.moments import Summary, count_categories, split_categories
from p2p_gnb.learning.tally import Part, Tally
from p2p_gnb.schema import Batch, Floats, Ints, Schema

ONE = 1 << 36  # a count of one
MODEL_SHARE = 0.8
CURVE_BINS = 32

_WIDTH = 13
_GAP = math.isqrt(2 * ONE * ONE)  # a missing cell weighs as much as a known one can
_BRIER_WEIGHT = 16
_MOST_LOSS = math.ceil(-math.log(scores.LEAST_PROBABILITY)) * scores.UNIT
_MOST_SQUARES = 2 * scores.UNIT + 1


def _wide(values: Ints, weight: int | list[int] = 1) -> Part:
    return Part(values.astype(object) * weight, _WIDTH)


def _bounds(schema: Schema) -> tuple[Floats, Floats]:
    ends = np.array([schema.features[i].bounds for i in schema.numeric], float).reshape(-1, 2)
    return ends[:, 0], ends[:, 1]


def count_clipped(schema: Schema, batch: Batch) -> Ints:
    """Return how many values of each numeric feature lie outside its bounds."""
    (low, high), x = _bounds(schema), batch.values[schema.numeric]
    return np.asarray(((x < low[:, None]) | (x > high[:, None])).sum(axis=1))


def tally_bounded(schema: Schema, batch: Batch) -> Tally:
    """With u a value mapped from its bounds to [-1, 1], sum u and 2u^2 - 1, and count the gaps."""
    low, high = (end[:, None] for end in _bounds(schema))
    u = 2 * (np.clip(batch.values[schema.numeric], low, high) - low) / (high - low) - 1
    known = np.nan_to_num(np.rint(ONE * np.array([u, 2 * u * u - 1]))).astype(np.int64)
    each_row = np.concatenate([known, np.isnan(u)[None] * _GAP])
    classes = len(schema.label.categories)
    by_class = [each_row[:, :, batch.labels == label].sum(axis=2) for label in range(classes)]
    return Tally(
        rows=_wide(np.bincount(batch.labels, minlength=classes), ONE),
        numbers=_wide(np.stack(by_class, axis=1)),
        categories=_wide(count_categories(schema, batch), ONE),
    )


def statistics_sensitivity(schema: Schema) -> float:
    """The most that adding or removing a row moves `tally_bounded`, as a Euclidean length."""
    return ONE * math.sqrt(1 + 2 * len(schema.numeric) + len(schema.categorical))


def summarise(schema: Schema, total: Tally, noise: float) -> Summary:
    """`noise` is the standard deviation of each entry of the total."""
    sigma, (low, high) = noise / ONE, _bounds(schema)
    rows = np.maximum(np.rint(total["rows"].astype(float) / ONE), 1)
    first, second, gaps = total["numbers"].astype(float) / np.array([ONE, ONE, _GAP])[:, None, None]
    # Most features have no gaps, so a count that noise could explain is taken for none.
    known = np.maximum(rows[:, None] - np.where(gaps > 3 * noise / _GAP, np.rint(gaps), 0), 1)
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
        split_categories(schema, categories),
    )


def _histogram_weight(classes: int) -> int:
    return math.isqrt(ONE * ONE // classes)  # a row is in one bin of every class


def weigh_tests(own: Tally) -> Tally:
    """Keep the parts of the test counts that are worth their noise, with coarser curves."""
    folds, classes = own["confusion"].shape[:2]
    histogram = own["histogram"].reshape(folds, classes, 2, CURVE_BINS, -1).sum(axis=-1)
    return Tally(
        confusion=_wide(own["confusion"], ONE),
        histogram=_wide(histogram, _histogram_weight(classes)),
        losses=_wide(own["losses"], [1, _BRIER_WEIGHT]),
    )


TESTS_SENSITIVITY = math.sqrt(2 * ONE**2 + _MOST_LOSS**2 + (_BRIER_WEIGHT * _MOST_SQUARES) ** 2)


def plausible_tests(total: Tally, noise: float) -> Tally:
    """Turn a noisy total of `weigh_tests` into counts that some test rows could have given."""
    confusion = np.maximum(np.rint(total["confusion"].astype(float) / ONE), 0).astype(np.int64)
    # Most bins are empty, and their noise would pull every curve towards chance.
    bins = total["histogram"].astype(float)
    bins = np.where(bins > 2 * noise, np.rint(bins / _histogram_weight(confusion.shape[1])), 0)
    most = confusion.sum(axis=(1, 2)).astype(object)[:, None] * [_MOST_LOSS, 2 * scores.UNIT]
    losses = np.minimum(np.maximum(total["losses"] // [1, _BRIER_WEIGHT], 0), most)
    return Tally(
        confusion=Part(confusion),
        histogram=Part(bins.astype(np.int64)),
        losses=Part(losses, _WIDTH),
    )
