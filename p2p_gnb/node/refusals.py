"""The errors that refuse an analysis for `min_count`, each with an edit that would let it run."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.schema import as_outcome, columns_read_by, in_a_formula, where_clause
from p2p_gnb.errors import FederationError, P2PError, PrivacyError
from p2p_gnb.node.cells import CountedCell, RowSet
from p2p_gnb.node.plan import Plan
from p2p_gnb.node.site_totals import SiteExposure
from p2p_gnb.privacy.cells import LOGGED, STOP_SHARING, Limit, TraitKind
from p2p_gnb.util.text import counted, listed, quoted


class Excess(NamedTuple):
    """The limit that `min_count` would break: it may leave out only `allowed` of these `rows`."""

    rows: RowSet
    allowed: int

    def __str__(self) -> str:
        if self.rows.outcome:
            return f"more than 5% of {self.rows.trait}"
        return f"more than {counted(self.allowed, 'row')}"


def for_small_cells(
    plan: Plan, name: str, cells: Sequence[CountedCell], excess: Excess, incomplete: Collection[str]
) -> PrivacyError:
    """Return the error for an analysis from which `min_count` would leave out too many rows.

    `incomplete` names the columns that miss a value at some site.
    """
    cells = broadest(cells)
    problem = (
        f"{Limit.of(plan.privacy)} are in {named(cells)}; leaving them out would cost {excess}, "
        "the most that min_count may leave out, so no value was summed"
    )
    fixes = []
    if others := [cell for cell in cells if not cell.is_of_groups]:
        fixes = list(dict.fromkeys(_edits(plan, name, others, incomplete)))
        fixes = fixes or _other_edits(plan, name, others, incomplete) or [_last_resort(others)]
    if len(others) < len(cells):
        for_groups = _edits_for_groups(plan, name)
        fixes = [f"{fix}, and {for_groups[0]}" for fix in fixes] or for_groups
    traits = [cell.trait_or_class for cell in cells if not cell.is_difference]
    traits += [cell.second_trait for cell in cells]
    if any(t.kind == TraitKind.CATEGORY and len(t.column.categories) > 2 for t in traits):
        fixes.append("in the schema, join each such category to a similar one")
    if plan.privacy.shares_site_totals:
        fixes.append(STOP_SHARING)
    return PrivacyError(problem, _hint(plan, fixes), LOGGED)


def for_site_totals(
    plan: Plan,
    name: str,
    exposure: SiteExposure,
    left_out: Sequence[CountedCell],
    mostly_missing: Collection[str],
) -> PrivacyError:
    """Return the error for an analysis that would show one site's own totals.

    `left_out` are the cells whose rows were left out first. `mostly_missing` names the columns of
    which some site misses most values.
    """
    problem = f"no value was summed, because {exposure.text}"
    if left_out:
        problem += f" (a few people had to be left out of {named(broadest(left_out))})"
    fix = exposure.hint
    label = plan.analyses[name].schema.label
    lacked = [column for column in mostly_missing if label and column in label.needs]
    if lacked and (edit := _drop_features(plan, name, lacked)):
        fix = f"some site lacks most of {listed([quoted(column) for column in lacked])}, so {edit}"
    share = (
        "if all sites accept that the others may see their totals, write `site_totals: shared` "
        "under `privacy` (min_count then applies to each site's rows separately)"
    )
    return PrivacyError(problem, _hint(plan, [fix, share]), exposure.logged)


def for_empty_subgroup(plan: Plan, name: str, rows_left_out: int) -> P2PError:
    """Return the error for an analysis whose own `where` leaves it no rows at any site."""
    schema = plan.analyses[name].schema
    where = where_clause(schema.conditions)
    if rows_left_out:
        problem = f"every row{where} is in a cell of {Limit.of(plan.privacy)}"
        return PrivacyError(problem, "widen this analysis's `where`", LOGGED)
    usable = " that has the values which this analysis needs" if as_outcome(schema.label) else ""
    return FederationError(
        f"no site has a row{where}{usable}",
        "compare the spellings and units in its `where` with what `p2p-gnb check` shows",
    )


def named(cells: Sequence[CountedCell]) -> str:
    return listed(list(dict.fromkeys(f"[{cell}]" for cell in cells)), 6)


def broadest(cells: Sequence[CountedCell]) -> list[CountedCell]:
    """Return the small cells worth naming: a small class, say, but not the groups within it."""
    without_trait = [cell for cell in cells if cell.trait.kind == TraitKind.ANY]
    whole = [cell for cell in without_trait if not cell.is_difference]
    if of_all_rows := [cell for cell in whole if cell.sets[0].label is None]:
        return of_all_rows
    small_classes = {str(cell) for cell in whole}
    small_sets = {cell.sets for cell in without_trait}
    small_traits = {(cell.sets, cell.trait) for cell in cells if not cell.is_pair}
    return whole + [
        cell
        for cell in cells
        if not cell.is_pair
        or small_traits.isdisjoint([(cell.sets, cell.trait), (cell.sets, cell.second_trait)])
        if small_classes.isdisjoint(str(rows.trait) for rows in cell.sets)
        if cell.trait.kind == TraitKind.ANY or cell.sets not in small_sets
    ]


def _hint(plan: Plan, fixes: Sequence[str]) -> str:
    hint = "; or ".join(fixes)
    if len(plan.analyses) > 1:  # the others have run, so the ledger will compare the next run
        hint += " (if the rows then differ by a few from this run's, a site is asked to consent)"
    return hint


def _edits(
    plan: Plan, name: str, cells: Sequence[CountedCell], incomplete: Collection[str]
) -> Iterator[str]:
    """Yield up to two edits to `peers.yaml` that would remove all these small cells.

    The first prefers dropping features, and the second dropping rows.
    """
    features = {cell: _features_behind(plan, name, cell, incomplete) for cell in cells}
    # Either feature of a pair will do, so take the one that is in the most small cells.
    times = Counter(feature for cell in cells for feature in features[cell])
    for cell in cells:
        if cell.is_pair and features[cell]:
            features[cell] = {max(sorted(features[cell]), key=times.__getitem__)}
    with_feature = [cell for cell in cells if features[cell]]
    with_condition = [cell for cell in cells if any(_conditions(cell, incomplete))]
    if _leaves_one_category(cells):
        with_condition = [cell for cell in with_condition if _is_from_needs(cell)]
    if len({*with_feature, *with_condition}) < len(features):
        return
    without_condition = [cell for cell in cells if cell not in with_condition]
    for by_feature in (with_feature, without_condition):
        dropped = {feature for cell in by_feature for feature in features[cell]}
        edits = [_drop_features(plan, name, dropped)] if dropped else []
        if rest := [cell for cell in cells if not (features[cell] and features[cell] <= dropped)]:
            edits.append(_drop_rows(plan, rest, incomplete))
        if all(edits):
            yield " and ".join(edits)


def _is_from_needs(cell: CountedCell) -> bool:
    """Return whether the cell's rows are those that lack a value which just one analysis needs."""
    return cell.is_difference and not cell.is_between_subgroups


