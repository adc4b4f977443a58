"""A regression's covariance, standard errors and Wald's tests.

One information matrix is summed, at the final estimate. With imputations it is their average, since
a matrix for each would give many equations about anyone who is alone in a pair of categories.

For robust errors, each row's gradient is first multiplied by the inverse information, and products
of the results are summed. Under the guard that is done only within each feature, because the whole
matrix would show such a person's residual, and so their outcome.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.effects import ChiSquare
from p2p_gnb.analyses.linear import checks
from p2p_gnb.analyses.linear.model import Family, Terms
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows
from p2p_gnb.evaluation.metrics import Z_95
from p2p_gnb.stats import rubin
from p2p_gnb.stats.optimisers import weights_from_basis
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals, symmetric, upper_half

_INFORMATION_SUM = "information"
_ROBUST_SUM = "robust variances"

# Curvatures are measured in the basis, where the products are 1 in every direction.
_MIN_CURVATURE = 1e-17  # the sum cannot tell a smaller one from 0
_CURVATURE_ROUNDING = 4e-15  # times the square root of the number of rows
_FLAT = 1e-9
_NEARLY_FLAT = 1e-4

_MIN_RATIO = 1e-30  # of a robust variance to the model's, which is 0 for a reference category

_CLUSTER_CELLS = 3 << 20  # scores held in memory at once; a site with more makes several passes


class Optimum(NamedTuple):
    """Where a fit ended: a point for each of the `datasets`, with a weight for each row of `basis`.

    A row of `basis` combines the design columns. Any further column of it is for a parameter that
    is no coefficient, such as the SD of a random intercept.
    """

    basis: Floats
    points: Sequence[Floats]
    datasets: Sequence[Dataset]
    null_loss: float = 0.0  # the mean loss where the fit started
    rounds_ran_out: int = 0  # the limit on rounds, if the fit ended there

    @property
    def weights(self) -> list[Floats]:
        """For each dataset, one row with a weight for each column of `basis`."""
        return [weights_from_basis(self.basis, point) for point in self.points]


class Information(NamedTuple):
    """The mean loss, gradient and Hessian at the fitted weights, in the `Basis`'s coordinates."""

    loss: float
    saturated: float  # the mean log-likelihood of a model that fits every row exactly
    gradient: Floats
    upper_hessian: Floats  # the Hessian's upper triangle, flattened

    def newton(self) -> tuple[Floats, Floats]:
        """Return the inverse Hessian, and the Newton step to subtract from the point."""
        curvatures, axes = np.linalg.eigh(symmetric(self.upper_hessian))
        inverse = axes / np.maximum(curvatures, _MIN_CURVATURE) @ axes.T
        return inverse, inverse @ self.gradient


class Inference(NamedTuple):
    """A fit's estimates and their uncertainty. Each array has an entry for each design column."""

    estimates: Floats  # in the columns' own units
    upper_covariance: Floats  # its upper triangle, with NaN wherever the guard withheld it
    p_values: Floats
    critical_values: Floats  # the half-width of a 95% interval, in standard errors
    missing_information: Floats  # the fraction that is due to imputed values
    divergence: Floats  # all 0, or else the direction in which the estimates grow without bound
    tests: list[ChiSquare]  # Wald's, for each of `Terms.by_feature`
    curve_tests: list[ChiSquare]  # and for each of `Terms.by_curve`
    loss: float = 0.0  # the mean loss at the estimates
    clusters: float = 0.0  # how many ids the errors are clustered by; 0 if they are not

    @property
    def covariance(self) -> Floats:
        return symmetric(self.upper_covariance)


class _RobustSums(NamedTuple):
    """The sums behind robust (sandwich) standard errors, and the number of clusters."""

    # Covariances, each divided by the two standard errors that the information alone would give.
    ratios: Floats
    clusters: float


