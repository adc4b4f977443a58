"""The `schema` section of `peers.yaml`, to and from plain data. Model files hold the same section.

Reading binds each formula to the columns that it names. A bound formula holds those columns itself,
so any part of a schema can be used to read a table without the rest.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from p2p_gnb.config.element import Element, suggest
from p2p_gnb.config.schema import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    MAX_CONDITIONS,
    MAX_FEATURES,
    MAX_MAGNITUDE,
    MAX_OUTCOMES,
    Category,
    Column,
    Formula,
    Schema,
    sort_categories,
)
from p2p_gnb.util.text import normalise, quoted, trimmed

# How often one formula may use others, directly or not. Counting every use stops a few short
# formulas from expanding exponentially.
MAX_USES = 32
MAX_NAMES = 100_000  # in all formulas, counted again at each use

SCHEMA_KEYS = ("label", "classes", "features", "outcomes", "missing", "id", "where")
# A model holds only part of a schema, so its formulas may have to spell out their `inputs`.
_LABEL_KEYS = ("reference", "formula", "inputs", "bounds")
_OUTCOME_KEYS = (*_LABEL_KEYS, "categories")
_FEATURE_KEYS = (*_OUTCOME_KEYS, "ordered")  # classes are always sorted, as scikit-learn's are

# Hints for unknown keys that people are likely to write.
_SCHEMA_HINTS = {
    **dict.fromkeys(["target", "response", "y"], "name the column to predict with `label`"),
    **dict.fromkeys(
        ["columns", "covariates", "predictors", "variables"], "list the columns under `features`"
    ),
    **dict.fromkeys(
        ["categories", "categorical"],
        "give a feature its own list, as in {name: sex, categories: [F, M]}; the label's list is "
        "`classes`",
    ),
    **dict.fromkeys(["filter", "subset"], "choose rows with `where`, as in `where: [age >= 18]`"),
    **dict.fromkeys(["na", "na_values"], "list the codes for a missing value under `missing`"),
}
_COLUMN_HINTS = {
    **dict.fromkeys(
        ["type", "dtype", "kind"],
        "remove it: a column is numeric unless it lists its `categories` (or, for the label, the "
        "schema lists `classes`)",
    ),
    **dict.fromkeys(
        ["levels", "values", "classes", "categories"],
        "a feature or an outcome lists its values under `categories`; the label's go under "
        "`classes`, beside `label`",
    ),
    **dict.fromkeys(["min", "max", "range"], "write `bounds: [LOWEST, HIGHEST]`"),
    **dict.fromkeys(["na", "na_values"], "list the codes for a missing value under `missing`"),
}


def read_schema(element: Element) -> Schema:
    """Read and check a `schema` section, and look up the columns that its formulas name."""
    has_label = element.get("label") or element.get("classes")
    required = ["label", "features"] if has_label else ["features"]
    fields = element.fields(*SCHEMA_KEYS, required=required, hints=_SCHEMA_HINTS)
    label = _label(fields["label"], fields.get("classes")) if has_label else None
    features = _columns(fields["features"], 1, MAX_FEATURES)
    outcomes = []
    if "outcomes" in fields:
        outcomes = _columns(fields["outcomes"], 0, MAX_OUTCOMES, _OUTCOME_KEYS)
    columns = features + outcomes
    if label:
        columns.insert(0, (fields["label"], label))
    _refuse_repeats((entry, (column.name, *column.aliases)) for entry, column in columns)
    schema = Schema(
        label,
        tuple(column for _, column in features),
        _texts(fields.get("missing")),
        tuple(column for _, column in outcomes),
        _column(fields["id"]) if "id" in fields else None,
        _conditions(fields["where"]) if "where" in fields else (),
        referenced=frozenset(column.name for entry, column in columns if entry.get("reference")),
    )
    if scope := _scope(schema):
        schema = schema.with_each(scope.bind_column)
        schema = schema._replace(where=tuple(map(scope.bind, schema.where)))
    if schema.id:
        _refuse_id_in_columns(fields["id"], schema.id, schema.with_label)
    return schema


def read_conditions(element: Element, schema: Schema) -> tuple[Formula, ...]:
    """Read an analysis's own `where`, and look up the columns that it names in the schema."""
    return tuple(map(_Scope(schema.listed).bind, _conditions(element)))


