"""What to say when no mend can help: a set of rows is too small, or a result would be false."""

from collections.abc import Collection, Iterable

from p2p_gnb.batch import Array
from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Column, explained, in_a_formula
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.mending import Mend
from p2p_gnb.privacy.thin import Limit, refusal
from p2p_gnb.site.opening.groups import Group
from p2p_gnb.site.study import Study, same_rows
from p2p_gnb.text import listed, quoted


def of_thin_rows(study: Study, group: Group, thin: Array, limit: Limit) -> PrivacyError:
    """`thin` is (folds, classes). Without folds, its parts are the two sides of a holdout."""
    thin = thin if study.evaluation.folds else thin.max(axis=0, keepdims=True)
    in_folds = len(thin) > 1
    if len(group.outcomes) == 1:
        small = cells.name_classes(group.schema, thin)
        hint = "use fewer folds or a holdout, " * in_folds
        hint += "merge the class with another, " * (len(group.schema.class_names) > 2)
        hint += "or bring in more rows" if hint else "bring in more rows"
    else:
        between = " and ".join(map(str, group.sets))
        small = [f"the difference between the totals of {between}{' in some fold' * in_folds}"]
        hint = "give both outcomes for the same rows, or drop one of them"
    if group.is_described and any(group.outcomes):
        hint = _for_a_description(study, group, thin[0])
    if group.outcomes[1:] and (cure := same_rows(*group.outcomes)):
        hint = cure
    return limit.refusal(small, hint)


def of_changes(
    study: Study, name: str, changed: Collection[Column], mends: Iterable[Mend]
) -> PrivacyError | None:
    """The `mends` have `changed` some columns in this analysis's rows. An outcome or an exposure
    cannot bear that, nor can a term unless it was recoded alike in all of them."""
    schema = study.summing[name]
    fixed = {floor.name for floor in schema.floors} | {schema.label and schema.label.name}
    alike = {mend.column for mend in mends if mend.recodes and mend.everywhere and not mend.labels}
    spoilt = [
        quoted(column.name)
        for column in schema.columns
        if column in changed
        if column.name in fixed or (study.analyses[name].infers and column not in alike)
    ]
    if not spoilt or not explained(schema.label):
        return None
    others = (same_rows(schema.label, other) for other in study.outcomes)
    cures = ["use fewer folds, or `evaluation: {holdout: 0}`"] * bool(study.evaluation.folds)
    cures += [*filter(None, others)][:1] or ["bring in more rows"]
    return refusal(
        f"min_count would change a few values of {listed(spoilt)}, and bias this result",
        "; or ".join(cures),
        "min_count would bias a result",
    )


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
