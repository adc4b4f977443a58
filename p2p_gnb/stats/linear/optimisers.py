"""Two ways to minimise an objective in rounds: sum gradients, or average local models.

Each says what a member contributes at the current point, and what point follows from the total.
Entry 0 of a contribution is the member's part of the mean loss.
"""

from collections import deque
from functools import partial
from typing import Protocol

import numpy as np

from p2p_gnb.batch import Floats, Rows
from p2p_gnb.stats.linear.objective import Objective, symmetric

MAX_NEWTON_PARAMETERS = 700  # the Hessian's half is then 3 MB a round
LOCAL_STEPS = 5

_MEMORY = 30
_ROUNDING = 1e-13  # near the optimum, the loss changes by less than it can be summed


class Optimiser(Protocol):
    """A point is the parameters, followed by anything else that all members must share."""

    start: Floats
    best: Floats  # the best parameters so far

    def contribute(self, point: Floats, rows: Rows) -> Floats: ...

    def improve(self, point: Floats, loss: float, total: Floats) -> Floats | None:
        """Return the next point, or None on reaching the tolerance."""


class Smooth(Protocol):
    """An objective, as `Gradients` needs it."""

    @property
    def penalty(self) -> Floats: ...

    @property
    def flat_direction(self) -> Floats: ...

    def of_site(self, point: Floats, with_hessian: bool, rows: Rows) -> Floats:
        """Return these rows' part of the mean loss, its gradient and its Hessian's upper half."""


def largest_contribution(parameters: int) -> int:
    """How many numbers either optimiser sums in a round, for up to this many parameters."""
    newton = min(parameters, MAX_NEWTON_PARAMETERS)
    return 1 + parameters + newton * (newton + 1) // 2


class Gradients:
    """Newton's method where the Hessian is small, else L-BFGS. A step too long is halved.

    It ends at a gradient within `tol`, or by taking a step that is no longer than `last_step`.
    """

    def __init__(
        self,
        objective: Smooth,
        tol: float,
        start: Floats | None = None,
        last_step: float = 0.0,
        rounding: float = _ROUNDING,
    ) -> None:
        self.start = self.best = np.zeros(len(objective.penalty)) if start is None else start
        self._objective, self._tol, self._last_step = objective, tol, last_step
        self._rounding = rounding
        self._newton = len(self.start) <= MAX_NEWTON_PARAMETERS
        self._loss, self._gradient = np.inf, np.zeros(len(self.start))
        self._pairs: deque[tuple[Floats, Floats]] = deque(maxlen=_MEMORY)

    def contribute(self, point: Floats, rows: Rows) -> Floats:
        return self._objective.of_site(point, self._newton, rows)

    def improve(self, point: Floats, loss: float, total: Floats) -> Floats | None:
        penalty, step = self._objective.penalty, point - self.best
        # The line search, by Armijo's rule: a step must gain some of what its slope promised.
        if loss > self._loss + 1e-4 * (self._gradient @ step) + self._rounding:
            return self.best + step / 2
        gradient = total[1 : 1 + len(point)] + penalty * point
        if step @ (change := gradient - self._gradient) > 0:
            self._pairs.append((step, change))
        self.best, self._loss, self._gradient = point, loss, gradient
        if np.abs(gradient).max(initial=0) <= self._tol:
            return None
        upper = total[1 + len(point) :]
        step = self._by_hessian(upper) if self._newton else self._by_history()
        if np.linalg.norm(step) > self._last_step:
            return point - step
        self.best = point - step
        return None

    def _by_hessian(self, upper: Floats) -> Floats:
        hessian = symmetric(upper) + np.diag(self._objective.penalty + 1e-13)
        flat = self._objective.flat_direction  # along which the Hessian would be singular
        hessian += np.outer(flat, flat)
        return np.asarray(np.linalg.solve(hessian, self._gradient), float)

    def _by_history(self) -> Floats:
        """L-BFGS's two-loop recursion."""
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

    def __init__(self, objective: Objective, tol: float, weight: float) -> None:
        """`weight` is this member's share of all the rows."""
        self.best = np.zeros(len(objective.penalty))
        self.start = np.append(self.best, 1.0)
        self._objective, self._tol, self._weight = objective, tol, weight
        self._loss = np.inf

    def contribute(self, point: Floats, rows: Rows) -> Floats:
        if not self._weight:
            return np.zeros(1 + len(self.best))
        objective, parameters, rate, losses = self._objective, point[:-1], point[-1], []
        for _ in range(LOCAL_STEPS):
            part = rows.reduce(partial(objective.part, objective.weights(parameters), False))
            losses.append(part[0])
            # The penalty is applied implicitly, which is stable however strong it is.
            parameters = (parameters - rate * part[1:] / self._weight) / (
                1 + rate * objective.penalty
            )
        return np.append(losses[0], self._weight * parameters)

    def improve(self, point: Floats, loss: float, total: Floats) -> Floats | None:
        parameters, rate = point[:-1], point[-1]
        retrying = self._loss < np.inf and np.array_equal(parameters, self.best)  # at a lower rate
        if not retrying:
            gain, worse = self._loss - loss, loss > self._loss
            if not worse:
                self.best, self._loss = parameters, loss
            if abs(gain) <= self._tol:
                return None
            if worse:
                return np.append(self.best, rate / 2)
        return np.append(total[1:], rate) if total[1:].any() or parameters.any() else None
