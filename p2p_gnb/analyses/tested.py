"""Testing a predictor on the members' rows, wherever it was fitted."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from operator import add

from p2p_gnb.analyses.contract import Cohort, Result
from p2p_gnb.evaluation.joining import Gain
from p2p_gnb.evaluation.metrics import Metrics, without_intervals
from p2p_gnb.evaluation.predictor import METRICS, Predictor
from p2p_gnb.evaluation.yardstick import Yardstick, yardstick_of
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.json_text import to_json
from p2p_gnb.sections import Medium, Section
from p2p_gnb.stats.release import Release, Side
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally

NAME = "test counts"

_OWN = Section("own", "At this site", "", local=True)
_NO_INTERVALS = "The test's figures have no intervals, since people have several rows."


def release(kind: type[Yardstick], schema: Schema, budget: float, side: Side) -> Release:
    budget *= kind.takes_noise
    return Release(NAME, (kind.reveals,), kind.size(schema), budget=budget, side=side)


def run(cohort: Cohort, model: Predictor, folds: Sequence[Predictor] = ()) -> "Tested":
    """Score each fold with its own predictor. With none, `model` scores the rows as one fold."""
    yardstick = yardstick_of(model)(model, folds, cohort.sites if folds[1:] else ())
    totals = cohort.totals_by_fold(NAME, yardstick.statistics)
    result = Tested(yardstick, yardstick.metrics(totals, cohort.guarantee), cohort.alone())
    if result.metrics["rows"]:
        cohort.tell(Topic.METRICS, "tested the model")
    for caution in yardstick.cautions(result.metrics):
        cohort.warn(caution)
    return result


class Tested(Result):
    """A predictor, with its metrics on all members' test rows and on this site's."""

    def __init__(self, yardstick: Yardstick, metrics: Metrics, alone: Cohort) -> None:
        self.model, self.yardstick, self._alone = yardstick.model, yardstick, alone
        self.metrics = without_intervals(metrics) if alone.has_repeats else metrics

    @cached_property
    def _own(self) -> list[Tally]:
        return self._alone.totals_by_fold(NAME, self.yardstick.statistics)

    @cached_property
    def local_metrics(self) -> Metrics:
        found = self.yardstick.metrics(self._own, None)
        if found["sites"]:  # the others' folds are empty here
            found["sites"] = {name: site for name, site in found["sites"].items() if site["rows"]}
        return without_intervals(found) if self._alone.has_repeats else found

    def against(self, rivals: Sequence[Predictor]) -> Gain:
        """Compare with another predictor for each fold, on this site's rows. Nothing is sent."""

        def total(statistics: Sequence[Statistic[Tally]]) -> Tally:
            return reduce(add, self._alone.totals_by_fold(NAME, statistics))

        gain = self.yardstick.gain(rivals, reduce(add, self._own), total)
        return gain.without_intervals() if self._alone.has_repeats else gain

    def files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.metrics)}

    def local_files(self) -> dict[str, bytes]:
        return {METRICS: to_json(self.local_metrics)}

    def shared_sections(
        self, training_rows: float | None = None, of_fit: Iterable[Section] = ()
    ) -> Iterator[Section]:
        """Without `training_rows`, they speak of no training."""
        yield from self.yardstick.page(self.metrics, training_rows)
        if self._alone.has_repeats and self.metrics["rows"] and "intervals" in self.metrics:
            yield Section("no-intervals", "", "", [_NO_INTERVALS], Medium.BOTH)
        yield from of_fit
        withheld = bool(self.local_metrics["rows"])
        yield from self.yardstick.brief(self.metrics, withheld, training_rows is not None)

    def sections(self) -> Iterator[Section]:
        yield from self.shared_sections()
        yield from self.yardstick.own(self.local_metrics, _OWN)

    def figures(self) -> dict[str, str]:
        return self.yardstick.figures(self.metrics)

    def local_figures(self) -> dict[str, str]:
        return {self.yardstick.headline: self.yardstick.main_figure(self.local_metrics)}
