"""Two ways to improve a logistic model by one round: sum gradients, or average local models.

Each says what a member contributes at the current point, and what point follows from the total.
Entry 0 of a contribution is the member's part of the mean loss.
"""

from collections import deque
from functools import partial
from typing import Protocol

import numpy as np

from p2p_gnb.learning.logistic import Objective
from p2p_gnb.schema import Floats, Rows

MAX_NEWTON_PARAMETERS = 700  # the Hessian's half is then 3 MB a round
LOCAL_STEPS = 5

_MEMORY = 30
_ROUNDING = 1e-13  # near the optimum, the loss changes by less than it can be summed


class Averaging(Protocol):
    """A point is the parameters, followed by anything else that all members must share."""

    start: Floats
    best: Floats  # the best parameters so far
    size: int  # of a contribution

    def contribute(self, point: Floats, rows: Rows) -> Floats: ...

    def improve(self, point: Floats, loss: float, total: Floats) -> Floats | None:
        """Return the next point, or None on reaching the tolerance."""


class Gradients:
    """Newton's method where the Hessian is small, else L-BFGS. A step too long is halved."""

    def __init__(self, objective: Objective, tol: float) -> None:
        self.start = self.best = np.zeros(objective.shape).ravel()
        count = len(self.start)
        self._objective, self._tol, self._newton = objective, tol, count <= MAX_NEWTON_PARAMETERS
        self.size = 1 + count + count * (count + 1) // 2 * self._newton
        self._loss, self._gradient = np.inf, self.start
        self._pairs: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)

    def contribute(self, point: Floats, rows: Rows) -> Floats:
        return rows.reduce(partial(self._objective.share, point, self._newton))

    def improve(self, point: Floats, loss: float, total: Floats) -> Floats | None:
        stiffness, step = self._objective.stiffness, point - self.best
        if loss > self._loss + 1e-4 * (self._gradient @ step) + _ROUNDING:
            return self.best + step / 2
        gradient = total[1 : 1 + len(point)] + stiffness * point
        if step @ (change := gradient - self._gradient) > 0:
            self._pairs.append((step, change))
        self.best, self._loss, self._gradient = point, loss, gradient
        if np.abs(gradient).max(initial=0) <= self._tol:
            return None
        upper = total[1 + len(point) :]
        return point - (self._by_hessian(upper) if self._newton else self._by_history())

    def _by_hessian(self, upper: Floats) -> Floats:
        stiffness = self._objective.stiffness
        hessian = np.zeros((len(stiffness),) * 2)
        hessian[np.triu_indices(len(stiffness))] = upper
        hessian += np.triu(hessian, 1).T + np.diag(stiffness + 1e-13)
        if self._objective.shape[0] > 1:  # raising every intercept alike changes nothing
            hessian += np.outer(stiffness == 0, stiffness == 0)
        return np.asarray(np.linalg.solve(hessian, self._gradient), float)

    def _by_history(self) -> Floats:
        """The two-loop recursion."""
        direction, weights = self._gradient.copy(), []
        for step, change in reversed(self._pairs):
            weights.append((step @ direction) / (step @ change))
            direction -= weights[-1] * change
        if self._pairs:
            step, change = self._pairs[-1]
            direction *= (step @ change) / (change @ change)
        for (step, change), weight in zip(self._pairs, reversed(weights), strict=True):
            direction += (weight - (change @ direction) / (step @ change)) * step
        return direction


class Models:
    """FedAvg: each member takes a few gradient steps on its own rows, and the results are
    averaged by rows. The rate, which is the point's last entry, halves when the loss rises."""

    def __init__(self, objective: Objective, tol: float, own_rows: int) -> None:
        self.best = np.zeros(objective.shape).ravel()
        self.start, self.size = np.append(self.best, 1.0), 1 + len(self.best)
        self._objective, self._tol, self._weight = objective, tol, own_rows / objective.rows
        self._loss = np.inf

    def contribute(self, point: Floats, rows: Rows) -> Floats:
        if not self._weight:
            return np.zeros(self.size)
        objective, parameters, rate, losses = self._objective, point[:-1], point[-1], []
        for _ in range(LOCAL_STEPS):
            share = rows.reduce(partial(objective.share, parameters, False))
            losses.append(share[0])
            # The penalty is applied implicitly, which is stable however strong it is.
            parameters = (parameters - rate * share[1:] / self._weight) / (
                1 + rate * objective.stiffness
            )
        return np.append(losses[0], self._weight * parameters)

    def improve(self, point: Floats, loss: float, total: Floats) -> Floats | None:
        parameters, rate = point[:-1], point[-1]
        if self._loss == np.inf or not np.array_equal(parameters, self.best):  # else a retry
            gain, worse = self._loss - loss, loss > self._loss
            if not worse:
                self.best, self._loss = parameters, loss
            if abs(gain) <= self._tol:
                return None
            if worse:
                return np.append(self.best, rate / 2)
        return np.append(total[1:], rate) if total[1:].any() or parameters.any() else None
