"""The layout of `ledger.json` from format 3, which is never held in memory whole.

The file is ordinary JSON, with one line for each field of an entry, or for each item of a field
that is a mapping or a list of lists. Most lines recur from run to run, and those are parsed once.

Entries are only ever added. So a save copies the bytes of the earlier entries, and a line stays at
its offset, where it can be read again. The last field is a CRC-32 of the bytes up to the end of the
last entry, so any edit is an error, even one to the spacing.
"""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.util import files

FORMAT = 3

_START = b'{\n  "format": %d,\n  "runs": [' % FORMAT
_ENDING = b'\n  ],\n  "checksum": "%08x"\n}\n'
_CHUNK_BYTES = 1 << 16
_CLOSING = ("", ...)  # stands for a line that closes a mapping or a list

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def damaged(path: Path, how: str = "is damaged or was edited") -> InputError:
    return InputError(
        f"the ledger {path} {how}, so this site's earlier runs are unknown",
        "restore it from a backup; with a new --state folder, no run is checked against them",
    )


class LedgerLine(NamedTuple):
    """The place of one line in a ledger's file, and the CRC-32 that it had when first read."""

    path: Path
    offset: int
    crc: int

    def value(self) -> Any:
        """Read the line's value again. Raise an InputError if the line has changed."""
        with files.explained("read", self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            line = file.readline()
        if zlib.crc32(line) != self.crc:
            raise damaged(self.path)
        return _parse_line(line)[1]


class LedgerFile:
    """Reads the entries of a ledger's file as plain data, and adds more."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0  # of the bytes that the checksum covers; 0 until the file is read or written
        self._crc = 0

    def has_this_layout(self) -> bool:
        with files.explained("read", self._path), self._path.open("rb") as file:
            return file.read(len(_START)) == _START

    def read(self, parse_set: Callable[[Any, LedgerLine], Any]) -> Iterator[dict[str, Any]]:
        """Yield each entry. Entries share their equal values, which must not be changed.

        Each mapping in an entry's `sets` is replaced by what `parse_set` makes of it.
        """
        with files.explained("read", self._path), self._path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size - len(_ENDING % 0)
            crc = 0
            for chunk in _chunks(file, size):
                crc = zlib.crc32(chunk, crc)
            if file.read(_CHUNK_BYTES) != _ENDING % crc:
                raise damaged(self._path)
            self._size, self._crc = size, crc

            file.seek(len(_START + b"\n"))
            parser = _Parser(self._path, file, parse_set)
            while file.readline().strip() == b"{":
                yield dict(parser.items(""))

    def append(self, entries: Iterable[dict[str, Any]]) -> None:
        """Replace the file, atomically, by one with the entries that it had and then these."""
        with files.replacing(self._path, private=True) as file:
            crc = self._copy_to(file)
            for entry in entries:
                separator = "\n" if file.tell() == len(_START) else ",\n"
                data = (separator + _entry_text(entry)).encode()
                file.write(data)
                crc = zlib.crc32(data, crc)
            size = file.tell()
            file.write(_ENDING % crc)
        self._size, self._crc = size, crc

    def _copy_to(self, target: BinaryIO) -> int:
        """Write the start of the file and its earlier entries, and return their CRC-32."""
        if self._size <= len(_START):
            target.write(_START)
            return zlib.crc32(_START)
        crc = 0
        with files.explained("read", self._path), self._path.open("rb") as file:
            for chunk in _chunks(file, self._size):
                target.write(chunk)
                crc = zlib.crc32(chunk, crc)
        if crc != self._crc:
            raise damaged(self._path)
        return crc


def _chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    for start in range(0, size, _CHUNK_BYTES):
        yield file.read(min(_CHUNK_BYTES, size - start))


def _entry_text(entry: dict[str, Any]) -> str:
    fields = []
    for name, value in entry.items():
        if value and isinstance(value, dict):
            items = [f"        {_encode(key)}: {_encode(item)}" for key, item in value.items()]
            text = "{\n" + ",\n".join(items) + "\n      }"
        elif value and isinstance(value, list) and isinstance(value[0], list):
            text = "[\n" + ",\n".join(f"        {_encode(item)}" for item in value) + "\n      ]"
        else:
            text = _encode(value)
        fields.append(f'      "{name}": {text}')
    return "    {\n" + ",\n".join(fields) + "\n    }"


def _parse_line(line: bytes) -> tuple[str, Any]:
    """Return a line's key, or "" in a list, and its value: `dict` or `list` if it opens one."""
    text = line.decode().strip().removesuffix(",")
    if text in ("}", "]"):
        return _CLOSING
    if text.endswith(("{", "[")):
        return json.loads(text[: -len(": {")]), dict if text.endswith("{") else list
    if text.startswith("["):
        return "", json.loads(text)
    key, value = json.loads("{" + text + "}").popitem()
    return sys.intern(key), value


class _Parser:
    """Parses the lines that `_entry_text` writes."""

    def __init__(
        self, path: Path, file: BinaryIO, parse_set: Callable[[Any, LedgerLine], Any]
    ) -> None:
        self._path = path
        self._file = file
        self._parse_set = parse_set
        self._known: dict[bytes, tuple[str, Any]] = {}

    def items(self, field: str) -> list[tuple[str, Any]]:
        """Return the keys and values up to the line that closes `field`, or the entry for ""."""
        items = []
        for line in self._file:
            item = self._known.get(line) or self._parse_new(line, field)
            if item is _CLOSING:
                break
            key, value = item
            if value is dict:
                item = key, dict(self.items(key))
            elif value is list:
                item = key, [inner for _, inner in self.items(key)]
            items.append(item)
        return items

    def _parse_new(self, line: bytes, field: str) -> tuple[str, Any]:
        item = _parse_line(line)
        key, value = item
        if field == "sets" and isinstance(value, dict):  # such a line is long, and never recurs
            place = LedgerLine(self._path, self._file.tell() - len(line), zlib.crc32(line))
            return key, self._parse_set(value, place)
        self._known[line] = item
        return item
