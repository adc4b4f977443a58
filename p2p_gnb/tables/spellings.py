"""Which name or category a text means, however it is spelt."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from p2p_gnb.federation.schema import Category
from p2p_gnb.tables.cells import NA_NORMALISED, TRUTHS, either_number, unquoted
from p2p_gnb.text import normalise, trimmed

# What people type among numbers, as `code` spells it. Only a draft guesses by these.
WORDS_FOR_MISSING = (
    r"[-–—*/]+|unk(nown)?|missing|refused|n[./ ]?[adkr]\.?|k\.a\."
    r"|not (done|known|recorded|available|applicable|measured|stated|answered)"
    r"|don['’]?t know|no answer"
)

_CODE = re.compile(r"([+-]?)([0-9]+)(?:\.([0-9]*)|,(?![0-9]{3}$)([0-9]+))?")
_NO_WORDS = NA_NORMALISED | {"?", *TRUTHS.values()}


@lru_cache(maxsize=4096)
def code(text: str) -> str:
    """Normalise text further, so that `1`, `1.0` and `01` are one code."""
    text = unquoted(normalise(text))
    if not (match := _CODE.fullmatch(text)):
        return text.removesuffix(" 00:00:00")  # a date, from a format that has only timestamps
    sign, whole, point, comma = match.groups("")
    digits = f"{whole.lstrip('0') or 0}.{point or comma}".rstrip("0").rstrip(".")
    return digits if sign != "-" or digits == "0" else f"-{digits}"


def meaning(text: str) -> str:
    """Like `code`, and `TRUE` is `1`."""
    return TRUTHS.get(key := code(text), key)


def gap_codes(missing: Iterable[str]) -> frozenset[str]:
    """The cells that mark a gap where a schema lists these, as `code` spells them."""
    return NA_NORMALISED | {*map(code, missing)}


def is_word(cell: str) -> bool:
    """Whether a cell is neither a number nor a gap, whatever the schema and the decimal mark."""
    return either_number(cell) is None and meaning(cell) not in _NO_WORDS


class Lookup:
    """Finds which of several entries a text means, as loosely as their spellings allow.

    Spellings that differ only in case, or only as `1` and `01` do, are then matched strictly.
    """

    def __init__(self, entries: Iterable[Iterable[str]]) -> None:
        spellings = [(text, index) for index, entry in enumerate(entries) for text in entry]
        self._strict = {trimmed(text): index for text, index in spellings}
        self._spellings = spellings
        self._loose: list[tuple[Callable[[str], str], dict[str, int | None]]] = []

    @classmethod
    def of(cls, categories: Sequence[Category]) -> "Lookup":
        # A category's name means it too, unless that would be ambiguous, as in {0: [1], 1: [2]}.
        owner = {code(value): c.name for c in categories for value in c.values}
        clash = any(owner.get(code(c.name), c.name) != c.name for c in categories)
        return cls(c.values if clash and c.values else (c.name, *c.values) for c in categories)

    def find(self, text: str) -> int | None:
        if (index := self._strict.get(trimmed(text))) is not None:
            return index
        if not self._loose:  # most tables never get here
            forms: list[Callable[[str], str]] = [normalise, code, meaning]
            loose = [(form, self._index(form)) for form in forms]
            # In {false: [1], true: [2]}, 0 is not false.
            self._loose = loose[:-1] if None in loose[-1][1].values() else loose
        return next((found[form(text)] for form, found in self._loose if form(text) in found), None)

    def _index(self, form: Callable[[str], str]) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for text, index in self._spellings:
            key = form(text)
            found[key] = index if found.get(key, index) == index else None
        return found
