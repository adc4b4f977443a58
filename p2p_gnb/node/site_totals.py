"""Finding the ways in which a run would show one site's own totals, although its part is masked.

For example, if only two sites have test rows, each can subtract its own test counts from the total.
"""

from collections.abc import Iterator
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import learner
from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.config.schema import Column, Population, as_outcome, where_clause
from p2p_gnb.config.settings import FEWEST_SITES, MIN_COUNT
from p2p_gnb.node.gate import ExactCounts
from p2p_gnb.node.plan import Plan, QueryUse, refits_for_holdout
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.node.subgroups import remainders
from p2p_gnb.stats.draws import scramble
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.small_counts import is_small
from p2p_gnb.stats.tally import Tally, counts
from p2p_gnb.util.text import quoted

_TAG_BITS = 16


class SiteExposure(NamedTuple):
    """One way in which a site's own totals would show, in words for the screen and the log."""

    text: str
    hint: str
    logged: str = "the run would show some site's own totals"
    optional_release: str = ""  # the one release that shows them, if it can be done without


Exposures = Iterator[tuple[SiteExposure, list[str]]]  # each with the analyses that it concerns


def tally(rows: SiteRows) -> Tally:
    """Return yes/no flags, never counts, such as whether this site has test rows or a category."""
    plan = rows.plan
    has_rows = np.array([rows.sizes(population) for population in plan.populations]) > 0
    in_folds = [size > 0 for population in plan.populations for size in rows.fold_sizes(population)]
    with_both, with_each = rows.having_both, rows.having_both.diagonal()
    in_just_one = with_each[:, None] + with_each - 2 * with_both
    differs = in_just_one > 0
    is_own_part = with_each[:, None] * with_each == 0
    if plan.schema.subgroups:
        # Conditions can pick out part of a site. If that is a small cell, its rows are left out.
        conditions = [population.conditions for population in plan.populations]
        are_unlike = np.array([[one != other for one in conditions] for other in conditions])
        is_own_part |= are_unlike & (in_just_one >= max(plan.privacy.least, MIN_COUNT))
    remaining = rows.findings.counts["remainders"]
    in_whole = with_each[[indices[0] for indices in remainders(plan.populations)]]
    categories = [people > 0 for _, _, people in _category_counts(rows)]
    return counts(
        has_rows=has_rows,
        varies=rows.extremes.low < rows.extremes.high,
        # Two fits differ by the rows held out of --data, which a site with --test has none of.
        holds_out=has_rows[:, 1] & (not rows.has_test_table) if _refitted(plan) else [],
        # An id with few values, such as a hospital's, can put all of a site in one fold.
        in_folds=in_folds if plan.schema.id else [],
        mostly_missing=2 * rows.missing > rows.rows_read,
        differs=differs,
        differs_by_own_part=differs & is_own_part,
        some_remain=remaining > 0,
        all_remain=(remaining >= in_whole) & (in_whole > 0),
        categories=np.concatenate([np.zeros(0, bool), *categories]),
    )


def exposures(rows: SiteRows, exact: ExactCounts, members: int, sites: Tally) -> Exposures:
    """Yield each way in which a site's totals would show. `sites` is the total of `tally`."""
    plan, enough = rows.plan, min(FEWEST_SITES, members)
    yield from _from_too_few_sites(plan, enough, sites["has_rows"])
    if is_small(sites["in_folds"], enough).any():
        text = "too few of the sites have rows in some fold, which shows a site's own totals"
        models = [name for name, analysis in plan.analyses.items() if analysis.outcome_types(None)]
        yield SiteExposure(text, "use fewer folds, or an `id` that has more values"), models
    if is_small(sites["holds_out"], enough).any():
        text = "too few sites take their test rows from --data, which shows a site's own totals"
        yield SiteExposure(text, "give --test at every site, or at none"), _refitted(plan)
    yield from _from_columns(rows, exact, sites)
    yield from _from_pairs(plan, (sites["differs_by_own_part"] > 0) & (sites["differs"] < enough))
    yield from _from_remainders(plan, (sites["all_remain"] > 0) & (sites["some_remain"] < enough))


