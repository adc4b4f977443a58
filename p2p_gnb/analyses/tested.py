"""Testing a predictor on the members' rows, wherever it was fitted."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from operator import add

from p2p_gnb.analyses.contract import Cohort, Result
from p2p_gnb.evaluation import brief, metrics, paired, sections, sites
from p2p_gnb.evaluation.cautions import cautions
from p2p_gnb.evaluation.counts import Scores
from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.predictor import METRICS, Predictor
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.json_text import to_json
from p2p_gnb.sections import Section, figure
from p2p_gnb.stats.release import Release, Side
from p2p_gnb.stats.tally import Tally

NAME = "test counts"


def release(schema: Schema, budget: float, side: Side = Side.TEST) -> Release:
    reveals = "counts and histograms of the model's results on test rows"
    return Release(NAME, (reveals,), Scores.size(len(schema.class_names)), budget=budget, side=side)


def run(cohort: Cohort, model: Predictor, folds: Sequence[Predictor] = ()) -> "Tested":
    """Score each fold with its own predictor. With none, `model` scores the rows as one fold."""
    # Folds differ in their priors by chance, which should not rank one above another. Sites
    # differ in earnest, so theirs are put on one scale.
    prior = model.class_prior if cohort.sites else None
    scores = [Scores(each, prior) for each in folds or [model]]
    totals = cohort.totals_by_fold(NAME, scores)
    cohort.tell(Topic.METRICS, "tested the model")
    result = Tested(cohort, model, scores, totals)
    for caution in cautions(result.metrics, model.schema):
        cohort.warn(caution)
    return result


class Tested(Result):
    """A predictor, with its metrics on all members' test rows and on this site's."""

    def __init__(
        self, cohort: Cohort, model: Predictor, scores: list[Scores], totals: list[Tally]
    ) -> None:
        self.model, self._scores, self._alone = model, scores, cohort.alone()
        self._sites = cohort.sites if len(scores) > 1 else ()
        self._priors = [each.prior for each in scores]
        self.metrics = metrics.of_folds(model, totals, self._priors, self._sites, cohort.guarantee)

    @cached_property
    def _own(self) -> list[Tally]:
        return self._alone.totals_by_fold(NAME, self._scores)

    @cached_property
    def local_metrics(self) -> Metrics:
        found = metrics.of_folds(self.model, self._own, self._priors, self._sites)
        if self._sites:  # the others' folds are empty here
            found["sites"] = {name: site for name, site in found["sites"].items() if site["rows"]}
        return found

    def against(self, rivals: Sequence[Predictor]) -> paired.Comparison:
        """Compare with another predictor for each fold, on this site's rows. Nothing is sent."""
        own, theirs = reduce(add, self._own), [*map(Scores, rivals)]
        other = reduce(add, self._alone.totals_by_fold(NAME, theirs))
        pairs = paired.statistics(self._scores, theirs, own, other)
        spread = reduce(add, self._alone.totals_by_fold(NAME, pairs))
        return paired.compare(self.model.schema, own, other, spread)

    def files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.metrics)}

    def local_files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.local_metrics)}

    def shared_sections(
        self, training_rows: float | None = None, of_fit: Iterable[Section] = ()
    ) -> Iterator[Section]:
        """Without `training_rows`, they speak of no training."""
        yield from sections.quality(self.metrics, training_rows)
        yield from of_fit
        yield brief.classification_report(self.metrics, withheld=bool(self.local_metrics["rows"]))
        if self.metrics["sites"] and self.metrics["rows"]:
            yield sites.brief(self.metrics, held_out=training_rows is not None)

    def sections(self) -> Iterator[Section]:
        yield from self.shared_sections()
        yield from sites.own(self.local_metrics)

    def figures(self) -> dict[str, str]:
        return brief.main_figures(self.metrics)

    def local_figures(self) -> dict[str, str]:
        return {"AUC": figure(self.local_metrics["roc_auc"])}