def _leaves_one_category(cells: Sequence[CountedCell]) -> bool:
    """Return whether some column would have under two categories without these cells' rows."""
    traits = {cell.trait_or_class for cell in cells if not (_is_from_needs(cell) or cell.is_pair)}
    lost = Counter(trait.column for trait in traits if trait.kind == TraitKind.CATEGORY)
    return any(len(column.categories) - count < 2 for column, count in lost.items())


def _features_behind(
    plan: Plan, name: str, cell: CountedCell, incomplete: Collection[str]
) -> set[str]:
    """Return the features whose removal would rid the analysis of this small cell, if any."""
    features = {feature.name for feature in plan.analyses[name].schema.features}
    if not _is_from_needs(cell):
        return {cell.trait.column.name, cell.second_trait.column.name} & features
    columns = set(_needed_by_one(cell, incomplete))
    outcome = cell.sets[0].outcome
    return columns if outcome and columns <= features & set(outcome.needs) else set()


def _needed_by_one(cell: CountedCell, incomplete: Collection[str]) -> list[str]:
    """Name the columns that have missing values and that just one of the cell's row sets needs."""
    outcomes = [as_outcome(rows.outcome) for rows in cell.sets]
    one, other = ({outcome.name, *outcome.needs} if outcome else set() for outcome in outcomes)
    return sorted(name for name in one ^ other if name in incomplete)


