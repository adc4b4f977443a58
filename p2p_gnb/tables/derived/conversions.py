"""`--convert`: a site's own formulas, put in the place of the table's columns that a schema reads.

So the schema's gap codes apply to the cells that go in, and everything else to what comes out.
"""

from collections.abc import Sequence

from p2p_gnb.errors import InputError
from p2p_gnb.federation.element import suggest
from p2p_gnb.federation.formula import Conversion, Formula
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.tables.header import lookup_of
from p2p_gnb.text import quoted


def applied(schema: Schema, conversions: Sequence[Conversion]) -> Schema:
    """Each conversion sees the results of those before it."""
    read = [*{column.name: column for column in schema.read}.values()]
    lookup, made = lookup_of(read), dict[str, Formula]()

    def known(name: str) -> Column | None:
        return None if (index := lookup.find(name)) is None else read[index]

    def converted(column: Column) -> Column:
        formula = rewritten(column.formula) if column.formula else made.get(column.name)
        return column._replace(formula=formula)

    def rewritten(formula: Formula) -> Formula:
        return formula.on(map(converted, formula.inputs))

    def source(name: str, target: Column, formula: Formula) -> Column:
        if not (column := known(name)):  # a sole source stands in for the target
            return Column(name, missing=() if formula.names[1:] else target.missing)
        if column in targets and column.name not in made:  # not yet in the agreed coding
            return Column(column.name, column.aliases, column.missing)
        return converted(column)

    targets = [known(name) or _refuse_unused(name, read) for name, _ in conversions]
    for target, (_, formula) in zip(targets, conversions, strict=True):
        if target.name in made:
            raise InputError(f"--convert sets {quoted(target.name)} twice", "make one of the two")
        made[target.name] = formula.on(source(name, target, formula) for name in formula.names)
    return schema.with_each(converted)._replace(where=(*map(rewritten, schema.where),))


def _refuse_unused(name: str, read: Sequence[Column]) -> Column:
    problem = f"--convert sets {quoted(name)}, which the schema does not read from the table"
    raise InputError(problem, suggest(name, [column.name for column in read]))
