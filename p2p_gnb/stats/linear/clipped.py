"""A gradient of the log loss that can take noise: each row's part is cut to a fixed length.

That part is the row's residuals times its inputs. Each of the two is scaled to a length of at most
1 and rounded towards zero, so their product is in integers and the sensitivity holds exactly.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.stats.bounded import ONE, bounds, wide
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally

_UNIT = math.isqrt(ONE)  # of each of the two factors


class Gradient(NamedTuple):
    """Summed over the rows, with the standard deviation of the noise in each entry."""

    total: Floats
    noise: float


@dataclass(frozen=True, eq=False)
class ClippedGradient(Statistic[Gradient]):
    """`weights` is (classes, inputs), less the first class if there are only two."""

    design: Design
    weights: Floats
    length: float

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self._of_batch)

    def read(self, total: Tally, noise: float) -> Gradient:
        unit = self.length / ONE
        return Gradient(total["gradient"].astype(float) * unit, noise * unit)

    def sensitivity(self) -> float:
        return ONE

    def _of_batch(self, batch: Batch) -> Tally:
        places, inputs = _inputs(self.design, batch.values)
        residuals, size = self._residuals(places, inputs, batch.labels), _lengths(inputs)
        residuals *= size / np.maximum(size * _lengths(residuals), self.length)
        direction, total = _truncated(inputs / size), np.zeros(self.weights.shape, np.int64)
        for label, residual in enumerate(_truncated(residuals)):
            np.add.at(total[label], places.ravel(), (direction * residual).ravel())
        return Tally(gradient=wide(total))

    def _residuals(self, places: Ints, inputs: Floats, labels: Ints) -> Floats:
        classes, free = len(self.design.schema.class_names), len(self.weights)
        scores = np.zeros((classes, len(labels)))
        scores[-free:] = _in_order(
            self.weights.take(place, axis=1) * x for place, x in zip(places, inputs, strict=True)
        )
        odds = np.exp(scores - scores.max(axis=0))
        residuals: Floats = odds / _in_order(odds) - (np.arange(classes)[:, None] == labels)
        return residuals[-free:]


def _inputs(design: Design, values: Floats) -> tuple[Ints, Floats]:
    """For each feature and then the constant, the one input that each row sets, and its value."""
    numeric, categorical = design.schema.numeric, design.schema.categorical
    low, high, mean, scale = (v[:, None] for v in (*bounds(design.schema), *design[1:]))
    inputs = np.ones((len(design.starts), values.shape[1]))
    inputs[numeric] = (np.clip(values[numeric], low, high) - mean) / scale
    gaps = np.isnan(values)
    inputs[:-1][gaps] = 0
    places = np.repeat(design.starts[:, None], values.shape[1], axis=1)
    places[categorical] += np.where(gaps[categorical], 0, values[categorical]).astype(np.int64)
    return places, inputs


def _in_order(terms: Iterable[Floats]) -> Floats:
    # `@` and `sum` choose their order by the batch's shape, so that adding one row could change
    # how the others round, and move the total by more than the sensitivity.
    total: Floats = reduce(add, terms)
    return total


def _lengths(columns: Floats) -> Floats:
    return np.sqrt(_in_order(columns * columns))


def _truncated(values: Floats) -> Ints:
    return (values * _UNIT).astype(np.int64)
