"""A model's scores on test rows as a tally: all that the global metrics are made from."""

import math

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.stats.bounded import ONE, wide
from p2p_gnb.stats.statistic import Binned, Merging, Statistic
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
        """In the largest of its forms, which is the binned."""
        return classes * (classes + 6 * curve_bins(classes)) + 2

    def _tally(self, batch: Batch) -> Tally:
        return tally_scores(self.model.scores(batch.values), batch.labels, self.model.class_prior)

    def bounded(self) -> "BoundedScores":
        return BoundedScores(self.model)

    def binned(self) -> "BinnedScores":
        return BinnedScores(self.model)


class BinnedScores(Confusion, Binned[Tally]):
    """Curves and calibration from one set of bins, since two would differ by a few rows.

    A class's line runs over the rows that are predicted otherwise, and then those predicted as it.
    Of two classes, the first's line would only mirror the second's, which also gives the confusion.
    """

    rows = "test rows"

    def _tally(self, batch: Batch) -> Tally:
        scores, labels = self.model.scores(batch.values), batch.labels
        classes, bins = len(scores), curve_bins(len(scores))
        probability, position = _binned(scores, self.model.class_prior)
        lines = np.arange(classes)[:, None][classes == 2 :]
        position = position[classes == 2 :] + bins * (scores.argmax(axis=0) == lines)
        by_truth = _count(position, lines == labels, 2 * bins).reshape(-1, 2, 2, bins)
        predicted = _predicted(position, probability[classes == 2 :], 2 * bins)
        return Tally(
            **({} if classes == 2 else tally_confusion(scores, labels).parts),
            others=Part(by_truth[:, 0]),
            own=Part(by_truth[:, 1]),
            predicted=Part(predicted.reshape(-1, 2, bins), _SUM_BYTES),
            losses=_losses(probability, labels),
        )

    def people(self, tally: Tally) -> Ints:
        return np.asarray(tally["others"] + tally["own"])

    def merged(self, tally: Tally, merging: Merging) -> Tally:
        parts = tally.parts | tally.only(["others", "own", "predicted"]).map(merging.applied).parts
        if "confusion" in parts:
            confusion, few = tally["confusion"].copy(), merging.few[:, 1]
            commonest = merging.people[:, 1].sum(axis=1).argmax()
            moved, confusion[:, few] = confusion[:, few].sum(axis=1), 0
            confusion[:, commonest] += moved
            parts["confusion"] = Part(confusion)
        return Tally(**parts)

    def caution(self, merging: Merging) -> str:
        sides = merging.people.sum(axis=-1), merging.applied(merging.people).sum(axis=-1)
        if merging.few[:, 1].any() if len(merging.few) > 1 else (sides[0] != sides[1]).any():
            return (
                "few test rows were predicted as some class, so some count as predicted otherwise"
            )
        return ""

    def read(self, total: Tally, noise: float) -> Tally:
        """Return what `Scores` gives. A bin goes to the tenth that its mean probability is in."""
        by_truth, predicted = np.stack([total["others"], total["own"]], axis=1), total["predicted"]
        confusion = total["confusion"] if len(by_truth) > 1 else by_truth[0].sum(axis=-1)
        if len(by_truth) == 1:
            rest = by_truth.sum(axis=1).astype(object) * UNIT - predicted
            by_truth = np.concatenate([by_truth[:, ::-1, ::-1, ::-1], by_truth])
            predicted = np.concatenate([rest[:, ::-1, ::-1], predicted])
        rows = np.maximum(by_truth.sum(axis=1), 1).astype(object)
        tenths = np.clip(predicted * CALIBRATION_BINS // (rows * UNIT), 0, CALIBRATION_BINS - 1)
        within = [tenths == tenth for tenth in range(CALIBRATION_BINS)]
        calibration = [(by_truth * marks[:, None]).sum(axis=(2, 3)) for marks in within]
        by_tenth = [(predicted * marks).sum(axis=(1, 2)) for marks in within]
        return Tally(
            confusion=Part(confusion),
            histogram=Part(by_truth.sum(axis=2)),
            losses=total.parts["losses"],
            calibration=Part(np.stack(calibration, axis=-1)),
            predicted=Part(np.stack(by_tenth, axis=-1), _SUM_BYTES),
        )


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
    probability, position = _binned(scores, priors)
    is_true = np.arange(len(scores))[:, None] == labels
    decile = np.minimum(probability * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    return Tally(
        **tally_confusion(scores, labels).parts,
        histogram=Part(_count(position, is_true, curve_bins(len(scores)))),
        losses=_losses(probability, labels),
        calibration=Part(_count(decile, is_true, CALIBRATION_BINS)),
        predicted=Part(_predicted(decile, probability, CALIBRATION_BINS), _SUM_BYTES),
    )


def _binned(scores: Floats, priors: Floats) -> tuple[Floats, Ints]:
    """Return each class's probability for each row, and the bin of its log-odds."""
    bins = curve_bins(len(scores))
    probability, log_odds = _probabilities_and_log_odds(scores)
    priors = np.clip(priors, 1e-9, 1 - 1e-9)
    log_odds -= np.log(priors / (1 - priors))[:, None]  # a weak model's rows crowd at the prior
    # Naive Bayes gives log-odds of 1e9 on wide tables and 0.1 on weak ones. Compressed twice,
    # bins are under 0.02 wide near zero and still a fraction of their value far out.
    squeezed = np.arcsinh(np.arcsinh(2 * np.clip(log_odds, -1e12, 1e12).astype(np.float32)))
    return probability, np.clip((squeezed / _REACH + 1) * (bins / 2), 0, bins - 1).astype(np.int64)


def _losses(probability: Floats, labels: Ints) -> Part:
    is_true, rows = np.arange(len(probability))[:, None] == labels, np.arange(len(labels))
    given = np.clip(probability[labels, rows], LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    losses = -np.log(given), np.square(probability - is_true).sum(axis=0)
    sums = [int(np.rint(loss * UNIT).astype(np.int64).sum()) for loss in losses]
    return Part(np.array(sums, object), _SUM_BYTES)


def _predicted(position: Ints, probability: Floats, bins: int) -> Array:
    """Return the sum of each class's probabilities in each of its bins."""
    cells = np.arange(len(position))[:, None] * bins + position
    sums = np.bincount(cells.ravel(), probability.ravel(), len(position) * bins)
    return np.rint(sums * UNIT).astype(np.int64).astype(object).reshape(-1, bins)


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
