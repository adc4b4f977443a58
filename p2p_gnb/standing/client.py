"""What `propose`, `review`, `approve` and `decline` do. They use the trail, and open no port.

A statement that is made while the node is stopped is kept, and sent when the node next starts.
"""

import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from p2p_gnb.config.keys import Identity
from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import InputError, P2PError, PrivacyError, error_for
from p2p_gnb.node.check import Finding
from p2p_gnb.node.plan import Plan
from p2p_gnb.output.folder import Folder
from p2p_gnb.standing import results, statements, study_file
from p2p_gnb.standing.statements import (
    MAX_PENDING,
    MAX_REASON,
    Approval,
    Completion,
    Decline,
    Failure,
    HoldCause,
    StudyProposal,
)
from p2p_gnb.standing.study import Study, when
from p2p_gnb.standing.trail import (
    CONSENTS,
    ERROR,
    FINDINGS,
    JOINED_RUNS,
    NODE,
    OBJECTION,
    PRESENT,
    SERVE_LOCK,
    Trail,
)
from p2p_gnb.standing.trust import Footprint
from p2p_gnb.util import events, files
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed, printable, quoted

_MIN_DIGITS = 4  # of an id, as it may be typed
_QUIET_S = 1.0  # shorter waits are not worth a line
_REPEAT_S = 600.0
_MIN_POLL_S = 0.005
_MAX_POLL_S = 0.25


