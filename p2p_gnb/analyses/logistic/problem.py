"""What a logistic model minimises on one set of rows, its curvature, and its optimum."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.logistic.model import LogisticModel
from p2p_gnb.analyses.rounds import History
from p2p_gnb.batch import Floats
from p2p_gnb.errors import RunLost
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats import portable
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.linear.likelihood import RowByRow
from p2p_gnb.stats.linear.optimisers import Gradients, Objective
from p2p_gnb.stats.losses import LogLoss
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.summary import Summary

_LEAST_VARIANCE = 1e-12  # below which a combination of inputs is only rounding
_CHECK, _CHECK_ROUNDS, _CHECK_TOL = "check round", 200, 1e-8
_LARGE_LOSS, _LARGE_WEIGHT = 0.01, 0.1  # a share of the optimum's loss, and a weight


class Problem:
    """The mean log loss, plus scikit-learn's penalty: |w|^2 / (2 C rows). Intercepts have none.

    A design too wide for its `products` to be summed has its inputs taken for uncorrelated.
    """

    def __init__(self, schema: Schema, summary: Summary, C: float) -> None:
        self.summary, self.rows = summary, math.fsum(summary.rows)
        self.design = design = Design.of(schema, summary)
        self.products: Floats | None = None
        self._loss = LogLoss(np.flatnonzero(summary.rows))
        penalty = np.full((len(self._loss.free), design.size), 1 / (C * self.rows))
        penalty[:, -1] = 0
        self.objective = Objective(RowByRow(design, self._loss), self.rows, penalty)
        self._means = design.category_counts(summary)[:-1] / self.rows
        self._variances = self._means * (1 - self._means)
        self._variances[design.starts[schema.numeric]] = summary.overall_variance > 0

    def is_like(self, other: "Problem") -> bool:
        """Whether both have the same classes, and the same inputs that vary."""
        same_classes = np.array_equal(self.summary.rows > 0, other.summary.rows > 0)
        return same_classes and np.array_equal(self._variances > 0, other._variances > 0)

    def null_point(self) -> Floats:
        """Return the point whose intercepts give the priors."""
        logs = portable.log(self.summary.rows[self.summary.rows > 0])
        point = np.zeros(self.objective.penalty.shape)
        point[:, -1] = logs[1:] - logs[0] if len(logs) <= 2 else logs - math.fsum(logs) / len(logs)
        return point.ravel()

    def confined(self, move: Floats) -> Floats:
        """Return a move without the parts that change no probability, and are 0 at the optimum.

        Those are the weights of constant inputs, and whatever all the classes' scores share.
        """
        move = move.reshape(self.objective.penalty.shape) * np.append(self._variances > 0, True)
        if len(move) > 1:
            move -= sum(move) / len(move)  # in order, so that any CPU gives the same bits
        return np.ravel(move)

    def model(self, point: Floats, history: History) -> LogisticModel:
        weights = np.zeros((len(self.summary.rows), self.design.size))
        weights[self._loss.free] = self.objective.weights(point)
        return LogisticModel(self.design, self.summary.rows, weights, history)

    @cached_property
    def _axes(self) -> tuple[Floats, Floats | None]:
        """The variance along each principal axis of the inputs, and those axes as columns."""
        if self.products is None:
            return self._variances, None
        means = self.products[-1, :-1]
        return np.linalg.eigh(self.products[:-1, :-1] - np.outer(means, means))

    def precondition(self, gradient: Floats) -> Floats:
        """Multiply by the inverse of the Hessian at the priors, one class at a time."""
        penalty, (variances, axes) = self.objective.penalty, self._axes
        priors = self.summary.rows[self._loss.free, None] / self.rows
        curvature = priors * (1 - priors)
        gradient = self.confined(gradient).reshape(penalty.shape)
        # With the inputs centred, the intercepts are apart from the rest.
        slopes = gradient[:, :-1] - gradient[:, -1:] * self._means
        slopes = slopes if axes is None else slopes @ axes
        slopes /= curvature * np.maximum(variances, _LEAST_VARIANCE) + penalty[:, :-1]
        slopes = slopes if axes is None else slopes @ axes.T
        intercepts = gradient[:, -1:] / curvature - slopes @ self._means[:, None]
        return self.confined(np.hstack([slopes, intercepts]))


class Distance(NamedTuple):
    """How far from the optimum averaging models has ended, found by going on with gradients.

    Its loss stops falling long before that if columns are nearly equal or a class is rare, and
    nothing in its own rounds shows it. Unless the optimum was `reached`, it is lower than that.
    """

    loss: float
    optimum: float
    weight: float  # the largest difference in one
    reached: bool
    cut_short: RunLost | None

    @property
    def is_large(self) -> bool:
        return self.loss > (1 + _LARGE_LOSS) * self.optimum or self.weight > _LARGE_WEIGHT

    def __str__(self) -> str:
        least, most = ("", "") if self.reached else ("at least ", " or less")
        return (
            f"{least}{self.loss - self.optimum:.2g} from the optimum in loss ({self.loss:.4g} "
            f"against {self.optimum:.4g}{most}), and {'' if self.reached else 'roughly '}"
            f"{self.weight:.2g} in a standardised coefficient"
        )


def release_of_check(parameters: int) -> Release:
    reveals = (
        f"the loss and gradient in up to {_CHECK_ROUNDS} more rounds, to find how far from the "
        "optimum averaging ended"
    )
    return rounds.releases(parameters, _CHECK_ROUNDS)[0]._replace(name=_CHECK, reveals=(reveals,))


def distance_of(cohort: Cohort, problem: Problem, point: Floats, seconds: float) -> Distance:
    optimiser = Gradients(problem.objective, point, problem.precondition, _CHECK_TOL)
    best, found = rounds.minimise(cohort, optimiser, rounds.Limits(_CHECK_ROUNDS, seconds), _CHECK)
    losses, weight = found.losses or [0.0], float(np.abs(best - point).max(initial=0))
    return Distance(losses[0], min(losses), weight, found.converged, found.cut_short)
