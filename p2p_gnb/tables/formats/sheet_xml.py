"""What calamine does not tell of a zipped workbook: its extent before it is loaded, formulas that
were never calculated, and the merged cells of OpenDocument.

calamine holds every cell up to the farthest, so one stray cell in a tiny file can cost gigabytes.
"""

import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from typing import IO
from xml.parsers import expat

Corner = tuple[int, int]
Merged = list[tuple[Corner, Corner]]

_DECLARED = re.compile(rb'<(?:\w+:)?dimension ref="(?:\w+:)?([A-Z]{1,3})([0-9]{1,8})"')
# A cell that is only formatted closes its own tag, and costs nothing.
_COLUMN = re.compile(rb"""\sr=["']([A-Za-z]{1,9})[0-9]+["'][^<>]*(?<!/)>""")
_ROW = re.compile(rb"""\sr=["'][A-Za-z]*([0-9]{1,18})["'][^<>]*(?<!/)>""")
# A formula with no value. One that was calculated to be empty text has the type "str".
_UNCALCULATED = re.compile(
    rb'<c r="(\w+)"(?![^<>]*t="str")[^<>]*><f\b[^<>]*(?:/>|>[^<>]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_PIECE_BYTES = 1 << 22


class Uncalculated(Exception):
    """Names a cell whose formula has no saved value, which calamine would give as empty."""


def survey(archive: zipfile.ZipFile, most_cells: int) -> dict[str, Merged] | None:
    """Return the merged cells by sheet of OpenDocument; or None, if a sheet is too large."""
    merged: dict[str, Merged] = {}
    for name in archive.namelist():
        with archive.open(name) as part:
            extents = _open_document(part, merged) if name == "content.xml" else _excel(part)
            if any(cells > most_cells for cells in extents):
                return None
    return merged


def _excel(part: IO[bytes]) -> Iterator[int]:
    """Yield the cells spanned so far. A declared extent is quickest, if it is there and true."""
    data, rows, columns = part.read(1 << 16), 0, 0
    if b"worksheet" not in data[:4096]:
        return
    if declared := _DECLARED.search(data):
        yield _column_number(declared[1]) * int(declared[2])
    while data:
        if b"<f" in data and (formula := _UNCALCULATED.search(data)):
            raise Uncalculated(formula[1].decode())
        rows = max([rows, *map(int, {*_ROW.findall(data)})])
        columns = max([columns, *map(_column_number, {*_COLUMN.findall(data)})])
        yield rows * columns
        data = (more := part.read(_PIECE_BYTES)) and data[-1024:] + more


def _column_number(letters: bytes) -> int:
    return reduce(lambda total, letter: 26 * total + letter - 64, letters.upper(), 0)


def _open_document(part: IO[bytes], merged: dict[str, Merged]) -> Iterator[int]:
    sheet: Merged = []
    row = next_row = column = height = width = largest = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal sheet, row, next_row, column, height, width, largest

        def number(what: str) -> int:
            return int(attributes.get(f"table:number-{what}", 1))

        if tag == "table:table":
            sheet = merged.setdefault(attributes.get("table:name", ""), [])
            next_row = height = width = 0
        elif tag == "table:table-row":
            row, next_row, column = next_row, next_row + number("rows-repeated"), 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            last = row + number("rows-spanned") - 1, column + number("columns-spanned") - 1
            sheet += [((row, column), last)] if last != (row, column) else []
            column += number("columns-repeated")
            if any(key.startswith("office:") for key in attributes):  # it has a value
                height, width = next_row, max(width, column)
                largest = max(largest, height * width)

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    while data := part.read(1 << 16):
        parser.Parse(data)
        yield largest
