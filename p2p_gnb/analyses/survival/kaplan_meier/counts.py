"""How many had the event, and how many were censored, in each group and interval.

Whoever leaves in an interval counts as leaving at its end. So to merge intervals is to round some
times up, and the curve is still the Kaplan-Meier estimate of those.

Counts go ahead of any merging, and here they are the very thing to protect. So for `min_count`,
follow-up is first halved again and again, and never where that would divide a few people.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.kaplan_meier.grid import MAX_TIMES
from p2p_gnb.batch import Array, Batch, Ints, Rows
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import Joinable, Statistic
from p2p_gnb.stats.tally import Tally, counts

_GROUPS, _HALVES, _FEW, _COUNTS = "groups", "halves", "thin halves", "counts"
_EVENTS, _CENSORED = "events", "censored"
_HALVINGS = MAX_TIMES.bit_length() + 1


class Counts(NamedTuple):
    """Both are (groups, intervals), and `ends` are the places of those intervals' times.

    The censored have one more interval, for all who were followed past the last time.
    """

    ends: Ints
    events: Ints
    censored: Ints

    @classmethod
    def of(cls, people: Ints) -> "Counts":
        events, censored = people
        return cls(np.arange(events.shape[1] - 1), events[:, :-1], censored)

    def at(self, ends: Ints) -> "Counts":
        """Merge the intervals, leaving some of their ends and the last."""
        places = self.ends.searchsorted(ends)
        censored = _gathered(self.censored, np.append(places, len(self.ends)))
        return Counts(ends, _gathered(self.events, places), censored)


def releases(schema: Schema, times: int, of_groups: str) -> list[Release]:
    size = 2 * _groups_in(schema) * (times + 1)
    reveals = (
        "how many rows are left out for a gap",
        f"how many had the event, and how many were censored, in each interval{of_groups}",
    )
    shows = (
        "A survival curve's counts are as fine as its `times`, and can show when one person had "
        "the event.",
        "A survival curve has no thin interval. But its counts go first, for each half of any "
        "stretch of time that is not thin, and can show roughly when one person had the event.",
    )
    return [
        Release(_GROUPS, reveals, size, shows=shows),
        *(Release(name, (), times, _HALVINGS) for name in (_HALVES, _FEW)),
        *(Release(name, (), size) for name in (_COUNTS, _EVENTS, _CENSORED)),
    ]


def total(cohort: Cohort, schema: Schema, times: Sequence[float]) -> tuple[Counts, Counts]:
    """Return the counts that the members learn, and the same with no thin interval, to publish."""
    own = Counts.of(cohort.rows(_GROUPS).reduce(partial(_count, schema, np.array(times, float))))
    cohort.total(_GROUPS, _ByGroup(np.array([own.events.sum(axis=1), own.censored.sum(axis=1)])))
    if cohort.least > 1:
        own = own.at(_halved(cohort, (own.events + own.censored[:, :-1]).sum(axis=0)))
    both = cohort.total(_COUNTS, _People(np.hstack([own.events, own.censored])))
    found = Counts(own.ends, *np.hsplit(both, [len(own.ends)]))
    if cohort.least == 1:
        return found, found
    ends = own.ends[cohort.total(_EVENTS, _Events.of(own.events))[0][0]]
    _, censored = cohort.total(_CENSORED, _Censored.of(own.at(ends).censored))
    return found, found.at(ends)._replace(censored=censored)


def _groups_in(schema: Schema) -> int:
    return len(schema.features[0].categories) if schema.features else 1


def _count(schema: Schema, times: Array, batch: Batch) -> Ints:
    """Return (2, groups, intervals): the events, and the censored."""
    (when, events), shape = outcome.of_rows(schema, batch), (2, _groups_in(schema), len(times) + 1)
    groups = batch.values[0].astype(np.intp) if schema.features else np.zeros(batch.rows, np.intp)
    intervals = times.searchsorted(when)
    cells = np.ravel_multi_index((~events | (intervals == len(times)), groups, intervals), shape)
    return np.bincount(cells, minlength=np.prod(shape)).reshape(shape)


def _gathered(people: Ints, ends: Ints) -> Ints:
    """Add up the intervals to each of these ends."""
    return np.diff(people.cumsum(axis=-1)[..., ends], prepend=0)


def _halved(cohort: Cohort, own: Ints) -> Ints:
    """Return the ends of the intervals to count in. `own` are this site's people who leave."""
    ends = np.array([len(own) - 1])
    for _ in range(_HALVINGS):
        mine, widths = _gathered(own, ends), np.diff(ends, prepend=-1)
        others = cohort.total(_HALVES, _People(mine)) - mine
        is_few = cohort.total(_FEW, _People((others > 0) & (others < cohort.least))) > 0
        if not len(middles := (ends - widths // 2)[(widths > 1) & ~is_few]):
            break
        ends = np.union1d(ends, middles)
    return ends


@dataclass(frozen=True)
class _People(Statistic[Ints]):
    own: Array

    def tally(self, rows: Rows) -> Tally:
        return counts(people=self.own)

    def read(self, total: Tally, noise: float) -> Ints:
        return total["people"]


class _ByGroup(_People):
    """No merging of intervals could hide these, so they are refused if they are thin."""

    counts = ("the events of some group", "those in some group who had no event")
    if_thin = "merge that group with another in the schema, change the last time, or leave out `by`"

    def tally(self, rows: Rows) -> Tally:
        return counts(**dict(zip(self.counts, self.own, strict=True)))

    def read(self, total: Tally, noise: float) -> Ints:
        return total[self.counts[0]]


@dataclass(frozen=True)
class _Intervals(Joinable[tuple[Array, Ints]]):
    """`own` is (groups, intervals). It reads as the marks of those that end a merged one, and the
    total, in which each merged interval's people are at its end."""

    rows, sides = "follow-up time", 1

    own: Ints
    is_end: Array

    @classmethod
    def of(cls, own: Ints) -> Self:
        return cls(own, np.ones(own.shape, bool))

    def joined(self, kept: Array) -> Self:
        return replace(self, is_end=np.resize(np.roll(kept, -1), self.own.shape))

    def tally(self, rows: Rows) -> Tally:
        moved = np.zeros_like(self.own)
        moved[self.is_end] = _gathered(self.own.ravel(), np.flatnonzero(self.is_end))
        return counts(people=moved)

    def read(self, total: Tally, noise: float) -> tuple[Array, Ints]:
        return self.is_end, total["people"]


class _Events(_Intervals):
    """All groups are merged alike, or the log-rank test would favour the most merged."""

    def shape(self) -> tuple[int, ...]:
        return 1, *self.own.T.shape

    def lines(self) -> Ints:
        return np.zeros(self.own.shape[1], np.int64)

    def people(self) -> Ints:
        return self.own.T[None]


class _Censored(_Intervals):
    """A few stay at risk until there are enough. Merging the events for them would cost more."""

    def lines(self) -> Ints:
        return np.arange(len(self.own)).repeat(self.own.shape[1])

    def people(self) -> Ints:
        return self.own.reshape(1, -1)
