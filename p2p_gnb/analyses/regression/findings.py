"""A regression as a reader meets it: its table and plot, its fit, and what to beware of."""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.effects import MAX_PLOTTED, Effect
from p2p_gnb.analyses.regression.families import POISSON, Family
from p2p_gnb.analyses.regression.inference import Inferred, freedom
from p2p_gnb.analyses.regression.terms import Terms
from p2p_gnb.analyses.rounds import History
from p2p_gnb.sections import Content, Medium, Section, significant
from p2p_gnb.text import counted, listed, quoted

_LEAST_EVENTS = 5  # for each term
_LEAST_CLUSTERS = 30
_LEAST_FOR_ROBUST = 10  # rows of a category
_OVERDISPERSED = 2  # the deviance, over its degrees of freedom
_PERFECT = 1e-24  # of the variance: residuals that are no more than rounding

_TITLES = {
    "deviance": "Deviance",
    "null_deviance": "with the intercept alone",
    "aic": "AIC",
    "r2": "R²",
    "adjusted_r2": "adjusted R²",
    "residual_sd": "residual standard deviation",
}


class Findings(NamedTuple):
    terms: Terms
    family: Family
    inferred: Inferred
    history: History
    clusters: int
    robust: bool
    left_out: int

    @property
    def figures(self) -> dict[str, float]:
        found, null = self.inferred, self.history.losses[0]  # the rounds start at the intercept's
        return self.family.figures(found.loss, null, found.saturated, found.rank)

    @property
    def effects(self) -> list[Effect]:
        found, is_log = self.inferred, bool(self.family.ratio)
        lines = [*zip(*(each.tolist() for each in found[:3]), strict=True)]
        return [
            Effect(term.name)
            if term in self.terms.idle
            else Effect.of(term.name, lines[term.place], found.reach, is_log)
            for term in self.terms.each
        ]

    def cautions(self, has_repeats: bool) -> Iterator[str]:
        family, found, idle = self.family, self.inferred, self.terms.idle
        if idle:
            names = listed([quoted(term.name) for term in idle])
            yield f"min_count left nothing to estimate for {names}, so the table is blank there"
        if family.events < _LEAST_EVENTS * (found.rank - 1):
            yield (
                f"the events are only {family.events:,.0f} for {counted(found.rank - 1, 'term')}: "
                f"below {_LEAST_EVENTS} a term, ratios tend to be too far from 1, and their "
                "intervals unreliable"
            )
        if has_repeats and not self.robust:
            yield (
                "the errors take each row for another person, though the schema has an `id`: if "
                "people have several rows, set `errors: robust`"
            )
        if 0 < self.clusters < max(_LEAST_CLUSTERS, found.rank + 1):
            yield (
                f"the errors rest on only {counted(self.clusters, 'cluster')}, for "
                f"{counted(found.rank, 'term')}, so they are likely to be too small"
            )
        few = [quoted(name) for name, n in self.terms.people.items() if 0 < n < _LEAST_FOR_ROBUST]
        if few and self.robust:
            yield (
                f"fewer than {_LEAST_FOR_ROBUST} rows have {listed(few)}, so the robust errors of "
                "comparisons with them are too small"
            )
        if family.name == POISSON and not self.robust:
            spread = self.figures["deviance"] / (family.rows - found.rank)
            if spread > _OVERDISPERSED:
                yield (
                    f"the counts vary about {significant(spread)} times as much as a Poisson model "
                    "allows, so its errors are too small: set `errors: robust`"
                )
        if family.is_linear and found.loss < _PERFECT:
            yield "the terms fit the outcome perfectly, so errors and p-values are only rounding"

    def sections(self, held_out: int) -> Iterator[Section]:
        family, table = self.family, self.effects
        lead = f"{family.subject}, fitted on {counted(int(family.rows), 'complete row')}."
        lead += f" Rows left out for a gap in the outcome or a feature: {self.left_out:,}."
        if held_out:
            lead += (
                f" Another {held_out:,} were used only for testing: to fit on every row, give no "
                "test table, and set `evaluation: {holdout: 0}` or `folds`."
            )
        content: list[Content] = [effects.shown(table, family.ratio), " ".join(self._notes())]
        yield Section("estimates", "Estimates", lead, content, Medium.BOTH)
        if plotted := [e for e in table[1:] if e.estimate is not None]:
            lead = "Each is for one unit of a number, or for a category against its reference, "
            lead += "with the other terms held equal. A line is a 95% interval."
            lead += f" These are the first {MAX_PLOTTED} terms." * (len(plotted) > MAX_PLOTTED)
            title = f"{family.ratio}s" if family.ratio else "Effects"
            yield Section("forest", title, lead, [effects.forest(plotted, family.ratio)])

    def _notes(self) -> Iterator[str]:
        shown = significant if self.family.is_linear else "{:,.2f}".format
        yield ", ".join(f"{_TITLES[k]} {shown(v)}" for k, v in self.figures.items()) + "."
        columns = [column for column in self.terms.schema.features if column.categories]
        if references := [f"{c.name}={c.category_names[c.reference_place]}" for c in columns]:
            yield f"Reference categories: {listed(references, len(references))}."
        errors = "robust (HC0)" if self.robust else "the model's own"
        if self.clusters:
            errors = f"robust, clustered by id ({counted(self.clusters, 'cluster')})"
        degrees = freedom(self.family, self.inferred.rank, self.clusters)
        law = f"t with {degrees:,.0f} degrees of freedom" if self.family.is_linear else "the normal"
        yield f"Errors are {errors}. Intervals and p-values are Wald's, from {law}."
