"""A table's cells as numbers, categories and gaps: `tables/values.py` and its spellings, in SQL.

A column may be of any type. There are no regular expressions that both databases know, so text is
taken apart by trimming. A gap is NULL.
"""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain

from p2p_gnb.export.query import MAX_NAME_BYTES, Query, among, case, number, real, text
from p2p_gnb.federation.schema import MAX_MAGNITUDE, Category, Column
from p2p_gnb.tables.cells import POINT, TRUTHS, to_number
from p2p_gnb.tables.spellings import Lookup, code, meaning
from p2p_gnb.tables.values import Values
from p2p_gnb.text import normalise

_DIGITS = "'0123456789'"
_PADDING = "".join(filter(str.isspace, map(chr, range(0x3001))))  # all that Python strips
_NUMBERS_PADDING = " \t\n\r"  # what both databases skip round a number
_BLANKS = "\t\n\r\xa0\u3000"  # taken for spaces between words
_NESTED = 8  # calls in one expression, for SQLite's parser
_UNREADABLE = 1e300  # out of range, and no gap code


class Cells:
    """Each method returns a variable. `refusals` are conditions on which `predict` would stop."""

    def __init__(self, query: Query, values: Values) -> None:
        self._query, self._let, self._values = query, query.let, values
        self.refusals: dict[str, None] = {}
        self.number = cache(self._number)

    def _number(self, column: Column) -> str:
        missing = column.missing + self._values.schema.missing
        words = [word for word in self._values.gaps(column) if _finite(word) is None]
        spelt = self._folded(self._bare(column), missing)
        arms = [(among(spelt, _keys(words)), "NULL")]
        arms += [(f"{spelt} = {text(word)}", digit) for word, digit in TRUTHS.items()]
        read = self._let(case([self._plain(column), *arms], number(_UNREADABLE)))
        if codes := numbers_in(missing):
            read = self._let(case([(f"NOT {among(read, codes)}", read)]))
        self.refusals[f"abs({read}) > {MAX_MAGNITUDE}"] = None
        # Held in range, so that a row that is refused cannot overflow in the meantime.
        return self._let(case([(f"abs({read}) <= {MAX_MAGNITUDE}", read)]))

    def plain_number(self, column: Column) -> str:
        """NULL unless the cell is written as a number."""
        return self._let(case([self._plain(column)]))

    def _plain(self, column: Column) -> tuple[str, str]:
        """Return whether the cell is a number such as -1.5e3, and that number."""
        # NAME is a short text to PostgreSQL, which casts any type to it and from it, and a number
        # to SQLite, whose TEXT would keep only 15 digits. So a cell equals itself as a NAME only if
        # the one has not cut it short, and the other has read all of it.
        cell, raw = self._bare(column), f"CAST({self._query.column(column.name)} AS NAME)"
        exponent = f"ltrim(ltrim(ltrim(ltrim({cell}, '+-'), {_DIGITS}), '.'), {_DIGITS})"
        conditions = (
            f"rtrim({exponent}, {_DIGITS}) IN ('', 'e', 'e+', 'e-')",
            f"nullif(trim({cell}, '+-.'), '') = trim({cell}, '+-.e')",
            f"CAST({cell} AS NAME) = {cell} AND length({raw}) < {MAX_NAME_BYTES}",
        )
        return " AND ".join(conditions), real(raw)

    def _bare(self, column: Column) -> str:
        return self._let(f"lower({self._trimmed(column, _NUMBERS_PADDING)})")

    def _trimmed(self, column: Column, blanks: str = _PADDING) -> str:
        return f"trim(coalesce(CAST({self._query.column(column.name)} AS TEXT), ''), '{blanks}')"

    def category(self, column: Column, categories: Sequence[Category]) -> str:
        """The index that `Lookup.find` gives, or NULL."""
        lookup = self._values.lookup(categories)
        spellings = [each for c in categories for each in (c.name, *c.values)]
        # A cell is matched as it is written; or else without case, as "a" is "A"; or else by its
        # code, as "01" is "1.0".
        exact = {each: lookup.find(each) for each in spellings}
        loose = {
            key: _find_code(lookup, key) for key in (*map(code, exact), *chain(*TRUTHS.items()))
        }
        alike: dict[str, int | None] = {}  # where `code` makes two categories one
        for each, index in exact.items():
            if index != loose[code(each)]:
                key = normalise(each)
                alike[key] = index if alike.get(key, index) == index else None
        found = "NULL"
        for form, indices in (
            (self.code(column, spellings), loose),
            (self._normalised(column, spellings), alike),
            (self._let(self._trimmed(column)), exact),
        ):
            arms = [
                (k, str(i)) for key, i in indices.items() if i is not None for k in _keys([key])
            ]
            found = case(arms, found, of=form)
        return self._let(found)

    def is_coded(self, column: Column, codes: Iterable[str]) -> str:
        """Return a condition: whether the cell's `code` is one of these."""
        codes = sorted(codes)
        return among(self.code(column, codes), _keys(codes))

    def meaning(self, column: Column) -> str:
        arms = [(text(word), text(meaning(word))) for word in TRUTHS]
        return self._let(case(arms, key := self.code(column, ()), of=key))

    def code(self, column: Column, spellings: Iterable[str]) -> str:
        """As `spellings.code`. Beyond ASCII, it knows just the letters of these `spellings`."""
        cell = self._normalised(column, spellings)
        quotes = f"substr({cell}, 1, 1) || substr(substr({cell}, 2), length({cell}) - 1) = ''''''"
        cell = self._let(case([(quotes, f"trim(substr({cell}, 2, length({cell}) - 2))")], cell))
        signed = f"substr({cell}, 1, 1) IN ('+', '-')"
        body = self._let(case([(signed, f"substr({cell}, 2)")], cell))
        mark, fraction = f"trim({body}, {_DIGITS})", f"ltrim({body}, {_DIGITS})"
        is_decimal = f"{mark} = '.' OR {mark} = ',' AND length({fraction}) NOT IN (1, 4)"
        arms = [
            (f"{fraction} = {body}", "NULL"),
            (f"{mark} = ''", f"ltrim({body}, '0')"),
            (is_decimal, f"rtrim(trim(replace({body}, ',', '.'), '0'), '.')"),
        ]
        digits = self._let(case(arms))
        sign = case([(f"substr({cell}, 1, 1) = '-' AND {digits} <> ''", "'-'")], "''")
        zero = case([(f"substr({digits}, 1, 1) IN ('', '.')", "'0'")], "''")
        # After `lower`, a capital can mark the end.
        day = f"rtrim(replace({cell} || 'Z', ' 00:00:00Z', ''), 'Z')"
        return self._let(f"coalesce({sign} || {zero} || {digits}, {day})")

    def _normalised(self, column: Column, spellings: Iterable[str]) -> str:
        cell = f"lower({self._folded(self._let(self._trimmed(column)), spellings)})"
        # Spaces become pairs of capitals, so that a run of any length can cancel to one pair.
        runs = (" ", "AB"), ("BA", ""), ("AB", " ")
        return self._replaced(cell, [*((blank, " ") for blank in _BLANKS), *runs])

    def _folded(self, cell: str, spellings: Iterable[str]) -> str:
        """Beyond ASCII, `lower` depends on the database, so letters are replaced one by one."""
        written = "".join(each + normalise(each) for each in spellings).replace("σ", "σς")
        letters = {*written, *unicodedata.normalize("NFD", written)}
        forms = {form for each in letters for form in (each, each.upper(), each.upper().lower())}
        pairs = [(f, normalise(f) or " ") for f in sorted(forms) if not f.isascii()]
        return self._replaced(cell, [(old, new) for old, new in pairs if old != new])

    def _replaced(self, cell: str, pairs: Sequence[tuple[str, str]]) -> str:
        for first in range(0, len(pairs), _NESTED):
            for old, new in pairs[first : first + _NESTED]:
                cell = f"replace({cell}, {text(old)}, {text(new)})"
            cell = self._let(cell)
        return cell


def numbers_in(words: Iterable[str]) -> list[str]:
    return [number(value) for word in words if (value := _finite(word)) is not None]


def _finite(word: str) -> float | None:
    return value if (value := to_number(word, POINT)) is not None and math.isfinite(value) else None


def _keys(words: Iterable[str]) -> list[str]:
    """An accent may be a character of its own."""
    forms = {form for word in words for form in (word, unicodedata.normalize("NFD", word))}
    return [*map(text, sorted(forms))]


def _find_code(lookup: Lookup, key: str) -> int | None:
    """Quoted, it matches no spelling until `code` has taken the quotes off."""
    return lookup.find(f"' {key} '")
