"""One site's rows in order of time. That order is all that a Cox model uses of the times."""

from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints
from p2p_gnb.config.schema import Schema

# Times this close, relative to their size, differ only by rounding. It is the tolerance of R's
# `aeqSurv`: 61.4 - 61.2 and 77.5 - 77.3 are one time, though not one float.
TIME_TOLERANCE = 1.5e-8


def times_and_events(schema: Schema, batch: Batch) -> tuple[Floats, Array]:
    """Return each row's time, and whether it ended in the event."""
    return batch.values[-1], batch.labels == schema.event


def cumulative_hazards(times: Floats, events: Array) -> Floats:
    """Return Nelson and Aalen's estimate of the cumulative hazard, at each row's own time."""
    ranks = _ranks(times)
    at_risk = np.cumsum(np.bincount(ranks)[::-1])[::-1]
    return np.asarray(np.cumsum(np.bincount(ranks, events) / at_risk)[ranks])


class Ordering(NamedTuple):
    """A site's rows sorted by time, with where each event is and which events share its time.

    `rows` holds the row indices in that order. At equal times, events come before censored rows,
    which were still at risk. Rows censored before the first event are in no risk set, and are
    dropped.

    The other arrays have an entry for each event, and index into `rows`. `at` is the event itself,
    and the slice `first:after` holds all the events at the same time.
    """

    rows: Ints
    at: Ints
    first: Ints
    after: Ints

    @classmethod
    def of(cls, times: Floats, events: Array) -> "Ordering":
        ranks = _ranks(times)
        rows = np.argsort(2 * ranks + ~events, kind="stable")
        at = np.flatnonzero(events[rows])
        dropped = at[0] if len(at) else len(rows)
        event_ranks = ranks[rows[at]]
        at = at - dropped
        first = at[event_ranks.searchsorted(event_ranks)]
        last = at[event_ranks.searchsorted(event_ranks, "right") - 1]
        return cls(rows[dropped:], at, first, last + 1)

    def elapsed(self) -> Floats:
        """Return, for each event, 1 minus the Kaplan-Meier estimate just before its time."""
        survival = np.cumprod(np.append(1, 1 - 1 / (len(self.rows) - self.at)))
        return np.asarray(1 - survival[self.at.searchsorted(self.first)])


def _ranks(times: Floats) -> Ints:
    """Return each time's dense rank. Times that differ only by rounding share a rank."""
    distinct, indices = np.unique(times, return_inverse=True)
    if not len(distinct):
        return indices
    # A time near 0 carries the rounding of the larger numbers that it was subtracted from.
    sizes = np.maximum(distinct[1:], min(distinct[len(distinct) // 2], 1))
    is_new = np.diff(distinct) > TIME_TOLERANCE * sizes
    return np.asarray(np.append(0, np.cumsum(is_new))[indices])
