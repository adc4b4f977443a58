"""A description's figures, as `table.csv` and as the report's first table and histograms."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import TABLE, Result
from p2p_gnb.analyses.entry import EVERYONE
from p2p_gnb.analyses.ordered import Key
from p2p_gnb.batch import Array, Ints
from p2p_gnb.csv_text import to_csv
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Axis, Chart, Charts, Content, Medium, Section, Series, Table
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.histograms import ALL
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted, quoted

FEWEST_FOR_QUARTILES = 5  # times k, since one may be k rows from its rank

_HEADER = "column,category,group,rows,missing,mean,sd,q1,median,q3"
_MAX_COLUMNS = 60
_MAX_CATEGORIES = 24
_MAX_GROUPS = 19
_GROUPS_ACROSS = 4


class Spread(NamedTuple):
    people: int
    mean: float
    sd: float | None


class Bars(NamedTuple):
    edges: Sequence[float]
    people: Array


def spreads(schema: Schema, summary: Summary) -> dict[Key, Spread]:
    """Of each number, in all and in each group that has any value of it."""
    known = np.vstack([summary.known, summary.known.sum(axis=0)]).astype(np.int64).tolist()
    mean = np.vstack([summary.mean, summary.overall_mean]).tolist()
    variance = np.vstack([summary.variance, summary.overall_variance]).tolist()
    return {
        (place, label): Spread(
            n, mean[label][i], math.sqrt(variance[label][i] * n / (n - 1)) if n > 1 else None
        )
        for i, place in enumerate(schema.numeric)
        for label in _labels(schema)
        if (n := known[label][i])
    }


def _labels(schema: Schema) -> list[int]:
    """The rows with a gap in `by` count in ALL, and are no group."""
    return [ALL, *range(schema.strata - 1)]


@dataclass
class Description(Result):
    """No count under `least` is shown, or can be worked out from the others."""

    schema: Schema
    summary: Summary
    spreads: dict[Key, Spread]
    quartiles: dict[Key, list[float]]
    bars: dict[int, Bars]
    least: int

    @cached_property
    def _rows(self) -> list[int]:
        """In each group, and last in ALL."""
        return [*map(int, self.summary.rows), int(self.summary.rows.sum())]

    @cached_property
    def _categories(self) -> dict[int, list[list[int]]]:
        tables = (np.vstack([t, t.sum(axis=0)]).astype(np.int64) for t in self.summary.categories)
        return dict(zip(self.schema.categorical, (t.tolist() for t in tables), strict=True))

    @cached_property
    def _marks(self) -> dict[int, Ints]:
        """For each column: (its categories and then its missing values, groups and ALL).

        A number has one category, its known values. If it is only ever 0, 1 or 2, its mean and SD
        give the count of each, so it has those three.
        """
        found = {}
        for place in range(len(self.schema.features)):
            known = self._counts(place)
            counts = np.vstack([known, self._rows[:-1] - known.sum(axis=0)])
            found[place] = small_counts.marks(counts, self.least)
        return found

    def _counts(self, place: int) -> Ints:
        if place in self._categories:
            return np.array(self._categories[place][:-1]).T
        summary, i = self.summary, self.schema.numeric.index(place)
        known, mean = summary.known[:, i], summary.mean[:, i]
        twos = known * (summary.variance[:, i] + mean * (mean - 1)) / 2
        ones = known * mean - 2 * twos
        coded = np.array([known - ones - twos, ones, twos])
        is_coded = coded.min() > -1e-6 and np.abs(coded - np.rint(coded)).max() < 1e-6
        return np.array(np.rint(coded if is_coded else known[None]), np.int64)

    def _mark(self, place: int, row: int, label: int) -> int:
        """`row` is a category, or -1 for the missing values."""
        return int(self._marks[place][row, label]) if self.least > 1 else small_counts.SHOWN

    def _shown(self, count: int | None, place: int, row: int, label: int) -> int | str | None:
        if count is None:
            return None
        return small_counts.published(count, self._mark(place, row, label), self.least)

    def _name(self, label: int) -> str:
        return EVERYONE if label == ALL else self.schema.class_names[label]

    def _known(self, place: int, label: int) -> int:
        if place in self._categories:
            return sum(self._categories[place][label])
        return self.spreads[place, label].people if (place, label) in self.spreads else 0

    def _gaps(self, place: int, label: int) -> int | None:
        gaps = self._rows[label] - self._known(place, label)
        # With noise, the rows and the categories' counts never quite agree.
        if place in self._categories:
            cells = len(self._categories[place][label]) + 1
            return None if self._is_lost(gaps, cells, label) else gaps
        return gaps or (None if self.summary.noise_rows else 0)  # a number's are 0 if they are lost

    def _figures(self, place: int, label: int) -> list[float | None]:
        """The mean, the SD and the quartiles."""
        spread = self.spreads.get((place, label))
        if not spread or self._is_lost(spread.people, 1, label):
            return [None] * 5
        if self.least > 1 and len(marks := self._marks[place]) > 2 and marks[:-1, label].any():
            return [None] * 5
        quartiles = self.quartiles.get((place, label), [None] * 3)
        if (place, label) in self._lone_values:
            return [None, None, *quartiles]
        return [spread.mean, spread.sd, *quartiles]

    @cached_property
    def _lone_values(self) -> set[Key]:
        """Where a mean and an SD would give the one value of a group that is not 0."""
        found = set[Key]()
        if self.least == 1:
            return found
        for label, number in np.argwhere(self.summary.shows_one_value).tolist():
            place = self.schema.numeric[number]
            if len(self._marks[place]) == 2:  # or it holds only codes, whose counts are filtered
                found |= {(place, label), (place, ALL)}
        return found

    def _is_lost(self, people: int, cells: int, label: int) -> bool:
        """Whether noise alone could give a count that is made from so many cells of each group."""
        cells *= self.schema.strata if label == ALL else 1
        noise = self.summary.noise_rows * math.sqrt(cells)
        return bool(noise and people <= 3 * noise)

    def files(self) -> dict[str, bytes]:
        return {TABLE: to_csv([_HEADER.split(","), *self._records()])}

    def _records(self) -> Iterator[list[str | float | None]]:
        for place, column in enumerate(self.schema.features):
            for i, category in enumerate([c.name for c in column.categories] or [""]):
                for label in _labels(self.schema):
                    rows: int | str | None = self._known(place, label)
                    if self._mark(place, -1, label):  # they would give the missing ones back
                        rows = small_counts.HIDDEN
                    if category:
                        rows = self._shown(self._categories[place][label][i], place, i, label)
                    gaps = self._shown(self._gaps(place, label), place, -1, label)
                    figures = self._figures(place, label)
                    yield [column.name, category, self._name(label), rows, gaps, *figures]

    def sections(self) -> Iterator[Section]:
        labels = _labels(self.schema)[: 1 + _MAX_GROUPS]
        firsts = range(0, len(labels), _GROUPS_ACROSS)
        tables: list[Content] = [self._table(labels[i : i + _GROUPS_ACROSS]) for i in firsts]
        yield Section("table", "Who is in the study", self._lead(), tables, Medium.BOTH)
        names = [column.name for column in self.schema.features]
        charts = [_chart(names[i], bars) for i, bars in self.bars.items()]
        if drawn := [*filter(None, charts)][:_MAX_COLUMNS]:
            lead = "Of all rows. The bars at the ends also hold any values beyond them."
            if self.least > 1:
                lead += " For min_count, bars with few rows are joined."
            yield Section("histograms", "How the numbers are spread", lead, [Charts(drawn)])

    def _lead(self) -> str:
        schema, by = self.schema, self.schema.label
        lead = f"{counted(self._rows[ALL], 'row')} at all sites together"
        lead += f", by {quoted(by.name)}." if by else "."
        if by and (ungrouped := self._rows[-2]) > 3 * self.summary.noise_rows:
            lead += f" Of them, {ungrouped:,} lack it, and count under All alone."
        lead += " Percentages are of the rows that have a value." * bool(schema.categorical)
        if self.summary.noise_rows:
            lead += (
                f" Every figure includes noise, of about {self.summary.noise_rows:,.0f} rows in a "
                "count, so counts need not add up, and an empty category may seem to have rows. "
                "Gaps and means that are lost in it are left out. Values are clipped to their "
                "bounds."
            )
        if self.least > 1 and schema.numeric:
            lead += (
                f" For min_count, a quartile may be about {self.least} rows from its rank, and "
                f"needs {FEWEST_FOR_QUARTILES * self.least:,} values."
            )
        if self.least > 1 and any(marks.any() for marks in self._marks.values()):
            lead += (
                f" Small counts are shown as <{self.least}. Any count that would give one back is "
                f"shown as {small_counts.HIDDEN}."
            )
        if self._lone_values:
            lead += " A mean that would give one person's value is left empty."
        widest = max(len(column.categories) for column in schema.features)
        sizes = len(schema.features), widest, schema.strata - 1
        if np.greater(sizes, (_MAX_COLUMNS, _MAX_CATEGORIES, _MAX_GROUPS)).any():
            lead += f" This is the first part of {TABLE}, which has it all."
        return lead

    def _table(self, labels: list[int]) -> Table:
        by = self.schema.label
        rows = [["Rows", *(f"{self._rows[label]:,}" for label in labels)]]
        for place, column in enumerate(self.schema.features[:_MAX_COLUMNS]):
            if by and column.name == by.name:
                continue
            cells = zip(*(self._cells(place, label) for label in labels), strict=True)
            titles = [f": {c.name}" for c in column.categories[:_MAX_CATEGORIES]]
            titles = titles or [", mean (SD)", ", median [quartiles]"]
            rows += [[column.name + t, *row] for t, row in zip(titles, cells, strict=True)]
            if self._gaps(place, ALL):
                gaps = (self._shown(self._gaps(place, k), place, -1, k) for k in labels)
                texts = (n if isinstance(n, str) else _rounded(n, 100) for n in gaps)
                rows.append([f"{column.name}, gaps", *texts])
        names = (f"{by.name}: {self._name(i)}" if by and i != ALL else "All" for i in labels)
        return Table(["", *names], rows)

    def _cells(self, place: int, label: int) -> list[str]:
        if place in self._categories:
            people, known = self._categories[place][label], self._known(place, label)
            texts = []
            for row, count in enumerate(people[:_MAX_CATEGORIES]):
                text = self._shown(count, place, row, label)
                if not isinstance(text, str):
                    text = f"{count:,}" if known else "–"
                    if known and not self._mark(place, -1, label):  # or a share gives it back
                        text += f" ({count / known:.1%})"
                texts.append(text)
            return texts
        figures = self._figures(place, label)
        if all(figure is None for figure in figures):
            return ["–", "–"]
        scale = self.spreads[place, ALL].sd or abs(figures[0] or 1)
        mean, sd = (_rounded(x, scale) for x in figures[:2])
        q1, median, q3 = (_rounded(x, scale, True) for x in figures[2:])
        return [
            "–" if figures[0] is None else f"{mean} ({sd})",
            "–" if figures[3] is None else f"{median} [{q1}, {q3}]",
        ]


def _rounded(value: float | None, scale: float, short: bool = False) -> str:
    """Give the digits that matter beside the column's spread."""
    if value is None:
        return "–"
    decimals = max(0, math.ceil(1.5 - math.log10(scale)))
    if decimals > 9 or abs(value) >= 1e15:
        return f"{value:.6g}"
    text = f"{value:z,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if short and decimals else text


def _chart(name: str, bars: Bars) -> Chart | None:
    if not (used := np.flatnonzero(bars.people)).size:
        return None
    x, y = [bars.edges[used[0]]], [0.0]
    for place in range(used[0], used[-1] + 1):
        low, high = bars.edges[place : place + 2]
        x += low, high
        y += [bars.people[place] / (high - low)] * 2
    axes = Axis("", x[0], x[-1]), Axis(None, 0, max(y))
    return Chart(name, *axes, [Series(0, [*x, x[-1]], [*y, 0])], 120, filled=True)
