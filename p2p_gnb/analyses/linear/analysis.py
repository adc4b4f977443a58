"""A table of effects, step by step.

A fit sums the moments, the products of the terms, rounds of losses and gradients, and last the
information at the estimate. Each total is checked before the next is sent. The folds then share
rounds of their own, and sum no matrix.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import effects, pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.linear import checks, inference
from p2p_gnb.analyses.linear.estimates import Estimates
from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.analyses.linear.terms import Basis, Terms
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.sections import Section
from p2p_gnb.stats.linear.design import Design, inputs_of
from p2p_gnb.stats.linear.optimisers import Gradients, Objective
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.stats.summary import Summary

MAX_ROUNDS = 2000
MODEL_ERRORS, ROBUST_ERRORS = "model", "robust"


@dataclass(frozen=True)
class EffectsModel(Learner):
    """Its table and its model are fitted on every complete row, whatever is held out to test on."""

    infers = True
    writes_table = True
    if_unconverged = (
        "some terms separated the training rows, or one value is far out, so a few predictions are "
        "extreme, which hurts the metrics but not the table: use fewer folds, or merge categories"
    )

    errors: str = field(default=MODEL_ERRORS, kw_only=True)
    tested: bool = field(default=True, kw_only=True)

    @property
    def is_tested(self) -> bool:
        return self.tested

    def with_common_keys(self, entry: Entry, may_be_overdispersed: bool = False) -> Self:
        """Return a copy with `errors` and `tested` as the entry gives them.

        The model's own errors are too small for overdispersed counts, and for people with several
        rows, so robust errors are the default wherever either is possible.
        """
        fields = entry.fields
        errors = ROBUST_ERRORS if may_be_overdispersed or entry.schema.id else MODEL_ERRORS
        if "errors" in fields:
            errors = fields["errors"].choice([MODEL_ERRORS, ROBUST_ERRORS])
        tested = fields["tested"].flag() if "tested" in fields else entry.tests_effects
        return replace(self, errors=errors, tested=tested)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.tested:  # left out, so that results signed without the key still verify
            del settings["tested"]
        return settings

    @property
    @abstractmethod
    def family_type(self) -> type[Family]: ...

    @property
    def offset(self) -> str | None:
        """The feature that is part of the likelihood, and so is not a term."""
        return None

    @abstractmethod
    def model_of(self, family: Family, estimates: Floats) -> Predictor:
        """Return the model that has these estimates, which are by input."""

    @abstractmethod
    def conclude(self, cohort: Cohort, found: Estimates) -> tuple[Predictor, list[Section]]:
        """Return the final model with the figures of its fit, and the sections that show it."""

    def fit_releases(self) -> list[Release]:
        inputs, first = inputs_of(self.schema), pooled.release(self.schema)
        return [
            first._replace(reveals=("how many rows are left out for a gap", *first.reveals)),
            rounds.release_of_products(inputs),
            checks.release_of_residuals(inputs),
            *rounds.releases(inputs, MAX_ROUNDS),
            *inference.releases(inputs, self.errors == ROBUST_ERRORS),
        ]

    def queries(self) -> list[Query]:
        """A linear gradient, at enough points, gives the products of the rows that it is over."""
        in_folds = Within.CATEGORIES if self.family_type.is_linear else Within.ALL_ROWS
        moments = pooled.query(self.schema, in_folds)
        return [moments._replace(within=moments.within | Within.PRODUCTS)]

    def fit(self, cohort: Cohort) -> Fit:
        summary = pooled.summary(cohort, self.schema)
        family = self.family_type(self._terms(summary), summary)
        checks.of_categories(family)

        design = family.terms.design
        products = rounds.products(cohort, family.likelihood, design.size, family.size)
        basis = Basis.of(family.terms, products)
        family.terms = checks.without_aliases(cohort, family, basis)
        checks.of_terms(family.terms)

        optimiser = _optimiser(family, basis, np.zeros(len(basis.rows)))
        point, history = rounds.minimise(cohort, optimiser, rounds.Limits(MAX_ROUNDS))
        if history.cut_short:  # half-way estimates would pass for results
            raise history.cut_short

        is_robust = self.errors == ROBUST_ERRORS
        information, inferred = inference.infer(cohort, family, basis.rows, point, is_robust)
        checks.of_estimates(family, inferred.runaway, history)

        null_loss = history.losses[0]  # the rounds start from the intercept alone
        found = Estimates(family, basis.rows, point, information, inferred, null_loss, is_robust)
        model, findings = self.conclude(cohort, found)
        fit = Fit(model, family.rows, found.warnings(cohort.has_repeats), findings=findings)
        return fit._replace(table=effects.to_table(found.effects), learnt=(design, products))

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """A model that only has to predict can put up with separation, as R's does.

        It does not start from the final estimates. Some terms may be collinear without the rows
        that test it, and it would then keep what the final fit had learnt from those rows.
        """
        design, of_all_rows = final.learnt
        families, optimisers = [], []
        for fold, view in enumerate(views):
            summary = pooled.summary(view, self.schema)
            try:
                terms, products = _in_units_of(design, of_all_rows, self._terms(summary))
                families.append(family := self.family_type(terms, summary))
            except checks.Unfit as error:
                raise error.in_a_fold() from None
            basis = Basis.of(terms, products)
            nudge = rounds.nudge(fold, len(basis.rows), family.size)
            optimisers.append(_optimiser(family, basis, nudge))
        solutions = rounds.minimise_folds(cohort, views, optimisers, rounds.Limits(MAX_ROUNDS))

        fits = []
        for family, each, (point, history) in zip(families, optimisers, solutions, strict=True):
            (weights,) = each.objective.weights(point)
            model = self.model_of(family, inference.in_own_units(family, weights, 0 * weights))
            fits.append(Fit(model, family.rows, converged=history.converged))
        return fits

    def _terms(self, summary: Summary) -> Terms:
        terms = Terms.of(self.schema, summary, self.offset, self.family_type.has_intercept)
        checks.of_rows(terms, summary)
        return terms


def _in_units_of(design: Design, products: Floats, terms: Terms) -> tuple[Terms, Floats]:
    """Return a fold's terms in the final fit's units, and the products that suit them.

    A number keeps its own units if an outlier among the rows left out had set the final fit's. The
    products then say nothing of it, so it is taken for uncorrelated with the rest.
    """
    own = terms.design
    had_outlier = design.scale > 16 * own.scale
    mean, scale = np.where(had_outlier, own[1:], design[1:])
    places, products = own.starts[own.schema.numeric][had_outlier], products.copy()
    products[places] = products[:, places] = 0
    products[places, places] = 1
    return terms._replace(design=own._replace(mean=mean, scale=scale)), products


def _optimiser(family: Family, basis: Basis, nudge: Floats) -> Gradients:
    """The combinations are uncorrelated, so all that a preconditioner need do is to scale."""
    no_penalty, start = np.zeros((1, len(nudge))), nudge.copy()
    start[:1] += family.start
    objective = Objective(family.likelihood, family.size, no_penalty, basis.rows)
    short = 1e5 * basis.tol  # a step that changes no digit of the errors that is shown
    return Gradients(objective, start, lambda slope: slope / family.curvature, basis.tol, short)
