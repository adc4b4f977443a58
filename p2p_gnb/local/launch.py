"""The `local` command's work: plan, stage, run."""

import logging
from pathlib import Path

from p2p_gnb.errors import InputError
from p2p_gnb.federation.terms import Federation
from p2p_gnb.federation.writing import to_yaml
from p2p_gnb.local import plan, processes, rehearsal
from p2p_gnb.local.plan import Plan, Request
from p2p_gnb.results.folder import Folder
from p2p_gnb.tables import progress

_CONFIG = "peers.yaml"
_PREFACE = "# Written by `p2p-gnb local`. Its keys and ports were for that run alone.\n"

log = logging.getLogger(__name__)


def launch(request: Request, out: Path) -> Plan:
    planned = _plan(request)
    try:
        _run(planned, out)
    except InputError:
        # Drafting from the first rows saves reading large tables twice, and is nearly always right.
        if not planned.provisional:
            raise
        log.info("later rows do not fit the schema drafted from the first; drafting from all")
        planned = _plan(request, thorough=True)
        _run(planned, out)
    return planned


def _plan(request: Request, thorough: bool = False) -> Plan:
    """Each peer reads its own table again, and logs what it detects; once is enough."""
    quiet = not request.split
    progress.log.addFilter(muted := lambda record: not quiet or hasattr(record, "progress"))
    try:
        return plan.make(request, thorough)
    finally:
        progress.log.removeFilter(muted)


def _run(planned: Plan, out: Path) -> None:
    with rehearsal.staged(planned, out) as nodes:
        _write_config(nodes[0].federation, Folder(out))
        log.info("starting %d peers on loopback", len(nodes))
        processes.run_all(nodes)


def _write_config(federation: Federation, folder: Folder) -> None:
    path = folder.path / _CONFIG
    if path.is_file() and not path.read_bytes().startswith(_PREFACE.encode()):
        raise InputError(f"{path} is yours, and would be replaced", "choose another --out folder")
    folder.set_aside([_CONFIG])
    folder.write(_CONFIG, (_PREFACE + to_yaml(federation)).encode())
