"""Each numeric column's histogram, and its quartiles in each group.

With the guard off, a search goes on until it has the two values around each quartile, and
interpolates between them as R and pandas do. With it on, no range of 2k people or fewer is cut.
"""

import math
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import ordered
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.describe.table import Bars, Spread
from p2p_gnb.analyses.ordered import Key, Merged
from p2p_gnb.stats.histograms import ALL, round_cuts
from p2p_gnb.stats.ranges import MOST_PIECES, Ranges

QUARTILES = (0.25, 0.5, 0.75)
BARS = 40
MOST_COUNTS = 2 * 6 * (MOST_PIECES + 2)  # in a round, for a line: each piece of six bins, twice

_BARS_REACH = 3.5  # standard deviations
_REACH = 2.1  # by Cantelli's inequality, under a fifth of the values lie beyond either end
_RANK_ERROR = 0.001


class Shapes(NamedTuple):
    """`unfinished` has the places of the columns whose search ran out of rounds."""

    bars: dict[int, Bars]
    quartiles: dict[Key, list[float]]
    unfinished: set[int]


def find(cohort: Cohort, spreads: dict[Key, Spread]) -> Shapes:
    least, rows = cohort.least, cohort.rows(ordered.RANGES)
    wanted = {k: each for k, each in spreads.items() if least == 1 or each.people > 2 * least}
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
        people, enough = ranges.people, max(2 * least, _RANK_ERROR * ranges.total)
        bins = [ranges.bin_at(rank) for rank in _ranks(ranges.total, least)]
        if least == 1:
            ranges.split(bins, np.full(len(people), MOST_PIECES))
        else:
            ranges.split((place for place in bins if people[place] > enough), people // least)

    ordered.search(cohort, rows, lines, split)
    bar_starts = {k: _bar_starts(lines[k], cuts, least) for k, cuts in bar_cuts.items()}
    quartiles = {key: [each.mean] * len(QUARTILES) for key, each in wanted.items() if not each.sd}
    if least == 1:
        quartiles |= {key: _exact(ranges) for key, ranges in lines.items()}
        counted = [_unmerged(lines[key], starts) for key, starts in bar_starts.items()]
    else:
        near = [(key, ranges, _near_quartiles(ranges, least)) for key, ranges in lines.items()]
        of_bars = [(key, lines[key], starts) for key, starts in bar_starts.items()]
        counted = ordered.merged(cohort, rows, near + of_bars)
        for (key, ranges), bins in zip(lines.items(), counted, strict=False):
            if len(bins.firsts) and ranges.total:
                quartiles[key] = _corrected(ranges, bins)
        counted = counted[len(near) :]
    bars = {
        key[0]: _bars(lines[key], bins, cuts, wanted[key])
        for (key, cuts), bins in zip(bar_cuts.items(), counted, strict=True)
        if len(bins.firsts)
    }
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
    """Return the starts of a few bins, among them one round each quartile."""
    starts, kept = ranges.coarse(4 * least), {0}
    for rank in _ranks(ranges.total, least):
        after = int(np.searchsorted(starts, ranges.bin_at(rank), "right"))
        kept.update(starts[after - 1 : after + 1])
    return sorted(kept)


def _corrected(ranges: Ranges, bins: Merged) -> list[float]:
    """The merged bins say exactly which holds a quartile, and the rounded counts where in it."""
    exact = np.append(0, np.cumsum(bins.people))[[*bins.firsts, -1]].tolist()
    rounded = ranges.before[[*bins.starts[bins.firsts], -1]].tolist()
    found = []
    for share in QUARTILES:
        rank = share * exact[-1]
        i = int(np.searchsorted(exact, rank, "right"))
        within = (rank - exact[i - 1]) / (exact[i] - exact[i - 1])
        found.append(ranges.value_at(rounded[i - 1] + within * (rounded[i] - rounded[i - 1])))
    return found


def _bar_starts(ranges: Ranges, cuts: list[float], least: int) -> list[int]:
    """Under the guard, bars that seem to have few people are joined before they are counted."""
    starts, size = [0], 4 * least if least > 1 else 0
    for place in ranges.edges.searchsorted(cuts).tolist():
        before = ranges.before[place]
        if min(before - ranges.before[starts[-1]], ranges.total - before) >= size:
            starts.append(place)
    return starts


def _unmerged(ranges: Ranges, starts: list[int]) -> Merged:
    people = np.add.reduceat(ranges.people, starts)
    return Merged(np.array(starts), people, np.arange(len(starts)))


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
