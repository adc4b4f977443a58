"""The protocol as a plain object: messages, requests and the time go in; actions come out.

    Gathering --roster--> Run: sum, sum, ... finish --> leaving --> left
        ^                  |                               ^
        +---- abandoned ---+          any error or expiry -+

A relay has one phase of its own in place of the first two.

Inputs only change what is held. `step` then acts on it, so what a peer does next is a function
of its records and the time, and never of the order in which they came.
"""

import os
from typing import NamedTuple

from p2p_gnb.errors import FederationError, P2PError
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.gathering import Gathering
from p2p_gnb.ring.protocol.gossip import LinkId, Send
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Outcome, Waiting
from p2p_gnb.ring.protocol.records import Digest, Proposal, Record, Stop
from p2p_gnb.ring.protocol.relay import Relay
from p2p_gnb.ring.protocol.run import Run
from p2p_gnb.ring.protocol.signer import Begin, Entropy, Entry, Saved, Signer
from p2p_gnb.ring.protocol.summing import Addend
from p2p_gnb.sodium import derive
from p2p_gnb.text import duration


class Actions(NamedTuple):
    """To be carried out in this order: nothing may leave before the writes are on disk.

    Any `totals` are journalled last, so that nobody waits for that. If they come without an
    outcome, the sum has more pieces: step again at once.
    """

    writes: list[Entry]
    sends: list[Send]
    outcomes: list[Outcome]
    totals: list[bytes]


