"""From the last sum to estimates, errors and p-values. One member works them out for all."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear import fitting
from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.analyses.regression.families import Family
from p2p_gnb.analyses.regression.information import Information
from p2p_gnb.batch import Floats
from p2p_gnb.stats.linear.objective import Objective

_NO_GAIN = 1e-3  # in the loss of all the rows together


class Inferred(NamedTuple):
    """Each array is by input, in the columns' own units. An interval reaches `reach` errors.

    `runaway` is all zero, or else the direction in which the estimates would grow for ever.
    """

    estimates: Floats
    errors: Floats
    p_values: Floats
    runaway: Floats
    reach: float
    loss: float
    saturated: float
    rank: int  # the terms that were estimated


def freedom(family: Family, count: int, clusters: int) -> float:
    """The degrees of freedom of t. Where the dispersion is known, it is the normal."""
    if not family.is_linear:
        return math.inf
    return clusters - 1 if clusters else family.rows - count


def infer(
    cohort: Cohort,
    terms: Terms,
    family: Family,
    objective: Objective,
    weights: Floats,
    found: Information,
) -> Inferred:
    size, basis = terms.design.size, objective.basis
    assert basis is not None

    def compute() -> Floats:
        inverse = fitting.inverted(found.hessian)
        step = inverse @ found.gradient  # one more of Newton's, which costs no round
        gain = float(step @ found.gradient) / 2
        loss = max(found.loss - gain, 0)
        own = _to_own_units(terms, family) @ basis.T
        errors = fitting.errors_of(own, _covariance(family, found, inverse, loss))
        estimates = _estimates(terms, family, weights[0], step @ basis)
        degrees = freedom(family, len(basis), found.clusters)
        p_values, reach = fitting.tests(estimates, errors, degrees)
        # Unless the maximum exists, a step moves some row's score by 1 or more, however little it
        # gains. No row lies further out in the basis than the root of the number of rows.
        runs = step @ step * family.rows > 0.25 and gain * family.rows < _NO_GAIN
        runaway = step @ basis * (runs and not family.is_linear)
        return np.concatenate([estimates, errors, p_values, runaway, [reach, loss]])

    agreed = cohort.agree(4 * size + 2, compute)
    estimates, errors, p_values, runaway = agreed[:-2].reshape(4, size)
    reach, loss = agreed[-2:].tolist()
    return Inferred(estimates, errors, p_values, runaway, reach, loss, found.saturated, len(basis))


def _covariance(family: Family, found: Information, inverse: Floats, loss: float) -> Floats:
    rows, count, clusters = family.rows, len(inverse), found.clusters
    if found.meat is None:
        return inverse * family.dispersion(loss, count) / rows
    # Stata's correction for few clusters, which statsmodels makes too.
    few = clusters / (clusters - 1) * (rows - 1) / (rows - count) if clusters else 1
    return np.asarray(inverse @ found.meat @ inverse * few / rows)


def _to_own_units(terms: Terms, family: Family) -> Floats:
    centre, scale = terms.by_input()
    change = np.diag(1 / scale)
    change[-1] -= centre / scale
    return change * family.scale


def _estimates(terms: Terms, family: Family, weights: Floats, step: Floats) -> Floats:
    """In exact fractions, since an intercept far from the rows is a difference of large numbers."""
    centres, scales = (map(Fraction, each) for each in terms.by_input())
    unit = Fraction(family.scale)
    parts = zip(map(Fraction, weights), map(Fraction, step), scales, strict=True)
    found = [(weight - less) / scale * unit for weight, less, scale in parts]
    found[-1] += Fraction(family.centre) - sum(b * c for b, c in zip(found, centres, strict=True))
    return np.array(found, float)
