"""Encrypted ZeroMQ sockets that admit only listed keys, and the frames that they carry.

A connection carries a greeting, and then messages cut into small frames. Small frames keep ZeroMQ's
pings flowing behind a large message. They also let the socket refuse any frame above a low limit,
which bounds the memory that a stranger can make it use.
"""

import errno
import socket
from collections.abc import Iterator
from typing import NamedTuple

import zmq

from p2p_gnb.config.keys import Identity, link_key
from p2p_gnb.config.peers import Address, Federation
from p2p_gnb.errors import InputError
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.records import PIECE_BYTES, Digest
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.sodium import Buffer

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

CONNECT_S = 5  # allowed for a TCP connection
HANDSHAKE_S = 20  # allowed after that for the handshake
FRAME_BYTES = 64 << 10

# These are plain integers, since arithmetic on pyzmq's flags is slow enough to show in a profile.
POLLIN = int(zmq.POLLIN)
NO_WAIT = int(zmq.NOBLOCK)
NO_WAIT_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)

# The first byte of a frame gives its type.
GREETING = b"G"
GOODBYE = b"B"
_WHOLE = b"W"
_FIRST = b"F"
_MIDDLE = b"M"
_LAST = b"L"

# The section in the greeting of a peer that runs `serve`, and so carries more than one run.
SERVING = "serve"

MAX_MESSAGE_BYTES = 2 * PIECE_BYTES
_QUEUE_FRAMES = (128 << 20) // FRAME_BYTES  # A relay queues many members' laps for the last one.
_PINGS = 8  # within a link's timeout
_MAX_STRANGERS_LOGGED = 10  # so that they cannot fill the disk


def secured(context: Context, kind: int, identity: Identity, timeout_s: float) -> Socket:
    """Return a new socket that encrypts with this peer's key, by CurveZMQ.

    Its connections drop once the other end has been silent for `timeout_s`.
    """
    new_socket = context.socket(kind)
    new_socket.setsockopt(zmq.CURVE_SECRETKEY, identity.link_secret())
    new_socket.setsockopt(zmq.CURVE_PUBLICKEY, link_key(identity.public_key))
    for option, value in (
        (zmq.LINGER, 0),
        (zmq.MAXMSGSIZE, FRAME_BYTES + 1024),
        (zmq.SNDHWM, _QUEUE_FRAMES),
        (zmq.RCVHWM, _QUEUE_FRAMES),
        (zmq.HANDSHAKE_IVL, HANDSHAKE_S * 1000),
        (zmq.HEARTBEAT_IVL, int(timeout_s * 1000 / _PINGS)),
        (zmq.HEARTBEAT_TIMEOUT, int(timeout_s * 1000)),
    ):
        new_socket.setsockopt(option, value)
    return new_socket


def has_input(source: Socket) -> bool:
    return bool(zmq.zmq_poll([(source, POLLIN)], 0))  # quicker than reading its EVENTS


def listen(own: Address, bind: Address | None = None) -> socket.socket:
    """Open the port of this peer's `own` address, and return the listening socket.

    It binds to `bind` if given, to loopback if `own` is loopback, and otherwise to all interfaces.
    """
    where = bind or (own if own.is_loopback else None)
    try:
        if where is None:
            is_dual_stack = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
            return socket.create_server(("", own.port), family=family, dualstack_ipv6=is_dual_stack)
        entries = socket.getaddrinfo(*where.to_resolve, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(entries, key=lambda entry: entry[0])  # IPv4 first
        return socket.create_server(address, family=family)
    except OSError as error:
        place = where or f"port {own.port}"
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"cannot listen on {place}: the port is in use",
                "stop the `p2p-gnb node` or `p2p-gnb check` that is using it, "
                "or list another port in peers.yaml",
            ) from None
        raise InputError(
            f"cannot listen on {place}: {(error.strerror or str(error)).partition(' (')[0]}",
            "give --bind an address of this machine; or list another port in peers.yaml, since "
            "some, such as those below 1024, need a privilege",
        ) from None


