"""Each row's gradient and Hessian, rounded to whole numbers so that their totals are exact.

A row's *word* holds both, above a count of 1, so that one addition does the work of three:

    | gradient, signed | Hessian: BLOCK_BITS + hessian_bits | count: BLOCK_BITS |

Each kernel fills (outputs, rows) `words` from as many `scores`, and returns the rows' total loss.
"""

import numpy as np

from p2p_gnb.analyses.trees.kernels import inlined, kernel
from p2p_gnb.batch import Array, Ints

BLOCK_BITS = 10  # fewer than 2**10 words can be added before a field overflows
# A gradient's bits after the point, and what 1 is in a loss. For classes a gradient is at most 1.
# A number is in standard deviations, so its gradients' squares add up to no more than the rows.
CLASS_BITS, LOG_LOSS_UNIT = 17, 2.0**-21
NUMBER_BITS, SQUARE_UNIT = 22, 2.0**-32

_SIGNATURE = "int64(float32[:, ::1], float32[::1], int64, int64[:, ::1])"
_LN2 = 0.6931471805599453
_FARTHEST = 700.0  # log-odds


@inlined
def _exp(x: float) -> float:
    """Of x from -_FARTHEST to 0, to eight digits. The C library's differs between machines."""
    twos = np.int32(x * (1 / _LN2) - 0.5)
    r = x - twos * _LN2
    tail = 1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))
    power = np.int64((twos + 1023) << 52).view(np.float64)
    return (1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * tail)))) * power


@inlined
def _log(x: float) -> float:
    """Of x from 1 up, to eight digits."""
    twos = np.int32((np.float64(x * 1.4142135623730951).view(np.int64) >> 52) - 1023)
    power = np.int64((twos + 1023) << 52).view(np.float64)
    s = (x - power) / (x + power)
    q = s * s
    return twos * _LN2 + 2 * s * (1 + q * (1 / 3 + q * (1 / 5 + q * (1 / 7 + q / 9))))


@inlined
def _small(x: float) -> int:
    """Rounded to 32 bits, which most CPUs can do for several rows at once."""
    return int(np.int32(np.rint(x)))


@inlined
def _word(gradient: int, hessian: int, hessian_bits: int) -> int:
    return (gradient << (2 * BLOCK_BITS + hessian_bits)) + (hessian << BLOCK_BITS) + 1


@inlined
def _of_class(p: float, is_true: bool, hessian_bits: int) -> int:
    """A Hessian is at most a quarter. It is never rounded to 0, since it is divided by."""
    hessian = max(1, _small(p * (1 - p) * (4 << hessian_bits)))
    return _word(_small((p - 1 if is_true else p) * (1 << CLASS_BITS)), hessian, hessian_bits)


@kernel(_SIGNATURE)
def of_number(scores: Array, outcome: Array, hessian_bits: int, words: Ints) -> int:
    total = 0
    for row in range(len(outcome)):
        error = np.float64(scores[0, row]) - outcome[row]
        words[0, row] = _word(int(np.rint(error * (1 << NUMBER_BITS))), 1, hessian_bits)
        total += int(np.rint(error * error / SQUARE_UNIT))
    return total


@kernel(_SIGNATURE)
def of_two_classes(scores: Array, outcome: Array, hessian_bits: int, words: Ints) -> int:
    total, log_odds, filled = 0, scores[0], words[0]
    for row in range(len(outcome)):
        is_second, leans = outcome[row] > 0, log_odds[row] > 0
        distance = min(np.float64(abs(log_odds[row])), _FARTHEST)
        odds = _exp(-distance)
        filled[row] = _of_class((1.0 if leans else odds) / (1 + odds), is_second, hessian_bits)
        total += _small(
            (_log(1 + odds) + (0.0 if leans == is_second else distance)) / LOG_LOSS_UNIT
        )
    return total


@kernel(_SIGNATURE)
def of_many_classes(scores: Array, outcome: Array, hessian_bits: int, words: Ints) -> int:
    total, odds = 0, np.empty(len(scores))
    for row in range(len(outcome)):
        top, all_odds, true = -np.inf, 0.0, int(outcome[row])
        for k in range(len(odds)):
            top = max(top, scores[k, row])
        for k in range(len(odds)):
            odds[k] = _exp(max(scores[k, row] - top, -_FARTHEST))
            all_odds += odds[k]
        for k in range(len(odds)):
            words[k, row] = _of_class(odds[k] / all_odds, k == true, hessian_bits)
        total += _small((_log(all_odds) + min(top - scores[true, row], _FARTHEST)) / LOG_LOSS_UNIT)
    return total
