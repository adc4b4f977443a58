"""A statistic: what each site works out from its own rows, and what the members' total means."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from p2p_gnb.batch import Rows
from p2p_gnb.stats.tally import Tally

T = TypeVar("T", covariant=True)


class Statistic(ABC, Generic[T]):
    """It must pickle, to go to Dask. One that a release names must also compare by value."""

    counts: ClassVar[tuple[str, ...]] = ()  # the tally's parts that count people, for min_count

    @abstractmethod
    def tally(self, rows: Rows) -> Tally:
        """Return a site's part. Its layout must be the same for any rows, and for none."""

    @abstractmethod
    def read(self, total: Tally, noise: float) -> T:
        """`noise` is the standard deviation of each number in the total; 0 if it is exact."""

    def name_cells(self, marked: Tally) -> list[str]:
        """Say whom the marked cells of `counts` cover, for a message."""
        return [name for name in self.counts if marked[name].any()]

    def bounded(self) -> "Statistic[T]":
        """Return the form to add noise to: one that a single row can move only so far."""
        return self

    def sensitivity(self) -> float | None:
        """The most that adding or removing a row moves the tally, as a Euclidean length."""
        return None
