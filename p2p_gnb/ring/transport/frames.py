"""What one connection carries: a greeting, then messages cut into small frames.

Small frames keep heartbeats flowing behind a large message, and let the socket refuse any frame
past a low limit, which is all that a stranger can make it hold.
"""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.ring.protocol import codec
from p2p_gnb.ring.protocol.records import PIECE_BYTES, Digest
from p2p_gnb.sodium import Buffer

FRAME_BYTES = 64 << 10
_MAX_FRAMES = 2 * PIECE_BYTES // FRAME_BYTES  # of one message

GREETING, GOODBYE = b"G", b"B"
_WHOLE, _FIRST, _MIDDLE, _LAST = b"W", b"F", b"M", b"L"


class Greeting(NamedTuple):
    """Opens a connection, from each end. A peer that is only checking is not `running`."""

    protocol: int
    sections: tuple[Digest, ...]
    running: bool

    def frame(self) -> bytes:
        return GREETING + codec.encode(self)


def cut(message: bytes) -> Iterator[bytes]:
    if len(message) <= FRAME_BYTES:
        yield _WHOLE + message
        return
    for at in range(0, len(message), FRAME_BYTES):
        mark = _FIRST if at == 0 else _LAST if at + FRAME_BYTES >= len(message) else _MIDDLE
        yield mark + memoryview(message)[at : at + FRAME_BYTES]


class Joiner:
    """Puts frames together again. A message that was cut off, or is too long, is dropped."""

    def __init__(self) -> None:
        self._pending: list[Buffer] = []

    def take(self, frame: Buffer) -> bytes | None:
        mark, data = frame[:1], frame[1:]
        pending, self._pending = self._pending, []
        if mark == _WHOLE:
            return bytes(data)
        if mark == _FIRST:
            self._pending = [data]
        elif 0 < len(pending) < _MAX_FRAMES:
            pending.append(data)
            if mark == _LAST:
                return b"".join(pending)
            self._pending = pending
        return None
