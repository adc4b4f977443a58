"""The last sum of a fit: all that the standard errors come from, at the estimate."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear import fitting
from p2p_gnb.analyses.regression.families import Family
from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.stats.linear.objective import Objective, symmetric, upper_half
from p2p_gnb.stats.reals import FINE_BYTES, Reals
from p2p_gnb.stats.release import Release

NAME = "information"

_CLUSTER_CELLS = 3 << 20  # held at once; a site with more goes over its rows again


class Information(NamedTuple):
    """Means over the rows. For robust errors, `meat` has the products of each row's gradient, or
    of each cluster's if there are any `clusters`."""

    loss: float
    saturated: float
    gradient: Floats
    hessian: Floats
    meat: Floats | None
    clusters: int


def release(inputs: int, robust: bool) -> Release:
    reveals = ["those again at the estimate, with the log-likelihood"]
    reveals += [fitting.ROBUST_REVEALS] * robust
    size = 3 + inputs + (1 + robust) * inputs * (inputs + 1) // 2
    return Release(NAME, (*reveals,), size, update=3 + 4 * inputs)


def total(
    cohort: Cohort, objective: Objective, weights: Floats, family: Family, robust: bool
) -> Information:
    clustered, count = robust and cohort.has_id, objective.shape[1]

    def own(rows: Rows) -> Floats:
        usual = rows.reduce(partial(_usual, objective, weights, type(family), robust > clustered))
        return np.append(usual, _clustered(objective, weights, rows) if clustered else [0])

    summed = cohort.total(NAME, Reals(own, FINE_BYTES))  # a close fit has a tiny loss
    ends = np.cumsum([1, 1, count, count * (count + 1) // 2])
    (saturated,), (loss,), gradient, hessian, meat = np.split(summed[:-1], ends)
    of_rows = symmetric(meat) if robust else None
    people = round(summed[-1] * objective.rows)
    return Information(float(loss), float(saturated), gradient, symmetric(hessian), of_rows, people)


def _usual(
    objective: Objective, weights: Floats, family: type[Family], with_meat: bool, batch: Batch
) -> Floats:
    meat = np.zeros((objective.shape[1] * with_meat,) * 2)
    for _, x, found in objective.slices(weights, batch) if with_meat else ():
        gradients = x * found.slopes
        meat += gradients @ gradients.T
    saturated, rows = family.saturated(batch), objective.rows
    parts = [saturated / rows], objective.part(weights, True, batch), upper_half(meat) / rows
    return np.concatenate(parts)


def _clustered(objective: Objective, weights: Floats, rows: Rows) -> Floats:
    """Return the meat, and then the clusters. One person's rows may lie in any batches."""
    count, people = objective.shape[1], 0
    meat, shares = np.zeros((count, count)), rows.reduce(attrgetter("rows")) * count
    for share in range(shares := 1 + shares // _CLUSTER_CELLS):
        pieces = rows.reduce(partial(_by_cluster, objective, weights, share, shares))
        ids = np.unique(np.concatenate([np.empty(0, np.int64), *(some for some, _ in pieces)]))
        gradients = np.zeros((count, len(ids)))
        for some, sums in pieces:
            gradients[:, np.searchsorted(ids, some)] += sums
        meat += gradients @ gradients.T
        people += len(ids)
    return np.asarray(np.append(upper_half(meat), people) / objective.rows)


def _by_cluster(
    objective: Objective, weights: Floats, share: int, shares: int, batch: Batch
) -> list[tuple[Ints, Floats]]:
    """With an id, a row's position is a hash that one person's rows have in common."""
    pieces = list[tuple[Ints, Floats]]()
    for some, x, found in objective.slices(weights, batch.take(batch.positions % shares == share)):
        ids, whose = np.unique(some.positions, return_inverse=True)
        sums = [np.bincount(whose, line) for line in x * found.slopes]
        pieces.append((ids, np.array(sums, float)))
    return pieces
