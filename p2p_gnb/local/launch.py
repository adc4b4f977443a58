"""The `local` command's work: plan, stage, run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from p2p_gnb import events, files
from p2p_gnb.errors import InputError, P2PError, error_for
from p2p_gnb.events import Topic
from p2p_gnb.federation.yaml_text import to_yaml
from p2p_gnb.local import plan, processes, rehearsal
from p2p_gnb.local.plan import Plan, Request
from p2p_gnb.local.processes import PeerInputError, Scorecard
from p2p_gnb.report import page
from p2p_gnb.results import earlier
from p2p_gnb.results.earlier import CONFIG, PUBLIC_REPORT, REPORT
from p2p_gnb.results.folder import Folder
from p2p_gnb.text import counted, listed, quoted

_CAUTION = "# A schema drafted here may list rare values. Draft one to share with `p2p-gnb init`."


class Rehearsed(NamedTuple):
    """The peers' rows are counted by `classes`; `qualifier` says of which outcome, if need be."""

    qualifier: str
    classes: list[str]
    peers: dict[str, Scorecard]
    report: Path

    @property
    def explains(self) -> bool:
        """Whether their rows are counted by any outcome."""
        return any(peer.rows for peer in self.peers.values())

    def error(self) -> P2PError | None:
        """What to end with, if an analysis has no result. The lowest status is the cause's."""
        endings = [peer.error for peer in self.peers.values() if peer.error]
        status, message, hint = min(endings, default=(0, "", ""))
        return error_for(status)(message, hint) if status else None


def launch(request: Request, out: Path, inputs: Sequence[Path]) -> Rehearsed:
    """`inputs` are the files that the request was read from."""
    planned = _plan(request)
    try:
        return _run(planned, out, inputs)
    except PeerInputError:
        # Drafting from the first rows saves reading large tables twice, and is nearly always right.
        if not planned.provisional:
            raise
    text = "later rows do not fit the schema drafted from the first; drafting from all"
    events.info(Topic.NODE, text)
    return _run(_plan(request, thorough=True), out, inputs)


def _plan(request: Request, thorough: bool = False) -> Plan:
    # Each --site is read again by its own peer, which then says what it found.
    with events.muting(*(() if request.split else (Topic.DETECTED, Topic.TABLES))):
        planned = plan.make(request, thorough)
    if planned.drafted:
        schema = planned.study.schema
        names = [quoted(schema.features[i].name) for i in schema.categorical]
        also = f", and categories in {listed(names)}" if names else ""
        numeric = counted(len(schema.numeric), "numeric feature")
        events.info(Topic.NODE, f"drafted a schema with {numeric}{also}")
    for note in planned.notes:
        (events.warn if note.warning else events.info)(Topic.NODE, note.shown)
    return planned


def _run(planned: Plan, out: Path, inputs: Sequence[Path]) -> Rehearsed:
    if os.path.lexists(out / CONFIG) and not earlier.is_ours(out / CONFIG):
        raise InputError(
            f"{out / CONFIG} is yours, and would be replaced", "choose another --out folder"
        )
    planned.study.prepare()  # once, for all the peers that are forked from here
    with rehearsal.staged(planned.federation, planned.study, planned.sites, out, inputs) as nodes:
        federation = nodes[0].federation._replace(settings=planned.study.settings(to_run=True))
        text = "\n".join([earlier.REHEARSAL_PREFACE, _CAUTION, to_yaml(federation)])
        Folder(out).write(CONFIG, text.encode())
        privacy = planned.study.privacy
        off = "" if privacy.is_guarded or privacy.epsilon else ", with min_count off"
        events.info(Topic.NODE, f"starting {len(nodes)} peers on loopback{off}")
        return _with_reports(planned, Folder(out), processes.run_all(nodes))


def _with_reports(planned: Plan, folder: Folder, peers: dict[str, Scorecard]) -> Rehearsed:
    out, outcome = folder.path, planned.study.main_outcome
    classes = [category.name for category in outcome.categories] if outcome else []
    first = out / files.named(next(iter(peers)))
    report, public = (
        files.read(first / n, files.MAX_RESULT_BYTES) for n in (REPORT, PUBLIC_REPORT)
    )
    folder.write(PUBLIC_REPORT, public)
    spread = {name: peer.rows for name, peer in peers.items()}
    folder.write(REPORT, page.with_spread(report, classes, spread) if classes else report)
    return Rehearsed(planned.study.qualifier, classes, peers, out / REPORT)
