"""How few of this site's rows lie between a set in this run and a set in an earlier one.

Sets of different names are compared too: a holdout of 0.3 is nearly the first two of seven folds.
Each figure is the least that the fingerprints allow.
"""

from collections.abc import Iterator
from functools import cache, cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Ints
from p2p_gnb.privacy.fingerprint import SLOTS, TAG_CHARACTERS
from p2p_gnb.privacy.ledger import Entry, RowSet
from p2p_gnb.text import counted, quoted

FEW_ROWS = 10
MANY = 1 << 40
WHOLE = -1

_MAX_CLASS_PAIRS = 400
_ALL, _TRAINING = "rows", "training rows"


class Pair(NamedTuple):
    """A set of each run, by its place; and a class of each, or the WHOLE."""

    new: int
    old: int
    new_class: int = WHOLE
    old_class: int = WHOLE

    @property
    def whole(self) -> "Pair":
        return Pair(self.new, self.old)


class Comparison:
    def __init__(self, new: Entry, old: Entry) -> None:
        self.new, self.old = new, old
        self._split_alike = new.sets.keys() == old.sets.keys()
        self._names, self._sets = zip(*map(self._listed, (new, old)), strict=True)
        self._by_content = cache(self._changes)

    def _listed(self, entry: Entry) -> tuple[list[str], list[RowSet]]:
        """Folds and holdouts are ranges of one draw, so the first few folds are a set as well."""
        sets = dict(entry.sets)
        folds = [rows for name, rows in sets.items() if name.startswith("rows of fold")]
        for last in [] if self._split_alike else range(2, len(folds)):
            counts, _, classes, slots = zip(*folds[:last], strict=True)
            counts, classes, slots = (np.sum(x, axis=0).tolist() for x in (counts, classes, slots))
            sets[f"rows of folds 1 to {last}"] = RowSet(counts, [], classes, slots)
        return [*sets], [*sets.values()]

    def _named(self, name: str) -> Pair:
        return Pair(self._names[0].index(name), self._names[1].index(name))

    @cached_property
    def unchanged(self) -> set[str]:
        """The names of the sets that hold the same rows, in the same classes, in both."""
        both = {*self._names[0]} & {*self._names[1]} if self.new.classes == self.old.classes else ()
        pairs = {name: self._named(name) for name in both}
        return {
            n for n, pair in pairs.items() if not any(map(self.apart, [pair, *self._classes(pair)]))
        }

    @property
    def has_same_rows(self) -> bool:
        return _ALL in self.unchanged

    @property
    def shows_a_change(self) -> bool:
        """Whether the sets differ because the table has, and not by another split or outcome."""
        new, old = (entry.settings["evaluation"] for entry in (self.new, self.old))
        return self.new.outcome == self.old.outcome and (new == old or not self.has_same_rows)

    @property
    def may_overlap(self) -> bool:
        """False if the rows are plainly other ones: their buckets vary independently."""
        new, old = (np.array(entry.sets[_ALL].counts) for entry in (self.new, self.old))
        sizes = sorted([new.sum(), old.sum()])
        if self.new.columns != self.old.columns or not 0 < sizes[1] < 4 * sizes[0]:
            return bool(sizes[0])
        return bool(len(new) * (new - old).var() < 0.7 * sum(sizes))

    def near(self, least: int, known: set[str]) -> Iterator[Pair]:
        """Yield the pairs that few of this site's rows lie between. `least` is `min_count`, and
        `known` names the new sets to pass over."""
        names, old_names = self._names
        for new, name in enumerate(names):
            if name in known:
                continue
            for pair in (Pair(new, old) for old in range(len(old_names))):
                if 0 < (apart := self.apart(pair)) < max(FEW_ROWS, least):
                    yield pair
                few = least if apart else max(FEW_ROWS, least)
                yield from (p for p in self._classes(pair) if few and 0 < self.apart(p) < few)

    def _classes(self, pair: Pair) -> list[Pair]:
        """Classes that were named otherwise may hold any of the same rows."""
        new, old = self.new.classes, self.old.classes
        if new != old and len(new) * len(old) <= _MAX_CLASS_PAIRS:
            return [Pair(*pair[:2], *each) for each in product(range(len(new)), range(len(old)))]
        places = {name: place for place, name in enumerate(old)}
        return [Pair(*pair[:2], i, places[name]) for i, name in enumerate(new) if name in places]

    def apart(self, pair: Pair) -> int:
        new, old = self._sets[0][pair.new], self._sets[1][pair.old]
        growth = abs(_size(new, pair.new_class) - _size(old, pair.old_class))
        by_slot = MANY
        if self._edits and new.slots and old.slots:
            change = _slots(new, pair.new_class) - _slots(old, pair.old_class)
            by_slot = max(self._edits[0], int(change.clip(0).sum()), int((-change).clip(0).sum()))
        if self.new.columns == self.old.columns:
            added, removed = self._by_content(pair.whole)
            if not (added and removed):
                return growth
            rewritten = self._edits and self._edits[1]
            if pair == pair.whole and not rewritten:
                return max(added, removed)
            return min(by_slot or MANY, max(added, removed))
        name = self._names[0][pair.new]
        if name != self._names[1][pair.old] or self.new.outcome != self.old.outcome:
            return by_slot
        # The sizes alone must do, though two sets might have one size by chance.
        grown = name in (_ALL, _TRAINING) and _size(new, WHOLE) != _size(old, WHOLE)
        if grown:
            return min(by_slot, growth or MANY)
        return growth if name == _ALL and by_slot == MANY else by_slot

    def _changes(self, pair: Pair) -> tuple[int, int]:
        """At least this many rows were added, and removed. An edited row is one of each."""
        new, old = self._sets[0][pair.new], self._sets[1][pair.old]
        growth, swapped = np.subtract(new.counts, old.counts), 0
        if new.digests and old.digests:
            swapped = int(((np.array(new.digests) != old.digests) & (growth == 0)).sum())
        return swapped + int(growth.clip(0).sum()), swapped + int((-growth).clip(0).sum())

    @cached_property
    def _edits(self) -> tuple[int, bool] | None:
        """How many slots have another value in a column of both runs, and whether any such column
        was rewritten throughout, as in a new unit. None if the rows are not in the same places."""
        new, old = self.new.features, self.old.features
        both = [
            (_tags(new[name]) != _tags(old[name])) for name in new if new[name] and old.get(name)
        ]
        kept = [changed for changed in both if not changed.all()]
        edited = int(np.any(kept, axis=0).sum()) if kept else SLOTS
        return (edited, len(kept) < len(both)) if edited < SLOTS else None

    def describe(self, pair: Pair) -> str:
        name, old_name, rows = self._names[0][pair.new], self._names[1][pair.old], self.apart(pair)
        where = f"among the {name}" + f", beside its {old_name}" * (name != old_name)
        if pair == pair.whole:
            return f"a change of as few as {rows} {where}"
        return f"{counted(rows, 'row')} of class {quoted(self.new.classes[pair.new_class])} {where}"


def _size(rows: RowSet, label: int) -> int:
    return sum(rows.counts) if label == WHOLE else rows.classes[label]


def _slots(rows: RowSet, label: int) -> Ints:
    return np.asarray(np.sum(rows.slots, axis=0) if label == WHOLE else rows.slots[label])


def _tags(text: str) -> Ints:
    return np.frombuffer(text.encode(), f"<i{TAG_CHARACTERS}")
