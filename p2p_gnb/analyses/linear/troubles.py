"""What leaves a regression without estimates. All is found in the totals, so members stop alike."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from p2p_gnb.analyses.linear.terms import Term, Terms
from p2p_gnb.analyses.rounds import History
from p2p_gnb.batch import Floats
from p2p_gnb.errors import FederationError
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted, listed, quoted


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


def named(names: Iterable[str]) -> str:
    return listed([*map(quoted, names)])


def complete_rows(summary: Summary) -> str:
    return counted(int(summary.rows.sum()), "complete row")


def categories(schema: Schema, summary: Summary) -> Iterator[tuple[str, str, Floats]]:
    """Yield each category's feature, its name as a term, and its rows in each class."""
    for place, counts in zip(schema.categorical, summary.categories, strict=True):
        column = schema.features[place]
        for name, rows in zip(column.category_names, counts.T, strict=True):
            yield column.name, f"{column.name}={name}", rows


def of_terms(terms: Terms, summary: Summary, excused: Collection[str]) -> None:
    """`min_count` may have emptied the `excused` columns, whose idle terms are then left blank."""
    schema, rows = terms.schema, complete_rows(summary)
    constant = [term.name for term in terms.idle if term.name == term.feature]
    constant += [feature.name for feature in schema.features if len(feature.categories) == 1]
    if constant := [name for name in constant if name not in excused]:
        detail = f"{named(constant)} never {'vary' if constant[1:] else 'varies'} in the {rows}"
        raise Trouble.of("a constant term", detail, "leave that out of the analysis's `features`")
    each = categories(schema, summary)
    if empty := [name for feature, name, n in each if feature not in excused and not n.any()]:
        raise Trouble.of(
            "an empty category",
            f"none of the {rows} has {named(empty)}",
            "in the schema, merge it with another, or move it from `categories` to `missing`",
        )


def of_collinearity(terms: Terms, aliases: Sequence[tuple[Term, Floats]], where: str = "") -> None:
    def detail(term: Term, combination: Floats) -> str:
        others = named(name for name in chief(terms, combination, 1e-3) if name != term.name)
        return f"{quoted(term.name)} follows from {others or 'the intercept'}{where}"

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


def of_rounds(history: History) -> None:
    if not history.converged:
        raise Trouble.of(
            "no convergence",
            f"the estimates were still moving after {counted(history.rounds, 'round')}",
            "look for extreme values with `p2p-gnb check`, or list fewer `features`",
        )


def chief(terms: Terms, weights: Floats, share: float) -> list[str]:
    """Name the terms that have at least a `share` of the largest weight. The intercept is none."""
    sizes = {term.name: abs(weights[term.place]) for term in terms.used if term.feature}
    return [name for name, size in sizes.items() if size > share * max(sizes.values())]
