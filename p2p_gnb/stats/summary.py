"""Each class's rows, means, variances and category counts, however they were summed."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.likeness import Sample


class Summary(NamedTuple):
    """The pooled training rows.

    `rows` is (classes,). `known`, `mean` and `variance` are (classes, numeric features), and the
    overall ones (numeric features,). `categories` has (classes, categories) counts a feature.
    """

    rows: Floats
    known: Floats
    mean: Floats
    variance: Floats
    overall_mean: Floats
    overall_variance: Floats
    categories: list[Floats]
    noise_rows: float = 0.0  # the standard deviation of the noise in a count

    @property
    def shows_one_value(self) -> Array:
        """Mark each class and number that is 0 for all but one row, whose value the mean gives."""
        variance_if_so = (self.known - 1) * self.mean**2
        return (variance_if_so > 0) & np.isclose(self.variance, variance_if_so, rtol=1e-9, atol=0)

    def samples(self) -> list[Sample]:
        """Each numeric feature, over all classes."""
        figures = [self.known.sum(axis=0), self.overall_mean, np.sqrt(self.overall_variance)]
        return [*map(Sample._make, np.array(figures).T.tolist())]


def count_categories(schema: Schema, batch: Batch) -> Ints:
    """Return (classes, categories of all categorical features in turn)."""
    classes = schema.strata
    counts = [np.zeros((classes, 0), np.int64)]
    for feature in schema.categorical:
        size, codes = len(schema.features[feature].categories), batch.values[feature]
        known = ~np.isnan(codes)
        cells = batch.labels[known] * size + codes[known].astype(np.int64)
        counts.append(np.bincount(cells, minlength=classes * size).reshape(classes, size))
    return np.hstack(counts)


def split_categories(schema: Schema, counts: Floats) -> list[Floats]:
    sizes = [len(schema.features[feature].categories) for feature in schema.categorical]
    return [counts[:, start:end] for start, end in pairwise(np.cumsum([0, *sizes]))]
