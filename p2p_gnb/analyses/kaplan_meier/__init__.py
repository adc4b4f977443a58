"""`kind: kaplan-meier`: survival curves by group, with medians and the log-rank test.

`intervals` counts the people and estimates the curves. This file reads the options, and turns the
curves into `table.csv` and the report, neither of which shows a count under `min_count`. The option
`times` says only where a curve is reported, and plays no part in estimating it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import pairwise, product
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses import ordered
from p2p_gnb.analyses.contract import TABLE, Analysis, Cohort, Result
from p2p_gnb.analyses.entry import ALL_GROUPS, Entry
from p2p_gnb.analyses.kaplan_meier import intervals
from p2p_gnb.analyses.kaplan_meier.intervals import Curve, FollowUp, round_times
from p2p_gnb.analyses.outcomes import TIME_TO_EVENT, time_to_event
from p2p_gnb.batch import Floats, Ints
from p2p_gnb.config.element import Element
from p2p_gnb.config.schema import MAX_MAGNITUDE, Schema
from p2p_gnb.errors import FederationError, PrivacyError
from p2p_gnb.sections import (
    MAX_SERIES,
    Axis,
    Chart,
    Charts,
    Medium,
    Section,
    Series,
    Table,
    decimal,
    span,
)
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.histograms import round_cuts
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted, listed, quoted, to_csv

_MAX_TIMES = 20_000
_MAX_TABLE_ROWS = 200_000  # times multiplied by groups
_TIMES_EXAMPLES = "as in `times: [30, 90, 180]` or `times: {every: 30, until: 720}`"
_UNGUARDED_DISCLOSURE = (
    "With the guard off, a survival curve's counts show when each person left follow-up, and "
    "whether they had the event."
)

_HEADER = ("group", "time", "at_risk", "events", "survival", "lower", "upper")
_SHOWN_TIMES = 7  # about how many times the report's tables show
_MAX_BANDS = 4  # with more curves than this, the chart has no confidence bands
_MAX_POINTS = 1000  # in one drawn curve
_NOT_REACHED = "not reached"

TimesOption = list[float] | dict[str, float]  # a list of times, or the keys `every` and `until`


@dataclass(frozen=True)
class KaplanMeier(Analysis):
    """The analysis that estimates a survival curve for everyone, and for each group of `by`.

    Its schema's label is the event. The column `by`, if given, is its only feature.
    """

    kind = "kaplan-meier"
    title = "Kaplan-Meier curves"
    writes_table = True

    time: str
    event: str
    times: TimesOption
    by: str | None = None

    @classmethod
    def keys(cls) -> list[str]:
        return ["time", "event", "times", "by"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        schema = TIME_TO_EVENT.read(entry)
        by = entry.grouping() if "by" in entry.fields else None
        if "times" not in entry.fields:
            hint = f"add the times at which to report survival, {_TIMES_EXAMPLES}"
            raise entry.element.error("this analysis has no `times`", hint)
        times = _read_times(entry.fields["times"])
        schema = time_to_event.with_row_rules(schema._replace(features=(by,) if by else ()))
        TIME_TO_EVENT.refuse_circular(entry, schema)
        rows = len(by.categories) * len(_listed_times(times)) if by else 0
        if rows > _MAX_TABLE_ROWS:
            raise entry.fields["times"].error(
                f"the table would have {rows:,} rows, one for each time and group, and the limit "
                f"is {_MAX_TABLE_ROWS:,}",
                "list fewer `times`, or use a `by` with fewer categories",
            )
        (time,) = schema.outcomes
        assert schema.label
        return cls(schema, time.name, schema.label.name, times, by.name if by else None)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        return {}

    def releases(self) -> list[Release]:
        size = intervals.MAX_COUNTS
        and_group = f" and each group of {quoted(self.by)}" if self.by else ""
        counts_reveal = (
            "how many rows are left out for a missing value",
            f"how many had the event ({time_to_event.describe_event(self.schema)}), "
            "and how many were "
            f"censored, in each interval of follow-up{and_group}",
        )
        return [
            *ordered.releases("how many people left follow-up between some round times", size),
            Release(intervals.COUNTS_SUM, counts_reveal, size, shows=_UNGUARDED_DISCLOSURE),
            Release(intervals.TIMES_SUM, ("their total time in those intervals",), size),
        ]

    def queries(self) -> list[Query]:
        """Have `min_count` check only the groups' sizes. Small time intervals are merged later."""
        return [Query(self.schema.columns, Within.CATEGORIES)]

    def run(self, cohort: Cohort) -> "Survival":
        schema = self.schema
        if cohort.has_repeats:
            raise FederationError(
                "some people have several rows, and a curve would count each row as a person",
                "keep one row for each `id` with `where`, or use `kind: cox`; if that column does "
                "not identify people, remove `id` from the schema (with no schema, pass the "
                "column to --ignore)",
            )
        groups = intervals.count_follow_up(cohort, schema)
        if not any(group.events.people.any() for group in groups):
            rows = sum(int(group.censored.people.sum()) for group in groups)
            problem, hint = time_to_event.no_events_message(schema, rows)
            raise FederationError(f"no events: {problem}", hint, "there are no events")
        times = _listed_times(self.times)
        result = Survival.estimate(schema, times, groups, cohort.left_out, cohort.least)
        self._check_intervals(cohort, result)
        if len(times) > 1 and not result.groups[ALL_GROUPS].at_risk[1]:
            cohort.warn(
                "nobody is followed past the first of the `times`: check that `times` is in the "
                f"same unit as the column {quoted(self.time)}"
            )
        cohort.tell(Topic.MODEL, "estimated the curves")
        return result

    def _check_intervals(self, cohort: Cohort, result: "Survival") -> None:
        """Warn of groups whose times `min_count` blurs too much for a curve. If all, raise."""
        if not result.too_coarse:
            return
        problem = (
            f"min_count {cohort.least} leaves too few intervals of follow-up for a survival curve, "
            "because it merges intervals with few people; a curve needs "
            f"{intervals.MIN_FOR_CURVE * cohort.least} people or more, with times spread over "
            "follow-up"
        )
        if not self.by:
            raise PrivacyError(problem, "bring in more rows, or more sites")
        hint = (
            f"compare the groups with `kind: cox`, join small categories of {quoted(self.by)} in "
            "the schema, or leave out `by`"
        )
        if not result.with_curves:
            raise PrivacyError(f"in every group, {problem}", hint)
        names = listed([quoted(name) for name in result.too_coarse])
        cohort.warn(f"no curve is shown for {names}: {problem}. To fix that, {hint}")


