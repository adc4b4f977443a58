"""A model's scores on test rows as a tally: all that the global metrics are made from."""

import math

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints, Rows
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.stats.bounded import ONE, wide
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally

UNIT = 1 << 30  # of a row's loss or probability
CALIBRATION_BINS = 10
LEAST_PROBABILITY = float(np.finfo(float).eps)  # where scikit-learn's log_loss clips

_SUM_BYTES = 12
_REACH = 4.0  # asinh(asinh(2 z)) at log-odds of about 2e11
_NOISY_CURVE_BINS = 32
_BRIER_WEIGHT = 16
_MOST_LOSS = math.ceil(-math.log(LEAST_PROBABILITY)) * UNIT
_MOST_SQUARES = 2 * UNIT + 1


class Confusion(Statistic[Tally]):
    """A predictor's confusion matrix alone."""

    def __init__(self, model: Predictor) -> None:
        self.model = model

    def tally(self, rows: Rows) -> Tally:
        return rows.reduce(self._tally)

    def _tally(self, batch: Batch) -> Tally:
        return tally_confusion(self.model.scores(batch.values), batch.labels)

    def read(self, total: Tally, noise: float) -> Tally:
        return total


class Scores(Confusion):
    """Also histograms of its scores, and its losses."""

    @staticmethod
    def size(classes: int) -> int:
        return classes * (classes + 2 * curve_bins(classes) + 3 * CALIBRATION_BINS) + 2

    def _tally(self, batch: Batch) -> Tally:
        return tally_scores(self.model.scores(batch.values), batch.labels, self.model.class_prior)

    def bounded(self) -> "BoundedScores":
        return BoundedScores(self.model)


class BoundedScores(Scores):
    """The parts that are worth their noise, with coarser curves."""

    def _tally(self, batch: Batch) -> Tally:
        exact, classes = super()._tally(batch), len(self.model.class_prior)
        histogram = exact["histogram"].reshape(classes, 2, _NOISY_CURVE_BINS, -1).sum(axis=-1)
        return Tally(
            confusion=wide(exact["confusion"], ONE),
            histogram=wide(histogram, self._bin_weight),
            losses=wide(exact["losses"], [1, _BRIER_WEIGHT]),
        )

    @property
    def _bin_weight(self) -> int:
        return math.isqrt(ONE**2 // len(self.model.class_prior))  # a row is in a bin of each class

    def sensitivity(self) -> float:
        return math.sqrt(2 * ONE**2 + _MOST_LOSS**2 + (_BRIER_WEIGHT * _MOST_SQUARES) ** 2)

    def read(self, total: Tally, noise: float) -> Tally:
        """Return counts that some test rows could have given."""
        confusion = np.maximum(np.rint(total["confusion"].astype(float) / ONE), 0).astype(np.int64)
        # Most bins are empty, and their noise would pull every curve towards chance.
        bins = total["histogram"].astype(float)
        bins = np.where(bins > 2 * noise, np.rint(bins / self._bin_weight), 0)
        most = np.array([_MOST_LOSS, 2 * UNIT], object) * int(confusion.sum())
        losses = np.minimum(np.maximum(total["losses"] // [1, _BRIER_WEIGHT], 0), most)
        return Tally(
            confusion=Part(confusion),
            histogram=Part(bins.astype(np.int64)),
            losses=Part(losses, _SUM_BYTES),
        )


def curve_bins(classes: int) -> int:
    """Fewer bins for more classes, so that the vector stays small."""
    return 1024 if classes == 2 else 256 if classes <= 32 else 64


def tally_confusion(scores: Floats, labels: Ints) -> Tally:
    """`scores` are (classes, rows), as a model gives them."""
    classes = len(scores)
    cells = np.bincount(labels * classes + scores.argmax(axis=0), minlength=classes * classes)
    return Tally(confusion=Part(cells.reshape(classes, classes)))


def tally_scores(scores: Floats, labels: Ints, priors: Floats) -> Tally:
    """`histogram` and `calibration` are (classes, is of that class or not, bins)."""
    (classes, rows), bins = scores.shape, curve_bins(len(scores))
    probability, log_odds = _probabilities_and_log_odds(scores)
    priors = np.clip(priors, 1e-9, 1 - 1e-9)
    log_odds -= np.log(priors / (1 - priors))[:, None]  # a weak model's rows crowd at the prior
    is_true = np.arange(classes)[:, None] == labels
    # Naive Bayes gives log-odds of 1e9 on wide tables and 0.1 on weak ones. Compressed twice,
    # bins are under 0.02 wide near zero and still a fraction of their value far out.
    squeezed = np.arcsinh(np.arcsinh(2 * np.clip(log_odds, -1e12, 1e12).astype(np.float32)))
    position = np.clip((squeezed / _REACH + 1) * (bins / 2), 0, bins - 1).astype(np.int64)
    decile = np.minimum(probability * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)

    given = np.clip(probability[labels, np.arange(rows)], LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    losses = -np.log(given), np.square(probability - is_true).sum(axis=0)
    loss_sums = [int(np.rint(loss * UNIT).astype(np.int64).sum()) for loss in losses]
    class_and_decile = (np.arange(classes)[:, None] * CALIBRATION_BINS + decile).ravel()
    predicted = np.bincount(class_and_decile, probability.ravel(), classes * CALIBRATION_BINS)
    predicted_units = np.rint(predicted * UNIT).astype(np.int64).astype(object)
    return Tally(
        **tally_confusion(scores, labels).parts,
        histogram=Part(_count(position, is_true, bins)),
        losses=Part(np.array(loss_sums, object), _SUM_BYTES),
        calibration=Part(_count(decile, is_true, CALIBRATION_BINS)),
        predicted=Part(predicted_units.reshape(classes, CALIBRATION_BINS), _SUM_BYTES),
    )


def _count(position: Ints, is_true: Ints, bins: int) -> Ints:
    classes = len(position)
    cells = (2 * np.arange(classes)[:, None] + is_true) * bins + position
    return np.bincount(cells.ravel(), minlength=2 * classes * bins).reshape(classes, 2, bins)


def _probabilities_and_log_odds(scores: Floats) -> tuple[Floats, Floats]:
    """Each class against the rest, without passing through a probability that rounds to 1."""
    best, rows = scores.argmax(axis=0), np.arange(scores.shape[1])
    shifted = np.maximum(scores - scores[best, rows], -1e300)
    weights = np.exp(shifted)
    total = weights.sum(axis=0)
    log_odds = shifted - np.log(np.maximum(total - weights, 1))  # the best class's is redone below
    shifted[best, rows] = -np.inf
    second = shifted.max(axis=0)
    log_odds[best, rows] = -second - np.log(np.exp(shifted - second).sum(axis=0))
    return weights / total, log_odds
