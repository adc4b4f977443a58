"""Which legacy code page a text is in: settled by the words expected in it, or else guessed."""

import re
from collections.abc import Iterable
from io import BytesIO
from itertools import filterfalse, islice
from unicodedata import is_normalized

from p2p_gnb.tables.text.encodings import GBK, NAMES, UTF8, WESTERN, WINDOWS
from p2p_gnb.text import normalise

# Only expected words lead to one that is not usual.
_USUAL = ["cp1251", "cp932", "cp949", "cp950", "cp1250", "euc_jp", GBK, WESTERN]  # as ties go
_USUAL += ["cp1253", "koi8_r", "cp866", "iso8859_2", "cp1254"]

_SEARCHED_LINES, _SEARCHED_BYTES, _MATCHED_BYTES, _WEIGHED_BYTES = 20_000, 1 << 19, 1 << 15, 1 << 11
_CELL, _WORD = re.compile(r'[^,;|\t"\r\n]+'), re.compile(r"[^\0-@\[-`{-\x7f]{2,}")
# Accents stand among plain letters, never four in a row, and most signs only at a word's end.
_WESTERN_WORD = r"(?!.*[^A-z]{4})(?=.*[A-z\xa0])[¿¡«„“‘°µ€£Œœ]?([A-zÀ-ÿ’´\xa0–—·±]|œ[uid])*.?"


def guess(data: bytes, expected: Iterable[str]) -> tuple[str, bool]:
    """Choose for bytes that are not UTF-8, and say if that is sure. `expected` are likely words.

    UTF-8 is the answer if nothing fits, or if the bytes are that but for some damage.
    """
    sample, words = _sample(data), _terms("\n".join(expected))
    if _is_damaged_utf8(sample, words):
        return UTF8, False
    shown = {page: len(words & _terms(sample.decode(page, "replace"))) for page in NAMES}
    for count in sorted({*shown.values()}, reverse=True):
        tied = (page for page in (NAMES if count else _USUAL) if shown[page] == count)
        readings = {page: hash(text) for page in tied if (text := _read(data, page))}
        if count and len({*readings.values()}) == 1:
            # These read this piece alike, but a later one may hold the other words.
            return min(readings, key=lambda page: _unwritable("".join(words), page)), True
        if readings:
            usual = [page for page in _USUAL if page in readings]
            return _likeliest(sample, usual or [*readings]), False
    return UTF8, False


def _read(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _unwritable(text: str, encoding: str) -> int:
    return len(text) - len(text.encode(encoding, "ignore").decode(encoding, "replace"))


def _sample(data: bytes) -> bytes:
    """Return the first distinct cells beyond ASCII, one to a line."""
    lines = b"".join(islice((row for row in BytesIO(data) if not row.isascii()), _SEARCHED_LINES))
    # After a high byte, a bar may be the second half of a character.
    cells = re.split(rb'[,;\t"\r\n]|(?<![\x80-\xff])\|', lines[:_SEARCHED_BYTES])
    return b"\n".join({cell: None for cell in cells if not cell.isascii()})[:_MATCHED_BYTES]


def _terms(text: str) -> set[str]:
    """Return whole cells and whole words beyond ASCII, since a part may match by chance."""
    return {normalise(t) for t in {*_CELL.findall(text), *_WORD.findall(text)} if not t.isascii()}


def _is_damaged_utf8(sample: bytes, words: set[str]) -> bool:
    runs = {*filterfalse(bytes.isascii, re.findall(rb"[A-Za-z\x80-\xff]+", sample))}
    valid = [text for run in runs if (text := _read(run, UTF8))]
    # A legacy word may be valid UTF-8 by chance, but as a letter or two, or a jumble of scripts.
    real = sum(
        len(text) > 4 or min(text) > "\u3000" or not all(_unwritable(text, p) for p in WINDOWS)
        for text in valid
        if not re.fullmatch(r"[\x80-\u07ff]{1,2}", text)
    )
    return real > len(runs) / 10 or not words.isdisjoint(map(normalise, valid))


def _likeliest(sample: bytes, pages: list[str]) -> str:
    """The library is poor on a few words, so plainly Western or Chinese text does not reach it."""
    sample = re.sub(rb"\n|(?<![\x80-\xff])[|0-9. ]+", b" ", sample)[:_WEIGHED_BYTES]
    words = {*filterfalse(str.isascii, _WORD.findall(sample.decode(WESTERN, "replace")))}
    odd = [word for word in words if not re.fullmatch(_WESTERN_WORD, word)]
    if WESTERN in pages and (not odd or len(odd) < len(words) / 4):
        return WESTERN
    pairs = {*re.findall(rb"[\x80-\xff].?", sample)}
    common = [pair for pair in pairs if re.match(rb"[\xa1-\xa3\xb0-\xd7][\xa1-\xfe]", pair)]
    korean = len(pairs) >= 10 and max(pairs) < b"\xc9"  # Hangul fills only half of those rows
    if GBK in pages and len(common) > len(pairs) * 3 / 4 and not korean:
        return GBK
    return min(pages, key=lambda page: _oddness(sample.decode(page, "ignore"), page))


def _oddness(text: str, page: str) -> float:
    from charset_normalizer import from_bytes

    data = f"{text} ".encode(page, "ignore") * (1 + 64 // (len(text) + 1))  # it skips short text
    match = from_bytes(data, threshold=99, cp_isolation=[page], preemptive_behaviour=False).best()
    # It sees no harm in half-width kana or raised digits, of which wrong readings are full.
    variants = [not is_normalized("NFKC", c) for c in text if not c.isascii()]
    score = match.chaos - match.coherence / 5 if match else 99
    return score + sum(variants) / max(len(variants), 1) / 2
