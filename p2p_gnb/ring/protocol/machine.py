"""The protocol as a plain object: messages, requests and the time go in, and actions come out.

Theory of operation
-------------------

`Machine` opens no socket, writes no file and reads no clock. Its driver gives it what arrives
(`link_up`, `link_down`, `receive`) and what the program wants (`start`, `add`, `finish`, `leave`).
The driver then calls `step`, and carries out the `Actions` that it returns. So the tests can run
real machines on a simulated network, and replay any failure from a seed.

All that peers tell each other is signed records (records.py), which gossip copies from peer to
peer (gossip.py). A message only changes which records are held, and `step` then acts on them. So
what a peer does next depends on its records and the time, and never on the order of their arrival.
A lost, repeated or late message needs no case of its own.

A site goes through these phases:

    reading --start--> Gathering --roster--> Run: sum, sum, ... finish --> leaving --> left
                           ^                  |                               ^
                           +---- abandoned ---+          any error or expiry -+

    reading     The site is reading its table. It forwards records, and says that it is working.
    Gathering   The sites agree on a roster, by Hello, Proposal and Confirmation (gathering.py).
    Run         Masked running totals (Laps) travel to the last member, which sends out the Total.
                At the end, each member signs its results in a Finish (run.py).
    leaving     The peer stays a moment, until its neighbours hold every Finish and Stop.

A run is abandoned when it can no longer finish, as when a member restarts without its journal. The
peer then draws a new secret and gathers again. A relay has one phase, `Relay`, in place of
Gathering and Run.

Every wait has a deadline, which heartbeats extend while another peer is working (heartbeats.py).
Shorter delays are multiples of the *patience*, which is about the time that a record takes to go
round a busy ring (signer.py).
"""

import os
from typing import NamedTuple

from p2p_gnb.config.keys import Identity
from p2p_gnb.config.peers import WORKING_TIMEOUTS, Federation
from p2p_gnb.errors import FederationError, P2PError
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.gathering import Gathering, why_absent
from p2p_gnb.ring.protocol.gossip import LinkId, Send
from p2p_gnb.ring.protocol.heartbeats import (
    Heartbeats,
    has_ended,
    has_restarted,
    hello_numbers,
    said,
)
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Outcome, Waiting
from p2p_gnb.ring.protocol.records import Digest, Finish, Hello, Proposal, Record, Stop
from p2p_gnb.ring.protocol.run import Addend, Run
from p2p_gnb.ring.protocol.signer import Begin, Entropy, JournalEntry, Saved, Signer
from p2p_gnb.util.sodium import derive
from p2p_gnb.util.text import duration, listed


class Actions(NamedTuple):
    """The I/O that the state machine asks its driver to do, in the order of the fields.

    Nothing may be sent before the `writes` are on disk. The `totals` are journalled last, so that
    no other peer waits for this one's disk. If there are totals but no outcome, the sum has more
    pieces, and the driver must step again at once.
    """

    writes: list[JournalEntry]
    sends: list[Send]
    outcomes: list[Outcome]
    totals: list[bytes]


