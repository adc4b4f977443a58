"""Applying `min_count`: leave the rows of any too-small group (a cell) out of the whole study.

The cells are then counted again. No value is ever changed. If too many rows would go, the analysis
that needs them gone is refused, and no row is left out for its sake.

A site never counts more than `min_count` people in a cell, which is all that the rule needs. Exact
counts, before and after, would differ by the class and the categories of whoever was left out.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Ints
from p2p_gnb.config.schema import Schema, as_outcome
from p2p_gnb.errors import PrivacyError
from p2p_gnb.node import refusals
from p2p_gnb.node.cells import (
    CountedCell,
    DifferenceCells,
    GroupCells,
    OwnCells,
    RowMasks,
    RowSet,
    cells_between,
    count_between,
)
from p2p_gnb.node.gate import ExactCounts
from p2p_gnb.node.holdout import Holdout
from p2p_gnb.node.plan import QueryUse
from p2p_gnb.node.refusals import Excess
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.privacy.cells import Limit
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.small_counts import is_small
from p2p_gnb.stats.tally import counts

# At most 2% of all rows may be left out, or ten if that is more; and at most 5% of any class.
ONE_ROW_IN = 50
ANY_ROWS = 10
ONE_OF_A_CLASS_IN = 20

CellTable = OwnCells | DifferenceCells | GroupCells


class LeftOut(NamedTuple):
    """The rows that `min_count` left out. All members have the same, but for `own`."""

    rows: int = 0  # at all sites together
    cells: Sequence[CountedCell] = ()  # the small cells that they were in
    own: Mapping[int, CountedCell] = MappingProxyType({})  # this site's, by place in its table
    # Each analysis that must do without a release: its name, the release, and the small cell.
    withheld: Sequence[tuple[str, str, CountedCell]] = ()
    # For each analysis, its categories that have no row left, as `column=name`.
    emptied: Mapping[str, Collection[str]] = MappingProxyType({})


class _SmallCell(NamedTuple):
    table: CellTable
    cell: CountedCell
    number: int  # among all the cells that are counted
    places: list[int]  # of this site's rows in it, if it has only a few


class _AllCells(NamedTuple):
    """Several lists of cells, numbered as one. `starts` has the index of each list's first cell."""

    tables: Sequence[CellTable]
    starts: Ints

    def at(self, number: int) -> tuple[CellTable, CountedCell]:
        which = int(self.starts.searchsorted(number, "right")) - 1
        table = self.tables[which]
        return table, table.cell(number - int(self.starts[which]))


