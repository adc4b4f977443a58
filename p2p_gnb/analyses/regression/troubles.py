"""What leaves a regression without estimates. All is found in the totals, so members stop alike."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from p2p_gnb.analyses.regression.families import Family
from p2p_gnb.analyses.regression.terms import Term, Terms, varying
from p2p_gnb.analyses.rounds import History
from p2p_gnb.batch import Floats
from p2p_gnb.errors import FederationError
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted, listed, quoted

_PENALISE = "`kind: logistic` still predicts, since it has a penalty"


class Trouble(FederationError):
    @classmethod
    def of(cls, what: str, detail: str, hint: str) -> "Trouble":
        """The log gets only `what`, which names no column."""
        return cls(f"{what}: {detail}", hint, f"the regression has no result: {what}")

    def in_a_fold(self) -> "Trouble":
        hint = (
            "the table is sound, but it cannot be cross-validated: set `evaluation: {holdout: 0}`"
        )
        return Trouble(f"without one of the folds, {self.message}", hint, self.logged)


def _named(names: Iterable[str]) -> str:
    return listed([*map(quoted, names)])


def _rows(summary: Summary) -> str:
    return counted(int(summary.rows.sum()), "complete row")


def of_rows(terms: Terms, summary: Summary) -> None:
    """What no choice of terms could get round."""
    schema, count = terms.schema, len(terms.used)
    assert schema.label
    if summary.rows.sum() <= count:
        raise Trouble.of(
            "more terms than rows" if summary.rows.sum() < count else "as many terms as rows",
            f"{counted(count, 'term')}, with the intercept, and {_rows(summary)} to fit them on",
            "list fewer `features`, above all those with many gaps or categories",
        )
    numbers = (column.name for column in schema.columns if not column.categories)
    steady = {name for name, varies in zip(numbers, varying(summary), strict=True) if not varies}
    has_rates = terms.exposure and terms.exposure not in steady and summary.overall_mean[-1]
    if not summary.rows.all() or (schema.label.name in steady and not has_rates):
        detail = f"{quoted(schema.label.name)} is the same in all {_rows(summary)}"
        raise Trouble.of("a constant outcome", detail, "check its coding, `where` and `features`")


def of_terms(schema: Schema, terms: Terms, summary: Summary, excused: Collection[str]) -> None:
    """`min_count` may have emptied the `excused` columns, whose idle terms are then left blank."""
    constant = [term.name for term in terms.idle if term.name == term.feature]
    constant += [feature.name for feature in schema.features if len(feature.categories) == 1]
    if constant := [name for name in constant if name not in excused]:
        detail = f"{_named(constant)} never {'vary' if constant[1:] else 'varies'} in the"
        hint = "leave that out of the analysis's `features`"
        raise Trouble.of("a constant term", f"{detail} {_rows(summary)}", hint)
    empty, one_sided = list[str](), list[str]()
    for place, counts in zip(schema.categorical, summary.categories, strict=True):
        column = schema.features[place]
        names = np.array([f"{column.name}={name}" for name in column.category_names], object)
        empty += [] if column.name in excused else [*names[~counts.any(axis=0)]]
        one_sided += [*names[counts.any(axis=0) & ~counts.all(axis=0)]]
    if empty:
        raise Trouble.of(
            "an empty category",
            f"none of the {_rows(summary)} has {_named(empty)}",
            "in the schema, merge it with another, or move it from `categories` to `missing`",
        )
    if one_sided:
        raise Trouble.of(
            "separation",
            f"all the rows with {_named(one_sided)} have one outcome, so an odds ratio would be 0 "
            "or infinite",
            f"merge that category with another, or leave its feature out; {_PENALISE}",
        )


def of_collinearity(terms: Terms, aliases: Sequence[tuple[Term, Floats]]) -> None:
    def detail(term: Term, combination: Floats) -> str:
        others = _named(name for name in _chief(terms, combination, 1e-3) if name != term.name)
        return f"{quoted(term.name)} follows from {others or 'the intercept'}"

    if aliases:
        more = f"; and {len(aliases) - 3} more likewise" if aliases[3:] else ""
        raise Trouble.of(
            "collinear terms",
            "; ".join(detail(*alias) for alias in aliases[:3]) + more,
            "leave one of those out of `features`; to fit high powers, first centre the number, "
            "as in `(year - 2010) ** 3`",
        )


def of_clusters(clusters: int) -> None:
    if clusters == 1:
        hint = "choose an `id` that tells people apart, or remove it"
        raise Trouble.of("a single cluster", "all the complete rows have one id", hint)


def of_ending(terms: Terms, family: Family, runaway: Floats, history: History) -> None:
    if runaway.any():
        raise Trouble.of(
            "separation",
            f"some rows' {family.outcome} is predicted perfectly by "
            f"{_named(_chief(terms, runaway, 0.05))}, so the estimates grow without end",
            "leave out or merge those terms, and look for a feature that follows from the outcome",
        )
    if not history.converged:
        raise Trouble.of(
            "no convergence",
            f"the estimates were still moving after {counted(history.rounds, 'round')}",
            "look for extreme values with `p2p-gnb check`, or list fewer `features`",
        )


def _chief(terms: Terms, weights: Floats, share: float) -> list[str]:
    """Name the terms that have at least a `share` of the largest weight. The intercept is none."""
    sizes = {term.name: abs(weights[term.place]) for term in terms.used[1:]}
    return [name for name, size in sizes.items() if size > share * max(sizes.values())]
