"""The first pass over a site's table: what is worked out from each batch as it is read.

All of this may run on a Dask worker, so it must pickle, and its results must add up over batches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Floats, Ints
from p2p_gnb.config.schema import (
    LIKELY_MISSING_CODES,
    Schema,
    as_outcome,
    recoding,
    subgroup_column,
)
from p2p_gnb.node.holdout import Holdout
from p2p_gnb.node.plan import Plan, PlannedTally
from p2p_gnb.node.subgroups import count_remainders, remainders
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.ledger import Fingerprint, Fingerprinter, column_sums
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Part, Tally

# 9 is too common a value to be taken for a code by itself, but not when it is far from the rest.
_POSSIBLE_CODES = np.array([*LIKELY_MISSING_CODES, 9])


class Selection:
    """Turns rows of the `whole` schema into rows of the `part` that one analysis uses.

    Any column of the whole may be the part's label, or one of its features. Rows that lack the
    part's label, or fail its conditions, are dropped.
    """

    def __init__(self, whole: Schema, part: Schema) -> None:
        known = whole.with_label
        label = part.label
        index_of = {column.name: index for index, column in enumerate(known)}
        self._whole_label = len(whole.columns)  # the index of the whole schema's label
        self._outcome = index_of[label.name] if label else None
        self._class_if_missing = part.strata - 1 if label and label.keeps_missing else NO_LABEL
        self._needed = [index_of[name] for name in label.needs] if label else []
        self._has_numeric_label = part.has_numeric_label
        self._columns = [index_of[column.name] for column in part.columns]
        self._takes_all = part.columns == whole.columns
        self._weights = index_of[part.weights.name] if part.weights else None
        self._groups = index_of[part.groups.name] if part.groups else None
        self._subgroup = None
        if part.conditions:
            self._subgroup = index_of[subgroup_column(part.conditions).name]
        self._recodings = []
        for i, column in enumerate(part.columns):
            original = known[index_of[column.name]]
            if column.categories != original.categories:
                # The last entry, NaN, is what a missing value is recoded to.
                self._recodings.append((i, np.array([*recoding(original, column), None], float)))

    def __call__(self, batch: Batch) -> Batch:
        values = self._values(batch, self._columns)
        if not self._takes_all:
            values = values[self._columns]
        for i, codes in self._recodings:
            values[i] = codes[np.nan_to_num(values[i], nan=-1).astype(np.intp)]
        rows = Batch(values, self.labels(batch), batch.positions, batch.own_places)
        if self._weights is not None:
            rows = rows._replace(row_weights=batch.values[self._weights])
        if self._groups is not None:
            rows = rows._replace(groups=batch.values[self._groups])
        return rows.take(rows.labels > NO_LABEL)

    def labels(self, batch: Batch) -> Ints:
        """Return each row's class, or NO_LABEL if it is not used. Without classes, all have 0."""
        labels = self._classes(batch)
        if self._subgroup is not None:
            labels = np.where(self.meets_conditions(batch), labels, NO_LABEL)
        if not self._needed:
            return labels
        values = self._values(batch, self._needed)
        if not np.isnan(values.min(initial=0)):  # the quickest way to see that none is missing
            return labels
        is_incomplete = np.isnan(values)[self._needed].any(axis=0)
        return np.where(is_incomplete, NO_LABEL, labels)

    def uses(self, batch: Batch) -> Array:
        """Return a mask of the rows that the analysis uses."""
        return self.labels(batch) > NO_LABEL

    def meets_conditions(self, batch: Batch) -> Array:
        """Return a mask of the rows that meet the analysis's own `where`, whatever they lack."""
        if self._subgroup is None:
            return np.ones(batch.rows, bool)
        return np.asarray(batch.values[self._subgroup] == 1)

    def _classes(self, batch: Batch) -> Ints:
        if self._outcome is None:
            return np.zeros(batch.rows, np.int64)
        if self._has_numeric_label:
            return np.where(np.isnan(batch.values[self._outcome]), NO_LABEL, 0)
        if self._outcome < self._whole_label:
            codes = np.nan_to_num(batch.values[self._outcome], nan=self._class_if_missing)
            return np.asarray(codes, np.int64)
        if self._class_if_missing == NO_LABEL:
            return batch.labels
        return np.where(batch.labels == NO_LABEL, self._class_if_missing, batch.labels)

    def _values(self, batch: Batch, columns: list[int]) -> Floats:
        if self._whole_label not in columns:
            return batch.values
        return np.vstack([batch.values, np.where(batch.labels == NO_LABEL, np.nan, batch.labels)])


