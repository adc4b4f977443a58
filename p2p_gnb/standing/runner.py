"""Running a standing node's approved studies, one after another, each as `node` would.

How a run ends decides what this site says, and so what happens next:

    signed by every member              Completion   The study is finished.
    any site declines the study         nothing      Every site leaves the run.
    the ledger objects                  Hold         It waits for this site's consent.
    this site's table or disk fails     Hold         It waits for this site's new approval.
    the analysis fails or is refused    Failure      The study is over: a new run would fail too.
    a member is lost, or stops          nothing      It is tried again, once all are back.

A Completion is stored before the journal is erased, so no kill can make a study finish twice.
"""

import math
import shutil
import time
from contextlib import nullcontext
from pathlib import Path

from p2p_gnb.errors import (
    FederationError,
    InputError,
    P2PError,
    PrivacyError,
    RunLost,
    as_p2p_error,
)
from p2p_gnb.node import check, run, session
from p2p_gnb.node.analyse import Results
from p2p_gnb.node.consent import ConsentNeeded
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.node.session import JOURNAL, Node, RunWatcher, Session
from p2p_gnb.privacy.ledger import Ledger
from p2p_gnb.ring.driver import RingDriver
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.standing import results as study_results
from p2p_gnb.standing.network import Network, RunLinks
from p2p_gnb.standing.settings import StandingNode, Unacceptable
from p2p_gnb.standing.statements import (
    Approval,
    Completion,
    Content,
    Decline,
    Failure,
    Hold,
    HoldCause,
    as_reason,
)
from p2p_gnb.standing.study import Study
from p2p_gnb.standing.trail import ERROR, JOINED_RUNS, OBJECTION, Trail
from p2p_gnb.standing.trust import Footprint, Precedents
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted

MAX_RUNS = 5  # that may sum values under one approval; with noise, which each run spends, only one

_RERUN = ", then run the same command again"  # how a hint ends that was written for `node`


class ApprovalNeeded(PrivacyError):
    """The site's approval no longer covers a run of the study, so a person must give another."""


def signed_studies(settings: StandingNode, trail: Trail) -> list[Study]:
    """Return the studies that this site signed but did not finish, and erase needless journals."""
    signed = []
    for folder in settings.runs_folder.glob("[0-9a-f]" * 64):
        if study := trail.study(bytes.fromhex(folder.name)):
            erase_if_over(settings, trail, study)
            if _is_signed(folder):
                signed.append(study)
    return signed


def erase_if_over(settings: StandingNode, trail: Trail, study: Study) -> None:
    """Erase the journal of a study that has ended, unless this site has a signed run to finish."""
    folder = settings.runs_folder / study.id.hex()
    is_given_up = (study.ending and not study.members) or not trail.is_current(study)
    has_finished = trail.peer.name in study.said(Completion)
    if is_given_up or has_finished or (study.ending and not _is_signed(folder)):
        _erase(folder)


def _is_signed(folder: Path) -> bool:
    with events.muting(Topic.RING):
        return Journal(folder / JOURNAL, math.inf).saved.is_signed


def _erase(folder: Path) -> None:
    """Remove a run's journal, which holds its secret and its totals."""
    shutil.rmtree(folder, ignore_errors=True)


