"""The steps of fitting a regression, and its table of effects in the report.

A fit sums over the sites, in order: the means and variances, the cross-products X'X, the loss and
gradient in each round, and the information matrix at the estimate. Each total is checked before the
next is sent. The cross-validation folds are then fitted together, and sum no matrix.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses import effects, options, pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.effects import INTERCEPT, MAX_PLOTTED, Effect, EffectsSummary
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.linear import inference
from p2p_gnb.analyses.linear.inference import CannotFit, Inference, Information
from p2p_gnb.analyses.linear.model import Basis, Family, Terms
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.sections import Content, Medium, Section
from p2p_gnb.stats.likelihood import Design, design_size
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.optimisers import LBFGS, Objective
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.stats.small_counts import EMPTY_CATEGORY_NOTE
from p2p_gnb.util.text import counted, listed, quoted

MAX_ROUNDS = 2000

_MODEL_ERRORS = "model"
_ROBUST_ERRORS = "robust"

# Below these, the table comes with a warning.
_MIN_EVENTS_PER_TERM = 5
_MIN_CLUSTERS = 30
_MIN_CATEGORY_ROWS = 10  # for robust errors


@dataclass(frozen=True)
class EffectsModel(Learner):
    """An analysis that fits an unpenalised regression and reports a table of effects.

    The table and the saved model use every complete row, even those that `evaluation` holds out.
    The test metrics come from separate fits that omit the test rows. A subclass gives
    `family_type`, `build_model` and `conclude`.
    """

    infers = True
    writes_table = True
    unconverged_warning = (
        "some terms separated the training rows or one value is extreme, so a few predictions are "
        "extreme too. That hurts the test metrics but not the table of estimates: use fewer folds, "
        "or merge categories"
    )

    _: KW_ONLY
    errors: str = options.choice(_MODEL_ERRORS, [_MODEL_ERRORS, _ROBUST_ERRORS])
    tested: bool = options.flag(True)

    @property
    @abstractmethod
    def family_type(self) -> type[Family]: ...

    @abstractmethod
    def build_model(self, family: Family, estimates: Floats) -> Predictor:
        """Return the model with these estimates, of which there is one for each design column."""

    @abstractmethod
    def conclude(self, cohort: Cohort, fit: "RegressionFit") -> tuple[Predictor, list[Section]]:
        """Return the final model, with its statistics of fit, and the sections that report it."""

    @property
    def offset(self) -> str | None:
        """The name of the exposure column, if any. It is an offset, and so has no coefficient."""
        return None

    @property
    def is_tested(self) -> bool:
        return self.tested

    def with_common_keys(self, entry: Entry, may_be_overdispersed: bool = False) -> Self:
        """Return a copy with the `errors` and `tested` options read from `peers.yaml`.

        Model-based errors are too small for overdispersed counts, and for people with several
        rows, so robust errors are the default wherever either is possible.
        """
        errors = _ROBUST_ERRORS if may_be_overdispersed or entry.schema.id else _MODEL_ERRORS
        values: dict[str, Any] = {"errors": errors, "tested": entry.tests_effects}
        values.update(options.read(EffectsModel, entry.fields))
        return replace(self, **values)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.tested:  # left out, so that results signed without the key still verify
            del settings["tested"]
        return settings

    def fit_releases(self) -> list[Release]:
        n_inputs = design_size(self.schema)
        moments = pooled.release(self.schema)
        reveals = ("how many rows are left out for a missing value", *moments.reveals)
        return [
            moments._replace(reveals=reveals),
            rounds.products_release(n_inputs),
            inference.residuals_release(n_inputs),
            *rounds.releases(n_inputs, MAX_ROUNDS),
            *inference.releases(n_inputs, self.errors == _ROBUST_ERRORS),
        ]

    def queries(self) -> list[Query]:
        """Declare the groups of rows that the means and X'X total, for `min_count` to check.

        Linear regression also declares each category in each fold. No fold sums X'X, but its
        gradients, at enough points, would reveal that matrix.
        """
        in_folds = Within.CATEGORIES if self.family_type.is_linear else Within.ALL_ROWS
        moments = pooled.query(self.schema, in_folds)
        return [moments._replace(within=moments.within | Within.PRODUCTS)]

    def fit(self, cohort: Cohort) -> Fit:
        summary = pooled.summary(cohort, self.schema)
        family = self.family_type(self._terms(summary), summary)
        inference.check_categories(family)

        design = family.terms.design
        products = rounds.mean_products(cohort, family.likelihood, design.size, family.size)
        basis = Basis.from_products(family.terms, products)
        family.terms = inference.drop_collinear(cohort, family, basis)
        inference.check_any_term_left(family.terms)

        optimiser = _optimiser(family, basis, np.zeros(len(basis.matrix)))
        point, history = rounds.minimise(cohort, optimiser, rounds.Limits(MAX_ROUNDS))
        if history.cut_short:  # unfinished estimates could be mistaken for results
            raise history.cut_short

        is_robust = self.errors == _ROBUST_ERRORS
        information, inferred = inference.infer(cohort, family, basis.matrix, point, is_robust)
        inference.check_convergence(family, inferred.divergence, history)

        result = RegressionFit(
            family,
            basis.matrix,
            point,
            information,
            inferred,
            null_loss=history.losses[0],  # the rounds start from the intercept-only fit
            is_robust=is_robust,
            is_guarded=cohort.least > 1,
        )
        model, findings = self.conclude(cohort, result)
        return Fit(
            model,
            family.rows,
            warnings=result.warnings(cohort.has_repeats),
            table=effects.csv_file(result.effects),
            findings=findings,
            effects=result.summary(),
            refit_state=(design, products),
        )

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit a model to each subset of rows in `views`, all in the same rounds, for testing.

        These models only predict, so perfect separation is allowed. None starts from the final
        estimates: where terms are collinear without the test rows, it would keep what the final fit
        had learnt from those rows.
        """
        final_design, final_products = final.refit_state
        families = []
        optimisers = []
        for fold, view in enumerate(views):
            summary = pooled.summary(view, self.schema)
            try:
                terms, products = _in_final_units(
                    self._terms(summary), final_design, final_products
                )
                family = self.family_type(terms, summary)
            except CannotFit as error:
                raise error.in_a_fold() from None
            basis = Basis.from_products(terms, products)
            start_offset = rounds.start_offset(fold, len(basis.matrix), family.size)
            families.append(family)
            optimisers.append(_optimiser(family, basis, start_offset))
        solutions = rounds.minimise_folds(cohort, views, optimisers, rounds.Limits(MAX_ROUNDS))

        fits = []
        for family, optimiser, solution in zip(families, optimisers, solutions, strict=True):
            point, history = solution
            (weights,) = optimiser.objective.weights(point)
            estimates = inference.in_column_units(family, weights, np.zeros_like(weights))
            model = self.build_model(family, estimates)
            fits.append(Fit(model, family.rows, converged=history.converged))
        return fits

    def _terms(self, summary: Summary) -> Terms:
        has_intercept = self.family_type.has_intercept
        terms = Terms.from_summary(self.schema, summary, self.offset, has_intercept)
        inference.check_row_count(terms, summary)
        return terms


