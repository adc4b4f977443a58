"""Training and testing, written against a pool: the members of a run, or one site alone.

Statistics and test counts have a leading axis of folds, so that cross-validation costs no more
sums than a holdout, which is a single fold.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from p2p_gnb.errors import FederationError
from p2p_gnb.federation.terms import Evaluation, Federation
from p2p_gnb.learning import cautions, draws
from p2p_gnb.learning.model import Model
from p2p_gnb.learning.moments import Summary, summarise, tally_moments
from p2p_gnb.learning.naive_bayes import NaiveBayes
from p2p_gnb.learning.scores import tally_confusion, tally_scores
from p2p_gnb.learning.tally import Pool, Tally
from p2p_gnb.schema import Batch


class Trained(NamedTuple):
    """`tested` has the model to test each fold with: one that has not seen it."""

    model: Model
    tested: list[Model]
    summary: Summary
    cautions: list[str]


def by_fold(evaluation: Evaluation, batch: Batch) -> Iterator[Batch]:
    if evaluation.folds is None:
        yield batch
        return
    folds = (draws.seeded(evaluation.seed, batch.positions) * evaluation.folds).astype(np.int64)
    for fold in range(evaluation.folds):
        yield batch.take(folds == fold)


def tally_statistics(federation: Federation, batch: Batch) -> Tally:
    folds = by_fold(federation.evaluation, batch)
    return Tally.stack([tally_moments(federation.schema, fold) for fold in folds])


def train(federation: Federation, own: Tally, pool: Pool) -> Trained:
    schema, folds = federation.schema, pool.sum("statistics", own)
    total = folds.total()
    rests = [total - fold for fold in folds.unstack()] if federation.evaluation.folds else []
    if not all(part["rows"].any() for part in (total, *rests)):
        raise FederationError(
            "there are too few rows to train on", "check the tables and `evaluation`"
        )
    summary, *others = (summarise(schema, part) for part in (total, *rests))
    model, *tested = (NaiveBayes.fit(schema, federation.model, s) for s in (summary, *others))
    found = [*cautions.about_rows(schema, summary), *cautions.about_smoothing(model, summary)]
    return Trained(model, [*tested] or [model], summary, found)


def tally_tests(federation: Federation, trained: Trained, batch: Batch) -> Tally:
    folds = zip(trained.tested, by_fold(federation.evaluation, batch), strict=True)
    return Tally.stack(
        [tally_scores(m.scores(rows.values), rows.labels, m.class_prior) for m, rows in folds]
    )


def tally_hits(federation: Federation, trained: Trained, batch: Batch) -> Tally:
    """The confusion counts alone."""
    folds = zip(trained.tested, by_fold(federation.evaluation, batch), strict=True)
    return Tally.stack([tally_confusion(m.scores(rows.values), rows.labels) for m, rows in folds])
