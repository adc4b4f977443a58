"""Links: authenticated connections between running peers, which are redialled when they fail.

A peer dials the nearest peer after it in the ring that has an address. While that peer is away it
dials peers further along, and hangs up on them as soon as a nearer one answers. A link carries
messages both ways, whichever end dialled.
"""

import itertools
import math
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import zmq

from p2p_gnb.config.keys import Identity, link_key
from p2p_gnb.config.peers import Address, Federation, Peer
from p2p_gnb.errors import InputError
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.records import PROTOCOL
from p2p_gnb.ring.protocol.signer import patience_s, section_digests
from p2p_gnb.ring.transport import sockets
from p2p_gnb.ring.transport.failures import AddressFinder, DialFailure
from p2p_gnb.ring.transport.proxy import Proxy
from p2p_gnb.ring.transport.sockets import (
    CONNECT_S,
    GOODBYE,
    GREETING,
    HANDSHAKE_S,
    NO_WAIT,
    NO_WAIT_MORE,
    POLLIN,
    Context,
    Greeting,
    Listener,
    Socket,
)
from p2p_gnb.util import system
from p2p_gnb.util.waking import Waker

_FIRST_RETRY_S = 0.01
_LAST_RETRY_S = 1.0
_MONITORED = zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
_MONITORED |= zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH

_FRAMES_PER_TURN = 256  # so that no sender can keep the loop from its timers
_LINKS_PER_PEER = 4  # that one peer may dial in; any more replace its oldest
_LINGER_S = 1.0  # allowed on closing for what was sent to leave
_SPARE_FILES = 64  # file descriptors that are left for the rest of the program
_FILES_PER_DIAL = 8  # four on Linux; more on macOS, through a proxy, or while the last are closing
_RATIONED_ATTEMPT_S = 2.0  # how long an attempt may take while others wait for its files


_monitor_ids = itertools.count()


class Neighbour(Protocol):
    """A connection to the peer named `peer`: a `Link`, or one run's share of a link."""

    @property
    def peer(self) -> str: ...

    def __hash__(self) -> int: ...


class Link:
    """An open connection to the running peer named `peer`, over the socket `via`."""

    def __init__(
        self, peer: str, greeting: Greeting, via: Socket, route: bytes | None, message_bytes: int
    ) -> None:
        self.peer = peer
        self.greeting = greeting
        self.via = via
        self.route = route  # the listener's id for the connection, or None if this peer dialled
        self.joiner = sockets.FrameJoiner(message_bytes)


class LinkUp(NamedTuple):
    """The event that a link has opened."""

    link: Neighbour


class LinkDown(NamedTuple):
    """The event that a link has closed."""

    link: Neighbour


class MessageReceived(NamedTuple):
    """The event that a whole message has come over a link."""

    link: Neighbour
    message: bytes


LinkEvent = LinkUp | LinkDown | MessageReceived


class Transport(Protocol):
    """What carries one run's messages: `Links`, or that run's share of a standing node's links."""

    bytes_sent: int

    def wait(self, now: float, longest_s: float, *wakers: Waker) -> None: ...

    def turn(self, now: float) -> list[LinkEvent]: ...

    def send(self, link: Neighbour, message: bytes) -> None: ...

    def close(self) -> None: ...


