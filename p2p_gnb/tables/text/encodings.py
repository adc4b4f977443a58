"""A file's encoding: stated, proven by its bytes, or guessed by chardet.

A guess can be wrong, so `values.check_guess` refuses any text that the schema does not confirm.
"""

import codecs

from p2p_gnb import events
from p2p_gnb.events import Topic

UTF8 = "utf-8"

_MARKS = (
    (codecs.BOM_UTF8, UTF8),
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's, with which it begins
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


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
    """What is known of a file's encoding. That stays None for as long as its text is ASCII.

    `guess` is the encoding again if chardet chose it, and otherwise empty.
    """

    def __init__(self, name: str, stated: str | None) -> None:
        self.encoding, self.guess = stated, ""
        self._name = name

    def __str__(self) -> str:
        name = (self.encoding or UTF8).upper()
        return f"{name} (a guess)" if self.guess else name

    def settle(self, data: bytes) -> str:
        """Return the encoding to read bytes beyond ASCII with.

        The first such bytes settle it for the whole file, so that no word is read in two ways.
        """
        if self.encoding is None:
            self.encoding = UTF8 if _is_mostly_utf8(data) else _guess(data)
            if self.encoding != UTF8:
                self.guess = self.encoding
                text = f"{self._name} is not UTF-8, and is read as {self}"
                events.warn(Topic.TABLES, f"{text}: if that garbles it, give --encoding")
        return self.encoding


def _is_mostly_utf8(data: bytes) -> bool:
    """Damaged UTF-8 counts, so that it is refused by line: chardet would name a code page."""
    text = data.decode(errors="ignore")
    valid_characters = len(text) - len(text.encode("ascii", "ignore"))
    invalid_bytes = len(data) - len(text.encode())
    return valid_characters >= invalid_bytes


def _guess(data: bytes) -> str:
    """Return chardet's choice. If it has none, reading as UTF-8 will name the line at fault."""
    import chardet

    # chardet reads only so far, and rows of digits would crowd out the words.
    lines = b"\n".join(line for line in data.splitlines() if not line.isascii())
    # It would otherwise offer EBCDIC, or Kazakh's code page for a few words of Russian.
    rare = chardet.EncodingEra.MAINFRAME | chardet.EncodingEra.LEGACY_REGIONAL
    found = chardet.detect(
        lines + b"\n", encoding_era=~rare, prefer_superset=True, compat_names=False
    )
    return found["encoding"] or UTF8
