"""`treatment`: weighting by the propensity score, and the balance that the weights achieve.

The features model who was treated, by logistic regression. Each site turns that model into weights
for its own rows, which never leave it. The outcome is then fitted on the treatment alone. Weights
are neither stabilised nor trimmed, and the standard errors take them as known.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import own_cells, weights
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.derived_terms import DerivedTerms
from p2p_gnb.analyses.linear import balance, fitting
from p2p_gnb.analyses.linear.checks import CannotFit
from p2p_gnb.analyses.linear.fitting import Account, Method, Prepared, RegressionFit, Specification
from p2p_gnb.analyses.linear.glm import Binomial
from p2p_gnb.analyses.linear.keys import ESTIMANDS
from p2p_gnb.analyses.linear.site_intercepts import ProfileLikelihood, SiteIntercepts
from p2p_gnb.batch import Array, Batch, ChangedRows, Floats, batches_of
from p2p_gnb.config.schema import Category, Column, Schema
from p2p_gnb.errors import PrivacyError
from p2p_gnb.stats.likelihood import design_size, linear_predictors, weighted
from p2p_gnb.stats.moments import Moments, Summary
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import OfRows, Reals
from p2p_gnb.util.text import listed, quoted

_ARMS_SUM = "statistics by treatment"
_SITES_SUM = "treatment at the sites"

_MAX_LOG_ODDS = 30
_NEGLIGIBLE_WEIGHT = 1e-13
_ONE_ARM_HINT = (
    "among people who all get one treatment, no effect can be estimated: leave them out with "
    "`where`, or merge their category with another"
)
_EXTREME_HINT = (
    "write `estimand: overlap`, whose weights are at most 1; or use `where` to leave out the kind "
    "of person who nearly always gets one treatment"
)


class Treatment(NamedTuple):
    """The treatment of an analysis, which is one of the features in its `schema`.

    `exposure` names any other feature that belongs to the outcome's model and not the propensity's.
    """

    schema: Schema
    name: str
    estimand: str
    exposure: str | None
    method: Method  # fits the propensity
    is_stratified: bool  # whether the outcome's model is always adjusted for site, as Cox's is

    @property
    def place(self) -> int:
        return [feature.name for feature in self.schema.features].index(self.name)

    @property
    def column(self) -> Column:
        """The treatment with its two categories, which are 0 and 1 if it is numeric."""
        column = self.schema.features[self.place]
        return column._replace(categories=column.categories or (Category("0"), Category("1")))

    @property
    def in_outcome_model(self) -> list[int]:
        names = self.name, self.exposure
        return [i for i, feature in enumerate(self.schema.features) if feature.name in names]

    @property
    def confounders(self) -> list[int]:
        return [i for i in range(len(self.schema.features)) if i not in self.in_outcome_model]

    @property
    def propensity_schema(self) -> Schema:
        features = tuple(self.schema.features[index] for index in self.confounders)
        return Schema(self.column, features, weights=self.schema.weights)

    @property
    def outcome_schema(self) -> Schema:
        features = tuple(self.schema.features[index] for index in self.in_outcome_model)
        return self.schema._replace(features=features, weights=Column("propensity weights"))

    def outcome_summary(self, summary: Summary) -> Summary:
        """Return the part of the analysis's `summary` that is about the `outcome_schema`."""
        schema, kept = self.schema, self.in_outcome_model
        numeric = [at for at, index in enumerate(schema.numeric) if index in kept]
        numeric += range(len(schema.numeric), len(summary.overall_mean))  # any numeric outcome
        categorical = [at for at, index in enumerate(schema.categorical) if index in kept]
        return summary.only(numeric, categorical)

    def releases(self, derived: DerivedTerms, n_versions: int) -> list[Release]:
        """Declare the sums that `weigh` makes."""
        schema = self.propensity_schema
        n_inputs = design_size(derived.outline(schema).expanded(schema))
        reveals = "the same statistics for each treatment, and those of a model of who was treated"
        fits = Specification(_Treated, None, self.method).releases(n_inputs, n_versions)
        if self.is_stratified:
            test = "a test of whether the sites treat alike, and if not, that model within sites"
            fits.append(Release(_SITES_SUM, (test,), 2))
            fits += Specification(_Treated, None, SiteIntercepts()).releases(n_inputs, n_versions)
        return [
            Release(_ARMS_SUM, (reveals,), Moments(schema).size),
            *derived.releases(schema),
            *fits,
            *weights.releases(self.outcome_schema),
            *balance.releases(n_inputs),
        ]


