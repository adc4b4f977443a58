"""`meta`: one feature's effect at each site, and a random-effects summary of them.

Each site fits the model to its own rows, and sends that feature's estimates and standard errors in
a place of its own in the sum. Those are a site's own figures, so all must have agreed to share
them. The variance between sites, tau², is REML's, as in R's metafor.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.effects import ChiSquare, Effect
from p2p_gnb.analyses.linear import fitting
from p2p_gnb.analyses.linear.checks import CannotFit, quoted_list
from p2p_gnb.analyses.linear.fitting import Account, Prepared, RegressionFit, Specification
from p2p_gnb.analyses.linear.inference import wald_tests
from p2p_gnb.analyses.linear.model import Term
from p2p_gnb.batch import Floats
from p2p_gnb.config.settings import MAX_PEERS
from p2p_gnb.errors import FederationError
from p2p_gnb.sections import Medium, Section, percent, significant
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import WIDE_BYTES, Reals
from p2p_gnb.util.text import quoted, to_csv

SITES_FILE = "sites.csv"
HETEROGENEITY_FILE = "heterogeneity.csv"
ALL_SITES = "all sites"  # the `site` of the summary's row

_SUM = "each site's estimate"

_MAX_STEPS = 10_000


class _Summary(NamedTuple):
    """The meta-analysis of one term. An array has an entry for each site, and last the summary."""

    estimates: Floats
    std_errors: Floats  # 0 for a site that has no estimate
    p_values: Floats
    critical_values: Floats
    tau_squared: float = 0.0
    i_squared: float = 0.0
    heterogeneity: ChiSquare = ChiSquare()  # Cochran's Q


def release(feature: str, n_terms: int) -> Release:
    reveals = f"each site's own estimate for {quoted(feature)}, and its standard error"
    update = n_terms * (4 * MAX_PEERS + 9)
    return Release(
        _SUM, (reveals,), 2 * n_terms * MAX_PEERS, update=update, by_site=f"meta: {feature}"
    )


def by_site(
    cohort: Cohort, fit: RegressionFit, alone: Specification, own: Prepared, account: Account
) -> list[Effect]:
    """Add each site's effect of the feature `alone.only` to the `account`. Return the summaries.

    `fit` is that of all sites together, and `own` has this site's rows and their own summary.
    """
    terms = [term for term in fit.terms.estimated if term.feature == alone.only]
    if not terms:
        account.warnings.append(f"{quoted(alone.only)} has no estimate, so it has no meta-analysis")
        return []
    figures = np.zeros((len(terms), 2, cohort.members))
    try:
        figures[:, :, cohort.position] = _own_estimates(cohort.alone(), alone, own, terms, fit)
    except FederationError as error:
        text = f"This site has no estimate of its own: {error.message}."
        account.sections.append(
            Section("own-estimate", "At this site", text, (), Medium.BOTH, local=True)
        )
    figures = cohort.total(_SUM, Reals.given(figures, WIDE_BYTES, WIDE_BYTES))
    blank = _Summary(*np.zeros((4, cohort.members + 1)))
    summaries = cohort.agree([blank] * len(terms), lambda: [_summarise(*each) for each in figures])

    sites = [*cohort.names, ALL_SITES]
    ratio = fit.family.ratio
    table: list[Sequence[str | float | None]] = [["site", *Effect._fields]]
    heterogeneity: list[Sequence[str | float | None]] = [
        ["term", "tau_squared", "i_squared", "q", "df", "p_value"]
    ]
    overall = []
    for number, (term, summary) in enumerate(zip(terms, summaries, strict=True)):
        rows = _effects(term.name, summary, bool(ratio))
        table += [[site, *row] for site, row in zip(sites, rows, strict=True)]
        statistic, degrees, p_value = summary.heterogeneity
        between = [summary.tau_squared, summary.i_squared, statistic, int(degrees), p_value]
        heterogeneity.append([term.name, *(between if degrees else [None] * len(between))])
        named = [row._replace(term=site) for site, row in zip(sites, rows, strict=True)]
        account.sections.append(_section(number, term.name, named, summary, ratio))
        overall.append(rows[-1])
    account.tables[SITES_FILE] = to_csv(table)
    account.tables[HETEROGENEITY_FILE] = to_csv(heterogeneity)

    has_all = (figures[:, 1].min(axis=0) > 0).tolist()
    if lacking := [name for name, has in zip(cohort.names, has_all, strict=True) if not has]:
        account.warnings.append(
            f"the meta-analysis leaves out {quoted_list(lacking)}, where an effect of "
            f"{quoted(alone.only)} cannot be estimated. Such a site's own report.html says why"
        )
    return overall


def _own_estimates(
    alone: Cohort,
    specification: Specification,
    own: Prepared,
    terms: Sequence[Term],
    fit: RegressionFit,
) -> Floats:
    """Return (terms, 2): this site's estimates and standard errors, or zeros where it has none."""
    if not own.summary.rows.any():
        raise CannotFit.because("no complete rows", "there is nothing to fit here", "")
    own_fit = fitting.estimate(alone, specification, own)
    estimated = {term.name for term in own_fit.terms.estimated}
    feature = specification.only
    has_reference = _reference(own_fit, feature) == _reference(fit, feature)
    if not (has_reference and any(term.name in estimated for term in terms)):
        detail = f"the rows here have no contrast in {quoted(feature)}"
        raise CannotFit.because("nothing to compare", detail, "")
    inferred = own_fit.inference
    variances = inferred.covariance.diagonal()
    figures = np.zeros((len(terms), 2))
    for row, term in zip(figures, terms, strict=True):
        if term.name in estimated:
            row[:] = inferred.estimates[term.input], math.sqrt(max(variances[term.input], 0))
    return figures


