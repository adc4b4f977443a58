"""Floats of a known size, summed in fixed point."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from p2p_gnb.batch import Floats, Rows
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally, fixed

FINE_BYTES = 17  # of fraction, for totals that may be tiny

_WHOLE_BYTES = 7  # a site's part may be up to 2**47


@dataclass(frozen=True)
class Reals(Statistic[Floats]):
    """`own` works out a site's part. Means over all members' rows suit it, in standard units."""

    own: Callable[[Rows], Floats]
    fraction_bytes: int = 7

    def tally(self, rows: Rows) -> Tally:
        size = self.fraction_bytes
        return Tally(x=Part(fixed(self.own(rows), 8 * size), size + _WHOLE_BYTES))

    def read(self, total: Tally, noise: float) -> Floats:
        return np.asarray(np.ldexp(total["x"].astype(float), -8 * self.fraction_bytes), float)