def releases(n_inputs: int, is_robust: bool) -> list[Release]:
    """Declare the sums that standard errors need: the information, and any robust variances."""
    reveals = "at the final estimate only, the log-likelihood, its gradient and its curvature"
    pairs = (n_inputs + 1) * (n_inputs + 2) // 2  # with room for one further parameter
    update = 2 + 11 * n_inputs + pairs  # the most floats in an `Inference`
    declared = [Release(_INFORMATION_SUM, (reveals,), 3 + n_inputs + pairs, update=update)]
    if is_robust:
        reveals = (
            "the robust covariance of each feature's terms (of all terms, with the guard off), and "
            "with an `id` how many people there are"
        )
        declared.append(Release(_ROBUST_SUM, (reveals,), 1 + pairs, update=update))
    return declared


def infer(
    cohort: Cohort, family: Family, optimum: Optimum, is_robust: bool, is_sparse: bool
) -> tuple[Information, Inference]:
    """Sum the information matrix over the sites, and compute estimates, errors and p-values.

    Rows that are few or separated have hardly any residuals, so their robust errors are far too
    small. If the fit `is_sparse`, no robust error is less than the model's own.
    """
    terms = family.terms
    n_inputs = terms.design.size
    basis = optimum.basis[:, :n_inputs]
    weights = np.array([each[0, :n_inputs] for each in optimum.weights])
    information = _sum_information(cohort, family, optimum)
    # What follows may differ between members in the last digit, so `agree` takes the first one's.
    inverse, step = information.newton()
    centre, scale = terms.input_units()
    to_column_units = np.diag(family.scale / scale)
    to_column_units[-1] -= centre * family.scale / scale
    from_basis = to_column_units @ basis.T
    raw_covariance = from_basis @ inverse @ from_basis.T
    raw_errors = np.sqrt(np.maximum(raw_covariance.diagonal(), 0))

    clusters = 0
    if is_robust:
        divisors = np.where(raw_errors > 0, raw_errors, 1)[:, None]
        influences = from_basis @ inverse / divisors @ basis
        ratios, clusters = _sum_robust(cohort, family, optimum, influences)
        checks.check_clusters(clusters)

    def compute() -> Inference:
        n_parameters = len(basis) + family.site_intercepts
        loss = max(information.loss - float(step @ information.gradient) / 2, 0)  # after the step
        if is_robust:
            errors = raw_errors
            if is_sparse:
                least = family.dispersion(loss, n_parameters)
                if not family.is_linear:  # for the weights as scaled, and not as frequencies
                    least *= family.mean_weight
                errors = errors * np.sqrt(np.maximum(least / (ratios.diagonal() + _MIN_RATIO), 1))
            covariance = ratios * np.outer(errors, errors) / family.size
        else:
            covariance = raw_covariance * family.dispersion(loss, n_parameters) / family.size
        if clusters:
            covariance *= family.cluster_correction(n_parameters, clusters)
        complete_degrees = family.degrees_of_freedom(n_parameters, clusters)
        degrees = np.full(n_inputs, complete_degrees)
        missing_information = np.zeros(n_inputs)
        if len(weights) > 1:
            complete_degrees = min(complete_degrees, family.rows - n_parameters)
            covariance, degrees, missing_information = rubin.pool(
                weights @ to_column_units.T, covariance, complete_degrees
            )
        estimates = in_column_units(family, weights.mean(axis=0), step @ basis)
        std_errors = np.sqrt(np.maximum(covariance.diagonal(), 0))
        point = np.mean(optimum.points, axis=0)
        return Inference(
            estimates,
            upper_half(covariance),
            *wald_tests(estimates, std_errors, degrees),
            missing_information,
            _divergence(family, basis, point, step, information.upper_hessian),
            [_joint_test(inputs, estimates, covariance) for inputs in terms.by_feature.values()],
            [_joint_test(inputs, estimates, covariance) for inputs in terms.by_curve.values()],
            loss,
            clusters,
        )

    zeros = np.zeros(n_inputs)
    tests = [ChiSquare()] * len(terms.by_feature), [ChiSquare()] * len(terms.by_curve)
    blank = Inference(zeros, upper_half(raw_covariance), zeros, zeros, zeros, zeros, *tests)
    return information, cohort.agree(blank, compute)