def weigh(
    cohort: Cohort, treatment: Treatment, derived: DerivedTerms, rows: Prepared, account: Account
) -> Prepared:
    """Fit the propensity, and return the weighted rows of the outcome's model."""
    fit = _fit_propensity(cohort, treatment, derived, rows)
    versions = []
    all_weights = []
    own = []
    fitted = zip(fit.optimum.datasets, fit.optimum.weights, rows.versions, strict=True)
    for dataset, coefficients, version in fitted:
        batch = Batch.join(batches_of(dataset.rows))
        coefficients = fit.specification.method.own_weights(dataset, coefficients)
        log_odds = linear_predictors(fit.terms.design, coefficients[0], batch)
        propensities = 1 / (1 + np.exp(-np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)))
        is_treated = batch.labels == fit.terms.schema.event
        row_weights = weighted(_weights(treatment.estimand, propensities, is_treated), batch)
        likelihood = dataset.likelihood
        has_one_arm = isinstance(likelihood, ProfileLikelihood) and not likelihood.rows_that_count
        # Such a site adds nothing to the effect, so nor should it to the balance. But for `att` all
        # the other treated have a weight of 1, and subtraction would then show this site's totals.
        if has_one_arm and not (treatment.estimand == "att" and cohort.hides_site_totals):
            row_weights = np.full(batch.rows, _NEGLIGIBLE_WEIGHT)
        all_weights.append(row_weights)
        own.append(balance.own_part(fit.terms.design, batch, propensities, row_weights))
        outcome_rows = ChangedRows(version, partial(_outcome_columns, treatment.confounders))
        versions.append(Batch.join(batches_of(outcome_rows))._replace(row_weights=row_weights))

    schema = treatment.outcome_schema
    averaged = versions[0]._replace(row_weights=np.mean(all_weights, axis=0))
    hint = weights.SAMPLING_HINT if treatment.estimand == "overlap" else _EXTREME_HINT
    weighting = weights.check(cohort, schema, averaged, fit.family.rows, hint)
    _describe(treatment, fit, account)
    balance.describe(cohort, fit.family, own, account)
    return Prepared(
        schema,
        treatment.outcome_summary(rows.summary),
        [weights.scaled(version, weighting.mean) for version in versions],
        mean_weight=weighting.mean * rows.mean_weight,
    )


class _Treated(Binomial):
    """The logistic regression of who was treated, which words its errors accordingly."""

    def category_problem(self, class_rows: Floats) -> str:
        return "" if class_rows.all() else "all the rows with {} had the same treatment"


def _fit_propensity(
    cohort: Cohort, treatment: Treatment, derived: DerivedTerms, rows: Prepared
) -> RegressionFit:
    _check_numeric(treatment, rows)
    schema = treatment.propensity_schema
    relabel = partial(_labelled_by_treatment, treatment.place, treatment.confounders)
    versions = [ChangedRows(version, relabel) for version in rows.versions]
    summary = cohort.total(_ARMS_SUM, OfRows(Moments(schema), versions[0], Batch.empty(schema)))
    if not summary.rows.all():
        detail = f"{quoted(treatment.name)} is the same in all of this analysis's rows"
        raise CannotFit.because("only one treatment", detail, "check its coding, and any `where`")
    by_arm = Prepared(schema, summary, versions).with_derived(cohort, derived, versions[0])
    try:
        fit = fitting.estimate(cohort, Specification(_Treated, None, treatment.method), by_arm)
        if treatment.is_stratified and _sites_treat_differently(cohort, fit):
            fit = fitting.estimate(cohort, Specification(_Treated, None, SiteIntercepts()), by_arm)
    except CannotFit as error:
        hint = _ONE_ARM_HINT if error.message.startswith(Binomial.divergence_name) else error.hint
        problem = f"in the model of who was treated, {error.message}"
        raise CannotFit(problem, hint, error.logged) from None
    except PrivacyError:
        raise own_cells.refusal(
            "some site gave everyone the same treatment, which leaves too few sites or people to "
            "compare the treatments within sites",
            "if only sites are too few, and all accept that their totals may show, write "
            "`site_totals: shared` under `privacy`; or else merge rare categories",
        ) from None
    return fit


