"""Gossip: keep each peer's latest signed record of each kind, and copy it to every neighbour.

New records are pushed at once. Each end of a link also *asks* the other for an *inventory* of what
it holds, when the link comes up and then at intervals, and sends whatever is missing. So one
mechanism repairs a lost message, a late start and a reconnection.

A masked running total (a Lap) goes only to its recipient, if there is a direct link.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from p2p_gnb.config.peers import Federation
from p2p_gnb.config.settings import MAX_PEERS
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.records import (
    HEADER_BYTES,
    KINDS,
    PAYLOAD_KINDS,
    SLOT_BYTES,
    B,
    Body,
    Confirmation,
    Finish,
    Heartbeat,
    Hello,
    Lap,
    Malformed,
    Record,
    Stop,
    Total,
    decode_typed,
    encode,
)

LinkId = Hashable

_MESSAGE_BYTES = 1 << 20  # No more records are added to a message of this size.
_LEAVING_RETRY_S = 0.05  # between the first asks of a peer that is leaving
_BLOCKED_ASKS = 3  # So many unanswered asks in a row show that the far end is not reading.
_BACK_OFF_ASKS = 16  # After so many, asks slow down, since a link drops once its queue is full.
_COSTLY_BYTES = 16 << 10  # A Total above this size is worth sending by one path only.
_MIN_PEERS_TO_BATCH = 9  # A smaller ring gains nothing from `_Batching`.


class Message(NamedTuple):
    """What one peer sends to a neighbour: signed records, and perhaps a request or a reply.

    A non-zero `ask` is a numbered request for the headers of all the records that the neighbour
    holds. A reply has those headers in `inventory`, and the request's number in `answer`. Records
    that carry vectors are sent outside any Message, so that they are not copied.
    """

    records: tuple[bytes, ...] = ()
    ask: int = 0
    answer: int = 0
    inventory: bytes = b""


class Send(NamedTuple):
    """An instruction to the driver to send these bytes over this link."""

    link: LinkId
    data: bytes


class _LinkState:
    """What this peer knows of the records held at the far end of one link."""

    def __init__(self, peer: str, retry_s: float) -> None:
        self.peer = peer
        self.holds: dict[bytes, bytes] = {}  # slot -> stamp that the far end has shown
        self.sent: dict[bytes, tuple[bytes, int]] = {}  # slot -> stamp in flight, `asked` by then
        self.due: dict[bytes, None] = {}  # slots to consider sending, in order of arrival
        self.is_spare = False  # whether the far end had the last total by another path
        self.asked = 0  # the number of our latest ask
        self.answered = 0  # the number of the latest of our asks that has been answered
        self.to_answer = 0  # the number of the far end's ask, if we owe an answer
        self.ask_at = 0.0
        self.retry_s = retry_s  # short at first, so that a new link is asked often
        self.unanswered = 0  # asks since anything at all came, so a link that is only slow has none


def _is_costly(record: Record[Body]) -> bool:
    return isinstance(record.body, Total) and len(record.raw) > _COSTLY_BYTES


class Gossip:
    """The records that this peer holds, and what it has yet to send over each link."""

    def __init__(self, federation: Federation, me: str, interval_s: float) -> None:
        self.names = {peer.public_key: peer.name for peer in federation.peers}
        self.latest: dict[str, bytes] = {}  # author -> highest stamp, ignoring heartbeats
        self.arrivals = dict.fromkeys(KINDS, 0)  # kind -> how many new records there have been
        self.news = 0  # how many new records, not counting laps, totals and heartbeats
        self.sum_bytes = 0  # of the laps and totals sent
        self.own_stamps_shown: list[bytes] = []  # this peer's stamps in the latest inventory
        self._name = me
        key = next(key for key, name in self.names.items() if name == me)
        self._own_slots = [key + bytes([kind]) for kind in range(len(KINDS))]
        self._forwarders = {peer.name for peer in federation.peers if peer.address}
        self._interval_s = interval_s
        self._batching = _Batching(federation, me, interval_s)
        self._by_kind: dict[type, dict[str, Record[Any]]] = {kind: {} for kind in KINDS}
        self._by_slot: dict[bytes, Record[Body]] = {}
        # A stamp is kept even after its lap is dropped, so that no neighbour sends the lap again.
        self._stamps: dict[bytes, bytes] = {}
        self._links: dict[LinkId, _LinkState] = {}
        self._to_hand_over: dict[bytes, bytes] = {}  # slot -> stamp, set on leaving
        self._own_ending: Record[Body] | None = None  # own Finish or Stop, until a link has it

    def held(self, kind: type[B]) -> dict[str, Record[B]]:
        """Return each author's latest record of one kind. The dict stays up to date."""
        return self._by_kind[kind]

    @property
    def neighbours(self) -> set[str]:
        return {link.peer for link in self._links.values()}

    def blocked_neighbours(self) -> tuple[str, ...]:
        """Return the peers that are linked, but have stopped answering on every link."""
        answering = {link.peer for link in self._links.values() if link.unanswered < _BLOCKED_ASKS}
        return tuple(sorted(self.neighbours - answering))

    def link_up(self, link_id: LinkId, peer: str) -> None:
        self._links[link_id] = _LinkState(peer, self._interval_s / 8)

    def link_down(self, link_id: LinkId) -> None:
        if self._links.pop(link_id, None):
            for lap in self.held(Lap).values():  # Each may now need another route.
                self._offer(lap.slot)

    def receive(self, link_id: LinkId, data: bytes) -> list[Record[Body]]:
        """Take in a message, and return the records that were new."""
        link = self._links.get(link_id)
        try:
            message = Message((data,)) if data[:32] in self.names else decode_typed(Message, data)
        except Malformed:
            return []
        if link is None:
            return []
        link.unanswered = 0
        fresh = []
        for raw in message.records:
            slot, stamp = raw[:SLOT_BYTES], raw[SLOT_BYTES:HEADER_BYTES]
            if stamp > self._stamps.get(slot, b""):
                with suppress(Malformed):
                    fresh.append(records.decode(raw, self.names, link.peer))
                    self.publish(fresh[-1])
            elif record := self._by_slot.get(slot):
                link.is_spare |= _is_costly(record) and stamp == record.stamp  # a second copy
            if stamp == self._stamps.get(slot):
                link.holds[slot] = stamp
        link.to_answer = max(link.to_answer, message.ask)
        if message.answer and message.answer >= link.answered:
            self._compare(link, message)
        ending = self._own_ending
        if ending and link.holds.get(ending.slot, b"") >= ending.stamp:
            self._own_ending = None
        return fresh

    def _compare(self, link: _LinkState, message: Message) -> None:
        """Read a neighbour's list of the records it holds, so that those it lacks are resent."""
        inventory = message.inventory[: MAX_PEERS * len(KINDS) * HEADER_BYTES]
        link.answered = message.answer
        link.holds = {
            inventory[at : at + SLOT_BYTES]: inventory[at + SLOT_BYTES : at + HEADER_BYTES]
            for at in range(0, len(inventory), HEADER_BYTES)
        }
        # Anything sent before the ask is in the inventory, or lost. The rest may be on its way.
        link.sent = {slot: sent for slot, sent in link.sent.items() if sent[1] >= message.answer}
        link.due = dict.fromkeys(self._by_slot)
        self.own_stamps_shown = [link.holds.get(slot, b"") for slot in self._own_slots]

    def publish(self, record: Record[Body]) -> None:
        """Store a record and queue it for the neighbours, unless it is already held or outdated."""
        slot, stamp = record.slot, record.stamp
        if stamp <= self._stamps.get(slot, b""):
            return
        self._stamps[slot] = stamp
        kind = type(record.body)
        self.arrivals[kind] += 1
        self._by_slot[slot] = self._by_kind[kind][record.author] = record
        self._offer(slot)
        if kind is Heartbeat:
            return
        self.latest[record.author] = max(stamp, self.latest.get(record.author, b""))
        if kind in PAYLOAD_KINDS:
            self._drop_summed_laps()
            return
        self.news += 1
        if isinstance(record.body, Finish | Stop) and record.author == self._name:
            self._own_ending = record

    def _offer(self, slot: bytes) -> None:
        """Queue a record for sending on every link. `slot` names it by its author and kind.

        A large Total is not queued for a neighbour that got the previous Total from another peer.
        That neighbour is sent it only after reporting that it lacks it.
        """
        is_costly = _is_costly(self._by_slot[slot])
        for link in self._links.values():
            if not (is_costly and link.is_spare):
                link.due[slot] = None

    def _drop_summed_laps(self) -> None:
        """Discard the running totals (Laps) of every sum whose finished Total has arrived."""
        for total in self._by_kind[Total].values():
            run, step = total.body
            for lap in list(self._by_kind[Lap].values()):
                if lap.body.step <= step and lap.body.run == run:
                    self.drop_lap(lap.author)

    def drop_lap(self, author: str) -> None:
        if lap := self._by_kind[Lap].pop(author, None):
            del self._by_slot[lap.slot]

    def flush(self, now: float) -> Iterator[Send]:
        """Yield the messages now due: records, requests for what a neighbour holds, and replies."""
        for link_id, link in self._links.items():
            if not (link.due or link.to_answer or now >= link.ask_at):
                continue
            batch: list[bytes] = []
            size = 0
            for record in self._missing(link, now):
                if isinstance(record.body, PAYLOAD_KINDS):
                    self.sum_bytes += len(record.raw)
                    if _is_costly(record):
                        link.is_spare = False
                    yield Send(link_id, record.raw)
                    continue
                batch.append(record.raw)
                size += len(record.raw)
                if size > _MESSAGE_BYTES:
                    yield Send(link_id, encode(Message(tuple(batch))))
                    batch = []
                    size = 0
            message = Message(tuple(batch))
            if now >= link.ask_at:
                link.asked += 1
                link.unanswered += 1
                link.ask_at = now + link.retry_s * max(1, link.unanswered / _BACK_OFF_ASKS)
                link.retry_s = min(link.retry_s * 1.5, self._interval_s)
                message = message._replace(ask=link.asked)
            if link.to_answer:
                message = message._replace(answer=link.to_answer, inventory=self._inventory())
                link.to_answer = 0
            if any(message):
                yield Send(link_id, encode(message))

    def _missing(self, link: _LinkState, now: float) -> Iterator[Record[Body]]:
        """Yield the queued records that the far end of a link lacks, and mark them as sent."""
        if not link.answered:
            return
        held_back = self._batching.held_back(self._by_kind, link.peer, now)
        due = link.due
        link.due = {}
        for slot in due:
            record = self._by_slot.get(slot)
            if record is None:
                continue
            if link.unanswered >= _BLOCKED_ASKS and isinstance(record.body, Heartbeat):
                continue  # it would only fill the queue; the next answer makes it due again
            if type(record.body) in held_back:
                link.due[slot] = None
                continue
            stamp = record.stamp
            is_held = stamp <= link.holds.get(slot, b"")
            is_in_flight = slot in link.sent and link.sent[slot][0] == stamp
            if not (is_held or is_in_flight) and self._is_on_route(record, link):
                link.sent[slot] = stamp, link.asked
                yield record

    def _is_on_route(self, record: Record[Body], link: _LinkState) -> bool:
        """Return whether a record should be sent over this link.

        Only a running total (a Lap) is restricted. It goes straight to its recipient if they are
        linked, and otherwise to every neighbour that has an address.
        """
        if not isinstance(record.body, Lap):
            return True
        target = self.names.get(record.body.to)
        if target == self._name or target in self.neighbours:
            return link.peer == target
        return link.peer in self._forwarders

    def _inventory(self) -> bytes:
        return b"".join([slot + stamp for slot, stamp in self._stamps.items()])

    def start_leaving(self) -> None:
        """Start checking that the neighbours have each record of a peer finishing or stopping."""
        self._to_hand_over = {
            record.slot: record.stamp
            for record in self._by_slot.values()
            if isinstance(record.body, Finish | Stop)
        }
        for link in self._links.values():
            link.ask_at = 0.0
            link.retry_s = _LEAVING_RETRY_S

    def is_handed_over(self) -> bool:
        """Return whether this peer can leave: its neighbours know who has finished or stopped."""
        return self._own_ending is None and all(
            link.holds.get(slot, b"") >= stamp
            for link in self._links.values()
            for slot, stamp in self._to_hand_over.items()
        )

    def goodbyes(self) -> list[Send]:
        """Return a parting message for each neighbour, listing the records that this peer holds."""
        last = encode(Message(answer=2**62, inventory=self._inventory()))
        return [Send(link_id, last) for link_id in self._links]