def _read_times(element: Element) -> TimesOption:
    if isinstance(element.value, dict):
        fields = element.fields("every", "until", required=["every", "until"])
        every = _read_time(fields["every"])
        until = _read_time(fields["until"])
        if not 0 < every <= until:
            raise element.error(
                "`every` must be above 0, and no more than `until`", f"write it {_TIMES_EXAMPLES}"
            )
        _refuse_too_many_times(element, until / every)
        return {"every": every, "until": until}
    if not (isinstance(element.value, list) and element.value):
        raise element.error(
            "`times` must list some times, or give `every` and `until`",
            f"write it {_TIMES_EXAMPLES}",
        )
    items = element.items()
    _refuse_too_many_times(element, len(items))
    for before, item in pairwise(items):
        if _read_time(item) <= _read_time(before):
            raise item.error(f"times must rise, but {item.text()} follows {before.text()}")
    return [_read_time(item) for item in items]


def _read_time(element: Element) -> float:
    return _int_if_whole(element.number(0, MAX_MAGNITUDE))


def _int_if_whole(time: float) -> float:
    """Return a whole time as an int, so that it is written as 30 and not as 30.0."""
    return int(time) if time.is_integer() and time < 1e15 else time


def _refuse_too_many_times(element: Element, count: float) -> None:
    if count > _MAX_TIMES:
        raise element.error(
            f"`times` asks for survival at more than {_MAX_TIMES:,} times",
            "list fewer times, or use a larger `every`",
        )


def _listed_times(option: TimesOption) -> list[float]:
    """Return every time that the option `times` asks for."""
    if isinstance(option, list):
        return option
    return _stepped_times(repr(option["every"]), repr(option["until"]))


