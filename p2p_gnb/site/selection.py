"""Rows of the whole schema, as rows of the part of it that one analysis uses."""

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Ints
from p2p_gnb.federation.schema import Schema


class Selection:
    def __init__(self, whole: Schema, part: Schema) -> None:
        places = {column.name: place for place, column in enumerate(whole.columns)}
        self._explains = part.label is not None
        self._outcome = places.get(part.label.name) if part.label else None
        self._columns = [places[column.name] for column in part.columns]
        self._is_all = part.columns == whole.columns

    def _labels(self, batch: Batch) -> Ints:
        if self._outcome is None:
            return batch.labels if self._explains else np.full(batch.rows, NO_LABEL)
        return np.asarray(np.nan_to_num(batch.values[self._outcome], nan=NO_LABEL), np.int64)

    def uses(self, batch: Batch) -> Array:
        """Mark the rows that have the outcome; all, if there is none to explain."""
        return self._labels(batch) > NO_LABEL if self._explains else np.full(batch.rows, True)

    def __call__(self, batch: Batch) -> Batch:
        values = batch.values if self._is_all else batch.values[self._columns]
        rows = Batch(values, self._labels(batch), batch.positions)
        return rows.take(rows.labels > NO_LABEL) if self._explains else rows
