"""What `where` and formulas cost a table: the rows removed, and the values that were undefined."""

from collections import Counter
from collections.abc import Mapping

from p2p_gnb import events
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.text import counted, quoted


class Losses:
    """Of the `rows` read, some are `removed`, by the place of the first condition that they fail.

    `undefined` counts rows by the text of a formula.
    """

    def __init__(
        self,
        rows: int = 0,
        removed: Mapping[int, int] | None = None,
        undefined: Mapping[str, int] | None = None,
    ) -> None:
        self.rows, self.removed, self.undefined = rows, Counter(removed), Counter(undefined)

    def __add__(self, other: "Losses") -> "Losses":
        removed, undefined = self.removed + other.removed, self.undefined + other.undefined
        return Losses(self.rows + other.rows, removed, undefined)

    def tell(self, table: str, schema: Schema) -> None:
        left = self.rows
        for place, condition in enumerate(schema.where):
            removed, start = self.removed[place], f"{table}: {quoted(condition.text)} removed"
            if removed == left > 0:
                advice = "check how this site spells and measures what it names"
                events.warn(Topic.TABLES, f"{start} every row, {left:,} of {left:,}: {advice}", "")
            else:
                events.info(Topic.READ, f"{start} {removed:,} of {counted(left, 'row')}", "")
            left -= removed
        for formula, rows in self.undefined.items():
            start, end = f"{table}: {quoted(formula)} is undefined in", "and gives a gap there"
            shown = f"{start} {counted(rows, 'row')}, {end}"
            events.warn(Topic.TABLES, shown, f"{start} some rows, {end}")
