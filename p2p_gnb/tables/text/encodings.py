"""Telling a text file's encoding."""

import codecs
import re
from collections.abc import Iterable
from contextlib import suppress

from p2p_gnb.text import normalise

UTF8 = "utf-8"

_MARKS = (
    (codecs.BOM_UTF8, UTF8),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_GBK, _WESTERN = "gb18030", "cp1252"  # GB18030 is GBK and more
NAMES = {_GBK: "GBK", _WESTERN: "Windows-1252"}

_CHINESE_RUN = re.compile(rb"(?:[\xa1-\xf7][\xa1-\xfe])+")


def parse_name(name: str) -> str:
    try:
        "a".encode(name)
        return codecs.lookup(name).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise ValueError("is not a known encoding; try utf-8, utf-16, cp1252 or gbk") from None


def from_start(start: bytes) -> tuple[str | None, int]:
    """Return the encoding that a file's first bytes prove, and the length of its mark."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding, len(mark)
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 16:  # digits and delimiters each have one zero byte
        return "utf-16-le" if odd > even else "utf-16-be", 0
    return None, 0


def guess(data: bytes, expected: Iterable[str]) -> tuple[str, bool]:
    """Choose for bytes beyond ASCII, and say if the choice is sure. `expected` are likely words."""
    readings = {}
    for encoding in (UTF8, _WESTERN, _GBK):
        with suppress(UnicodeDecodeError):
            readings[encoding] = data.decode(encoding)
        if UTF8 in readings:
            return UTF8, True
    if len(readings) < 2:
        return next(iter(readings), UTF8), False
    words = {normalise(word) for word in expected if not word.isascii()}
    western, gbk = (sum(map(normalise(text).__contains__, words)) for text in readings.values())
    if western != gbk:
        return _WESTERN if western > gbk else _GBK, True
    # Chinese comes in runs of pairs of high bytes; accented letters mostly stand alone.
    paired = sum(len(run) for run in _CHINESE_RUN.findall(data) if len(run) > 2)
    high = len(data) - len(data.decode("ascii", "ignore"))
    return _GBK if paired > high / 2 else _WESTERN, False
