"""The audit trail: every statement that this peer has made or heard, in one SQLite file.

The node and the commands open it at the same time, and that is how they talk. Besides statements,
it holds *notes*, which never leave this peer, and the commands' requests for a review.

A statement's signature is checked again whenever it is read, so an edited file approves nothing.
Only studies that were proposed to the present list of peers can run, or are copied to neighbours.
"""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from p2p_gnb.config.keys import Identity
from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import InputError
from p2p_gnb.json_text import TooNew
from p2p_gnb.ring.protocol.records import Malformed
from p2p_gnb.standing import statements
from p2p_gnb.standing.statements import (
    KINDS,
    NO_STUDY,
    Approval,
    Completion,
    Content,
    Decline,
    Delivery,
    Statement,
    StudyProposal,
)
from p2p_gnb.standing.study import ENDINGS, Study
from p2p_gnb.util import events, files, system
from p2p_gnb.util.events import Topic
from p2p_gnb.util.waking import ring_doorbell

FORMAT = 1

# The files in a state folder.
TRAIL = "studies.db"
DOORBELL = "doorbell"
SERVE_LOCK = "serving"  # a lock that `serve` holds

# The names of notes.
NODE = "node"  # about no study: the peers and any --timeout with which the node was started
PRESENT = "present"  # about no study: whom the node can reach, and what each is running
FINDINGS = "findings"  # the number of the latest request that was answered, and what was found
APPROVED = "approved"  # the columns and the protection that were approved
PERSONAL = "personal"  # that a person approved or proposed it here, and not --trust
CONSENTS = "consents"  # the codes that `approve --allow` gave
OBJECTION = "objection"  # the ledger's, once a run had begun
ERROR = "error"  # the whole message of the latest error here
JOINED_RUNS = "runs"  # the time and the id of each run that this site joined
SAVED = "saved"  # that the node has written the results that it was sent

_TABLES = f"""
CREATE TABLE IF NOT EXISTS statements (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    key BLOB UNIQUE, peers BLOB, study BLOB, kind INTEGER, author BLOB, raw BLOB
);
CREATE INDEX IF NOT EXISTS by_study ON statements (study, kind, author);
CREATE INDEX IF NOT EXISTS by_kind ON statements (peers, kind, author, study);
CREATE TABLE IF NOT EXISTS notes (name TEXT, study BLOB, value TEXT, PRIMARY KEY (name, study));
CREATE TABLE IF NOT EXISTS requests (number INTEGER PRIMARY KEY AUTOINCREMENT, study BLOB);
PRAGMA user_version = {FORMAT};
"""
_BUSY_S = 60.0
_CACHE_KIB = 256


