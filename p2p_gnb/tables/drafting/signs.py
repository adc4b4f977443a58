"""Telling identifiers, personal details, dates and codes, by a column's name and by its values."""

import re
from collections.abc import Collection

from p2p_gnb.tables.cells import as_text, has_leading_zero
from p2p_gnb.tables.drafting.profile import FEW, Profile
from p2p_gnb.tables.spellings import is_word

_MANY = 10  # values of one shape are a register, and no longer a few categories

# For a name in lower case, with a space between its words and without its digits.
_PEOPLE = "patient|u?subj|subject|person|participant|respondent|customer|client|user"
_THINGS = "member|case|record|sample|study|encounter|hosp|hospital|account|acct|nhs|chart|seq"
_NUMBERED = "no|nr|num|number|nbr|key"
_ID_NAME = (
    r"(id|uuid|guid|mrn|ssn|unnamed|rownames|编号)( .*)?|.* (id|uuid|guid|mrn|ssn|编号)|#|seqn"
    rf"|({_PEOPLE}|pat|pt|cust) ?(id|{_NUMBERED}|code)|({_THINGS}|visit|[epsr])id"
)
_LIKELY_ID_NAME = rf"{_PEOPLE}|({_THINGS}) ?({_NUMBERED})"
_POSSIBLE_ID_NAME = (
    rf"(.* )?({_LIKELY_ID_NAME}|{_NUMBERED}|index|idx|row|code|serial|name|email|phone|ticket"
    r"|record|case|sample|account|序号)"
)
_PERSON_NAME = (
    rf"(({_PEOPLE}|pat|pt|first|last|full|given|family|middle|maiden|sur|fore|nick|doctor"
    r"|physician|employee|student|contact|mother|father|kin|vor|nach|[fl])( s)? ?)?name"
    r"|initials|nom|pr[eé]nom|nombre|apellidos?|nome|cognome|nazwisko|фио|фамилия|имя"
    r"|(患者)?(姓名|氏名|名前)|이름|성명"
)
_CONTACT_NAME = r"(.* )?((tele|cell)?phone|tel|telefono?|mobile|fax|passport|电话|電話)( .*)?"
_DATE_NAME = r"date .*|(?!.*to date).*(date|dob|dod|datetime|timestamp|datum|dt|日期|年月日)"
_CODE_NAME = r"(.* )?(zip|zipcode|postcode|postal|plz|cpt|drg|snomed|loinc|fips|code|icd)|icd .*"

# For values.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YYYY, _MM, _DD = r"(18|19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_DATE = (
    rf"(?i)({_YYYY}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|{_YYYY})|{_YYYY}[-/]{_MM}"
    rf"|(\w+,? )?(\d+\w?\w?[-/ .]*)?{_MONTH}[-/ .,]*\d+\w?\w?([-, ]+\d+)?|{_MM}[-/]{_YYYY}"
    rf"|{_YYYY} ?[年년].*|{_YYYY}{_MM}{_DD}|\d\d?:\d\d:\d\d|[0-2]\d:[0-5]\d)([t ,:.+].*)?"
)
_DIGIT_DATE = rf"{_YYYY}{_MM}{_DD}(\d{{4}}|\d{{6}})?"
_POSSIBLE_DIGIT_DATE = rf"{_YYYY}{_MM}|\d?\d{_MM}{_YYYY}|(0?[1-9]|1[0-2]){_DD}{_YYYY}"
_RANGE = rf"\d+[01] ?- ?[1-9]\d+[09]|{_YYYY}-{_YYYY}"
_DETAIL = (
    r"[^@\s]+@[^@\s]+\.\w+|(https?://|www\.).*|(\d{1,3}\.){3}\d{1,3}"  # email, web and IP address
    rf"|(?!({_RANGE})$)\+?([ ().-]{{0,2}}\d){{7,}}( ?(x|ext).*)?"  # phone, or a national number
    r"|[A-Z]{2}\d\d( ?[A-Z\d]{4}){3,}.*|[\da-fA-F-]{24,}"  # IBAN, UUID or hash
    r"|(.*, )?(Mr|Mrs|Ms|Miss|Dr|Prof|Herr|Frau|Mme)\.? [^\Wa-z].*"
)
_ADDRESS = (
    r"(?i)\d+\w? .+ (street|st|road|rd|avenue|ave|lane|drive|way)\b.*|.*(straße|strasse|str\.) \d.*"
    r"|[a-z]{1,2}\d[a-z\d]? \d[a-z]{2}"
)
_GIVEN_NAME = (
    r"(.*, )?(Adam|Ahmed|Alice|Ana|Andrew|Ann[ae]?|Barbara|Ben|Bob|Carlos|Carol|Charles|Daniel"
    "|David|Elizabeth|Emily|Emma|Eva|Fatima|Hans|Helen|Ivan|James|Jane|Jean|Jennifer|John|Jos[eé]"
    "|Joseph|Juan|Julia|Karen|Laura|Linda|Lisa|Mari[ae]|Mary|Michael|Mohammed|Olga|Patricia|Paul"
    r"|Peter|Priya|Richard|Robert|Sarah?|Sofia|Susan|Thomas|Tom|Wei|William)( \S+){0,2}"
)


