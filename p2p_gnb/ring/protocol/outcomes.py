"""What the protocol tells the program that drives it."""

from collections.abc import Sequence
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
    """What the current wait is for, in words that follow "waiting for".

    The `deadline` recedes while any peer is `working`, unless an awaited member is `silent`.
    `limit_s` is how long the wait will have been in vain by then. If it `is_longest`, the deadline
    is the last that work can bring.
    """

    what: str
    deadline: float
    limit_s: float
    remarks: Sequence[str] = ()
    working: Sequence[str] = ()
    silent: Sequence[str] = ()
    is_longest: bool = False
    files_differ: bool = False  # some peer is here with another peers.yaml

    def at_most(self, since: float, longest_s: float) -> "Waiting":
        """Return the same wait, ended `longest_s` after it began if nothing ends it sooner."""
        if self.deadline < since + longest_s:
            return self
        return self._replace(deadline=since + longest_s, limit_s=longest_s, is_longest=True)