class Machine:
    """One peer's state machine for the whole protocol.

    Every `now` is in seconds since 1970, and must never run backwards. `entropy(n)` returns n
    random bytes, and is replaced only by tests.
    """

    def __init__(
        self, federation: Federation, identity: Identity, now: float, entropy: Entropy = os.urandom
    ) -> None:
        self._signer = Signer(federation, identity, entropy)
        self._gossip = self._signer.gossip
        self._heartbeats = Heartbeats(self._signer, now)
        self._peer = federation.peer_with(identity.public_key)
        self._inputs = b""
        self._outcomes: list[Outcome] = []
        self._error: P2PError | None = None
        self._leave_by: float | None = None
        self._phase: Gathering | Run | Relay | None = None
        self._last_number = 0  # the hello number of a newer process with this key, if there is one
        self._losses_left = (
            federation.tolerated_losses
        )  # restarts still allowed without a lost member
        self._is_alone = False  # whether it resumed a signed run too late to find the others
        self.has_started = False
        self.resumed = False
        self.had_signed = False

    def inputs_digest(self, rows_digest: bytes) -> bytes:
        """Return a hash of everything that must be unchanged for a run to be resumed."""
        sections = (section.value for section in self._signer.sections)
        protocol = records.PROTOCOL.to_bytes(4)
        return derive("inputs", protocol, self._peer.public_key, rows_digest, *sections)

    def start(self, rows_digest: bytes, saved: Saved, now: float) -> None:
        """Announce that this peer is ready, resuming any `saved` run on these rows and settings."""
        self._inputs = self.inputs_digest(rows_digest)
        if self._peer.relay:
            self._phase = Relay(self._signer, self._heartbeats, now)
        else:
            awaits_all = self._signer.federation.awaits_all
            self._phase = Gathering(self._signer, self._heartbeats, now, awaits_all)
        self.has_started = True
        self.resumed = bool(saved.begin.secret) and saved.begin.inputs == self._inputs
        if self.resumed:
            self._resume(saved)
        else:
            self._signer.begin(saved.begin.number, self._inputs, now)
        self._check_own_records(now)

    def _resume(self, saved: Saved) -> None:
        raws = [note.raw for note in saved.notes]
        if saved.totals:  # The last total is published again, in case no other peer has it.
            raws.append(saved.totals[-1])
        journalled = [records.decode(raw, self._gossip.names) for raw in raws]
        self._signer.resume(saved.begin, journalled, saved.vector.sequence if saved.vector else 0)
        self.had_signed = saved.is_signed
        # After so long the others have finished or given up, and a signed run can do without them.
        self._is_alone = self.had_signed and saved.age_s > self._signer.federation.silence_s
        for note, record in zip(saved.notes, journalled, strict=False):
            if note.accepted and isinstance(record.body, Proposal):
                proposal = Record(
                    record.author, record.number, record.body, record.digest, note.raw
                )
                run = Run(self._signer, self._heartbeats, proposal, saved.totals, saved.vector)
                run.restore_signatures(journalled, self._is_alone)
                self._join(run)

    def link_up(self, link: LinkId, peer: str) -> None:
        self._gossip.link_up(link, peer)

    def link_down(self, link: LinkId) -> None:
        self._gossip.link_down(link)

    def receive(self, link: LinkId, data: bytes, now: float) -> None:
        self._heartbeats.hear(self._gossip.receive(link, data), now)
        if self._phase:
            self._check_own_records(now)

    def _check_own_records(self, now: float) -> None:
        """Check for records that show an incomplete journal, or a newer process with this key."""
        name = self._signer.name
        latest = self._gossip.latest[name]
        self._signer.check_stamps(latest)
        if self.resumed:  # a neighbour keeps the stamp of a lap that it has dropped
            self._signer.check_stamps(*self._gossip.own_stamps_shown)
        number = int.from_bytes(latest[:8])
        if number > self._signer.number:
            # A newer process holds this key. Leave without signing anything more.
            self._last_number = number
            self._error = FederationError(
                f"another process has joined with the key of {name}, "
                "or this node's state folder was lost",
                "run one node for each key; if there is no other, start this one again",
            )
            self._leave(now, 0)

    def await_members(self, now: float) -> None:
        """Wait to hear from every member of a resumed run. The outcome is Roster or Abandoned."""
        if isinstance(self._phase, Run):
            self._phase.await_members(now)

    def add(self, addend: Addend, now: float) -> None:
        """Add a vector to the run's next sum. The outcome is Summed or Abandoned."""
        if isinstance(self._phase, Run):
            self._phase.add(addend, now)

    def finish(self, files: tuple[Digest, ...], now: float) -> None:
        """Sign the digests of the result files. The outcome is Finished."""
        if isinstance(self._phase, Run):
            self._phase.finish(files, now)

    def leave(self, error: P2PError | None, now: float) -> None:
        """End the run for good, and tell the others of any error. The outcome is Left."""
        phase = self._phase
        patience_s = self._signer.patience_s
        if phase is None:
            return
        if error is None:
            self._leave(now, 0 if self._is_alone else 4 * patience_s)
            return
        if self.had_signed:
            # The wrong program may be replaying it. Say nothing, so that the right one still can.
            self._error = error
            self._leave(now, 0)
            return
        run = phase.roster.run if isinstance(phase, Run) else b""
        self._signer.say(Stop(run, error.status, error.logged[:900]))
        self._error = error
        # A resumed member may fail before its links are up.
        self._leave(now, patience_s if run or self._gossip.neighbours else 0)

    def _leave(self, now: float, linger_s: float) -> None:
        self._phase = None
        self._leave_by = now + linger_s
        self._gossip.start_leaving()
        if self._error and not self.had_signed:
            self._erase_journal()

    def _erase_journal(self) -> None:
        """Erase the journal and its secret key, keeping only the number of the latest Hello."""
        self._signer.start_journal(Begin(max(self._last_number, self._signer.number)))

    @property
    def replayable(self) -> int:
        """How many totals, saved before a restart, have yet to be read back from the journal."""
        return self._phase.replayable if isinstance(self._phase, Run) else 0

    @property
    def sum_bytes(self) -> int:
        """The bytes of running and finished totals sent so far, including forwarded ones."""
        return self._gossip.sum_bytes

    def waiting(self) -> Waiting | None:
        return self._phase.waiting() if self._phase else None

    def _is_working(self) -> bool:
        if isinstance(self._phase, Run):
            return self._phase.is_working
        return not self.has_started and not self._peer.relay

    def step(self, now: float) -> Actions:
        """Act on the records held and on the time, and return what the driver must now do."""
        self._heartbeats.tick(now)
        try:
            self._advance(now)
        except P2PError as error:
            self.leave(error, now)
        if self._phase or not self.has_started:
            self._heartbeats.beat(self._is_working(), is_reading=not self.has_started)
        sends = list(self._gossip.flush(now))
        if self._leave_by is not None and (now >= self._leave_by or self._gossip.is_handed_over()):
            self._leave_by = None
            sends += self._gossip.goodbyes()
            if not self._error:  # The journal was kept so that a restart could resend the Finish.
                self._erase_journal()
            self._outcomes.append(Left(self._error))
        actions = Actions(self._signer.writes, sends, self._outcomes, self._signer.totals)
        self._signer.writes = []
        self._signer.totals = []
        self._outcomes = []
        return actions

    def _advance(self, now: float) -> None:
        phase, signer = self._phase, self._signer
        if isinstance(phase, Gathering):
            if signer.has_lost_records:
                self._gather_again(now)
            elif proposal := phase.advance(now):
                signer.accept(proposal)
                self._join(Run(signer, self._heartbeats, proposal))
        elif phase and (outcome := phase.advance(now)):
            self._outcomes.append(outcome)
            if isinstance(outcome, Abandoned):
                self._gather_again(now)
            elif isinstance(outcome, Finished):
                return
        self._check_deadline(now)

    def _check_deadline(self, now: float) -> None:
        """If the current wait has timed out, raise an error, or start again with a quorum."""
        phase = self._phase
        if phase is None or now < phase.deadline:
            return
        waiting = phase.waiting()
        if waiting is None or now < waiting.deadline:
            return
        expiry = _timeout_error(waiting, self._signer.federation, isinstance(phase, Run))
        can_go_on = isinstance(phase, Run) and phase.can_spare_a_member and self._losses_left
        if waiting.is_longest or not can_go_on:  # a member that is working is never left out
            raise expiry
        self._losses_left -= 1
        self._outcomes.append(Abandoned(expiry.message))
        self._gather_again(now, awaiting_all=False)

    def _gather_again(self, now: float, awaiting_all: bool = True) -> None:
        """Drop the current run, draw a new secret, and look for a new roster."""
        self.had_signed = self._is_alone = False
        self._gossip.drop_lap(self._signer.name)
        self._signer.begin(self._signer.number, self._inputs, now)
        awaiting_all = awaiting_all and self._signer.federation.awaits_all
        self._phase = Gathering(self._signer, self._heartbeats, now, awaiting_all)
        self._advance(now)

    def _join(self, run: Run) -> None:
        self._phase = run
        self._outcomes.append(run.roster)


