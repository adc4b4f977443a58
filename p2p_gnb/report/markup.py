"""HTML in which text is escaped unless it is already markup."""

from collections.abc import Iterable

from p2p_gnb.text import printable

# As `html.escape` has them. That module also loads every named entity, which slows a node's start.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&#x27;"})


class Markup(str):
    """Safe to put in a page as it is."""


Nested = str | Iterable["Nested"]


def join(*parts: Nested) -> Markup:
    return Markup(_rendered(parts))


def _rendered(part: Nested) -> str:
    if isinstance(part, str):
        return part if isinstance(part, Markup) else printable(part).translate(_ESCAPES)
    return "".join([_rendered(each) for each in part])


def tag(name: str, *children: Nested, **attributes: str | float) -> Markup:
    """`name` may carry classes, as in `td.number`. In an attribute, `_` stands for `-`."""
    name, _, classes = name.partition(".")
    start = f'{name} class="{classes.replace(".", " ")}"' if classes else name
    for key, value in attributes.items():
        text = value.translate(_ESCAPES) if isinstance(value, str) else value
        start += f' {key.replace("_", "-")}="{text}"'
    return Markup(f"<{start}>{_rendered(children)}</{name}>")
