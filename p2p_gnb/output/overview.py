"""A study's analyses side by side: an exposure's effect in each model, metrics and failures."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from p2p_gnb.analyses.effects import Effect, EffectsSummary, forest_plot, format_p_value
from p2p_gnb.output.chapters import Chapter
from p2p_gnb.sections import Cell, Content, Medium, Section, Table, significant, span
from p2p_gnb.util.text import counted, listed, quoted


class _Model(NamedTuple):
    chapter: Chapter
    summary: EffectsSummary


def side_by_side(chapters: Sequence[Chapter], basis: str) -> Section | None:
    """Return a study's overview, or None if it has nothing to compare and no failure.

    `basis` is a sentence that says which rows the metrics come from.
    """
    content = [*_effects(chapters), *_metrics(chapters, basis)]
    content += [chapter.failure for chapter in chapters if chapter.failure]
    compared = [chapter for chapter in chapters if chapter.figures or chapter.effects]
    if content and compared:
        # What `min_count` did to all alike, such as leaving rows out, is no reason not to compare.
        common = set.intersection(*(set(c.guarded) for c in compared))
        if warned := [c.name for c in compared if set(c.warnings) - common]:
            content.append(f"Read the warnings about {listed(warned)} before you compare.")
    return Section("side-by-side", "Side by side", "", content, Medium.BOTH) if content else None


def _metrics(chapters: Sequence[Chapter], basis: str) -> Iterator[Content]:
    """Yield a table for each set of analyses that have the same outcome and the same metrics."""
    groups: dict[tuple[str, tuple[str, ...]], list[Chapter]] = {}
    for chapter in chapters:
        if chapter.figures:
            groups.setdefault((chapter.outcome, tuple(chapter.figures)), []).append(chapter)
    for (outcome, titles), group in groups.items():
        yield Table(
            [f"For {quoted(outcome)}" if outcome else "Analysis", "Kind", "Features", *titles],
            [[c.name, c.title, f"{c.features:,}", *c.figures.values()] for c in group],
            "metrics",
        )
    if groups:
        yield basis


def _effects(chapters: Sequence[Chapter]) -> Iterator[Content]:
    """Yield a table and a plot for each outcome, exposure and scale, such as odds or hazards."""
    by_outcome: dict[str, list[_Model]] = {}
    for chapter in chapters:
        if summary := chapter.effects:
            by_outcome.setdefault(summary.outcome, []).append(_Model(chapter, summary))
    groupings = [chapter.grouped_by for chapter in chapters if chapter.grouped_by]
    for models in by_outcome.values():
        for exposure in _exposures([model.summary for model in models], groupings):
            by_scale: dict[str, list[_Model]] = {}
            for model in models:
                if model.summary.by_feature.get(exposure):
                    by_scale.setdefault(model.summary.ratio, []).append(model)
            for alike in by_scale.values():
                yield from _compared(alike, exposure)


def _exposures(summaries: Sequence[EffectsSummary], groupings: Sequence[str]) -> list[str]:
    """Return the features that one outcome's models seem to be about. There is usually one."""
    features = [list(summary.by_feature) for summary in summaries]
    named = [summary.exposure for summary in summaries if summary.exposure]
    crude = [
        names[0]
        for names, summary in zip(features, summaries, strict=True)
        if len(names) == 1 and not summary.covariates
    ]
    described = [name for name in groupings if any(name in names for names in features)]
    shared = [name for name in features[0] if all(name in names for names in features)]
    if len(shared) > 1:
        shared = []
    return list(dict.fromkeys(named or crude or described or shared))


def _compared(models: Sequence[_Model], exposure: str) -> Iterator[Content]:
    """Yield the exposure's terms in models that have one outcome and one scale."""
    outcome, ratio = models[0].summary.outcome, models[0].summary.ratio
    terms = {effect.term for model in models for effect in model.summary.by_feature[exposure]}
    lines: list[list[str | Cell]] = []
    plotted = []
    for chapter, summary in models:
        for effect in summary.by_feature[exposure]:
            term = effect.term if len(terms) > 1 else ""
            lines.append(
                [
                    chapter.name,
                    term,
                    chapter.conditions_cell,
                    _method(summary),
                    "yes" if summary.is_site_adjusted else "no",
                    f"{summary.rows:,}",
                    _with_interval(effect, bool(ratio)),
                    format_p_value(effect.p_value),
                ]
            )
            plotted.append(
                effect._replace(term=f"{chapter.name}: {term}" if term else chapter.name)
            )
    subject = exposure if len(terms) > 1 else terms.pop()
    scale = ratio or "Difference"
    yield f"The effect of {quoted(subject)} on {quoted(outcome)}, with 95% intervals:"
    header = ["Analysis", "Term", "Conditions", "Method", "Site-adjusted", "Rows", scale, "p"]
    yield Table(header, lines, text_columns=5).without_empty_columns()
    yield forest_plot(plotted, ratio)


def _method(summary: EffectsSummary) -> str:
    methods = list(summary.methods)
    if summary.covariates:
        methods.append(counted(summary.covariates, "covariate"))
    elif not methods:
        methods.append("crude")
    return ", ".join(methods)


def _with_interval(effect: Effect, is_ratio: bool) -> str:
    if is_ratio:
        value, lower, upper = effect.ratio, effect.ratio_lower, effect.ratio_upper
    else:
        value, lower, upper = effect.estimate, effect.lower, effect.upper
    if lower is None or upper is None:
        return significant(value)
    return f"{significant(value)} ({span([lower, upper], significant)})"
