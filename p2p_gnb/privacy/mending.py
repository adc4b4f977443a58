"""Emptying thin cells, by changing the few values in them before any is summed.

All members learn which cells some member finds thin, and choose the same mend for each. A site
applies it unless it has enough people of its own in that cell, in every fold that has any. So a
rare category goes whole, while one that is nearly all one site's loses only the others' few.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import islice
from math import isnan, nan
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Ints
from p2p_gnb.federation.element import MAX_TEXT
from p2p_gnb.federation.schema import CODES, Category, Column, Schema, sort_categories
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.thin import is_thin
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import listed, quoted

TRIES = 4  # one mend can make another cell thin; after so many, the column is left out

Labels = Callable[[Batch], Ints]


class Way(Enum):
    LEAVE_OUT = auto()  # a class's known values become gaps
    LEVEL = auto()  # a number's known values all become `to`
    MOVE = auto()  # `value`, a category or a gap, becomes `to`
    DROP = auto()  # every value becomes a gap


class Mend(NamedTuple):
    """NaN is a gap. If it has `labels`, which classes a batch's rows, it changes only `label`'s."""

    column: Column
    way: Way
    value: float = nan
    to: float = nan
    labels: Labels | None = None
    label: int = 0
    everywhere: bool = False

    @property
    def moves(self) -> bool:
        """If so, it changes only counts that the census gave, so a table can do without it."""
        return self.way == Way.MOVE or bool(self.column.categories)

    @property
    def recodes(self) -> bool:
        """Whether it puts one known value for another."""
        return not isnan(self.to) and (self.way == Way.LEVEL or not isnan(self.value))


def apply(schema: Schema, mends: Sequence[Mend], batch: Batch) -> Batch:
    """Classes are taken from the rows as they were, so the numbers that change are the same
    whether or not any category does."""
    values = batch.values.copy()
    for mend in mends:
        column = values[schema.columns.index(mend.column)]
        chosen = ~np.isnan(column)
        if mend.way == Way.MOVE:
            chosen = ~chosen if isnan(mend.value) else column == mend.value
        column[chosen & (mend.labels(batch) == mend.label) if mend.labels else chosen] = mend.to
    return batch._replace(values=values)


def unmoving(mends: Sequence[Mend]) -> tuple[Mend, ...]:
    return (*(mend for mend in mends if not mend.moves),)


class Mender:
    """`agreed` are the mends of all members so far, and `own` those that this site applies."""

    def __init__(self, least: int) -> None:
        self._inferred: Collection[str] = ()
        self._grouped_by: Collection[str] = ()
        self.agreed, self.own = list[Mend](), list[Mend]()
        self._least, self._tries = least, Counter[Column]()
        self._mended_now: dict[Column, Way] = {}

    def next_round(self, grouped_by: Collection[str], inferred: Collection[str]) -> None:
        """Every site will mend the columns that rows are `grouped_by`. Otherwise a group's totals,
        less a model's totals of that category, would be those of the few rows that moved.

        So will they recode the columns that effects are `inferred` from.
        """
        self._grouped_by, self._inferred = grouped_by, inferred
        self._mended_now.clear()

    def mend(
        self, schema: Schema, labels: Labels, between: bool, own: Tally, total: Tally, thin: Tally
    ) -> None:
        """`own` and `total` are counts, and `thin` marks `cells.people` of them.

        Of the rows `between` two sets no other is changed, since a common value may be thin there.
        """
        within = labels if between else None
        few = cells.people(own).map(lambda people: is_thin(people, self._least)).total()
        marked, whole = thin.total(), total.total()  # over the folds
        for i, place in enumerate(schema.numeric):
            column = schema.features[place]
            self._adopt(
                column, [*_of_number(column, i, labels, marked, few, whole["coded"])], within
            )
        for place, at in cells.categories(schema):
            column, parts = (
                schema.features[place],
                (t["categories"][at] for t in (marked, few, whole)),
            )
            self._adopt(
                column, [*_of_categories(column, column.name in self._inferred, *parts)], within
            )

    def note_spent(self, constant: Iterable[Column]) -> None:
        """A column that mending has made constant is as good as dropped, and is said to be."""
        self.agreed += [Mend(column, Way.DROP) for column in constant if column in self._tries]

    def _adopt(self, column: Column, mends: list[tuple[Mend, bool]], within: Labels | None) -> None:
        """A mend changes all a column's cells, so another must wait for the next count; unless
        both only leave values out."""
        if not mends:
            return
        if column not in self._mended_now:
            self._tries[column] += 1
        elif {self._mended_now[column], mends[0][0].way} != {Way.LEAVE_OUT}:
            return
        self._mended_now[column] = mends[0][0].way
        if within:
            mends = [(mend._replace(labels=within), here) for mend, here in mends]
        if self._tries[column] > TRIES:
            mends = [(Mend(column, Way.DROP), True)]
        for mend, here in mends:
            recodes = column.name in self._inferred and mend.recodes and not within
            adopted = mend._replace(everywhere=recodes or column.name in self._grouped_by)
            self.agreed.append(adopted)
            if here or adopted.everywhere:
                self.own.append(adopted)


def _of_number(
    column: Column, i: int, labels: Labels, thin: Tally, few: Tally, coded: Ints
) -> Iterator[tuple[Mend, bool]]:
    commonest = np.argsort(-coded[:, i], kind="stable").tolist()
    if (classes := np.flatnonzero(thin["known"][:, i])).size:
        for label in classes.tolist():
            yield Mend(column, Way.LEAVE_OUT, labels=labels, label=label), few["known"][label, i]
    elif codes := [code for code in commonest if thin["unusual"][code, i]]:
        yield Mend(column, Way.LEVEL, to=CODES[codes[0]]), few["unusual"][codes[0], i]
    elif thin["gaps"][i]:
        yield Mend(column, Way.MOVE, to=CODES[commonest[0]]), few["gaps"][i]


def _of_categories(
    column: Column, stays_known: bool, thin: Array, few: Array, total: Ints
) -> Iterator[tuple[Mend, bool]]:
    values = [*range(len(column.categories)), nan]
    sound = (total > 0) & ~thin.astype(bool)
    sound[-1] &= not (stays_known and sound[:-1].any())
    into = max(range(len(values)), key=lambda cell: (sound[cell], total[cell]))
    for cell in np.flatnonzero(thin):
        yield Mend(column, Way.MOVE, values[cell], values[into]), few[cell]


def narrowed(column: Column, mends: Sequence[Mend], left: Ints) -> Column:
    """Return the column with each emptied category and the one it joined as one, under both names,
    so that a model treats them alike. `left` are the people now in each category."""
    into = {
        int(mend.value): None if isnan(mend.to) else int(mend.to)
        for mend in mends
        if (mend.column, mend.way) == (column, Way.MOVE) and not isnan(mend.value)
        if not left[int(mend.value)] and (isnan(mend.to) or left[int(mend.to)])
    }
    if not into or not left.any():
        return column

    def ending_in(to: int | None) -> list[Category]:
        return [c for i, c in enumerate(column.categories) if into.get(i, i) == to]

    kept = {i: _as_one(ending_in(i)) for i in range(len(column.categories)) if i not in into}
    categories = tuple(kept.values())
    if not column.has_own_order:
        categories = sort_categories(categories)
    missing = {*column.missing, *(text for c in ending_in(None) for text in c.spellings)}
    place = into.get(column.reference_place, column.reference_place)  # it follows its rows
    reference = None if place is None or kept[place] == categories[0] else kept[place].name
    return column._replace(categories=categories, missing=(*sorted(missing),), reference=reference)


def _as_one(parts: Sequence[Category]) -> Category:
    name = " or ".join(c.name for c in parts)
    spellings = (*(text for c in parts for text in c.spellings),)
    return Category(name[:MAX_TEXT].strip(), spellings) if parts[1:] else parts[0]


def joined(column: Column, thin: Array, people: Ints) -> Column:
    """Return the column with its thin categories and the rarest other as one, named after all."""
    together = np.flatnonzero(thin).tolist()
    others = (i for i in np.argsort(people, kind="stable").tolist() if people[i] and not thin[i])
    parts = [column.categories[i] for i in sorted([*together, *islice(others, 1)])]
    if len(parts) < 2:
        return column
    kept = (_as_one(parts) if c == parts[0] else c for c in column.categories if c not in parts[1:])
    return column._replace(categories=(*kept,))


def describe(mends: Sequence[Mend], least: int, most: int) -> Iterator[str]:
    """Say what was done, naming up to `most` things in each sentence."""
    done: dict[str, list[str]] = {}
    for mend in mends:
        sentence, what = _words(mend)
        done.setdefault(sentence, []).append(what)
    for sentence, whats in done.items():
        yield f"for min_count {least}, {sentence.format(listed([*dict.fromkeys(whats)], most))}"


def _words(mend: Mend) -> tuple[str, str]:
    name = quoted(mend.column.name)
    where = "at every site" if mend.everywhere else "at each site that has few"
    if mend.way == Way.DROP:
        loss = "so no effect shows, whatever the truth: fewer folds or more rows may help"
        return f"nothing is left to learn from {{}}, {loss}", name
    if mend.way == Way.LEAVE_OUT:
        return f"values of {{}} were left out as gaps, {where} in a class", name
    where += ", in rows that only some analyses use" * bool(mend.labels)
    if not mend.column.categories:
        what = "the gaps in" if mend.way == Way.MOVE else "the other values of"
        return f"{what} {{}} were merged with {mend.to:g}, {where}", name

    def cell(value: float) -> str:
        return "the gaps" if isnan(value) else quoted(mend.column.categories[int(value)].name)

    what = f"{cell(mend.value)} with {cell(mend.to)} in {name}"
    return f"thin categories were merged, {where}: {{}}", what
