"""The cells of a study: the groups of people for whom its analyses would release a total.

A query (the columns that an analysis sums) has cells within its rows, such as a class or a
category. If two queries use different rows, subtracting their totals shows those of the rows that
only one uses, so those rows form cells too. So do the rows in both of two subgroups, and those that
remain when several subgroups are subtracted from other rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Floats, Ints, Rows
from p2p_gnb.config.schema import Column, Formula, Population, Schema, as_outcome, where_clause
from p2p_gnb.node.first_pass import Selection
from p2p_gnb.node.holdout import Holdout
from p2p_gnb.node.plan import QueryUse
from p2p_gnb.node.subgroups import RowPatterns, remainders
from p2p_gnb.privacy.cells import CellLayout, Trait, TraitKind, category_traits, paired_traits
from p2p_gnb.privacy.differences import MAX_CLASS_PAIRS
from p2p_gnb.stats.release import Side, Within
from p2p_gnb.stats.tally import Tally

# What is withheld if a fold has a small cell: the model is kept, and is not tested.
METRICS = "metrics"


class RowSet(NamedTuple):
    """The training, test or all rows with a known `outcome`, or one class or fold of them.

    Only the rows that meet the `conditions` are in it.
    """

    outcome: Column | None
    side: Side
    label: int | None = None
    fold: int | None = None
    conditions: tuple[Formula, ...] = ()

    @classmethod
    def of(cls, use: QueryUse, label: int | None = None, fold: int | None = None) -> "RowSet":
        return cls(use.label, use.side, label, fold, use.conditions)

    @property
    def trait(self) -> Trait:
        """The class that these rows share, as a trait of the outcome's column."""
        if self.outcome is None or self.label is None:
            return Trait()
        if self.outcome.keeps_missing and self.label == len(self.outcome.categories) - 1:
            return Trait(TraitKind.MISSING, self.outcome)
        return Trait(TraitKind.CATEGORY, self.outcome, self.label)


class CountedCell(NamedTuple):
    """The people who have a trait, and are in one set of rows or in a difference of several.

    A difference has the rows whose values remain when the other sets are subtracted from the first.
    For two sets, those are the rows in exactly one. An overlap has the rows in both instead.
    """

    sets: tuple[RowSet, ...]
    trait: Trait
    second_trait: Trait = Trait()  # of a pair of categories
    is_overlap: bool = False

    @property
    def is_difference(self) -> bool:
        """Whether these rows show only when the totals of several analyses are combined."""
        return len(self.sets) > 1

    @property
    def is_between_subgroups(self) -> bool:
        return len({rows.conditions for rows in self.sets}) > 1

    @property
    def is_pair(self) -> bool:
        return self.second_trait.kind != TraitKind.ANY

    @property
    def is_of_groups(self) -> bool:
        return self.trait.kind == TraitKind.GROUP_SIZE

    @property
    def trait_or_class(self) -> Trait:
        return self.sets[0].trait if self.trait.kind == TraitKind.ANY else self.trait

    def __str__(self) -> str:
        traits = [*(rows.trait for rows in self.sets), self.trait, self.second_trait]
        words = " and ".join(dict.fromkeys(str(t) for t in traits if t.kind != TraitKind.ANY))
        if self.is_difference:
            return f"{words} among {self._between}" if words else self._between
        where = where_clause(self.sets[0].conditions)
        if words:
            return words + where
        outcome = as_outcome(self.sets[0].outcome)
        return (f"the rows with {outcome.subject}" if outcome else "all rows") + where

    @property
    def _between(self) -> str:
        clauses = [where_clause(rows.conditions) for rows in self.sets]
        if self.is_overlap:
            return f"the rows both{' and'.join(clauses)}"
        if len(self.sets) > 2:
            return f"the rows{clauses[0]} not used by exactly one analysis{' or'.join(clauses[1:])}"
        where = " or".join(dict.fromkeys(clause for clause in clauses if clause))
        return "the rows that only one of two analyses uses" + (f" ({where[1:]})" if where else "")


