"""One site's rows in order of time, which is all that a Cox model uses of the times."""

from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints


class Ordering(NamedTuple):
    """`rows` sorts them. Events come before any censored at the same time, who were still at risk.

    For each event in turn, `at` is its place, and `first` up to `after` are the events at its time.
    Rows that left before the first event were never at risk of one, and are dropped.
    """

    rows: Ints
    at: Ints
    first: Ints
    after: Ints

    @classmethod
    def of(cls, times: Floats, events: Array) -> "Ordering":
        rows = np.lexsort((~events, times))
        at = np.flatnonzero(events[rows])
        dropped, when = at[0] if len(at) else len(rows), times[rows[at]]
        at = at - dropped
        first, last = at[when.searchsorted(when)], at[when.searchsorted(when, "right") - 1]
        return cls(rows[dropped:], at, first, last + 1)

    def elapsed(self) -> Floats:
        """For each event, 1 less the Kaplan-Meier estimate just before its time."""
        survival = np.cumprod(np.append(1, 1 - 1 / (len(self.rows) - self.at)))
        return np.asarray(1 - survival[self.at.searchsorted(self.first)])
