"""A peer's own port, which admits the listed keys and no others."""

import socket
from collections.abc import Iterator

import zmq

from p2p_gnb import events
from p2p_gnb.events import Topic
from p2p_gnb.federation.keys import Identity, link_key
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.transport import sockets
from p2p_gnb.ring.transport.sockets import Context

_LOGGED = 10  # strangers, so that they cannot fill the disk


class Listener:
    def __init__(
        self, context: Context, federation: Federation, identity: Identity, port: socket.socket
    ) -> None:
        self._peers = federation.peers
        self._listed = {link_key(peer.public_key): i for i, peer in enumerate(federation.peers)}
        self._strangers: set[bytes] = set()
        # Bound first: a CURVE server without this handler admits every key.
        self.authenticator = context.socket(zmq.REP)
        self.authenticator.bind("inproc://zeromq.zap.01")
        self.router = sockets.secured(context, zmq.ROUTER, identity, federation.link_timeout_s)
        self.router.setsockopt(zmq.CURVE_SERVER, 1)
        self.router.setsockopt(zmq.ROUTER_MANDATORY, 1)
        port.setblocking(False)
        self.router.setsockopt(zmq.USE_FD, port.detach())
        self.router.bind("tcp://127.0.0.1:1")  # ZeroMQ adopts the open port and ignores this

    def admit(self) -> None:
        """Answer the handshakes that are waiting (ZAP, ZeroMQ RFC 27)."""
        while sockets.has_input(self.authenticator):
            version, request, _, origin, _, mechanism, *keys = self.authenticator.recv_multipart()
            place = self._listed.get(keys[0]) if mechanism == b"CURVE" and keys else None
            status, user = (b"400", b"") if place is None else (b"200", b"%d" % place)
            self.authenticator.send_multipart([version, request, status, b"", user, b""])
            if place is None and origin not in self._strangers and len(self._strangers) < _LOGGED:
                self._strangers.add(origin)
                host = origin.decode(errors="replace")
                events.warn(
                    Topic.RING, f"turned away a key that peers.yaml does not list, from {host}"
                )

    def frames(self, most: int) -> Iterator[tuple[bytes, str, memoryview]]:
        """Yield the connection, the authenticated peer's name and the frame."""
        while (most := most - 1) >= 0 and sockets.has_input(self.router):
            connection = self.router.recv()
            frame = last = self.router.recv(copy=False)
            while last.more:
                last = self.router.recv(copy=False)
            if last is frame:
                place = int(frame.get("User-Id"))
                yield connection, self._peers[place].name, frame.buffer

    def close(self, linger_ms: int) -> None:
        self.router.close(linger_ms)
        self.authenticator.close(0)
