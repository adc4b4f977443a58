"""Vectors as one big integer, and the pairwise masks that hide them.

Each pair of members shares a key. For each sum, the earlier of the two adds a stream drawn from
it and the later subtracts the same, so the masks cancel in the total and nowhere before it.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from nacl import bindings
from nacl.exceptions import CryptoError

from p2p_gnb.errors import FederationError, InputError
from p2p_gnb.ring.protocol.records import MAX_VECTOR_BYTES
from p2p_gnb.sodium import derive, stream

_HEADROOM_BITS = 9  # a sign, and the carries of 256 members
_WORD_BYTES = 8


class Segment(NamedTuple):
    """Signed integers that each take `width` bytes of a vector."""

    values: Sequence[int]
    width: int

    @property
    def bias(self) -> int:
        """Added to each value so that none is negative, and no carry crosses into the next."""
        return 1 << (8 * self.width - _HEADROOM_BITS)


def pack(segments: Sequence[Segment]) -> bytes:
    size = sum(len(segment.values) * segment.width for segment in segments)
    if size > MAX_VECTOR_BYTES:
        raise InputError(
            f"a sum would take {size >> 20} MiB, and the limit is {MAX_VECTOR_BYTES >> 20}",
            "use fewer classes, features or folds",
        )
    parts = []
    for segment in segments:
        (values, width), bias = segment, segment.bias
        if values and not -bias <= min(values) <= max(values) < bias:
            raise InputError("a statistic is too large for the sum", "rescale the largest columns")
        parts.append(_to_bytes([value + bias for value in values], width))
    return b"".join(parts)


def unpack(total: bytes, like: Sequence[Segment], members: int) -> list[list[int]]:
    """Split the sum of `members` packed vectors into the shape of `like`."""
    sums, start = [], 0
    for segment in like:
        width, offset = segment.width, members * segment.bias
        end = start + len(segment.values) * width
        data = total[start:end].ljust(end - start, b"\0")
        sums.append([value - offset for value in _from_bytes(data, width)])
        start = end
    return sums


def _to_bytes(values: Sequence[int], width: int) -> bytes:
    """Most values are counts, which fit a machine word and so are converted all at once."""
    if width > _WORD_BYTES:
        return b"".join([value.to_bytes(width, "little") for value in values])
    words, data = struct.pack(f"<{len(values)}Q", *values), bytearray(len(values) * width)
    for place in range(width):
        data[place::width] = words[place::_WORD_BYTES]
    return bytes(data)


def _from_bytes(data: bytes, width: int) -> Sequence[int]:
    if width > _WORD_BYTES:
        read = int.from_bytes
        return [read(data[i : i + width], "little") for i in range(0, len(data), width)]
    count = len(data) // width
    words = bytearray(count * _WORD_BYTES)
    for place in range(width):
        words[place::_WORD_BYTES] = data[place::width]
    return struct.unpack(f"<{count}Q", words)


class RunSecret:
    """The secret drawn at a hello, and the keys it shares with other members' run keys."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._shared: dict[bytes, bytes] = {}
        self.run_key = bindings.crypto_scalarmult_base(secret)

    def shared_with(self, run_key: bytes) -> bytes:
        if run_key not in self._shared:
            try:
                if len(run_key) != len(self.run_key):  # libsodium would read past a short one
                    raise CryptoError
                self._shared[run_key] = bindings.crypto_box_beforenm(run_key, self._secret)
            except CryptoError:
                raise FederationError(
                    "a peer's run key is unusable", "install one release at every site"
                ) from None
        return self._shared[run_key]


def masked(vector: bytes, shared_keys: Sequence[bytes], position: int, context: bytes) -> int:
    """Add to the vector of the member at `position` one mask for each other member."""
    value = int.from_bytes(vector, "little")
    for other, key in enumerate(shared_keys):
        if other != position:
            mask = int.from_bytes(stream(derive("mask", key, context), len(vector)), "little")
            value = value + mask if position < other else value - mask
    return value


def add(running: bytes, value: int) -> bytes:
    """Add with carries, modulo the vector's size."""
    total = (int.from_bytes(running, "little") + value) & ((1 << 8 * len(running)) - 1)
    return total.to_bytes(len(running), "little")
