"""A text file as pieces of whole UTF-8 lines, each ending in a line feed."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import Sought


class Lines:
    def __init__(self, path: Path, encoding: str | None, sought: Sought) -> None:
        self._path = path

    def head(self) -> bytes:
        return next(self.pieces(1 << 16), b"")

    def pieces(self, size: int) -> Iterator[bytes]:
        with files.explained("read", self._path), self._path.open("rb") as file:
            file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
            while piece := file.read(size) + file.readline():
                if b"\r" in piece:
                    piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
                try:
                    piece.isascii() or piece.decode()
                except UnicodeDecodeError:
                    raise InputError(f"{self._path} is not UTF-8", "save it as UTF-8") from None
                yield piece if piece.endswith(b"\n") else piece + b"\n"
