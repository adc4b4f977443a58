"""From the point where the rounds ended to estimates, errors and p-values.

The information there is the one matrix that is summed after the products. Robust errors sum no
other: each row's gradient is multiplied by its inverse first, and only the squares are added up.
"""

import math
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear import checks
from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.evaluation.metrics import Z_95
from p2p_gnb.stats.linear.optimisers import combined
from p2p_gnb.stats.reals import FINE_BYTES, Reals, symmetric, upper_half
from p2p_gnb.stats.release import Release

INFORMATION, ROBUST = "information", "robust variances"

_NO_CURVATURE = 1e-17  # that the sum can tell from none
_ROUNDING = 4e-15  # of a curvature, over the root of the number of rows
_FLAT, _NEARLY_FLAT = 1e-9, 1e-4  # curvatures: the products are 1 in every direction
_CLUSTER_CELLS = 3 << 20  # held at once; a site with more goes over its rows again


class Information(NamedTuple):
    """Means at the point, in the basis. `upper` is the upper half of the Hessian."""

    loss: float
    saturated: float
    gradient: Floats
    upper: Floats

    def newton(self) -> tuple[Floats, Floats]:
        """Return the Hessian's inverse, and one step of Newton's, to subtract from the point."""
        curvatures, axes = np.linalg.eigh(symmetric(self.upper))
        inverse = axes / np.maximum(curvatures, _NO_CURVATURE) @ axes.T
        return inverse, inverse @ self.gradient


class _Robust(NamedTuple):
    """By input, the robust variance over that from the information alone."""

    ratios: Floats
    clusters: float


class Inferred(NamedTuple):
    """Each array is by input, in the columns' own units. An interval reaches `reach` errors.

    `runaway` is all zero, or else the direction in which the estimates would grow for ever.
    """

    estimates: Floats
    errors: Floats
    p_values: Floats
    runaway: Floats
    reach: float = 0.0
    loss: float = 0.0
    clusters: float = 0.0


def releases(inputs: int, is_robust: bool) -> list[Release]:
    reveals = "at the final estimate alone, the log-likelihood, its gradient and its curvature"
    size, update = 2 + inputs + inputs * (inputs + 1) // 2, 3 + 4 * inputs
    found = [Release(INFORMATION, (reveals,), size, update=update)]
    if is_robust:
        reveals = "each term's robust variance, and with an `id` how many people there are"
        found.append(Release(ROBUST, (reveals,), 1 + inputs, update=update))
    return found


def _information(cohort: Cohort, family: Family, basis: Floats, weights: Floats) -> Information:
    count, likelihood, size = len(basis), family.likelihood, family.size

    def own(rows: Rows) -> Information:
        loss, (gradient,) = likelihood.loss_and_gradient(rows, weights)
        upper = upper_half(likelihood.information(rows, weights, basis))
        sums = loss, family.saturated(rows), basis @ gradient, upper
        return Information._make(each / size for each in sums)

    blank = Information(0, 0, np.zeros(count), upper_half(np.zeros((count, count))))
    return cohort.total(INFORMATION, Reals(blank, own, FINE_BYTES))  # a close fit has a tiny loss


def infer(
    cohort: Cohort, family: Family, basis: Floats, point: Floats, is_robust: bool
) -> tuple[Information, Inferred]:
    weights = combined(basis, point)
    found = _information(cohort, family, basis, weights)
    # These may differ between members in the last digit, so only the first member's are results.
    inverse, step = found.newton()
    centre, scale = family.terms.by_input()
    own_units = basis.T * family.scale / scale[:, None]
    if family.has_intercept:
        own_units[-1] -= centre @ own_units
    errors = np.sqrt(np.maximum((own_units @ inverse * own_units).sum(axis=1), 0))
    robust = None
    if is_robust:
        influences = own_units @ inverse / np.where(errors > 0, errors, 1)[:, None] @ basis
        own = partial(_robust, family, weights, influences, cohort.has_id)
        robust = cohort.total(ROBUST, Reals(_Robust(np.zeros(len(errors)), 0), own, FINE_BYTES))
        checks.of_clusters(round(robust.clusters))

    def compute() -> Inferred:
        count, slope, moves = len(basis), float(step @ found.gradient), step @ basis
        loss, clusters = max(found.loss - slope / 2, 0), round(robust.clusters) if robust else 0
        factors = robust.ratios if robust else np.array(family.dispersion(loss, count))
        correction = family.cluster_correction(count, clusters) if clusters else 1
        scaled = errors * np.sqrt(factors * correction / family.size)
        estimates = in_own_units(family, weights[0], moves)
        p_values, reach = _wald(estimates, scaled, family.degrees(count, clusters))
        runaway = _runaway(family, basis, point, step, found.upper)
        return Inferred(estimates, scaled, p_values, runaway, reach, loss, clusters)

    by_input = np.zeros(len(errors))
    return found, cohort.agree(Inferred(by_input, by_input, by_input, by_input), compute)


