"""An analysis's entry in `peers.yaml`, and the columns of the schema that it chooses."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.federation.element import Element, Fields, suggest
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import MAX_CLASSES, Column, Schema, Takes, in_a_formula
from p2p_gnb.text import quoted, trimmed

MAX_GROUPS = 100
EVERYONE = "all"  # in a table, the group of all the rows


class Entry(NamedTuple):
    """`schema` is the whole study's, and `model` opens the file that an element names.

    It returns the file's absolute path too. `tests_effects` is whether a table of effects follows
    the study's evaluation, unless its entry says otherwise.
    """

    element: Element
    fields: Fields
    schema: Schema
    model: Callable[[Element], tuple[Predictor, str]]
    tests_effects: bool

    def features(self, known: tuple[Column, ...], among: str = "features") -> tuple[Column, ...]:
        """They keep the schema's order, so that an array's columns mean one thing everywhere."""
        if not (given := self.fields.get("features")):
            return known
        by_name, chosen = _by_name(known), set()
        for item in given.items():
            if (feature := _named(item, by_name, among)) in chosen:
                raise item.error(f"{quoted(feature.name)} is listed twice", "remove one of the two")
            chosen.add(feature)
        if not chosen:
            raise given.error("there are no features", "remove the key to use them all")
        return tuple(feature for feature in known if feature in chosen)

    def column(self, key: str) -> Column:
        return _named(self.fields[key], _by_name(self.schema.with_label), "columns")

    def grouping(self) -> Column:
        """The column that `by` names."""
        by, given = self.column("by"), self.fields["by"]
        if not 1 <= len(by.categories) <= MAX_GROUPS:
            raise given.error(
                f"`by` needs a column with 1 to {MAX_GROUPS} categories, and {quoted(by.name)} has "
                f"{len(by.categories) or 'none'}",
                "list its `categories` in the schema, or choose another column",
            )
        if any(category.name == EVERYONE for category in by.categories):
            raise given.error(
                f"{quoted(by.name)} has a category {quoted(EVERYONE)}, which is the table's word "
                "for every group",
                f"rename it in the schema, as in `categories: {{every: [{EVERYONE}], ...}}`",
            )
        return by

    def outcome(self, takes: Takes, named_by: str = "outcome") -> Column:
        schema, outcome = self.schema, self.schema.label
        if given := self.fields.get(named_by):
            outcome = _named(given, _by_name([schema.label, *schema.outcomes]), "label or outcomes")
        if outcome is None:
            raise self.element.error(
                "the schema has no label to predict",
                "add `label` and `classes` to the schema, or name one of its `outcomes` as "
                f"`{named_by}`",
            )
        where, name, count = given or self.element, quoted(outcome.name), len(outcome.categories)
        key = "classes" if outcome == schema.label else "categories"
        if count and Takes.CLASSES not in takes:
            is_last = f"{in_a_formula(outcome.name)} == {outcome.category_names[-1]!r}"
            raise where.error(
                f"this model's outcome must be a number, and {name} has {key}",
                f"if it holds numbers, remove its `{key}` from the schema; or else add an outcome "
                f"with `formula: {flow(is_last)}`",
            )
        if (count or Takes.NUMBER not in takes) and not 2 <= count <= MAX_CLASSES:
            raise where.error(
                f"a classifier's outcome needs from 2 to {MAX_CLASSES} {key}, and {name} has "
                f"{count or 'none'}",
                f"list its `{key}` in the schema, or choose another outcome",
            )
        return outcome


def _by_name(columns: Iterable[Column | None]) -> dict[str, Column]:
    return {column.name: column for column in columns if column}


def _named(element: Element, known: dict[str, Column], among: str) -> Column:
    if (name := trimmed(element.text())) not in known:
        hint = "list it under `outcomes` in the schema"
        hint = f"{suggest(name, known)} (or list it in the schema)" if known else hint
        raise element.error(f"{quoted(name)} is not among the schema's {among}", hint)
    return known[name]
