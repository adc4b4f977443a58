"""Excel and OpenDocument workbooks. A sheet is read whole, so its size is limited."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.tables.cells import as_text
from p2p_gnb.tables.formats import sheet_xml
from p2p_gnb.tables.formats.sheet_xml import Merged
from p2p_gnb.tables.grid import Chunk, Coded, Expected, ReadOptions, tell_detected
from p2p_gnb.tables.shape import layout, totals
from p2p_gnb.tables.shape.layout import HEAD_ROWS, Layout, Row
from p2p_gnb.tables.stored import MAX_UNPACKED_BYTES, Stored
from p2p_gnb.text import listed, normalise, quoted

MAX_CELLS = 50_000_000

_CHUNK_CELLS = 1 << 18


class WorkbookSource:
    def __init__(self, stored: Stored, options: ReadOptions) -> None:
        self.name, self._stored, self._options = stored.name, stored, options

    def open(self, expected: Expected) -> "SheetGrid":
        tables: dict[str, tuple[str, list[list[Any]], Layout]] = {}
        with self._stored.seekable() as file, self._explained():
            merged = self._survey(file)
            book = CalamineWorkbook.from_filelike(file)
            for title in self._titles(book):
                name = f"{self.name}, sheet {quoted(title)}"
                # Only OpenDocument has sheets in `merged`, and calamine refuses to give its blocks.
                sheet = book.get_sheet_by_name(title, load_merged_cells=not merged)
                rows = sheet.to_python(skip_empty_area=False)
                if found := layout.find(_head(rows), expected, self._options.columns, name):
                    blocks = merged.get(title, []) if merged else sheet.merged_cell_ranges
                    _unmerge(rows, blocks, found.first_line - 1)
                    tables[title] = name, rows, found
        if not tables:
            raise InputError(f"{self.name} has no table", "check the file, or choose a --sheet")
        best = max(found.fit[0] for *_, found in tables.values())
        title, *others = likely = [t for t, (*_, found) in tables.items() if found.fit[0] == best]
        if others and best:
            titles = listed([*map(quoted, likely)])
            raise InputError(
                f"{self.name}: sheets {titles} could each be the table", "choose one with --sheet"
            )
        grid = SheetGrid(*tables[title], self._options, expected)
        facts = ["workbook", f"sheet {quoted(title)}", grid.layout.fact("row")]
        tell_detected(self.name, [self._stored.packing, *facts])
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

    def _survey(self, file: IO[bytes]) -> dict[str, Merged]:
        merged: dict[str, Merged] | None = {}
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                huge = sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES
                merged = None if huge else sheet_xml.survey(archive, MAX_CELLS)
        if merged is None:
            raise InputError(
                f"{self.name} is past the limit of {MAX_CELLS:,} cells a sheet, or 2 GiB",
                "delete any stray cell far from the table (Ctrl+End goes to the last), "
                "or save the sheet as CSV, which has no such limit",
            )
        file.seek(0)
        return merged

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (InputError, KeyboardInterrupt):
            raise
        except sheet_xml.Uncalculated as cell:
            raise InputError(
                f"{self.name}: the formula in cell {cell} of a sheet was never calculated",
                "open the workbook in Excel or LibreOffice, and save it again",
            ) from None
        except BaseException:  # a panic in calamine is not even an Exception
            raise InputError(
                f"{self.name} is not a workbook that can be read",
                "it may be damaged, protected by a password, or another kind of archive: "
                "save it again as .xlsx or CSV",
            ) from None


def _head(rows: list[list[Any]], first: int = 1) -> Iterator[Row]:
    for number, values in enumerate(rows[first - 1 : first - 1 + HEAD_ROWS], first):
        if not layout.is_blank(cells := [*map(as_text, values)]):
            yield Row(number, number, cells)


def _unmerge(rows: list[list[Any]], merged: Merged, first: int) -> None:
    """Give each merged cell its block's value, from row index `first` on."""
    room = sum(map(len, rows))
    for (top, left), (bottom, right) in merged:
        if first <= top < len(rows) and 0 <= left <= right and left < len(rows[top]):
            value, width = rows[top][left], len(rows[top][left : right + 1])
            if width > 1 and rows[top].count("") == len(rows[top]) - 1:
                continue  # a heading or a note, across the table
            for row in rows[top : bottom + 1]:
                row[left : left + width] = [value] * width
                if (room := room - width) < 0:
                    raise ValueError("the blocks overlap")


class SheetGrid:
    def __init__(
        self,
        name: str,
        rows: list[list[Any]],
        found: Layout,
        options: ReadOptions,
        expected: Expected,
    ) -> None:
        where = f"{name}, --columns" if options.columns else found.place(name, "row")
        layout.refuse_doubt(found, expected, options.columns, where)
        sample = [*_head(rows, found.first_line)]
        self.layout = layout.below_headings(found, sample, expected, f"{name}, row")
        self.header, self.header_place = found.header, found.place(name, "row")
        self._name, self._rows, self._decimal = name, rows, options.decimal or ""
        self._expected = expected

    def chunks(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Callable[[], Chunk]]:
        filled, step = self._filled(), max(64, _CHUNK_CELLS // len(self.header))
        for start in range(0, len(filled), step):
            events.progress(self._name, start + step, len(filled))
            yield partial(self._chunk, filled[start : start + step], numbers, texts)

    def _filled(self) -> list[int]:
        """Return the indices of the table's rows, less blank ones and totals."""
        filled = [
            i
            for i in range(self.layout.first_line - 1, len(self._rows))
            if not all(isinstance(value, str) and not value.strip() for value in self._rows[i])
        ]
        rows, place = [self._rows[i] for i in filled], partial(self._place, filled)
        kept = totals.rows_above(rows, (), self._expected, place)
        totals.refuse_subtotals(rows[:kept], place)
        if self._expected.predicting:
            layout.warn_of_blanks(((i + 1, i + 1) for i in filled[:kept]), f"{self._name}, row")
        return filled[:kept]

    def _place(self, indices: list[int], row: int) -> str:
        return f"{self._name}, row {indices[row] + 1}"

    def _chunk(self, indices: list[int], numbers: Sequence[int], texts: Sequence[int]) -> Chunk:
        rows = [self._rows[i] for i in indices]
        chunk = Chunk(len(rows), {}, {}, partial(self._place, indices), self._decimal)
        for place in texts:
            chunk.texts[place] = Coded.of(as_text(row[place]) for row in rows)
        for place in numbers:
            # Numbers typed as text stand among real ones, and only they have a decimal mark.
            values = [(row[place], type(row[place]) in (int, float)) for row in rows]
            chunk.numbers[place] = np.array([v if real else np.nan for v, real in values], float)
            chunk.texts[place] = Coded.of("" if real else as_text(v) for v, real in values)
        return chunk
