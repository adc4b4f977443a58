"""The guard's one rule: leave the few rows of a small cell out of the whole study, and count again.

No value is ever changed. If too many rows would go, none go for the analysis that needs it, and
that analysis is refused.

A site never counts more than k people in a cell, which is all that the rule needs to know. Exact
counts, before and after, would differ by the class and the categories of whoever was left out.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Ints
from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.schema import Column, Schema, explained
from p2p_gnb.privacy.cells import Kind, Limit
from p2p_gnb.site.members import Members
from p2p_gnb.site.opening import cell_tables, refusals
from p2p_gnb.site.opening.cell_tables import Cell, Marks, OwnCells, Table
from p2p_gnb.site.opening.refusals import Excess
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.site.rows.holdout import Holdout
from p2p_gnb.site.rows.selection import Selection
from p2p_gnb.stats.small_counts import is_small
from p2p_gnb.stats.tally import counts

FIGURES = "figures"  # what a small cell in a fold costs: the model is kept, and is not tested

ANY_ROWS = 10  # so many may be left out of any study
ONE_ROW_IN, ONE_OF_A_CLASS_IN = 50, 20


class Outcome(NamedTuple):
    """What the rule came to. All members have the same, but for their `data` and `own` rows.

    `rows` were left out in all, for the sake of these `cells`. `own` has the place of each of this
    site's, and its cell. `withheld` has an analysis, a release that it loses, and the reason.
    `emptied` are the categories that have no row left, as `column=name`.
    """

    data: SiteData
    refusals: dict[str, PrivacyError]
    rows: int = 0
    cells: Sequence[Cell] = ()
    own: Mapping[int, Cell] = MappingProxyType({})
    withheld: Sequence[tuple[str, str, Cell]] = ()
    emptied: Collection[str] = ()


class _Small(NamedTuple):
    """A cell that some member finds small, with this site's rows in it if it has only a few."""

    table: Table
    cell: Cell
    places: Ints