class RowMasks:
    """Gives masks of the rows of one batch that are in a set, or a cell, or have a trait."""

    def __init__(self, schema: Schema, holdout: Holdout, batch: Batch) -> None:
        self._schema = schema
        self._holdout = holdout
        self._batch = batch
        self._labels: dict[tuple[Population, Side], Ints] = {}
        values = Selection(schema, Schema(None, schema.with_label))(batch).values
        self._values = {c.name: line for c, line in zip(schema.with_label, values, strict=True)}

    def in_set(self, rows: RowSet) -> Array:
        labels = self._labels_on_side(Population(rows.outcome, rows.conditions), rows.side)
        mask = labels > NO_LABEL if rows.label is None else labels == rows.label
        if rows.fold is not None:
            mask &= self._holdout.tested_in(self._batch) == rows.fold
        return mask

    def in_cell(self, cell: CountedCell) -> Array:
        first, *others = map(self.in_set, cell.sets)
        inside = first & others[0] if cell.is_overlap else first != sum(others)
        return np.asarray(inside & self.with_trait(cell.trait) & self.with_trait(cell.second_trait))

    def with_trait(self, trait: Trait) -> Array:
        if trait.kind == TraitKind.ANY:
            return np.ones(self._batch.rows, bool)
        return trait.holds(self._values[trait.column.name])

    def _labels_on_side(self, population: Population, side: Side) -> Ints:
        if (population, side) not in self._labels:
            labels = Selection(self._schema, population.schema).labels(self._batch)
            is_on_side = self._holdout.is_on(side, self._batch)
            self._labels[population, side] = np.where(is_on_side, labels, NO_LABEL)
        return self._labels[population, side]


class OwnCells:
    """The groups of people, such as classes, within one query's rows or one `fold` of them.

    If a fold's group is too small, the metrics (`optional_release`) are withheld and no row goes.
    """

    def __init__(self, use: QueryUse, fold: int | None = None) -> None:
        self.use = use
        self.optional_release = "" if fold is None else METRICS
        self._fold = fold
        within = use.query.within if fold is None else use.query.in_folds
        self._layout = CellLayout(use.schema, within, use.query.pairs if fold is None else ())

    def rows(self, by_fold: Tally) -> Ints:
        """Return the number of rows in each cell, given the query's counts for each fold."""
        if self._fold is None:
            return self._layout.rows(by_fold.total())
        return self._layout.rows(by_fold.map(lambda values: values[self._fold]))

    def cell(self, index: int) -> CountedCell:
        label, trait, second_trait = self._layout.cell(index)
        return CountedCell((RowSet.of(self.use, label, self._fold),), trait, second_trait)


class SmallGroups(NamedTuple):
    """A site's rows that are in groups of fewer than `min_count` people. Each array is (rows,)."""

    sizes: Ints  # the number of rows in the row's group
    people: Ints  # a number that the rows of one person share
    places: Ints


class GroupCells(NamedTuple):
    """For each number of rows from 1 to `size`, the people in the small groups of that many rows.

    A model with an intercept for each group weighs a group by its number of rows. Its rounds can
    therefore be solved for the totals of the groups of each size, but no further. A group with
    `min_count` people hides them by itself, so only the smaller groups are counted.
    """

    use: QueryUse
    min_count: int
    size: int  # the most rows that a small group can have, at any site

    @property
    def optional_release(self) -> str:
        return ""

    def selection(self, schema: Schema) -> Selection:
        return Selection(schema, self.use.population.schema._replace(groups=self.use.groups))

    def small_groups(self, rows: Rows) -> SmallGroups:
        """Find the small groups among all the `rows` of the `selection`. A group spans batches."""
        batch = Batch.join(rows.reduce(_without_values))
        keys = np.zeros(batch.rows) if batch.groups is None else batch.groups
        _, group_of_row, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        sizes = sizes[group_of_row]
        few_rows = np.flatnonzero(sizes <= self.size)
        group_of_row = group_of_row[few_rows]
        people = _count_people(group_of_row, batch.positions[few_rows])
        small = few_rows[people[group_of_row] < self.min_count]
        return SmallGroups(sizes[small], batch.positions[small], batch.places[small])

    def people(self, found: SmallGroups) -> Ints:
        """Return this site's people in each cell, counting no further than `min_count`."""
        people = _count_people(found.sizes - 1, found.people, self.size)
        return np.minimum(people, self.min_count)

    def cell(self, index: int) -> CountedCell:
        trait = Trait(TraitKind.GROUP_SIZE, self.use.groups or Column(""), index + 1)
        return CountedCell((RowSet.of(self.use),), trait)


def _without_values(batch: Batch) -> list[Batch]:
    return [batch._replace(values=np.empty((0, batch.rows)))]


def _count_people(indices: Ints, people: Ints, length: int = 0) -> Ints:
    """Return how many different people have each index, given each row's index and person."""
    distinct = np.unique(np.column_stack([indices, people.astype(np.int64)]), axis=0)
    return np.bincount(distinct[:, 0], minlength=length)


