"""A run's results arranged for a reader, one chapter for each analysis, and as terminal text."""

import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from types import MappingProxyType
from typing import NamedTuple

from p2p_gnb.analyses.effects import EffectsSummary
from p2p_gnb.sections import Cards, Cell, Charts, Content, Forest, Lines, Medium, Section, Table
from p2p_gnb.util.text import counted, printable, quoted

_WIDTH = 96  # of the terminal, in characters
_SEPARATOR = "  "


class Chapter(NamedTuple):
    """Everything that is shown about one analysis.

    `name` is empty if the run has a single model rather than a study. An analysis that has a
    `failure` has no sections.
    """

    name: str
    title: str
    outcome: str
    features: int
    settings: Sequence[str]  # only those that differ from the defaults
    warnings: Sequence[str]
    guarded: Sequence[str] = ()  # notes on everything that `min_count` did
    figures: Mapping[str, str] = MappingProxyType({})
    sections: Sequence[Section] = ()
    failure: str = ""
    hint: str = ""
    conditions: Sequence[str] = ()  # those that its rows meet, besides the schema's
    grouped_by: str = ""  # the column by which a description is grouped
    rows: int | None = None  # how many it used
    effects: EffectsSummary | None = None

    @property
    def conditions_cell(self) -> str | Cell:
        return Cell("; ".join(self.conditions), code=True) if self.conditions else ""

    @property
    def subject(self) -> str:
        return f"{self.title} for {quoted(self.outcome)}" if self.outcome else self.title

    @property
    def summary(self) -> str:
        chosen = f" ({', '.join(self.settings)})" if self.settings else ""
        return f"{self.subject}, with {counted(self.features, 'feature')}{chosen}"


def run_as_text(chapters: Sequence[Chapter], overview: Section | None) -> str:
    """Return the results that all members share, as text.

    A study's overview comes last, so that it stays on the screen.
    """
    parts = []
    for chapter in chapters:
        if text := sections_as_text(section for section in chapter.sections if not section.local):
            heading = printable(f"== {chapter.name}: {chapter.summary}")
            parts += [heading, text] if chapter.name else [text]
    if overview:
        parts += [f"== {overview.title}", *map(_drawn, overview.content)]
    return "\n\n".join(part for part in parts if part)


def site_as_text(chapters: Sequence[Chapter]) -> list[str]:
    """Return the results that only this site knows, as a text for each analysis that has any."""
    texts = []
    for chapter in chapters:
        if text := sections_as_text(section for section in chapter.sections if section.local):
            texts.append(f"{printable(chapter.name)}: {text}" if chapter.name else text)
    return texts


def sections_as_text(sections: Iterable[Section]) -> str:
    """Return the sections that are meant for a terminal, as text."""
    parts = []
    for section in sections:
        if Medium.TERMINAL in section.medium:
            opening = ". ".join(text for text in (section.title, section.lead) if text)
            parts += [_drawn(opening), *map(_drawn, section.content)]
    return "\n\n".join(part for part in parts if part)


def _drawn(content: Content) -> str:
    match content:
        case str():
            # A name such as "last-year" must stay on one line.
            return textwrap.fill(printable(content), _WIDTH, break_on_hyphens=False)
        case Lines(lines):
            return "\n".join(map(printable, lines))
        case Cards(cards):
            return _aligned([[card.title, card.value] for card in cards])
        case Table(header, rows, style, text_columns):
            # These tables are never divided, since an estimate belongs beside its interval.
            body = [[_cell_text(cell) for cell in row] for row in rows]
            return _aligned([header, *body], text_columns, ends_in_words=style == "words")
        case Charts() | Forest():
            return ""


def _cell_text(cell: str | Cell) -> str:
    if isinstance(cell, str):
        return cell
    text = f"  {cell.text}" if cell.indented else cell.text
    return f"{text} ({cell.note})" if cell.note else text


def table_as_text(rows: Sequence[Sequence[str]]) -> str:
    """Return a table as aligned text. The first row holds the headings.

    A table that is too wide for a terminal continues below in further blocks, each of which repeats
    the first column. Neighbouring columns whose headings begin with the same word, such as an
    analysis's name, stay in one block if they fit.
    """
    widths = _column_widths([[printable(cell) for cell in row] for row in rows])

    def fits(columns: list[int]) -> bool:
        return widths[0] + sum(len(_SEPARATOR) + widths[i] for i in columns) <= _WIDTH

    groups = []
    for _, neighbours in groupby(range(1, len(widths)), lambda i: rows[0][i].partition(" ")[0]):
        group = list(neighbours)
        groups += [group] if fits(group) else [[i] for i in group]
    blocks: list[list[int]] = [[]]
    for group in groups:
        if blocks[-1] and not fits(blocks[-1] + group):
            blocks.append([])
        blocks[-1] += group
    return "\n\n".join(
        _aligned([[row[i] for i in (0, *block)] for row in rows]) for block in blocks
    )


def _aligned(
    rows: Sequence[Sequence[str]], text_columns: int = 1, ends_in_words: bool = False
) -> str:
    """Align the first `text_columns` left, and the last if `ends_in_words`; the rest right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = _column_widths(cells)
    lines = []
    for row in cells:
        padded = []
        for i, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - _width(cell))
            is_left = i < text_columns or (ends_in_words and i == len(row) - 1)
            padded.append(cell + padding if is_left else padding + cell)
        lines.append(_SEPARATOR.join(padded).rstrip())
    return "\n".join(lines)


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(_width(row[i]) for row in rows) for i in range(len(rows[0]))]


def _width(text: str) -> int:
    """Return a text's width on a terminal: 0 for a combining mark, and 2 for a wide character."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
