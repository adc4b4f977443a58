"""When a cell is small, how a site counts its cells, and how small bins are merged.

A *cell* is a group of people that a total can set apart. The mean of one patient is that patient's
record. So is the mean of five, to a member that holds four of them. A cell is therefore *small* if
it holds 1 to k-1 people besides any one member's own.
"""

from collections.abc import Sequence
from enum import Enum, auto
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints
from p2p_gnb.config.schema import LIKELY_GROUP_CODES, Column, Schema
from p2p_gnb.config.settings import Privacy
from p2p_gnb.stats.release import Within
from p2p_gnb.stats.small_counts import is_small, kept_cuts
from p2p_gnb.stats.tally import Part, Tally
from p2p_gnb.util.text import counted, quoted

LOGGED = "some totals would be over fewer people than privacy.min_count"  # names no column
STOP_SHARING = (
    "remove `site_totals: shared`, which makes min_count apply within each site (and run any "
    "`meta` as a study of its own)"
)
_NEVER_SMALL = 1 << 40
_ROWS_AT_ONCE = 8192  # which limits the memory that counting pairs takes

ColumnPairs = Sequence[tuple[Column, Column]]


class Limit(NamedTuple):
    """The rule that a group of people must have none or at least `least` (`min_count`) in it.

    Each member checks the other sites' people, since it can subtract its own. With `within_site`, a
    site's own totals may be seen, so it checks its own people.
    """

    least: int
    within_site: bool = False

    @classmethod
    def of(cls, privacy: Privacy) -> "Limit":
        return cls(privacy.least, privacy.shares_site_totals)

    def watched(self, own: Ints, total: Ints) -> Ints:
        """Return the counts to check: the total less this site's, or with `within_site` its own."""
        return own if self.within_site else total - own

    def finds_small(self, own: Ints, total: Ints) -> Array:
        return is_small(self.watched(own, total), self.least)

    def __str__(self) -> str:
        where = "at some site" if self.within_site else "(in all, or apart from one site's own)"
        return f"fewer than {self.least} people {where}"


class TraitKind(Enum):
    """The ways in which a column can set people apart."""

    ANY = auto()  # everyone
    KNOWN = auto()  # has a value in the column
    CATEGORY = auto()
    UNUSUAL = auto()  # differs from a code, such as 0, that a numeric column nearly always has
    MISSING = auto()
    GROUP_SIZE = auto()  # is in a small group of so many rows; without a column, a small site


class Trait(NamedTuple):
    """What the people in a group have in common, such as a category or a missing value."""

    kind: TraitKind = TraitKind.ANY
    column: Column = Column("")
    value: float = 0  # a category's index, the usual code, or a group's rows

    @property
    def term(self) -> str:
        """The category as a model names it, such as `cp=2`; or "" for any other trait."""
        if self.kind != TraitKind.CATEGORY:
            return ""
        return f"{self.column.name}={self.column.category_names[int(self.value)]}"

    def holds(self, values: Floats) -> Array:
        """Return a mask of the rows that have this trait, given their values of its column."""
        assert self.kind != TraitKind.GROUP_SIZE, "a row's own value does not give its group's size"
        if self.kind == TraitKind.CATEGORY:
            return np.asarray(values == self.value)
        if self.kind == TraitKind.MISSING:
            return np.isnan(values)
        known = ~np.isnan(values)
        return (
            np.asarray(known & (values != self.value)) if self.kind == TraitKind.UNUSUAL else known
        )

    def __str__(self) -> str:
        name = quoted(self.column.name)
        if self.kind == TraitKind.CATEGORY:
            return f"{name} = {quoted(self.column.categories[int(self.value)].name)}"
        if self.kind == TraitKind.UNUSUAL:
            return f"{name} other than {self.value:g}"
        if self.kind == TraitKind.GROUP_SIZE:
            groups = f"groups of {name}" if self.column.name else "sites"
            return f"the {groups} with {counted(int(self.value), 'row')}"
        return f"no value of {name}" if self.kind == TraitKind.MISSING else f"a value of {name}"


def category_traits(columns: Sequence[Column]) -> list[Trait]:
    """Return each category of these columns as a `Trait`, in the order in which they are counted.

    First come each categorical column's categories and its missing values. A numeric column may
    hold codes, so next come its values other than 0, than 1 and than 2, and last its missing
    values.
    """
    numbers = [column for column in columns if not column.categories]
    traits = []
    for column in (each for each in columns if each.categories):
        traits += [
            Trait(TraitKind.CATEGORY, column, place) for place in range(len(column.categories))
        ]
        traits.append(Trait(TraitKind.MISSING, column))
    traits += [
        Trait(TraitKind.UNUSUAL, column, code) for code in LIKELY_GROUP_CODES for column in numbers
    ]
    return traits + [Trait(TraitKind.MISSING, column) for column in numbers]


def paired_traits(column: Column) -> list[Trait]:
    """Return the categories of a column that are paired with those of another."""
    traits = category_traits([column])
    if column.categories:
        return traits
    return [trait for trait in traits if trait.kind != TraitKind.MISSING]


