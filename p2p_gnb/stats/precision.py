"""Thresholds that mean the same to a scorer that holds its values in 32 bits."""

import math

import numpy as np

LARGEST = float(np.finfo(np.float32).max)


def first_alike(x: float) -> float:
    """Return the least number that is the same as `x` in 32 bits.

    A value is below that in 32 bits just if it is in 64. Zero stays, as does any beyond the range.
    """
    if abs(x) >= LARGEST or not (near := np.float32(x)):
        return x
    halfway = (float(near) + float(np.nextafter(near, np.float32(-LARGEST)))) / 2
    return halfway if np.float32(halfway) == near else math.nextafter(halfway, math.inf)
