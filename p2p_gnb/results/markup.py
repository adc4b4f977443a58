"""HTML in which text is escaped unless it is already markup."""

from collections.abc import Iterable, Sequence
from html import escape

from p2p_gnb.text import printable


class Markup(str):
    """Safe to put in a page as it is."""


Content = str | Iterable["Content"]


def join(*parts: Content) -> Markup:
    return Markup(_rendered(parts))


def _rendered(part: Content) -> str:
    if isinstance(part, str):
        return part if isinstance(part, Markup) else escape(printable(part))
    return "".join([_rendered(each) for each in part])


def tag(name: str, *children: Content, **attributes: str | float) -> Markup:
    """`name` may carry classes, as in `td.number`. In an attribute, `_` stands for `-`."""
    name, _, classes = name.partition(".")
    start = f'{name} class="{classes.replace(".", " ")}"' if classes else name
    for key, value in attributes.items():
        start += f' {key.replace("_", "-")}="{escape(value) if isinstance(value, str) else value}"'
    return Markup(f"<{start}>{_rendered(children)}</{name}>")


def table(
    header: Sequence[Content], rows: Iterable[Sequence[Content]], kind: str = "figures"
) -> Markup:
    """The first cell of each row heads it. A cell that is already a `<td>` is kept."""

    def cell(content: Content) -> Content:
        whole = isinstance(content, Markup) and content.startswith("<td")
        return content if whole else tag("td", content)

    head = tag("thead", tag("tr", [tag("th", name, scope="col") for name in header]))
    body = [tag("tr", tag("th", first, scope="row"), map(cell, rest)) for first, *rest in rows]
    return tag("div.scroll", tag(f"table.{kind}", head, tag("tbody", body)))


def shaded(text: str, share: float, hue: str = "blue") -> Markup:
    """A table cell whose depth of colour shows a share."""
    return tag(f"td.{hue}{'.deep' if share > 0.6 else ''}", text, style=f"--share:{share:.2f}")


def section(name: str, title: Content, explanation: str, *content: Content) -> Markup:
    lead = tag("p.lead", explanation) if explanation else ""
    return tag("section", tag("h2", title), lead, *content, id=name)


def percent(share: float | None) -> str:
    return "–" if share is None else f"{share:.1%}"


def decimal(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"
