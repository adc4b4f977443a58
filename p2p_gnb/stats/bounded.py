"""Moments that can take noise: values are clipped, so that one row moves them only so far.

Each row's part is rounded to integers by itself, so the sensitivity holds exactly. Everything
after the sum is post-processing, and may use only the totals and `peers.yaml`.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.summary import Summary, count_categories, split_categories
from p2p_gnb.stats.tally import Part, Tally

ONE = 1 << 36  # a count of one

_WIDTH = 13
_GAP = math.isqrt(2 * ONE * ONE)  # a gap adds as much to a row's length as the largest value does


def wide(values: Ints, weight: int | list[int] = 1) -> Part:
    """Scale integers up, into a part with room for noise."""
    return Part(values.astype(object) * weight, _WIDTH)


def bounds(schema: Schema) -> tuple[Floats, Floats]:
    ends = np.array([schema.features[i].bounds for i in schema.numeric], float).reshape(-1, 2)
    return ends[:, 0], ends[:, 1]


@dataclass(frozen=True)
class BoundedMoments(Statistic[Summary]):
    schema: Schema

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(partial(_tally, self.schema))

    def read(self, total: Tally, noise: float) -> Summary:
        return _summarise(self.schema, total, noise)

    def sensitivity(self) -> float:
        return ONE * math.sqrt(1 + 2 * len(self.schema.numeric) + len(self.schema.categorical))


def _tally(schema: Schema, batch: Batch) -> Tally:
    """With u a value mapped from its bounds to [-1, 1], sum u and 2u^2 - 1, and count the gaps."""
    low, high = (end[:, None] for end in bounds(schema))
    u = 2 * (np.clip(batch.values[schema.numeric], low, high) - low) / (high - low) - 1
    known = np.nan_to_num(np.rint(ONE * np.array([u, 2 * u * u - 1]))).astype(np.int64)
    each_row = np.concatenate([known, np.isnan(u)[None] * _GAP])
    classes = schema.strata
    by_class = [each_row[:, :, batch.labels == label].sum(axis=2) for label in range(classes)]
    return Tally(
        rows=wide(np.bincount(batch.labels, minlength=classes), ONE),
        numbers=wide(np.stack(by_class, axis=1)),
        categories=wide(count_categories(schema, batch), ONE),
    )


def _summarise(schema: Schema, total: Tally, noise: float) -> Summary:
    sigma, (low, high) = noise / ONE, bounds(schema)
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
        sigma,
    )
