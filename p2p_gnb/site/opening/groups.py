"""The sets of rows that the census counts: each outcome's, and those between two outcomes."""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Batch, Ints
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.privacy import cells
from p2p_gnb.site.holdout import Holdout
from p2p_gnb.site.selection import Selection
from p2p_gnb.site.study import Study
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import quoted

_MAX_CLASS_PAIRS = 400


class Whose(NamedTuple):
    """The rows that have an outcome, or one class of it. With no outcome, every row."""

    outcome: Column | None
    label: int | None = None

    def __str__(self) -> str:
        if self.outcome is None:
            return "every row"
        name, label = quoted(self.outcome.name), self.label
        return name if label is None else f"{name} = {quoted(self.outcome.categories[label].name)}"


class Group:
    """One set of rows, by its classes; or the rows that are in just one of two sets.

    Subtracting the totals of the two gives totals of those. Only numbers are summed by class, so
    only they matter between classes. `analyses` are the ones to refuse if the group is thin: of
    two outcomes, the later's.
    """

    def __init__(self, study: Study, *sets: Whose) -> None:
        schemas = {name: analysis.schema for name, analysis in study.analyses.items()}
        self.sets, self.outcomes = sets, [each.outcome for each in sets]
        self.is_between_classes = any(each.label is not None for each in sets)
        used = [
            {f for s in schemas.values() if s.label == o for f in s.features} for o in self.outcomes
        ]
        features = tuple(
            feature
            for feature in study.schema.features
            if all(feature in some for some in used)
            if not (self.is_between_classes and feature.categories)
        )
        self.schema = Schema(None if sets[1:] else sets[0].outcome, features)
        self.analyses = [name for name, s in schemas.items() if s.label == self.outcomes[-1]]
        self._selections = [Selection(study.schema, Schema(o, ())) for o in self.outcomes]
        self._features = Selection(study.schema, Schema(None, features))

    def labels(self, batch: Batch) -> Ints:
        """Rows outside the group have none. Without an outcome, the others are in one class."""
        if self.schema.label:
            return self._selections[0].labels(batch)
        inside = [
            selection.uses(batch) if each.label is None else selection.labels(batch) == each.label
            for selection, each in zip(self._selections, self.sets, strict=True)
        ]
        return np.where(np.logical_xor.reduce(inside), 0, NO_LABEL)

    def count(self, batch: Batch) -> Tally:
        rows = self._features(batch)._replace(labels=self.labels(batch))
        return cells.count(self.schema, rows.take(rows.labels > NO_LABEL))


def groups_of(study: Study) -> list[Group]:
    outcomes = dict.fromkeys(analysis.schema.label for analysis in study.analyses.values())
    groups = [Group(study, Whose(outcome)) for outcome in outcomes]
    for two in combinations(outcomes, 2) if study.privacy.min_count else []:
        pairs = [*product(*map(_sets_of, two))]
        groups += [Group(study, *pair) for pair in pairs[: 1 if pairs[_MAX_CLASS_PAIRS:] else None]]
    return groups


def _sets_of(outcome: Column | None) -> list[Whose]:
    return [
        Whose(outcome, label) for label in (None, *range(len(outcome.categories) if outcome else 0))
    ]


class Counting(NamedTuple):
    """Counts the cells of each group, in each part of the rows that has totals of its own."""

    groups: list[Group]
    sides: set[Side]
    holdout: Holdout

    @classmethod
    def of(cls, study: Study, holdout: Holdout) -> "Counting":
        sides = {release.side for name in study.analyses for release in study.releases(name)}
        return cls([] if study.privacy.epsilon else groups_of(study), sides, holdout)

    def __call__(self, batch: Batch, folds: list[Batch] | None = None) -> Tally:
        """`folds` are those of its training rows, if they are at hand."""
        holdout = self.holdout
        if Side.TRAINING not in self.sides:
            parts = [holdout.side(Side.ALL, batch)]
        else:
            parts = folds or holdout.by_fold(Side.TRAINING, holdout.side(Side.TRAINING, batch))
            if Side.ALL in self.sides and not holdout.evaluation.cross_validates:
                # The total of all rows, less that of the training rows, is one of these.
                parts = [*parts, holdout.side(Side.TEST, holdout.side(Side.ALL, batch))]
        return Tally.joined([Tally.stack([*map(group.count, parts)]) for group in self.groups])
