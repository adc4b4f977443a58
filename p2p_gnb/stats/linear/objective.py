"""What a linear model minimises, and a site's part of it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Floats, Rows
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.losses import Derivatives, Loss


class Objective(NamedTuple):
    """The mean loss over all members' `rows`, plus scikit-learn's penalty: |w|^2 / (2 C rows).

    Parameters are flat: for each score, one for each input of the design. Given a `basis`, there
    is instead one for each of its rows, which are combinations of the inputs.
    """

    design: Design
    loss: Loss
    rows: float
    C: float = math.inf
    basis: Floats | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.loss.width, self.design.size if self.basis is None else len(self.basis)

    @property
    def penalty(self) -> Floats:
        """Intercepts have none."""
        each = np.full(self.shape, 1 / (self.C * self.rows))
        each[:, -1] = 0
        return each.ravel()

    @property
    def flat_direction(self) -> Floats:
        """With several scores, raising every intercept alike changes nothing."""
        return np.asarray((self.penalty == 0) & (self.loss.width > 1), float)

    def weights(self, parameters: Floats) -> Floats:
        """Return (scores, inputs), with the same bits on any CPU."""
        each = parameters.reshape(self.shape)
        if self.basis is None:
            return each
        return np.array([[*map(math.fsum, (self.basis.T * line).tolist())] for line in each])

    def slices(self, weights: Floats, batch: Batch) -> Iterator[tuple[Batch, Floats, Derivatives]]:
        """Yield a few rows at a time, with what each parameter multiplies in them."""
        for rows, x in self.design.slices(batch.values):
            some = batch.part(rows)
            found = self.loss.derivatives(weights @ x, some)  # the basis would add its rounding
            yield some, x if self.basis is None else self.basis @ x, found

    def of_site(self, point: Floats, with_hessian: bool, rows: Rows) -> Floats:
        return rows.reduce(partial(self.part, self.weights(point), with_hessian))

    def part(self, weights: Floats, with_hessian: bool, batch: Batch) -> Floats:
        """Return these rows' part of the mean loss, its gradient and its Hessian's upper half."""
        loss, gradient = 0.0, np.zeros(self.shape)
        hessian = np.zeros((*gradient.shape, *gradient.shape) if with_hessian else (0, 0, 0, 0))
        for _, x, (losses, slopes, curvature) in self.slices(weights, batch):
            loss += losses.sum()
            gradient += slopes @ x.T
            for j, k in combinations_with_replacement(range(len(hessian)), 2):
                # A matrix times its own transpose takes half the work. Between two scores, the
                # curvature is never positive.
                weighted = x * np.sqrt(np.abs(curvature(j, k)))
                hessian[j, :, k] += weighted @ weighted.T * (1 if j == k else -1)
        size = gradient.size * with_hessian
        parts = [loss], gradient.ravel(), upper_half(hessian.reshape(size, size))
        return np.asarray(np.concatenate(parts) / self.rows)


def upper_half(matrix: Floats) -> Floats:
    return matrix[np.triu_indices(len(matrix))]


def symmetric(upper: Floats) -> Floats:
    """The inverse of `upper_half`."""
    matrix = np.zeros((math.isqrt(2 * len(upper)),) * 2)
    matrix[np.triu_indices(len(matrix))] = upper
    return matrix + np.triu(matrix, 1).T
