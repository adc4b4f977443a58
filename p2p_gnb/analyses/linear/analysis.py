"""The steps of a regression analysis, from its rows to its table of effects.

The rows are summarised, weighted, imputed and given their derived terms, each as the keys ask. They
are then fitted (`fitting.py`), perhaps again at each site, and reported (`table.py`). The
cross-validation folds are fitted afterwards, together, and sum no matrix.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import options, pooled, rounds, weights
from p2p_gnb.analyses.contract import TABLE, Cohort
from p2p_gnb.analyses.effects import Effect, EffectsSummary
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.linear import (
    balance,
    checks,
    fitting,
    imputation,
    inference,
    keys,
    meta,
    propensity,
    table,
)
from p2p_gnb.analyses.linear.checks import CannotFit
from p2p_gnb.analyses.linear.firth import Firth, FirthWithinSites
from p2p_gnb.analyses.linear.fitting import (
    MAX_ROUNDS,
    Account,
    Method,
    Prepared,
    RegressionFit,
    Specification,
)
from p2p_gnb.analyses.linear.inference import Optimum
from p2p_gnb.analyses.linear.keys import MethodKeys
from p2p_gnb.analyses.linear.model import Basis, Family, Terms, check_design
from p2p_gnb.analyses.linear.propensity import Treatment
from p2p_gnb.analyses.linear.random_intercepts import REML, Quadrature
from p2p_gnb.analyses.linear.site_intercepts import SiteIntercepts
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Floats
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import PrivacyError
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.stats.likelihood import Design, design_size
from p2p_gnb.stats.release import Query, Release, Within, merged
from p2p_gnb.util.text import quoted

_MODEL_ERRORS = "model"
_ROBUST_ERRORS = "robust"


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
    # With `random` it may be None: the model's own errors, unless they are known to be too small.
    errors: str | None = options.choice(_MODEL_ERRORS, [_MODEL_ERRORS, _ROBUST_ERRORS])
    tested: bool = options.flag(True)
    asked: MethodKeys = field(default_factory=MethodKeys)

    @property
    @abstractmethod
    def family_type(self) -> type[Family]: ...

    @abstractmethod
    def build_model(self, family: Family, estimates: Floats) -> Predictor:
        """Return the model with these estimates, of which there is one for each design column."""

    @abstractmethod
    def conclude(
        self, cohort: Cohort, fit: RegressionFit, estimates: Floats, account: Account
    ) -> Predictor:
        """Return the final model with its statistics of fit, and add those to the `account`."""

    @property
    def offset(self) -> str | None:
        """The name of the exposure column, if any. It is an offset, and so has no coefficient."""
        return None

    # What `peers.yaml` says

    @classmethod
    def keys(cls) -> list[str]:
        own = super().keys()
        own.remove("asked")
        return [*own, *keys.COMMON]

    def with_common_keys(self, entry: Entry) -> Self:
        """Return a copy with the keys that every regression takes read from `peers.yaml`.

        Model-based errors are too small for overdispersed counts, for people with several rows and
        for weighted ones, so robust errors are the default wherever any of those is possible.
        """
        asked, schema = keys.read(entry, self.schema, self.family_type, self.offset)
        check_design(entry.element, asked.derived.outline(schema).expanded(schema))
        imputation.check_size(entry, schema, asked.derived, asked.imputations)
        is_weighted = schema.weights or asked.treatment
        needs_robust = self.family_type.is_count or entry.schema.id or is_weighted
        values: dict[str, Any] = {
            "errors": _ROBUST_ERRORS if needs_robust else _MODEL_ERRORS,
            "tested": entry.tests_effects and not asked.rules_out_testing,
        }
        if asked.random:
            values["errors"] = None
        values.update(options.read(EffectsModel, entry.fields))
        if asked.random and values["errors"] == _ROBUST_ERRORS:
            hint = "remove `errors`, or write `fixed: site` in place of `random`"
            raise entry.fields["errors"].error("a mixed model has no robust errors", hint)
        if asked.treatment and values["errors"] == _MODEL_ERRORS:
            problem = "propensity weights need robust errors: the model's would be too small"
            raise entry.fields["errors"].error(problem, "remove `errors`")
        if values["tested"] and (key := asked.rules_out_testing):
            problem = f"a model with `{key}` is not tested as a predictor"
            raise entry.fields["tested"].error(problem, "remove `tested`")
        return replace(self, schema=schema, asked=asked, **values)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        chosen = super().chosen(whole)
        if "features" in chosen:
            roles = self.offset, self.asked.treatment
            chosen["features"] = [name for name in chosen["features"] if name not in roles]
        return chosen

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        del settings["asked"]
        if self.tested:  # left out, so that results signed without the key still verify
            del settings["tested"]
        if self.schema.weights:
            settings["weights"] = self.schema.weights.name
        return settings | self.asked.plain()

    # What it declares

    @property
    def is_tested(self) -> bool:
        return self.tested

    @property
    def holds_rows(self) -> bool:
        return bool(self.asked.rules_out_testing)

    @property
    def n_inputs(self) -> int:
        """The columns of the design matrix, with those of any splines and interactions."""
        return design_size(self.asked.derived.outline(self.schema).expanded(self.schema))

    def tables(self) -> list[str]:
        names = [TABLE, table.TESTS, table.COVARIANCE]
        if self.asked.treatment:
            names.append(balance.FILE)
        if self.asked.imputations:
            names.append(imputation.FILE)
        if self.asked.meta:
            names += [meta.SITES_FILE, meta.HETEROGENEITY_FILE]
        return names

    def fit_releases(self) -> list[Release]:
        asked, schema = self.asked, self.schema
        n_versions = asked.imputations or 1
        moments = pooled.release(schema)
        reveals = ("how many rows are left out for a missing value", *moments.reveals)
        declared = [moments._replace(reveals=reveals)]
        if schema.weights:
            declared += weights.releases(schema)
        if asked.imputations:
            declared += imputation.releases(schema, asked.derived, asked.imputations)
        if asked.treatment:
            declared += self._treatment().releases(asked.derived, n_versions)
        else:
            declared += asked.derived.releases(schema)
        declared += self._specification().releases(self.n_inputs, n_versions)
        if asked.meta:
            declared.append(meta.release(asked.meta, self.n_inputs))
        return merged(declared)

    def queries(self) -> list[Query]:
        """Declare the groups of rows that the means and X'X total, for `min_count` to check.

        Linear regression also declares each category in each fold. No fold sums X'X, but its
        gradients, at enough points, would reveal that matrix.
        """
        asked, schema = self.asked, self.schema
        in_folds = Within.CATEGORIES if self.family_type.is_linear else Within.ALL_ROWS
        query = weights.with_column(pooled.query(schema, in_folds), schema)
        within = query.within | Within.PRODUCTS
        if asked.imputations:
            within |= Within.MISSING
        may_add_sites = asked.treatment and not self.family_type.has_intercept
        by_group = bool(asked.fixed or asked.random or may_add_sites)
        pairs = asked.derived.pairs(schema)
        if asked.firth and not asked.treatment:
            pairs = tuple(combinations(schema.features, 2))
        return [query._replace(within=within, pairs=pairs, by_group=by_group)]

    def _specification(self, at_one_site: bool = False) -> Specification:
        asked = self.asked
        method = SiteIntercepts() if asked.fixed and not at_one_site else Method()
        if asked.firth:
            method = Firth() if method.has_intercept else FirthWithinSites()
        elif asked.random and (self.schema.groups or not at_one_site):
            kind = REML if self.family_type.is_linear else Quadrature
            method = kind(asked.random, is_trusted=self.errors is not None)
        is_robust = self.errors == _ROBUST_ERRORS
        only = asked.meta if at_one_site else ""
        return Specification(self.family_type, self.offset, method, is_robust, only)

    def _treatment(self) -> Treatment:
        asked = self.asked
        method = SiteIntercepts() if asked.fixed else Method()
        is_stratified = not self.family_type.has_intercept
        return Treatment(
            self.schema, asked.treatment, asked.estimand, self.offset, method, is_stratified
        )

    # Fitting

    def fit(self, cohort: Cohort) -> Fit:
        account = Account()
        specification = self._specification()
        raw = self._summarised(cohort, account)
        prepared = self._prepare(cohort, specification, raw, account)
        fit = fitting.estimate(cohort, specification, prepared)

        method = specification.method
        estimates = fit.inference.estimates.copy()
        estimates[-1] += method.shared_intercept(cohort, fit.family, fit.optimum)
        method.describe(cohort, fit, account)
        if self.asked.imputations:
            imputation.describe(cohort, raw, fit, self.asked.imputations, account)
        model = self.conclude(cohort, fit, estimates, account)
        summaries = self._by_site(cohort, fit, prepared, account) if self.asked.meta else []

        results = table.EffectsTable(fit, account)
        return Fit(
            model,
            fit.family.rows,
            warnings=results.warnings(cohort.has_repeats),
            tables=results.files(),
            findings=list(results.sections(cohort, imputes=bool(self.asked.imputations))),
            effects=self._overview(fit, results.single_effects(), summaries, account),
            refit_state=(prepared._replace(versions=()), fit.terms.design, fit.products),
        )

    def _summarised(self, cohort: Cohort, account: Account) -> Prepared:
        """Return the rows with their moments, once any sampling weights have been checked."""
        schema = self.schema
        summary = pooled.summary(cohort, schema)
        rows = cohort.rows(pooled.MOMENTS_SUM)
        if not schema.weights:
            return Prepared(schema, summary, [rows])
        weighting = weights.check(cohort, schema, rows, summary.rows.sum(), weights.SAMPLING_HINT)
        account.methods.append(f"weighted by {quoted(schema.weights.name)}")
        account.notes.append(weighting.note(schema))
        return Prepared(
            schema, summary, [weights.scaled(rows, weighting.mean)], mean_weight=weighting.mean
        )

    def _prepare(
        self, cohort: Cohort, specification: Specification, raw: Prepared, account: Account
    ) -> Prepared:
        """Return the rows that the outcome's model is fitted to."""
        asked, prepared = self.asked, raw
        if asked.imputations:
            within_sites = bool(asked.fixed or asked.random or self.schema.outcomes)
            versions = imputation.impute(
                cohort, specification, raw, asked.derived, asked.imputations, within_sites
            )
            prepared = raw._replace(versions=versions)
        if asked.treatment:
            return propensity.weigh(cohort, self._treatment(), asked.derived, prepared, account)
        return prepared.with_derived(cohort, asked.derived, raw.versions[0])

    def _by_site(
        self, cohort: Cohort, fit: RegressionFit, prepared: Prepared, account: Account
    ) -> list[Effect]:
        summary = cohort.alone().total(pooled.MOMENTS_SUM, pooled.moments_statistic(self.schema))
        if self.asked.treatment:
            summary = self._treatment().outcome_summary(summary)
        elif self.asked.imputations:
            summary = imputation.own_summary(cohort.alone(), prepared, summary, self.asked.meta)
        alone = self._specification(at_one_site=True)
        return meta.by_site(cohort, fit, alone, prepared._replace(summary=summary), account)

    def _overview(
        self,
        fit: RegressionFit,
        by_feature: dict[str, list[Effect]],
        summaries: list[Effect],
        account: Account,
    ) -> EffectsSummary:
        """Return the effects to set beside other models', or a meta-analysis's `summaries`."""
        asked = self.asked
        methods = list(account.methods)
        if summaries:
            by_feature = {asked.meta: summaries}
            methods.append("meta-analysis")
        if fit.terms.expansion.knots:
            methods.append("splines")
        assert self.schema.label
        covariates = len(self.schema.features) - 1 - bool(self.offset)
        exposure = asked.treatment or asked.meta
        rows = int(fit.family.rows)
        return EffectsSummary(
            self.schema.label.name,
            fit.family.ratio,
            rows,
            by_feature,
            exposure,
            methods,
            covariates,
            is_site_adjusted=bool(account.site_adjustment or summaries),
        )

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit a model to each subset of rows in `views`, all in the same rounds, for testing.

        These models only predict, so perfect separation is allowed. None starts from the final
        estimates: where terms are collinear without the test rows, it would keep what the final fit
        had learnt from those rows.
        """
        prepared, final_design, final_products = final.refit_state
        specification = self._specification()
        method = specification.method
        families = []
        datasets = []
        optimisers = []
        for fold, view in enumerate(views):
            own = prepared._replace(summary=pooled.summary(view, self.schema))
            rows = own.derived.added_to_rows(
                weights.scaled(view.rows(rounds.FOLD_ROUND_SUM), own.mean_weight)
            )
            try:
                terms, products = _in_final_units(
                    specification.terms(own), final_design, final_products
                )
                family = self.family_type(terms, own.expanded_summary)
                method.check(view, family, rows)
            except (CannotFit, PrivacyError) as error:
                raise checks.in_a_fold(error) from None
            dataset = Dataset(method.likelihood(family, family.likelihood), rows)
            basis = Basis.from_products(terms, products)
            start = fitting.null_point(family, basis)
            start += rounds.start_offset(fold, len(start), family.size)
            families.append(family)
            datasets.append(dataset)
            optimisers.append(
                fitting.optimiser(family, basis.matrix, dataset.likelihood, start, basis.tol)
            )
        all_rows = [dataset.rows for dataset in datasets]
        solutions = rounds.minimise_folds(cohort, all_rows, optimisers, rounds.Limits(MAX_ROUNDS))

        fits = []
        for view, family, dataset, optimiser, (point, history) in zip(
            views, families, datasets, optimisers, solutions, strict=True
        ):
            assert optimiser.objective.basis is not None
            optimum = Optimum(optimiser.objective.basis, [point], [dataset])
            (coefficients,) = optimum.weights[0]
            estimates = inference.in_column_units(family, coefficients, np.zeros_like(coefficients))
            estimates[-1] += method.shared_intercept(view, family, optimum)
            model = self.build_model(family, estimates)
            fits.append(Fit(model, family.rows, converged=history.converged))
        return fits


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
