"""Iterative fitting: each round sums a loss and its gradient, and then updates the parameters.

Several fits, such as those of the folds, can share each round's sum. Floating-point results differ
between CPUs, so the first member alone works out each update and decides when to stop, and the
others take its answer. A *point* is a vector of parameters.
"""

import math
import time
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.errors import RunLost
from p2p_gnb.sections import Axis, Chart, Charts, Medium, Section, Series
from p2p_gnb.stats import draws
from p2p_gnb.stats.likelihood import Likelihood
from p2p_gnb.stats.optimisers import LBFGS, Contribution, Optimiser
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals, symmetric, upper_half
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted

PRODUCTS_SUM = "products"
ROUND_SUM = "round"
FOLD_ROUND_SUM = "fold round"

MAX_INPUTS = 700  # the widest design whose products are summed: half of that matrix is 6 MB

# Why a fit stopped. A logistic model stores this as `stopped_by`.
CONVERGED = "tol"
UNBOUNDED = "unbounded"  # the loss is so flat that it probably has no minimum
ROUND_LIMIT = "max_rounds"
TIME_LIMIT = "max_time"
PRIVACY_BUDGET = "epsilon"  # a noisy fit takes the fixed number of rounds that it has paid for
UNFINISHED = "unfinished"  # the run was lost
_STOP_REASONS = ("", CONVERGED, UNBOUNDED, ROUND_LIMIT, TIME_LIMIT)  # sent by index, so keep order

_TYPICAL_ROUNDS = 10  # a guess, for the progress bar
_ROUNDS_SHOWN = 20  # after this many, or while the loss is steady, only every tenth round is shown


class History(NamedTuple):
    """The record of an iterative fit: how many rounds it took, and why it stopped."""

    rounds: int
    losses: list[float]  # the penalised loss of each round; empty for a noisy fit, which sums none
    stopped_by: str
    cut_short: RunLost | None = None  # the error, if the run was lost during the fit

    @property
    def converged(self) -> bool:
        return self.stopped_by == CONVERGED

    def section(self, converged_text: str = "converged") -> Section:
        """Return the report's section on training, which plots the loss by round."""
        rounds = counted(self.rounds, "round")
        if not self.losses:
            lead = f"The model took {rounds}, a number fixed beforehand. "
            lead += "Its coefficients include noise, for privacy, and no loss was summed."
            return Section("rounds", "Training", lead, medium=Medium.BOTH)

        loss = min(self.losses)
        if self.converged:
            lead = f"Training {converged_text} after {rounds}, at a loss of {loss:.4f}."
        else:
            lead = f"Training stopped at {self.stopped_by} after {rounds}. "
            lead += f"The lowest loss before its last step was {loss:.4f}."
        x_axis = Axis("Round", 0, max(self.rounds, 5))
        y_axis = Axis("Loss", 0, 1.05 * self.losses[0] or 1)
        series = [Series(0, range(1, self.rounds + 1), self.losses)]
        chart = Chart("Loss by round", x_axis, y_axis, series, 200, dots=self.rounds <= 40)
        return Section("rounds", "Training", lead, [Charts([chart])])


Solution = tuple[Floats, History]  # the fitted parameters, and how they were reached


class Dataset(NamedTuple):
    """A site's rows with their likelihood. A fit has one, or one for each imputation."""

    likelihood: Likelihood
    rows: Rows


class Limits(NamedTuple):
    """The most rounds and the most time that one fit may take."""

    rounds: int
    seconds: float = math.inf


def releases(
    n_parameters: int, max_rounds: int, vector_name: str = "gradient", fits: int = 1
) -> list[Release]:
    """Declare the sum that each training round makes: for the final `fits`, then for the folds."""
    reveals = (
        f"each round's loss and {vector_name}",
        "how long the first member has spent on the rounds",
    )
    size, update = fits * (1 + n_parameters), fits * (3 + n_parameters)
    final = Release(ROUND_SUM, reveals, size, max_rounds, update=update)
    return [final, final._replace(name=FOLD_ROUND_SUM, reveals=(), for_each_fold=True)]