def _label(element: Element, classes: Element | None) -> Column:
    label = _column(element, *_LABEL_KEYS)
    if classes and label.bounds:
        hint = "keep `classes` for a categorical label, or `bounds` for a numeric one"
        raise element.error(f"{quoted(label.name)} has both classes and bounds", hint)
    if classes:
        label = _with_categories(label, classes, MAX_CLASSES)
        if len(label.categories) < 2:
            raise classes.error("there must be at least two classes")
    return _with_reference(label, element)


def _columns(
    element: Element, fewest: int, most: int, keys: tuple[str, ...] = _FEATURE_KEYS
) -> list[tuple[Element, Column]]:
    """Read a list of columns, and return each beside its entry in the file."""
    entries = element.items()
    if not fewest <= len(entries) <= most:
        raise element.error(f"there must be from {fewest} to {most:,} {element.key}")
    return [(entry, _with_reference(_column(entry, *keys), entry)) for entry in entries]


def _column(element: Element, *more_keys: str) -> Column:
    """Read a column from a bare name, or from a mapping that may also have `more_keys`."""
    if not isinstance(element.value, dict):
        return Column(_name(element))
    # The formula is read first, since YAML takes what follows a comma in it for another key.
    written = element.get("formula")
    formula = _formula(written) if written else None
    keys = ("name", "aliases", "missing", *more_keys)
    fields = element.fields(*keys, required=["name"], hints=_COLUMN_HINTS)
    if "inputs" in fields:
        if not formula:
            raise fields["inputs"].error(
                "this column has `inputs` but no `formula`", "remove `inputs`"
            )
        inputs = _columns(fields["inputs"], len(formula.names), len(formula.names))
        formula = formula.with_inputs(column for _, column in inputs)
    column = Column(
        _name(fields["name"]),
        _texts(fields.get("aliases")),
        _texts(fields.get("missing")),
        formula=formula,
    )
    if "categories" in fields and "bounds" in fields:
        hint = "keep `categories` for a categorical column, or `bounds` for a numeric one"
        raise element.error(f"{quoted(column.name)} has both categories and bounds", hint)
    ordered = "ordered" in fields and fields["ordered"].flag()
    if "categories" in fields:
        return _with_categories(column, fields["categories"], MAX_CATEGORIES, ordered)
    if ordered:
        problem = f"{quoted(column.name)} has no categories to order"
        raise fields["ordered"].error(problem, "list its `categories`, or remove `ordered`")
    if "bounds" in fields:
        ends = [end.number(-MAX_MAGNITUDE, MAX_MAGNITUDE) for end in fields["bounds"].items()]
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise fields["bounds"].error("bounds must be two numbers, [lowest, highest]")
        return column._replace(bounds=(ends[0], ends[1]))
    return column


def _formula(element: Element) -> Formula:
    from p2p_gnb.config.formula import parse_formula  # most schemas need not load the parser

    formula = parse_formula(element.text(), element.where)
    if not formula.names:
        raise formula.error("names no column", "a name with spaces takes `backticks`, not quotes")
    return formula


def _conditions(element: Element) -> tuple[Formula, ...]:
    entries = [element] if isinstance(element.value, str) else element.items()
    if len(entries) > MAX_CONDITIONS:
        raise element.error(f"`where` has more than {MAX_CONDITIONS} conditions")
    return tuple(map(_formula, entries))


