"""The one place where a cell becomes a value: a number, a category or a missing value."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

import numpy as np

from p2p_gnb.batch import NO_LABEL, Floats, Ints
from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.schema import MAX_MAGNITUDE, Column, Schema, in_a_formula
from p2p_gnb.errors import InputError
from p2p_gnb.tables import cells, header
from p2p_gnb.tables.cells import cell_error
from p2p_gnb.tables.grid import Chunk, Coded
from p2p_gnb.tables.header import Lookup, code
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed, nearest, quoted


class Values:
    """Converts cells to numbers and category indices, by the rules of one schema.

    A category that the schema does not list is an error. If `predicting`, it is a missing value.
    """

    def __init__(self, schema: Schema, predicting: bool = False) -> None:
        self.schema = schema
        self.lookup = cache(Lookup.of)
        self._predicting = predicting
        self._missing_codes = cache(header.missing_codes)
        self._missing_numbers = cache(_numbers_among)
        self._warned: set[str] = set()

    @cached_property
    def numeric(self) -> set[Column]:
        """The schema's numeric columns, including the label if that is numeric."""
        return {column for column in self.schema.with_label if not column.categories}

    def missing_codes(self, column: Column) -> frozenset[str]:
        """Return the canonical form of every cell that marks a missing value in this column."""
        shared = self.schema.missing
        if self.schema.id and column.name == self.schema.id.name:
            # A numeric code such as 999 does not apply to ids, since someone may be patient 999.
            shared = tuple(word for word in shared if cells.either_number(word) is None)
        return self._missing_codes(column.missing + shared)

    def numbers(self, column: Column, chunk: Chunk, index: int, mark: str, out: Floats) -> Floats:
        """Parse the chunk's column `index` into `out`, with NaN for missing values, and return it.

        `true` and `false` are 1 and 0. Any other cell that is not a number raises InputError.
        """
        values, unparsed = cells.read_numbers(chunk, index, mark)
        for i in unparsed:
            coded = chunk.texts[index]
            cell = coded.cells[i]
            if code(cell) in self.missing_codes(column):
                continue
            if truth := cells.TRUTHS.get(code(cell)):
                values[coded.codes == i] = float(truth)
                continue
            place = chunk.place(coded.first_row(i))
            hint = _not_a_number_hint(column, cell, mark)
            raise cell_error(place, column.name, cell, "is not a number", hint)
        np.add(values, 0.0, out=out)  # adding zero turns -0.0 into 0.0
        for missing in self._missing_numbers(column.missing + self.schema.missing):
            out[out == missing] = np.nan
        return out

    def codes(
        self, column: Column, coded: Coded, place: Callable[[int], str], screening: bool = False
    ) -> Ints:
        """Return the index of each row's category, or NO_LABEL where the value is missing.

        `screening` means that a `where` condition is being evaluated. A value that the schema does
        not list is then no error, and gets the index `len(column.categories)`.
        """
        lookup = self.lookup(column.categories)
        missing = self.missing_codes(column)
        codes = np.full(len(coded.cells), NO_LABEL)
        for i, cell in enumerate(coded.cells):
            category = lookup.find(cell)
            if category is not None:  # a listed category wins over a missing-value code
                codes[i] = category
            elif code(cell) not in missing:
                if not (screening or self._predicting):
                    raise self._unlisted_error(column, cell, place(coded.first_row(i)))
                if screening:
                    codes[i] = len(column.categories)
                if column.name not in self._warned:
                    self._warned.add(column.name)
                    problem = self._unlisted_error(column, cell, place(coded.first_row(i))).message
                    outcome = "match no category in `where`" if screening else "count as missing"
                    events.warn(Topic.TABLES, f"{problem}; such cells {outcome}", "")
        return codes.take(coded.codes)

    def _unlisted_error(self, column: Column, cell: str, place: str) -> InputError:
        kind = "classes" if column is self.schema.label else "categories"
        names = listed([quoted(category.name) for category in column.categories])
        problem = f"is not one of the {kind} ({names})"
        if column.formula:
            problem = f"from {quoted(column.formula.text)} {problem}"
        hint = f"correct it, or list it under `{kind}` or `missing` in every site's peers.yaml"
        spellings = [text for c in column.categories for text in (c.name, *c.values)]
        if close := nearest(cell, spellings):
            hint = f"did you mean {quoted(close)}? If so, {hint}"
        return cell_error(place, column.name, cell, problem, hint)


