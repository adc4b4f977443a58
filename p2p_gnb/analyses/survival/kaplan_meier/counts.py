"""How many had the event, and how many were censored, in each group and interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.batch import Array, Batch, Ints, Rows
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.survival import TIME_TOLERANCE, times_and_events
from p2p_gnb.stats.tally import Tally, counts

NAME = "counts"


class Counts(NamedTuple):
    """Both are (groups, intervals), and `ends` are the places of those intervals' times.

    The censored have one more interval, for all who were followed past the last time.
    """

    ends: Ints
    events: Ints
    censored: Ints

    @classmethod
    def of_site(cls, cohort: Cohort, schema: Schema, times: Sequence[float]) -> "Counts":
        ends = np.array(times, float)
        # A time that passes an agreed one only by rounding belongs to it. Near 0, the next time
        # gives the scale.
        ends += TIME_TOLERANCE * np.where(ends > 0, ends, ends[:2].max())
        events, censored = cohort.rows(NAME).reduce(partial(_count, schema, ends))
        return cls(np.arange(len(times)), events[:, :-1], censored)

    def total(self, cohort: Cohort) -> "Counts":
        both = cohort.total(NAME, People(np.hstack([self.events, self.censored])))
        return Counts(self.ends, *np.hsplit(both, [len(self.ends)]))

    def at(self, ends: Ints) -> "Counts":
        """Merge the intervals, leaving some of their ends and the last."""
        places = self.ends.searchsorted(ends)
        censored = gathered(self.censored, np.append(places, len(self.ends)))
        return Counts(ends, gathered(self.events, places), censored)


@dataclass(frozen=True)
class People(Statistic[Ints]):
    own: Array

    def tally(self, rows: Rows) -> Tally:
        return counts(people=self.own)

    def read(self, total: Tally, noise: float) -> Ints:
        return total["people"]


def groups_in(schema: Schema) -> int:
    return len(schema.features[0].categories) if schema.features else 1


def gathered(people: Ints, ends: Ints) -> Ints:
    """Add up the intervals to each of these ends."""
    return np.diff(people.cumsum(axis=-1)[..., ends], prepend=0)


def _count(schema: Schema, times: Array, batch: Batch) -> Ints:
    """Return (2, groups, intervals): the events, and the censored."""
    (when, events), shape = times_and_events(schema, batch), (2, groups_in(schema), len(times) + 1)
    groups = batch.values[0].astype(np.intp) if schema.features else np.zeros(batch.rows, np.intp)
    intervals = times.searchsorted(when)
    cells = np.ravel_multi_index((~events | (intervals == len(times)), groups, intervals), shape)
    return np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