class SmallCellRule:
    """Finds, with the other members, the groups below `min_count`, and leaves their rows out.

    `incomplete` names the columns that miss a value at some site. `min_rows` is how many of this
    site's rows guarantee at least `min_count` different people, and `min_rows_anywhere` is
    how many of any site's do.
    """

    def __init__(
        self,
        rows: SiteRows,
        exact: ExactCounts,
        incomplete: set[str],
        min_rows: int,
        min_rows_anywhere: int,
    ) -> None:
        self._rows = rows
        self._plan = rows.plan
        self._exact = exact
        self._incomplete = incomplete
        self._min_rows = min_rows
        self._min_rows_anywhere = min_rows_anywhere
        self._limit = Limit.of(rows.plan.privacy)
        self._times_summed: Counter[str] = Counter()

    def apply(self, names: list[str]) -> tuple[SiteRows, LeftOut] | dict[str, PrivacyError]:
        """Leave out rows until these analyses have no small cell. Return what is kept and lost.

        If that would cost too many rows, return an error for each analysis to refuse instead.
        """
        uses = self._plan.uses(names)
        if not uses:
            return self._rows, LeftOut()
        within = [
            OwnCells(use, fold)
            for use in uses
            if use.is_counted
            for fold in (None, *range(use.folds))
        ]
        between = list(cells_between(list(uses), self._plan.schema.label, self._incomplete))
        of_groups = [
            GroupCells(use, self._limit.least, self._min_rows_anywhere - 1)
            for use in uses
            if use.query.by_group
        ]

        rows, total = self._rows, 0
        own: dict[int, CountedCell] = {}
        passes: list[list[_SmallCell]] = []
        while True:
            small, people = self._find_small(rows, within, between, of_groups)
            must_go = [found for found in small if not found.table.optional_release]
            if not must_go:
                break
            passes.append(must_go)
            own_before, total_before = len(own), total
            own = {place: found.cell for found in must_go for place in found.places} | own
            total = int(self._sum("rows left out", [len(own)])[0])
            assert total > total_before, "a small cell has a few people at some site"
            if excess := self._excess(names, list(own), total):
                return self._refusals(names, passes[0], excess)
            if len(own) > own_before:
                rows = self._rows.without(list(own))

        causes = [found for one_pass in passes for found in one_pass]
        withheld = [
            (name, found.table.optional_release, found.cell)
            for found in small
            for name in uses[found.table.use]
        ]
        emptied = _emptied(uses, [found for found in causes if not people[found.number]])
        return rows, LeftOut(total, [found.cell for found in causes], own, withheld, emptied)

    def _sum(self, name: str, own: Array | Sequence[object]) -> Ints:
        self._times_summed[name] += 1
        if self._times_summed[name] > 1:
            name += f", pass {self._times_summed[name]}"
        return self._exact.sum(f"the {name}", counts(values=own))["values"]

    def _find_small(
        self,
        rows: SiteRows,
        within: list[OwnCells],
        between: list[DifferenceCells],
        of_groups: list[GroupCells],
    ) -> tuple[list[_SmallCell], Ints]:
        """Return the cells that any member finds small, and the total count of every cell.

        Each site's part of a count stops at `min_count`.
        """
        by_table = [table.rows(rows.cells[table.use]) for table in within]
        sizes = [len(counted) for counted in by_table]
        sizes += [table.size for table in between] + [table.size for table in of_groups]
        cells = _AllCells([*within, *between, *of_groups], np.cumsum([0, *sizes]))
        if between:
            count = partial(count_between, self._plan.schema, rows.data.holdout, between)
            by_table.append(rows.data.rows.reduce(count))
        people = self._people(rows, cells, np.concatenate(by_table))
        groups = {}
        for table in of_groups:
            used = rows.view(table.use.side, table.selection(self._plan.schema))
            groups[table] = table.small_groups(used)
            people = np.append(people, table.people(groups[table]))
        total = self._sum("cell counts", people)
        votes = self._sum("votes on small cells", self._limit.finds_small(people, total))

        small = [_SmallCell(*cells.at(i), i, []) for i in np.flatnonzero(votes).tolist()]
        few_here = [
            found
            for found in small
            if 0 < people[found.number] < self._limit.least and not found.table.optional_release
        ]
        by_values = []
        for found in few_here:
            if isinstance(found.table, GroupCells):
                own = groups[found.table]
                found.places.extend(own.places[own.sizes == found.cell.trait.value].tolist())
            else:
                by_values.append(found)
        located = _locate(rows, [found.cell for found in by_values])
        for found, batch in zip(by_values, located, strict=True):
            found.places.extend(batch.places.tolist())
        return small, total

    def _people(self, rows: SiteRows, cells: _AllCells, row_counts: Ints) -> Ints:
        """Return this site's people in each cell, counting no further than `min_count`."""
        min_count = self._limit.least
        people = np.minimum(row_counts, min_count)
        if self._min_rows > min_count:  # people have several rows, so a few rows may be too few
            uncertain = np.flatnonzero(is_small(row_counts, self._min_rows)).tolist()
            located = _locate(rows, [cells.at(number)[1] for number in uncertain])
            people[uncertain] = [min(len(np.unique(b.positions)), min_count) for b in located]
        return people

    def _excess(self, names: list[str], own_places: list[int], total: int) -> Excess | None:
        """Return the limit that leaving out `total` rows would break: 2% of all, or 5% of a class.

        Return None if it breaks none. Ten rows in all never break the first limit. Sizes are
        counted only as far as matters. A class's losses are summed only if it is small enough for
        them to matter, since they are the outcomes of the people who were left out.
        """
        groups = [RowSet(None, Side.ALL)]
        sizes = [self._rows.rows_used]
        labels = [as_outcome(self._plan.analyses[name].schema.label) for name in names]
        outcomes = {c.name: c._replace(needs=()) for c in labels if c and c.categories}
        for outcome in outcomes.values():
            groups += [RowSet(outcome, Side.ALL, label) for label in range(len(outcome.categories))]
            sizes += self._rows.class_sizes(outcome)
        one_in = np.array([ONE_OF_A_CLASS_IN if group.outcome else ONE_ROW_IN for group in groups])
        allowed = self._sum("sizes", np.minimum(sizes, one_in * total)) // one_in
        allowed[0] = max(allowed[0], ANY_ROWS)
        at_risk = np.flatnonzero(allowed < total).tolist()
        if not at_risk:
            return None
        masks = self._masks(self._rows.rows_at(own_places))
        losses = self._sum("losses", [masks.in_set(groups[i]).sum() for i in at_risk])
        for i, lost in zip(at_risk, losses, strict=True):
            if lost > allowed[i]:
                return Excess(groups[i], int(allowed[i]))
        return None

    def _masks(self, batch: Batch) -> RowMasks:
        return RowMasks(self._plan.schema, self._rows.data.holdout, batch)

    def _refusals(
        self, names: list[str], causes: list[_SmallCell], excess: Excess
    ) -> dict[str, PrivacyError]:
        """Return an error for each analysis that alone loses too many rows, or else for the worst.

        `causes` are the cells that were small from the start. Later ones are small because of them.
        """
        uses = self._plan.uses(names)
        causes_of = {name: [c for c in causes if name in uses[c.table.use]] for name in names}
        batch = self._rows.rows_at([place for cause in causes for place in cause.places])
        in_excess = self._masks(batch).in_set(excess.rows)
        own = []
        for name in names:
            must_go = np.isin(batch.places, [p for cause in causes_of[name] for p in cause.places])
            own.append([(must_go & in_excess).sum(), must_go.sum()])
        # For each analysis: the rows that it costs the group in excess, and that it costs in all.
        costs = dict(zip(names, self._sum("rows needed", own).tolist(), strict=True))

        refused = [name for name in names if costs[name][0] > excess.allowed]
        if outcome := excess.rows.outcome:  # once no analysis has it, its classes set no limit
            labels = {name: as_outcome(self._plan.analyses[name].schema.label) for name in refused}
            refused = [n for n, c in labels.items() if c and c.name == outcome.name] or refused
        if not refused:
            refused = [max(reversed(names), key=lambda name: costs[name])]
        errors = {}
        for name in refused:
            cells = [cause.cell for cause in causes_of[name]]
            errors[name] = refusals.for_small_cells(
                self._plan, name, cells, excess, self._incomplete
            )
        return errors


