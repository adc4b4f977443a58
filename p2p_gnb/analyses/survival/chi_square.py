"""A chi-square test."""

from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.effects import p_shown
from p2p_gnb.batch import Floats

_ROUNDING = 1e-12  # in a variance, for each event


class ChiSquare(NamedTuple):
    """With no degrees of freedom, there was nothing to test."""

    statistic: float = 0.0
    degrees: float = 0.0
    p_value: float = 1.0

    @classmethod
    def of(cls, statistic: float, degrees: int) -> "ChiSquare":
        if not degrees:
            return cls()
        from scipy.special import chdtrc  # only now, as it is slow to import

        statistic = max(statistic, 0.0)
        return cls(statistic, degrees, float(chdtrc(degrees, statistic)))

    @classmethod
    def of_scores(cls, scores: Floats, variance: Floats, events: float) -> "ChiSquare":
        """A direction in which the scores cannot vary has no degree of freedom."""
        sizes, axes = np.linalg.eigh(variance)
        varies = sizes > _ROUNDING * events
        return cls.of(float(np.square(scores @ axes)[varies] @ (1 / sizes[varies])), varies.sum())

    def cells(self) -> list[str]:
        """Its statistic, degrees of freedom and p-value, for a table."""
        if not self.degrees:
            return ["–", "0", "–"]
        return [f"{self.statistic:,.4f}", f"{self.degrees:.0f}", p_shown(self.p_value)]

    def __str__(self) -> str:
        statistic, degrees, p_value = self.cells()
        freedom = f"{degrees} degree{'s' * (degrees != '1')} of freedom"
        return f"chi-square {statistic} on {freedom}, p {p_value}"