class Listener:
    """The socket on this peer's own port, which admits the keys in peers.yaml and no others."""

    def __init__(
        self, context: Context, federation: Federation, identity: Identity, port: socket.socket
    ) -> None:
        self._peers = federation.peers
        self._listed = {link_key(peer.public_key): i for i, peer in enumerate(federation.peers)}
        self._strangers: set[bytes] = set()
        # Bound first: a CURVE server without this handler admits every key.
        self.authenticator = context.socket(zmq.REP)
        self.authenticator.bind("inproc://zeromq.zap.01")
        self.router = secured(context, zmq.ROUTER, identity, federation.link_timeout_s)
        self.router.setsockopt(zmq.CURVE_SERVER, 1)
        self.router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        port.setblocking(False)
        self.router.setsockopt(zmq.USE_FD, port.detach())
        self.router.bind("tcp://127.0.0.1:1")  # ZeroMQ adopts the open port and ignores this

    def admit(self) -> None:
        """Accept or refuse each waiting handshake by its key (ZAP, ZeroMQ RFC 27)."""
        while has_input(self.authenticator):
            version, request, _, origin, _, mechanism, *keys = self.authenticator.recv_multipart()
            index = self._listed.get(keys[0]) if mechanism == b"CURVE" and keys else None
            # ZeroMQ attaches the user id, here the peer's index, to each frame from that peer.
            status, user = (b"400", b"") if index is None else (b"200", b"%d" % index)
            self.authenticator.send_multipart([version, request, status, b"", user, b""])
            if (
                index is None
                and origin not in self._strangers
                and len(self._strangers) < _MAX_STRANGERS_LOGGED
            ):
                self._strangers.add(origin)
                host = origin.decode(errors="replace")
                events.warn(
                    Topic.RING, f"refused a connection from {host}: its key is not in peers.yaml"
                )

    def frames(self, most: int) -> Iterator[tuple[bytes, str, memoryview]]:
        """Yield up to `most` frames that have come, as (connection id, sender's name, frame)."""
        for _ in range(most):
            if not has_input(self.router):
                return
            connection = self.router.recv()
            frame = last = self.router.recv(copy=False)
            while last.more:
                last = self.router.recv(copy=False)
            if last is frame:  # No peer sends a message of several parts, so one is dropped.
                index = int(frame.get("User-Id"))
                yield connection, self._peers[index].name, frame.buffer

    def close(self, linger_ms: int) -> None:
        self.router.close(linger_ms)
        self.authenticator.close(0)


class Greeting(NamedTuple):
    """The first frame on a connection: the sender's protocol version and peers.yaml hashes.

    `running` is False if the sender is only testing the network, with `p2p-gnb check`.
    """

    protocol: int
    sections: tuple[Digest, ...]
    running: bool

    @property
    def is_serving(self) -> bool:
        """Whether the sender runs `p2p-gnb serve`, and not one run."""
        return any(section.name == SERVING for section in self.sections)

    def frame(self) -> bytes:
        return GREETING + records.encode(self)


def cut_into_frames(message: bytes) -> Iterator[bytes]:
    if len(message) <= FRAME_BYTES:
        yield _WHOLE + message
        return
    for at in range(0, len(message), FRAME_BYTES):
        if at == 0:
            mark = _FIRST
        elif at + FRAME_BYTES < len(message):
            mark = _MIDDLE
        else:
            mark = _LAST
        yield mark + memoryview(message)[at : at + FRAME_BYTES]


class FrameJoiner:
    """Reassembles messages from frames. It drops a message that is cut off or too long."""

    def __init__(self, most_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._most_frames = most_bytes // FRAME_BYTES
        self._pending: list[Buffer] = []

    def take(self, frame: Buffer) -> bytes | None:
        """Take in the next frame, and return the message if this completes one."""
        mark, data = frame[:1], frame[1:]
        pending = self._pending
        self._pending = []
        if mark == _WHOLE:
            return bytes(data)
        if mark == _FIRST:
            self._pending = [data]
        elif 0 < len(pending) < self._most_frames:
            pending.append(data)
            if mark == _LAST:
                return b"".join(pending)
            self._pending = pending
        return None
