"""What the report shows of trees: the loss as they grew, and which features matter and how."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.trees.model import TreesModel
from p2p_gnb.analyses.trees.tree import ANY_VALUE
from p2p_gnb.batch import Floats
from p2p_gnb.federation.schema import Column
from p2p_gnb.sections import (
    Axis,
    Cell,
    Chart,
    Charts,
    Medium,
    Section,
    Series,
    Table,
    percent,
    significant,
)
from p2p_gnb.text import counted, quoted

_MAX_FEATURES, _MAX_CHARTS = 15, 6
_STEADY, _MOSTLY = 0.25, 0.5  # the longest move against a trend, as a share of that with it


class _Step(NamedTuple):
    """A split of values, and how much higher its right side scores, averaged over all rows."""

    split: float | list[int]
    rise: float
    on_left: float  # the share of its own rows
    gain: float


def sections(model: TreesModel) -> Iterator[Section]:
    if model.training.losses:
        yield _training(model)
    if (gains := model.gains()).any():
        yield from _features(model, gains)


def _training(model: TreesModel) -> Section:
    losses, rounds = np.array(model.training.losses), len(model.training.losses) - 1
    name = "log loss"
    if model.schema.has_numeric_label:
        name, losses = "RMSE", np.sqrt(losses)
    axes = Axis("Trees", 0, max(rounds, 5)), Axis(f"Training {name}", 0, 1.05 * losses.max() or 1)
    series = [Series(0, range(rounds + 1), losses)]
    chart = Chart("Loss by tree", *axes, series, 200, dots=rounds <= 40)
    each = " for each class" * (len(model.trees) > rounds)
    lead = (
        f"Over {counted(rounds, 'tree')}{each}, the {name} on the training rows went from "
        f"{significant(losses[0])} to {significant(losses[-1])}. More trees nearly always lower "
        "it, so judge the model by rows that it has not seen."
    )
    return Section("rounds", "Training", lead, [Charts([chart])])


def _features(model: TreesModel, gains: Floats) -> Iterator[Section]:
    schema, shares = model.schema, gains.sum(axis=0) / gains.sum()
    ranked = [place for place in np.argsort(-shares, kind="stable").tolist() if shares[place]]
    rows, charts = list[list[str | Cell]](), []
    for place in ranked[:_MAX_FEATURES]:
        feature, output = schema.features[place], int(gains[:, place].argmax())
        steps, whose = (
            [*_steps(model, place, output)],
            [schema.class_names[output]] if len(gains) > 1 else [],
        )
        if sum(step.gain for step in steps) < gains[output, place] / 2:
            direction = "differs for gaps"
        elif feature.categories:
            direction = _of_categories(feature, steps)
        else:
            at, levels = _curve(steps)
            direction, sd = _trend(levels), model.training.sd[schema.numeric.index(place)]
            charts.append(_chart(feature.name, whose, at, levels, sd))
        share = Cell(percent(shares[place]), shade=shares[place] / shares.max())
        rows.append([feature.name, share, *whose, direction])
    score = "the score of the class that the feature does most to pick out"
    if schema.has_numeric_label:
        score = "the prediction"
    elif len(gains) == 1:
        score = f"the log-odds of {quoted(schema.class_names[schema.event])}"
    lead = (
        "A feature's share is of the fall in training loss, from all the splits on it. Its "
        f"direction is that of {score}, on average. Do not report these as effects: features "
        "that go together share their credit, and one with many values gets some by chance."
    )
    if len(rows) < len(shares):
        lead += f" These are the {len(rows)} that matter most, of {len(shares):,}."
    header = ["Feature", "Share", *["Class"] * (len(gains) > 1), "Direction"]
    yield Section(
        "features", "Which features matter", lead, [Table(header, rows, "words")], Medium.BOTH
    )
    if charts:
        lead = f"How the splits on each number move {score}, averaged over the training rows."
        yield Section("shapes", "How the numbers matter", lead, [Charts(charts[:_MAX_CHARTS])])


def _steps(model: TreesModel, place: int, output: int) -> Iterator[_Step]:
    sign = -1 if model.schema.strata == 2 and not model.schema.event else 1
    of_gaps: list[object] = [ANY_VALUE, [], [*range(len(model.schema.features[place].categories))]]
    for tree in (tree for tree in model.trees if tree.output == output):
        for node in np.flatnonzero(tree.feature == place).tolist():
            left, split, rows = tree.left[node], tree.split[node], tree.rows[node]
            rise = sign * (tree.value[left + 1] - tree.value[left]) * rows / tree.rows[0]
            if split is not None and split not in of_gaps:
                yield _Step(split, rise, tree.rows[left] / rows, tree.gain[node])


def _of_categories(feature: Column, steps: list[_Step]) -> str:
    """Each is set against those that no split names: the commonest, and any that have no rows."""
    scores = np.zeros(len(feature.categories))
    for step in steps:
        scores[step.split] -= step.rise  # type: ignore[index]
    ends = ("highest", scores.argmax()), ("lowest", scores.argmin())
    return ", ".join(
        f"{end} for {quoted(feature.category_names[i])}" for end, i in ends if scores[i]
    )


def _curve(steps: list[_Step]) -> tuple[Floats, Floats]:
    """Return a number's thresholds, and the change in the score below, between and above them."""
    splits, rises, on_left, _ = np.array(steps).T
    at, which = np.unique(splits, return_inverse=True)
    return at, np.cumsum([-(rises * (1 - on_left)).sum(), *np.bincount(which, rises)])


def _trend(levels: Floats) -> str:
    """Compare the longest rise with the longest fall, so that neither shape nor wobbles count."""
    rise, fall = ((x - np.minimum.accumulate(x)).max() for x in (levels, -levels))
    way, along, against = ("rises", rise, fall) if rise > fall else ("falls", fall, rise)
    if against >= _MOSTLY * along:
        return "up and down"
    return way if against < _STEADY * along else f"mostly {way}"


def _chart(name: str, whose: list[str], at: Floats, levels: Floats, sd: float) -> Chart:
    margin, pad = max(np.ptp(at) / 10, sd / len(at)), np.ptp(levels) / 10 or 1
    low = max(at[0] - margin, 0) if at[0] > 0 else at[0] - margin
    x = np.array([low, *at.repeat(2), at[-1] + margin])
    axes = Axis("Value", x[0], x[-1]), Axis("Change", levels.min() - pad, levels.max() + pad)
    series = [Series(0, x, levels.repeat(2))]
    return Chart(", for ".join([name, *whose]), *axes, series, 200, level=0.0)
