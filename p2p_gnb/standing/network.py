"""The thread that owns a standing node's links, and runs its state machine against them.

It only moves messages, so the node stays reachable however long a review or a run computes. Other
threads use the machine through the methods here, which hold its lock.
"""

import contextvars
import math
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence

import zmq

from p2p_gnb.ring.diagnosis import link_faults
from p2p_gnb.ring.driver import clock
from p2p_gnb.ring.protocol.records import describe_mismatch
from p2p_gnb.ring.transport.links import (
    Link,
    LinkDown,
    LinkEvent,
    Links,
    LinkUp,
    MessageReceived,
    Neighbour,
)
from p2p_gnb.ring.transport.sockets import POLLIN, SERVING
from p2p_gnb.standing.channels import ChannelLink
from p2p_gnb.standing.exchange import BATCH_BYTES
from p2p_gnb.standing.machine import StandingMachine
from p2p_gnb.standing.settings import StandingNode
from p2p_gnb.standing.statements import MAX_DELIVERY_BYTES, NO_STUDY, Approval, Completion, Delivery
from p2p_gnb.standing.study import Step, Study
from p2p_gnb.standing.trail import DOORBELL, PRESENT, Trail
from p2p_gnb.util import events, files
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed
from p2p_gnb.util.waking import Alarm, Doorbell, Waker

_MESSAGE_BYTES = MAX_DELIVERY_BYTES + 2 * BATCH_BYTES
_SETTLE_S = 0.5  # between two looks at the state, so that a passing one costs nothing
_INTERRUPTIBLE_S = 1.0  # Windows cannot interrupt a wait for a lock, so no wait is longer


class RunLinks:
    """One run's share of the links: its `Transport`, and the `Endpoint` of its channel."""

    def __init__(self, send: Callable[[ChannelLink, bytes], None]) -> None:
        self.bytes_sent = 0
        self._send = send
        self._events: deque[LinkEvent] = deque()
        self.alarm = Alarm()

    # The network's thread calls these three.

    def link_up(self, link: ChannelLink, peer: str) -> None:
        self._post(LinkUp(link))

    def link_down(self, link: ChannelLink) -> None:
        self._post(LinkDown(link))

    def receive(self, link: ChannelLink, data: bytes) -> None:
        self._post(MessageReceived(link, data))

    def _post(self, event: LinkEvent) -> None:
        self._events.append(event)
        self.alarm.ring()

    # The ring's driver calls the rest.

    def wait(self, now: float, longest_s: float, *wakers: Waker) -> None:
        if not self._events:
            watched = [(waker, POLLIN) for waker in (self.alarm, *wakers)]
            zmq.zmq_poll(watched, math.ceil(1000 * longest_s))

    def turn(self, now: float) -> list[LinkEvent]:
        self.alarm.clear()
        return [self._events.popleft() for _ in range(len(self._events))]

    def send(self, link: Neighbour, message: bytes) -> None:
        assert isinstance(link, ChannelLink)
        self.bytes_sent += len(message)
        self._send(link, message)

    def close(self) -> None:
        """Do nothing: the channel stays open until the run's end has been reported."""


