"""This run set beside the earlier ones in a site's ledger, and what those were allowed to show."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from p2p_gnb.privacy.differences import Comparison
from p2p_gnb.privacy.ledger import Entry, Ledger, Permit


class Place(NamedTuple):
    """An entry of this run and an entry of an earlier `run`, by their order. All members agree."""

    run: str
    new: int
    old: int


class History:
    """`entries` are this run's: one for each schema that some analysis uses."""

    def __init__(self, ledger: Ledger, entries: Sequence[Entry]) -> None:
        self.entries, self.earlier = entries, dict[str, list[Entry]]()
        for entry in ledger.entries:
            # This run is there if it is being resumed. A custom run has no rows to compare.
            if entry.run != entries[0].run and entry.sets:
                self.earlier.setdefault(entry.run, []).append(entry)

    @cached_property
    def comparisons(self) -> dict[Place, Comparison]:
        """Of the entries that have some column in common, the latest first."""
        return {
            Place(run, i, j): Comparison(new, old)
            for run, olds in reversed(self.earlier.items())
            for j, old in enumerate(olds)
            for i, new in enumerate(self.entries)
            if new.features.keys() & old.features.keys() or new.outcome == old.outcome
        }

    @cached_property
    def repeats(self) -> list[list[Entry]]:
        """For each entry, the earlier ones of the same members and rows, with no more noise."""
        found: list[list[Entry]] = [[] for _ in self.entries]
        for place, each in self.comparisons.items():
            new, old = each.new, each.old
            alike = new.members.keys() == old.members.keys() and (new.epsilon or not old.epsilon)
            found[place.new] += [old] if alike and not each.apart(each.all_rows).any() else []
        return found

    def permits(self, place: Place, beside: Entry) -> Iterator[tuple[Permit, Entry]]:
        """Yield each permit between the earlier run and a repeat of this one, with the repeat.

        Only a repeat counts that made all the sums which this run shares with `beside`.
        """
        new, old = self.entries[place.new], self.comparisons[place].old
        for repeat in self.repeats[place.new]:
            if _covers(repeat, new, beside):
                given = [permit for permit in repeat.permits if permit.run == old.run]
                given += [permit for permit in old.permits if permit.run == repeat.run]
                yield from ((permit._replace(run=old.run), repeat) for permit in given)

    def repeated(self, place: Place) -> set[str]:
        """The earlier sets that this run has again. It has judged its own sets side by side."""
        both = self.comparisons[place]
        others = (self.comparisons.get(place._replace(new=i)) for i in range(len(self.entries)))
        return {n for c in others if c and _covers(c.new, both.new, both.old) for n in c.unchanged}

    def as_before(self, place: Place) -> set[str]:
        """The sets that the earlier run had too: what they show beside its others is known."""
        both, places = self.comparisons[place], len(self.earlier[place.run])
        others = (self.comparisons.get(place._replace(old=j)) for j in range(places))
        return {n for c in others if c and _covers(c.old, both.new, both.old) for n in c.unchanged}


def _covers(entry: Entry, one: Entry, other: Entry) -> bool:
    """Whether an entry has every sum and every column that two others have in common."""
    sums, features = set(one.sums) & set(other.sums), one.features.keys() & other.features.keys()
    return sums <= set(entry.sums) and features <= entry.features.keys()
