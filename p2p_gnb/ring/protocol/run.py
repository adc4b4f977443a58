"""One run: its sums, who is awaited for each, and then the exchange of signatures."""

from collections.abc import Sequence

from p2p_gnb.errors import FederationError
from p2p_gnb.ring.protocol import peer_state
from p2p_gnb.ring.protocol.gathering import stopped_by
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Roster, Summed, Waiting
from p2p_gnb.ring.protocol.peer_state import has_restarted, said
from p2p_gnb.ring.protocol.records import (
    Digest,
    Finish,
    Hello,
    Passed,
    Proposal,
    Reached,
    Record,
    Stop,
    members_digest,
)
from p2p_gnb.ring.protocol.signer import Part, Signer
from p2p_gnb.ring.protocol.summing import Addend, Sums
from p2p_gnb.text import listed


class Run:
    def __init__(
        self,
        signer: Signer,
        proposal: Record[Proposal],
        totals: Sequence[bytes] = (),
        part: Part | None = None,
    ) -> None:
        """`totals` and `part` are the journal's, if the run is being resumed."""
        self._signer, self._gossip = signer, signer.gossip
        self._members = peer_state.seated(signer.gossip, proposal.body)
        self._names, self._id = [*self._members], proposal.digest
        self._rank = peer_state.rank_confirmed(peer_state.confirmation_of(signer.gossip, proposal))
        keys = (seat.member for seat in proposal.body.seats)
        members = dict(zip(self._names, keys, strict=True))
        self.roster = Roster(self._id, members, self._names.index(signer.name))
        self._sums = Sums(signer, proposal, self.roster, totals, part)
        self._finish: Finish | None = None
        self._news = 0  # the gossip's, at the last look
        self._replays: dict[str, Record[Reached]] = {}  # the last that each member told of
        self._catching_up: dict[str, int] = {}  # how far each has come during this wait
        self._passed = 0  # members who have said so during this wait
        self._is_looking = False
        self._slow_at = self.deadline = float("inf")
        self._replay_told_at = 0.0
        if totals:
            signer.say(Reached(self._id, 0, replaying=True))

    @property
    def replayable(self) -> int:
        return self._sums.replayable

    @property
    def can_spare_a_member(self) -> bool:
        """Whether a quorum would be left, and there is still a sum to make."""
        quorum = self._signer.federation.quorum
        return bool(self._sums.name and quorum and len(self._names) > quorum)

    def look_round(self, now: float) -> None:
        self._is_looking = True
        self._begin_wait(now)

    def add(self, addend: Addend, now: float) -> None:
        self._sums.add(addend)
        self._begin_wait(now)

    def finish(self, files: tuple[Digest, ...], now: float) -> None:
        self._finish = Finish(self._id, members_digest(self.roster.members), files)
        self._say_once(self._finish)
        self._begin_wait(now)

    def _begin_wait(self, now: float) -> None:
        self._passed, self._catching_up = 0, {}
        self._slow_at = now + self._signer.patience_s
        self._renew(now)

    def _renew(self, now: float) -> None:
        self.deadline = now + self._signer.federation.timeout_s

    def _say_once(self, body: Finish | Passed | Reached) -> None:
        if said(self._gossip, type(body), self._signer.name, self._signer.number) != body:
            self._signer.say(body)

    def advance(self, now: float) -> Roster | Summed | Abandoned | Finished | None:
        # Only a wait for a total can abandon the run. A peer that has every total goes on to sign.
        if self._sums.name:
            return self._advance_sum(now)
        if self._is_looking:
            return self._advance_look(now)
        if not self._finish:
            return None
        self._wait_for_replays(now)
        return self._advance_finish(now)

    def _advance_look(self, now: float) -> Roster | Abandoned | None:
        if lost := self._look_for_losses():
            return lost
        if self._unheard() and now < self.deadline:
            return None
        self._is_looking, self.deadline = False, float("inf")
        return self.roster

    def _unheard(self) -> list[str]:
        return [name for name in self._unsigned() if name not in self._gossip.held(Hello)]

    def _advance_sum(self, now: float) -> Summed | Abandoned | None:
        sums, step, replays = self._sums, self._sums.step, self.replayable
        if self._signer.has_forgotten or sums.has_fallen_behind():
            return Abandoned("this peer's journal has lost the end of the run")
        pieces = sums.advance()
        if replays and now >= self._replay_told_at + self._signer.patience_s:
            self._replay_told_at = now
            self._signer.say(Reached(self._id, sums.step, replaying=True))
        if pieces:
            self.deadline = float("inf")
            return Summed(pieces)
        if sums.step > step:
            self._begin_wait(now)
        elif now >= self._slow_at:
            self._say_once((Passed if sums.has_passed else Reached)(self._id, step))
        if self._news == self._gossip.news:
            return None
        self._news = self._gossip.news
        self._wait_for_replays(now)
        if (passed := len(self._at(sums.step, Passed))) > self._passed:
            self._passed = passed
            self._renew(now)
        return self._look_for_losses()

    def _awaited(self) -> list[str]:
        sums = self._sums
        return sums.awaited(self._at(sums.step, Passed) + [self._signer.name] * sums.has_passed)

    def _look_for_losses(self) -> Abandoned | None:
        for name, number in self._members.items():
            if has_restarted(self._gossip, name, number):
                first, awaited = self._first_to_restart(), self._awaited()
                when = f" while the run waited for {listed(awaited)}" * (awaited != [first])
                return Abandoned(f"{first} has started afresh{when}")
            if peer_state.has_confirmed_higher(self._gossip, name, number, self._rank):
                return Abandoned(f"{name} has moved to a newer roster")
            if stop := said(self._gossip, Stop, name, number):
                raise stopped_by(name, stop)
        return None

    def _first_to_restart(self) -> str:
        """The others only followed it. Hello numbers are by the clock."""
        restarted = (n for n, k in self._members.items() if has_restarted(self._gossip, n, k))
        return min(restarted, key=lambda name: self._gossip.held(Hello)[name].number)

    def _at(self, step: int, *kinds: type[Passed | Reached]) -> list[str]:
        """The members who have said, in any of these ways, that they are at a step."""
        bodies = [kind(self._id, step) for kind in kinds]
        records = (record for kind in kinds for record in self._gossip.held(kind).values())
        found = {record.author for record in records if record.body in bodies}
        return [name for name in self._names if name in found]

    def _wait_for_replays(self, now: float) -> None:
        """A program that is run again repeats its work, which may take longer than the timeout."""
        for name, record in self._gossip.held(Reached).items():
            run, step, replaying = record.body
            if not replaying or run != self._id or self._replays.get(name) is record:
                continue
            self._replays[name] = record
            if name != self._signer.name and step > self._catching_up.get(name, -1):
                self._catching_up[name] = step
                self._renew(now)

    def _advance_finish(self, now: float) -> Finished | None:
        held = self._gossip.held(Finish)
        unsigned = self._unsigned()
        if ahead := self._at(self._sums.step, Passed, Reached):
            raise FederationError(
                f"{self._signer.name} has finished, but there are more sums at {listed(ahead)}",
                "every member must make the same sums, in the same order",
            )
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

    def waiting(self) -> Waiting | None:
        remarks = tuple(f"{name} is catching up after a restart" for name in self._catching_up)
        if self._sums.name:
            what = f"{listed(self._awaited())} to add to the sum of {self._sums.name}"
            return Waiting(what, self.deadline, remarks)
        if self._is_looking:
            return Waiting(f"{listed(self._unheard())} to come back to the run", self.deadline)
        if self._finish:
            what = f"{listed(self._unsigned())} to sign the receipt (the results are written)"
            return Waiting(what, self.deadline, remarks)
        return None
