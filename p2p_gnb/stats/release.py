"""What an analysis declares before a run: each sum it will make, and over which groups of rows.

The privacy checks and the report's account of what was released both read these declarations.
"""

from collections.abc import Iterable
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from p2p_gnb.config.schema import Column
from p2p_gnb.stats.statistic import Statistic


class Side(Enum):
    """Which of a site's rows a sum is over."""

    ALL = auto()  # every row of --data
    TRAINING = auto()
    TEST = auto()
    VALIDATION = auto()  # every row of --data, used as test rows

    @property
    def is_scored(self) -> bool:
        """Whether the sum is of a model's results on the rows, rather than of the rows' values."""
        return self in (Side.TEST, Side.VALIDATION)


class Within(Flag):
    """Which groups of rows get totals of their own, besides the total over all rows."""

    ALL_ROWS = 0
    CLASSES = auto()  # the outcome's classes, or a description's groups
    CATEGORIES = auto()  # any column's categories; 0, 1 and 2 in a numeric column count as such
    PRODUCTS = auto()  # each category also gets exact totals of the other columns
    MISSING = auto()  # the rows that lack a value, in any numeric column


class Query(NamedTuple):
    """A declaration that an analysis sums these `columns` within these groups of rows.

    The `min_count` check reads it to find the groups that must not be small. `in_folds` gives the
    groups that also get totals in each cross-validation fold. `optional` may name a sum that the
    analysis can do without: if a group is small, that sum is skipped and no rows are left out.
    For each of the `pairs` of columns, every pair of their categories is a group too.
    If `by_group`, the totals can tell apart the groups in the analysis's `Schema.groups`, or
    without those the sites, by their sizes.
    """

    columns: tuple[Column, ...]
    within: Within
    in_folds: Within = Within.ALL_ROWS
    optional: str = ""
    pairs: tuple[tuple[Column, Column], ...] = ()
    by_group: bool = False


class Release(NamedTuple):
    """A declaration of one sum that an analysis makes, and of what its total reveals."""

    name: str
    reveals: tuple[str, ...]  # phrases that complete "the members learn ..."
    size: int  # the most numbers in one tally
    times: int = 1  # how often one fit may make this sum
    update: int = 0  # the most floats that `Cohort.agree` may pass on after each sum
    # This release's weight when epsilon is divided. A run with epsilon refuses a weight of 0.
    budget: float = 0.0
    side: Side = Side.ALL
    for_each_fold: bool = False  # if so, one sum holds `size` and `update` numbers for each fold
    shows: str = ""  # a sentence on what the totals show of individuals if `min_count` is off
    # If `min_count` cannot protect the totals: the setting that asks for them, for the error.
    unguarded: str = ""
    by_site: str = ""  # likewise, if the total holds each site's own figures
    # The statistic, if it is known before the run and adds up over batches. It is then tallied
    # while the tables are read, so one sum serves every fold and no rows need be kept for it.
    statistic: Statistic[Any] | None = None


def merged(releases: Iterable[Release]) -> list[Release]:
    """Return one declaration for each name, which allows all the sums declared under that name."""
    by_name: dict[str, Release] = {}
    for release in releases:
        if earlier := by_name.get(release.name):
            release = earlier._replace(
                reveals=tuple(dict.fromkeys(earlier.reveals + release.reveals)),
                size=max(earlier.size, release.size),
                times=earlier.times + release.times,
                update=max(earlier.update, release.update),
            )
        by_name[release.name] = release
    return list(by_name.values())
