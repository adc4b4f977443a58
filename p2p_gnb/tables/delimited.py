"""Delimited text as a grid.

Each block goes to pyarrow, which is quick but says little. A block that is at all unusual, or that
pyarrow refuses, goes to the csv module, which reads it or names the line.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from p2p_gnb.errors import InputError
from p2p_gnb.tables import blocks, cells, dialect
from p2p_gnb.tables.blocks import Block, Row
from p2p_gnb.tables.grid import Chunk, Coded, ReadOptions, Sought
from p2p_gnb.tables.lines import Lines

SMALL_BYTES = 1 << 15  # less than this is read sooner than pyarrow is imported


class TextSource:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.name, self.path, self.options = str(path), path, options

    def open(self, sought: Sought) -> "TextGrid":
        return TextGrid(self, sought)


class TextGrid:
    def __init__(self, source: TextSource, sought: Sought) -> None:
        self._name, self._sought = source.name, sought
        self._lines = Lines(source.path, source.options.encoding, sought)
        self._dialect = dialect.detect(self._lines.head(), source.name, source.options, sought)
        self.header = self._dialect.header
        self.header_place = f"{source.name}, line {self._dialect.header_line}"

    def chunks(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Callable[[], Chunk]]:
        for block in self._blocks():
            yield partial(self._chunk, block, numbers, texts, ".")

    def _blocks(self) -> Iterator[Block]:
        # Wide tables get larger blocks, since much of the cost of one is by the column.
        size = min(max(len(self.header) << 13, 1 << 20), 8 << 20)
        skipped = self._dialect.first_line - 1
        pieces = self._lines.pieces(size)
        first = b"".join(next(pieces, b"").split(b"\n", skipped)[skipped:])
        return blocks.cut(itertools.chain([first], pieces), self._dialect.delimiter, skipped + 1)

    def _chunk(
        self, block: Block, numbers: Sequence[int], texts: Sequence[int], decimal: str
    ) -> Chunk:
        def place(row: int) -> str:
            return f"{self._name}, line {next(itertools.islice(self._rows(block), row, None)).line}"

        quick = block.plain and len(block.data) > SMALL_BYTES
        if quick and (chunk := self._quickly(block, numbers, texts, decimal, place)):
            return chunk
        rows = [row.cells for row in self._rows(block)]
        coded = {at: Coded.of([row[at] for row in rows]) for at in (*numbers, *texts)}
        return Chunk(len(rows), {}, coded, place, decimal)

    def _rows(self, block: Block) -> Iterator[Row]:
        width = len(self.header)
        for row in blocks.split(block, self._dialect.delimiter, self._name):
            if blocks.is_blank(row.cells):
                continue
            if len(row.cells) != width and not self._dialect.is_padded(row.cells):
                raise InputError(
                    f"{self._name}, line {row.line}: this row has {len(row.cells)} cells, "
                    f"and the header has {width}",
                    f"put quotes round any cell that holds {self._dialect.delimiter!r}, "
                    "and remove notes and totals below the table",
                )
            yield row

    def _quickly(
        self,
        block: Block,
        numbers: Sequence[int],
        texts: Sequence[int],
        decimal: str,
        place: Callable[[int], str],
    ) -> Chunk | None:
        import pyarrow as pa
        from pyarrow import csv

        from p2p_gnb.tables.arrow import to_chunk

        delimiter, width = self._dialect.delimiter, self._dialect.row_width
        types = dict.fromkeys(map(str, numbers), pa.float64())
        types |= dict.fromkeys(map(str, texts), pa.dictionary(pa.int32(), pa.string()))
        types |= dict.fromkeys(map(str, range(len(self.header), width)), pa.null())
        gaps = [*cells.NA_SPELLINGS, *self._sought.missing, "nan", "null", "n/a"]
        try:
            table = csv.read_csv(
                pa.BufferReader(block.data),
                csv.ReadOptions(
                    column_names=[*map(str, range(width))],
                    use_threads=False,
                    block_size=len(block.data) + 1,
                ),
                csv.ParseOptions(delimiter=delimiter),
                csv.ConvertOptions(
                    column_types=types,
                    include_columns=[*types],
                    null_values=[*gaps, *(f" {gap}" for gap in gaps)],
                    decimal_point=decimal or ".",
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None
        places = [*numbers, *texts]
        chunk = to_chunk(table.select(range(len(places))), places, numbers, place, decimal)
        # pyarrow takes a line of empty cells for a row.
        suspect = all(table.column(i).null_count for i in range(len(numbers))) and all(
            any(not cell.strip() for cell in coded.cells) for coded in chunk.texts.values()
        )
        blank = rf'(?m)^[{re.escape(delimiter)}" \t]+$'.encode()
        return None if suspect and re.search(blank, block.data) else chunk
