"""What a program gives to `sum` and `average`, checked before any of it is sent."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Array
from p2p_gnb.errors import InputError

MAX_NUMBERS = 20_000_000

_FORM = "give an array of integers or floats, or a list of such arrays"


class Arrays(NamedTuple):
    each: list[Array]
    is_list: bool

    @classmethod
    def of(cls, given: Any) -> "Arrays":
        """A list of plain numbers is one array, as it is to NumPy."""
        if isinstance(given, Mapping):
            raise InputError("a mapping cannot be summed", "give `list(mapping.values())`")
        is_list = isinstance(given, list | tuple) and any(map(_is_array, given))
        each = [_array(one, i) for i, one in enumerate(given if is_list else [given], 1)]
        if (count := sum(array.size for array in each)) > MAX_NUMBERS:
            problem = f"there are {count:,} numbers, and one call takes up to {MAX_NUMBERS:,}"
            raise InputError(problem, "divide them between several calls")
        return cls(each, is_list)

    def refuse_beyond(self, limit: int, hint: str) -> None:
        for i, array in enumerate(self.each, 1):
            low, high = (array.min().item(), array.max().item()) if array.size else (0, 0)
            if not (math.isfinite(low) and math.isfinite(high)):
                raise InputError(f"array {i} holds NaN or infinity", "has the training diverged?")
            if max(-low, high) >= limit:
                raise InputError(f"array {i} is out of range: the limit is ±{limit:,}", hint)

    def in_words(self, typed: bool) -> list[str]:
        kinds = ["floats" if array.dtype.kind == "f" else "integers" for array in self.each]
        return [
            f"array {i} of shape {array.shape}" + f", in {kind}" * typed
            for i, (array, kind) in enumerate(zip(self.each, kinds, strict=True), 1)
        ]

    def alike(self, totals: Sequence[Array]) -> Any:
        """Return a list, an array or a number, as was given."""
        return [total[()] for total in totals] if self.is_list else totals[0][()]


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _array(given: Any, number: int) -> Array:
    if hasattr(given, "_mask") and np.any(given._mask):
        raise InputError(f"array {number} has masked values", "fill them in")
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        problem = f"NumPy cannot make an array of item {number}"
        raise InputError(f"{problem}: {error}", _FORM, problem) from None
    if array.dtype == object and all(isinstance(value, int) for value in array.flat):
        array = np.array(np.clip(array, -(2**62), 2**62), np.int64)  # to be refused as too large
    if array.dtype.kind not in "biuf":
        raise InputError(f"array {number} holds {array.dtype.name}, and not real numbers", _FORM)
    return array
