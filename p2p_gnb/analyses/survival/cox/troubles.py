"""What leaves a Cox model without estimates, beyond what would any regression."""

from collections.abc import Sequence

from p2p_gnb.analyses.linear import troubles
from p2p_gnb.analyses.linear.terms import Term, Terms
from p2p_gnb.analyses.linear.troubles import Trouble, chief, named
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.batch import Floats
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.summary import Summary

_RUNS_OFF = "an estimate runs off"


def of_events(schema: Schema, summary: Summary) -> None:
    if not summary.rows[schema.event]:
        raise Trouble.of("no events", *outcome.no_events(schema, int(summary.rows.sum())))


def of_categories(schema: Schema, summary: Summary) -> None:
    each = troubles.categories(schema, summary)
    if spared := [name for _, name, rows in each if rows.any() and not rows[schema.event]]:
        raise Trouble.of(
            _RUNS_OFF,
            f"no row with {named(spared)} has the event, so a hazard ratio would be 0 or infinite",
            "merge that category with another, or leave its feature out",
        )


def of_aliases(terms: Terms, aliases: Sequence[tuple[Term, Floats]]) -> None:
    if absorbed := [term.name for term, line in aliases if chief(terms, line, 1e-3) == [term.name]]:
        raise Trouble.of(
            "a term that is constant within sites",
            f"those at risk of any one event never differ in {named(absorbed)}",
            "leave that out of `features`: each site has its own baseline, which adjusts for it",
        )
    troubles.of_collinearity(terms, aliases, " within each site")


def of_runaway(terms: Terms, runaway: Floats, is_extreme: bool) -> None:
    if not runaway.any():
        return
    names = named(chief(terms, runaway, 0.05))
    detail = f"some events are predicted perfectly by {names}, so an estimate would be infinite"
    if is_extreme:
        detail = f"some row's relative hazard passes e^250 by {names}, which has an extreme value "
        detail += "or else predicts the events perfectly"
    raise Trouble.of(
        _RUNS_OFF,
        detail,
        "leave out or merge those terms; look for an extreme value with `p2p-gnb check`, and for a "
        "feature that follows from the outcome",
    )
