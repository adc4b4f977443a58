"""A relay's part in a run. Gossip does the forwarding; this only decides when to leave."""

from p2p_gnb.ring.protocol import peer_state
from p2p_gnb.ring.protocol.outcomes import Finished, Waiting
from p2p_gnb.ring.protocol.peer_state import has_ended, has_restarted, said
from p2p_gnb.ring.protocol.records import Finish, Hello, Proposal, differences
from p2p_gnb.ring.protocol.signer import Signer
from p2p_gnb.text import listed


class Relay:
    def __init__(self, signer: Signer, now: float) -> None:
        self._signer, self._gossip = signer, signer.gossip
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
        if active and (serving or heard != self._heard):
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
        hellos, active = self._gossip.held(Hello), self._active()
        absent = [name for name in self._sites if name not in hellos]
        what = f"{listed(absent)} (here: {listed(active) or 'no site'})" if absent else ""
        remarks = tuple(
            f"{name} {difference}"
            for name, hello in hellos.items()
            if (difference := differences(self._signer.sections, *hello.body[:2]))
        )
        what = what or f"{listed(active or self._sites)} to finish a run"
        return Waiting(what, self.deadline, remarks, self._signer.meets_other_file())
