"""The ledger: a lasting, readable record of the runs that this site added to.

It holds no row. For each set of rows that had a total it holds a keyed *fingerprint*, from which a
later run can tell roughly how many rows have changed. Each row is hashed by its content into one of
256 *buckets*, wherever it is in the file. That hash is built for speed, and only has to tell honest
files apart.

Contents cannot be compared between runs that read other columns. So rows are also dealt by their
position into 32 *slots*, each with a count for every class and a short keyed *tag* of every column.
"""

import base64
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Ints, Words
from p2p_gnb.config.keys import format_key
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import InputError
from p2p_gnb.json_text import TooNew
from p2p_gnb.privacy.ledger_file import FORMAT, LedgerFile, LedgerLine, damaged
from p2p_gnb.stats.draws import scramble
from p2p_gnb.util import files
from p2p_gnb.util.sodium import derive, sha256, short_digest, stream

ROUNDING = 1 + 1e-9  # by which a sum of epsilons may pass a budget

# What a run can expose beside an earlier one: the totals of a site that is new, or now absent; a
# few rows; or more than an earlier budget allowed.
SITE = "site"
ABSENT = "absent"
ROWS = "rows"
BUDGET = "budget"

# The sets of rows, as ledgers name them.
ALL = "rows"
TRAINING = "training rows"
TEST = "test rows"
FOLD = "rows of fold"

WHOLE = -1  # in place of a class: all the classes together

BUCKETS = 256
SLOTS = 32
TAG_CHARACTERS = 4
ZERO_TAG = "AAAA"  # of a slot whose values are all 0, or that has none

_BUCKET_LINES = BUCKETS // SLOTS  # the lines of a `StoredRowSet.table` that hold its buckets


