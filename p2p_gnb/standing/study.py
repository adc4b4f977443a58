"""The state of one study, which follows from its statements whatever the order of their arrival."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from p2p_gnb.config.peers import ANALYST, SITE
from p2p_gnb.ring.protocol.records import Malformed
from p2p_gnb.standing.statements import (
    MAX_REASON,
    NO_STUDY,
    Approval,
    C,
    Completion,
    Content,
    Decline,
    Delivery,
    Failure,
    Hold,
    HoldCause,
    ListedPeer,
    Presence,
    Statement,
    StudyProposal,
)
from p2p_gnb.util.text import listed, quoted

ID_DIGITS = 12  # as many of a study's digest as are shown
ENDINGS = Decline, Completion, Failure

_HOLDS: dict[int, str] = {
    HoldCause.PROBLEM: "has a problem with its table or its disk",
    HoldCause.LEDGER: "must answer an objection from its ledger",
    HoldCause.APPROVAL: "must approve it again",
}


class Step(NamedTuple):
    """One statement in a study's history, without any large files that it carries."""

    time_ms: int
    key: bytes
    author: str
    body: Content

    @property
    def is_personal_approval(self) -> bool:
        return isinstance(self.body, Approval) and not self.body.is_automatic

    @property
    def text(self) -> str:
        """What happened, in words such as "ben approved it"."""
        match self.body:
            case StudyProposal():
                did = "proposed it"
            case Approval(is_automatic):
                did = "approved it automatically" if is_automatic else "approved it"
            case Hold(cause):
                did = _hold_text(cause)
            case Decline(reason):
                did = f"declined it: {quoted(reason, MAX_REASON)}"
            case Completion(run):
                did = f"finished the run {run.hex()[:8]}"
            case Failure(_, reason):
                did = f"reported a failure: {quoted(reason, MAX_REASON)}"
            case _:
                did = "sent the results, encrypted"
        return f"{self.author} {did}"


