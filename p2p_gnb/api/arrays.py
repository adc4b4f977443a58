"""What a program gives to `sum` and `average`, checked before any of it is sent."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Array
from p2p_gnb.errors import InputError
from p2p_gnb.sodium import derive

MAX_NUMBERS = 20_000_000

_FORM = "give an array of integers or floats, or a list of such arrays"


class Arrays(NamedTuple):
    """`labels` has words for each array's index and columns, if it came with any."""

    each: list[Array]
    labels: list[str]
    is_list: bool

    @classmethod
    def of(cls, given: Any) -> "Arrays":
        """A list of plain numbers is one array, as it is to NumPy."""
        if isinstance(given, Mapping):
            raise InputError("a mapping cannot be summed", "give `list(mapping.values())`")
        is_list = isinstance(given, list | tuple) and any(map(_is_array, given))
        items = given if is_list else [given]
        each = [_array(item, i) for i, item in enumerate(items, 1)]
        if (count := sum(array.size for array in each)) > MAX_NUMBERS:
            problem = f"there are {count:,} numbers, and one call takes up to {MAX_NUMBERS:,}"
            raise InputError(problem, "divide them between several calls")
        return cls(each, [*map(_labels, items)], is_list)

    def refuse_beyond(self, limit: int, hint: str) -> None:
        for i, array in enumerate(self.each, 1):
            low, high = (array.min().item(), array.max().item()) if array.size else (0, 0)
            if not (math.isfinite(low) and math.isfinite(high)):
                raise InputError(f"array {i} holds NaN or infinity", "has the training diverged?")
            if max(-low, high) >= limit:
                raise InputError(f"array {i} is out of range: the limit is ±{limit:,}", hint)

    def in_words(self, typed: bool) -> list[str]:
        words = []
        for i, array in enumerate(self.each):
            kind = ", in floats" if array.dtype.kind == "f" else ", in integers"
            words.append(f"array {i + 1} of shape {array.shape}{kind * typed}{self.labels[i]}")
        return words

    def alike(self, totals: Sequence[Array]) -> Any:
        """Return a list, an array or a number, as was given."""
        return [total[()] for total in totals] if self.is_list else totals[0][()]


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _labels(given: Any) -> str:
    """Counts by value come in each site's own order. A digest shows that, and quotes no label."""
    axes = [getattr(given, name, None) for name in ("index", "columns")]
    if not (named := [[*map(str, axis)] for axis in axes if isinstance(axis, Iterable)]):
        return ""
    return f", with labels in the order #{derive('labels', repr(named).encode()).hex()[:8]}"


def _array(given: Any, number: int) -> Array:
    if hasattr(given, "_mask") and np.any(given._mask):
        raise InputError(f"array {number} has masked values", "fill them in")
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        problem = f"NumPy cannot make an array of item {number}"
        raise InputError(f"{problem}: {error}", _FORM, problem) from None
    if array.dtype == object and all(isinstance(value, Real) for value in array.flat):
        is_whole = all(isinstance(value, Integral) for value in array.flat)
        within = np.clip(array, -(2**62), 2**62)  # any that this changes is refused as too large
        array = np.array(within, np.int64 if is_whole else float)
    if array.dtype.kind not in "biuf":
        what = f"{type(given).__name__} of {array.dtype.name}"
        raise InputError(f"item {number} ({what}) is not real numbers", _FORM)
    return array
