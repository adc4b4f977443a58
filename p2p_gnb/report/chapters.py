"""A run's analyses as a reader meets them: each by itself, and side by side."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from p2p_gnb.sections import Content, Medium, Section, Table
from p2p_gnb.text import counted, listed, quoted


class Chapter(NamedTuple):
    """One analysis. A lone model has no `name`, and one with a `failure` has no sections."""

    name: str
    title: str
    outcome: str
    features: int
    settings: Sequence[str]  # those that are not the defaults
    warnings: Sequence[str]
    guarded: Sequence[str] = ()  # all that `min_count` did
    figures: Mapping[str, str] = MappingProxyType({})
    sections: Sequence[Section] = ()
    failure: str = ""
    hint: str = ""

    @property
    def subject(self) -> str:
        return f"{self.title} for {quoted(self.outcome)}" if self.outcome else self.title

    @property
    def summary(self) -> str:
        chosen = f" ({', '.join(self.settings)})" if self.settings else ""
        return f"{self.subject}, with {counted(self.features, 'feature')}{chosen}"


def side_by_side(chapters: Sequence[Chapter], basis: str) -> Section | None:
    """Analyses share a table if they have the same outcome and the same kinds of figure."""
    groups: dict[tuple[str, tuple[str, ...]], list[Chapter]] = {}
    for chapter in chapters:
        if chapter.figures:
            groups.setdefault((chapter.outcome, (*chapter.figures,)), []).append(chapter)
    content: list[Content] = [
        Table(
            [f"For {quoted(outcome)}" if outcome else "Analysis", "Kind", "Features", *titles],
            [[c.name, c.title, f"{c.features:,}", *c.figures.values()] for c in group],
        )
        for (outcome, titles), group in groups.items()
    ]
    notes = [basis] * bool(groups) + [chapter.failure for chapter in chapters if chapter.failure]
    compared = [chapter for chapter in chapters if chapter.figures]
    # What the guard did to all alike, such as leaving rows out, is no reason not to compare.
    alike = set.intersection(*(set(c.guarded) for c in compared)) if compared else set()
    if warned := [c.name for c in compared if set(c.warnings) - alike]:
        notes.append(f"Read the warnings about {listed(warned)} before you compare.")
    section = Section("side-by-side", "Side by side", "", [*content, *notes], Medium.BOTH)
    return section if notes else None
