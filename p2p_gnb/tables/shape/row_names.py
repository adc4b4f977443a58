"""R's row names: a first cell in every row, for which the header has no name.

If the last column is empty, such rows look like rows that end in a delimiter. The wrong choice
would shift every column, so a case that the cells do not settle is refused.
"""

import re
from collections.abc import Sequence

from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.header import lookup_of, misfits
from p2p_gnb.tables.spellings import is_word
from p2p_gnb.text import normalise

_ENOUGH_ROWS = 10  # for cells to count 1, 2, 3 by no chance
_SERIAL = (
    r"(?:.*[\W_])?(?:\w*id|no|nr|num|number|index|idx|key|row|name|n|patient|subject|case|record"
    r"|sample|obs|time|day|visit|rank|#)\W*"
)


def are_present(
    header: Sequence[str], rows: Sequence[Sequence[str]], expected: Expected, place: str
) -> bool:
    """`rows` are the first below the header, and `place` is the header's."""
    longer = [row for row in rows if len(row) == len(header) + 1]
    if len(longer) <= len(rows) / 2 or not header[-1].strip() or not _could_name(longer, 0):
        return False
    shifted = [row[1:] for row in longer]
    if (unfit := misfits(header, shifted, expected)) > (plain := misfits(header, longer, expected)):
        return False
    # Under a name such as `id`, the first cells are its own, unless the second would do as well.
    is_serial = re.fullmatch(_SERIAL, normalise(header[0]))
    if any(row[-1].strip() for row in longer):
        return unfit < plain or not is_serial or _could_name(longer, 1)
    if unfit < plain:
        return True
    if is_serial and not _could_name(longer, 1):
        return False
    counts = [row[0].strip() for row in longer] == [*map(str, range(1, len(longer) + 1))]
    if counts and not is_serial and len(longer) >= _ENOUGH_ROWS:
        return True
    if lookup_of(expected.columns).find(header[-1]) is not None:  # which would have no values
        return False
    raise InputError(
        f"{place}: each row has one cell more than the header, and its last is empty, so either "
        "its first is R's row name or it ends in a delimiter",
        "put a delimiter at the start of the header line for row names, or else at its end",
    )


def _could_name(rows: Sequence[Sequence[str]], place: int) -> bool:
    cells = {row[place].strip() for row in rows}
    return len(cells) == len(rows) and all(cell.isdecimal() or is_word(cell) for cell in cells)
