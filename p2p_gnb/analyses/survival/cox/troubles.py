"""What leaves a Cox model without estimates, beyond what would any regression."""

from p2p_gnb.analyses.linear import troubles
from p2p_gnb.analyses.linear.terms import Terms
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
            "merge that category with another, or leave its feature out (in a draft, --ignore)",
        )


def of_terms(terms: Terms) -> None:
    if not terms.used:
        features = named(feature.name for feature in terms.schema.features)
        raise Trouble.of(
            "no term to estimate",
            f"those at risk of any one event never differ in {features}",
            "list other `features`: each site has its own baseline, which adjusts for what is "
            "constant there",
        )


def of_runaway(terms: Terms, runaway: Floats) -> None:
    if runaway.any():
        names = named(chief(terms, runaway, 0.05))
        raise Trouble.of(
            _RUNS_OFF,
            f"some events are predicted perfectly by {names}, so an estimate would be infinite",
            "leave out or merge those terms; look for a feature that follows from the outcome, and "
            "with `p2p-gnb check` for a value that is millions of times the others",
        )
