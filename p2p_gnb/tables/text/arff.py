"""Weka's ARFF: a declaration for each column, and then rows of delimited text."""

import re
from collections.abc import Iterable

from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import MAX_COLUMNS, Declared
from p2p_gnb.tables.shape.layout import Layout
from p2p_gnb.tables.text import rewrites
from p2p_gnb.tables.text.blocks import Piece

MAX_HEADER_BYTES = 16 << 20

_QUOTED = rb"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_ATTRIBUTE = rb"(?i)@attribute\s+(%s|[^\s{]+)\s*(\S+).*" % _QUOTED
# A quoted cell, a gap, or a comment.
_SPECIAL = rb"(?m)(?<![^,\s])(?:(%s)|\?(?![^,\s%%]))|%%.*" % _QUOTED


def is_arff(head: bytes) -> bool:
    if not head.lstrip().startswith((b"%", b"@")):
        return False
    lines = (line.strip() for line in head.split(b"\n"))
    first = next((line for line in lines if line and not line.startswith(b"%")), b"")
    return not first or first.lower().startswith((b"@relation ", b"@relation\t"))


def declarations(pieces: Iterable[Piece], name: str) -> tuple[Layout, Declared, bytes]:
    """Return the layout, the nominal columns' categories, and the first rows."""
    names, nominal, size = list[str](), dict[int, list[str]](), 0
    for piece, first in pieces:
        lines = piece.split(b"\n")[:-1]
        for number, line in enumerate(map(bytes.strip, lines), first):
            if line.lower().startswith(b"@data") and 0 < len(names) <= MAX_COLUMNS:
                layout = Layout(names, 1, number + 1, (len(names),))
                return layout, nominal, _dense(lines[number + 1 - first :], name)
            if match := re.fullmatch(_ATTRIBUTE, line):
                if match[2].lower() == b"relational":
                    problem = f"{name}, line {number}: a relational attribute is not a column"
                    raise InputError(problem, "export a flat table")
                if match[2].startswith(b"{"):
                    nominal[len(names)] = _categories(line[match.start(2) :])
                names.append(_plain(match[1]).decode(errors="replace"))
            elif len(names) > MAX_COLUMNS:
                break
            elif line and not line.lower().startswith((b"%", b"@relation")):
                problem = f"{name}, line {number}: this is no @attribute NAME TYPE"
                raise InputError(problem, "correct the line; the rows must follow a line @data")
        size += len(piece)
        if len(names) > MAX_COLUMNS or size > MAX_HEADER_BYTES:
            limit = f"{MAX_COLUMNS:,} columns, or {MAX_HEADER_BYTES >> 20} MiB of declarations"
            raise InputError(f"{name} is past the limit of {limit}", "export fewer columns")
    raise InputError(f"{name} is an ARFF file with no @data line", "copy or export it again")


def _categories(braces: bytes) -> list[str]:
    cells = re.findall(rb"%s|[^\s,{}]+" % _QUOTED, braces)
    return [_plain(cell).decode(errors="replace") for cell in cells]


def as_csv(data: bytes) -> bytes:
    return _rewritten(data, b"")


def as_tsv(data: bytes) -> bytes:
    return rewrites.tabs_for_spaces(_rewritten(data, b'""'))


def _rewritten(data: bytes, gap: bytes) -> bytes:
    def cell(match: re.Match[bytes]) -> bytes:
        if match[1]:
            return rewrites.in_quotes(_plain(match[1]))
        return gap if match[0] == b"?" else b""

    return re.sub(_SPECIAL, cell, data)


def _dense(lines: list[bytes], name: str) -> bytes:
    if any(line.lstrip().startswith(b"{") for line in lines):
        raise InputError(
            f"{name} is sparse ARFF", "convert it with Weka's SparseToNonSparse filter"
        )
    return b"".join(line + b"\n" for line in lines if not line.startswith(b"%"))


def _plain(text: bytes) -> bytes:
    if not re.fullmatch(_QUOTED, text):
        return text
    return re.sub(rb"\\(.)", lambda m: b" " if m[1] in b"nrt" else m[1], text[1:-1])
