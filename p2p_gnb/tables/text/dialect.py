"""Finding a text table's delimiter and layout from its first lines."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import NONE_DECLARED, Declared, Expected, ReadOptions
from p2p_gnb.tables.shape import layout, row_names
from p2p_gnb.tables.shape.layout import HEAD_ROWS, Layout, Row, filled_width
from p2p_gnb.tables.text import arff, blocks, rewrites
from p2p_gnb.tables.text.blocks import Block
from p2p_gnb.tables.text.lines import Lines

# On a tie the comma loses, since it also stands inside numbers and sentences.
DELIMITERS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas"}

ALIGNED, ARFF = "aligned with spaces", "ARFF"

_MANY_QUOTES = 20
_SAMPLE_CELLS, _SAMPLE_ROWS = 2000, 3
_DECLARATION = re.compile(rb'\s*"?sep=([\t!#-~])"?[,;\t| ]*\n', re.IGNORECASE)


class Dialect(NamedTuple):
    """`delimiter` is that of the text after `rewrite`, and `form` says how the file has it.

    `row_width` is that of most rows: empty trailing columns may set it apart from the header.
    """

    delimiter: str
    layout: Layout
    rewrite: rewrites.Rewrite
    form: str
    row_width: int = 0
    sample: Sequence[list[str]] = ()
    nominal: Declared = NONE_DECLARED

    def fits(self, cells: list[str]) -> bool:
        """Only a few widths are let through: any other could hide a stray delimiter."""
        header = self.layout.header
        if len(cells) == len(header):
            return True
        named = filled_width(header)
        return len(cells) in (named, self.row_width) and filled_width(cells) <= named


def parse_delimiter(text: str) -> str:
    names = {name[:-1]: mark for mark, name in DELIMITERS.items()}
    names |= {"\\t": "\t", "pipe": "|", "space": " "}
    mark = names.get(text.lower(), text)
    if not re.fullmatch(r"[\t !#-/:-@\[-`{-~]", mark):
        raise ValueError("is not one punctuation mark, `tab` or `space`")
    return mark


def detect(lines: Lines, name: str, options: ReadOptions, expected: Expected) -> Dialect:
    head = _head(lines)
    if b"\0" in head[:1024]:
        hint = "give CSV, a workbook, Parquet, ARFF, or a file of SPSS, Stata or SAS"
        raise InputError(f"{name} is not a text table, nor any format that is known here", hint)
    if arff.is_arff(head):
        return _of_arff(lines, name)
    stated = options.delimiter
    if declared := _DECLARATION.match(head):
        stated = stated or declared[1].decode()
        head = b"\n" * declared[0].count(b"\n") + head[declared.end() :]
    search = _Search(head, name, options.columns, expected)
    marks = [stated] if stated else [mark for mark in DELIMITERS if mark.encode() in head] or [","]
    found = max(filter(None, map(search.delimited, marks)), key=_fit, default=None)
    if stated == " ":
        found = search.spaced() or found
    elif not stated and not (found and found.layout.fit[0] and len(found.layout.header) > 1):
        # Spaces come last, since a title's words would pass for columns.
        spaced = search.spaced() if b" " in head else None
        if spaced and found and len(found.layout.header) > 1 and search.regularity(found) > 0.5:
            spaced = spaced if search.regularity(spaced) > 0.5 else None
        found = spaced if spaced and _fit(spaced)[0] > (_fit(found)[0] if found else 0) else found
    if not found:
        for _ in blocks.split(Block(head, 1, False), marks[0], name):
            pass  # a broken quote may be why, and then this raises
        raise InputError(f"{name} is empty, or has no table", "a table needs its header line")
    where = f"{name}, --columns" if options.columns else found.layout.place(name, "line")
    layout.refuse_doubt(found.layout, expected, options.columns, where)
    if len(found.layout.header) == 1 and not stated and _fit(found)[0] and found.delimiter == ",":
        found = found._replace(delimiter=";")  # in a single column, a comma is inside a number
    return search.settled(found)


def _fit(dialect: Dialect) -> tuple[int, ...]:
    return dialect.layout.fit


def _head(lines: Lines) -> bytes:
    head = b""
    for piece in lines.pieces(1 << 16):
        head += piece.data
        if len(head) > 1 << 15 and head.count(b"\n") > 10:
            break
    return head


def _of_arff(lines: Lines, name: str) -> Dialect:
    found, nominal, rows = arff.declarations(lines.pieces(1 << 16), name)
    width = len(found.header)
    has_commas = b"," in arff.as_csv(rows) or not rows.strip()
    mark, rewrite = (",", arff.as_csv) if has_commas else ("\t", arff.as_tsv)
    sample = [row.cells for row in _rows(rewrite(rows), mark) if len(row.cells) == width]
    return Dialect(mark, found, rewrite, ARFF, width, sample, nominal)


class _Search(NamedTuple):
    """Ways to read a file's head."""

    head: bytes
    name: str
    columns: Sequence[str]
    expected: Expected

    def delimited(self, mark: str) -> Dialect | None:
        form = f"separated by {DELIMITERS.get(mark, 'spaces' if mark == ' ' else repr(mark))}"
        plain = self._reading(mark, rewrites.unchanged, form)
        requoting = rewrites.for_single_quotes(mark, self.head)
        quoted = requoting and self._reading(mark, requoting, f"{form}, single quotes")
        if not (plain and quoted):
            return plain or quoted or None
        # A few quotes may be chance, and the cells' own rule strips those that hold no delimiter.
        both = (quoted, plain) if self.head.count(b"'") >= _MANY_QUOTES else (plain, quoted)
        return max(both, key=lambda each: (_fit(each)[0], self.regularity(each)))

    def spaced(self) -> Dialect | None:
        """Two spaces in a row hold an empty cell only if every row then fits the header."""
        single = self.delimited(" ")
        if single and all(single.layout.header) and self.regularity(single) == 1:
            return single
        return self._reading("\t", rewrites.tabs_for_spaces, ALIGNED)

    def settled(self, dialect: Dialect) -> Dialect:
        found, rows = dialect.layout, self._below_header(dialect)
        place, cells = found.place(self.name, "line"), [row.cells for row in rows]
        named = found.header_line and found.fit[0] and not self.columns
        line = self.head.split(b"\n", HEAD_ROWS)[rows[0].line - 1].decode() if rows else ""
        if named and row_names.are_present(found.header, cells, line, self.expected, place):
            found = found._replace(header=["", *found.header])
            dialect = dialect._replace(form=f"{dialect.form}, R's row names")
        found = layout.below_headings(found, rows, self.expected, f"{self.name}, line")
        sample = [row.cells for row in rows if row.line >= found.first_line]
        filled = filled_width(found.header)
        widths = Counter(len(row) for row in sample if filled_width(row) <= filled <= len(row))
        width = max(widths, key=widths.__getitem__, default=len(found.header))
        sample = [row for row in sample if len(row) == width]
        return dialect._replace(layout=found, row_width=width, sample=sample)

    def _reading(self, mark: str, rewrite: rewrites.Rewrite, form: str) -> Dialect | None:
        found = layout.find(_rows(rewrite(self.head), mark), self.expected, self.columns, self.name)
        return found and Dialect(mark, found, rewrite, form)

    def _below_header(self, dialect: Dialect) -> list[Row]:
        found, rows = dialect.layout, _rows(dialect.rewrite(self.head), dialect.delimiter)
        below = (row for row in rows if row.line >= found.first_line)
        return [*islice(below, max(_SAMPLE_ROWS, _SAMPLE_CELLS // len(found.header)))]

    def regularity(self, dialect: Dialect) -> float:
        """The share of rows that are as wide as the header."""
        fits = [len(row.cells) == len(dialect.layout.header) for row in self._below_header(dialect)]
        return sum(fits) / len(fits) if fits else 1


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
