"""A regression's estimates as a reader meets them: the table, the plot, and what to beware of."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.effects import INTERCEPT, MAX_PLOTTED, Effect
from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.batch import Floats
from p2p_gnb.sections import Content, Medium, Section
from p2p_gnb.text import counted, listed, quoted

_LEAST_EVENTS = 5  # for each term
_LEAST_CLUSTERS = 30
_LEAST_FOR_ROBUST = 10  # rows of a category


class Estimates(NamedTuple):
    """`figures` are the estimates, errors and p-values, by input. An interval is `reach` errors.

    `ratio` is the title of an estimate's exponential, if that means anything.
    """

    terms: Terms
    figures: Sequence[Floats]
    reach: float
    ratio: str
    robust: bool
    clusters: int

    @property
    def effects(self) -> list[Effect]:
        lines = [*zip(*(each.tolist() for each in self.figures), strict=True)]
        return [
            Effect(term.name)
            if term in self.terms.dropped
            else Effect.of(term.name, lines[term.place], self.reach, bool(self.ratio))
            for term in self.terms.each
        ]

    def cautions(self, events: float, has_repeats: bool) -> Iterator[str]:
        used = self.terms.used
        if dropped := self._dropped():
            yield f"the table has no estimate for {listed(dropped)}"
        if events < _LEAST_EVENTS * (slopes := sum(bool(term.feature) for term in used)):
            yield (
                f"the events are only {events:,.0f} for {counted(slopes, 'term')}: "
                f"below {_LEAST_EVENTS} a term, ratios tend to be too far from 1, and their "
                "intervals unreliable"
            )
        if has_repeats and not self.robust:
            yield (
                "the errors take each row for another person, though the schema has an `id`: if "
                "people have several rows, set `errors: robust`"
            )
        if 0 < self.clusters < max(_LEAST_CLUSTERS, len(used) + 1):
            yield (
                f"the errors rest on only {counted(self.clusters, 'cluster')}, for "
                f"{counted(len(used), 'term')}, so they are likely to be too small"
            )
        few = [quoted(name) for name, n in self.terms.people.items() if 0 < n < _LEAST_FOR_ROBUST]
        if few and self.robust:
            yield (
                f"fewer than {_LEAST_FOR_ROBUST} rows have {listed(few)}, so the robust errors of "
                "comparisons with them are too small"
            )

    def sections(self, lead: str, fit: str, robust: str, law: str) -> Iterator[Section]:
        """`fit` has the model's own figures. `robust` names such errors, and `law` the tests'."""
        table, notes = self.effects, " ".join([fit, *self._notes(robust, law)])
        content: list[Content] = [effects.shown(table, self.ratio), notes]
        yield Section("estimates", "Estimates", lead, content, Medium.BOTH)
        if plotted := [e for e in table if e.estimate is not None and e.term != INTERCEPT]:
            lead = "Each is for one unit of a number, or for a category against its reference, "
            lead += "with the other terms held equal. A line is a 95% interval."
            lead += f" These are the first {MAX_PLOTTED} terms." * (len(plotted) > MAX_PLOTTED)
            title = f"{self.ratio}s" if self.ratio else "Effects"
            yield Section("forest", title, lead, [effects.forest(plotted, self.ratio)])

    def _dropped(self) -> list[str]:
        """Name each term or feature that has no estimate, with the reason."""
        reasons = {term.name: reason for term, reason in self.terms.dropped.items()}
        for feature in self.terms.schema.features:
            if len(feature.categories) == 1:
                reasons[feature.name] = "it has only one category"
        return [f"{quoted(name)} ({reason})" for name, reason in reasons.items()]

    def _notes(self, robust: str, law: str) -> Iterable[str]:
        if dropped := self._dropped():
            yield f"Dropped from the model: {listed(dropped, len(dropped))}."
        columns = [column for column in self.terms.schema.features if column.categories]
        if references := [f"{c.name}={c.category_names[c.reference_place]}" for c in columns]:
            yield f"Reference categories: {listed(references, len(references))}."
        errors = f"robust ({robust})" if self.robust else "the model's own"
        if self.clusters:
            errors = f"robust, clustered by id ({counted(self.clusters, 'cluster')})"
        yield f"Errors are {errors}. Intervals and p-values are Wald's, from {law}."


def on_which_rows(rows: float, left_out: int) -> str:
    """Follows the model's name."""
    text = f"fitted on {counted(int(rows), 'complete row')}."
    return text + f" Rows left out for a gap in the outcome or a feature: {left_out:,}."
