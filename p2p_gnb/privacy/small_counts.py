"""Totals over so few rows that they describe people: the mean of one patient is their record."""

from collections.abc import Sequence
from typing import Any

from p2p_gnb.errors import PrivacyError
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import listed

USUAL_LEAST = 3


def _find(statistics: Sequence[Statistic[Any]], folds: Tally, least: int) -> list[str]:
    """Name the cells that have some rows but too few. `folds` has a tally for each statistic."""
    thin = folds.only(statistics[0].counts).map(lambda counts: (counts > 0) & (counts < least))
    return [
        f"{cell} in fold {number}" if len(statistics) > 1 else cell
        for number, (statistic, marked) in enumerate(
            zip(statistics, thin.unstack(), strict=True), 1
        )
        for cell in statistic.name_cells(marked)
    ]


def refuse(statistics: Sequence[Statistic[Any]], folds: Tally, least: int) -> None:
    if small := _find(statistics, folds, least):
        raise PrivacyError(
            f"all sites together have fewer than {least} rows for {listed(small)}, "
            "so nothing but counts was sent",
            "merge the class with another, drop the feature, use fewer folds, or bring in more "
            "rows; `privacy.min_count` sets the limit",
            # Relays see this wording, and must not learn which.
            "some class or feature has fewer rows than privacy.min_count",
        )


def caution(statistics: Sequence[Statistic[Any]], folds: Tally) -> str:
    """The warning for a run without `min_count`; empty if it needs none."""
    if not (small := _find(statistics, folds, USUAL_LEAST)):
        return ""
    return (
        f"the totals describe just one or two people in {listed(small, 4)}: "
        f"set `privacy: {{min_count: {USUAL_LEAST}}}` to stop such runs"
    )
