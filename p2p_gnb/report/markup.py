"""HTML in which text is escaped unless it is already markup."""

from collections.abc import Iterable
from html import escape

from p2p_gnb.text import printable


class Markup(str):
    """Safe to put in a page as it is."""


Nested = str | Iterable["Nested"]


def join(*parts: Nested) -> Markup:
    return Markup(_rendered(parts))


def _rendered(part: Nested) -> str:
    if isinstance(part, str):
        return part if isinstance(part, Markup) else escape(printable(part))
    return "".join([_rendered(each) for each in part])


def tag(name: str, *children: Nested, **attributes: str | float) -> Markup:
    """`name` may carry classes, as in `td.number`. In an attribute, `_` stands for `-`."""
    name, _, classes = name.partition(".")
    start = f'{name} class="{classes.replace(".", " ")}"' if classes else name
    for key, value in attributes.items():
        start += f' {key.replace("_", "-")}="{escape(value) if isinstance(value, str) else value}"'
    return Markup(f"<{start}>{_rendered(children)}</{name}>")
