"""The schema: the columns that all sites agree to share, with their categories and formulas.

These are plain immutable records. `schema_section.py` reads and writes them.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.util.text import counted, normalise, quoted

MAX_MAGNITUDE = 3.5e38  # every float32 fits; the slots of a sum of moments are sized from this
MAX_FEATURES = 10_000
MAX_OUTCOMES = 100
MAX_CONDITIONS = 100
MAX_CLASSES = 500
MAX_CATEGORIES = 2_000

# Numbers that people use to mark a missing value, such as 99, 888, 999.9 and -1.
_NINES = [10**digits - less for digits in range(1, 9) for less in (1, 2, 3)]
_REPEATED = [digit * ones for digit in (6, 7, 8) for ones in (11, 111, 1111)]
_DECIMAL_NINES = [99.9, 99.99, 999.9, 999.99, 9999.9]
LIKELY_MISSING_CODES = {*_NINES[3:], *_REPEATED, *_DECIMAL_NINES}
LIKELY_MISSING_CODES |= {-code for code in (1, *_NINES, *LIKELY_MISSING_CODES)}

LIKELY_GROUP_CODES = (
    0.0,
    1.0,
    2.0,
)  # what a numeric column is likely to hold if it really marks groups

# In each pair, the second is the event.
_OBVIOUS_PAIRS = (
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("absent", "present"),
    ("negative", "positive"),
    ("alive", "dead"),
)

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class Category(NamedTuple):
    """A class of the label, or a category of a column. `values` are its spellings in tables."""

    name: str
    values: tuple[str, ...] = ()

    @property
    def spellings(self) -> tuple[str, ...]:
        """The cells that stand for this category: its `values`, or else its name."""
        return self.values or (self.name,)


# The name must not change: ledgers store it among their classes, and in a checksum.
_MISSING_CATEGORY = Category("(gap)", ("",))


class Column(NamedTuple):
    """A feature, an outcome, the label or the id. It is numeric unless it has `categories`.

    `aliases` are its other names in a header, and `missing` its codes for a missing value.
    Categories are in the order of `sort_categories`, unless the file calls them `ordered`;
    `reordered` says that sorting changed the file's order. `reference` names the category that the
    others are compared with, if that is not the first. A column with a `formula` is worked out from
    other columns. A label counts as missing in any row that lacks a column that it `needs`.
    A column with `any_text` lists no categories, and each of its values is held as a hash.
    One with `conditions` is in no table: it is 1 in the rows that meet them all, and otherwise 0.
    """

    name: str
    aliases: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    categories: tuple[Category, ...] = ()
    bounds: tuple[float, float] | None = None
    reordered: bool = False
    reference: str | None = None
    formula: "Formula | None" = None
    needs: tuple[str, ...] = ()
    any_text: bool = False
    conditions: "tuple[Formula, ...]" = ()

    @property
    def read(self) -> list["Column"]:
        """The table columns that this one is computed from, or just itself if it has no formula."""
        if self.conditions:
            return columns_read_by(self.conditions)
        return columns_read_by([self.formula]) if self.formula else [self]

    def uses(self, other: "Column") -> bool:
        """Return whether this column's formula uses `other`, directly or through other formulas."""
        inputs = self.formula.inputs if self.formula else ()
        return any(source == other or source.uses(other) for source in inputs)

    @property
    def category_names(self) -> list[str]:
        return [category.name for category in self.categories]

    @property
    def has_own_order(self) -> bool:
        """Whether the categories are in an order that the file gave, and not in sorted order."""
        return self.categories != sort_categories(self.categories)

    @property
    def reference_index(self) -> int:
        return self.category_names.index(self.reference) if self.reference else 0

    def with_missing_category(self) -> "Column":
        """Return the column with a last category for missing values, so that every row has one."""
        return self._replace(categories=(*self.categories, _MISSING_CATEGORY))

    @property
    def keeps_missing(self) -> bool:
        """Whether missing values have a category of their own, from `with_missing_category`."""
        return self.categories[-1:] == (_MISSING_CATEGORY,)

    @property
    def subject(self) -> str:
        """A label's name for messages, with a note if only rows with no missing value count.

        The note tells apart two analyses of one column that use different rows.
        """
        rows = f" (complete in {counted(len(self.needs), 'column')})" if self.needs else ""
        return quoted(self.name) + rows


