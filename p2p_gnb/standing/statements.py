"""Statements: what the peers of a standing federation sign, and their encoding.

    author (32) | kind (1) | study (32) | time (8) | msgpack body | signature (64)

A study's id is a digest of its proposer and of all that was proposed, including the list of peers.
So a statement about one study means nothing for any other, or in any other federation.

Nothing that arrives is trusted: decoding checks sizes, types and signatures, and raises only
`Malformed`.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar, get_args

from p2p_gnb.config.keys import Identity, is_signed
from p2p_gnb.config.peers import Peer
from p2p_gnb.ring.protocol.records import SIGNATURE_BYTES, Malformed, decode_typed, encode
from p2p_gnb.util.sodium import derive, derive_joined
from p2p_gnb.util.text import printable

MAX_PROPOSAL_BYTES = 32 << 20  # with its models
MAX_DELIVERY_BYTES = 64 << 20  # compressed
MAX_REASON = 1_000  # characters
MAX_PENDING = 50  # proposals of one peer that have not ended
NO_STUDY = bytes(32)
KEY_BYTES = 16

_TIME_AT = 65
_HEADER_BYTES = 73
_MAX_SMALL_BYTES = 128 << 10
_MAX_TIME_MS = 2**44  # in the year 2527; some systems cannot print a much later date


class ListedPeer(NamedTuple):
    """A peer as a proposal lists it. `role` is "site", "relay" or "analyst"."""

    name: str
    public_key: bytes
    role: str


class NamedFile(NamedTuple):
    """A file that travels inside a statement."""

    name: str
    data: bytes


class StudyProposal(NamedTuple):
    """A request that the `peers` run the study file `text`, which may validate the `models`.

    `federation`, `quorum` and `timeout_ms` are those keys of the study file, or else of the
    proposer's `peers.yaml`. A quorum of 0 is every site, and a timeout of 0 is each site's own.
    `attempt` tells apart proposals that are otherwise the same.
    """

    peers: tuple[ListedPeer, ...]
    title: str
    attempt: int
    federation: str
    quorum: int
    timeout_ms: int
    text: bytes
    models: tuple[NamedFile, ...]


class Approval(NamedTuple):
    """A site's agreement to run a study, given by a person or else by the site's `--trust`."""

    is_automatic: bool


class HoldCause(IntEnum):
    """Why a site needs a person's answer. The other peers are told this much and no more."""

    PROBLEM = 0  # with its table or its disk
    LEDGER = 1  # which objects to the run
    APPROVAL = 2  # which no longer covers a run


class Hold(NamedTuple):
    """A site's notice that it will not run a study until its next Approval."""

    cause: int


class Decline(NamedTuple):
    """A site's final refusal of a study, or the proposer's withdrawal of it."""

    reason: str


class Completion(NamedTuple):
    """A member's notice that it holds a study's results, signed by all the `members`.

    `signature` is its own Finish record, for any member that was killed before that arrived. If
    some analysis has no result, `status` is the exit status and `problem` says which.
    """

    run: bytes
    members: tuple[str, ...]
    signature: bytes
    status: int
    problem: str


class Failure(NamedTuple):
    """A member's notice that a study has no results, for a cause that a new run would meet too."""

    status: int
    reason: str


class Delivery(NamedTuple):
    """A study's shared files, encrypted under one key, which is sealed to each recipient.

    The run's members are recipients too, since one may have missed its end. `sealed_keys` has an
    entry for each of the proposal's peers, which is empty for a peer that is no recipient.
    `sealed_files` is empty if the results were too large to send.
    """

    sealed_keys: tuple[bytes, ...]
    sealed_files: bytes


class Presence(NamedTuple):
    """A peer's latest links. The statement's study is the one that it is running, if any.

    This is the one kind that is never stored. `has_joined` says that the run's members are agreed,
    and `is_hurried` that the run is not waiting for every site, since a quorum has waited already.
    `has_plain_links` says that a neighbour runs `node`, whose messages need forwarding.
    """

    started_ms: int  # when this process began to serve
    neighbours: tuple[str, ...]
    has_joined: bool
    is_hurried: bool
    has_plain_links: bool


Content = StudyProposal | Approval | Hold | Decline | Completion | Failure | Delivery | Presence
KINDS: tuple[type[Content], ...] = get_args(Content)  # A kind's byte is its index here.
C = TypeVar("C", bound=Content, covariant=True)
_Said = TypeVar("_Said", bound=Content)

_MAX_BODY_BYTES = {StudyProposal: MAX_PROPOSAL_BYTES, Delivery: MAX_DELIVERY_BYTES}


class Statement(NamedTuple, Generic[C]):
    """What one peer has signed about one study. `key` names it, and `raw` is what travels."""

    author: bytes
    study: bytes
    time_ms: int  # by the author's clock
    body: C
    key: bytes
    raw: bytes


def sign(identity: Identity, study: bytes, time_ms: int, body: _Said) -> Statement[_Said]:
    header = identity.public_key + bytes([KINDS.index(type(body))]) + study + time_ms.to_bytes(8)
    encoded = encode(body)
    digest = derive_joined("statement", header, encoded)
    raw = b"".join([header, encoded, identity.sign(digest)])
    return Statement(identity.public_key, study, time_ms, body, digest[:KEY_BYTES], raw)


def key_of(raw: bytes) -> bytes:
    """Return the key of a raw statement, without checking it."""
    return _digest(raw)[:KEY_BYTES]


def _digest(raw: bytes) -> bytes:
    return derive_joined("statement", memoryview(raw)[:-SIGNATURE_BYTES])


def decode(raw: bytes) -> Statement[Content]:
    """Return the statement in `raw`, after checking its size, signature and form.

    Whether its author may say it is for the caller to check.
    """
    if len(raw) <= _HEADER_BYTES + SIGNATURE_BYTES or raw[32] >= len(KINDS):
        raise Malformed("not a statement")
    author = raw[:32]
    kind = KINDS[raw[32]]
    study = raw[33:_TIME_AT]
    time_ms = int.from_bytes(raw[_TIME_AT:_HEADER_BYTES])
    if len(raw) > _MAX_SMALL_BYTES + _MAX_BODY_BYTES.get(kind, 0) or time_ms > _MAX_TIME_MS:
        raise Malformed("its size or its time is out of range")
    digest = _digest(raw)
    if not is_signed(author, digest, raw[-SIGNATURE_BYTES:]):
        raise Malformed("its signature is wrong")
    body = decode_typed(kind, memoryview(raw)[_HEADER_BYTES:-SIGNATURE_BYTES])
    if isinstance(body, StudyProposal) and study != study_id(author, body):
        raise Malformed("its id is not its digest")
    return Statement(author, study, time_ms, body, digest[:KEY_BYTES], raw)


def study_id(proposer: bytes, proposal: StudyProposal) -> bytes:
    return derive_joined("study", proposer, encode(proposal))


def as_reason(text: str) -> str:
    """Return text that is safe and short enough to be the reason in a statement."""
    return printable(text)[:MAX_REASON]


def listed_peers(peers: Iterable[Peer]) -> tuple[ListedPeer, ...]:
    """Return the peers without their addresses, which may differ between the sites' files."""
    return tuple(ListedPeer(peer.name, peer.public_key, peer.role) for peer in peers)


def peers_digest(peers: tuple[ListedPeer, ...]) -> bytes:
    return derive("peers", encode(peers))
