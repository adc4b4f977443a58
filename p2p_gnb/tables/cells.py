"""Reading one cell of text as a number or as a gap."""

import re

from p2p_gnb.text import fold

NA_SPELLINGS = ("", "NA", "N/A", "NaN", "-NaN", "NULL", "None", "#N/A", "#NA", "<NA>", r"\N")
NA_FOLDED = frozenset(map(fold, NA_SPELLINGS))

_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf(?:inity)?)")


def to_number(cell: str, decimal: str) -> float | None:
    text = fold(cell)
    return float(text) if _NUMBER.fullmatch(text) else None