class Extremes(NamedTuple):
    """Each column's least and greatest value. They are some person's, so they never leave a site.

    Both arrays are (2, columns). If an extreme is a likely code for missing values, such as 999,
    `rows_at_ends` counts the rows that have it.
    """

    ends: Floats
    rows_at_ends: Ints

    @classmethod
    def of(cls, values: Floats) -> "Extremes":
        low = np.fmin.reduce(values, 1, initial=np.inf)
        high = np.fmax.reduce(values, 1, initial=-np.inf)
        ends = np.array([low, high])
        rows = np.zeros(ends.shape, np.int64)
        is_code = (ends[..., None] == _POSSIBLE_CODES).any(axis=-1)
        for end, column in np.argwhere(is_code).tolist():
            rows[end, column] = np.count_nonzero(values[column] == ends[end, column])
        return cls(ends, rows)

    @property
    def low(self) -> Floats:
        return np.asarray(self.ends[0])

    @property
    def high(self) -> Floats:
        return np.asarray(self.ends[1])

    def merged(self, other: "Extremes") -> "Extremes":
        ends = np.array([np.minimum(self.low, other.low), np.maximum(self.high, other.high)])
        rows = sum(np.where(part.ends == ends, part.rows_at_ends, 0) for part in (self, other))
        return Extremes(ends, np.asarray(rows))


class Findings:
    """What the first pass found in some rows. The findings of two batches add up.

    - `tallies` has one tally for each `PlannedTally`, with a leading axis of folds.
    - `cells` has the rows in each cell, for each of the plan's `counted_uses`.
    - `fingerprints` has a list for each of the plan's `schemas`: the fingerprint of each fold of
      the training rows, and last that of the rows held out.
    - `counts` are for this site's own messages and ledger.
    """

    def __init__(
        self,
        tallies: list[Tally],
        cells: list[Tally],
        extremes: Extremes,
        fingerprints: list[list[Fingerprint]],
        counts: Tally,
    ) -> None:
        self.tallies = tallies
        self.cells = cells
        self.extremes = extremes
        self.fingerprints = fingerprints
        self.counts = counts

    def __add__(self, other: "Findings") -> "Findings":
        fingerprints = [
            list(map(Fingerprint.merged, mine, theirs))
            for mine, theirs in zip(self.fingerprints, other.fingerprints, strict=True)
        ]
        return Findings(
            [a + b for a, b in zip(self.tallies, other.tallies, strict=True)],
            [a + b for a, b in zip(self.cells, other.cells, strict=True)],
            self.extremes.merged(other.extremes),
            fingerprints,
            self.counts + other.counts,
        )


