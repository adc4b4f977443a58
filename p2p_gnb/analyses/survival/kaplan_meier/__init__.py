"""Kaplan-Meier curves by group, from counts in intervals of follow-up."""

from dataclasses import dataclass
from typing import Any, Self

from p2p_gnb.analyses import ordered
from p2p_gnb.analyses.contract import Analysis, Cohort
from p2p_gnb.analyses.entry import EVERYONE, Entry
from p2p_gnb.analyses.outcomes import TIME_TO_EVENT, time_to_event
from p2p_gnb.analyses.survival.kaplan_meier import counts, grid
from p2p_gnb.analyses.survival.kaplan_meier.result import Survival
from p2p_gnb.errors import FederationError, PrivacyError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.text import listed, quoted

MAX_CELLS = 200_000  # times, for each group

_SHOWS = (
    "With the guard off, a survival curve's counts show when each person left, and whether by the "
    "event."
)


@dataclass(frozen=True)
class KaplanMeier(Analysis):
    """Its one feature, if it has any, is `by`."""

    kind, title = "kaplan-meier", "Kaplan-Meier curves"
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
        return cls(schema, time.name, event.name, stated, by.name if by else None)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        return {}

    def releases(self) -> list[Release]:
        each = f" and each group of {quoted(self.by)}" if self.by else ""
        reveals = (
            "how many rows are left out for a gap",
            f"how many had the event ({time_to_event.in_words(self.schema)}), and how many were "
            f"censored, in each interval of follow-up{each}",
        )
        when = ordered.releases("how many left between some round times", counts.MOST_COUNTS)
        return [
            *when,
            Release(counts.NAME, reveals, counts.MOST_COUNTS, shows=_SHOWS),
            Release(counts.TIMES, ("their total time in those intervals",), counts.MOST_COUNTS),
        ]

    def queries(self) -> list[Query]:
        """The gate sees to the intervals, so only the groups are cells."""
        return [Query(self.schema.columns, Within.CATEGORIES)]

    def run(self, cohort: Cohort) -> Survival:
        schema = self.schema
        if cohort.has_repeats:
            raise FederationError(
                "some people have several rows, and a curve would count each as another person",
                "keep one row for each `id` with `where`, or use `kind: cox`; if the id is not a "
                "person's, remove it (in a draft, --ignore)",
            )
        groups = counts.find(cohort, schema)
        if not any(group.events.people.any() for group in groups):
            rows = sum(int(group.censored.people.sum()) for group in groups)
            problem, hint = time_to_event.no_events(schema, rows)
            raise FederationError(f"no events: {problem}", hint, "there are no events")
        times = grid.times_of(self.times)
        found = Survival.of(schema, times, groups, cohort.left_out, cohort.least)
        self._check_intervals(cohort, found)
        if times[1:] and not found.each[EVERYONE].at_risk[1]:
            time = quoted(self.time)
            cohort.warn(
                f"nobody is followed past the first of the `times`: is {time} in their unit?"
            )
        cohort.tell(Topic.MODEL, "estimated the curves")
        return found

    def _check_intervals(self, cohort: Cohort, found: Survival) -> None:
        """Warn of each group that is too coarse for a curve. If all are, refuse."""
        if not found.too_coarse:
            return
        problem = (
            f"min_count {cohort.least} leaves too few intervals of follow-up for a curve, which "
            f"needs {counts.FEWEST_FOR_A_CURVE * cohort.least} people or more, and enough of them "
            "at each stage of it"
        )
        if not self.by:
            raise PrivacyError(problem, "bring in more rows, or more sites")
        hint = (
            f"compare the groups with `kind: cox`, join small categories of {quoted(self.by)} in "
            "the schema, or leave out `by`"
        )
        if not found.groups:
            raise PrivacyError(f"in every group, {problem}", hint)
        cohort.warn(f"in {listed(list(map(quoted, found.too_coarse)))}, {problem}: {hint}")
