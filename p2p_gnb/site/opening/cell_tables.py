"""The cells of a study, derived from the queries that its analyses declare.

Each query has cells within its own rows. Two queries on different rows have more: their totals can
be subtracted, which leaves those of the rows that only one of them uses.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Ints
from p2p_gnb.federation.schema import Column, Schema, explained
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.cells import Kind, Layout, Trait
from p2p_gnb.privacy.differences import MAX_CLASS_PAIRS
from p2p_gnb.site.rows.holdout import Holdout
from p2p_gnb.site.rows.selection import Selection
from p2p_gnb.site.study import Use
from p2p_gnb.stats.release import Side, Within
from p2p_gnb.stats.tally import Tally, counts
from p2p_gnb.text import quoted


class RowSet(NamedTuple):
    """The rows on one `side` that have an `outcome`; perhaps only one `label` or `fold` of them."""

    outcome: Column | None
    side: Side
    label: int | None = None
    fold: int | None = None

    def __str__(self) -> str:
        if self.outcome is None or self.label is None:
            return "all rows"
        if self.outcome.keeps_gaps and self.label == len(self.outcome.categories) - 1:
            return str(Trait(Kind.MISSING, self.outcome))
        return f"{quoted(self.outcome.name)} = {quoted(self.outcome.categories[self.label].name)}"


class Cell(NamedTuple):
    """The people who have a trait, and are in one set of rows or in just one of two."""

    sets: tuple[RowSet, ...]
    trait: Trait

    @property
    def columns(self) -> list[Column]:
        """Those that define it."""
        classes = [each.outcome for each in self.sets if each.outcome and each.label is not None]
        return classes if self.trait.kind == Kind.ANY else [self.trait.column]

    def __str__(self) -> str:
        parts = list(dict.fromkeys(str(each) for each in self.sets if each.label is not None))
        if self.trait.kind != Kind.ANY:
            parts.append(str(self.trait))
        if self.sets[1:]:
            between = "the rows that only one of two analyses uses"
            return f"{' and '.join(parts)} among {between}" if parts else between
        outcome = explained(self.sets[0].outcome)
        return " and ".join(parts) or (
            f"the rows with {outcome.subject}" if outcome else "all rows"
        )


class Marks:
    """Marks the rows of one batch that are in a set or in a cell. Each set is worked out once."""

    def __init__(self, schema: Schema, holdout: Holdout, batch: Batch) -> None:
        self._schema, self._holdout, self._batch = schema, holdout, batch
        self._labels: dict[tuple[Column | None, Side], Ints] = {}
        self.every_column = Selection(schema, Schema(None, schema.with_label))(batch)
        self.places = {column.name: place for place, column in enumerate(schema.with_label)}

    def labels(self, outcome: Column | None, side: Side) -> Ints:
        if (outcome, side) not in self._labels:
            labels = Selection(self._schema, Schema(outcome, ())).labels(self._batch)
            is_inside = self._holdout.is_on(side, self._batch)
            self._labels[outcome, side] = np.where(is_inside, labels, NO_LABEL)
        return self._labels[outcome, side]

    def of_set(self, rows: RowSet) -> Array:
        labels = self.labels(rows.outcome, rows.side)
        marks = labels > NO_LABEL if rows.label is None else labels == rows.label
        if rows.fold is not None:
            marks &= self._holdout.tested_in(self._batch) == rows.fold
        return marks

    def of_cell(self, cell: Cell) -> Array:
        marks: Array = np.logical_xor.reduce([self.of_set(each) for each in cell.sets])
        if cell.trait.kind != Kind.ANY:
            marks &= cell.trait.holds(self.values(cell.trait.column))
        return marks

    def values(self, column: Column) -> Array:
        return np.asarray(self.every_column.values[self.places[column.name]])


class Table:
    """Some cells, which the first of the `uses` answers for, if need be beside the second.

    If they are `optional`, a small one costs only that release, and no row.
    """

    def __init__(self, uses: tuple[Use, ...], optional: str = "") -> None:
        self.uses, self.optional = uses, optional
        self.sets = tuple(RowSet(use.label, use.side) for use in uses)

    def cell(self, index: int) -> Cell:
        raise NotImplementedError


class OwnCells(Table):
    """The cells within one query's rows, or within one `fold` of them."""

    def __init__(self, use: Use, fold: int | None = None, optional: str = "") -> None:
        super().__init__((use,), optional)
        self._fold = fold
        self._layout = Layout(use.schema, use.query.within if fold is None else use.query.in_folds)

    def rows(self, by_fold: Tally) -> Ints:
        if self._fold is None:
            return self._layout.rows(by_fold.total())
        return self._layout.rows(by_fold.map(lambda values: values[self._fold]))

    def cell(self, index: int) -> Cell:
        label, trait = self._layout.cell(index)
        return Cell((self.sets[0]._replace(label=label, fold=self._fold),), trait)


