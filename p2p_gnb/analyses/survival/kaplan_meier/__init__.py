"""Kaplan-Meier curves by group, from counts between agreed times."""

from dataclasses import dataclass
from typing import Any, Self

from p2p_gnb.analyses.contract import Analysis, Cohort
from p2p_gnb.analyses.entry import EVERYONE, Entry, refuse_circular
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.kaplan_meier import counts, grid
from p2p_gnb.analyses.survival.kaplan_meier.curves import Curve
from p2p_gnb.analyses.survival.kaplan_meier.result import Curves
from p2p_gnb.errors import FederationError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Release
from p2p_gnb.text import counted, quoted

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

    def run(self, cohort: Cohort) -> Curves:
        schema, agreed = self.schema, grid.times_of(self.times)
        ends, events, censored, is_delayed = counts.total(cohort, schema, agreed)
        if not events.any():
            problem, hint = outcome.no_events(schema, int(censored.sum()))
            message = f"no events: up to the last time, {problem}"
            raise FederationError(message, f"{hint}; or use later `times`", "there are no events")
        curves = {EVERYONE: Curve.of(events.sum(axis=0), censored.sum(axis=0))}
        for by in schema.features:
            curves |= zip(by.category_names, map(Curve.of, events, censored), strict=True)
        if len(ends) < len(agreed):
            cohort.warn(
                f"for min_count {cohort.least}, the {len(agreed):,} intervals were merged into "
                f"{len(ends):,}, which makes medians later and the log-rank test weaker"
            )
        cohort.tell(Topic.MODEL, f"estimated {counted(len(curves), 'curve')}")
        return Curves(schema, [agreed[end] for end in ends], curves, cohort.left_out, is_delayed)