def products_release(n_inputs: int) -> Release:
    """Declare the sum of X'X, the cross-products of the design matrix's `n_inputs` columns."""
    reveals = "for the final model only, the sum of the product of each pair of terms"
    return Release(PRODUCTS_SUM, (reveals,), n_inputs * (n_inputs + 1) // 2)


def mean_products(
    cohort: Cohort, datasets: Sequence[Dataset], n_inputs: int, size: float
) -> Floats:
    """Return the design matrix's cross-products X'X, summed over all sites and divided by `size`.

    A Cox model gives its information matrix instead. The matrix preconditions the optimiser, so
    that no training round has to sum one. It is averaged over the `datasets`.
    """

    def site_part(_: Rows) -> Floats:
        each = (likelihood.products(rows, None) for likelihood, rows in datasets)
        return upper_half(reduce(add, each)) / (size * len(datasets))

    blank = upper_half(np.zeros((n_inputs, n_inputs)))
    return symmetric(cohort.total(PRODUCTS_SUM, Reals(blank, site_part, FINE_BYTES)))


def start_offset(fold: int, n_parameters: int, rows: float) -> Floats:
    """Return a pseudo-random move of about one standard error, to add to a fold's starting point.

    If two folds summed their gradients at the same point, subtracting one total from the other
    would give a total over just the rows in which they differ. The offset need not be secret.
    """
    return (2 * draws.seeded(fold, np.arange(n_parameters)) - 1) / math.sqrt(rows)


def minimise(
    cohort: Cohort, rows: Rows, optimiser: Optimiser, limits: Limits, sum_name: str = ROUND_SUM
) -> Solution:
    """Run rounds over each site's `rows` until the optimiser converges or reaches a limit.

    Return the parameters and the history. If the run breaks off after the fit has improved on its
    start, return the best parameters so far, with the error in the history's `cut_short`.
    """
    fit = _RunningFit(optimiser, rows)
    elapsed_s = 0.0
    last_shown = ""
    try:
        while not fit.stopped_by:
            elapsed_s = _run_round(cohort, sum_name, [fit], limits, elapsed_s)
            number = len(fit.losses)
            loss_text = f"loss {fit.losses[-1]:.10f}"
            if number % 10 == 0 or (number < _ROUNDS_SHOWN and loss_text != last_shown):
                cohort.tell(Topic.ROUND, f"{sum_name} {number}", loss_text)
                last_shown = loss_text
    except RunLost as error:
        if np.array_equal(fit.best, optimiser.start[: fit.n_parameters]):
            raise
        return fit.best, History(len(fit.losses), fit.losses, UNFINISHED, error)
    reasons = {CONVERGED: "it met its tolerance", UNBOUNDED: "the loss seems to have no minimum"}
    why = reasons.get(fit.stopped_by, f"it reached {fit.stopped_by}")
    cohort.tell(Topic.MODEL, f"fitting stopped after {counted(len(fit.losses), sum_name)}: {why}")
    return fit.solution


def minimise_folds(
    cohort: Cohort, rows: Sequence[Rows], optimisers: Sequence[Optimiser], limits: Limits
) -> list[Solution]:
    """Fit the models that are to be tested, one to each of the `rows`."""
    activity = "cross-validating" if len(rows) > 1 else "training"
    solutions = minimise_together(cohort, rows, optimisers, limits, FOLD_ROUND_SUM, activity)
    rounds = counted(max(history.rounds for _, history in solutions), "round")
    cohort.tell(Topic.MODEL, f"fitted {counted(len(rows), 'model')} for testing, in {rounds}")
    return solutions


def minimise_together(
    cohort: Cohort,
    rows: Sequence[Rows],
    optimisers: Sequence[Optimiser],
    limits: Limits,
    sum_name: str,
    activity: str,
) -> list[Solution]:
    """Fit a model to each of the `rows` at once, sharing one sum a round.

    `activity` is what the progress bar says.
    """
    fits = list(map(_RunningFit, optimisers, rows))
    limits = limits._replace(seconds=limits.seconds * len(fits))
    elapsed_s = 0.0
    while running := [fit for fit in fits if not fit.stopped_by]:
        elapsed_s = _run_round(cohort, sum_name, running, limits, elapsed_s)
        number = len(running[0].losses)
        cohort.progress(activity, number / (number + _TYPICAL_ROUNDS))
    cohort.progress(activity, 1)
    return [fit.solution for fit in fits]


class _Move(NamedTuple):
    """The first member's decision for one fit: the next parameters, and whether to stop."""

    stop_reason: float  # an index into `_STOP_REASONS`
    point: Floats


class _Update(NamedTuple):
    """What the first member sends to the others after each round."""

    elapsed_s: float  # sent so that a restart does not reset the time limit
    moves: list[_Move]


class _RunningFit:
    """The state of one fit, which every member keeps. Only the first member calls `next_move`.

    `point` holds the parameters, followed by anything else that the optimiser shares.
    """

    def __init__(self, optimiser: Optimiser, rows: Rows) -> None:
        self.optimiser = optimiser
        self.rows = rows
        self.n_parameters = len(optimiser.best)
        self.point = optimiser.start
        self.best = self.parameters
        self.losses: list[float] = []
        self.stopped_by = ""

    @property
    def parameters(self) -> Floats:
        return self.point[: self.n_parameters]

    @property
    def solution(self) -> Solution:
        return self.parameters, History(len(self.losses), self.losses, self.stopped_by)

    def record(self, total: Contribution) -> None:
        self.losses.append(self.optimiser.objective.penalised(total.loss, self.parameters))
        if self.losses[-1] == min(self.losses):
            self.best = self.parameters

    def next_move(self, total: Contribution, limit_reached: str) -> _Move:
        """Choose the next parameters, and whether to stop, from this round's loss and gradient.

        At a limit on rounds or time, the fit ends on the new parameters without evaluating them.
        But if this round's loss rose, it ends on the best parameters so far.
        """
        optimiser = self.optimiser
        next_point = optimiser.improve(self.point, self.losses[-1], total.vector)
        reason = limit_reached
        if next_point is None:
            is_unbounded = isinstance(optimiser, LBFGS) and optimiser.is_unbounded
            reason = UNBOUNDED if is_unbounded else CONVERGED
        loss_rose = self.losses[-1] > min(self.losses) and optimiser.best.any()
        if next_point is None or (limit_reached and loss_rose):
            next_point = np.append(optimiser.best, self.point[self.n_parameters :])
        return _Move(_STOP_REASONS.index(reason), next_point)


def _run_round(
    cohort: Cohort, sum_name: str, fits: Sequence[_RunningFit], limits: Limits, elapsed_s: float
) -> float:
    """Run one training round for all the `fits`. Return the seconds of all rounds so far."""
    began = time.monotonic() - elapsed_s

    def site_part(_: Rows) -> list[Contribution]:
        return [fit.optimiser.contribute(fit.point, fit.rows) for fit in fits]

    blanks = [Contribution(0.0, np.zeros(fit.n_parameters)) for fit in fits]
    totals = cohort.total(sum_name, Reals(blanks, site_part))
    for fit, total in zip(fits, totals, strict=True):
        fit.record(total)

    def decide() -> _Update:
        seconds = time.monotonic() - began
        limit_reached = ""
        if len(fits[0].losses) >= limits.rounds:
            limit_reached = ROUND_LIMIT
        elif seconds >= limits.seconds:
            limit_reached = TIME_LIMIT
        pairs = zip(fits, totals, strict=True)
        return _Update(seconds, [fit.next_move(total, limit_reached) for fit, total in pairs])

    update = cohort.agree(_Update(0.0, [_Move(0, fit.point) for fit in fits]), decide)
    for fit, move in zip(fits, update.moves, strict=True):
        fit.stopped_by = _STOP_REASONS[int(move.stop_reason)]
        fit.point = move.point
    return update.elapsed_s
