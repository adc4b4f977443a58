"""The `schema` section, to and from plain data. Model files hold the same section."""

from collections.abc import Iterable
from typing import Any

from p2p_gnb.federation.element import Element, suggest
from p2p_gnb.federation.schema import (
    MAX_CATEGORIES,
    MAX_CLASSES,
    MAX_FEATURES,
    MAX_MAGNITUDE,
    MAX_OUTCOMES,
    Category,
    Column,
    Schema,
    sort_categories,
)
from p2p_gnb.text import quoted, trimmed


def read_schema(element: Element) -> Schema:
    labelled = ["label", "classes"] if element.get("label") or element.get("classes") else []
    keys = "label", "classes", "features", "outcomes", "missing"
    fields = element.fields(*keys, required=[*labelled, "features"])
    label = None
    if labelled:
        label = _with_categories(_column(fields["label"]), fields["classes"], MAX_CLASSES)
        label = _with_reference(label, fields["label"])
        if len(label.categories) < 2:
            raise fields["classes"].error("there must be at least two classes")
    features = _columns(fields["features"], 1, MAX_FEATURES)
    outcomes = _columns(fields["outcomes"], 0, MAX_OUTCOMES) if "outcomes" in fields else []
    columns = [*([(fields["label"], label)] if label else []), *features, *outcomes]
    _refuse_repeats((entry, (column.name, *column.aliases)) for entry, column in columns)
    return Schema(
        label,
        tuple(column for _, column in features),
        _texts(fields.get("missing")),
        tuple(column for _, column in outcomes),
    )


def _columns(element: Element, least: int, most: int) -> list[tuple[Element, Column]]:
    if not least <= len(entries := element.items()) <= most:
        raise element.error(f"there must be from {least} to {most:,} {element.key}")
    return [(e, _with_reference(_column(e, "categories", "bounds"), e)) for e in entries]


def _column(element: Element, *more: str) -> Column:
    if not isinstance(element.value, dict):
        return Column(_name(element))
    fields = element.fields("name", "aliases", "missing", "reference", *more, required=["name"])
    column = Column(
        _name(fields["name"]), _texts(fields.get("aliases")), _texts(fields.get("missing"))
    )
    if "categories" in fields and "bounds" in fields:
        raise element.error(f"{quoted(column.name)} has both categories and bounds", "keep one")
    if "categories" in fields:
        return _with_categories(column, fields["categories"], MAX_CATEGORIES)
    if "bounds" in fields:
        ends = [end.number(-MAX_MAGNITUDE, MAX_MAGNITUDE) for end in fields["bounds"].items()]
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise fields["bounds"].error("bounds must be [lowest, highest]")
        return column._replace(bounds=(ends[0], ends[1]))
    return column


def _with_categories(column: Column, element: Element, most: int) -> Column:
    if isinstance(element.value, dict):
        entries = list(element.value.values())
        found = [
            Category(_name(entry._replace(value=name)), () if entry.null else _texts(entry))
            for name, entry in element.value.items()
        ]
    else:
        entries = element.items()
        found = [Category(_name(entry)) for entry in entries]
    if not 1 <= len(found) <= most:
        raise element.error(f"{element.key} must have from 1 to {most:,} entries")
    pairs = list(zip(entries, found, strict=True))
    _refuse_repeats((entry, [category.name]) for entry, category in pairs)
    _refuse_repeats((entry, category.spellings) for entry, category in pairs)
    categories = sort_categories(found)
    return column._replace(categories=categories, reordered=[*categories] != found)


def _with_reference(column: Column, element: Element) -> Column:
    if not (given := element.get("reference")):
        return column
    names = [category.name for category in column.categories]
    if (name := _name(given)) not in names:
        hint = suggest(name, names) if names else "list its `categories`, or remove `reference`"
        raise given.error(f"{quoted(name)} is not a category of {quoted(column.name)}", hint)
    return column if name == names[0] else column._replace(reference=name)


def _name(element: Element) -> str:
    if not (name := trimmed(element.text())):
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


def plain_schema(schema: Schema) -> dict[str, Any]:
    """The inverse of `read_schema`."""
    label = schema.label
    entries = {
        "label": label and plain_column(label._replace(categories=())),
        "classes": label and _plain_categories(label.categories),
        "missing": list(schema.missing),
        "outcomes": [plain_column(outcome) for outcome in schema.outcomes],
        "features": [plain_column(feature) for feature in schema.features],
    }
    return {key: value for key, value in entries.items() if value}


def plain_column(column: Column) -> str | dict[str, Any]:
    details = {
        "aliases": list(column.aliases),
        "missing": list(column.missing),
        "categories": _plain_categories(column.categories),
        "bounds": list(column.bounds or ()),
        "reference": column.reference,
    }
    given = {key: value for key, value in details.items() if value}
    return {"name": column.name, **given} if given else column.name


def _plain_categories(categories: tuple[Category, ...]) -> list[str] | dict[str, list[str]]:
    if any(category.values for category in categories):
        return {category.name: list(category.values) for category in categories}
    return [category.name for category in categories]