class StudyRun(RunWatcher):
    """One attempt at running a study at this site."""

    def __init__(
        self, settings: StandingNode, trail: Trail, network: Network, study: Study
    ) -> None:
        self._settings = settings
        self._trail = trail
        self._network = network
        self._study = study
        self._folder = settings.runs_folder / study.id.hex()
        self._node: Node | None = None
        self._has_joined = False
        self._is_complete = False

    def run(self, links: RunLinks, awaits_all: bool) -> None:
        """Run the study, say how that ended, and close its channel. No error in it is raised."""
        broke_off = False
        try:
            self._take_part(links, awaits_all)
            broke_off = not self._is_complete
        except Exception as raised:
            error = as_p2p_error(raised)
            if not self._is_complete and not (error.secondhand and self._network.should_leave()):
                broke_off = self._report(error)
        self._network.close_run(links, broke_off)

    def _take_part(self, links: RunLinks, awaits_all: bool) -> None:
        node = self._settings.planned(self._study, self._trail)
        self._check_trust(node)
        federation = node.federation._replace(awaits_all=awaits_all)
        node = node._replace(federation=federation, cancelled=self._network.should_leave)
        node = self._node = node.with_tables(self._settings.tables)
        assert node.data
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        opening = session.opened_on(node, self._folder / JOURNAL, nullcontext(lambda: links))
        with opening as held, session.logging_progress():
            run.run_site(node, node.data, held, self)
        if self._is_complete:
            _erase(self._folder)

    @property
    def _is_approved_automatically(self) -> bool:
        answer = self._study.answers.get(self._trail.peer.name)
        return isinstance(answer, Approval) and answer.is_automatic

    def _check_trust(self, node: Node) -> None:
        """Raise if --trust approved the study, and a person has since taken away the grounds."""
        study = self._study
        is_by_trust = self._is_approved_automatically and study.proposer != self._trail.peer.name
        if not is_by_trust or _is_signed(self._folder):
            return
        footprint = Footprint.of(node.federation, node.plan)
        uncovered = Precedents(self._trail, study.id).uncovered_columns(footprint)
        if uncovered or study.proposer not in self._settings.trusted:
            hint = f"run `p2p-gnb review {study.name}`, and approve or decline it"
            raise ApprovalNeeded("--trust no longer covers the study", hint)

    def read(self, rows: SiteRows, held: Session) -> None:
        """Stop for any objection that no person here has seen, before a single count is sent."""
        assert self._node
        joined = self._trail.note(JOINED_RUNS, self._study.id) or {}
        is_past_the_ledger = held.journal.unfinished and any(r in held.ledger.runs for r in joined)
        if is_past_the_ledger or not self._is_approved_automatically:
            return
        for objection in check.objections(self._node, rows, held.ledger):
            logged = "this site's ledger objects to the run"
            error = ConsentNeeded(objection.text, objection.hint, logged)
            error.code = objection.code
            raise error

    def gathering(self) -> None:
        self._has_joined = False
        self._network.set_joined(False)

    def joined(self, roster: Roster, ledger: Ledger) -> None:
        self._has_joined = True
        self._network.set_joined(True)
        runs: dict[str, int] = self._trail.note(JOINED_RUNS, self._study.id) or {}
        if roster.run.hex() in runs:  # it is being resumed
            return
        # A member could otherwise break run after run, and average away the noise of their totals.
        assert self._node
        allowed = MAX_RUNS if self._node.plan.is_exact else 1
        since_ms = self._last_approval_ms()
        recent = [run_id for run_id, time_ms in runs.items() if time_ms >= since_ms]
        if recent and len(ledger.runs.keys() & recent) >= allowed:
            raise ApprovalNeeded(
                f"one approval covers {counted(allowed, 'run')}, and as many have broken off",
                f"to allow more, run `p2p-gnb approve {self._study.name}`",
            )
        runs[roster.run.hex()] = max(int(time.time() * 1000), since_ms)
        self._trail.set_note(JOINED_RUNS, self._study.id, runs, is_durable=True)

    def _last_approval_ms(self) -> int:
        """Return when a person last approved the study here, or 0 if none has."""
        own = [step for step in self._study.steps if step.author == self._trail.peer.name]
        return max((step.time_ms for step in own if step.is_personal_approval), default=0)

    def further_releases(self) -> list[str]:
        return [study_results.delivery_sentence(self._study)]

    def finished(self, ring: RingDriver, results: Results) -> None:
        receipt = results.receipt
        study = self._network.study(self._study.id) or self._study
        # Nobody could verify results without every signature, so such a study is run again.
        if receipt.unsigned or study.is_declined:
            return
        assert self._node
        more_files = study_results.approval_files(study, self._trail)
        for name, data in (more_files | study_results.warnings_file(results.chapters)).items():
            self._node.results_folder().write(name, data)
        error = results.error()
        self._note_error(error)
        failures = [f"{name}: {failure.logged}" for name, failure in results.failed.items()]
        problem = as_reason("; ".join(failures))
        own = receipt.signatures[self._trail.peer.name]
        status = error.status if error else 0
        completion = Completion(receipt.run, tuple(receipt.members), own, status, problem)
        self._say(completion if results.finished else Failure(status, problem))
        self._is_complete = True
        ring.suspend()  # The Completion carries this site's signature, so it need not stay.

    def _report(self, error: P2PError) -> bool:
        """Tell the others whatever they should know of an error. Return whether to try again."""
        name = self._study.name
        hint = error.hint
        # The others may finish a run that this site has signed, so no error here can fail it.
        is_signed = _is_signed(self._folder) and not isinstance(error, FederationError)
        content = Hold(HoldCause.PROBLEM) if is_signed else _verdict(error, self._has_joined)
        if isinstance(error, ConsentNeeded) and error.code:
            self._trail.set_note(OBJECTION, self._study.id, [error.message, error.code], True)
            hint = self._study.how_to_consent(error.code)
        elif isinstance(content, Hold) and content.cause == HoldCause.PROBLEM:
            retry = f"run `p2p-gnb approve {name}`"
            if is_signed:  # and so perhaps over, in which case an approval would start nothing
                retry = "stop `serve` and start it again"
            hint = f"{hint.removesuffix(_RERUN)}; then {retry}".removeprefix("; ")
        if content is None:
            events.warn(Topic.STUDY, f"study {name}: the run broke off: {error.message}")
            return True
        self._note_error(type(error)(error.message, hint))
        self._say(content)
        return False

    def _note_error(self, error: P2PError | None) -> None:
        """Show an error in full, and keep it for `review`. It may quote the site's own rows."""
        if error:
            text = f"study {self._study.name}: {error.message} ({error.hint})"
            events.warn(Topic.STUDY, text, logged="")
        note = [error.message, error.hint, error.status] if error else None
        self._trail.set_note(ERROR, self._study.id, note)

    def _say(self, content: Content) -> None:
        self._trail.say(self._study.id, content, time.time())


def _verdict(error: P2PError, has_joined: bool) -> Hold | Failure | Decline | None:
    """Return what a site says after an error in a run, or None if the run should be tried again."""
    if isinstance(error, Unacceptable):  # it may have been approved while the node was stopped
        return Decline(as_reason(error.message))
    if isinstance(error, ConsentNeeded):
        return Hold(HoldCause.LEDGER)
    if isinstance(error, ApprovalNeeded):
        return Hold(HoldCause.APPROVAL)
    if error.secondhand or isinstance(error, RunLost):
        return None
    if not has_joined and isinstance(error, FederationError):
        return None
    is_of_the_machine = isinstance(error.__cause__, MemoryError | OSError)
    if isinstance(error, InputError) or is_of_the_machine or not has_joined:
        return Hold(HoldCause.PROBLEM)
    return Failure(error.status, as_reason(error.logged))
