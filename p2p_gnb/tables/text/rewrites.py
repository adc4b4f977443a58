"""Unusual ways to write cells, put line for line into the one way that both parsers know."""

import re
from collections.abc import Callable
from functools import partial

Rewrite = Callable[[bytes], bytes]

_SPACED_CELL = rb"""(?:"[^"]*")+(?!\S)|'[^']*'(?!\S)|\S+"""


def unchanged(data: bytes) -> bytes:
    return data


def tabs_for_spaces(data: bytes) -> bytes:
    """For columns that are aligned with spaces."""
    split = re.compile(_SPACED_CELL).findall if b'"' in data or b"'" in data else bytes.split
    return b"\n".join(b"\t".join(split(line)) for line in data.split(b"\n"))


def for_single_quotes(delimiter: str, head: bytes) -> Rewrite | None:
    """Return the rewrite that makes double quotes of single ones, if `head` has only those."""
    if b"'" not in head:
        return None
    mark = re.escape(delimiter).encode()
    starts = rb"(?m)(?:^|(?<=%s)) {0,40}" % mark
    cell = re.compile(starts + rb"'((?:[^'\n]|'')*)' {0,40}(?=%s|$)" % mark)
    if not cell.search(head) or re.search(starts + b'"', cell.sub(b"", head)):
        return None
    return partial(cell.sub, lambda match: in_quotes(match[1].replace(b"''", b"'")))


def in_quotes(cell: bytes) -> bytes:
    return b'"' + cell.replace(b'"', b'""') + b'"'
