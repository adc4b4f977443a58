"""How far from the optimum averaging models has ended.

Its loss stops falling long before the optimum if columns are nearly equal or a class is rare, and
nothing in its own rounds shows that. So the members go on from there by summed gradients, and see.
"""

from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.logistic.problem import Preconditioner, Problem
from p2p_gnb.batch import Floats
from p2p_gnb.errors import RunLost
from p2p_gnb.stats.linear.optimisers import Gradients
from p2p_gnb.stats.release import Release

NAME = "check round"
MAX_ROUNDS = 200

_TOL = 1e-8
_LARGE_LOSS, _LARGE_WEIGHT = 0.01, 0.1  # a share of the optimum's loss, and a weight


class Distance(NamedTuple):
    """`weight` is the largest difference in one. Unless the optimum was `reached`, it is lower."""

    loss: float
    optimum: float
    weight: float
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


def release(parameters: int) -> Release:
    reveals = (
        f"the loss and gradient in up to {MAX_ROUNDS} more rounds, to find how far from the "
        "optimum averaging ended"
    )
    return rounds.releases(parameters, MAX_ROUNDS)[0]._replace(name=NAME, reveals=(reveals,))


def measure(
    cohort: Cohort, problem: Problem, products: Floats | None, point: Floats, seconds: float
) -> Distance:
    optimiser = Gradients(problem.objective, point, Preconditioner(problem, products), _TOL)
    best, found = rounds.minimise(cohort, optimiser, rounds.Limits(MAX_ROUNDS, seconds), NAME)
    losses, weight = found.losses or [0.0], float(np.abs(best - point).max(initial=0))
    return Distance(losses[0], min(losses), weight, found.converged, found.cut_short)
