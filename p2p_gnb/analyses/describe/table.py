"""A description's result: `table.csv`, and the table and histograms that people read.

It shows no count under `min_count`, and no figure from which such a count could be worked out.
`group` is the index of a category of the column `by`, or ALL.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import TABLE, Result
from p2p_gnb.analyses.entry import ALL_GROUPS
from p2p_gnb.analyses.ordered import SeriesKey
from p2p_gnb.analyses.quantiles import MIN_VALUES, Spread
from p2p_gnb.batch import Array, Ints
from p2p_gnb.config.schema import Column, Schema
from p2p_gnb.sections import Axis, Cell, Chart, Charts, Content, Medium, Section, Series, Table
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.distributions import standardised_difference
from p2p_gnb.stats.histograms import ALL
from p2p_gnb.stats.moments import Summary
from p2p_gnb.util.text import counted, quoted, to_csv

_HEADER = ["column", "category", "group", "rows", "missing", "mean", "sd", "q1", "median", "q3"]
_MISSING = -1  # in place of a category's index: the column's missing values
_ONES = 1  # likewise: the 1s of a numeric column that holds only 0 and 1
# What the report shows at most. `table.csv` has everything.
_MAX_COLUMNS = 60
_MAX_CATEGORIES = 24
_MAX_GROUPS = 19
_GROUPS_PER_TABLE = 4

_UNNAMED_LABEL = "(label)"  # the column that `simulate` makes of y, if no schema names it


class Bars(NamedTuple):
    """A histogram to draw. Bar i counts the `people` between `edges[i]` and `edges[i + 1]`."""

    edges: Sequence[float]
    people: Array


def group_indices(schema: Schema) -> list[int]:
    """Return ALL, and then each group. The rows that are missing `by` count only in ALL."""
    return [ALL, *range(schema.strata - 1)]


@dataclass
class Description(Result):
    """The result of `Describe`, as `table.csv` and as sections of the report.

    No count from 1 to `least - 1` is shown, or can be worked out from the figures that are.
    """

    schema: Schema
    summary: Summary
    spreads: dict[SeriesKey, Spread]
    quartiles: dict[SeriesKey, list[float]]
    bars: dict[int, Bars]
    fractional: set[int]  # the columns that are known to have values between 0 and 1
    least: int

    def files(self) -> dict[str, bytes]:
        header = [*_HEADER, "smd"] if self._compared else _HEADER
        return {TABLE: to_csv([header, *self._csv_rows()])}

    def rows_used(self) -> int:
        return self._group_sizes[ALL]

    def sections(self) -> Iterator[Section]:
        groups = group_indices(self.schema)[: 1 + _MAX_GROUPS]
        tables: list[Content] = [
            self._table(groups[first : first + _GROUPS_PER_TABLE])
            for first in range(0, len(groups), _GROUPS_PER_TABLE)
        ]
        yield Section("table", "Who is in the study", self._lead(), tables, Medium.BOTH)
        charts = [
            _histogram_chart(_title(self.schema.features[column]), bars)
            for column, bars in self.bars.items()
            if bars.people.any() and column not in self._binary
        ]
        if charts:
            lead = "Each histogram is of all rows. Its end bars also hold any values beyond them."
            if self.least > 1:
                lead += " Because of min_count, bars with few rows are joined."
            content = Charts(charts[:_MAX_COLUMNS])
            yield Section("histograms", "How the numeric columns are spread", lead, [content])

    def _csv_rows(self) -> Iterator[list[str | float | None]]:
        for column, feature in enumerate(self.schema.features):
            for category, name in enumerate(feature.category_names or [""]):
                smd = [self._smd(column, category)] if self._compared else []
                for group in group_indices(self.schema):
                    rows: int | str | None
                    if name:
                        count = self._category_counts[column][group][category]
                        rows = self._published(count, column, category, group)
                    elif self._mark(column, _MISSING, group):
                        rows = small_counts.HIDDEN  # it would give away the hidden missing count
                    else:
                        rows = self._known(column, group)
                    missing = self._published(self._missing(column, group), column, _MISSING, group)
                    figures = self._figures(column, group)
                    line = [feature.name, name, self._group_name(group)]
                    yield [*line, rows, missing, *figures, *smd]

    def _lead(self) -> str:
        """Return the paragraph that introduces the table, and says what is hidden or inexact."""
        schema = self.schema
        noise = self.summary.noise_rows
        lead = f"{counted(self._group_sizes[ALL], 'row')} at all sites together"
        if by := schema.label:
            name = _title(by) if by.name == _UNNAMED_LABEL else quoted(by.name)
            lead += f", by {name}."
            ungrouped = self._group_sizes[-2]
            if ungrouped > 3 * noise:
                lead += f" Of them, {ungrouped:,} are missing {name}, and count only under All."
        else:
            lead += "."
        if schema.categorical or self._binary:
            lead += " Percentages are of the rows that have a value."
        if self._compared:
            other, reference = (quoted(self._group_name(group)) for group in self._compared)
            lead += f" SMD is the standardised mean difference, {other} minus {reference}."
        if noise:
            lead += (
                f" Every figure includes noise, of about {noise:,.0f} rows in a count, so counts "
                "need not add up, and an empty category may seem to have rows. A mean, or a count "
                "of missing values, is left out if noise alone could explain it. Values are "
                "clipped to their bounds."
            )
        if self.least > 1:
            lead += self._min_count_notes()
        most_categories = max(len(feature.categories) for feature in schema.features)
        if (
            len(schema.features) > _MAX_COLUMNS
            or most_categories > _MAX_CATEGORIES
            or schema.strata - 1 > _MAX_GROUPS
        ):
            lead += f" This is the first part of {TABLE}, which has it all."
        return lead

    def _min_count_notes(self) -> str:
        notes = ""
        if len(self.schema.numeric) > len(self._binary):
            notes += (
                f" Because of min_count, a quartile may be out by about {self.least} rows, or by "
                "several times that if there are many sites, since each rounds its counts. It is "
                f"shown only for {MIN_VALUES * self.least:,} values or more."
            )
        if any(marks.any() for marks in self._marks.values()):
            notes += (
                f" Small counts are shown as <{self.least}. Any count from which one could be "
                f"worked out is shown as {small_counts.HIDDEN}."
            )
        if self._has_empty_category():
            notes += f" {small_counts.EMPTY_CATEGORY_NOTE}"
        if self._single_value_means:
            notes += " A mean that would give one person's value is left empty."
        return notes

    def _has_empty_category(self) -> bool:
        if self.schema.label and 0 in self._group_sizes[:-2]:
            return True
        return any(0 in counts[ALL] for counts in self._category_counts.values())

    def _table(self, groups: list[int]) -> Table:
        by = self.schema.label
        header = ["Characteristic"]
        for group in groups:
            name = f"{_title(by)}: {self._group_name(group)}" if by and group != ALL else "All"
            header.append(f"{name} (n = {self._group_sizes[group]:,})")
        rows: list[list[str | Cell]] = []
        for column, feature in enumerate(self.schema.features[:_MAX_COLUMNS]):
            if not (by and feature.name == by.name):
                rows += self._lines(column, groups)
        if self._compared:
            return Table([*header, "SMD"], rows)
        return Table(header, [row[:-1] for row in rows])

    def _lines(self, column: int, groups: list[int]) -> Iterator[list[str | Cell]]:
        """Yield a column's lines of the table: a heading, a cell for each group, and the SMD."""
        feature = self.schema.features[column]
        name = _title(feature)
        if feature.categories:
            yield [f"{name}, n (%)", *[""] * len(groups), ""]
            for category, title in enumerate(feature.category_names[:_MAX_CATEGORIES]):
                cells = [self._count_cell(column, category, group) for group in groups]
                yield [Cell(title, indented=True), *cells, self._smd_cell(column, category)]
        elif column in self._binary:
            cells = [self._count_cell(column, _ONES, group) for group in groups]
            yield [f"{name}, n (%)", *cells, self._smd_cell(column)]
        else:
            means, medians = zip(*(self._numeric_cells(column, g) for g in groups), strict=True)
            yield [f"{name}, mean (SD)", *means, self._smd_cell(column)]
            yield [Cell("median (IQR)", indented=True), *medians, ""]
        if self._missing(column, ALL):
            cells = [self._missing_cell(column, group) for group in groups]
            yield [Cell("missing, n", indented=True), *cells, ""]

    def _count_cell(self, column: int, category: int, group: int) -> str:
        count = self._category_counts[column][group][category]
        published = self._published(count, column, category, group)
        if isinstance(published, str):
            return published
        if not self._known(column, group):
            return "–"
        share = self._share(column, category, group)
        return f"{count:,}" if share is None else f"{count:,} ({share:.1%})"

    def _share(self, column: int, category: int, group: int) -> float | None:
        """Return a category's share of the known values, or None if either count is hidden."""
        known = self._known(column, group)
        if not known or self._mark(column, category, group) or self._mark(column, _MISSING, group):
            return None
        return self._category_counts[column][group][category] / known

    @cached_property
    def _compared(self) -> list[int]:
        """The two groups that an SMD compares, with the reference last; or none."""
        by = self.schema.label
        if not by or len(group_indices(self.schema)) != 3:
            return []
        return [1 - by.reference_index, by.reference_index]

    def _smd(self, column: int, category: int) -> float | None:
        """Return the standardised difference in a category's share, or a numeric column's mean.

        It comes only from figures that are shown, and so can give no hidden one back.
        """
        if column in self._binary:
            category = _ONES
        means = []
        variances = []
        for group in self._compared:
            if column in self._category_counts:
                mean = self._share(column, category, group)
                variance = None if mean is None else mean * (1 - mean)
            else:
                mean, sd, *_ = self._figures(column, group)
                variance = None if sd is None else sd * sd
            if mean is None or variance is None:
                return None
            means.append(mean)
            variances.append(variance)
        return standardised_difference(means[0] - means[1], variances)

    def _smd_cell(self, column: int, category: int = 0) -> str:
        smd = self._smd(column, category) if self._compared else None
        return "–" if smd is None else f"{smd:z.3f}"

    def _numeric_cells(self, column: int, group: int) -> list[str]:
        """Return two cells of the table: "mean (SD)", and "median (q1 to q3)"."""
        mean, sd, q1, median, q3 = self._figures(column, group)
        cells = ["–", "–"]
        if mean is None and median is None:
            return cells
        scale = self.spreads[column, ALL].sd or abs(mean or 1)
        if mean is not None:
            cells[0] = f"{_formatted(mean, scale)} ({_formatted(sd, scale)})"
        if median is not None:
            low, middle, high = (_formatted(x, scale, trim_zeros=True) for x in (q1, median, q3))
            cells[1] = f"{middle} ({low} to {high})"
        return cells

    def _missing_cell(self, column: int, group: int) -> str:
        published = self._published(self._missing(column, group), column, _MISSING, group)
        return published if isinstance(published, str) else _formatted(published, 100)

    def _group_name(self, group: int) -> str:
        return ALL_GROUPS if group == ALL else self.schema.class_names[group]

    @cached_property
    def _group_sizes(self) -> list[int]:
        """The row counts: of each group, of the rows with no value of `by`, and of all rows."""
        return [*map(int, self.summary.rows), int(self.summary.rows.sum())]

    @cached_property
    def _category_counts(self) -> dict[int, list[list[int]]]:
        """The counts of each categorical or 0/1 column, indexed as `[column][group][category]`."""
        tables: dict[int, Array]
        tables = dict(zip(self.schema.categorical, self.summary.categories, strict=True))
        tables |= {column: counts.T for column, counts in self._binary.items()}
        return {
            column: np.vstack([table, table.sum(axis=0)]).astype(np.int64).tolist()
            for column, table in tables.items()
        }

    @cached_property
    def _binary(self) -> dict[int, Ints]:
        """The (2, groups) counts of 0s and of 1s in each numeric column that holds nothing else.

        The sum of x(x - 1) is 0 for such a column. It is so for another only if some values lie
        between 0 and 1, as eight halves cancel a 2, or if all are too near 0 to tell.
        """
        binary = {}
        for i, column in enumerate(self.schema.numeric):
            counts = self._numeric_counts(i)
            if self.summary.noise_rows or column in self.fractional or len(counts) == 1:
                continue
            zeros, ones, twos = counts.sum(axis=1)
            is_all_zero = zeros and not self.summary.overall_variance[i]
            if not twos and (ones or (is_all_zero and not self.summary.overall_mean[i])):
                binary[column] = counts[:2]
        return binary

    def _known(self, column: int, group: int) -> int:
        if column in self._category_counts:
            return sum(self._category_counts[column][group])
        spread = self.spreads.get((column, group))
        return spread.people if spread else 0

    def _missing(self, column: int, group: int) -> int | None:
        """Return how many of a group's rows are missing this column, or None if noise hides it."""
        missing = self._group_sizes[group] - self._known(column, group)
        if column in self._category_counts:
            # With noise, a group's size and its categories' counts never quite agree.
            terms = len(self._category_counts[column][group]) + 1
            return None if self._is_within_noise(missing, terms, group) else missing
        if self.summary.noise_rows and not missing:
            return None  # the summary gives 0 wherever noise hides a numeric column's count
        return missing

    def _figures(self, column: int, group: int) -> list[float | None]:
        """Return the mean, the SD and the three quartiles, with None for any that is not shown."""
        spread = self.spreads.get((column, group))
        if not spread or self._is_within_noise(spread.people, 1, group):
            return [None] * 5
        if self.least > 1 and self._is_coded(column) and self._marks[column][:-1, group].any():
            return [None] * 5  # the mean and the SD would give away a hidden count
        quartiles = self.quartiles.get((column, group), [None] * 3)
        if (column, group) in self._single_value_means:
            return [None, None, *quartiles]
        return [spread.mean, spread.sd, *quartiles]

    def _is_within_noise(self, count: int, terms: int, group: int) -> bool:
        """Return whether `count` could be pure noise, if each group adds `terms` noisy counts."""
        if group == ALL:
            terms *= self.schema.strata
        noise = self.summary.noise_rows * math.sqrt(terms)
        return bool(noise and count <= 3 * noise)

    def _published(self, count: int | None, column: int, row: int, group: int) -> int | str | None:
        """Return a count, or "<k" or "*" if hidden. `row` is a category's index, or `_MISSING`."""
        if count is None:
            return None
        return small_counts.published_count(count, self._mark(column, row, group), self.least)

    def _mark(self, column: int, row: int, group: int) -> int:
        """Return SHOWN, UNDER_K or STARRED: how to publish the count of category `row`.

        `row` may also be `_MISSING`, for the count of missing values.
        """
        return int(self._marks[column][row, group]) if self.least > 1 else small_counts.SHOWN

    @cached_property
    def _marks(self) -> dict[int, Ints]:
        """For each column, an array of how to publish each count: SHOWN, UNDER_K or STARRED.

        It has a row for each value counted, then missing values; a column for each group, then ALL.
        """
        marks = {}
        for column in range(len(self.schema.features)):
            known = self._value_counts(column)
            missing = self._group_sizes[:-1] - known.sum(axis=0)
            marks[column] = small_counts.suppression_marks(np.vstack([known, missing]), self.least)
        return marks

    def _value_counts(self, column: int) -> Ints:
        """Return (values, groups): the counts of known values that a column's figures reveal.

        A categorical or 0/1 column has a row for each category.
        """
        if column in self._category_counts:
            return np.array(self._category_counts[column][:-1]).T
        return self._numeric_counts(self.schema.numeric.index(column))

    def _numeric_counts(self, i: int) -> Ints:
        """Return (1, groups): the counts of known values in numeric column i.

        If it holds only 0, 1 and 2, its mean and SD give the count of each, so it has three rows.
        """
        known = self.summary.known[:, i]
        mean = self.summary.mean[:, i]
        twos = known * (self.summary.variance[:, i] + mean * (mean - 1)) / 2
        ones = known * mean - 2 * twos
        coded = np.array([known - ones - twos, ones, twos])
        is_coded = coded.min() > -1e-6 and np.abs(coded - np.rint(coded)).max() < 1e-6
        return np.array(np.rint(coded if is_coded else known[None]), np.int64)

    def _is_coded(self, column: int) -> bool:
        """Return whether a numeric column seems to hold only the codes 0, 1 and 2."""
        return len(self._marks[column]) > 2

    @cached_property
    def _single_value_means(self) -> set[SeriesKey]:
        """The columns and groups whose mean and SD would reveal one person's value.

        That happens when all the other values in a group are 0. The mean of ALL is hidden too.
        """
        keys: set[SeriesKey] = set()
        if self.least == 1:
            return keys
        for group, i in np.argwhere(self.summary.shows_one_value).tolist():
            column = self.schema.numeric[i]
            if not self._is_coded(column):  # `_marks` already protects the counts of codes
                keys |= {(column, group), (column, ALL)}
        return keys


def _title(column: Column) -> str:
    return "the label y" if column.name == _UNNAMED_LABEL else column.name


def _formatted(value: float | None, scale: float, trim_zeros: bool = False) -> str:
    """Format a value with the decimals that matter in a column whose SD is about `scale`."""
    if value is None:
        return "–"
    decimals = max(0, math.ceil(1.5 - math.log10(scale)))
    if decimals > 9 or abs(value) >= 1e15:
        return f"{value:.6g}"
    text = f"{value:z,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if trim_zeros and decimals else text


def _histogram_chart(title: str, bars: Bars) -> Chart:
    """Return the outline of a histogram that is not empty. A bar's area is its count."""
    occupied = np.flatnonzero(bars.people)
    x = [bars.edges[occupied[0]]]
    y = [0.0]
    for bar in range(occupied[0], occupied[-1] + 1):
        low, high = bars.edges[bar : bar + 2]
        height = bars.people[bar] / (high - low)
        x += [low, high]
        y += [height, height]
    outline = Series(0, [*x, x[-1]], [*y, 0])
    return Chart(title, Axis("", x[0], x[-1]), Axis(None, 0, max(y)), [outline], 120, filled=True)
