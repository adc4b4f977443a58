"""Dates in formulas: reading a cell as one, and noticing numbers that are really dates.

Only forms with one reading are accepted. `01/02/2024` is January in one country and February in
the next, so it is never a date here.
"""

import re
from datetime import UTC, datetime

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.tables.cells import as_text, unquoted

SECONDS_A_DAY = 86_400

_ORIGIN = datetime(2000, 1, 1, tzinfo=UTC)
_DIGITS = re.compile(r"([0-9]{8})([0-9]{4}|[0-9]{6})?(?:\.0*)?")  # with any time of day
_YEAR_FIRST = re.compile(r"([0-9]{4})[-/]([0-9]{2})[-/]([0-9]{2})([ Tt].+)?")
_EARLIEST, _LATEST = 1850_00_00, 2150_00_00
_SAMPLE_ROWS = 200


def to_seconds(cell: str) -> float | None:
    """Return the seconds from a fixed moment to an ISO or yyyymmdd date, or None if it is neither.

    A time with no offset is taken as UTC, so that every day is as long.
    """
    text = unquoted(cell.strip())
    if match := _DIGITS.fullmatch(text):
        text = f"{match[1]}T{match[2] or '00'}"
    elif match := _YEAR_FIRST.fullmatch(text):
        text = f"{match[1]}-{match[2]}-{match[3]}{match[4] or ''}"
    else:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    return (moment - _ORIGIN).total_seconds()


def count_in(values: Floats) -> int:
    """Return how many different yyyymmdd dates a sample of numbers has; 0 unless most are dates."""
    if not np.fmax.reduce(values, initial=0) >= _EARLIEST:
        return 0
    sample = values[values > 0][:_SAMPLE_ROWS].tolist()  # 0 and below often stand for no date
    dates = [number for number in sample if _is_date(as_text(number))]
    return len(set(dates)) if 2 * len(dates) > len(sample) else 0


def _is_date(digits: str) -> bool:
    return to_seconds(digits) is not None and _EARLIEST <= int(digits[:8]) <= _LATEST
