"""R's row names: a first cell in every row, for which the header has no name.

One cell too many may also come from a stray delimiter, or from one at each row's end. The wrong
choice would shift the columns, so it is refused if in doubt, and told unless it is certain.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from p2p_gnb import events
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.header import lookup_of, misfits
from p2p_gnb.tables.spellings import is_word
from p2p_gnb.text import normalise

Rows = Sequence[Sequence[str]]

_ENOUGH_ROWS = 10  # for cells to rise by no chance
_SERIAL = (
    r"(.*[\W_])?(\w*(id|num|nummer|number|name)|no|nr|index|idx|key|row|mrn|seqn|pt|pat\w*|subj\w*"
    r"|part\w*|case|record|sample|obs|time|day|visit|rank|.)\W*"
)


def are_present(
    header: Sequence[str], rows: Rows, quoted: bool, expected: Expected, place: str
) -> bool:
    """`quoted` is whether the header and a row both begin with a quote, as R's do by default."""
    longer = [row for row in rows if len(row) == len(header) + 1]
    if len(longer) <= len(rows) / 2 or not header[-1].strip() or not _could_name(longer, 0):
        return False
    shifted, plain = (misfits(header, [row[at:] for row in longer], expected) for at in (1, 0))
    if shifted > plain:
        return False
    is_serial = bool(re.fullmatch(_SERIAL, normalise(header[0])))
    if any(row[-1].strip() for row in longer):
        if quoted:
            return True
        # Under a name such as `id` the first cells are its own, unless the second would do too.
        likely, other = not is_serial or _could_name(longer, 1), "some cell holds a delimiter"
    else:
        lookup = lookup_of(expected.columns)
        first, last = lookup.find(header[0]), lookup.find(header[-1])
        if last == len(expected.columns) - 1 and not expected.predicting:
            return False  # the label would have no values
        # No feature rises from row to row, and with row names the last column is empty.
        is_feature = not is_serial if expected.drafting else first is not None
        likely = shifted < plain or (is_feature and last is None and _rises(longer))
        other = "it ends in a delimiter"
    if not likely:
        raise InputError(
            f"{place}: each row has one cell more than the header, so either its first is R's row "
            f"name, or {other}",
            "for row names, put a delimiter at the start of the header line; otherwise give the "
            "header and the rows as many cells",
        )
    text = "each row has one cell more than the header, and the first is taken for R's row name"
    events.warn(Topic.TABLES, f"{place}: {text}")
    return True


def _could_name(rows: Rows, place: int) -> bool:
    """R calls a second copy of row 8 `8.1`."""
    cells = {row[place].strip() for row in rows}
    plain = sum(cell.isdecimal() or is_word(cell) for cell in cells)
    return len(cells) == len(rows) and plain > len(rows) / 2


def _rises(rows: Rows) -> bool:
    numbers = [int(row[0]) for row in rows if re.fullmatch(r"\s*[0-9]{1,18}\s*", row[0])]
    return len(numbers) == len(rows) >= _ENOUGH_ROWS and all(a < b for a, b in pairwise(numbers))