class Machine:
    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        rows_digest: bytes,
        saved: Saved,
        now: float,
        entropy: Entropy = os.urandom,
    ) -> None:
        """`now` is in seconds since 1970, and must never run backwards."""
        signer = self._signer = Signer(federation, identity, entropy)
        self._gossip = signer.gossip
        sections = (section.value for section in signer.sections)
        protocol = records.PROTOCOL.to_bytes(4)  # a run is never resumed under another
        self._inputs = derive("inputs", protocol, identity.public_key, rows_digest, *sections)
        self._outcomes: list[Outcome] = []
        self._error: P2PError | None = None
        self._leave_by: float | None = None
        relay = federation.peer_with(identity.public_key).relay
        self._phase: Gathering | Run | Relay | None
        self._phase = Relay(signer, now) if relay else Gathering(signer, now)
        self._last_number = 0
        self._losses_left = federation.losses_borne
        self.resumed = bool(saved.begin.secret) and saved.begin.inputs == self._inputs
        if self.resumed:
            self._resume(saved)
        else:
            signer.begin(saved.begin.number, self._inputs, now)

    def _resume(self, saved: Saved) -> None:
        raws = [note.raw for note in saved.notes]
        raws += [saved.totals[-1]] if saved.totals else []  # nobody else may have it
        noted = [records.decode(raw, self._gossip.names) for raw in raws]
        self._signer.resume(saved.begin, noted, saved.part.sequence if saved.part else 0)
        for note, record in zip(saved.notes, noted, strict=False):
            if note.accepted and isinstance(record.body, Proposal):
                proposal = Record(
                    record.author, record.number, record.body, record.digest, note.raw
                )
                self._join(Run(self._signer, proposal, saved.totals, saved.part))

    def link_up(self, link: LinkId, peer: str) -> None:
        self._gossip.link_up(link, peer)

    def link_down(self, link: LinkId) -> None:
        self._gossip.link_down(link)

    def receive(self, link: LinkId, data: bytes, now: float) -> None:
        name, number = self._signer.name, self._signer.number
        fresh = self._gossip.receive(link, data)
        self._signer.check_memory(self._gossip.latest[name])
        if self.resumed:  # a neighbour keeps the stamp of a lap that it has dropped
            self._signer.check_memory(*self._gossip.shown_of_mine)
        twins = [record for record in fresh if record.author == name and record.number > number]
        if twins and self._phase:
            # A newer process holds this key. Leave without signing anything more.
            self._last_number = max(record.number for record in twins)
            self._error = FederationError(
                f"another process has joined with the key of {name}, or this one's state was lost",
                "run one node for each key; if there is no other, start this one again",
            )
            self._leave(now, 0)

    def look_round(self, now: float) -> None:
        """Wait for news of each member of a resumed run. Roster or Abandoned follows."""
        if isinstance(self._phase, Run):
            self._phase.look_round(now)

    def add(self, addend: Addend, now: float) -> None:
        """Add to the run's next sum. Summed or Abandoned follows."""
        if isinstance(self._phase, Run):
            self._phase.add(addend, now)

    def finish(self, files: tuple[Digest, ...], now: float) -> None:
        """Sign the digests of the results. Finished follows."""
        if isinstance(self._phase, Run):
            self._phase.finish(files, now)

    def leave(self, error: P2PError | None, now: float) -> None:
        """End the run for good, telling the others of any error. Left follows."""
        phase, patience_s = self._phase, self._signer.patience_s
        if phase is None:
            return
        if error is None:
            self._leave(now, 4 * patience_s)
            return
        run = phase.roster.run if isinstance(phase, Run) else b""
        self._signer.say(Stop(run, error.status, error.logged[:900]))
        self._error = error
        # A resumed member may fail before its links are up.
        self._leave(now, patience_s if run or self._gossip.neighbours else 0)

    def _leave(self, now: float, linger_s: float) -> None:
        self._phase, self._leave_by = None, now + linger_s
        self._gossip.start_leaving()
        if self._error:
            self._erase()

    def _erase(self) -> None:
        self._signer.start_journal(Begin(max(self._last_number, self._signer.number)))

    @property
    def replayable(self) -> int:
        return self._phase.replayable if isinstance(self._phase, Run) else 0

    @property
    def sum_bytes(self) -> int:
        return self._gossip.sum_bytes

    def waiting(self) -> Waiting | None:
        return self._phase.waiting() if self._phase else None

    def step(self, now: float) -> Actions:
        try:
            self._advance(now)
        except P2PError as error:
            self.leave(error, now)
        sends = list(self._gossip.flush(now))
        if self._leave_by is not None and (now >= self._leave_by or self._gossip.is_handed_over()):
            self._leave_by = None
            sends += self._gossip.goodbyes()
            if not self._error:  # kept until now, so that a restart could resend the signature
                self._erase()
            self._outcomes.append(Left(self._error))
        actions = Actions(self._signer.writes, sends, self._outcomes, self._signer.totals)
        self._signer.writes, self._outcomes, self._signer.totals = [], [], []
        return actions

    def _advance(self, now: float) -> None:
        phase, signer = self._phase, self._signer
        if isinstance(phase, Gathering):
            if signer.has_forgotten:
                self._gather_again(now)
            elif proposal := phase.advance(now):
                signer.accept(proposal)
                self._join(Run(signer, proposal))
        elif phase and (outcome := phase.advance(now)):
            self._outcomes.append(outcome)
            if isinstance(outcome, Abandoned):
                self._gather_again(now)
            elif isinstance(outcome, Finished):
                return
        phase = self._phase
        if phase and now >= phase.deadline and (waiting := phase.waiting()):
            expiry = _expiry(waiting, signer.federation)
            if not (isinstance(phase, Run) and phase.can_spare_a_member and self._losses_left):
                raise expiry
            self._losses_left -= 1
            self._outcomes.append(Abandoned(expiry.message))
            self._gather_again(now, awaiting_all=False)

    def _gather_again(self, now: float, awaiting_all: bool = True) -> None:
        self._gossip.drop_lap(self._signer.name)
        self._signer.begin(self._signer.number, self._inputs, now)
        self._phase = Gathering(self._signer, now, awaiting_all)
        self._advance(now)

    def _join(self, run: Run) -> None:
        self._phase = run
        self._outcomes.append(run.roster)


def _expiry(waiting: Waiting, federation: Federation) -> FederationError:
    message = f"gave up after waiting {duration(federation.timeout_s)} for {waiting.what}"
    hint = "agree on a time with them and start again, or wait longer with --timeout or `timeout`"
    if waiting.files_differ:
        hint = "send one peers.yaml to every site, and start again"
    elif federation.quorum:
        hint += "; a quorum may also have gone ahead before this site came"
    return FederationError("; ".join([message, *waiting.remarks[:8]]), hint)
