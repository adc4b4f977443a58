"""One fit of a regression to all members' rows, and the `Method` by which it finds its estimates.

A fit sums, in order: the cross-products X'X, the loss and gradient in each round, and the
information matrix at the estimate. Each total is checked before the next is sent. If there are
several versions of the rows, one for each imputation, they share every sum.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.derived_terms import DerivedColumns, DerivedTerms
from p2p_gnb.analyses.effects import Effect
from p2p_gnb.analyses.linear import checks, inference
from p2p_gnb.analyses.linear.inference import Inference, Information, Optimum
from p2p_gnb.analyses.linear.model import Basis, Family, Terms, with_observed_references
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.config.schema import Schema
from p2p_gnb.sections import Section
from p2p_gnb.stats.likelihood import Likelihood
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.optimisers import LBFGS, Objective
from p2p_gnb.stats.release import Release

MAX_ROUNDS = 2000

_ROWS_PER_TERM = 10  # or events, below which robust errors are unreliable
_IMPUTED_TOL = 1e-7  # each imputation's estimate is itself a random draw, so needs fewer digits


@dataclass
class Account:
    """What the steps of an analysis add to its table of effects, as each is done."""

    methods: list[str] = field(default_factory=list)  # a few words on each, for a study's overview
    site_adjustment: str = ""  # how the estimates are adjusted for site, if they are
    notes: list[str] = field(default_factory=list)  # sentences to go under the table
    warnings: list[str] = field(default_factory=list)
    rows: list[Effect] = field(default_factory=list)  # of the table, after the terms'
    tables: dict[str, bytes] = field(default_factory=dict)  # further files, by name
    sections: list[Section] = field(default_factory=list)


class Prepared(NamedTuple):
    """The rows of one fit, with all that the members know of them before it starts."""

    schema: Schema
    summary: Summary
    versions: Sequence[Rows]  # one for each imputation, or else just the rows
    derived: DerivedColumns = DerivedColumns()
    mean_weight: float = 1.0  # by which any weights in `versions` have been divided

    @property
    def expanded_summary(self) -> Summary:
        return self.derived.added_to_summary(self.summary, self.schema)

    def with_derived(self, cohort: Cohort, terms: DerivedTerms, summarised: Rows) -> "Prepared":
        """Add any splines and interactions. `summarised` are the rows that `summary` is of."""
        schema = with_observed_references(self.schema, self.summary)
        expansion = terms.expansion(cohort, summarised, schema, self.summary)
        return self._replace(derived=DerivedColumns.summed(cohort, self.versions[0], expansion))


class Method:
    """Maximum likelihood by L-BFGS. Other ways to fit a family override some of these steps.

    An instance serves one fit, and may keep what one step finds for the next.
    """

    has_intercept = True  # whether the sites share one
    cures_separation = False
    allows_firth = True  # whether that cure may be suggested
    statistics: Collection[str] | None = None  # the statistics of fit that hold, if not all do

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        """Declare the sums that the other steps make."""
        return rounds.releases(n_inputs, MAX_ROUNDS, fits=n_versions)

    def check(self, cohort: Cohort, family: Family, rows: Rows) -> None:
        """Raise an error if this method does not suit the rows, or would show too much of them."""

    def likelihood(self, family: Family, plain: Likelihood) -> Likelihood:
        """Return the likelihood of one version of a site's rows, given that of a plain fit."""
        return plain

    def solve(
        self, cohort: Cohort, family: Family, basis: Basis, datasets: Sequence[Dataset]
    ) -> Optimum:
        """Find the estimates, with the other members."""
        tol = basis.tol if len(datasets) == 1 else max(basis.tol, _IMPUTED_TOL)
        start = null_point(family, basis)
        return minimise(cohort, family, basis.matrix, datasets, start, tol)

    def own_weights(self, dataset: Dataset, weights: Floats) -> Floats:
        """Return the weights that score this site's own rows, given the shared ones."""
        return weights

    def shared_intercept(self, cohort: Cohort, family: Family, optimum: Optimum) -> float:
        """Return what the saved model must add to its intercept, to score any site's rows."""
        return 0.0

    def describe(self, cohort: Cohort, fit: "RegressionFit", account: Account) -> None:
        """Add to the `account` what a reader must know of this method."""


class Specification(NamedTuple):
    """How to fit a regression. If `only` names a feature, other estimates may be infinite."""

    family_type: type[Family]
    exposure: str | None
    method: Method
    is_robust: bool = False
    only: str = ""

    def terms(self, prepared: Prepared) -> Terms:
        has_intercept = self.family_type.has_intercept and self.method.has_intercept
        schema, summary = (
            prepared.derived.expansion.expanded(prepared.schema),
            prepared.expanded_summary,
        )
        terms = Terms.from_summary(
            schema, summary, self.exposure, has_intercept, prepared.derived.expansion
        )
        checks.check_row_count(terms, summary)
        return terms

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        """Declare the sums of `estimate`."""
        return [
            rounds.products_release(n_inputs),
            checks.residuals_release(n_inputs),
            *self.method.releases(n_inputs, n_versions),
            *inference.releases(n_inputs, self.is_robust),
        ]


