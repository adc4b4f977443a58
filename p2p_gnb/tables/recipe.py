"""Which of a table's columns a schema needs, and whether each is read as numbers or as text.

A site's `--convert` formulas take the place of the table's columns here. So the schema's codes for
missing values apply to the cells that go into a conversion, and everything else to what comes out.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from p2p_gnb.config.element import suggest
from p2p_gnb.config.schema import Category, Column, Formula, Schema
from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.header import column_lookup
from p2p_gnb.tables.values import Values
from p2p_gnb.util.text import quoted

if TYPE_CHECKING:  # most schemas have no formula, and need not load the parser
    from p2p_gnb.config.formula import Conversion
    from p2p_gnb.tables.formula_tree import Resolver


class Recipe:
    """The plan for reading a table under a schema. Making one checks the types in its formulas.

    `schema` has each --convert as a column's formula. `columns` has the table columns to read, by
    name, and `as_numbers` and `as_text` name those that are read in each way. When `drafting` a
    schema, any column may turn out to hold text.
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
            schema = _with_conversions(schema, conversions)
        self.schema = schema
        self.predicting = predicting
        # A repeated column takes its last position, so that the label is still the last.
        self.columns: dict[str, Column] = {}
        for column in schema.read:
            self.columns[column.name] = self.columns.pop(column.name, column)
        plain = [
            column for column in schema.with_label if not (column.formula or column.conditions)
        ]
        self.as_numbers = {
            column.name for column in plain if not (column.categories or column.any_text)
        }
        self.as_text = {column.name for column in plain if column.categories}
        self._sought: dict[str, list[str]] = {}  # the values that formulas seek in each text column
        has_conditions = bool(schema.where or schema.subgroups)
        self.has_formulas = has_conditions or any(column.formula for column in schema.listed)
        if self.has_formulas:
            self._resolve_formulas(drafting)
        else:
            self._sought = {column.name: [] for column in schema.listed if self._is_free(column)}
        self.as_text.update(self._sought)

    @cached_property
    def resolver(self) -> "Resolver":
        """The builder and cache of the formulas' expression trees, which all chunks share."""
        from p2p_gnb.tables.formula_tree import Resolver

        return Resolver(Values(self.schema))

    def _is_free(self, column: Column) -> bool:
        """Return whether the column may hold any text, as an id does."""
        return column.any_text or column is self.schema.id

    def _resolve_formulas(self, drafting: bool) -> None:
        for condition in self.schema.where:
            self.resolver.number(condition)
        for column in self.schema.listed:
            if column.conditions:
                for condition in column.conditions:
                    self.resolver.number(condition)
            elif drafting or column.categories or self._is_free(column):
                self.resolver.cells(column)
            elif column.formula:
                self.resolver.number(column.formula)
        self.as_numbers |= self.resolver.as_numbers
        self._sought = dict(self.resolver.as_text)

    @property
    def optional(self) -> set[str]:
        """The columns that a table may lack: if predicting, those only for label and outcomes."""
        if not self.predicting:
            return set()
        unlabelled = self.schema._replace(label=None, outcomes=())
        return set(self.columns) - {column.name for column in unlabelled.read}

    def expected(self) -> Expected:
        """Return what a file's reader should expect to find in the table.

        If a formula has `city == 'Oslo'`, Oslo is listed as a category of the text column `city`,
        though that may hold other values too.
        """
        columns = dict(self.columns)
        free = set()
        for name, sought in self._sought.items():
            if not (columns[name].categories or name in self.as_numbers):
                free.add(name)
                categories = tuple(Category(text) for text in dict.fromkeys(sought))
                columns[name] = columns[name]._replace(categories=categories)
        return Expected(
            tuple(columns.values()),
            self.schema.missing,
            predicting=self.predicting,
            free=frozenset(free),
            assumed=self.schema.assumed,
        )


def conversions_for(schema: Schema, conversions: Sequence["Conversion"]) -> list["Conversion"]:
    """Return those of a standing node's conversions that concern one study.

    One whose only source is read stays, even if its target is not. It is then refused, since the
    target is probably misspelt, and the source would be used in the wrong unit.
    """
    lookup = column_lookup(list({column.name: column for column in schema.read}.values()))
    kept = []
    for conversion in conversions:
        sources = conversion.formula.names
        names = [conversion.target, *sources] if len(sources) == 1 else [conversion.target]
        if any(lookup.find(name) is not None for name in names):
            kept.append(conversion)
    return kept


def _with_conversions(schema: Schema, conversions: Sequence["Conversion"]) -> Schema:
    """Return the schema with each --convert as its column's formula, applied in order."""
    read = list({column.name: column for column in schema.read}.values())
    lookup = column_lookup(read)
    formulas: dict[str, Formula] = {}  # by the name of the column that each sets

    def find(name: str) -> Column | None:
        index = lookup.find(name)
        return None if index is None else read[index]

    def converted(column: Column) -> Column:
        formula = rewritten(column.formula) if column.formula else formulas.get(column.name)
        return column._replace(formula=formula, conditions=tuple(map(rewritten, column.conditions)))

    def rewritten(formula: Formula) -> Formula:
        return formula.with_inputs(map(converted, formula.inputs))

    def source(name: str, target: Column, formula: Formula) -> Column:
        column = find(name)
        if not column:  # a sole source stands in for the target, and so takes its missing codes
            return Column(name, missing=target.missing if len(formula.names) == 1 else ())
        if column in targets and column.name not in formulas:  # not yet in the agreed coding
            return Column(column.name, column.aliases, column.missing)
        return converted(column)

    targets = []
    for name, _ in conversions:
        target = find(name)
        if not target:
            problem = (
                f"--convert sets {quoted(name)}, which the schema does not read from the table"
            )
            raise InputError(problem, suggest(name, [column.name for column in read]))
        targets.append(target)
    for target, (_, formula) in zip(targets, conversions, strict=True):
        if target.name in formulas:
            problem = f"--convert sets {quoted(target.name)} twice"
            raise InputError(problem, "combine the two into one formula")
        sources = [source(name, target, formula) for name in formula.names]
        formulas[target.name] = formula.with_inputs(sources)
    return schema.with_each(converted)._replace(where=tuple(map(rewritten, schema.where)))
