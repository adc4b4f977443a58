"""What a column becomes: a number, a category, or nothing, and why."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from p2p_gnb.federation.element import MAX_TEXT
from p2p_gnb.federation.schema import MAX_CATEGORIES, MAX_MAGNITUDE, Column
from p2p_gnb.tables.cells import TRUTHS, as_text, has_leading_zero
from p2p_gnb.tables.drafting.profile import FEW, Profile, categories
from p2p_gnb.tables.drafting.signs import Signs
from p2p_gnb.tables.spellings import WORDS_FOR_MISSING, code
from p2p_gnb.text import counted, listed, quoted

LEAST_ROWS = 3  # for a value to be listed; the draft's own `min_count`

_MONEY = r"([a-z]{0,3}[$€£¥₹]|usd|eur|gbp|chf)"
_DIGITS = r"-?\d[\d.,' ]*"
_AMOUNT = rf"-?{_MONEY} ?{_DIGITS}|{_DIGITS}(%|{_MONEY})"
_MEASURE = rf"{_DIGITS}(?P<unit>([^\W\d]|°)[\w/²³.]{{0,11}})"


class Use(Enum):
    SHARING = auto()  # `init`: it leaves the site, and must load whatever this table lacks
    REHEARSAL = auto()  # `local`: it stays on the machine that has all the rows, and must read them
    PYTHON = auto()  # `simulate`: as in scikit-learn, spellings stay apart and a fault is an error


class Note(NamedTuple):
    """`text` goes into the draft, which others see. `private` adds to it on the screen alone.

    It is a `warning` if what is trained on may not be what the user means.
    """

    text: str
    private: str = ""
    warning: bool = False

    @property
    def shown(self) -> str:
        both = self.text and self.private
        return f"{self.text} ({self.private})" if both else self.text + self.private


class Verdict(NamedTuple):
    """Without a `column`, the note is the reason. A `fault` is in the cells, not in their kind.

    `visits` are the mean rows of each value of an identifier or a name. Only the first can
    serve as an id, since two people may have one name.
    """

    column: Column | None
    note: Note | None = None
    fault: bool = False
    visits: float = 1
    is_an_id: bool = False


def on(
    profile: Profile, use: Use, refuses_codes: bool = False, least_rows: int = LEAST_ROWS
) -> Verdict:
    signs, guessing = Signs(profile), use != Use.PYTHON  # a program chose its numeric columns
    if guessing and not profile.rows:
        return _left_out("it is empty")
    if signs.dates():
        return _left_out("it holds dates")
    if profile.numbers.rows and signs.row_numbers():
        return _left_out("it holds row numbers")
    personal = signs.personal()
    if personal or (signs.identifier(guessing) and not _has_units(profile)):
        return _identifier(profile, personal)
    has_codes = profile.rows and (profile.nominal or (guessing and signs.codes()))
    if not has_codes and (found := as_numbers(profile, refuses_codes)):
        return found
    counts, kind = profile.values(), "code" if signs.codes() else "value"
    if len(counts) > MAX_CATEGORIES or signs.free_text() or are_too_long(counts):
        reason = (
            "holds too many codes" if signs.codes() else "looks like free text or an identifier"
        )
        return _left_out(f"it {reason}")
    rare = [name for name, rows in counts.items() if rows < least_rows]
    # A column of mostly rare values tells people apart, whatever it is.
    allowed = {Use.SHARING: 0, Use.REHEARSAL: max(FEW, len(counts) / 2), Use.PYTHON: len(counts)}
    if len(rare) > allowed[use]:
        text = (
            f"fewer than {least_rows} rows have {len(rare)} of its {counted(len(counts), kind)}, "
            "too few to list; to use it, merge or empty those, or list its `categories` yourself"
        )
        return Verdict(None, Note(text, listed([*map(quoted, rare)], 4), warning=True))
    listing = categories(counts, profile.declared, joins_full_stops=guessing)
    return Verdict(Column(profile.name, categories=listing))


def are_too_long(texts: Iterable[str]) -> bool:
    return any(len(text) > MAX_TEXT for text in texts)


def _left_out(reason: str) -> Verdict:
    return Verdict(None, Note(reason))


def _identifier(profile: Profile, is_personal: bool) -> Verdict:
    kind = "personal details" if is_personal else "an identifier"
    repeats = profile.rows_each >= 1.1 and profile.repeats_at_a_site
    if profile.rows < 5 * profile.rows_each or not repeats:
        return _left_out(f"it looks like {kind}")
    text = (
        f"it looks like {kind}, and repeats. If it is a person's id, one person's rows are both "
        "trained and tested on, which flatters the metrics: name it with --id, or as the schema's "
        "`id`"
    )
    return Verdict(
        None, Note(text, warning=True), visits=profile.rows_each, is_an_id=not is_personal
    )


def _has_units(profile: Profile) -> bool:
    """A few doses, such as `10mg` and `20mg`, are categories."""
    words = [word[:100] for word in profile.words]
    if words and all(re.fullmatch(_AMOUNT, word) for word in words):
        return True
    units = [match["unit"] for word in words if (match := re.fullmatch(_MEASURE, word))]
    return len(units) > max(6, 0.9 * len(words)) and len({*units}) <= 3


def as_numbers(profile: Profile, refuses_codes: bool = False) -> Verdict | None:
    """Return None for a column that holds categories.

    If it `refuses_codes`, a value such as 999 that may mark a missing one rules the column out.
    """
    numbers = profile.numbers
    truths = {key for key, word in profile.words.items() if code(word) in TRUTHS}
    if truths and {*numbers.counts} <= {0, 1}:
        return None
    words = {key: word for key, word in profile.words.items() if key not in truths}
    if _has_units(profile):
        return _fault(profile, next(iter(words)), "its numbers have a unit; export them without")
    if words and not _are_strays(profile, words):
        return None
    if strays := [key for key in words if not re.fullmatch(WORDS_FOR_MISSING, key)]:
        text = "it holds numbers and other text; correct those cells, or list any that mark a gap"
        return _fault(profile, strays[0], f"{text} under `missing`")
    if profile.too_large:
        text = f"it holds a number that is infinite, or past the limit of {MAX_MAGNITUDE:g}"
        return Verdict(None, Note(text, profile.too_large, warning=True), fault=True)
    codes = numbers.likely_gaps(doubts_nine=refuses_codes)
    remark = _remark(profile, codes)
    if refuses_codes and remark and codes:
        text = f"{remark.text}; either way, the schema must list the column for it to be used"
        return Verdict(None, remark._replace(text=text), fault=True)
    return Verdict(Column(profile.name, missing=(*sorted(words.values()),)), remark)


def _are_strays(profile: Profile, words: dict[str, str]) -> bool:
    """Words among numbers are mistakes, unless all are codes such as 1, 2, 3+ or 250.0, V45.8."""
    numbers, rows = profile.numbers, sum(profile.word_counts[key] for key in words)
    few = rows <= max(2, profile.rows / 10)
    if not few and all(re.fullmatch(r"[a-z]{1,3}\d[\d.]*", key) for key in words):
        return False
    censored = len(numbers.counts) > 4 and all(re.match(r"[<>≤≥]", key) for key in words)
    measured = censored or (numbers.rows > 0 and not numbers.codes)
    return (rows < numbers.rows and (few or measured)) or (measured and len(words) <= 3)


def _fault(profile: Profile, key: str, reason: str) -> Verdict:
    where = f"{profile.places[key]}: " if key in profile.places else ""
    return Verdict(None, Note(reason, where + quoted(profile.words[key]), warning=True), True)


def _remark(profile: Profile, codes: list[float]) -> Note | None:
    numbers = profile.numbers
    if not numbers.rows:
        return Note("empty in this table")
    if codes:
        rows = numbers.gap_codes | numbers.counts
        common = [as_text(n) for n in codes if rows[n] >= LEAST_ROWS]
        rare = [
            text for text in map(as_text, codes) if text not in common
        ]  # each may be a person's
        cure = f"if so, list {'them' if common[1:] else 'it'} under `missing`"
        return Note(f"{listed(common) or 'a value'} may mark a gap: {cure}", listed(rare), True)
    if any(map(has_leading_zero, profile.written.values())):
        return Note("some begin with a zero: if they are codes, list them as `categories`")
    if 2 < numbers.codes <= min(10, numbers.rows / 4):
        return Note(f"only {numbers.codes} values: if they are codes, list them as `categories`")
    return None
