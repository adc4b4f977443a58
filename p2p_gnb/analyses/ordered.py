"""Counting ordered values, such as ages or survival times, in bins that suit them.

Where to cut is itself learnt from counts, and a fine count would show one person's value. So under
the guard each site first rounds its counts to whole multiples of k. Only the bins that then seem
large enough are counted exactly, and the gate merges any that are small after all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.batch import Ints, Rows
from p2p_gnb.stats.histograms import Histograms, Line
from p2p_gnb.stats.ranges import Ranges
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally, counts

RANGES, BINS = "ranges", "bins"
MAX_ROUNDS = 100

Key = tuple[int, int]  # a column's place, and a class or ALL


class Merged(NamedTuple):
    """Some bins, counted exactly. `starts` are their first places among the ranges.

    `firsts` are the bins that begin a merged one. There are none if all together are small.
    """

    starts: Ints
    people: Ints
    firsts: Ints


def releases(reveals: str, size: int) -> list[Release]:
    """`size` is the most counts in one round."""
    return [Release(RANGES, (reveals,), size, MAX_ROUNDS), Release(BINS, (), size)]


def search(
    cohort: Cohort, rows: Rows, lines: dict[Key, Ranges], split: Callable[[Key, Ranges], None]
) -> None:
    """Count the cuts that each line asks for, and let `split` ask for more, until none does."""
    for _ in range(MAX_ROUNDS):
        if not (asking := {key: each for key, each in lines.items() if each.asked}):
            break
        cohort.progress("counting values", 1 - len(asking) / len(lines))
        own = _own_counts(rows, [Line(*key, each.asked) for key, each in asking.items()])
        flat = np.concatenate([_rounded(each, cohort.least, cohort.position) for each in own])
        total = np.split(cohort.total(RANGES, _Counted(flat)), np.cumsum([*map(len, own)])[:-1])
        for (key, ranges), people in zip(asking.items(), total, strict=True):
            ranges.learn(people)
            split(key, ranges)
    cohort.progress("counting values", 1)


def merged(
    cohort: Cohort, rows: Rows, lines: Sequence[tuple[Key, Ranges, Sequence[int]]]
) -> list[Merged]:
    """Count each line exactly, in bins that start at these of its ranges, and merge them."""
    cuts = [Line(*key, tuple(each.edges[list(at[1:])].tolist())) for key, each, at in lines]
    found = cohort.merged_bins(BINS, _own_counts(rows, cuts))
    return [Merged(np.array(line[2]), *each) for line, each in zip(lines, found, strict=True)]


def _own_counts(rows: Rows, lines: Sequence[Line]) -> list[Ints]:
    flat = Histograms(tuple(lines)).tally(rows)["people"]
    return np.split(flat, np.cumsum([len(line.cuts) + 1 for line in lines]))[:-1]


def _rounded(people: Ints, least: int, position: int) -> Ints:
    """Round the running total, so that errors do not add up along the line.

    Sites round at different points, so that many small ones do not all round down to nothing.
    """
    offset = (least // 2 + position * max(least // 2, 1)) % least
    return np.diff((np.cumsum(people) + offset) // least * least, prepend=0)


@dataclass(frozen=True)
class _Counted(Statistic[Ints]):
    own: Ints

    def tally(self, rows: Rows) -> Tally:
        return counts(people=self.own)

    def read(self, total: Tally, noise: float) -> Ints:
        return total["people"]
