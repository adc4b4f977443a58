"""What each batch comes to as a site's tables are read. This may run wherever the rows are."""

from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import NO_LABEL, Batch, Ints
from p2p_gnb.federation.schema import Schema, explained
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.fingerprint import Fingerprint, Fingerprinter, column_sums
from p2p_gnb.site.rows.extremes import Extremes
from p2p_gnb.site.rows.holdout import Holdout
from p2p_gnb.site.rows.selection import Selection
from p2p_gnb.site.study import Study, Use
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally


class Wanted(NamedTuple):
    """A statistic to tally for each fold, on one side of the rows, as rows of `schema`."""

    schema: Schema
    side: Side
    statistic: Statistic[Any]


class Findings:
    """`tallies` has one for each statistic wanted, and `cells` one for each use that is counted.

    `fingerprints` has, for each of the study's schemas, those of each fold of the training rows
    and then that of the rows held out. `counts` are for the site's own messages and ledger.
    """

    def __init__(
        self,
        tallies: list[Tally],
        cells: list[Tally],
        extremes: Extremes,
        fingerprints: list[list[Fingerprint]],
        counts: Tally,
    ) -> None:
        self.tallies, self.cells, self.extremes = tallies, cells, extremes
        self.fingerprints, self.counts = fingerprints, counts

    def __add__(self, other: "Findings") -> "Findings":
        pairs = zip(self.fingerprints, other.fingerprints, strict=True)
        return Findings(
            [*map(add, self.tallies, other.tallies)],
            [*map(add, self.cells, other.cells)],
            self.extremes.merged(other.extremes),
            [[*map(Fingerprint.merged, *pair)] for pair in pairs],
            self.counts + other.counts,
        )


class FirstPass:
    """Returns a batch's findings, and its rows to keep: the test rows, or all that are used."""

    def __init__(
        self, study: Study, wanted: Sequence[Wanted], holdout: Holdout, key: bytes, keeps_all: bool
    ) -> None:
        schema = study.schema
        self._holdout, self._keeps_all = holdout, keeps_all
        self._uses = [(use, Selection(schema, use.schema)) for use in counted_uses(study)]
        outcomes = {c.name: c._replace(needs=()) for c in map(explained, study.outcomes) if c}
        self._classes = [
            (name, len(outcome.categories), Selection(schema, Schema(outcome, ())))
            for name, outcome in outcomes.items()
        ]
        self._wanted = [(Selection(schema, w.schema), w.side, w.statistic) for w in wanted]
        self._sides = {Side.TRAINING, *(w.side for w in wanted)}
        self._outcomes = [Selection(schema, Schema(outcome, ())) for outcome in study.outcomes]
        self._used = [(Selection(schema, part), Fingerprinter(part, key)) for part in study.schemas]
        self._bounded = [(i, schema.columns[i].bounds) for i in bounded_columns(study)]
        sides = {release.side for name in study.analyses for release in study.releases(name)}
        summed = Side.ALL if Side.ALL in sides else Side.TRAINING
        self._clipped = summed if study.privacy.epsilon else None

    def __call__(self, batch: Batch) -> tuple[Findings, Batch]:
        holdout = self._holdout
        uses = np.array([outcome.uses(batch) for outcome in self._outcomes])
        rows = holdout.placed(batch.take(used := np.logical_or.reduce(uses)))
        sides = {side: holdout.side(side, rows) for side in {*self._sides, Side.TEST}}
        folds = {side: holdout.by_fold(side, sides[side]) for side in self._sides}
        tallies = [
            Tally.stack([statistic.tally(select(fold)) for fold in folds[side]])
            for select, side, statistic in self._wanted
        ]
        held_out = sides[Side.TEST]
        if holdout.evaluation.cross_validates:
            held_out = rows.take(np.empty(0, np.intp))
        fingerprints = [
            [fingerprint(select(some)) for some in (*folds[Side.TRAINING], held_out)]
            for select, fingerprint in self._used
        ]
        own = holdout.side(Side.ALL, rows)  # which a test table has none of
        counts = Tally(
            rows=Part(np.array([batch.rows, own.rows])),
            missing=Part(_missing(batch)),
            having_both=Part((uses.astype(float) @ uses.T).astype(np.int64)),
            outside=Part(
                self._outside(holdout.side(self._clipped, rows) if self._clipped else rows)
            ),
            column_sums=Part(np.array([column_sums(rows.take(some[used])) for some in uses])),
        )
        for name, classes, select in self._classes:
            labels = np.bincount(select.labels(own) + 1, minlength=max(classes, 1) + 1)
            counts.parts[f"classes of {name}"] = Part(labels[1:])
        counted = []
        for use, select in self._uses:
            parts = folds[Side.TRAINING] if use.folds or use.side == Side.TRAINING else [own]
            if use.folds and not holdout.evaluation.folds:
                parts = [*parts, holdout.side(Side.TEST, own)]
            counted.append(Tally.stack([cells.count(use.schema, select(each)) for each in parts]))
        extremes = Extremes.of(own.values)
        kept = rows if self._keeps_all else sides[Side.TEST]
        return Findings(tallies, counted, extremes, fingerprints, counts), kept

    def _outside(self, batch: Batch) -> Ints:
        outside = [
            np.count_nonzero((batch.values[i] < ends[0]) | (batch.values[i] > ends[1]))
            for i, ends in self._bounded
            if ends
        ]
        return np.array(outside, np.int64)


def _missing(batch: Batch) -> Ints:
    """Count each column's missing values, and last the label's."""
    counts = np.zeros(len(batch.values), np.int64)
    if np.isnan(batch.values.min(initial=0)):
        counts = np.isnan(batch.values).sum(axis=1)
    return np.append(counts, np.count_nonzero(batch.labels == NO_LABEL))


def counted_uses(study: Study) -> list[Use]:
    """With epsilon, nothing exact is counted."""
    return [] if study.privacy.epsilon else [use for use in study.uses() if use.is_counted]


def bounded_columns(study: Study) -> list[int]:
    """The places of the columns in use that have bounds."""
    used = {feature.name for schema in study.schemas for feature in schema.columns}
    return [i for i, c in enumerate(study.schema.columns) if c.bounds and c.name in used]