def _sum_information(cohort: Cohort, family: Family, optimum: Optimum) -> Information:
    n_terms = len(optimum.basis)
    blank = Information(0, 0, np.zeros(n_terms), upper_half(np.zeros((n_terms, n_terms))))
    # A close fit has a tiny loss, which needs the finer fixed point.
    statistic = Reals(blank, lambda _: site_information(family, optimum), FINE_BYTES)
    return cohort.total(_INFORMATION_SUM, statistic)


def site_information(family: Family, optimum: Optimum) -> Information:
    """Return this site's part of the `Information`, averaged over the datasets."""
    basis = optimum.basis
    loss, gradient, hessian = 0.0, np.zeros(len(basis)), np.zeros((len(basis), len(basis)))
    for (likelihood, rows), weights in zip(optimum.datasets, optimum.weights, strict=True):
        own_loss, (own_gradient,) = likelihood.loss_and_gradient(rows, weights)
        loss += own_loss
        gradient += basis @ own_gradient
        hessian += likelihood.information(rows, weights, basis)
    saturated = family.saturated(optimum.datasets[0].rows) / family.size
    size = family.size * len(optimum.datasets)
    return Information(loss / size, saturated, gradient / size, upper_half(hessian) / size)


def in_column_units(family: Family, weights: Floats, step: Floats) -> Floats:
    """Convert the standardised coefficients `weights - step` to the columns' original units.

    The arithmetic is in exact fractions, because an intercept that is far from the rows is a small
    difference of large numbers.
    """
    centres, scales = family.terms.input_units()
    estimates = [
        (Fraction(weight) - Fraction(move)) / Fraction(scale) * Fraction(family.scale)
        for weight, move, scale in zip(weights, step, scales, strict=True)
    ]
    shift = sum(slope * Fraction(centre) for slope, centre in zip(estimates, centres, strict=True))
    estimates[-1] += Fraction(family.centre) - shift
    return np.array(estimates, float)


def wald_tests(estimates: Floats, std_errors: Floats, degrees: Floats) -> tuple[Floats, Floats]:
    """Return two-sided p-values, and the half-widths of 95% intervals in standard errors."""
    statistics = np.abs(estimates) / np.where(std_errors > 0, std_errors, np.inf)
    if np.isinf(degrees).all():
        p_values = [math.erfc(z / math.sqrt(2)) for z in statistics]
        return np.array(p_values), np.full(len(estimates), Z_95)
    from scipy.special import stdtr, stdtrit  # imported late, because SciPy is slow to load

    return 2 * stdtr(degrees, -statistics), stdtrit(degrees, 0.975)


def _joint_test(inputs: list[int], estimates: Floats, covariance: Floats) -> ChiSquare:
    """Make Wald's test that the estimates for these design columns are all 0."""
    inputs = [index for index in inputs if covariance[index, index] > 0]
    errors = np.sqrt(covariance.diagonal()[inputs])
    correlation = covariance[np.ix_(inputs, inputs)] / np.outer(errors, errors)
    return ChiSquare.score_test(estimates[inputs] / errors, correlation, events=1)


