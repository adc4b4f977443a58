"""A model's scores on test rows as a statistic, in each form: all that the metrics come from."""

import math
from abc import abstractmethod

import numpy as np

from p2p_gnb.batch import Batch, Floats, Ints
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.scores.scoring import (
    LEAST_PROBABILITY,
    STEPS,
    SUM_BYTES,
    UNIT,
    bin_sums,
    curve_bins,
    distinct,
    histogram_of,
    loss_sums,
    scored,
    tally_confusion,
    tally_scores,
)
from p2p_gnb.stats.bounded import ONE, wide
from p2p_gnb.stats.statistic import Binned, Merging, Tallied
from p2p_gnb.stats.tally import Part, Tally

_FEW_BINS = 8
_NOISY_CURVE_BINS = 32
_BRIER_WEIGHT = 16
_MOST_LOSS = math.ceil(-math.log(LEAST_PROBABILITY)) * UNIT
_MOST_SQUARES = 2 * UNIT + 1


class _OfModel(Tallied):
    """Its log-odds are binned about those of `prior`, which is by default the model's own."""

    def __init__(self, model: Predictor, prior: Floats | None = None) -> None:
        self.model, self.prior = model, model.class_prior if prior is None else prior

    def of_batch(self, batch: Batch) -> Tally:
        return self.of(self.model.scores(batch.values), batch.labels)

    @abstractmethod
    def of(self, scores: Floats, labels: Ints) -> Tally: ...


class Scores(_OfModel):
    """A predictor's confusion matrix, histograms of its scores, and its losses."""

    @staticmethod
    def size(classes: int) -> int:
        """In the largest of its forms, which is the binned."""
        return classes * (classes + 8 * curve_bins(classes)) + 2

    def of(self, scores: Floats, labels: Ints) -> Tally:
        confusion = tally_confusion(self.model.decide(scores), labels, len(scores))
        return Tally(**confusion.parts, **tally_scores(scores, labels, self.prior).parts)

    def bounded(self) -> "BoundedScores":
        return BoundedScores(self.model, self.prior)

    def binned(self) -> "BinnedScores":
        return BinnedScores(self.model, self.prior)


class BinnedScores(_OfModel, Binned[Tally]):
    """Curves and calibration from one set of bins, since two would differ by a few rows.

    A class's line runs over the rows that are predicted otherwise, and then those predicted as it.
    Of two classes, the first's line would only mirror the second's. The confusion matrix describes
    nobody, so it stays exact.
    """

    rows = "test rows"

    def of(self, scores: Floats, labels: Ints) -> Tally:
        classes, bins, called = len(scores), curve_bins(len(scores)), self.model.decide(scores)
        probability, place = scored(scores, self.prior)
        lines, place = distinct(np.arange(classes)[:, None]), distinct(place)
        position = place // STEPS + bins * (called == lines)
        by_truth = histogram_of(position, lines == labels, 2 * bins).reshape(-1, 2, 2, bins)
        predicted = bin_sums(position, distinct(probability) * UNIT, 2 * bins).astype(object)
        first = tally_confusion(called, labels, classes)
        if classes == 2:  # these are the `people`, who have been counted already
            first.parts["unmerged"] = Part(by_truth.sum(axis=(1, 2)))
        return Tally(
            **first.parts,
            others=Part(by_truth[:, 0]),
            own=Part(by_truth[:, 1]),
            places=Part(bin_sums(position, place, 2 * bins).reshape(-1, 2, bins)),
            predicted=Part(predicted.reshape(-1, 2, bins), SUM_BYTES),
            losses=loss_sums(probability, labels),
        )

    def people(self, tally: Tally) -> Ints:
        return np.asarray(tally["others"] + tally["own"])

    def merged(self, tally: Tally, merging: Merging) -> Tally:
        by_bin = tally.only(["others", "own", "places", "predicted"])
        return Tally(**tally.parts | by_bin.map(merging.applied).parts)

    def cautions(self, people: Ints, total: Tally) -> list[str]:
        before, now = people.sum(axis=1)[-1], self.read(total, 0)["histogram"][-1].sum(axis=0)
        if (now @ now - before @ before) * _FEW_BINS > now.sum() ** 2:  # the pairs that now tie
            return ["the curves rest on few bins, so the AUC is probably too low"]
        return []

    def read(self, total: Tally, noise: float) -> Tally:
        """Return what `Scores` gives, with each bin's sum of probabilities and any `unmerged`."""
        by_truth = np.stack([total["others"], total["own"]], axis=1)
        confusion = total["confusion"]
        histogram, predicted = by_truth.sum(axis=2), total["predicted"].sum(axis=1)
        expected = predicted.sum(axis=1)
        if len(histogram) == 1:
            histogram = np.concatenate([histogram[:, ::-1, ::-1], histogram])
            expected = np.concatenate([int(confusion.sum()) * UNIT - expected, expected])
        return Tally(
            **total.only(total.parts.keys() & {"unmerged"}).parts,
            confusion=Part(confusion),
            histogram=Part(histogram),
            places=Part(total["places"].sum(axis=1)),
            losses=total.parts["losses"],
            expected=Part(expected, SUM_BYTES),
            predicted=Part(predicted, SUM_BYTES),
        )


class BoundedScores(Scores):
    """The parts that are worth their noise, with coarser curves."""

    def of(self, scores: Floats, labels: Ints) -> Tally:
        exact, classes = super().of(scores, labels), len(scores)
        histogram = exact["histogram"].reshape(classes, 2, _NOISY_CURVE_BINS, -1).sum(axis=-1)
        return Tally(
            confusion=wide(exact["confusion"], ONE),
            histogram=wide(histogram, self._bin_weight),
            losses=wide(exact["losses"], [1, _BRIER_WEIGHT]),
        )

    @property
    def _bin_weight(self) -> int:
        return math.isqrt(ONE**2 // len(self.prior))  # a row is in a bin of each class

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
            losses=Part(losses, SUM_BYTES),
        )