class Relay:
    """The state of a peer that has no data and only forwards. It decides when that peer leaves."""

    def __init__(self, signer: Signer, heartbeats: Heartbeats, now: float) -> None:
        self._signer = signer
        self._gossip = signer.gossip
        self._heartbeats = heartbeats
        self._sites = [peer.name for peer in signer.federation.sites]
        self._has_seen_run = False  # a run in progress; one that was already over does not count
        self._latest_stamps: list[bytes | None] = []
        self.deadline = now + signer.federation.timeout_s

    def _active(self) -> list[str]:
        """Return the sites that have said Hello, and have not finished or stopped since."""
        hellos = self._gossip.held(Hello)
        here = (name for name in self._sites if name in hellos)
        return [name for name in here if not has_ended(self._gossip, name, hellos[name].number)]

    def advance(self, now: float) -> Finished | None:
        """Return Finished once the sites' run is over. While they are active, defer the timeout."""
        gossip = self._gossip
        active = self._active()
        serving = not gossip.neighbours.isdisjoint(active)
        stamps = [gossip.latest.get(name) for name in self._sites]
        self._has_seen_run |= bool(active)
        is_working = now < self._heartbeats.unfinished_work_at() + self._signer.federation.silence_s
        if is_working or (active and (serving or stamps != self._latest_stamps)):
            # Sites have deadlines of their own; outlast them, and the roster that may follow.
            self.deadline = now + self._signer.federation.timeout_s + 6 * self._signer.patience_s
        self._latest_stamps = stamps
        for proposal in gossip.held(Proposal).values():
            members = hello_numbers(gossip, proposal.body).items()
            finishes = [said(gossip, Finish, name, number) for name, number in members]
            signed = [finish is not None and finish.run == proposal.digest for finish in finishes]
            restarted = any(has_restarted(gossip, name, number) for name, number in members)
            if all(signed) and not restarted and self._has_seen_run and not serving:
                return Finished({})
            if any(signed) and now >= self.deadline:
                return Finished({})
        return None

    def waiting(self) -> Waiting:
        signer, heartbeats = self._signer, self._heartbeats
        here = [name for name in self._active() if not heartbeats.is_silent(name)]
        signed = self._gossip.held(Finish)
        absent = [name for name in self._sites if name not in here and name not in signed]
        if absent:
            what = f"{listed(absent)} (here: {listed(here) or 'no site'})"
        else:
            what = f"{listed(here or self._sites)} to finish a run"
        return Waiting(
            what,
            self.deadline,
            signer.federation.timeout_s,
            why_absent(signer, heartbeats, self._sites),
            heartbeats.working(absent),
            files_differ=signer.has_met_other_config(),
        )


def _timeout_error(waiting: Waiting, federation: Federation, is_in_run: bool) -> FederationError:
    """Return the error for a wait that has expired, with the hint that best fits its cause."""
    parts = [f"gave up after waiting {duration(waiting.limit_s)} for {waiting.what}"]
    hint = (
        "agree on a time with them and start again; "
        "to wait longer, give --timeout or set `timeout` in peers.yaml"
    )
    if waiting.is_longest:
        parts.append(
            f"no wait lasts more than {WORKING_TIMEOUTS} times the timeout, even for a busy site"
        )
        hint = (
            "ask them whether their work will end; "
            "if so, start again at every site with a longer `timeout`"
        )
    elif is_in_run:
        if waiting.silent:
            are = "are" if len(waiting.silent) > 1 else "is"
            parts.append(f"{listed(waiting.silent)} {are} lost: stopped, frozen or cut off")
        hint = "ask them what the end of their node.log says, then start again at every site"
    elif waiting.files_differ:
        hint = "send one peers.yaml to every site, and start again"
    elif federation.quorum:
        hint += "; or a quorum of the others may have run before this site started"
    return FederationError("; ".join([*parts, *waiting.remarks[:8]]), hint)
