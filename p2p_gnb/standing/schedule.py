"""Choosing the study that a site runs next. Every site applies the same rule, so they meet.

A study is *ready* when this site has approved it, and every site has approved it and is free. With
a quorum, it is also ready once that many have been so for the timeout. Of the ready studies, one
whose run has begun somewhere comes first, and otherwise the earliest proposal.

Sites hear of approvals at different moments, so they may briefly choose differently. A site
therefore keeps choosing until the members of its run are agreed. Members are agreed only if each
has confirmed the run, so two runs cannot each be waiting for a member of the other.
"""

from collections.abc import Iterable, Mapping

from p2p_gnb.config.peers import LONGEST_SILENCE_S, Federation
from p2p_gnb.ring.protocol.signer import patience_s
from p2p_gnb.standing.statements import NO_STUDY, Presence, Statement
from p2p_gnb.standing.study import Study

Present = Mapping[str, Statement[Presence]]


class Schedule:
    """One site's choice of study. `timeout_s`, if given, takes the place of any study's own."""

    def __init__(self, federation: Federation, name: str, timeout_s: float | None = None) -> None:
        self._federation = federation
        self._name = name
        self._timeout_s = timeout_s
        self._quorum_since: dict[bytes, float] = {}
        self._pause_s: dict[bytes, float] = {}  # the length of each study's latest pause
        self._paused_until: dict[bytes, float] = {}
        self._running: dict[str, bytes] = {}  # what each peer was last seen to run

    @property
    def has_timers(self) -> bool:
        """Whether the choice may change by the passing of time alone."""
        return bool(self._quorum_since or self._paused_until)

    def timeout_s(self, study: Study) -> float:
        return self._timeout_s or study.terms.timeout_ms / 1000 or self._federation.timeout_s

    def pause(self, study_id: bytes, now: float) -> None:
        """Leave a study for a while, since its run broke off. Each pause is twice the last."""
        last_s = self._pause_s.get(study_id, patience_s(self._federation) / 2)
        self._pause_s[study_id] = min(2 * last_s, LONGEST_SILENCE_S)
        self._paused_until[study_id] = now + self._pause_s[study_id]

    def resume(self, study_id: bytes) -> None:
        """End any pause, since something has happened that may let the study run."""
        self._paused_until.pop(study_id, None)

    def forget(self, study_id: bytes) -> None:
        self.resume(study_id)
        self._pause_s.pop(study_id, None)
        self._quorum_since.pop(study_id, None)

    def choose(self, studies: Iterable[Study], present: Present, now: float) -> Study | None:
        """Return the study to run now, from among those that have not ended."""
        self._end_pauses(present, now)
        begun = {presence.study for presence in present.values() if presence.body.has_joined}
        ready = [study for study in studies if self._is_ready(study, present, now)]
        return min(
            (study for study in ready if study.id not in self._paused_until),
            key=lambda study: (study.id not in begun, study.proposed_ms, study.id),
            default=None,
        )

    def _end_pauses(self, present: Present, now: float) -> None:
        """End the pauses that are over, and those of studies that another site has taken up."""
        running = {name: presence.study for name, presence in present.items()}
        for name, study_id in running.items():
            if name != self._name and study_id != self._running.get(name, NO_STUDY):
                self.resume(study_id)
        self._running = running
        self._paused_until = {id_: at for id_, at in self._paused_until.items() if now < at}

    def _is_ready(self, study: Study, present: Present, now: float) -> bool:
        free = self.free_approvers(study, present)
        needed = study.terms.quorum or len(study.sites)
        if self._name not in free or len(free) < needed or study.is_on_hold:
            self._quorum_since.pop(study.id, None)
            return False
        if len(free) == len(study.sites):
            self._quorum_since.pop(study.id, None)
            return True
        since = self._quorum_since.setdefault(study.id, now)
        others = [present[name] for name in free if name != self._name]
        at_it = [other.body for other in others if other.study == study.id]
        is_going_ahead = any(other.has_joined or other.is_hurried for other in at_it)
        return is_going_ahead or now >= since + self.timeout_s(study)

    def free_approvers(self, study: Study, present: Present) -> set[str]:
        """Return the sites that have approved a study, are present, and are in no other's run."""
        return {
            name
            for name in study.approvers.intersection(present)
            if present[name].study == study.id or not present[name].body.has_joined
        }
