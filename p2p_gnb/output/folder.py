"""A results folder, which one run uses at a time and which holds one run's files.

An earlier run's results are moved to `previous/`, and only once there are new ones. They are
recognised by their receipt or, since that may have been deleted, by their names and first bytes.
Anything else in the folder is the user's own, and stays. A file that the run reads is never moved
or replaced: such a run is refused before it joins the others.
"""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from p2p_gnb.analyses.contract import TABLE
from p2p_gnb.config.loader import Config
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.predictor import METRICS, MODEL
from p2p_gnb.output.receipt import MODEL_FILES, RECEIPT, SETTINGS, Receipt
from p2p_gnb.util import events, files, system
from p2p_gnb.util.events import Topic
from p2p_gnb.util.sodium import sha256
from p2p_gnb.util.text import listed

REPORT = "report.html"
PUBLIC_REPORT = "public-report.html"
LOG = "node.log"
TOTALS = "totals.json"
PREVIOUS = "previous"
LOCAL = "local-"  # the prefix of a file about this site's rows alone, which is not signed
LEFT_OUT = "local-left-out.csv"
CONFIG = "peers.yaml"
REHEARSAL_PREFACE = "# Written by `p2p-gnb local`. Its keys and ports were for that run alone."

_MODEL_RESULTS = MODEL, METRICS, LOCAL + METRICS
_RUN_RESULTS = LEFT_OUT, REPORT, PUBLIC_REPORT, SETTINGS, RECEIPT
RESERVED_NAMES = (*_MODEL_RESULTS, LOG, *_RUN_RESULTS)

# How each result file begins, which tells it from a user's own file of the same name.
_JSON = rb'\{\s*"format": \d'
_BEGINNINGS = {
    **dict.fromkeys((*_MODEL_RESULTS, TOTALS), _JSON),
    TABLE: rb"term,estimate,|column,category,group,rows,|group,time,at_risk,events,",
    CONFIG: re.escape(REHEARSAL_PREFACE.encode()),
}

_LOCK = ".p2p-gnb.lock"
_ANOTHER_FOLDER = "give this run a folder of its own with --out, or in Python with `out`"


