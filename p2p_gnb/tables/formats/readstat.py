"""ReadStat, in a process of its own, since damaged files can crash it. No file is read short.

The child has the file as its standard input, and answers in MessagePack: the variables, then blocks
of the wanted columns. A column is doubles, or its distinct strings and each row's index into them.
"""

import faulthandler
import io
import os
import struct
import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import msgpack
import numpy as np

from p2p_gnb.batch import Array, Floats
from p2p_gnb.tables.grid import MAX_COLUMNS, Coded

MAX_CELLS = 1_000_000_000  # in sav and sas7bdat, where every piece skips over the rows before it
MAX_MEMORY_BYTES = 2 << 30  # on top of twice the file's size, as Stata's strLs are loaded whole
PATIENCE_S = 60  # for one piece, and a second more for each megabyte of the file
BYTES = "ISO-8859-1"  # has text arrive byte for byte, for Python's codecs to decode

DAMAGED = "is damaged or incomplete", "copy or export it again"

_BLOCK_CELLS = 1 << 18
# Pieces are few and long, within these bounds: each lists the columns and skips earlier rows again.
_PIECES, _PIECE_ROWS, _PIECE_CELLS = 32, 1000, (1 << 20, 1 << 23)
_SPSS_HEADER_BYTES = 176
_RECORD = 80  # a transport file is made of punched cards

Answers = Generator[Any, None, None]


class Refusal(Exception):
    """What is wrong with the file, and a hint."""


def isolated(file: IO[bytes], kind: str, raw: bool, places: Sequence[int]) -> Answers:
    """Yield what `answers` does, from a child process."""
    wanted = f"{sum(1 << place for place in places):x}"  # a list could be too long for Windows
    command = [sys.executable, "-P", "-m", __name__, kind, "raw" * raw, wanted]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, 0, stdin=file, stdout=pipe, stderr=nowhere, env=env) as child:
        try:
            messages = msgpack.Unpacker(child.stdout, max_buffer_size=0, read_size=1 << 20)
            if next(messages, None) != "ready":
                raise Refusal("needs pyreadstat, which does not load", "install it again")
            for message in messages:
                if "refusal" in message:
                    raise Refusal(*message["refusal"])
                yield message
            if child.wait():
                raise Refusal(*DAMAGED)
        finally:
            child.kill()


