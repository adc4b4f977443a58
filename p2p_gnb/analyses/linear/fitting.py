"""The steps that every regression takes: Newton's rounds, and Wald's errors and tests."""

import math

import numpy as np

from p2p_gnb.analyses import rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.metrics import Z_95
from p2p_gnb.stats.linear import optimisers
from p2p_gnb.stats.release import Release

MAX_ROUNDS = 100
LAST_STEP = 3e-4  # standard errors: so short a step of Newton's leaves about its square
ROBUST_REVEALS = (
    "the sum of the products of each row's gradient, or with an `id` each person's, and how many "
    "people there are"
)

_FLAT = 1e-17  # a curvature that the sum cannot tell from none


def release(inputs: int) -> Release:
    reveals = ("each round's loss, gradient and curvature", "the first member's time on those")
    size = optimisers.largest_contribution(inputs)
    return Release(rounds.NAME, reveals, size, MAX_ROUNDS, update=inputs + 2)


def minimise(
    cohort: Cohort, objective: optimisers.Smooth, tol: float, start: Floats | None, last_step: float
) -> tuple[Floats, rounds.History]:
    optimiser = optimisers.Gradients(objective, tol, start, last_step, rounding=tol)
    point, history = rounds.minimise(cohort, optimiser, objective.penalty, MAX_ROUNDS)
    if history.cut_short:  # half-way estimates would pass for results
        raise history.cut_short
    return point, history


def inverted(hessian: Floats) -> Floats:
    curvatures, axes = np.linalg.eigh(hessian)
    return np.asarray(axes / np.maximum(curvatures, _FLAT) @ axes.T)


def errors_of(own: Floats, covariance: Floats) -> Floats:
    """`own` takes the parameters to the columns' own units."""
    return np.asarray(np.sqrt(np.maximum(((own @ covariance) * own).sum(axis=1), 0)))


def tests(estimates: Floats, errors: Floats, degrees: float = math.inf) -> tuple[Floats, float]:
    """Return two-sided p-values, and the errors to each side of a 95% interval."""
    ratios = np.abs(estimates) / np.where(errors > 0, errors, np.inf)
    if degrees == math.inf:
        return np.array([math.erfc(z / math.sqrt(2)) for z in ratios]), Z_95
    from scipy.special import stdtr, stdtrit  # only now, as it is slow to import

    return 2 * stdtr(degrees, -ratios), float(stdtrit(degrees, 0.975))
