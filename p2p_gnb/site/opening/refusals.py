"""Refusing an analysis whose small cells hold too many rows to leave out, with lines to paste."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Column, explained, in_a_formula
from p2p_gnb.privacy.cells import LOGGED, Kind, Limit, Trait
from p2p_gnb.site.opening.cell_tables import Cell
from p2p_gnb.site.study import Study
from p2p_gnb.text import counted, listed, quoted


class Excess(NamedTuple):
    """More than the `allowed` rows would go from one class of an outcome, or from all the rows."""

    group: tuple[Column, int] | None
    allowed: int

    def __str__(self) -> str:
        if self.group is None:
            return f"more than {counted(self.allowed, 'row')}"
        outcome, label = self.group
        return f"more than 5% of {Trait(Kind.CATEGORY, outcome, label)}"


def of_cells(
    study: Study, name: str, cells: Sequence[Cell], excess: Excess, incomplete: Collection[str]
) -> PrivacyError:
    """`incomplete` names the columns that miss a value at some site."""
    cells = broadest(cells)
    problem = (
        f"{Limit.of(study.privacy)} are in {named(cells)}; leaving them out would cost {excess}, "
        "so no value was summed"
    )
    # One edit must deal with every cell, or the next run would be refused again.
    conditions = [list(_conditions(cell, incomplete)) for cell in cells]
    only_by_feature = [cell for cell, some in zip(cells, conditions, strict=True) if not some]
    only_by_condition = [cell for cell in cells if not _is_of_a_feature(study, name, cell)]
    edits = [
        [_without(study, name, [c for c in cells if c not in only_by_condition])],
        [_without(study, name, only_by_feature)],
    ]
    edits[0] += [_where(study, only_by_condition, incomplete)]
    edits[1] += [_where(study, [c for c in cells if c not in only_by_feature], incomplete)]
    whole = [" and ".join(filter(None, edit)) for edit in edits if None not in edit]
    cures = list(dict.fromkeys(whole)) or [_without_an_edit(cells)]
    if any(cell.trait.kind == Kind.CATEGORY and not cell.sets[1:] for cell in cells):
        cures.append("join each such category to a similar one, under `categories` in the schema")
    return PrivacyError(problem, "; or ".join(cures), LOGGED)


def named(cells: Sequence[Cell]) -> str:
    return listed(list(dict.fromkeys(f"[{cell}]" for cell in cells)), 6)


def broadest(cells: Sequence[Cell]) -> list[Cell]:
    """Drop each cell that lies within another, as a small class's known values do."""
    whole = {cell.sets for cell in cells if cell.trait.kind == Kind.ANY}
    known = {(cell.sets[0].outcome, cell.trait.column) for cell in cells if _is_known(cell)}
    return [
        cell
        for cell in cells
        if cell.trait.kind == Kind.ANY or cell.sets not in whole
        if cell.trait.kind != Kind.UNUSUAL or (cell.sets[0].outcome, cell.trait.column) not in known
    ]


def _is_known(cell: Cell) -> bool:
    return cell.trait.kind == Kind.KNOWN and cell.sets[0].label is None


def _is_of_a_feature(study: Study, name: str, cell: Cell) -> bool:
    features = [feature.name for feature in study.analyses[name].schema.features]
    return cell.trait.column.name in features and not cell.sets[1:]


def _without(study: Study, name: str, cells: Sequence[Cell]) -> str | None:
    """Return the edit that takes these cells' columns from the analysis; None if there is none."""
    if not cells:
        return ""
    analysis, gone = study.analyses[name], {cell.trait.column.name for cell in cells}
    if not all(_is_of_a_feature(study, name, cell) for cell in cells):
        return None
    if "features" not in analysis.keys():  # noqa: SIM118 (not a mapping)
        return "remove its `by`"
    chosen = analysis.chosen(study.schema).get("features")
    kept = [
        each for each in chosen or [f.name for f in analysis.schema.features] if each not in gone
    ]
    return f"give this analysis `features: {flow(kept)}`" if kept else None


def _where(study: Study, cells: Sequence[Cell], incomplete: Collection[str]) -> str | None:
    """Return the edit that makes these cells' rows ineligible; None if there is none."""
    if not cells:
        return ""
    each = [list(_conditions(cell, incomplete)) for cell in cells]
    if not all(each):
        return None
    conditions = [condition.text for condition in study.schema.where]
    conditions += [condition for some in each for condition in some]
    return f"give the schema `where: {flow(list(dict.fromkeys(conditions)))}`"


def _conditions(cell: Cell, incomplete: Collection[str]) -> Iterator[str]:
    """Yield the conditions that together leave nobody in the cell, if there are any."""
    if cell.sets[1:]:
        outcomes = [explained(each.outcome) for each in cell.sets]
        one, other = ({each.name, *each.needs} if each else set() for each in outcomes)
        for column in sorted(name for name in one ^ other if name in incomplete):
            yield f"not missing({in_a_formula(column)})"
        return
    trait, (rows,) = cell.trait, cell.sets
    if trait.kind == Kind.ANY and rows.outcome and rows.label is not None:
        if rows.outcome.keeps_gaps and rows.label == len(rows.outcome.categories) - 1:
            trait = Trait(Kind.MISSING, rows.outcome)
        elif len(rows.outcome.categories) > 2:  # or one class would be all that is left
            trait = Trait(Kind.CATEGORY, rows.outcome, rows.label)
    column = in_a_formula(trait.column.name)
    unless_missing = f"missing({column}) or " if trait.column.name in incomplete else ""
    if trait.kind == Kind.MISSING:
        yield f"not missing({column})"
    elif trait.kind == Kind.CATEGORY:
        category = trait.column.category_names[int(trait.value)]
        mark = '"' if "'" in category else "'"
        yield f"{unless_missing}{column} != {mark}{category}{mark}"


def _without_an_edit(cells: Sequence[Cell]) -> str:
    for cell in cells:
        outcomes = {each.outcome.name for each in cell.sets if each.outcome}
        if len(outcomes) > 1:
            return f"keep the analyses of only one of {listed(sorted(map(quoted, outcomes)))}"
    return "bring in more rows, or more sites"
