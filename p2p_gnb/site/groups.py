"""The sets of rows that the census counts: each outcome's, and those between two outcomes."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Batch, Ints
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.privacy import cells
from p2p_gnb.site.holdout import Holdout
from p2p_gnb.site.selection import Selection
from p2p_gnb.site.study import Study
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Part, Tally


class Group:
    """The rows that have an outcome, by its classes; or, of two outcomes, just one.

    Subtracting the totals of the two gives totals of those. `analyses` are the ones to refuse if
    the group is thin: of two outcomes, the later's.
    """

    def __init__(self, study: Study, *outcomes: Column | None) -> None:
        schemas = {name: analysis.schema for name, analysis in study.analyses.items()}
        used = [{f for s in schemas.values() if s.label == o for f in s.features} for o in outcomes]
        features = tuple(f for f in study.schema.features if all(f in some for some in used))
        self.outcomes = outcomes
        self.schema = Schema(None if outcomes[1:] else outcomes[0], features)
        self.analyses = [name for name, schema in schemas.items() if schema.label == outcomes[-1]]
        self._selections = [Selection(study.schema, Schema(o, ())) for o in outcomes]
        self._features = Selection(study.schema, Schema(None, features))

    def _classes(self, batch: Batch) -> list[Ints]:
        """Without an outcome, every row is in one class."""
        pairs = zip(self._selections, self.outcomes, strict=True)
        return [np.maximum(each.labels(batch), NO_LABEL if o else 0) for each, o in pairs]

    def labels(self, batch: Batch) -> Ints:
        first, *other = self._classes(batch)
        return np.where((first < 0) != (other[0] < 0), 0, NO_LABEL) if other else first

    def count(self, batch: Batch) -> Tally:
        rows = self._features(batch)._replace(labels=self.labels(batch))
        counts = cells.count(self.schema, rows.take(rows.labels > NO_LABEL))
        return Tally(**counts.parts, alike=Part(self._between_classes(batch)))

    def _between_classes(self, batch: Batch) -> Ints:
        """The rows in just one of two sets: each class of one outcome, and then all its rows,
        against the same of the other."""
        if not self.outcomes[1:]:
            return np.zeros(0, np.int64)
        one, other = (
            np.vstack([labels == np.arange(len(o.categories) if o else 0)[:, None], labels >= 0])
            for labels, o in zip(self._classes(batch), self.outcomes, strict=True)
        )
        both = (one.astype(float) @ other.T).astype(np.int64)
        return np.asarray(one.sum(axis=1)[:, None] + other.sum(axis=1) - 2 * both).ravel()


def groups_of(study: Study) -> list[Group]:
    outcomes = dict.fromkeys(analysis.schema.label for analysis in study.analyses.values())
    pairs = combinations(outcomes, 2) if study.privacy.min_count else []
    return [*(Group(study, outcome) for outcome in outcomes), *(Group(study, *p) for p in pairs)]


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
            if Side.ALL in self.sides and not holdout.evaluation.folds:  # all, less the training
                parts = [*parts, holdout.side(Side.TEST, holdout.side(Side.ALL, batch))]
        return Tally.joined([Tally.stack([*map(group.count, parts)]) for group in self.groups])
