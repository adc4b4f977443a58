"""The yardstick of a predictor of a number: RMSE, MAE and R²."""

from collections.abc import Iterator, Sequence

from p2p_gnb.batch import Batch, Floats
from p2p_gnb.evaluation import sites
from p2p_gnb.evaluation.joining import Gain, Measure
from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.numeric import errors
from p2p_gnb.evaluation.numeric.errors import Differences, Errors
from p2p_gnb.evaluation.plain import Plain
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.yardstick import Totaller
from p2p_gnb.federation.schema import CODES, Schema
from p2p_gnb.sections import Card, Estimate, Panel, significant
from p2p_gnb.stats.tally import Tally

_TITLES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
_NOTES = {
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "0 is no better than the mean, 1 is perfect",
}


class OfNumbers(Plain):
    reveals = "the count of test rows, and the mean and variance of their outcome and of the errors"
    about = "These are for the test rows. Errors are in the outcome's own unit."
    headline, column = "RMSE", "prediction"
    statistic = Errors

    @staticmethod
    def size(schema: Schema) -> int:
        return errors.PAIRS.size + len(CODES)

    def of_total(self, total: Tally) -> Metrics:
        return errors.of_total(total)

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        if metrics["r2"] is not None and metrics["r2"] <= 0:
            yield (
                f"on the test rows the model's R² is {significant(metrics['r2'])}, so it predicts "
                "no better than their mean: try other features, or fewer"
            )

    def gain(self, rivals: Sequence[Predictor], own: Tally, total: Totaller) -> Gain:
        together, alone = map(errors.of_total, (own, total([*map(Errors, rivals)])))
        squared, absolute = errors.differences(total([*map(Differences, self.folds, rivals)]))
        squares = (each["rmse"] ** 2 for each in (together, alone))
        measures = [
            Measure("Mean squared error", "squared error", next(squares), next(squares), squared),
            Measure("MAE", "absolute error", together["mae"], alone["mae"], absolute),
        ]
        more = [["R²", significant(together["r2"]), significant(alone["r2"])]]
        return Gain(alone, measures, "A lower error is better.", more, shown=significant)

    def cards(self, metrics: Metrics) -> list[Card]:
        return [Card(k, title, significant(metrics[k]), _NOTES[k]) for k, title in _TITLES.items()]

    def panels(self, each: Sequence[Metrics]) -> list[Panel]:
        return [
            sites.from_zero(_TITLES[key], [Estimate(found[key]) for found in each], each[-1][key])
            for key in ("rmse", "mae")
        ]

    def share(self, scores: Floats, batch: Batch) -> Tally:
        return Errors.of(scores, batch)
