"""What to say when a set of rows is too small for `min_count`, and no mend can help."""

from p2p_gnb.batch import Array
from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import in_a_formula
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.thin import Limit
from p2p_gnb.site.opening.groups import Group
from p2p_gnb.site.study import Study, same_rows
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import listed, quoted

_SAME_ROWS = "give both outcomes for the same rows, or drop one of them"


def of(study: Study, group: Group, marked: Tally, limit: Limit) -> PrivacyError | None:
    if marked["rows"].any():
        return _of_thin_rows(study, group, marked["rows"], limit)
    thin = cells.name_others(group.schema, marked) if group.fixed else ()
    if not (small := [cell for column, cell in thin if column in group.fixed]):
        return None
    where = f"{listed(small, 3)}, in {_between(group, bool(study.evaluation.folds))}"
    return limit.refusal([where], same_rows(*group.outcomes) or _SAME_ROWS)


def _between(group: Group, in_folds: bool) -> str:
    both = " and ".join(map(str, group.sets))
    return f"the difference between the totals of {both}{' in some fold' * in_folds}"


def _of_thin_rows(study: Study, group: Group, thin: Array, limit: Limit) -> PrivacyError:
    """`thin` is (folds, classes). Without folds, its parts are the two sides of a holdout."""
    thin = thin if study.evaluation.folds else thin.max(axis=0, keepdims=True)
    in_folds = len(thin) > 1
    if len(group.outcomes) == 1:
        small = cells.name_classes(group.schema, thin)
        hint = "use fewer folds or a holdout, " * in_folds
        hint += "merge the class with another, " * (len(group.schema.class_names) > 2)
        hint += "or bring in more rows" if hint else "bring in more rows"
    else:
        small, hint = [_between(group, in_folds)], _SAME_ROWS
    if group.is_described and any(group.outcomes):
        hint = _for_a_description(study, group, thin[0])
    if group.outcomes[1:] and (cure := same_rows(*group.outcomes)):
        hint = cure
    return limit.refusal(small, hint)


def _for_a_description(study: Study, group: Group, thin: Array) -> str:
    """The run could drop the few rows itself. But the ledger has been asked about them all, so
    the next run's totals would give those few away unopposed."""
    if group.is_between_classes:
        return "describe `by` the other column itself, or by none"
    if not group.sets[1:] and thin[:-1].any():
        return "merge it with another under `categories`, or describe `by` another column"
    name = next(filter(None, group.outcomes)).name
    labels = {schema.label and schema.label.name for schema in study.summing.values()}
    if not group.sets[1:] and labels != {name}:
        return "describe `by` another column, since the other analyses are summing those rows"
    condition = flow(f"not missing({in_a_formula(name)})")
    return f"leave out the rows that lack {quoted(name)}, with `where: [{condition}]`"
