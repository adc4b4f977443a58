"""Records: the signed statements that peers exchange, and their encoding.

    author (32) | kind (1) | hello number (8) | sequence (4) | msgpack body | signature (64)

The author and the kind are the record's *slot*. The hello number, which rises each time the author
draws a new run secret, and the sequence are its *stamp*. A peer keeps only the record with the
highest stamp in each slot, which bounds what it stores.

A Lap or a Total has a *payload* before its body, as length (3) | bytes, so that a large vector can
be used without being copied.

Nothing that arrives is trusted: decoding checks sizes and types, and raises only `Malformed`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from operator import call
from typing import Any, Generic, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import msgpack

from p2p_gnb.config.keys import Identity, is_signed
from p2p_gnb.util.sodium import Buffer, derive, derive_joined

PROTOCOL = 3
SLOT_BYTES = 33
HEADER_BYTES = 45  # the slot and the stamp
SIGNATURE_BYTES = 64
PIECE_BYTES = 2 << 20  # The last member may have to hold a piece of a vector from every other.
MAX_NUMBER = 2**62  # of a hello or a proposal

_PAYLOAD_AT = 48  # a multiple of 8, which aligns the payload's words
_MAX_SMALL_RECORD_BYTES = 64 << 10
_FINISH_SPARE_BYTES = 1024  # for a Finish's other fields, and for files such as settings.json
_MAX_ITEMS = 4096  # in one msgpack array; this also stops nested headers from reserving memory

T = TypeVar("T")
Rank = tuple[int, int]  # of a proposal; the highest wins


class Malformed(ValueError):
    """Raised for bytes that do not decode or verify. They are dropped, whoever sent them."""


class Digest(NamedTuple):
    """The name and the hash of a section of peers.yaml, or of a result file."""

    name: str
    value: bytes


class Hello(NamedTuple):
    """A peer's announcement that it is ready for a run, with a new public key for that run.

    Every version of the protocol keeps this form, so that a mismatch of versions can be reported.
    """

    protocol: int
    sections: tuple[Digest, ...]
    run_key: bytes


class Seat(NamedTuple):
    """One member's entry in a proposed run: who it is, and its keys for that run."""

    member: bytes  # its identity key
    number: int  # of its Hello
    run_key: bytes  # from its Hello
    sealed_key: bytes  # the key that opens the run's totals, encrypted to this member


class Proposal(NamedTuple):
    """A proposed list of a run's members, in ring order. The hash of this record is the run's id.

    If `at_once`, each member sends its masked vector to the last member, and otherwise to the next.
    """

    number: int
    seats: tuple[Seat, ...]
    at_once: bool


class Confirmation(NamedTuple):
    """A member's acceptance of a Proposal, which also shows that the member is alive."""

    run: bytes
    number: int  # of the proposal
    position: int  # of the proposer in peers.yaml


class Lap(NamedTuple):
    """A masked running total on its way to the member whose identity key is `to`.

    Its payload is the author's masked vector, plus any running totals that the author was sent.
    `step` numbers the run's sums, counting each piece of a long vector as one.
    """

    run: bytes
    step: int
    to: bytes
    context: bytes  # shows the recipient that both mean the same sum
    shapes: bytes  # encrypted, and opened only to say how two members' sums differ


class Total(NamedTuple):
    """The finished total of one sum, or of a piece of a long one. Only members can decrypt it."""

    run: bytes
    step: int


class Passed(NamedTuple):
    """A member's notice, when a sum is slow, that it has added its part and is not the cause."""

    run: bytes
    step: int


class Reached(NamedTuple):
    """A member's notice, when a sum is slow, that it is ready but awaits the running total."""

    run: bytes
    step: int


class Finish(NamedTuple):
    """A member's signed list of its result files' hashes. receipt.json collects these records."""

    run: bytes
    members: bytes  # from `members_digest`
    files: tuple[Digest, ...]


class Stop(NamedTuple):
    """A peer's notice that it has left with an error. `run` is empty if it had not joined one."""

    run: bytes
    status: int  # its exit status
    reason: str


class Heartbeat(NamedTuple):
    """A peer's sign of life, which says whether it is `working` or waiting.

    A heartbeat belongs to no run and is never saved to disk. Heartbeats are ordered by their
    author's clock, in milliseconds.
    """

    working: bool
    interval_ms: int  # how often the author wants everyone's heartbeats
    blocked: tuple[str, ...]  # the author's neighbours that are linked but do not answer


Body = Hello | Proposal | Confirmation | Lap | Total | Passed | Finish | Stop | Reached | Heartbeat
KINDS: tuple[type[Body], ...] = get_args(Body)  # A kind's byte on the wire is its index here.
PAYLOAD_KINDS = Lap, Total
B = TypeVar("B", bound=Body, covariant=True)


class Record(NamedTuple, Generic[B]):
    """A signed statement by one peer: its decoded `body`, beside the `raw` bytes that travel."""

    author: str
    number: int  # of the author's Hello
    body: B
    digest: bytes  # what the signature covers; empty for a Lap that came straight from its author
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

    @property
    def payload(self) -> memoryview:
        return memoryview(self.raw)[_PAYLOAD_AT : _body_at(self.raw)]


def sign(
    identity: Identity, name: str, number: int, sequence: int, body: Body, payload: Buffer = b""
) -> Record[Body]:
    """Return `body` as a record signed by the peer `name`.

    `number` identifies the peer's attempt at a run, and `sequence` orders that attempt's records.
    """
    header = identity.public_key + bytes([KINDS.index(type(body))])
    header += number.to_bytes(8) + sequence.to_bytes(4)
    if isinstance(body, PAYLOAD_KINDS):
        payload = memoryview(payload).cast("B")
        header += len(payload).to_bytes(_PAYLOAD_AT - HEADER_BYTES)
    encoded = encode(body)
    digest = derive_joined("record", header, payload, encoded)
    raw = b"".join([header, payload, encoded, identity.sign(digest)])
    return Record(name, number, body, digest, raw)


