"""Loss functions, which measure how badly a model's scores fit the rows' outcomes."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints


class Loss(Protocol):
    """A loss function and its derivatives with respect to the scores (the linear predictors).

    `scores` has shape (1, rows), or (classes, rows) for a multinomial model.
    """

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[Floats, Floats]:
        """Return each row's loss, and its derivative with respect to each score."""

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        """Return the second derivative for each row. The model must have one score a row."""


def log_probabilities(scores: Floats) -> Floats:
    """Return the log-softmax of scores that have shape (classes, rows)."""
    shifted: Floats = scores - scores.max(axis=0)
    shifted -= np.log(np.exp(shifted).sum(axis=0))
    return shifted


class LogLoss(NamedTuple):
    """The logistic or multinomial loss, over the classes that have training rows (`seen`).

    With two such classes, the first one's score is fixed at zero.
    """

    seen: Ints

    @property
    def free(self) -> Ints:
        """The indices of the classes whose scores are fitted."""
        return self.seen[1:] if len(self.seen) <= 2 else self.seen

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[Floats, Floats]:
        if len(scores) == 0:
            return np.zeros(batch.rows), scores
        if len(scores) > 1:
            is_true = self.seen[:, None] == batch.labels
            logs = log_probabilities(scores)
            return -(logs * is_true).sum(axis=0), np.exp(logs) - is_true
        # Work from the odds against each row's own class, so that no probability rounds to 1.
        sign = 1.0 - 2.0 * (batch.labels == self.seen[1])
        against = sign * scores
        odds = np.exp(np.minimum(against, 700))
        return np.maximum(np.log1p(odds), against), sign * odds / (1 + odds)

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        odds = np.exp(-np.abs(scores))
        return np.asarray(odds / np.square(1 + odds))


class SquaredLoss(NamedTuple):
    """Half the squared error. A score predicts the standardised outcome, (y - centre) / scale."""

    centre: float
    scale: float

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[Floats, Floats]:
        errors = scores - (batch.values[-1] - self.centre) / self.scale
        return np.square(errors) / 2, errors

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        return np.ones_like(scores)


class PoissonLoss(NamedTuple):
    """Half the Poisson deviance, divided by the `mean` count.

    A score is the log of a row's rate relative to the overall rate. `exposure` is the index of the
    exposure column, if there is one. `rows` is the number of rows at all members together.
    """

    mean: float
    rows: float
    exposure: int | None = None
    mean_exposure: float = 1.0

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[Floats, Floats]:
        counts = batch.values[-1] / self.mean
        logs = self._log_expected(scores, batch)
        slopes = np.exp(logs) - counts
        losses = counts * (np.log(counts + (counts == 0)) - logs) + slopes
        return losses, slopes

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        return np.exp(self._log_expected(scores, batch))

    def _log_expected(self, scores: Floats, batch: Batch) -> Floats:
        if self.exposure is not None:
            scores = scores + np.log(batch.values[self.exposure] / self.mean_exposure)
        # A trial step may predict far more events for one row than all the rows have together. The
        # optimiser will reject that step, but first its loss must fit in the sum.
        return np.minimum(scores, math.log(self.rows) + 8)
