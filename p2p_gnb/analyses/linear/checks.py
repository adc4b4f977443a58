"""The checks that a regression can be estimated at all, and the terms that it must drop.

Every check reads totals alone, so all members stop at the same step, with the same error.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear.model import EXACTLY_COLLINEAR, Basis, Family, Term, Terms
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.errors import FederationError, PrivacyError
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals
from p2p_gnb.util.text import counted, listed, quoted

_RESIDUALS_SUM = "residuals of collinear terms"


class CannotFit(FederationError):
    """The pooled rows give the regression no estimates, as when they are perfectly separated."""

    @classmethod
    def because(cls, reason: str, detail: str, hint: str) -> "CannotFit":
        """Make the error "reason: detail". Only `reason` is logged, so it must name no column."""
        return cls(f"{reason}: {detail}", hint, f"the regression has no result: {reason}")


def in_a_fold(error: CannotFit | PrivacyError) -> CannotFit | PrivacyError:
    """Return an error reworded for a fold's fit, when the fit on all rows succeeded."""
    hint = "the fit on all rows succeeded: to skip testing it, give the analysis `tested: false`"
    return type(error)(f"with the test rows held out, {error.message}", hint, error.logged)


def quoted_list(names: Iterable[str]) -> str:
    return listed([quoted(name) for name in names])


def _main_terms(terms: Terms, weights: Floats, share: float) -> list[Term]:
    """Return the terms whose weight is over `share` of the largest, ignoring the intercept."""
    sizes = {term: abs(weights[term.input]) for term in terms.estimated if term.feature}
    return [term for term, size in sizes.items() if size > share * max(sizes.values())]


def check_row_count(terms: Terms, summary: Summary) -> None:
    """Raise `CannotFit` unless there are more rows than terms."""
    n_terms = len(terms.estimated)
    rows = int(summary.rows.sum())
    if rows <= n_terms:
        intercept = ", with the intercept," if terms.has_intercept else ""
        raise CannotFit.because(
            "more terms than rows" if rows < n_terms else "as many terms as rows",
            f"{counted(n_terms, 'term')}{intercept} and {counted(rows, 'complete row')} to fit "
            "them on",
            "list fewer `features`, above all those with many missing values or categories",
        )


def check_categories(family: Family, only: str = "") -> None:
    """Raise `CannotFit` if a category's outcomes alone would make an estimate infinite.

    If `only` names a feature, the other features' estimates may be infinite.
    """
    schema = family.terms.schema
    problems = {}
    for index, counts in zip(schema.categorical, family.summary.categories, strict=True):
        column = schema.features[index]
        for name, class_rows in zip(column.category_names, counts.T, strict=True):
            problem = family.category_problem(class_rows) if class_rows.any() else ""
            if problem and only in ("", column.name):
                problems[f"{column.name}={name}"] = problem
    if problems:
        first_problem = next(iter(problems.values()))
        raise CannotFit.because(
            family.divergence_name,
            first_problem.format(quoted_list(problems)),
            "merge that category with another in the schema, or leave its column out of "
            f"`features` (with --ignore, if the schema is drafted for you){family.divergence_cure}",
        )


def residuals_release(n_inputs: int) -> Release:
    """Declare the sum of squared residuals that tells exact from near collinearity."""
    return Release(_RESIDUALS_SUM, ("whether any term is collinear with the others",), n_inputs)


def drop_collinear(
    cohort: Cohort, family: Family, basis: Basis, datasets: Sequence[Dataset]
) -> Terms:
    """Drop each term that is a linear combination of earlier ones, as R does.

    A term that is only nearly collinear raises `CannotFit`: it has an estimate, which dropping it
    would lose, but which cannot be computed here. X'X is too imprecise to tell the two cases apart,
    so this sums the squared residuals over the rows.
    """
    terms = family.terms
    if not basis.collinear:
        return terms
    combinations = np.array([combination for _, combination in basis.collinear])

    def site_part(_: Rows) -> Floats:
        each = [likelihood.products(rows, combinations).diagonal() for likelihood, rows in datasets]
        return np.asarray(np.mean(each, axis=0) / family.size)

    blank = np.zeros(len(combinations))
    residual_squares = cohort.total(_RESIDUALS_SUM, Reals(blank, site_part, FINE_BYTES))
    floor = terms.noise_floor(basis.mean_squares, EXACTLY_COLLINEAR)
    where = "" if terms.has_intercept else " within a site"
    dropped = dict(terms.dropped)
    for (term, combination), square in zip(basis.collinear, residual_squares, strict=True):
        involved = _main_terms(terms, combination, 1e-3)
        others = quoted_list(other.name for other in involved if other != term)
        if square > total(np.square(combination) * floor):
            raise CannotFit.because(
                "nearly collinear terms",
                f"{quoted(term.name)} is almost determined by {others or 'the intercept'}{where}",
                "leave one of those out of `features`; to fit high powers, first centre the "
                "column, as in `(year - 2010) ** 3`",
            )
        reason = f"it is collinear with {others}" if others else "it never varies"
        dropped[term] = reason + where
    return terms._replace(dropped=dropped)


def check_any_term_left(family: Family) -> None:
    """Raise `CannotFit` if every term was dropped. That can happen only without an intercept."""
    terms = family.terms
    if not terms.estimated:
        features = quoted_list(feature.name for feature in terms.schema.features)
        raise CannotFit.because(
            "no term to estimate",
            f"at each site, {family.compared} never differ in {features}",
            "list other `features`: each site has its own baseline, which adjusts for what is "
            "constant there",
        )


def check_clusters(clusters: int) -> None:
    if clusters == 1:
        hint = "choose an `id` that tells people apart, or remove it"
        raise CannotFit.because("a single cluster", "all the complete rows have the same id", hint)


def check_divergence(family: Family, divergence: Floats, only: str = "") -> None:
    """Raise `CannotFit` if the estimates, or `only` those of one feature, are infinite."""
    if not divergence.any():
        return
    terms = _main_terms(family.terms, divergence, 0.05)
    if only and all(term.feature != only for term in terms):
        return
    label = family.terms.schema.label
    cause = family.divergence_cause.format(quoted(label.name if label else ""))
    raise CannotFit.because(
        family.divergence_name,
        f"{cause} by {quoted_list(term.name for term in terms)}, so the estimates grow without "
        "bound",
        "leave out or merge those terms; look for a feature that is derived from the outcome, "
        "and use `p2p-gnb check` to look for a value that is millions of times the others"
        + family.divergence_cure,
    )


def no_convergence(rounds: int) -> CannotFit:
    return CannotFit.because(
        "no convergence",
        f"the estimates were still moving after {counted(rounds, 'round')}",
        "look for extreme values with `p2p-gnb check`, or list fewer `features`",
    )