def _not_a_number_hint(column: Column, cell: str, mark: str) -> str:
    if cells.either_number(cell) is not None:
        return f"the decimal mark here is {quoted(mark)}; correct the cell, or give --decimal"
    if re.match(r"\s*\d{4}-\d\d-\d\d", cell):
        return "to use a date, turn it into a number with a formula, such as days(from, to)"
    if header.column_lookup([column]).find(cell) is not None:
        return "remove this repeated header line"
    return "correct it; or, if it marks a missing value, list it under `missing` in peers.yaml"


def _numbers_among(words: tuple[str, ...]) -> list[float]:
    parsed = [cells.to_number(word, cells.POINT) for word in words]
    return [number for number in parsed if number is not None]


def check_guessed_encoding(chunk: Chunk, names: Sequence[str], words: Iterable[str]) -> None:
    """Refuse any non-ASCII cell that is neither a number nor one of the schema's `words`.

    Call this if the chunk's encoding was guessed. Such a cell may be a category that a wrong guess
    has garbled. `predict` would read it as a missing value, and a formula as other text.
    """
    known = header.missing_codes(words)
    for index, coded in chunk.texts.items():
        for i, cell in enumerate(coded.cells):
            if cell.isascii() or code(cell) in known or cells.either_number(cell) is not None:
                continue
            place = chunk.place(coded.first_row(i))
            raise guessed_encoding_error(place, names[index], cell, chunk.guess)


def guessed_encoding_error(place: str, column: str, text: str, guess: str) -> InputError:
    """Return the error for text that was read in a guessed encoding and is not in the schema."""
    problem = f"matches nothing in the schema, and was read as {guess.upper()} (a guess)"
    hint = (
        f"if that text looks right, give --encoding {guess}; otherwise name the file's true "
        "encoding with --encoding, or save it as UTF-8"
    )
    return cell_error(place, column, text, problem, hint)


def check_range(values: Floats, columns: tuple[Column, ...], chunk: Chunk) -> None:
    """Refuse any value whose magnitude is above MAX_MAGNITUDE. `values` is (columns, rows).

    Every NaN is also given the same bit pattern, in place, since rows are later fingerprinted.
    """
    if values.min(initial=0) >= -MAX_MAGNITUDE and values.max(initial=0) <= MAX_MAGNITUDE:
        return  # there is no NaN either, or the comparisons would be false
    values[np.isnan(values)] = np.nan
    too_large = np.abs(values) > MAX_MAGNITUDE
    if too_large.any():
        row, column = np.argwhere(too_large.T)[0]
        value = values[column, row]
        problem = "is infinite" if np.isinf(value) else f"is past the limit of {MAX_MAGNITUDE:g}"
        hint = "correct it, empty the cell, or rescale the column at every site"
        raise cell_error(chunk.place(row), columns[column].name, f"{value:g}", problem, hint)


def check_lower_limits(values: Floats, schema: Schema, chunk: Chunk) -> None:
    """Refuse a value that is too low for its column's role, such as a negative follow-up time.

    `values` is (columns, rows).
    """
    floors = [(None, floor) for floor in schema.floors]
    for subgroup, (name, role, must_be_positive) in (*floors, *schema.subgroup_floors):
        names = [column.name for column in schema.columns]
        column_values = values[names.index(name)]
        too_low = column_values <= 0 if must_be_positive else column_values < 0
        if subgroup:
            too_low &= values[names.index(subgroup.name)] == 1
        if not too_low.any():
            continue
        row = int(too_low.argmax())
        condition = f"{in_a_formula(name)} {'>' if must_be_positive else '>='} 0"
        problem = f"is {role}, so it must be {'above 0' if must_be_positive else '0 or more'}"
        hint = (
            "correct it; if it marks a missing value, list it under `missing` in peers.yaml; or "
            f"leave such rows out with `where: [{inline_yaml(condition)}]`"
        )
        raise cell_error(chunk.place(row), name, f"{column_values[row]:g}", problem, hint)
