"""What the protocol tells the program that drives it."""

from typing import NamedTuple

from p2p_gnb.batch import Words
from p2p_gnb.errors import P2PError


class Roster(NamedTuple):
    """The run has begun. `members` maps names to identity keys, in ring order."""

    run: bytes
    members: dict[str, bytes]
    position: int


class Summed(NamedTuple):
    pieces: list[Words]


class Abandoned(NamedTuple):
    """The run cannot finish. This peer has a new secret and is gathering for another."""

    reason: str


class Finished(NamedTuple):
    """The members' signed Finish records by name; absent ones did not arrive in time."""

    signatures: dict[str, bytes]


class Left(NamedTuple):
    """The links may close. This is always the last outcome."""

    error: P2PError | None


Outcome = Roster | Summed | Abandoned | Finished | Left


class Waiting(NamedTuple):
    """What the current wait is for, in words that follow "waiting for"."""

    what: str
    deadline: float
    remarks: tuple[str, ...] = ()
    files_differ: bool = False  # some peer is here with another peers.yaml
