"""Finding quantiles of numeric columns over all sites, by summing counts below round numbers.

With `min_count` off, a search goes on until it has the two values around each quantile, and
interpolates between them as R's type 7 does. With `min_count` k, no range of k people or fewer is
cut, and a quantile is a round number. Only totals decide the result, so every member gets the same.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import ordered
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.ordered import MergedBins, OrderedBins, SeriesKey
from p2p_gnb.batch import Rows
from p2p_gnb.config.schema import Schema
from p2p_gnb.stats.histograms import ALL, MOST_PIECES, Ranges, nearest_cut, round_cuts
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.release import Release

MAX_SHARES = 7  # of one column, in `find`
MIN_VALUES = 5  # times k: the fewest values that have quantiles, since one may be k rows out

_MIN_BEYOND = MIN_VALUES / 4  # times k: the rows beyond any quantile, as beyond a quartile
_RANK_ERROR = 0.001  # with `min_count`, a range with this share of the values is fine enough
_NEIGHBOURS = 3  # times k: the rows on each side of a quantile that show how values are spaced
_FIRST_PIECES = 8
_DIGITS = 4


class Spread(NamedTuple):
    """A numeric column's count of known values, mean and sample SD, in one group."""

    people: int
    mean: float
    sd: float | None  # None if there is only one value

    @classmethod
    def from_moments(cls, people: int, mean: float, variance: float) -> "Spread":
        """Build it from a variance whose divisor is n, as a `Summary` has."""
        sd = math.sqrt(variance * people / (people - 1)) if people > 1 else None
        return cls(people, mean, sd)

    def around_mean(self, sds: float) -> tuple[float, float]:
        """Return the points that are this many standard deviations below and above the mean."""
        reach = sds * (self.sd or 0) + 4 * math.ulp(self.mean)
        return self.mean - reach, self.mean + reach

    def has_quantiles(self, least: int) -> bool:
        """Return whether there are enough values for `min_count` to allow any quantile."""
        return self.people >= (MIN_VALUES * least if least > 1 else 1)


def most_counts(shares: int) -> int:
    """Return a series's most counts in a round: two for each piece of three ranges a share."""
    return 2 * 3 * shares * (MOST_PIECES + 2)


def releases(n_columns: int) -> list[Release]:
    """Declare the sums that `find` makes for this many columns."""
    reveals = "how many values of a numeric column are in ranges near some of its quantiles"
    return ordered.releases(reveals, n_columns * most_counts(MAX_SHARES))


def find(
    cohort: Cohort,
    rows: Rows,
    schema: Schema,
    summary: Summary,
    shares: Mapping[int, Sequence[float]],
) -> dict[int, list[float]]:
    """Return each column's quantiles at its `shares`, over the rows of all classes together.

    A column is an index into `schema.features`, and its shares rise from above 0 to below 1.
    `summary` holds the moments of `rows` under `schema`. A column with too few values is absent
    from the result. Neighbouring quantiles may be equal.
    """
    least = cohort.least
    found = {}
    spreads = {}
    searches = {}
    for column, its_shares in shares.items():
        i = schema.numeric.index(column)
        spread = Spread.from_moments(
            int(summary.known[:, i].sum()),
            float(summary.overall_mean[i]),
            float(summary.overall_variance[i]),
        )
        if not spread.has_quantiles(least):
            continue
        spreads[column] = spread
        if spread.sd:
            searches[column, ALL] = Search(spread, its_shares, least)
        else:
            found[column] = [spread.mean] * len(its_shares)
    if not searches:
        return found

    ordered.search(cohort, rows, searches, Search.refine)
    bins = [search.bins(key) for key, search in searches.items()]
    totals = ordered.count_exactly_if_safe(cohort, rows, bins)
    for ((column, _), search), total in zip(searches.items(), totals, strict=True):
        if values := search.quantiles(total):
            found[column] = values if least == 1 else [_rounded(x, spreads[column]) for x in values]
    return found


def _rounded(value: float, spread: Spread) -> float:
    """Round to a few digits of the value, or of the SD if that is smaller, as among timestamps."""
    scale = min(abs(value), spread.sd or 0)
    power = int(f"{scale:e}".partition("e")[2])  # log10 might differ between CPUs
    return round(value, _DIGITS - 1 - power) if scale > 1e-300 else 0.0