@cache
def _stepped_times(every: str, until: str) -> list[float]:
    """Return the multiples of `every` below `until`, and then `until` itself.

    The arithmetic is decimal, so that three steps of 0.1 reach a time that was written as 0.3.
    """
    step = Decimal(every)
    last = Decimal(until)
    times = [step * count for count in range(1, math.ceil(last / step))] + [last]
    return list(dict.fromkeys(_int_if_whole(float(time)) for time in times))


class _PeriodCounts(NamedTuple):
    """A group's counts of events and of people leaving, in the periods between reported times."""

    events: Ints
    leaving: Ints  # by the event, or censored
    mark: int  # the mark of `small_counts` that says whether the events are hidden


def _period_counts(group: FollowUp, times: Floats, least: int) -> _PeriodCounts:
    """Return a group's counts between the `times`, in a form that is safe to publish."""
    counts = intervals.counts_between(group, times)
    events, censored = counts
    few_events, few_censored = small_counts.is_small(counts.sum(axis=1), least)
    if few_events or few_censored:  # either count would give the other away, so hide the events
        mark = small_counts.UNDER_K if few_events else small_counts.STARRED
        return _PeriodCounts(events, _defer_small_counts(events + censored, least), mark)
    events = _defer_small_counts(events, least)
    censored = _defer_small_counts(censored, least)
    return _PeriodCounts(events, events + censored, small_counts.SHOWN)


def _defer_small_counts(people: Ints, least: int) -> Ints:
    """Carry small counts forward to a later period, until there are `least` people to show.

    With a `least` of 3, [1, 0, 2, 4, 1] becomes [0, 0, 3, 0, 5]. The total stays the same.
    """
    occupied = np.flatnonzero(people)
    deferred = np.zeros_like(people)
    if len(occupied):
        firsts = small_counts.merge_small_bins(people[occupied], least) or [0]
        lasts = np.array([*firsts[1:], len(occupied)]) - 1
        deferred[occupied[lasts]] = np.add.reduceat(people[occupied], firsts)
    return deferred


class GroupSurvival(NamedTuple):
    """One group's curve, and its rows of `table.csv`.

    `events` and `at_risk` have an entry for the period up to each time, and one for after the last.
    """

    curve: Curve
    figures: Floats  # (3, times): the survival, and the lower and upper ends of its band
    events: Ints
    at_risk: Ints  # at the start of the period
    mark: int  # the mark of `small_counts` that says whether the events are hidden
    is_too_coarse: bool  # if so, no curve is shown, and the `figures` are NaN


