"""Arrow columns as chunks, by the calls that do not make pyarrow import pandas."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from p2p_gnb.batch import Array, Floats
from p2p_gnb.errors import InputError
from p2p_gnb.tables.cells import as_text
from p2p_gnb.tables.grid import Chunk, Coded

_FLOAT, _TEXT = pa.float64(), pa.string()


def to_chunk(
    table: Any,
    places: Sequence[int],
    numbers: Sequence[int],
    place: Callable[[int], str],
    decimal: str = "",
) -> Chunk:
    """Convert an Arrow table or batch whose columns are those at `places` of the header.

    A place may come twice: once with its numbers, and once with its text."""
    wanted, ordered = set(numbers), dict[int, list[str]]()
    chunk = Chunk(table.num_rows, {}, {}, place, decimal, ordered)
    for at, column in zip(places, table.columns, strict=True):
        if isinstance(column, pa.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if at in wanted and column.type == _FLOAT:
            chunk.numbers[at] = _floats(column)
            continue
        if pa.types.is_dictionary(column.type) and column.type.ordered:
            ordered[at] = [as_text(value) for value in column.dictionary.to_pylist()]
        if pa.types.is_dictionary(column.type) and column.type.value_type != _TEXT:
            column = column.dictionary_decode()
        if at in wanted and _is_number(column.type):
            # Arrow's own cast of a decimal gives 999.9000000000001.
            column = column.cast(_TEXT) if pa.types.is_decimal(column.type) else _as_printed(column)
            chunk.numbers[at] = _floats(column.cast(_FLOAT, safe=False))
            continue
        try:
            chunk.texts[at] = _coded(_as_printed(column))
        except (ValueError, OverflowError):
            raise _unreadable(_as_printed(column), place) from None
    return chunk


def widened(values: Array) -> Floats:
    """Return narrow floats as they print, and so as their CSV has them: 999.9, not 999.900024."""
    if values.itemsize < 4:
        return values.astype(str).astype(float)
    data = pa.py_buffer(np.ascontiguousarray(values, np.float32))
    column = pa.Array.from_buffers(pa.float32(), len(values), [None, data])
    return _floats(_as_printed(column))


def _is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _as_printed(column: Any) -> Any:
    kind = column.type
    if kind == pa.float16():
        halves = _floats(column.cast(_FLOAT)).astype(np.float16)
        return pa.Array.from_buffers(_FLOAT, len(halves), [None, pa.py_buffer(widened(halves))])
    if kind == pa.float32():
        return column.cast(_TEXT).cast(_FLOAT)
    if pa.types.is_timestamp(kind):  # nanoseconds would need pandas
        return column.cast(pa.timestamp("us", kind.tz), safe=False)
    return column


def _floats(column: Any) -> Floats:
    values = np.frombuffer(column.buffers()[1] or b"", float, len(column), 8 * column.offset)
    if not column.null_count:
        return values
    valid = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return np.where(valid[column.offset :][: len(column)], values, np.nan)


def _unreadable(column: Any, place: Callable[[int], str]) -> InputError:
    row = 0
    with suppress(ValueError, OverflowError):
        for row in range(len(column)):
            column[row].as_py()
    problem = "text that is not UTF-8" if column.type == _TEXT else f"an invalid {column.type}"
    return InputError(f"{place(row)}: a cell holds {problem}", "correct it, or export it as CSV")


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
