"""Headers that take more than one row."""

import re
from collections.abc import Sequence
from itertools import zip_longest

from p2p_gnb.errors import InputError
from p2p_gnb.tables.cells import either_number
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.header import lookup_of, misfits
from p2p_gnb.tables.spellings import code, is_word

Cells = Sequence[str]

_QUALTRICS = '{"ImportId"'


def joined(upper: Cells, lower: Cells, expected: Expected) -> list[str] | None:
    """Return the names of a header in which one cell spans several others below it, if it is one.

    Each is both its cells, as in `pressure systolic`, unless the schema knows the lower alone.
    """
    pairs = [(a.strip(), b.strip()) for a, b in zip_longest(upper, lower, fillvalue="")]
    names, span, spans = list[str](), "", list[int]()
    for (above, below), (next_above, next_below) in zip(pairs, [*pairs[1:], ("", "")], strict=True):
        if above or not below:
            span = above if below and next_below and not next_above else ""
        if below and not (span and (is_word(below) or re.fullmatch(r"(19|20)\d\d", below))):
            return None
        spans += [len(names)] if below else []
        names.append(f"{span} {below}" if below else above)
    lookup = lookup_of(expected.columns if spans else ())
    # A title spans the whole header, so some name must stand alone.
    alone = [place for place, name in enumerate(names) if name and place not in spans]
    if not spans or not any(at < spans[-1] or lookup.find(names[at]) is not None for at in alone):
        return None
    known = {at: pairs[at][1] for at in spans if lookup.find(pairs[at][1]) is not None}
    return [known.get(place, name) for place, name in enumerate(names)]


def further_rows(header: Cells, rows: Sequence[Cells], expected: Expected, place: str) -> int:
    """Return how many of the rows below a header belong to it. `place` is that of the first.

    Only a survey export's are certain. Others are refused, as they could be a row of faulty data.
    """
    for count, row in enumerate(rows[:2], 1):
        if any(cell.startswith(_QUALTRICS) for cell in row):
            return count
    could_be_data = not expected.drafting and not misfits(header, rows[:1], expected)
    if len(rows) > 2 and not could_be_data and _is_heading(rows[0], rows[1:]):
        raise InputError(
            f"{place}: this looks like a second header row, with units or descriptions",
            "remove it, so that one row names the columns",
        )
    return 0


def _is_heading(row: Cells, rest: Sequence[Cells]) -> bool:
    """Whether a row has only words that never recur, over columns of numbers or of a few values."""
    if any(either_number(cell) is not None for cell in row):
        return False
    rest, out_of_place = rest[2:] if len(rest) > 10 else rest, list[bool]()  # it may not be alone
    for place, cell in enumerate(row):
        if is_word(cell):
            below = [other[place] for other in rest if place < len(other) and other[place].strip()]
            if (distinct := {*map(code, below)}) == {code(cell)} and len(below) < len(rest):
                continue  # a survey's tick box holds its own heading, or nothing
            if code(cell) in distinct:
                return False
            few = len(below) >= 10 and len(distinct) <= len(below) / 4
            out_of_place.append(bool(below) and (few or not any(map(is_word, below))))
    return sum(out_of_place) >= 2 or (out_of_place == [True] and len(row) > 2)