class Dial:
    """Dials one peer until it answers. `failure` says why it has not, once that is known.

    Each attempt has its own socket. This class does the redialling and name look-up itself, since
    ZeroMQ never redials after some failures, tries one address only, and blocks while resolving.
    """

    def __init__(
        self,
        peer: Peer,
        proxy: Proxy | None,
        identity: Identity,
        context: Context,
        timeout_s: float,
    ) -> None:
        assert peer.address
        self.peer = peer
        self.proxy = proxy
        self.socket: Socket | None = None
        self.monitor: Socket | None = None
        self.failure: DialFailure | None = None
        self.due = 0.0  # when the next attempt starts, or the current one is given up
        self.began: float | None = None  # when the latest attempt started
        self._address = peer.address
        self._identity = identity
        self._context = context
        self._timeout_s = timeout_s
        self._addresses: list[Address] = []  # those of the peer's name that are still to try
        self._failures: list[DialFailure] = []
        self._finder: AddressFinder | None = None
        self._retry_s = _FIRST_RETRY_S
        self._connected = False  # whether TCP has connected and the handshake is under way
        self._answered = False

    @property
    def is_open(self) -> bool:
        """Whether this dial is using any file descriptors."""
        return bool(self.socket or self._finder)

    @property
    def timeout_failure(self) -> DialFailure:
        """The failure to report if the current attempt is given up now."""
        if self._finder:
            return self._finder.failure_if_abandoned
        return DialFailure.UNTRIED if self.began is None else DialFailure.SILENT

    def answered(self) -> None:
        """Note that the peer's greeting has come, so the attempt has succeeded."""
        self.failure = None
        self.due = float("inf")
        self._answered = True
        self._addresses = []
        self._failures = []
        self._retry_s = _FIRST_RETRY_S

    def retry_now(self) -> None:
        """Skip the delay before the next attempt, as when the peer has just dialled in."""
        if self.socket is None:
            self.due = 0.0
            self._retry_s = _FIRST_RETRY_S

    def frames(self, now: float, most: int) -> Iterator[memoryview]:
        """Yield up to `most` received frames. If the connection has ended, yield all and close."""
        ending = None
        while not ending and self.monitor and sockets.has_input(self.monitor):
            event = int.from_bytes(self.monitor.recv_multipart()[0][:2], sys.byteorder)
            if event == zmq.EVENT_CONNECTED:
                self._connected = True
                self.due = max(self.due, now + HANDSHAKE_S)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = False  # so a break from here on is not blamed on the key
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                ending = DialFailure.UNLISTED
            else:
                ending = DialFailure.STRANGER if self._connected else DialFailure.REFUSED
        while self.socket and (ending or most) and sockets.has_input(self.socket):
            most -= 1
            yield self.socket.recv(copy=False).buffer
        if ending:
            self._fail(ending, now)

    def check_timer(self, now: float, greeting: bytes) -> None:
        """Start a connection attempt if one is due, or give up one that has timed out."""
        if now < self.due:
            return
        if self.socket:
            self.give_up(now)
            return
        if not self._finder:
            self.began = now
        if self._addresses or self._find(now):
            self._connect(self._addresses.pop(0), now, greeting)

    def give_up(self, now: float) -> None:
        self._fail(self.timeout_failure, now)

    def _find(self, now: float) -> bool:
        """Start or continue finding addresses to connect to. Return whether there are any yet."""
        if not self.proxy and self._address.ip:
            self._addresses = [self._address]
            return True
        self._finder = self._finder or self._new_finder()
        result = self._finder.result
        if result is None:
            self.due = now + _FIRST_RETRY_S
        elif isinstance(result, DialFailure):
            self._fail(result, now)
        else:
            self._addresses = result
        return bool(self._addresses)

    def _new_finder(self) -> AddressFinder:
        if not self.proxy:
            return AddressFinder(self._address)
        from p2p_gnb.ring.transport.tunnel import Tunnel

        return Tunnel(self._address, self.proxy)

    def _connect(self, address: Address, now: float, greeting: bytes) -> None:
        self._connected = False
        self._answered = False
        self._finder = None
        self.due = now + CONNECT_S
        try:
            dealer = sockets.secured(self._context, zmq.DEALER, self._identity, self._timeout_s)
            self.socket = dealer
            self.monitor = dealer.get_monitor_socket(
                _MONITORED, f"inproc://dial-{next(_monitor_ids)}"
            )
            dealer.setsockopt(zmq.CURVE_SERVERKEY, link_key(self.peer.public_key))
            # In effect, never reconnect. With -1, which says so, ZeroMQ would discard whatever
            # came just before the other end hung up.
            dealer.setsockopt(zmq.RECONNECT_IVL, 3_600_000)
            dealer.setsockopt(zmq.IPV6, ":" in address.host)
            dealer.connect(f"tcp://{address}")
            dealer.send(greeting, zmq.NOBLOCK)
        except zmq.ZMQError:
            self._fail(DialFailure.REFUSED if self.monitor else DialFailure.UNTRIED, now)

    def _fail(self, failure: DialFailure, now: float) -> None:
        self.close()
        if not self._answered:
            self._failures.append(failure)
        self._answered = False
        self.due = now
        if not self._addresses:
            # Of a name's addresses, report the one that got furthest.
            self.failure = max(self._failures, key=list(DialFailure).index, default=None)
            self._failures = []
            self.due = now + self._retry_s
            self._retry_s = min(self._retry_s * 1.3, _LAST_RETRY_S)

    def close(self) -> None:
        if self._finder:
            self._finder.cancel()
        if self.socket:
            self.socket.disable_monitor()  # a monitor closed first would freeze the context
            if self.monitor:
                self.monitor.close(0)
            self.socket.close(0)
        self.socket = self.monitor = self._finder = None


