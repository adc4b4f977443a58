"""A model's errors on test rows as a statistic, and the metrics that come from it."""

import math

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.paired import Difference
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.federation.schema import CODES, MAX_MAGNITUDE, Column, Schema
from p2p_gnb.stats.moments import Moments, summarise
from p2p_gnb.stats.statistic import Binned, Merging, Statistic
from p2p_gnb.stats.tally import Tally, counts

# Two numbers for each row, summed as exactly as any column is.
PAIRS = Moments(Schema(None, (Column("first"), Column("second"))))


def _tally(batch: Batch, first: Floats, second: Floats) -> Tally:
    return PAIRS.tally(batch._replace(values=np.array([first, second])))


def _misses(scores: Floats, batch: Batch) -> Floats:
    return np.asarray(np.minimum(np.abs(scores[0] - batch.values[-1]), MAX_MAGNITUDE))


class Errors(Statistic[Tally]):
    """The moments of the outcome and of the absolute error."""

    def __init__(self, model: Predictor) -> None:
        self.model = model

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self._of_batch)

    def _of_batch(self, batch: Batch) -> Tally:
        return self.of(self.model.scores(batch.values), batch)

    @staticmethod
    def of(scores: Floats, batch: Batch) -> Tally:
        return _tally(batch, batch.values[-1], _misses(scores, batch))

    def read(self, total: Tally, noise: float) -> Tally:
        return total

    def binned(self) -> "_Guarded":
        return _Guarded(self.model)


class _Guarded(Errors, Binned[Tally]):
    """Each line is one bin, so that the figures are withheld if it is thin: all the rows, and those
    without each usual value, whose total would be all that the outcome's total says."""

    rows = "test rows (or ones whose outcome differs from the rest)"

    def _of_batch(self, batch: Batch) -> Tally:
        unusual = [np.count_nonzero(batch.values[-1] != code) for code in CODES]
        return Tally(**super()._of_batch(batch).parts, **counts(unusual=unusual).parts)

    def people(self, tally: Tally) -> Ints:
        return np.append(tally["rows"], tally["unusual"]).reshape(-1, 1, 1)

    def merged(self, tally: Tally, merging: Merging) -> Tally:
        return tally


class Differences(Statistic[Tally]):
    """Of two models on the same rows: in the squared error, and in the absolute."""

    def __init__(self, first: Predictor, second: Predictor) -> None:
        self.models = first, second

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self._of_batch)

    def _of_batch(self, batch: Batch) -> Tally:
        one, other = (_misses(model.scores(batch.values), batch) for model in self.models)
        return _tally(batch, one * one - other * other, one - other)

    def read(self, total: Tally, noise: float) -> Tally:
        return total


def differences(total: Tally) -> list[Difference]:
    samples = summarise(PAIRS.schema, total).samples()
    return [Difference.of_means(mean, sd * sd, int(rows)) for rows, mean, sd in samples]


def of_total(total: Tally) -> Metrics:
    """An undefined figure is None, as R² is where the outcome never varies."""
    found = summarise(PAIRS.schema, total)
    if not (rows := int(found.rows[0])):
        return {"rows": 0, "rmse": None, "mae": None, "r2": None}
    (_, absolute), (spread, variance) = found.overall_mean.tolist(), found.overall_variance.tolist()
    squared = variance + absolute * absolute
    r2 = 1 - squared / spread if spread else None
    return {"rows": rows, "rmse": math.sqrt(squared), "mae": absolute, "r2": r2}
