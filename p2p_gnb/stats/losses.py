"""How badly a row's scores fit its outcome. A loss knows nothing of the model that gave them."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints


class Loss(Protocol):
    """`scores` are (scores of a row, rows). All but a multinomial model have one score a row."""

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[float, Floats]:
        """Return the rows' total loss, and its derivative in each score."""

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        """Return each row's second derivative, in a model with one score."""


def log_probabilities(scores: Floats) -> Floats:
    shifted: Floats = scores - scores.max(axis=0)
    shifted -= np.log(np.exp(shifted).sum(axis=0))
    return shifted


class LogLoss(NamedTuple):
    """Only classes that have rows are `seen`. Of two, the first's score is fixed at zero."""

    seen: Ints

    @property
    def free(self) -> Ints:
        """The classes that have a score."""
        return self.seen[1:] if len(self.seen) <= 2 else self.seen

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[float, Floats]:
        if len(scores) == 0:
            return 0.0, scores
        if len(scores) > 1:
            is_true, logs = self.seen[:, None] == batch.labels, log_probabilities(scores)
            return -float((logs * is_true).sum()), np.exp(logs) - is_true
        # From the odds against each row's own class, so that no probability rounds to 1.
        sign = 1.0 - 2.0 * (batch.labels == self.seen[1])
        against = sign * scores
        odds = np.exp(np.minimum(against, 700))
        loss = np.maximum(np.log1p(odds), against).sum()
        return float(loss), sign * odds / (1 + odds)

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        odds = np.exp(-np.abs(scores))
        return np.asarray(odds / np.square(1 + odds))


class SquaredLoss(NamedTuple):
    """Half the squared error. A score is the outcome less `centre`, in units of `scale`."""

    centre: float
    scale: float

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[float, Floats]:
        errors = scores - (batch.values[-1] - self.centre) / self.scale
        return float(np.square(errors).sum()) / 2, errors

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        return np.ones_like(scores)


class PoissonLoss(NamedTuple):
    """Half the deviance, over the `mean` count. A score is the log of a rate over the overall one.

    `exposure` is the place of that column, if there is one, and `rows` are all members'.
    """

    mean: float
    rows: float
    exposure: int | None = None
    mean_exposure: float = 1.0

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[float, Floats]:
        counts, logs = batch.values[-1] / self.mean, self._log_expected(scores, batch)
        slopes = np.exp(logs) - counts
        losses = counts * (np.log(counts + (counts == 0)) - logs) + slopes
        return float(losses.sum()), slopes

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        return np.exp(self._log_expected(scores, batch))

    def _log_expected(self, scores: Floats, batch: Batch) -> Floats:
        if self.exposure is not None:
            scores = scores + np.log(batch.values[self.exposure] / self.mean_exposure)
        # A step that expects far more of one row than all of them have will be taken back. Until
        # then, its loss must not overflow the sum.
        return np.minimum(scores, math.log(self.rows) + 8)
