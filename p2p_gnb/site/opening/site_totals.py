"""Finding the ways in which a run would show one site's own totals, although its part is masked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.federation.schema import Column
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.thin import USUAL_LEAST, is_thin
from p2p_gnb.site.members import Members
from p2p_gnb.site.opening.groups import Group
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.site.study import Study
from p2p_gnb.stats.draws import scramble
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Tally, counts
from p2p_gnb.text import quoted

LEAST_SITES = 3  # with two, each can subtract its own part

_TAG_BITS = 16


class Reason(NamedTuple):
    text: str
    hint: str
    logged: str = "the run would show some site's own totals"


def tally(study: Study, data: SiteData) -> Tally:
    """Whether this site has rows and test rows of each outcome, and varies in each feature."""
    has_rows = [[rows > 0 for rows in data.sizes(outcome)] for outcome in study.outcomes]
    own = counts(has_rows=has_rows, varies=data.extremes.low < data.extremes.high)
    if _refitted(study):
        # The two fits differ by the rows held out of --data, which a site with --test has none of.
        holding = [tested and not data.has_test_table for _, tested in has_rows]
        own = Tally(**own.parts, **counts(holds_out=holding).parts)
    if not (study.schema.id and study.evaluation.folds):
        return own
    # An id with few values, such as a hospital's, can put all of a site in one fold.
    in_folds = [rows > 0 for outcome in study.outcomes for rows in data.fold_sizes(outcome)]
    return Tally(**own.parts, **counts(in_folds=in_folds).parts)


def shown(
    study: Study,
    data: SiteData,
    members: Members,
    groups: Sequence[Group],
    totals: Sequence[Tally],
    of_sites: Tally,
) -> Iterator[tuple[Reason, list[str]]]:
    """Yield each way, with the analyses that it concerns. `of_sites` is the total of `tally`."""
    enough_sites = min(LEAST_SITES, members.size)
    yield from _too_few(study, enough_sites, of_sites["has_rows"])
    if "in_folds" in of_sites.parts and is_thin(of_sites["in_folds"], enough_sites).any():
        text = "too few of the sites have rows in some fold, which shows a site's own totals"
        models = [name for name, each in study.analyses.items() if each.outcome_types(None)]
        yield Reason(text, "use fewer folds, or an `id` that has more values"), models
    if "holds_out" in of_sites.parts and is_thin(of_sites["holds_out"], enough_sites).any():
        text = "too few of the sites hold rows out of --data, which shows a site's own totals"
        yield Reason(text, "give --test at every site, or at none"), _refitted(study)
    features = study.schema.with_label
    known = _known(groups, data.cells)
    steady = [i for i, f in enumerate(features) if f in known and not of_sites["varies"][i]]
    if not (steady or any(g.schema.categorical or g.outcomes[1:] or _by(g) for g in groups)):
        return
    each_group = [*zip(groups, data.cells, totals, strict=True)]
    least = study.privacy.min_count or USUAL_LEAST
    apart = {column for each in each_group for column in _columns_apart(*each, least)}
    enough = np.array([known[features[i]] >= least for i in steady], bool)
    own = counts(
        constants=_tagged(data.extremes.low[steady], enough),
        columns=[feature in apart for feature in features],
        groups=[_is_between(group, tally, data) for group, tally, _ in each_group],
    )
    total = members.count("the sites that stand apart", own)
    sites, tags, squares = total["constants"].astype(object)
    marking = [*np.flatnonzero(total["columns"]), *np.compress(sites * squares != tags**2, steady)]
    for feature in (features[i] for i in sorted(marking)):
        text = f"the values of {quoted(feature.name)} set a site apart, which shows its own totals"
        using = [
            name
            for name, schema in study.summing.items()
            if feature in schema.columns or schema.label == feature.keeping_gaps()
        ]
        yield Reason(text, "remove that feature"), using
    having, whole = total["groups"].T
    for group in (groups[i] for i in np.flatnonzero(whole * (having < enough_sites)).tolist()):
        names = " and ".join(map(str, group.sets))
        text = f"the analyses of {names} differ by the rows of just one or two sites, which shows "
        text += "the totals of a site that has rows for only one of them"
        yield Reason(text, "drop one of the two outcomes"), group.analyses


def _refitted(study: Study) -> list[str]:
    return [name for name, analysis in study.analyses.items() if study.refits_for_holdout(analysis)]


def _too_few(study: Study, least: int, having: Ints) -> Iterator[tuple[Reason, list[str]]]:
    for outcome, sizes in zip(study.outcomes, having.tolist(), strict=True):
        names = [name for name, each in study.analyses.items() if each.schema.label == outcome]
        testing = [n for n in names if any(r.side == Side.TEST for r in study.releases(n))]
        for rows, sites, using in zip(("rows", "test rows"), sizes, (names, testing), strict=True):
            if 0 < sites < least:
                fewer = f"fewer than {'three' if least == LEAST_SITES else 'two'} of the sites"
                of = f" with {outcome.subject}" if outcome and study.outcomes[1:] else ""
                text = f"{fewer} contribute {rows}{of}, which shows a site's own totals"
                hint = "check each site's tables with `p2p-gnb check`"
                yield Reason(text, hint, f"{fewer} contribute {rows}"), using
                break


def _columns_apart(group: Group, own: Tally, total: Tally, least: int) -> Iterator[Column]:
    """Yield the columns that this site mostly has values of, in categories that no other has."""
    if group.outcomes[1:]:
        return
    both = Tally.stack([own.total(), (total - own).total()])
    counted = {
        group.schema.features[place]: both["categories"][:, at]
        for place, at in cells.categories(group.schema)
    }
    if by := _by(group):
        counted[by := by._replace(categories=by.categories[:-1])] = here, there = both["rows"]
        if 0 < here[-1] == here.sum() and there.any() and not there[-1]:
            yield by  # the rows in no group are this site's
    for column, people in counted.items():
        (here, there), gaps = people[:, :-1], people[0, -1]
        if here.sum() >= max(least, gaps) and there.any() and not (here * there).any():
            yield column


def _by(group: Group) -> Column | None:
    """The column that a description is grouped by."""
    return group.schema.label if group.is_described else None


def _is_between(group: Group, own: Tally, data: SiteData) -> tuple[bool, bool]:
    """Whether some of this site lies between two outcomes; and all of it, for it lacks one."""
    some = bool(group.sets[1:] and not group.is_between_classes and own["rows"].any())
    return some, some and any(not data.sizes(outcome)[0] for outcome in group.outcomes)


def _known(groups: Sequence[Group], own: Sequence[Tally]) -> dict[Column, int]:
    """How many values this site has of each number in use."""
    known: dict[Column, int] = {}
    for group, tally in zip(groups, own, strict=True):
        for place, values in zip(
            group.schema.numeric, tally["known"].sum(axis=(0, 1)), strict=True
        ):
            column = group.schema.features[place]
            known[column] = max(known.get(column, 0), values)
    return known


def _tagged(values: Floats, enough: Array) -> Ints:
    """Powers of a short tag of this site's value in each column: their totals show whether all
    sites' are equal. A site with few rows sends none, since its value would be a person's."""
    tags = (scramble((values + 0.0).view(np.uint64)) >> np.uint64(64 - _TAG_BITS)).astype(np.int64)
    return np.array([enough, enough * tags, enough * tags**2], np.int64)
