"""An analysis's entry in `peers.yaml`, and the columns of the schema that it chooses."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from p2p_gnb.config.element import Element, Fields, suggest
from p2p_gnb.config.schema import Column, Schema
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.util.text import normalise, quoted, trimmed

MAX_GROUPS = 100
ALL_GROUPS = "all"  # a result table's name for the group of all the rows


class Entry(NamedTuple):
    """One analysis's entry in `peers.yaml`, with what is needed to read it."""

    element: Element  # the entry as a whole, for an error that names its line
    fields: Fields  # its keys
    schema: Schema  # the whole study's
    # Opens the model file that an element names, and returns the model and its absolute path.
    model: Callable[[Element], tuple[Predictor, str]]
    tests_effects: bool  # the default of `tested`: whether `evaluation` applies to a regression

    def features(self, known: tuple[Column, ...], among: str = "features") -> tuple[Column, ...]:
        """Return the columns that the `features` key picks from `known`; by default, all of them.

        They keep the order of `known`, so that an array's columns mean the same at every site.
        `among` is what an error calls the known columns.
        """
        listing = self.fields.get("features")
        if not listing:
            return known
        by_name = _by_name(known)
        chosen = set()
        for item in listing.items():
            feature = _look_up(item, by_name, among)
            if feature in chosen:
                raise item.error(f"{quoted(feature.name)} is listed twice", "remove one of the two")
            chosen.add(feature)
        if not chosen:
            raise listing.error(
                "`features` is empty", "list some, or remove the key to use them all"
            )
        return tuple(feature for feature in known if feature in chosen)

    def without(self, column: Column, key: str, features: tuple[Column, ...]) -> tuple[Column, ...]:
        """Return the `features` less the `column` that `key` gives another role. Some must stay."""
        others = tuple(feature for feature in features if feature.name != column.name)
        if not others:
            problem = f"{quoted(column.name)} is named by `{key}`, which leaves no feature"
            raise self.fields[key].error(problem, "list other `features`")
        return others

    @staticmethod
    def feature(element: Element, schema: Schema) -> Column:
        """Return the one of an analysis's features, in its `schema`, that an element names."""
        name = trimmed(element.text())
        features = _by_name(schema.features)
        if name not in features:
            problem = f"{quoted(name)} is not among this analysis's features"
            raise element.error(problem, suggest(name, features))
        return features[name]

    def column(self, key: str) -> Column:
        """Return the feature, outcome or label that the entry names under `key`."""
        return _look_up(self.fields[key], _by_name(self.schema.with_label), "columns")

    def any_column(self, key: str, any_text: bool = False) -> Column:
        """Return the column that the entry names under `key`, which the schema need not list.

        One that it does not list is read as numbers, or with `any_text` as names.
        """
        name = trimmed(self.fields[key].text())
        listed = {normalise(column.name): column for column in self.schema.listed}
        column = _by_name(self.schema.listed).get(name) or listed.get(normalise(name))
        if column is None:
            return Column(name, any_text=any_text)
        return column._replace(any_text=any_text) if column is self.schema.id else column

    def grouping(self) -> Column:
        """Return the categorical column that the `by` key names."""
        column = self.column("by")
        if not 1 <= len(column.categories) <= MAX_GROUPS:
            raise self.fields["by"].error(
                f"`by` needs a column with 1 to {MAX_GROUPS} categories, and "
                f"{quoted(column.name)} has {len(column.categories) or 'none'}",
                "list its `categories` in the schema, or choose another column",
            )
        if any(category.name == ALL_GROUPS for category in column.categories):
            raise self.fields["by"].error(
                f"{quoted(column.name)} has a category {quoted(ALL_GROUPS)}, which is the name "
                "that the results give to all groups together",
                f"rename it in the schema, as in `categories: {{every: [{ALL_GROUPS}], ...}}`",
            )
        return column

    def label(self, key: str) -> Column:
        """Return the outcome column that the entry names under `key`; by default, the label."""
        schema = self.schema
        if element := self.fields.get(key):
            known = _by_name([schema.label, *schema.outcomes])
            return _look_up(element, known, "label or outcomes")
        if schema.label is None:
            raise self.element.error(
                "the schema has no label to predict",
                f"add `label` and `classes` to the schema, or name one of its `outcomes` as "
                f"`{key}`",
            )
        return schema.label


def _by_name(columns: Iterable[Column | None]) -> dict[str, Column]:
    return {column.name: column for column in columns if column}


def _look_up(element: Element, known: dict[str, Column], among: str) -> Column:
    name = trimmed(element.text())
    if name not in known:
        hint = "list it under `outcomes` in the schema"
        if known:
            hint = f"{suggest(name, known)} (or list it in the schema)"
        raise element.error(f"{quoted(name)} is not among the schema's {among}", hint)
    return known[name]
