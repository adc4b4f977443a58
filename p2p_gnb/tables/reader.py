"""Reading sources as batches of rows that fit the schema.

Every format comes through here, so a cell means the same whatever kind of file holds it. A row that
the schema's `where` removes is not checked any further, and changes no other row's position.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, PLACES_PER_FILE, Array, Batch, Floats, Ints
from p2p_gnb.config.schema import Column, Formula, Schema, in_a_formula
from p2p_gnb.errors import InputError
from p2p_gnb.tables import header
from p2p_gnb.tables.cells import decimal_mark
from p2p_gnb.tables.grid import Chunk, Coded, Grid, Source, conversions_of
from p2p_gnb.tables.header import code
from p2p_gnb.tables.recipe import Recipe
from p2p_gnb.tables.table import RowLosses, StreamedTable
from p2p_gnb.tables.threads import MAX_THREADS, cores, in_order
from p2p_gnb.tables.values import Values, check_guessed_encoding, check_lower_limits, check_range
from p2p_gnb.util.text import quoted

if TYPE_CHECKING:
    from p2p_gnb.tables.formulas import Evaluator

# The result of reading one chunk: its source's number, its batch, its losses, and the kept text.
_ChunkResult = tuple[int, Batch, RowLosses, list[Coded]]


class SourceTable(StreamedTable):
    """A table that is read from one or more sources, and checked against the schema.

    If `first_source` is given, the sources are only part of a table, and are numbered from there.
    The caller must then report the `losses` of the whole table.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        schema: Schema,
        predicting: bool = False,
        threads: int | None = None,
        first_source: int | None = None,
    ) -> None:
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        super().__init__(sources[0].name + more, schema)
        self.threads = min(threads or cores(), MAX_THREADS)
        self._sources = sources
        self._first_source = first_source
        self._recipe = Recipe(schema, conversions_of(sources[0]), predicting)

    def file_name(self, number: int) -> str:
        return self._sources[number].name

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.batches_with())

    def batches_with(self, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, list[Coded]]]:
        """Yield each batch, together with the text of its rows in the columns named in `keep`."""
        schema = self._recipe.schema
        next_positions: dict[int, int] = {}
        total = RowLosses()
        for source, batch, losses, texts in in_order(self._tasks(keep), self.threads):
            first = next_positions.get(source, source * PLACES_PER_FILE)
            next_positions[source] = first + losses.rows  # removed rows keep their positions
            total += losses
            if schema.id:
                yield batch._replace(own_places=batch.places + first), texts
            else:
                yield batch._replace(positions=batch.positions + first), texts
        self.losses = total
        if self._first_source is None:
            total.report(self.name, schema)

    def _tasks(self, keep: Sequence[str]) -> Iterator[Callable[[], _ChunkResult]]:
        """Yield, for each chunk of each source, a function that parses and converts it."""
        expected = self._recipe.expected()
        kept_columns = [self._recipe.columns.get(name, Column(name)) for name in keep]
        for number, source in enumerate(self._sources, self._first_source or 0):
            grid = source.open(expected)
            convert = Converter(self._recipe, grid)
            kept = [header.locate(grid, [column])[0] for column in kept_columns]
            texts = {*convert.texts, *kept}
            numbers = [index for index in convert.numbers if index not in texts]
            if not numbers and not texts:
                texts = {0}  # --convert gives every column a constant, but rows must be counted
            for parse in grid.chunks(numbers, sorted(texts)):
                yield partial(_read_chunk, number, parse, convert, kept)


def _read_chunk(
    source: int, parse: Callable[[], Chunk], convert: "Converter", kept: list[int]
) -> _ChunkResult:
    batch, chunk, losses = convert(parse())
    return source, batch, losses, [chunk.texts[index] for index in kept]


class _ConvertedChunk(NamedTuple):
    """A chunk of rows, raw (`chunk`) and as values (`batch`), less those that `where` removed.

    The batch's `places` are the indices of those rows in the original chunk.
    """

    batch: Batch
    chunk: Chunk
    losses: RowLosses


