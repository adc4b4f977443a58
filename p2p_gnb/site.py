"""One pass over a site's tables, before it joins: check every row, and summarise."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from p2p_gnb.errors import InputError
from p2p_gnb.federation.terms import Federation, Privacy
from p2p_gnb.learning import draws, noise, private
from p2p_gnb.learning.fingerprint import Fingerprint, Fingerprinter
from p2p_gnb.learning.tally import Part, Tally
from p2p_gnb.learning.training import by_fold, tally_statistics
from p2p_gnb.schema import NO_LABEL, Batch, M, Rows
from p2p_gnb.sodium import derive
from p2p_gnb.tables.table import Table
from p2p_gnb.text import counted, listed, quoted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """What some rows come to. Only `statistics` ever leaves the site, and only masked.

    `exact` is the same without the clipping of a private run, and `counts` are for warnings.
    """

    statistics: Tally
    exact: Tally
    folds: list[Fingerprint]  # of the training rows; one, without cross-validation
    held_out: Fingerprint
    counts: Tally

    def __add__(self, other: "Reading") -> "Reading":
        statistics = self.statistics + other.statistics
        return Reading(
            statistics,
            statistics if self.exact is self.statistics else self.exact + other.exact,
            [*map(Fingerprint.merged, self.folds, other.folds)],
            self.held_out.merged(other.held_out),
            self.counts + other.counts,
        )

    @property
    def training(self) -> Fingerprint:
        return reduce(Fingerprint.merged, self.folds)

    @property
    def testing(self) -> Fingerprint:
        return self.training if self.folds[1:] else self.held_out

    def released(self) -> dict[str, Fingerprint]:
        """Each set of rows over which the members learn a total."""
        sets = {"training rows": self.training, "rows": self.training.merged(self.held_out)}
        if self.folds[1:]:
            return sets | {f"rows of fold {i}": fold for i, fold in enumerate(self.folds, 1)}
        return sets | {"test rows": self.held_out}


class Holdings(NamedTuple):
    reading: Reading
    training_rows: Rows  # kept only if the model is iterative
    test_rows: Rows

    @property
    def digest(self) -> bytes:
        return derive("rows", *(rows.to_bytes() for rows in self.reading.released().values()))


def without_privacy(federation: Federation) -> Federation:
    """The settings for what a site computes for itself."""
    return federation._replace(privacy=Privacy())


@dataclass(frozen=True)
class _Sifter:
    """Splits each batch into training and test rows. It may be sent to where the rows are."""

    federation: Federation
    fingerprint: Fingerprinter
    test_share: float
    coins: bytes

    def split(self, rows: Batch) -> tuple[Batch, Batch]:
        evaluation = self.federation.evaluation
        if evaluation.folds:  # each row is tested by the model of the other folds
            return rows, rows
        if self.test_share in (0, 1):
            held_out = np.full(rows.rows, bool(self.test_share))
        else:
            held_out = draws.seeded(evaluation.seed, rows.positions) < self.test_share
        return rows.take(~held_out), rows.take(held_out)

    def __call__(self, batch: Batch) -> tuple[Reading, Batch]:
        federation, rows = self.federation, batch.take(batch.labels != NO_LABEL)
        if federation.privacy.epsilon:
            # By known positions, one more row would move all later ones in or out of the holdout.
            rows = rows._replace(positions=draws.secret_positions(self.coins, rows.positions))
        train, test = self.split(rows)
        statistics = exact = tally_statistics(federation, train)
        clipped = np.zeros(0, np.int64)
        if federation.privacy.epsilon:
            exact = tally_statistics(without_privacy(federation), train)
            clipped = private.count_clipped(federation.schema, train)
        counts = Tally(unlabelled=Part(np.array([batch.rows - rows.rows])), clipped=Part(clipped))
        folds = [*map(self.fingerprint, by_fold(federation.evaluation, train))]
        held_out = self.fingerprint(Batch.empty(federation.schema) if folds[1:] else test)
        reading = Reading(statistics, exact, folds, held_out, counts)
        return reading, rows if federation.is_iterative else test


class _Kept(NamedTuple):
    """The training or the test rows among those that a sifter kept."""

    table: Rows
    sifter: _Sifter
    testing: bool

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        return self.table.reduce(partial(_on_side, self.sifter, self.testing, summarise))


def _on_side(sifter: _Sifter, testing: bool, summarise: Callable[[Batch], M], batch: Batch) -> M:
    return summarise(sifter.split(batch)[testing])


def read(
    federation: Federation, data: Table, test: Table | None, key: bytes, coins: bytes
) -> Holdings:
    """`key` is this site's secret for fingerprints, and `coins` a private run's for its holdout."""
    if test and federation.evaluation.folds:
        raise InputError(
            "peers.yaml asks for folds, which test on the training rows themselves",
            "leave out the test table, or use a holdout",
        )
    if federation.privacy.epsilon:
        noise.require()
    fingerprint = Fingerprinter(federation.schema, key)
    share = 0 if test else federation.evaluation.holdout
    reading, test_rows = _sift(data, _Sifter(federation, fingerprint, share, coins))
    training_rows = test_rows._replace(testing=False)
    if test:
        more, test_rows = _sift(test, _Sifter(federation, fingerprint, 1, coins))
        reading += more
    log.info(
        "read %s: %s to train on and %s to test on",
        data.name,
        counted(reading.training.rows, "row"),
        f"{reading.testing.rows:,}",
        extra={"event": "read", "logged": f"read and checked {data.name}"},
    )
    return Holdings(reading, training_rows, test_rows)


def _sift(table: Table, sifter: _Sifter) -> tuple[Reading, _Kept]:
    reading, kept = table.sift(sifter)
    schema, counts = table.schema, reading.counts
    (unlabelled,), clipped = counts["unlabelled"], counts["clipped"]
    if unlabelled:
        _warn(
            table,
            f"left out {counted(unlabelled, 'row')} without a label",
            "left out rows without a label",
        )
    if clipped.any():
        names = [schema.features[i].name for i in schema.numeric]
        where = [f"{n:,} of {quoted(name)}" for name, n in zip(names, clipped, strict=True) if n]
        _warn(
            table, f"clipped {counted(clipped.sum(), 'value')} to the bounds: {listed(where)}", ""
        )
    return reading, _Kept(kept, sifter, testing=True)


def _warn(table: Table, shown: str, logged: str) -> None:
    log.warning("%s: %s", table.name, shown, extra={"logged": logged and f"{table.name}: {logged}"})
