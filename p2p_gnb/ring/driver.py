"""The ring as blocking calls: join a run, make any number of sums, and finish.

This is the shell around the protocol's state machine. It feeds the machine messages and the time,
and carries out the writes and sends that the machine asks for. Journal entries always reach the
disk before anything made from them is sent.
"""

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Self, TypeVar, cast

from p2p_gnb.batch import Array
from p2p_gnb.config.keys import Identity
from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import FederationError, InputError, P2PError
from p2p_gnb.ring.diagnosis import WaitReporter
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import vectors
from p2p_gnb.ring.protocol.machine import Machine
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Outcome, Roster, Summed
from p2p_gnb.ring.protocol.records import Digest
from p2p_gnb.ring.protocol.run import Addend
from p2p_gnb.ring.protocol.vectors import Segment
from p2p_gnb.ring.transport.links import LinkDown, LinkUp, Neighbour, Transport
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed
from p2p_gnb.util.waking import Alarm

T = TypeVar("T")
_Request = Callable[[float], None]  # a method of the machine, to be called with the current time

_TICK_S = 0.2  # the longest sleep between two steps of the machine
_AWAY_S = 0.05  # how long the caller may be away before the background thread takes over
_EPOCH = time.time() - time.monotonic()


class RunAbandoned(Exception):
    """The run was given up, for the reason in the message. The caller may join a new one."""


