"""Turning the machine: messages and the time go in, and its writes and sends are carried out.

A caller that waits does the turning itself, which spares each sum two changes of thread. While the
caller is away computing, a thread stands in, so that this peer still forwards for the others.
"""

import contextvars
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from p2p_gnb import events
from p2p_gnb.errors import FederationError
from p2p_gnb.events import Topic
from p2p_gnb.ring.diagnosis import Commentary
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol.machine import Machine
from p2p_gnb.ring.protocol.outcomes import Left, Outcome
from p2p_gnb.ring.transport.links import Down, Link, Links, Up

Request = Callable[[float], None]

_TICK_S = 0.2
_AWAY_S = 0.05  # after which the thread stands in
_EPOCH = time.time() - time.monotonic()


def clock() -> float:
    """Seconds since 1970, which never run backwards."""
    return _EPOCH + time.monotonic()


class Engine:
    """Only the holder of the `_wheel` touches the machine, the links or the journal."""

    def __init__(
        self,
        machine: Machine,
        links: Links,
        journal: Journal,
        commentary: Commentary,
        cancelled: Callable[[], bool],
    ) -> None:
        self._machine, self._links, self._journal = machine, links, journal
        self._commentary, self._cancelled = commentary, cancelled
        self._outcomes = deque[Outcome | BaseException]()
        self._totals: list[bytes] = []  # not journalled yet
        self._wheel, self._stopped = threading.Lock(), threading.Event()
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._away_since: float | None = time.monotonic()
        self._turned_at, self._is_over = 0.0, False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._stand_in], name="ring", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._away_since = None
        self._ringer.send(b"!")
        self._thread.join()
        self._close()
        self._bell.close()
        self._ringer.close()

    def next_outcome(self, request: Request | None) -> Outcome | BaseException:
        self._away_since = None
        if self._wheel.locked():
            self._ringer.send(b"!")
        with self._wheel:
            self._drive(lambda: bool(self._outcomes), request)
            outcome = self._outcomes.popleft()
            self._away_since = time.monotonic()
        return outcome

    def _stand_in(self) -> None:
        while not self._stopped.wait(_AWAY_S):
            since = self._away_since
            if since and time.monotonic() > since + _AWAY_S and self._wheel.acquire(blocking=False):
                try:
                    with suppress(BlockingIOError):
                        self._bell.recv(4096)
                    self._drive(lambda: self._away_since is None, None, self._bell)
                finally:
                    self._wheel.release()

    def _drive(
        self,
        until: Callable[[], bool],
        request: Request | None,
        bell: socket.socket | None = None,
    ) -> None:
        if self._is_over:
            return
        try:
            if request:
                request(clock())
                self._commentary.restart()
            if clock() > self._turned_at + _AWAY_S:  # as in a replay, which never waits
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
        self._links.wait(clock(), longest_s, bell)
        machine, now = self._machine, clock()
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
        writes, sends, outcomes, self._totals = self._machine.step(now := clock())
        if writes:
            self._journal.write(writes)
        self._journal.touch(now)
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
