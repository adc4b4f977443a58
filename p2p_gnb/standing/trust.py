"""Whether a study goes beyond what this site has approved before, so that `--trust` stops short.

Approving a study records the columns that it reads and the protection that it has. A later study is
covered if it weakens nothing since the last approval, and if a person approved each of its columns
under no more protection than it has now. So a column that was approved with noise is not read
without, and one whose approval was taken back is not kept alive by later automatic approvals.
"""

import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.schema import Column
from p2p_gnb.config.schema_section import plain_column
from p2p_gnb.config.settings import Privacy
from p2p_gnb.node.plan import Plan
from p2p_gnb.standing.trail import APPROVED, PERSONAL, Trail
from p2p_gnb.util.text import duration, listed, quoted


class Footprint(NamedTuple):
    """What a study reads at a site, and how that is protected.

    `columns` has every name that it looks for in a table, since an alias can name any column.
    `id_columns` only tell people apart, and approving those does not approve summing them.
    """

    columns: list[str]
    id_columns: list[str]
    id: str  # the schema's entry, or "" if it has none
    privacy: Privacy
    quorum: int | None
    timeout_s: float
    exposures: list[str]  # of single people, in sentences, which the guard would have prevented

    @classmethod
    def of(cls, federation: Federation, plan: Plan) -> "Footprint":
        schema = plan.schema
        releases = [release for name in plan.analyses for release in plan.releases(name)]
        exposures = {release.shows for release in releases if release.shows}
        return cls(
            columns=_names(schema._replace(id=None).read),
            id_columns=_names(schema.id.read if schema.id else []),
            id=inline_yaml(plain_column(schema.id)) if schema.id else "",
            privacy=plan.privacy,
            quorum=federation.quorum,
            timeout_s=federation.timeout_s if federation.quorum else 0,
            exposures=[] if plan.hides_small_counts else sorted(exposures),
        )

    @classmethod
    def parse(cls, text: str) -> "Footprint":
        stored = cls(*json.loads(text))
        return stored._replace(privacy=Privacy(*stored.privacy))

    def record(self, trail: Trail, study_id: bytes, is_personal: bool) -> None:
        """Note that this is being approved, by a person or else by --trust."""
        trail.set_note(APPROVED, study_id, self)
        if is_personal:
            trail.set_note(PERSONAL, study_id, True)

    @property
    def is_for_one_run(self) -> bool:
        """Whether it has noise but no budget, so that approving it says nothing of more runs."""
        return bool(self.privacy.epsilon and not self.privacy.budget)

    def columns_beyond(self, others: list["Footprint"]) -> list[str]:
        """Return the columns that this reads, and none of the `others` read in the same way."""
        summed = {name for other in others for name in other.columns}
        read = summed.union(*(other.id_columns for other in others))
        new = [name for name in self.columns if name not in summed]
        return list(dict.fromkeys(new + [name for name in self.id_columns if name not in read]))

    def weakenings(self, old: "Footprint") -> Iterator[str]:
        """Yield each way in which this study protects people or sites less than `old` did."""
        yield from _weaker_privacy(self.privacy, old.privacy)
        if old.id and self.id != old.id:
            yield f"people are no longer told apart by {old.id}"
        if self.quorum and (not old.quorum or self.quorum < old.quorum):
            yield f"the quorum falls from {old.quorum or 'all'} to {self.quorum}"
        elif self.quorum and self.timeout_s < old.timeout_s:
            yield f"a quorum waits for {duration(self.timeout_s)}, not {duration(old.timeout_s)}"
        if set(self.exposures).difference(old.exposures):
            yield "an analysis shows single people in a new way"


def _quoted(names: list[str]) -> str:
    return listed([quoted(name) for name in names])


def _names(columns: list[Column]) -> list[str]:
    return sorted({name for column in columns for name in (column.name, *column.aliases)})


def _weaker_privacy(new: Privacy, old: Privacy) -> Iterator[str]:
    if new.shares_site_totals and not old.shares_site_totals:
        yield "the members may learn each site's own totals"
    if new.epsilon and old.epsilon:
        if new.epsilon > old.epsilon:
            yield f"epsilon rises from {old.epsilon:g} to {new.epsilon:g}"
        if new.delta > old.delta:
            yield f"delta rises from {old.delta:g} to {new.delta:g}"
        if old.budget and (new.budget or math.inf) > old.budget:
            yield f"the budget of {old.budget:g} is raised or removed"
    elif old.epsilon:
        yield "the totals no longer get noise"
    elif new.epsilon and old.is_guarded:  # a large epsilon protects less than min_count did
        yield f"noise, with epsilon {new.epsilon:g}, takes the place of min_count {old.least}"
    elif new.least < old.least:
        yield f"min_count falls from {old.least} to {new.least}"


class Precedents:
    """The studies that this site has approved under the present peers, other than `besides`.

    `last_id` is the latest that a person approved, or None.
    """

    def __init__(self, trail: Trail, besides: bytes) -> None:
        notes = trail.notes(APPROVED)
        ids = [id_ for id_ in trail.approved_ids() if id_ != besides and id_ in notes]
        self._last = Footprint.parse(notes[ids[-1]]) if ids else None
        personal = trail.notes(PERSONAL)
        self.last_id = next((id_ for id_ in reversed(ids) if id_ in personal), None)
        texts = {notes[id_] for id_ in ids if id_ in personal}  # most revisions share a footprint
        self._personal = [Footprint.parse(text) for text in texts]

    def new_columns(self, study: Footprint) -> list[str]:
        """Return the study's columns that no person has approved here."""
        return study.columns_beyond(self._personal)

    def weakenings(self, study: Footprint) -> list[str]:
        """Return the ways in which a study protects less than those that were approved."""
        if self._last and (weakenings := list(study.weakenings(self._last))):
            return weakenings
        new = self.new_columns(study)
        if columns := [name for name in self.uncovered_columns(study) if name not in new]:
            return [f"{_quoted(columns)} had more protection, or a single run, when approved"]
        return []

    def uncovered_columns(self, study: Footprint) -> list[str]:
        """Return the columns that no person has approved for runs with so little protection."""
        lasting = (old for old in self._personal if not old.is_for_one_run)
        return study.columns_beyond([old for old in lasting if not any(study.weakenings(old))])

    def why_not_covered(self, study: Footprint) -> str:
        """Return why a person must answer for a study, whoever proposed it; or else ""."""
        if not self._personal:
            return "nobody here has approved a study with these peers yet"
        if study.is_for_one_run:
            return "each run spends more epsilon, and there is no `budget`"
        if weakenings := self.weakenings(study):
            return listed(weakenings)
        if columns := self.new_columns(study):
            return f"it reads {_quoted(columns)}, which no approved study did"
        return ""
