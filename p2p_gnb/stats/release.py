"""A release: a sum that an analysis declares before the run."""

from enum import Enum, auto
from typing import Any, NamedTuple

from p2p_gnb.stats.statistic import Statistic


class Side(Enum):
    """Which of a site's rows a sum is over."""

    ALL = auto()  # of --data
    TRAINING = auto()
    TEST = auto()
    VALIDATION = auto()  # all of --data, as test rows

    @property
    def is_scored(self) -> bool:
        """Such rows are never mended: a model is tested on rows as it will meet them."""
        return self in (Side.TEST, Side.VALIDATION)


class Release(NamedTuple):
    name: str
    reveals: tuple[str, ...]  # phrases that follow "the members learn"
    size: int  # the most numbers in one tally
    times: int = 1  # how often one fit may sum it
    update: int = 0  # the most floats that `agree` may pass on after each sum
    budget: float = 0.0  # its weight among the analysis's releases; with none, epsilon is refused
    side: Side = Side.ALL
    for_each_fold: bool = False  # if so, one sum holds `size` and `update` numbers for each fold
    # What its totals show of people, in sentences of their own: without min_count, and with it.
    shows: tuple[str, str] | None = None
    # If `min_count` cannot protect its totals: the setting that asks for them, for the refusal.
    unguarded: str = ""
    # If it is known beforehand and adds up over batches, it is tallied as the tables are read.
    # One sum then serves every fold, and no rows need be kept for it.
    statistic: Statistic[Any] | None = None
