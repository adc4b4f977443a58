"""The thread that does a standing node's chores: it answers proposals, reviews, and delivers.

The site's table is read for a study only when someone at the site asks, or when it has been
approved. Otherwise any peer could write a study that fails if some patient is in the table, and
learn that from the notice of a problem, with nobody at the site knowing.
"""

import contextvars
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from p2p_gnb.errors import PrivacyError, as_p2p_error
from p2p_gnb.node import check
from p2p_gnb.node.check import Finding
from p2p_gnb.node.locations import TableLocations
from p2p_gnb.node.session import Node
from p2p_gnb.standing import results, runner
from p2p_gnb.standing.network import Network
from p2p_gnb.standing.settings import StandingNode, Unacceptable
from p2p_gnb.standing.statements import (
    MAX_PENDING,
    Approval,
    Completion,
    Content,
    Decline,
    Delivery,
    Failure,
    Hold,
    HoldCause,
    StudyProposal,
    as_reason,
)
from p2p_gnb.standing.study import ID_DIGITS, Step, Study
from p2p_gnb.standing.trail import FINDINGS, SAVED, Trail
from p2p_gnb.standing.trust import Footprint, Precedents
from p2p_gnb.util import events
from p2p_gnb.util.events import Event, Level, Progress, Topic

_DELIVERY_TURN_S = 10.0  # after which the next member sends the results, if none has


