"""Links: authenticated connections between running peers, kept up for as long as they are needed.

A peer dials the nearest peer after it. While that one is away it dials further along the ring,
and it hangs up on those as soon as a nearer one answers.
"""

import math
import socket
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import zmq

from p2p_gnb import system
from p2p_gnb.errors import InputError
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.protocol import codec
from p2p_gnb.ring.protocol.records import PROTOCOL
from p2p_gnb.ring.protocol.signer import patience_s, sections_of
from p2p_gnb.ring.transport import frames
from p2p_gnb.ring.transport.dial import Dial
from p2p_gnb.ring.transport.frames import GOODBYE, GREETING, Greeting
from p2p_gnb.ring.transport.listener import Listener
from p2p_gnb.ring.transport.proxy import Proxy
from p2p_gnb.ring.transport.sockets import AT_ONCE, MORE, POLLIN, Context, Socket
from p2p_gnb.ring.transport.troubles import Trouble

_FRAMES_PER_TURN = 256  # so that no sender can keep the loop from its timers
_LINKS_PER_PEER = 4
_LINGER_S = 1.0
_SPARE_FILES = 64
_FILES_PER_DIAL = 8  # four on Linux; more on macOS, through a proxy, or while the last are closing
_TURN_S = 2.0  # that an attempt may take, if others are waiting for its files


class Link:
    """`route` is the listener's name for a connection that the other peer dialled."""

    def __init__(self, peer: str, via: Socket, route: bytes | None) -> None:
        self.peer, self.via, self.route = peer, via, route
        self.joiner = frames.Joiner()


class Up(NamedTuple):
    link: Link


class Down(NamedTuple):
    link: Link


class Received(NamedTuple):
    link: Link
    message: bytes


Event = Up | Down | Received