def in_empty_subgroups(plan: Plan, sites: Tally) -> Iterator[str]:
    """Name the analyses that have conditions of their own, and no rows at any site."""
    for population, sites_with_rows in zip(plan.populations, sites["has_rows"], strict=True):
        if population.conditions and not sites_with_rows.any():
            yield from plan.analyses_of(population)


def mostly_missing(plan: Plan, sites: Tally) -> list[str]:
    """Name the columns of which some site misses most values."""
    columns = zip(plan.schema.with_label, sites["mostly_missing"], strict=True)
    return [column.name for column, count in columns if count]


def _refitted(plan: Plan) -> list[str]:
    return [name for name, a in plan.analyses.items() if refits_for_holdout(a, plan.evaluation)]


def _from_too_few_sites(plan: Plan, enough: int, sites_with_rows: Ints) -> Exposures:
    """Yield an exposure for each population whose training or test rows come from too few sites."""
    fewer = f"fewer than {'three' if enough == FEWEST_SITES else 'two'} of the sites contribute"
    labels = {population.label for population in plan.populations}
    for population, (training, testing) in zip(plan.populations, sites_with_rows, strict=True):
        outcome, conditions = population
        names = plan.analyses_of(population)
        if 0 < training < enough:
            logged, optional = f"{fewer} rows", ""
        elif 0 < testing < enough:
            logged, optional = f"{fewer} test rows", learner.TEST_SUM
            names = [n for n in names if any(r.side == Side.TEST for r in plan.releases(n))]
        else:
            continue
        qualifier = f" with {outcome.subject}" if outcome and len(labels) > 1 else ""
        text = f"{logged}{qualifier}{where_clause(conditions)}, which shows a site's own totals"
        hint = "check each site's tables with `p2p-gnb check`"
        if conditions:
            hint = f"widen this analysis's `where`, or {hint}"
        yield SiteExposure(text, hint, logged, optional), names


def _from_pairs(plan: Plan, is_apart: Array) -> Exposures:
    """Yield an exposure for each pair of populations whose totals, subtracted, show one site's.

    That is so if a site has rows for only one of them, or if their conditions differ by more than a
    few of its rows; unless two other sites also have rows in just one of the two. `is_apart` marks
    such pairs of the plan's populations.
    """
    analyses_of: dict[Population, list[str]] = {}
    for use, names in plan.uses().items():
        earlier = analyses_of.get(use.population, [])
        analyses_of[use.population] = list(dict.fromkeys([*earlier, *names]))
    for (i, first), (j, second) in combinations(enumerate(plan.populations), 2):
        if not (is_apart[i, j] and first in analyses_of and second in analyses_of):
            continue
        text = (
            f"the analyses of {first.subject} and {second.subject} differ by the rows of just one "
            "or two sites, which shows the totals of "
        )
        if first.conditions == second.conditions:
            text += "a site that has rows for only one of them"
            hint = "drop the analyses of one of the two outcomes"
        else:
            text += "those sites' rows"
            hint = "give both the same `where`, or drop one of them"
        one, other = as_outcome(first.label), as_outcome(second.label)
        first_is_stricter = not other or (one and len(one.needs) > len(other.needs))
        if len(first.conditions) != len(second.conditions):
            first_is_stricter = len(first.conditions) > len(second.conditions)
        yield SiteExposure(text, hint), analyses_of[first if first_is_stricter else second]


def _from_remainders(plan: Plan, is_apart: Array) -> Exposures:
    """Yield an exposure for each set of subgroups that add up to all but one or two sites' rows.

    For example, the men and the women add up to everyone except a site that did not record sex.
    `is_apart` marks such sets among the `remainders` of the plan's populations.
    """
    populations = plan.populations
    for indices in compress(remainders(populations), is_apart):
        whole, *parts = (populations[index] for index in indices)
        clauses = " and".join(where_clause(part.conditions) for part in parts)
        text = (
            f"the analyses{clauses} together differ from that of {whole.subject} by the rows of "
            "just one or two sites, which shows a site's own totals"
        )
        hint = "drop one of these analyses, or leave those rows out with the schema's `where`"
        yield SiteExposure(text, hint), plan.analyses_of(parts[-1])