class DifferenceCells(NamedTuple):
    """The groups of people whose totals would show if some queries' totals were subtracted.

    There is one for each trait and each of the `combinations` of row sets, as `CountedCell`
    describes. If a group is too small, the query `use` is blamed. For pairs of categories,
    everyone in these cells also has the `second_trait`.
    """

    use: QueryUse
    combinations: list[tuple[RowSet, ...]]
    traits: list[Trait]
    second_trait: Trait = Trait()
    is_overlap: bool = False

    @property
    def size(self) -> int:
        return len(self.combinations) * len(self.traits)

    @property
    def optional_release(self) -> str:
        """The name of the sum to withhold if a cell is small, or "" if its rows must go instead."""
        return self.use.query.optional if self.combinations[0][0].fold is None else METRICS

    def cell(self, index: int) -> CountedCell:
        trait, sets = divmod(index, len(self.combinations))
        return CountedCell(
            self.combinations[sets], self.traits[trait], self.second_trait, self.is_overlap
        )


def cells_between(
    uses: Sequence[QueryUse], label: Column | None, incomplete: set[str]
) -> Iterator[DifferenceCells]:
    """Yield the groups of rows that show when the totals of two or more queries are combined.

    `label` is the schema's, and `incomplete` names the columns that miss a value at some site.
    """

    def strictness(use: QueryUse) -> tuple[int, ...]:
        outcome = as_outcome(use.label)
        is_other_outcome = bool(outcome and label and outcome.name != label.name)
        needs = len(outcome.needs) + 1 if outcome else 0
        return bool(use.query.optional), len(use.conditions), needs, is_other_outcome

    # The query that asks most of a row is the one held responsible for the difference.
    ordered = sorted(uses, key=strictness)
    for other, use in combinations(ordered, 2):
        both = use, other
        if _share_a_column(both) and (use.population, use.side) != (other.population, other.side):
            yield from _differences(both, both, incomplete)
            are_subgroups = use.conditions and other.conditions
            if are_subgroups and use.conditions != other.conditions and not use.query.optional:
                yield DifferenceCells(use, _same_classes(both), [Trait()], is_overlap=True)
    rank = {use: index for index, use in enumerate(ordered)}
    for several in _with_remainders(uses):
        by_blame = sorted((use for use in several if use in rank), key=rank.__getitem__)[::-1]
        yield from _differences(several, by_blame, incomplete)


def _share_a_column(uses: Iterable[QueryUse]) -> bool:
    return bool(set.intersection(*({c.name for c in use.schema.with_label} for use in uses)))


def _with_remainders(uses: Sequence[QueryUse]) -> Iterator[tuple[QueryUse, ...]]:
    """Yield each query with those of some subgroups that may nearly add up to it.

    A subgroup's query without its conditions counts as well, though no analysis makes it, because
    the totals of other subgroups may add up to its totals.
    """
    uses_of: dict[Population, list[QueryUse]] = {}
    for use in uses:
        uses_of.setdefault(use.population, []).append(use)
    made = set(uses_of)
    for use in uses:
        if Population(use.label) not in made and not use.query.optional:
            uses_of.setdefault(Population(use.label), []).append(use._replace(conditions=()))
    populations, candidates = list(uses_of), list(uses_of.values())
    for indices in remainders(populations):
        whole, *parts = (populations[index] for index in indices)
        if whole not in made and any(part.label != whole.label for part in parts):
            continue
        choices = [candidates[index] for index in indices]
        distinct = {(use.side, use.query): use for some in choices for use in some}
        alike = (
            tuple(max(some, key=partial(_similarity, use)) for some in choices)
            for use in distinct.values()
        )
        yield from filter(_share_a_column, dict.fromkeys(alike))


def _similarity(use: QueryUse, other: QueryUse) -> tuple[bool, bool, bool, int]:
    """Rank another query by how much of its totals could be subtracted from this one's."""
    return (
        other.query.optional == use.query.optional,
        other.side == use.side,
        other.query.within == use.query.within,
        len({c.name for c in use.query.columns} & {c.name for c in other.query.columns}),
    )


