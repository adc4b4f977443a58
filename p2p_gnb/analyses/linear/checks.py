"""What leaves a regression without estimates. All is found in the totals, so members stop alike."""

from collections.abc import Iterable

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.analyses.linear.terms import ALIASED, Basis, Terms
from p2p_gnb.analyses.rounds import MAX_ROUNDS, History
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.errors import FederationError
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.reals import FINE_BYTES, Reals
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted, listed, quoted

_RESIDUALS = "residuals of collinear terms"


class Unfit(FederationError):
    """The rows allow no estimates."""

    @classmethod
    def of(cls, what: str, detail: str, hint: str) -> "Unfit":
        """The log gets only `what`, which names no column."""
        return cls(f"{what}: {detail}", hint, f"the regression has no result: {what}")

    def in_a_fold(self) -> "Unfit":
        hint = (
            "the table is sound, but its model cannot be tested: give the analysis `tested: false`"
        )
        return Unfit(f"without the rows that test it, {self.message}", hint, self.logged)


def named(names: Iterable[str]) -> str:
    return listed([quoted(name) for name in names])


def chief(terms: Terms, weights: Floats, share: float) -> list[str]:
    """Name the terms that have at least a `share` of the largest weight. The intercept is none."""
    sizes = {term.name: abs(weights[term.place]) for term in terms.used if term.feature}
    return [name for name, size in sizes.items() if size > share * max(sizes.values())]


def of_rows(terms: Terms, summary: Summary) -> None:
    count, rows = len(terms.used), int(summary.rows.sum())
    if rows <= count:
        intercept = "" if all(term.feature for term in terms.used) else ", with the intercept,"
        raise Unfit.of(
            "more terms than rows" if rows < count else "as many terms as rows",
            f"{counted(count, 'term')}{intercept} and {counted(rows, 'complete row')} to fit "
            "them on",
            "list fewer `features`, above all those with many missing values or categories",
        )


def of_categories(family: Family) -> None:
    found, schema = {}, family.terms.schema
    for place, counts in zip(schema.categorical, family.summary.categories, strict=True):
        column = schema.features[place]
        for name, rows in zip(column.category_names, counts.T, strict=True):
            if rows.any() and (problem := family.one_sided(rows)):
                found[f"{column.name}={name}"] = problem
    if found:
        raise Unfit.of(
            family.unbounded,
            next(iter(found.values())).format(named(found)),
            "merge that category with another, or leave its feature out (in a draft, --ignore)",
        )


def release_of_residuals(inputs: int) -> Release:
    return Release(_RESIDUALS, ("whether any term follows from the others",), inputs)


def without_aliases(cohort: Cohort, family: Family, basis: Basis) -> Terms:
    """Drop each term that follows from earlier ones, as R does.

    A term that only nearly follows has an estimate, which would be lost by dropping it and cannot
    be computed here, so it is refused. The products cannot tell the two apart; the rows can.
    """
    terms = family.terms
    if not basis.aliases:
        return terms
    combinations = np.array([combination for _, combination in basis.aliases])

    def own(rows: Rows) -> Floats:
        return family.likelihood.products(rows, combinations).diagonal() / family.size

    left = cohort.total(_RESIDUALS, Reals(np.zeros(len(combinations)), own, FINE_BYTES))
    where = family.aliased
    least, dropped = terms.negligible(basis.sizes, ALIASED), dict(terms.dropped)
    for (term, combination), square in zip(basis.aliases, left, strict=True):
        others = named(name for name in chief(terms, combination, 1e-3) if name != term.name)
        if square > total(np.square(combination) * least):
            raise Unfit.of(
                "nearly collinear terms",
                f"{quoted(term.name)} all but follows from {others or 'the intercept'}{where}",
                "leave one of those out of `features`; to fit high powers, first centre the "
                "number, as in `(year - 2010) ** 3`",
            )
        dropped[term] = (f"it follows from {others}" if others else "it never varies") + where
    return terms._replace(dropped=dropped)


def of_terms(terms: Terms) -> None:
    """Only a model with a baseline for each site, and so no intercept, can have none left."""
    if not terms.used:
        features = named(feature.name for feature in terms.schema.features)
        raise Unfit.of(
            "no term to estimate",
            f"those at risk of any one event never differ in {features}",
            "list other `features`: each site has its own baseline, which adjusts for what is "
            "constant there",
        )


def of_clusters(clusters: int) -> None:
    if clusters == 1:
        hint = "choose an `id` that tells people apart, or remove it"
        raise Unfit.of("a single cluster", "all the complete rows have one id", hint)


def of_estimates(family: Family, runaway: Floats, history: History) -> None:
    if runaway.any():
        names, label = named(chief(family.terms, runaway, 0.05)), family.terms.schema.label
        what = family.perfect.format(quoted(label.name if label else ""))
        raise Unfit.of(
            family.unbounded,
            f"{what} by {names}, so the estimates grow without end",
            "leave out or merge those terms; look for a feature that follows from the outcome, and "
            "with `p2p-gnb check` for a value that is millions of times the others",
        )
    if history.stopped_by == MAX_ROUNDS:
        raise Unfit.of(
            "no convergence",
            f"the estimates were still moving after {counted(history.rounds, 'round')}",
            "look for extreme values with `p2p-gnb check`, or list fewer `features`",
        )
