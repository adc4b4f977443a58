"""One site's part of a linear model's likelihood. It knows nothing of the ring or the optimiser.

`weights` are (scores of a row, inputs of the design). A `basis` is (combinations, inputs), and what
is returned for one is in terms of its combinations. Everything is a sum over the site's rows.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Batch, Floats, M, Rows
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.losses import Loss

Summariser = Callable[[Batch], M]


class Likelihood(Protocol):
    """The loss is minus the log-likelihood, up to a constant and a factor."""

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        """The gradient has the shape of the weights."""

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        """Return a matrix that is singular just where the information is, at any weights.

        Without a basis, it is of the inputs themselves.
        """

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        """Return the Hessian of the loss."""

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        """Add up `summarise` over batches whose values are each row's part in the gradient."""


class RowByRow(NamedTuple):
    """The likelihood of a model in which each row has a loss of its own, as a GLM's has."""

    design: Design
    loss: Loss

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        found = rows.reduce(partial(self._loss_and_gradient, weights))
        return float(found[0]), found[1:].reshape(weights.shape)

    def _loss_and_gradient(self, weights: Floats, batch: Batch) -> Floats:
        total, gradient = 0.0, np.zeros(weights.shape)
        for some, x in self._slices(batch):
            loss, slopes = self.loss.loss_and_slopes(weights @ x, some)
            total += loss
            gradient += slopes @ x.T
        return np.append(total, gradient)

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        return rows.reduce(partial(self._products, None, basis))

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        return rows.reduce(partial(self._products, weights, basis))

    def _products(self, weights: Floats | None, basis: Floats | None, batch: Batch) -> Floats:
        size = self.design.size if basis is None else len(basis)
        found = np.zeros((size, size))
        for some, x in self._slices(batch):
            combined = x if basis is None else basis @ x
            if weights is not None:
                combined *= np.sqrt(self.loss.curvatures(weights @ x, some))
            found += combined @ combined.T  # with its own transpose, that takes half the work
        return found

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        return rows.reduce(partial(self._scores, weights, basis, summarise))

    def _scores(self, weights: Floats, basis: Floats, summarise: Summariser[M], batch: Batch) -> M:
        total = summarise(batch.part(slice(0))._replace(values=basis[:, :0]))
        for some, x in self._slices(batch):
            _, slopes = self.loss.loss_and_slopes(weights @ x, some)
            total += summarise(some._replace(values=basis @ x * slopes))
        return total

    def _slices(self, batch: Batch) -> Iterator[tuple[Batch, Floats]]:
        for part, x in self.design.slices(batch.values):
            yield batch.part(part), x
