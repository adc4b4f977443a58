"""The ring as blocking calls. A thread drives the machine over the links, and decides nothing.

It has its own thread so that a peer which is busy computing still forwards for the others.
"""

import contextvars
import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Self, TypeVar

from p2p_gnb import events
from p2p_gnb.errors import FederationError, InputError, P2PError
from p2p_gnb.events import Topic
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.diagnosis import Commentary
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import masks
from p2p_gnb.ring.protocol.machine import Machine
from p2p_gnb.ring.protocol.masks import Segment
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Outcome, Roster, Summed
from p2p_gnb.ring.protocol.records import Digest
from p2p_gnb.ring.transport.links import Down, Link, Links, Up

T = TypeVar("T")

_TICK_S = 0.2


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
        self._requests: queue.SimpleQueue[Callable[[float], None]] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Outcome | BaseException] = queue.SimpleQueue()
        self._bell, self._ringer = socket.socketpair()
        self._closing = self._left = False
        self._members = self.replayable = 0
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._serve], name="ring", daemon=True
        )
        if self._machine.resumed:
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

    def sum(self, name: str, segments: Sequence[Segment], premise: str = "") -> list[list[int]]:
        """Return the members' total, which is the same at each.

        Members that give another `name` or `premise` get an error in place of a total. While
        `replayable` is above zero the total comes from the journal, and these values are unused.
        """
        vector, before = masks.pack(segments), self._machine.sum_bytes
        self.replayable = max(0, self.replayable - 1)
        self._request(lambda now: self._machine.add(name, vector, now, premise))
        total = self._await(Summed).total
        sent = self._machine.sum_bytes - before
        events.debug(Topic.SUMMED, f"summed {name}; sent {sent} bytes")
        return masks.unpack(total, segments, self._members)

    def finish(self, digests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Sign the results' digests, and return the members' signed records by name."""
        files = tuple(Digest(*item) for item in digests.items())
        self._request(lambda now: self._machine.finish(files, now))
        return self._await(Finished).signatures

    def relay(self) -> None:
        """Forward for the sites until they have finished a run."""
        self._await(Finished)

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        shared = (
            error if isinstance(error, P2PError) and not isinstance(error, InputError) else None
        )
        try:
            if not self._left and error is shared:
                self._request(lambda now: self._machine.leave(shared, now))
                while not self._left:
                    self._left = isinstance(self._outcomes.get(), Left | BaseException)
        finally:
            self._closing = True
            self._request(lambda now: None)
            self._thread.join()
            self._bell.close()
            self._ringer.close()
            events.debug(Topic.LEFT, f"sent {self._links.bytes_sent} bytes in all")

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _request(self, request: Callable[[float], None]) -> None:
        self._requests.put(request)
        self._ringer.send(b"!")

    def _await(self, kind: type[T]) -> T:
        outcome = self._outcomes.get()
        self._left = isinstance(outcome, Left | BaseException)
        if isinstance(outcome, BaseException):
            raise outcome
        if isinstance(outcome, Left) and outcome.error:
            raise outcome.error
        if isinstance(outcome, Abandoned):
            self.replayable = 0
            raise RunAbandoned(outcome.reason)
        assert isinstance(outcome, kind), outcome
        return outcome

    def _serve(self) -> None:
        try:
            while not self._closing and self._turn(self._now()):
                if self._cancelled():
                    raise FederationError("the run was cancelled").as_secondhand()
                self._links.wait(self._now(), _TICK_S, self._bell)
        except BaseException as error:  # a dead thread would leave the caller waiting for ever
            self._outcomes.put(error)
        finally:
            self._links.close()

    def _turn(self, now: float) -> bool:
        machine = self._machine
        with suppress(BlockingIOError):
            self._bell.recv(64, socket.MSG_DONTWAIT)
        while not self._requests.empty():
            self._requests.get()(now)
            self._commentary.restart()
        for event in self._links.turn(now):
            if isinstance(event, Up):
                events.debug(Topic.LINK, f"linked with {event.link.peer}")
                machine.link_up(event.link, event.link.peer)
            elif isinstance(event, Down):
                events.debug(Topic.LINK, f"the link with {event.link.peer} is down")
                machine.link_down(event.link)
            else:
                machine.receive(event.link, event.message, now)
        actions = machine.step(now)
        self._journal.write(actions.writes)
        for link, data in actions.sends:
            assert isinstance(link, Link)
            self._links.send(link, data)
        if self._commentary.is_due(now):
            self._commentary.tell(machine.waiting(), now)
        for outcome in actions.outcomes:
            self._outcomes.put(outcome)
        return not any(isinstance(outcome, Left) for outcome in actions.outcomes)
