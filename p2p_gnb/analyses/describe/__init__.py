"""`kind: describe`: a paper's "Table 1", and a histogram of each numeric column.

The table has each column's counts, missing values, mean, SD and quartiles, by group and in all.
This file finds those figures, and `table` shows them.

The groups are the classes of this analysis's schema: its label is the column `by`, with the missing
values as one more class, so that every row is in a class. `group` is a class's index, or ALL.

`quantiles` searches for the quartiles. With `epsilon`, they come from one noisy histogram instead.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses import ordered, pooled
from p2p_gnb.analyses.contract import Analysis, Cohort
from p2p_gnb.analyses.describe.table import Bars, Description, group_indices
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.ordered import MergedBins, OrderedBins, SeriesKey
from p2p_gnb.analyses.quantiles import Search, Spread, most_counts
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import FederationError
from p2p_gnb.stats.histograms import (
    ALL,
    Histograms,
    HistogramSpec,
    Ranges,
    histogram_quantiles,
    round_cuts,
)
from p2p_gnb.stats.moments import Moments, Summary
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed, quoted

_HISTOGRAMS_SUM = "histograms"
_MAX_SERIES = 10_000  # numeric columns times groups

_QUARTILES = (0.25, 0.5, 0.75)
_MAX_BARS = 40
_BARS_SDS = 3.5  # how far a histogram reaches on each side of the mean


class Distributions(NamedTuple):
    """The numeric columns' histograms, by column index, and quartiles, by column and group."""

    bars: dict[int, Bars]
    quartiles: dict[SeriesKey, list[float]]
    unfinished: set[int]  # the columns whose search for quartiles ran out of rounds
    fractional: set[int]  # the columns that were seen to have values between 0 and 1


@dataclass(frozen=True)
class Describe(Analysis):
    """The analysis that describes each column, in all and in each group of the column `by`."""

    kind = "describe"
    title = "Description"
    writes_table = True

    by: str | None = None

    @classmethod
    def read(cls, entry: Entry) -> Self:
        by = entry.grouping().with_missing_category() if "by" in entry.fields else None
        features = entry.features(entry.schema.with_label, "columns")
        schema = Schema(by, features, entry.schema.missing)
        series = len(schema.numeric) * schema.strata
        if series > _MAX_SERIES:
            raise entry.element.error(
                f"there is too much to describe: there are {series:,} combinations of a numeric "
                f"column and a group, and the limit is {_MAX_SERIES:,}",
                "list fewer `features`, or use a `by` with fewer categories",
            )
        return cls(schema, by.name if by else None)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        features = self.schema.features
        return {} if features == whole.with_label else {"features": [f.name for f in features]}

    def bounded(self) -> "Describe":
        return NoisyDescribe(self.schema, self.by)

    @property
    def _in_each_group(self) -> str:
        return f", in each group of {quoted(self.by)}" if self.by else ""

    def releases(self) -> list[Release]:
        reveals = []
        if self.schema.numeric:
            reveals.append("the count, mean and variance of each numeric column")
        if self.schema.categorical:
            reveals.append("how often each category occurs")
        phrases = tuple(phrase + self._in_each_group for phrase in reveals)
        moments = Moments(self.schema)
        releases = [Release(pooled.MOMENTS_SUM, phrases, moments.size, budget=1, statistic=moments)]
        if self.schema.numeric:
            releases += self._distribution_releases()
        return releases

    def _distribution_releases(self) -> list[Release]:
        reveals = "how many values are in each bar of a histogram, and in ranges near quartiles"
        series = len(self.schema.numeric) * (self.schema.strata + 1)
        return ordered.releases(
            reveals + self._in_each_group, series * most_counts(len(_QUARTILES))
        )

    def queries(self) -> list[Query]:
        """Have `min_count` check the groups. A small category is hidden in the table instead."""
        return [Query(self.schema.features, Within.CLASSES)]

    def run(self, cohort: Cohort) -> "Description":
        summary = cohort.total(pooled.MOMENTS_SUM, Moments(self.schema))
        cohort.compare_columns(pooled.MOMENTS_SUM)
        if not (summary.rows.any() or summary.noise_rows):
            hint = "look at what `where` removes, with `p2p-gnb check`"
            raise FederationError("no site has any rows to describe", hint)
        spreads = _spreads(self.schema, summary)
        bars, quartiles, unfinished, fractional = Distributions({}, {}, set(), set())
        if self.schema.numeric:
            bars, quartiles, unfinished, fractional = self._distributions(cohort, spreads)
        if unfinished:
            names = [quoted(self.schema.features[column].name) for column in sorted(unfinished)]
            cohort.warn(
                f"the quartiles of {listed(names)} are only approximate: the values span so many "
                "powers of ten that the search for the quartiles ran out of rounds"
            )
        group_sizes = summary.rows[:-1] if self.by else summary.rows
        smallest = group_sizes.min()
        if smallest < 10 * summary.noise_rows:
            cohort.warn(
                f"the privacy noise, of about {summary.noise_rows:,.0f} rows in each count, is "
                f"large for a group of about {smallest:,.0f} rows: fewer columns or a larger "
                "privacy.epsilon would help"
            )
        cohort.tell(Topic.MODEL, "described the rows")
        return Description(self.schema, summary, spreads, quartiles, bars, fractional, cohort.least)

    def _distributions(self, cohort: Cohort, spreads: dict[SeriesKey, Spread]) -> Distributions:
        return find_distributions(cohort, spreads)