class TraitPairs:
    """Each pair of categories, one of each column, for some pairs of a schema's features.

    A numeric column's categories are its values other than 0, than 1 and than 2.
    """

    def __init__(self, schema: Schema, pairs: ColumnPairs) -> None:
        paired = {column.name for pair in pairs for column in pair}
        self._traits: list[Trait] = []
        self._places: list[int] = []  # of each trait's column among the features
        indices = {}
        for place, column in enumerate(schema.features):
            if column.name in paired:
                traits = paired_traits(column)
                indices[column.name] = range(len(self._traits), len(self._traits) + len(traits))
                self._traits += traits
                self._places += [place] * len(traits)
        self._pairs = [pair for a, b in pairs for pair in product(indices[a.name], indices[b.name])]

    def __getitem__(self, index: int) -> tuple[Trait, Trait]:
        first, second = self._pairs[index]
        return self._traits[first], self._traits[second]

    def count(self, batch: Batch) -> Ints:
        """Return the number of a batch's rows that have both traits of each pair."""
        if not self._pairs:
            return np.zeros(0, np.int64)
        with_both = np.zeros((len(self._traits), len(self._traits)), np.int64)
        for start in range(0, batch.rows, _ROWS_AT_ONCE):
            values = batch.values[:, start : start + _ROWS_AT_ONCE]
            traits = zip(self._traits, self._places, strict=True)
            holds = np.array([trait.holds(values[place]) for trait, place in traits], np.float32)
            with_both += (holds @ holds.T).astype(np.int64)
        first, second = np.array(self._pairs).T
        return np.asarray(with_both[first, second])


def count(schema: Schema, batch: Batch, pairs: ColumnPairs = ()) -> Tally:
    """Count a batch's rows by class, by known value and by category, to find small groups.

    `rows` is (classes,), and `known` is (classes, numeric columns). `coded` is (3, numeric
    columns), for the values 0, 1 and 2. `categories` has each categorical column's categories, end
    to end, with its missing values as one more. `pairs` has the `TraitPairs` of those columns.
    """
    labels, numeric = batch.labels, schema.numeric
    numbers = batch.values if len(numeric) == len(batch.values) else batch.values[numeric]
    rows = np.bincount(labels, minlength=schema.strata)
    known = np.repeat(rows[:, None], len(numeric), axis=1)
    is_missing = np.isnan(numbers)
    for place in np.flatnonzero(is_missing.any(axis=1)).tolist():
        known[:, place] -= np.bincount(labels[is_missing[place]], minlength=len(rows))
    categories = [np.zeros(0, np.int64)]
    for place in schema.categorical:
        size = len(schema.features[place].categories)
        codes = np.nan_to_num(batch.values[place], nan=size).astype(np.intp)
        categories.append(np.bincount(codes, minlength=size + 1))
    return Tally(
        rows=Part(rows),
        known=Part(known),
        coded=Part(np.array([_count_true(numbers == code) for code in LIKELY_GROUP_CODES])),
        categories=Part(np.concatenate(categories)),
        pairs=Part(TraitPairs(schema, pairs).count(batch)),
    )


def _count_true(marks: Array) -> Ints:
    counts, some = np.zeros(len(marks), np.int64), marks.any(axis=1)
    counts[some] = marks[some].view(np.uint8).sum(axis=1, dtype=np.uint32)
    return counts


class CellLayout:
    """Arranges the sizes of all the groups (cells) in one set of rows as a flat vector.

    First come the rows and the known values of each numeric column: for all classes together, and
    then for each. The `category_traits` of its columns follow, if the query sums within them.
    Last come the `TraitPairs` of any `pairs` of columns.
    """

    def __init__(self, schema: Schema, within: Within, pairs: ColumnPairs = ()) -> None:
        self._pairs = TraitPairs(schema, pairs) if pairs else None
        self._numbers = [schema.features[place] for place in schema.numeric]
        self._sums_missing = Within.MISSING in within
        self._width = 1 + len(self._numbers)
        self._classes = schema.strata if schema.class_names and Within.CLASSES in within else 0
        self._categories = category_traits(schema.features) if Within.CATEGORIES in within else []

    def rows(self, counts: Tally) -> Ints:
        """Return the number of rows in each cell, from the result of `count`."""
        by_class = np.column_stack([counts["rows"], counts["known"]])
        whole = by_class.sum(axis=0)
        parts = [whole, by_class[: self._classes].ravel()]
        if self._categories:
            known, coded = whole[1:], counts["coded"]
            # Unless imputed, missing values are a category only in a column of codes.
            is_category = (known == coded.sum(axis=0)) | self._sums_missing
            missing = np.where(is_category, whole[0] - known, _NEVER_SMALL)
            parts += [counts["categories"], (known - coded).ravel(), missing]
        if self._pairs:
            parts.append(counts["pairs"])
        return np.concatenate(parts)

    def cell(self, index: int) -> tuple[int | None, Trait, Trait]:
        """Return the class (or None, for all classes) and the two traits of a cell.

        The second trait is everyone's, unless the cell is a pair of categories.
        """
        line, place = divmod(index, self._width)
        if line <= self._classes:
            trait = Trait(TraitKind.KNOWN, self._numbers[place - 1]) if place else Trait()
            return (line - 1 if line else None), trait, Trait()
        index -= (1 + self._classes) * self._width
        if self._pairs and index >= len(self._categories):
            return None, *self._pairs[index - len(self._categories)]
        return None, self._categories[index], Trait()


