"""Copying statements between neighbours, and knowing which peers can be reached.

A new statement is pushed to every link. Each end of a link also sends a numbered *summary*, which
is a digest of all that it holds, when the link comes up and then at intervals. An end that holds
something else replies with its *inventory*, and is sent what it lacks. So one mechanism repairs a
lost message, a long absence and a lost state folder.

A peer signs a Presence only when its links or its work change, so an idle federation signs nothing.
Presences follow the stored statements on every link. So a peer that knows who is present also knows
all that they had said by then, and never starts a study that they have finished.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, cast

from p2p_gnb.errors import InputError
from p2p_gnb.ring.protocol.gossip import LinkId, Send
from p2p_gnb.ring.protocol.records import Malformed, decode_typed, encode
from p2p_gnb.standing import statements
from p2p_gnb.standing.statements import KEY_BYTES, Content, Presence, Statement
from p2p_gnb.standing.trail import Trail
from p2p_gnb.util.sodium import derive

UPDATE = b"U"  # the first byte of every message here
BATCH_BYTES = 4 << 20  # No more statements are added to a message of this size.

_BATCH_STATEMENTS = 1_000


class Update(NamedTuple):
    """What one peer sends to a neighbour: statements, and perhaps a summary or an inventory.

    A summary has a non-zero number, and a `digest`. An inventory lists the key of every stored
    statement, and `answer` is the number of the summary that it replies to.
    """

    statements: tuple[bytes, ...] = ()
    summary: int = 0
    digest: bytes = b""
    answer: int = 0
    inventory: bytes = b""


class _NeighbourState:
    """What this peer owes to the far end of one link."""

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.has_caught_up = False  # whether it has been sent all it lacked, and so gets pushes
        self.due: list[bytes] = []  # raw statements
        self.owes_summary = True
        self.summaries = 0  # the number of our latest
        self.first_unused = 1  # An inventory that answers an earlier summary is out of date.
        self.to_answer = 0  # the number of the far end's summary, if it differed from ours


class Exchange:
    """This peer's part in copying statements.

    `accept` is given each statement that is new here. It stores it, or raises Malformed.
    """

    def __init__(self, trail: Trail, accept: Callable[[Statement[Content]], None]) -> None:
        self.neighbours: tuple[str, ...] = ()
        self._trail = trail
        self._accept = accept
        self._name = trail.peer.name
        self._names = {peer.public_key: peer.name for peer in trail.peers}
        self._links: dict[LinkId, _NeighbourState] = {}
        self._presences: dict[str, Statement[Presence]] = {}
        self._stored_digest = b""  # empty when it is out of date
        self._size_at_digest = 0
        self._own_time_seen = 0  # of any Presence that another process signed with this key
        self._outdated_at_ms = 0  # of the last Presence by which an older process outdated this
        self._present: dict[str, Statement[Presence]] | None = None

    def link_up(self, link_id: LinkId, peer: str) -> None:
        self._links[link_id] = _NeighbourState(peer)
        self._list_neighbours()

    def link_down(self, link_id: LinkId) -> None:
        self._links.pop(link_id, None)
        self._list_neighbours()

    def _list_neighbours(self) -> None:
        self.neighbours = tuple(sorted({link.peer for link in self._links.values()}))

    def receive(self, link_id: LinkId, data: memoryview) -> None:
        link = self._links[link_id]
        try:
            update = decode_typed(Update, data)
        except Malformed:
            return
        for raw in update.statements:
            with suppress(Malformed):
                self._take(raw, link)
        if update.summary and update.digest != self._digest():
            link.to_answer = update.summary
        if update.answer >= link.first_unused:
            self._send_missing(link, update.inventory)

    def _take(self, raw: bytes, origin: _NeighbourState) -> None:
        name = self._names.get(raw[:32])
        if name is None:
            return
        held = self._presences.get(name)
        if (held and held.raw == raw) or self._trail.has(statements.key_of(raw)):
            return
        statement = statements.decode(raw)
        if not isinstance(statement.body, Presence):
            self._accept(statement)
            self.push(raw, origin)
        elif name == self._name:
            self._meet_own_key(statement.time_ms, statement.body)
        elif held is None or statement.time_ms > held.time_ms:
            self._hold_presence(name, cast(Statement[Presence], statement), origin)

    def _meet_own_key(self, time_ms: int, other: Presence) -> None:
        """Note a Presence that another process signed with this key, and stop if that is alive.

        It may only be from before a restart, under a clock that has since been set back. But if it
        keeps outdating this one's, two nodes have the key, each with a ledger. The newer stops.
        """
        last = self._presences.get(self._name)
        if last and time_ms >= last.time_ms and other.started_ms < last.body.started_ms:
            if 0 < self._outdated_at_ms < last.time_ms:  # the last was a reply to an earlier one
                raise InputError(
                    f"another node is already serving with the key of {self._name}",
                    "run one node for each key, and give the other commands that node's --state",
                )
            self._outdated_at_ms = time_ms
        self._own_time_seen = max(self._own_time_seen, time_ms)

    def _hold_presence(
        self, name: str, presence: Statement[Presence], origin: _NeighbourState | None
    ) -> None:
        self._presences[name] = presence
        self._present = None
        self._queue(presence.raw, origin)

    def push(self, raw: bytes, origin: _NeighbourState | None = None) -> None:
        """Send a newly stored statement on every link but the one that it came by."""
        self._stored_digest = b""
        self._queue(raw, origin)

    def _queue(self, raw: bytes, origin: _NeighbourState | None) -> None:
        for link in self._links.values():
            if link.has_caught_up and link is not origin:
                link.due.append(raw)

    def _send_missing(self, link: _NeighbourState, inventory: bytes) -> None:
        """Queue one batch of what a neighbour lacks. A new summary then asks if it needs more."""
        link.first_unused = link.summaries + 1
        held = {inventory[at : at + KEY_BYTES] for at in range(0, len(inventory), KEY_BYTES)}
        link.due = []
        size = 0
        for key in self._trail.shared_keys():
            if key in held:
                continue
            if size > BATCH_BYTES:
                link.has_caught_up = False
                link.owes_summary = True
                return
            if statement := self._trail.statement(key):
                link.due.append(statement.raw)
                size += len(statement.raw)
        link.due += [presence.raw for presence in self._presences.values()]
        link.has_caught_up = True

    def _digest(self) -> bytes:
        if not self._stored_digest:
            self._size_at_digest = self._trail.size
            self._stored_digest = derive("trail", b"".join(sorted(self._trail.shared_keys())))
        keys = sorted(presence.key for presence in self._presences.values())
        return derive("summary", self._stored_digest, b"".join(keys))

    def announce(self, study_id: bytes, presence: Presence, now: float) -> None:
        """Sign and send this peer's Presence, if it has changed or has been outdated."""
        last = self._presences.get(self._name)
        is_unchanged = last is not None and (last.study, last.body) == (study_id, presence)
        if last and is_unchanged and last.time_ms > self._own_time_seen:
            return
        time_ms = max(int(now * 1000), self._own_time_seen + 1, last.time_ms + 1 if last else 0)
        statement = statements.sign(self._trail.identity, study_id, time_ms, presence)
        self._hold_presence(self._name, statement, None)

    def check_links(self) -> None:
        """Send a summary on every link. A listener finds a dead link only by sending on it."""
        if self._trail.size != self._size_at_digest:  # a damaged statement has been dropped
            self._stored_digest = b""
        for link in self._links.values():
            link.owes_summary = True

    @property
    def present(self) -> dict[str, Statement[Presence]]:
        """The latest Presence of this peer, and of each that a chain of links leads to.

        A link counts only if both ends list it, since a peer that died could not withdraw its own.
        """
        if self._present is None:
            self._present = {}
            reached = [self._name] if self._name in self._presences else []
            for name in reached:
                self._present[name] = self._presences[name]
                for other in self._presences[name].body.neighbours:
                    presence = self._presences.get(other)
                    if presence and other not in reached and name in presence.body.neighbours:
                        reached.append(other)
        return self._present

    def flush(self) -> Iterator[Send]:
        """Yield the messages that are now due."""
        for link_id, link in self._links.items():
            if not (link.due or link.to_answer or link.owes_summary):
                continue
            updates = [Update(batch) for batch in _batches(link.due)]
            link.due = []
            if link.to_answer:
                updates.append(
                    Update(answer=link.to_answer, inventory=b"".join(self._trail.shared_keys()))
                )
                link.to_answer = 0
            if link.owes_summary:
                link.owes_summary = False
                link.summaries += 1
                # An empty digest matches none, so the far end must reply with its inventory.
                digest = self._digest() if link.has_caught_up else b""
                updates.append(Update(summary=link.summaries, digest=digest))
            for update in updates:
                yield Send(link_id, UPDATE + encode(update))


def _batches(raws: list[bytes]) -> Iterator[tuple[bytes, ...]]:
    batch: list[bytes] = []
    size = 0
    for raw in raws:
        batch.append(raw)
        size += len(raw)
        if size > BATCH_BYTES or len(batch) == _BATCH_STATEMENTS:
            yield tuple(batch)
            batch = []
            size = 0
    if batch:
        yield tuple(batch)