def _drop_features(plan: Plan, name: str, dropped: Collection[str]) -> str:
    """Return a hint to drop these features from the analysis, or "" if none would be left."""
    analysis = plan.analyses[name]
    if analysis.finished_model():
        return ""
    if "features" not in analysis.keys():  # noqa: SIM118 (not a mapping)
        return "remove its `by`"
    features = [feature.name for feature in analysis.schema.features]
    kept = [f for f in analysis.chosen(plan.schema).get("features", features) if f not in dropped]
    return f"give this analysis `features: {inline_yaml(kept)}`" if kept else ""


def _drop_rows(plan: Plan, cells: Sequence[CountedCell], incomplete: Collection[str]) -> str:
    conditions = [condition.text for condition in plan.schema.where]
    conditions += [condition for cell in cells for condition in _conditions(cell, incomplete)]
    return f"give the schema `where: {inline_yaml(list(dict.fromkeys(conditions)))}`"


def _conditions(cell: CountedCell, incomplete: Collection[str]) -> Iterator[str]:
    """Yield the conditions for `where` that together leave nobody in the cell, if there are any."""
    if _is_from_needs(cell):
        for column in _needed_by_one(cell, incomplete):
            yield f"not missing({in_a_formula(column)})"
        return
    if cell.is_pair or (cell.is_between_subgroups and cell.trait.kind == TraitKind.ANY):
        return
    trait = cell.trait_or_class
    column = in_a_formula(trait.column.name)
    if trait.kind == TraitKind.MISSING:
        yield f"not missing({column})"
    elif trait.kind == TraitKind.CATEGORY:
        category = trait.column.category_names[int(trait.value)]
        quote = '"' if "'" in category else "'"
        or_missing = f"missing({column}) or " if trait.column.name in incomplete else ""
        if quote not in category:  # a formula cannot hold a text with both kinds of quote
            yield f"{or_missing}{column} != {quote}{category}{quote}"


def _other_edits(
    plan: Plan, name: str, cells: Sequence[CountedCell], incomplete: Collection[str]
) -> list[str]:
    """Return the edits to an analysis's `weights` or `where` that bear on these small cells."""
    schema = plan.analyses[name].schema
    if schema.weights and all(cell.trait.column.name == schema.weights.name for cell in cells):
        return ["remove its `weights`"]
    between = [cell for cell in cells if cell.is_between_subgroups]
    if not between:
        return ["widen this analysis's `where`"] if schema.conditions else []
    edits = [
        "change this analysis's `where`, so that the subgroups differ by many rows or meet "
        "exactly, as `x < 5` and `x >= 5` do"
    ]
    lacked: set[str] = set()
    for rows in {rows for cell in between for rows in cell.sets}:
        lacked.update(column.name for column in columns_read_by(rows.conditions))
        if outcome := as_outcome(rows.outcome):
            lacked.update([outcome.name, *outcome.needs])
    known = [f"not missing({in_a_formula(c)})" for c in sorted(lacked) if c in incomplete]
    if known:
        where = inline_yaml([*(condition.text for condition in plan.schema.where), *known])
        edits.append(f"if those rows lack a value, give the schema `where: {where}`")
    return [*edits, "drop this analysis"]


def _edits_for_groups(plan: Plan, name: str) -> list[str]:
    """Return the edits for an analysis that gives small groups, or sites, their own intercepts."""
    analysis = plan.analyses[name]
    groups, person = analysis.schema.groups, plan.schema.id
    key = "fixed" if analysis.settings().get("fixed") else "random"
    if groups is None:
        other = "run without the sites that have so few people"
    elif person and groups.name == person.name:
        other = "keep only each person's first few rows, so that many people have each number"
    else:
        other = f"in the tables, join each such group of {quoted(groups.name)} to a larger one"
    return [f"remove this analysis's `{key}`", other]


def _last_resort(cells: Sequence[CountedCell]) -> str:
    if all(cell.is_difference for cell in cells):  # otherwise dropping an analysis would not help
        for cell in cells:
            outcomes = {rows.outcome.name for rows in cell.sets if rows.outcome}
            if len(outcomes) > 1:
                return f"keep the analyses of only one of {listed(sorted(map(quoted, outcomes)))}"
    return "bring in more rows, or more sites"