class Rule:
    """`incomplete` names the columns that miss a value at some site. At this one, any `enough`
    rows are those of at least k people."""

    def __init__(self, data: SiteData, members: Members, incomplete: set[str], enough: int) -> None:
        self._data, self._members, self._study = data, members, data.study
        self._limit, self._incomplete, self._enough = (
            Limit.of(data.study.privacy),
            incomplete,
            enough,
        )
        self._sums = Counter[str]()

    def apply(self, refused: Collection[str]) -> Outcome:
        """Refuse analyses, in addition to those `refused`, until the rest can be satisfied."""
        errors: dict[str, PrivacyError] = {}
        while going := [n for n in self._study.analyses if n not in {*refused, *errors}]:
            outcome = self._attempt(going)
            if not outcome.refusals:
                return outcome._replace(refusals=errors)
            errors |= outcome.refusals
        return Outcome(self._data, errors)

    def _attempt(self, going: list[str]) -> Outcome:
        if not (uses := self._study.uses(going)):
            return Outcome(self._data, {})
        own_tables = [OwnCells(use) for use in uses if use.is_counted]
        own_tables += [OwnCells(u, fold, FIGURES) for u in uses for fold in range(u.folds)]
        pairs = list(cell_tables.between(list(uses), self._study.schema.label, self._incomplete))
        counter = cell_tables.Counter(self._study.schema, self._data.data.holdout, pairs)
        tables = [*own_tables, *pairs]

        data, own, total = self._data, dict[int, Cell](), 0
        causes: list[_Small] = []
        cells: list[Cell] = []
        had_people: Array | None = None
        while True:
            rows = [table.rows(data.cells[table.uses[0]]) for table in own_tables]
            if pairs:
                rows += [part.values for part in data.data.rows.reduce(counter).parts.values()]
            index = _Index(tables, rows)
            small, has_people = self._find_small(data, index)
            had_people = has_people if had_people is None else had_people
            if not (required := [each for each in small if not each.table.optional]):
                break
            causes = causes or required
            cells += [each.cell for each in required]
            before = len(own)
            own = {place: each.cell for each in required for place in each.places.tolist()} | own
            total, excess = self._measure(going, list(own))
            if excess:
                return Outcome(self._data, self._blame(going, causes, excess))
            data = self._data.without(list(own)) if len(own) > before else data

        withheld = [
            (name, table.optional, cell) for table, cell, _ in small for name in uses[table.uses[0]]
        ]
        emptied = _categories(map(index.at, np.flatnonzero(had_people & ~has_people).tolist()))
        return Outcome(data, {}, total, cells, own, withheld, emptied)

    def _sum(self, name: str, own: Array | Sequence[object]) -> Ints:
        self._sums[name] += 1
        named = f"the {name}" if self._sums[name] == 1 else f"the {name}, pass {self._sums[name]}"
        return self._members.count(named, counts(values=own))["values"]

    def _find_small(self, data: SiteData, index: "_Index") -> tuple[list[_Small], Array]:
        """Return the small cells, and mark the cells that hold anyone."""
        least, people = self._limit.least, index.rows.copy()
        if self._enough > least:  # a few rows may be fewer people
            doubtful = np.flatnonzero(is_small(people, self._enough)).tolist()
            found = _locate(data, [index.at(each)[1] for each in doubtful])
            people[doubtful] = [len(np.unique(rows.positions)) for rows in found]
        people = np.minimum(people, least)
        total = self._sum("cell counts", people)
        votes = self._sum("votes on small cells", self._limit.finds_small(people, total))

        marked = np.flatnonzero(votes).tolist()
        small = {i: _Small(*index.at(i), np.empty(0, np.int64)) for i in marked}
        few = [i for i in marked if 0 < people[i] < least and not small[i].table.optional]
        for i, rows in zip(few, _locate(data, [small[i].cell for i in few]), strict=True):
            small[i] = small[i]._replace(places=rows.places)
        return list(small.values()), total > 0

    def _measure(self, going: list[str], places: list[int]) -> tuple[int, Excess | None]:
        """Return the rows left out at all members, and say if they are too many.

        Sizes are counted only as far as matters, and a class's losses only if it is small enough
        for them to matter, since they are the outcomes of the people who were left out.
        """
        total = int(self._sum("rows left out", [len(places)])[0])
        groups, own_sizes = self._groups(going)
        one_in = np.array([ONE_OF_A_CLASS_IN if group else ONE_ROW_IN for group in groups])
        sizes = self._sum("sizes", np.minimum(own_sizes, one_in * total))
        allowed = sizes // one_in
        allowed[0] = max(allowed[0], ANY_ROWS)
        if total > allowed[0]:
            return total, Excess(None, int(allowed[0]))
        at_risk = np.flatnonzero((allowed < total) & (sizes > 0)).tolist()
        if not at_risk:
            return total, None
        left_out = self._data.rows_at(places)
        lost = self._sum("losses", [self._is_in(groups[i], left_out).sum() for i in at_risk])
        for i, rows in zip(at_risk, lost.tolist(), strict=True):
            if rows > allowed[i]:
                return total, Excess(groups[i], int(allowed[i]))
        return total, None

    def _groups(self, going: list[str]) -> tuple[list[tuple[Column, int] | None], list[int]]:
        """Return all the rows and then each class of each outcome, with this site's rows in it."""
        groups: list[tuple[Column, int] | None] = [None]
        sizes = [self._data.rows]
        outcomes = {}
        for name in going:
            if (
                outcome := explained(self._study.analyses[name].schema.label)
            ) and outcome.categories:
                outcomes[outcome.name] = outcome._replace(needs=())
        for outcome in outcomes.values():
            groups += [(outcome, label) for label in range(len(outcome.categories))]
            sizes += self._data.class_sizes(outcome)
        return groups, sizes

    def _is_in(self, group: tuple[Column, int] | None, rows: Batch) -> Array:
        if group is None:
            return np.ones(rows.rows, bool)
        outcome, label = group
        return np.asarray(Selection(self._study.schema, Schema(outcome, ())).labels(rows) == label)

    def _blame(
        self, going: list[str], causes: list[_Small], excess: Excess
    ) -> dict[str, PrivacyError]:
        """Refuse each analysis that needs too much by itself, or else the one that needs most.

        Only the cells that were small from the start count. Others are small because of those.
        """
        uses = self._study.uses(going)
        needed: dict[str, list[_Small]] = {name: [] for name in going}
        for each in causes:
            for name in uses[each.table.uses[0]]:
                needed[name].append(each)
        rows = self._data.rows_at(sorted({p for each in causes for p in each.places.tolist()}))
        is_excess, own = self._is_in(excess.group, rows), []
        for name in going:
            is_needed = np.isin(rows.places, [p for e in needed[name] for p in e.places.tolist()])
            own.append([(is_needed & is_excess).sum(), is_needed.sum()])
        needs = dict(zip(going, self._sum("rows needed", own).tolist(), strict=True))

        blamed = [name for name in going if needs[name][0] > excess.allowed]
        if excess.group:  # once no analysis has that outcome, its classes set no limit
            labels = {name: explained(self._study.analyses[name].schema.label) for name in blamed}
            column = excess.group[0].name
            blamed = [n for n, label in labels.items() if label and label.name == column] or blamed
        errors = {}
        for name in blamed or [max(reversed(going), key=needs.__getitem__)]:
            cells = [each.cell for each in needed[name]]
            errors[name] = refusals.of_cells(self._study, name, cells, excess, self._incomplete)
        return errors


class _Index:
    """The cells of all the tables, end to end. `rows` are this site's in each."""

    def __init__(self, tables: Sequence[Table], rows: Sequence[Ints]) -> None:
        self._tables, self._starts = tables, np.cumsum([0, *map(len, rows)])
        self.rows: Ints = np.concatenate([np.zeros(0, np.int64), *rows])

    def at(self, index: int) -> tuple[Table, Cell]:
        number = int(self._starts.searchsorted(index, "right")) - 1
        table = self._tables[number]
        return table, table.cell(index - int(self._starts[number]))


def _categories(cells: Iterable[tuple[Table, Cell]]) -> set[str]:
    traits = [cell.trait for table, cell in cells if not table.uses[1:] and not table.optional]
    return {
        f"{trait.column.name}={trait.column.category_names[int(trait.value)]}"
        for trait in traits
        if trait.kind == Kind.CATEGORY
    }


def _locate(data: SiteData, cells: Sequence[Cell]) -> list[Batch]:
    """Return this site's rows in each cell, without their values."""
    if not cells:
        return []
    rows, holdout = data.data
    found: list[list[Batch]] = [[] for _ in cells]
    for number, some in rows.reduce(partial(_in_cells, data.study.schema, holdout, cells)):
        found[number].append(some)
    return [Batch.join(pieces) for pieces in found]


def _in_cells(
    schema: Schema, holdout: Holdout, cells: Sequence[Cell], batch: Batch
) -> list[tuple[int, Batch]]:
    marks, bare = Marks(schema, holdout, batch), batch._replace(values=np.empty((0, batch.rows)))
    found = ((number, np.flatnonzero(marks.of_cell(cell))) for number, cell in enumerate(cells))
    return [(number, bare.take(rows)) for number, rows in found if len(rows)]
