"""Sections as HTML."""

from collections.abc import Iterable

from p2p_gnb.report import charts, forest
from p2p_gnb.report.markup import Markup, join, tag
from p2p_gnb.sections import Cards, Cell, Charts, Content, Forest, Lines, Medium, Section, Table


def of_sections(sections: Iterable[Section], site: str = "", prefix: str = "") -> Markup:
    """`site` holds the local ones. Within a study's chapter, anchors take a `prefix`, and
    headings are a level lower."""
    return join(_section(s, site, prefix) for s in sections if Medium.PAGE in s.medium)


def _section(section: Section, site: str, prefix: str) -> Markup:
    content = [_drawn(each, prefix) for each in section.content]
    if not section.title:
        return join(content)
    badge = [" ", tag("span.badge", f"known only at {site}")] if section.local else ""
    heading = tag("h3" if prefix else "h2", section.title, badge)
    lead = tag("p.lead", section.lead) if section.lead else ""
    return tag("section", heading, lead, content, id=prefix + section.key)


def _drawn(content: Content, prefix: str) -> Markup:
    match content:
        case str():
            return tag("p", content)
        case Lines(lines):
            return tag("ul", [tag("li", line) for line in lines])
        case Cards(cards):
            boxes = [
                tag("div.card", title, tag("b", value, id=prefix + key), tag("small", note))
                for key, title, value, note in cards
            ]
            return tag("div.cards", boxes)
        case Table(header, rows, style):
            head = tag("thead", tag("tr", [tag("th", name, scope="col") for name in header]))
            body = [
                tag("tr", tag("th", _inside(first), scope="row"), map(_cell, rest))
                for first, *rest in rows
            ]
            return tag("div.scroll", tag(f"table.{style}", head, tag("tbody", body)))
        case Charts(drawings, legend):
            key = charts.legend(legend) if legend else ""
            return join(key, tag("div.charts", map(charts.drawn, drawings)))
        case Forest():
            return forest.drawn(content)


def _cell(cell: str | Cell) -> Markup:
    if isinstance(cell, str) or cell.shade is None:
        return tag("td", _inside(cell))
    classes = (".red" if cell.bad else ".blue") + (".deep" if cell.shade > 0.6 else "")
    return tag(f"td{classes}", _inside(cell), style=f"--share:{cell.shade:.2f}")


def _inside(cell: str | Cell) -> str:
    if isinstance(cell, str):
        return cell
    text = tag("code", cell.text) if cell.code else cell.text
    return join(text, " ", tag("small", cell.note)) if cell.note else text
