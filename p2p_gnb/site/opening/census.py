"""The census: before any value is summed, the members count the people in each cell.

With `min_count`, thin cells are then mended and counted again, until no member finds any, and an
analysis is refused only where that cannot help. Every analysis then works on the mended rows.
Without it, the same counts give the warnings.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count
from types import MappingProxyType
from typing import NamedTuple

from p2p_gnb import events
from p2p_gnb.analyses.contract import Analysis
from p2p_gnb.batch import Ints
from p2p_gnb.errors import PrivacyError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Column
from p2p_gnb.privacy import cells, mending, thin
from p2p_gnb.privacy.mending import Mend, Mender
from p2p_gnb.privacy.thin import USUAL_LEAST, Limit, is_thin
from p2p_gnb.site.members import Members
from p2p_gnb.site.opening import refusals, site_totals
from p2p_gnb.site.opening.groups import Group, groups_of
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.site.study import Study
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Part, Tally, counts
from p2p_gnb.text import listed, quoted

_SHARE = "or have every site agree to `site_totals: shared`, and to min_count within each site"
_FOR_FOLDS = "min_count holds in each fold, so with `evaluation: {holdout: 0}` it may change less"
_IN_A_SENTENCE = 8
WARNED = "gave a warning, whose words are not logged since they may quote a cell"

Joined = dict[Column | None, dict[Column, Column]]  # for each label's table, its columns as shown


class Census(NamedTuple):
    """The study and this site's rows as mended, and by analysis what was refused and warned of.

    `shown` says how any site's own totals can be told from the rest. `counts` are all members' for
    each of the `groups`. `joined` are the columns of a table that have thin categories. `lacking`
    has all members' rows that are left out for a gap, by each label that needs other columns.
    """

    study: Study
    data: SiteData
    refusals: dict[str, PrivacyError]
    cautions: dict[str, list[str]]
    mends: Sequence[Mend] = ()
    shown: Sequence[str] = ()
    groups: Sequence[Group] = ()
    counts: Sequence[Tally] = ()
    joined: Sequence[Column] = ()
    lacking: Mapping[Column | None, int] = MappingProxyType({})
    has_repeats: bool = False

    def coded(self, label: Column | None, side: Side) -> dict[str, tuple[list[int], list[int]]]:
        """For each number, its 0s, 1s and 2s here and elsewhere, in the rows that are summed."""
        place = next(i for i, group in enumerate(self.groups) if group.outcomes == [label])
        schema = self.groups[place].schema
        own, total = self.data.cells[place]["coded"], self.counts[place]["coded"]
        is_all = side == Side.ALL or self.study.evaluation.folds
        parts = len(own) if is_all else 1  # any other is the rows held out
        own, others = own[:parts].sum(axis=0), (total - own)[:parts].sum(axis=0)
        names = (schema.features[i].name for i in schema.numeric)
        return dict(zip(names, zip(own.T.tolist(), others.T.tolist(), strict=True), strict=True))

    def mends_of(self, *names: str) -> list[Mend]:
        """What was changed in the rows of these analyses."""
        if not self.mends:
            return []
        schemas = [schema for name, schema in self.study.summing.items() if name in names]
        moving = [schema for schema in schemas if not self.study.only_tabulates(schema.label)]
        used, moved = ({f.name for s in some for f in s.columns} for some in (schemas, moving))
        return [mend for mend in self.mends if mend.column.name in (moved if mend.moves else used)]

    def mends_in_words(self, *names: str, most: int = _IN_A_SENTENCE) -> list[str]:
        least = self.study.privacy.min_count or 0
        used = {feature for name in names for feature in self.study.analyses[name].schema.features}
        joined = [quoted(column.name) for column in dict.fromkeys(self.joined) if column in used]
        said = f"for min_count {least}, thin categories are counted with another, under both names"
        mends = self.mends_of(*names)
        costly = self.study.evaluation.folds and any(mend.everywhere for mend in mends)
        return [
            *mending.describe(mends, least, most),
            *([_FOR_FOLDS] if costly else []),
            *([f"{said}, in {listed(joined, most)}"] if joined else []),
        ]


def take(study: Study, data: SiteData, members: Members) -> Census:
    census = Census(study, data, {}, {name: [] for name in study.analyses})
    if study.privacy.epsilon:  # nothing exact may be sent
        return census._replace(has_repeats=study.schema.id is not None)
    groups, limit = groups_of(study), Limit.of(study.privacy)
    choosy = [label for label in study.outcomes if label and label.needs]
    own = [*data.cells, site_totals.tally(study, data)]
    own += [counts(lacking=[data.left_out[label]]) for label in choosy]
    own += [counts(repeats=[data.has_repeats()])] if study.schema.id else []
    summed = members.count("the census", Tally.joined(own)).split()
    has_repeats = bool(study.schema.id and summed.pop()["repeats"][0])
    totals, (of_sites, *gaps) = summed[: len(data.cells)], summed[len(data.cells) :]
    lacking: dict[Column | None, int] = {
        label: int(total["lacking"][0]) for label, total in zip(choosy, gaps, strict=True)
    }
    census = census._replace(groups=groups, counts=totals, lacking=lacking, has_repeats=has_repeats)
    shown = [*site_totals.shown(study, data, members, groups, totals, of_sites)]
    for reason, names in shown:
        for name in names:
            if limit and not limit.within_site:
                refusal = thin.refusal(reason.text, f"{reason.hint}; {_SHARE}", reason.logged)
                census.refusals.setdefault(name, refusal)
            elif not study.privacy.shares_site_totals:
                census.cautions[name].append(reason.text)
    if limit:
        census = _mended(census, members, groups, totals, limit)
    else:
        _caution(census, groups, totals)
    going = [reason.text for reason, names in shown if {*names} - {*census.refusals}]
    said = [text for name in study.analyses for text in census.cautions[name]]
    said += census.mends_in_words(*(name for name in study.analyses if name not in census.refusals))
    for text in dict.fromkeys(said):
        events.warn(Topic.MODEL, text, WARNED)
    return census._replace(shown=going)


def _caution(census: Census, groups: Sequence[Group], totals: Sequence[Tally]) -> None:
    for group, total in zip(groups, totals, strict=True):
        if len(group.outcomes) > 1:  # each site has been warned of those as it read its table
            continue
        marked = cells.people(total).map(lambda people: is_thin(people, USUAL_LEAST))
        others = [*cells.name_others(group.schema, marked)]
        for name in group.analyses:
            used = {feature.name for feature in census.study.analyses[name].schema.columns}
            small = cells.name_classes(group.schema, marked["rows"])
            small += [cell for feature, cell in others if feature in used]
            census.cautions[name] += [thin.caution(small)] if small else []


def _mended(
    census: Census, members: Members, groups: Sequence[Group], totals: Sequence[Tally], limit: Limit
) -> Census:
    data, mender = census.data, Mender(limit.least)
    for number in count(2):
        own_marks = Tally.joined([*map(partial(_marks, limit), groups, data.cells, totals)])
        marks = members.count("the thin cells", own_marks).map(lambda n: n > 0).split()
        joined: Joined = {}
        for group, total, marked in zip(groups, totals, marks, strict=True):
            if marked["rows"].any() and _is_summed(census, group):
                refusal = refusals.of_thin_rows(census.study, group, marked["rows"], limit)
                for name in group.analyses:
                    census.refusals.setdefault(name, refusal)
            if group.is_tabulated:
                joined.setdefault(group.schema.label, {}).update(_joined(group, total, marked))
                marked["categories"][:] = marked["gaps"][:] = False  # so nothing moves for its sake
        agreed, applied = len(mender.agreed), len(mender.own)
        described = (g.schema.label for g in groups if g.is_described and _is_summed(census, g))
        mender.next_round({by.name for by in described if by}, _inferred(census))
        for group, *tallies in zip(groups, data.cells, totals, marks, strict=True):
            if _is_summed(census, group):
                mender.mend(group.schema, group.labels, bool(group.sets[1:]), *tallies)
        if len(mender.agreed) == agreed:
            break
        if len(mender.own) > applied:
            data = data.mended(mender.own)
        before, totals = totals, members.count(f"census {number}", Tally.joined(data.cells)).split()
        for group, *counted in zip(groups, before, totals, strict=True):
            if group.sets[1:]:
                continue
            changed, latest = cells.changed(group.schema, *counted), mender.agreed[agreed:]
            for name in group.analyses:
                if spoilt := refusals.of_changes(census.study, name, changed, latest):
                    census.refusals.setdefault(name, spoilt)
    study = _narrowed(census.study, mender.agreed, joined, groups, totals)
    for group, total in zip(groups, totals, strict=True):
        if len(group.sets) == 1:
            mender.note_spent(cells.constant(group.schema, total.total()))
    data = data if study == census.study else data.whole()
    renamed = [new for each in joined.values() for old, new in each.items() if new != old]
    return census._replace(
        study=study, data=data, mends=mender.agreed, counts=totals, joined=renamed
    )


def _inferred(census: Census) -> set[str]:
    going = (each for name, each in census.study.analyses.items() if name not in census.refusals)
    return {column.name for each in going if each.infers for column in each.schema.columns}


def _marks(limit: Limit, group: Group, own: Tally, total: Tally) -> Tally:
    watched = Tally(**{k: Part(limit.watched(own[k], total[k])) for k in own.parts})
    marks = {k: is_thin(p.values, limit.least) for k, p in cells.people(watched).parts.items()}
    for part in marks:
        marks[part] &= group.shows(part)
    return counts(**marks)


def _is_summed(census: Census, group: Group) -> bool:
    """Whether each outcome that the group rests on still has an analysis."""
    summing = census.study.summing
    going = {schema.label for name, schema in summing.items() if name not in census.refusals}
    return going >= {*group.outcomes}


def _joined(group: Group, total: Tally, marked: Tally) -> dict[Column, Column]:
    thin, people = marked["categories"][0], total["categories"][0]
    places = ((group.schema.features[place], at) for place, at in cells.categories(group.schema))
    return {each: mending.joined(each, thin[at][:-1], people[at][:-1]) for each, at in places}


def _narrowed(
    study: Study,
    mends: Sequence[Mend],
    joined: Joined,
    groups: Sequence[Group],
    totals: Sequence[Tally],
) -> Study:
    left: dict[Column, Ints] = {}
    for group, total in zip(groups, totals, strict=True):
        for place, at in [] if group.is_tabulated else cells.categories(group.schema):
            column = group.schema.features[place]
            left[column] = left.get(column, 0) + total["categories"][:, at].sum(axis=0)[:-1]
    columns = {column: mending.narrowed(column, mends, people) for column, people in left.items()}

    def narrow(analysis: Analysis) -> Analysis:
        label = (schema := analysis.schema).label
        new = joined[label] if study.only_tabulates(label) else columns
        features = tuple(new.get(f, f) for f in schema.features)
        return dataclasses.replace(analysis, schema=schema._replace(features=features))

    narrowed = {
        name: narrow(study.analyses[name]) for name, s in study.summing.items() if s.features
    }
    return study._replace(analyses=study.analyses | narrowed)
