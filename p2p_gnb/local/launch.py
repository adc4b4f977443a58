"""The `local` command's work: plan, stage, run."""

import logging
from pathlib import Path
from typing import NamedTuple

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.federation.terms import Federation
from p2p_gnb.federation.writing import to_yaml
from p2p_gnb.learning.metrics import FORMAT, Metrics
from p2p_gnb.local import plan, processes, rehearsal
from p2p_gnb.local.plan import Plan, Request
from p2p_gnb.local.processes import Scorecard
from p2p_gnb.results import report
from p2p_gnb.results.folder import METRICS, REPORT, Folder
from p2p_gnb.schema import Schema
from p2p_gnb.tables import progress
from p2p_gnb.text import counted, listed, quoted

_CONFIG = "peers.yaml"
_PREFACE = "# Written by `p2p-gnb local`. Its keys and ports were for that run alone.\n"

log = logging.getLogger(__name__)


class Rehearsed(NamedTuple):
    schema: Schema
    metrics: Metrics
    peers: dict[str, Scorecard]
    report: Path


def launch(request: Request, out: Path) -> Rehearsed:
    planned = _plan(request)
    try:
        return _run(planned, out)
    except InputError:
        # Drafting from the first rows saves reading large tables twice, and is nearly always right.
        if not planned.provisional:
            raise
    log.info("later rows do not fit the schema drafted from the first; drafting from all")
    return _run(_plan(request, thorough=True), out)


def _plan(request: Request, thorough: bool = False) -> Plan:
    """Each peer reads its own table again, and logs what it detects; once is enough."""
    quiet = not request.split
    progress.log.addFilter(muted := lambda record: not quiet or hasattr(record, "progress"))
    try:
        planned = plan.make(request, thorough)
    finally:
        progress.log.removeFilter(muted)
    if not request.config.has("schema"):
        schema = planned.federation.schema
        names = [quoted(schema.features[i].name) for i in schema.categorical]
        also = f", and categories in {listed(names)}" if names else ""
        log.info(
            "drafted a schema with %s%s", counted(len(schema.numeric), "numeric feature"), also
        )
    for note in planned.notes:
        log.info("%s", note)
    return planned


def _run(planned: Plan, out: Path) -> Rehearsed:
    folder, schema = Folder(out), planned.federation.schema
    with rehearsal.staged(planned, out) as nodes:
        _write_config(nodes[0].federation, folder)
        log.info("starting %d peers on loopback", len(nodes))
        peers = processes.run_all(nodes)
    first, spread = out / next(iter(peers)), {name: peer.rows for name, peer in peers.items()}
    page = files.read(first / REPORT, files.MAX_RESULT_BYTES)
    folder.write(REPORT, report.with_spread(page, schema.class_names, spread))
    return Rehearsed(
        schema, files.read_json(first / METRICS, "metrics", FORMAT), peers, out / REPORT
    )


def _write_config(federation: Federation, folder: Folder) -> None:
    path = folder.path / _CONFIG
    if path.is_file() and not path.read_bytes().startswith(_PREFACE.encode()):
        raise InputError(f"{path} is yours, and would be replaced", "choose another --out folder")
    folder.set_aside([_CONFIG, REPORT])
    folder.write(_CONFIG, (_PREFACE + to_yaml(federation)).encode())
