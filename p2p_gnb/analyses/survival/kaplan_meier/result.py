"""Survival curves as `table.csv`, and as a reader meets them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from p2p_gnb.analyses.contract import TABLE, Result
from p2p_gnb.analyses.entry import EVERYONE
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.kaplan_meier.curves import Curve, Curves, log_rank
from p2p_gnb.batch import Floats
from p2p_gnb.csv_text import to_csv
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import (
    MAX_SERIES,
    Axis,
    Chart,
    Charts,
    Content,
    Medium,
    Section,
    Series,
    Table,
    decimal,
    span,
)
from p2p_gnb.stats.histograms import round_cuts
from p2p_gnb.text import counted, quoted

_HEADER = "group", "time", "at_risk", "events", "survival", "lower", "upper"
_SHOWN_TIMES = 7
_MOST_BANDS = 4
_UNREACHED = "not reached"
_DELAYED = (
    "For min_count, where only a few were censored they count as at risk until enough others are, "
    "which raises the curves a little."
)


@dataclass
class Survival(Result):
    """The `finest` curves may have thin intervals, so only their medians and test are given out."""

    schema: Schema
    curves: Curves
    finest: Curves
    left_out: int
    is_delayed: bool  # whether min_count kept some who were censored at risk for longer

    def files(self) -> dict[str, bytes]:
        rows = (
            [name, time, at_risk, events, *(None if math.isnan(x) else x for x in figures)]
            for name, curve in self.curves.each.items()
            for time, at_risk, events, _, *figures in zip(
                self.curves.times, *(line.tolist() for line in curve), strict=True
            )
        )
        return {TABLE: to_csv([_HEADER, *rows])}

    def sections(self) -> Iterator[Section]:
        heading = self.schema.features[0].name if self.schema.features else "Group"
        yield self._summary(heading)
        yield _plot(self.curves, self.schema.outcomes[0].name)
        yield _at_some_times(self.curves, heading, _DELAYED * self.is_delayed)

    def _summary(self, heading: str) -> Section:
        times, groups, everyone = self.finest.times, self.finest.groups, self.finest.each[EVERYONE]
        lead = (
            f"Kaplan-Meier estimates of the time, {quoted(self.schema.outcomes[0].name)}, until "
            f"{outcome.in_words(self.schema)}, on {counted(everyone.at_risk[0], 'complete row')}. "
            f"Rows left out for a gap: {self.left_out:,}. Each time is rounded up to the next of "
            f"{counted(len(times), 'time')}, and follow-up ends at {times[-1]}."
        )
        header = [heading, "Rows", "Events", "Median", "95% interval"]
        rows = [_summed_up(name, curve, times) for name, curve in self.finest.occupied.items()]
        notes = []
        if len(groups) > 1:
            test, expected = log_rank([*groups.values()])
            header.append("Expected events")
            for row, events in zip(rows, [expected.sum(), *expected], strict=True):
                row.append(f"{events:,.1f}")
            notes.append(f"Log-rank test: {test}.")
        return Section("survival", "Survival", lead, [Table(header, rows), *notes], Medium.BOTH)


def _summed_up(name: str, curve: Curve, times: Sequence[float]) -> list[str]:
    median, *ends = (_UNREACHED if i is None else str(times[i]) for i in curve.medians())
    between = "–" if ends[0] == _UNREACHED else " to ".join(ends)
    return [name, f"{curve.at_risk[0]:,}", f"{curve.events.sum():,}", median, between]


def _plot(curves: Curves, unit: str) -> Section:
    times, drawn = curves.times, dict([*(curves.groups or curves.occupied).items()][:MAX_SERIES])
    series = [Series(i, *_steps(times, curve.survival)) for i, curve in enumerate(drawn.values())]
    lead = f"These are the first {MAX_SERIES} groups." * (len(curves.groups) > MAX_SERIES)
    for style, curve in enumerate(drawn.values() if len(drawn) <= _MOST_BANDS else ()):
        (x, lower), (_, upper) = _steps(times, curve.lower), _steps(times, curve.upper)
        series.append(Series(style, np.append(x, x[::-1]), np.append(lower, upper[::-1]), True))
        lead = "A band is a 95% interval at each time."
    axes = Axis(unit, 0, times[-1] or 1), Axis("Survival")
    chart, places = Chart("Share without the event", *axes, series, 340, wide=True), _some(curves)
    rows = [
        [name, *(f"{people:,}" for people in (curve.at_risk[0], *curve.left[places]))]
        for name, curve in drawn.items()
    ]
    table = Table(["At risk after", "Start", *(str(times[i]) for i in places)], rows)
    return Section("curves", "Curves", lead, [Charts([chart], [*drawn]), table])


def _steps(times: Sequence[float], levels: Floats) -> tuple[Floats, Floats]:
    known = int(np.count_nonzero(~np.isnan(levels)))
    x, y = np.append(0, times[:known]), np.append(1, levels[:known])
    return x.repeat(2)[1:], y.repeat(2)[:-1]


def _at_some_times(curves: Curves, heading: str, note: str) -> Section:
    places, rows = _some(curves), []
    for (name, curve), place in product(curves.occupied.items(), places):
        survival, *ends = (float(line[place]) for line in curve[-3:])
        figures = "–" if math.isnan(survival) else decimal(survival)
        between = "–" if math.isnan(ends[0]) else span(ends)
        rows.append([name, str(curves.times[place]), f"{curve.left[place]:,}", figures, between])
    table = Table([heading, "Time", "At risk after", "Survival", "95% interval"], rows)
    lead = "Intervals are Greenwood's, on the log-log scale."
    lead += f" {TABLE} has every time." * (len(places) < len(curves.times))
    content: list[Content] = [table, *[note] * bool(note)]
    return Section("times", "Survival at some times", lead, content, Medium.BOTH)


def _some(curves: Curves) -> list[int]:
    """Return the places of all the times, or of the last before each of a few round ones."""
    if len(times := curves.times) <= _SHOWN_TIMES:
        return [*range(len(times))]
    last = times[int(np.count_nonzero(curves.each[EVERYONE].at_risk)) - 1]
    wanted = [*round_cuts(0.0, float(last), _SHOWN_TIMES), last]
    return sorted({*np.maximum(np.searchsorted(times, wanted, "right") - 1, 0).tolist()})
