"""A relay's part in a run. Gossip does the forwarding; this only decides when to leave."""

from p2p_gnb.ring.protocol import peer_state
from p2p_gnb.ring.protocol.gathering import why_absent
from p2p_gnb.ring.protocol.heartbeats import Heartbeats
from p2p_gnb.ring.protocol.outcomes import Finished, Waiting
from p2p_gnb.ring.protocol.peer_state import has_ended, has_restarted, said
from p2p_gnb.ring.protocol.records import Finish, Hello, Proposal
from p2p_gnb.ring.protocol.signer import Signer
from p2p_gnb.text import listed


class Relay:
    def __init__(self, signer: Signer, heartbeats: Heartbeats, now: float) -> None:
        self._signer, self._gossip, self._heartbeats = signer, signer.gossip, heartbeats
        self._sites = [peer.name for peer in signer.federation.sites]
        self._witnessed = False  # a run in progress; one that was already over does not count
        self._heard: list[bytes | None] = []
        self.deadline = now + signer.federation.timeout_s

    def _active(self) -> list[str]:
        hellos = self._gossip.held(Hello)
        here = (name for name in self._sites if name in hellos)
        return [name for name in here if not has_ended(self._gossip, name, hellos[name].number)]

    def advance(self, now: float) -> Finished | None:
        gossip, active = self._gossip, self._active()
        serving = not gossip.neighbours.isdisjoint(active)
        heard = [gossip.latest.get(name) for name in self._sites]
        self._witnessed |= bool(active)
        is_working = now < self._heartbeats.unfinished_work_at() + self._signer.federation.silence_s
        if is_working or (active and (serving or heard != self._heard)):
            # Sites have deadlines of their own; outlast them, and the roster that may follow.
            self.deadline = now + self._signer.federation.timeout_s + 6 * self._signer.patience_s
        self._heard = heard
        for proposal in gossip.held(Proposal).values():
            seats = peer_state.seated(gossip, proposal.body).items()
            finishes = (said(gossip, Finish, *seat) for seat in seats)
            signed = [finish is not None and finish.run == proposal.digest for finish in finishes]
            over = all(signed) and not any(has_restarted(gossip, *seat) for seat in seats)
            if (over and self._witnessed and not serving) or (any(signed) and now >= self.deadline):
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
            files_differ=signer.meets_other_file(),
        )
