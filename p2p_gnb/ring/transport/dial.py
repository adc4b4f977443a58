"""Dialling one peer until it answers, and telling why it does not.

Each attempt has a socket of its own. After some failures ZeroMQ never redials, and it resolves a
name to one address only, on the thread that serves every link; so both are done here.
"""

import enum
import ipaddress
import itertools
import socket
import sys
import threading
from collections.abc import Iterator

import zmq

from p2p_gnb.federation.keys import Identity, link_key
from p2p_gnb.federation.peers import Address, Peer
from p2p_gnb.ring.transport import sockets
from p2p_gnb.ring.transport.sockets import HANDSHAKE_S, Context, Socket

_FIRST_RETRY_S = 0.01
_LAST_RETRY_S = 1.0
_CONNECT_S = 5.0

_monitor_ids = itertools.count()


class Trouble(enum.Enum):
    """Why the last attempt failed: what was seen, and what to do."""

    UNRESOLVED = (
        "the name of {name} ({address}) does not resolve",
        "check its spelling in peers.yaml, or use the IP address",
    )
    REFUSED = (
        "nothing is listening at {address} for {name}",
        "ask {name} to start its node or `check --network`, and to confirm the address",
    )
    SILENT = (
        "there is no answer from {name} at {address}",
        "a firewall may be dropping it: allow TCP port {port} out from here and in at {name}",
    )
    STRANGER = (
        "what answers at {address} does not hold the key listed for {name}",
        "compare the address and public_key in peers.yaml with what {name} has",
    )
    UNLISTED = (
        "{name} does not admit this site's key",
        "send {name} the peers.yaml that lists it",
    )

    def about(self, peer: Peer) -> tuple[str, str]:
        port = peer.address.port if peer.address else 0
        seen, cure = (t.format(name=peer.name, address=peer.address, port=port) for t in self.value)
        return seen, cure


class Dial:
    def __init__(self, peer: Peer, address: Address, identity: Identity, context: Context) -> None:
        self.peer = peer
        self.socket: Socket | None = None
        self.monitor: Socket | None = None
        self.trouble: Trouble | None = None
        self.due = 0.0  # when the next attempt starts, or the current one is given up
        self._address, self._identity, self._context = address, identity, context
        self._hosts: list[str] = []
        self._troubles: list[Trouble] = []
        self._lookup: threading.Thread | None = None
        self._retry_s = _FIRST_RETRY_S
        self._connected = self._answered = False

    def answered(self) -> None:
        self._answered, self.trouble, self.due = True, None, float("inf")
        self._hosts, self._troubles, self._retry_s = [], [], _FIRST_RETRY_S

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
            self._fail(Trouble.SILENT, now)
        elif self._hosts or self._resolve(now):
            self._connect(self._hosts.pop(0), now, greeting)

    def _resolve(self, now: float) -> bool:
        try:
            self._hosts = [str(ipaddress.ip_address(self._address.host))]
            return True
        except ValueError:
            pass
        if self._lookup is None:
            self._lookup = threading.Thread(target=self._look_up, daemon=True)
            self._lookup.start()
        if self._lookup.is_alive() or self._hosts:
            self.due = now + _FIRST_RETRY_S
        else:
            self._fail(Trouble.UNRESOLVED, now)
        return False

    def _look_up(self) -> None:
        try:
            found = socket.getaddrinfo(*self._address.to_resolve, type=socket.SOCK_STREAM)
        except OSError:
            return
        self._hosts = list(dict.fromkeys(str(entry[4][0]) for entry in sorted(found)))

    def _connect(self, host: str, now: float, greeting: bytes) -> None:
        self.socket = sockets.secured(self._context, zmq.DEALER, self._identity)
        self.socket.setsockopt(zmq.CURVE_SERVERKEY, link_key(self.peer.public_key))
        # In effect never. With -1, ZeroMQ discards what arrived just before the other end hung up.
        self.socket.setsockopt(zmq.RECONNECT_IVL, 3_600_000)
        self.socket.setsockopt(zmq.IPV6, ":" in host)
        events = zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
        events |= zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        self.monitor = self.socket.get_monitor_socket(events, f"inproc://dial-{next(_monitor_ids)}")
        self._connected, self._answered, self._lookup = False, False, None
        self.due = now + _CONNECT_S
        try:
            self.socket.connect(f"tcp://{Address(host, self._address.port)}")
            self.socket.send(greeting, zmq.NOBLOCK)
        except zmq.ZMQError:
            self._fail(Trouble.REFUSED, now)

    def _fail(self, trouble: Trouble, now: float) -> None:
        self.close()
        self._troubles += [] if self._answered else [trouble]
        self._answered, self._lookup, self.due = False, None, now
        if not self._hosts:
            # Of a name's addresses, report the one that got furthest.
            self.trouble = max(self._troubles, key=list(Trouble).index, default=None)
            self._troubles, self.due = [], now + self._retry_s
            self._retry_s = min(self._retry_s * 1.3, _LAST_RETRY_S)

    def close(self) -> None:
        if self.socket and self.monitor:
            self.socket.disable_monitor()  # a monitor closed first would freeze the context
            self.monitor.close(0)
            self.socket.close()
        self.socket = self.monitor = None