class Folder:
    """The folder that a run writes its results to.

    `inputs` are the files and folders that the run reads, wherever they are. They are never moved.
    """

    def __init__(self, path: Path, inputs: Sequence[Path] = ()) -> None:
        self.path = path
        self._inputs = inputs
        self._run: RunFiles | None = None

    @contextmanager
    def held(self, waits: bool = False) -> Iterator[None]:
        """Create the folder, and lock other runs out of it for the duration of this context."""
        self._refuse_part_of_a_study()
        _create(self.path)
        with files.locked(self.path / _LOCK, _in_use(self.path), if_able=True, waits=waits):
            yield

    @property
    def is_held(self) -> bool:
        return files.is_locked(self.path / _LOCK)

    def refuse_if_held(self) -> None:
        """Raise InputError if another run is using the folder now."""
        _refuse_if_held(self.path)

    def refuse_clashes(self, planned: Sequence[str]) -> None:
        """Raise InputError if writing the `planned` files would disturb an input or another run."""
        self._refuse_part_of_a_study()
        leaving = results_in(self.path)
        self._refuse_to_move([*leaving, *_with_local(planned), LOG])
        for name in {Path(path).parent.name for path in _with_local(planned)} - {""}:
            if f"{name}/{RECEIPT}" not in leaving:
                self.refuse_unless_free(name)

    def refuse_unless_free(self, analysis: str) -> None:
        """Raise InputError if an analysis's subfolder is a file, or belongs to another run."""
        inner = self.path / files.path_from_name(analysis)
        _refuse_if_held(inner)
        if os.path.isfile(inner) or os.path.exists(inner / RECEIPT):
            what = "is a file" if os.path.isfile(inner) else "holds another run's results"
            raise InputError(
                f"an analysis needs the folder {inner}, but that {what}",
                f"move it, or {_ANOTHER_FOLDER}",
            )

    def _refuse_part_of_a_study(self) -> None:
        is_part = any(is_signed(self.path.absolute() / name) for name in (MODEL, TABLE))
        if is_part and not os.path.exists(self.path / RECEIPT):
            problem = f"cannot write to {self.path}, which holds part of a study's results"
            raise InputError(problem, _ANOTHER_FOLDER)

    def _refuse_to_move(self, names: Iterable[str]) -> None:
        for name in names:
            if "/" in name:
                _refuse_if_held(self.path / name.partition("/")[0])
            if given := self._holding_inputs.get(_identity(self.path / name)):
                raise InputError(
                    f"this run reads {given}, but writing its results to {self.path} would move it "
                    "aside with the earlier results",
                    f"{_ANOTHER_FOLDER}; or read a copy that is kept elsewhere",
                )

    @cached_property
    def _holding_inputs(self) -> dict[object, Path]:
        """Map each input file, and each folder above it, to that input. Keys are `_identity`s."""
        by_path = {}
        for given in self._inputs:
            real = Path(os.path.realpath(given))
            by_path.update(dict.fromkeys([real, *real.parents, *given.parents], given))
        by_identity = {_identity(path): given for path, given in by_path.items()}
        return {identity: given for identity, given in by_identity.items() if identity}

    def write(self, name: str, data: bytes) -> None:
        path = self.path / files.path_from_name(name)
        _create(path.parent)
        files.write(path, data)

    def holds(self, name: str, data: bytes) -> bool:
        """Return whether a file already holds `data`, as it may after a restart."""
        with suppress(InputError):
            return files.read(self.path / files.path_from_name(name), len(data)) == data
        return False

    def begin(self, run: bytes, members: Mapping[str, bytes]) -> "RunFiles":
        """Return the writer of this run's files. Nothing is moved or written until it is used."""
        self._run = RunFiles(self, run, members)
        return self._run

    def remark_after_failure(self, resuming: bool) -> str:
        """Return a note on which run wrote the results in this folder, or "" if it has none.

        After a failure, a user might otherwise take them for this run's complete results.
        """
        if self._run and self._run.has_begun:
            kept = [str(self.path / name) for name in self._run.digests]
            if not kept:
                return ""
            were, are = ("were", "are") if len(kept) > 1 else ("was", "is")
            return f"{listed(kept, 4)} {were} written before the failure, and {are} kept"
        origin = "an earlier attempt at this run" if resuming else "an earlier run"
        if (self.path / MODEL).exists():
            return f"{self.path / MODEL} is from {origin}"
        if (self.path / RECEIPT).exists():
            return f"the results in {self.path} are from {origin}"
        return ""

    def set_aside(self, names: Iterable[str]) -> None:
        """Move files to previous/TIME/, where TIME is when their run wrote its results."""
        present = [name for name in names if os.path.lexists(self.path / name)]
        if not present:
            return
        self._refuse_to_move(present)
        with files.explained("move earlier results in", self.path):
            target = self._archive_for(present)
        for name in present:
            with files.explained("move the earlier", self.path / name):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                system.move(self.path / name, target / name)
        emptied = {parent for name in present for parent in Path(name).parents[:-1]}
        for inner in sorted(emptied, reverse=True):
            with suppress(OSError):  # it holds the user's own files too
                (self.path / inner).rmdir()
        events.info(Topic.MOVED, f"moved the earlier {listed(present, 12)} to {target}")

    def _archive_for(self, names: Sequence[str]) -> Path:
        paths = (self.path / name for name in (MODEL, RECEIPT, *names))
        written = next(path for path in paths if os.path.lexists(path)).lstat().st_mtime
        stamp = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime(written))
        target = self.path / PREVIOUS / stamp
        tries = 1
        while any(os.path.lexists(target / name) for name in names):
            tries += 1
            target = target.with_name(f"{stamp}-{tries}")
        return target


