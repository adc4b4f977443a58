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
    r"(.*[\W_])?(\w*(id|num|nummer|number|name)|no|nr|sn|serial|index|idx|key|row|mrn|seqn|pt"
    r"|pat\w*|subj\w*|part\w*|case|record|sample|obs|time|day|visit|rank|序号|编号|.)\W*"
)
_AS_R_WRITES = r'"[1-9][0-9.]*"("[^"]*"|[^"])*?[\t ,;|]-?[0-9]'  # a quoted number, then a bare one
_MEASURE = r"(age|sex|gender|weight|height|bmi|income|score|dose)\b.*"


def are_present(
    header: Sequence[str], rows: Rows, line: str, expected: Expected, place: str
) -> bool:
    """`rows` are the first below the header, and `line` is the first of them as it is written."""
    longer = [row for row in rows if len(row) == len(header) + 1]
    if len(longer) <= len(rows) / 2 or not header[-1].strip():
        return False
    is_rs = bool(re.match(_AS_R_WRITES, line))
    shifted, plain = (misfits(header, [row[at:] for row in longer], expected) for at in (1, 0))
    if shifted > plain or not (is_rs or _could_name(longer, 0)):
        return False
    # Under a name such as `id` the first cells are its own, unless the second would do too.
    is_own = bool(re.fullmatch(_SERIAL, normalise(header[0]))) and not _could_name(longer, 1)
    start = f"{place}: each row has one cell more than the header"
    if any(row[-1].strip() for row in longer):
        likely, other = is_rs or not is_own, "some cell holds a delimiter"
    else:
        last = lookup_of(expected.columns).find(header[-1])
        if last == len(expected.columns) - 1 and not expected.predicting:
            return False  # the label would have no values
        likely = shifted < plain or is_rs or _counts(header, longer, expected)
        other = "it ends in a delimiter"
        # Without classes to check the cells by, this everyday case would always be refused.
        if not likely and is_own and (expected.drafting or expected.predicting):
            advice = "if its first is R's row name, put a delimiter at the start of the header line"
            events.warn(Topic.TABLES, f"{start}, and is taken to end in a delimiter: {advice}")
            return False
    if not likely:
        raise InputError(
            f"{start}, so either its first is R's row name, or {other}",
            "for row names, put a delimiter at the start of the header line; otherwise give the "
            "header and the rows as many cells",
        )
    if is_own or not is_rs:
        events.warn(Topic.TABLES, f"{start}, and the first is taken for R's row name")
    return True


def _could_name(rows: Rows, place: int) -> bool:
    """R calls a second copy of row 8 `8.1`."""
    cells = {row[place].strip() for row in rows}
    plain = sum(cell.isdecimal() or is_word(cell) for cell in cells)
    return len(cells) == len(rows) and plain > len(rows) / 2


def _counts(header: Sequence[str], rows: Rows, expected: Expected) -> bool:
    """Whether the first cells rise from row to row, under the name of a feature.

    A feature such as a time may rise, so the schema's word counts only if it can spare the last.
    """
    first, last = map(lookup_of(expected.columns).find, (header[0], header[-1]))
    is_measure = bool(re.fullmatch(_MEASURE, normalise(header[0])))
    is_feature = is_measure or (first is not None and last is None and not expected.drafting)
    numbers = [int(row[0]) for row in rows if re.fullmatch(r"\s*[0-9]{1,18}\s*", row[0])]
    rises = all(a < b for a, b in pairwise(numbers))
    return is_feature and rises and len(numbers) == len(rows) >= _ENOUGH_ROWS
