"""One run: its sums, each a lap of the members, and then the exchange of signatures.

The rule that carries both privacy and agreement is kept here:

    Under one run secret a peer adds to one roster only, and to each sum one vector only.
"""

from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.errors import FederationError
from p2p_gnb.ring.protocol import masks, peer_state
from p2p_gnb.ring.protocol.gathering import stopped_by
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Roster, Summed, Waiting
from p2p_gnb.ring.protocol.peer_state import has_restarted, said
from p2p_gnb.ring.protocol.records import (
    Body,
    Digest,
    Finish,
    Lap,
    Passed,
    Proposal,
    Record,
    Stop,
    Total,
    members_digest,
)
from p2p_gnb.ring.protocol.signer import Signer
from p2p_gnb.sodium import derive, seal, unseal
from p2p_gnb.text import listed


class _Sum(NamedTuple):
    name: str
    context: bytes  # binds masks and keys to the run, the step, the name and the premise
    size: int
    masked: int
    since: float


class Run:
    def __init__(
        self, signer: Signer, proposal: Record[Proposal], noted: Sequence[Record[Body]] = ()
    ) -> None:
        """`noted` are the journal's records, if the run is being resumed."""
        self._signer, self._gossip = signer, signer.gossip
        self._members = peer_state.seated(signer.gossip, proposal.body)
        self._names = [*self._members]
        self._rank = peer_state.rank_confirmed(peer_state.confirmation_of(signer.gossip, proposal))
        self._id, self._position = proposal.digest, self._names.index(signer.name)
        seats = proposal.body.seats
        self._shared = [signer.secret.shared_with(seat.run_key) for seat in seats]
        sealing = derive("roster", self._shared[self._names.index(proposal.author)])
        self._totals_key = self._opened(sealing, seats[self._position].sealed_key, 32, "the roster")
        keys = {name: seat.member for name, seat in zip(self._names, seats, strict=True)}
        self.roster = Roster(self._id, keys, self._position)

        ours = [r for r in noted if isinstance(r.body, Lap | Total) and r.body.run == self._id]
        self._totals = {r.body.step: r.body for r in ours if isinstance(r.body, Total)}
        self._added = {r.body.step for r in ours if isinstance(r.body, Lap | Total)}
        self._step = 0
        self._sum: _Sum | None = None
        self._finish: Finish | None = None
        self._furthest = 0
        self.deadline = float("inf")

    @property
    def replayable(self) -> int:
        """How many of the coming sums already have their total in the journal."""
        return len(self._totals)

    @property
    def can_spare_a_member(self) -> bool:
        """Whether a quorum would be left, and there is still a sum to make."""
        quorum = self._signer.federation.quorum
        return bool(self._sum and quorum and len(self._names) > quorum)

    def add(self, name: str, vector: bytes, now: float, premise: str) -> None:
        context = derive("sum", self._id, self._step.to_bytes(8), name.encode(), premise.encode())
        fresh = self._step not in self._added
        masked = masks.masked(vector, self._shared, self._position, context) if fresh else 0
        self._sum = _Sum(name, context, len(vector), masked, now)
        self._furthest = 0
        self._renew(now)

    def finish(self, files: tuple[Digest, ...], now: float) -> None:
        self._finish = Finish(self._id, members_digest(self.roster.members), files)
        if said(self._gossip, Finish, self._signer.name, self._signer.number) != self._finish:
            self._signer.say(self._finish)
        self._renew(now)

    def _renew(self, now: float) -> None:
        self.deadline = now + self._signer.federation.timeout_s

    def advance(self, now: float) -> Summed | Abandoned | Finished | None:
        # Only a wait for a total can abandon the run. A peer that has every total goes on to sign.
        if self._sum:
            return self._advance_sum(self._sum, now)
        return self._advance_finish(now) if self._finish else None

    def _advance_sum(self, current: _Sum, now: float) -> Summed | Abandoned | None:
        # Never add twice, not even a recomputed vector after a restart: two vectors under one
        # mask would show their difference. The journalled lap is resent instead.
        if self._step not in self._added and (running := self._running(current)) is not None:
            self._added.add(self._step)
            self._pass_on(masks.add(running, current.masked), current)
        if total := self._total():
            key = derive("total", self._totals_key, current.context)
            self._step, self._sum, self.deadline = self._step + 1, None, float("inf")
            return Summed(self._opened(key, total.sealed, current.size, current.name))
        for name, number in self._members.items():
            if has_restarted(self._gossip, name, number):
                awaited = self._awaited()
                when = f" while the run waited for {awaited}" * (awaited != name)
                return Abandoned(f"{name} has started afresh{when}")
            if peer_state.has_confirmed_higher(self._gossip, name, number, self._rank):
                return Abandoned(f"{name} has moved to a newer roster")
            if stop := said(self._gossip, Stop, name, number):
                raise stopped_by(name, stop)
        self._track_progress(current, now)
        return None

    def _running(self, current: _Sum) -> bytes | None:
        if self._position == 0:
            return bytes(current.size)
        before = self._position - 1
        lap = self._gossip.held(Lap).get(self._names[before])
        if lap is None or (lap.body.run, lap.body.step) != (self._id, self._step):
            return None
        key = derive("lap", self._shared[before], current.context)
        return self._opened(key, lap.body.sealed, current.size, current.name)

    def _pass_on(self, running: bytes, current: _Sum) -> None:
        after = self._position + 1
        if after < len(self._names):
            sealed = seal(derive("lap", self._shared[after], current.context), running)
            to = self.roster.members[self._names[after]]
            self._signer.say(Lap(self._id, self._step, self._position, to, sealed))
        else:
            sealed = seal(derive("total", self._totals_key, current.context), running)
            self._totals[self._step] = Total(self._id, self._step, sealed)
            self._signer.say(self._totals[self._step])

    def _total(self) -> Total | None:
        if self._step in self._totals:
            return self._totals.pop(self._step)
        total = self._gossip.held(Total).get(self._names[-1])
        if total is None or (total.body.run, total.body.step) != (self._id, self._step):
            return None
        self._signer.accept(total)
        return total.body

    def _opened(self, key: bytes, sealed: bytes, size: int, what: str) -> bytes:
        plain = unseal(key, sealed)
        if plain is None or len(plain) != size:
            raise FederationError(
                f"the members disagree about {what}",
                "install one release at every site, and all start again",
            )
        return plain

    def _track_progress(self, current: _Sum, now: float) -> None:
        passed, signer = Passed(self._id, self._step), self._signer
        slow = self._step in self._added and now >= current.since + signer.patience_s
        if slow and said(self._gossip, Passed, signer.name, signer.number) != passed:
            signer.say(passed)
        names = [
            name for name, record in self._gossip.held(Passed).items() if record.body == passed
        ]
        names += [signer.name] if self._step in self._added else []
        furthest = max((self._names.index(n) + 1 for n in names if n in self._members), default=0)
        if furthest > self._furthest:
            self._furthest = furthest
            self._renew(now)

    def _advance_finish(self, now: float) -> Finished | None:
        held = self._gossip.held(Finish)
        unsigned = self._unsigned()
        if unsigned and all(self._has_moved_on(name) for name in unsigned):
            # A signature made before moving on may still be on its way.
            self.deadline = min(self.deadline, now + self._signer.patience_s)
        if unsigned and now < self.deadline:
            return None
        signed = {name: held[name] for name in self._names if name not in unsigned}
        if others := [name for name, record in signed.items() if record.body != self._finish]:
            raise FederationError(
                f"{listed(others)} wrote results that differ from this site's",
                "use neither; install one release at every site, and all start again",
            )
        self._finish = None
        for record in signed.values():  # or a restart from here on would wait for them again
            self._signer.accept(record)
        return Finished({name: record.raw for name, record in signed.items()})

    def _unsigned(self) -> list[str]:
        held = self._gossip.held(Finish)
        return [name for name in self._names if name not in held or held[name].body.run != self._id]

    def _has_moved_on(self, name: str) -> bool:
        seat = name, self._members[name]
        return has_restarted(self._gossip, *seat) or bool(said(self._gossip, Stop, *seat))

    def _awaited(self) -> str:
        return self._names[min(self._furthest, len(self._names) - 1)]

    def waiting(self) -> Waiting | None:
        if self._sum:
            what = f"{self._awaited()} to add to the sum of {self._sum.name}"
            return Waiting(what, self.deadline)
        if self._finish:
            unsigned = self._unsigned()
            what = f"{listed(unsigned)} to sign the receipt (the results are written)"
            return Waiting(what, self.deadline)
        return None