class FirstPass:
    """Tallies, counts and fingerprints each batch as a table is read, and picks the rows to keep.

    `key` is this site's secret for fingerprints.
    """

    def __init__(
        self, plan: Plan, planned: Sequence[PlannedTally], holdout: Holdout, key: bytes
    ) -> None:
        schema = plan.schema
        self._holdout = holdout
        self._keeps_all = plan.keeps_all_rows
        self._clipped_side = plan.clipped_side
        self._planned = [(Selection(schema, p.schema), p.side, p.statistic) for p in planned]
        self._sides = {Side.TRAINING} | {tally.side for tally in planned}
        self._uses = [(use, Selection(schema, use.schema)) for use in plan.counted_uses()]
        self._populations = [Selection(schema, rows.schema) for rows in plan.populations]
        self._remainders = remainders(plan.populations)
        self._fingerprinters = [
            (Selection(schema, part), Fingerprinter(part, key)) for part in plan.schemas
        ]
        self._bounds = bounds_in_use(plan)
        self._classes = {}
        for outcome in (as_outcome(rows.label) for rows in plan.populations):
            if outcome:  # its classes are counted in every row that has one, complete or not
                select = Selection(schema, Schema(outcome._replace(needs=()), ()))
                self._classes[outcome.name] = len(outcome.categories), select

    def __call__(self, batch: Batch) -> tuple[Findings, Batch]:
        holdout = self._holdout
        inside = np.array([select.uses(batch) for select in self._populations])
        lacks = np.array([select.meets_conditions(batch) for select in self._populations]) & ~inside
        is_used = np.logical_or.reduce(inside)
        rows = holdout.shuffled(batch.take(is_used))
        sides = {side: holdout.side(side, rows) for side in self._sides | {Side.TEST}}
        folds = {side: holdout.by_fold(side, sides[side]) for side in self._sides}
        data_rows = holdout.side(Side.ALL, rows)  # a test table has none

        tallies = [
            Tally.stack([statistic.tally(select(fold)) for fold in folds[side]])
            for select, side, statistic in self._planned
        ]
        held_out = sides[Side.TEST]
        if holdout.evaluation.cross_validates:
            held_out = rows.take(np.empty(0, np.intp))
        fingerprints = [
            [fingerprint(select(part)) for part in (*folds[Side.TRAINING], held_out)]
            for select, fingerprint in self._fingerprinters
        ]
        counts = Tally(
            rows=Part(np.array([batch.rows, data_rows.rows])),
            missing=Part(_count_missing(batch)),
            having_both=Part((inside.astype(float) @ inside.T).astype(np.int64)),
            lacking=Part(np.count_nonzero(lacks, axis=1)),
            lacking_but_used=Part(np.count_nonzero(lacks & is_used, axis=1)),
            remainders=Part(count_remainders(inside, self._remainders)),
            outside=Part(self._count_outside_bounds(rows)),
            column_sums=Part(np.array([column_sums(rows.take(m[is_used])) for m in inside])),
        )
        for name, (classes, select) in self._classes.items():
            sizes = np.bincount(select.labels(data_rows) + 1, minlength=max(classes, 1) + 1)
            counts.parts[f"classes of {name}"] = Part(sizes[1:])
        cell_counts = self._count_cells(data_rows, folds[Side.TRAINING])

        extremes = Extremes.of(data_rows.values)
        kept = rows if self._keeps_all else sides[Side.TEST]
        return Findings(tallies, cell_counts, extremes, fingerprints, counts), kept

    def _count_cells(self, data_rows: Batch, training_folds: list[Batch]) -> list[Tally]:
        tallies = []
        for use, select in self._uses:
            parts = training_folds if use.folds or use.side == Side.TRAINING else [data_rows]
            if use.folds and not self._holdout.evaluation.folds:  # the holdout is a second part
                parts = [*parts, self._holdout.side(Side.TEST, data_rows)]
            by_part = [cells.count(use.schema, select(part), use.query.pairs) for part in parts]
            tallies.append(Tally.stack(by_part))
        return tallies

    def _count_outside_bounds(self, rows: Batch) -> Ints:
        if self._clipped_side:
            rows = self._holdout.side(self._clipped_side, rows)
        outside = [
            np.count_nonzero((rows.values[column] < low) | (rows.values[column] > high))
            for column, (low, high) in self._bounds.items()
        ]
        return np.array(outside, np.int64)


def bounds_in_use(plan: Plan) -> dict[int, tuple[float, float]]:
    """Return the bounds of each column that has some and is used, by its index in the schema."""
    used = {column.name for schema in plan.schemas for column in schema.columns}
    return {
        index: column.bounds
        for index, column in enumerate(plan.schema.columns)
        if column.bounds and column.name in used
    }


def _count_missing(batch: Batch) -> Ints:
    """Count each column's missing values, and last the label's."""
    counts = np.zeros(len(batch.values), np.int64)
    if np.isnan(batch.values.min(initial=0)):
        counts = np.isnan(batch.values).sum(axis=1)
    return np.append(counts, np.count_nonzero(batch.labels == NO_LABEL))
