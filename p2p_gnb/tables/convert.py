"""Checking chunks of cells against the schema. The one place where a cell becomes a value."""

from collections.abc import Sequence

import numpy as np

from p2p_gnb import events
from p2p_gnb.batch import NO_LABEL, Batch, Floats, Ints
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import MAX_MAGNITUDE, Column, Schema
from p2p_gnb.tables import cells, header, numbers
from p2p_gnb.tables.grid import Chunk, Grid
from p2p_gnb.tables.numbers import cell_error
from p2p_gnb.tables.spellings import Lookup, code, gap_codes
from p2p_gnb.text import listed, nearest, quoted


class Converter:
    """For `predicting`, the label is optional and a value that is not listed counts as missing."""

    def __init__(self, schema: Schema, grid: Grid, predicting: bool = False) -> None:
        self._schema, self._header, self._predicting = schema, grid.header, predicting
        self._columns = columns = schema.with_label
        self._places = header.locate(grid, columns, schema.label if predicting else None)
        self._lookups = {i: Lookup.of(c.categories) for i, c in enumerate(columns) if c.categories}
        words = {column.missing: column for column in columns}
        self._gaps = {w: gap_codes(column.missing + schema.missing) for w, column in words.items()}
        self._gap_numbers = {w: _numbers_in(w + schema.missing) for w in words}
        self._warned: set[str] = set()
        self.has_labels = bool(schema.label) and self._places[-1] >= 0
        self.numbers = [self._places[i] for i, c in enumerate(columns) if not c.categories]
        self.texts = [self._places[i] for i in self._lookups if self._places[i] >= 0]

    def __call__(self, chunk: Chunk) -> Batch:
        """The batch's positions count from the start of the chunk."""
        values = np.empty((len(self._schema.columns), chunk.rows))
        mark = numbers.decimal_mark(chunk, self.numbers, self._header)
        for i, column in enumerate(self._schema.columns):
            if column.categories:
                codes = self._codes(i, chunk)
                values[i] = np.where(codes < 0, np.nan, codes)
                continue
            np.add(self._numbers(i, chunk, mark), 0.0, out=values[i])  # makes -0 the same as 0
            for gap in self._gap_numbers[column.missing]:
                values[i, values[i] == gap] = np.nan
        self._check_range(values, chunk)
        unlabelled = np.full(chunk.rows, NO_LABEL)
        labels = self._codes(len(values), chunk) if self.has_labels else unlabelled
        return Batch(values, labels, np.arange(chunk.rows))

    def _numbers(self, index: int, chunk: Chunk, mark: str) -> Floats:
        column, place = self._columns[index], self._places[index]
        values, words = numbers.read(chunk, place, mark)
        for i in words:
            coded = chunk.texts[place]
            if code(cell := coded.cells[i]) in self._gaps[column.missing]:
                continue
            if truth := cells.TRUTHS.get(code(cell)):
                values[coded.codes == i] = float(truth)
                continue
            hint = "correct it; or, if it marks a gap, list it under `missing` in peers.yaml"
            if cells.either_number(cell) is not None:
                hint = (
                    f"the decimal mark here is {quoted(mark)}; correct the cell, or give --decimal"
                )
            elif header.lookup_of([column]).find(cell) is not None:
                hint = "remove this repeated header line"
            where = chunk.place(coded.first_row(i))
            raise cell_error(where, column.name, cell, "is not a number", hint)
        return values

    def _check_range(self, values: Floats, chunk: Chunk) -> None:
        if values.min(initial=0) >= -MAX_MAGNITUDE and values.max(initial=0) <= MAX_MAGNITUDE:
            return
        values[np.isnan(values)] = np.nan  # one bit pattern, since rows are fingerprinted
        if (beyond := np.abs(values) > MAX_MAGNITUDE).any():
            row, feature = np.argwhere(beyond.T)[0]
            value = values[feature, row]
            problem = (
                "is infinite" if np.isinf(value) else f"is past the limit of {MAX_MAGNITUDE:g}"
            )
            hint = "correct it, empty the cell, or rescale the column at every site"
            raise cell_error(
                chunk.place(row), self._columns[feature].name, f"{value:g}", problem, hint
            )

    def _codes(self, index: int, chunk: Chunk) -> Ints:
        column, coded = self._columns[index], chunk.texts[self._places[index]]
        codes = np.full(len(coded.cells), NO_LABEL)
        for i, cell in enumerate(coded.cells):
            if (found := self._lookups[index].find(cell)) is not None:  # listed beats missing
                codes[i] = found
            elif code(cell) not in self._gaps[column.missing] and column.name not in self._warned:
                error = self._unlisted(column, cell, chunk.place(coded.first_row(i)))
                if not self._predicting:
                    raise error
                self._warned.add(column.name)
                events.warn(Topic.TABLES, f"{error.message}; such cells count as missing", "")
        return codes.take(coded.codes)

    def _unlisted(self, column: Column, cell: str, place: str) -> InputError:
        kind = "classes" if column is self._schema.label else "categories"
        names = [category.name for category in column.categories]
        spellings = [text for c in column.categories for text in (c.name, *c.values)]
        close = nearest(cell, spellings)
        hint = f"correct it, or list it under `{kind}` or `missing` in every site's peers.yaml"
        return cell_error(
            place,
            column.name,
            cell,
            f"is not one of the {kind} ({listed([quoted(name) for name in names])})",
            f"did you mean {quoted(close)}? If so, {hint}" if close else hint,
        )


def _numbers_in(words: Sequence[str]) -> list[float]:
    return [n for word in words if (n := cells.to_number(word, ".")) is not None]