class RingDriver:
    """This peer's connection to the ring. In a `with` block: `join`, `sum` repeatedly, `finish`.

    Leaving the block normally ends the run, and so does any P2PError but an InputError. After any
    other exception, such as Ctrl-C or a full disk, the journal on disk is kept so that the run can
    be resumed. It is also kept after any error in a resumed run that this peer had signed.

    `replayable` is the number of totals, one for each piece of a vector, that the journal holds
    from before a restart and that `sum` has yet to return.
    """

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        links: Transport,
        journal: Journal,
        cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._machine = Machine(federation, identity, clock())
        self._journal = journal
        self._links = links
        self._reporter = WaitReporter(self._links, federation)
        self._loop = _EventLoop(self._machine, self._links, journal, self._reporter, cancelled)
        self._member_count = 0
        self._route = ""  # this member's part in every sum, in words for the log
        self._has_left = False
        self.replayable = 0

    @property
    def has_resumed(self) -> bool:
        """Whether this peer took up an unfinished run from its journal."""
        return self._machine.resumed

    @property
    def had_signed(self) -> bool:
        """Whether this peer had signed the run's results before it was restarted."""
        return self._machine.had_signed

    @property
    def how_to_finish(self) -> str:
        """The hint for any error that keeps a restarted peer from finishing a run it had signed."""
        return (
            "finish it just as it was started, with the same command and files (no other site is "
            f"needed); or to give that run up, delete {self._journal.path}"
        )

    def __enter__(self) -> Self:
        return self

    def join(self, rows_digest: bytes = b"") -> Roster:
        """Wait until the sites have agreed on a run, and return its id and members.

        `rows_digest` is a hash of this site's rows. An unfinished run is resumed only if that is
        unchanged. Until the first call, the other peers are told that this site is busy.
        """
        start = None if self._machine.has_started else partial(self._start, rows_digest)
        roster = self._await(Roster, start)
        self._member_count = len(roster.members)
        self._route = _describe_route(roster)
        events.info(Topic.RING, "", logged=_describe_ring(roster))
        return roster

    def _start(self, rows_digest: bytes, now: float) -> None:
        journal = self._journal
        saved = journal.saved
        if saved.is_signed and saved.begin.inputs != self._machine.inputs_digest(rows_digest):
            raise InputError(
                "this site signed a run's results but was stopped before it finished, and the "
                "table or peers.yaml has changed since; that run would lose its reports if a new "
                "one began",
                self.how_to_finish,
            )
        self._machine.start(rows_digest, saved, now)
        self.replayable = self._machine.replayable
        if self.had_signed:
            events.info(
                Topic.RESUMED,
                "resuming a run that this site has signed, only to finish writing its files; "
                "for a new run, start the node again afterwards "
                f"(to give this one up, delete {journal.path})",
            )
        elif self.has_resumed:
            events.info(Topic.RESUMED, "resuming this peer's unfinished run")
        elif journal.unfinished:
            events.info(
                Topic.RING,
                "the data or peers.yaml changed since the unfinished run, so a new run begins",
            )

    def look_round(self) -> None:
        """Wait to hear from every member of a resumed run, and raise RunAbandoned if it is over.

        Without this call, the caller would find that out only after replaying the journal's sums.
        """
        self._await(Roster, self._machine.await_members)

    def sum(
        self, name: str, segments: Sequence[Segment], premise: str = "", shapes: Sequence[str] = ()
    ) -> list[Array]:
        """Add `segments` to those of the other members, and return one array of totals for each.

        Every member gets the same totals, or an error unless all give the same `name`, `premise`
        (any text that they must agree on) and `shapes` (the arrays described in words). While a
        restarted peer is catching up, totals come from its journal and the values are not used.
        """
        addend = Addend(name, vectors.pack(segments), premise, shapes)
        piece_count = len(addend.pieces)
        replayed = min(self.replayable, piece_count)
        self.replayable -= replayed
        bytes_before = self._machine.sum_bytes
        total = self._await(Summed, partial(self._machine.add, addend)).pieces
        del addend  # It is as large as the total, so free it before unpacking.
        self._log_sum(name, self._machine.sum_bytes - bytes_before, piece_count, replayed)
        return vectors.unpack(total, segments, self._member_count)

    def _log_sum(self, name: str, bytes_sent: int, piece_count: int, replayed: int) -> None:
        if replayed == piece_count:
            detail = "replayed from the journal, so no running total was received or passed on"
        else:
            route = self._route
            if replayed:
                from_journal = f"replayed {replayed} of {piece_count} pieces from the journal"
                route = f"{from_journal}, and for the rest {route}"
            elif piece_count > 1:
                route = f"for each of {piece_count} pieces, {route}"
            detail = f"sent {bytes_sent} bytes ({route})"
        events.debug(Topic.SUMMED, f"summed {name}; {detail}")

    def finish(self, digests: Mapping[str, bytes]) -> dict[str, bytes]:
        """Sign the digests of the result files, and return each member's signed record by name.

        A member whose signature does not arrive in time is left out.
        """
        files = tuple(Digest(name, digest) for name, digest in digests.items())
        return self._await(Finished, partial(self._machine.finish, files)).signatures

    def relay(self) -> None:
        """Forward the sites' messages until they have finished a run."""
        self._await(Finished, partial(self._start, b""))

    def leave(self, error: P2PError | None) -> None:
        """End the run for good, and tell the others of any error."""
        while self._machine.has_started and not self._has_left:
            outcome = self._next_outcome(partial(self._machine.leave, error))
            if isinstance(outcome, KeyboardInterrupt):
                raise outcome

    def suspend(self) -> None:
        """Leave the run open for resuming: the `with` block will end without ending the run."""
        self._has_left = True

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None or (isinstance(error, P2PError) and not isinstance(error, InputError)):
                self.leave(error)
        finally:
            self._loop.stop()
            events.debug(Topic.LEFT, f"sent {self._links.bytes_sent} bytes in all")

    def _await(self, kind: type[T], request: _Request | None = None) -> T:
        """Return the machine's next outcome, which is of this kind, or raise what ended the run."""
        outcome = self._next_outcome(request)
        if isinstance(outcome, BaseException):
            raise outcome
        if isinstance(outcome, Left) and outcome.error:
            if self.had_signed:
                raise type(outcome.error)(outcome.error.message, self.how_to_finish)
            raise self._reporter.with_proxy_fault(outcome.error)
        if isinstance(outcome, Abandoned):
            self.replayable = 0
            raise RunAbandoned(outcome.reason)
        assert isinstance(outcome, kind), outcome
        return outcome

    def _next_outcome(self, request: _Request | None) -> Outcome | BaseException:
        outcome = self._loop.next_outcome(request)
        self._has_left = isinstance(outcome, Left | BaseException)
        return outcome


def _describe_ring(roster: Roster) -> str:
    """Return the log's line for the order of the ring: "the ring is ana -> ben -> cleo -> ana"."""
    names = list(roster.members)
    text = "the ring is " + " -> ".join([*names, names[0]])
    if roster.at_once and len(names) > 2:
        text += (
            f", but each member passes its masked values straight to {names[-1]}, "
            "since at least half of the members have no address"
        )
    return text


def _describe_route(roster: Roster) -> str:
    """Return words for who sends this member the running total of a sum, and who gets it next."""
    names = list(roster.members)
    senders = [names[position] for position in roster.senders]
    if not senders:
        received = "started a masked running total"
    elif len(senders) == 1:
        received = f"received the masked running total from {senders[0]}, added to it"
    else:
        received = f"received masked running totals from {listed(senders)}, added to them"
    if roster.recipient is not None:
        return f"{received} and passed it on to {names[roster.recipient]}"
    return f"{received} and sent the finished total to {listed(names[:-1])}"


