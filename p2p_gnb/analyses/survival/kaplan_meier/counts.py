"""When the people of each group left: by the event, or censored.

The intervals come from the rows, and never from the `times` to report. With the guard off, each
holds one time. With it on, they are first found with no regard to the outcome, as narrow as they
can be without being small. Only then are the events and the censored counted in them. Their times
are summed last, over as many intervals together as it takes for that not to be small either. If a
group has too few events in all, or too few censored, the times of both are summed together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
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

NAME, TIMES = "counts", "times"
MOST_TIMES = 100_000  # that are told apart, over all groups
MOST_COUNTS = 16 * MOST_TIMES
FEWEST_FOR_A_CURVE = 5  # times k

_DIGITS = 9  # of a time: 61.4 - 61.2 and 77.5 - 77.3 are one time, though not one float
_FINEST_SHARE = 0.001  # of a group, in an interval under the guard
# The share of a group whose events a curve may spread over one interval; or over its only one.
_MOST_SPREAD, _MOST_SPREAD_ALONE = 0.5, 0.1
_FRACTION_BITS, _SUM_BYTES = 96, 40
# An estimate is best where an interval ends. People read curves at these years, months or days.
_LANDMARKS = [
    1.0,
    2.0,
    3.0,
    5.0,
    6.0,
    10.0,
    12.0,
    24.0,
    30.0,
    60.0,
    90.0,
    180.0,
    365.0,
    730.0,
    1825.0,
]
_FIRST_CUTS = [0.0, *_LANDMARKS, *(float(f"1e{power}") for power in range(-12, 40))]


class Intervals(NamedTuple):
    """So many `people` left between each `start` and `end`, on average at about `mean`.

    The last may have no end.
    """

    start: Floats
    end: Floats
    mean: Floats
    people: Ints

    @property
    def tilt(self) -> Floats:
        """Where each mean lies, from -1 at the start to 1 at the end; 0 if there is no end.

        That share of the people is taken to have left at that end, and the rest are spread.
        """
        end = np.where(np.isinf(self.end), 2 * self.mean - self.start, self.end)
        width = end - self.start
        tilt = (2 * self.mean - self.start - end) / np.where(width > 0, width, 1)
        return np.where(width > 0, np.clip(tilt, -1, 1), -1)


class Leavers(NamedTuple):
    """One group's events and censored people, over the same intervals."""

    events: Intervals
    censored: Intervals

    def is_too_coarse(self, least: int) -> bool:
        """Whether the guard has left so few intervals that a curve would be mostly a guess."""
        people = self.events.people + self.censored.people
        if least == 1 or not people[self.events.end > self.events.start].any():
            return False
        if people.sum() < FEWEST_FOR_A_CURVE * least:
            return True
        spread = self.events.people * (1 - np.abs(self.events.tilt))
        most = _MOST_SPREAD if np.count_nonzero(people) > 1 else _MOST_SPREAD_ALONE
        return bool(spread.max() > most * people.sum())


def groups_in(schema: Schema) -> int:
    return len(schema.features[0].categories) if schema.features else 1


def rounded(times: Floats) -> Floats:
    """Round to nine digits. Less than 1e-12 is what remains of a difference of 0."""
    power = _DIGITS - 1 - np.floor(np.log10(np.maximum(times, 1e-12)))
    up, down = 10 ** np.maximum(power, 0), 10 ** np.maximum(-power, 0)
    return np.where(times < 1e-12, 0, np.rint(times * up / down) * down / up)


def find(cohort: Cohort, schema: Schema) -> list[Leavers]:
    """Return each group's intervals. Line 2g has group g's events, and the next its censored."""
    rows = _ByGroup(schema, cohort.rows(ordered.RANGES))
    ends = _search(cohort, rows, groups_in(schema))
    starts = [start for start, _ in ends for _ in Leavers._fields]
    own = rows.reduce(partial(_in_intervals, starts, False))
    people, firsts = map(list, zip(*cohort.merged_bins(NAME, _by_line(own, starts)), strict=True))
    for line in range(0, len(starts), 2):
        if not (len(firsts[line]) and len(firsts[line + 1])):
            firsts[line : line + 2] = np.arange(len(starts[line])), np.arange(0)
    runs = [start[each] for start, each in zip(starts, firsts, strict=True)]
    total = cohort.total(TIMES, _Times(schema, runs))["times"] / (1 << _FRACTION_BITS)
    times = _by_line(total.astype(float), runs)

    groups = []
    for group, (start, end) in enumerate(ends):
        lines = 2 * group, 2 * group + 1
        if len(firsts[lines[1]]):
            found = [_intervals(start, end, people[i], firsts[i], times[i]) for i in lines]
        else:
            leaving = people[lines[0]] + people[lines[1]]
            both = _intervals(start, end, leaving, firsts[lines[0]], times[lines[0]])
            found = [both._replace(people=people[i]) for i in lines]
        groups.append(Leavers(*found))
    return groups