def _emptied(
    uses: Mapping[QueryUse, list[str]], now_empty: Sequence[_SmallCell]
) -> dict[str, set[str]]:
    """Return, for each analysis, the categories that lost all their rows, as `column=name`."""
    emptied: dict[str, set[str]] = {}
    for found in now_empty:
        if not (found.cell.is_difference or found.cell.is_pair):
            for name in uses[found.table.use]:
                emptied.setdefault(name, set()).add(found.cell.trait.term)
    return emptied


def _locate(rows: SiteRows, cells: Sequence[CountedCell]) -> list[Batch]:
    """Return this site's rows in each cell, without their values."""
    if not cells:
        return []
    pieces: list[list[Batch]] = [[] for _ in cells]
    find = partial(_rows_in_cells, rows.plan.schema, rows.data.holdout, cells)
    for number, piece in rows.data.rows.reduce(find):
        pieces[number].append(piece)
    return [Batch.join(some) for some in pieces]


def _rows_in_cells(
    schema: Schema, holdout: Holdout, cells: Sequence[CountedCell], batch: Batch
) -> list[tuple[int, Batch]]:
    masks = RowMasks(schema, holdout, batch)
    without_values = batch._replace(values=np.empty((0, batch.rows)))
    pieces = []
    for number, cell in enumerate(cells):
        indices = np.flatnonzero(masks.in_cell(cell))
        if len(indices):
            pieces.append((number, without_values.take(indices)))
    return pieces