def _with_categories(column: Column, element: Element, most: int, ordered: bool = False) -> Column:
    if isinstance(element.value, dict):
        entries = list(element.value.values())
        written = [
            Category(_name(entry._replace(value=name)), () if entry.null else _texts(entry))
            for name, entry in element.value.items()
        ]
    else:
        entries = element.items()
        written = [Category(_name(entry)) for entry in entries]
    if not 1 <= len(written) <= most:
        raise element.error(f"{element.key} must have from 1 to {most:,} entries")
    pairs = list(zip(entries, written, strict=True))
    _refuse_repeats((entry, [category.name]) for entry, category in pairs)
    _refuse_repeats((entry, category.spellings) for entry, category in pairs)
    categories = tuple(written) if ordered else sort_categories(written)
    return column._replace(categories=categories, reordered=list(categories) != written)


def _with_reference(column: Column, element: Element) -> Column:
    reference = element.get("reference")
    if not reference:
        return column
    name = _name(reference)
    names = column.category_names
    if name not in names:
        hint = suggest(name, names) if names else "list its `categories`, or remove `reference`"
        raise reference.error(f"{quoted(name)} is not a category of {quoted(column.name)}", hint)
    return column if name == names[0] else column._replace(reference=name)


def _name(element: Element) -> str:
    name = trimmed(element.text())
    if not name:
        raise element.error(f"{element.key} is empty")
    return name


def _texts(element: Element | None) -> tuple[str, ...]:
    return () if element is None else tuple(sorted(set(map(trimmed, element.texts()))))


def _refuse_repeats(entries: Iterable[tuple[Element, Iterable[str]]]) -> None:
    seen: set[str] = set()
    for element, spellings in entries:
        for text in spellings:
            if text in seen:
                raise element.error(f"{quoted(text)} is listed twice", "remove one of the two")
        seen.update(spellings)


def _refuse_id_in_columns(element: Element, id_column: Column, columns: Iterable[Column]) -> None:
    """Refuse a column that is the id or is worked out from it, since its totals would be sent."""

    def names(*columns: Column) -> set[str]:
        return {normalise(name).strip("'\"") for c in columns for name in (c.name, *c.aliases)}

    for column in columns:
        if names(id_column) & names(column, *column.read):
            problem = (
                f"the id is never sent to other sites, so {quoted(column.name)} cannot be the id, "
                "or be worked out from it"
            )
            raise element.error(problem, "remove that column, or choose another id")


class _Scope:
    """The columns that a schema lists, among which the names in its formulas are looked up.

    Names match as they do in a header: exactly if they can, and otherwise in any letter case. A
    name that matches no listed column means the table's column of that name.
    """

    def __init__(self, listed: Iterable[Column]) -> None:
        self._exact = {text: column for column in listed for text in (column.name, *column.aliases)}
        self._loose = {normalise(text): column for text, column in self._exact.items()}
        self._names_bound = 0

    def look_up(self, formula: Formula, owner: Column | None) -> tuple[Column, ...]:
        """Return the column that each name means in the formula of the column `owner`.

        The owner's own name means the table's column, as in `{name: age, formula: age / 12}`.
        """
        columns = []
        for name in formula.names:
            column = self._exact.get(name) or self._loose.get(normalise(name)) or Column(name)
            if owner and column.name == owner.name:
                column = Column(owner.name, owner.aliases, owner.missing)
            columns.append(column)
        return tuple(columns)

    def bind_column(self, column: Column) -> Column:
        """Look up the inputs of a column's formula. Refuse `missing` codes that have no effect."""
        if not column.formula:
            return column
        formula = self.bind(column.formula, column)
        # With categories, the missing codes apply to the result, which for a condition is 0 or 1.
        never_occur = formula.is_condition and not set(column.missing) <= {"0", "1"}
        applies_to_result = column.categories and not never_occur
        applies_to_input = any(source.name == column.name for source in formula.inputs)
        if column.missing and not (applies_to_result or applies_to_input):
            problem = f"computes {quoted(column.name)}, so that column's `missing` would do nothing"
            hint = "move the codes to the columns that the formula reads, or the schema's `missing`"
            raise formula.error(problem, hint)
        return column._replace(formula=formula)

    def bind(self, formula: Formula, owner: Column | None = None) -> Formula:
        """Return the formula with `inputs` set to the columns that it names, recursively."""
        return self._bind(formula, owner, [formula], count(1))

    def _bind(
        self, formula: Formula, owner: Column | None, path: list[Formula], uses: Iterator[int]
    ) -> Formula:
        """Do `bind`. `path` has the formulas that led here, and `uses` counts nested formulas."""
        inputs = list(formula.inputs or self.look_up(formula, owner))
        self._names_bound += len(inputs)
        if self._names_bound > MAX_NAMES:
            problem = f"brings the number of column names in all formulas to over {MAX_NAMES:,}"
            hint = "shorten the formulas; one that other formulas use is counted again at each use"
            raise path[0].error(problem, hint)
        for i, column in enumerate(inputs):
            inner = column.formula
            if not inner:
                continue
            if any(inner is outer for outer in path):
                problem = f"depends on its own result, through the column {quoted(column.name)}"
                raise formula.error(problem, "rewrite it to use the table's own columns")
            if next(uses) > MAX_USES:
                problem = f"uses other formulas more than {MAX_USES} times, directly or not"
                raise path[0].error(problem, "rewrite it to use the table's own columns")
            inputs[i] = column._replace(formula=self._bind(inner, column, [*path, inner], uses))
        return formula.with_inputs(inputs)


