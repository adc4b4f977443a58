"""One run: its sums, who is awaited for each, and then the exchange of signatures."""

from collections.abc import Iterable, Sequence

from p2p_gnb.errors import FederationError
from p2p_gnb.ring.protocol import peer_state
from p2p_gnb.ring.protocol.gathering import stopped_by
from p2p_gnb.ring.protocol.heartbeats import Heartbeats
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Roster, Summed, Waiting
from p2p_gnb.ring.protocol.peer_state import has_restarted, said
from p2p_gnb.ring.protocol.records import (
    Body,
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
    """`deadline` is the earliest that the current wait can expire. `waiting` has the true one."""

    def __init__(
        self,
        signer: Signer,
        heartbeats: Heartbeats,
        proposal: Record[Proposal],
        totals: Sequence[bytes] = (),
        part: Part | None = None,
    ) -> None:
        """`totals` and `part` are the journal's, if the run is being resumed."""
        self._signer, self._gossip, self._heartbeats = signer, signer.gossip, heartbeats
        self._members = peer_state.seated(signer.gossip, proposal.body)
        self._names, self._id = [*self._members], proposal.digest
        self._rank = peer_state.rank_confirmed(peer_state.confirmation_of(signer.gossip, proposal))
        keys = (seat.member for seat in proposal.body.seats)
        members = dict(zip(self._names, keys, strict=True))
        self.roster = Roster(self._id, members, self._names.index(signer.name))
        self._sums = Sums(signer, proposal, self.roster, totals, part)
        self._finish: Finish | None = None
        self._signatures: dict[str, Record[Body]] = {}
        self._journalled: set[str] = set()  # whose signatures
        self._now = 0.0  # of the latest step
        self._news = 0  # the gossip's, at the last look
        self._is_looking = self._is_finished = self._is_alone = False
        self._since = self._slow_at = self._moved_on_at = self.deadline = float("inf")

    def recall(self, noted: Iterable[Record[Body]], is_alone: bool) -> None:
        """Take the signatures in the journal. A member that `is_alone` waits for no more."""
        self._note_signatures(noted)
        self._is_alone = is_alone

    @property
    def is_working(self) -> bool:
        """Whether this member still owes the others something, and is not waiting for them."""
        return not (self._sums.name or self._is_looking or self._finish or self._is_finished)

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
        self._moved_on_at = now
        self._begin_wait(now)

    def _begin_wait(self, now: float) -> None:
        self._since, self.deadline = now, now + self._signer.federation.silence_s
        # The others are already waiting for a member that has had to say that it is working.
        self._slow_at = now if self._heartbeats.has_said_working else now + self._signer.patience_s

    def _say_once(self, body: Finish | Passed | Reached) -> None:
        if said(self._gossip, type(body), self._signer.name, self._signer.number) != body:
            self._signer.say(body)

    def advance(self, now: float) -> Roster | Summed | Abandoned | Finished | None:
        self._now = now
        # Only a wait for a total can abandon the run. A peer that has every total goes on to sign.
        if self._sums.name:
            return self._advance_sum(now)
        if self._is_looking:
            return self._advance_look(now)
        return self._advance_finish(now) if self._finish else None

    def _advance_look(self, now: float) -> Roster | Abandoned | None:
        if lost := self._look_for_losses():
            return lost
        if self._unheard() and now < self._wait().deadline:
            return None
        self._is_looking, self.deadline = False, float("inf")
        return self.roster

    def _unheard(self) -> list[str]:
        return [name for name in self._names if name not in self._gossip.held(Hello)]

    def _advance_sum(self, now: float) -> Summed | Abandoned | None:
        sums, step = self._sums, self._sums.step
        if self._signer.has_forgotten or sums.has_fallen_behind():
            return Abandoned("this peer's journal has lost the end of the run")
        if pieces := sums.advance():
            self.deadline = float("inf")
            return Summed(pieces)
        if sums.step > step:
            self._begin_wait(now)
        elif now >= self._slow_at:
            self._say_once((Passed if sums.has_passed else Reached)(self._id, step))
        if self._news == self._gossip.news:
            return None
        self._news = self._gossip.news
        return self._look_for_losses()

    def _passed(self) -> list[str]:
        """Return the members that are known to have added to the current sum."""
        passed = self._at(self._sums.step, Passed)
        return [*passed, self._signer.name] if self._sums.has_passed else passed

    def _look_for_losses(self) -> Abandoned | None:
        for name, number in self._members.items():
            if has_restarted(self._gossip, name, number):
                first, awaited = self._first_to_restart(), self._sums.awaited(self._passed())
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

    def _advance_finish(self, now: float) -> Finished | None:
        self._note_signatures(self._gossip.held(Finish).values())
        if ahead := self._at(self._sums.step, Passed, Reached):
            raise FederationError(
                f"{self._signer.name} has finished, but there are more sums at {listed(ahead)}",
                "every member must make the same sums, in the same order",
            )
        unsigned = self._unsigned()
        if not all(self._has_moved_on(name) for name in unsigned):
            self._moved_on_at = now
        # A signature made before moving on may still be on its way.
        may_come = not self._is_alone and now < self._moved_on_at + self._signer.patience_s
        is_in_time = now < self.deadline or now < self._wait().deadline
        if unsigned and may_come and is_in_time:
            if now >= self._slow_at:
                self._journal_signatures()
            return None
        signed = {name: self._signatures[name] for name in self._names if name not in unsigned}
        if others := [name for name, record in signed.items() if record.body != self._finish]:
            raise FederationError(
                f"{listed(others)} wrote results that differ from this site's",
                "use neither; install one release at every site, and all start again",
            )
        self._finish, self._is_finished = None, True
        self._journal_signatures()
        return Finished({name: record.raw for name, record in signed.items()})

    def _journal_signatures(self) -> None:
        """After a restart, those who signed may no longer be there to ask."""
        for name, record in self._signatures.items():
            if name not in self._journalled:
                self._journalled.add(name)
                self._signer.accept(record)

    def _note_signatures(self, records: Iterable[Record[Body]]) -> None:
        """They are kept here, since gossip replaces one if its author signs a later run."""
        for record in records:
            if isinstance(record.body, Finish) and record.body.run == self._id:
                self._signatures[record.author] = record

    def _unsigned(self) -> list[str]:
        return [name for name in self._names if name not in self._signatures]

    def _has_moved_on(self, name: str) -> bool:
        seat = name, self._members[name]
        return has_restarted(self._gossip, *seat) or bool(said(self._gossip, Stop, *seat))

    def waiting(self) -> Waiting | None:
        return self._wait() if self._sums.name or self._is_looking or self._finish else None

    def _wait(self) -> Waiting:
        """A wait expires once no member has done anything for a while, or one is silent so long."""
        heartbeats, federation = self._heartbeats, self._signer.federation
        others = [name for name in self._unsigned() if name != self._signer.name]
        # To a member that has restarted, those that it has yet to hear from are arrivals.
        has_heard_all = all(heartbeats.has_heard(name) for name in others)
        limit_s = federation.silence_s if has_heard_all or self._finish else federation.timeout_s
        deadline = max(self._since, heartbeats.active_at(others)) + limit_s

        passed, silent = self._passed(), []
        needed = [name for name in others if name not in passed] if self._sums.name else []
        for name in needed:
            lost_at = max(self._since, heartbeats.alive_at(name)) + limit_s
            deadline = min(deadline, lost_at)
            if self._now >= lost_at or (heartbeats.is_silent(name) and not self._is_early):
                silent.append(name)
        working = [name for name in heartbeats.working(others) if name not in silent]

        if self._sums.name:
            awaited = listed(silent or working) or self._in_turn()
            what = f"{awaited} to add to the sum of {self._sums.name}"
        elif self._is_looking:
            what = f"{listed(self._unheard())} to come back to the run"
        else:
            what = f"{listed(others)} to sign the receipt (the results are written)"
        waiting = Waiting(what, deadline, limit_s, working=working, silent=silent)
        return waiting.at_most(self._since, federation.longest_wait_s)

    @property
    def _is_early(self) -> bool:
        """Whether the members have yet to have time to say how far they are with this sum."""
        return self._now < self._since + 1.5 * self._signer.patience_s

    def _in_turn(self) -> str:
        if self._is_early and len(self._names) > 2:
            return "the others"
        return listed(self._sums.awaited(self._passed()))