class Client:
    """One peer's view of its standing federation, through the audit trail in its `state` folder."""

    def __init__(self, federation: Federation, identity: Identity, state: Path | None) -> None:
        self.federation = federation
        self.state = state or identity.default_state_folder()
        self.peer = federation.peer_with(identity.public_key)
        self.trail = Trail.in_folder(self.state, federation, identity)
        try:
            self._check_peers_of_node()
        except InputError:
            self.close()
            raise

    def _check_peers_of_node(self) -> None:
        started_with = self.trail.note(NODE)
        is_same = not started_with or started_with["peers"] == self.trail.peers_digest.hex()
        if not is_same and self.is_serving:
            raise InputError(
                f"the node of {self.peer.name} is running with other peers than this command has",
                "if peers.yaml has changed, stop `serve` and start it again; then retry",
            )

    def close(self) -> None:
        self.trail.close()

    @property
    def is_serving(self) -> bool:
        return files.is_locked(self.state / SERVE_LOCK)

    @property
    def how_to_serve(self) -> str:
        if self.trail.note(NODE):
            return f"start `p2p-gnb serve` with this key and the state folder {self.state}"
        return (
            f"no node has ever used the state folder {self.state}, so give the --state of this "
            "peer's `serve`; or if it has none, start `p2p-gnb serve`"
        )

    def warn_unless_serving(self, consequence: str) -> None:
        if not self.is_serving:
            text = f"the node of {self.peer.name} is not running, so {consequence}"
            events.warn(Topic.NODE, f"{text}: {self.how_to_serve}")

    def studies(self) -> list[Study]:
        studies = map(self.trail.study, self.trail.all_ids())
        return [study for study in studies if study]

    def find(self, typed: str) -> Study:
        """Return the one study whose id begins with what was typed."""
        start = typed.strip().lower()
        if len(start) < _MIN_DIGITS:
            hint = f"give at least its first {_MIN_DIGITS} digits, from `p2p-gnb studies`"
            raise InputError(f"{quoted(typed)} is too short for a study's id", hint)
        ids = [id_ for id_ in self.trail.all_ids() if id_.hex().startswith(start)]
        if len(ids) > 1:
            whole = listed([id_.hex() for id_ in ids], word="or")
            raise InputError(f"{len(ids)} studies have ids that begin {start}", f"give {whole}")
        study = self.trail.study(ids[0]) if ids else None
        if study is None:
            hint = "`p2p-gnb studies` lists the ids"
            if not self.is_serving:
                hint = f"to hear of new studies, {self.how_to_serve}"
            raise InputError(f"there is no study {quoted(typed)} here", hint)
        return study

    def plan_of(self, study: Study) -> tuple[Federation, Plan]:
        """Return the federation and the plan with which this site's node would run a study."""
        timeout_s = (self.trail.note(NODE) or {}).get("timeout_s")
        return study_file.read(self.trail.proposal(study), self.federation, timeout_s)

    def _refreshed(self, study: Study) -> Study:
        return self.trail.study(study.id, study) or study

    def state_of(self, study: Study) -> str:
        """Return a study's state in words, naming any peer that is awaited."""
        if not (study.ending or self.trail.is_current(study)):
            return "lapsed, since the peers have changed"
        present = self.trail.note(PRESENT) if not study.ending and self.is_serving else None
        return study.state(present and {name: bytes.fromhex(id_) for name, id_ in present.items()})

    def history(self, study: Study) -> list[str]:
        """Return every statement about a study, and every run of it here, in order of time."""
        lines = [(step.time_ms, step.text) for step in study.steps]
        for run, time_ms in (self.trail.note(JOINED_RUNS, study.id) or {}).items():
            lines.append((time_ms, f"{self.peer.name} joined the run {run[:8]}"))
        return [f"{when(time_ms)}: {text}" for time_ms, text in sorted(lines)]

    # Proposing.

    def propose(self, proposal: StudyProposal, again: bool = False) -> Study:
        """Publish a proposal, unless this peer has made it before and does not want it `again`."""
        if self.peer.relay:
            hint = "use the key of a site or an analyst"
            raise InputError(f"{self.peer.name} is a relay, which cannot propose a study", hint)
        latest = None
        for attempt in count():
            proposal = proposal._replace(attempt=attempt)
            study_id = statements.study_id(self.peer.public_key, proposal)
            if not (earlier := self.trail.study(study_id)):
                break
            latest = earlier
        if latest and not (again and latest.ending):
            if latest.ending:
                text = f"this study ended on {when(latest.ending.time_ms)}"
                events.info(Topic.STUDY, f"{text}; only --again (or again=True) runs it afresh")
            return latest
        if len(self.trail.open_ids(self.peer.public_key)) >= MAX_PENDING:
            raise InputError(
                f"{self.peer.name} has {MAX_PENDING} proposals open, which is the limit",
                "wait for some to end, or withdraw one with `p2p-gnb decline ID --reason TEXT`",
            )
        self.trail.say(study_id, proposal, time.time())
        study = self.trail.study(study_id)
        assert study
        return study

    def await_results(self, study: Study, folder: Path) -> P2PError | None:
        """Wait for a study to end, and write its results to `folder`, or raise why it has none.

        Return an error if only some of its analyses have results.
        """
        wait = _Wait()
        while True:
            study = self._refreshed(study)
            ending = study.ending
            if ending and not isinstance(ending.body, Completion):
                raise self._error_of(study)
            if ending and self._has_saved(study, folder):
                assert isinstance(ending.body, Completion)
                _pass_on_warnings(study, folder)
                return self._error_of(study) if ending.body.status else None
            wait.sleep(partial(self._awaited, study))

    def _has_saved(self, study: Study, folder: Path) -> bool:
        if self.peer.name in study.said(Completion) and results.has_results(folder, study):
            return True
        if not study.is_delivered or (self.peer.name in study.members and Folder(folder).is_held):
            return False
        results.save(study, self.trail, self.federation, folder)
        return True

    def _awaited(self, study: Study) -> str:
        self._check_peers_of_node()  # under other peers, the study would never run
        if not self.is_serving:
            return f"waiting for the node of {self.peer.name}: {self.how_to_serve}"
        if members := list(study.said(Completion)):
            return f"waiting for {listed(members, word='or')} to send the results of {study.name}"
        return f"study {study.name}: {self.state_of(study)}"

    def _error_of(self, study: Study) -> P2PError:
        """Return the error for a study that has ended without all its results."""
        ending = study.ending
        assert ending
        if isinstance(ending.body, Decline):
            hint = "propose a revised file; or, if the sites now agree to this one, give --again"
            return PrivacyError(f"study {study.name} was {self.state_of(study)}", hint)
        assert isinstance(ending.body, Completion | Failure)
        if own := self.own_error(study):
            return error_for(ending.body.status)(f"study {study.name}: {own.text}", own.hint)
        hint = (
            f"ask {ending.author}, where `p2p-gnb review {study.name}` says why, and what to change"
        )
        return error_for(ending.body.status)(f"study {study.name} {self.state_of(study)}", hint)

    def own_error(self, study: Study) -> Finding | None:
        """Return this site's whole account of why a study failed or is on hold, if it has one."""
        error = self.trail.note(ERROR, study.id)
        return _for_a_steward(Finding(*error), study) if error else None

    # Answering.

    def findings(self, study: Study) -> tuple[list[Finding], str]:
        """Have the node check a study here. Return what it finds, and a summary of the table."""
        findings, summary = [], ""
        if self.is_serving:
            number = self.trail.request_review(study.id)
            wait = _Wait()
            while number in self.trail.requests():
                wait.sleep(self._awaited_review)
            answered, found, summary = self.trail.note(FINDINGS, study.id) or (0, [], "")
            findings = [Finding(*each) for each in found]
            if answered < number and not self._refreshed(study).ending:
                raise P2PError("the node could not check the study", "its node.log says why")
        else:
            text = "the table and the ledger were not checked, since the node is not running"
            findings.append(Finding(text, self.how_to_serve))

        # A run knows what the other sites have changed, so its objection replaces any forecast.
        objection = self.trail.note(OBJECTION, study.id)
        if objection and study.holds.get(self.peer.name) == HoldCause.LEDGER:
            text, code = objection
            findings = [finding for finding in findings if finding.code != code]
            findings.append(Finding(text, "", PrivacyError.status, code))
        return [_for_a_steward(finding, study) for finding in findings], summary

    def _awaited_review(self) -> str:
        if not self.is_serving:
            raise InputError("the node stopped while it read the table", self.how_to_serve)
        return f"waiting for the node of {self.peer.name} to read its table"

    def approve(self, study: Study, codes: tuple[str, ...]) -> None:
        """Sign this site's approval, unless there is a problem, or an objection not in `codes`."""
        self._check_open(study)
        if not self.peer.is_site:
            hint = "only the sites approve a study"
            raise InputError(f"{self.peer.name} has no data, so it has nothing to approve", hint)
        if study.members:
            return
        footprint = Footprint.of(*self.plan_of(study))
        allowed = [*codes, *(self.trail.note(CONSENTS, study.id) or ())]
        findings, _ = self.findings(study)
        self._check_open(self._refreshed(study))
        for finding in findings:
            if finding.status and not (finding.code and finding.code in allowed):
                problem = f"study {study.name} was not approved: {finding.text}"
                raise error_for(finding.status)(problem, finding.hint)
        self.trail.set_note(CONSENTS, study.id, list(dict.fromkeys(allowed)))
        footprint.record(self.trail, study.id, is_personal=True)
        self.trail.set_note(OBJECTION, study.id, None)
        self.trail.set_note(ERROR, study.id, None)
        self.trail.say(study.id, Approval(is_automatic=False), time.time())

    def decline(self, study: Study, reason: str) -> None:
        """Sign this site's refusal of a study, or the proposer's withdrawal. Either is final."""
        if not self.peer.is_site and self.peer.name != study.proposer:
            hint = "a site can decline a study, and whoever proposed it can withdraw it"
            raise InputError(f"{self.peer.name} has no data, and did not propose that study", hint)
        reason = printable(reason.strip())
        if not 0 < len(reason) <= MAX_REASON:
            hint = "say briefly what would have to change; every peer can read it"
            raise InputError(f"the reason must have 1 to {MAX_REASON:,} characters", hint)
        if self.peer.name in study.said(Decline):
            return
        if study.said(Completion):
            raise InputError(f"study {study.name} has already run", "results cannot be taken back")
        self._check_current(study)
        self.trail.say(study.id, Decline(reason), time.time())
        if len(study.approvers) >= (study.terms.quorum or len(study.sites)):
            text = "any run is stopped, but what it has summed or finished cannot be taken back"
            events.warn(Topic.STUDY, text)

    def _check_open(self, study: Study) -> None:
        self._check_current(study)
        if study.ending and not isinstance(study.ending.body, Completion):
            hint = f"that is final; {study.proposer} can propose it afresh, with --again"
            raise PrivacyError(f"study {study.name} is over: {self.state_of(study)}", hint)

    def _check_current(self, study: Study) -> None:
        if not self.trail.is_current(study):
            problem = f"study {study.name} was proposed to other peers than peers.yaml now lists"
            raise InputError(problem, f"ask {study.proposer} to propose it again")


