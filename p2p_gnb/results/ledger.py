"""The ledger: a lasting record of the runs that this site added to.

Two totals that differ by little give that little away by subtraction. So each run is set beside
every earlier one, finished or not, before this site confirms it.
"""

import json
import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from p2p_gnb import files
from p2p_gnb.errors import InputError, PrivacyError
from p2p_gnb.federation.keys import format_key
from p2p_gnb.federation.terms import Federation
from p2p_gnb.federation.writing import settings_of
from p2p_gnb.learning.fingerprint import Fingerprint
from p2p_gnb.results import state
from p2p_gnb.sodium import derive, sha256
from p2p_gnb.text import counted, listed, printable

FORMAT = 1
FEW_ROWS = 10
FEW_SITES = 2

_CONSENT = "if everyone concerned accepts that, run again with --allow-difference"


class Rows(NamedTuple):
    """A set of rows: for each bucket of their fingerprint, a count and a keyed digest."""

    counts: list[int]
    digests: list[str]

    @classmethod
    def of(cls, fingerprint: Fingerprint, key: bytes) -> "Rows":
        sums = fingerprint.sums.tolist()
        digests = [derive("ledger", key, s.to_bytes(8)).hex()[:12] if s else "" for s in sums]
        return cls(fingerprint.counts.tolist(), digests)

    def least_changed(self, other: "Rows", comparable: bool) -> int:
        """At least this many rows were added, removed or edited. Digests are not `comparable`
        across schemas, and then only the number of rows tells."""
        if not comparable:
            return abs(sum(self.counts) - sum(other.counts))
        buckets = zip(self.counts, other.counts, self.digests, other.digests, strict=True)
        growth = [mine - theirs for mine, theirs, a, b in buckets if a != b]
        return growth.count(0) + max(
            sum(g for g in growth if g > 0), -sum(g for g in growth if g < 0)
        )


class Entry(NamedTuple):
    """`members` maps public keys to names. `epsilon` and `delta` are the cost of a private run."""

    run: str
    time: str
    federation: str
    members: dict[str, str]
    settings: dict[str, Any]
    epsilon: float | None
    delta: float | None
    consented_to: list[str]
    columns: str
    training: Rows
    testing: Rows

    def repeats(self, other: "Entry") -> bool:
        def essence(entry: Entry) -> tuple[object, ...]:
            rows = entry.columns, entry.training, entry.testing
            return {*entry.members}, bool(entry.epsilon), *rows

        return essence(self) == essence(other)

    def exposure(self, earlier: "Entry") -> str:
        """Say what the two runs would reveal together; empty if nothing."""
        if self.epsilon and earlier.epsilon:
            return ""
        start = f"set beside run {earlier.run[:8]} of {earlier.time[:10]}, this run would reveal"
        everyone = earlier.members | self.members
        apart = [
            name
            for key, name in everyone.items()
            if (key in self.members) != (key in earlier.members)
        ]
        if 0 < len(apart) <= FEW_SITES:
            return (
                f"{start} the statistics of {printable(listed(apart))}, which only one of them has"
            )
        comparable = self.columns == earlier.columns
        training = self.training.least_changed(earlier.training, comparable)
        if 0 < training < FEW_ROWS:
            return f"{start} the values in as few as {counted(training, 'changed training row')}"
        testing = self.testing.least_changed(earlier.testing, comparable)
        if not training and 0 < testing < FEW_ROWS:
            return (
                f"{start} the class and score of as few as {counted(testing, 'changed test row')}"
            )
        return ""


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.path, self.entries = folder / state.LEDGER, list[Entry]()
        if self.path.exists():
            self.entries = self._load()
        elif (folder / state.JOURNAL).exists():  # the ledger is always written first
            raise self._damaged("is missing")

    def _damaged(self, how: str) -> InputError:
        return InputError(
            f"the ledger {self.path} {how}, so this site's earlier runs are unknown",
            "restore it from a backup; a new --state folder would start without their protection",
        )

    def _load(self) -> list[Entry]:
        try:
            content = files.read_json(self.path, "ledger", FORMAT)
        except InputError as error:
            if "upgrade" in error.hint:
                raise
            raise self._damaged(
                f"is damaged ({error.message.removeprefix(str(self.path)).strip(', ')})"
            ) from None
        try:
            if content["checksum"] != _checksum(content["runs"]):
                raise ValueError
            return [
                Entry(**run | {part: Rows(**run[part]) for part in ("training", "testing")})
                for run in content["runs"]
            ]
        except (KeyError, TypeError, ValueError):
            raise self._damaged("is damaged or was edited") from None

    def save(self) -> None:
        runs = [
            entry._asdict()
            | {"training": entry.training._asdict(), "testing": entry.testing._asdict()}
            for entry in self.entries
        ]
        content = {"format": FORMAT, "checksum": _checksum(runs), "runs": runs}
        files.write(self.path, files.to_json(content), 0o600)

    @property
    def spent(self) -> float:
        return math.fsum(entry.epsilon or 0 for entry in self.entries)


def _checksum(runs: Any) -> str:
    return sha256(json.dumps(runs, sort_keys=True).encode())


class Guard:
    """Judges, and then records, this site's part in a run."""

    def __init__(
        self, ledger: Ledger, federation: Federation, training: Rows, testing: Rows, consents: bool
    ) -> None:
        self._ledger, self._federation, self._consents = ledger, federation, consents
        self._rows = training, testing

    def _entry(self, members: Mapping[str, bytes], run: bytes = b"") -> Entry:
        federation, privacy = self._federation, self._federation.privacy
        schema = federation.schema
        columns = sorted((f.name, [c.name for c in f.categories]) for f in schema.features)
        return Entry(
            run.hex(),
            time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            federation.name,
            {format_key(key): name for name, key in members.items()},
            settings_of(federation),
            privacy.epsilon,
            privacy.delta if privacy.epsilon else None,
            [],
            _checksum([columns, schema.class_names]),
            *self._rows,
        )

    def _exposures(self, entry: Entry) -> Iterator[str]:
        if not any(entry.repeats(earlier) for earlier in self._ledger.entries):
            yield from filter(None, map(entry.exposure, reversed(self._ledger.entries)))

    def judge(self, members: Mapping[str, bytes]) -> None:
        """Raise PrivacyError if this site must not run with these members."""
        privacy, spent = self._federation.privacy, self._ledger.spent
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
        if not self._consents and (exposure := next(self._exposures(self._entry(members)), "")):
            shared = "set beside an earlier run, it would single out a site or a few rows"
            raise PrivacyError(exposure, _CONSENT, shared)

    def record(self, run: bytes, members: Mapping[str, bytes]) -> list[str]:
        """Call before the first vector leaves. Returns the exposures that were consented to."""
        if any(entry.run == run.hex() for entry in self._ledger.entries):  # resumed
            return []
        entry = self._entry(members, run)
        exposures = [*self._exposures(entry)]
        self._ledger.entries.append(entry._replace(consented_to=exposures))
        self._ledger.save()
        return exposures
