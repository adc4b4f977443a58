"""What a standing node is given when it starts, and the `Node` that it makes for one study."""

from dataclasses import dataclass, field
from pathlib import Path

from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import PrivacyError, as_p2p_error
from p2p_gnb.node.locations import TableLocations
from p2p_gnb.node.plan import Plan
from p2p_gnb.node.session import RUNS, Node
from p2p_gnb.standing import study_file
from p2p_gnb.standing.statements import StudyProposal
from p2p_gnb.standing.study import Study
from p2p_gnb.standing.trail import CONSENTS, Trail


class Unacceptable(PrivacyError):
    """A study may never run at this site, which therefore declines it with this message."""


@dataclass
class StandingNode:
    """A peer's options for `serve`. `base` has all but the plan and the tables.

    `trusted` names the peers of --trust, and `timeout_s` is --timeout, if that was given.
    """

    base: Node
    tables: TableLocations
    trusted: frozenset[str] = frozenset()
    timeout_s: float | None = None
    # A study is read when it is proposed, and most often runs next.
    _last_read: tuple[bytes, Federation, Plan] | None = field(default=None, init=False)

    def results_folder(self, study: Study) -> Path:
        return self.base.out / study.name

    @property
    def runs_folder(self) -> Path:
        """The folder of the unfinished runs' journals, with a subfolder for each study."""
        return self.base.state_folder / RUNS

    def planned(self, study: Study, trail: Trail) -> Node:
        """Return the node that would run a study here, but without its tables.

        Raise Unacceptable if it is not a valid study, or has less than the site's --min-count.
        """
        base = self.base
        last = self._last_read
        if last is None or last[0] != study.id:
            last = self._last_read = (study.id, *self._read(trail.proposal(study)))
        _, federation, plan = last
        codes = (*base.consent.codes, *(trail.note(CONSENTS, study.id) or ()))
        if not plan.meets_floor(base.floor):
            given = plan.privacy.least
            raise Unacceptable(
                f"its min_count is {given}, below this site's minimum of {base.floor}"
            )
        return base._replace(
            federation=federation,
            plan=plan,
            out=self.results_folder(study),
            # A study runs whole or not at all, so that it need not run again once a site consents.
            consent=base.consent._replace(codes=codes, holds_back_all=True),
        )

    def _read(self, proposal: StudyProposal) -> tuple[Federation, Plan]:
        try:
            return study_file.read(proposal, self.base.federation, self.timeout_s)
        except MemoryError:
            raise
        except Exception as error:  # Someone else wrote it, so even a bug must end only this study.
            raise Unacceptable(f"it cannot be run: {as_p2p_error(error).logged}") from None