def _pass_on_warnings(study: Study, folder: Path) -> None:
    if absent := [name for name in study.sites if name not in study.members]:
        events.warn(Topic.STUDY, f"a quorum of sites ran the study without {listed(absent)}")
    for text in results.warnings_in(folder):
        events.warn(Topic.MODEL, text)


def _for_a_steward(finding: Finding, study: Study) -> Finding:
    """Return a finding with its hint, which was written for `node`, fitted to a proposed study."""
    hint = finding.hint.replace("`p2p-gnb check`", f"`p2p-gnb review {study.name} --full`")
    if finding.code:
        hint = study.how_to_consent(finding.code)
    return finding._replace(hint=hint.replace("peers.yaml", f"{study.proposer}'s study file"))


class _Wait:
    """A command's wait for its node. It looks ever less often, and says now and then what for."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._describe_at = self._began + _QUIET_S
        self._repeat_at = 0.0
        self._text = ""

    def sleep(self, describe: Callable[[], str]) -> None:
        now = time.monotonic()
        if now >= self._describe_at:
            self._describe_at = now + _QUIET_S
            text = describe()
            if text != self._text or now >= self._repeat_at:
                self._text, self._repeat_at = text, now + _REPEAT_S
                events.info(Topic.WAITING, text)
        time.sleep(min(max((now - self._began) / 50, _MIN_POLL_S), _MAX_POLL_S))
