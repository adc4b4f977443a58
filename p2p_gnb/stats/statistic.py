"""A statistic: what each site works out from its own rows, and what the members' total means."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from p2p_gnb.batch import Array, Batch, Ints, Rows
from p2p_gnb.stats.tally import Tally

T = TypeVar("T", covariant=True)


class Statistic(ABC, Generic[T]):
    """It must pickle, to go to Dask. One that a release names must also compare by value."""

    # The tally's parts that count people in cells of its own making, for min_count to refuse if
    # small. Classes, categories and missing values need no mention: a `Query` covers those.
    counts: ClassVar[tuple[str, ...]] = ()
    # Whether the tallies of two batches add up to that of both. Counts of pairs of rows do not.
    adds_up: ClassVar[bool] = True

    @abstractmethod
    def tally(self, rows: Rows) -> Tally:
        """Return a site's part. Its layout must be the same for any rows, and for none."""

    @abstractmethod
    def read(self, total: Tally, noise: float) -> T:
        """`noise` is the standard deviation of each number in the total; 0 if it is exact."""

    def blank(self, no_rows: Rows) -> Tally:
        """Return any tally of that layout, as cheaply as can be. It is never sent."""
        return self.tally(no_rows)

    def without_classes(self, tally: Tally) -> Tally:
        """Return a tally of the same layout in which no value can be told by its class."""
        return tally

    def binned(self) -> "Binned[T] | None":
        """Return the form for min_count, if it has ordered bins that can be merged when small."""
        return None

    def bounded(self) -> "Statistic[T]":
        """Return the form to add noise to: one that a single row can move only so far."""
        return self

    def sensitivity(self) -> float | None:
        """The most that adding or removing a row moves the tally, as a Euclidean length."""
        return None


class Tallied(Statistic[Tally]):
    """A statistic that adds up over batches, and whose total needs no reading."""

    @abstractmethod
    def of_batch(self, batch: Batch) -> Tally: ...

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self.of_batch)

    def read(self, total: Tally, noise: float) -> Tally:
        return total


class Merging(NamedTuple):
    """`into` is (lines, stretches * bins): the bin in which this site is to count each."""

    into: Ints

    def applied(self, values: Array) -> Array:
        """Merge anything that is laid out as the people are."""
        merged = np.zeros(self.into.shape, values.dtype)
        lines = np.arange(len(merged))[:, None]
        np.add.at(merged, (lines, self.into), values.reshape(merged.shape))
        return merged.reshape(values.shape)


class Binned(Statistic[T]):
    """Its bins lie in *lines*, each of which holds every row once.

    A line is made of *stretches*, which are joined only if one is small as a whole. `read`
    also takes a site's own tally, unmerged, for its local figures.
    """

    rows: ClassVar[str]  # whose bins they are, for a message

    @abstractmethod
    def people(self, tally: Tally) -> Ints:
        """Return the rows in (lines, stretches, bins). These are summed first."""

    @abstractmethod
    def merged(self, tally: Tally, merging: Merging) -> Tally:
        """Return what is to be summed: nothing in it may tell merged bins apart."""

    def cautions(self, people: Ints, total: Tally) -> list[str]:
        """Say what merging has cost, if it is more than detail. `people` are from before it."""
        return []
