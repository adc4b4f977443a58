"""The last sum of a fit, and the errors and tests that one member works out from it for all.

Proportional hazards are tested as by Grambsch and Therneau, in the exact form: a score test of
adding each term times a function of time. That function is each site's own Kaplan-Meier curve, so
that only the order of its times is used.
"""

from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear import fitting
from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.analyses.survival.cox.likelihood import Likelihood
from p2p_gnb.analyses.survival.cox.risk_sets import AtPoint
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.stats.linear.objective import symmetric, upper_half
from p2p_gnb.stats.reals import FINE_BYTES, Reals
from p2p_gnb.stats.release import Release

NAME = "information"

_FLAT = 1e-6  # of the curvature where the rounds began


class Information(NamedTuple):
    """Means over the events, in the basis. `trend` is the gradient with each event weighted by the
    function of time; `mixed` and `curved` are the Hessian with that weight, and with its square."""

    loss: float
    gradient: Floats
    hessian: Floats
    trend: Floats
    mixed: Floats
    curved: Floats
    meat: Floats | None
    clusters: int


class Inferred(NamedTuple):
    """`figures` are the estimates, errors and p-values, by input and in the columns' own units.

    `runaway` is all zero, or else the direction in which the estimates would grow for ever.
    `proportional` has a test for each feature, and then one for them all.
    """

    figures: list[Floats]
    runaway: Floats
    loss: float
    ratio_test: ChiSquare
    proportional: list[ChiSquare]


def release(inputs: int, robust: bool) -> Release:
    reveals = [
        "those again at the estimate, and with each event weighted by how late it came at its site "
        "(which sets them apart, if only a few came after their sites' first)",
    ]
    reveals += [fitting.ROBUST_REVEALS] * robust
    size = 2 + 2 * inputs + (3 + robust) * inputs * (inputs + 1) // 2
    return Release(NAME, (*reveals,), size, update=7 * inputs + 4)


def total(cohort: Cohort, likelihood: Likelihood, point: Floats, robust: bool) -> Information:
    events, clustered = likelihood.events, robust and cohort.has_id

    def own(rows: Rows) -> Floats:
        sets, whose = likelihood.held(rows)
        found, late = AtPoint(sets, point), sets.order.elapsed()
        matrices, people = [found.hessian(late), found.hessian(late * late)], 0
        if robust:
            residuals = found.residuals()
            if clustered:
                ids, index = np.unique(whose, return_inverse=True)
                index, people = index[sets.order.rows], len(ids)
                sums = [np.bincount(index, line, people) for line in residuals]
                residuals = np.reshape(sums, (len(point), people))
            matrices.append(residuals @ residuals.T)
        more = np.concatenate([found.gradient(late), *map(upper_half, matrices)]) / events
        return np.concatenate([[people], likelihood.derivatives(found), more])

    summed, count = cohort.total(NAME, Reals(own, FINE_BYTES)), len(point)
    half = count * (count + 1) // 2
    ends = np.cumsum([2, count, half, count, half, half])
    (people, loss), gradient, hessian, trend, mixed, curved, meat = np.split(summed, ends)
    in_time = trend, symmetric(mixed), symmetric(curved)
    for_errors = symmetric(meat) if robust else None, round(people)
    return Information(loss, gradient, symmetric(hessian), *in_time, *for_errors)


def infer(
    cohort: Cohort,
    terms: Terms,
    likelihood: Likelihood,
    point: Floats,
    found: Information,
    null_loss: float,
    rows: float,
) -> Inferred:
    size, basis, events = terms.design.size, likelihood.basis, likelihood.events

    def compute() -> Floats:
        inverse = fitting.inverted(found.hessian)
        step = inverse @ found.gradient  # one more of Newton's, which costs no round
        loss = found.loss - (slope := float(step @ found.gradient)) / 2
        own = basis.T / terms.by_input()[1][:, None]
        covariance = inverse if found.meat is None else inverse @ found.meat @ inverse
        estimates, errors = own @ (point - step), fitting.errors_of(own, covariance / events)
        p_values, _ = fitting.tests(estimates, errors)
        # Unless the maximum exists, a step moves some row's score by 1, however flat the way is.
        # No row lies further out than about the root of the number of rows.
        moves = step @ basis
        runs = moves @ moves * rows > 0.01 and slope < _FLAT * step @ step
        runaway = moves * runs
        ratio_test = ChiSquare.of(2 * events * (null_loss - loss), len(basis))
        tests = [ratio_test, *_proportional(terms, likelihood, found, inverse, step)]
        return np.concatenate([estimates, errors, p_values, runaway, [loss], np.ravel(tests)])

    agreed = cohort.agree(4 * size + 7 + 3 * len(terms.schema.features), compute)
    *figures, runaway = agreed[: 4 * size].reshape(4, size)
    ratio_test, *proportional = map(ChiSquare._make, agreed[4 * size + 1 :].reshape(-1, 3).tolist())
    return Inferred(figures, runaway, float(agreed[4 * size]), ratio_test, proportional)


def _proportional(
    terms: Terms, likelihood: Likelihood, found: Information, inverse: Floats, step: Floats
) -> list[ChiSquare]:
    slope, events = found.trend - found.mixed @ step, likelihood.events
    variance = found.curved - found.mixed @ inverse @ found.mixed
    to_terms = np.linalg.pinv(likelihood.basis)

    def test(feature: str | None) -> ChiSquare:
        lines = to_terms[[term.place for term in terms.used if feature in (None, term.feature)]]
        axes = np.linalg.qr(lines.T)[0]  # the same span, as well conditioned as the basis
        return ChiSquare.of_scores(events * slope @ axes, events * axes.T @ variance @ axes, events)

    return [*(test(feature.name) for feature in terms.schema.features), test(None)]
