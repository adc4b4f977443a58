"""Which column each name in a formula means.

A bound formula holds those columns itself, so any part of a schema can be read without the rest.
"""

from collections.abc import Iterable, Iterator
from itertools import count

from p2p_gnb.federation.formula import Formula
from p2p_gnb.federation.schema import Column
from p2p_gnb.text import normalise, quoted

MAX_USES = 32  # of other formulas by one, directly or not; each use counts, which stops a bomb
MAX_NAMES = 100_000  # in all formulas, counted again at each use


class Scope:
    """Names match as they do in a header: exactly if they can, and otherwise in any letter case."""

    def __init__(self, listed: Iterable[Column]) -> None:
        self._exact = {text: column for column in listed for text in (column.name, *column.aliases)}
        self._loose = {normalise(text): column for text, column in self._exact.items()}
        self._names = 0

    def meant(self, formula: Formula, owner: Column | None) -> tuple[Column, ...]:
        """In its `owner`'s formula, a column's own name means the table's column."""
        found = [
            self._exact.get(name) or self._loose.get(normalise(name)) or Column(name)
            for name in formula.names
        ]
        own = owner and Column(owner.name, owner.aliases, owner.missing)
        return (*(own if own and own.name == column.name else column for column in found),)

    def bound(self, formula: Formula, owner: Column | None = None) -> Formula:
        return self._bound(formula, owner, [formula], count(1))

    def _bound(
        self, formula: Formula, owner: Column | None, path: list[Formula], uses: Iterator[int]
    ) -> Formula:
        inputs = [*(formula.inputs or self.meant(formula, owner))]
        self._names += len(inputs)
        if self._names > MAX_NAMES:
            problem = f"brings the names in all formulas, at each use, to over {MAX_NAMES:,}"
            raise path[0].error(problem, "use fewer")
        for i, column in enumerate(inputs):
            if not (inner := column.formula):
                continue
            if any(inner is outer for outer in path):
                problem = f"goes round in a circle, by way of {quoted(column.name)}"
                raise formula.error(problem, "work one of them out from the table's own columns")
            if next(uses) > MAX_USES:
                raise path[0].error(f"uses other formulas more than {MAX_USES} times", "use fewer")
            inputs[i] = column._replace(formula=self._bound(inner, column, [*path, inner], uses))
        return formula.on(inputs)
