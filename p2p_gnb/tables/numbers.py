"""A chunk's columns as numbers, whichever way they came."""

from collections.abc import Sequence

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.errors import InputError
from p2p_gnb.tables import cells
from p2p_gnb.tables.grid import Chunk
from p2p_gnb.text import quoted


def cell_error(place: str, column: str, cell: str, problem: str, hint: str) -> InputError:
    where = f"{place}, column {quoted(column)}"
    return InputError(f"{where}: {quoted(cell)} {problem}", hint, f"{where}: a cell {problem}")


def decimal_mark(chunk: Chunk, places: Sequence[int], header: Sequence[str]) -> str:
    """Return the mark to read the chunk's text with, or refuse a cell that has two readings."""
    if chunk.decimal in cells.MARKS:
        return chunk.decimal
    evidence, texts = cells.Evidence(chunk.decimal), [p for p in places if p in chunk.texts]
    for place in texts:
        evidence.weigh(chunk.texts[place].cells)
    if evidence.mark in cells.MARKS:
        return evidence.mark
    if (cell := evidence.doubtful) is None:
        return cells.POINT
    place = next(p for p in texts if cell in chunk.texts[p].cells)
    coded = chunk.texts[place]
    raise cell_error(
        chunk.place(coded.first_row(coded.cells.index(cell))),
        header[place],
        cell,
        "could hold a decimal mark or a thousands separator, and no other number shows which",
        "say which is the decimal mark: --decimal . or --decimal ,",
    )


def read(chunk: Chunk, place: int, mark: str) -> tuple[Floats, list[int]]:
    """Return a column's numbers, and the indices of its distinct cells that are not numbers."""
    typed, coded = chunk.numbers.get(place), chunk.texts.get(place)
    if coded is None:
        assert typed is not None
        return typed, []
    words: list[int] = []
    parsed: Sequence[float | None] | None = cells.to_plain_numbers(coded.cells, mark)
    if parsed is None:
        parsed = [cells.to_number(cell, mark) for cell in coded.cells]
        words = [i for i, number in enumerate(parsed) if number is None]
    numbers = np.array(parsed, float).take(coded.codes)
    return numbers if typed is None else np.where(np.isnan(typed), numbers, typed), words
