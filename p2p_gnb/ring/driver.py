"""The ring as blocking calls: join, sum, finish."""

import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Self, TypeVar

from p2p_gnb import events
from p2p_gnb.batch import Array
from p2p_gnb.errors import InputError, P2PError
from p2p_gnb.events import Topic
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.diagnosis import Commentary
from p2p_gnb.ring.engine import Engine, Request, clock
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import vectors
from p2p_gnb.ring.protocol.machine import Machine
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Outcome, Roster, Summed
from p2p_gnb.ring.protocol.records import Digest
from p2p_gnb.ring.protocol.summing import Addend
from p2p_gnb.ring.protocol.vectors import Segment
from p2p_gnb.ring.transport.links import Links
from p2p_gnb.ring.transport.proxy import Proxy

T = TypeVar("T")


class RunAbandoned(Exception):
    """The run was given up, for the reason given. Join again and start over."""


class Ring:
    """Join, sum any number of times, finish; all inside a `with` block.

    Leaving the block normally, or with an error of the federation's, ends the run. Anything else,
    such as Ctrl-C or a full disk, keeps the journal so that the run can be resumed. So does any
    error in resuming a run that this peer had signed.
    """

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        port: socket.socket | None,
        proxy: Proxy | None,
        journal: Journal,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._machine, self._journal = Machine(federation, identity, clock()), journal
        self._links = links = Links(federation, identity, port, proxy)
        self._commentary = commentary = Commentary(links, federation)
        self._engine = Engine(self._machine, links, journal, commentary, cancelled)
        self._members, self._left, self.replayable = 0, False, 0

    @property
    def has_resumed(self) -> bool:
        return self._machine.resumed

    @property
    def had_signed(self) -> bool:
        """Whether the run is one that this peer had signed before it was restarted."""
        return self._machine.had_signed

    @property
    def how_to_finish(self) -> str:
        """The hint for a start that cannot finish such a run."""
        return (
            "finish it just as it was started, which needs no other site; "
            f"or to give it up, delete {self._journal.path}"
        )

    def __enter__(self) -> Self:
        return self

    def join(self, rows_digest: bytes = b"") -> Roster:
        """Wait for a run on the rows with this digest. Until now, this peer counted as working."""
        start = None if self._machine.has_started else partial(self._start, rows_digest)
        roster = self._await(Roster, start)
        self._members = len(roster.members)
        return roster

    def _start(self, rows_digest: bytes, now: float) -> None:
        journal, saved = self._journal, self._journal.saved
        if saved.is_signed and saved.begin.inputs != self._machine.inputs_for(rows_digest):
            raise InputError(
                "this site was stopped after signing a run, and a new one would lose its reports; "
                "but the table or peers.yaml is no longer that run's",
                self.how_to_finish,
            )
        self._machine.start(rows_digest, saved, now)
        self.replayable = self._machine.replayable
        if self.had_signed:
            events.info(
                Topic.RESUMED,
                "resuming a run that this site has signed, to write its files; the next start "
                f"begins a new run (to give this one up, delete {journal.path})",
            )
        elif self.has_resumed:
            events.info(Topic.RESUMED, "resuming the run in the journal")
        elif journal.unfinished:
            events.info(
                Topic.RING,
                "the data or peers.yaml changed since the unfinished run, so this one is new",
            )

    def look_round(self) -> None:
        """Raise RunAbandoned now if a resumed run is over, and not once it has been replayed."""
        self._await(Roster, self._machine.look_round)

    def sum(
        self, name: str, segments: Sequence[Segment], premise: str = "", shapes: Sequence[str] = ()
    ) -> list[Array]:
        """Return the members' total, which is the same at each.

        Members that give another `name`, `premise` or `shapes` get an error in place of a total.
        While `replayable` is above zero the journal has this sum, and these values are unused.
        """
        addend = Addend(name, vectors.pack(segments), premise, shapes)
        before = self._machine.sum_bytes
        self.replayable = max(0, self.replayable - len(addend.pieces))
        total = self._await(Summed, partial(self._machine.add, addend)).pieces
        del addend  # which is as large as the total
        sent = self._machine.sum_bytes - before
        events.debug(Topic.SUMMED, f"summed {name}; sent {sent} bytes")
        return vectors.unpack(total, segments, self._members)

    def finish(self, digests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Sign the results' digests, and return the members' signed records by name."""
        files = tuple(Digest(*item) for item in digests.items())
        return self._await(Finished, partial(self._machine.finish, files)).signatures

    def relay(self) -> None:
        """Forward for the sites until they have finished a run."""
        self._await(Finished, partial(self._start, b""))

    def leave(self, error: P2PError | None) -> None:
        """End the run for good, and tell the others of any error."""
        while self._machine.has_started and not self._left:
            outcome = self._next_outcome(partial(self._machine.leave, error))
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome

    def suspend(self) -> None:
        """Go without a word when the block ends, and keep the journal."""
        self._left = True

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        shared = (
            error if isinstance(error, P2PError) and not isinstance(error, InputError) else None
        )
        try:
            if error is shared:
                self.leave(shared)
        finally:
            self._engine.stop()
            events.debug(Topic.LEFT, f"sent {self._links.bytes_sent} bytes in all")

    def _await(self, kind: type[T], request: Request | None = None) -> T:
        outcome = self._next_outcome(request)
        if isinstance(outcome, BaseException):
            raise outcome
        if isinstance(outcome, Left) and outcome.error:
            if self.had_signed:
                raise type(outcome.error)(outcome.error.message, self.how_to_finish)
            raise self._commentary.explained(outcome.error)
        if isinstance(outcome, Abandoned):
            self.replayable = 0
            raise RunAbandoned(outcome.reason)
        assert isinstance(outcome, kind), outcome
        return outcome

    def _next_outcome(self, request: Request | None) -> Outcome | BaseException:
        outcome = self._engine.next_outcome(request)
        self._left = isinstance(outcome, Left | BaseException)
        return outcome