Cuts = list[int]  # the first bin of each merged bin


class Merger:
    """Merges neighbouring bins of histograms until no bin has too few people.

    Each of the `lines` is a histogram of all members' people, of shape (sections, bins). Bins merge
    across sections only if a whole section is small. Every member derives the same candidate cuts
    (bin boundaries) from those totals, and votes once. Joining two bins that are safe for a member
    gives a safe one, so the cuts that nobody vetoes are safe for all. Few may survive if the bins
    are narrow, so there are several *offers* of cuts, each twice as coarse as the last, and the
    offer that keeps most cuts wins.
    """

    def __init__(self, lines: Sequence[Ints], least: int) -> None:
        self.lines = lines
        self._least = least
        self._offers = [_offers(line, least) for line in lines]
        self.size = sum(len(cuts) for offers in self._offers for cuts in offers)

    def vetoes(self, watched: Sequence[Ints]) -> list[bool]:
        """Return whether each proposed bin boundary is unsafe for the `watched` histograms."""
        votes = []
        for line, offers in zip(watched, self._offers, strict=True):
            before = _people_before(line)
            for cuts in offers:
                kept = set(_group(before, line.shape[1], cuts, line.size, self._least, self._least))
                votes += [cut not in kept for cut in cuts]
        return votes

    def outcome(self, vetoed: Ints) -> list[Cuts]:
        """Return each histogram's merged bins' starts, given all vetoes; [] if it is too small."""
        votes = iter(vetoed.tolist())
        agreed = []
        for offers in self._offers:
            surviving = [[cut for cut in cuts if not next(votes)] for cuts in offers]
            best = max(surviving, key=len)
            agreed.append(best if 0 in best else [])
        return agreed

    def into(self, agreed: list[Cuts], own: Sequence[Ints]) -> Ints:
        """Return (histograms, bins): the bin to which this site moves each of its bins' people.

        That is the median bin of the merged bin. But if this site's people in a merged bin make
        several safe groups, only the group nearest that median moves to it. Each other group goes
        to its own median, so that small sites do not blur a large one's detail.
        """
        into = np.empty((len(agreed), self.lines[0].size), np.int64)
        for line, mine, cuts, targets in zip(self.lines, own, agreed, into, strict=True):
            before, occupied = _people_before(mine), _possible_cuts(mine)
            for start, end in pairwise([*cuts, line.size]):
                median = _median_bin(line, start, end)
                targets[start:end] = median
                possible = [start, *(cut for cut in occupied if start < cut < end)]
                finer = _group(before, mine.shape[1], possible, end, self._least, self._least)
                groups = [(a, b) for a, b in pairwise([*finer, end]) if before[b] > before[a]]
                groups.sort(key=lambda group: max(group[0] - median, median - group[1] + 1))
                for a, b in groups[1:]:
                    targets[a:b] = _median_bin(mine, a, b)
        return into


def _median_bin(line: Ints, start: int, end: int) -> int:
    so_far = np.cumsum(line.ravel()[start:end])
    return start + int(np.searchsorted(2 * so_far, so_far[-1]))


def _people_before(line: Ints) -> list[int]:
    return [0, *np.cumsum(line).tolist()]


def _possible_cuts(line: Ints) -> Cuts:
    """Return where merged bins may start: at each section, and each non-empty bin but the first."""
    return sorted({*range(0, line.size, line.shape[1]), *np.flatnonzero(line)[1:].tolist()})


def _offers(line: Ints, least: int) -> list[Cuts]:
    """Return several ways to cut a histogram: into bins of `least` people, twice that, and so on.

    Each starts with the cut at 0, which is vetoed only if the whole histogram has too few people.
    """
    before, possible = _people_before(line), _possible_cuts(line)
    doublings = max(1, (before[-1] // least).bit_length())
    return [
        _group(before, line.shape[1], possible, line.size, least, least << step) or [0]
        for step in range(doublings)
    ]


def _group(before: list[int], width: int, possible: Cuts, end: int, least: int, size: int) -> Cuts:
    """Choose among the `possible` bin boundaries, so that each bin has `size` people or more.

    `before` is the cumulative count. A section of the histogram, `width` bins long, is joined to
    another only if it has fewer than `least` people.
    """
    sections = [possible[0], *(cut for cut in possible[1:] if cut % width == 0)]
    cuts = []
    for start, stop in pairwise([*kept_cuts(before, sections, end, least), end]):
        inside = [cut for cut in possible if start <= cut < stop]
        cuts += kept_cuts(before, inside, stop, size) or [start]
    return cuts