class SharedCategories(Table):
    """Two queries' products differ by the whole record of anyone who is alone in a category, among
    the rows that only one of them uses."""

    def __init__(self, uses: tuple[Use, ...], shared: Sequence[Column]) -> None:
        super().__init__(uses, uses[0].query.optional)
        self._schema = Schema(None, tuple(shared))
        self._layout = Layout(self._schema, Within.CATEGORIES)

    def rows(self, marks: Marks) -> Ints:
        rows = marks.every_column.take(marks.of_cell(Cell(self.sets, Trait())))
        places = [marks.places[column.name] for column in self._schema.features]
        counted = cells.count(self._schema, rows._replace(values=rows.values[places]))
        return self._layout.rows(counted)

    def cell(self, index: int) -> Cell:
        return Cell(self.sets, self._layout.cell(index)[1])


class Difference(Table):
    """The rows that only one of two queries uses, and their known values of the `numbers` that
    both sum. The same goes for a class of each, if both sum values by class."""

    def __init__(self, uses: tuple[Use, ...], numbers: Sequence[Column], by_class: bool) -> None:
        super().__init__(uses)
        self.traits = [Trait(), *(Trait(Kind.KNOWN, column) for column in numbers)]
        first, second = (_classes(use) if by_class else [None] for use in uses)
        labels = list(product(first, second))
        if len(labels) > MAX_CLASS_PAIRS:
            is_one_column = len({use.label and use.label.name for use in uses}) == 1
            labels = list(zip(first, second, strict=False)) if is_one_column else labels[:1]
        one, other = self.sets
        self.pairs = [(one._replace(label=a), other._replace(label=b)) for a, b in labels]

    def cell(self, index: int) -> Cell:
        trait, pair = divmod(index, len(self.pairs))
        return Cell(self.pairs[pair], self.traits[trait])


def _classes(use: Use) -> list[int | None]:
    by_class = use.label and Within.CLASSES in use.query.within
    return [None, *range(len(use.label.categories) if use.label and by_class else 0)]


def between(
    uses: Sequence[Use], label: Column | None, incomplete: set[str]
) -> Iterator[Difference | SharedCategories]:
    """Yield the cells between each two uses. `incomplete` names the columns that miss a value."""

    def demands(use: Use) -> tuple[bool, int, bool]:
        """The use that asks most of a row is the one that makes the difference."""
        outcome = explained(use.label)
        is_other = bool(outcome and label and outcome.name != label.name)
        return bool(use.query.optional), len(outcome.needs) + 1 if outcome else 0, is_other

    for two in combinations(uses, 2):
        if len({(use.label, use.side) for use in two}) == 1:
            continue
        pair = tuple(sorted(two, key=demands))[::-1]
        names = [{column.name for column in use.schema.with_label} for use in pair]
        if not names[0] & names[1]:
            continue
        summed = {column.name for column in pair[1].query.columns}
        shared = [column for column in pair[0].query.columns if column.name in summed]
        numbers = [column for column in shared if not column.categories]
        if shared[1:] and all(Within.PRODUCTS in use.query.within for use in pair):
            yield SharedCategories(pair, shared)
        if not pair[0].query.optional:
            yield Difference(pair, [c for c in numbers if c.name in incomplete], bool(numbers))


class Counter:
    """Counts the rows in the cells `between` uses, for a batch.

    Fifty outcomes have thousands of pairs of classes, so all those come from products of matrices.
    """

    def __init__(
        self, schema: Schema, holdout: Holdout, tables: Sequence[Difference | SharedCategories]
    ) -> None:
        self._schema, self._holdout, self._tables = schema, holdout, tables
        self._sets: dict[RowSet, int] = {}
        self._traits: dict[Trait, int] = {}
        self._places = [self._place(t) if isinstance(t, Difference) else None for t in tables]

    def _place(self, table: Difference) -> tuple[Ints, Ints, Ints]:
        traits = [self._traits.setdefault(trait, len(self._traits)) for trait in table.traits]
        pairs = [[self._sets.setdefault(s, len(self._sets)) for s in two] for two in table.pairs]
        first, second = np.array(pairs).T
        return np.array(traits)[:, None], first, second

    def __call__(self, batch: Batch) -> Tally:
        marks = Marks(self._schema, self._holdout, batch)
        inside = np.array([marks.of_set(each) for each in self._sets], float)
        in_both = np.zeros((len(self._traits), len(self._sets), len(self._sets)), np.int64)
        for trait, place in self._traits.items():
            some = inside
            if trait.kind != Kind.ANY:
                some = inside[:, trait.holds(marks.values(trait.column))]
            in_both[place] = some @ some.T
        found = []
        for table, places in zip(self._tables, self._places, strict=True):
            if isinstance(table, SharedCategories):
                found.append(table.rows(marks))
            elif places:
                trait_places, a, b = places
                sizes = in_both[trait_places, a, a] + in_both[trait_places, b, b]
                found.append((sizes - 2 * in_both[trait_places, a, b]).ravel())
        return counts(**{f"table {i}": rows for i, rows in enumerate(found)})