def _scope(schema: Schema) -> _Scope | None:
    """Return the columns that a schema's formulas can name, or None if it has no formulas."""
    has_formulas = schema.where or any(column.formula for column in schema.with_label)
    return _Scope(schema.listed) if has_formulas else None


def plain_schema(schema: Schema, to_run: bool = False) -> dict[str, Any]:
    """Return a schema as the plain data that `read_schema` reads.

    A `reference` that is the first category is left out of what is signed, since it is the default.
    With `to_run`, for a peers.yaml, it is kept: without it, the event might be refused as unclear.
    """
    scope = _scope(schema)

    def with_reference(column: Column) -> Column:
        if not (to_run and column.name in schema.referenced):
            return column
        return column._replace(reference=column.category_names[column.reference_index])

    label = schema.label
    entries = {
        "id": schema.id and plain_column(schema.id, scope),
        "label": label and plain_column(with_reference(label)._replace(categories=()), scope),
        "classes": label and _plain_categories(label.categories),
        "missing": list(schema.missing),
        "where": [condition.text for condition in schema.where],
        "outcomes": [plain_column(with_reference(outcome), scope) for outcome in schema.outcomes],
        "features": [plain_column(feature, scope) for feature in schema.features],
    }
    return {key: value for key, value in entries.items() if value}


def plain_column(column: Column, scope: _Scope | None = None) -> str | dict[str, Any]:
    """Return a column's entry in the schema: a mapping, or a bare name if that says everything.

    A formula's `inputs` are spelt out unless its names would find the same columns in the `scope`.
    """
    formula = column.formula
    inputs = []
    if formula and not (scope and scope.look_up(formula, column) == formula.inputs):
        inputs = [plain_column(source, scope) for source in formula.inputs]
    details = {
        "formula": formula and formula.text,
        "inputs": inputs,
        "aliases": list(column.aliases),
        "missing": list(column.missing),
        "categories": _plain_categories(column.categories),
        "ordered": column.has_own_order,
        "bounds": list(column.bounds or ()),
        "reference": column.reference,
    }
    given = {key: value for key, value in details.items() if value}
    return {"name": column.name, **given} if given else column.name


def _plain_categories(categories: tuple[Category, ...]) -> list[str] | dict[str, list[str]]:
    if any(category.values for category in categories):
        return {category.name: list(category.values) for category in categories}
    return [category.name for category in categories]
