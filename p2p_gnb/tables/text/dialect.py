"""Finding a text table's delimiter and layout from its first lines."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.tables import layout
from p2p_gnb.tables.grid import Expected, ReadOptions
from p2p_gnb.tables.layout import HEAD_ROWS, Layout, Row, filled_width
from p2p_gnb.tables.text import blocks
from p2p_gnb.tables.text.blocks import Block

# On a tie the comma loses, since it also stands inside numbers and sentences.
DELIMITERS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}

_SAMPLE_CELLS = 2000
_DECLARATION = re.compile(rb'\s*"?sep=([\t!#-~])"?[,;\t| ]*\n', re.IGNORECASE)


class Dialect(NamedTuple):
    """`row_width` is that of most rows: empty trailing columns may set it apart from the header."""

    delimiter: str
    layout: Layout
    row_width: int
    sample: list[list[str]]

    def fits(self, cells: list[str]) -> bool:
        """Only a few widths are let through: any other could hide a stray delimiter."""
        header = self.layout.header
        if len(cells) == len(header):
            return True
        named = filled_width(header)
        return len(cells) in (named, self.row_width) and filled_width(cells) <= named


def parse_delimiter(text: str) -> str:
    names = {name[:-1]: mark for mark, name in DELIMITERS.items()} | {"\\t": "\t", "pipe": "|"}
    mark = names.get(text.lower(), text)
    if not re.fullmatch(r"[\t !#-/:-@\[-`{-~]", mark):
        raise ValueError("is not one punctuation mark, or `tab`")
    return mark


def detect(head: bytes, name: str, options: ReadOptions, expected: Expected) -> Dialect:
    if b"\0" in head[:1024]:
        raise InputError(f"{name} is not a text table", "give CSV, an Excel workbook or Parquet")
    stated = options.delimiter
    if declared := _DECLARATION.match(head):
        stated = stated or declared[1].decode()
        head = b"\n" * declared[0].count(b"\n") + head[declared.end() :]
    marks = [stated] if stated else [mark for mark in DELIMITERS if mark.encode() in head] or [","]
    readings = []
    for mark in marks:
        if found := layout.find(_rows(head, mark), expected, options.columns, name):
            readings.append((mark, found))
    if not readings:
        for _ in blocks.split(Block(head, 1, False), marks[0], name):
            pass  # a broken quote may be why, and then this raises
        raise InputError(f"{name} is empty, or has no table", "a table needs its header line")
    mark, found = max(readings, key=lambda reading: reading[1].fit)
    if len(found.header) == 1 and not stated and found.fit[0]:
        mark = ";" if mark == "," else mark  # in a single column, a comma is inside a number
    rows = (row.cells for row in _rows(head, mark) if row.line >= found.first_line)
    sample = [*islice(rows, max(3, _SAMPLE_CELLS // len(found.header)))]
    named = filled_width(found.header)
    widths = Counter(len(cells) for cells in sample if filled_width(cells) <= named <= len(cells))
    width = max(widths, key=widths.__getitem__, default=len(found.header))
    return Dialect(mark, found, width, [cells for cells in sample if len(cells) == width])


def _rows(head: bytes, delimiter: str) -> Iterator[Row]:
    """Yield the first rows that are not blank. A title's stray quote spoils only its own line."""
    line = 1
    while head and line <= HEAD_ROWS:
        start = line
        with suppress(InputError):
            for row in blocks.split(Block(head, line, False), delimiter, ""):
                if row.line > HEAD_ROWS:
                    return
                if not layout.is_blank(row.cells):
                    yield row
                line = row.last_line + 1
            return
        line += 1
        head = blocks.skip_lines(head, line - start)
