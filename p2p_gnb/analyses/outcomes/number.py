"""An outcome that is a number. It is the last of a batch's values."""

from collections.abc import Iterator, Sequence

from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.outcomes.base import Outcome, Test, Totaller
from p2p_gnb.batch import Batch, Floats
from p2p_gnb.evaluation import errors
from p2p_gnb.evaluation.errors import Differences, Errors
from p2p_gnb.evaluation.figures import Figure
from p2p_gnb.evaluation.joining import Gain, Measure
from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import CODES, Schema, in_a_formula
from p2p_gnb.sections import significant
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import quoted

_FIGURES = (
    Figure("rmse", "RMSE", note="root mean squared error", axis="from 0", any_size=True),
    Figure("mae", "MAE", note="mean absolute error", axis="from 0", any_size=True),
    Figure("r2", "R²", note="0 is no better than the mean, 1 is perfect", any_size=True),
)


class Number(Outcome):
    reveals = "the count of test rows, and the mean and variance of their outcome and of the errors"
    about = "These are for the test rows. Errors are in the outcome's own unit."

    def read(self, entry: Entry) -> Schema:
        label = entry.label("outcome")
        if label.categories:
            key = "classes" if label == entry.schema.label else "categories"
            is_last = f"{in_a_formula(label.name)} == {label.category_names[-1]!r}"
            raise (entry.fields.get("outcome") or entry.element).error(
                f"this model's outcome must be a number, and {quoted(label.name)} has {key}",
                f"if it holds numbers, remove its `{key}` from the schema; or else add an outcome "
                f"with `formula: {flow(is_last)}`",
            )
        return Schema(label, (), entry.schema.missing)

    def size(self, schema: Schema) -> int:
        return errors.PAIRS.size + len(CODES)

    def statistics(self, test: Test) -> list[Errors]:
        return [Errors(model) for model in test.folds]

    def of_total(self, schema: Schema, total: Tally) -> Metrics:
        return errors.of_total(total)

    def figures(self, metrics: Metrics) -> list[Figure]:
        return [figure._replace(value=metrics[figure.key]) for figure in _FIGURES]

    def warnings(self, schema: Schema, metrics: Metrics) -> Iterator[str]:
        if metrics["r2"] is not None and metrics["r2"] <= 0:
            yield (
                f"on the test rows the model's R² is {significant(metrics['r2'])}, so it predicts "
                "no better than their mean: try other features, or fewer"
            )

    def gain(self, test: Test, rivals: Sequence[Predictor], own: Tally, total: Totaller) -> Gain:
        together = errors.of_total(own)
        alone = errors.of_total(total([Errors(rival) for rival in rivals]))
        squared, absolute = errors.differences(total(list(map(Differences, test.folds, rivals))))
        squares = together["rmse"] ** 2, alone["rmse"] ** 2
        measures = [
            Measure("Mean squared error", "squared error", *squares, squared),
            Measure("MAE", "absolute error", together["mae"], alone["mae"], absolute),
        ]
        more = [["R²", significant(together["r2"]), significant(alone["r2"])]]
        return Gain(alone, measures, "A lower error is better.", more, shown=significant)

    def header(self, schema: Schema) -> list[str]:
        return ["prediction"]

    def of_scored(self, model: Predictor, scores: Floats, batch: Batch) -> Tally:
        return Errors.of(scores, batch)
