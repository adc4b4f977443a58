"""The sets of rows that the census counts: each outcome's, and those between two outcomes."""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Batch, Ints
from p2p_gnb.federation.schema import Column, Schema, explained
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.differences import MAX_CLASS_PAIRS
from p2p_gnb.site.rows.holdout import Holdout
from p2p_gnb.site.rows.selection import Selection
from p2p_gnb.site.study import Study
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import quoted


class Whose(NamedTuple):
    """The rows that have an outcome, or one class of it. With no outcome, every row."""

    outcome: Column | None
    label: int | None = None

    def __str__(self) -> str:
        if self.outcome is None or (self.outcome.keeps_gaps and self.label is None):
            return "every row"
        name, label = self.outcome.subject, self.label
        return name if label is None else f"{name} = {quoted(self.outcome.categories[label].name)}"


class Group:
    """One set of rows, by its classes; or the rows that are in just one of two sets.

    Subtracting the totals of the two gives totals of those. Only numbers are summed by class, so
    only they matter between classes. `analyses` are the ones to refuse if the group is thin: of
    two outcomes, the later's. If one set is a description's, the group is `described`. It is
    `tabulated` if one set's rows stay in their categories, whatever is merged for other analyses.
    Such sets are summed with no columns multiplied. They are summed `whole`, and never by fold, as
    are the rows of a model that is not tested.
    """

    def __init__(self, study: Study, *sets: Whose) -> None:
        schemas = study.summing
        self.sets, self.outcomes = sets, [each.outcome for each in sets]
        self.is_between_classes = any(each.label is not None for each in sets)
        self.is_described = not all(map(explained, self.outcomes))
        self.is_tabulated = any(map(study.only_tabulates, self.outcomes))
        is_a_table = self.is_described or self.is_tabulated
        self.is_whole = is_a_table or any(map(study.is_untested, self.outcomes))
        self._is_only_counted = any(map(study.only_counts, self.outcomes))
        self._is_summed = not sets[1:] or study.can_subtract(*self.outcomes)
        self._has_products = not (sets[1:] and (self.is_between_classes or is_a_table))
        used = [
            {f for s in schemas.values() if s.label == o for f in s.columns} for o in self.outcomes
        ]
        # An outcome's categories are some analysis's classes, so they must not be mended.
        # If rows are just counted by them, none is, and they may set a site apart.
        outcomes = study.schema.with_label[len(study.schema.features) :]
        others = (column for column in outcomes if self._is_only_counted or not column.categories)
        features = tuple(
            feature
            for feature in (*study.schema.features, *others)
            if all(feature in some for some in used)
            if self._has_products or not feature.categories
        )
        self.schema = Schema(None if sets[1:] else sets[0].outcome, features)
        self.analyses = [name for name, s in schemas.items() if s.label == self.outcomes[-1]]
        self._selections = [Selection(study.schema, Schema(o, ())) for o in self.outcomes]
        self._features = Selection(study.schema, Schema(None, features))

    def shows(self, part: str) -> bool:
        """Whether any total describes the people in these of `cells.people`. If none does, the
        group serves only to find a site that stands apart."""
        if part in ("unusual", "gaps") and (self._is_only_counted or not self._has_products):
            return False  # these show only in products
        return self._is_summed

    def labels(self, batch: Batch) -> Ints:
        """Rows outside the group have none. Without an outcome, the others are in one class."""
        if self.schema.label:
            return self._selections[0].labels(batch)
        inside = [
            selection.uses(batch) if each.label is None else selection.labels(batch) == each.label
            for selection, each in zip(self._selections, self.sets, strict=True)
        ]
        return np.where(np.logical_xor.reduce(inside), 0, NO_LABEL)

    def count(self, batch: Batch, as_read: Batch) -> Tally:
        """No mend moves a row into or out of a group."""
        rows = self._features(batch)._replace(labels=self.labels(as_read))
        return cells.count(self.schema, rows.take(rows.labels > NO_LABEL))


def groups_of(study: Study) -> list[Group]:
    labels = dict.fromkeys(schema.label for schema in study.summing.values())
    outcomes = sorted(labels, key=lambda label: (study.only_counts(label), not explained(label)))
    groups = [Group(study, Whose(outcome)) for outcome in outcomes]
    for two in combinations(outcomes, 2) if study.privacy.min_count else []:
        pairs = [*product(*map(_sets_of, two))]
        by_class = study.can_subtract(*two) and len(pairs) <= MAX_CLASS_PAIRS
        groups += [Group(study, *pair) for pair in (pairs if by_class else pairs[:1])]
    return groups


def _sets_of(outcome: Column | None) -> list[Whose]:
    return [
        Whose(outcome, label) for label in (None, *range(len(outcome.categories) if outcome else 0))
    ]


class _Parts(NamedTuple):
    """A batch, cut into the parts that have totals of their own."""

    of_a_model: list[Batch]
    whole: list[Batch]

    def of(self, group: Group) -> list[Batch]:
        return self.whole if group.is_whole else self.of_a_model


class Counting(NamedTuple):
    """Counts the cells of each group, in each part of the rows that has totals of its own."""

    groups: list[Group]
    sides: set[Side]
    holdout: Holdout
    shows_test_rows: bool  # by totals of all the rows, less those of the training rows

    @classmethod
    def of(cls, study: Study, holdout: Holdout) -> "Counting":
        sides = {release.side for name in study.analyses for release in study.releases(name)}
        of_all = [
            analysis
            for analysis in study.analyses.values()
            if not analysis.is_tested or any(r.side == Side.ALL for r in analysis.releases())
        ]
        groups = [] if study.privacy.epsilon else groups_of(study)
        refits = any(map(study.refits_for_holdout, study.analyses.values()))
        if refits or any(group.is_whole for group in groups):
            sides.add(Side.ALL)
        return cls(groups, sides, holdout, refits or any(map(study.shows_values, of_all)))

    def __call__(
        self,
        batch: Batch,
        folds: list[Batch] | None = None,
        mended: tuple[Batch, Batch] | None = None,
    ) -> Tally:
        """`folds` are those of its training rows, if they are at hand. `mended` are the same rows
        with every mend, and with no category or gap moved."""
        as_read = self._parts(batch, folds)
        moved, unmoved = (self._parts(each) for each in mended) if mended else (as_read, as_read)

        def count(group: Group) -> Tally:
            values = unmoved if group.is_tabulated else moved
            return Tally.stack([*map(group.count, values.of(group), as_read.of(group))])

        return Tally.joined([*map(count, self.groups)])

    def _parts(self, batch: Batch, folds: list[Batch] | None = None) -> _Parts:
        holdout = self.holdout
        parts = folds or holdout.by_fold(Side.TRAINING, holdout.side(Side.TRAINING, batch))
        whole = [holdout.side(Side.ALL, batch)] if Side.ALL in self.sides else []
        if self.shows_test_rows and not holdout.evaluation.cross_validates:
            parts = [*parts, holdout.side(Side.TEST, whole[0])]
        return _Parts(parts, whole)
