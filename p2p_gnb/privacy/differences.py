"""Estimating, from two ledger entries, by how few of this site's rows two runs differ.

Sets of different names are compared too: a holdout of 0.3 is nearly the first two of seven folds.
The answer depends on the column, since many edits to one column hide nothing in the others. So it
is a vector of `FIGURES`: one for whole rows, and then one for each column.
"""

import math
import operator
import sys
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import accumulate, islice, product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Ints
from p2p_gnb.privacy.ledger import (
    ALL,
    FOLD,
    SLOTS,
    TAG_CHARACTERS,
    TEST,
    TRAINING,
    WHOLE,
    ZERO_TAG,
    LedgerEntry,
    StoredRowSet,
    bucket_counts,
    coarse_line,
    slots_line,
)
from p2p_gnb.util.text import counted, quoted

FEW_ROWS = 10
FIGURES = 33  # in a table of more than 32 columns, several share one figure
MAX_CLASS_PAIRS = 400

_MANY = 1 << 40
_NO_EDITS = (0,) * FIGURES
_SETS_AT_ONCE = 16  # which limits the memory that comparing many folds takes


class SetPair(NamedTuple):
    """The indices of two sets of rows, one from each run, and perhaps of one class in each."""

    new: int
    old: int
    new_class: int = WHOLE
    old_class: int = WHOLE

    @property
    def whole(self) -> "SetPair":
        """The same two sets, with all their classes."""
        return SetPair(self.new, self.old)


class SummedRows:
    """The parts of a ledger entry that say which rows it summed, and nothing else about its run.

    Entries with the same `key` compare alike with any other, so one of these can stand for all.
    """

    def __init__(self, entry: LedgerEntry) -> None:
        self.columns = entry.columns
        self.sets = entry.sets
        self.outcome = entry.outcome
        self.classes = entry.classes
        self.features = entry.features
        self.formulas = tuple(sorted(entry.formulas))
        self.split = entry.split

    @property
    def key(self) -> Hashable:
        sets = (*self.sets, *self.sets.values())
        features = (*self.features, *self.features.values())
        classes = tuple(self.classes)
        return self.columns, sets, self.outcome, classes, features, self.formulas, repr(self.split)

    @cached_property
    def names(self) -> list[str]:
        """The names of the `sets`, then of the first two folds together, the first three, etc."""
        unions = (f"rows of folds 1 to {last}" for last in range(2, len(self._folds)))
        return [*self.sets, *map(sys.intern, unions)]

    @property
    def _folds(self) -> list[StoredRowSet]:
        return [rows for name, rows in self.sets.items() if name.startswith(FOLD)]

    def at(self, index: int) -> StoredRowSet:
        """Return the set with this index in `names`. A union of folds has no digests."""
        if index < len(self.sets):
            return self.sets[self.names[index]]
        folds = self._folds[: index - len(self.sets) + 2]
        classes = np.array([fold.classes for fold in folds]).sum(axis=0).tolist()
        table = np.array([fold.table for fold in folds], np.int64).sum(axis=0)
        return StoredRowSet(classes, table, b"")

    def tables(self) -> Ints:
        """Return (sets, lines, 32): the `table` of each set in `names`."""
        tables = [rows.table for rows in self.sets.values()]
        unions = accumulate(fold.table.astype(np.int64) for fold in self._folds[:-1])
        return np.array([*tables, *islice(unions, 1, None)], np.int64)

    @cached_property
    def used_slots(self) -> dict[str, int]:
        """For each column that has tags, a bit mask of the slots with a value other than 0."""
        zeros = ZERO_TAG * SLOTS
        return {name: _slots_unlike(tags, zeros) for name, tags in self.features.items() if tags}