@dataclass(frozen=True)
class Study:
    """A proposal and all that has been said about it. `steps` are in order of time.

    `terms` is the proposal without its text and models, which stay on disk.
    """

    id: bytes
    proposer: str
    terms: StudyProposal
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, statement: Statement[Content]) -> "Study":
        """Return the study that a proposal begins. Raise Malformed for any other statement."""
        proposal = statement.body
        if not isinstance(proposal, StudyProposal):
            raise Malformed("the study is unknown")
        terms = proposal._replace(text=b"", models=())
        proposer = _listed_author(terms, statement)
        return cls(statement.study, proposer.name, terms).with_statement(statement)

    def with_statement(self, statement: Statement[Content]) -> "Study":
        """Return the study with one more statement, or raise Malformed if it has no place."""
        author, body = _listed_author(self.terms, statement), statement.body
        may_propose = author.name == self.proposer and author.role == ANALYST
        is_allowed = author.role == SITE or (
            may_propose and isinstance(body, StudyProposal | Decline)
        )
        if not is_allowed or statement.study != self.id or isinstance(body, Presence):
            raise Malformed("its author may not say that")
        if statement.key in self.keys:
            return self
        if isinstance(body, StudyProposal):
            body = self.terms
        elif isinstance(body, Delivery):
            body = Delivery((), b"")
        step = Step(statement.time_ms, statement.key, author.name, body)
        return replace(self, steps=tuple(sorted([*self.steps, step])))

    @property
    def name(self) -> str:
        """The start of the id, by which people and folders name the study."""
        return self.id.hex()[:ID_DIGITS]

    @cached_property
    def keys(self) -> set[bytes]:
        return {step.key for step in self.steps}

    @property
    def proposed_ms(self) -> int:
        return next(step.time_ms for step in self.steps if isinstance(step.body, StudyProposal))

    @property
    def sites(self) -> list[str]:
        return [peer.name for peer in self.terms.peers if peer.role == SITE]

    @property
    def recipients(self) -> list[ListedPeer]:
        """The peers that are sent the results: every analyst, and the proposer."""
        peers = self.terms.peers
        return [peer for peer in peers if peer.role == ANALYST or peer.name == self.proposer]

    @property
    def members(self) -> set[str]:
        """The members of the run that finished the study, if one has."""
        return {
            name for completion in self.said(Completion).values() for name in completion.members
        }

    @property
    def finished_runs(self) -> set[bytes]:
        """The id of each run that some site says it has finished."""
        return {completion.run for completion in self.said(Completion).values()}

    def how_to_consent(self, code: str) -> str:
        return f"if this site accepts that, run `p2p-gnb approve {self.name} --allow {code}`"

    @property
    def is_delivered(self) -> bool:
        """Whether a site that finished the study has sent its results."""
        return not self.said(Delivery).keys().isdisjoint(self.said(Completion))

    @property
    def has_failed(self) -> bool:
        return self.ending is not None and isinstance(self.ending.body, Failure)

    @property
    def is_declined(self) -> bool:
        return self.ending is not None and isinstance(self.ending.body, Decline)

    def said(self, kind: type[C]) -> dict[str, C]:
        """Return each peer's latest statement of one kind, by the peer's name."""
        return {step.author: step.body for step in self.steps if isinstance(step.body, kind)}

    @cached_property
    def answers(self) -> dict[str, Approval | Hold]:
        """Each site's latest answer. So an approval that is sent again does not undo a hold."""
        return {s.author: s.body for s in self.steps if isinstance(s.body, Approval | Hold)}

    @cached_property
    def approvers(self) -> set[str]:
        return {name for name, answer in self.answers.items() if isinstance(answer, Approval)}

    @cached_property
    def holds(self) -> dict[str, int]:
        """The `HoldCause` of each site whose latest answer is a hold."""
        return {name: each.cause for name, each in self.answers.items() if isinstance(each, Hold)}

    @property
    def is_on_hold(self) -> bool:
        """Whether the study awaits some site's answer, without which even a quorum may not run."""
        return any(cause != HoldCause.PROBLEM for cause in self.holds.values())

    @cached_property
    def ending(self) -> Step | None:
        """The statement that ended the study, if any has. Results outrank a late refusal."""
        endings = [step for step in self.steps if isinstance(step.body, ENDINGS)]
        return min(endings, key=lambda step: not isinstance(step.body, Completion), default=None)

    def state(self, present: Mapping[str, bytes] | None) -> str:
        """Return the study's state in words, naming any peer that is awaited.

        `present` maps each peer that this one can reach to the id of the study that it is running.
        It is None if that is unknown.
        """
        if self.ending:
            return self._final_state(self.ending)
        running = [name for name in self.sites if present and present.get(name) == self.id]
        waits = [f"running at {listed(running)}"] if running else []
        if silent := [name for name in self.sites if name not in self.answers]:
            waits.append(f"waiting for {listed(silent)} to approve it")
        waits += [f"{name} {_hold_text(cause)}" for name, cause in self.holds.items()]
        if present is not None and (away := [name for name in self.sites if name not in present]):
            waits.append(f"waiting for {listed(away)} to connect")
        if self.terms.quorum and waits and not (running or self.is_on_hold):
            waits.append(f"any {self.terms.quorum} sites may go ahead after the timeout")
        if not waits and (ahead := set((present or {}).values()) - {NO_STUDY}):
            waits.append(f"approved, and waiting for the run of {min(ahead).hex()[:ID_DIGITS]}")
        return "; ".join(waits) or "approved"

    def _final_state(self, ending: Step) -> str:
        match ending.body:
            case Completion(problem=problem):
                absent = [name for name in self.sites if name not in self.members]
                text = f"finished without {listed(absent)}" if absent else "finished"
                return (
                    f"{text}, but only in part: {quoted(problem, MAX_REASON)}" if problem else text
                )
            case Decline(reason):
                verb = "declined" if ending.author != self.proposer else "withdrawn"
                return f"{verb} by {ending.author}: {quoted(reason, MAX_REASON)}"
            case Failure(reason=reason):
                return f"failed at {ending.author}: {quoted(reason, MAX_REASON)}"
        raise AssertionError(ending)


def _hold_text(cause: int) -> str:
    return _HOLDS.get(cause, "has put it on hold")


def _listed_author(proposal: StudyProposal, statement: Statement[Content]) -> ListedPeer:
    for peer in proposal.peers:
        if peer.public_key == statement.author:
            return peer
    raise Malformed("its author is not listed")


def when(time_ms: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(time_ms // 1000))
