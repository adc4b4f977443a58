"""Rows as NumPy arrays. Tables are read into batches, and statistics are computed from them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from p2p_gnb.config.schema import Schema

# Spelt out, since `numpy.typing` builds its documentation on import, at every node's start.
Array = np.ndarray[Any, np.dtype[Any]]
Floats = np.ndarray[Any, np.dtype[np.float64]]
Ints = np.ndarray[Any, np.dtype[np.int64]]
Words = np.ndarray[Any, np.dtype[np.uint64]]

NO_LABEL = -1
PLACES_PER_FILE = 1 << 40  # in a table of several files, file i numbers its rows from i times this


class Batch(NamedTuple):
    """Some rows of a table, already checked against the schema.

    `values` has shape (columns, rows), so that each column is contiguous. It holds a category as
    its index, and a missing value as NaN.

    `labels` holds each row's class index, or NO_LABEL. A numeric outcome is instead the last column
    of `values`, and its rows all have class 0.

    `positions` holds the number that seeds each row's random draws, such as whether it is a test
    row. That is the row's index in its table or, if the schema has an `id`, a hash that all of one
    person's rows share. With an `id`, `own_places` keeps the row indices, so that a site can say
    which rows were left out.

    `row_weights` and `groups` hold the columns of those names in an analysis's schema, if it has
    them: how much each row counts in a fit, and a number for the group that it belongs to.
    """

    values: Floats
    labels: Ints
    positions: Ints
    own_places: Ints | None = None
    row_weights: Floats | None = None
    groups: Floats | None = None

    @classmethod
    def empty(cls, schema: Schema) -> "Batch":
        no_rows = np.empty(0, np.int64)
        return cls(np.empty((len(schema.columns), 0)), no_rows, no_rows)

    @classmethod
    def join(cls, batches: Iterable["Batch"]) -> "Batch":
        """Concatenate the rows of one or more batches."""
        fields: list[Any] = []
        with_places = [batch._replace(own_places=batch.places) for batch in batches]
        for arrays in zip(*with_places, strict=True):
            fields.append(None if arrays[0] is None else np.concatenate(arrays, axis=-1))
        return cls(*fields)

    @property
    def places(self) -> Ints:
        """Each row's index in its table, whether or not the schema has an `id`."""
        return self.positions if self.own_places is None else self.own_places

    @property
    def rows(self) -> int:
        return len(self.labels)

    def reduce(self, summarise: Callable[["Batch"], "M"]) -> "M":
        """Return `summarise(self)`, so that one batch can be used wherever `Rows` is expected."""
        return summarise(self)

    def part(self, rows: slice) -> "Batch":
        """Select a slice of the rows, without copying them."""
        return self._with(self.values[:, rows], rows)

    def take(self, rows: Array) -> "Batch":
        """Select rows by index or by mask."""
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        return self._with(self.values.take(rows, axis=1), rows)

    def _with(self, values: Floats, rows: Array | slice) -> "Batch":
        others: list[Any] = [None if array is None else array[rows] for array in self[1:]]
        return Batch(values, *others)


class Mergeable(Protocol):
    """A summary of some rows that can be added to the summary of other rows."""

    def __add__(self, other: Self, /) -> Self: ...


M = TypeVar("M", bound=Mergeable)


class Rows(Protocol):
    """A site's rows, which are visited batch by batch because they may not fit in memory."""

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        """Return the sum of `summarise` over all batches."""


class ChangedRows(NamedTuple):
    """Some `rows`, with `change` applied to each batch as it is visited. It must pickle."""

    rows: Rows
    change: Callable[[Batch], Batch]

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        return self.rows.reduce(partial(_summarise_changed, self.change, summarise))


def _summarise_changed(
    change: Callable[[Batch], Batch], summarise: Callable[[Batch], M], batch: Batch
) -> M:
    return summarise(change(batch))


def batches_of(rows: Rows) -> list[Batch]:
    """Return all the batches, and so hold every row in memory. There is always at least one."""
    return rows.reduce(_as_list)


def _as_list(batch: Batch) -> list[Batch]:
    return [batch]
