"""Heartbeats, which tell a member that is slow from one that is lost.

While no totals are arriving, every peer signs a heartbeat at intervals. It says whether the peer is
working or waiting, and nothing about its rows. A member that goes silent is lost. One that is
working is waited for, up to `Federation.longest_wait_s`.

A single long call into a library can hold Python's interpreter lock, and so stop a peer's
heartbeats. ZeroMQ keeps that peer's links up from a thread of its own, which it cannot do for a
process that is frozen or dead. So a peer's heartbeat also lists its neighbours that are *blocked*:
still linked, but not answering.
"""

from collections.abc import Iterable

from p2p_gnb.ring.protocol.records import OF_A_SUM, Body, Heartbeat, Record, Stop, Total
from p2p_gnb.ring.protocol.signer import Signer

_MISSED = 4  # heartbeats in a row, after which a screen calls a peer silent
_LEAST_SILENCE_S = 1.0
_NEVER = float("-inf")


class Heartbeats:
    """Says this peer's heartbeats, and keeps the time at which each other peer was last heard.

    `now` is the time of the latest step. `blocked_at` is the latest time at which some blocked
    peer is known to have been running. Records may pass through that peer, so nobody's silence
    counts before then.
    """

    def __init__(self, signer: Signer, now: float) -> None:
        self._signer, self._gossip = signer, signer.gossip
        self.now, self.blocked_at = now, _NEVER
        self._said_at, self.has_said_working = now, False
        self._totals, self._total_at = 0, _NEVER
        self._heard_at: dict[str, float] = {}
        self._active_at: dict[str, float] = {}
        self._working: set[str] = set()  # by their latest heartbeats
        self._shorter_intervals: dict[str, float] = {}  # of peers with a shorter timeout
        self._blocked: dict[str, tuple[float, float]] = {}  # first and last report of each spell

    def hear(self, records: Iterable[Record[Body]], now: float) -> None:
        """Take note of records that have just arrived for the first time."""
        for record in records:
            name, body = record.author, record.body
            if name == self._signer.name or isinstance(body, OF_A_SUM):
                continue
            self._heard_at[name] = now
            if isinstance(body, Stop):
                self._working.discard(name)
            if not isinstance(body, Heartbeat):
                self._active_at[name] = now
                continue
            if body.working or name in self._working:
                self._active_at[name] = now
            if body.working:
                self._working.add(name)
            else:
                self._working.discard(name)
            if body.interval_ms < self._interval_ms:
                self._shorter_intervals[name] = body.interval_ms / 1000
            self._note_blocked(body.blocked, now)

    def beat(self, working: bool) -> None:
        """Say a heartbeat if one is due. The end of work that was announced is said at once."""
        now = self.now
        if self._gossip.arrivals[Total] != self._totals:  # which shows that every member is alive
            self._totals = self._gossip.arrivals[Total]
            self._total_at = self._said_at = now
        has_stopped_working = self.has_said_working and not working
        if now < self._said_at + self._interval_s() and not has_stopped_working:
            return
        blocked = self._gossip.blocked_neighbours()
        self._note_blocked(blocked, now)
        self._signer.say_heartbeat(Heartbeat(working, self._interval_ms, blocked), now)
        self._said_at, self.has_said_working = now, working

    @property
    def _interval_ms(self) -> int:
        return int(1000 * self._signer.patience_s)

    def _interval_s(self) -> float:
        """Sites' timeouts may differ, so all keep to the shortest interval of any that is here."""
        interval_s = self._signer.patience_s
        for name, theirs_s in self._shorter_intervals.items():
            if not self.is_silent(name):
                interval_s = min(interval_s, theirs_s)
        return interval_s

    def _note_blocked(self, names: Iterable[str], now: float) -> None:
        for name in names:
            if name != self._signer.name:
                first, last = self._blocked.get(name, (now, now))
                self._blocked[name] = first if self._is_recent(last) else now, now
                # The link to a peer that has frozen takes this long to drop.
                self.blocked_at = now - self._signer.federation.link_timeout_s

    def has_heard(self, name: str) -> bool:
        return name in self._heard_at

    def heard_at(self, name: str) -> float:
        """Return the time of the peer's latest sign of life."""
        return max(self._heard_at.get(name, _NEVER), self._total_at, self.blocked_at)

    def active_at(self, names: Iterable[str]) -> float:
        """Return the latest time at which any of these peers did more than wait."""
        return max([self.blocked_at, *(self._active_at.get(name, _NEVER) for name in names)])

    def is_silent(self, name: str) -> bool:
        if name == self._signer.name or self._is_recent(self.heard_at(name)):
            return False
        return not any(self._is_recent(last) for _, last in self._blocked.values())

    def working(self, names: Iterable[str]) -> list[str]:
        """Return those of the peers that are known to be working at this moment."""
        return [name for name in names if self._is_working(name)]

    def _is_working(self, name: str) -> bool:
        if name in self._working and self._is_recent(self._heard_at[name]):
            return True
        first, last = self._blocked.get(name, (_NEVER, _NEVER))
        return self._is_recent(last) and last > first + self._signer.federation.link_timeout_s

    def work_heard_at(self) -> float:
        """Return the time of the latest sign of work that has not been said to be over."""
        return max([self.blocked_at, *(self._heard_at[name] for name in self._working)])

    def _is_recent(self, moment: float) -> bool:
        return self.now < moment + max(_MISSED * self._signer.patience_s, _LEAST_SILENCE_S)