class Network:
    """A standing node's links and machine, which run in their own thread from `start` to `stop`.

    That thread calls `on_news` with each new statement, and `on_doorbell` when a command has rung.
    `signed` are the studies whose signed runs this site must finish first.
    """

    def __init__(
        self,
        settings: StandingNode,
        trail: Trail,
        port: socket.socket | None,
        signed: Sequence[Study],
        on_news: Callable[[Study, Step], None],
        on_doorbell: Callable[[], None],
    ) -> None:
        base = settings.base
        self._trail = trail
        self._on_news = on_news
        self._on_doorbell = on_doorbell
        self._machine = StandingMachine(base.federation, trail, settings.timeout_s)
        self._machine.signed = list(signed)
        self._changed = threading.Condition()  # and the machine's lock
        self._alarm = Alarm()
        with files.explained("make", trail.path.with_name(DOORBELL)):
            self._doorbell = Doorbell(trail.path.with_name(DOORBELL))
        serving = base.federation._replace(settings={SERVING: True})
        self._links = Links(serving, base.identity, port, base.proxy, message_bytes=_MESSAGE_BYTES)
        self._usable: set[Neighbour] = set()
        self._log = _StateLog(self._links, trail)
        self._failure: Exception | None = None
        self._is_stopping = False
        run = contextvars.copy_context().run  # so that its events reach this peer's log
        self._thread = threading.Thread(target=run, args=[self._serve], name="links", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._alarm.ring()
        self._thread.join()
        self._links.close()
        self._doorbell.close()
        self._alarm.close()

    def fail(self, error: Exception) -> None:
        """Have the node stop with an error that one of its threads met."""
        with self._changed:
            self._failure = error
            self._changed.notify()

    def _serve(self) -> None:
        try:
            idle_s = 0.0
            while not self._is_stopping:
                longest_s = min(idle_s, self._doorbell.interval_s)
                self._links.wait(clock(), longest_s, self._alarm, *self._doorbell.wakers)
                if self._links.was_woken_by(self._alarm):
                    self._alarm.clear()
                has_rung = all(map(self._links.was_woken_by, self._doorbell.wakers))
                with self._changed:
                    if has_rung:
                        self._doorbell.clear()
                        self._machine.send_own_statements()
                        self._on_doorbell()
                    idle_s = self._turn(clock())
        except Exception as error:
            self.fail(error)

    def _turn(self, now: float) -> float:
        """Take in all that has happened and act on it. Return how long the next turn can wait."""
        machine = self._machine
        for event in self._links.turn(now):
            self._take(event)
        sends = machine.step(now)
        for link, data in sends:
            assert isinstance(link, Link)
            self._links.send(link, data)
        if machine.wanted and not machine.running:
            self._changed.notify()
        for study, step in machine.news:
            text = f"study {study.name}: {step.text}"
            is_routine = isinstance(step.body, Approval | Completion | Delivery)
            events.info(Topic.STUDY, "" if is_routine else text, text)
            self._on_news(study, step)
        machine.news.clear()
        return min(machine.idle_s(now), self._log.update(machine, now))

    def _take(self, event: LinkEvent) -> None:
        link = event.link
        if isinstance(event, LinkUp):
            assert isinstance(link, Link)
            own, far = self._links.greeting, link.greeting
            if mismatch := describe_mismatch(own.sections, far.protocol, far.sections, relay=True):
                events.warn(Topic.RING, f"{link.peer} {mismatch}, so that link is not used")
                return
            events.debug(Topic.LINK, f"linked with {link.peer}")
            self._usable.add(link)
            self._machine.link_up(link, link.peer, far.is_serving)
        elif link in self._usable and isinstance(event, LinkDown):
            events.debug(Topic.LINK, f"the link with {link.peer} is down")
            self._usable.remove(link)
            self._machine.link_down(link)
        elif link in self._usable and isinstance(event, MessageReceived):
            self._machine.receive(link, event.message)

    # Other threads call the rest.

    def study(self, study_id: bytes) -> Study | None:
        with self._changed:
            return self._machine.study(study_id)

    def is_running(self, study: Study) -> bool:
        """Return whether this site is running a study, or is about to resume its signed run."""
        with self._changed:
            studies = [self._machine.running, *self._machine.signed]
        return any(other and other.id == study.id for other in studies)

    def wait_for_a_study(self, longest_s: float) -> bool:
        """Wait up to `longest_s` for a study that should run here. Return whether there is one."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._machine.wanted, longest_s)
            if self._failure:
                raise self._failure
            return self._machine.wanted is not None

    def open_next_run(self) -> tuple[Study, RunLinks, bool]:
        """Wait for a study to run here. Return it, its links, and whether to await all sites."""
        with self._changed:
            while not self.wait_for_a_study(_INTERRUPTIBLE_S):
                pass
            study = self._machine.wanted
            assert study
            links = RunLinks(self._send_for_run)
            self._machine.open_run(study, links)
            self._alarm.ring()
            return study, links, not self._machine.is_hurried

    def _send_for_run(self, link: ChannelLink, data: bytes) -> None:
        with self._changed:
            self._machine.channels.send(link, data)
        self._alarm.ring()

    def set_joined(self, has_joined: bool) -> None:
        with self._changed:
            self._machine.set_joined(has_joined)
        self._alarm.ring()

    def should_leave(self) -> bool:
        with self._changed:
            return self._failure is not None or self._machine.should_leave

    def close_run(self, links: RunLinks, broke_off: bool) -> None:
        with self._changed:
            self._machine.close_run(clock(), broke_off)
            links.alarm.close()
        self._alarm.ring()


class _StateLog:
    """Says who is connected and what each open study awaits, in the log and to the commands."""

    def __init__(self, links: Links, trail: Trail) -> None:
        self._links = links
        self._trail = trail
        self._present: dict[str, bytes] | None = None
        self._lines: set[str] = set()  # those that are true, and have been logged
        self._has_started = False  # At the first look, no link has had time to come up.
        self._report_at: float | None = 0.0

    def update(self, machine: StandingMachine, now: float) -> float:
        """Report any change once it has lasted a moment. Return how soon to be called again."""
        if self._report_at is None:
            self._report_at = now + _SETTLE_S
        if now < self._report_at:
            return self._report_at - now
        self._report_at = None
        present = machine.present
        if present != self._present:
            self._present = present
            self._trail.set_note(PRESENT, NO_STUDY, {n: id_.hex() for n, id_ in present.items()})
        lines = self._true_lines(machine, present) if self._has_started else []
        self._has_started = True
        for line in lines:
            if line not in self._lines:
                events.info(Topic.WAITING, line)
        self._lines = set(lines)
        return math.inf if lines else _SETTLE_S

    def _true_lines(self, machine: StandingMachine, present: dict[str, bytes]) -> list[str]:
        away = [peer.name for peer in self._trail.peers if peer.name not in present]
        lines = [f"waiting for {listed(away)} to connect" if away else "every peer is connected"]
        lines += [f"{problem}: {hint}" for problem, hint in link_faults(self._links)]
        lines += [f"study {each.name}: {each.state(present)}" for each in machine.open.values()]
        return lines
