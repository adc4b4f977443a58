"""Training and testing, written against a pool: the members of a run, or one site alone.

Statistics and test counts have a leading axis of folds, so that cross-validation costs no more
sums than a holdout, which is a single fold.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from p2p_gnb.errors import FederationError
from p2p_gnb.federation.terms import Evaluation, Federation, LogisticSettings
from p2p_gnb.learning import cautions, draws, metrics, moments, private, rounds, small_counts
from p2p_gnb.learning.logistic import History
from p2p_gnb.learning.model import Model
from p2p_gnb.learning.moments import Summary
from p2p_gnb.learning.naive_bayes import NaiveBayes
from p2p_gnb.learning.noise import Noise
from p2p_gnb.learning.scores import tally_confusion, tally_scores
from p2p_gnb.learning.tally import Pool, Tally
from p2p_gnb.schema import Batch, Rows, Schema


class Trained(NamedTuple):
    """`tested` has the model to test each fold with: one that has not seen it."""

    model: Model
    tested: list[Model]
    summary: Summary
    cautions: list[str]
    history: History | None = None


def by_fold(evaluation: Evaluation, batch: Batch) -> Iterator[Batch]:
    if evaluation.folds is None:
        yield batch
        return
    folds = (draws.seeded(evaluation.seed, batch.positions) * evaluation.folds).astype(np.int64)
    for fold in range(evaluation.folds):
        yield batch.take(folds == fold)


def tally_statistics(federation: Federation, batch: Batch) -> Tally:
    tally: Callable[[Schema, Batch], Tally]
    tally = private.tally_bounded if federation.privacy.epsilon else moments.tally_moments
    folds = by_fold(federation.evaluation, batch)
    return Tally.stack([tally(federation.schema, fold) for fold in folds])


def train(federation: Federation, own: Tally, rows: Rows, pool: Pool) -> Trained:
    """`own` is the sum of `tally_statistics` over `rows`, this site's training rows."""
    schema, settings = federation.schema, federation.model
    pooled = _noisy if federation.privacy.epsilon else _exact
    (summary, *others), found = pooled(federation, own, pool)
    found += cautions.about_rows(schema, summary)
    if isinstance(settings, LogisticSettings):
        logistic = rounds.fit(schema, settings, summary, int(own["rows"].sum()), rows, pool)
        found += cautions.about_rounds(logistic.history)
        return Trained(logistic, [logistic], summary, found, logistic.history)
    model, *tested = (NaiveBayes.fit(schema, settings, s) for s in (summary, *others))
    found += cautions.about_gaussians(model, summary)
    return Trained(model, [*tested] or [model], summary, found)


def _training_sets(folds: Tally) -> list[Tally]:
    """All rows; then, for cross-validation, all but each fold."""
    total, each = folds.total(), folds.unstack()
    return [total, *(total - fold for fold in each if len(each) > 1)]


def _exact(federation: Federation, own: Tally, pool: Pool) -> tuple[list[Summary], list[str]]:
    schema, least = federation.schema, federation.privacy.min_count
    if least:
        small_counts.refuse(schema, pool.sum("counts", small_counts.counts_of(own)), least)
    folds = pool.sum("statistics", own)
    totals = _training_sets(folds)
    if not all(total["rows"].any() for total in totals):
        hint = "check the tables, and `evaluation` in peers.yaml"
        raise FederationError("there are too few rows to train on", hint)
    found = [] if least else small_counts.caution(schema, folds)
    return [moments.summarise(schema, total) for total in totals], found


def _noisy(federation: Federation, own: Tally, pool: Pool) -> tuple[list[Summary], list[str]]:
    schema, share = federation.schema, private.MODEL_SHARE if federation.releases_metrics else 1
    sensitivity = private.statistics_sensitivity(schema)
    noise = Noise.calibrated(federation.privacy, share, sensitivity, pool.size)
    totals = _training_sets(pool.sum("statistics", noise.added_to(own)))
    in_total = noise.in_total * math.sqrt(federation.evaluation.folds or 1)
    summaries = [private.summarise(schema, total, in_total) for total in totals]
    return summaries, [*cautions.about_noise(schema, summaries[0], in_total / private.ONE)]


def tally_tests(federation: Federation, trained: Trained, batch: Batch) -> Tally:
    folds = zip(trained.tested, by_fold(federation.evaluation, batch), strict=True)
    return Tally.stack(
        [tally_scores(m.scores(b.values), b.labels, m.class_prior) for m, b in folds]
    )


def tally_hits(federation: Federation, trained: Trained, batch: Batch) -> Tally:
    """The confusion counts alone."""
    folds = zip(trained.tested, by_fold(federation.evaluation, batch), strict=True)
    return Tally.stack([tally_confusion(m.scores(b.values), b.labels) for m, b in folds])


def pool_tests(federation: Federation, own: Tally, pool: Pool, name: str) -> metrics.Metrics:
    """Return the global metrics. `own` is the sum of `tally_tests` over this site's test rows."""
    schema, privacy = federation.schema, federation.privacy
    if not privacy.epsilon:
        return metrics.of_folds(schema, pool.sum(name, own))
    if not federation.releases_metrics:
        pool.sum(name, Tally())  # nothing is added, but it shows that all hold one model
        return metrics.of_folds(schema, own.map(np.zeros_like), privacy)
    noise = Noise.calibrated(privacy, 1 - private.MODEL_SHARE, private.TESTS_SENSITIVITY, pool.size)
    total = pool.sum(name, noise.added_to(private.weigh_tests(own)))
    return metrics.of_folds(schema, private.plausible_tests(total, noise.in_total), privacy)
