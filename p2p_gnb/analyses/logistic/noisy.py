"""Logistic regression from noisy totals: a fixed number of steps down a clipped gradient.

Every member takes each step itself, so all that follows a total is `+ - * /` and square roots.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from p2p_gnb.analyses import pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.logistic import Logistic
from p2p_gnb.analyses.logistic.model import sections, table
from p2p_gnb.analyses.logistic.problem import Problem
from p2p_gnb.batch import Floats
from p2p_gnb.errors import RunLost
from p2p_gnb.events import Topic
from p2p_gnb.stats.linear.clipped import ClippedGradient
from p2p_gnb.stats.linear.design import inputs_of
from p2p_gnb.stats.release import Release
from p2p_gnb.text import counted

ROUNDS = 60

_ROUNDS_BUDGET = 4  # to the statistics' 1
_MOMENTUM = 0.9


@dataclass(frozen=True)
class NoisyLogistic(Logistic):
    @property
    def round_count(self) -> int:
        return min(ROUNDS, self.max_rounds)

    def settings(self) -> dict[str, Any]:
        """No `tol` or `max_time`: the budget is divided between the rounds beforehand."""
        return {key: value for key, value in super().settings().items() if key != "tol"}

    def fit_releases(self) -> list[Release]:
        statistics, classes = pooled.release(self.schema), len(self.schema.class_names)
        size = (classes if classes > 2 else 1) * inputs_of(self.schema)
        reveals = f"a gradient of the model's loss in each of {counted(self.round_count, 'round')}"
        budget = _ROUNDS_BUDGET * statistics.budget
        return [statistics, Release(rounds.NAME, (reveals,), size, self.round_count, budget=budget)]

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """A site alone needs no noise, and has no budget to limit its rounds."""
        if cohort.guarantee:
            return Learner.refit(self, cohort, views, final)
        return Logistic(self.schema, C=self.C).refit(cohort, views, final)

    def fit(self, cohort: Cohort) -> Fit:
        summary = pooled.summary(cohort, self.schema)
        problem = Problem(self.schema, summary, self.C)
        point, history = problem.null_point(), rounds.History(0, [], rounds.FIXED)
        try:
            for so_far in _descend(cohort, problem, self.round_count):
                point, history = so_far, history._replace(rounds=history.rounds + 1)
        except RunLost as error:
            if not history.rounds:
                raise
            history = history._replace(stopped_by=rounds.UNFINISHED, cut_short=error)
        model = problem.model(point, history)
        shown = pooled.cautions(self.schema, summary), sections(model)
        fit = Fit(model, problem.rows, *shown, cut_short=history.cut_short, table=table(model))
        return fit._replace(learnt=(problem, point, None))


def _descend(cohort: Cohort, problem: Problem, count: int) -> Iterator[Floats]:
    """Yield the model after each round of Polyak's heavy ball.

    The later half of its points are averaged, which cancels much noise.
    """
    design, rows, penalty = problem.design, problem.rows, problem.objective.penalty
    squared_size = len(design.schema.features) + 1  # of a row's inputs, on average
    length = math.sqrt(squared_size) * _allowance(problem.summary.noise_rows / rows)
    # With such inputs the loss bends no more than this in any direction, and the ball is stable
    # with any step below 2 (1 + momentum) over it.
    curvature = squared_size / (4 if len(penalty) == 1 else 2)
    # From zero, the ball would overshoot a rare class's intercept, and come back too slowly.
    previous = point = problem.null_point().reshape(penalty.shape)
    late = np.zeros(penalty.shape)
    for number in range(1, count + 1):
        gradient = cohort.total(rounds.NAME, ClippedGradient(design, point, length))
        cohort.tell(Topic.ROUND, f"round {number} of {count}")
        cohort.progress("training", number / count)
        slope, noise = gradient.total / rows, gradient.noise / rows
        # How far all the rounds' noise would carry a weight with steps of 1. Keep that below 1.
        drift = noise * math.sqrt(count) / (1 - _MOMENTUM)
        step = 1 / (curvature / 3 + drift)
        moved = point + _carried(point - previous, slope + penalty * point, noise) - step * slope
        previous, point = point, moved / (1 + step * penalty)  # stable however small C is
        if number > count // 2:
            late += point
        yield late / (number - count // 2) if number > count // 2 else point
    cohort.tell(Topic.MODEL, f"trained for {counted(count, 'round')}, with noise")


def _carried(move: Floats, slope: Floats, noise: float) -> Floats:
    """What momentum keeps of a move: nothing, if it leads more uphill than noise can explain."""
    rise, size = math.fsum((move * slope).flat), math.sqrt(math.fsum((move * move).flat))
    return move * (0 if rise > 3 * noise * size else _MOMENTUM)


def _allowance(noisiness: float) -> float:
    """The length to clip a row's gradient to, over that of typical inputs.

    Clipping biases the fit, and a longer length takes more noise, so it grows as noise matters
    less. `noisiness` is the noise in a count over the number of rows.
    """
    return min(max(math.sqrt(math.sqrt(0.001 / noisiness)), 0.5), 8)
