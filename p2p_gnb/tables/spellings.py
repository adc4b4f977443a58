"""Which name or category a text means, however it is spelt."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from p2p_gnb.federation.schema import Category
from p2p_gnb.text import normalise, trimmed

_CODE = re.compile(r"([+-]?)([0-9]+)(?:\.([0-9]*)|,(?![0-9]{3}$)([0-9]+))?")


@lru_cache(maxsize=4096)
def code(text: str) -> str:
    """Normalise text further, so that `1`, `1.0` and `01` are one code."""
    text = normalise(text)
    if not (match := _CODE.fullmatch(text)):
        return text
    sign, whole, point, comma = match.groups("")
    digits = f"{whole.lstrip('0') or 0}.{point or comma}".rstrip("0").rstrip(".")
    return digits if sign != "-" or digits == "0" else f"-{digits}"


class Lookup:
    """Finds which of several entries a text means, as loosely as their spellings allow.

    Spellings that differ only in case, or only as `1` and `01` do, are then matched strictly.
    """

    def __init__(self, entries: Iterable[Iterable[str]]) -> None:
        spellings = [(text, index) for index, entry in enumerate(entries) for text in entry]
        self._strict = {trimmed(text): index for text, index in spellings}
        self._spellings = spellings
        self._loose: list[dict[str, int | None]] = []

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
            self._loose = [self._index(normalise), self._index(code)]
        (by_normal, by_code), normal = self._loose, normalise(text)
        return by_normal[normal] if normal in by_normal else by_code.get(code(normal))

    def _index(self, form: Any) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for text, index in self._spellings:
            key = form(text)
            found[key] = index if found.get(key, index) == index else None
        return found