class Fingerprint(NamedTuple):
    """Counts and hashes of a set of rows, from which a later run can tell how many have changed."""

    counts: Ints  # (buckets,): the rows in each
    sums: Words  # (buckets,): the sum of their hashes
    slots: Ints  # (classes, slots): the rows in each
    coarse: Ints  # (classes, 32): the rows in each group of eight buckets

    def merged(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def to_bytes(self) -> bytes:
        return self.counts.astype("<i8").tobytes() + self.sums.astype("<u8").tobytes()


class Fingerprinter:
    """A function from a batch of this schema to its `Fingerprint`, under a site's secret key."""

    def __init__(self, schema: Schema, key: bytes) -> None:
        # Each column's weight goes by the order of its name, so reordering them changes nothing.
        names = [column.name for column in schema.with_beside_values]
        self._adds_weights = schema.weights not in (None, *schema.columns)
        self._adds_groups = schema.groups not in (None, schema.weights, *schema.columns)
        drawn = stream(derive("fingerprint", key), 8 * (len(names) + 1))
        words = np.frombuffer(drawn, "<u8") | np.uint64(1)
        self._classes = schema.strata
        self._label_weight = words[0]
        self._weights = words[1:][np.argsort(np.argsort(names))]

    def __call__(self, batch: Batch) -> Fingerprint:
        values = batch.values
        if self._adds_weights and batch.row_weights is not None:
            values = np.vstack([values, batch.row_weights])
        if self._adds_groups and batch.groups is not None:
            values = np.vstack([values, batch.groups])
        bits = values.view(np.uint64)
        folded = bits >> np.uint64(32)  # a round number's low bits are all zero
        folded ^= bits
        linear = np.einsum("f,fr->r", self._weights, folded)
        hashes = scramble(linear + self._label_weight * (batch.labels + 1).astype(np.uint64))
        buckets = (hashes >> np.uint64(56)).astype(np.intp)
        sums = np.zeros(BUCKETS, np.uint64)
        np.add.at(sums, buckets, hashes)
        firsts, size = np.maximum(batch.labels, 0) * SLOTS, self._classes * SLOTS
        slots, coarse = (
            np.bincount(firsts + (places & SLOTS - 1), minlength=size).reshape(-1, SLOTS)
            for places in (batch.positions, buckets)
        )
        return Fingerprint(np.bincount(buckets, minlength=BUCKETS), sums, slots, coarse)


def column_sums(batch: Batch) -> Words:
    """Return (columns, 32): a checksum of each column, for the rows at each position modulo 32."""
    bits, slots = batch.values.view(np.uint64), batch.positions & SLOTS - 1
    sums, whole = np.zeros((len(bits), SLOTS), np.uint64), batch.rows // SLOTS * SLOTS
    if whole and (slots[SLOTS:whole] == slots[: whole - SLOTS]).all():  # as in most files
        rounds = bits[:, :whole].reshape(len(bits), -1, SLOTS).sum(axis=1)
        bits, slots = np.hstack([rounds, bits[:, whole:]]), np.r_[slots[:SLOTS], slots[whole:]]
    order = np.argsort(slots.astype(np.uint8), kind="stable")
    used, starts = np.unique(slots[order], return_index=True)
    if batch.rows:
        sums[:, used] = np.add.reduceat(bits.take(order, axis=1), starts, axis=1)
    return sums


def column_tags(names: Sequence[str], sums: Words, key: bytes) -> dict[str, str]:
    """Return, by column name, short keyed hashes of its `column_sums`, which show later edits."""
    drawn = b"".join([stream(derive("tags", key, name.encode()), 8 * SLOTS) for name in names])
    mixed = scramble(sums + np.frombuffer(drawn, "<u8").reshape(-1, SLOTS)).astype("<u8")
    mixed[sums == 0] = 0
    short = mixed.view(np.uint8).reshape(-1, SLOTS, 8)[..., : TAG_CHARACTERS * 3 // 4]
    return {n: base64.b64encode(s.tobytes()).decode() for n, s in zip(names, short, strict=True)}


class StoredRowSet:
    """A `Fingerprint` as the ledger keeps it, with a keyed digest in place of each bucket's sum.

    `classes` has the rows in each class. `table` has all the other counts, 32 to a line, in the
    narrowest unsigned type that holds them: the buckets, each class's coarse buckets, each class's
    slots, and the slots of all classes together. A set from format 1 has only the buckets.

    The digests are most of a ledger and are seldom needed, so they are left in its file.
    """

    __slots__ = ("_digests", "classes", "table")

    def __init__(self, classes: Sequence[int], table: Ints, digests: bytes | LedgerLine) -> None:
        self.classes = tuple(classes)
        self.table = table
        self._digests = digests

    @classmethod
    def of(cls, fingerprint: Fingerprint, key: bytes) -> "StoredRowSet":
        drawn = derive("ledger", key)
        counts, sums, slots, coarse = fingerprint
        digests = [short_digest(drawn, s.to_bytes(8)) if s else bytes(8) for s in sums.tolist()]
        return cls(slots.sum(axis=1).tolist(), _table(counts, coarse, slots), b"".join(digests))

    @classmethod
    def from_lists(cls, plain: dict[str, Any]) -> "StoredRowSet":
        """Return a set that format 1 or 2 stored."""
        digests = b"".join(bytes.fromhex(digest) or bytes(8) for digest in plain["digests"])
        table = _table(*(np.array(plain[name], np.int64) for name in ("counts", "coarse", "slots")))
        return cls(plain["classes"], table, digests)

    @classmethod
    def parse(cls, plain: dict[str, Any], line: LedgerLine) -> "StoredRowSet":
        """Return the set whose `plain` form is on this `line` of the ledger's file."""
        counts = np.frombuffer(base64.b64decode(plain["counts"]), plain["type"])
        return cls(plain["classes"], counts.reshape(-1, SLOTS).copy(), line)

    def plain(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "type": self.table.dtype.str,
            "counts": base64.b64encode(self.table.tobytes()).decode(),
            "digests": base64.b64encode(self.digests().tobytes()).decode(),
        }

    @property
    def counts(self) -> Ints:
        """(buckets,): the rows in each."""
        return self.table[:_BUCKET_LINES].astype(np.int64).ravel()

    @property
    def has_slots(self) -> bool:
        return len(self.table) > _BUCKET_LINES

    def digests(self) -> Words:
        """Return (buckets,): the digest of each, or 0 if it is empty. A union of sets has none."""
        if isinstance(self._digests, LedgerLine):
            return np.frombuffer(base64.b64decode(self._digests.value()["digests"]), np.uint64)
        return np.frombuffer(self._digests, np.uint64)

    def __hash__(self) -> int:
        return hash(self.table.tobytes())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, StoredRowSet)
            and self.classes == other.classes
            and self.table.tobytes() == other.table.tobytes()
            and self.digests().tobytes() == other.digests().tobytes()
        )


