"""The pairwise masks that hide a member's vector.

Each pair of members shares a key. For each sum, the earlier of the two adds a stream drawn from
it and the later subtracts the same, so the masks cancel in the total and nowhere before it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from nacl import bindings
from nacl.exceptions import CryptoError

from p2p_gnb.batch import Words
from p2p_gnb.errors import FederationError
from p2p_gnb.ring.protocol import vectors
from p2p_gnb.ring.protocol.vectors import Piece
from p2p_gnb.sodium import derive, fill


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


def apply(piece: Piece, shared_keys: Sequence[bytes], position: int, context: bytes) -> None:
    """Give a piece of the member at `position` one mask for each other member, in place."""
    words, mask = piece.words, np.empty_like(piece.words)

    def streams(keys: Sequence[bytes]) -> Iterator[Words]:
        for key in keys:
            fill(mask.data, derive("mask", key, context))
            yield mask

    if earlier := shared_keys[:position]:  # x - y is ~(~x + y)
        np.invert(words, words)
        vectors.add(piece, streams(earlier))
        np.invert(words, words)
    vectors.add(piece, streams(shared_keys[position + 1 :]))