def _in_final_units(terms: Terms, final: Design, final_products: Floats) -> tuple[Terms, Floats]:
    """Give a fold's terms the centres and scales of the fit on all rows, to reuse that fit's X'X.

    Return the rescaled terms and X'X. If an outlier among the fold's test rows inflated a column's
    scale in the `final` design, that column keeps the fold's own centre and scale. X'X then says
    nothing useful about the column, so it is treated as uncorrelated with the rest.
    """
    design = terms.design
    had_outlier = final.scale > 16 * design.scale
    mean = np.where(had_outlier, design.mean, final.mean)
    scale = np.where(had_outlier, design.scale, final.scale)
    inputs = design.starts[design.schema.numeric][had_outlier]
    products = final_products.copy()
    products[inputs] = 0
    products[:, inputs] = 0
    products[inputs, inputs] = 1
    return terms._replace(design=design._replace(mean=mean, scale=scale)), products


def _optimiser(family: Family, basis: Basis, start_offset: Floats) -> LBFGS:
    """Return an L-BFGS optimiser that starts at the intercept-only fit plus `start_offset`."""
    start = start_offset.copy()
    start[:1] += family.start
    no_penalty = np.zeros((1, len(start)))
    objective = Objective(family.likelihood, family.size, no_penalty, basis.matrix)

    def precondition(gradient: Floats) -> Floats:
        return gradient / family.curvature  # the basis is uncorrelated, so scaling is enough

    negligible_step = 1e5 * basis.tol  # it would change no printed digit of the errors
    return LBFGS(objective, start, precondition, basis.tol, negligible_step)


