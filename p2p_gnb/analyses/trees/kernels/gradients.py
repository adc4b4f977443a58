"""Each row's gradient and Hessian, rounded to whole numbers so that their totals are exact.

A row's *word* holds both, above a count of 1, so that one addition does the work of three:

    | gradient, signed | Hessian: BLOCK_BITS + hessian_bits | count: BLOCK_BITS |

Each kernel fills (outputs, rows) `words` from as many `scores`, and returns the rows' total loss.
"""

import numpy as np

from p2p_gnb.analyses.trees.kernels import inlined, kernel
from p2p_gnb.batch import Array, Ints

BLOCK_BITS = 10  # fewer than 2**10 words can be added before a field overflows
LOSS_UNIT = 2.0**-24
CLASS_UNIT = 2.0**-17  # of a gradient, which is at most 1
NUMBER_UNIT = 2.0**-22  # in standard deviations: the squares of the gradients add up to the rows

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
def _word(gradient: float, hessian: int, hessian_bits: int) -> int:
    whole = np.int64(np.rint(gradient))
    return (whole << (2 * BLOCK_BITS + hessian_bits)) + (hessian << BLOCK_BITS) + 1  # type: ignore[return-value]


@inlined
def _of_class(p: float, is_true: bool, hessian_bits: int) -> int:
    """A Hessian is at most a quarter. It is never rounded to 0, since it is divided by."""
    hessian = max(1, np.int64(np.rint(p * (1 - p) * (4 << hessian_bits))))
    return _word((p - is_true) * (1 / CLASS_UNIT), hessian, hessian_bits)  # type: ignore[arg-type]


@inlined
def _whole_loss(loss: float) -> int:
    return np.int64(np.rint(loss * (1 / LOSS_UNIT)))  # type: ignore[return-value]


@kernel(_SIGNATURE)
def of_number(scores: Array, outcome: Array, hessian_bits: int, words: Ints) -> int:
    total = 0
    for row in range(len(outcome)):
        error = np.float64(scores[0, row]) - outcome[row]
        words[0, row] = _word(error * (1 / NUMBER_UNIT), 1, hessian_bits)
        total += _whole_loss(error * error)
    return total


@kernel(_SIGNATURE)
def of_two_classes(scores: Array, outcome: Array, hessian_bits: int, words: Ints) -> int:
    total, log_odds, filled = 0, scores[0], words[0]
    for row in range(len(outcome)):
        is_second, leans = outcome[row] > 0, log_odds[row] > 0
        distance = min(np.float64(abs(log_odds[row])), _FARTHEST)
        odds = _exp(-distance)
        filled[row] = _of_class((1.0 if leans else odds) / (1 + odds), is_second, hessian_bits)
        total += _whole_loss(_log(1 + odds) + (0.0 if leans == is_second else distance))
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
        total += _whole_loss(_log(all_odds) + min(top - scores[true, row], _FARTHEST))
    return total