class RowComparison:
    """Estimates how many of this site's rows differ between this run and an earlier one.

    Folds and holdouts are ranges of one random draw, so if the two runs divide the rows in
    different ways, the first few folds together are a set as well.
    """

    def __init__(self, new: SummedRows, old: SummedRows) -> None:
        self.new = new
        self.old = old
        self._splits_alike = new.split == old.split
        self._content_changes: dict[SetPair, tuple[int, int]] = {}
        self._compares_by_content = self._have_same_hashes()
        self._edited_slots = self._count_edited_slots()
        self.unchanged = self._unchanged_sets()

    @property
    def all_rows(self) -> SetPair:
        return self._named(ALL)

    def _names(self, rows: SummedRows) -> Collection[str]:
        """Return the names of one run's sets of rows that are to be compared."""
        return rows.sets if self._splits_alike else rows.names

    def _named(self, name: str) -> SetPair:
        return SetPair(self.new.names.index(name), self.old.names.index(name))

    def _have_same_hashes(self) -> bool:
        """Return whether the same row has the same hash in both runs, so hashes can be compared.

        That is so if the columns are the same, or if all but a few hashes are, as under a new
        formula that only caps an outlier.
        """
        if self.new.columns == self.old.columns:
            return True
        new, old = self.new.sets[ALL], self.old.sets[ALL]
        # Each bucket of another size has gained or lost a row, which is seen without the digests.
        if np.count_nonzero(new.counts - old.counts) >= 2 * FEW_ROWS:
            return False
        now, then = new.digests(), old.digests()
        same = (now == then)[(now | then) > 0]
        is_mostly_same = bool(2 * same.sum() > len(same))
        return is_mostly_same and max(self._added_and_removed(self.all_rows)) < FEW_ROWS

    def _unchanged_sets(self) -> tuple[str, ...]:
        """Name the sets that hold the same rows, in the same classes, in both runs."""
        if self.new.classes != self.old.classes:
            return ()
        old_names = self._names(self.old)
        shared = (name for name in self._names(self.new) if name in old_names)
        return tuple(name for name in shared if self._is_unchanged(self._named(name)))

    def _is_unchanged(self, pair: SetPair) -> bool:
        if any(self._figures(pair)):
            return False
        return not any(any(self._figures(of_class)) for of_class in self._class_pairs(pair))

    @property
    def has_same_rows(self) -> bool:
        return ALL in self.unchanged

    @cached_property
    def has_any_change(self) -> bool:
        """Whether all the rows together differ at all, as whole rows or in any column."""
        return any(self._figures(self.all_rows))

    @property
    def shows_a_change(self) -> bool:
        """Whether any difference comes from the table, and not from another split or outcome."""
        has_same_outcome = self.new.outcome == self.old.outcome
        return has_same_outcome and (self._splits_alike or not self.has_same_rows)

    @property
    def has_changed_much(self) -> bool:
        """Whether a tenth of the rows or more differ, in every column."""
        size = _size(self.new.sets[ALL], WHOLE)
        return bool(self.rows_apart(self.all_rows).min() >= max(FEW_ROWS, size / 10))

    @property
    def is_empty_in_one(self) -> bool:
        """Whether this site had rows in just one of the two runs."""
        return any(self.new.sets[ALL].classes) != any(self.old.sets[ALL].classes)

    @property
    def may_overlap(self) -> bool:
        """Whether the two runs may share rows, judged by how alike their counts by row hash are."""
        new, old = self.new.sets[ALL], self.old.sets[ALL]
        small, large = sorted([_size(new, WHOLE), _size(old, WHOLE)])
        if not self._compares_by_content or new.classes == old.classes or large > 4 * small:
            return small > 0
        growth = new.counts - old.counts
        return bool(len(growth) * growth.var() < 0.7 * (small + large))

    def near_pairs(
        self, min_rows: int, skip_new: set[str], skip_old: set[str]
    ) -> Iterator[SetPair]:
        """Yield each pair of row sets, one from each run, that differ by only a few rows.

        Few is under `FEW_ROWS`, or `min_rows` if that is more. Single classes are compared too, but
        if the whole sets differ in every column, few is under `min_rows` for a class. The sets that
        are named in `skip_new` and `skip_old` are passed over.
        """
        few = max(FEW_ROWS, min_rows)
        new = [i for i, name in enumerate(self._names(self.new)) if name not in skip_new]
        old = [j for j, name in enumerate(self._names(self.old)) if name not in skip_old]
        if not (new and old):
            return
        may_be_near = self._may_be_near(new, old, few, min_rows)
        for i, j in np.argwhere(may_be_near).tolist():
            pair = SetPair(new[i], old[j])
            if not self._is_comparable(pair):
                continue
            if 0 < self.fewest_apart(pair) < few:
                yield pair
            limit = few
            if all(self._figures(pair)):
                if not self._has_class_totals(pair):
                    continue
                limit = min_rows
            yield from (p for p in self._class_pairs(pair) if 0 < self.fewest_apart(p) < limit)

    def _may_be_near(self, new: list[int], old: list[int], few: int, min_rows: int) -> Array:
        """Return (new, old): False for the pairs of these sets that are surely far apart.

        Far means that each of `rows_apart` is at least `few`, and at least `min_rows` for each
        class. It is judged from the counts that `rows_apart` would use: if two lines of counts are
        a distance of 20 apart, then 10 rows or more were added, or 10 or more were removed.
        """
        may_be_near = np.zeros((len(new), len(old)), bool)
        if self._edited_slots is None:  # then a set's change over time may be taken as small
            new_names = np.array(self.new.names)[new]
            may_be_near |= new_names[:, None] == np.array(self.old.names)[old]
        now, then = self.new.tables()[new], self.old.tables()[old]
        new_rows, old_rows = self.new.sets[ALL], self.old.sets[ALL]
        classes = self._classes_to_compare() if min_rows > 1 and old_rows.has_slots else []
        limits = [(WHOLE, WHOLE, few), *((i, j, min_rows) for i, j in classes)]
        if self._edited_slots is not None:
            for i, j, limit in limits:
                slots = now[:, slots_line(new_rows, i)], then[:, slots_line(old_rows, j)]
                may_be_near |= _distances(*slots) < 2 * limit
        if self._compares_by_content:
            new_counts, old_counts = bucket_counts(now), bucket_counts(then)
            distances = _distances(new_counts, old_counts)
            growth = np.abs(new_counts.sum(axis=1)[:, None] - old_counts.sum(axis=1))
            # If rows were only added, or only removed, then a class is judged by its size alone.
            may_be_near |= (distances < 2 * few) | (distances == growth)
            for i, j in classes:
                coarse = now[:, coarse_line(i)], then[:, coarse_line(j)]
                may_be_near |= _distances(*coarse) < 2 * min_rows
        return may_be_near

    def _has_class_totals(self, pair: SetPair) -> bool:
        """Return whether the classes of two sets have totals that could be subtracted.

        Test rows only have totals of scores, and two different models' scores cannot be subtracted.
        """
        names = self.new.names[pair.new], self.old.names[pair.old]
        return TEST not in names or TRAINING in self.unchanged

    def _is_comparable(self, pair: SetPair) -> bool:
        """Return whether the fingerprints can tell how far these two sets of rows differ.

        If only sizes can be compared, folds are not, since their sizes often match by chance.
        """
        if self._compares_by_content or self._edited_slots is not None:
            return True
        name = self.new.names[pair.new]
        new, old = self.new.at(pair.new), self.old.at(pair.old)
        return name == ALL or (name == TRAINING and _size(new, WHOLE) != _size(old, WHOLE))

    def _classes_to_compare(self) -> list[tuple[int, int]]:
        """Return pairs of classes by their indices: by name, or each with each if names differ."""
        new, old = self.new.classes, self.old.classes
        if new != old and len(new) * len(old) <= MAX_CLASS_PAIRS:
            return list(product(range(len(new)), range(len(old))))
        index_of = {name: j for j, name in enumerate(old)}
        return [(i, index_of[name]) for i, name in enumerate(new) if name in index_of]

    def _class_pairs(self, pair: SetPair) -> list[SetPair]:
        return [SetPair(pair.new, pair.old, i, j) for i, j in self._classes_to_compare()]

    def fewest_apart(self, pair: SetPair) -> int:
        """Return the fewest rows by which two sets differ in any changed column; 0 if none has."""
        return min(filter(None, self._figures(pair)), default=0)

    def rows_apart(self, pair: SetPair) -> Ints:
        """Return how many rows two sets differ by: first as whole rows, and then in each column.

        If the two are the same set at different times, a change of unknown size is taken as small.
        """
        return np.array(self._figures(pair))

    def _figures(self, pair: SetPair) -> list[int]:
        """Return `rows_apart` as a list. `_may_be_near` relies on which counts this uses."""
        new, old = self.new.at(pair.new), self.old.at(pair.old)
        is_whole = pair.new_class == pair.old_class == WHOLE
        growth = abs(_size(new, pair.new_class) - _size(old, pair.old_class))
        lesser, greater = 0, _MANY  # of the rows added and the rows removed, by their content
        if self._compares_by_content:
            lesser, greater = sorted(self._added_and_removed(pair.whole))
            if lesser and not is_whole and new.has_slots and old.has_slots:
                now = new.table[coarse_line(pair.new_class)]
                then = old.table[coarse_line(pair.old_class)]
                lesser, greater = sorted(_gained_and_lost(now, then))
            if not lesser:  # rows were only added, or only removed
                return [growth] * FIGURES
        if self._edited_slots is None:
            moved = growth if self._is_one_set(pair) and lesser < FEW_ROWS else greater
            # Of two outcomes, the rows that have just one are spread unevenly over the slots.
            if moved == _MANY and pair == self.all_rows and new.has_slots and old.has_slots:
                moved = _moved_between_slots(new, old, pair)
        else:
            moved = _moved_between_slots(new, old, pair)
        figures = [moved] * FIGURES
        if self._edited_slots and self._edited_slots is not _NO_EDITS:
            # Edits are known for the whole table only, so this set is given its share of them.
            share = _size(new, pair.new_class) / max(_size(self.new.sets[ALL], WHOLE), 1)
            figures = [max(moved, math.ceil(edits * share)) for edits in self._edited_slots]
        figures[0] = max(moved, greater if lesser and is_whole else lesser)
        return figures

    def _is_one_set(self, pair: SetPair) -> bool:
        """Return whether the pair names the same set in both runs, such as fold 2 of one split."""
        name = self.new.names[pair.new]
        if name != self.old.names[pair.old] or self.new.outcome != self.old.outcome:
            return False
        return name == ALL or self._splits_alike

    def _added_and_removed(self, pair: SetPair) -> tuple[int, int]:
        """Return lower bounds on the rows added and removed. An edited row counts as both."""
        if pair not in self._content_changes:
            new, old = self.new.at(pair.new), self.old.at(pair.old)
            now, then = new.digests(), old.digests()
            swapped = 0
            if len(now) and len(then):
                swapped = int(np.count_nonzero((now != then) & (new.counts == old.counts)))
            added, removed = _gained_and_lost(new.counts, old.counts)
            self._content_changes[pair] = swapped + added, swapped + removed
        return self._content_changes[pair]

    def _count_edited_slots(self) -> Sequence[int] | None:
        """Return, for each column, how many of the 32 slots (rows by position) have an edit.

        The layout is that of `rows_apart`. Return None if most rows have moved in the file.
        """
        new, old = self.new.features, self.old.features
        redefined = {name for name, _ in set(self.new.formulas) ^ set(self.old.formulas)}
        changed = []  # for each column, a bit mask of its slots that differ
        votes = []  # for each column that can tell, whether the rows have stayed in place
        for name, used in self.new.used_slots.items():
            if not old.get(name):
                continue
            differs = _slots_unlike(new[name], old[name])
            changed.append(differs)
            # Zeros agree, and two formulas disagree, wherever the rows are. So they have no vote.
            informative = (differs | used).bit_count()
            has_stayed = 2 * differs.bit_count() < informative
            if has_stayed or (informative and name not in redefined):
                votes.append(has_stayed)
        if not votes or 2 * sum(votes) < len(votes):
            return None
        if not any(changed):
            return _NO_EDITS
        step = FIGURES - 1
        masks = [reduce(operator.or_, changed[i % len(changed) :: step]) for i in range(step)]
        return [0, *(_MANY if count == SLOTS else count for count in map(int.bit_count, masks))]

    def describe(self, pair: SetPair) -> str:
        """Say how two sets differ, as in "test rows differ by as few as 2 rows from those"."""
        name, old_name = self.new.names[pair.new], self.old.names[pair.old]
        by = counted(self.fewest_apart(pair), "row")
        if pair != pair.whole:
            by += f" of class {quoted(self.new.classes[pair.new_class])}"
        theirs = "those" if name == old_name else f"the {old_name}"
        return f"{name} differ by as few as {by} from {theirs}"