def _reference(fit: RegressionFit, name: str) -> int:
    return next(each.reference_index for each in fit.terms.schema.features if each.name == name)


def _summarise(estimates: Floats, std_errors: Floats) -> _Summary:
    """Pool the sites that have a standard error, by inverse variance with random effects."""
    y, variances = estimates[std_errors > 0], np.square(std_errors[std_errors > 0])
    mean = error = tau_squared = i_squared = 0.0
    heterogeneity = ChiSquare()
    if len(y) > 1:
        weights = 1 / variances
        q = float(weights @ np.square(y - np.average(y, weights=weights)))
        heterogeneity = ChiSquare.from_statistic(q, len(y) - 1)
        tau_squared = _tau_squared(y, variances)
        typical = (len(y) - 1) / (weights.sum() - weights @ weights / weights.sum())
        i_squared = tau_squared / (tau_squared + typical)
    if len(y):
        weights = 1 / (variances + tau_squared)
        mean, error = float(np.average(y, weights=weights)), 1 / math.sqrt(weights.sum())
    estimates, std_errors = np.append(estimates, mean), np.append(std_errors, error)
    tests = wald_tests(estimates, std_errors, np.full(len(estimates), np.inf))
    return _Summary(estimates, std_errors, *tests, tau_squared, i_squared, heterogeneity)


def _tau_squared(y: Floats, variances: Floats) -> float:
    """Return REML's estimate of the variance between sites, by fixed-point iteration."""
    tau_squared = max(float(np.var(y, ddof=1) - variances.mean()), 0.0)
    for _ in range(_MAX_STEPS):
        weights = 1 / (variances + tau_squared)
        excess = np.square(y - np.average(y, weights=weights)) - variances
        updated = max(
            float(np.average(excess, weights=np.square(weights)) + 1 / weights.sum()), 0.0
        )
        if abs(updated - tau_squared) <= 1e-10 * (updated + variances.min()):
            break
        tau_squared = updated
    return updated


def _effects(term: str, summary: _Summary, is_log_ratio: bool) -> list[Effect]:
    rows = []
    for estimate, error, p_value, critical_value in np.array(summary[:4]).T.tolist():
        effect = Effect.from_estimate(term, estimate, error, p_value, critical_value, is_log_ratio)
        rows.append(effect if error else Effect(term))
    return rows


def _section(number: int, term: str, rows: list[Effect], summary: _Summary, ratio: str) -> Section:
    lead = (
        "Each site fitted the model to its own rows alone, so the summary is adjusted for site. "
        "It allows the true effect to differ between sites (random effects, by REML)."
    )
    text = "Fewer than two sites have an estimate, so they cannot be compared."
    if summary.heterogeneity.degrees:
        text = (
            f"Between sites: tau² {significant(summary.tau_squared)}, "
            f"I² {percent(summary.i_squared)}. Cochran's Q: {summary.heterogeneity}."
        )
    table = effects.report_table(rows, ratio)
    table = table._replace(header=["Site", *table.header[1:]])
    forest = effects.forest_plot(rows, ratio, most=len(rows))._replace(pooled=True)
    return Section(
        f"by-site-{number + 1}", f"{term} by site", lead, [table, text, forest], Medium.BOTH
    )
