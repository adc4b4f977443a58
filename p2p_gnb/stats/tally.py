"""A tally is named arrays of integers. Tallies add exactly, over batches and over sites."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Array

COUNT_BYTES = 7  # up to 2**47 rows a site


class Part(NamedTuple):
    """`values` are int64, or Python integers where `width`, their size in bytes, is above 8."""

    values: Array
    width: int = COUNT_BYTES


class Tally:
    def __init__(self, **parts: Part) -> None:
        self.parts = parts

    def __getitem__(self, name: str) -> Array:
        return self.parts[name].values

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{k: Part(p.values + other[k], p.width) for k, p in self.parts.items()})

    def __sub__(self, other: "Tally") -> "Tally":
        return self + other.map(np.negative)

    @property
    def size(self) -> int:
        return sum(part.values.size for part in self.parts.values())

    def only(self, names: Iterable[str]) -> "Tally":
        return Tally(**{name: self.parts[name] for name in names})

    @staticmethod
    def stack(tallies: Sequence["Tally"]) -> "Tally":
        """Join tallies of one shape along a new first axis."""
        parts = tallies[0].parts.items()
        return Tally(**{k: Part(np.stack([t[k] for t in tallies]), p.width) for k, p in parts})

    def unstack(self) -> list["Tally"]:
        size = len(next(iter(self.parts.values())).values)
        return [self.map(itemgetter(i)) for i in range(size)]

    @staticmethod
    def joined(tallies: Sequence["Tally"]) -> "Tally":
        """Join tallies of any shapes, so that one sum carries them all."""
        each = enumerate(tallies)
        return Tally(**{f"{k}_{i}": p for i, tally in each for k, p in tally.parts.items()})

    def split(self) -> list["Tally"]:
        """The inverse of `joined`."""
        tallies: dict[str, Tally] = {}
        for key, part in self.parts.items():
            name, _, number = key.rpartition("_")
            tallies.setdefault(number, Tally()).parts[name] = part
        return [*tallies.values()]

    def total(self) -> "Tally":
        """Add up along the first axis."""
        return self.map(lambda values: values.sum(axis=0))

    def map(self, change: Callable[[Array], Array]) -> "Tally":
        return Tally(**{k: Part(change(p.values), p.width) for k, p in self.parts.items()})

    def flatten(self) -> list[tuple[Array, int]]:
        return [(part.values.ravel(), part.width) for part in self.parts.values()]

    def refilled(self, flat: Iterable[Array]) -> "Tally":
        """Return a tally of this shape holding `flat`, one array a part."""
        return Tally(
            **{
                name: Part(np.asarray(new, values.dtype).reshape(values.shape), width)
                for (name, (values, width)), new in zip(self.parts.items(), flat, strict=True)
            }
        )


def counts(**values: Array | Sequence[Any]) -> Tally:
    """Return a tally of small integers or booleans."""
    return Tally(**{name: Part(np.array(each, np.int64)) for name, each in values.items()})


def lanes(**values: Array) -> Tally:
    """Return a tally of 64-bit words, added as they are. The caller keeps their totals in range."""
    return Tally(**{name: Part(each.view(np.uint64), 8) for name, each in values.items()})


_to_int = np.frompyfunc(int, 1, 1)


def fixed(values: Array, fraction_bits: int) -> Array:
    """Return floats as Python integers in units of 2**-fraction_bits."""
    return np.asarray(_to_int(np.ldexp(values, fraction_bits)), object)
