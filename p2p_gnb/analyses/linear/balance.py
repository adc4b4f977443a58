"""Whether propensity weights did their job: balance, overlap and the effective sample size.

A standardised difference, before or after weighting, is over the unweighted pooled SD, so that the
two can be compared. With imputations, each figure is from the average over them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.effects import MAX_PLOTTED
from p2p_gnb.analyses.linear.checks import quoted_list
from p2p_gnb.analyses.linear.fitting import Account
from p2p_gnb.analyses.linear.model import Family, Terms
from p2p_gnb.batch import Array, Batch, Floats
from p2p_gnb.sections import (
    Axis,
    Chart,
    Charts,
    Content,
    Estimate,
    Forest,
    Medium,
    Panel,
    Section,
    Series,
    Table,
    decimal,
)
from p2p_gnb.stats.distributions import standardised_difference
from p2p_gnb.stats.likelihood import Design, design_column_names, weighted
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals
from p2p_gnb.util.text import to_csv

FILE = "balance.csv"

_BALANCE_SUM = "balance"
_OVERLAP_SUM = "propensities"

_BINS = 20
_IMBALANCED = 0.1  # the usual limit on a standardised difference


class OwnBalance(NamedTuple):
    """One site's part in the diagnostics, for one version of its rows."""

    # A row for the untreated and one for the treated. Each has four totals of every design column:
    # unweighted, before weighting by the propensity, after it, and squared. Last comes the total of
    # the squared weights.
    totals: Floats
    propensities: Floats
    is_treated: Array


class _Difference(NamedTuple):
    """One row of `balance.csv`."""

    term: str
    smd_before: float | None
    smd_after: float | None


def releases(n_inputs: int) -> list[Release]:
    balance = "each term's mean for each treatment, before and after weighting"
    overlap = "a histogram of the propensities for each treatment"
    return [
        Release(_BALANCE_SUM, (balance,), 2 * (4 * n_inputs + 1)),
        Release(_OVERLAP_SUM, (overlap,), 2 * _BINS),
    ]


def own_part(design: Design, batch: Batch, propensities: Floats, row_weights: Floats) -> OwnBalance:
    """Total a site's rows, whose label is the treatment, under their own and the new weights."""
    is_treated = batch.labels == design.schema.event
    arms = np.array([~is_treated, is_treated], float)
    factors = np.stack([arms, weighted(arms, batch), arms * row_weights], axis=1)
    totals = np.zeros((2, 4, design.size))
    for rows, x in design.slices(batch.values):
        totals[:, :3] += factors[:, :, rows] @ x.T
        totals[:, 3] += arms[:, rows] @ np.square(x).T
    squared_weights = arms @ np.square(row_weights)
    return OwnBalance(
        np.column_stack([totals.reshape(2, -1), squared_weights]), propensities, is_treated
    )


def describe(cohort: Cohort, family: Family, own: Sequence[OwnBalance], account: Account) -> None:
    """Sum the diagnostics of the propensity model in `family`, and add them to the `account`."""
    own_totals = np.mean([each.totals for each in own], axis=0) / family.rows
    totals = cohort.total(_BALANCE_SUM, Reals.given(own_totals, FINE_BYTES)) * family.rows
    by_input = totals[:, :-1].reshape(2, 4, -1)
    differences = list(_differences(family, by_input))
    account.tables[FILE] = to_csv([_Difference._fields, *differences])
    if apart := [d.term for d in differences if abs(d.smd_after or 0) > _IMBALANCED]:
        account.warnings.append(
            f"after weighting, the treatments still differ in {quoted_list(apart)} (a standardised "
            f"difference above {_IMBALANCED}): add splines or interactions, or write `estimand: "
            "overlap`"
        )

    arms = _arm_names(family.terms)
    sizes = [
        [arm, f"{rows:,.0f}", f"{weight * weight / squares:,.0f}"]
        for arm, rows, weight, squares in zip(
            arms, by_input[:, 0, -1], by_input[:, 2, -1], totals[:, -1], strict=True
        )
    ]
    lead = "Weighted rows say as much as this many unweighted ones would (Kish's formula)."
    table = Table(["Treatment", "Rows", "Effective sample size"], sizes)
    account.sections.append(
        Section("effective", "Effective sample size", lead, [table], Medium.BOTH)
    )
    account.sections.append(_balance_section(differences))
    account.sections += _overlap_sections(cohort, own, arms)