@dataclass
class Survival(Result):
    """The result of `KaplanMeier`, as `table.csv` and as sections of the report."""

    schema: Schema
    times: Sequence[float]
    groups: dict[str, GroupSurvival]  # by name, with ALL_GROUPS first
    left_out: int  # the rows with a missing value
    least: int
    fullest_interval: int  # the most people in any interval that spans more than one time

    @classmethod
    def estimate(
        cls,
        schema: Schema,
        times: Sequence[float],
        groups: Sequence[FollowUp],
        left_out: int,
        least: int,
    ) -> "Survival":
        """Estimate the curves from each group's counts, and read them at the `times`."""
        rounded_times = round_times(np.array(times, float))
        counts = [_period_counts(group, rounded_times, least) for group in groups]
        events, leaving, marks = zip(*counts, strict=True)
        # Everyone's events, less those of the groups that are shown, would give away the rest.
        mark = small_counts.STARRED if any(marks) and len(groups) > 1 else marks[0]
        counts.insert(0, _PeriodCounts(np.sum(events, axis=0), np.sum(leaving, axis=0), mark))
        coarse = [group.is_too_coarse(least) for group in groups]
        coarse.insert(0, len(groups) == 1 and coarse[0])  # with no `by`, everyone is the one group
        curves = intervals.estimate_curves(groups)

        names = [ALL_GROUPS]
        if schema.features:
            names += schema.features[0].category_names
        by_name = {}
        for i, name in enumerate(names):
            if coarse[i]:
                figures = np.full((3, len(times)), np.nan)
            else:
                figures = curves[i].at_times(rounded_times)
            if least > 1:  # the full digits would give the hidden counts away
                figures = np.rint(figures * 1000) / 1000
            at_risk = np.cumsum(counts[i].leaving[::-1])[::-1]
            by_name[name] = GroupSurvival(
                curves[i], figures, counts[i].events, at_risk, counts[i].mark, coarse[i]
            )
        in_wide_intervals = [(e.people + c.people)[e.end > e.start] for e, c in groups]
        fullest = int(np.concatenate(in_wide_intervals).max(initial=0))
        return cls(schema, times, by_name, left_out, least, fullest)

    def rows_used(self) -> int:
        return int(self.groups[ALL_GROUPS].at_risk[0])

    @property
    def with_people(self) -> dict[str, GroupSurvival]:
        """The groups that have any rows, including the group of everyone."""
        return {name: group for name, group in self.groups.items() if group.at_risk[0]}

    @property
    def with_curves(self) -> dict[str, GroupSurvival]:
        """The groups of the column `by` that have a survival curve to show."""
        return {
            name: group
            for name, group in self.with_people.items()
            if name != ALL_GROUPS and not group.is_too_coarse
        }

    @property
    def too_coarse(self) -> list[str]:
        """The names of the groups whose times `min_count` blurs too much for a curve."""
        return [name for name, group in self.groups.items() if group.is_too_coarse]

    def files(self) -> dict[str, bytes]:
        rows: list[Sequence[str | float | None]] = [_HEADER]
        for name, group in self.groups.items():
            at_risk = group.at_risk.tolist()
            figures = group.figures.T.tolist()
            for i, time in enumerate(self.times):
                known = [None if math.isnan(x) else x for x in figures[i]]
                events = small_counts.published_count(int(group.events[i]), group.mark, self.least)
                rows.append([name, time, at_risk[i], events, *known])
        return {TABLE: to_csv(rows)}

    def sections(self) -> Iterator[Section]:
        by = self.schema.features[0].name if self.schema.features else ""
        yield self._summary_section(by or "Group")
        yield self._curves_section(by)
        yield self._times_section(by or "Group")

    def _summary_section(self, heading: str) -> Section:
        """Return the section with each group's size, events and median, and the log-rank test."""
        everyone = self.groups[ALL_GROUPS]
        lead = (
            f"Kaplan-Meier estimates of the time, {quoted(self.schema.outcomes[0].name)}, until "
            f"{time_to_event.describe_event(self.schema)}, on "
            f"{counted(everyone.at_risk[0], 'complete row')}. Rows left out for a missing value: "
            f"{small_counts.format_count(self.left_out, self.least)}."
        )
        if self.least > 1 and self.fullest_interval:
            lead += (
                " Because of min_count, times are known only within intervals. Apart from tied "
                f"times, the fullest interval holds {counted(self.fullest_interval, 'row')}, so a "
                "figure may be out by some of those rows. Medians are rounded to two digits."
            )
        header = [heading, "Rows", "Events", "Median", "95% interval"]
        rows = [[name, *self._summary_cells(group)] for name, group in self.with_people.items()]
        notes = []
        curves = [group.curve for group in self.with_curves.values()]
        if len(curves) > 1:
            test, expected = intervals.log_rank(curves)
            # The expected events add up to the true ones, so they would give hidden counts away.
            if not (everyone.mark or self.too_coarse):
                header.append("Expected events")
                for row, events in zip(rows, [expected.sum(), *expected], strict=True):
                    row.append(f"{events:,.1f}")
            scope = " of the groups that have a curve" if self.too_coarse else ""
            notes.append(f"Log-rank test{scope}: {test}.")
        return Section("survival", "Survival", lead, [Table(header, rows), *notes], Medium.BOTH)

    def _summary_cells(self, group: GroupSurvival) -> list[str]:
        median, low, high = map(self._format_median, group.curve.median_with_interval())
        interval = "–" if low == _NOT_REACHED else f"{low} to {high}"
        if group.is_too_coarse:
            median = interval = "–"
        events = small_counts.published_count(int(group.events.sum()), group.mark, self.least)
        events_text = events if isinstance(events, str) else f"{events:,}"
        return [f"{group.at_risk[0]:,}", events_text, median, interval]

    def _format_median(self, time: float | None) -> str:
        if time is None:
            return _NOT_REACHED
        if self.least == 1:
            return f"{time:.15g}"
        two_digits = float(f"{time:.2g}")
        return f"{two_digits:g}"

    def _curves_section(self, by: str) -> Section:
        """Return the section with the chart of the curves, and the numbers at risk below it."""
        named = {f"{by}={name}": group for name, group in self.with_curves.items()}
        named = named or self.with_people
        drawn = dict(list(named.items())[:MAX_SERIES])
        last = self.times[-1]
        lead = f"These are the first {MAX_SERIES} groups." if len(named) > MAX_SERIES else ""
        lines = []
        bands = []
        for style, group in enumerate(drawn.values()):
            curve = group.curve
            x, survival = _step_outline(curve, curve.survival, last)
            lines.append(Series(style, x, survival))
            if len(drawn) <= _MAX_BANDS:
                x, lower = _step_outline(curve, curve.lower, last)
                _, upper = _step_outline(curve, curve.upper, last)
                bands.append(
                    Series(style, np.append(x, x[::-1]), np.append(lower, upper[::-1]), True)
                )
                lead = "A shaded band is the 95% confidence interval at each time."
        x_axis = Axis(self.schema.outcomes[0].name, 0, last or 1)
        chart = Chart(
            "Share without the event", x_axis, Axis("Survival"), lines + bands, 340, wide=True
        )
        shown = self._shown_times()
        periods = [0, *(i + 1 for i in shown)]
        rows = [
            [name, *(f"{people:,}" for people in group.at_risk[periods])]
            for name, group in drawn.items()
        ]
        table = Table(["At risk after", "Start", *(str(self.times[i]) for i in shown)], rows)
        return Section("curves", "Curves", lead, [Charts([chart], list(drawn)), table])

    def _times_section(self, heading: str) -> Section:
        shown = self._shown_times()
        rows = []
        for (name, group), i in product(self.with_people.items(), shown):
            survival, lower, upper = group.figures[:, i].tolist()
            estimate = "–" if math.isnan(survival) else self._format_survival(survival)
            interval = "–" if math.isnan(lower) else span([lower, upper], self._format_survival)
            rows.append([name, str(self.times[i]), f"{group.at_risk[i + 1]:,}", estimate, interval])
        table = Table([heading, "Time", "At risk after", "Survival", "95% interval"], rows)
        lead = "The confidence intervals are Greenwood's, on the log-log scale."
        if len(shown) < len(self.times):
            lead += f" {TABLE} has every time."
        return Section("times", "Survival at some times", lead, [table], Medium.BOTH)

    def _format_survival(self, share: float) -> str:
        return decimal(share) if self.least == 1 else f"{share:.3f}"

    def _shown_times(self) -> list[int]:
        """Return the indices of the few `times` that the report shows, preferring round ones.

        They stop at the first time after which nobody is followed.
        """
        followed = int(np.count_nonzero(self.groups[ALL_GROUPS].at_risk[:-1]))
        times = list(self.times[:followed])
        step = math.ceil(len(times) / _SHOWN_TIMES)
        indices = list(range(step - 1, len(times), step))
        if step > 1:
            cuts = round_cuts(0.0, float(times[-1]), _SHOWN_TIMES)
            if set(cuts) <= set(times):
                indices = [times.index(cut) for cut in cuts]
        return sorted({*indices, len(times) - 1})


def _step_outline(curve: Curve, levels: Floats, last: float) -> tuple[Floats, Floats]:
    """Return the x and y of a step line for `levels`: a curve's survival, or one end of its band.

    The line stops at the time `last`, or sooner if follow-up ends or the levels become unknown.
    """
    followed = curve.times[curve.at_risk > 0]
    end = min(last, followed[-1])
    has_events = curve.events[: len(followed)] > 0
    x = np.unique([0, *followed[has_events & (followed < end)], end])
    if len(x) > _MAX_POINTS:
        x = np.linspace(0, end, _MAX_POINTS)
    y = np.append(1, levels)[curve.times.searchsorted(x, "right")]
    known = np.count_nonzero(~np.isnan(y))
    return x[:known].repeat(2), np.append(1, y[:known].repeat(2))[:-1]
