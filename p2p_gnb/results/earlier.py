"""The names in a results folder, and which of the files there an earlier run wrote.

A receipt lists its run's files. It may have been removed, so results are also known by how they
begin. Anything else in the folder is a person's own.
"""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from p2p_gnb import files
from p2p_gnb.analyses.contract import TABLE
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.predictor import METRICS, MODEL
from p2p_gnb.federation.config import Config
from p2p_gnb.results import receipt, settings_file
from p2p_gnb.results.receipt import Receipt

REPORT, PUBLIC_REPORT = "report.html", "public-report.html"
LOG, TOTALS, PREVIOUS = "node.log", "totals.json", "previous"
LOCAL = "local-"
LEFT_OUT = "local-left-out.csv"
CONFIG = "peers.yaml"
REHEARSAL_PREFACE = "# Written by `p2p-gnb local`. Its keys and ports were for that run alone."

OF_A_MODEL = MODEL, METRICS, LOCAL + METRICS
OF_A_RUN = LEFT_OUT, REPORT, PUBLIC_REPORT, settings_file.NAME, receipt.NAME
RESERVED_NAMES = (*OF_A_MODEL, LOG, *OF_A_RUN)

_JSON = rb'\{\s*"format": \d'
_BEGINNINGS = {
    **dict.fromkeys((*OF_A_MODEL, TOTALS), _JSON),
    TABLE: rb"term,estimate,|column,category,group,rows,|group,time,at_risk,events,",
    CONFIG: re.escape(REHEARSAL_PREFACE.encode()),
}


def results_in(folder: Path, staying: Collection[str] = ()) -> list[str]:
    """Return the paths of an earlier run's results within the folder, with the receipt last.

    The log is not among them. A rehearsal's include all that its peers wrote, but for the peers
    whose folders are `staying`.
    """
    names = [*OF_A_MODEL, *(name for name in (TABLE, TOTALS) if is_ours(folder / name))]
    with suppress(InputError):
        names += with_local(Receipt.load(folder).digests)
    inner = [name for name in _subfolders(folder) if name not in staying]
    for name in inner:
        names += [f"{name}/{file}" for file in _of_an_analysis(folder / name)]
    for name in _rehearsed_peers(folder, inner):
        names += [f"{name}/{file}" for file in (LOG, PREVIOUS, *results_in(folder / name))]
    if is_ours(folder / CONFIG):
        names.append(CONFIG)
    names += OF_A_RUN
    return [name for name in dict.fromkeys(names) if os.path.lexists(folder / name)]


def with_local(paths: Iterable[str]) -> list[str]:
    """Return these shared files' paths, and that of the site's own version where there is one."""
    both = []
    for path in map(files.named, paths):
        both.append(path.as_posix())
        if path.name not in (MODEL, TABLE):
            both.append(path.with_name(LOCAL + path.name).as_posix())
    return both


def _subfolders(folder: Path) -> list[str]:
    if not os.path.isdir(folder):
        return []
    with files.explained("read", folder), os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    return sorted(name for name in names if name != PREVIOUS and not name.startswith("."))


def is_ours(path: Path) -> bool:
    """Whether a file begins as the result of that name does."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), path.open("rb") as file:
        return re.match(_BEGINNINGS[path.name], file.read(200)) is not None
    return False


def _of_an_analysis(folder: Path) -> list[str]:
    if os.path.exists(folder / receipt.NAME):  # another run's own folder
        return []
    found = [name for name in (*OF_A_MODEL, TABLE) if is_ours(folder / name)]
    return [] if found == [MODEL] else found  # a model by itself is a copy that someone keeps


def _rehearsed_peers(folder: Path, inner: list[str]) -> list[str]:
    """`local` lists its peers in the folder. Python lists none, but numbers them."""
    logged = [name for name in inner if os.path.exists(folder / name / LOG)]
    listed = []
    if logged and is_ours(folder / CONFIG):
        with suppress(InputError):
            peers = Config.load(folder / CONFIG).peers(rehearsal=True)
            listed = [str(files.named(peer.name)) for peer in peers]
    return [name for name in logged if name in listed or re.fullmatch(r"peer-\d+", name)]
