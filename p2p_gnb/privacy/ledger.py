"""The ledger: a lasting, readable record of the runs that this site added to."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.json_text import TooNew, to_json
from p2p_gnb.privacy.fingerprint import Fingerprint
from p2p_gnb.sodium import derive, sha256, short_digest

FORMAT = 1


class RowSet(NamedTuple):
    """For each bucket of a fingerprint, a count and a keyed digest; and the rows in each class."""

    counts: list[int]
    digests: list[str]
    classes: list[int]

    @classmethod
    def of(cls, fingerprint: Fingerprint, key: bytes) -> "RowSet":
        drawn = derive("ledger", key)
        sums = fingerprint.sums.tolist()
        digests = [short_digest(drawn, s.to_bytes(8)).hex() if s else "" for s in sums]
        return cls(fingerprint.counts.tolist(), digests, fingerprint.classes.tolist())


class Entry(NamedTuple):
    """`members` maps public keys to names. `epsilon` and `delta` are the cost of a private run.

    A study has an entry for each set of columns that it uses. Row sets can be compared only
    between entries with the same `columns`.
    """

    run: str
    time: str
    federation: str
    members: dict[str, str]
    settings: dict[str, Any]
    epsilon: float | None
    delta: float | None
    consented_to: list[str]
    columns: str
    sets: dict[str, RowSet]


class Ledger:
    def __init__(self, path: Path, must_exist: bool = False) -> None:
        self.path, self.entries = path, list[Entry]()
        if self.path.exists():
            self.entries = self._load()
        elif must_exist:
            raise self._damaged("is missing")

    def _damaged(self, how: str) -> InputError:
        return InputError(
            f"the ledger {self.path} {how}, so this site's earlier runs are unknown",
            "restore it from a backup; a new --state folder would start without their protection",
        )

    def _load(self) -> list[Entry]:
        try:
            content = files.read_json(self.path, "ledger", FORMAT)
        except TooNew:
            raise
        except InputError as error:
            raise self._damaged(f"is damaged ({error.message})") from None
        try:
            if content["checksum"] != checksum(content["runs"]):
                raise ValueError
            return [
                Entry(**run | {"sets": {name: RowSet(**s) for name, s in run["sets"].items()}})
                for run in content["runs"]
            ]
        except (KeyError, TypeError, ValueError):
            raise self._damaged("is damaged or was edited") from None

    def save(self) -> None:
        runs = [
            entry._asdict() | {"sets": {name: s._asdict() for name, s in entry.sets.items()}}
            for entry in self.entries
        ]
        content = {"format": FORMAT, "checksum": checksum(runs), "runs": runs}
        files.write(self.path, to_json(content), 0o600)

    @property
    def runs(self) -> dict[str, Entry]:
        return {entry.run: entry for entry in self.entries}

    @property
    def spent(self) -> float:
        return math.fsum(entry.epsilon or 0 for entry in self.runs.values())


def checksum(runs: Any) -> str:
    return sha256(json.dumps(runs, sort_keys=True).encode())
