"""From what a user typed to the sources it names. A file's format is told by its content."""

from pathlib import Path

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.tables.delimited import TextSource
from p2p_gnb.tables.grid import ReadOptions, Source

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_OTHER_ARCHIVES = (b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")


def find(location: str, options: ReadOptions) -> list[Source]:
    return [_file(Path(location), options)]


def _file(path: Path, options: ReadOptions) -> Source:
    with files.explained("read", path):
        if path.exists() and not path.is_file() and not path.is_dir():
            raise InputError(f"{path} is a pipe or a device", "save the table to a file first")
        with path.open("rb") as file:
            start = file.read(8)
    if start.startswith(b"PAR1\x15"):
        from p2p_gnb.tables.parquet import ParquetSource

        return ParquetSource(path, options)
    if start.startswith(_WORKBOOKS):
        from p2p_gnb.tables.workbook import WorkbookSource

        return WorkbookSource(path, options)
    if start.startswith(_OTHER_ARCHIVES):
        raise InputError(f"{path} is compressed, and not with gzip", "unpack it first")
    return TextSource(path, options)