def _arm_names(terms: Terms) -> list[str]:
    schema = terms.schema
    assert schema.label
    return [
        f"{schema.label.name}={schema.class_names[i]}" for i in (1 - schema.event, schema.event)
    ]


def _differences(family: Family, totals: Floats) -> Iterator[_Difference]:
    """Yield each term's standardised differences, and a reference's if it is one of several."""
    terms = family.terms
    schema, starts = terms.schema, terms.design.starts
    rows = totals[:, 0, -1:]
    means = totals[:, :3] / totals[:, :3, -1:]
    variances = np.maximum(totals[:, 3] / rows - np.square(means[:, 0]), 0)
    # As in a description, the variance of a share is p(1 - p), and any other is a sample's.
    measured = starts[schema.numeric][~family.summary.is_binary]
    variances[:, measured] *= rows / np.maximum(rows - 1, 1)

    inputs = [term.input for term in terms.all if term.feature]
    for index in schema.categorical:
        feature = schema.features[index]
        if len(feature.categories) > 2:
            inputs.append(starts[index] + feature.reference_index)
    names = design_column_names(schema)
    for index in sorted(inputs):
        _, before, after = (means[1, :, index] - means[0, :, index]).tolist()
        spread = variances[:, index].tolist()
        yield _Difference(
            names[index],
            standardised_difference(before, spread),
            standardised_difference(after, spread),
        )


def _balance_section(differences: Sequence[_Difference]) -> Section:
    lead = (
        "Each is the treated's mean less the others', over the unweighted pooled SD. After "
        f"weighting, it should be within {_IMBALANCED} of 0."
    )
    rows = [[each.term, decimal(each.smd_before), decimal(each.smd_after)] for each in differences]
    table = Table(["Term", "Before weighting", "After"], rows)
    names, *columns = zip(*differences[:MAX_PLOTTED], strict=True)
    reach = 1.1 * max(_IMBALANCED, *(abs(value or 0) for column in columns for value in column))
    panels = [
        Panel(Axis(title, -reach, reach), [Estimate(value) for value in column], 0)
        for title, column in zip(("Before weighting", "After weighting"), columns, strict=True)
    ]
    content: list[Content] = [table, Forest(names, panels, pooled=False)]
    return Section("balance", "Balance: standardised differences", lead, content, Medium.BOTH)


def _overlap_sections(cohort: Cohort, own: Sequence[OwnBalance], arms: list[str]) -> list[Section]:
    """Sum a histogram of each arm's propensities, and plot them unless either arm is too small."""
    propensities = np.mean([each.propensities for each in own], axis=0)
    bins = np.minimum(propensities * _BINS, _BINS - 1).astype(np.intp)
    is_treated = own[0].is_treated
    counts = [np.bincount(bins[rows], minlength=_BINS) for rows in (~is_treated, is_treated)]
    series = []
    for style, (people, starts) in enumerate(cohort.merged_bins(_OVERLAP_SUM, counts)):
        if not len(starts):
            return []
        edges = np.append(starts, _BINS)
        heights = np.add.reduceat(people, starts) / np.diff(edges) / people.sum() * 100
        series.append(Series(style, np.repeat(edges / _BINS, 2), [0, *np.repeat(heights, 2), 0]))
    top = 1.05 * max(max(each.y) for each in series)
    chart = Chart(
        "", Axis("Propensity"), Axis("% of the rows", 0, top), series, filled=True, wide=True
    )
    lead = (
        f"These are each treatment's propensities, in bars {1 / _BINS} wide, or wider where "
        "people are few. Where only one has rows, the estimate rests on a few large weights."
    )
    return [Section("overlap", "Overlap", lead, [Charts([chart], arms)])]
