"""Survival curves as `table.csv`, and as a reader meets them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from p2p_gnb.analyses.contract import TABLE, Result
from p2p_gnb.analyses.entry import EVERYONE
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.kaplan_meier.curves import Curve, log_rank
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
_DELAYED = (
    "For min_count, where only a few were censored they count as at risk until enough others are, "
    "which raises the curves a little."
)


@dataclass
class Curves(Result):
    """`curves` are by group, after that of everyone."""

    schema: Schema
    times: Sequence[float]
    curves: dict[str, Curve]
    left_out: int
    is_delayed: bool

    def files(self) -> dict[str, bytes]:
        rows = (
            [name, time, at_risk, events, *(None if math.isnan(x) else x for x in figures)]
            for name, curve in self.curves.items()
            for time, at_risk, events, _, *figures in zip(
                self.times, *(line.tolist() for line in curve), strict=True
            )
        )
        return {TABLE: to_csv([_HEADER, *rows])}

    @property
    def _groups(self) -> dict[str, Curve]:
        """Those that have anyone in them."""
        return {k: v for k, v in self.curves.items() if k != EVERYONE and v.at_risk[0]}

    @property
    def _heading(self) -> str:
        return self.schema.features[0].name if self.schema.features else "Group"

    def sections(self) -> Iterator[Section]:
        yield self._summary()
        yield self._plot()
        places = self._shown()
        rows = [
            [name, str(self.times[i]), f"{curve.left[i]:,}", *_estimate(curve, i)]
            for name, curve in ({EVERYONE: self.curves[EVERYONE]} | self._groups).items()
            for i in places
        ]
        table = Table([self._heading, "Time", "Still followed", "Survival", "95% interval"], rows)
        lead = f"{TABLE} has every time." * (len(places) < len(self.times))
        yield Section("times", "Survival at some times", lead, [table], Medium.BOTH)

    def _summary(self) -> Section:
        everyone, groups = self.curves[EVERYONE], self._groups
        lead = (
            f"Kaplan-Meier estimates of the time, {quoted(self.schema.outcomes[0].name)}, until "
            f"{outcome.in_words(self.schema)}, on {counted(everyone.at_risk[0], 'complete row')}. "
            f"Rows left out for a gap: {self.left_out:,}. Each time is rounded up to the next of "
            f"{counted(len(self.times), 'agreed time')}, and follow-up ends at {self.times[-1]}."
        )
        header = [self._heading, "Rows", "Events", "Median", "95% interval"]
        rows = [self._line(*each) for each in ({EVERYONE: everyone} | groups).items()]
        notes = ["Intervals are Greenwood's, on the log-log scale.", *[_DELAYED] * self.is_delayed]
        if len(groups) > 1:
            test, expected = log_rank([*groups.values()])
            header.append("Expected events")
            for row, events in zip(rows, [expected.sum(), *expected], strict=True):
                row.append(f"{events:,.1f}")
            notes.insert(0, f"Log-rank test: {test}.")
        content: list[Content] = [Table(header, rows), " ".join(notes)]
        return Section("survival", "Survival", lead, content, Medium.BOTH)

    def _line(self, name: str, curve: Curve) -> list[str]:
        median, *ends = (
            "not reached" if i is None else str(self.times[i]) for i in curve.medians()
        )
        between = "–" if ends[0] == "not reached" else " to ".join(ends)
        return [name, f"{curve.at_risk[0]:,}", f"{curve.events.sum():,}", median, between]

    def _plot(self) -> Section:
        drawn = dict([*(self._groups or self.curves).items()][:MAX_SERIES])
        series = [Series(i, *self._steps(c.survival)) for i, c in enumerate(drawn.values())]
        lead = f"These are the first {MAX_SERIES} groups." * (len(self._groups) > MAX_SERIES)
        for style, curve in enumerate(drawn.values() if len(drawn) <= _MOST_BANDS else ()):
            (x, lower), (_, upper) = self._steps(curve.lower), self._steps(curve.upper)
            series.append(Series(style, np.append(x, x[::-1]), np.append(lower, upper[::-1]), True))
            lead = "A band is a 95% interval at each time."
        axes = Axis(self.schema.outcomes[0].name, 0, self.times[-1] or 1), Axis("Survival")
        chart = Chart("Share without the event", *axes, series, 340, wide=True)
        places = self._shown()
        rows = [
            [name, *(f"{n:,}" for n in (curve.at_risk[0], *curve.left[places]))]
            for name, curve in drawn.items()
        ]
        table = Table(["At risk after", "Start", *(str(self.times[i]) for i in places)], rows)
        return Section("curves", "Curves", lead, [Charts([chart], [*drawn]), table])

    def _steps(self, levels: Floats) -> tuple[Floats, Floats]:
        known = int(np.count_nonzero(~np.isnan(levels)))
        x, y = np.append(0, self.times[:known]), np.append(1, levels[:known])
        return x.repeat(2)[1:], y.repeat(2)[:-1]

    def _shown(self) -> list[int]:
        """The places of all the times, or of the last before each of a few round ones."""
        if len(self.times) <= _SHOWN_TIMES:
            return [*range(len(self.times))]
        last = self.times[int(np.count_nonzero(self.curves[EVERYONE].at_risk)) - 1]
        wanted = [*round_cuts(0.0, float(last), _SHOWN_TIMES), last]
        return sorted({*np.maximum(np.searchsorted(self.times, wanted, "right") - 1, 0).tolist()})


def _estimate(curve: Curve, place: int) -> list[str]:
    survival, *ends = (float(line[place]) for line in curve[-3:])
    interval = "–" if math.isnan(ends[0]) else span(ends)
    return [decimal(None if math.isnan(survival) else survival), interval]
