"""Which of an outcome's two categories is the event.

The wrong choice turns every ratio upside down and looks just as plausible. So the event is taken
unasked only from the few codings that have one meaning, and otherwise the file must say.
"""

import re

from p2p_gnb.analyses.entry import Entry
from p2p_gnb.errors import InputError
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Column, is_obvious_event
from p2p_gnb.federation.schema_section import plain_column
from p2p_gnb.text import quoted

# Under such a name, 1 often marks those who did not have the event. A licence or a census is none.
_CENSORING = re.compile(r"(?i)cnsr|(?<!li)cens(?!us)|zens[iu]")
_STILL_ALIVE = re.compile(r"(?i)alive|living|surviv|free")


class UnclearEvent(InputError):
    """A caller that drafted the schema has no file to point to, and its own option to suggest."""


def may_mark_censoring(name: str, is_timed: bool) -> bool:
    return bool(_CENSORING.search(name) or (is_timed and _STILL_ALIVE.search(name)))


def question(column: Column) -> str:
    first, second = map(quoted, column.category_names)
    return f"it is not clear which value of {quoted(column.name)} is the event: {first} or {second}"


def settled(entry: Entry, column: Column, is_timed: bool = False) -> Column:
    """Return a column of two categories, with the one that is not the event as its reference.

    If the event `is_timed`, the other category means that the person was censored.
    """
    if column.reference or column.name in entry.schema.referenced:
        return column
    names = [column.name, *column.aliases]
    if column.formula and len(column.formula.steps) == 1:  # it only renames a column
        names += column.formula.names
    is_suspect = may_mark_censoring(" ".join(names), is_timed)
    first, second = column.category_names
    if not is_suspect and is_obvious_event(first, second):
        return column
    if not is_suspect and is_obvious_event(second, first):  # "Yes" sorts before "no"
        return column._replace(reference=second)
    where = entry.fields.get("event") or entry.fields.get("outcome") or entry.element
    problem = f"{where.where}: {question(column)}"
    if is_suspect:
        problem += " (its name suggests that it marks those who were censored)"
    hint = (
        f"name the other one as its `reference` in the schema: if the event is {quoted(first)}, "
        f"write `{_line(entry, column, second)}`; if it is {quoted(second)}, write "
        f"`{_line(entry, column, first)}`"
    )
    raise UnclearEvent(problem, hint)


def _line(entry: Entry, column: Column, reference: str) -> str:
    """Return the column's entry in the schema, with this reference."""
    is_label = column == entry.schema.label
    formula = column.formula and column.formula.on(())  # the schema supplies its inputs
    column = column._replace(reference=reference, formula=formula)
    if is_label:
        return f"label: {flow(plain_column(column._replace(categories=())))}"
    return flow(plain_column(column))
