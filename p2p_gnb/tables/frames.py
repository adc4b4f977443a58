"""Arrays and data frames as sources."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from p2p_gnb.errors import InputError
from p2p_gnb.schema import Column, Schema
from p2p_gnb.tables.cells import PROBABLY_POINT
from p2p_gnb.tables.grid import Chunk, Coded, Sought
from p2p_gnb.tables.header import lookup_of
from p2p_gnb.tables.values import as_text

LABEL = "(label)"  # where no schema names it
_CHUNK_CELLS = 1 << 20


class ArraySource:
    """Named columns of equal length, in memory. It is its own grid."""

    def __init__(self, name: str, header: Sequence[str], columns: Sequence[NDArray[Any]]) -> None:
        self.name = self.header_place = name
        self.header, self.columns = [*header], columns

    def open(self, sought: Sought) -> "ArraySource":
        return self

    def chunks(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Callable[[], Chunk]]:
        step = max(256, _CHUNK_CELLS // len(self.columns))
        for start in range(0, len(self.columns[0]), step):
            yield partial(self._chunk, numbers, texts, slice(start, start + step))

    def _chunk(self, numbers: Sequence[int], texts: Sequence[int], rows: slice) -> Chunk:
        size = len(self.columns[0][rows])
        chunk = Chunk(
            size, {}, {}, lambda row: f"{self.name}, row {rows.start + row}", PROBABLY_POINT
        )
        for place in numbers:
            if (column := self.columns[place][rows]).dtype.kind in "biuf":
                chunk.numbers[place] = column.astype(np.float64)
        for place in {*numbers, *texts} - {*chunk.numbers}:
            chunk.texts[place] = Coded.of(map(as_text, self.columns[place][rows].tolist()))
        return chunk


def default_names(count: int) -> list[str]:
    return [f"x{i}" for i in range(count)]


def source(name: str, X: Any, schema: Schema | None) -> ArraySource:
    """Frames are matched to the schema by name; arrays follow its order."""
    header, columns = _columns(name, X)
    if header is None:
        header = [f.name for f in schema.features] if schema else default_names(len(columns))
        if len(header) != len(columns):
            raise InputError(
                f"{name} has {len(columns)} columns, and the schema has {len(header)} features",
                "give them in the schema's order, or use a data frame with named columns",
            )
    if not columns:
        raise InputError(f"{name} has no columns", "give a row for each sample")
    return ArraySource(name, header, columns)


def labelled(name: str, rows: Any, schema: Schema | None) -> ArraySource:
    """Read a pair `(X, y)`. A column of X that is named as the label gives way to y."""
    if not isinstance(rows, tuple | list) or len(rows) != 2:
        raise InputError(f"{name} is not a pair (X, y)", "give the features and the labels")
    features, labels = source(name, rows[0], schema), _array(rows[1])
    labels = labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels
    if labels.shape != features.columns[0].shape:
        raise InputError(
            f"{name} has {len(features.columns[0])} rows, and its labels have shape {labels.shape}",
            "give one label for each row",
        )
    label = schema.label if schema else Column(LABEL)
    lookup = lookup_of([label])
    kept = [i for i, text in enumerate(features.header) if lookup.find(text) is None]
    header = [*(features.header[i] for i in kept), label.name]
    return ArraySource(name, header, [*(features.columns[i] for i in kept), labels])


def _columns(name: str, X: Any) -> tuple[list[str] | None, list[NDArray[Any]]]:
    names = getattr(X, "column_names", None) or getattr(X, "columns", None)
    if names is not None and all(isinstance(text, str) for text in names):
        if hasattr(X, "iloc"):  # by position, so that a repeated name is reported as one
            return [*names], [_array(X.iloc[:, i]) for i in range(len(names))]
        return [*names], [_array(X[text]) for text in names]
    array = _array(X.toarray() if hasattr(X, "toarray") else X)
    if array.ndim != 2:
        raise InputError(
            f"{name} must be a table of rows and columns, not of shape {array.shape}",
            "for a single row, pass [row]",
        )
    return None, [*array.T]


def _array(values: Any) -> NDArray[Any]:
    if isinstance(values, list | tuple):
        array = np.array(values, object)  # NumPy would make text of the numbers beside any text
    elif hasattr(values, "isna") and np.asarray(values).dtype == object:
        array = np.array(values, object)
        array[np.asarray(values.isna())] = None  # pandas has several kinds of null
    else:
        array = np.asarray(values)
    if array.dtype != object:
        return array
    kinds = {type(value) for value in array.flat} - {type(None)}
    numbers = all(issubclass(kind, Real) for kind in kinds) and kinds != {bool}
    return array.astype(float) if numbers else array