class Links:
    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        port: socket.socket | None,
        proxy: Proxy | None,
        running: bool = True,
    ) -> None:
        """When not `running`, dial everyone and only exchange greetings."""
        self.greeting = Greeting(PROTOCOL, sections_of(federation), running)
        self._greeting_frame = self.greeting.frame()
        self.answers: dict[str, Greeting] = {}  # from the peers dialled
        self.callers: dict[str, Greeting] = {}
        self.dials: list[Dial] = []
        self.bytes_sent, self._is_closed = 0, False
        self._identity, self._proxy, self._timeout_s = identity, proxy, federation.link_timeout_s
        self.peer = federation.peer_with(identity.public_key)
        self._order = federation.dial_order(self.peer)
        spare = _SPARE_FILES + len(federation.peers) * bool(port)  # any of them may dial in
        allowed = system.allow_open_files(spare + _FILES_PER_DIAL * len(self._order))
        self._most_open = max(2, (allowed - spare) // _FILES_PER_DIAL)
        self._queued: list[Dial] = []
        self._widen_s = patience_s(federation) / 4
        self._widen_at: float | None = None
        self._context: Context = zmq.Context()
        self._listener = Listener(self._context, federation, identity, port) if port else None
        self._links: dict[bytes | Dial, Link] = {}
        self._events: list[Event] = []
        self._ready: list[Any] = []
        self._dial_more(1 if running else len(self._order))

    def wait(self, now: float, longest_s: float, wake: socket.socket | None = None) -> None:
        """Sleep until there is something for `turn` to do, or `wake` is readable."""
        watched: list[Any] = [wake]
        if self._listener:
            watched += [self._listener.authenticator, self._listener.router]
        for dial in self.dials:
            watched += [dial.socket, dial.monitor]
            longest_s = longest_s if dial in self._queued else min(longest_s, dial.due - now)
        timeout_ms = 0 if self._events else max(0, math.ceil(longest_s * 1000))
        if present := [(item, POLLIN) for item in watched if item is not None]:
            self._ready = [item for item, _ in zmq.zmq_poll(present, timeout_ms)]
        else:  # with nothing to watch, that would return at once
            time.sleep(timeout_ms / 1000)

    def turn(self, now: float) -> list[Event]:
        ready, self._ready = self._ready, []
        if self._listener and self._listener.authenticator in ready:
            self._listener.admit()
        if self._listener and self._listener.router in ready:
            for route, peer, frame in self._listener.frames(_FRAMES_PER_TURN):
                self._take(route, peer, self._listener.router, frame)
        if self._queued or len(self.dials) > self._most_open:
            self._take_turns(now)
        for dial in self.dials:
            news = dial.socket in ready or dial.monitor in ready
            for frame in dial.frames(now, _FRAMES_PER_TURN) if news else ():
                assert dial.socket
                self._take(dial, dial.peer.name, dial.socket, frame)
            if dial not in self._queued:
                dial.tend(now, self._greeting_frame)
            if dial in self._links and self._links[dial].via is not dial.socket:
                self._drop(dial)
        if self.greeting.running:
            self._choose_dials(now)
            self._refuse_to_wait_in_vain()
        events, self._events = self._events, []
        return events

    def _refuse_to_wait_in_vain(self) -> None:
        if self._proxy and self._proxy.accepts is False and not (self._listener or self._links):
            raise InputError(*Trouble.WRONG_PASSWORD.about(self._order[0], self._proxy))

    def _take_turns(self, now: float) -> None:
        """There are too few files for every dial at once, so the longest idle go first."""
        idle = sorted((dial for dial in self.dials if not dial.is_open), key=lambda dial: dial.due)
        self._queued = idle[max(0, self._most_open - len(self.dials) + len(idle)) :]
        if any(dial.due <= now for dial in self._queued):
            for dial in self.dials:
                if dial.is_open and dial not in self._links and now > (dial.began or 0) + _TURN_S:
                    dial.give_up(now)

    def _take(self, source: bytes | Dial, peer: str, via: Socket, frame: memoryview) -> None:
        link = self._links.get(source)
        if link and link.peer != peer:  # a caller chooses its route, but cannot choose its key
            self._drop(source)
            link = None
        if frame[:1] == GREETING and not link:
            with suppress(codec.Malformed):
                self._greeted(source, peer, via, codec.decode(Greeting, frame[1:]))
        elif frame[:1] == GOODBYE:
            if link and link.route:
                self._put(link, GOODBYE)
            self._drop(source)
        elif link and (message := link.joiner.take(frame)) is not None:
            self._events.append(Received(link, message))

    def _greeted(self, source: bytes | Dial, peer: str, via: Socket, greeting: Greeting) -> None:
        link = Link(peer, via, source if isinstance(source, bytes) else None)
        if isinstance(source, Dial):
            source.answered()
            self.answers[peer] = greeting
        else:
            self.callers[peer] = greeting
            self._put(link, self._greeting_frame)
            for dial in self.dials:
                if dial.peer.name == peer:
                    dial.hurry()
        if greeting.running and self.greeting.running:
            older = [
                key for key, other in self._links.items() if other.peer == peer and other.route
            ]
            for key in older[: 1 - _LINKS_PER_PEER]:
                self._drop(key)
            self._links[source] = link
            self._events.append(Up(link))

    def _choose_dials(self, now: float) -> None:
        if len(self.dials) == 1 and self.dials[0] in self._links:  # as is usual
            self._widen_at = None
            return
        nearest = next((i for i, dial in enumerate(self.dials) if dial in self._links), None)
        if nearest is not None:
            for dial in self.dials[nearest + 1 :]:
                self._drop(dial)
                dial.close()
            del self.dials[nearest + 1 :]
            self._widen_at = None
        elif self._widen_at is None:
            self._widen_at = now + self._widen_s
        elif now >= self._widen_at:
            self._dial_more(len(self.dials))
            self._widen_at = now + self._widen_s

    def _dial_more(self, count: int) -> None:
        for peer in self._order[len(self.dials) :][:count]:
            self.dials.append(
                Dial(peer, self._proxy, self._identity, self._context, self._timeout_s)
            )

    def _drop(self, source: bytes | Dial) -> None:
        if link := self._links.pop(source, None):
            self._events.append(Down(link))

    def send(self, link: Link, message: bytes) -> None:
        """Queue a message if there is room. Gossip notices and repairs any loss."""
        for frame in frames.cut(message):
            if not self._put(link, frame):
                return

    def _put(self, link: Link, frame: bytes) -> bool:
        try:
            if link.route:
                link.via.send(link.route, MORE)
            link.via.send(frame, AT_ONCE)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH and link.route:
                self._drop(link.route)
            return False
        self.bytes_sent += len(frame)
        return True

    def close(self) -> None:
        """Say goodbye, and give what was sent a moment to leave."""
        if self._is_closed:
            return
        self._is_closed = True
        for link in [*self._links.values()]:
            self._put(link, GOODBYE)
        if self._listener:
            self._listener.close(int(_LINGER_S * 1000))
        self._listener, self._events = None, []
        # A dialled socket would linger in full if the other end has gone, so await its reply.
        until = time.monotonic() + _LINGER_S
        for dial in self.dials:
            while dial in self._links and dial.socket and (now := time.monotonic()) < until:
                watched = [(item, POLLIN) for item in (dial.socket, dial.monitor) if item]
                zmq.zmq_poll(watched, int((until - now) * 1000) + 1)
                if GOODBYE in [*dial.frames(now, _FRAMES_PER_TURN)]:
                    break
            dial.close()
        # This waits for every socket, so for ever if Ctrl-C has left one half made.
        ending = threading.Thread(target=self._context.term, daemon=True)
        ending.start()
        ending.join(2 * _LINGER_S)
