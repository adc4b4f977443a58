"""Records of floats, as the members sum them or pass them on.

A *record* is a float, an array of floats, or a named tuple or list of records. It crosses the ring
as one flat vector, and is put together again in the shape of a *blank* that all members can make.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from p2p_gnb.batch import Floats, Rows
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally, fixed

Record = TypeVar("Record")

FINE_BYTES = 17  # of fraction, for totals that may be tiny

_WHOLE_BYTES = 7  # a site's part may be up to 2**47


def flattened(record: Any) -> Floats:
    if isinstance(record, tuple | list):
        return np.concatenate([np.empty(0), *map(flattened, record)])
    return np.ravel(record).astype(float)


def shaped_like(blank: Record, flat: Floats) -> Record:
    """Return the record that has the blank's shape and these values. It undoes `flattened`."""
    record: Record = _filled(blank, iter(flat))
    return record


def _filled(blank: Any, values: Iterator[float]) -> Any:
    if isinstance(blank, np.ndarray):
        return np.fromiter(values, float, blank.size).reshape(blank.shape)
    if isinstance(blank, list):
        return [_filled(item, values) for item in blank]
    if isinstance(blank, tuple):
        return type(blank)(*(_filled(item, values) for item in blank))
    return float(next(values))


@dataclass(frozen=True)
class Reals(Statistic[Record]):
    """A record that is summed in fixed point. `own` works out a site's part.

    Means over all members' rows suit it, in standard units.
    """

    empty: Record
    own: Callable[[Rows], Record]
    fraction_bytes: int = 7

    def tally(self, rows: Rows) -> Tally:
        return self._as_tally(self.own(rows))

    def blank(self, no_rows: Rows) -> Tally:
        return self._as_tally(self.empty)

    def _as_tally(self, record: Record) -> Tally:
        size = self.fraction_bytes
        return Tally(x=Part(fixed(flattened(record), 8 * size), size + _WHOLE_BYTES))

    def read(self, total: Tally, noise: float) -> Record:
        flat = np.ldexp(total["x"].astype(float), -8 * self.fraction_bytes)
        return shaped_like(self.empty, flat)


def upper_half(matrix: Floats) -> Floats:
    """Return all that need be sent of a symmetric matrix."""
    return matrix[np.triu_indices(len(matrix))]


def symmetric(upper: Floats) -> Floats:
    """Return the matrix that has this `upper_half`."""
    size = int((2 * len(upper)) ** 0.5)
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = upper
    return matrix + np.triu(matrix, 1).T
