"""The records that this peer signs, with its run secret and its hello number.

Whatever is signed here is queued for the journal first, and the driver writes before it sends.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.gossip import Gossip
from p2p_gnb.ring.protocol.masks import RunSecret
from p2p_gnb.ring.protocol.records import PROTOCOL, Body, Digest, Hello, Record

Entropy = Callable[[int], bytes]


class Begin(NamedTuple):
    """Start the journal afresh. Without a secret it keeps only the last hello number."""

    number: int
    secret: bytes = b""
    inputs: bytes = b""


class Note(NamedTuple):
    """Append a record to the journal: one signed here, or one `accepted` as part of the run."""

    raw: bytes
    accepted: bool


def sections_of(federation: Federation) -> tuple[Digest, ...]:
    return tuple(Digest(*section) for section in federation.section_digests().items())


def patience_s(federation: Federation) -> float:
    """Long enough for a record to go round a busy ring, and short beside the timeout."""
    return min(federation.timeout_s / 12, 2 + len(federation.peers) / 8)


class Signer:
    number: int
    secret: RunSecret

    def __init__(self, federation: Federation, identity: Identity, entropy: Entropy) -> None:
        self.federation = federation
        self.entropy = entropy
        self.name = federation.peer_with(identity.public_key).name
        self.sections = sections_of(federation)
        self.patience_s = patience_s(federation)
        self.gossip = Gossip(federation, self.name, self.patience_s)
        self.writes: list[Begin | Note] = []
        self._identity = identity
        self._sequence = 0

    def begin(self, last_number: int, inputs: bytes, now: float) -> None:
        """Draw a new run secret. The clock keeps numbers rising even if the journal is lost."""
        begin = Begin(max(last_number + 1, int(now * 1000)), self.entropy(32), inputs)
        self.writes.append(begin)
        self.resume(begin, [])

    def resume(self, begin: Begin, noted: Sequence[Record[Body]]) -> None:
        self.number, self.secret = begin.number, RunSecret(begin.secret)
        self._sequence = max([r.sequence for r in noted if r.author == self.name], default=0)
        for record in noted:
            self.gossip.publish(record)
        self.greet()

    def greet(self) -> None:
        """Say hello. Saying it again under the same number shows that this peer is back."""
        self.say(Hello(PROTOCOL, self.sections, self.secret.run_key))

    def say(self, body: Body) -> Record[Body]:
        self._sequence += 1
        record = records.sign(self._identity, self.name, self.number, self._sequence, body)
        self.writes.append(Note(record.raw, accepted=False))
        self.gossip.publish(record)
        return record

    def meets_other_file(self) -> bool:
        """Whether a peer of this protocol has said hello with another peers.yaml."""
        hellos = (record.body for record in self.gossip.held(Hello).values())
        return any(h.protocol == PROTOCOL and h.sections != self.sections for h in hellos)

    def accept(self, record: Record[Body]) -> None:
        self.writes.append(Note(record.raw, accepted=True))
