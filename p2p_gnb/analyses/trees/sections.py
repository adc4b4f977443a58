"""What the report shows of trees: the loss as they grew, and which features matter and how."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from p2p_gnb.analyses.trees.model import TreesModel
from p2p_gnb.analyses.trees.tree import ANY_VALUE, LEAF, Tree
from p2p_gnb.batch import Array, Floats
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
    sign = -1 if schema.strata == 2 and not schema.event else 1
    rows, charts = list[list[str | Cell]](), []
    for place in ranked[:_MAX_FEATURES]:
        feature, output = schema.features[place], int(gains[:, place].argmax())
        whose = [schema.class_names[output]] if len(gains) > 1 else []
        trees = [tree for tree in model.trees if tree.output == output and place in tree.feature]
        splits = [*_of_values(trees, place, feature)]
        if sum(gain for _, gain in splits) < gains[output, place] / 2:
            direction = "differs for gaps"
        elif feature.categories:
            codes = np.arange(len(feature.categories) + 1)
            direction = _of_categories(feature, sign * _curve(trees, place, codes))
        else:
            at = np.unique([split for split, _ in splits])
            levels = sign * _curve(trees, place, np.append(-np.inf, at))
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
        lead = f"How each number moves {score}, averaged over the training rows."
        yield Section("shapes", "How the numbers matter", lead, [Charts(charts[:_MAX_CHARTS])])


def _of_values(trees: list[Tree], place: int, feature: Column) -> Iterator[tuple[Any, float]]:
    """Yield each split on a feature, with its gain, but for those that only set gaps apart."""
    of_gaps: list[object] = [ANY_VALUE, [], [*range(len(feature.categories))]]
    for tree in trees:
        for node in np.flatnonzero(tree.feature == place).tolist():
            if tree.split[node] not in of_gaps:
                yield tree.split[node], tree.gain[node]


def _curve(trees: list[Tree], place: int, values: Array) -> Floats:
    """Return the mean score at each of a feature's values, less that of the training rows.

    A split on any other feature goes both ways, in the shares that those rows did.
    """
    levels = np.zeros(len(values))
    for tree in trees:
        scores, rows, features = tree.value.tolist(), tree.rows.tolist(), tree.feature.tolist()
        lefts = tree.left.tolist()
        for node in reversed(tree.inner.tolist()):  # children first
            left = lefts[node]
            if features[node] == place:
                on_left = _goes_left(values, tree.split[node])
                scores[node] = np.where(on_left, scores[left], scores[left + 1])
            else:
                share = rows[left] / (rows[node] or 1)
                scores[node] = share * scores[left] + (1 - share) * scores[left + 1]
        levels += scores[0] - (tree.value * tree.rows)[tree.feature == LEAF].sum() / (rows[0] or 1)
    return levels


def _goes_left(values: Array, split: Any) -> Array:
    """For categories, `values` counts up from 0. Marking is far quicker than `np.isin`."""
    marks = np.zeros(len(values), bool)
    marks[split if isinstance(split, list) else values < split] = True
    return marks


def _of_categories(feature: Column, levels: Floats) -> str:
    """The last level is of those that no split names: the commonest, and any that have no rows."""
    scores = levels[:-1] - levels[-1]
    ends = ("highest", scores.argmax()), ("lowest", scores.argmin())
    return ", ".join(
        f"{end} for {quoted(feature.category_names[i])}" for end, i in ends if scores[i]
    )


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
