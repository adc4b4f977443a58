"""Refusing an analysis for min_count, with lines to paste that would let it run."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import explained, in_a_formula
from p2p_gnb.privacy.cells import LOGGED, Kind, Limit
from p2p_gnb.site.opening.cell_tables import Cell, RowSet
from p2p_gnb.site.opening.site_totals import Reason
from p2p_gnb.site.study import Study
from p2p_gnb.text import counted, listed, quoted


class Excess(NamedTuple):
    """More than the `allowed` rows would go from one class of an outcome, or from all the rows."""

    rows: RowSet
    allowed: int

    def __str__(self) -> str:
        if self.rows.outcome:
            return f"more than 5% of {self.rows.trait}"
        return f"more than {counted(self.allowed, 'row')}"


def of_cells(
    study: Study, name: str, cells: Sequence[Cell], excess: Excess, incomplete: Collection[str]
) -> PrivacyError:
    """`incomplete` names the columns that miss a value at some site."""
    cells = broadest(cells)
    problem = (
        f"{Limit.of(study.privacy)} are in {named(cells)}; leaving them out would cost {excess}, "
        "so no value was summed"
    )
    cures = list(dict.fromkeys(_edits(study, name, cells, incomplete))) or [_without_an_edit(cells)]
    traits = [cell.trait_or_class for cell in cells if not cell.sets[1:]]
    if any(each.kind == Kind.CATEGORY and each.column.categories[2:] for each in traits):
        cures.append("in the schema, join each such category to a similar one")
    return PrivacyError(problem, _hint(study, cures), LOGGED)


def _edits(
    study: Study, name: str, cells: Sequence[Cell], incomplete: Collection[str]
) -> Iterator[str]:
    """Yield an edit that drops features wherever it can, and one that drops rows wherever it can.

    Each deals with every cell, or the next run would be refused again.
    """
    features = {cell: _features_of(study, name, cell, incomplete) for cell in cells}
    with_feature = [cell for cell in cells if features[cell]]
    with_condition = [cell for cell in cells if any(_conditions(cell, incomplete))]
    if _leaves_too_few(cells):
        with_condition = [cell for cell in with_condition if cell.sets[1:]]
    if len({*with_feature, *with_condition}) < len(features):
        return
    for by_feature in (with_feature, [cell for cell in cells if cell not in with_condition]):
        gone = {feature for cell in by_feature for feature in features[cell]}
        edits = [_without(study, name, gone)] if gone else []
        if rest := [cell for cell in cells if not (features[cell] and features[cell] <= gone)]:
            edits.append(_where(study, rest, incomplete))
        if all(edits):
            yield " and ".join(edits)


def _hint(study: Study, cures: Sequence[str]) -> str:
    later = " (if the rows then differ by a few from this run's, a site is asked to consent)"
    return "; or ".join(cures) + (later if len(study.analyses) > 1 else "")


def of_site(
    study: Study, name: str, reason: Reason, left_out: Sequence[Cell], lacked: Collection[str]
) -> PrivacyError:
    """Some site's totals would show, once the people of these cells had been `left_out`.

    `lacked` names the columns of which some site misses most values.
    """
    problem, hint = f"{reason.text}, so no value was summed", reason.hint
    if left_out:
        problem += f" (a few people had to be left out of {named(broadest(left_out))})"
    label = study.analyses[name].schema.label
    if (gone := [c for c in lacked if label and c in label.needs]) and (
        edit := _without(study, name, gone)
    ):
        hint = f"some site lacks most of {listed(list(map(quoted, gone)))}, so {edit}"
    shared = "have every site agree to `site_totals: shared`, and to min_count within each site"
    return PrivacyError(problem, _hint(study, [hint, shared]), reason.logged)


def named(cells: Sequence[Cell]) -> str:
    return listed(list(dict.fromkeys(f"[{cell}]" for cell in cells)), 6)


def broadest(cells: Sequence[Cell]) -> list[Cell]:
    """Drop each cell that is small only because a whole set of rows is."""
    whole = [cell for cell in cells if cell.trait.kind == Kind.ANY and not cell.sets[1:]]
    if of_all_rows := [cell for cell in whole if cell.sets[0].label is None]:
        return of_all_rows
    classes = {str(cell) for cell in whole}
    between = {cell.sets for cell in cells if cell.trait.kind == Kind.ANY}
    return whole + [
        cell
        for cell in cells
        if classes.isdisjoint(str(each.trait) for each in cell.sets)
        if cell.trait.kind == Kind.ANY or cell.sets not in between
    ]


def _leaves_too_few(cells: Sequence[Cell]) -> bool:
    """Whether some column would be down to one category without these cells' rows."""
    traits = {cell.trait_or_class for cell in cells if not cell.sets[1:]}
    gone = Counter(trait.column for trait in traits if trait.kind == Kind.CATEGORY)
    return any(len(column.categories) - count < 2 for column, count in gone.items())


