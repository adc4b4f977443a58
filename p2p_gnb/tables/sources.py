"""From what a user typed to the sources it names. A file's format is told by its content."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from p2p_gnb import events, files
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic
from p2p_gnb.tables.formats import signatures
from p2p_gnb.tables.grid import Converting, ReadOptions, Source
from p2p_gnb.tables.stored import Stored
from p2p_gnb.tables.text.delimited import TextSource
from p2p_gnb.text import listed

_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_OTHER_SUFFIXES = (*_WORKBOOK_SUFFIXES, ".arff", ".sav", ".zsav", ".dta", ".sas7bdat", ".xpt")
_EXCELS_LOCK = "~$"  # begins the name of a hidden file beside an open workbook


def is_url(location: str) -> bool:
    return "://" in location


def find(location: str, options: ReadOptions) -> list[Source]:
    """`location` is a file, a folder, a glob or a database's URL."""
    found = _located(location, options)
    return [Converting(source, options.convert) for source in found] if options.convert else found


def files_at(locations: Iterable[str]) -> list[Path]:
    """Return the files on this machine that these locations name. `find` reports any fault."""
    paths = []
    for location in locations:
        with suppress(InputError), events.muting(Topic.TABLES):
            paths += [] if is_url(location) else _paths(location)
    return paths


def _located(location: str, options: ReadOptions) -> list[Source]:
    if is_url(location):
        from p2p_gnb.tables.formats import sql

        return [sql.source(location, options)]
    if options.query:
        raise InputError("--query needs a database", "give its URL as --data")
    # A link beside its target is the same rows.
    once = {path.resolve(): path for path in _paths(location)}
    return [_file(path, options) for path in once.values()]


def _paths(location: str) -> list[Path]:
    if not os.path.exists(location):
        location = os.path.expanduser(location)  # which neither quotes nor cmd.exe do
    if os.path.isdir(location):
        paths = _tables_in(Path(location))
    elif os.path.exists(location) or not {*location} & {*"*?["}:
        paths = [Path(location)]
    else:
        paths = _matching(location)
    paths.sort(key=lambda path: path.parts)  # as on every system: the holdout follows the order
    if not paths:
        raise InputError(f"there is no CSV or Parquet file in {location}", "check the path")
    return paths


def _tables_in(folder: Path) -> list[Path]:
    """Names that start with a dot or an underscore are other tools' bookkeeping."""

    def refuse(error: OSError) -> None:
        with files.explained("read", error.filename):
            raise error

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if name[0] not in "._"]
        found += [Path(parent, name) for name in names if name[0] not in "._"]
    tables = [p for p in found if p.name.lower().removesuffix(".gz").endswith(_SUFFIXES)]
    others = sorted(set(found) - set(tables))
    missed = [path for path in others if _is_plainly_a_table(path)]
    if missed:
        raise _passed_over(folder, missed, tables)
    if others:
        notes = listed([path.name for path in others], 4)
        events.warn(Topic.TABLES, f"{folder}: not reading {notes}; a glob can name any files")
    return tables


def _is_plainly_a_table(path: Path) -> bool:
    """A workbook is told by its name, since other Office documents begin with the same bytes."""
    if path.name.startswith(_EXCELS_LOCK):
        return False
    unpacked = re.sub(r"\.(gz|zip|bz2|xz|zst)$", "", path.name.lower())
    if unpacked.endswith(_SUFFIXES + _OTHER_SUFFIXES):
        return True
    try:
        stored = Stored.at(path)
        kind = signatures.format_of(stored)
        if kind == signatures.TEXT:
            return signatures.is_delimited(stored.start(1 << 16))
    except InputError:  # it is of a format that is not read, such as PDF
        return False
    return kind != signatures.WORKBOOK


def _passed_over(folder: Path, missed: list[Path], tables: list[Path]) -> InputError:
    """The glob in the hint takes every file, so whatever is no table has to go first."""

    def names(paths: list[Path]) -> str:
        return listed([str(path.relative_to(folder)) for path in paths], 4)

    pattern = os.path.join(glob.escape(str(folder)), "**", "*")
    strays = sorted(set(_matching(pattern)) - set(tables) - set(missed))
    first = f"move {names(strays)} out of the folder and " if strays else ""
    return InputError(
        f"{folder}: a folder means its CSV, TSV and Parquet files, which would leave out the rows "
        f"of {names(missed)}",
        f'to read every table, {first}give the glob "{pattern}" in its place; or, if those rows '
        f"are not wanted, move {names(missed)} out",
    )


def _matching(pattern: str) -> list[Path]:
    matches = map(Path, glob.glob(pattern, recursive=True))
    return [path for path in matches if path.is_file() and not path.name.startswith(_EXCELS_LOCK)]


def _file(path: Path, options: ReadOptions) -> Source:
    stored = Stored.at(path)
    if (kind := signatures.format_of(stored)) == signatures.TEXT:
        return TextSource(stored, options)
    if kind == signatures.PARQUET:
        from p2p_gnb.tables.formats.parquet import ParquetSource

        return ParquetSource(stored, options)
    if kind == signatures.WORKBOOK:
        from p2p_gnb.tables.formats.workbook import WorkbookSource

        return WorkbookSource(stored, options)
    from p2p_gnb.tables.formats.statistical import StatisticalSource

    return StatisticalSource(stored, kind, options)