class Trail:
    """One peer's audit trail, at `path`. Any thread may use it."""

    def __init__(self, path: Path, federation: Federation, identity: Identity) -> None:
        self.path = path
        self.identity = identity
        self.peer = federation.peer_with(identity.public_key)
        self.peers = statements.listed_peers(federation.peers)
        self.peers_digest = statements.peers_digest(self.peers)
        self._lock = threading.RLock()
        try:
            self._database = sqlite3.connect(
                path, _BUSY_S, isolation_level=None, check_same_thread=False
            )
        except sqlite3.Error as error:
            raise self._unusable(error) from None
        (version,) = self._column("PRAGMA user_version")
        if version > FORMAT:
            problem = f"{path} has format {version}, and this release reads up to format {FORMAT}"
            raise TooNew(problem, "upgrade p2p-gnb")
        if not version:
            for command in _TABLES.split(";"):
                self._run(command)
        # SQLite does not wait for a lock to change this mode, as when a node and a command both
        # open a new trail. The mode is kept in the file, so the other, or the next, sets it.
        with suppress(sqlite3.OperationalError):
            self._database.execute("PRAGMA journal_mode = WAL").fetchall()
        self._run("PRAGMA synchronous = NORMAL")
        self._run("PRAGMA fullfsync = ON")
        self._run(f"PRAGMA cache_size = -{_CACHE_KIB}")

    @classmethod
    def in_folder(cls, state: Path, federation: Federation, identity: Identity) -> "Trail":
        """Open the trail in a state folder, making both if need be, for their owner alone."""
        with files.explained("use the state folder", state):
            state.mkdir(0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                open(state / TRAIL, "xb", opener=system.create_private).close()
        return cls(state / TRAIL, federation, identity)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _run(self, query: str, *values: Any) -> list[Any]:
        with self._lock:
            try:
                return self._database.execute(query, values).fetchall()
            except sqlite3.Error as error:
                raise self._unusable(error) from None

    def _column(self, query: str, *values: Any) -> list[Any]:
        return [row[0] for row in self._run(query, *values)]

    def _write(self, is_durable: bool, query: str, *values: Any) -> None:
        """Change the file. Unless the change `is_durable`, a power cut may undo it."""
        with self._lock:
            if not is_durable:
                self._run(query, *values)
                return
            self._run("PRAGMA synchronous = FULL")
            try:
                self._run(query, *values)
            finally:
                self._run("PRAGMA synchronous = NORMAL")

    def _unusable(self, error: sqlite3.Error) -> InputError:
        hint = "check the disk's free space and the folder's permissions"
        if not isinstance(error, sqlite3.OperationalError):
            hint = (
                "move that file aside, and keep the ledger beside it; `serve` then fetches the "
                "studies from the other peers"
            )
        return InputError(f"cannot use the audit trail {self.path}: {error}", hint)

    # Statements.

    def add(self, statement: Statement[Content], is_durable: bool = False) -> None:
        """Store a checked statement. Another peer's can be fetched again, if it is lost."""
        row = statement.key, self.peers_digest, statement.study, KINDS.index(type(statement.body))
        query = "INSERT OR IGNORE INTO statements VALUES (NULL, ?, ?, ?, ?, ?, ?)"
        self._write(is_durable, query, *row, statement.author, statement.raw)

    def say(self, study_id: bytes, body: Content, now: float) -> None:
        """Sign a statement and store it durably. The node then sends it.

        It is dated after this peer's earlier ones about the study, even if the clock was set back.
        """
        with self._lock:
            own = self._run(
                "SELECT substr(raw, 66, 8) FROM statements WHERE study = ? AND author = ?",
                study_id,
                self.peer.public_key,
            )
            time_ms = max([int(now * 1000), *(int.from_bytes(row[0]) + 1 for row in own)])
            statement = statements.sign(self.identity, study_id, time_ms, body)
            self.add(statement, is_durable=True)
        ring_doorbell(self.path.with_name(DOORBELL))

    def raw(self, key: bytes) -> bytes:
        """Return the statement with this key, unchecked, or b"" if it is not here."""
        rows = self._column("SELECT CAST(raw AS BLOB) FROM statements WHERE key = ?", key)
        return rows[0] if rows else b""

    def has(self, key: bytes) -> bool:
        return bool(self._run("SELECT 1 FROM statements WHERE key = ?", key))

    def statement(self, key: bytes) -> Statement[Content] | None:
        """Return a stored statement. One that is damaged is removed, to be fetched again."""
        with suppress(Malformed):
            statement = statements.decode(self.raw(key))
            if statement.key == key:
                return statement
        events.warn(Topic.NODE, f"dropped a damaged or edited statement from {self.path}")
        self._run("DELETE FROM statements WHERE key = ?", key)
        return None

    def shared_keys(self) -> list[bytes]:
        """Return the keys of the statements to share, each study's proposal before its answers."""
        query = "SELECT key FROM statements WHERE +peers = ? ORDER BY number"
        return self._column(query, self.peers_digest)

    def own_since(self, number: int) -> list[tuple[int, bytes, bytes]]:
        """Return (number, study, key) of this peer's statements that came after that `number`."""
        query = "SELECT number, study, key FROM statements WHERE number > ? AND +author = ?"
        return self._run(query, number, self.peer.public_key)

    @property
    def size(self) -> int:
        (count,) = self._column("SELECT count(*) FROM statements")
        return int(count)

    @property
    def last_number(self) -> int:
        (number,) = self._column("SELECT coalesce(max(number), 0) FROM statements")
        return int(number)

    # Studies.

    def study(self, study_id: bytes, known: Study | None = None) -> Study | None:
        """Return a study, if its proposal is here. Only what `known` lacks is read."""
        study = known
        query = "SELECT key FROM statements WHERE study = ? ORDER BY kind"
        for key in self._column(query, study_id):
            if (study is None or key not in study.keys) and (statement := self.statement(key)):
                with suppress(Malformed):
                    study = study.with_statement(statement) if study else Study.of(statement)
        return study if study and study.id == study_id else None

    def of_kind(self, study: Study, kind: type[Content]) -> Iterator[Statement[Content]]:
        """Yield a study's whole statements of one kind, with any files that they carry."""
        for step in study.steps:
            if isinstance(step.body, kind) and (statement := self.statement(step.key)):
                yield statement

    def proposal(self, study: Study) -> StudyProposal:
        for statement in self.of_kind(study, StudyProposal):
            if isinstance(statement.body, StudyProposal):
                return statement.body
        problem = f"the proposal of the study {study.name} is damaged in {self.path}"
        raise InputError(problem, "start `serve` again, which fetches it from the other peers")

    def is_current(self, study: Study) -> bool:
        """Return whether a study was proposed to the peers that `peers.yaml` now lists."""
        return study.terms.peers == self.peers

    def all_ids(self) -> list[bytes]:
        """Return the id of every study, under any list of peers, in the order of their arrival."""
        query = "SELECT study FROM statements WHERE kind = 0 ORDER BY number"
        return list(dict.fromkeys(self._column(query)))

    def open_ids(self, proposer: bytes | None = None) -> list[bytes]:
        """Return the current studies that have not ended, of one proposer or all, oldest first."""
        return self._ids(StudyProposal, proposer, ENDINGS)

    def undelivered_ids(self) -> list[bytes]:
        """Return the studies that this site finished, and whose results nobody has sent."""
        return self._ids(Completion, self.peer.public_key, (Delivery,))

    def delivered_ids(self) -> list[bytes]:
        return self._ids(Delivery, None, ())

    def approved_ids(self) -> list[bytes]:
        """Return the current studies that this site approved and never declined, oldest first."""
        declined = set(self._ids(Decline, self.peer.public_key, ()))
        return [id_ for id_ in self._ids(Approval, self.peer.public_key, ()) if id_ not in declined]

    def _ids(
        self, kind: type[Content], author: bytes | None, lacking: tuple[type[Content], ...]
    ) -> list[bytes]:
        """Return the current studies with a `kind` of statement by `author`, and none `lacking`."""
        others = ", ".join(str(KINDS.index(other)) for other in lacking)
        query = f"""
            SELECT study FROM statements AS this
            WHERE peers = ? AND kind = ? AND author = coalesce(?, author) AND NOT EXISTS
                (SELECT 1 FROM statements WHERE study = this.study AND kind IN ({others}))
            GROUP BY study ORDER BY max(number)
        """
        return self._column(query, self.peers_digest, KINDS.index(kind), author)

    # Notes and requests.

    def note(self, name: str, study_id: bytes = NO_STUDY) -> Any:
        """Return the plain data of a note, or None if there is none."""
        values = self._column(
            "SELECT value FROM notes WHERE name = ? AND study = ?", name, study_id
        )
        return json.loads(values[0]) if values else None

    def notes(self, name: str) -> dict[bytes, str]:
        """Return every study's note of this name, as JSON."""
        return dict(self._run("SELECT study, value FROM notes WHERE name = ?", name))

    def set_note(self, name: str, study_id: bytes, value: Any, is_durable: bool = False) -> None:
        query = "INSERT OR REPLACE INTO notes VALUES (?, ?, ?)"
        self._write(is_durable, query, name, study_id, json.dumps(value))

    def request_review(self, study_id: bytes) -> int:
        """Ask the node to review a study against the site's table. Return the request's number."""
        with self._lock:
            self._run("INSERT INTO requests VALUES (NULL, ?)", study_id)
            (number,) = self._column("SELECT last_insert_rowid()")
        ring_doorbell(self.path.with_name(DOORBELL))
        return int(number)

    def requests(self) -> dict[int, bytes]:
        """Return the study of each request that has yet to be answered, by its number."""
        return dict(self._run("SELECT number, study FROM requests"))

    def drop_request(self, number: int) -> None:
        self._run("DELETE FROM requests WHERE number = ?", number)
