"""Rules of thumb for whether a column means the same thing in two sets of rows.

A change of unit multiplies the mean and the standard deviation by the same factor, which a
different mix of patients seldom does. Only the site with the odd unit sees this pattern: any other
site compares itself with a mixture of units, whose SD is out of proportion to its mean.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

LEAST_VALUES = 10  # the rules say nothing about a sample with fewer values

_COMMON = 0.1  # the share of a column's values that must have codes that the other side lacks


class Sample(NamedTuple):
    """The count, mean and standard deviation of the known values in a numeric column."""

    people: float
    mean: float
    sd: float

    def without(self, zeros: float) -> "Sample":
        """Return this sample with that many values of 0 removed.

        Zero is the same in every unit and often stands for a missing value, so it can hide a unit.
        """
        people = self.people - zeros
        if not zeros or not people:
            return self._replace(people=people)
        scale = self.people / people
        mean = self.mean * scale
        mean_square = (self.mean**2 + self.sd**2) * scale
        return Sample(people, mean, math.sqrt(max(mean_square - mean**2, 0)))

    def __str__(self) -> str:
        return f"a mean of {self.mean:.4g} (SD {self.sd:.3g})"


def has_another_unit(own: Sample, others: Sample) -> bool:
    """Return whether `own` seems to be measured in a different unit from `others`."""
    if min(own.people, others.people) < LEAST_VALUES or not (own.sd and others.sd):
        return False
    apart = abs(own.mean - others.mean) / max(own.sd, others.sd)
    if apart >= 20:  # such as Fahrenheit against Celsius, or a year of birth against an age
        return True
    factor, power = _scaling(own, others)
    # Skewed values overlap in any unit, so they need a large factor, and the same shape.
    shapes = sorted(1 + (sample.sd / (sample.mean or 1)) ** 2 for sample in (own, others))
    is_clear = (factor >= 2 and apart >= 2) or (factor >= 8 and shapes[1] <= 1.3 * shapes[0])
    return is_clear and 0.7 <= power <= 1.3


def some_have_another_unit(own: Sample, others: Sample) -> bool:
    """Return whether the two samples differ in scale, without saying which is the odd one."""
    if min(own.people, others.people) < LEAST_VALUES or not (own.sd and others.sd):
        return False
    factor, power = _scaling(own, others)
    return factor >= 4 and power >= 0.7 and max(1, power) * math.log10(factor) >= 1


def _scaling(own: Sample, others: Sample) -> tuple[float, float]:
    """Return the ratio of the larger mean to the smaller, and how the SDs follow that ratio.

    The second value is p in `ratio of SDs = ratio of means ** p`. A change of unit gives p = 1.
    """
    if (
        own.mean * others.mean <= 0
        or abs(own.mean) < own.sd / 10
        or abs(others.mean) < others.sd / 10
    ):
        return 1, 0  # near zero, a ratio of means is only noise
    ratio = own.mean / others.mean
    if ratio == 1:
        return 1, 0
    return max(ratio, 1 / ratio), math.log(own.sd / others.sd) / math.log(ratio)


def is_missing_code(value: float, rows: int, own: Sample, others: Sample) -> bool:
    """Return whether a site's minimum or maximum looks like a missing-value code, such as 999.

    `rows` is how many of the site's rows have that `value`. It must lie far from the other sites'
    mean, and this site's variance must be well above theirs.
    """
    if not rows or others.people < LEAST_VALUES or not others.sd:
        return False
    far = abs(value - others.mean) / others.sd
    return far >= (5 if rows > 2 else 20) and own.sd**2 > 1.5 * others.sd**2


def has_zeros_for_missing(own: Sequence[float], others: Sequence[float], rest: Sample) -> bool:
    """Return whether this site seems to write 0 for a missing value, unlike the other sites.

    `own` and `others` each hold four counts: of the values 0, 1 and 2, and of all other values.
    `rest` describes the other sites' values without their zeros.
    """
    if min(sum(own), rest.people) < LEAST_VALUES or others[-1] < sum(others) / 2:
        return False
    here, there = own[0] / sum(own), others[0] / sum(others)
    is_far = abs(rest.mean) > 3 * rest.sd
    return own[0] >= LEAST_VALUES and here >= max(3 * there, 0.05 if is_far else 0.95)


def has_another_coding(own: Sequence[float], others: Sequence[float]) -> bool:
    """Return whether two sets of rows use equally many codes but different ones: 1/2 against 0/1.

    `own` and `others` count the rows with each code, in the same order.
    """
    own_codes = sum(1 for rows in own if rows)
    other_codes = sum(1 for rows in others if rows)
    if min(sum(own), sum(others)) < 3 * LEAST_VALUES or own_codes < 2 or own_codes != other_codes:
        return False
    return _often_has_unshared_codes(own, others) and _often_has_unshared_codes(others, own)


def _often_has_unshared_codes(counts: Sequence[float], others: Sequence[float]) -> bool:
    unshared = sum(here for here, there in zip(counts, others, strict=True) if not there)
    return unshared >= _COMMON * sum(counts)


def standardised_difference(difference: float, variances: Sequence[float]) -> float | None:
    """Return a difference between two groups' means, over the root of their mean variance.

    The variance of a share p is taken as p(1 - p). Return None if neither group varies.
    """
    spread = math.sqrt(math.fsum(variances) / 2)
    return difference / spread if spread else None
