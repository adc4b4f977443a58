"""Excel and OpenDocument workbooks. A sheet is read whole, so its size is limited."""

import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.tables import layout
from p2p_gnb.tables.cells import as_text
from p2p_gnb.tables.grid import Chunk, Coded, Expected, ReadOptions, tell_detected
from p2p_gnb.tables.layout import HEAD_ROWS, Layout, Row
from p2p_gnb.text import listed, normalise, quoted

MAX_CELLS = 50_000_000
MAX_UNPACKED_BYTES = 2 << 30

_CHUNK_CELLS = 1 << 18
_EXTENT = re.compile(rb'<(?:\w+:)?dimension ref="(?:\w+:)?([A-Z]{1,3})([0-9]{1,8})"')


class WorkbookSource:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.name, self._path, self._options = str(path), path, options

    def open(self, expected: Expected) -> "SheetGrid":
        grids = []
        with self._explained(), self._path.open("rb") as file:
            self._refuse_huge()
            book = CalamineWorkbook.from_filelike(file)
            for title in self._titles(book):
                rows = book.get_sheet_by_name(title).to_python(skip_empty_area=False)
                name = f"{self.name}, sheet {quoted(title)}"
                if found := layout.find(_head(rows), expected, self._options.columns, name):
                    grids.append((title, SheetGrid(name, rows, found, self._options)))
        if not grids:
            raise InputError(f"{self.name} has no table", "check the file, or choose a --sheet")
        best = max(grid.layout.fit[0] for _, grid in grids)
        likely = {title: grid for title, grid in grids if grid.layout.fit[0] == best}
        if len(likely) > 1 and best:
            titles = listed([*map(quoted, likely)])
            raise InputError(
                f"{self.name}: sheets {titles} could each be the table", "choose one with --sheet"
            )
        title, grid = next(iter(likely.items()))
        tell_detected(self.name, ["workbook", f"sheet {quoted(title)}", grid.layout.fact("row")])
        return grid

    def _titles(self, book: CalamineWorkbook) -> list[str]:
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if (wanted := self._options.sheet) is None:
            return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
        titles = [sheet.name for sheet in sheets]
        numbered = [title for i, title in enumerate(titles, 1) if str(i) == wanted]
        if not (
            found := [title for title in titles if normalise(title) == normalise(wanted)]
            or numbered
        ):
            hint = f"its sheets are {listed([*map(quoted, titles)], 20)}"
            raise InputError(f"{self.name} has no sheet {quoted(wanted)}", hint)
        return found[:1]

    def _refuse_huge(self) -> None:
        if not zipfile.is_zipfile(self._path):
            return
        with zipfile.ZipFile(self._path) as archive:
            huge = sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES
            for name in archive.namelist():
                with archive.open(name) as part:
                    if extent := _EXTENT.search(part.read(4096)):
                        columns = reduce(lambda total, c: 26 * total + c - 64, extent[1], 0)
                        huge |= columns * int(extent[2]) > MAX_CELLS
        if huge:
            problem = f"{self.name} is past the limit of {MAX_CELLS:,} cells a sheet, or 2 GiB"
            raise InputError(problem, "save the sheet as CSV, which has no such limit")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, KeyboardInterrupt):
            raise
        except BaseException:  # a panic in calamine is not even an Exception
            raise InputError(
                f"{self.name} is not a workbook that can be read",
                "it may be damaged, protected by a password, or another kind of archive: "
                "save it again as .xlsx or CSV",
            ) from None


def _head(rows: list[list[Any]]) -> Iterator[Row]:
    for number, values in enumerate(islice(rows, HEAD_ROWS), 1):
        if not layout.is_blank(cells := [*map(as_text, values)]):
            yield Row(number, number, cells)


class SheetGrid:
    def __init__(
        self, name: str, rows: list[list[Any]], found: Layout, options: ReadOptions
    ) -> None:
        self.layout, self.header = found, found.header
        self.header_place = found.place(name, "row")
        self._name, self._rows, self._decimal = name, rows, options.decimal or ""

    def chunks(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Callable[[], Chunk]]:
        if not self.layout.header_line and not self.layout.fit[0]:
            problem = (
                f"{self._name}: no row has the {len(self.header)} columns that --columns names"
            )
            raise InputError(problem, "name every column, from column A on")
        filled = [
            i
            for i in range(self.layout.first_line - 1, len(self._rows))
            if not all(isinstance(value, str) and not value.strip() for value in self._rows[i])
        ]
        step = max(64, _CHUNK_CELLS // len(self.header))
        for start in range(0, len(filled), step):
            events.progress(self._name, start + step, len(filled))
            yield partial(self._chunk, filled[start : start + step], numbers, texts)

    def _chunk(self, indices: list[int], numbers: Sequence[int], texts: Sequence[int]) -> Chunk:
        rows = [self._rows[i] for i in indices]
        chunk = Chunk(
            len(rows), {}, {}, lambda i: f"{self._name}, row {indices[i] + 1}", self._decimal
        )
        for place in texts:
            chunk.texts[place] = Coded.of(as_text(row[place]) for row in rows)
        for place in numbers:
            # Numbers typed as text stand among real ones, and only they have a decimal mark.
            values = [(row[place], type(row[place]) in (int, float)) for row in rows]
            chunk.numbers[place] = np.array([v if real else np.nan for v, real in values], float)
            chunk.texts[place] = Coded.of("" if real else as_text(v) for v, real in values)
        return chunk