class Signs:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._numbers = profile, profile.numbers
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", profile.name).lower()
        self._name = " ".join(re.findall(r"[^\W\d_]+", spaced)) or spaced.strip()
        self._words = [word for word in profile.words.values() if is_word(word)]
        self._distinct = len(profile.words) + len(profile.numbers.counts)

    def dates(self) -> bool:
        if self._profile.word_rows > self._numbers.rows:
            return _share(_DATE, self._words) > 0.5
        if not self._numbers.whole or self._numbers.ends[1] < 3000:  # even as a count of days
            return False
        digits = [*map(as_text, self._numbers.counts)] if self._numbers.ends[1] > 1e5 else []
        possible = self._distinct >= _MANY and _share(_POSSIBLE_DIGIT_DATE, digits) > 0.99
        return self._named(_DATE_NAME) or possible or _share(_DIGIT_DATE, digits) > 0.8

    def details(self) -> bool:
        """Whether any value is a way to reach a person, or a name beyond doubt."""
        return _share(_DETAIL, self._words) > 0

    def personal(self) -> bool:
        words = self._words
        if not words:
            long = self._numbers.whole and self._numbers.ends[1] >= 1e5
            return long and self._named(_CONTACT_NAME)
        return (
            self.details()
            or (self._named(_PERSON_NAME) and not {*self._profile.words} <= {"yes", "no"})
            or _share(_GIVEN_NAME, words) > 0.3
            or (len(words) > 4 and _share(_ADDRESS, words) > 0.5)
            or (len(words) >= _MANY and sum(map(_is_like_a_name, words)) > 0.85 * len(words))
        )

    def row_numbers(self) -> bool:
        numbers, (low, high) = self._numbers, self._numbers.ends
        shuffled = numbers.distinct and high - low + 1 == numbers.rows > FEW
        if self._profile.words or not numbers.whole or not (numbers.counting or shuffled):
            return False
        return numbers.rows >= (3 if self._named(_POSSIBLE_ID_NAME) else _MANY)

    def identifier(self) -> bool:
        is_flag = self._distinct <= 2 and self._distinct < self._profile.rows
        if self._named(_ID_NAME) and not is_flag:
            return True
        if not self._words and not self._numbers.whole:
            return False
        if self._distinct >= _MANY and self._named(_LIKELY_ID_NAME):
            return True
        return self._distinct > 0 and (self._serial_words() if self._words else self._serials())

    def codes(self) -> bool:
        """Whether the numbers here are names, such as postcodes and diagnoses."""
        padded = (text for text in self._profile.written.values() if has_leading_zero(text))
        named = self._distinct > 2 and self._named(_CODE_NAME)
        return self._profile.nominal or named or any(len(text) >= 5 for text in padded)

    def free_text(self) -> bool:
        rows, distinct, named = self._profile.rows, self._distinct, self._named(_POSSIBLE_ID_NAME)
        sentences = distinct > 4 and sum(word.count(" ") for word in self._words) > 4 * distinct
        crowded = distinct > 0.5 * rows and distinct > FEW
        unique = distinct > 0.9 * rows and rows >= (2 if named else 6)
        return sentences or crowded or unique or (named and distinct > 50 and not self.codes())

    def _named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self._name))

    def _serial_words(self) -> bool:
        """One stem and a number, as in `ST01-101`: a long number, or a few rows for each."""
        if len(self._words) < _MANY or len({re.sub(r"\d+", "0", w) for w in self._words}) > 1:
            return False
        long = all(sum(map(str.isdigit, word)) >= 3 for word in self._words)
        is_range = _share(r"\d+ ?(-|–|to) ?\d{1,3}\D*", self._words) == 1
        thin = self._profile.rows < _MANY * len(self._words)
        return (long or thin) and not is_range and not self.codes()

    def _serials(self) -> bool:
        numbers, (low, high) = self._numbers, self._numbers.ends
        if numbers.distinct and numbers.rows >= _MANY and self._named(_POSSIBLE_ID_NAME):
            return True
        if numbers.rising and numbers.rows >= FEW and high - low < FEW * numbers.rows:
            return True
        # Large measurements are round, or of many lengths.
        digits = len(as_text(high))
        if digits < (7 if self._distinct >= _MANY else 9) or self.codes():
            return False
        alike = sum(n >= 10 ** (digits - 1) and n % 100 != 0 for n in numbers.counts)
        return alike > 0.75 * self._distinct


def _is_like_a_name(word: str) -> bool:
    capitalised = word.istitle() or word.isupper()
    return capitalised and 1 <= word.count(" ") <= 3 and not any(map(str.isdigit, word))


def _share(pattern: str, texts: Collection[str]) -> float:
    """Long texts are cut, since the patterns backtrack."""
    return sum(bool(re.fullmatch(pattern, text[:100])) for text in texts) / max(len(texts), 1)
