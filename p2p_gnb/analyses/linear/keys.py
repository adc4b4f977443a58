"""The keys that ask a regression for more than a plain fit, and which of them go together."""

from typing import Any, NamedTuple

from p2p_gnb.analyses import derived_terms, weights
from p2p_gnb.analyses.derived_terms import DerivedTerms
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.linear.glm import Binomial
from p2p_gnb.analyses.linear.model import Family
from p2p_gnb.config.schema import Column, Schema
from p2p_gnb.util.text import listed, normalise, quoted, trimmed

SITE = "site"
# Each estimand, and the people whose average effect it is.
ESTIMANDS = {
    "ate": "everyone",
    "att": "the treated",
    "overlap": "those who could have had either treatment",
}
COMMON = (*derived_terms.KEYS, "weights", "treatment", "estimand", "imputations", "meta")

MAX_IMPUTATIONS = 200

# Why `random` cannot go with each of these.
_NOT_WITH_RANDOM = {
    "fixed": "each would give the sites their intercepts",
    "weights": "a mixed model would need weights for the groups too",
    "treatment": "a mixed model would need weights for the groups too",
    "firth": "the penalty is not defined for a mixed model",
}


class MethodKeys(NamedTuple):
    """What an analysis asks for. The column of its `weights` or groups is in its schema."""

    derived: DerivedTerms = DerivedTerms()
    treatment: str = ""
    estimand: str = ""
    imputations: int = 0
    meta: str = ""
    fixed: str = ""
    random: str = ""
    firth: bool = False

    @property
    def rules_out_testing(self) -> str:
        """The name of a key, if there is one, with which no model is fitted to the folds."""
        keys = "treatment", "imputations", "random", "firth"
        return next((key for key in keys if getattr(self, key)), "")

    def plain(self) -> dict[str, Any]:
        """Return the keys that are set, as `peers.yaml` has them."""
        others = {key: value for key, value in self._asdict().items() if value and key != "derived"}
        return self.derived.plain() | others


def read(
    entry: Entry, schema: Schema, family: type[Family], exposure: str | None
) -> tuple[MethodKeys, Schema]:
    """Read an entry's keys. Also return its `schema` with the columns and rows they need."""
    fields = entry.fields
    keys = MethodKeys(
        imputations=fields["imputations"].integer(2, MAX_IMPUTATIONS)
        if "imputations" in fields
        else 0,
        fixed=_read_fixed(entry),
        firth="firth" in fields and fields["firth"].flag(),
    )
    if keys.firth and family is not Binomial:
        hint = "remove `firth`, or choose an outcome with two categories"
        raise fields["firth"].error("only a binomial regression can have `firth`", hint)

    schema = weights.read(entry, schema)
    if "random" in fields:
        _refuse_beside_random(entry, keys)
        schema = _with_groups(entry, schema)
        keys = keys._replace(random=schema.groups.name if schema.groups else SITE)
    if "treatment" in fields:
        treatment = _read_treatment(entry, schema, exposure)
        features = [c for c in entry.schema.with_label if c == treatment or c in schema.features]
        schema = schema._replace(features=tuple(features))
        keys = keys._replace(treatment=treatment.name, estimand=_read_estimand(entry))
    elif "estimand" in fields:
        raise fields["estimand"].error(
            "`estimand` needs a `treatment`", "add one, or remove `estimand`"
        )

    has_role = [c for c in schema.features if c.name in (exposure, keys.treatment)]
    covariates = Schema(None, tuple(c for c in schema.features if c not in has_role))
    if not covariates.features:
        raise entry.element.error("no feature is left for this model", "list other `features`")
    keys = keys._replace(derived=DerivedTerms.read(fields, covariates))
    if "meta" in fields:
        keys = keys._replace(meta=_read_meta(entry, keys, covariates))
        if family.has_intercept and not keys.random:  # or the table could contradict every site
            keys = keys._replace(fixed=SITE)
    if keys.imputations:
        return keys, schema.needing([*has_role, *schema.outcomes, *schema.beside_values])
    return keys, schema.on_complete_rows()


def _read_fixed(entry: Entry) -> str:
    element = entry.fields.get("fixed")
    if element and element.text().lower() != SITE:
        raise element.error(
            f"`fixed` can only be `site`, and not {quoted(element.text())}",
            "to adjust for a column, list it among the `features`, with its categories",
        )
    return SITE if element else ""


def _refuse_beside_random(entry: Entry, keys: MethodKeys) -> None:
    for key, reason in _NOT_WITH_RANDOM.items():
        if key in entry.fields and (key != "firth" or keys.firth):
            hint = "remove one" if key == "fixed" else "write `fixed: site` in place of `random`"
            raise entry.fields[key].error(f"`{key}` cannot go with `random`: {reason}", hint)


def _with_groups(entry: Entry, schema: Schema) -> Schema:
    """Return the schema with the column that `random` names, unless its groups are the sites."""
    element = entry.fields["random"]
    if normalise(trimmed(element.text())) == SITE:
        if any(normalise(column.name) == SITE for column in entry.schema.listed):
            raise element.error(
                "`random: site` could mean the federation's sites, or the schema's column",
                "give the column another `name`, and list `site` among its `aliases`",
            )
        return schema
    column = entry.any_column("random", any_text=True)
    if column.name in [each.name for each in (schema.label, entry.schema.label) if each]:
        problem = f"{quoted(column.name)} is an outcome, so it cannot make the groups"
        raise element.error(problem, "name the column of hospitals, wards or people")
    if "features" not in entry.fields:  # a drafted schema lists every column as a feature
        schema = schema._replace(features=entry.without(column, "random", schema.features))
    elif column in schema.features:
        problem = f"{quoted(column.name)} cannot be both a feature and `random`"
        raise element.error(problem, "list `features` that do not include it")
    return schema._replace(groups=column)


def _read_treatment(entry: Entry, schema: Schema, exposure: str | None) -> Column:
    column = entry.column("treatment")
    element = entry.fields["treatment"]
    taken = [c.name for c in (schema.label, *schema.outcomes, schema.weights) if c]
    if column.name in (*taken, exposure):
        problem = (
            f"{quoted(column.name)} has another part in this model, so cannot be the treatment"
        )
        raise element.error(problem, "name the column that says who was treated")
    if len(column.categories) not in (0, 2):
        raise element.error(
            f"a treatment needs two values, and {quoted(column.name)} has {len(column.categories)}",
            "make two with a formula, and choose the rows to compare with `where`",
        )
    return column


def _read_estimand(entry: Entry) -> str:
    element = entry.fields.get("estimand")
    estimand = element.text().lower() if element else "ate"
    if element and estimand not in ESTIMANDS:  # the nearest spelling would be another estimand
        choices = [f"`{name}` for {people}" for name, people in ESTIMANDS.items()]
        raise element.error(
            f"estimand cannot be {quoted(estimand)}", f"write {listed(choices, 3, 'or')}"
        )
    return estimand


def _read_meta(entry: Entry, keys: MethodKeys, covariates: Schema) -> str:
    element = entry.fields["meta"]
    if keys.treatment:
        if trimmed(element.text()) != keys.treatment:
            problem = "with a `treatment`, that is the only feature that has an effect"
            raise element.error(problem, f"write `meta: {keys.treatment}`")
        return keys.treatment
    name = entry.feature(element, covariates).name
    if name in keys.derived.features:
        raise element.error(
            f"{quoted(name)} has a spline or an interaction, and so no one effect to compare",
            "remove that, or give `meta` an analysis of its own",
        )
    return name
