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
from p2p_gnb.privacy.fingerprint import class_names
from p2p_gnb.privacy.ledger import Entry, Ledger, RowSet, checksum
from p2p_gnb.text import counted, listed, quoted

FEW_ROWS = 10
FEW_SITES = 2

_CONSENT = "if everyone concerned accepts that, run again with --allow-difference"


def _what_it_reveals(entry: Entry) -> tuple[object, ...]:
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
        if added and removed:  # then a class's count no longer says how many of its rows changed
            continue
        classes = zip(class_names(schema), rows.classes, old.classes, strict=True)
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
    """Judges, and then records, this site's part in a run. `sets` are the rows it has totals of."""

    ledger: Ledger
    federation: Federation
    schema: Schema
    privacy: Privacy
    sets: dict[str, RowSet]
    consents: bool

    def _entry(self, members: Mapping[str, bytes], run: bytes = b"") -> Entry:
        federation, privacy = self.federation, self.privacy
        schema = self.schema
        columns = sorted((f.name, [c.name for c in f.categories]) for f in schema.columns)
        return Entry(
            run.hex(),
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            federation.name,
            {format_key(key): name for name, key in members.items()},
            federation.settings,
            privacy.epsilon,
            privacy.delta if privacy.epsilon else None,
            [],
            checksum([columns, schema.class_names, *sorted(o.name for o in schema.outcomes)]),
            self.sets,
        )

    def _exposures(self, entry: Entry) -> Iterator[str]:
        if any(
            _what_it_reveals(earlier) == _what_it_reveals(entry) for earlier in self.ledger.entries
        ):
            return  # whatever it reveals is known already
        for earlier in reversed(self.ledger.entries):
            both_private = entry.epsilon and earlier.epsilon
            if not both_private and (
                what := _difference(entry, earlier, self.schema, self.privacy)
            ):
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
        if not self.consents and (exposure := next(self._exposures(self._entry(members)), "")):
            shared = "set beside an earlier run, it would single out a site or a few rows"
            raise PrivacyError(exposure, _CONSENT, shared)

    def record(self, run: bytes, members: Mapping[str, bytes]) -> list[str]:
        """Call before the first vector leaves. Returns the exposures that were consented to."""
        if any(entry.run == run.hex() for entry in self.ledger.entries):  # resumed
            return []
        entry = self._entry(members, run)
        exposures = [*self._exposures(entry)]
        self.ledger.entries.append(entry._replace(consented_to=exposures))
        self.ledger.save()
        return exposures
