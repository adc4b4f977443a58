"""Kaplan-Meier curves by group, from counts between agreed times."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from p2p_gnb.analyses.contract import Analysis, Cohort
from p2p_gnb.analyses.entry import EVERYONE, Entry
from p2p_gnb.analyses.outcomes import TIME_TO_EVENT, time_to_event
from p2p_gnb.analyses.survival.kaplan_meier import counts, grid, merging
from p2p_gnb.analyses.survival.kaplan_meier.counts import Counts
from p2p_gnb.analyses.survival.kaplan_meier.curves import Curves
from p2p_gnb.analyses.survival.kaplan_meier.result import Survival
from p2p_gnb.errors import FederationError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Release
from p2p_gnb.text import quoted

MAX_CELLS = 200_000  # times, for each group

_SHOWS = (
    "A survival curve's counts are as fine as its `times`, and can show when one person had the "
    "event.",
    "A survival curve is published with no thin interval. But the members first learn its counts "
    "in each half of any stretch that is not thin, and how many of them find each thin. That can "
    "show when one person had the event: to the day, where many others left then. Any reader may "
    "learn as much from a median, or from two curves of the same rows whose intervals nearly "
    "agree.",
)


@dataclass(frozen=True)
class KaplanMeier(Analysis):
    """Its one feature, if it has any, is `by`."""

    kind, title = "kaplan-meier", "Kaplan-Meier curves"
    tabulates, only_counts = True, True
    writes_table = True

    time: str
    event: str
    times: grid.Stated
    by: str | None = None

    @classmethod
    def keys(cls) -> list[str]:
        return ["time", "event", "times", "by"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        schema = TIME_TO_EVENT.read(entry)
        by = entry.grouping() if "by" in entry.fields else None
        if "times" not in entry.fields:
            hint = f"agree on some, {grid.FORMS}"
            raise entry.element.error("this analysis has no `times`", hint)
        stated, features = grid.read(entry.fields["times"]), (by,) if by else ()
        schema = time_to_event.with_rules(schema._replace(features=features))
        TIME_TO_EVENT.refuse_circular(entry, schema)
        if by and (cells := len(by.categories) * len(grid.times_of(stated))) > MAX_CELLS:
            problem = f"times for each group come to {cells:,}, and the limit is {MAX_CELLS:,}"
            raise entry.fields["times"].error(problem, "use a coarser grid, or fewer groups")
        event, (time,) = schema.label, schema.outcomes
        assert event
        # Needs in another order make it another label than a Cox model's of the same columns, so
        # that what min_count does for that model's folds leaves the curves alone.
        label = event._replace(needs=(time.name, *(f.name for f in features)))
        return cls(
            schema._replace(label=label), time.name, event.name, stated, by.name if by else None
        )

    def chosen(self, whole: Schema) -> dict[str, Any]:
        return {}

    def releases(self) -> list[Release]:
        size = 2 * counts.groups_in(self.schema) * (len(grid.times_of(self.times)) + 1)
        each = "how many had it, and how many were censored, in each interval"
        each += f" and each group of {quoted(self.by)}" if self.by else ""
        events = f"how many had the event ({time_to_event.in_words(self.schema)})"
        reveals = "how many rows are left out for a gap", events, each
        return [Release(counts.NAME, reveals, size, shows=_SHOWS), *merging.releases(size)]

    def run(self, cohort: Cohort) -> Survival:
        schema, agreed, is_guarded = self.schema, grid.times_of(self.times), cohort.least > 1
        groups = schema.features[0].category_names if self.by else []
        if cohort.has_repeats:
            raise FederationError(
                "some people have several rows, and a curve would count each as another person",
                "keep one row for each `id` with `where`, or use `kind: cox`; if the id is not a "
                "person's, remove it (in a draft, --ignore)",
            )
        own = Counts.of_site(cohort, schema, agreed)
        if is_guarded:
            names = [f"group {quoted(name)}" for name in groups]
            merging.refuse_thin_groups(cohort, own, names or ["the rows"])
            own = merging.halved(cohort, own)
        found = own.total(cohort)
        if not found.events.any():
            problem, hint = time_to_event.no_events(schema, int(found.censored.sum()))
            message = f"no events: up to the last time, {problem}"
            raise FederationError(message, f"{hint}; or use later `times`", "there are no events")
        finest = shown = Curves.of(found, agreed, groups)
        merged = merging.merged(cohort, own, found) if is_guarded else found
        if changes := " and ".join(_changes(found, merged, len(agreed))):
            shown = Curves.of(merged, agreed, groups).by_estimates_of(finest, len(agreed))
            text = f"for min_count {cohort.least}, {changes}; survival comes from finer counts"
            cohort.changed(text, serious=shown.is_sparse)
        if len(left := finest.each[EVERYONE].left) > 1 and not left[0]:
            time = quoted(self.time)
            cohort.warn(
                f"nobody is followed past the first of the `times`: is {time} in their unit?"
            )
        cohort.tell(Topic.MODEL, "estimated the curves")
        return Survival(schema, shown, finest, cohort.left_out)


def _changes(found: Counts, merged: Counts, agreed: int) -> Iterator[str]:
    if len(merged.ends) < agreed:
        yield f"the {agreed:,} intervals were merged into {len(merged.ends):,}"
    if (merged.censored != found.at(merged.ends).censored).any():
        yield "a few who were censored are counted with others, so the numbers at risk are rough"
