"""A standing node's decisions as a plain object: messages and the time go in, and sends come out.

It opens no socket and reads no clock, so the tests can run real machines on a simulated network.
Its owner tells it what arrives, and when this site's run opens, begins and closes. The owner then
calls `step`, makes the sends, and runs the study that is `wanted`.
"""

import os

from p2p_gnb.config.peers import Federation
from p2p_gnb.ring.protocol.gossip import LinkId, Message, Send
from p2p_gnb.ring.protocol.records import Malformed, encode
from p2p_gnb.ring.protocol.signer import Entropy, patience_s
from p2p_gnb.standing.channels import PLAIN, ChannelLink, Channels, Endpoint
from p2p_gnb.standing.exchange import UPDATE, Exchange
from p2p_gnb.standing.schedule import Schedule
from p2p_gnb.standing.statements import NO_STUDY, Approval, Completion, Content, Presence, Statement
from p2p_gnb.standing.study import Step, Study
from p2p_gnb.standing.trail import Trail

_TICK_S = 0.2  # between steps, while some timer is running
_MAX_ENDED_KEPT = 8  # in memory, since statements about a study come for a while after its end


class StandingMachine:
    """One peer's state machine. Every `now` is in seconds since 1970, and never runs backwards.

    `news` collects each new statement with its study, for the owner to empty. `signed` has the
    studies whose results this site had signed when it was stopped: it finishes those first.
    """

    def __init__(
        self,
        federation: Federation,
        trail: Trail,
        timeout_s: float | None = None,
        entropy: Entropy = os.urandom,
    ) -> None:
        name = trail.peer.name
        self._trail = trail
        self._exchange = Exchange(trail, self._accept)
        self._check_s = 2 * patience_s(federation)
        self._check_at = 0.0
        self._started_ms = 0
        self._serving_links: set[LinkId] = set()
        self._last_own = trail.last_number
        self._ended: dict[bytes, Study] = {}
        self._endpoint: Endpoint | None = None
        self._has_joined = False
        self._has_outstayed = False  # whether it is still in the run of a study that has failed
        self._decided_on: object = None  # who was present at the last decision, if that still holds
        self.channels = Channels(federation, name, entropy)
        self.schedule = Schedule(federation, name, timeout_s)
        self.open: dict[bytes, Study] = {}
        self.news: list[tuple[Study, Step]] = []
        self.signed: list[Study] = []
        self.running: Study | None = None
        self.is_hurried = False  # whether a quorum has already waited for the other sites
        self.wanted: Study | None = None
        for study_id in trail.open_ids():
            if study := trail.study(study_id):
                self._keep(study)

    def link_up(self, link: LinkId, peer: str, is_serving: bool = True) -> None:
        self._decided_on = None
        self.channels.link_up(link, peer, is_serving)
        if is_serving:
            self._serving_links.add(link)
            self._exchange.link_up(link, peer)

    def link_down(self, link: LinkId) -> None:
        self.channels.link_down(link)
        self._serving_links.discard(link)
        self._exchange.link_down(link)

    def receive(self, link: LinkId, data: bytes) -> None:
        if data[:1] == UPDATE and link in self._serving_links:
            self._exchange.receive(link, memoryview(data)[1:])
        else:
            self.channels.receive(link, data)

    def study(self, study_id: bytes) -> Study | None:
        return self._in_memory(study_id) or self._trail.study(study_id)

    def _in_memory(self, study_id: bytes) -> Study | None:
        return self.open.get(study_id) or self._ended.get(study_id)

    def _accept(self, statement: Statement[Content]) -> None:
        """Store a statement from a neighbour, or raise Malformed if it has no place here."""
        known = self.study(statement.study)
        study = known.with_statement(statement) if known else Study.of(statement)
        if not self._trail.is_current(study):
            raise Malformed("it was proposed to other peers")
        self._trail.add(statement)
        self._note(study, statement.key)

    def send_own_statements(self) -> None:
        """Take in and send whatever the node or a command has newly added to the trail."""
        for number, study_id, key in self._trail.own_since(self._last_own):
            self._last_own = number
            study = self._trail.study(study_id, self._in_memory(study_id))
            if study and key in study.keys and self._trail.is_current(study):
                self._note(study, key)
                self._exchange.push(self._trail.raw(key))

    def _note(self, study: Study, key: bytes) -> None:
        self._keep(study)
        step = next(step for step in study.steps if step.key == key)
        self.news.append((study, step))
        if isinstance(step.body, Approval):
            self.schedule.resume(study.id)

    def _keep(self, study: Study) -> None:
        self._decided_on = None
        if self.running and self.running.id == study.id:
            self.running = study
        if not study.ending:
            self.open[study.id] = study
            return
        self.open.pop(study.id, None)
        self.schedule.forget(study.id)
        self._ended[study.id] = study
        if len(self._ended) > _MAX_ENDED_KEPT:
            del self._ended[next(iter(self._ended))]

    @property
    def present(self) -> dict[str, bytes]:
        """The id of the study that each reachable peer is running, or NO_STUDY, by its name."""
        return {name: presence.study for name, presence in self._exchange.present.items()}

    def open_run(self, study: Study, endpoint: Endpoint) -> None:
        """Note that this site is starting a study, whose ring messages go to `endpoint`."""
        self.running = self.study(study.id) or study
        free = self.schedule.free_approvers(study, self._exchange.present)
        self.is_hurried = bool(study.terms.quorum) and len(free) < len(study.sites)
        self._endpoint = endpoint
        self.channels.open(study.id, endpoint)
        self._hand_over_signatures()

    def set_joined(self, has_joined: bool) -> None:
        """Note whether the members of this site's run are agreed."""
        self._has_joined = has_joined

    @property
    def should_leave(self) -> bool:
        """Whether this site should leave its run: it is over, or not begun and not wanted."""
        if self.running is None:
            return False
        if self.running.is_declined or self._has_outstayed:
            return True
        if self._has_joined:
            return False
        return self.wanted is None or self.wanted.id != self.running.id

    def close_run(self, now: float, broke_off: bool = False) -> None:
        """Note that this site's run is over. If it `broke_off`, it is tried again after a pause."""
        assert self.running
        study_id = self.running.id
        self.send_own_statements()  # so that the run's end is known before this site seems free
        self.channels.close(study_id)
        self.signed = [study for study in self.signed if study.id != study_id]
        if broke_off and study_id in self.open:
            self.schedule.pause(study_id, now)
        self.running = self.wanted = self._endpoint = self._decided_on = None
        self._has_joined = self._has_outstayed = self.is_hurried = False

    def _hand_over_signatures(self) -> None:
        """Give this site's run the signatures of any members that have finished it and left."""
        if self.running and self._endpoint:
            for name, completion in self.running.said(Completion).items():
                link = ChannelLink(None, name, b"")
                self._endpoint.link_up(link, name)
                self._endpoint.receive(link, encode(Message((completion.signature,))))
                self._endpoint.link_down(link)

    def step(self, now: float) -> list[Send]:
        """Act on the statements held and on the time, and return the messages to send."""
        exchange, channels = self._exchange, self.channels
        if now >= self._check_at:
            self._check_at = now + self._check_s
            self.send_own_statements()
            exchange.check_links()
            channels.tell_again()
            # Not at once, since a member that is about to meet the same error should report it.
            self._has_outstayed = self.running is not None and self.running.has_failed
            self._hand_over_signatures()
        self._started_ms = self._started_ms or int(now * 1000)
        presence = Presence(
            self._started_ms,
            exchange.neighbours,
            self._has_joined,
            self.is_hurried,
            channels.has_plain_links,
        )
        exchange.announce(self.running.id if self.running else NO_STUDY, presence, now)

        # Most steps only pass on a run's messages, and leave nothing new to decide.
        if exchange.present is not self._decided_on or self.schedule.has_timers:
            self._decide(now)
        return [*exchange.flush(), *channels.flush(now)]

    def _decide(self, now: float) -> None:
        """Choose the study to run, and the channels in which to forward."""
        present = self._decided_on = self._exchange.present
        self.wanted = self.schedule.choose(self.open.values(), present, now)
        if self.signed:  # It waits to hear from someone, who may hold the other signatures.
            self.wanted = self.signed[0] if len(present) > 1 or self.running else None

        in_use = {presence.study for presence in present.values()} - {NO_STUDY}
        if any(presence.body.has_plain_links for presence in present.values()):
            in_use.add(PLAIN)
        if self.wanted and not self.running:  # that channel is about to get this site's own run
            in_use.discard(self.wanted.id)
        # A peer that only dials out is on nobody's path.
        self.channels.forward_only(sorted(in_use) if self._trail.peer.address else ())

    def idle_s(self, now: float) -> float:
        """Return how long the next step can wait, if nothing arrives."""
        has_timers = self.schedule.has_timers or self.channels.is_forwarding
        return _TICK_S if has_timers else max(0.0, self._check_at - now)
