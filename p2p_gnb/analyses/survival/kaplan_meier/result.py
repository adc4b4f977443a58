"""Survival curves as `table.csv`, and as a reader meets them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from p2p_gnb.analyses.contract import TABLE, Result
from p2p_gnb.analyses.entry import EVERYONE
from p2p_gnb.analyses.outcomes.time_to_event import in_words
from p2p_gnb.analyses.survival.kaplan_meier.curves import Curve, Curves, log_rank
from p2p_gnb.csv_text import to_csv
from p2p_gnb.federation.schema import Schema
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
from p2p_gnb.stats.histograms import round_cuts
from p2p_gnb.text import counted, quoted

_HEADER = "group", "time", "at_risk", "events", "survival", "lower", "upper"
_SHOWN_TIMES = 7
_MOST_BANDS = 4
_UNREACHED = "not reached"


@dataclass
class Survival(Result):
    """The `finest` curves may have thin intervals, so only their medians and test are given out."""

    schema: Schema
    curves: Curves
    finest: Curves
    left_out: int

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
        by = self.schema.features[0].name if self.schema.features else ""
        yield self._summary(by or "Group")
        yield _plot(self.curves, self.schema.outcomes[0].name, by)
        yield _at_some_times(self.curves, by or "Group")

    def _summary(self, heading: str) -> Section:
        curves, groups = self.curves, self.finest.groups
        people = counted(curves.each[EVERYONE].at_risk[0], "complete row")
        lead = (
            f"Kaplan-Meier estimates of the time, {quoted(self.schema.outcomes[0].name)}, until "
            f"{in_words(self.schema)}, on {people}. Rows left out for a gap: "
            f"{self.left_out:,}. Each time is rounded up to an agreed one, and follow-up ends at "
            f"{curves.times[-1]}."
        )
        lead += " For min_count, medians have two digits." * curves.is_sparse
        header = [heading, "Rows", "Events", "Median", "95% interval"]
        rows = [[name, *self._summed_up(curve)] for name, curve in self.finest.occupied.items()]
        notes = []
        if len(groups) > 1:
            test, expected = log_rank([*groups.values()])
            header.append("Expected events")
            for row, events in zip(rows, [expected.sum(), *expected], strict=True):
                row.append(f"{events:,.1f}")
            notes.append(f"Log-rank test: {test}.")
        return Section("survival", "Survival", lead, [Table(header, rows), *notes], Medium.BOTH)

    def _summed_up(self, curve: Curve) -> list[str]:
        median, *ends = map(self._time, curve.medians(self.finest.times))
        between = "–" if ends[0] == _UNREACHED else " to ".join(ends)
        return [f"{curve.at_risk[0]:,}", f"{curve.events.sum():,}", median, between]

    def _time(self, time: float | None) -> str:
        if time is None:
            return _UNREACHED
        return f"{float(f'{time:.2g}'):g}" if self.curves.is_sparse else f"{time:.15g}"


def _plot(curves: Curves, unit: str, by: str) -> Section:
    named = {f"{by}={name}": curve for name, curve in curves.groups.items()} or curves.occupied
    times, drawn = curves.times, dict([*named.items()][:MAX_SERIES])
    series = [Series(i, *curves.outline(curve.survival)) for i, curve in enumerate(drawn.values())]
    lead = f"These are the first {MAX_SERIES} groups." * (len(named) > MAX_SERIES)
    for style, curve in enumerate(drawn.values() if len(drawn) <= _MOST_BANDS else ()):
        (x, lower), (_, upper) = curves.outline(curve.lower), curves.outline(curve.upper)
        series.append(Series(style, np.append(x, x[::-1]), np.append(lower, upper[::-1]), True))
        lead = "A band is a 95% interval at each time."
    lead += (
        " Between the times that min_count left, the hazard is drawn as even." * curves.is_sparse
    )
    axes = Axis(unit, 0, times[-1] or 1), Axis("Survival")
    chart, places = Chart("Share without the event", *axes, series, 340, wide=True), _some(curves)
    rows = [
        [name, *(f"{people:,}" for people in (curve.at_risk[0], *curve.left[places]))]
        for name, curve in drawn.items()
    ]
    table = Table(["At risk after", "Start", *(str(times[i]) for i in places)], rows)
    return Section("curves", "Curves", lead.strip(), [Charts([chart], [*drawn]), table])


def _at_some_times(curves: Curves, heading: str) -> Section:
    places, rows = _some(curves), []
    for (name, curve), place in product(curves.occupied.items(), places):
        survival, *ends = (float(line[place]) for line in curve[-3:])
        figures = "–" if math.isnan(survival) else decimal(survival)
        between = "–" if math.isnan(ends[0]) else span(ends)
        rows.append([name, str(curves.times[place]), f"{curve.left[place]:,}", figures, between])
    table = Table([heading, "Time", "At risk after", "Survival", "95% interval"], rows)
    lead = "Intervals are Greenwood's, on the log-log scale."
    lead += f" {TABLE} has every time." * (len(places) < len(curves.times))
    return Section("times", "Survival at some times", lead, [table], Medium.BOTH)


def _some(curves: Curves) -> list[int]:
    """Return the places of a few times while anyone is followed: round ones, if it has those."""
    times = curves.times[: int(np.count_nonzero(curves.each[EVERYONE].at_risk))]
    step = math.ceil(len(times) / _SHOWN_TIMES)
    places = [*range(step - 1, len(times), step)]
    if step > 1 and {*(cuts := round_cuts(0.0, float(times[-1]), _SHOWN_TIMES))} <= {*times}:
        places = [*map(times.index, cuts)]
    return sorted({*places, len(times) - 1})
