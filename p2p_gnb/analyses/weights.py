"""Weighted rows: the `weights` key, and the check that no one person makes up most of a total.

A weighted total over a hundred people, one of whom has most of the weight, is nearly that person's
record. It is also a poor estimate, so such weights are refused even with the guard off. A row's
weight never leaves its site.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import own_cells
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.batch import Batch, ChangedRows, Floats, Rows, batches_of
from p2p_gnb.config.schema import Floor, Schema
from p2p_gnb.config.settings import FEWEST_SITES, MIN_COUNT
from p2p_gnb.stats.release import Query, Release
from p2p_gnb.stats.statistic import WIDE_BYTES, Reals
from p2p_gnb.util.text import listed, quoted

SAMPLING_HINT = (
    "cap the weights with a formula, such as `min(w, 20)`, or merge that category with another"
)

_TOTALS_SUM = "weights"
_VOTES_SUM = "votes on weights"
_ROUNDING = 1e-9


class WeightTotals(NamedTuple):
    """The people, and the sums of their weights and squared weights, in each group of rows."""

    people: Floats
    weights: Floats
    squares: Floats


class Weighting(NamedTuple):
    """What all members know of some weights. A fit divides them by their `mean`."""

    mean: float
    effective_size: float  # Kish's: the square of the weights' sum, over the sum of their squares

    def note(self, schema: Schema) -> str:
        """Return a sentence for the report, on a fit with the schema's sampling weights."""
        assert schema.weights
        return (
            f"The rows are weighted by {quoted(schema.weights.name)}, which gives an effective "
            f"sample size of {self.effective_size:,.0f}."
        )


def scaled(rows: Rows, mean_weight: float) -> Rows:
    """Return the rows with any weights divided by their mean, so that totals stay near 1 a row."""
    return rows if mean_weight == 1 else ChangedRows(rows, partial(_divide_weights, mean_weight))


def _divide_weights(divisor: float, batch: Batch) -> Batch:
    assert batch.row_weights is not None
    return batch._replace(row_weights=batch.row_weights / divisor)


def read(entry: Entry, schema: Schema) -> Schema:
    """Return an analysis's schema with the entry's column of `weights`, if it names one.

    A weight must be above 0. One of 0 would take a row out of the totals unseen by `min_count`.
    """
    if "weights" not in entry.fields:
        return schema
    column = entry.any_column("weights")
    outcomes = [each.name for each in (schema.label, *schema.outcomes, entry.schema.id) if each]
    if column.categories or column.name in outcomes:
        raise entry.fields["weights"].error(
            "the weights must be a numeric column other than the outcome or the id, which "
            f"{quoted(column.name)} is not",
            "name the column that says how many people each row stands for",
        )
    if "features" not in entry.fields:  # a drafted schema lists every column as a feature
        schema = schema._replace(features=entry.without(column, "weights", schema.features))
    floor = Floor(column.name, "a weight", strict=True)
    return schema._replace(weights=column, floors=(*schema.floors, floor))


def with_column(query: Query, schema: Schema) -> Query:
    """Add any weights to a query's columns. If all but one were 1, that person would stand out."""
    if schema.weights and schema.weights not in query.columns:
        return query._replace(columns=(*query.columns, schema.weights))
    return query


def releases(schema: Schema) -> list[Release]:
    """Declare the sums that `check` makes."""
    groups = len(own_cells.category_names(schema))
    reveals = "the sum of the weights and of their squares, in each class and category"
    votes = "whether one person has most of that weight, and at how many sites the weights vary"
    return [
        Release(_TOTALS_SUM, (reveals,), 3 * groups),
        Release(_VOTES_SUM, (votes,), groups + 1),
    ]


def check(cohort: Cohort, schema: Schema, rows: Rows, n_rows: float, hint: str) -> Weighting:
    """Sum the weights of all `n_rows`, and refuse them if one person has most of a group's."""
    if cohort.has_id:  # one person's rows may be in any batches
        rows = Batch.join(batches_of(rows))
    by_batch = np.array(rows.reduce(partial(_by_group, schema, cohort.has_id)))
    own = WeightTotals(*by_batch[:, :3].sum(axis=0))
    largest = by_batch[:, 3].max(axis=0)
    total = cohort.total(_TOTALS_SUM, Reals.given(own, WIDE_BYTES, WIDE_BYTES))

    # A group of one or two is for `min_count` to judge, whatever its weights.
    is_extreme = (2 * largest > total.weights) & (total.people >= MIN_COUNT)
    if cohort.hides_site_totals:  # a member can subtract its own part
        people, weights, squares = np.subtract(total, own)
        is_extreme |= (2 * squares > np.square(weights)) & (people >= MIN_COUNT)
    elif cohort.least > 1:  # each site's own totals may be seen
        is_extreme |= (2 * largest > own.weights) & (own.people >= MIN_COUNT)
    varies = largest[0] * own.people[0] > (1 + _ROUNDING) * own.weights[0]
    votes = cohort.total(_VOTES_SUM, Reals.given(np.append(is_extreme, varies).astype(float)))
    refused = np.flatnonzero(votes[:-1])
    if len(refused):
        names = own_cells.category_names(schema)
        groups = listed([f"[{names[index]}]" for index in refused], 3)
        problem = (
            f"the weights are so extreme that one person makes up most of a total, in {groups}"
        )
        raise own_cells.refusal(problem, hint)
    if cohort.hides_site_totals and 0 < votes[-1] < min(FEWEST_SITES, cohort.members):
        raise own_cells.refusal(
            "the weights vary at only one or two sites, so a weighted total less an unweighted one "
            "would show a site's own totals",
            "if all sites accept that, write `site_totals: shared` under `privacy`",
        )
    weight = float(total.weights[0])
    return Weighting(weight / float(n_rows), weight * weight / float(total.squares[0]))


def _by_group(schema: Schema, by_person: bool, batch: Batch) -> list[Floats]:
    """Return one (4, groups) array: the `WeightTotals` of a batch, and its largest weights."""
    assert batch.row_weights is not None
    person = np.unique(batch.positions, return_inverse=True)[1] if by_person else None
    figures = []
    for _, in_group in own_cells.categories(schema, batch):
        weights = batch.row_weights * in_group
        if person is not None:
            weights = np.bincount(person, weights).astype(float)
        people = np.count_nonzero(weights)
        figures.append([people, weights.sum(), weights @ weights, weights.max(initial=0)])
    return [np.array(figures).T]
