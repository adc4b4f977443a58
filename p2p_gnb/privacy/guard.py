"""Refusing a run that would give someone away when set beside an earlier one.

Two totals that differ by little reveal that little by subtraction. So before this site confirms
a run, it is compared with every one in the ledger, finished or not.
"""

import time
from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.keys import format_key
from p2p_gnb.federation.peers import Federation
from p2p_gnb.federation.schema import Schema
from p2p_gnb.federation.settings import Privacy
from p2p_gnb.privacy.ledger import Entry, Ledger, RowSet, checksum
from p2p_gnb.text import counted, listed, quoted

FEW_ROWS = 10
FEW_SITES = 2

_CONSENT = "if everyone concerned accepts that, run again with --allow-difference"


def _totals_of(entry: Entry) -> tuple[object, ...]:
    return {*entry.members}, bool(entry.epsilon), entry.columns, entry.sets


def _difference(entry: Entry, earlier: Entry, schema: Schema, privacy: Privacy) -> str:
    """Say what the two runs single out; empty if nothing."""
    everyone = earlier.members | entry.members
    apart = [
        everyone[key] for key in everyone if (key in entry.members) != (key in earlier.members)
    ]
    if 0 < len(apart) <= FEW_SITES:
        return f"the statistics of {listed(apart)}, which only one of them has"
    if entry.columns != earlier.columns:  # then only the numbers of rows can be compared
        for name in ("training rows", "rows"):
            growth = abs(sum(entry.sets[name].counts) - sum(earlier.sets[name].counts))
            if 0 < growth < FEW_ROWS:
                return f"a change of as few as {growth} among the {name}"
        return ""
    # Sets of different names are compared too: a holdout of 0.3 is nearly the first of three folds.
    new = [(name, rows) for name, rows in entry.sets.items() if rows != earlier.sets.get(name)]
    for (name, rows), old in product(new, earlier.sets.values()):
        added, removed = _least_changes(rows, old)
        if 0 < (changed := max(added, removed)) < FEW_ROWS:
            return f"a change of as few as {changed} among the {name}"
        if added and removed:  # these cancel in a class's count, which then tells nothing
            continue
        classes = zip(schema.class_names, rows.classes, old.classes, strict=True)
        for label, now, then in classes:
            if 0 < abs(now - then) < (privacy.min_count or 0):
                return (
                    f"{counted(abs(now - then), 'row')} of class {quoted(label)} among the {name}"
                )
    return ""


def _least_changes(rows: RowSet, old: RowSet) -> tuple[int, int]:
    """At least this many rows were added, and removed. An edited row is one of each."""
    buckets = zip(rows.counts, old.counts, rows.digests, old.digests, strict=True)
    growth = [now - then for now, then, digest, old_digest in buckets if digest != old_digest]
    swapped = growth.count(0)
    return swapped + sum(g for g in growth if g > 0), swapped - sum(g for g in growth if g < 0)


class Guard(NamedTuple):
    """Judges, and then records, this site's part in a run.

    `sets` are the rows that it has totals of, for each schema that some analysis uses. Each of
    those gets an entry, and is judged as a run of that analysis alone would be.
    """

    ledger: Ledger
    federation: Federation
    privacy: Privacy
    sets: Mapping[Schema, dict[str, RowSet]]
    consents: bool

    def _entry(self, schema: Schema, members: Mapping[str, bytes], run: bytes) -> Entry:
        columns = sorted((f.name, [c.name for c in f.categories]) for f in schema.columns)
        entry = Entry(
            run.hex(),
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            self.federation.name,
            {format_key(key): name for name, key in members.items()},
            self.federation.settings,
            self.privacy.epsilon,
            self.privacy.delta if self.privacy.epsilon else None,
            [],
            checksum([columns, schema.class_names]),
            self.sets[schema],
        )
        return entry._replace(consented_to=[*dict.fromkeys(self._exposures(entry, schema))])

    def _exposures(self, entry: Entry, schema: Schema) -> Iterator[str]:
        if any(_totals_of(earlier) == _totals_of(entry) for earlier in self.ledger.entries):
            return  # whatever it reveals is known already
        for earlier in reversed(self.ledger.entries):
            both_private = entry.epsilon and earlier.epsilon
            if not both_private and (what := _difference(entry, earlier, schema, self.privacy)):
                run, day = earlier.run[:8], earlier.time[:10]
                yield f"set beside run {run} of {day}, this run would reveal {what}"

    def judge(self, members: Mapping[str, bytes]) -> None:
        """Raise PrivacyError if this site must not run with these members."""
        privacy, spent = self.privacy, self.ledger.spent
        if (
            privacy.epsilon
            and privacy.budget
            and spent + privacy.epsilon > privacy.budget * (1 + 1e-9)
        ):
            raise PrivacyError(
                f"this site has spent epsilon {spent:g} of its budget of {privacy.budget:g}, "
                f"and this run would cost {privacy.epsilon:g}",
                "lower privacy.epsilon, or have all sites agree on a larger privacy.budget",
                "its privacy budget does not cover the run",
            )
        for schema in [] if self.consents else self.sets:
            if exposures := self._entry(schema, members, b"").consented_to:
                shared = "set beside an earlier run, it would single out a site or a few rows"
                raise PrivacyError(exposures[0], _CONSENT, shared)

    def record(self, run: bytes, members: Mapping[str, bytes]) -> list[str]:
        """Call before the first vector leaves. Returns the exposures that were consented to."""
        if run.hex() in self.ledger.runs:  # resumed
            return []
        entries = [self._entry(schema, members, run) for schema in self.sets]
        self.ledger.entries += entries
        self.ledger.save()
        return [exposure for entry in entries for exposure in entry.consented_to]
