"""What a column holds, and so whether it is a number, a category, or no feature at all."""

import re

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.federation.schema import MAX_CATEGORIES, Category, sort_categories
from p2p_gnb.tables import cells, numbers
from p2p_gnb.tables.cells import as_text
from p2p_gnb.tables.grid import Chunk, Coded
from p2p_gnb.tables.spellings import code
from p2p_gnb.text import trimmed

GAP_MARK = "?"
FEW = 20  # distinct numbers that may still be codes

_IDENTIFIERS = {"id", "uuid", "guid", "mrn", "ssn", "unnamed", "rownames", "编号"}
_PERHAPS_IDENTIFIERS = {
    *(
        "index",
        "idx",
        "row",
        "no",
        "nr",
        "number",
        "key",
        "code",
        "serial",
        "name",
        "email",
        "phone",
    ),
    *("patient", "subject", "record", "case", "sample", "customer", "account", "序号"),
}
_WORDS, _CAMEL = re.compile(r"[^\W\d_]+"), re.compile("(?<=[a-z])(?=[A-Z])")
_DATE = re.compile(r"([0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|([0-9]{1,2}[-/.]){2}[0-9]{4})\b.*")
_AMOUNT = re.compile(r"-?[$€£¥] ?-?[0-9][0-9., ]*|-?[0-9][0-9., ]*[%$€£¥]")


class Profile:
    """If `strict`, spellings such as `a` and `A` stay apart."""

    def __init__(self, name: str, strict: bool = False) -> None:
        self.name, self.has_gap_mark = name, False
        self.number_rows = self.word_rows = 0
        self.words: dict[str, str] = {}  # code -> first spelling
        self._strict, self._respellings = strict, dict[str, str]()  # later spelling -> code
        self._numbers: set[float] = set()
        self._none: str | None = None  # `None` is a gap among numbers, but a value among words
        self._stray: tuple[str, str] | None = None
        self._whole = self._distinct = self._counting = True
        self._span = np.inf, -np.inf

    def add(self, chunk: Chunk, place: int, mark: str) -> None:
        values, words = numbers.read(chunk, place, mark)
        if words:
            self.add_words(chunk, chunk.texts[place], words)
        if self._whole or len(self._numbers) <= FEW:
            self._add_numbers(values[~np.isnan(values)])
        else:  # plainly a measurement
            self.number_rows += int(np.count_nonzero(values == values))

    def add_words(self, chunk: Chunk, coded: Coded, words: list[int]) -> None:
        counts = np.bincount(coded.codes)
        for i in words:
            cell = coded.cells[i]
            if (key := code(cell)) == "none":
                self._none = trimmed(cell)
            elif key == GAP_MARK:
                self.has_gap_mark = True
            elif key not in cells.NA_NORMALISED:
                self.word_rows += int(counts[i])
                self._stray = self._stray or (chunk.place(coded.first_row(i)), cell)
                if len(self.words) <= MAX_CATEGORIES:
                    first = self.words.setdefault(key, trimmed(cell))
                    if self._strict and first != trimmed(cell):
                        self._respellings[trimmed(cell)] = key

    def _add_numbers(self, values: Floats) -> None:
        self.number_rows += len(values)
        self._whole = self._whole and bool((values == np.rint(values)).all())
        distinct = set(values.tolist())
        self._numbers.update(distinct if len(self._numbers) <= MAX_CATEGORIES else ())
        self._distinct &= len(distinct) == len(values)
        if self._whole:
            self._span = min([self._span[0], *distinct]), max([self._span[1], *distinct])
            self._counting &= self._distinct and bool((values[1:] == values[:-1] + 1).all())

    @property
    def codes(self) -> int:
        """How many distinct whole numbers there are, if they are few; otherwise 0."""
        return len(self._numbers) if self._whole and len(self._numbers) <= FEW else 0

    def categories(self) -> tuple[Category, ...]:
        tidied = {k for k in self.words if cells.to_number(k, ".") is not None and "e" not in k}
        tidied -= {*self._respellings.values()}
        names = [key if key in tidied else word for key, word in self.words.items()]
        names += self._respellings
        if self._none and any(cells.to_number(name, ".") is None for name in names):
            names.append(self._none)
        return sort_categories([*map(Category, [*names, *map(as_text, self._numbers)])])

    def unfit(self) -> str:
        """Say why the column is no feature; empty if it is one."""
        tokens = _WORDS.findall(_CAMEL.sub(" ", self.name).lower()) or [""]
        named, rows = tokens[-1] in _PERHAPS_IDENTIFIERS, self.number_rows + self.word_rows
        if {tokens[0], tokens[-1]} & _IDENTIFIERS or self.name.strip() == "#":
            return "it looks like an identifier"
        if not self.word_rows:
            shuffled = self._distinct and self._span[1] - self._span[0] + 1 == rows > FEW
            if self._whole and (self._counting or shuffled) and rows >= (3 if named else 10):
                return "it holds row numbers"
            unique = self._whole and self._distinct and named and rows >= 10
            return "it looks like an identifier" if unique else ""
        spellings, distinct = [*self.words.values()], len(self.words) + len(self._numbers)
        if all(map(_DATE.fullmatch, spellings)) and not self.number_rows:
            return "it holds dates"
        self._refuse_strays()
        sentences = distinct > 4 and sum(word.count(" ") for word in spellings) > 4 * distinct
        crowded = distinct > 0.5 * rows and distinct > FEW
        unique = distinct > 0.9 * rows and rows >= (2 if named else 6)
        if distinct > MAX_CATEGORIES or sentences or crowded or unique or (named and distinct > 50):
            return "it looks like free text or an identifier"
        return ""

    def _refuse_strays(self) -> None:
        """A column of numbers with some words among them is a mistake, and no category."""
        assert self._stray
        few = self.word_rows <= max(2, (self.word_rows + self.number_rows) / 10)
        measured = self.number_rows > 0 and not self.codes
        mostly_numbers = self.word_rows < self.number_rows and (few or measured)
        if mostly_numbers or (measured and len(self.words) <= 3):
            problem = "is not a number, unlike others in its column"
            hint = "correct it; or write a schema, with it under `missing` if it marks a gap"
        elif all(map(_AMOUNT.fullmatch, self.words.values())):
            problem, hint = "is a number with a unit", "export the column as plain numbers"
        else:
            return
        raise numbers.cell_error(self._stray[0], self.name, self._stray[1], problem, hint)
