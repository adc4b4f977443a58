"""Checking, in the course of an analysis, cells that could not be counted before it began.

`min_count` leaves out the people in a small category before any value is summed. But some groups,
such as the rows between two knots of a spline, follow from totals. It is then too late to leave
anyone out, so a small one stops the analysis.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.batch import Array, Batch, Ints, Rows
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import PrivacyError
from p2p_gnb.stats.release import Release
from p2p_gnb.util.text import listed, quoted

_LOGGED = "some totals would be over too few people"  # names no column


def release(name: str, cells: str, size: int, times: int = 1) -> Release:
    """Declare a count of the people in `size` cells, which the phrase `cells` describes."""
    phrase = f"with min_count, how many people are {cells}, if they are few"
    return Release(name, (phrase,), size, times)


def refuse_small(cohort: Cohort, name: str, cells: Sequence[str], own: Ints, hint: str) -> None:
    """Raise PrivacyError if any of the `cells` is small. `own` has this site's rows in each."""
    small = cohort.small_cells(name, own, cohort.least)
    if small.any():
        names = listed([f"[{cells[index]}]" for index in np.flatnonzero(small).tolist()], 6)
        raise refusal(f"for min_count, too few people are in {names}", hint)


def refusal(problem: str, hint: str) -> PrivacyError:
    return PrivacyError(problem, hint, _LOGGED)


def categories(schema: Schema, batch: Batch) -> Iterator[tuple[str, Array]]:
    """Yield the name and the mask of each group of rows that a regression's totals set apart.

    These are all the rows, each class and each category. A numeric feature may be a 0/1 code, so
    its values other than 0, and other than 1, are groups too.
    """
    yield "all rows", np.ones(batch.rows, bool)
    if label := schema.label:
        for code, name in enumerate(label.category_names):
            yield f"{quoted(label.name)} = {quoted(name)}", batch.labels == code
    for feature, values in zip(schema.features, batch.values, strict=False):
        for code, name in enumerate(feature.category_names):
            yield f"{quoted(feature.name)} = {quoted(name)}", values == code
        if not feature.categories:
            for code in (0, 1):
                yield f"{quoted(feature.name)} other than {code}", np.abs(values - code) > 0


def category_names(schema: Schema) -> list[str]:
    return [name for name, _ in categories(schema, Batch.empty(schema))]


def category_counts(schema: Schema, rows: Rows) -> Ints:
    """Return how many of a site's rows are in each of the `categories`."""
    return rows.reduce(partial(_count_categories, schema))


def _count_categories(schema: Schema, batch: Batch) -> Ints:
    return np.array([np.count_nonzero(mask) for _, mask in categories(schema, batch)])
