"""From a chunk of cells to a batch: the rows that meet `where`, checked against the schema."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Ints
from p2p_gnb.federation.schema import Column
from p2p_gnb.tables import header, ids, numbers
from p2p_gnb.tables.derived.recipe import Recipe
from p2p_gnb.tables.grid import Chunk, Coded, Grid
from p2p_gnb.tables.losses import Losses
from p2p_gnb.tables.values import Values, check_floors, check_guess, check_range

if TYPE_CHECKING:
    from p2p_gnb.tables.derived.formulas import Evaluator


class Converted(NamedTuple):
    """`chunk` has the batch's rows alone. Their places count from the whole chunk's first."""

    batch: Batch
    chunk: Chunk
    losses: Losses


class Converter:
    """`numbers` and `texts` are the places to read in each way. Some may be in both."""

    def __init__(self, recipe: Recipe, grid: Grid) -> None:
        self._schema, self._header = recipe.schema, grid.header
        self._values, self._has_formulas = (
            Values(recipe.schema, recipe.predicting),
            recipe.has_formulas,
        )
        self._recipe, self.places = recipe, _places(recipe, grid)
        label, each = self._schema.label, self._schema.with_label
        self._absent = {c.name for c in each if any(self.places[r.name] < 0 for r in c.read)}
        self._label = label if label and label.name not in self._absent else None
        self.numbers, self.texts = self._among(recipe.as_numbers), self._among(recipe.as_text)

    def _among(self, names: set[str]) -> list[int]:
        return [*dict.fromkeys(p for name, p in self.places.items() if name in names and p >= 0)]

    def __call__(self, chunk: Chunk) -> Converted:
        if chunk.guess:
            check_guess(chunk, self._header, self._words())
        mark = numbers.decimal_mark(chunk, self.numbers, self._header)
        size, rows, removed = chunk.rows, np.arange(chunk.rows), dict[int, int]()
        worked = list[tuple["Evaluator", Ints]]()
        # One at a time, so that a row that has gone cannot be refused for anything that follows.
        for place, condition in enumerate(self._schema.where):
            worked.append((formulas := self._evaluator(chunk, mark, True), rows))
            kept = np.flatnonzero(np.abs(formulas.numbers(condition)) > 0)
            removed[place], chunk, rows = chunk.rows - len(kept), chunk.take(kept), rows[kept]
        if self._has_formulas:
            worked.append((self._evaluator(chunk, mark, False), rows))
        batch = self._batch(chunk, mark, rows, worked[-1][0] if worked else None)
        return Converted(batch, chunk, Losses(size, removed, _undefined(worked, size)))

    def _words(self) -> Iterable[str]:
        """Return the schema's words, with the categories of columns that formulas make."""
        expected = self._recipe.expected()
        return expected._replace(columns=(*expected.columns, *self._schema.listed)).words()

    def _evaluator(self, chunk: Chunk, mark: str, screening: bool) -> "Evaluator":
        from p2p_gnb.tables.derived.formulas import Evaluator

        return Evaluator(self._values, chunk, self.places, mark, screening)

    def _batch(self, chunk: Chunk, mark: str, rows: Ints, formulas: "Evaluator | None") -> Batch:
        def cells(column: Column) -> Coded:
            return formulas.cells(column) if formulas else chunk.texts[self.places[column.name]]

        def codes(column: Column) -> Ints:
            return self._values.codes(column, cells(column), chunk.place)

        columns, person = self._schema.columns, self._schema.id
        values = np.empty((len(columns), chunk.rows))
        for i, column in enumerate(columns):
            if column.name in self._absent:
                values[i] = np.nan
            elif column.categories:
                found = codes(column)
                values[i] = np.where(found < 0, np.nan, found)
            elif formulas and column.formula:
                values[i] = formulas.numbers(column.formula)
            else:
                self._values.numbers(column, chunk, self.places[column.name], mark, values[i])
        check_range(values, columns, chunk)
        check_floors(values, self._schema, chunk)
        if self._schema.has_numeric_label:
            labels = np.where(np.isnan(values[-1]), NO_LABEL, 0)
        else:
            labels = codes(self._label) if self._label else np.full(chunk.rows, NO_LABEL)
        if person:
            hashes = ids.positions(person, cells(person), self._values.gaps(person), chunk.place)
            return Batch(values, labels, hashes, rows)
        return Batch(values, labels, rows)


def _places(recipe: Recipe, grid: Grid) -> dict[str, int]:
    """Return each column's place in the header; -1 for an optional one that is absent."""
    columns, optional = recipe.columns, recipe.optional
    inputs = {*columns} - {column.name for column in recipe.schema.listed if not column.formula}
    found = header.locate(grid, [*columns.values()], optional | inputs)
    places = dict(zip(columns, found, strict=True))
    hint = (
        "a formula names it: rename the column, or make it with --convert; if it is text, "
        "put quotes round it"
    )
    for name in (name for name in columns if places[name] < 0 and name in inputs):
        # Each is sought alone, since two formulas may spell one column in two ways.
        (places[name],) = header.locate(grid, [columns[name]], optional, hint)
    return places


def _undefined(worked: Iterable[tuple["Evaluator", Ints]], size: int) -> dict[str, int]:
    """A formula that a condition uses is worked out again later, but each row counts once."""
    marks: dict[str, Array] = {}
    for formulas, rows in worked:
        for text, marked in formulas.undefined.items():
            marks.setdefault(text, np.zeros(size, bool))[rows[marked]] = True
    return {text: int(marked.sum()) for text, marked in marks.items()}
