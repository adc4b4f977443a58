"""The times at which a curve is reported. They play no part in estimating it."""

import math
from decimal import Decimal
from functools import cache
from itertools import pairwise

from p2p_gnb.federation.element import Element
from p2p_gnb.federation.schema import MAX_MAGNITUDE

MAX_TIMES = 20_000
FORMS = "as in `times: [30, 90, 180]` or `times: {every: 30, until: 720}`"

Stated = list[float] | dict[str, float]


def read(element: Element) -> Stated:
    if isinstance(element.value, dict):
        fields = element.fields("every", "until", required=["every", "until"])
        every, until = _time(fields["every"]), _time(fields["until"])
        if not 0 < every <= until:
            raise element.error(
                "`every` must be above 0, and no more than `until`", f"write it {FORMS}"
            )
        _refuse_many(element, until / every)
        return {"every": every, "until": until}
    if not (isinstance(element.value, list) and element.value):
        raise element.error("times must list some times, or give a step", f"write it {FORMS}")
    _refuse_many(element, len(items := element.items()))
    for before, item in pairwise(items):
        if _time(item) <= _time(before):
            raise item.error(f"times must rise, but {item.text()} follows {before.text()}")
    return [*map(_time, items)]


def times_of(stated: Stated) -> list[float]:
    return (
        stated
        if isinstance(stated, list)
        else _stepped(repr(stated["every"]), repr(stated["until"]))
    )


@cache  # a study asks often what an analysis releases
def _stepped(step: str, last: str) -> list[float]:
    """In decimals, so that three steps of 0.1 reach a time that was written as 0.3."""
    every, until = Decimal(step), Decimal(last)
    steps = (every * count for count in range(1, math.ceil(until / every)))
    return [*dict.fromkeys(_plain(float(time)) for time in (*steps, until))]


def _time(element: Element) -> float:
    return _plain(element.number(0, MAX_MAGNITUDE))


def _plain(time: float) -> float:
    return int(time) if time.is_integer() and time < 1e15 else time


def _refuse_many(element: Element, count: float) -> None:
    if count > MAX_TIMES:
        raise element.error(f"there are more than {MAX_TIMES:,} times", "use a coarser grid")
