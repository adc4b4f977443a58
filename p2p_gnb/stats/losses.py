"""How badly a row's scores fit its outcome. A loss knows nothing of the model that gave them."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints


class Derivatives(NamedTuple):
    """Each row's loss, its `slopes` in (scores, rows), and its `curvature` in any two scores."""

    losses: Floats
    slopes: Floats
    curvature: Callable[[int, int], Floats]


class Loss(Protocol):
    @property
    def width(self) -> int:
        """How many scores a row has."""

    def derivatives(self, scores: Floats, batch: Batch) -> Derivatives: ...


def log_probabilities(scores: Floats) -> Floats:
    shifted: Floats = scores - scores.max(axis=0)
    shifted -= np.log(np.exp(shifted).sum(axis=0))
    return shifted


class LogLoss(NamedTuple):
    """Only classes that have rows are `seen`. Of two, the first's score is fixed at zero."""

    seen: Ints

    @property
    def free(self) -> Ints:
        return self.seen[1:] if len(self.seen) <= 2 else self.seen

    @property
    def width(self) -> int:
        return len(self.free)

    def derivatives(self, scores: Floats, batch: Batch) -> Derivatives:
        fixed, is_true = len(self.seen) - self.width, self.seen[:, None] == batch.labels
        if self.width == 1:
            return _of_two_classes(scores[0], is_true[1])
        log_p = log_probabilities(np.vstack([np.zeros((fixed, batch.rows)), scores]))
        p, losses = np.exp(log_p[fixed:]), -(log_p * is_true).sum(axis=0)
        return Derivatives(losses, p - is_true[fixed:], lambda j, k: p[j] * ((j == k) - p[k]))


def _of_two_classes(log_odds: Floats, is_second: Array) -> Derivatives:
    """The same in a third of the time, and without a probability that rounds to 1."""
    sign = 1.0 - 2.0 * is_second
    against, odds = sign * log_odds, np.exp(-np.abs(log_odds))
    likelier = 1 / (1 + odds)
    losses, wrong = (
        np.log1p(odds) + np.maximum(against, 0),
        np.where(against > 0, 1, odds) * likelier,
    )
    return Derivatives(losses, (sign * wrong)[None], lambda j, k: odds * likelier * likelier)


class SquaredLoss(NamedTuple):
    """Half the squared error. A score is the outcome less `centre`, in units of `scale`."""

    centre: float
    scale: float
    width: int = 1

    def derivatives(self, scores: Floats, batch: Batch) -> Derivatives:
        errors = scores - (batch.values[-1] - self.centre) / self.scale
        return Derivatives(np.square(errors[0]) / 2, errors, lambda j, k: np.ones(batch.rows))


class PoissonLoss(NamedTuple):
    """Half the deviance, over the `mean` count. A score is the log of a rate over the overall one.

    `exposure` is the place of that column, if there is one, and `rows` are all members'.
    """

    mean: float
    rows: float
    exposure: int | None = None
    mean_exposure: float = 1.0
    width: int = 1

    def derivatives(self, scores: Floats, batch: Batch) -> Derivatives:
        counts = batch.values[-1] / self.mean
        if self.exposure is not None:
            scores = scores + np.log(batch.values[self.exposure] / self.mean_exposure)
        # A step that expects far more of one row than all of them have will be taken back. Until
        # then, its loss must not overflow the sum.
        scores = np.minimum(scores[0], math.log(self.rows) + 8)
        expected, logs = np.exp(scores), np.log(np.where(counts > 0, counts, 1))
        slopes = expected - counts
        return Derivatives(counts * (logs - scores) + slopes, slopes[None], lambda j, k: expected)
