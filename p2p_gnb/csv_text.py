"""The text of the CSV files that this package writes, which are safe to open in a spreadsheet."""

import re
from collections.abc import Iterable
from typing import Any

_NUMBER = re.compile(r"[+-][0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?")
# Whatever some program takes for the end of a cell or of a line.
_NEEDS_QUOTES = re.compile(r'[",;\x00-\x1f\x85\u2028\u2029]')


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    runs = text[:1] in ("\t", "\r") or text.lstrip()[:1] in (*"=+-@＝＋－＠",)
    return f"'{text}" if runs and not _NUMBER.fullmatch(text.strip()) else text


def cell(text: str) -> str:
    """The csv module would leave a carriage return bare, and so start a row with what follows."""
    text = inert(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def lines(rows: Iterable[Iterable[Any]]) -> bytes:
    """Join numbers, and text that has been through `cell`."""
    return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()


def to_csv(rows: Iterable[Iterable[str | float | None]]) -> bytes:
    return lines(
        (cell(each) if isinstance(each, str) else "" if each is None else each for each in row)
        for row in rows
    )