class NoisyDescribe(Describe):
    """The form of `Describe` for a run with `epsilon`.

    Each round of a search would need its own noise. So the quartiles come from one histogram of
    each column and group, between the column's bounds.
    """

    def _distribution_releases(self) -> list[Release]:
        histograms = self._histograms()
        reveals = f"how many values are in each bar of a histogram{self._in_each_group}"
        return [
            Release(_HISTOGRAMS_SUM, (reveals,), histograms.size, budget=1, statistic=histograms)
        ]

    def _edges(self) -> Iterator[tuple[int, list[float]]]:
        """Yield each numeric column's index, and the edges of its histogram's cells.

        Each bound has a cell of no width to itself, since clipping may put many values there.
        """
        for column in self.schema.numeric:
            low, high = self.schema.features[column].bounds or (0, 1)  # a study requires bounds
            yield column, [low, low, *round_cuts(low, high, _MAX_BARS), high, high]

    def _histograms(self) -> Histograms:
        specs = [
            HistogramSpec(column, group, (math.nextafter(edges[0], math.inf), *edges[2:-1]))
            for column, edges in self._edges()
            for group in range(self.schema.strata)
        ]
        return Histograms(tuple(specs))

    def _distributions(self, cohort: Cohort, spreads: dict[SeriesKey, Spread]) -> Distributions:
        totals = iter(cohort.total(_HISTOGRAMS_SUM, self._histograms()))
        bars = {}
        quartiles = {}
        for column, edges in self._edges():
            by_group = {group: next(totals) for group in range(self.schema.strata)}
            overall = np.array([math.fsum(cell) for cell in zip(*by_group.values(), strict=True)])
            by_group[ALL] = overall
            for group, people in by_group.items():
                quartiles[column, group] = histogram_quantiles(edges, people, _QUARTILES)
            heights = overall[1:-1].copy()  # the values at each bound are drawn in the end bar
            heights[0] += overall[0]
            heights[-1] += overall[-1]
            bars[column] = Bars(edges[1:-1], np.maximum(heights, 0))
        return Distributions(bars, quartiles, set(), set())


