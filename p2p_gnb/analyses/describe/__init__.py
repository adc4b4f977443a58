"""A paper's first table: each column's counts, gaps, mean, SD and quartiles, by group and in all.

Its schema's label is `by`, with the gaps as one more class, so that every row is in a group.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import ordered, pooled
from p2p_gnb.analyses.contract import Analysis, Cohort
from p2p_gnb.analyses.describe import shapes
from p2p_gnb.analyses.describe.shapes import BARS, QUARTILES, Shapes
from p2p_gnb.analyses.describe.table import Bars, Description, Spread, spreads
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.ordered import Key
from p2p_gnb.errors import FederationError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.histograms import ALL, Histograms, Line, round_cuts
from p2p_gnb.stats.moments import Moments
from p2p_gnb.stats.ranges import interpolated
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.text import listed, quoted

MAX_LINES = 10_000  # numbers times groups

_HISTOGRAMS = "histograms"


@dataclass(frozen=True)
class Describe(Analysis):
    kind, title = "describe", "Description"
    writes_table = True

    by: str | None = None

    @classmethod
    def read(cls, entry: Entry) -> Self:
        whole, by = entry.schema, entry.grouping().keeping_gaps() if "by" in entry.fields else None
        schema = Schema(by, entry.features(whole.with_label, "columns"), whole.missing)
        if (lines := len(schema.numeric) * schema.strata) > MAX_LINES:
            raise entry.element.error(
                f"numbers times groups is {lines:,}, and the limit is {MAX_LINES:,}",
                "list fewer `features`, or use a `by` with fewer categories",
            )
        return cls(schema, by.name if by else None)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        features = self.schema.features
        return {} if features == whole.with_label else {"features": [f.name for f in features]}

    def bounded(self) -> "Describe":
        return NoisyDescribe(self.schema, self.by)

    @property
    def _groups(self) -> str:
        return f", in each group of {quoted(self.by)}" if self.by else ""

    def releases(self) -> list[Release]:
        schema, moments = self.schema, Moments(self.schema)
        reveals = ["the count, mean and variance of each number"] * bool(schema.numeric)
        reveals += ["how often each category occurs"] * bool(schema.categorical)
        phrases = (*(phrase + self._groups for phrase in reveals),)
        first = Release(pooled.NAME, phrases, moments.size, budget=1, statistic=moments)
        return [first, *self._of_shapes()] if schema.numeric else [first]

    def _of_shapes(self) -> list[Release]:
        reveals = f"how many values are in some ranges: bars, and near quartiles{self._groups}"
        lines = len(self.schema.numeric) * (self.schema.strata + 1)
        return ordered.releases(reveals, lines * shapes.MOST_COUNTS)

    def queries(self) -> list[Query]:
        """Categories are only counted, and the table hides any count that is small."""
        return [Query(self.schema.features, Within.CLASSES)]

    def run(self, cohort: Cohort) -> Description:
        summary = cohort.total(pooled.NAME, Moments(self.schema))
        if not (summary.rows.any() or summary.noise_rows):
            hint = "look at what `where` removes, with `p2p-gnb check`"
            raise FederationError("no site has any rows to describe", hint)
        found = spreads(self.schema, summary)
        bars, quartiles, unfinished = Shapes({}, {}, set())
        if self.schema.numeric:
            bars, quartiles, unfinished = self._shapes(cohort, found)
        if unfinished:
            names = listed(
                [quoted(self.schema.features[place].name) for place in sorted(unfinished)]
            )
            cohort.warn(
                f"the quartiles of {names} are rough: its values span too many powers of ten"
            )
        if (faint := summary.rows[: -1 if self.by else None].min()) < 10 * summary.noise_rows:
            cohort.warn(
                f"the noise, of about {summary.noise_rows:,.0f} rows in each count, is large "
                f"beside a group of about {faint:,.0f}: fewer columns or a larger privacy.epsilon "
                "would help"
            )
        cohort.tell(Topic.MODEL, "described the rows")
        return Description(self.schema, summary, found, quartiles, bars, cohort.least)

    def _shapes(self, cohort: Cohort, found: dict[Key, Spread]) -> Shapes:
        return shapes.find(cohort, found)


class NoisyDescribe(Describe):
    """Each round would need its own noise, so one histogram on the bounds gives the quartiles."""

    def _of_shapes(self) -> list[Release]:
        bars, reveals = self._histograms(), "how many values are in each bar of a histogram"
        return [
            Release(_HISTOGRAMS, (reveals + self._groups,), bars.size, budget=1, statistic=bars)
        ]

    def _edges(self) -> Iterator[tuple[int, list[float]]]:
        """The first and last cells are the values at the bounds, where clipping puts many."""
        for place in self.schema.numeric:
            low, high = self.schema.features[place].bounds or (0, 1)  # a study requires them
            yield place, [low, low, *round_cuts(low, high, BARS), high, high]

    def _histograms(self) -> Histograms:
        lines = (
            Line(place, label, (math.nextafter(edges[0], math.inf), *edges[2:-1]))
            for place, edges in self._edges()
            for label in range(self.schema.strata)
        )
        return Histograms((*lines,))

    def _shapes(self, cohort: Cohort, found: dict[Key, Spread]) -> Shapes:
        counted = iter(cohort.total(_HISTOGRAMS, self._histograms()))
        bars, quartiles = {}, dict[Key, list[float]]()
        for place, edges in self._edges():
            each = {label: next(counted) for label in range(self.schema.strata)}
            each[ALL] = people = np.array([*map(math.fsum, zip(*each.values(), strict=True))])
            quartiles |= {(place, k): interpolated(edges, v, QUARTILES) for k, v in each.items()}
            inner = people[1:-1].copy()
            inner[0] += people[0]
            inner[-1] += people[-1]
            bars[place] = Bars(edges[1:-1], np.maximum(inner, 0))
        return Shapes(bars, quartiles, set())
