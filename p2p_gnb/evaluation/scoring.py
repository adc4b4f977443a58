"""A batch's scores as counts and sums: confusion, histograms and losses."""

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.stats.tally import Part, Tally

UNIT = 1 << 30  # of a row's loss or probability
CALIBRATION_BINS = 10
LEAST_PROBABILITY = float(np.finfo(float).eps)  # where scikit-learn's log_loss clips

SUM_BYTES = 12
_REACH = 4.0  # asinh(asinh(2 z)) at log-odds of about 2e11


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
    probability, position = scored(scores, priors)
    is_true = np.arange(len(scores))[:, None] == labels
    decile = np.minimum(probability * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    return Tally(
        **tally_confusion(scores, labels).parts,
        histogram=Part(histogram_of(position, is_true, curve_bins(len(scores)))),
        losses=loss_sums(probability, labels),
        calibration=Part(histogram_of(decile, is_true, CALIBRATION_BINS)),
        predicted=Part(probability_sums(decile, probability, CALIBRATION_BINS), SUM_BYTES),
    )


def scored(scores: Floats, priors: Floats) -> tuple[Floats, Ints]:
    """Return each class's probability for each row, and the bin of its log-odds."""
    bins = curve_bins(len(scores))
    probability, log_odds = _probabilities_and_log_odds(scores)
    priors = np.clip(priors, 1e-9, 1 - 1e-9)
    log_odds -= np.log(priors / (1 - priors))[:, None]  # a weak model's rows crowd at the prior
    # Naive Bayes gives log-odds of 1e9 on wide tables and 0.1 on weak ones. Compressed twice,
    # bins are under 0.02 wide near zero and still a fraction of their value far out.
    squeezed = np.arcsinh(np.arcsinh(2 * np.clip(log_odds, -1e12, 1e12).astype(np.float32)))
    return probability, np.clip((squeezed / _REACH + 1) * (bins / 2), 0, bins - 1).astype(np.int64)


def loss_sums(probability: Floats, labels: Ints) -> Part:
    is_true, rows = np.arange(len(probability))[:, None] == labels, np.arange(len(labels))
    given = np.clip(probability[labels, rows], LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    losses = -np.log(given), np.square(probability - is_true).sum(axis=0)
    sums = [int(np.rint(loss * UNIT).astype(np.int64).sum()) for loss in losses]
    return Part(np.array(sums, object), SUM_BYTES)


def probability_sums(position: Ints, probability: Floats, bins: int) -> Array:
    """Return the sum of each class's probabilities in each of its bins."""
    cells = np.arange(len(position))[:, None] * bins + position
    sums = np.bincount(cells.ravel(), probability.ravel(), len(position) * bins)
    return np.rint(sums * UNIT).astype(np.int64).astype(object).reshape(-1, bins)


def histogram_of(position: Ints, is_true: Ints, bins: int) -> Ints:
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
