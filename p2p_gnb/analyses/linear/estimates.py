"""A regression's estimates as a reader meets them: the table, the plot, and what to beware of."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.effects import INTERCEPT, MAX_PLOTTED, Effect
from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.analyses.linear.inference import Inferred, Information
from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.batch import Floats
from p2p_gnb.sections import Content, Medium, Section
from p2p_gnb.text import counted, listed, quoted

_LEAST_EVENTS = 5  # for each term
_LEAST_CLUSTERS = 30
_LEAST_FOR_ROBUST = 10  # rows of a category


class Estimates(NamedTuple):
    """A finished fit. The `information` is in the `basis`, and at the `point`."""

    family: Family
    basis: Floats
    point: Floats
    information: Information
    inferred: Inferred
    null_loss: float
    robust: bool

    @property
    def terms(self) -> Terms:
        return self.family.terms

    @property
    def clusters(self) -> int:
        return int(self.inferred.clusters)

    @property
    def effects(self) -> list[Effect]:
        found, is_log = self.inferred, bool(self.family.ratio)
        lines = np.column_stack([found.estimates, found.errors, found.p_values]).tolist()
        return [
            Effect(term.name)
            if term in self.terms.dropped
            else Effect.of(term.name, lines[term.place], found.reach, is_log)
            for term in self.terms.each
        ]

    def warnings(self, has_repeats: bool) -> Iterator[str]:
        used, events = self.terms.used, self.family.events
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
        yield from self.family.warnings(self.inferred.loss, len(used), self.robust)

    def sections(self, fit: str, left_out: str) -> Iterator[Section]:
        """`fit` has the model's own figures, in words."""
        table, ratio, rows = self.effects, self.family.ratio, int(self.family.rows)
        lead = f"{self.family.subject}, fitted on {counted(rows, 'complete row')}. "
        lead += f"Rows left out for a gap in the outcome or a feature: {left_out}."
        content: list[Content] = [effects.shown(table, ratio), " ".join([fit, *self._notes()])]
        yield Section("estimates", "Estimates", lead, content, Medium.BOTH)
        if plotted := [e for e in table if e.estimate is not None and e.term != INTERCEPT]:
            lead = "Each is for one unit of a number, or for a category against its reference, "
            lead += "with the other terms held equal. A line is a 95% interval."
            if len(plotted) > MAX_PLOTTED:
                lead += f" These are the first {MAX_PLOTTED} terms."
            title = f"{ratio}s" if ratio else "Effects"
            yield Section("forest", title, lead, [effects.forest(plotted, ratio)])

    def _dropped(self) -> list[str]:
        """Name each term or feature that has no estimate, with the reason."""
        reasons = {term.name: reason for term, reason in self.terms.dropped.items()}
        for feature in self.terms.schema.features:
            if len(feature.categories) == 1:
                reasons[feature.name] = "it has only one category"
        return [f"{quoted(name)} ({reason})" for name, reason in reasons.items()]

    def _notes(self) -> Iterable[str]:
        if dropped := self._dropped():
            yield f"Dropped from the model: {listed(dropped, len(dropped))}."
        columns = [column for column in self.terms.schema.features if column.categories]
        if references := [f"{c.name}={c.category_names[c.reference_place]}" for c in columns]:
            yield f"Reference categories: {listed(references, len(references))}."
        errors = f"robust ({self.family.robust_errors})" if self.robust else "the model's own"
        if self.clusters:
            errors = f"robust, clustered by id ({counted(self.clusters, 'cluster')})"
        degrees = self.family.degrees(len(self.basis), self.clusters)
        law = "the normal" if math.isinf(degrees) else f"t with {degrees:,.0f} degrees of freedom"
        yield f"Errors are {errors}. Intervals and p-values are Wald's, from {law}."