class RegressionFit(NamedTuple):
    """A finished fit on all the rows."""

    specification: Specification
    family: Family
    products: Floats  # the mean of X'X
    optimum: Optimum
    information: Information  # at the optimum
    inference: Inference

    @property
    def terms(self) -> Terms:
        return self.family.terms

    @property
    def n_parameters(self) -> int:
        return len(self.optimum.basis) + self.family.site_intercepts

    @property
    def is_imputed(self) -> bool:
        return len(self.optimum.points) > 1

    @property
    def has_likelihood(self) -> bool:
        """Whether its loss is a log-likelihood, as it is not with weights or imputations."""
        return not (self.is_imputed or self.terms.schema.weights)

    def has_statistic(self, key: str) -> bool:
        """Return whether a statistic of fit, such as "aic", has its usual meaning here."""
        holding = self.specification.method.statistics
        if key == "residual_sd":
            return not self.terms.schema.weights
        return self.has_likelihood and (holding is None or key in holding)


def estimate(cohort: Cohort, specification: Specification, prepared: Prepared) -> RegressionFit:
    """Fit a regression with the other members. Raise `CannotFit` if it has no estimates."""
    method = specification.method
    family = specification.family_type(specification.terms(prepared), prepared.expanded_summary)
    family.mean_weight = prepared.mean_weight
    if not method.allows_firth:
        family.divergence_cure = ""
    if not method.cures_separation:
        checks.check_categories(family, specification.only)
    versions = [prepared.derived.added_to_rows(rows) for rows in prepared.versions]
    method.check(cohort, family, versions[0])
    datasets = [Dataset(method.likelihood(family, family.likelihood), rows) for rows in versions]

    products = rounds.mean_products(cohort, datasets, family.terms.design.size, family.size)
    basis = Basis.from_products(family.terms, products)
    family.terms = checks.drop_collinear(cohort, family, basis, datasets)
    checks.check_any_term_left(family)

    optimum = method.solve(cohort, family, basis, datasets)
    # One small site's tiny robust error would give it most of the weight in a meta-analysis.
    is_small = min(family.rows, family.events) < _ROWS_PER_TERM * len(basis.matrix)
    is_sparse = method.cures_separation or (is_small and bool(specification.only))
    information, inferred = inference.infer(
        cohort, family, optimum, specification.is_robust, is_sparse
    )
    if not method.cures_separation:
        checks.check_divergence(family, inferred.divergence, specification.only)
    if optimum.rounds_ran_out:
        raise checks.no_convergence(optimum.rounds_ran_out)
    return RegressionFit(specification, family, products, optimum, information, inferred)


def null_point(family: Family, basis: Basis) -> Floats:
    """Return the point of the intercept-only fit."""
    point = np.zeros(len(basis.matrix))
    if family.terms.has_intercept:
        point[0] = family.start / basis.matrix[0, -1]
    return point


def optimiser(
    family: Family, basis: Floats, likelihood: Likelihood, start: Floats, tol: float
) -> LBFGS:
    objective = Objective(likelihood, family.size, np.zeros((1, len(start))), basis)

    def precondition(gradient: Floats) -> Floats:
        return gradient / family.curvature  # the basis is uncorrelated, so scaling is enough

    negligible_step = min(1e5 * tol, 1e-3)  # it would change no printed digit of the errors
    return LBFGS(objective, start, precondition, tol, negligible_step)


def minimise(
    cohort: Cohort,
    family: Family,
    basis: Floats,
    datasets: Sequence[Dataset],
    start: Floats,
    tol: float,
) -> Optimum:
    """Run L-BFGS on each of the `datasets`, from `start` until the gradient is within `tol`."""
    optimisers = [optimiser(family, basis, each.likelihood, start, tol) for each in datasets]
    rows = [dataset.rows for dataset in datasets]
    limits = rounds.Limits(MAX_ROUNDS)
    if len(datasets) == 1:
        solutions = [rounds.minimise(cohort, rows[0], optimisers[0], limits)]
    else:
        solutions = rounds.minimise_together(
            cohort, rows, optimisers, limits, rounds.ROUND_SUM, "fitting each imputation"
        )
    points, histories = zip(*solutions, strict=True)
    if lost := histories[0].cut_short:  # unfinished estimates could be mistaken for results
        raise lost
    ran_out = any(history.stopped_by == rounds.ROUND_LIMIT for history in histories)
    return Optimum(basis, points, datasets, histories[0].losses[0], MAX_ROUNDS if ran_out else 0)