class Search(Ranges):
    """The histogram of one series that `ordered.search` refines near the quantiles at `shares`.

    The first round counts the values below `cuts`, or else below a few round numbers. Under
    `min_count`, a share is moved inwards until it has as many rows beyond it as a quartile must.
    """

    def __init__(
        self,
        spread: Spread,
        shares: Sequence[float],
        least: int,
        cuts: Sequence[float] | None = None,
    ) -> None:
        if least > 1:
            lowest = _MIN_BEYOND * least / spread.people
            shares = [min(max(share, lowest), 1 - lowest) for share in shares]
        self._shares = shares
        self._least = least
        # By Cantelli's inequality, at most 1 / (1 + s^2) of the values lie s SDs beyond the mean on
        # one side. These ends leave out under three quarters of the tail beyond any quantile.
        tail = min(shares[0], 1 - shares[-1])
        low, high = spread.around_mean(max(2.1, math.sqrt(1 / (0.74 * tail) - 1)))
        if cuts is None:
            cuts = round_cuts(low, high, _FIRST_PIECES)
        super().__init__([low, high, *cuts])

    def refine(self) -> None:
        """Ask to divide the ranges near each quantile next, unless they hold too few people."""
        least, people, ranks = self._least, self.people, self._ranks()
        if least == 1:
            self.split([self.bin_at(rank) for rank in ranks], np.full(len(people), MOST_PIECES))
            return
        reach = _NEIGHBOURS * least
        near = [self.bin_at(max(rank + shift, 0)) for rank in ranks for shift in (-reach, 0, reach)]
        fine_enough = max(least, _RANK_ERROR * self.total)
        self.split([index for index in near if people[index] > fine_enough], people // least)

    def bins(self, key: SeriesKey) -> OrderedBins:
        """Join the ranges into wide bins that meet near the quantiles, to be counted exactly."""
        starts = [0]
        for rank in self._ranks():
            index = self.bin_at(rank)
            if not self.is_point[index] and 2 * rank > self.before[index : index + 2].sum():
                index += 1  # the quantile is nearer to this range's end than to its start
            if self.before[starts[-1]] < self.before[index] < self.total:
                starts.append(index)
        return OrderedBins(key, self, starts)

    def quantiles(self, bins: MergedBins) -> list[float]:
        """Return the quantiles, given the totals in `self.bins`; or none, if those are too few."""
        if not (len(bins.firsts) and self.total):
            return []
        return self._exact() if self._least == 1 else self._estimated(bins)

    def _ranks(self) -> list[float]:
        """Return the ranks of the values that give the quantiles.

        With `min_count` there is one for each quantile. Without it there are two: those of the
        values just below and just above the quantile.
        """
        if self._least > 1:
            return [share * self.total for share in self._shares]
        positions = [share * (self.total - 1) for share in self._shares]
        return [side(position) + 0.5 for position in positions for side in (math.floor, math.ceil)]

    def _exact(self) -> list[float]:
        """Interpolate each quantile between the two values around it, as R and pandas do."""
        values = [self.value_at(rank) for rank in self._ranks()]
        quantiles = []
        for share, below, above in zip(self._shares, values[::2], values[1::2], strict=True):
            fraction = (share * (self.total - 1)) % 1
            quantiles.append(below + fraction * (above - below))
        return quantiles

    def _estimated(self, bins: MergedBins) -> list[float]:
        """Estimate the quantiles when `min_count` is on.

        This histogram is fine but has rounded counts, and `bins` is coarser with better counts.
        Each quantile starts at the edge of `bins` that is nearest to it in rank, and the remaining
        rows are interpolated in this histogram.
        """
        least = self._least
        edge_ranks = np.append(0, np.cumsum(bins.people))[[*bins.firsts, -1]]
        edge_indices = np.array([*bins.starts[bins.firsts], len(self.edges) - 1])
        reach = _NEIGHBOURS * least
        quantiles = []
        for share in self._shares:
            target = share * edge_ranks[-1]
            nearest = np.abs(edge_ranks - target).argmin()
            rows_past_edge = float(target - edge_ranks[nearest])
            index = edge_indices[nearest]
            edge = self.edges[index]
            rank = float(np.clip(self.before[index] + rows_past_edge, 0, self.total))
            value = self.value_at(rank)
            is_near_edge = abs(rows_past_edge) < reach and math.isfinite(edge)
            has_neighbours = reach <= rank <= self.total - reach
            if is_near_edge and has_neighbours and not self.is_point[self.bin_at(rank)]:
                # Over so few rows, rounded counts say less than the values' usual spacing does.
                width = self.value_at(rank + reach) - self.value_at(rank - reach)
                value = float(edge) + rows_past_edge * width / (2 * reach)
                low = self.value_at(rank - least)
                high = self.value_at(rank + least)
                value = nearest_cut(value, low, high, 4 * least)
            quantiles.append(value)
        return sorted(quantiles)
