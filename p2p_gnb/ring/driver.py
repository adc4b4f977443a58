"""The ring as blocking calls. It drives the machine over the links, and decides nothing.

A caller that waits does the driving itself, which spares each sum two changes of thread. While the
caller is away computing, a thread stands in, so that this peer still forwards for the others.
"""

import contextvars
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Self, TypeVar

from p2p_gnb import events
from p2p_gnb.batch import Array
from p2p_gnb.errors import FederationError, InputError, P2PError
from p2p_gnb.events import Topic
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.diagnosis import Commentary
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import vectors
from p2p_gnb.ring.protocol.machine import Machine
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Outcome, Roster, Summed
from p2p_gnb.ring.protocol.records import Digest
from p2p_gnb.ring.protocol.summing import Addend
from p2p_gnb.ring.protocol.vectors import Segment
from p2p_gnb.ring.transport.links import Down, Link, Links, Up

T = TypeVar("T")

_TICK_S = 0.2
_AWAY_S = 0.05  # after which the thread stands in


class RunAbandoned(Exception):
    """The run was given up, for the reason given. Join again and start over."""


class Ring:
    """Join, sum any number of times, finish; all inside a `with` block.

    Leaving the block normally, or with an error of the federation's, ends the run. Anything else,
    such as Ctrl-C or a full disk, keeps the journal so that the run can be resumed.
    """

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        port: socket.socket | None,
        journal: Journal,
        rows_digest: bytes,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._epoch = time.time() - time.monotonic()
        self._journal, self._cancelled = journal, cancelled
        self._machine = Machine(federation, identity, rows_digest, journal.saved, self._now())
        self._links = Links(federation, identity, port)
        self._commentary = Commentary(self._links, federation)
        self._outcomes = deque[Outcome | BaseException]()
        self._totals: list[bytes] = []  # not journalled yet
        self._wheel, self._closed = threading.Lock(), threading.Event()
        self._bell, self._ringer = socket.socketpair()
        self._away_since: float | None = None
        self._turned_at, self._is_over, self._left = 0.0, False, False
        self._members = self.replayable = 0
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._stand_in], name="ring", daemon=True
        )
        self.has_resumed = self._machine.resumed
        if self.has_resumed:
            events.info(Topic.RESUMED, "resuming the run in the journal")
        elif journal.unfinished:
            events.info(
                Topic.RING,
                "the data or peers.yaml changed since the unfinished run, so this one is new",
            )

    def __enter__(self) -> Self:
        self.replayable = self._machine.replayable
        self._thread.start()
        return self

    def join(self) -> Roster:
        roster = self._await(Roster)
        self._members = len(roster.members)
        return roster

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
        self._await(Finished)

    def leave(self, error: P2PError | None) -> None:
        """End the run for good, and tell the others of any error."""
        while not self._left:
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
            self._closed.set()
            self._away_since = None
            self._ringer.send(b"!")
            self._thread.join()
            self._close()
            self._bell.close()
            self._ringer.close()
            events.debug(Topic.LEFT, f"sent {self._links.bytes_sent} bytes in all")

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _await(self, kind: type[T], request: Callable[[float], None] | None = None) -> T:
        outcome = self._next_outcome(request)
        if isinstance(outcome, BaseException):
            raise outcome
        if isinstance(outcome, Left) and outcome.error:
            raise outcome.error
        if isinstance(outcome, Abandoned):
            self.replayable = 0
            raise RunAbandoned(outcome.reason)
        assert isinstance(outcome, kind), outcome
        return outcome

    def _next_outcome(self, request: Callable[[float], None] | None) -> Outcome | BaseException:
        self._away_since = None
        if self._wheel.locked():
            self._ringer.send(b"!")
        with self._wheel:
            self._drive(lambda: bool(self._outcomes), request)
            outcome = self._outcomes.popleft()
            self._left = isinstance(outcome, Left | BaseException)
            self._away_since = time.monotonic()
        return outcome

    def _stand_in(self) -> None:
        while not self._closed.wait(_AWAY_S):
            since = self._away_since
            if since and time.monotonic() > since + _AWAY_S and self._wheel.acquire(blocking=False):
                try:
                    with suppress(BlockingIOError):
                        self._bell.recv(4096, socket.MSG_DONTWAIT)
                    self._drive(lambda: self._away_since is None, None, self._bell)
                finally:
                    self._wheel.release()

    def _drive(
        self,
        until: Callable[[], bool],
        request: Callable[[float], None] | None,
        bell: socket.socket | None = None,
    ) -> None:
        if self._is_over:
            return
        try:
            if request:
                request(self._now())
                self._commentary.restart()
            if self._now() > self._turned_at + _AWAY_S:  # as in a replay, which never waits
                self._receive(0, None)
            self._act()
            while not (self._is_over or until()):
                self._receive(_TICK_S, bell)
                self._act()
        except BaseException as error:  # the machine may be in mid-step, so it is not used again
            self._outcomes.appendleft(error)
            self._is_over = True
        if self._is_over:
            self._close()

    def _close(self) -> None:
        self._links.close()
        self._journal.close()

    def _keep_totals(self) -> None:
        if self._totals:
            self._journal.keep(self._totals)
            self._totals = []

    def _receive(self, longest_s: float, bell: socket.socket | None) -> None:
        if self._cancelled():
            raise FederationError("the run was cancelled").as_secondhand()
        self._keep_totals()
        self._links.wait(self._now(), longest_s, bell)
        machine, now = self._machine, self._now()
        self._turned_at = now
        for event in self._links.turn(now):
            if isinstance(event, Up):
                events.debug(Topic.LINK, f"linked with {event.link.peer}")
                machine.link_up(event.link, event.link.peer)
            elif isinstance(event, Down):
                events.debug(Topic.LINK, f"the link with {event.link.peer} is down")
                machine.link_down(event.link)
            else:
                machine.receive(event.link, event.message, now)

    def _act(self) -> None:
        self._keep_totals()
        writes, sends, outcomes, self._totals = self._machine.step(now := self._now())
        if writes:
            self._journal.write(writes)
        for link, data in sends:
            assert isinstance(link, Link)
            self._links.send(link, data)
        if self._commentary.is_due(now):
            self._commentary.tell(self._machine.waiting(), now)
        self._outcomes += outcomes
        self._is_over = bool(outcomes) and isinstance(outcomes[-1], Left)
        if self._totals and not outcomes:
            self._commentary.restart()
            self._act()
