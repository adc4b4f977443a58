"""A time to an event, as part of a schema.

The label is the event, so that the guards count those who had it and those who did not. The time
is the one entry of `outcomes`, which makes it the last of a batch's values.
"""

from collections.abc import Iterable
from itertools import product

from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.event import settled
from p2p_gnb.batch import Array, Batch, Floats
from p2p_gnb.federation.element import Fields
from p2p_gnb.federation.schema import Column, Floor, Schema, Takes
from p2p_gnb.text import quoted

# Times this close, relative to their size, differ only by rounding. It is the tolerance of R's
# `aeqSurv`: 61.4 - 61.2 and 77.5 - 77.3 are one time, though not one float.
TIME_TOLERANCE = 1.5e-8


def read(entry: Entry) -> tuple[Column, Column]:
    """Return the columns of the time and the event."""
    if "time" not in entry.fields:
        hint = "in peers.yaml, add `time: COLUMN` to it: how long each person was followed"
        raise entry.element.error("this analysis has no `time`", hint)
    time, event = entry.column("time"), entry.outcome(Takes.EITHER, named_by="event")
    if len(event.categories) != 2:
        raise (entry.fields.get("event") or entry.element).error(
            f"an event needs two categories, and {quoted(event.name)} has "
            f"{len(event.categories) or 'none'}",
            "give it two in the schema, as in `[0, 1]` or `{no: [0, 1], yes: [2]}`",
        )
    if time.categories:
        problem = f"a time must be a number, and {quoted(time.name)} has categories"
        raise entry.fields["time"].error(problem, "remove them from the schema, or choose another")
    return time, settled(entry, event, is_timed=True)


def with_rules(schema: Schema) -> Schema:
    """Return the schema on complete rows, and with no negative time."""
    (time,) = schema.outcomes
    return schema.on_complete_rows()._replace(floors=(Floor(time.name, "a time"),))


def of_rows(schema: Schema, batch: Batch) -> tuple[Floats, Array]:
    """Return each row's time, and whether it ended in the event."""
    return batch.values[-1], batch.labels == schema.event


def in_words(schema: Schema) -> str:
    assert schema.label
    return f"{quoted(schema.label.name)} is {quoted(schema.class_names[schema.event])}"


def reveals(schema: Schema) -> tuple[str, ...]:
    return "how many rows are left out for a gap", f"how many had the event ({in_words(schema)})"


def refuse_circular(features: Iterable[Column], fields: Fields, *outcomes: Column) -> None:
    """A time or an event may be a formula, so this goes by the table's own columns."""
    for feature, column in product(features, outcomes):
        if {c.name for c in feature.read} >= {c.name for c in column.read}:
            raise fields["time"].error(
                f"{quoted(feature.name)} is or uses {quoted(column.name)}, the very outcome that "
                "is to be explained",
                "leave it out of this analysis, with `features` or `by`",
            )


def no_events(schema: Schema, rows: int) -> tuple[str, str]:
    """Return the problem and its hint."""
    hint = "check how the event is coded, and its `reference`; and `where`"
    return f"{in_words(schema)} in none of the {rows:,} complete rows", hint
