"""The intervals of follow-up in each group, and who left in each: by the event, or censored.

The intervals come from the rows, and never from the `times` to report. With the guard off, each
holds one time. With it on, each is as narrow as it can be without being small.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import ordered
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.ordered import Key
from p2p_gnb.batch import Array, Batch, Floats, Ints, M, Rows
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.ranges import Ranges
from p2p_gnb.stats.statistic import Tallied
from p2p_gnb.stats.survival import times_and_events
from p2p_gnb.stats.tally import Part, Tally, fixed

NAME = "counts"
MOST_TIMES = 100_000  # that are told apart, over all groups
MOST_COUNTS = 16 * MOST_TIMES

DIGITS = 9  # of a time: 61.4 - 61.2 and 77.5 - 77.3 are one time, though not one float
_FINEST_SHARE = 0.001  # of a group, in an interval under the guard
_FRACTION_BITS, _SUM_BYTES = 96, 40
_FIRST_CUTS = [0.0, *(float(f"1e{power}") for power in range(-12, 40))]


class Intervals(NamedTuple):
    """One group's. People left between `start` and `end`, on average at `mean`."""

    start: Floats
    end: Floats
    mean: Floats
    leaving: Ints
    events: Ints


def groups_in(schema: Schema) -> int:
    return len(schema.features[0].categories) if schema.features else 1


def rounded(times: Floats) -> Floats:
    """Round to `DIGITS` digits. Less than 1e-12 is what remains of a difference of 0."""
    power = DIGITS - 1 - np.floor(np.log10(np.maximum(times, 1e-12)))
    up, down = 10 ** np.maximum(power, 0), 10 ** np.maximum(-power, 0)
    return np.where(times < 1e-12, 0, np.rint(times * up / down) * down / up)


def find(cohort: Cohort, schema: Schema) -> list[Intervals] | None:
    """Return each group's intervals, or None if one is small as a whole."""
    least, groups = cohort.least, groups_in(schema)
    rows = _ByGroup(schema, cohort.rows(ordered.RANGES))
    lines = {(0, group): Ranges(_FIRST_CUTS) for group in range(groups)}
    ordered.search(cohort, rows, lines, partial(_split, least, MOST_TIMES // groups))
    if least == 1:
        places = [np.flatnonzero(ranges.people) for ranges in lines.values()]
        ends = [
            (r.edges[at], r.edges[at + 1]) for r, at in zip(lines.values(), places, strict=True)
        ]
    else:
        coarse = [(key, each, each.coarse(_enough(each, least))) for key, each in lines.items()]
        counted = ordered.merged(cohort, rows, coarse)
        if not all(len(bins.firsts) for bins in counted):
            return None
        ends = list(map(_merged_ends, lines.values(), counted))
    total = cohort.total(NAME, _Leaving(schema, [start for start, _ in ends]))
    edges = np.cumsum([len(start) for start, _ in ends])[:-1]
    parts = (np.split(total[key], edges) for key in ("leaving", "events", "time"))
    return list(map(_intervals, ends, *parts))


def _enough(ranges: Ranges, least: int) -> int:
    return max(2 * least, int(_FINEST_SHARE * ranges.total))


def _split(least: int, most: int, _: Key, ranges: Ranges) -> None:
    people = ranges.people
    if least > 1:
        ranges.split(np.flatnonzero(people > _enough(ranges, least)).tolist(), 2 * people // least)
        return
    enough = 1 if np.count_nonzero(people) < most else max(ranges.total // most, 1) * 4
    crowded = np.flatnonzero((people > enough) & ~ranges.is_point)
    ranges.split(crowded.tolist(), np.minimum(4 * people, most // max(len(crowded), 1)))


def _merged_ends(ranges: Ranges, bins: ordered.Merged) -> tuple[Floats, Floats]:
    """Return where the merged bins that hold anyone start and end, less their empty stretches."""
    edges = np.append(ranges.edges[bins.starts], math.inf)
    used = np.flatnonzero(bins.people)
    merged = bins.firsts.searchsorted(used, "right")
    firsts = used[np.unique(merged, return_index=True)[1]]
    lasts = used[merged.searchsorted(np.unique(merged), "right") - 1]
    return np.maximum(edges[firsts], 0), edges[lasts + 1]


def _intervals(ends: tuple[Floats, Floats], leaving: Ints, events: Ints, time: Array) -> Intervals:
    means = (
        total / (people << _FRACTION_BITS)
        for total, people in zip(time, leaving.tolist(), strict=True)
    )
    mean, start, end = (
        np.array([float(f"{x:.{DIGITS}g}") for x in each]) for each in (means, *ends)
    )
    end = np.where(np.isinf(end), 2 * mean - start, end)
    is_one_time = leaving == 1
    start, end = np.where(is_one_time, mean, start), np.where(is_one_time, mean, end)
    return Intervals(start, end, mean, leaving, events)


def _by_group(schema: Schema, batch: Batch) -> Batch:
    """Return rows of a time and whether it ended in the event, whose classes are the groups."""
    times, events = times_and_events(schema, batch)
    groups = batch.values[0].astype(np.int64) if schema.features else np.zeros(batch.rows, np.int64)
    return Batch(np.array([rounded(times), events]), groups, batch.positions)


def _of_groups(schema: Schema, summarise: Callable[[Batch], M], batch: Batch) -> M:
    return summarise(_by_group(schema, batch))


class _ByGroup(NamedTuple):
    schema: Schema
    rows: Rows

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        return self.rows.reduce(partial(_of_groups, self.schema, summarise))


@dataclass(frozen=True)
class _Leaving(Tallied):
    """In each interval of each group: the people who left, their events, and their total time."""

    schema: Schema
    starts: list[Floats]

    def of_batch(self, batch: Batch) -> Tally:
        (times, events), groups, _, _ = _by_group(self.schema, batch)
        cells, size = np.zeros(batch.rows, np.intp), 0
        for group, starts in enumerate(self.starts):
            inside = groups == group
            cells[inside] = size + starts.searchsorted(times[inside], "right") - 1
            size += len(starts)
        return Tally(
            leaving=Part(np.bincount(cells, minlength=size)),
            events=Part(np.bincount(cells[events > 0], minlength=size)),
            time=Part(
                fixed(np.bincount(cells, times, size).astype(float), _FRACTION_BITS), _SUM_BYTES
            ),
        )
