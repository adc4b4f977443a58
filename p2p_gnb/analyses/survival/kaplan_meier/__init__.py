"""Kaplan-Meier curves by group, from counts between agreed times."""

from dataclasses import dataclass
from typing import Any, Self

from p2p_gnb.analyses.contract import Analysis, Cohort
from p2p_gnb.analyses.entry import Entry, refuse_circular
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.kaplan_meier import counts, grid
from p2p_gnb.analyses.survival.kaplan_meier.curves import Curves
from p2p_gnb.analyses.survival.kaplan_meier.result import Survival
from p2p_gnb.errors import FederationError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Release
from p2p_gnb.text import quoted

MAX_CELLS = 200_000  # times, for each group


@dataclass(frozen=True)
class KaplanMeier(Analysis):
    """Its one feature, if it has any, is `by`."""

    kind, title = "kaplan-meier", "Kaplan-Meier curves"
    tabulates, only_counts = True, True

    time: str
    event: str
    times: grid.Stated
    by: str | None = None

    @classmethod
    def keys(cls) -> list[str]:
        return ["time", "event", "times", "by"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        (time, event), by = outcome.read(entry), entry.grouping() if "by" in entry.fields else None
        if "times" not in entry.fields:
            raise entry.element.error(
                "this analysis has no `times`", f"agree on some, {grid.FORMS}"
            )
        stated, features = grid.read(entry.fields["times"]), (by,) if by else ()
        if by == event:
            raise entry.fields["by"].error("`by` cannot be the event", "choose another column")
        refuse_circular(features, time, event)
        if by and (cells := len(by.categories) * len(grid.times_of(stated))) > MAX_CELLS:
            problem = f"times for each group come to {cells:,}, and the limit is {MAX_CELLS:,}"
            raise entry.fields["times"].error(problem, "use a coarser grid, or fewer groups")
        schema = outcome.with_rules(Schema(event, features, entry.schema.missing, (time,)))
        return cls(schema, time.name, event.name, stated, by.name if by else None)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        return {}

    def releases(self) -> list[Release]:
        of_groups = f" and each group of {quoted(self.by)}" if self.by else ""
        return counts.releases(self.schema, len(grid.times_of(self.times)), of_groups)

    def run(self, cohort: Cohort) -> Survival:
        schema, agreed = self.schema, grid.times_of(self.times)
        found, merged = counts.total(cohort, schema, agreed)
        if not found.events.any():
            problem, hint = outcome.no_events(schema, int(found.censored.sum()))
            message = f"no events: up to the last time, {problem}"
            raise FederationError(message, f"{hint}; or use later `times`", "there are no events")
        if len(merged.ends) < len(agreed):
            cohort.warn(
                f"for min_count {cohort.least}, the {len(agreed):,} intervals were merged into "
                f"{len(merged.ends):,}, which raises the curves where people are censored; the "
                f"medians and any log-rank test use {len(found.ends):,}"
            )
        cohort.tell(Topic.MODEL, "estimated the curves")
        groups = schema.features[0].category_names if self.by else []
        is_delayed = (found.at(merged.ends).censored != merged.censored).any()
        finest, shown = (Curves.of(each, agreed, groups) for each in (found, merged))
        return Survival(schema, shown, finest, cohort.left_out, bool(is_delayed))
