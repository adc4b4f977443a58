"""The time of a draft for survival: its column, and times at which to count the events."""

import math
from decimal import ROUND_CEILING, Decimal
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import Column
from p2p_gnb.tables.drafting.profile import Profile
from p2p_gnb.tables.drafting.signs import Signs
from p2p_gnb.tables.drafting.verdict import Use, as_numbers
from p2p_gnb.text import quoted

_MOST_STEPS = 20_000  # that a curve may have
_ROOM = 2  # other sites may have followed people this many times as long


class Time(NamedTuple):
    """`grid` is a value for the key `times`."""

    column: Column
    grid: dict[str, str]

    @property
    def name(self) -> str:
        return self.column.name


def time_of(table: str, profile: Profile, use: Use) -> Time:
    start = f"{table}: the time, {quoted(profile.name)},"
    if Signs(profile).dates():
        hint = "work it out, as in --convert 'followed = days(START, END)' --time followed"
        raise InputError(f"{start} holds dates", hint)
    found = as_numbers(profile, refuses_codes=True)
    if found and found.note and not found.column:
        raise InputError(f"{start} is unfit: {found.note.shown}", "correct it, or write the schema")
    if not (found and found.column and profile.numbers.ends[1] > 0):
        hint = "give --time the column that says how long each person was followed, as a number"
        raise InputError(f"{start} does not hold plain numbers above 0", hint)
    return Time(found.column, _grid(profile, use))


def _grid(profile: Profile, use: Use) -> dict[str, str]:
    """Return steps as fine as the times are written, since a coarser grid would move them.

    The longest time is one person's, so a draft that is to be shared shows only its magnitude.
    """
    longest = Decimal(profile.numbers.ends[1])
    if use == Use.SHARING:
        until = _rounded_up(_ROOM * longest, digits=1)
    else:
        until = _rounded_up(longest, digits=2)
    finest = Decimal(10) ** math.ceil(math.log10(until / _MOST_STEPS))
    step = max(finest, Decimal(1))
    while step > finest and not all(_is_multiple(x, float(step)) for x in profile.numbers.counts):
        step /= 10
    return {"every": f"{step:f}", "until": f"{max(until, step).normalize():f}"}


def _rounded_up(number: Decimal, digits: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(number.adjusted() + 1 - digits), ROUND_CEILING)


def _is_multiple(number: float, step: float) -> bool:
    return math.isclose(number / step, round(number / step), abs_tol=1e-9)
