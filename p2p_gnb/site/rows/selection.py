"""Rows of the whole schema, as rows of the part of it that one analysis uses."""

import numpy as np

from p2p_gnb.batch import NO_LABEL, Array, Batch, Floats, Ints
from p2p_gnb.federation.schema import Schema, recoding


class Selection:
    """Any column of the whole may be the part's label, or one of its features."""

    def __init__(self, whole: Schema, part: Schema) -> None:
        known, label = whole.with_label, part.label
        places = {column.name: place for place, column in enumerate(known)}
        self._label_place = len(whole.columns)
        self._outcome = places[label.name] if label else None
        self._gaps = part.strata - 1 if label and label.keeps_gaps else NO_LABEL
        self._needed = [places[name] for name in label.needs] if label else []
        self._is_of_a_number = part.has_numeric_label
        self._columns = [places[column.name] for column in part.columns]
        self._is_all = part.columns == whole.columns
        self._recoded = [
            (i, np.array([*recoding(known[place], column), None], float))  # the last is a gap
            for i, (place, column) in enumerate(zip(self._columns, part.columns, strict=True))
            if column.categories != known[place].categories
        ]

    def labels(self, batch: Batch) -> Ints:
        """Without classes, all rows are in one."""
        labels = self._classes(batch)
        if not self._needed:
            return labels
        values = self._values(batch, self._needed)
        if not np.isnan(values.min(initial=0)):  # the quickest way to see that none is missing
            return labels
        lacking = np.isnan(values)[self._needed].any(axis=0)
        return np.where(lacking, NO_LABEL, labels)

    def _classes(self, batch: Batch) -> Ints:
        if self._outcome is None:
            return np.zeros(batch.rows, np.int64)
        if self._is_of_a_number:
            return np.where(np.isnan(batch.values[self._outcome]), NO_LABEL, 0)
        if self._outcome < self._label_place:
            return np.asarray(np.nan_to_num(batch.values[self._outcome], nan=self._gaps), np.int64)
        if self._gaps == NO_LABEL:
            return batch.labels
        return np.where(batch.labels == NO_LABEL, self._gaps, batch.labels)

    def uses(self, batch: Batch) -> Array:
        return self.labels(batch) > NO_LABEL

    def _values(self, batch: Batch, places: list[int]) -> Floats:
        if self._label_place not in places:
            return batch.values
        return np.vstack([batch.values, np.where(batch.labels == NO_LABEL, np.nan, batch.labels)])

    def __call__(self, batch: Batch) -> Batch:
        values = self._values(batch, self._columns)
        values = values if self._is_all else values[self._columns]
        for i, codes in self._recoded:
            values[i] = codes[np.nan_to_num(values[i], nan=-1).astype(np.intp)]
        rows = Batch(values, self.labels(batch), batch.positions, batch.own_places)
        return rows.take(rows.labels > NO_LABEL)
