"""Records: everything a peer says, signed with its identity key.

    author (32) | kind (1) | hello number (8) | sequence (4) | msgpack body | signature (64)

Author and kind are the record's *slot*; number and sequence are its *stamp*. A slot holds only
its highest stamp, which bounds what any peer stores.
"""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from p2p_gnb.federation.keys import Identity, is_signed
from p2p_gnb.ring.protocol import codec
from p2p_gnb.ring.protocol.codec import Malformed
from p2p_gnb.sodium import derive

PROTOCOL = 2
SLOT_BYTES = 33
HEADER_BYTES = 45
SIGNATURE_BYTES = 64
MAX_VECTOR_BYTES = 64 << 20
MAX_SMALL_RECORD_BYTES = 64 << 10
MAX_NUMBER = 2**62

Rank = tuple[int, int]


class Digest(NamedTuple):
    name: str
    value: bytes


class Hello(NamedTuple):
    """I am here for a run. Every protocol version keeps this form, so a mismatch can be named."""

    protocol: int
    sections: tuple[Digest, ...]
    run_key: bytes


class Seat(NamedTuple):
    """A member's hello as a proposal lists it, with the totals' key sealed to that member."""

    member: bytes
    number: int
    run_key: bytes
    sealed_key: bytes


class Proposal(NamedTuple):
    """These members, in ring order, should run. The record's digest is the run's id."""

    number: int
    seats: tuple[Seat, ...]


class Confirmation(NamedTuple):
    """I am alive and accept that proposal, whose number and proposer's position these are."""

    run: bytes
    number: int
    position: int


class Lap(NamedTuple):
    """The running total of the run's `step`-th sum after the member at `position`."""

    run: bytes
    step: int
    position: int
    to: bytes
    sealed: bytes


class Total(NamedTuple):
    run: bytes
    step: int
    sealed: bytes


class Passed(NamedTuple):
    """I have added to that sum. Said only when it is slow, so that all can name who is awaited."""

    run: bytes
    step: int


class Finish(NamedTuple):
    """I wrote result files with these digests. These records are the receipt."""

    run: bytes
    members: bytes
    files: tuple[Digest, ...]


class Stop(NamedTuple):
    """I have left, with this exit status. `run` is empty if I had no part in one."""

    run: bytes
    status: int
    reason: str


Body = Hello | Proposal | Confirmation | Lap | Total | Passed | Finish | Stop
KINDS: tuple[type[Body], ...] = (Hello, Proposal, Confirmation, Lap, Total, Passed, Finish, Stop)
B = TypeVar("B", bound=Body, covariant=True)


class Record(NamedTuple, Generic[B]):
    author: str
    number: int
    body: B
    digest: bytes
    raw: bytes

    @property
    def slot(self) -> bytes:
        return self.raw[:SLOT_BYTES]

    @property
    def stamp(self) -> bytes:
        return self.raw[SLOT_BYTES:HEADER_BYTES]

    @property
    def sequence(self) -> int:
        return int.from_bytes(self.stamp[8:])


def sign(identity: Identity, name: str, number: int, sequence: int, body: Body) -> Record[Body]:
    header = identity.public_key + bytes([KINDS.index(type(body))])
    signed = header + number.to_bytes(8) + sequence.to_bytes(4) + codec.encode(body)
    digest = derive("record", signed)
    return Record(name, number, body, digest, signed + identity.sign(digest))


def decode(raw: bytes, names: Mapping[bytes, str]) -> Record[Body]:
    """Check a record's author (one of `names`, by public key), size, signature and form."""
    key = raw[:32]
    if len(raw) <= HEADER_BYTES + SIGNATURE_BYTES or raw[32] >= len(KINDS):
        raise Malformed("not a record")
    if key not in names:
        raise Malformed("its author is not listed")
    kind, number = KINDS[raw[32]], int.from_bytes(raw[SLOT_BYTES : SLOT_BYTES + 8])
    if len(raw) > MAX_SMALL_RECORD_BYTES + (MAX_VECTOR_BYTES if kind in (Lap, Total) else 0):
        raise Malformed("too large")
    if number > MAX_NUMBER:
        raise Malformed("its number is out of range")
    signed = raw[:-SIGNATURE_BYTES]
    digest = derive("record", signed)
    if not is_signed(key, digest, raw[-SIGNATURE_BYTES:]):
        raise Malformed("its signature is wrong")
    body = codec.decode(kind, memoryview(signed)[HEADER_BYTES:])
    return Record(names[key], number, body, digest, raw)


def members_digest(members: Mapping[str, bytes]) -> bytes:
    """Digest a roster's names and keys, so that a receipt cannot drop or rename a member."""
    return derive("members", *(x for name, key in members.items() for x in (name.encode(), key)))


def differences(mine: tuple[Digest, ...], protocol: int, theirs: tuple[Digest, ...]) -> str:
    """Say how another peer's release or `peers.yaml` differs from ours; empty if it does not."""
    if protocol != PROTOCOL:
        return f"speaks protocol {protocol}, not {PROTOCOL}: install one release at every site"
    if theirs == mine:
        return ""
    sections = [section.name for section in mine if section not in theirs] or ["an unknown one"]
    plural = "s" if len(sections) > 1 else ""
    return f"has a peers.yaml that differs in section{plural}: {', '.join(sections)}"
