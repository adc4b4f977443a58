"""The `Statistic` interface, and its general forms: for tallies, ordered bins and floats.

Members can add up nothing but integers. A statistic says how a site turns its rows into a `Tally`
of integers, and how the members' total is turned back into a result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows
from p2p_gnb.stats.tally import Part, Tally, fixed

T = TypeVar("T", covariant=True)

# A record is a float, an array of floats, or a named tuple or list of records.
Record = TypeVar("Record")

FINE_BYTES = 17  # a `fraction_bytes` for totals that may be tiny
WIDE_BYTES = 40  # on either side of the point, room for any value in a table, or its square

_WHOLE_BYTES = 7  # before the binary point, so a site's contribution may be up to 2**47


class Statistic(ABC, Generic[T]):
    """Something that each site computes from its own rows, and that the members add up.

    A statistic must pickle, so that it can be sent to Dask workers. One that is given as
    `Release.statistic` must also compare by value, as a frozen dataclass does.
    """

    # The names of the tally's parts that count people in groups that this statistic defines.
    # `min_count` refuses the sum if such a count is small. Classes, categories and missing values
    # need not be listed, since a `Query` covers those.
    counts: ClassVar[tuple[str, ...]] = ()
    # Whether the tallies of two batches add up to that of both. Counts of pairs of rows do not.
    adds_up: ClassVar[bool] = True

    @abstractmethod
    def tally(self, rows: Rows) -> Tally:
        """Return one site's contribution. Its shapes must be the same for any rows, even none."""

    @abstractmethod
    def read(self, total: Tally, noise: float) -> T:
        """Turn the members' total into the result.

        `noise` is the standard deviation of the noise in each number of the total, or 0 if it is
        exact.
        """

    def blank(self, no_rows: Rows) -> Tally:
        """Return any tally of the right shapes, as cheaply as possible. It is never sent."""
        return self.tally(no_rows)

    def without_classes(self, tally: Tally) -> Tally:
        """Return a tally of the same shapes in which no column is broken down by class."""
        return tally

    def binned(self) -> "Binned[T] | None":
        """Return the form to sum under `min_count`, if small bins can be merged with neighbours."""
        return None

    def bounded(self) -> "Statistic[T]":
        """Return the form to sum under `epsilon`, in which one row's effect is limited."""
        return self

    def sensitivity(self) -> float | None:
        """Return the L2 sensitivity: how far adding or removing one row can move the tally.

        None means that there is no bound, so noise cannot protect this statistic.
        """
        return None


class Tallied(Statistic[Tally]):
    """A statistic that is computed batch by batch, and whose result is the total itself."""

    @abstractmethod
    def of_batch(self, batch: Batch) -> Tally:
        """Return the tally of one batch of rows."""

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self.of_batch)

    def read(self, total: Tally, noise: float) -> Tally:
        return total


class Merging(NamedTuple):
    """A plan for merging small bins into their neighbours at this site.

    `into` has a row for each histogram. Each entry is the index of the bin that its bin is added
    to.
    """

    into: Ints

    def applied(self, values: Array) -> Array:
        """Return `values`, which has an entry for each bin, with the merged bins added together."""
        merged = np.zeros(self.into.shape, values.dtype)
        lines = np.arange(len(merged))[:, None]
        np.add.at(merged, (lines, self.into), values.reshape(merged.shape))
        return merged.reshape(values.shape)


class Binned(Statistic[T]):
    """A statistic with ordered bins, which `min_count` protects by merging the small ones.

    It has one or more histograms, each of which counts every row once. A histogram has sections,
    such as the rows predicted negative and then those predicted positive. Bins are merged across
    two sections only if a whole section is small. `read` must also accept a site's own unmerged
    tally, from which that site's local figures come.
    """

    rows: ClassVar[str]  # what messages call the rows in the bins, such as "test rows"

    @abstractmethod
    def people(self, tally: Tally) -> Ints:
        """Return the rows in each bin, from which `min_count` decides which small bins to merge.

        The shape is (histograms, sections, bins). A section is a range of bins that is kept apart
        if it can be, such as the scores that are predicted positive.
        """

    @abstractmethod
    def merged(self, tally: Tally, merging: Merging) -> Tally:
        """Return `tally` with its bins merged, keeping no figure for any one of the merged bins."""

    def warnings(self, people: Ints, total: Tally) -> list[str]:
        """Return warnings if merging distorted the result. `people` are the unmerged counts."""
        return []


@dataclass(frozen=True)
class Reals(Statistic[Record]):
    """A statistic that sums floats, in fixed point.

    `own` computes a site's contribution from its rows: a float, an array, or a named tuple or list
    of those. `empty` is any value of the same structure. The range and precision are fixed, so keep
    the totals near 1 in size, as means of standardised columns are.
    """

    empty: Record
    own: Callable[[Rows], Record]
    fraction_bytes: int = 7
    whole_bytes: int = _WHOLE_BYTES

    @classmethod
    def given(
        cls, own: Record, fraction_bytes: int = 7, whole_bytes: int = _WHOLE_BYTES
    ) -> "Reals[Record]":
        """Return the sum of a contribution that this site has already worked out."""
        return cls(own, lambda _: own, fraction_bytes, whole_bytes)

    def tally(self, rows: Rows) -> Tally:
        return self._as_tally(self.own(rows))

    def blank(self, no_rows: Rows) -> Tally:
        return self._as_tally(self.empty)

    def _as_tally(self, record: Record) -> Tally:
        size = self.fraction_bytes
        return Tally(x=Part(fixed(flattened(record), 8 * size), size + self.whole_bytes))

    def read(self, total: Tally, noise: float) -> Record:
        flat = np.ldexp(total["x"].astype(float), -8 * self.fraction_bytes)
        return shaped_like(self.empty, flat)


@dataclass(frozen=True)
class OfRows(Statistic[T]):
    """A `statistic` of some `rows` that an analysis has derived, in place of the cohort's own."""

    statistic: Statistic[T]
    rows: Rows
    no_rows: Batch  # with the same columns

    def tally(self, rows: Rows) -> Tally:
        return self.statistic.tally(self.rows)

    def blank(self, no_rows: Rows) -> Tally:
        return self.statistic.blank(self.no_rows)

    def read(self, total: Tally, noise: float) -> T:
        return self.statistic.read(total, noise)


def flattened(record: Any) -> Floats:
    """Return all the floats in nested tuples, lists and arrays as one flat vector."""
    if isinstance(record, tuple | list):
        return np.concatenate([np.empty(0), *map(flattened, record)])
    return np.ravel(record).astype(float)


def shaped_like(blank: Record, flat: Floats) -> Record:
    """Undo `flattened`: return a record with the structure of `blank` and the values of `flat`."""
    record: Record = _filled(blank, iter(flat))
    return record


def _filled(blank: Any, values: Iterator[float]) -> Any:
    if isinstance(blank, np.ndarray):
        return np.fromiter(values, float, blank.size).reshape(blank.shape)
    if isinstance(blank, list):
        return [_filled(item, values) for item in blank]
    if isinstance(blank, tuple):
        return type(blank)(*(_filled(item, values) for item in blank))
    return float(next(values))


def upper_half(matrix: Floats) -> Floats:
    """Return the upper triangle of a symmetric matrix, which is all that needs to be sent."""
    return matrix[np.triu_indices(len(matrix))]


def symmetric(upper: Floats) -> Floats:
    """Undo `upper_half`: return the symmetric matrix that has this upper triangle."""
    size = int((2 * len(upper)) ** 0.5)
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return matrix + np.triu(matrix, 1).T
