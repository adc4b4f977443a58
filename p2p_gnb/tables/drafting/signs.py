"""Telling identifiers, personal details, dates and codes, by a column's name and by its values."""

import re
from collections.abc import Collection

from p2p_gnb.tables.cells import as_text, has_leading_zero
from p2p_gnb.tables.drafting import patterns
from p2p_gnb.tables.drafting.profile import FEW, Profile
from p2p_gnb.tables.spellings import is_word

_MANY = 10  # values of one shape are a register, and no longer a few categories
MOST_VISITS = 10  # a value in more rows than this, on average, is a category's and not a person's


class Signs:
    def __init__(self, profile: Profile) -> None:
        self._profile, self._numbers = profile, profile.numbers
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", profile.name).lower()
        self._name = " ".join(re.findall(r"[^\W\d_]+", spaced)) or spaced.strip()
        self._words = [word for word in profile.words.values() if is_word(word)]
        self._distinct = len(profile.words) + len(profile.numbers.counts)
        self._is_thin = self._distinct >= _MANY and profile.rows_each <= MOST_VISITS

    def dates(self) -> bool:
        if self._profile.word_rows > self._numbers.rows:
            named = self._named(patterns.DATE_NAME) and _share(r".*\d{4}.*", self._words) > 0.5
            return named or _share(patterns.DATE, self._words) > 0.5
        if (highest := self._numbers.ends[1]) < 3000:  # too small even for a count of days
            return False
        digits = [*map(as_text, self._numbers.counts)] if highest > 1e5 else []
        return (
            self._named(patterns.DATE_NAME)
            or _share(patterns.DIGIT_DATE, digits) > 0.8
            or (len(digits) >= _MANY and _share(patterns.POSSIBLE_DIGIT_DATE, digits) > 0.99)
        )

    def surely_personal(self) -> bool:
        if not (words := self._words):
            long = self._numbers.whole and self._numbers.ends[1] >= 1e5
            return long and self._named(patterns.PHONE_NAME)
        return (
            _share(patterns.DETAIL, words) > 0
            or _share(patterns.A_NAME, words) >= 0.4
            or _share(patterns.ADDRESS, words) > 0.5
            or (self._named(patterns.ADDRESS_NAME) and _share(r"(?=.*\d).* .*", words) > 0)
            or (self._named(patterns.PERSON_NAME) and not {*self._profile.words} <= {"yes", "no"})
        )

    def personal(self) -> bool:
        few_each = self._profile.rows_each <= 3 * MOST_VISITS
        return (
            self.surely_personal()
            or (few_each and _share(patterns.SURNAME_FIRST, self._words) > 0.5)
            or (len(self._words) > 2 and self._named(patterns.ROLE_NAME))
            or (self._is_thin and _share(r"[^\W\da-z]\D* [^\W\da-z]\D*", self._words) > 0.85)
        )

    def row_numbers(self) -> bool:
        numbers, (low, high) = self._numbers, self._numbers.ends
        shuffled = numbers.distinct and high - low + 1 == numbers.rows > FEW
        if self._profile.words or not numbers.whole or not (numbers.counting or shuffled):
            return False
        return numbers.rows >= (3 if self._named(patterns.POSSIBLE_ID_NAME) else _MANY)

    def identifier(self, by_numbers: bool) -> bool:
        """Unless `by_numbers`, it takes a name to make an identifier of numbers."""
        numbers = self._numbers
        is_flag = self._distinct <= 2 and self._distinct < self._profile.rows
        if self._named(patterns.ID_NAME) and not is_flag:
            return True
        if self._distinct < 1 or not (self._words or numbers.whole):
            return False
        if self._distinct >= _MANY and self._named(patterns.LIKELY_ID_NAME):
            return True
        if self._words:
            return self._serial_words()
        unique = numbers.distinct and numbers.rows >= _MANY
        named = unique and self._named(patterns.POSSIBLE_ID_NAME)
        return named or (by_numbers and self._serials() and not self._named(patterns.MEASURE_NAME))

    def codes(self) -> bool:
        """Whether the numbers here are names, such as postcodes and diagnoses."""
        padded = (text for text in self._profile.written.values() if has_leading_zero(text))
        could_be = self._distinct > 2 and (self._numbers.whole or "icd" in self._name)
        named = could_be and self._named(patterns.CODE_NAME)
        return self._profile.nominal or named or any(len(text) >= 5 for text in padded)

    def free_text(self) -> bool:
        rows, distinct = self._profile.rows, self._distinct
        named = self._named(patterns.POSSIBLE_ID_NAME)
        wordy = distinct > 4 and sum(word.count(" ") for word in self._words) > 4 * distinct
        sentences = wordy and self._profile.rows_each < 5
        crowded = distinct > 0.5 * rows and distinct > FEW
        unique = distinct > 0.9 * rows and rows >= (2 if named else 6)
        return sentences or crowded or unique or (named and distinct > 50 and not self.codes())

    def _named(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, self._name))

    def _in_visits(self) -> bool:
        """Many values, each in a few rows that stand together."""
        profile = self._profile
        return (
            self._is_thin
            and profile.rows_each > 1.5
            and profile.runs < 1.1 * profile.rows / profile.rows_each
        )

    def _serial_words(self) -> bool:
        """As in `ST01-101`: one stem, with a long number or with a few rows for each number."""
        if len(self._words) < _MANY or self.codes():
            return False
        digits = 1 if self._is_thin else 3
        serial = _share(rf"[^\W\d][\w /-]*\d{{{digits}}}\w?|\d+-\d{{4,}}", self._words) == 1
        return self._in_visits() or (
            serial and len({re.sub(r"\d+", "", w) for w in self._words}) == 1
        )

    def _serials(self) -> bool:
        numbers, (low, high) = self._numbers, self._numbers.ends
        if numbers.rising and numbers.rows >= FEW and high - low < FEW * numbers.rows:
            return True
        if high < 1e6 and not self._in_visits():
            return False
        # Large measurements are round, or of many lengths, or not spread evenly.
        digits = len(as_text(high))
        alike = sorted(n for n in numbers.counts if n >= 10 ** (digits - 1) and n % 100)
        are_alike = len(alike) > 0.75 * self._distinct
        # A table may as well be sorted by age or by year.
        if self._in_visits() and (low == 1 or low > 100) and not 1900 <= low <= 2100:
            return high - low < 1.2 * self._distinct or (digits > 4 and are_alike)
        if not are_alike or digits < (7 if self._distinct >= _MANY else 9) or self.codes():
            return False
        places = [(n - alike[0]) / (alike[-1] - alike[0] or 1) for n in alike]
        uneven = max(abs(place - i / len(alike)) for i, place in enumerate(places))
        central = sum(0.25 < place < 0.75 for place in places) / len(alike)
        return digits >= 9 or (
            uneven < 1.6 / len(alike) ** 0.5 and central < 0.68
        )  # Kolmogorov's test


def _share(pattern: str, texts: Collection[str]) -> float:
    """Long texts are cut, since the patterns backtrack."""
    return sum(bool(re.fullmatch(pattern, text[:100])) for text in texts) / max(len(texts), 1)