def _distances(new: Ints, old: Ints) -> Ints:
    """Return (new, old): the sum of the absolute differences between each two lines of counts."""
    distances = np.empty((len(new), len(old)), np.int64)
    for start in range(0, len(new), _SETS_AT_ONCE):
        some = slice(start, start + _SETS_AT_ONCE)
        distances[some] = np.einsum("ijk->ij", np.abs(new[some, None] - old))
    return distances


def _gained_and_lost(new: Ints, old: Ints) -> tuple[int, int]:
    """Return the sum of the rises and the sum of the falls, from one line of counts to another."""
    changes = list(map(operator.sub, new.tolist(), old.tolist()))
    net = sum(changes)
    gained = (sum(map(abs, changes)) + net) // 2
    return gained, gained - net


def _moved_between_slots(new: StoredRowSet, old: StoredRowSet, pair: SetPair) -> int:
    now = new.table[slots_line(new, pair.new_class)]
    then = old.table[slots_line(old, pair.old_class)]
    return max(_gained_and_lost(now, then))


def _size(rows: StoredRowSet, label: int) -> int:
    return sum(rows.classes) if label == WHOLE else rows.classes[label]


def _slots_unlike(tags: str, others: str) -> int:
    """Return a bit mask of the slots in which a column's tags differ from some others."""
    if tags == others:
        return 0
    now, then = (np.frombuffer(text.encode(), f"<i{TAG_CHARACTERS}") for text in (tags, others))
    return int.from_bytes(np.packbits(now != then).tobytes())