@dataclass(frozen=True)
class Formula:
    """A formula whose syntax `config/formula.py` has checked.

    `text` has standard spacing and quotes, so that sites agree on it. `origin` says where it was
    written, for errors. `names` are the columns that it names and, once they are looked up in a
    schema, `inputs` has the column that each name means. Formulas are equal if their text and
    inputs are.
    """

    text: str
    names: tuple[str, ...] = field(compare=False)
    origin: str = field(compare=False)
    is_condition: bool = field(compare=False)  # its result is true or false, as for `age > 65`
    is_rename: bool = field(compare=False)  # it is only a column's name
    inputs: tuple[Column, ...] = ()

    def with_inputs(self, inputs: Iterable[Column]) -> "Formula":
        return replace(self, inputs=tuple(inputs))

    def error(self, problem: str, hint: str) -> InputError:
        """Return an error in which `problem` completes the sentence `the formula "TEXT" ...`."""
        return formula_error(self.origin, self.text, problem, hint)


class Floor(NamedTuple):
    """A rule that the column `name` cannot be negative, nor 0 if the rule is `strict`.

    `what` gives the reason in an error, such as "a count" or "a time".
    """

    name: str
    what: str
    strict: bool = False


class Population(NamedTuple):
    """The rows that an analysis uses: those that meet its `conditions`, and have its `label`.

    The label counts as missing in a row that lacks a column that it `needs`.
    """

    label: Column | None
    conditions: tuple[Formula, ...] = ()

    @property
    def schema(self) -> "Schema":
        """A schema that selects these rows, and none of their features."""
        return Schema(self.label, (), conditions=self.conditions)

    @property
    def subject(self) -> str:
        """The name of these rows in messages, such as `"death" where age >= 75`."""
        outcome = as_outcome(self.label)
        return (outcome.subject if outcome else "every row") + where_clause(self.conditions)


class Schema(NamedTuple):
    """The columns of a study, or the part of them that one analysis or model uses.

    The `label` is numeric, or its categories are the classes. `outcomes` are further columns that
    analyses may explain. `missing` has the codes for a missing value in every column. Only rows
    that meet every condition in `where` are used. The `id` says which person a row belongs to.

    `referenced` names the columns for which the file gave a `reference`, even if that is the first
    category. `assumed` names the 0/1 columns in which 1 is taken as the event by default, which the
    value labels of an SPSS or Stata file may contradict.

    The fields from `subgroup_floors` on are in no file's `schema` section. A study's schema has in
    `unlisted` the further columns that its analyses read. One analysis's may have a column of
    `weights`, and one that puts the rows in `groups`. A batch holds those two beside its values.
    Its `conditions` are the analysis's own `where`, which chooses its rows among the study's. A
    model's file does not have them.
    """

    label: Column | None
    features: tuple[Column, ...]
    missing: tuple[str, ...] = ()
    outcomes: tuple[Column, ...] = ()
    id: Column | None = None
    where: tuple[Formula, ...] = ()
    floors: tuple[
        Floor, ...
    ] = ()  # the analyses set these, and every table is checked against them
    referenced: frozenset[str] = frozenset()
    assumed: frozenset[str] = frozenset()
    subgroup_floors: tuple[tuple[Column, Floor], ...] = ()  # each after its `subgroup_column`
    unlisted: tuple[Column, ...] = ()
    weights: Column | None = None
    groups: Column | None = None
    conditions: tuple[Formula, ...] = ()

    @property
    def population(self) -> Population:
        return Population(self.label, self.conditions)

    @property
    def subgroups(self) -> list[tuple[Formula, ...]]:
        """The distinct conditions by which a study's analyses choose their own rows."""
        return [column.conditions for column in self.unlisted if column.conditions]

    @property
    def has_numeric_label(self) -> bool:
        return self.label is not None and not self.label.categories

    @property
    def predicts_classes(self) -> bool:
        """Whether a model with this schema predicts a class, and not a number.

        A survival model has classes for its event, but also a time in `outcomes`, and so does not.
        """
        return bool(self.class_names) and not self.outcomes

    @property
    def columns(self) -> tuple[Column, ...]:
        """The columns of a batch's values, in order: features, outcomes, and any numeric label."""
        columns = self.features + self.outcomes + self.unlisted
        if self.label and not self.label.categories:
            return (*columns, self.label._replace(needs=()))
        return columns

    @property
    def beside_values(self) -> tuple[Column, ...]:
        """The columns of `weights` and `groups`, if there are any."""
        return tuple(column for column in (self.weights, self.groups) if column)

    @property
    def with_beside_values(self) -> tuple[Column, ...]:
        """The `columns`, and then those of `weights` and `groups` that are not among them."""
        others = (column for column in self.beside_values if column not in self.columns)
        return self.columns + tuple(dict.fromkeys(others))

    @property
    def with_label(self) -> tuple[Column, ...]:
        """The features, the outcomes and any label, whether it is numeric or has classes."""
        return (*self.columns, self.label) if self.label and self.label.categories else self.columns

    @property
    def listed(self) -> tuple[Column, ...]:
        """Every column that the schema lists: the id, the features, the outcomes and the label."""
        return (self.id, *self.with_label) if self.id else self.with_label

    @property
    def read(self) -> list[Column]:
        """The table columns needed to compute all its columns and `where`. Some may repeat."""
        in_columns = [source for column in self.listed for source in column.read]
        return columns_read_by(self.where) + in_columns

    def on_complete_rows(self) -> "Schema":
        """Return a copy whose label counts as missing in any row that lacks another column."""
        return self.needing(self.features + self.outcomes + self.beside_values)

    def needing(self, columns: Iterable[Column]) -> "Schema":
        """Return a copy whose label counts as missing in any row that lacks one of `columns`."""
        needs = tuple(column.name for column in columns)
        return self._replace(label=self.label and self.label._replace(needs=needs))

    def with_each(self, change: Callable[[Column], Column]) -> "Schema":
        """Return the schema with `change` applied to every column that it lists."""
        return self._replace(
            label=self.label and change(self.label),
            features=tuple(map(change, self.features)),
            outcomes=tuple(map(change, self.outcomes)),
            id=self.id and change(self.id),
            unlisted=tuple(map(change, self.unlisted)),
        )

    @property
    def class_names(self) -> list[str]:
        return self.label.category_names if self.label else []

    @property
    def classes(self) -> list[int] | list[str]:
        """The names of the classes, as integers if all are written as integers."""
        return as_integers(self.class_names)

    @property
    def strata(self) -> int:
        """The number of classes, or 1 if there are none, since all rows are then one group."""
        return len(self.label.categories) if self.label and self.label.categories else 1

    @property
    def event(self) -> int:
        """The index of the event among two classes, which is the one that is not the reference."""
        return 0 if self.label and self.label.reference_index == 1 else 1

    @property
    def numeric(self) -> list[int]:
        """The indices of the numeric features."""
        return [i for i, feature in enumerate(self.features) if not feature.categories]

    @property
    def categorical(self) -> list[int]:
        """The indices of the categorical features."""
        return [i for i, feature in enumerate(self.features) if feature.categories]


