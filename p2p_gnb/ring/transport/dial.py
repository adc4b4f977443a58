"""Dialling one peer until it answers, and telling why it does not.

Each attempt has a socket of its own. After some failures ZeroMQ never redials, and it resolves a
name to one address only, on the thread that serves every link; so both are done here.
"""

import itertools
import sys
from collections.abc import Iterator

import zmq

from p2p_gnb.federation.keys import Identity, link_key
from p2p_gnb.federation.peers import Address, Peer
from p2p_gnb.ring.transport import sockets
from p2p_gnb.ring.transport.finder import Finder
from p2p_gnb.ring.transport.proxy import Proxy
from p2p_gnb.ring.transport.sockets import CONNECT_S, HANDSHAKE_S, Context, Socket
from p2p_gnb.ring.transport.troubles import Trouble

_FIRST_RETRY_S = 0.01
_LAST_RETRY_S = 1.0
_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
_EVENTS |= zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH

_monitor_ids = itertools.count()


class Dial:
    def __init__(
        self,
        peer: Peer,
        proxy: Proxy | None,
        identity: Identity,
        context: Context,
        timeout_s: float,
    ) -> None:
        assert peer.address
        self.peer, self.proxy = peer, proxy
        self.socket: Socket | None = None
        self.monitor: Socket | None = None
        self.trouble: Trouble | None = None
        self.due = 0.0  # when the next attempt starts, or the current one is given up
        self.began: float | None = None  # the latest attempt
        self._address, self._identity, self._context = peer.address, identity, context
        self._timeout_s = timeout_s
        self._places: list[Address] = []
        self._troubles: list[Trouble] = []
        self._finder: Finder | None = None
        self._retry_s = _FIRST_RETRY_S
        self._connected = self._answered = False

    @property
    def is_open(self) -> bool:
        """Whether it holds any of the process's files."""
        return bool(self.socket or self._finder)

    @property
    def silence(self) -> Trouble:
        """What it means that the latest attempt has not ended."""
        if self._finder:
            return self._finder.pending
        return Trouble.UNTRIED if self.began is None else Trouble.SILENT

    def answered(self) -> None:
        self._answered, self.trouble, self.due = True, None, float("inf")
        self._places, self._troubles, self._retry_s = [], [], _FIRST_RETRY_S

    def hurry(self) -> None:
        """The peer has just been heard from, so it is worth trying now."""
        if self.socket is None:
            self.due, self._retry_s = 0.0, _FIRST_RETRY_S

    def frames(self, now: float, most: int) -> Iterator[memoryview]:
        """Yield what has arrived, and only then act on news that the connection has ended."""
        ending = None
        while not ending and self.monitor and sockets.has_input(self.monitor):
            event = int.from_bytes(self.monitor.recv_multipart()[0][:2], sys.byteorder)
            if event == zmq.EVENT_CONNECTED:
                self._connected, self.due = True, max(self.due, now + HANDSHAKE_S)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = False  # so a break from here on is not blamed on the key
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                ending = Trouble.UNLISTED
            else:
                ending = Trouble.STRANGER if self._connected else Trouble.REFUSED
        while self.socket and (ending or most) and sockets.has_input(self.socket):
            most -= 1
            yield self.socket.recv(copy=False).buffer
        if ending:
            self._fail(ending, now)

    def tend(self, now: float, greeting: bytes) -> None:
        """Start an attempt, or give one up, if it is time to."""
        if now < self.due:
            return
        if self.socket:
            self.give_up(now)
            return
        if not self._finder:
            self.began = now
        if self._places or self._find(now):
            self._connect(self._places.pop(0), now, greeting)

    def give_up(self, now: float) -> None:
        self._fail(self.silence, now)

    def _find(self, now: float) -> bool:
        if not self.proxy and self._address.ip:
            self._places = [self._address]
            return True
        self._finder = self._finder or self._new_finder()
        if (found := self._finder.found) is None:
            self.due = now + _FIRST_RETRY_S
        elif isinstance(found, Trouble):
            self._fail(found, now)
        else:
            self._places = found
        return bool(self._places)

    def _new_finder(self) -> Finder:
        if not self.proxy:
            return Finder(self._address)
        from p2p_gnb.ring.transport.tunnel import Tunnel

        return Tunnel(self._address, self.proxy)

    def _connect(self, place: Address, now: float, greeting: bytes) -> None:
        self._connected, self._answered, self._finder = False, False, None
        self.due = now + CONNECT_S
        try:
            made = sockets.secured(self._context, zmq.DEALER, self._identity, self._timeout_s)
            self.socket = made
            self.monitor = made.get_monitor_socket(_EVENTS, f"inproc://dial-{next(_monitor_ids)}")
            made.setsockopt(zmq.CURVE_SERVERKEY, link_key(self.peer.public_key))
            # In effect never. With -1, ZeroMQ discards what came just before the other end hung up.
            made.setsockopt(zmq.RECONNECT_IVL, 3_600_000)
            made.setsockopt(zmq.IPV6, ":" in place.host)
            made.connect(f"tcp://{place}")
            made.send(greeting, zmq.NOBLOCK)
        except zmq.ZMQError:
            self._fail(Trouble.REFUSED if self.monitor else Trouble.UNTRIED, now)

    def _fail(self, trouble: Trouble, now: float) -> None:
        self.close()
        self._troubles += [] if self._answered else [trouble]
        self._answered, self.due = False, now
        if not self._places:
            # Of a name's addresses, report the one that got furthest.
            self.trouble = max(self._troubles, key=list(Trouble).index, default=None)
            self._troubles, self.due = [], now + self._retry_s
            self._retry_s = min(self._retry_s * 1.3, _LAST_RETRY_S)

    def close(self) -> None:
        if self._finder:
            self._finder.cancel()
        if self.socket:
            self.socket.disable_monitor()  # a monitor closed first would freeze the context
            for each in filter(None, (self.monitor, self.socket)):
                each.close(0)
        self.socket = self.monitor = self._finder = None
