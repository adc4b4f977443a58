"""The yardstick of a predictor of classes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from p2p_gnb.batch import Batch, Floats
from p2p_gnb.csv_text import cell
from p2p_gnb.evaluation import brief, paired, sections, sites
from p2p_gnb.evaluation.cautions import cautions
from p2p_gnb.evaluation.joining import Gain, Measure
from p2p_gnb.evaluation.metrics import Metrics, of_folds, rare_class, right
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.scores.counts import Scores
from p2p_gnb.evaluation.yardstick import Totaller, Yardstick
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Section, figure, percent
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import quoted


class OfClasses(Yardstick):
    reveals = "counts and histograms of the model's results on test rows"
    takes_noise, headline = True, "AUC"

    statistics: list[Scores]

    def __init__(
        self, model: Predictor, folds: Sequence[Predictor] = (), sites: Sequence[str] = ()
    ) -> None:
        super().__init__(model, folds, sites)
        # Folds differ in their priors by chance, which should not rank one above another. Sites
        # differ in earnest, so theirs are put on one scale.
        prior = model.class_prior if sites else None
        self.statistics = [Scores(each, prior) for each in self.folds]

    @staticmethod
    def size(schema: Schema) -> int:
        return Scores.size(len(schema.class_names))

    def metrics(self, totals: Sequence[Tally], guarantee: dict[str, float] | None) -> Metrics:
        priors = [each.prior for each in self.statistics]
        return of_folds(self.model, totals, priors, self.sites, guarantee)

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        return cautions(metrics, self.model.schema)

    def gain(self, rivals: Sequence[Predictor], own: Tally, total: Totaller) -> Gain:
        other = total(theirs := [*map(Scores, rivals)])
        spread = total(paired.statistics(self.statistics, theirs, own, other))
        together, alone, area, loss = paired.compare(self.model.schema, own, other, spread)
        measures = [
            Measure("ROC AUC", "AUC", together["roc_auc"], alone["roc_auc"], area, better=1),
            Measure("Log loss", "log loss", together["log_loss"], alone["log_loss"], loss),
        ]
        gain = Gain(alone, measures, "A higher AUC is better, and a lower log loss.")
        if rare := rare_class(together):
            shares = (percent(each["per_class"][rare]["recall"]) for each in (together, alone))
            return gain._replace(more=[[f"Recall of {quoted(rare)}", *shares]])
        both = f"{figure(together['accuracy'])} together, {figure(alone['accuracy'])} alone"
        return gain._replace(
            more=[["Rows right", f"{right(together):,}", f"{right(alone):,}"]],
            lines=[f"Accuracy on this site's own test rows: {both}"],
        )

    def page(self, metrics: Metrics, training_rows: float | None) -> Iterator[Section]:
        return sections.quality(metrics, training_rows)

    def brief(self, metrics: Metrics, withheld: bool, trained: bool) -> Iterator[Section]:
        yield brief.classification_report(metrics, withheld)
        if metrics["sites"] and metrics["rows"]:
            yield sites.brief(metrics, held_out=trained)

    def own(self, metrics: Metrics, heading: Section) -> Iterator[Section]:
        return sites.own(metrics, heading)

    def figures(self, metrics: Metrics) -> dict[str, str]:
        return brief.main_figures(metrics)

    def main_figure(self, metrics: Metrics | None) -> str:
        return figure(metrics["roc_auc"] if metrics else None)

    def header(self) -> list[str]:
        return ["prediction", *(f"p_{name}" for name in self.model.schema.class_names)]

    def columns(self, scores: Floats) -> list[list[Any]]:
        classes = np.array([*map(cell, self.model.schema.class_names)], object)
        probabilities = np.exp(log_probabilities(scores))
        return [classes[self.model.decide(scores)].tolist(), *probabilities.tolist()]

    def share(self, scores: Floats, batch: Batch) -> Tally:
        return self.statistics[0].of(scores, batch.labels)