def _runaway(family: Family, basis: Floats, point: Floats, step: Floats, upper: Floats) -> Floats:
    """Return, by input, the direction in which the estimates grow without end; or zeros.

    Unless the maximum exists, the loss is flat in some direction, and yet Newton's step there moves
    some row's score by 1. Or else the rounds have gone so far that no curvature is left to see.
    """
    curvatures, axes = np.linalg.eigh(symmetric(upper))
    flat = axes[:, curvatures <= max(curvatures[0], _FLAT)]
    moves = step @ flat @ flat.T @ basis
    # No row lies further out than about the root of the number of rows.
    is_moving = moves @ moves * family.rows > 0.01
    # Along a difference of nearly collinear terms, the gradient is lost in rounding much sooner.
    magnified = max(1.0, family.curvature * float(np.linalg.norm(axes[:, 0] @ basis)))
    is_lost = curvatures[0] < _ROUNDING * math.sqrt(family.rows) * magnified
    if is_lost or (is_moving and curvatures[0] < _NEARLY_FLAT * family.curvature):
        return np.asarray(point @ flat @ flat.T @ basis)
    return np.zeros(len(moves))


def _wald(estimates: Floats, errors: Floats, degrees: float) -> tuple[Floats, float]:
    """Return two-sided p-values, and the errors to each side of a 95% interval."""
    ratios = np.abs(estimates) / np.where(errors > 0, errors, np.inf)
    if degrees == math.inf:
        return np.array([math.erfc(z / math.sqrt(2)) for z in ratios]), Z_95
    from scipy.special import stdtr, stdtrit  # only now, as it is slow to import

    return 2 * stdtr(degrees, -ratios), float(stdtrit(degrees, 0.975))


def in_own_units(family: Family, weights: Floats, step: Floats) -> Floats:
    """Return the estimates by input, from the weights less a step.

    It uses exact fractions, since an intercept far from the rows is a difference of large numbers.
    """
    centres, scales = (map(Fraction, each) for each in family.terms.by_input())
    unit = Fraction(family.scale)
    parts = zip(map(Fraction, weights), map(Fraction, step), scales, strict=True)
    found = [(weight - less) / scale * unit for weight, less, scale in parts]
    found[-1] += Fraction(family.centre) - sum(b * c for b, c in zip(found, centres, strict=True))
    return np.array(found, float)


def _robust(
    family: Family, weights: Floats, influences: Floats, by_cluster: bool, rows: Rows
) -> _Robust:
    """Add up the square of each row's influence on each estimate, or of each cluster's."""
    over_scores = partial(family.likelihood.scores, rows, weights, influences)
    if not by_cluster:
        return _Robust(over_scores(_squares) / family.size, 0)
    squares, clusters = np.zeros(len(influences)), 0
    shares = 1 + rows.reduce(attrgetter("rows")) * len(influences) // _CLUSTER_CELLS
    for share in range(shares):  # one person's rows may lie in any batches
        pieces = over_scores(partial(_by_cluster, share, shares))
        ids = np.unique(np.concatenate([some for some, _ in pieces]))
        totals = np.zeros((len(influences), len(ids)))
        for some, sums in pieces:
            totals[:, np.searchsorted(ids, some)] += sums
        squares += np.square(totals).sum(axis=1)
        clusters += len(ids)
    return _Robust(squares / family.size, clusters)


def _squares(scores: Batch) -> Floats:
    return np.array([line @ line for line in scores.values])


def _by_cluster(share: int, shares: int, scores: Batch) -> list[tuple[Ints, Floats]]:
    """With an id, a row's position is a hash that one person's rows have in common."""
    scores = scores.take(scores.positions % shares == share)
    ids, whose = np.unique(scores.positions, return_inverse=True)
    return [(ids, np.array([np.bincount(whose, line) for line in scores.values], float))]