def decode(raw: bytes, names: Mapping[bytes, str], sender: str = "") -> Record[Body]:
    """Return the record in `raw`, after checking its author, size, signature and form.

    `names` maps the listed identity keys to peers' names, and `sender` is the peer whose link the
    record came by. That link has already proved the sender's key, so the signature is not checked
    on a running total (a Lap) that came straight from its author.
    """
    key = raw[:32]
    if len(raw) <= HEADER_BYTES + SIGNATURE_BYTES or raw[32] >= len(KINDS):
        raise Malformed("not a record")
    if key not in names:
        raise Malformed("its author is not listed")
    kind = KINDS[raw[32]]
    number = int.from_bytes(raw[SLOT_BYTES : SLOT_BYTES + 8])
    if len(raw) > _MAX_SMALL_RECORD_BYTES + (PIECE_BYTES if kind in PAYLOAD_KINDS else 0):
        raise Malformed("too large")
    if number > MAX_NUMBER:
        raise Malformed("its number is out of range")
    digest = b""
    if kind is not Lap or names[key] != sender:
        digest = derive_joined("record", memoryview(raw)[:-SIGNATURE_BYTES])
        if not is_signed(key, digest, raw[-SIGNATURE_BYTES:]):
            raise Malformed("its signature is wrong")
    return Record(names[key], number, body_of(raw, kind), digest, raw)


def is_kind(raw: bytes, kind: type[Body]) -> bool:
    return raw[32:SLOT_BYTES] == bytes([KINDS.index(kind)])


def body_of(raw: bytes, kind: type[B]) -> B:
    """Return the decoded body of a raw record, without checking its signature."""
    return decode_typed(kind, memoryview(raw)[_body_at(raw) : -SIGNATURE_BYTES])


def _body_at(raw: bytes) -> int:
    if KINDS[raw[32]] not in PAYLOAD_KINDS:
        return HEADER_BYTES
    return _PAYLOAD_AT + int.from_bytes(raw[HEADER_BYTES:_PAYLOAD_AT])


def fit_in_finish(file_names: Iterable[str]) -> bool:
    """Return whether a Finish that lists these files is small enough for other peers to accept."""
    files = tuple(Digest(name, bytes(32)) for name in file_names)
    return len(encode(files)) + _FINISH_SPARE_BYTES <= _MAX_SMALL_RECORD_BYTES


def members_digest(members: Mapping[str, bytes]) -> bytes:
    """Hash a roster's names and keys, so that a receipt cannot drop or rename a member."""
    parts = []
    for name, key in members.items():
        parts += [name.encode(), key]
    return derive("members", *parts)


def describe_mismatch(
    own: tuple[Digest, ...], protocol: int, other: tuple[Digest, ...], relay: bool = False
) -> str:
    """Return words, to follow a peer's name, for how its protocol or peers.yaml differs from ours.

    `own` and `other` are the digests of the sections of the two files. If either peer is a
    `relay`, only the `peers` section matters. The result is empty if nothing differs.
    """
    if protocol != PROTOCOL:
        return (
            f"speaks protocol {protocol}, not {PROTOCOL}: "
            "install the same release of p2p-gnb at every site"
        )
    if relay:
        own = tuple(section for section in own if section.name == "peers")
        other = tuple(section for section in other if section.name == "peers")
    if other == own:
        return ""
    sections = [section.name for section in own if section not in other] or ["an unknown one"]
    plural = "s" if len(sections) > 1 else ""
    return f"has a peers.yaml that differs in section{plural}: {', '.join(sections)}"


def encode(message: tuple[Any, ...]) -> bytes:
    """Return a NamedTuple as a msgpack array of its fields, without their names."""
    data: bytes = msgpack.packb(message)
    return data


def decode_typed(kind: type[T], data: bytes | memoryview) -> T:
    """Decode msgpack as the NamedTuple `kind`. Raise Malformed unless it fits the annotations."""
    try:
        plain = msgpack.unpackb(
            data,
            use_list=False,
            max_array_len=_MAX_ITEMS,
            max_map_len=0,
            max_ext_len=0,
            max_str_len=4096,
        )
    except (ValueError, TypeError):
        raise Malformed("not msgpack") from None
    hashable: type = kind  # mypy does not accept `type[T]` as the key of a cache
    message: T = _checker(hashable)(plain)
    return message


@cache
def _checker(kind: Any) -> Callable[[Any], Any]:
    """Return a function that checks a decoded value against `kind`, and converts it to that type.

    `kind` is bytes, int, str, bool, `tuple[X, ...]`, or a NamedTuple with fields of such types.
    """
    if kind in (bytes, int, str, bool):

        def check_scalar(value: Any) -> Any:
            if type(value) is not kind or (kind is int and not 0 <= value < 2**63):
                raise Malformed(f"expected {kind.__name__}")
            return value

        return check_scalar

    if get_origin(kind) is tuple:
        check_item = _checker(get_args(kind)[0])

        def check_items(value: Any) -> Any:
            if type(value) is not tuple:
                raise Malformed(f"expected {kind.__name__}")
            return tuple(map(check_item, value))

        return check_items

    field_checkers = [_checker(field) for field in get_type_hints(kind).values()]

    def check_fields(value: Any) -> Any:
        if type(value) is not tuple or len(value) != len(field_checkers):
            raise Malformed(f"expected {kind.__name__}")
        return kind._make(map(call, field_checkers, value))

    return check_fields
