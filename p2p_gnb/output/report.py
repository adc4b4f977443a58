"""The two HTML reports: `report.html` for this site, and `public-report.html` for anyone.

Each is one self-contained file, with no script and no request to another host. The public report
has nothing about this site's own rows, and says neither which site wrote it nor when.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from p2p_gnb.config.keys import format_key
from p2p_gnb.config.peers import Federation
from p2p_gnb.output import charts
from p2p_gnb.output.chapters import Chapter
from p2p_gnb.output.folder import PUBLIC_REPORT
from p2p_gnb.output.log import LogLine
from p2p_gnb.output.markup import Markup, join, tag
from p2p_gnb.output.receipt import Receipt
from p2p_gnb.sections import Cards, Cell, Charts, Content, Forest, Lines, Medium, Section, Table
from p2p_gnb.util.text import listed

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
_SPREAD = Markup("<!-- spread -->")  # where `with_spread` inserts its table
_MAX_STEPS = 24  # rows of the timeline
_MAX_SPREAD_CLASSES = 16


class RunDetails(NamedTuple):
    """What a report says about the run itself. `site` is empty for the public report."""

    federation: Federation
    site: str
    receipt: Receipt
    released: Sequence[str]
    steps: Sequence[LogLine]
    eligibility: Sequence[Section] = ()
    formulas: Sequence[Section] = ()


def render(
    run: RunDetails, chapters: Sequence[Chapter], overview: Section | None
) -> tuple[bytes, bytes]:
    """Return the bytes of `report.html` and of `public-report.html`."""
    own_bodies = []
    public_bodies = []
    for chapter in chapters:
        sections = _sections(chapter)
        drawn = [_sections_as_html([section], run.site, _prefix(chapter)) for section in sections]
        own_bodies.append(join(drawn))
        public = [html for html, section in zip(drawn, sections, strict=True) if not section.local]
        public_bodies.append(join(public))
    own_page = _page(run, chapters, overview, own_bodies)

    # Each site has its own account of a failure, so the public report only says that there was one.
    public_chapters = []
    public_failures = {}
    for chapter in chapters:
        failure = f"{chapter.name} has no result" if chapter.failure else ""
        public_chapters.append(chapter._replace(failure=failure, hint=""))
        public_failures[chapter.failure] = failure
    if overview:
        content = [public_failures.get(c, c) if isinstance(c, str) else c for c in overview.content]
        overview = overview._replace(content=content)
    return own_page, _page(run._replace(site=""), public_chapters, overview, public_bodies)


def with_spread(page: bytes, classes: Sequence[str], rows: Mapping[str, Sequence[int]]) -> bytes:
    """Return a report with a table of each peer's training rows by class added to it.

    Only `p2p-gnb local` can do this, since in a real federation no site knows the others' counts.
    """
    most = max(1, *(count for counts in rows.values() for count in counts))
    lines: list[list[str | Cell]] = [
        [
            name,
            *(Cell(f"{n:,}", shade=n / most) for n in counts[:_MAX_SPREAD_CLASSES]),
            f"{sum(counts):,}",
        ]
        for name, counts in rows.items()
    ]
    spread = Section(
        "spread",
        "How the classes were spread",
        "Training rows at each peer. In a real federation no site would see this table.",
        [Table(["Peer", *classes[:_MAX_SPREAD_CLASSES], "All"], lines, "heat")],
    )
    return page.replace(_SPREAD.encode(), _sections_as_html([spread]).encode())


def _page(
    run: RunDetails, chapters: Sequence[Chapter], overview: Section | None, bodies: Sequence[Markup]
) -> bytes:
    first = chapters[0]
    if first.name:
        title = "A study"
        noun = "analyses" if len(chapters) > 1 else "analysis"
        subject = f"The {noun} {listed([chapter.name for chapter in chapters])}"
        analyses = [
            _sections_as_html([overview] if overview else []),
            *map(_article, chapters, bodies),
        ]
    else:
        title = f"A model of {first.outcome}" if first.outcome else first.title
        subject = first.subject
        analyses = [_warnings(first.warnings), *bodies]
    title = run.federation.name or title
    about = f"{subject}, computed jointly by {listed(list(run.receipt.members), 6)}. "
    closing = [
        *run.formulas,
        Section("privacy", "What this run released", "", [Lines(run.released)]),
        _members(run),
    ]
    if run.site:
        closing.append(_timeline(run))
    body = [
        tag("header", tag("h1", title), tag("p.lead", about, _badges(run.receipt, chapters))),
        _sections_as_html(run.eligibility),
        analyses,
        _SPREAD,
        _sections_as_html(closing),
        _footer(run),
    ]
    style = Markup(Path(__file__).with_name("report.css").read_text("utf-8"))
    return join(Markup(_HEAD), tag("title", title), tag("style", style), tag("body", body)).encode()


def _footer(run: RunDetails) -> Markup:
    text = f"Run {run.receipt.run.hex()[:8]}, reported by p2p-gnb {run.receipt.version}. "
    if run.site:
        text += (
            f"This is {run.site}'s own report; {PUBLIC_REPORT} omits what only that site knows. "
        )
    command = tag("code", "p2p-gnb verify DIR --config peers.yaml")
    return tag("footer", text, "To check the result files: ", command)


def _badges(receipt: Receipt, chapters: Sequence[Chapter]) -> Markup:
    signed = tag("span.badge.good", f"signed by all {len(receipt.members)} sites", id="receipt")
    if receipt.unsigned:
        late = f"receipt incomplete: {listed(receipt.unsigned)} did not sign"
        signed = tag("span.badge.bad", late, id="receipt")
    if failed := listed([chapter.name for chapter in chapters if chapter.failure]):
        return join(signed, " ", tag("span.badge.bad", f"no result for {failed}"))
    return signed


def _prefix(chapter: Chapter) -> str:
    """Return the prefix of the HTML ids in an analysis's chapter, or "" for a single model."""
    return f"{chapter.name.replace(' ', '+')}/" if chapter.name else ""


