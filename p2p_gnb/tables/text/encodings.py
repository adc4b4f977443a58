"""A file's encoding: stated, proven by its bytes, or guessed."""

import codecs
from contextlib import suppress

from p2p_gnb import events
from p2p_gnb.events import Topic
from p2p_gnb.tables.grid import Expected

UTF8 = "utf-8"

_MARKS = (
    (codecs.BOM_UTF8, UTF8),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
GBK, WESTERN = "gb18030", "cp1252"  # GB18030 is GBK and more
# Each code page is the widest of its family.
WINDOWS = {f"cp{page}": f"Windows-{page}" for page in (1252, 1250, 1251, *range(1253, 1258))}
NAMES = WINDOWS | {"cp932": "Shift-JIS", "euc_jp": "EUC-JP", "cp949": "EUC-KR", "cp950": "Big5"}
NAMES |= {GBK: "GBK", "iso8859_2": "ISO-8859-2", "koi8_r": "KOI8-R", "mac_roman": "MacRoman"}
NAMES |= {f"cp{page}": f"CP{page}" for page in (850, 852, 866, 874)}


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


class Finding:
    """What is known of a file's encoding. That stays None for as long as its text is ASCII."""

    def __init__(self, name: str, stated: str | None, expected: Expected) -> None:
        self.encoding, self.sure = stated, stated is not None
        self._name, self._expected = name, expected

    def __str__(self) -> str:
        encoding = self.encoding or UTF8
        is_guess = encoding != UTF8 and not self.sure
        return NAMES.get(encoding, encoding.upper()) + (" (a guess)" if is_guess else "")

    def weigh(self, data: bytes) -> str:
        """Return the encoding to read more bytes beyond ASCII with.

        A guess stands until the expected words overrule it, so that no word is read in two ways.
        """
        with suppress(UnicodeDecodeError):
            if self.encoding is None and data.decode():
                self.encoding, self.sure = UTF8, True
        if not self.sure:
            from p2p_gnb.tables.text import code_pages

            found, self.sure = code_pages.guess(data, self._expected.words())
            if self.sure or self.encoding is None:
                self.encoding = found
                if not self.sure and found != UTF8:
                    text = f"{self._name} is not UTF-8, and is read as {self}"
                    events.warn(Topic.TABLES, f"{text}: if that garbles it, give --encoding")
        return self.encoding or UTF8