class Duties:
    """A queue of chores, and the thread that does them once `start` has been called."""

    def __init__(self, settings: StandingNode, trail: Trail) -> None:
        self._settings = settings
        self._trail = trail
        self._name = trail.peer.name
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._deliver_at: dict[bytes, float] = {}
        self._requests: set[int] = set()  # those that are in the queue
        self._beyond_trust: set[bytes] = set()  # the studies that a later approval may cover

    def start(self, network: Network) -> None:
        self._network = network
        trail = self._trail
        saved = trail.notes(SAVED)
        unsaved = [id_ for id_ in trail.delivered_ids() if id_ not in saved]
        for study_id in trail.open_ids():
            self._queue(self._consider, study_id)
        for study_id in trail.undelivered_ids():
            self._queue(self._plan_delivery, study_id)
        for study_id in unsaved:
            self._queue(self._settle, study_id)
        self.on_doorbell()
        run = contextvars.copy_context().run  # so that its events reach this peer's log
        threading.Thread(target=run, args=[self._work], name="duties", daemon=True).start()

    def on_news(self, study: Study, step: Step) -> None:
        is_own = step.author == self._name
        if isinstance(step.body, StudyProposal):
            self._queue(self._consider, study.id)
        elif is_own and step.is_personal_approval:
            self._chores.put(self._reconsider)
        elif is_own and isinstance(step.body, Completion):
            self._queue(self._plan_delivery, study.id)
        elif isinstance(step.body, Delivery | Decline | Failure):
            self._queue(self._settle, study.id)

    def after_run(self, study: Study) -> None:
        self._queue(self._settle, study.id)

    def on_doorbell(self) -> None:
        for number, study_id in self._trail.requests().items():
            if number not in self._requests:
                self._requests.add(number)
                self._chores.put(partial(self._answer_request, number, study_id))

    def _queue(self, chore: Callable[[Study], None], study_id: bytes) -> None:
        self._chores.put(partial(self._do, chore, study_id))

    def _do(self, chore: Callable[[Study], None], study_id: bytes) -> None:
        """Do a chore on a study as it now stands. If that fails, the next start tries again."""
        try:
            if study := self._network.study(study_id):
                chore(study)
        except Exception as raised:
            error = as_p2p_error(raised)
            text = f"study {study_id.hex()[:ID_DIGITS]}: {error.message} ({error.hint})"
            events.warn(Topic.STUDY, text)

    def _work(self) -> None:
        try:
            while True:
                due = min(self._deliver_at.values(), default=math.inf)
                wait_s = max(0, due - time.monotonic()) if self._deliver_at else None
                with suppress(Empty):
                    self._chores.get(timeout=wait_s)()
                for study_id, at in list(self._deliver_at.items()):
                    if at <= time.monotonic():
                        del self._deliver_at[study_id]
                        self._do(self._deliver, study_id)
        except Exception as error:
            self._network.fail(error)

    def _say(self, study: Study, content: Content) -> None:
        self._trail.say(study.id, content, time.time())

    # Answering proposals.

    def _consider(self, study: Study) -> None:
        """Decline a study that may never run here, or approve one that trust covers.

        The run itself then checks the table and the ledger, before this site sends anything.
        """
        has_problem = study.holds.get(self._name) == HoldCause.PROBLEM
        is_open_to_trust = self._name not in study.answers or has_problem
        if not self._trail.peer.is_site or study.ending or not is_open_to_trust:
            return
        node = self._planned_or_declined(study)
        if node is None:
            return
        footprint = Footprint.of(node.federation, node.plan)
        if study.proposer == self._name:  # whoever proposed it had this site's key
            obstacle = ""
        elif study.proposer in self._settings.trusted:
            obstacle = Precedents(self._trail, study.id).why_not_covered(footprint)
            if obstacle:
                self._beyond_trust.add(study.id)
        else:
            obstacle = f"{study.proposer} is not named by --trust"
        if obstacle:
            text = f"study {study.name} needs an answer here, since {obstacle}"
            events.info(Topic.STUDY, f"{text}: run `p2p-gnb review {study.name}`")
            return
        footprint.record(self._trail, study.id, is_personal=study.proposer == self._name)
        self._say(study, Approval(is_automatic=True))

    def _reconsider(self) -> None:
        """Look again at trusted peers' studies, since a person's approval may now cover them."""
        for study_id in self._trail.open_ids():
            if study_id in self._beyond_trust:
                self._queue(self._consider, study_id)
        self._beyond_trust = set()

    def _planned_or_declined(self, study: Study) -> Node | None:
        """Return the node that would run a study, or else decline it, without reading a row."""
        proposer = next(peer for peer in self._trail.peers if peer.name == study.proposer)
        reason = f"{study.proposer} already has {MAX_PENDING} proposals open, which is the limit"
        if study.id not in self._trail.open_ids(proposer.public_key)[MAX_PENDING:]:
            try:
                return self._settings.planned(study, self._trail)
            except Unacceptable as refusal:
                reason = refusal.message
        self._say(study, Decline(as_reason(reason)))
        return None

    def _answer_request(self, number: int, study_id: bytes) -> None:
        self._do(partial(self._review, number), study_id)
        self._trail.drop_request(number)
        self._requests.discard(number)

    def _review(self, request: int, study: Study) -> None:
        """Check a study against the table. Of a problem, tell the others only that there is one."""
        if study.ending:  # its table's summary may still explain a warning or a failure
            node = self._settings.planned(study, self._trail)
        elif planned := self._planned_or_declined(study):
            node = planned
        else:
            return
        findings, summary = _check_table(node, self._settings.tables)
        self._trail.set_note(FINDINGS, study.id, [request, findings, summary])
        has_problem = any(f.status and f.status != PrivacyError.status for f in findings)
        is_idle = not (study.ending or self._network.is_running(study))
        if has_problem and is_idle and self._name not in study.holds:
            self._say(study, Hold(HoldCause.PROBLEM))

    # Delivering results.

    def _plan_delivery(self, study: Study) -> None:
        """Have the first member send the results at once, and each later one only if none has."""
        if not study.is_delivered:
            turn = study.said(Completion)[self._name].members.index(self._name)
            self._deliver_at[study.id] = time.monotonic() + turn * _DELIVERY_TURN_S

    def _deliver(self, study: Study) -> None:
        if not (study.is_delivered or self._name in study.said(Decline)):
            folder = self._settings.results_folder(study)
            run = study.said(Completion)[self._name].run
            self._say(study, results.sealed(folder, study, run))

    def _settle(self, study: Study) -> None:
        """Once a study is over here, erase its journal and write any results that were sent.

        A member has its own, unless it was cut off before the last signature reached it.
        """
        if study.is_delivered:
            self._deliver_at.pop(study.id, None)
        if not study.ending or self._network.is_running(study):
            return
        runner.erase_if_over(self._settings, self._trail, study)
        if not study.is_delivered or self._trail.note(SAVED, study.id):
            return
        readers = study.members.union(peer.name for peer in study.recipients)
        if self._name in readers and self._name not in study.said(Completion):
            folder = self._settings.results_folder(study)
            results.save(study, self._trail, self._settings.base.federation, folder)
            events.info(Topic.STUDY, f"study {study.name}: the results are in {folder}")
        self._trail.set_note(SAVED, study.id, True)


def _check_table(planned: Node, tables: TableLocations) -> tuple[list[Finding], str]:
    """Read the table as a run would, and return what is found and a summary of the columns."""
    summary_text = ""
    findings: list[Finding] = []

    def keep(event: Event | Progress) -> None:
        if isinstance(event, Event) and event.shown and event.level >= Level.WARNING:
            findings.append(Finding(event.shown, "the run would go ahead"))
        elif isinstance(event, Event) and event.topic == Topic.READ:
            findings.append(Finding(event.shown))

    try:
        with events.listening(keep, alone=True):
            node = planned.with_tables(tables)
            assert node.data
            rows, summary = check.read_with_summary(node, node.data)
            summary_text = summary.as_text()
            findings += summary.suspicions
            findings += check.of_cells(node, rows)
            findings += check.of_ledger(node, rows, lists_changes=False)
    except Exception as error:  # Someone else wrote the study, and it must not stop the node.
        findings.append(Finding.of(as_p2p_error(error)))
    return findings, summary_text
