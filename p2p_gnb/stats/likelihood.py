"""The design matrix of a linear model, and one site's contribution to its likelihood.

Everything here is a sum over one site's rows, and knows nothing of the ring or the optimiser.

An *input* is a column of the design matrix. `weights` have shape (scores, inputs), where a row has
one score, or one for each class in a multinomial model. A `basis` has shape (combinations, inputs)
and defines linear combinations of the inputs. A function that takes a basis returns its result in
terms of those combinations.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints, M, Rows
from p2p_gnb.config.schema import Schema
from p2p_gnb.stats.losses import Loss
from p2p_gnb.stats.moments import ONE, Summary, feature_bounds, wide_part
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally

_SLICE_CELLS = 1 << 19
_SLICE_ROWS = 4096  # so that a narrow design stays in the CPU's cache

Summariser = Callable[[Batch], M]

_UNIT = math.isqrt(ONE)  # the fixed-point unit of both factors of a clipped gradient


class Design(NamedTuple):
    """The rule that turns rows into a design matrix, with its columns in the schema's order.

    A numeric feature is standardised by `mean` and `scale`, and a missing value takes the pooled
    mean. A categorical feature is one-hot encoded, and a missing value sets none of its columns.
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
        """The index of each feature's first design column, and last that of the constant column."""
        return np.cumsum([0, *(len(f.categories) or 1 for f in self.schema.features)])

    @property
    def size(self) -> int:
        return design_size(self.schema)

    def category_counts(self, summary: Summary) -> Floats:
        """Return how many rows have each one-hot design column set, and 0 for the other columns."""
        counts, starts = np.zeros(self.size), self.starts[self.schema.categorical]
        for start, by_class in zip(starts, summary.categories, strict=True):
            counts[start : start + by_class.shape[1]] = by_class.sum(axis=0)
        return counts

    def slices(self, values: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield the design matrix a few rows at a time, since categories can make it very wide.

        Each item is a slice of the rows and its matrix, of shape (inputs, rows). Each matrix
        overwrites the one before, because allocating a new one takes longer than all the
        arithmetic.
        """
        starts = self.starts
        numeric, categorical = self.schema.numeric, self.schema.categorical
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


def design_size(schema: Schema) -> int:
    """Return the number of columns in the design matrix, including the constant."""
    return 1 + sum(len(feature.categories) or 1 for feature in schema.features)


def design_column_names(schema: Schema) -> list[str]:
    """Return a name for each design column except the constant, such as `age` or `cp=2`."""
    names = []
    for feature in schema.features:
        if feature.categories:
            names += [f"{feature.name}={category.name}" for category in feature.categories]
        else:
            names.append(feature.name)
    return names


class Likelihood(Protocol):
    """A model's loss and its derivatives, summed over a site's rows.

    The loss is the negative log-likelihood, up to a constant and a factor.
    """

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        """Return the loss, and its gradient in the shape of `weights`."""

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        """Return a matrix, such as X'X, that reveals which columns are collinear.

        It does not depend on the weights, and is singular in exactly the directions in which the
        information matrix is. A `basis` replaces the design columns with combinations of them.
        """

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        """Return the Hessian of the loss."""

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        """Pass batches of per-row gradients to `summarise`, and return the sum of its results."""


class RowByRow(NamedTuple):
    """The likelihood of a model whose loss is a sum of one term for each row, as in a GLM.

    Each term is multiplied by its row's weight, if the batches have `row_weights`.
    """

    design: Design
    loss: Loss

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        packed = rows.reduce(partial(self._loss_and_gradient, weights))
        return float(packed[0]), packed[1:].reshape(weights.shape)

    def _loss_and_gradient(self, weights: Floats, batch: Batch) -> Floats:
        total, gradient = 0.0, np.zeros(weights.shape)
        for part, x in self.slices(batch):
            losses, slopes = self.loss.loss_and_slopes(weights @ x, part)
            total += weighted(losses, part).sum()
            gradient += weighted(slopes, part) @ x.T
        return np.append(total, gradient)

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        return rows.reduce(partial(self._products, None, basis))

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        return rows.reduce(partial(self._products, weights, basis))

    def _products(self, weights: Floats | None, basis: Floats | None, batch: Batch) -> Floats:
        size = self.design.size if basis is None else len(basis)
        matrix = np.zeros((size, size))
        for part, x in self.slices(batch):
            combined = x if basis is None else basis @ x
            if weights is not None:
                combined *= np.sqrt(weighted(self.loss.curvatures(weights @ x, part), part))
            elif part.row_weights is not None:
                combined = combined * np.sqrt(part.row_weights)
            matrix += combined @ combined.T  # NumPy halves the work for a product like this
        return matrix

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        return rows.reduce(partial(self._scores, weights, basis, summarise))

    def _scores(self, weights: Floats, basis: Floats, summarise: Summariser[M], batch: Batch) -> M:
        total = summarise(batch.part(slice(0))._replace(values=basis[:, :0]))
        for part, x in self.slices(batch):
            _, slopes = self.loss.loss_and_slopes(weights @ x, part)
            total += summarise(part._replace(values=basis @ x * weighted(slopes, part)))
        return total

    def slices(self, batch: Batch) -> Iterator[tuple[Batch, Floats]]:
        """Yield a few rows at a time, with their design matrix, as `Design.slices` gives it."""
        for rows, x in self.design.slices(batch.values):
            yield batch.part(rows), x


def weighted(values: Floats, batch: Batch) -> Floats:
    """Multiply values, whose last axis is the batch's rows, by any weights that those rows have."""
    return values if batch.row_weights is None else values * batch.row_weights


def linear_predictors(design: Design, weights: Floats, batch: Batch) -> Floats:
    """Return each row's score under a model that has one, given a weight for each design column."""
    scores = np.empty(batch.rows)
    for rows, x in design.slices(batch.values):
        scores[rows] = weights @ x
    return scores


def design_matrix(design: Design, batch: Batch) -> Floats:
    """Return the whole design matrix of a batch, with shape (inputs, rows)."""
    matrix = np.empty((design.size, batch.rows))
    for rows, x in design.slices(batch.values):
        matrix[:, rows] = x
    return matrix


class Gradient(NamedTuple):
    """A gradient summed over all rows, and the standard deviation of the noise in each entry."""

    total: Floats
    noise: float


@dataclass(frozen=True, eq=False)
class ClippedGradient(Statistic[Gradient]):
    """The gradient of the log loss, with each row's part clipped to `length` so noise can hide it.

    `weights` has shape (classes, inputs), or (1, inputs) for the second of two classes.

    A row's gradient is its residuals times its inputs. Both factors are scaled to a length of at
    most 1 and rounded towards zero, so their product is in integers and the sensitivity holds
    exactly.
    """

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
        columns, inputs = _sparse_inputs(self.design, batch.values)
        residuals = self._residuals(columns, inputs, batch.labels)
        size = _lengths(inputs)
        residuals *= size / np.maximum(size * _lengths(residuals), self.length)
        direction = _truncated(inputs / size)
        total = np.zeros(self.weights.shape, np.int64)
        for label, residual in enumerate(_truncated(residuals)):
            np.add.at(total[label], columns.ravel(), (direction * residual).ravel())
        return Tally(gradient=wide_part(total))

    def _residuals(self, columns: Ints, inputs: Floats, labels: Ints) -> Floats:
        classes, free = len(self.design.schema.class_names), len(self.weights)
        scores = np.zeros((classes, len(labels)))
        scores[-free:] = _sum_in_order(
            self.weights.take(column, axis=1) * x for column, x in zip(columns, inputs, strict=True)
        )
        odds = np.exp(scores - scores.max(axis=0))
        residuals: Floats = odds / _sum_in_order(odds) - (np.arange(classes)[:, None] == labels)
        return residuals[-free:]


def _sparse_inputs(design: Design, values: Floats) -> tuple[Ints, Floats]:
    """Return the design matrix in sparse form, with numeric values clipped to their bounds.

    Each feature sets one design column of a row. The two arrays hold that column's index and its
    value. Both have shape (features + 1, rows), with the constant last.
    """
    numeric, categorical = design.schema.numeric, design.schema.categorical
    low, high = feature_bounds(design.schema)
    clipped = np.clip(values[numeric], low[:, None], high[:, None])
    inputs = np.ones((len(design.starts), values.shape[1]))
    inputs[numeric] = (clipped - design.mean[:, None]) / design.scale[:, None]
    missing = np.isnan(values)
    inputs[:-1][missing] = 0
    columns = np.repeat(design.starts[:, None], values.shape[1], axis=1)
    columns[categorical] += np.where(missing[categorical], 0, values[categorical]).astype(np.int64)
    return columns, inputs


def _sum_in_order(terms: Iterable[Floats]) -> Floats:
    # `@` and `sum` choose their order by the batch's shape, so that adding one row could change
    # how the others round, and move the total by more than the sensitivity.
    total: Floats = reduce(add, terms)
    return total


def _lengths(columns: Floats) -> Floats:
    return np.sqrt(_sum_in_order(columns * columns))


def _truncated(values: Floats) -> Ints:
    return (values * _UNIT).astype(np.int64)
