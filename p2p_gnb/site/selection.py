"""Rows of the whole schema, as rows of the part of it that one analysis uses."""

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Floats, Ints
from p2p_gnb.federation.schema import Column, Schema


class Selection:
    def __init__(self, whole: Schema, part: Schema) -> None:
        places = {column.name: place for place, column in enumerate(whole.columns)}
        self._explains = part.label is not None
        self._outcome = places.get(part.label.name) if part.label else None
        self._columns = [places[column.name] for column in part.columns]
        self._is_all = part.columns == whole.columns
        self._recoded = [
            (i, _recoding(whole.columns[place], column))
            for i, (place, column) in enumerate(zip(self._columns, part.columns, strict=True))
            if column.categories != whole.columns[place].categories
        ]

    def labels(self, batch: Batch) -> Ints:
        if self._outcome is None:
            return batch.labels if self._explains else np.full(batch.rows, NO_LABEL)
        return np.asarray(np.nan_to_num(batch.values[self._outcome], nan=NO_LABEL), np.int64)

    def uses(self, batch: Batch) -> Array:
        """Mark the rows that have the outcome; all, if there is none to explain."""
        return self.labels(batch) > NO_LABEL if self._explains else np.full(batch.rows, True)

    def __call__(self, batch: Batch) -> Batch:
        values = batch.values if self._is_all else batch.values[self._columns]
        for i, codes in self._recoded:
            values[i] = codes[np.nan_to_num(values[i], nan=-1).astype(np.intp)]
        rows = Batch(values, self.labels(batch), batch.positions)
        return rows.take(rows.labels > NO_LABEL) if self._explains else rows


def _recoding(column: Column, merged: Column) -> Floats:
    """Return each category's index among the merged ones, and last the same for a gap."""
    places = {text: i for i, c in enumerate(merged.categories) for text in c.spellings}
    spelt = (c.spellings[0] for c in column.categories)
    return np.array([*(places.get(text, np.nan) for text in spelt), np.nan], float)
