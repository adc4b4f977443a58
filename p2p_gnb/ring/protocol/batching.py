"""Holding back, for a moment, the records that every peer says at once.

Pushed one by one, n hellos cost a ring n squared messages. Instead they gather in one lap: a peer
passes them on once it has those of all before it, and the last floods the whole set. This only
saves work. If a peer is absent the moment passes, and gossip goes on as usual.
"""

from collections.abc import Mapping

from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.protocol.records import Confirmation, Finish, Hello

_FROM_PEERS = 9  # a smaller ring gains nothing


def moment_s(federation: Federation, patience_s: float) -> float:
    plain = all(peer.address and not peer.relay for peer in federation.peers)
    return patience_s / 2 if plain and len(federation.peers) >= _FROM_PEERS else 0


class Batching:
    def __init__(self, federation: Federation, me: str, patience_s: float) -> None:
        names = [peer.name for peer in federation.peers]
        self._me, self._size, self._position = me, len(names), names.index(me)
        self._next = names[(self._position + 1) % len(names)]
        self._moment_s = moment_s(federation, patience_s)
        self._until: dict[type, float] = {}

    def held_back(
        self, held: Mapping[type, Mapping[str, object]], peer: str, now: float
    ) -> set[type]:
        """Return the kinds of record not to send to `peer` yet."""
        kinds: set[type] = set()
        for kind in (Hello, Confirmation, Finish) if self._moment_s else ():
            if self._me in held[kind] and now < self._until.setdefault(kind, now + self._moment_s):
                enough = self._position + 1 if peer == self._next else self._size
                kinds |= {kind} if len(held[kind]) < enough else set()
        return kinds