def _table(counts: Ints, coarse: Ints, slots: Ints) -> Ints:
    lines = [counts.reshape(_BUCKET_LINES, SLOTS)]
    if slots.size:
        lines += [coarse, slots, slots.sum(axis=0, keepdims=True)]
    table = np.concatenate(lines)
    return table.astype(np.min_scalar_type(table.max()))


def bucket_counts(tables: Ints) -> Ints:
    """Return (sets, buckets), given the `table` of each of several sets."""
    return tables[:, :_BUCKET_LINES].reshape(-1, BUCKETS)


def coarse_line(label: int) -> int:
    """Return the line of a `StoredRowSet.table` that has the coarse buckets of a class."""
    return _BUCKET_LINES + label


def slots_line(rows: StoredRowSet, label: int) -> int:
    """Return the line of a set's `table` that has the slots of a class, or of all for WHOLE."""
    return -1 if label == WHOLE else _BUCKET_LINES + len(rows.classes) + label


class Permit(NamedTuple):
    """A record that a site consented to what comparison with an earlier `run` would reveal.

    `kind` is SITE, ABSENT, ROWS or BUDGET. `subject` is the exposed site's name, or a row count.
    """

    kind: str
    run: str
    subject: str = ""


class LedgerEntry(NamedTuple):
    """One run in the ledger. A study has an entry for each set of columns that it uses."""

    run: str
    time: str
    federation: str
    members: dict[str, str]  # names, by public key
    settings: dict[str, Any]
    epsilon: float | None  # what a run with noise cost
    delta: float | None
    consented_to: list[str]
    columns: str  # a digest of the columns' names, formulas and categories
    sets: dict[str, StoredRowSet]
    outcome: str
    classes: list[str]
    features: dict[str, str]  # each column's tags, by its name
    sums: list[str]  # the names of the releases that were made of these columns
    permits: list[Permit]
    left_out: Sequence[int] = ()  # the places of the rows that `min_count` took out; from format 3

    @classmethod
    def without_rows(
        cls, federation: Federation, members: Mapping[str, bytes], run: bytes
    ) -> "LedgerEntry":
        """Return an entry that says who ran what, and when, but has no fingerprints of rows yet."""
        return cls(
            run=run.hex(),
            time=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            federation=federation.name,
            members={format_key(public): name for name, public in members.items()},
            settings=federation.settings,
            epsilon=None,
            delta=None,
            consented_to=[],
            columns="",
            sets={},
            outcome="",
            classes=[],
            features={},
            sums=[],
            permits=[],
        )

    @property
    def privacy(self) -> dict[str, Any]:
        return dict(self.settings.get("privacy", {}))

    @property
    def formulas(self) -> set[tuple[str, str]]:
        schema = self.settings["schema"]
        listed = (*schema.get("features", ()), *schema.get("outcomes", ()), schema.get("label"))
        return {(c["name"], c["formula"]) for c in listed if isinstance(c, dict) and "formula" in c}

    @property
    def split(self) -> tuple[Any, dict[str, Any]]:
        """What divides the rows for testing: the schema's `id`, and `evaluation` but `alone`."""
        evaluation = dict(self.settings["evaluation"])
        evaluation.pop("alone", None)
        return self.settings["schema"].get("id"), evaluation

    def splits_as(self, other: "LedgerEntry") -> bool:
        """Return whether both runs would put a row in the same fold, or the same holdout."""
        return self.split == other.split


