"""The loop of iterative training: compute locally, sum, update.

Floating point differs between CPUs, so only the first member updates. It hands the exact bits of
the result, and its decision to stop, to the others as a sum to which they add zero.
"""

import logging
import math
import time

import numpy as np

from p2p_gnb.federation.terms import LogisticSettings
from p2p_gnb.learning.averaging import Averaging, Gradients, Models
from p2p_gnb.learning.logistic import Design, History, Logistic, Objective
from p2p_gnb.learning.moments import Summary
from p2p_gnb.learning.tally import Part, Pool, Tally, fixed
from p2p_gnb.schema import Floats, Rows, Schema

_FRACTION_BITS = 56
_WIDTH = 14
_REASONS = ("", "tol", "max_rounds", "max_time")

log = logging.getLogger(__name__)


def fit(
    schema: Schema,
    settings: LogisticSettings,
    summary: Summary,
    own_rows: int,
    rows: Rows,
    pool: Pool,
) -> Logistic:
    design, seen = Design.of(schema, summary), np.flatnonzero(summary.rows)
    objective = Objective(design, seen, math.fsum(summary.rows), settings.C)
    method: Averaging = Gradients(objective, settings.tol)
    if settings.averaging == "models":
        method = Models(objective, settings.tol, own_rows)
    parameters, history = _iterate(method, objective.stiffness, settings, rows, pool)
    weights = np.zeros((len(summary.rows), objective.shape[1]))
    weights[objective.free] = parameters.reshape(objective.shape)
    return Logistic(design, summary.rows, weights, history)


def _iterate(
    method: Averaging, stiffness: Floats, settings: LogisticSettings, rows: Rows, pool: Pool
) -> tuple[Floats, History]:
    point, losses, elapsed_s, reason = method.start, list[float](), 0.0, ""
    while not reason:
        number, began = len(losses) + 1, time.monotonic()
        own = np.zeros(method.size) if pool.replaying else method.contribute(point, rows)
        total = pool.sum(f"round {number}", Tally(x=Part(fixed(own, _FRACTION_BITS), _WIDTH)))
        summed = np.ldexp(total["x"].astype(float), -_FRACTION_BITS)
        losses.append(
            float(summed[0]) + math.fsum(stiffness * np.square(point[: len(stiffness)])) / 2
        )
        if pool.size > 1:
            log.info("round %d: loss %.10f", number, losses[-1], extra={"event": "round"})

        update = np.zeros(2 + len(point))
        if pool.leads:
            elapsed_s += time.monotonic() - began  # carried in the update, so a restart keeps it
            following = method.improve(point, losses[-1], summed)
            reason = "tol" if following is None else _limit_reached(settings, number, elapsed_s)
            chosen = method.best if following is None or reason else following
            update[: 2 + len(chosen)] = _REASONS.index(reason), elapsed_s, *chosen
        bits = pool.sum(f"update {number}", Tally(x=Part(update.view(np.int64).astype(object), 10)))
        update = bits["x"].astype(np.int64).view(float)
        reason, elapsed_s, point = _REASONS[int(update[0])], update[1], update[2:]
    if pool.size > 1:
        log.info("stopped at %s after %d rounds", reason, len(losses), extra={"event": "model"})
    return point[: len(stiffness)], History(losses, reason)


def _limit_reached(settings: LogisticSettings, rounds: int, elapsed_s: float) -> str:
    if rounds >= settings.max_rounds:
        return "max_rounds"
    return "max_time" if settings.max_time and elapsed_s >= settings.max_time else ""
