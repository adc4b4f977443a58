"""Any text file, compressed or not, as pieces of whole UTF-8 lines that end in line feeds."""

import codecs
import os
from collections.abc import Iterable, Iterator

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.tables.stored import Stored
from p2p_gnb.tables.text import encodings
from p2p_gnb.tables.text.blocks import Piece, count_lines
from p2p_gnb.tables.text.encodings import UTF8

MAX_LINE_BYTES = 16 << 20

_ENCODING_HINT = "name the file's encoding with --encoding, or save it as UTF-8"


class Lines:
    """`ended` is whether the piece just given was the last."""

    def __init__(self, stored: Stored, encoding: str | None) -> None:
        self.found, self.ended = encodings.Finding(stored.name, encoding), False
        self._stored, self._path = stored, stored.path
        self._line = 1

    def pieces(self, size: int) -> Iterator[Piece]:
        self._line = 1
        for piece in self._whole_lines(self._chunks(size)):
            if b"\r" in piece:
                piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if not piece.isascii():
                piece = self._as_utf8(piece)
            yield Piece(piece, self._line)
            self._line += count_lines(piece)

    def _chunks(self, size: int) -> Iterator[bytes]:
        with self._stored.stream() as (file, raw):
            total, start = os.fstat(raw.fileno()).st_size, file.read(4096)
            proven, mark_bytes = encodings.from_start(start)
            file.seek(mark_bytes)
            if mark_bytes or (proven and self.found.encoding is None):
                self.found.encoding = proven
            wide = (
                codecs.getincrementaldecoder(self.found.encoding or UTF8)()
                if self._is_wide
                else None
            )
            self.ended = False
            while not self.ended:
                data = file.read(size)
                self.ended = not file.peek(1)  # type: ignore[attr-defined]
                events.progress(str(self._path), raw.tell(), total)
                try:
                    data = wide.decode(data, self.ended).encode() if wide else data
                except UnicodeError:
                    problem = (
                        f"{self._path}, line {self._line} or later: not {self.found.encoding} text"
                    )
                    raise InputError(problem, _ENCODING_HINT) from None
                if self.ended and not data.endswith(b"\n"):
                    data = data.removesuffix(b"\x1a") + b"\n"  # the end-of-file mark of DOS
                yield data

    @property
    def _is_wide(self) -> bool:
        """Whether line ends can only be found after decoding."""
        return self.found.encoding is not None and "\n".encode(self.found.encoding) != b"\n"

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

    def _as_utf8(self, piece: bytes) -> bytes:
        if self._is_wide:
            return piece
        encoding = self.found.settle(piece)
        try:
            text = piece.decode(encoding)
            return piece if encoding == UTF8 else text.encode()
        except UnicodeError as error:
            line = self._line + piece.count(b"\n", 0, getattr(error, "start", 0))
            problem = f"{self._path}, line {line}: not {encoding} text"
            raise InputError(problem, _ENCODING_HINT) from None