def batching_delay_s(federation: Federation, patience_s: float) -> float:
    """Return how long a peer may hold records back to batch them, or 0 if this ring does not."""
    is_plain_ring = all(peer.address and peer.is_site for peer in federation.peers)
    return patience_s / 2 if is_plain_ring and len(federation.peers) >= _MIN_PEERS_TO_BATCH else 0


class _Batching:
    """Briefly holds back the records that all peers make at once: Hello, Confirmation and Finish.

    Sent one by one, n such records would cost a ring n squared messages. Instead a peer passes them
    on once it has one from every peer before it, and the last peer sends the whole set to all. This
    only saves work. If a peer is absent, the delay runs out and records are sent as usual.
    """

    def __init__(self, federation: Federation, me: str, patience_s: float) -> None:
        names = [peer.name for peer in federation.peers]
        self._name = me
        self._size = len(names)
        self._position = names.index(me)
        self._next = names[(self._position + 1) % len(names)]
        self._delay_s = batching_delay_s(federation, patience_s)
        self._until: dict[type, float] = {}

    def held_back(
        self, held: Mapping[type, Mapping[str, object]], peer: str, now: float
    ) -> set[type]:
        """Return the kinds of record not to send to `peer` yet."""
        kinds: set[type] = set()
        if not self._delay_s:
            return kinds
        enough = self._position + 1 if peer == self._next else self._size
        for kind in (Hello, Confirmation, Finish):
            if self._name in held[kind]:
                until = self._until.setdefault(kind, now + self._delay_s)
                if now < until and len(held[kind]) < enough:
                    kinds.add(kind)
        return kinds
