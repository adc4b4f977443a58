"""Any text file, compressed or not, as pieces of whole UTF-8 lines that end in line feeds."""

import codecs
import os
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from pathlib import Path
from typing import IO

from p2p_gnb import events, files
from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.text import encodings
from p2p_gnb.tables.text.blocks import count_lines
from p2p_gnb.tables.text.encodings import UTF8

MAX_LINE_BYTES = 16 << 20

_ENCODING_HINT = "name the file's encoding with --encoding, or save it as UTF-8"


def _unzipped(raw: IO[bytes]) -> tuple[BufferedIOBase, tuple[type[Exception], ...]]:
    """Return the file's contents, and the errors that mean it is damaged."""
    import gzip
    import zlib

    return gzip.GzipFile(fileobj=raw), (EOFError, zlib.error, gzip.BadGzipFile)


class Lines:
    """`encoding` stays None for as long as the text read is ASCII."""

    def __init__(self, path: Path, encoding: str | None, expected: Expected) -> None:
        self.encoding, self.compressed = encoding, False
        self._path, self._expected, self._sure = path, expected, encoding is not None
        self._line = 1

    def pieces(self, size: int) -> Iterator[bytes]:
        self._line = 1
        for piece in self._whole_lines(self._chunks(size)):
            if b"\r" in piece:
                piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not piece.isascii():
                piece = self._as_utf8(piece)
            self._line += count_lines(piece)
            yield piece

    def _chunks(self, size: int) -> Iterator[bytes]:
        with files.explained("read", self._path), self._path.open("rb") as raw:
            self.compressed = raw.peek(2)[:2] == b"\x1f\x8b"
            file, damage = _unzipped(raw) if self.compressed else (raw, ())
            total = os.fstat(raw.fileno()).st_size
            try:
                proven, mark_bytes = encodings.from_start(file.read(4096))
                file.seek(mark_bytes)
                if mark_bytes or (proven and not self._sure):
                    self.encoding, self._sure = proven, True
                decoder = (
                    codecs.getincrementaldecoder(self.encoding or UTF8)() if self._is_wide else None
                )
                while data := file.read(size):
                    events.progress(str(self._path), raw.tell(), total)
                    yield decoder.decode(data).encode() if decoder else data
                if decoder:
                    decoder.decode(b"", final=True)
            except damage:
                problem = f"{self._path} is a damaged or incomplete gzip file"
                raise InputError(problem, "copy or export it again") from None
            except UnicodeError:
                problem = f"{self._path}, line {self._line} or later: not {self.encoding} text"
                raise InputError(problem, _ENCODING_HINT) from None

    @property
    def _is_wide(self) -> bool:
        """Whether line ends can only be found after decoding."""
        return self.encoding is not None and "\n".encode(self.encoding) != b"\n"

    def _whole_lines(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        rest = b""
        for data in chunks:
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1  # a last CR may be half
            if end:
                yield b"".join([rest, memoryview(data)[:end]])
            rest = data[end:] if end else rest + data
            if len(rest) > MAX_LINE_BYTES:
                problem = (
                    f"{self._path}, line {self._line} is longer than {MAX_LINE_BYTES >> 20} MiB"
                )
                raise InputError(problem, "is this file a table?")
        if rest := rest.removesuffix(b"\x1a"):  # the end-of-file mark of DOS
            yield rest + b"\n"

    def _as_utf8(self, piece: bytes) -> bytes:
        if self._is_wide:
            return piece
        if not self._sure:
            self.encoding, self._sure = encodings.guess(piece, self._expected.words())
        try:
            text = piece.decode(self.encoding or UTF8)
            return piece if self.encoding == UTF8 else text.encode()
        except UnicodeError as error:
            line = self._line + piece.count(b"\n", 0, getattr(error, "start", 0))
            problem = f"{self._path}, line {line}: not {self.encoding} text"
            raise InputError(problem, _ENCODING_HINT) from None
