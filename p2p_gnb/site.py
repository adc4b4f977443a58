"""One pass over a site's tables, before it joins: check every row, and summarise."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.federation.terms import Federation
from p2p_gnb.learning import draws
from p2p_gnb.learning.fingerprint import Fingerprint, Fingerprinter
from p2p_gnb.learning.tally import Tally
from p2p_gnb.learning.training import tally_statistics
from p2p_gnb.schema import NO_LABEL, Batch
from p2p_gnb.sodium import derive
from p2p_gnb.tables.table import Table
from p2p_gnb.text import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """What some rows come to. Only `statistics` ever leaves the site, and only masked."""

    statistics: Tally
    training: Fingerprint
    testing: Fingerprint
    unlabelled: int

    def __add__(self, other: "Reading") -> "Reading":
        return Reading(
            self.statistics + other.statistics,
            self.training.merged(other.training),
            self.testing.merged(other.testing),
            self.unlabelled + other.unlabelled,
        )


class Holdings(NamedTuple):
    reading: Reading
    test_rows: Table

    @property
    def digest(self) -> bytes:
        return derive("rows", self.reading.training.to_bytes(), self.reading.testing.to_bytes())


@dataclass(frozen=True)
class _Sifter:
    """Splits each batch into training and test rows. It may be sent to where the rows are."""

    federation: Federation
    fingerprint: Fingerprinter
    test_share: float

    def __call__(self, batch: Batch) -> tuple[Reading, Batch]:
        labelled = batch.take(batch.labels != NO_LABEL)
        held_out = (
            draws.seeded(self.federation.evaluation.seed, labelled.positions) < self.test_share
        )
        train, test = labelled.take(~held_out), labelled.take(held_out)
        if self.federation.evaluation.folds:
            test = train  # each row is tested by the model of the other folds
        statistics = tally_statistics(self.federation, train)
        unlabelled = batch.rows - labelled.rows
        return Reading(
            statistics, self.fingerprint(train), self.fingerprint(test), unlabelled
        ), test


def read(federation: Federation, data: Table, test: Table | None, key: bytes) -> Holdings:
    """`key` is this site's secret for fingerprinting rows."""
    if test and federation.evaluation.folds:
        raise InputError(
            "peers.yaml asks for folds, which test on the training rows themselves",
            "leave out the test table, or use a holdout",
        )
    fingerprint = Fingerprinter(federation.schema, key)
    share = 0 if test else federation.evaluation.holdout
    reading, test_rows = _sift(data, _Sifter(federation, fingerprint, share))
    if test:
        more, test_rows = _sift(test, _Sifter(federation, fingerprint, 1))
        reading += more
    log.info(
        "read %s: %s to train on and %s to test on",
        data.name,
        counted(reading.training.rows, "row"),
        f"{reading.testing.rows:,}",
        extra={"event": "read", "logged": f"read and checked {data.name}"},
    )
    return Holdings(reading, test_rows)


def _sift(table: Table, sifter: _Sifter) -> tuple[Reading, Table]:
    reading, kept = table.sift(sifter)
    if reading.unlabelled:
        log.warning(
            "%s: left out %s without a label",
            table.name,
            counted(reading.unlabelled, "row"),
            extra={"logged": f"{table.name}: left out rows without a label"},
        )
    return reading, kept