def _differences(
    uses: Sequence[QueryUse], by_blame: Sequence[QueryUse], incomplete: set[str]
) -> Iterator[DifferenceCells]:
    """Yield the cells that remain when the other queries' totals are subtracted from the first's.

    `by_blame` has the queries in the order in which they are held responsible.
    """
    blamed = by_blame[0]
    summed_by_all = set.intersection(*({c.name for c in use.query.columns} for use in uses))
    shared = [column for column in blamed.query.columns if column.name in summed_by_all]
    numeric = [column for column in shared if not column.categories]
    whole = [tuple(map(RowSet.of, uses))]
    # Two sums of products differ by the whole record of anyone who is alone in a category there.
    if len(shared) > 1 and all(Within.PRODUCTS in use.query.within for use in uses):
        yield DifferenceCells(blamed, whole, category_traits(shared))
        for first, second in _shared_pairs(blamed, uses):
            for trait in paired_traits(second):
                yield DifferenceCells(blamed, whole, paired_traits(first), trait)
    if blamed.query.optional:
        return
    # With no numeric column in common, the classes are only counted, and no value is subtracted.
    by_class = _class_combinations(uses) if numeric else whole
    traits = [Trait(), *(Trait(TraitKind.KNOWN, c) for c in numeric if c.name in incomplete)]
    yield DifferenceCells(blamed, by_class, traits)

    folds = _folds_of_all(uses)
    tested = [use for use in by_blame if use.folds]
    if numeric and folds and tested:
        has_classes = all(Within.CLASSES in use.query.in_folds for use in uses)
        in_folds = [
            tuple(rows._replace(fold=fold) for rows in sets)
            for sets in (by_class if has_classes else whole)
            for fold in folds
        ]
        yield DifferenceCells(tested[0], in_folds, traits)


def _shared_pairs(use: QueryUse, uses: Sequence[QueryUse]) -> list[tuple[Column, Column]]:
    """Return those of a query's `pairs` of columns that all the queries have, in either order."""
    named = ({frozenset((a.name, b.name)) for a, b in each.query.pairs} for each in uses)
    in_all = set.intersection(*named)
    return [(a, b) for a, b in use.query.pairs if frozenset((a.name, b.name)) in in_all]


def _folds_of_all(uses: Sequence[QueryUse]) -> range:
    """Return the folds that have separate totals in every query. Training rows count as fold 0."""
    if any(use.side == Side.TRAINING for use in uses):
        return range(1)
    return range(min(use.folds for use in uses))


def _sets(use: QueryUse) -> list[RowSet]:
    """Return the set of all a query's rows, and then a set for each class with its own totals."""
    classes = len(use.schema.class_names) if Within.CLASSES in use.query.within else 0
    return [RowSet.of(use, label) for label in (None, *range(classes))]


def _same_classes(uses: Sequence[QueryUse]) -> list[tuple[RowSet, ...]]:
    """Return all the rows of each query, and then each class, if all have the same classes."""
    by_class = list(zip(*map(_sets, uses), strict=False))
    return by_class if len({use.label and use.label.name for use in uses}) == 1 else by_class[:1]


def _class_combinations(uses: Sequence[QueryUse]) -> list[tuple[RowSet, ...]]:
    """Return the ways to take a class, or all rows, of each query so that they may nearly match."""
    first, second, *more = map(_sets, uses)
    if more:  # a description's group, such as the men, may be the sum of some subgroups
        parts = [RowSet.of(use) for use in uses[1:]]
        by_class = _same_classes(uses)
        return by_class if len(by_class) > 1 else [(rows, *parts) for rows in first]
    if len(first) * len(second) > MAX_CLASS_PAIRS:
        return list(zip(first, second, strict=False))
    return list(product(first, second))


def count_between(
    schema: Schema, holdout: Holdout, tables: list[DifferenceCells], batch: Batch
) -> Ints:
    """Return one flat vector with the number of a batch's rows in every cell of the `tables`.

    Fifty outcomes have thousands of pairs of classes, so all pairs come from one matrix product.
    """
    masks = RowMasks(schema, holdout, batch)
    index_of: dict[RowSet, int] = {}
    indices = [
        np.array([[index_of.setdefault(r, len(index_of)) for r in s] for s in table.combinations])
        for table in tables
    ]
    patterns = RowPatterns(np.array([masks.in_set(rows) for rows in index_of]))

    @cache
    def rows_with(trait: Trait, second_trait: Trait) -> Floats:
        return patterns.rows(masks.with_trait(trait) & masks.with_trait(second_trait))

    @cache
    def in_both(trait: Trait) -> Ints:
        rows = rows_with(trait, Trait())
        return np.asarray((patterns.inside * rows) @ patterns.inside.T, np.int64)

    counts = []
    for table, sets in zip(tables, indices, strict=True):
        if sets.shape[1] > 2 or table.second_trait.kind != TraitKind.ANY:
            remains = np.array([patterns.remain(some) for some in sets], float)
            for trait in table.traits:
                counts.append((remains @ rows_with(trait, table.second_trait)).astype(np.int64))
            continue
        first, second = sets.T
        for both in map(in_both, table.traits):
            overlap = both[first, second]
            in_just_one = both[first, first] + both[second, second] - 2 * overlap
            counts.append(overlap if table.is_overlap else in_just_one)
    return np.concatenate(counts)
