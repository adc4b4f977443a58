"""Which of a table's columns a schema needs, and in which form."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from p2p_gnb.federation.schema import Category, Column, Schema
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.values import Values

if TYPE_CHECKING:
    from p2p_gnb.federation.formula import Conversion


class Recipe:
    """Making one refuses any formula or conversion that could suit no table.

    In `schema`, a converted column is one more with a formula. `columns` are the table's own, by
    name; `as_numbers` and `as_text` name those that are read in each way. In `drafting`, any
    column may turn out to hold text.
    """

    def __init__(
        self,
        schema: Schema,
        conversions: Sequence["Conversion"] = (),
        predicting: bool = False,
        drafting: bool = False,
    ) -> None:
        if predicting:  # every row gets a prediction
            schema = schema._replace(id=None, where=())
        if conversions:
            from p2p_gnb.tables.derived.conversions import applied

            schema = applied(schema, conversions)
        self.schema, self.predicting = schema, predicting
        backwards = {column.name: column for column in reversed(schema.read)}
        self.columns = dict(reversed(backwards.items()))  # the label is still the last
        plain = [column for column in schema.with_label if not column.formula]
        self.as_numbers = {column.name for column in plain if not column.categories}
        self.as_text = {column.name for column in plain if column.categories}
        self._sought: dict[str, list[str]] = {}
        self.has_formulas = bool(schema.where) or any(column.formula for column in schema.listed)
        if self.has_formulas:
            self._try_formulas(drafting)
        elif schema.id:
            self._sought[schema.id.name] = []
        self.as_text |= {*self._sought}

    def _try_formulas(self, drafting: bool) -> None:
        from p2p_gnb.tables.derived.formulas import DryRun

        run = DryRun(Values(self.schema))
        for condition in self.schema.where:
            run.numbers(condition)
        for column in self.schema.listed:
            if drafting or column.categories or column is self.schema.id:
                run.cells(column)
            elif column.formula:
                run.numbers(column.formula)
        self.as_numbers |= run.as_numbers
        self._sought = run.as_text

    @property
    def optional(self) -> set[str]:
        """In predicting, the columns that only the label and the outcomes need."""
        unlabelled = self.schema._replace(label=None, outcomes=())
        return {*self.columns} - {c.name for c in unlabelled.read} if self.predicting else set()

    def expected(self) -> Expected:
        """The text that formulas seek stands for a column's categories, and others may come too."""
        free = {n for n in self._sought if not (self.columns[n].categories or n in self.as_numbers)}

        def described(column: Column) -> Column:
            sought = self._sought[column.name]
            return column._replace(categories=(*map(Category, dict.fromkeys(sought)),))

        columns = (described(c) if name in free else c for name, c in self.columns.items())
        return Expected(
            tuple(columns),
            self.schema.missing,
            predicting=self.predicting,
            free=frozenset(free),
            assumed=self.schema.assumed,
        )