def _check_numeric(treatment: Treatment, rows: Prepared) -> None:
    """Raise `CannotFit` if the treatment is numeric, and has values other than 0 and 1."""
    if treatment.place not in rows.schema.numeric:
        return
    summary, place = rows.summary, rows.schema.numeric.index(treatment.place)
    is_constant = summary.overall_mean[place] in (0, 1) and not summary.overall_variance[place]
    if not (summary.is_binary[place] or is_constant):
        raise CannotFit.because(
            "an unclear treatment",
            f"{quoted(treatment.name)} has values other than 0 and 1",
            "list its two `categories` in the schema, or make them with a formula",
        )


def _sites_treat_differently(cohort: Cohort, fit: RegressionFit) -> bool:
    """Return whether the sites treat clearly more or fewer people than the `fit` predicts.

    This is a score test, at about the 1% level. If they do, the weights balance all the rows but
    not each site's, and a model that compares people within sites would be confounded.
    """
    (likelihood, rows), coefficients = fit.optimum.datasets[0], fit.optimum.weights[0]
    constant = np.eye(fit.terms.design.size)[-1:]
    excess = likelihood.loss_and_gradient(rows, coefficients)[1][0, -1]
    variance = likelihood.information(rows, coefficients, constant).item()
    own = np.array([excess * excess / variance, 1]) if variance else np.zeros(2)
    statistic, sites = cohort.total(_SITES_SUM, Reals.given(own)).tolist()
    return bool(statistic > sites + 3 * math.sqrt(2 * (sites - 1)))


def _labelled_by_treatment(treatment: int, confounders: list[int], batch: Batch) -> Batch:
    labels = np.rint(batch.values[treatment]).astype(np.int64)
    return batch._replace(values=batch.values[confounders], labels=labels)


def _outcome_columns(confounders: list[int], batch: Batch) -> Batch:
    return batch._replace(values=np.delete(batch.values, confounders, axis=0))


def _weights(estimand: str, propensities: Floats, is_treated: Array) -> Floats:
    """Return the weights that make both arms resemble the people whom the estimand is about."""
    target = {"ate": 1.0, "att": propensities, "overlap": propensities * (1 - propensities)}
    return np.asarray(target[estimand] / np.where(is_treated, propensities, 1 - propensities))


def _describe(treatment: Treatment, fit: RegressionFit, account: Account) -> None:
    schema = fit.terms.schema
    covariates = list(dict.fromkeys(term.feature for term in fit.terms.all if term.feature))
    if not fit.terms.has_intercept:
        covariates.append("the site")
    account.methods.append(f"weighted for {treatment.estimand}")
    account.notes.append(
        f"The rows are weighted for the average effect in {ESTIMANDS[treatment.estimand]} "
        f"({treatment.estimand}), by the propensity that {quoted(treatment.name)} is "
        f"{quoted(schema.class_names[schema.event])}, from {listed(covariates, len(covariates))}. "
        "The weights are not stabilised or trimmed, and count as known."
    )
    method = fit.specification.method
    if isinstance(method, SiteIntercepts) and method.sites_left_out:
        account.warnings.append(
            f"at {method.sites_left_out} of the {method.sites_with_rows} sites everyone had the "
            "same treatment, so such a site's rows, though counted, add nothing to the estimate"
        )
