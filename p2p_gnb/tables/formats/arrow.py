"""Arrow columns as chunks, by the calls that do not make pyarrow import pandas."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from p2p_gnb.tables.cells import as_text
from p2p_gnb.tables.grid import Chunk, Coded

_FLOAT = pa.float64()


def to_chunk(
    table: Any,
    places: Sequence[int],
    numbers: Sequence[int],
    place: Callable[[int], str],
    decimal: str = "",
) -> Chunk:
    """Convert an Arrow table or batch whose columns are those at `places` of the header.

    A place may come twice: once with its numbers, and once with its text."""
    wanted, chunk = set(numbers), Chunk(table.num_rows, {}, {}, place, decimal)
    numeric: dict[int, Any] = {}
    for at, column in zip(places, table.columns, strict=True):
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if at in wanted and column.type == _FLOAT:
            numeric[at] = column
        elif at in wanted and is_number(column.type):
            numeric[at] = column.cast(_FLOAT, safe=False)
        else:
            chunk.texts[at] = _coded(column)
    for at, column in numeric.items():
        values = np.frombuffer(column.buffers()[1] or b"", float, len(column), 8 * column.offset)
        if column.null_count:
            valid = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
            values = np.where(valid[column.offset :][: len(column)], values, np.nan)
        chunk.numbers[at] = values
    return chunk


def is_number(kind: Any) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


def _coded(column: Any) -> Coded:
    if column.null_count == len(column):
        return Coded([""], np.zeros(len(column), np.intp))
    if not pa.types.is_dictionary(column.type):
        with suppress(pa.ArrowNotImplementedError):
            column = column.dictionary_encode("encode")
    if pa.types.is_dictionary(column.type) and column.type.index_type == pa.int32():
        indices = column.indices
        if len(indices) and not indices.null_count:
            codes = np.frombuffer(indices.buffers()[1], np.int32, len(indices), 4 * indices.offset)
            if np.bincount(codes, minlength=len(column.dictionary)).all():  # no entry is unused
                return Coded([*map(as_text, column.dictionary.to_pylist())], codes)
    return Coded.of(map(as_text, column.to_pylist()))


def row_namer(name: str, rows_before: int) -> Callable[[int], str]:
    return lambda row: f"{name}, row {rows_before + row + 1}"
