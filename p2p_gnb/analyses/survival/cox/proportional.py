"""A Cox model's tests: the likelihood ratio, and that of proportional hazards.

The second is Grambsch and Therneau's, in the exact form: a score test of adding each term times a
function of time. That function is each site's own Kaplan-Meier curve, so that only the order of its
times is used.
"""

from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear.checks import named
from p2p_gnb.analyses.linear.estimates import Estimates
from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.analyses.survival.cox.likelihood import PartialLikelihood
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Medium, Section, Table
from p2p_gnb.stats.linear.optimisers import combined
from p2p_gnb.stats.reals import FINE_BYTES, Reals, symmetric, upper_half
from p2p_gnb.stats.release import Release

NAME = "trends"

_SMALL_P = 0.05


class _Trends(NamedTuple):
    """Means over the events, in the basis, with each weighted by the function of time.

    `mixed` is the Hessian's upper half with that weight, and `curved` with its square.
    """

    gradient: Floats
    mixed: Floats
    curved: Floats


class Tests(NamedTuple):
    """`proportional` has a test for each feature, and then one for them all."""

    ratio: ChiSquare
    proportional: list[ChiSquare]


def release(inputs: int) -> Release:
    reveals = (
        "those again with each event weighted by how late it came at its site (which sets them "
        "apart, if only a few came after their sites' first)"
    )
    return Release(NAME, (reveals,), inputs * (inputs + 2), update=3 * (inputs + 2))


def tests(cohort: Cohort, found: Estimates) -> Tests:
    likelihood, events, basis = found.family.likelihood, found.family.size, found.basis
    assert isinstance(likelihood, PartialLikelihood)
    features = [feature.name for feature in found.terms.schema.features]

    def own(rows: Rows) -> _Trends:
        sets = likelihood.risk_sets(rows, combined(basis, found.point), basis)
        late = sets.order.elapsed()
        mixed, curved = upper_half(sets.hessian(late)), upper_half(sets.hessian(late * late))
        return _Trends(sets.gradient(late) / events, mixed / events, curved / events)

    half = np.zeros(len(found.information.upper))
    trends = cohort.total(NAME, Reals(_Trends(np.zeros(len(basis)), half, half), own, FINE_BYTES))

    def compute() -> Tests:
        (inverse, step), mixed = found.information.newton(), symmetric(trends.mixed)
        slope = events * (trends.gradient - mixed @ step)
        variance = events * (symmetric(trends.curved) - mixed @ inverse @ mixed)
        to_terms, each = np.linalg.pinv(basis), []
        for feature in (*features, None):
            places = [term.place for term in found.terms.used if feature in (None, term.feature)]
            axes = np.linalg.qr(to_terms[places].T)[0]  # the same span, well conditioned
            each.append(ChiSquare.of_scores(slope @ axes, axes.T @ variance @ axes, events))
        gain = found.null_loss - found.inferred.loss
        return Tests(ChiSquare.of(2 * events * gain, len(basis)), each)

    return cohort.agree(Tests(ChiSquare(), [ChiSquare()] * (len(features) + 1)), compute)


def section(schema: Schema, found: Tests) -> Section:
    *of_features, of_all = found.proportional
    each = dict(zip((feature.name for feature in schema.features), of_features, strict=True))
    lead = (
        "A small p suggests that a hazard ratio changes with time, so that its estimate is an "
        "average over the follow-up. This is Grambsch and Therneau's test, with time measured by "
        "each site's own Kaplan-Meier curve."
    )
    if small := [name for name, test in each.items() if test.p_value < _SMALL_P]:
        lead += f" Here p is below {_SMALL_P} for {named(small)}."
    rows = [[name, *test.cells()] for name, test in (*each.items(), ("All together", of_all))]
    table = Table(["Feature", "Chi-square", "Degrees of freedom", "p"], rows)
    return Section("proportional", "Proportional hazards", lead, [table], Medium.BOTH)
