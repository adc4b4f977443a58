"""An outcome that is a time to an event.

The label is the event, so that the guards count those who had it and those who did not. The time
is the one entry of the schema's `outcomes`, which makes it the last of a batch's values.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.outcomes.base import Outcome, Test, Totaller
from p2p_gnb.analyses.outcomes.event import settled
from p2p_gnb.batch import Batch, Floats
from p2p_gnb.evaluation import concordance
from p2p_gnb.evaluation.concordance import KEY, Pairs, Scored
from p2p_gnb.evaluation.figures import Figure
from p2p_gnb.evaluation.joining import Gain, Measure
from p2p_gnb.evaluation.metrics import Metrics, interval
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.federation.schema import Floor, Schema
from p2p_gnb.sections import figure
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import counted, quoted


class TimeToEvent(Outcome):
    keys, most_classes = ("time", "event"), 2
    reveals = f"on the test rows, {concordance.REVEALS}"
    about = (
        "Of two test rows at one site, the concordance is how often the one that had the event "
        "first was given the higher hazard."
    )

    def read(self, entry: Entry) -> Schema:
        if "time" not in entry.fields:
            hint = "in peers.yaml, add `time: COLUMN` to it: how long each person was followed"
            raise entry.element.error("this analysis has no `time`", hint)
        time, event = entry.column("time"), entry.label("event")
        if len(event.categories) != 2:
            raise (entry.fields.get("event") or entry.element).error(
                f"an event needs two categories, and {quoted(event.name)} has "
                f"{len(event.categories) or 'none'}",
                "give it two in the schema, as in `[0, 1]` or `{no: [0, 1], yes: [2]}`",
            )
        if time.categories:
            problem = f"a time must be a number, and {quoted(time.name)} has categories"
            hint = "remove them from the schema, or choose another"
            raise entry.fields["time"].error(problem, hint)
        return Schema(settled(entry, event, is_timed=True), (), entry.schema.missing, (time,))

    def refuse_circular(self, entry: Entry, schema: Schema) -> None:
        """A time or an event may be a formula, so this goes by the table's own columns."""
        assert schema.label
        for feature, column in product(schema.features, (*schema.outcomes, schema.label)):
            if {c.name for c in feature.read} >= {c.name for c in column.read}:
                raise entry.fields["time"].error(
                    f"{quoted(feature.name)} is or uses {quoted(column.name)}, the very outcome "
                    "that is to be explained",
                    "leave it out of this analysis, with `features` or `by`",
                )

    def size(self, schema: Schema) -> int:
        return concordance.SIZE

    def statistics(self, test: Test) -> list[Pairs]:
        return [Pairs(model) for model in test.folds]

    def of_total(self, schema: Schema, total: Tally) -> Metrics:
        return concordance.of_total(total)

    def figures(self, metrics: Metrics) -> list[Figure]:
        ends, pairs = interval(metrics, KEY), counted(metrics["pairs"], "pair")
        return [
            Figure(KEY, "Concordance", metrics[KEY], ends, "0.5 is chance", axis="to 1"),
            Figure("events", "Events", metrics["events"], note=pairs),
        ]

    def warnings(self, schema: Schema, metrics: Metrics) -> Iterator[str]:
        if metrics[KEY] is not None and metrics[KEY] <= 0.5:
            yield (
                f"on the test rows the model's concordance is {figure(metrics[KEY])}, so it "
                "orders them no better than chance"
            )

    def gain(self, test: Test, rivals: Sequence[Predictor], own: Tally, total: Totaller) -> Gain:
        together = concordance.of_total(own)
        alone = concordance.of_total(total([Pairs(rival) for rival in rivals]))
        difference = concordance.with_interval(total(list(map(Pairs, test.folds, rivals))))
        measure = Measure("Concordance", KEY, together[KEY], alone[KEY], difference, better=1)
        return Gain(alone, [measure], "A higher concordance is better.")

    def header(self, schema: Schema) -> list[str]:
        return ["relative_hazard"]

    def of_scored(self, model: Predictor, scores: Floats, batch: Batch) -> list[Scored]:
        return Scored.of([model], batch)

    def of_parts(self, model: Predictor, added: list[Scored]) -> Metrics:
        return super().of_parts(model, concordance.count(added))


def with_rules(schema: Schema) -> Schema:
    """Return the schema on complete rows, and with no negative time."""
    (time,) = schema.outcomes
    return schema.on_complete_rows()._replace(floors=(Floor(time.name, "a time"),))


def in_words(schema: Schema) -> str:
    assert schema.label
    return f"{quoted(schema.label.name)} is {quoted(schema.class_names[schema.event])}"


def no_events(schema: Schema, rows: int) -> tuple[str, str]:
    """Return the problem and its hint."""
    hint = "check how the event is coded, and its `reference`; and `where`"
    return f"{in_words(schema)} in none of the {rows:,} complete rows", hint
