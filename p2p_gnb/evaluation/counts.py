"""A model's scores on test rows as a statistic, in each form: all that the metrics come from."""

import math

import numpy as np

from p2p_gnb.batch import Batch, Ints, Rows
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.scoring import (
    CALIBRATION_BINS,
    LEAST_PROBABILITY,
    SUM_BYTES,
    UNIT,
    curve_bins,
    histogram_of,
    loss_sums,
    probability_sums,
    scored,
    tally_confusion,
    tally_scores,
)
from p2p_gnb.stats.bounded import ONE, wide
from p2p_gnb.stats.statistic import Binned, Merging, Statistic
from p2p_gnb.stats.tally import Part, Tally
from p2p_gnb.text import counted

_FEW_BINS = 8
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
        probability, position = scored(scores, self.model.class_prior)
        lines = np.arange(classes)[:, None][classes == 2 :]
        position = position[classes == 2 :] + bins * (scores.argmax(axis=0) == lines)
        by_truth = histogram_of(position, lines == labels, 2 * bins).reshape(-1, 2, 2, bins)
        predicted = probability_sums(position, probability[classes == 2 :], 2 * bins)
        return Tally(
            **({} if classes == 2 else tally_confusion(scores, labels).parts),
            others=Part(by_truth[:, 0]),
            own=Part(by_truth[:, 1]),
            predicted=Part(predicted.reshape(-1, 2, bins), SUM_BYTES),
            losses=loss_sums(probability, labels),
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

    def cautions(self, people: Ints, total: Tally) -> list[str]:
        found, after = [], self.read(total, 0)
        calls = after["confusion"].sum(axis=0)[-len(people) :]
        if moved := int(np.abs(calls - people[:, 1].sum(axis=1)).sum()) // min(2, len(people)):
            found.append(
                f"{counted(moved, 'test row')} had to count as predicted otherwise, so the "
                "confusion matrix and the figures made from it are out by about that many"
            )
        before, now = people.sum(axis=1)[-1], after["histogram"][-1].sum(axis=0)
        if (now @ now - before @ before) * _FEW_BINS > now.sum() ** 2:  # the pairs that now tie
            found.append("the curves rest on few bins, so the AUC is probably too low")
        return found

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
            predicted=Part(np.stack(by_tenth, axis=-1), SUM_BYTES),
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
            losses=Part(losses, SUM_BYTES),
        )
