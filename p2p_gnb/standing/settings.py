"""What a standing node is given when it starts, and the `Node` that it makes for one study."""

from pathlib import Path
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.node.locations import TableLocations
from p2p_gnb.node.session import RUNS, Node
from p2p_gnb.standing import study_file
from p2p_gnb.standing.study import Study
from p2p_gnb.standing.trail import CONSENTS, Trail


class StandingNode(NamedTuple):
    """A peer's options for `serve`. `base` has all but the plan and the tables.

    `trusted` names the peers of --trust, and `timeout_s` is --timeout, if that was given.
    """

    base: Node
    tables: TableLocations
    trusted: frozenset[str] = frozenset()
    timeout_s: float | None = None

    def results_folder(self, study: Study) -> Path:
        return self.base.out / study.name

    @property
    def runs_folder(self) -> Path:
        """The folder of the unfinished runs' journals, with a subfolder for each study."""
        return self.base.state_folder / RUNS

    def planned(self, study: Study, trail: Trail) -> Node:
        """Return the node that would run a study here, but without its tables."""
        base = self.base
        federation, plan = study_file.read(trail.proposal(study), base.federation)
        codes = (*base.consent.codes, *(trail.note(CONSENTS, study.id) or ()))
        return base._replace(
            federation=federation._replace(timeout_s=self.timeout_s or federation.timeout_s),
            plan=plan,
            out=self.results_folder(study),
            # A study runs whole or not at all, so that it need not run again once a site consents.
            consent=base.consent._replace(codes=codes, holds_back_all=True),
        )


def below_floor(node: Node) -> PrivacyError | None:
    """Return the reason to decline a study whose guard is weaker than the site's --min-count."""
    if node.plan.meets_floor(node.floor):
        return None
    given = node.plan.privacy.least
    return PrivacyError(f"its min_count is {given}, below this site's minimum of {node.floor}")
