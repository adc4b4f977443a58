"""Which of an outcome's two categories is the event.

The wrong choice turns every ratio upside down and looks just as plausible. So the event is taken
unasked only from the few codings that have one meaning, and otherwise the file must say.
"""

import re

from p2p_gnb.analyses.entry import Entry
from p2p_gnb.errors import InputError
from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.schema import Column
from p2p_gnb.federation.schema_section import plain_column
from p2p_gnb.text import normalise, quoted

# In each pair, the second is the event.
_OBVIOUS = (
    ("0", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("n", "y"),
    ("absent", "present"),
    ("negative", "positive"),
    ("alive", "dead"),
)
# Under such a name, 1 often marks those who did not have the event. A licence or a census is none.
_CENSORING = re.compile(r"(?i)cnsr|(?<!li)cens(?!us)|zens[iu]")
_STILL_ALIVE = re.compile(r"(?i)alive|survived")
_UNCLEAR = "it is not clear which value of"


class UnclearEvent(InputError):
    """A caller that drafted the schema has its own option to suggest."""

    @property
    def problem(self) -> str:
        """The message, without the place in a file."""
        return self.message[self.message.index(_UNCLEAR) :]


def settled(entry: Entry, column: Column, is_timed: bool = False) -> Column:
    """Return a column of two categories, with the one that is not the event as its reference.

    If the event `is_timed`, the other category means that the person was censored.
    """
    if column.reference or column.name in entry.schema.referenced:
        return column
    names = " ".join([column.name, *column.aliases])
    may_mark_censoring = _CENSORING.search(names) or (is_timed and _STILL_ALIVE.search(names))
    first, second = column.category_names
    pair = _spelt(first), _spelt(second)
    if not may_mark_censoring and pair in _OBVIOUS:
        return column
    if not may_mark_censoring and pair[::-1] in _OBVIOUS:  # "Yes" sorts before "no"
        return column._replace(reference=second)
    where = entry.fields.get("event") or entry.fields.get("outcome") or entry.element
    problem = (
        f"{where.where}: {_UNCLEAR} {quoted(column.name)} is the event: "
        f"{quoted(first)} or {quoted(second)}"
    )
    if may_mark_censoring:
        problem += " (its name suggests that it marks those who were censored)"
    hint = (
        f"name the other one as its `reference` in the schema: if the event is {quoted(first)}, "
        f"write `{_line(entry, column, second)}`; if it is {quoted(second)}, write "
        f"`{_line(entry, column, first)}`"
    )
    raise UnclearEvent(problem, hint)


def _spelt(name: str) -> str:
    return normalise(name).removesuffix(".0")


def _line(entry: Entry, column: Column, reference: str) -> str:
    """Return the column's entry in the schema, with this reference."""
    is_label = column == entry.schema.label
    formula = column.formula and column.formula.on(())  # the schema supplies its inputs
    column = column._replace(reference=reference, formula=formula)
    if is_label:
        return f"label: {flow(plain_column(column._replace(categories=())))}"
    return flow(plain_column(column))