def answers(stream: IO[bytes], kind: str, raw: bool, places: Sequence[int]) -> Answers:
    """`places` ascend. If `raw`, text is not decoded as the file declares, but left as BYTES."""
    file = _Watched(stream)
    meta = _read(file, kind, raw, metadataonly=True, usecols=[_EveryColumn()])[1]
    names, rows, start = meta.column_names, meta.number_rows, file.tell()
    widths = [meta.variable_storage_width[name] for name in names]
    if not names or not all(names) or (kind == "dta" and _stata_is_cut(file)):
        raise Refusal(*DAMAGED)
    if kind == "xport":
        rows = _transport_rows(file, start, sum(widths))
    elif kind != "dta" and (rows or 0) * len(names) > MAX_CELLS:
        problem = f"declares {rows:,} rows, which is past the limit of {MAX_CELLS:,} cells"
        raise Refusal(problem, "unless it is damaged, split it or save it as CSV")
    elif rows is not None and not places:  # so that even a sample of a cut file is refused
        last = _read(file, kind, raw, usecols=names[:1], row_offset=max(rows - 1, 0), row_limit=1)
        if len(last[0][names[0]]) != min(rows, 1):  # a huge count can wrap round to 0
            raise Refusal(*DAMAGED)
    types = [meta.readstat_variable_types[name] for name in names]
    formats = [meta.original_variable_types[name] or "" for name in names]
    labels = [[*meta.variable_value_labels.get(name, {}).items()] for name in names]
    # pyreadstat renames a repeated name, which would hide that either column could be meant.
    stems, known = [name.removesuffix("_duplicated1") for name in names], {*names}
    header = [stem if stem in known else name for stem, name in zip(stems, names, strict=True)]
    variables = [*zip(header, types, formats, labels, strict=True)]
    # ReadStat takes Stata's strLs, which have no width, for UTF-8 whatever it is told.
    decoded = [place for place, width in enumerate(widths) if not width]
    weighted_by = _spss_weight(file, types) if kind == "sav" else None
    yield {"rows": rows or 0, "variables": variables, "decoded": decoded, "weight": weighted_by}
    if not places:
        return
    if kind == "xport":
        yield from _transport_blocks(file, start, rows, widths, types, places)
        return
    weight = sum(2 + min(widths[p], 256) // 32 if types[p] == "string" else 1 for p in places)
    cells = max(_PIECE_CELLS[0], max((rows or 0) // _PIECES, _PIECE_ROWS) * weight)
    wanted, done, step = [names[p] for p in places], 0, max(64, _BLOCK_CELLS // weight)
    while done != rows:
        # The first piece is small, as it may be all that is wanted.
        size = max(step, min(cells, _PIECE_CELLS[1]) // weight) if done else step
        piece = _read(file, kind, raw, usecols=wanted, row_offset=done, row_limit=size)[0]
        count = len(piece[wanted[0]])
        for at in range(0, count, step):
            block = [_packed(piece[names[p]][at : at + step], types[p]) for p in places]
            yield {"rows": min(step, count - at), "columns": block}
        done, piece = done + count, None
        if count < size and done != rows:
            # A sav file need not count its rows. Uncompressed, it must still end with a whole one.
            if rows is not None or (file.short[1] and not any(_bytes_at(file, 72, 4))):
                raise Refusal(*DAMAGED)
            return


def _read(file: "_Watched", kind: str, raw: bool, **options: Any) -> Any:
    import pyreadstat

    file.short = 0, 0
    file.seek(0)
    options |= {"encoding": BYTES if raw else None, "disable_datetime_conversion": True}
    try:
        return getattr(pyreadstat, f"read_{kind}")(file, output_format="dict", **options)
    except Refusal:
        raise
    except MemoryError:
        problem = f"takes more than the limit of {MAX_MEMORY_BYTES >> 30} GiB of memory to read"
        raise Refusal(problem, "unless it is damaged, save it as CSV") from None
    except Exception as error:
        if "version of the file format" in str(error):
            raise Refusal("is of a release that cannot be read", "save it as CSV") from None
        of_text = isinstance(error, UnicodeError) or any(
            words in str(error) for words in ("requested encoding", "character set")
        )
        hint = "save it as CSV" if raw else "name its encoding with --encoding"
        undecodable = "has text that cannot be decoded", hint
        raise Refusal(*undecodable if of_text else DAMAGED) from None


class _EveryColumn:
    """Equals every name, up to the limit: pyreadstat takes quadratic time to list columns."""

    count = 0

    def __eq__(self, name: object) -> bool:
        self.count += 1
        if self.count > MAX_COLUMNS:
            raise Refusal(f"has more than the limit of {MAX_COLUMNS:,} columns", "save fewer")
        return True


class _Watched:
    """A file that recalls the first read to meet its end, where ReadStat may stop in silence."""

    def __init__(self, file: IO[bytes]) -> None:
        self._read, self.seek, self.tell = file.read, file.seek, file.tell
        self.short = 0, 0  # bytes asked for, and bytes found

    def read(self, size: int) -> bytes:
        data = self._read(size)
        if len(data) < size and not self.short[0]:
            self.short = size, len(data)
        return data


def _bytes_at(file: _Watched, offset: int, size: int) -> bytes:
    file.seek(offset, io.SEEK_END if offset < 0 else io.SEEK_SET)
    return file.read(size)


def _spss_weight(file: _Watched, types: list[str]) -> int | None:
    """Return the place of the column that WEIGHT BY names, which pyreadstat does not tell.

    The header counts 8-byte slots from 1. Each slot has a record, and a long string takes many, but
    a numeric column takes one. So the weight is found by counting the numeric slots up to it.
    """
    order = "<" if _bytes_at(file, 64, 1) != b"\0" else ">"  # the layout code is 2 or 3
    (slot,) = struct.unpack(f"{order}i", _bytes_at(file, 76, 4))
    if slot == 0:
        return None
    numeric = (place for place, kind in enumerate(types) if kind != "string")
    offset, place = _SPSS_HEADER_BYTES, None
    for _ in range(slot):
        record = _bytes_at(file, offset, 36).ljust(36, b"\0")
        tag, width, has_label, missing, label_bytes = struct.unpack(f"{order}4i16xI", record)
        if tag != 2:
            raise Refusal(*DAMAGED)
        place = next(numeric, None) if width == 0 else None
        offset += 32 + 8 * abs(missing)
        if has_label:
            offset += 4 + (label_bytes + 3) // 4 * 4
    if place is None:
        raise Refusal(*DAMAGED)
    return place


def _stata_is_cut(file: _Watched) -> bool:
    """Value labels come last. In old releases they end where the next one's length would be."""
    asked, found = file.short
    if _bytes_at(file, 0, 1) == b"<":
        return b"</stata_dta>" not in _bytes_at(file, -128, 128)
    return asked > 4 or found > 0


def _packed(values: list[Any], kind: str) -> Any:
    if kind != "string":
        return np.array(values, float).tobytes()
    coded = Coded.of(value or "" for value in values)
    return coded.cells, coded.codes.tobytes()


def _transport_rows(file: _Watched, start: int, width: int) -> int:
    """Count rows by the file's length. Blanks fill the last record, and only version 8 counts."""
    size = file.seek(0, io.SEEK_END) - start
    declared = _bytes_at(file, start - _RECORD, _RECORD).partition(b"OBSV8")[2][23:38].strip()
    while records := file.read(_RECORD << 14):
        if b"HEADER RECORD*******MEMB" in records:
            raise Refusal("holds several tables", "export the one table to a file of its own")
    if size % _RECORD or width <= 0:
        raise Refusal(*DAMAGED)
    blanks = _RECORD - len(_bytes_at(file, -_RECORD, _RECORD).rstrip(b" "))
    rows = -(-(size - min(blanks, _RECORD - 1)) // width)
    counted = int(declared) if declared.isdigit() else 0
    if max(rows, counted) * width > size or 0 < counted < rows:
        raise Refusal(*DAMAGED)
    return max(rows, counted)


def _transport_blocks(
    file: _Watched,
    start: int,
    rows: int,
    widths: list[int],
    types: list[str],
    places: Sequence[int],
) -> Iterator[Any]:
    """Rows are cut up here: ReadStat would parse all earlier ones again for every piece."""
    ends, width = np.cumsum(widths), sum(widths)
    step = max(64, 8 * _BLOCK_CELLS // width)
    for done in range(0, rows, step):
        data = _bytes_at(file, start + done * width, min(step, rows - done) * width)
        table, block = np.frombuffer(data, np.uint8).reshape(-1, width), []
        for place in places:
            column = table[:, ends[place] - widths[place] : ends[place]]
            if types[place] == "string":
                texts = [cell.tobytes().rstrip(b" \0").decode(BYTES) for cell in column]
                block.append(_packed(texts, "string"))
            else:
                block.append(_from_ibm(column).tobytes())
        yield {"rows": len(table), "columns": block}


def _from_ibm(cells: Array) -> Floats:
    """A sign, a power of 16 and a fraction, a row of bytes each. A gap is its letter and zeros."""
    if not 2 <= cells.shape[1] <= 8:
        raise Refusal(*DAMAGED)
    first, rest = cells[:, 0].astype(np.int32), np.zeros((len(cells), 8), np.uint8)
    rest[:, 1 : cells.shape[1]] = cells[:, 1:]
    fraction = rest.view(">i8")[:, 0]
    values = np.ldexp(np.where(first < 128, fraction, -fraction), 4 * (first % 128 - 64) - 56)
    gaps = (fraction == 0) & np.isin(first, [*b"._ABCDEFGHIJKLMNOPQRSTUVWXYZ"])
    return np.where(gaps, np.nan, values)


def _serve(kind: str, raw: str, wanted: str) -> None:
    import pyreadstat  # noqa: F401  (a broken installation is not to be blamed on the file)

    def send(message: Any) -> None:
        faulthandler.cancel_dump_traceback_later()  # the parent may take its time
        sys.stdout.buffer.write(msgpack.packb(message))
        sys.stdout.buffer.flush()
        faulthandler.dump_traceback_later(PATIENCE_S + size / 1e6, exit=True)

    size = os.fstat(0).st_size
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a dump would hold rows
        with suppress(ValueError, OSError):  # there is a lower limit already, or this is macOS
            resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES + 2 * size,) * 2)
    send("ready")
    places = [place for place, bit in enumerate(f"{int(wanted, 16):b}"[::-1]) if bit == "1"]
    try:
        for answer in answers(sys.stdin.buffer, kind, bool(raw), places):
            send(answer)
    except Refusal as refusal:
        send({"refusal": refusal.args})


if __name__ == "__main__":
    _serve(*sys.argv[1:])