class Converter:
    """Turns a table's raw chunks into batches, applying the schema's `where` and formulas.

    `numbers` and `texts` are the indices of the columns that it needs as numbers and as text. A
    column may be in both. `indices` maps each column's name to its index, or to -1 if absent.
    """

    def __init__(self, recipe: Recipe, grid: Grid) -> None:
        schema = recipe.schema
        self._recipe = recipe
        self._schema = schema
        self._header = grid.header
        self._values = Values(schema, recipe.predicting)
        self.indices = _locate_columns(recipe, grid)
        self.numbers = self._indices_of(recipe.as_numbers)
        self.texts = self._indices_of(recipe.as_text)
        self._absent = {
            column.name
            for column in schema.with_label
            if any(self.indices[needed.name] < 0 for needed in column.read)
        }
        label = schema.label
        self._label = label if label and label.name not in self._absent else None

    def _indices_of(self, names: set[str]) -> list[int]:
        indices = [index for name, index in self.indices.items() if name in names and index >= 0]
        return list(dict.fromkeys(indices))

    def __call__(self, chunk: Chunk) -> _ConvertedChunk:
        if chunk.guess:
            check_guessed_encoding(chunk, self._header, self._schema_words())
        mark = decimal_mark(chunk, self.numbers, self._header)
        size = chunk.rows
        evaluations: list[tuple[Evaluator, Ints]] = []
        where = self._schema.where
        chunk, rows, removed = self._screen(chunk, mark, np.arange(size), where, evaluations)
        subgroups = {}
        for conditions in self._schema.subgroups:
            _, meeting, _ = self._screen(chunk, mark, rows, conditions, evaluations)
            subgroups[conditions] = np.isin(rows, meeting)
        evaluator = None
        if self._recipe.has_formulas:
            evaluator = self._evaluator(chunk, mark, screening=False)
            evaluations.append((evaluator, rows))
        batch = self._batch(chunk, mark, rows, evaluator, subgroups)
        losses = RowLosses(size, removed, _count_undefined(evaluations, size))
        return _ConvertedChunk(batch, chunk, losses)

    def _screen(
        self,
        chunk: Chunk,
        mark: str,
        rows: Ints,
        conditions: Sequence[Formula],
        evaluations: list[tuple["Evaluator", Ints]],
    ) -> tuple[Chunk, Ints, dict[int, int]]:
        """Return the rows that meet the conditions, their indices, and how many each removed.

        `rows` has the chunk's original indices. Each evaluator is added to `evaluations`.
        """
        removed = {}
        # Conditions apply one at a time, so that a removed row cannot cause an error later.
        for number, condition in enumerate(conditions):
            evaluator = self._evaluator(chunk, mark, screening=True)
            evaluations.append((evaluator, rows))
            kept = np.flatnonzero(np.abs(evaluator.numbers(condition)) > 0)
            removed[number] = chunk.rows - len(kept)
            chunk = chunk.take(kept)
            rows = rows[kept]
        return chunk, rows, removed

    def _schema_words(self) -> Iterable[str]:
        """Return every name and category in the schema, including those of derived columns."""
        expected = self._recipe.expected()
        return expected._replace(columns=(*expected.columns, *self._schema.listed)).words()

    def _evaluator(self, chunk: Chunk, mark: str, screening: bool) -> "Evaluator":
        from p2p_gnb.tables.formulas import Evaluator

        return Evaluator(self._recipe.resolver, self._values, chunk, self.indices, mark, screening)

    def _batch(
        self,
        chunk: Chunk,
        mark: str,
        rows: Ints,
        formulas: "Evaluator | None",
        subgroups: Mapping[tuple[Formula, ...], Array],
    ) -> Batch:
        def cells(column: Column) -> Coded:
            return formulas.cells(column) if formulas else chunk.texts[self.indices[column.name]]

        def codes(column: Column) -> Ints:
            return self._values.codes(column, cells(column), chunk.place)

        columns = self._schema.columns
        values = np.empty((len(columns), chunk.rows))
        for i, column in enumerate(columns):
            if column.name in self._absent:
                values[i] = np.nan
            elif column.conditions:
                values[i] = subgroups[column.conditions]
            elif column.categories:
                categories = codes(column)
                values[i] = np.where(categories < 0, np.nan, categories)
            elif column.any_text:
                values[i] = _hash_names(cells(column), self._values.missing_codes(column))
            elif formulas and column.formula:
                values[i] = formulas.numbers(column.formula)
            else:
                self._values.numbers(column, chunk, self.indices[column.name], mark, values[i])
        check_range(values, columns, chunk)
        check_lower_limits(values, self._schema, chunk)
        if self._schema.has_numeric_label:
            labels = np.where(np.isnan(values[-1]), NO_LABEL, 0)
        else:
            labels = codes(self._label) if self._label else np.full(chunk.rows, NO_LABEL)
        if id_column := self._schema.id:
            missing = self._values.missing_codes(id_column)
            hashes = _hash_ids(id_column, cells(id_column), missing, chunk.place)
            return Batch(values, labels, hashes, rows)
        return Batch(values, labels, rows)


