"""A batch's scores as counts and sums: confusion, histograms and losses."""

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.stats import portable
from p2p_gnb.stats.tally import Part, Tally

UNIT = 1 << 30  # of a row's loss or probability
STEPS = 16  # in a bin. A row's *place* counts them from the start of the first bin.
LEAST_PROBABILITY = float(np.finfo(float).eps)  # where scikit-learn's log_loss clips

SUM_BYTES = 12
_REACH = 4.0  # asinh(asinh(2 z)) at log-odds of about 2e11


def curve_bins(classes: int) -> int:
    """Fewer bins for more classes, so that the vector stays small."""
    return 1024 if classes == 2 else 256 if classes <= 32 else 64


def distinct(by_class: Array) -> Array:
    """Of two classes, keep the second's line, since the first's only mirrors it."""
    return by_class[len(by_class) == 2 :]


def tally_confusion(called: Ints, labels: Ints, classes: int) -> Tally:
    cells = np.bincount(labels * classes + called, minlength=classes * classes)
    return Tally(confusion=Part(cells.reshape(classes, classes)))


def tally_scores(scores: Floats, labels: Ints, priors: Floats) -> Tally:
    """`scores` are (classes, rows), and `histogram` is (classes, is of that class or not, bins).

    `places` tell where in a bin its rows lie. Sums of their probabilities would too, but would
    show a lone row's to nine digits, which may be enough to work out its features.
    """
    (probability, place), bins = scored(scores, priors), curve_bins(len(scores))
    position, is_true = place // STEPS, np.arange(len(scores))[:, None] == labels
    return Tally(
        histogram=Part(histogram_of(position, is_true, bins)),
        places=Part(bin_sums(distinct(position), distinct(place), bins)),
        losses=loss_sums(probability, labels),
        expected=Part(_in_units(probability).sum(axis=1).astype(object), SUM_BYTES),
    )


def scored(scores: Floats, priors: Floats) -> tuple[Floats, Ints]:
    """Return each class's probability for each row, and the place of its log-odds."""
    steps = curve_bins(len(scores)) * STEPS
    probability, log_odds = _probabilities_and_log_odds(scores)
    log_odds -= centres(priors)[:, None]  # a weak model's rows crowd at the prior
    # Naive Bayes gives log-odds of 1e9 on wide tables and 0.1 on weak ones. Compressed twice,
    # bins are under 0.02 wide near zero and still a fraction of their value far out.
    squeezed = np.arcsinh(np.arcsinh(2 * np.clip(log_odds, -1e12, 1e12).astype(np.float32)))
    place = np.clip((squeezed / _REACH + 1) * (steps / 2), 0, steps - 1)
    return probability, place.astype(np.int64)


def centres(priors: Floats) -> Floats:
    return portable.logit(np.clip(priors, 1e-9, 1 - 1e-9))


def log_odds_at(shares: Floats) -> Floats:
    """Return the log-odds, less the centre, at these shares of the way along the bins."""
    x = (2 * shares - 1) * _REACH
    for _ in range(2):
        grown = portable.exp(x)
        x = (grown - 1 / grown) / 2
    return x / 2


def edges(priors: Floats, bins: int) -> Floats:
    """Return the probability at which each class's each bin begins."""
    return portable.expit(log_odds_at(np.arange(bins) / bins) + centres(priors)[:, None])


def log_losses(probability: Floats, labels: Ints) -> Floats:
    given = probability[labels, np.arange(len(labels))]
    return np.asarray(-np.log(np.clip(given, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)))


def loss_sums(probability: Floats, labels: Ints) -> Part:
    is_true = np.arange(len(probability))[:, None] == labels
    losses = log_losses(probability, labels), np.square(probability - is_true).sum(axis=0)
    return Part(np.array([int(_in_units(loss).sum()) for loss in losses], object), SUM_BYTES)


def _in_units(values: Floats) -> Ints:
    return np.asarray(np.rint(values * UNIT), np.int64)


def bin_sums(position: Ints, values: Array, bins: int) -> Ints:
    """Return the sum of each class's values in each of its bins, rounded."""
    cells = np.arange(len(position))[:, None] * bins + position
    sums = np.bincount(cells.ravel(), values.ravel(), len(position) * bins)
    return np.rint(sums).astype(np.int64).reshape(-1, bins)


def histogram_of(position: Ints, is_true: Ints, bins: int) -> Ints:
    classes = len(position)
    cells = (2 * np.arange(classes)[:, None] + is_true) * bins + position
    return np.bincount(cells.ravel(), minlength=2 * classes * bins).reshape(classes, 2, bins)


def _probabilities_and_log_odds(scores: Floats) -> tuple[Floats, Floats]:
    """Each class against the rest, without passing through a probability that rounds to 1."""
    shifted = np.maximum(scores - scores.max(axis=0), -1e300)
    weights = np.exp(shifted)
    total = weights.sum(axis=0)
    # The rest of a class that is far ahead would be lost in the total, so it is added apart.
    is_ahead = (shifted == 0) & (total < 1.5)
    rest = np.where(is_ahead, -np.inf, shifted)
    second = rest.max(axis=0)
    ahead = second + np.log(np.exp(np.subtract(rest, second, out=rest), out=rest).sum(axis=0))
    shifted -= np.where(is_ahead, ahead, np.log(np.maximum(total - weights, 0.5)))
    return weights / total, shifted