def _spreads(schema: Schema, summary: Summary) -> dict[SeriesKey, Spread]:
    """Return the count, mean and SD of each numeric column, overall and in each non-empty group."""
    # ALL is -1, so the overall figures go last.
    known = np.vstack([summary.known, summary.known.sum(axis=0)]).astype(np.int64).tolist()
    mean = np.vstack([summary.mean, summary.overall_mean]).tolist()
    variance = np.vstack([summary.variance, summary.overall_variance]).tolist()
    spreads = {}
    for i, column in enumerate(schema.numeric):
        for group in group_indices(schema):
            if n := known[group][i]:
                spreads[column, group] = Spread.from_moments(n, mean[group][i], variance[group][i])
    return spreads


def find_distributions(cohort: Cohort, spreads: dict[SeriesKey, Spread]) -> Distributions:
    """Find each numeric column's histogram, and its quartiles in each group, by summing counts."""
    least = cohort.least
    rows = cohort.rows(ordered.RANGES_SUM)
    quartiles = {}
    bar_cuts = {}
    searches = {}
    for key, spread in spreads.items():
        _, group = key
        if not spread.has_quantiles(least):
            continue
        if not spread.sd:
            quartiles[key] = [spread.mean] * len(_QUARTILES)
            continue
        if group == ALL:
            low, high = spread.around_mean(_BARS_SDS)
            bar_cuts[key] = round_cuts(low, high, min(_MAX_BARS, spread.people // least + 1))
        searches[key] = Search(spread, _QUARTILES, least, bar_cuts.get(key))
    ordered.search(cohort, rows, searches, Search.refine)

    bar_bins = [
        OrderedBins(key, searches[key], _bar_starts(searches[key], cuts, least))
        for key, cuts in bar_cuts.items()
    ]
    quartile_bins = [search.bins(key) for key, search in searches.items()]
    totals = ordered.count_exactly_if_safe(cohort, rows, bar_bins + quartile_bins)

    bars = {}
    for (key, ranges, _), bins in zip(bar_bins, totals[: len(bar_bins)], strict=True):
        column, _group = key
        if len(bins.firsts):
            bars[column] = _bars(ranges, bins, bar_cuts[key], spreads[key])
    for (key, search), bins in zip(searches.items(), totals[len(bar_bins) :], strict=True):
        if found := search.quantiles(bins):
            quartiles[key] = found
    unfinished = {column for (column, _), search in searches.items() if search.asked}
    fractional = {column for (column, _), search in searches.items() if _has_fractions(search)}
    return Distributions(bars, quartiles, unfinished, fractional)


def _has_fractions(ranges: Ranges) -> bool:
    """Return whether anyone was counted in a range that lies strictly between 0 and 1."""
    return bool(ranges.people[(ranges.edges[:-1] > 0) & (ranges.edges[1:] <= 1)].any())


def _bar_starts(ranges: Ranges, cuts: list[float], least: int) -> list[int]:
    """Return where in `ranges` each histogram bar starts. Under `min_count`, small bars join."""
    min_people = 5 * least if least > 1 else 0
    starts = [0]
    for index in ranges.edges.searchsorted(cuts).tolist():
        before = ranges.before[index]
        if min(before - ranges.before[starts[-1]], ranges.total - before) >= min_people:
            starts.append(index)
    return starts


def _bars(ranges: Ranges, bins: MergedBins, cuts: list[float], spread: Spread) -> Bars:
    """Return a column's histogram.

    The first and last bars have no outer limit, since a minimum or maximum is some person's value.
    They are given an edge here only so that they can be drawn like the rest.
    """
    inner = ranges.edges[bins.starts[bins.firsts[1:]]].tolist()
    step = cuts[1] - cuts[0] if len(cuts) > 1 else spread.around_mean(_BARS_SDS)[1] - spread.mean
    low = cuts[0] - step
    high = cuts[-1] + step
    if 0 < len(inner) < len(cuts):  # joined end bars would otherwise reach far past their rows
        low = min(max(ranges.value_at(0), low), inner[0] - step)
        high = max(min(ranges.value_at(ranges.total - 1), high), inner[-1] + step)
    return Bars([low, *inner, high], np.add.reduceat(bins.people, bins.firsts))