def _locate_columns(recipe: Recipe, grid: Grid) -> dict[str, int]:
    """Map the name of each column to read to its index, or to -1 if it is optional and absent."""
    columns = recipe.columns
    optional = recipe.optional
    without_formula = {column.name for column in recipe.schema.listed if not column.formula}
    formula_inputs = set(columns) - without_formula
    located = header.locate(grid, list(columns.values()), optional | formula_inputs)
    indices = dict(zip(columns, located, strict=True))
    hint = (
        "a formula uses this name: rename the table's column, or create it with --convert; if the "
        "formula means it as text, put quotes around it"
    )
    for name, column in columns.items():
        if indices[name] < 0 and name in formula_inputs:
            # Each is sought alone, since two formulas may spell one column in two ways.
            (indices[name],) = header.locate(grid, [column], optional, hint)
    return indices


def _count_undefined(evaluations: Iterable[tuple["Evaluator", Ints]], size: int) -> dict[str, int]:
    """Count the rows of a chunk in which each formula is undefined, by the formula's text.

    Each evaluator comes with the indices of the rows that it saw. A formula that `where` uses is
    evaluated more than once, but each row counts once.
    """
    masks: dict[str, Array] = {}
    for evaluator, rows in evaluations:
        for text, is_undefined in evaluator.undefined.items():
            mask = masks.setdefault(text, np.zeros(size, bool))
            mask[rows[is_undefined]] = True
    return {text: int(mask.sum()) for text, mask in masks.items()}


def _hash_ids(
    column: Column, ids: Coded, missing: frozenset[str], place: Callable[[int], str]
) -> Ints:
    """Return a 63-bit hash of each row's id, which is the same for 7, 7.0 and "7" in any file.

    Random choices, such as a row's fold, are drawn from the hash, so a person's rows stay together.
    """
    keys = _canonical(ids)
    if not missing.isdisjoint(keys):
        row = int(np.array([key in missing for key in keys]).take(ids.codes).argmax())
        name = in_a_formula(column.name)
        raise InputError(
            f"{place(row)}, column {quoted(column.name)}: the id is missing",
            f"fill it in, or leave such rows out with `where: [not missing({name})]` in the schema",
        )
    return _hashes(keys).take(ids.codes)


def _hash_names(names: Coded, missing: frozenset[str]) -> Floats:
    """Return a hash of each row's text that a float holds exactly, or NaN if it is missing."""
    keys = _canonical(names)
    # As in a drafted category, a full stop after a name does not make another.
    hashes = (_hashes([key.removesuffix(".") for key in keys]) >> 10).astype(float)
    hashes[[key in missing for key in keys]] = np.nan
    return hashes.take(names.codes)


def _canonical(texts: Coded) -> list[str]:
    # Most ids are plain integers, which are already canonical, and there may be millions.
    return [c if c.isascii() and c.isdigit() and c[0] != "0" else code(c) for c in texts.cells]


def _hashes(keys: Sequence[str]) -> Ints:
    from hashlib import blake2b

    digests = (blake2b(key.encode(errors="replace"), digest_size=8).digest() for key in keys)
    return np.asarray(np.frombuffer(b"".join(digests), "<u8") >> 1, np.int64)