def columns_read_by(formulas: Iterable[Formula]) -> list[Column]:
    """Return the table columns that these formulas are computed from. Some may repeat."""
    return [read for formula in formulas for column in formula.inputs for read in column.read]


def subgroup_column(conditions: tuple[Formula, ...]) -> Column:
    """Return the column that marks the rows which meet an analysis's own conditions.

    Its name begins with a space, which the name of no listed column can.
    """
    return Column(f" where {[condition.text for condition in conditions]}", conditions=conditions)


def where_clause(conditions: Sequence[Formula]) -> str:
    """Return words to follow "rows", such as ` where age >= 75`; or "" if there is no condition."""
    texts = [condition.text for condition in conditions]
    if len(texts) > 1:
        texts = [f"({text})" if " or " in text else text for text in texts]
    return f" where {' and '.join(texts)}" if texts else ""


def is_obvious_event(other: str, event: str) -> bool:
    """Return whether two values are a familiar pair, such as no and yes, with the event second."""
    pair = tuple(normalise(name).removesuffix(".0") for name in (other, event))
    return pair in _OBVIOUS_PAIRS


def in_a_formula(name: str) -> str:
    """Return a column's name as a formula must write it, with backticks if it needs them."""
    return name if name.isidentifier() else f"`{name}`"


def formula_error(origin: str, text: str, problem: str, hint: str) -> InputError:
    return InputError(f"{origin}: the formula {quoted(text)} {problem}", hint)


def as_outcome(label: Column | None) -> Column | None:
    """Return the label, or None if it only groups the rows of a descriptive table.

    Such a label is recognised by having a category for missing values.
    """
    return None if label is None or label.keeps_missing else label


def recoding(column: Column, other: Column) -> list[int | None]:
    """Return, for each category of `column`, the index of the same category in `other`, or None.

    Categories are matched by a shared spelling, or else by name.
    """
    by_spelling = {text: i for i, each in enumerate(other.categories) for text in each.spellings}
    by_name = {name: i for i, name in enumerate(other.category_names)}
    indices = []
    for category in column.categories:
        matches = (by_spelling[text] for text in category.spellings if text in by_spelling)
        indices.append(next(matches, by_name.get(category.name)))
    return indices


def as_integers(names: list[str]) -> list[int] | list[str]:
    """Return the names as integers if all are written as integers, and otherwise unchanged."""
    return [int(name) for name in names] if all(map(_INTEGER.fullmatch, names)) else names


def sort_categories(categories: Sequence[Category]) -> tuple[Category, ...]:
    """Sort as scikit-learn sorts classes: as integers if all are, otherwise as text."""
    keys: Sequence[Any] = as_integers([category.name for category in categories])
    return tuple(categories[i] for i in sorted(range(len(keys)), key=keys.__getitem__))