def _features_of(study: Study, name: str, cell: Cell, incomplete: Collection[str]) -> set[str]:
    """Return the features without which the analysis would not have this cell, if there are any."""
    features = {feature.name for feature in study.analyses[name].schema.features}
    if not cell.sets[1:]:
        return {cell.trait.column.name} & features
    columns = set(_needed_by_one(cell, incomplete))
    own = cell.sets[0].outcome
    return columns if own and columns <= features & set(own.needs) else set()


def _needed_by_one(cell: Cell, incomplete: Collection[str]) -> list[str]:
    """Name the columns whose missing values put a row between the cell's two sets."""
    outcomes = [explained(each.outcome) for each in cell.sets]
    one, other = ({each.name, *each.needs} if each else set() for each in outcomes)
    return sorted(name for name in one ^ other if name in incomplete)


def _without(study: Study, name: str, gone: Collection[str]) -> str:
    """Return the edit that takes these features from the analysis; none if it has no others."""
    analysis = study.analyses[name]
    if "features" not in analysis.keys():  # noqa: SIM118 (not a mapping)
        return "remove its `by`"
    features = [feature.name for feature in analysis.schema.features]
    kept = [f for f in analysis.chosen(study.schema).get("features", features) if f not in gone]
    return f"give this analysis `features: {flow(kept)}`" if kept else ""


def _where(study: Study, cells: Sequence[Cell], incomplete: Collection[str]) -> str:
    """Return the edit that makes these cells' rows ineligible."""
    conditions = [condition.text for condition in study.schema.where]
    conditions += [condition for cell in cells for condition in _conditions(cell, incomplete)]
    return f"give the schema `where: {flow(list(dict.fromkeys(conditions)))}`"


def _conditions(cell: Cell, incomplete: Collection[str]) -> Iterator[str]:
    """Yield the conditions that together leave nobody in the cell, if there are any."""
    if cell.sets[1:]:
        for column in _needed_by_one(cell, incomplete):
            yield f"not missing({in_a_formula(column)})"
        return
    trait = cell.trait_or_class
    column = in_a_formula(trait.column.name)
    unless_missing = f"missing({column}) or " if trait.column.name in incomplete else ""
    if trait.kind == Kind.MISSING:
        yield f"not missing({column})"
    elif trait.kind == Kind.CATEGORY:
        category = trait.column.category_names[int(trait.value)]
        mark = '"' if "'" in category else "'"
        if mark not in category:  # a formula cannot write a text with both marks
            yield f"{unless_missing}{column} != {mark}{category}{mark}"


def _without_an_edit(cells: Sequence[Cell]) -> str:
    if all(cell.sets[1:] for cell in cells):  # or dropping another analysis would not help
        for cell in cells:
            outcomes = {each.outcome.name for each in cell.sets if each.outcome}
            if len(outcomes) > 1:
                return f"keep the analyses of only one of {listed(sorted(map(quoted, outcomes)))}"
    return "bring in more rows, or more sites"
