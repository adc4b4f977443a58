"""The yardstick of a predictor of a number: RMSE, MAE and R²."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from p2p_gnb.batch import Batch, Floats
from p2p_gnb.evaluation import sites
from p2p_gnb.evaluation.brief import no_metrics
from p2p_gnb.evaluation.joining import Gain, Measure
from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.numeric import errors
from p2p_gnb.evaluation.numeric.errors import Differences, Errors
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.sections import FOLDS, UNTESTED, sizes
from p2p_gnb.evaluation.yardstick import Totaller, Yardstick
from p2p_gnb.federation.schema import CODES, Schema
from p2p_gnb.sections import (
    Card,
    Cards,
    Estimate,
    Forest,
    Medium,
    Section,
    Table,
    significant,
)
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import counted

_TITLES = {"rmse": "RMSE", "mae": "MAE", "r2": "R²"}
_NOTES = {
    "rmse": "root mean squared error",
    "mae": "mean absolute error",
    "r2": "0 is no better than the mean, 1 is perfect",
}


class OfNumbers(Yardstick):
    reveals = "the count of test rows, and the mean and variance of their outcome and of the errors"
    takes_noise, headline = False, "RMSE"

    def __init__(
        self, model: Predictor, folds: Sequence[Predictor] = (), sites: Sequence[str] = ()
    ) -> None:
        super().__init__(model, folds, sites)
        self.statistics = [*map(Errors, self.folds)]

    @staticmethod
    def size(schema: Schema) -> int:
        return errors.PAIRS.size + len(CODES)

    def metrics(self, totals: Sequence[Tally], guarantee: dict[str, float] | None) -> Metrics:
        return errors.of_folds(totals, self.sites)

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

    def page(self, metrics: Metrics, training_rows: float | None) -> Iterator[Section]:
        cards = [Card(k, title, significant(metrics[k]), _NOTES[k]) for k, title in _TITLES.items()]
        about = "These are for the test rows. Errors are in the outcome's own unit."
        content = Cards([*cards, *sizes(metrics, training_rows)])
        yield Section("headline", "", "", [content, about if metrics["rows"] else UNTESTED])
        if metrics["rows"] and metrics["sites"]:
            named, lead = sites.by_name(metrics), sites.basis(training_rows is not None)
            panels = [
                sites.from_zero(_TITLES[key], [Estimate(m[key]) for _, m in named], metrics[key])
                for key in ("rmse", "mae")
            ]
            forest = Forest([name for name, _ in named], panels)
            yield Section("sites", "Site by site", lead, [forest, _table("Site", named)])
        if metrics["rows"] and metrics["folds"] and training_rows is not None:
            folds = ((str(number), each) for number, each in enumerate(metrics["folds"], 1))
            yield FOLDS._replace(content=[_table("Fold", folds)])

    def brief(self, metrics: Metrics, withheld: bool, trained: bool) -> Iterator[Section]:
        line = _in_a_line(metrics) if metrics["rows"] else no_metrics(withheld)
        yield Section("errors", "", line, medium=Medium.TERMINAL)
        if metrics["rows"] and metrics["sites"]:
            table = _table("Site", sites.by_name(metrics))
            yield Section("site-figures", "", sites.basis(trained), [table], Medium.TERMINAL)

    def own(self, metrics: Metrics, heading: Section) -> Iterator[Section]:
        if metrics["rows"]:
            yield heading._replace(content=[_table("Site", [("This site", metrics)])])
            line = _in_a_line(metrics, "this site's ")
            yield Section("own-figures", "", line, medium=Medium.TERMINAL, local=True)

    def figures(self, metrics: Metrics) -> dict[str, str]:
        return {"Test rows": f"{metrics['rows']:,}", **_figures(metrics)}

    def main_figure(self, metrics: Metrics | None) -> str:
        return significant(metrics["rmse"] if metrics else None)

    def header(self) -> list[str]:
        return ["prediction"]

    def columns(self, scores: Floats) -> list[list[Any]]:
        return [scores[0].tolist()]

    def tally(self, scores: Floats, batch: Batch) -> Tally:
        return Errors.of(scores, batch)


def _figures(metrics: Metrics) -> dict[str, str]:
    return {title: significant(metrics[key]) for key, title in _TITLES.items()}


def _in_a_line(metrics: Metrics, whose: str = "") -> str:
    figures = ", ".join(f"{title} {value}" for title, value in _figures(metrics).items())
    return f"On {whose}{counted(metrics['rows'], 'test row')}: {figures}"


def _table(heading: str, named: Iterable[tuple[str, Metrics]]) -> Table:
    rows = [[name, f"{found['rows']:,}", *_figures(found).values()] for name, found in named]
    return Table([heading, "Rows", *_TITLES.values()], rows)
