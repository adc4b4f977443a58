"""The label, classes and features that all sites share, and a batch of rows that fit them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from p2p_gnb.text import normalise

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MAX_MAGNITUDE = 3.5e38  # every float32 fits; the slots of an exact sum are sized from this
MAX_FEATURES = 10_000
MAX_CLASSES = 500
MAX_CATEGORIES = 2_000
NO_LABEL = -1

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_CODE = re.compile(r"([+-]?)([0-9]+)(?:\.([0-9]*)|,(?![0-9]{3}$)([0-9]+))?")


class Category(NamedTuple):
    """A class, or one category of a feature. `values` are the other cells that mean it."""

    name: str
    values: tuple[str, ...] = ()


class Column(NamedTuple):
    """A feature or the label. It holds numbers unless it has categories."""

    name: str
    aliases: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    categories: tuple[Category, ...] = ()
    bounds: tuple[float, float] | None = None


class Schema(NamedTuple):
    """The label's categories are the classes, in the order of `sort_categories`."""

    label: Column
    features: tuple[Column, ...]
    missing: tuple[str, ...] = ()

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.label.categories]

    @property
    def classes(self) -> list[int] | list[str]:
        return _typed(self.class_names)

    @property
    def numeric(self) -> list[int]:
        return [i for i, feature in enumerate(self.features) if not feature.categories]

    @property
    def categorical(self) -> list[int]:
        return [i for i, feature in enumerate(self.features) if feature.categories]


class Batch(NamedTuple):
    """Checked rows.

    `values` is (features, rows), so that each feature is contiguous. It holds a category as its
    index, and a missing cell as NaN. `labels` holds class indices or NO_LABEL, and `positions`
    each row's place in its table.
    """

    values: Floats
    labels: Ints
    positions: Ints

    @classmethod
    def empty(cls, schema: Schema) -> "Batch":
        none = np.empty(0, np.int64)
        return cls(np.empty((len(schema.features), 0)), none, none)

    @classmethod
    def join(cls, batches: Iterable["Batch"]) -> "Batch":
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*batches, strict=True)))

    @property
    def rows(self) -> int:
        return len(self.labels)

    def take(self, rows: NDArray[Any]) -> "Batch":
        """Select rows by index or by mask."""
        if rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        return Batch(self.values.take(rows, axis=1), self.labels[rows], self.positions[rows])


class Mergeable(Protocol):
    """What a batch can be summarised as."""

    def __add__(self, other: Self, /) -> Self: ...


M = TypeVar("M", bound=Mergeable)


class Rows(Protocol):
    """A site's rows, wherever they are."""

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        """Return the sum of `summarise` over all batches."""


def _typed(names: list[str]) -> list[int] | list[str]:
    return [int(name) for name in names] if all(map(_INTEGER.fullmatch, names)) else names


def sort_categories(categories: Sequence[Category]) -> tuple[Category, ...]:
    """Sort as scikit-learn sorts classes: as integers if all are, otherwise as text."""
    keys: Sequence[Any] = _typed([category.name for category in categories])
    return tuple(categories[i] for i in sorted(range(len(keys)), key=keys.__getitem__))


def exact(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


@lru_cache(maxsize=4096)
def code(text: str) -> str:
    """Normalise text further, so that `1`, `1.0` and `01` are one code."""
    text = normalise(text)
    if not (match := _CODE.fullmatch(text)):
        return text
    sign, whole, point, comma = match.groups("")
    digits = f"{whole.lstrip('0') or 0}.{point or comma}".rstrip("0").rstrip(".")
    return digits if sign != "-" or digits == "0" else f"-{digits}"


class Lookup:
    """Finds which of several entries a text means, as loosely as their spellings allow.

    Spellings that differ only in case, or only as `1` and `01` do, are then matched strictly.
    """

    def __init__(self, entries: Iterable[Iterable[str]]) -> None:
        spellings = [(text, index) for index, entry in enumerate(entries) for text in entry]
        self._exact = {exact(text): index for text, index in spellings}
        self._spellings = spellings
        self._loose: list[dict[str, int | None]] = []

    @classmethod
    def of(cls, categories: Sequence[Category]) -> "Lookup":
        # A name means its category too, unless names are also values, as in {0: [1], 1: [2]}.
        owner = {code(value): c.name for c in categories for value in c.values}
        clash = any(owner.get(code(c.name), c.name) != c.name for c in categories)
        return cls(c.values if clash and c.values else (c.name, *c.values) for c in categories)

    def find(self, text: str) -> int | None:
        if (index := self._exact.get(exact(text))) is not None:
            return index
        if not self._loose:  # most tables never get here
            self._loose = [self._index(normalise), self._index(code)]
        (by_normal, by_code), normal = self._loose, normalise(text)
        return by_normal[normal] if normal in by_normal else by_code.get(code(normal))

    def _index(self, form: Any) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for text, index in self._spellings:
            key = form(text)
            found[key] = index if found.get(key, index) == index else None
        return found
