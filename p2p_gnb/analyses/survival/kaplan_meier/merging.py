"""A curve's intervals under `min_count`.

Counts go ahead of any merging, and here they are the very thing to protect. So the members first
halve follow-up again and again, never where that would divide a few people, and count only in the
stretches that this leaves. To publish, they then widen each that is thin.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.survival.kaplan_meier.counts import Counts, People, gathered
from p2p_gnb.batch import Array, Ints
from p2p_gnb.errors import PrivacyError
from p2p_gnb.stats.release import Release
from p2p_gnb.text import listed

_GROUPS, _HALVES, _THIN = "groups", "halves", "thin intervals"
_MOST_SUMS = 400  # a thin interval grows by half at each, so far fewer are ever needed


def releases(size: int) -> list[Release]:
    return [Release(name, (), size, _MOST_SUMS) for name in (_GROUPS, _HALVES, _THIN)]


def refuse_thin_groups(cohort: Cohort, own: Counts, names: Sequence[str]) -> None:
    """No merging of intervals could hide a group's few events, or its few people without one."""
    mine = np.array([own.events.sum(axis=1), own.censored.sum(axis=1)])
    is_thin = _marked(cohort, cohort.is_few(mine, cohort.total(_GROUPS, People(mine))))
    cures = {"had the event": "use a later last time", "had no event": "end `times` earlier"}
    for (what, cure), marks in zip(cures.items(), is_thin, strict=True):
        if few := listed([name for name, mark in zip(names, marks, strict=True) if mark]):
            raise PrivacyError(
                f"for min_count {cohort.least}, too few of {few} {what} by the last time",
                cure + ", or merge that group with another in the schema" * bool(names[1:]),
                "some set of rows is smaller than privacy.min_count",
            )


def halved(cohort: Cohort, own: Counts) -> Counts:
    leaving = (own.events + own.censored[:, :-1]).sum(axis=0)
    ends = own.ends[-1:]
    while True:
        mine, widths = gathered(leaving, ends), np.diff(ends, prepend=-1)
        is_thin = _marked(cohort, cohort.is_few(mine, cohort.total(_HALVES, People(mine))))
        if not len(middles := (ends - widths // 2)[(widths > 1) & ~is_thin]):
            return own.at(ends)
        ends = np.union1d(ends, middles)


def merged(cohort: Cohort, own: Counts, total: Counts) -> Counts:
    """All groups have the same intervals, or that of everyone would show what lies between.

    The few who were censored in one are counted with others. Merging the events for their sake
    would cost far more.
    """
    (is_end,) = _sound_ends(cohort, own.events[None], total.events[None])
    _blur(is_end, own.ends + 1, total.events.sum(axis=0))
    own, total = own.at(own.ends[is_end]), total.at(own.ends[is_end])
    are_ends = _sound_ends(cohort, own.censored[:, None], total.censored[:, None])
    return total._replace(censored=np.array([*map(_centred, total.censored, are_ends)]))


def _marked(cohort: Cohort, own: Array) -> Array:
    return np.asarray(cohort.total(_THIN, People(own)) > 0)


def _sound_ends(cohort: Cohort, own: Ints, total: Ints) -> Array:
    """Given (lines, series, cells), mark in each line the ends that leave no series thin."""
    is_end = np.ones((len(own), own.shape[-1]), bool)
    while True:
        mine, people = _moved(own, is_end), _moved(total, is_end)
        if not (is_thin := _marked(cohort, cohort.is_few(mine, people).max(axis=1))).any():
            return is_end
        for line in zip(is_end, is_thin, people.sum(axis=1), strict=True):
            _widen(*line)


def _moved(people: Ints, is_end: Array) -> Ints:
    """Put each interval's people in its last cell."""
    so_far = people.cumsum(axis=-1) * is_end[:, None]
    return np.diff(np.maximum.accumulate(so_far, axis=-1), prepend=0)


def _blur(is_end: Array, steps: Ints, events: Ints) -> None:
    """A widened interval ends on one person's event, or starts just before one. So between that
    event and its neighbour, keep only the end that is the roundest number of `steps`."""
    interval = np.cumsum(is_end) - is_end
    is_wide, cells = np.bincount(interval)[interval] > 1, np.flatnonzero(events).tolist()
    is_end[: cells[0] * is_wide[cells[0]]] = False
    for cell, following in pairwise([*cells, len(is_end)]):
        between = slice(cell, following)
        if is_end[between].any() and is_wide[cell : following + 1].any():
            is_end[between] = False
            is_end[cell + (steps[between] & -steps[between]).argmax()] = True
    is_end[-1] = True


def _centred(people: Ints, is_end: Array) -> Ints:
    """Put each interval's people in the cell of the middle one."""
    ends, so_far, found = np.flatnonzero(is_end), people.cumsum(), np.zeros_like(people)
    sizes = gathered(people, ends)
    np.add.at(found, so_far.searchsorted(so_far[ends] - sizes // 2), sizes)
    return found


def _widen(is_end: Array, is_thin: Array, people: Ints) -> None:
    """Give each thin interval half as many people again: later ones, or for the last, earlier."""
    so_far, reached = people.cumsum(), -1
    for end in np.flatnonzero(is_thin).tolist():
        if end <= reached:
            continue
        more = people[end] // 2 + 1
        if so_far[end] < so_far[-1]:
            reached = int(so_far.searchsorted(min(so_far[end] + more, so_far[-1])))
            is_end[end:reached] = False
        else:
            start = so_far.searchsorted(max(so_far[end] - people[end] - more, 0), "right")
            is_end[start:end] = False