def clock() -> float:
    """Return the seconds since 1970, by a clock that never runs backwards."""
    return _EPOCH + time.monotonic()


class _EventLoop:
    """Runs the state machine against the real links, journal and clock.

    A caller that waits for an outcome runs the loop in its own thread, which spares each sum two
    thread switches. While the caller is away computing, a background thread runs it, so that this
    peer still forwards for the others. Only the holder of `_lock` touches the machine, the links or
    the journal.
    """

    def __init__(
        self,
        machine: Machine,
        links: Transport,
        journal: Journal,
        reporter: WaitReporter,
        cancelled: Callable[[], bool],
    ) -> None:
        self._machine = machine
        self._links = links
        self._journal = journal
        self._reporter = reporter
        self._cancelled = cancelled
        self._outcomes: deque[Outcome | BaseException] = deque()
        self._unsaved_totals: list[bytes] = []
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._alarm = Alarm()  # wakes the background thread from its poll of the links
        self._away_since: float | None = time.monotonic()  # None while the caller wants the loop
        self._polled_at = 0.0
        self._is_over = False
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,  # so that its events reach this peer's log
            args=[self._run_in_background],
            name="ring",
            daemon=True,
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._away_since = None
        self._alarm.ring()
        self._thread.join()
        self._close()
        self._alarm.close()

    def next_outcome(self, request: _Request | None) -> Outcome | BaseException:
        """Make any `request` of the machine, and run the loop until there is an outcome.

        An exception in the loop, in either thread, is returned and not raised.
        """
        self._away_since = None
        if self._lock.locked():
            self._alarm.ring()
        with self._lock:
            self._run(lambda: bool(self._outcomes), request)
            outcome = self._outcomes.popleft()
            self._away_since = time.monotonic()
        return outcome

    def _run_in_background(self) -> None:
        while not self._stopped.wait(_AWAY_S):
            since = self._away_since
            if since and time.monotonic() > since + _AWAY_S and self._lock.acquire(blocking=False):
                try:
                    self._alarm.clear()
                    self._run(lambda: self._away_since is None, None, self._alarm)
                finally:
                    self._lock.release()

    def _run(self, until: Callable[[], bool], request: _Request | None, *alarms: Alarm) -> None:
        if self._is_over:
            return
        try:
            if request:
                request(clock())
                self._reporter.restart()
            # A replay never waits, so without this it would never serve the links.
            if clock() > self._polled_at + _AWAY_S:
                self._receive(0)
            self._step()
            while not (self._is_over or until()):
                self._receive(_TICK_S, *alarms)
                self._step()
        except BaseException as error:  # The machine may be in mid-step, so it is not used again.
            self._outcomes.appendleft(error)
            self._is_over = True
        if self._is_over:
            self._close()

    def _close(self) -> None:
        self._links.close()
        self._journal.close()

    def _save_totals(self) -> None:
        if self._unsaved_totals:
            self._journal.keep(self._unsaved_totals)
            self._unsaved_totals = []

    def _receive(self, longest_s: float, *alarms: Alarm) -> None:
        """Wait up to `longest_s` for news from the links, and give it to the machine."""
        if self._cancelled():
            raise FederationError("the run was cancelled").as_secondhand()
        self._save_totals()
        self._links.wait(clock(), longest_s, *alarms)
        now = clock()
        self._polled_at = now
        for event in self._links.turn(now):
            if isinstance(event, LinkUp):
                events.debug(Topic.LINK, f"linked with {event.link.peer}")
                self._machine.link_up(event.link, event.link.peer)
            elif isinstance(event, LinkDown):
                events.debug(Topic.LINK, f"the link with {event.link.peer} is down")
                self._machine.link_down(event.link)
            else:
                self._machine.receive(event.link, event.message, now)

    def _step(self) -> None:
        """Step the machine and carry out its actions, with the writes before the sends."""
        self._save_totals()
        now = clock()
        writes, sends, outcomes, self._unsaved_totals = self._machine.step(now)
        if writes:
            self._journal.write(writes)
        self._journal.touch(now)
        for link, data in sends:
            self._links.send(cast(Neighbour, link), data)
        if self._reporter.is_due(now):
            self._reporter.report(self._machine.waiting(), now)
        self._outcomes += outcomes
        self._is_over = bool(outcomes) and isinstance(outcomes[-1], Left)
        if self._unsaved_totals and not outcomes:  # One piece is summed, and more are to come.
            self._reporter.restart()
            self._step()