def _article(chapter: Chapter, body: Markup) -> Markup:
    warnings = list(chapter.warnings)
    if chapter.failure:
        warnings.append(f"The analysis {chapter.failure}")
        if chapter.hint:
            warnings.append(chapter.hint)
    return tag(
        "article",
        tag("h2", chapter.name),
        tag("p.lead", f"{chapter.summary}."),
        _warnings(warnings),
        body,
        id=_prefix(chapter),
    )


def _sections(chapter: Chapter) -> list[Section]:
    sections = list(chapter.sections)
    if chapter.guarded and not chapter.failure:
        lead = "The guard is the rule against small cells, which privacy.min_count sets."
        notes = Lines(_sentences(chapter.guarded))
        sections.append(
            Section("guarded", "What min_count did to protect small groups", lead, [notes])
        )
    return sections


def _warnings(warnings: Sequence[str]) -> Markup:
    sentences = [tag("li", sentence) for sentence in _sentences(warnings)]
    return tag("ul.warnings", sentences) if sentences else join()


def _sentences(texts: Sequence[str]) -> list[str]:
    return [f"{text[0].upper()}{text[1:]}." for text in texts]


def _members(run: RunDetails) -> Section:
    rows: list[list[str | Cell]] = []
    for peer in run.federation.peers:
        if peer.name not in run.receipt.members:
            role = "absent" if peer.is_site else peer.role
        elif peer.name in run.receipt.signatures:
            role = "signed the results"
        else:
            role = "did not sign"
        rows.append([peer.name, role, Cell(format_key(peer.public_key), code=True)])
    lead = "A site's signature says that it holds exactly these results."
    table = Table(["Peer", "Role", "Public key"], rows, "words")
    return Section("members", "Who took part", lead, [table])


def _timeline(run: RunDetails) -> Section:
    steps = list(run.steps)
    if len(steps) > _MAX_STEPS:
        del steps[_MAX_STEPS // 2 : -_MAX_STEPS // 2]
    times = [datetime.fromisoformat(step.time) for step in steps]
    rows = [
        [f"{(time - times[0]).total_seconds():,.2f} s", step.text]
        for time, step in zip(times, steps, strict=True)
    ]
    began = f"{run.site} started on {times[0]:%Y-%m-%d at %H:%M:%S} UTC." if times else ""
    return Section("timeline", "Timeline", began, [Table(["Elapsed", "Event"], rows, "words")])


def _sections_as_html(sections: Iterable[Section], site: str = "", prefix: str = "") -> Markup:
    """Return the sections that are meant for the report, as HTML.

    A section about this site's own rows is marked as known only at `site`. Within a study's
    chapter, `prefix` goes before each HTML id and makes the headings one level lower.
    """
    return join(_section(s, site, prefix) for s in sections if Medium.PAGE in s.medium)


def _section(section: Section, site: str, prefix: str) -> Markup:
    content = [_drawn(item, prefix) for item in section.content]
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
        case Table():
            return _table(content)
        case Charts(drawings, legend):
            key = charts.legend(legend) if legend else ""
            return join(key, tag("div.charts", map(charts.line_chart, drawings)))
        case Forest():
            return charts.forest_plot(content)


def _table(table: Table) -> Markup:
    aligned = [".text" if i < table.text_columns else "" for i in range(len(table.header))]
    headings = [
        tag(f"th{alignment}", name, scope="col")
        for name, alignment in zip(table.header, ["", *aligned[1:]], strict=True)
    ]
    body = [
        tag("tr", _row_heading(first), map(_cell, rest, aligned[1:])) for first, *rest in table.rows
    ]
    head = tag("thead", tag("tr", headings))
    return tag("div.scroll", tag(f"table.{table.style}", head, tag("tbody", body)))


def _row_heading(cell: str | Cell) -> Markup:
    is_indented = isinstance(cell, Cell) and cell.indented
    return tag("th.indented" if is_indented else "th", _inside(cell), scope="row")


def _cell(cell: str | Cell, alignment: str) -> Markup:
    if isinstance(cell, str) or cell.shade is None:
        return tag(f"td{alignment}", _inside(cell))
    classes = ".red" if cell.bad else ".blue"
    if cell.shade > 0.6:
        classes += ".deep"
    return tag(f"td{classes}", _inside(cell), style=f"--share:{cell.shade:.2f}")


def _inside(cell: str | Cell) -> str:
    if isinstance(cell, str):
        return cell
    text = tag("code", cell.text) if cell.code else cell.text
    return join(text, " ", tag("small", cell.note)) if cell.note else text
