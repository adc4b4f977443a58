"""Dates as seconds: `tables/derived/dates.py`, in SQL.

The databases share no date functions, so a date is taken apart as text and counted in integers.
"""

from p2p_gnb.export.cells import DIGITS, Cells
from p2p_gnb.export.query import Query, among, case, real, text
from p2p_gnb.tables.derived.dates import SECONDS_A_DAY, YEARS

# In a shape, 0 stands for any digit.
_TIMES = ["", *(mark + time for mark in " Tt" for time in ("00:00", "00:00:00"))]
_SHAPES = ["0" * 8, "0" * 12, "0" * 14]
_SHAPES += [day + time for day in ("0000-00-00", "0000/00/00") for time in _TIMES]
_OFFSETS = ["", "Z", *(sign + shape for sign in "+-" for shape in ("00", "0000", "00:00"))]
_ORIGIN = 730_426  # 1 January 2000, as `_day_number` counts, from which `predict` measures


def seconds(query: Query, cells: Cells, cell: str) -> str:
    """Return a variable for what `to_seconds` makes of a text, or NULL if it has another form."""
    let = query.let
    stem = f"rtrim({cell}, '0')"  # a float is printed as 20240131.0
    cell = let(case([(f"ltrim({stem}, {DIGITS}) = '.'", f"rtrim({stem}, '.')")], cell))
    # In 2024-01-31 10:30:15.25+01, the `moment` ends with 15, and the `fraction` is .25.
    offset = let(f"ltrim(substr({cell}, 17), ':.0123456789')")
    local = f"substr({cell}, 1, length({cell}) - length({offset}))"
    moment, fraction = let(f"substr({local}, 1, 19)"), let(f"substr({local}, 20)")
    as_zeros = [(digit, "0") for digit in "123456789"]
    has_shape = (
        among(cells.replaced(moment, as_zeros), map(text, _SHAPES)),
        among(cells.replaced(offset, as_zeros), map(text, _OFFSETS)),
        f"({fraction} = '' OR {fraction} <> '.' AND rtrim({fraction}, {DIGITS}) = '.')",
    )
    parts = (
        _padded(cells.replaced(moment, [(mark, "") for mark in "-/ Tt:"]), 14),
        _padded(f"substr({fraction}, 2)", 6),
        _padded(f"replace(substr({offset}, 2), ':', '')", 4),
    )
    digits = let(case([(" AND ".join(has_shape), " || ".join(parts))]))

    def field(start: int, length: int = 2) -> str:
        return f"CAST(substr({digits}, {start}, {length}) AS BIGINT)"

    year, month, day = let(field(1, 4)), let(field(5)), let(field(7))
    hour, minute, second, microsecond = field(9), field(11), field(13), field(15, 6)
    offset_hours, offset_minutes = field(21), field(23)
    exists = (
        f"{year} BETWEEN {YEARS[0]} AND {YEARS[-1]} AND {month} BETWEEN 1 AND 12",
        f"{day} BETWEEN 1 AND {_days_in(year, month)}",
        f"{hour} < 24 AND {minute} < 60 AND {second} < 60",
        f"{offset_hours} < 24 AND {offset_minutes} < 60",
    )
    sign = case([(f"substr({offset}, 1, 1) = '-'", "-1")], "1")
    minutes = f"{hour} * 60 + {minute} - {sign} * ({offset_hours} * 60 + {offset_minutes})"
    days = f"{_day_number(year, month, day)} - {_ORIGIN}"
    whole = let(f"({days}) * {SECONDS_A_DAY} + ({minutes}) * 60 + {second}")
    total = real(f"{whole} * 1000000 + {microsecond}") + " / 1000000"
    return let(case([(" AND ".join(exists), total)]))


def _padded(digits: str, length: int) -> str:
    return f"substr({digits} || '{'0' * length}', 1, {length})"


def _days_in(year: str, month: str) -> str:
    by_4, by_100, by_400 = (f"{year} / {n} * {n} = {year}" for n in (4, 100, 400))
    february = case([(f"{by_4} AND NOT {by_100} OR {by_400}", "29")], "28")
    return case([(f"{month} = 2", february), (f"{month} IN (4, 6, 9, 11)", "30")], "31")


def _day_number(year: str, month: str, day: str) -> str:
    """Count in years that begin in March, so that a leap day is a year's last."""
    years = case([(f"{month} < 3", f"{year} - 1")], year)
    months = case([(f"{month} < 3", f"{month} + 9")], f"{month} - 3")
    leap_days = f"{years} / 4 - {years} / 100 + {years} / 400"
    return f"365 * {years} + {leap_days} + (153 * {months} + 2) / 5 + {day}"
