"""Each numeric column's histogram, and its quartiles in each group.

With the guard off, a search goes on until it has the two values around each quartile, and
interpolates between them as R and pandas do. With it on, no range of k people or fewer is cut.
"""

import math
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import ordered
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.describe.table import FEWEST_FOR_QUARTILES, Bars, Spread
from p2p_gnb.analyses.ordered import Bins, Key, Merged
from p2p_gnb.stats.histograms import ALL, round_cuts
from p2p_gnb.stats.ranges import MOST_PIECES, Ranges, nearest_cut

QUARTILES = (0.25, 0.5, 0.75)
BARS = 40
MOST_COUNTS = 2 * 9 * (MOST_PIECES + 2)  # in a round, for a line: each piece of nine bins, twice

_BARS_REACH = 3.5  # standard deviations
_REACH = 2.1  # by Cantelli's inequality, under a fifth of the values lie beyond either end
_RANK_ERROR = 0.001
_NEAR = 3  # times min_count: the rows on each side of a quartile that show how values are spaced


class Shapes(NamedTuple):
    """`unfinished` has the places of the columns whose search ran out of rounds."""

    bars: dict[int, Bars]
    quartiles: dict[Key, list[float]]
    unfinished: set[int]


def find(cohort: Cohort, spreads: dict[Key, Spread]) -> Shapes:
    least, rows = cohort.least, cohort.rows(ordered.RANGES)
    fewest = FEWEST_FOR_QUARTILES * least if least > 1 else 0
    wanted = {key: each for key, each in spreads.items() if each.people >= fewest}
    bar_cuts = {
        key: _cuts(each, _BARS_REACH, min(BARS, each.people // least + 1))
        for key, each in wanted.items()
        if key[1] == ALL and each.sd
    }
    lines = {
        key: Ranges([*_ends(each, _REACH), *bar_cuts.get(key, _cuts(each, _REACH, 8))])
        for key, each in wanted.items()
        if each.sd
    }

    def split(_: Key, ranges: Ranges) -> None:
        people, enough = ranges.people, max(least, _RANK_ERROR * ranges.total)
        ranks, reach = _ranks(ranges.total, least), _NEAR * least
        if least > 1:
            ranks = [max(rank + shift, 0) for rank in ranks for shift in (-reach, 0, reach)]
        bins = [ranges.bin_at(rank) for rank in ranks]
        if least == 1:
            ranges.split(bins, np.full(len(people), MOST_PIECES))
        else:
            ranges.split((place for place in bins if people[place] > enough), people // least)

    ordered.search(cohort, rows, lines, split)
    of_bars = [Bins(k, lines[k], _bar_starts(lines[k], c, least)) for k, c in bar_cuts.items()]
    near = [Bins(key, ranges, _near_quartiles(ranges, least)) for key, ranges in lines.items()]
    counted = ordered.merged_if_ample(cohort, rows, of_bars + near)
    bars = {
        key[0]: _bars(ranges, bins, bar_cuts[key], wanted[key])
        for (key, ranges, _), bins in zip(of_bars, counted, strict=False)
        if len(bins.firsts)
    }
    quartiles = {key: [each.mean] * len(QUARTILES) for key, each in wanted.items() if not each.sd}
    for (key, ranges, _), bins in zip(near, counted[len(of_bars) :], strict=True):
        if len(bins.firsts) and ranges.total:
            quartiles[key] = _exact(ranges) if least == 1 else _corrected(ranges, bins, least)
    return Shapes(bars, quartiles, {key[0] for key, ranges in lines.items() if ranges.asked})


def _ends(spread: Spread, reach: float) -> tuple[float, float]:
    reach = reach * (spread.sd or 0) + 4 * math.ulp(spread.mean)
    return spread.mean - reach, spread.mean + reach


def _cuts(spread: Spread, reach: float, pieces: int) -> list[float]:
    return round_cuts(*_ends(spread, reach), pieces)


def _ranks(people: int, least: int) -> list[float]:
    if least > 1:
        return [share * people for share in QUARTILES]
    places = [share * (people - 1) for share in QUARTILES]
    return [side(place) + 0.5 for place in places for side in (math.floor, math.ceil)]


def _exact(ranges: Ranges) -> list[float]:
    found = [ranges.value_at(rank) for rank in _ranks(ranges.total, 1)]
    around = zip(QUARTILES, found[::2], found[1::2], strict=True)
    return [low + share * (ranges.total - 1) % 1 * (high - low) for share, low, high in around]


def _near_quartiles(ranges: Ranges, least: int) -> list[int]:
    """Return the starts of up to four wide bins, which meet about where the quartiles are."""
    starts = [0]
    for rank in _ranks(ranges.total, least):
        place = ranges.bin_at(rank)
        if not ranges.is_point[place] and 2 * rank > ranges.before[place : place + 2].sum():
            place += 1
        if ranges.before[starts[-1]] < ranges.before[place] < ranges.total:
            starts.append(place)
    return starts


def _corrected(ranges: Ranges, bins: Merged, least: int) -> list[float]:
    """Go to each quartile from the nearest edge of a merged bin, whose rank is known best."""
    exact = np.append(0, np.cumsum(bins.people))[[*bins.firsts, -1]]
    places = np.array([*bins.starts[bins.firsts], len(ranges.edges) - 1])
    found = []
    for share in QUARTILES:
        nearest = np.abs(exact - share * exact[-1]).argmin()
        rows, edge = float(share * exact[-1] - exact[nearest]), ranges.edges[places[nearest]]
        rank = float(np.clip(ranges.before[places[nearest]] + rows, 0, ranges.total))
        value, reach = ranges.value_at(rank), _NEAR * least
        is_near = abs(rows) < reach <= rank <= ranges.total - reach and math.isfinite(edge)
        if is_near and not ranges.is_point[ranges.bin_at(rank)]:
            # Over so few rows, rounded counts say less than the values' usual spacing does.
            low, high = ranges.value_at(rank - reach), ranges.value_at(rank + reach)
            value = float(edge) + rows * (high - low) / (2 * reach)
            low, high = ranges.value_at(rank - least), ranges.value_at(rank + least)
            value = nearest_cut(value, low, high, 4 * least)
        found.append(value)
    return sorted(found)


def _bar_starts(ranges: Ranges, cuts: list[float], least: int) -> list[int]:
    """Under the guard, bars that seem to have few people are joined before they are counted."""
    starts, size = [0], 5 * least if least > 1 else 0
    for place in ranges.edges.searchsorted(cuts).tolist():
        before = ranges.before[place]
        if min(before - ranges.before[starts[-1]], ranges.total - before) >= size:
            starts.append(place)
    return starts


def _bars(ranges: Ranges, bins: Merged, cuts: list[float], spread: Spread) -> Bars:
    """The end bars are open, since the extremes are some person's. They are drawn like the rest."""
    inner = ranges.edges[bins.starts[bins.firsts[1:]]].tolist()
    step = cuts[1] - cuts[0] if cuts[1:] else _ends(spread, _BARS_REACH)[1] - spread.mean
    ends = [low + step * shift for low, shift in ((cuts[0], -1), (cuts[-1], 1))]
    if inner and len(inner) < len(cuts):  # they would otherwise reach far past most of their rows
        used = ranges.value_at(0), ranges.value_at(ranges.total - 1)
        ends = [
            min(max(used[0], ends[0]), inner[0] - step),
            max(min(used[1], ends[1]), inner[-1] + step),
        ]
    return Bars([ends[0], *inner, ends[1]], np.add.reduceat(bins.people, bins.firsts))