class RegressionFit(NamedTuple):
    """A finished fit on all the rows, which gives the table of effects, its plot and warnings."""

    family: Family
    basis: Floats  # (combinations, inputs)
    point: Floats  # where the rounds ended, in the basis
    information: Information  # at that point
    inference: Inference
    null_loss: float  # the mean loss of a model with no features
    is_robust: bool
    is_guarded: bool

    @property
    def terms(self) -> Terms:
        return self.family.terms

    @property
    def clusters(self) -> int:
        return int(self.inference.clusters)

    @property
    def effects(self) -> list[Effect]:
        """The rows of the table of estimates. A term that was dropped has only its name."""
        inferred = self.inference
        rows = []
        for term in self.terms.all:
            if term in self.terms.dropped:
                rows.append(Effect(term.name))
                continue
            effect = Effect.from_estimate(
                term.name,
                estimate=float(inferred.estimates[term.input]),
                std_error=float(inferred.std_errors[term.input]),
                p_value=float(inferred.p_values[term.input]),
                critical_value=inferred.critical_value,
                is_log_ratio=bool(self.family.ratio),
            )
            rows.append(effect)
        return rows

    def summary(self) -> EffectsSummary:
        by_feature: dict[str, list[Effect]] = {}
        for term, effect in zip(self.terms.all, self.effects, strict=True):
            if term.feature:
                by_feature.setdefault(term.feature, []).append(effect)
        label = self.terms.schema.label
        assert label
        methods = [] if self.family.has_intercept else ["adjusted for site"]
        return EffectsSummary(
            label.name,
            self.family.ratio,
            int(self.family.rows),
            by_feature,
            "",
            methods,
            len(by_feature) - 1,
        )

    def warnings(self, has_repeats: bool) -> Iterator[str]:
        """Yield reasons to distrust the estimates. `has_repeats`: someone has several rows."""
        n_terms = len(self.terms.estimated)
        n_slopes = len([term for term in self.terms.estimated if term.feature])
        events = self.family.events
        if dropped := self._dropped_with_reasons():
            yield f"the table has no estimate for {listed(dropped)}"
        if events < _MIN_EVENTS_PER_TERM * n_slopes:
            yield (
                f"the events are only {events:,.0f} for {counted(n_slopes, 'term')}: with fewer "
                f"than {_MIN_EVENTS_PER_TERM} events for each term, estimated ratios tend to be "
                "too far from 1, and their intervals are unreliable"
            )
        if has_repeats and not self.is_robust:
            yield (
                "the standard errors treat each row as a different person, though the schema has "
                "an `id`: if people have several rows, set `errors: robust`"
            )
        if 0 < self.clusters < max(_MIN_CLUSTERS, n_terms + 1):
            yield (
                f"the standard errors rest on only {counted(self.clusters, 'cluster')}, for "
                f"{counted(n_terms, 'term')}, so they are likely to be too small"
            )
        category_rows = self.terms.category_rows.items()
        small = [quoted(name) for name, rows in category_rows if 0 < rows < _MIN_CATEGORY_ROWS]
        if small and self.is_robust:
            yield (
                f"fewer than {_MIN_CATEGORY_ROWS} rows have {listed(small)}, so robust standard "
                "errors are too small for any comparison with such a category"
            )
        yield from self.family.warnings(self.inference.loss, n_terms, self.is_robust)

    def sections(self, fit_text: str, incomplete_rows: str) -> Iterator[Section]:
        """Yield the report's table of estimates and its forest plot.

        `fit_text` states the statistics of fit. `incomplete_rows` is the number of rows left out
        for a missing value, as it may be shown, such as "12" or "<3".
        """
        rows = self.effects
        ratio = self.family.ratio
        complete_rows = counted(int(self.family.rows), "complete row")
        lead = f"{self.family.subject}, fitted on {complete_rows}. "
        lead += f"Rows left out for a missing value in the outcome or a feature: {incomplete_rows}."
        notes = " ".join([fit_text, *self._notes()])
        content: list[Content] = [effects.report_table(rows, ratio), notes]
        yield Section("estimates", "Estimates", lead, content, Medium.BOTH)

        if plotted := [row for row in rows if row.estimate is not None and row.term != INTERCEPT]:
            lead = "Each is for one unit of a numeric feature, or for a category against its "
            lead += "reference, with the other terms held equal. A line is a 95% interval."
            if len(plotted) > MAX_PLOTTED:
                lead += f" These are the first {MAX_PLOTTED} terms."
            title = f"{ratio}s" if ratio else "Effects"
            yield Section("forest", title, lead, [effects.forest_plot(plotted, ratio)])

    def _dropped_with_reasons(self) -> list[str]:
        reasons = {term.name: reason for term, reason in self.terms.dropped.items()}
        for feature in self.terms.schema.features:
            if len(feature.categories) == 1:
                reasons[feature.name] = "it has only one category"
        return [f"{quoted(name)} ({reason})" for name, reason in reasons.items()]

    def _notes(self) -> Iterator[str]:
        if dropped := self._dropped_with_reasons():
            yield f"Dropped from the model: {listed(dropped, len(dropped))}."
        if self.is_guarded and self.terms.unseen_categories:
            yield EMPTY_CATEGORY_NOTE
        columns = [column for column in self.terms.schema.features if column.categories]
        if references := [f"{c.name}={c.category_names[c.reference_index]}" for c in columns]:
            yield f"Reference categories: {listed(references, len(references))}."
        if self.clusters:
            errors = f"robust, clustered by id ({counted(self.clusters, 'cluster')})"
        elif self.is_robust:
            errors = f"robust ({self.family.robust_errors_name})"
        else:
            errors = "model-based"
        degrees = self.family.degrees_of_freedom(len(self.basis), self.clusters)
        distribution = "the normal distribution"
        if not math.isinf(degrees):
            distribution = f"t with {degrees:,.0f} degrees of freedom"
        yield f"Standard errors are {errors}."
        yield f"Intervals and p-values are Wald's, from {distribution}."
