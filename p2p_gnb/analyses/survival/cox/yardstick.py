"""The yardstick of a predictor of hazard: its concordance."""

from collections.abc import Iterator, Sequence

from p2p_gnb.analyses.survival.cox import pairs
from p2p_gnb.analyses.survival.cox.pairs import Pairs, Scored
from p2p_gnb.batch import Batch, Floats
from p2p_gnb.evaluation.joining import Gain, Measure
from p2p_gnb.evaluation.metrics import Metrics, interval, normal_interval
from p2p_gnb.evaluation.paired import Difference
from p2p_gnb.evaluation.plain import Plain
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.yardstick import Totaller
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Axis, Card, Estimate, Panel, figure, span
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import counted

KEY = "concordance"

_LEAST_EVENTS = 10  # with fewer, a normal interval would be far too sure


def _with_interval(total: Tally) -> Difference:
    _, value, error = pairs.estimate(total)
    is_sure = value is not None and total["people"][1] >= _LEAST_EVENTS
    return Difference(value, normal_interval(value or 0, error) if is_sure else None)


def of_total(total: Tally) -> Metrics:
    (rows, events), (share, ends) = total["people"].tolist(), _with_interval(total)
    found = {"rows": rows, "events": events, "pairs": pairs.estimate(total)[0], KEY: share}
    return found | {"intervals": {KEY: ends and [max(ends[0], 0.0), min(ends[1], 1.0)]}}


class OfHazards(Plain):
    reveals = f"on the test rows, {pairs.REVEALS}"
    about = (
        "Of two test rows at one site, the concordance is how often the one that had the event "
        "first was given the higher hazard."
    )
    headline, column = "Concordance", "relative_hazard"
    statistic = Pairs

    @staticmethod
    def size(schema: Schema) -> int:
        return pairs.SIZE

    def of_total(self, total: Tally) -> Metrics:
        return of_total(total)

    def cautions(self, metrics: Metrics) -> Iterator[str]:
        if metrics[KEY] is not None and metrics[KEY] <= 0.5:
            yield (
                f"on the test rows the model's concordance is {figure(metrics[KEY])}, so it "
                "orders them no better than chance"
            )

    def gain(self, rivals: Sequence[Predictor], own: Tally, total: Totaller) -> Gain:
        together, alone = of_total(own), of_total(total([*map(Pairs, rivals)]))
        difference = _with_interval(total([*map(Pairs, self.folds, rivals)]))
        measure = Measure(self.headline, KEY, together[KEY], alone[KEY], difference, better=1)
        return Gain(alone, [measure], "A higher concordance is better.")

    def cards(self, metrics: Metrics) -> list[Card]:
        value, ends = figure(metrics[KEY]), span(interval(metrics, KEY))
        return [
            Card(KEY, self.headline, value, f"95% interval {ends}" if ends else "0.5 is chance"),
            Card("events", "Events", f"{metrics['events']:,}", counted(metrics["pairs"], "pair")),
        ]

    def panels(self, each: Sequence[Metrics]) -> list[Panel]:
        shares = [Estimate(found[KEY], interval(found, KEY)) for found in each]
        return [Panel(Axis(self.headline), shares, each[-1][KEY])]

    def share(self, scores: Floats, batch: Batch) -> list[Scored]:
        return Scored.of([self.model], batch)

    def of_shares(self, added: list[Scored]) -> Metrics:
        return self.metrics([pairs.count(added)], None)
