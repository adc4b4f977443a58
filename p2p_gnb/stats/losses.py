"""What a linear model minimises, and a site's part of it."""

from typing import NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints
from p2p_gnb.stats.design import Design


class Objective(Protocol):
    """A mean loss over all members' rows, plus `penalty @ parameters**2 / 2`."""

    @property
    def penalty(self) -> Floats: ...

    @property
    def flat_direction(self) -> Floats:
        """A change of the parameters that changes nothing; all zero if there is none."""

    def part(self, parameters: Floats, with_hessian: bool, batch: Batch) -> Floats:
        """Return these rows' part of the mean loss, its gradient and its Hessian's upper half."""


def log_probabilities(scores: Floats) -> Floats:
    shifted: Floats = scores - scores.max(axis=0)
    shifted -= np.log(np.exp(shifted).sum(axis=0))
    return shifted


class LogLoss(NamedTuple):
    """scikit-learn's logistic objective over C and the rows: mean loss + |w|^2 / (2 C rows).

    Parameters are flat: (inputs,) for each free class. Only classes that have rows are `seen`,
    and of two the first is fixed at zero, as in binary logistic regression.
    """

    design: Design
    seen: Ints
    rows: float
    C: float

    @property
    def free(self) -> Ints:
        return self.seen[1:] if len(self.seen) <= 2 else self.seen

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.free), int(self.design.starts[-1]) + 1

    @property
    def penalty(self) -> Floats:
        """Intercepts have none."""
        each = np.full(self.shape, 1 / (self.C * self.rows))
        each[:, -1] = 0
        return each.ravel()

    @property
    def flat_direction(self) -> Floats:
        """With several free classes, raising every intercept alike changes nothing."""
        return np.asarray((self.penalty == 0) & (len(self.free) > 1), float)

    def part(self, parameters: Floats, with_hessian: bool, batch: Batch) -> Floats:
        weights, size = parameters.reshape(self.shape), len(parameters)
        fixed = len(self.seen) - len(self.free)
        loss, gradient = 0.0, np.zeros(self.shape)
        hessian = np.zeros((*self.shape, *self.shape)) if with_hessian else None
        for rows, x in self.design.slices(batch.values):
            is_true = self.seen[:, None] == batch.labels[rows]
            log_p = log_probabilities(np.vstack([np.zeros((fixed, x.shape[1])), weights @ x]))
            p = np.exp(log_p[fixed:])
            loss -= log_p[is_true].sum()
            gradient += (p - is_true[fixed:]) @ x.T
            for j, k in zip(*np.triu_indices(len(p) * with_hessian), strict=True):
                assert hessian is not None
                hessian[j, :, k] += (x * (p[j] * ((j == k) - p[k]))) @ x.T
        upper = (
            np.empty(0) if hessian is None else hessian.reshape(size, size)[np.triu_indices(size)]
        )
        return np.asarray(np.concatenate([[loss], gradient.ravel(), upper]) / self.rows)
