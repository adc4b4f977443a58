"""Moving the cells of histograms to the ring and back.

A histogram is (cells, 2): each cell's gradient, and its Hessian above its count. A cell's *place*
is among those of several nodes in turn.
"""

import numpy as np

from p2p_gnb.analyses.trees.kernels import inlined, kernel
from p2p_gnb.batch import Ints

_LIST, _CELLS, _HISTOGRAMS = "int64[::1]", "int64[:, ::1]", "int64[:, :, ::1]"
_BITS = "UniTuple(int64, 2)"

Bits = tuple[int, int]
"""The size of a count's field, and the most bits in one row's gradient, with its sign."""


@kernel(f"Tuple(({_LIST}, {_CELLS}))({_HISTOGRAMS}, {_LIST})")
def occupied(histograms: Ints, nodes: Ints) -> tuple[Ints, Ints]:
    """Return the places of these nodes' cells that have any rows, and those cells."""
    width, size = histograms.shape[1], 0
    places = np.empty(len(nodes) * width, np.int64)
    found = np.empty((len(places), 2), np.int64)
    for number, node in enumerate(nodes):
        for cell in range(width):
            places[size], rest = number * width + cell, histograms[node, cell, 1]
            found[size, 0], found[size, 1] = histograms[node, cell, 0], rest
            size += rest != 0
    return places[:size], found[:size]


@kernel(f"void({_CELLS}, {_CELLS}, {_LIST}, {_LIST}, {_HISTOGRAMS})")
def share_out(wholes: Ints, parts: Ints, places: Ints, summed: Ints, children: Ints) -> None:
    """Give each cell's part to the child that was `summed`, and the rest to its sibling."""
    node, width = 0, children.shape[1]
    for entry in range(len(places)):
        while places[entry] >= (node + 1) * width:
            node += 1
        cell, child = places[entry] - node * width, summed[node]
        for i in range(2):
            children[child, cell, i] = parts[entry, i]
            children[child ^ 1, cell, i] = wholes[entry, i] - parts[entry, i]


@inlined
def _length(x: int) -> int:
    """At least the bits in x, by its exponent as a float."""
    return int(np.float64(x).view(np.int64) >> 52) - 1022


@inlined
def _widths(whole: int, bits: Bits) -> tuple[int, int, int]:
    """Room for any part of a whole: its gradient, Hessian and count, each with a sign."""
    rows = _length(whole & ((1 << bits[0]) - 1))
    return min(rows + bits[1], 64), _length(whole >> bits[0]) + 1, rows + 1


@kernel(f"{_LIST}({_CELLS}, {_CELLS}, {_BITS})")
def packed(parts: Ints, wholes: Ints, bits: Bits) -> Ints:
    """Fill words with as many fields as fit. Members' words add up, since no total outgrows one."""
    words, last, used = np.zeros(3 * len(parts), np.int64), -1, 64
    for entry in range(len(parts)):
        widths, rest = _widths(wholes[entry, 1], bits), parts[entry, 1]
        fields = parts[entry, 0], rest >> bits[0], rest & ((1 << bits[0]) - 1)
        for i in range(3):
            is_full = used + widths[i] > 64
            last, used = last + is_full, 0 if is_full else used
            words[last] += fields[i] << used
            used += widths[i]
    return words[: last + 1]


@kernel(f"{_CELLS}({_LIST}, {_CELLS}, {_BITS})")
def unpacked(words: Ints, wholes: Ints, bits: Bits) -> Ints:
    parts, fields, last, used, word = np.empty_like(wholes), np.empty(3, np.int64), -1, 64, 0
    for entry in range(len(parts)):
        widths = _widths(wholes[entry, 1], bits)
        for i in range(3):
            is_full = used + widths[i] > 64
            last, used = last + is_full, widths[i] + (0 if is_full else used)
            word = words[last] if is_full else word
            fields[i] = word << (64 - widths[i]) >> (64 - widths[i])
            word = (word - fields[i]) >> (widths[i] & 63)
        parts[entry, 0], parts[entry, 1] = fields[0], (fields[1] << bits[0]) + fields[2]
    return parts