class RunFiles:
    """The writer of one run's files. Each analysis of a study gets a subfolder of its own.

    receipt.json, which lists the files, is written first, unsigned, and kept up to date. It tells a
    restarted peer that the files in the folder are from its own run.
    """

    def __init__(self, folder: Folder, run: bytes, members: Mapping[str, bytes]) -> None:
        self.digests: dict[str, bytes] = {}  # of the files that have been written
        self.has_begun = False
        self._folder = folder
        self._receipt = Receipt(run, members, self.digests, {})
        self._own_files = [*MODEL_FILES, SETTINGS]  # the files that this run may overwrite

    def keep(self, analysis: str, name: str, data: bytes) -> str:
        """Write a file that every member signs, and return its digest."""
        path = f"{analysis}/{name}" if analysis else name
        digest = sha256(data)
        self._begin()
        if analysis:  # again, since another run may have taken it during the wait
            self._folder.refuse_unless_free(analysis)
        is_new = path not in self._own_files
        if is_new and not self._folder.holds(path, data):  # anything else there is someone else's
            self._folder.set_aside(_with_local([path]))
        self._folder.write(path, data)
        self.digests[path] = bytes.fromhex(digest)
        if is_new:
            self._own_files.append(path)
            self._folder.write(RECEIPT, self._receipt.dump())
        return digest

    def keep_local(self, analysis: str, name: str, data: bytes) -> None:
        """Write a `local-` file, which is about this site's rows alone and is not signed."""
        self._folder.write(str(Path(analysis, LOCAL + name)), data)

    def sign(self, signatures: Mapping[str, bytes]) -> Receipt:
        """Write the receipt with the members' signatures, and return it."""
        self._begin()
        signed = self._receipt._replace(signatures=signatures)
        self._folder.write(RECEIPT, signed.dump())
        return signed

    def _begin(self) -> None:
        """Move another run's results aside, just before this run's first file is written."""
        if self.has_begun:
            return
        existing = None
        with suppress(InputError):
            existing = Receipt.load(self._folder.path)
        if existing and existing.run == self._receipt.run:
            self._own_files += existing.digests
        else:
            self._folder.set_aside(results_in(self._folder.path))
            self._folder.write(RECEIPT, self._receipt.dump())
        self.has_begun = True


def results_in(folder: Path, staying: Collection[str] = ()) -> list[str]:
    """Return the relative paths of an earlier run's results in a folder, without its log.

    If the folder is from a run with all its peers on this machine, each peer's files and log are
    included. Subfolders named in `staying` are skipped.
    """
    names = [
        *_MODEL_RESULTS,
        *(name for name in (TABLE, TOTALS) if looks_like_result(folder / name)),
    ]
    with suppress(InputError):
        names += _with_local(Receipt.load(folder).digests)
    inner = [name for name in _subfolders(folder) if name not in staying]
    for name in inner:
        names += [f"{name}/{file}" for file in _analysis_files(folder / name)]
    for name in _rehearsed_peers(folder, inner):
        names += [f"{name}/{file}" for file in (LOG, PREVIOUS, *results_in(folder / name))]
    if looks_like_result(folder / CONFIG):
        names.append(CONFIG)
    names += _RUN_RESULTS
    return [name for name in dict.fromkeys(names) if os.path.lexists(folder / name)]


def looks_like_result(path: Path) -> bool:
    """Return whether a file's first bytes show that p2p-gnb wrote it, and not the user."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), path.open("rb") as file:
        return re.match(_BEGINNINGS[path.name], file.read(200)) is not None
    return False


def is_signed(path: Path) -> bool:
    """Return whether a receipt.json lists this file, in the file's folder or the one above."""
    for folder in path.parents[:2]:
        with suppress(InputError):
            if path in (
                folder / files.path_from_name(name) for name in Receipt.load(folder).digests
            ):
                return True
    return False


def _with_local(paths: Iterable[str]) -> list[str]:
    """Return result paths, each followed by that of its site-only (`local-`) version, if any."""
    both = []
    for path in map(files.path_from_name, paths):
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


def _analysis_files(folder: Path) -> list[str]:
    if os.path.exists(folder / RECEIPT):  # another run's own folder
        return []
    names = [name for name in (*_MODEL_RESULTS, TABLE) if looks_like_result(folder / name)]
    return [] if names == [MODEL] else names  # a model by itself is a copy that someone keeps


def _rehearsed_peers(folder: Path, subfolders: list[str]) -> list[str]:
    """Return the subfolders that belong to the peers of an earlier run on this machine.

    `local` lists its peers in the folder's `peers.yaml`. The Python API only numbers them.
    """
    logged = [name for name in subfolders if os.path.exists(folder / name / LOG)]
    names = []
    if logged and looks_like_result(folder / CONFIG):
        with suppress(InputError):
            peers = Config.load(folder / CONFIG).peers(rehearsal=True)
            names = [str(files.path_from_name(peer.name)) for peer in peers]
    return [name for name in logged if name in names or re.fullmatch(r"peer-\d+", name)]


def _identity(path: Path) -> object:
    """Return a value that all paths and links to one file share, or None if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def _in_use(folder: Path) -> InputError:
    return InputError(f"another run is using the results folder {folder}", _ANOTHER_FOLDER)


def _refuse_if_held(folder: Path) -> None:
    if files.is_locked(folder / _LOCK):
        raise _in_use(folder)


def _create(path: Path) -> None:
    with files.explained("create the folder", path):
        path.mkdir(parents=True, exist_ok=True)
