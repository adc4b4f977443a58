"""ZeroMQ sockets with the options that every link needs."""

import errno
import socket

import zmq

from p2p_gnb.errors import InputError
from p2p_gnb.federation.keys import Identity, link_key
from p2p_gnb.federation.peers import Address
from p2p_gnb.ring.transport.frames import FRAME_BYTES

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

# As plain integers: arithmetic on pyzmq's flags is slow enough to show in a profile.
POLLIN, AT_ONCE, MORE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
CONNECT_S, HANDSHAKE_S = 5, 20
_PINGS = 8  # within a link's timeout
_QUEUE_FRAMES = (128 << 20) // FRAME_BYTES  # a relay queues many members' laps for the last


def secured(context: Context, kind: int, identity: Identity, timeout_s: float) -> Socket:
    """Return a socket whose connections drop once the other end has been silent for `timeout_s`."""
    made = context.socket(kind)
    made.setsockopt(zmq.CURVE_SECRETKEY, identity.link_secret())
    made.setsockopt(zmq.CURVE_PUBLICKEY, link_key(identity.public_key))
    for option, value in (
        (zmq.LINGER, 0),
        (zmq.MAXMSGSIZE, FRAME_BYTES + 1024),
        (zmq.SNDHWM, _QUEUE_FRAMES),
        (zmq.RCVHWM, _QUEUE_FRAMES),
        (zmq.HANDSHAKE_IVL, HANDSHAKE_S * 1000),
        (zmq.HEARTBEAT_IVL, int(timeout_s * 1000 / _PINGS)),
        (zmq.HEARTBEAT_TIMEOUT, int(timeout_s * 1000)),
    ):
        made.setsockopt(option, value)
    return made


def has_input(source: Socket) -> bool:
    return bool(zmq.zmq_poll([(source, POLLIN)], 0))  # quicker than reading its EVENTS


def listen(own: Address, bind: Address | None = None) -> socket.socket:
    """Open this peer's port: where `bind` says, on loopback if `own` is, or else everywhere."""
    where = bind or (own if own.is_loopback else None)
    try:
        if where is None:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(("", own.port), family=family, dualstack_ipv6=both)
        found = socket.getaddrinfo(*where.to_resolve, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        return socket.create_server(address, family=family)
    except OSError as error:
        place = where or f"port {own.port}"
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"cannot listen on {place}: the port is in use",
                "stop the node or check that is already running, or list another port",
            ) from None
        raise InputError(
            f"cannot listen on {place}: {(error.strerror or str(error)).partition(' (')[0]}",
            "give --bind an address of this machine; or list another port, since some, "
            "such as those below 1024, need a privilege",
        ) from None