def _search(cohort: Cohort, rows: Rows, groups: int) -> list[tuple[Floats, Floats]]:
    """Return where each group's intervals start and end."""
    least, lines = cohort.least, {(0, group): Ranges(_FIRST_CUTS) for group in range(groups)}
    ordered.search(cohort, rows, lines, partial(_split, least, MOST_TIMES // groups))
    if least == 1:
        used = [(each.edges, np.flatnonzero(each.people)) for each in lines.values()]
        return [(edges[places], edges[places + 1]) for edges, places in used]
    coarse = [
        ordered.Bins(key, each, each.coarse(_enough(each, least), _LANDMARKS))
        for key, each in lines.items()
    ]
    return list(map(_merged_ends, lines.values(), ordered.merged(cohort, rows, coarse)))


def _enough(ranges: Ranges, least: int) -> int:
    return max(2 * least, int(_FINEST_SHARE * ranges.total))


def _split(least: int, most: int, _: Key, ranges: Ranges) -> None:
    people = ranges.people
    if least > 1:
        crowded = np.flatnonzero(2 * people > _enough(ranges, least))
        ranges.split(crowded.tolist(), 2 * people // least)
        return
    enough = 1 if np.count_nonzero(people) < most else max(ranges.total // most, 1) * 4
    crowded = np.flatnonzero((people > enough) & ~ranges.is_point)
    ranges.split(crowded.tolist(), np.minimum(4 * people, most // max(len(crowded), 1)))


def _merged_ends(ranges: Ranges, bins: ordered.Merged) -> tuple[Floats, Floats]:
    """Return where the merged bins that hold anyone start and end, less their empty stretches."""
    edges = np.append(ranges.edges[bins.starts], math.inf)
    if not len(used := np.flatnonzero(bins.people)):
        return np.zeros(1), np.zeros(1)
    merged = bins.firsts.searchsorted(used, "right")
    firsts = used[np.unique(merged, return_index=True)[1]]
    lasts = used[merged.searchsorted(np.unique(merged), "right") - 1]
    return np.maximum(edges[firsts], 0), edges[lasts + 1]


def _intervals(start: Floats, end: Floats, people: Ints, firsts: Ints, times: Floats) -> Intervals:
    """`times` are the totals over the runs of intervals that begin at the `firsts`.

    Within a run, all the means move alike from the middles, until they give its total.
    """
    start, is_open = to_digits(start), np.isinf(end)
    end = to_digits(end)
    half = np.where(is_open, 0, end - start) / 2
    mean = start + half
    for (first, after), total in zip(pairwise([*firsts.tolist(), len(start)]), times, strict=True):
        run = slice(first, after)
        if not (count := people[run].sum()):
            continue
        excess = total - math.fsum(people[run] * mean[run])
        if is_open[after - 1] and people[after - 1]:
            mean[after - 1] += max(excess, 0) / people[after - 1]
        elif room := math.fsum(people[run] * half[run]):
            mean[run] += half[run] * min(max(excess / room, -1), 1)
        if count == 1:  # which only a run with the guard off can have
            start[run] = end[run] = mean[run] = to_digits(np.array([total]))
    return Intervals(start, end, mean, people)


def to_digits(times: Floats) -> Floats:
    """As `rounded`, but with the same bits on any CPU."""
    found = np.array([float(f"{time:.{_DIGITS}g}") for time in times.tolist()])
    return np.where(found < 1e-12, 0, found)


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


def _in_intervals(starts: Sequence[Floats], adds_times: bool, batch: Batch) -> Array:
    """Count the people in each interval of each line, or add up their times.

    If a group's second line has no intervals, its censored join its events in the first.
    """
    (times, events), found = batch.values, [np.zeros(0, np.int64)]
    is_apart = np.array([len(start) > 0 for start in starts[1::2]])
    lines = 2 * batch.labels + ((events == 0) & is_apart[batch.labels])
    for line, start in enumerate(starts):
        own = times[lines == line]
        places = np.maximum(start.searchsorted(own, "right") - 1, 0)
        found.append(np.bincount(places, own if adds_times else None, len(start)))
    return np.concatenate(found)


def _by_line(flat: Array, starts: Sequence[Floats]) -> list[Array]:
    return np.split(flat, np.cumsum([len(start) for start in starts]))[:-1]


@dataclass(frozen=True)
class _Times(Tallied):
    schema: Schema
    starts: list[Floats]

    def of_batch(self, batch: Batch) -> Tally:
        times = _in_intervals(self.starts, True, _by_group(self.schema, batch))
        return Tally(times=Part(fixed(times.astype(float), _FRACTION_BITS), _SUM_BYTES))
