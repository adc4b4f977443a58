"""Counting ordered values, such as ages or survival times, in bins that suit them.

Where to cut is itself learnt from counts, and a fine count would show one person's value. So with
`min_count` k, each site first rounds its counts to multiples of k. Only the bins that then seem
large enough are counted exactly, and merged if they turn out to be small after all.

A *series* is the values of one column in one group of rows. The search divides a series into fine
*ranges*. A *bin* joins neighbouring ranges, and a *merged bin* joins neighbouring bins.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.batch import Ints, Rows
from p2p_gnb.stats.histograms import Histograms, HistogramSpec, Ranges
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally, counts

# The names of the sums.
RANGES_SUM = "ranges"
_VOTES_SUM = "votes on exact counts"
_BINS_SUM = "bins"

_MAX_ROUNDS = 100
_GOLDEN_RATIO = 0.618034  # the fractional parts of its multiples are spread evenly over 0 to 1

SeriesKey = tuple[int, int]  # a column's index, and a class's index or ALL

R = TypeVar("R", bound=Ranges)


class MergedBins(NamedTuple):
    """A histogram of one column in one group, and how its bins are merged so that none is small."""

    starts: Ints  # the index of each bin's first range
    people: Ints  # the count in each bin
    firsts: Ints  # the index of each merged bin's first bin; empty if the whole series is small


class OrderedBins(NamedTuple):
    """The bins in which to count one column in one group. Each joins neighbouring `ranges`."""

    key: SeriesKey
    ranges: Ranges
    starts: list[int]  # the index of each bin's first range

    def histogram_spec(self) -> HistogramSpec:
        column, group = self.key
        return HistogramSpec(column, group, tuple(self.ranges.edges[self.starts[1:]].tolist()))

    def counts_from_search(self) -> MergedBins:
        """Return each bin's count from `ranges`, with no new sum. Under `min_count` it is rough."""
        people = np.add.reduceat(self.ranges.people, self.starts)
        return MergedBins(np.array(self.starts), people, np.arange(len(self.starts)))


def releases(reveals: str, size: int) -> list[Release]:
    """Declare the sums that this module makes. `size` is the most counts in any one of them."""
    return [
        Release(RANGES_SUM, (reveals,), size, _MAX_ROUNDS),
        Release(_VOTES_SUM, (), size),
        Release(_BINS_SUM, (), size),
    ]


def search(
    cohort: Cohort,
    rows: Rows,
    series: Mapping[SeriesKey, R],
    refine: Callable[[R], None],
) -> None:
    """Refine a histogram of each column and group in `series`, with one sum of counts a round.

    The histograms are updated in place. After each round, `refine` may ask for more cuts in each.
    The search ends when none needs any, or at the limit on rounds.
    """
    for _ in range(_MAX_ROUNDS):
        pending = {key: ranges for key, ranges in series.items() if ranges.asked}
        if not pending:
            break
        cohort.progress("counting values", 1 - len(pending) / len(series))
        specs = [
            HistogramSpec(column, group, ranges.asked)
            for (column, group), ranges in pending.items()
        ]
        own = _own_counts(rows, specs)
        rounded = [_round_counts(people, cohort.least, cohort.position) for people in own]
        total = cohort.total(RANGES_SUM, _OwnCounts(np.concatenate(rounded)))
        for ranges, people in zip(pending.values(), _by_spec(total, specs), strict=True):
            ranges.learn(people)
            refine(ranges)
    cohort.progress("counting values", 1)


def count_exactly(cohort: Cohort, rows: Rows, series: Sequence[OrderedBins]) -> list[MergedBins]:
    """Sum the sites' exact counts in each of these histograms, and merge bins under `min_count`."""
    own = _own_counts(rows, [bins.histogram_spec() for bins in series])
    totals = cohort.merged_bins(_BINS_SUM, own)
    return [
        MergedBins(np.array(bins.starts), people, firsts)
        for bins, (people, firsts) in zip(series, totals, strict=True)
    ]


def count_exactly_if_safe(
    cohort: Cohort, rows: Rows, series: Sequence[OrderedBins]
) -> list[MergedBins]:
    """Sum each histogram exactly and merge its small bins, unless that might show one person.

    If one site has nearly all of a column's values, it could subtract its own counts and see the
    few others. So a site vetoes a histogram if the other sites seem to have under twice `min_count`
    people in any bin, and that histogram keeps its rounded counts.
    """
    least = cohort.least
    counted = [bins.counts_from_search() for bins in series]
    if least == 1:  # nothing was rounded
        return counted
    own = _own_counts(rows, [bins.histogram_spec() for bins in series])
    of_others = [
        bins.people - _round_counts(own_people, least, cohort.position)
        for bins, own_people in zip(counted, own, strict=True)
    ]
    vetoes = np.array([people.min() < 2 * least for people in of_others], np.int64)
    safe = np.flatnonzero(cohort.total(_VOTES_SUM, _OwnCounts(vetoes)) == 0).tolist()
    totals = cohort.merged_bins(_BINS_SUM, [own[index] for index in safe])
    for index, (people, firsts) in zip(safe, totals, strict=True):
        counted[index] = MergedBins(counted[index].starts, people, firsts)
    return counted


def _own_counts(rows: Rows, specs: Sequence[HistogramSpec]) -> list[Ints]:
    return _by_spec(Histograms(tuple(specs)).tally(rows)["people"], specs)


def _by_spec(flat: Ints, specs: Sequence[HistogramSpec]) -> list[Ints]:
    """Split the counts of several histograms, laid end to end, into an array for each."""
    return np.split(flat, np.cumsum([len(spec.cuts) + 1 for spec in specs]))[:-1]


def _round_counts(people: Ints, least: int, position: int) -> Ints:
    """Round one site's counts to multiples of `least`.

    It is the running total that is rounded, so that errors do not add up along the series. Each
    site rounds up at a different point, by its `position`, so that many small sites do not all
    round down to nothing.
    """
    offset = int(least * ((0.5 + position * _GOLDEN_RATIO) % 1))
    return np.diff((np.cumsum(people) + offset) // least * least, prepend=0)


@dataclass(frozen=True)
class _OwnCounts(Statistic[Ints]):
    """A sum of counts that each site has already worked out."""

    own: Ints

    def tally(self, rows: Rows) -> Tally:
        return counts(people=self.own)

    def read(self, total: Tally, noise: float) -> Ints:
        return total["people"]