class Ledger:
    """A site's record of its earlier runs, read from a file. A damaged or lost file is an error.

    Add to the end of `entries`, and then `save`. An entry that has been saved cannot be changed.
    """

    def __init__(self, path: Path, must_exist: bool = False) -> None:
        self.path = path
        self.entries: list[LedgerEntry] = []
        self._file = LedgerFile(path)
        self._saved_entries = 0
        self._saved_sets: list[StoredRowSet] = []  # each distinct set, at its number in the file
        if self.path.exists():
            self._load()
        elif must_exist:
            raise damaged(path, "is missing")

    def _load(self) -> None:
        has_this_layout = self._file.has_this_layout()
        runs = self._read_runs() if has_this_layout else self._read_older_runs()
        permits: dict[Permit, Permit] = {}  # one copy of each, since runs repeat them
        try:
            for run in runs:
                given = map(Permit._make, run["permits"])
                run["permits"] = [permits.setdefault(permit, permit) for permit in given]
                self.entries.append(LedgerEntry(**run))
        except (LookupError, TypeError, ValueError):
            raise damaged(self.path) from None
        if has_this_layout:
            self._saved_entries = len(self.entries)

    def _read_runs(self) -> Iterator[dict[str, Any]]:
        def number_of_new_set(plain: dict[str, Any], line: LedgerLine) -> int:
            self._saved_sets.append(StoredRowSet.parse(plain, line))
            return len(self._saved_sets) - 1

        for run in self._file.read(number_of_new_set):
            run["sets"] = {name: self._saved_sets[number] for name, number in run["sets"].items()}
            yield run

    def _read_older_runs(self) -> Iterator[dict[str, Any]]:
        try:
            content = files.read_json(self.path, "ledger", FORMAT)
        except TooNew:
            raise
        except InputError as error:
            raise damaged(self.path, f"is damaged ({error.message})") from None
        if content["checksum"] != checksum(content["runs"]):
            raise damaged(self.path)
        for run in content["runs"] if content["format"] > 1 else _from_format_1(content["runs"]):
            sets = {name: StoredRowSet.from_lists(rows) for name, rows in run["sets"].items()}
            yield run | {"sets": sets}

    def save(self) -> None:
        numbers = {rows: number for number, rows in enumerate(self._saved_sets)}
        self._file.append(_plain(entry, numbers) for entry in self.entries[self._saved_entries :])
        self._saved_entries = len(self.entries)
        self._saved_sets = list(numbers)

    @property
    def runs(self) -> dict[str, LedgerEntry]:
        return {entry.run: entry for entry in self.entries}

    @property
    def spent(self) -> float:
        return math.fsum(entry.epsilon or 0 for entry in self.runs.values())

    @property
    def budget(self) -> float | None:
        """The epsilon budget in force, or None: the lowest that any earlier run set.

        A run that was allowed to overspend it replaces it with that run's own budget.
        """
        in_force, spent = math.inf, 0.0
        for entry in self.runs.values():
            spent += entry.epsilon or 0
            if budget := entry.privacy.get("budget"):
                in_force = budget if spent > in_force * ROUNDING else min(in_force, budget)
        return in_force if in_force < math.inf else None


def _plain(entry: LedgerEntry, numbers: dict[StoredRowSet, int]) -> dict[str, Any]:
    """Return an entry as the file has it. A set of rows that is there already is just its number.

    `numbers` has those sets, and gains this entry's others.
    """
    sets: dict[str, Any] = {}
    for name, rows in entry.sets.items():
        count = len(numbers)
        number = numbers.setdefault(rows, count)
        sets[name] = number if number < count else {"number": number, **rows.plain()}
    return entry._asdict() | {"sets": sets, "permits": [list(permit) for permit in entry.permits]}


def _from_format_1(runs: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Convert a format 1 ledger's runs. A consent in it is taken to cover all earlier runs."""

    def name(column: Any) -> str:
        return str(column["name"] if isinstance(column, dict) else column)

    def names(run: dict[str, Any]) -> list[str]:
        return list(run["members"].values())

    for number, run in enumerate(runs):
        schema, model = run["settings"]["schema"], run["settings"].get("model", {})
        earlier = runs[:number] if run["consented_to"] else []
        rounds = ["round"] if model.get("kind") == "logistic" else []
        yield run | {
            "sets": {key: rows | {"slots": [], "coarse": []} for key, rows in run["sets"].items()},
            "outcome": name(schema.get("label", "")),
            "classes": list(schema.get("classes", [])),
            "features": dict.fromkeys(map(name, schema["features"]), ""),
            "sums": ["statistics", *rounds, "test counts"],
            "permits": [
                [kind, each["run"], subject]
                for each in earlier
                for kind, subjects in ((ROWS, ["1"]), (SITE, names(run)), (ABSENT, names(each)))
                for subject in subjects
            ],
        }


def checksum(runs: Any) -> str:
    return sha256(json.dumps(runs, sort_keys=True).encode())
