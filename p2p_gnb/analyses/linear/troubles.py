"""What leaves a regression without estimates. All is found in the totals, so members stop alike."""

from collections.abc import Iterable, Iterator

from p2p_gnb.analyses.linear.terms import Terms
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
            "the table is sound, but its model cannot be tested: give the analysis `tested: false`"
        )
        return Trouble(f"without the rows that test it, {self.message}", hint, self.logged)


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
