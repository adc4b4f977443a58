"""R's row names: a first cell in every row, for which the header has no name.

One cell too many may also come from a stray delimiter, or from one at each row's end. The wrong
choice would shift the columns, so the table is refused unless something in it tells which.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from p2p_gnb.errors import InputError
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
    counts = _rises(longer) and _begins_with_a_feature(header, expected)
    if any(row[-1].strip() for row in longer):
        # The cells after a stray delimiter would fit better shifted too, so that shows nothing.
        # But R quotes its row names, and nobody types a stray tab.
        is_sure = not is_own and (counts or line.startswith('"') or "\t" in line)
        other = "some cell holds a delimiter"
    else:
        last = lookup_of(expected.columns).find(header[-1])
        if last == len(expected.columns) - 1 and not expected.predicting:
            return False  # the label would have no values
        is_sure = shifted < plain or counts or (is_rs and not is_own)
        other = "it ends in a delimiter"
    if is_sure:
        return True
    raise InputError(
        f"{place}: each row has one cell more than the header, so either its first is R's row "
        f"name, or {other}",
        "name the columns with --columns: the header's names, after one more if there are row "
        "names, as in --columns row,A,B,C; or correct the rows",
    )


def _could_name(rows: Rows, place: int) -> bool:
    """R calls a second copy of row 8 `8.1`."""
    cells = {row[place].strip() for row in rows}
    plain = sum(cell.isdecimal() or is_word(cell) for cell in cells)
    return len(cells) == len(rows) and plain > len(rows) / 2


def _rises(rows: Rows) -> bool:
    """Whether the first cells are whole numbers that rise from row to row."""
    numbers = [int(row[0]) for row in rows if re.fullmatch(r"\s*[0-9]{1,18}\s*", row[0])]
    return len(numbers) == len(rows) >= _ENOUGH_ROWS and all(a < b for a, b in pairwise(numbers))


def _begins_with_a_feature(header: Sequence[str], expected: Expected) -> bool:
    """A feature such as a time may rise, so the schema counts only if it can spare the last."""
    first, last = map(lookup_of(expected.columns).find, (header[0], header[-1]))
    is_measure = bool(re.fullmatch(_MEASURE, normalise(header[0])))
    return is_measure or (first is not None and last is None and not expected.drafting)