def _from_columns(rows: SiteRows, exact: ExactCounts, sites: Tally) -> Exposures:
    """Find the columns that set a site apart, such as a hospital's name or number.

    One does if some site shares none of its categories with the rest, or if it is numeric, constant
    within every site, and not the same at all of them.
    """
    plan, columns = rows.plan, rows.plan.schema.with_label
    min_count = max(plan.privacy.least, MIN_COUNT)
    known = _known_values(rows)
    constant = [i for i, c in enumerate(columns) if c.name in known and not sites["varies"][i]]
    if not (constant or sites["categories"].size):
        return
    apart = _apart_by_category(rows, sites["categories"], min_count)
    has_enough = np.array([known[columns[i].name] >= min_count for i in constant], bool)
    own = counts(
        constants=_tag_powers(rows.extremes.low[constant], has_enough),
        columns=[column.name in apart for column in columns],
    )
    total = exact.sum("the sites that stand apart", own)
    senders, tags, squares = total["constants"].astype(object)
    differing = np.compress(senders * squares != tags**2, constant)
    for index in sorted([*np.flatnonzero(total["columns"]), *differing]):
        name = columns[index].name
        using = []
        for use, analyses in plan.uses().items():
            if any(column.name == name for column in (*use.query.columns, *_grouping(use))):
                using += analyses
        text = f"the values of {quoted(name)} set a site apart, which shows its own totals"
        yield SiteExposure(text, "remove that feature"), list(dict.fromkeys(using))


def _apart_by_category(rows: SiteRows, sites_by_category: Ints, min_count: int) -> set[str]:
    """Name the columns in which this site shares no category with any other."""
    apart = set()
    start = 0
    for use, column, here in _category_counts(rows):
        elsewhere = sites_by_category[start : start + len(here)] > (here > 0)
        start += len(here)
        is_mostly_known = here[:-1].sum() >= max(min_count, here[-1])
        if is_mostly_known and elsewhere[:-1].any() and not (here * elsewhere)[:-1].any():
            apart.add(column.name)
        is_all_missing = 0 < here[-1] == here.sum()
        if column == use.label and is_all_missing and elsewhere.any() and not elsewhere[-1]:
            apart.add(column.name)  # the rows that are in no group are this site's
    return apart


def _grouping(use: QueryUse) -> list[Column]:
    return [use.label] if use.label and use.label.keeps_missing else []


def _category_counts(rows: SiteRows) -> Iterator[tuple[QueryUse, Column, Ints]]:
    """Yield this site's row count in each category of each column used, and last the missing."""
    for use, by_fold in rows.cells.items():
        counted = by_fold.total()
        start = 0
        for column in use.query.columns:
            if column.categories:
                end = start + len(column.categories) + 1
                yield use, column, counted["categories"][start:end]
                start = end
        for column in _grouping(use):
            yield use, column, counted["rows"]


def _known_values(rows: SiteRows) -> dict[str, int]:
    known: dict[str, int] = {}
    for use, by_fold in rows.cells.items():
        names = [column.name for column in use.query.columns if not column.categories]
        for name, values in zip(names, by_fold["known"].sum(axis=(0, 1)).tolist(), strict=True):
            known[name] = max(known.get(name, 0), values)
    return known


def _tag_powers(values: Floats, has_enough: Array) -> Ints:
    """Return 1, h and h² for each column that is constant here, where h is a hash of its value.

    Their totals give the variance of the hashes, which is 0 only if all sites have one value. A
    site with few rows sends zeros, since its value would be a person's.
    """
    tags = (scramble((values + 0.0).view(np.uint64)) >> np.uint64(64 - _TAG_BITS)).astype(np.int64)
    return np.array([has_enough, has_enough * tags, has_enough * tags**2], np.int64)