def _divergence(
    family: Family, basis: Floats, point: Floats, step: Floats, upper_hessian: Floats
) -> Floats:
    """Return the direction in which the coefficients grow without bound, or zeros if they do not.

    That happens under perfect separation. One sign is a direction in which the loss is flat, and
    yet a Newton step would still move some row's linear predictor. The other is a curvature so
    small that it is lost in rounding.
    """
    curvatures, axes = np.linalg.eigh(symmetric(upper_hessian))
    flattest = curvatures[0]
    flat_axes = axes[:, curvatures <= max(flattest, _FLAT)]
    flat_step = step @ flat_axes @ flat_axes.T @ basis
    # No standardised row lies further out than about the square root of the number of rows.
    is_moving = flat_step @ flat_step * family.rows > 0.01
    # Along a difference of nearly collinear terms, the gradient is lost in rounding much sooner.
    magnification = max(1.0, family.curvature * float(np.linalg.norm(axes[:, 0] @ basis)))
    is_rounding = flattest < _CURVATURE_ROUNDING * math.sqrt(family.rows) * magnification
    if is_rounding or (is_moving and flattest < _NEARLY_FLAT * family.curvature):
        return np.asarray(point @ flat_axes @ flat_axes.T @ basis)
    return np.zeros(len(flat_step))


def _sum_robust(
    cohort: Cohort, family: Family, optimum: Optimum, influences: Floats
) -> tuple[Floats, int]:
    """Return the matrix of `_RobustSums.ratios`, with NaN for any not summed, and the clusters."""
    is_summed = upper_half(_reported_pairs(family.terms, is_guarded=cohort.least > 1)) > 0

    def site_part(_: Rows) -> _RobustSums:
        products = np.zeros((len(influences), len(influences)))
        for dataset, weights in zip(optimum.datasets, optimum.weights, strict=True):
            own_products, clusters = _influence_products(
                dataset, weights, influences, cohort.has_id
            )
            products += own_products
        size = family.size * len(optimum.datasets)
        return _RobustSums(upper_half(products)[is_summed] / size, clusters)

    blank = _RobustSums(np.zeros(np.count_nonzero(is_summed)), 0)
    total = cohort.total(_ROBUST_SUM, Reals(blank, site_part, FINE_BYTES))
    upper = np.full(len(is_summed), np.nan)
    upper[is_summed] = total.ratios
    return symmetric(upper), round(total.clusters)


def _reported_pairs(terms: Terms, is_guarded: bool) -> Array:
    """Return a mask of the pairs of design columns whose robust covariance may be summed."""
    size = terms.design.size
    if not is_guarded:
        return np.ones((size, size), bool)
    pairs = np.eye(size, dtype=bool)
    for inputs in terms.by_feature.values():
        pairs[np.ix_(inputs, inputs)] = True
    return pairs


def _influence_products(
    dataset: Dataset, weights: Floats, influences: Floats, by_cluster: bool
) -> tuple[Floats, int]:
    """Add up the products of each row's, or cluster's, influences. Also count the clusters."""
    likelihood, rows = dataset
    reduce_scores = partial(likelihood.scores, rows, weights, influences)
    if not by_cluster:
        return reduce_scores(_products), 0
    products = np.zeros((len(influences), len(influences)))
    clusters = 0
    # One person's rows may be in any batches, so each pass takes all the rows of some of the ids.
    n_passes = 1 + rows.reduce(attrgetter("rows")) * len(influences) // _CLUSTER_CELLS
    for this_pass in range(n_passes):
        batches = reduce_scores(partial(_cluster_sums, this_pass, n_passes))
        ids = np.unique(np.concatenate([batch_ids for batch_ids, _ in batches]))
        totals = np.zeros((len(influences), len(ids)))
        for batch_ids, sums in batches:
            totals[:, np.searchsorted(ids, batch_ids)] += sums
        products += totals @ totals.T
        clusters += len(ids)
    return products, clusters


def _products(scores: Batch) -> Floats:
    return scores.values @ scores.values.T


def _cluster_sums(this_pass: int, n_passes: int, scores: Batch) -> list[tuple[Ints, Floats]]:
    """Sum a batch's score residuals by person, for the share of people that this pass handles.

    Return their hashed ids (from `scores.positions`), and the sums as (design columns, ids).
    """
    scores = scores.take(scores.positions % n_passes == this_pass)
    ids, cluster = np.unique(scores.positions, return_inverse=True)
    return [(ids, np.array([np.bincount(cluster, values) for values in scores.values], float))]
