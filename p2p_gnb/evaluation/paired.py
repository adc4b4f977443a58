"""Two predictors on the same rows: how far their AUCs and log losses differ, and how surely.

Their histograms tell how a row in any bin moves each AUC. One more pass then adds up the squared
differences, which is DeLong's paired variance with no rows kept.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Floats, Rows
from p2p_gnb.evaluation.metrics import Metrics, normal_interval, of_scores, supports
from p2p_gnb.evaluation.scores import curves
from p2p_gnb.evaluation.scores.counts import Scores
from p2p_gnb.evaluation.scores.scoring import STEPS, distinct, log_losses, scored
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally, fixed

_FRACTION_BITS = 100
_WIDTH = 24
_LEAST_ROWS = 10  # with fewer, a normal interval would be far too sure


class Difference(NamedTuple):
    """The first predictor's figure less the second's, with its 95% interval."""

    value: float | None
    interval: list[float] | None

    @classmethod
    def of_means(cls, mean: float, variance: float, rows: int) -> "Difference":
        """`mean` and `variance` are those of each row's difference."""
        if rows < _LEAST_ROWS:
            return cls(mean, None)
        return cls(mean, normal_interval(mean, math.sqrt(variance / (rows - 1))))

    @property
    def sign(self) -> int:
        """0 unless the interval leaves out zero."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)


class Comparison(NamedTuple):
    first: Metrics
    second: Metrics
    roc_auc: Difference
    log_loss: Difference


class _Side(NamedTuple):
    scores: Scores
    influence: Floats  # on the mean AUC, laid out as the distinct lines of the histogram

    def of(self, batch: Batch) -> Floats:
        """Return each row's influence and its loss."""
        probability, place = scored(self.scores.model.scores(batch.values), self.scores.prior)
        classes = distinct(np.arange(len(place))[:, None])
        is_true = (classes == batch.labels).astype(np.intp)
        moves = self.influence[classes - classes[0], is_true, distinct(place) // STEPS]
        return np.array([moves.sum(axis=0), log_losses(probability, batch.labels)])


class _Squares(Statistic[Tally]):
    def __init__(self, first: _Side, second: _Side) -> None:
        self.first, self.second = first, second

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self._tally)

    def _tally(self, batch: Batch) -> Tally:
        squares = np.square(self.first.of(batch) - self.second.of(batch)).sum(axis=1)
        return Tally(squares=Part(fixed(squares, _FRACTION_BITS), _WIDTH))

    def read(self, total: Tally, noise: float) -> Tally:
        return total


def statistics(
    first: Sequence[Scores], second: Sequence[Scores], of_first: Tally, of_second: Tally
) -> list[Statistic[Tally]]:
    """One for each fold, given each predictor's statistics by fold and their total."""
    one, other = _influence(of_first), _influence(of_second)
    return [_Squares(_Side(a, one), _Side(b, other)) for a, b in zip(first, second, strict=True)]


def _influence(total: Tally) -> Floats:
    lines = distinct(total["histogram"])
    with_an_auc = sum(bool(line.sum(axis=1).all()) for line in lines)
    return np.array([*map(curves.influence, lines)]) / max(with_an_auc, 1)


def compare(schema: Schema, of_first: Tally, of_second: Tally, spread: Tally) -> Comparison:
    """`spread` is the total of `statistics`. There must be some rows."""
    first, second = of_scores(schema, of_first), of_scores(schema, of_second)
    of_auc, of_loss = np.ldexp(spread["squares"].astype(float), -_FRACTION_BITS).tolist()
    rows, loss = first["rows"], first["log_loss"] - second["log_loss"]
    area = None if first["roc_auc"] is None else first["roc_auc"] - second["roc_auc"]
    ranks = rows >= _LEAST_ROWS and sum(n > 1 for n in supports(first).values()) > 1
    around = normal_interval(area, math.sqrt(of_auc)) if ranks and area is not None else None
    of_losses = Difference.of_means(loss, max(of_loss / rows - loss * loss, 0), rows)
    return Comparison(first, second, Difference(area, around), of_losses)