class Links:
    """All of one peer's links, dialled and accepted. The owner calls `wait` and `turn` in a loop.

    If not `running`, as in `p2p-gnb check`, it only tests the connection to every peer. A message
    longer than `message_bytes` is dropped.
    """

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        port: socket.socket | None,
        proxy: Proxy | None,
        running: bool = True,
        message_bytes: int = sockets.MAX_MESSAGE_BYTES,
    ) -> None:
        self._message_bytes = message_bytes
        self.greeting = Greeting(PROTOCOL, section_digests(federation), running)
        self._greeting_frame = self.greeting.frame()
        self.answers: dict[str, Greeting] = {}  # from the peers dialled
        self.callers: dict[str, Greeting] = {}  # from the peers that dialled in
        self.dials: list[Dial] = []
        self.bytes_sent = 0
        self._is_closed = False
        self._identity = identity
        self._proxy = proxy
        self._timeout_s = federation.link_timeout_s
        self.peer = federation.peer_with(identity.public_key)
        self._order = federation.dial_order(self.peer)
        spare = _SPARE_FILES
        if port:  # Every peer may dial in.
            spare += len(federation.peers)
        allowed = system.allow_open_files(spare + _FILES_PER_DIAL * len(self._order))
        self._most_open = max(2, (allowed - spare) // _FILES_PER_DIAL)
        self._queued: list[Dial] = []  # the dials that must wait for file descriptors
        self._widen_s = patience_s(federation) / 4
        self._widen_at: float | None = None  # when to dial further along, if nobody answers
        self._context: Context = zmq.Context()
        self._listener = Listener(self._context, federation, identity, port) if port else None
        self._links: dict[bytes | Dial, Link] = {}
        self._events: list[LinkEvent] = []
        self._ready: list[Any] = []
        self._dial_more(1 if running else len(self._order))

    def wait(self, now: float, longest_s: float, *wakers: Waker) -> None:
        """Sleep until there is something for `turn` to do, or one of the `wakers` is readable."""
        watched: list[Any] = list(wakers)
        if self._listener:
            watched += [self._listener.authenticator, self._listener.router]
        for dial in self.dials:
            watched += [dial.socket, dial.monitor]
            if dial not in self._queued:
                longest_s = min(longest_s, dial.due - now)
        timeout_ms = 0 if self._events else max(0, math.ceil(longest_s * 1000))
        if present := [(item, POLLIN) for item in watched if item is not None]:
            self._ready = [item for item, _ in zmq.zmq_poll(present, timeout_ms)]
        else:  # with nothing to watch, that would return at once
            time.sleep(timeout_ms / 1000)

    def was_woken_by(self, waker: Waker) -> bool:
        """Return whether the last `wait` found this waker readable. Ask before `turn`."""
        return waker.fileno() in self._ready

    def turn(self, now: float) -> list[LinkEvent]:
        """Read what has arrived, start or end dials, and return the resulting events."""
        ready = self._ready
        self._ready = []
        if self._listener and self._listener.authenticator in ready:
            self._listener.admit()
        if self._listener and self._listener.router in ready:
            for route, peer, frame in self._listener.frames(_FRAMES_PER_TURN):
                self._take_frame(route, peer, self._listener.router, frame)
        if self._queued or len(self.dials) > self._most_open:
            self._ration_files(now)
        for dial in self.dials:
            if dial.socket in ready or dial.monitor in ready:
                for frame in dial.frames(now, _FRAMES_PER_TURN):
                    assert dial.socket
                    self._take_frame(dial, dial.peer.name, dial.socket, frame)
            if dial not in self._queued:
                dial.check_timer(now, self._greeting_frame)
            if dial in self._links and self._links[dial].via is not dial.socket:
                self._drop(dial)
        if self.greeting.running:
            self._choose_dials(now)
            self._raise_if_login_refused()
        events = self._events
        self._events = []
        return events

    def _raise_if_login_refused(self) -> None:
        """Stop at once if the proxy refuses the password and there is no other way to link."""
        if (
            self._proxy
            and self._proxy.accepts_login is False
            and not (self._listener or self._links)
        ):
            problem, hint = DialFailure.WRONG_PASSWORD.describe(self._order[0], self._proxy)
            raise InputError(problem, hint)

    def _ration_files(self, now: float) -> None:
        """When file descriptors are short, let the dials take turns, the longest waiting first."""
        idle = sorted((dial for dial in self.dials if not dial.is_open), key=lambda dial: dial.due)
        open_count = len(self.dials) - len(idle)
        self._queued = idle[max(0, self._most_open - open_count) :]
        if any(dial.due <= now for dial in self._queued):
            for dial in self.dials:
                if (
                    dial.is_open
                    and dial not in self._links
                    and now > (dial.began or 0) + _RATIONED_ATTEMPT_S
                ):
                    dial.give_up(now)

    def _take_frame(self, source: bytes | Dial, peer: str, via: Socket, frame: memoryview) -> None:
        """Handle one frame. Its `source` is a Dial, or the id of a connection that came in."""
        link = self._links.get(source)
        if link and link.peer != peer:  # a caller chooses its route, but cannot choose its key
            self._drop(source)
            link = None
        if frame[:1] == GREETING and not link:
            with suppress(records.Malformed):
                self._greeted(source, peer, via, records.decode_typed(Greeting, frame[1:]))
        elif frame[:1] == GOODBYE:
            if link and link.route:
                self._send_frame(link, GOODBYE)
            self._drop(source)
        elif link and (message := link.joiner.take(frame)) is not None:
            self._events.append(MessageReceived(link, message))

    def _greeted(self, source: bytes | Dial, peer: str, via: Socket, greeting: Greeting) -> None:
        route = source if isinstance(source, bytes) else None
        link = Link(peer, greeting, via, route, self._message_bytes)
        if isinstance(source, Dial):
            source.answered()
            self.answers[peer] = greeting
        else:
            self.callers[peer] = greeting
            self._send_frame(link, self._greeting_frame)
            for dial in self.dials:
                if dial.peer.name == peer:
                    dial.retry_now()
        if greeting.running and self.greeting.running:
            older = [
                key for key, other in self._links.items() if other.peer == peer and other.route
            ]
            for key in older[: 1 - _LINKS_PER_PEER]:
                self._drop(key)
            self._links[source] = link
            self._events.append(LinkUp(link))

    def _choose_dials(self, now: float) -> None:
        """Hang up on peers beyond the nearest that answers. While none does, dial twice as many."""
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
            self._events.append(LinkDown(link))

    def send(self, link: Neighbour, message: bytes) -> None:
        """Queue a message, or drop it if the queue is full. The protocol resends what is lost."""
        assert isinstance(link, Link)
        for frame in sockets.cut_into_frames(message):
            if not self._send_frame(link, frame):
                return

    def _send_frame(self, link: Link, frame: bytes) -> bool:
        try:
            if link.route:
                link.via.send(link.route, NO_WAIT_MORE)
            link.via.send(frame, NO_WAIT)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH and link.route:
                self._drop(link.route)
            return False
        self.bytes_sent += len(frame)
        return True

    def close(self) -> None:
        """Tell each linked peer goodbye, wait briefly for queued messages to go, and close."""
        if self._is_closed:
            return
        self._is_closed = True
        for link in list(self._links.values()):
            self._send_frame(link, GOODBYE)
        if self._listener:
            self._listener.close(int(_LINGER_S * 1000))
        self._listener = None
        self._events = []
        # A dialled socket would linger in full if the other end has gone, so await its reply.
        until = time.monotonic() + _LINGER_S
        for dial in self.dials:
            while dial in self._links and dial.socket and (now := time.monotonic()) < until:
                watched = [(item, POLLIN) for item in (dial.socket, dial.monitor) if item]
                zmq.zmq_poll(watched, int((until - now) * 1000) + 1)
                if GOODBYE in list(dial.frames(now, _FRAMES_PER_TURN)):
                    break
            dial.close()
        # `term` waits for every socket to close, which is for ever if Ctrl-C left one half made.
        ending = threading.Thread(target=self._context.term, daemon=True)
        ending.start()
        ending.join(2 * _LINGER_S)
