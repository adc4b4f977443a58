"""The loops over histograms, which every member runs on the same totals.

A histogram is (cells, 2): each cell's gradient, and its Hessian above its count.
"""

import numpy as np

from p2p_gnb.analyses.trees.kernels import inlined, kernel
from p2p_gnb.batch import Array, Floats, Ints

_LEAST_GAIN = 1e-10  # of the node's own score: less is rounding

Units = tuple[float, float, float, int]
"""What 1 is in a gradient and in a Hessian, the `l2` penalty, and the bits of a count."""


@kernel("int64[:, ::1](int64[:, ::1], int64[::1])")
def grouped(cells: Ints, firsts: Ints) -> Ints:
    """Add up the cells from each first to the next."""
    groups = np.empty((len(firsts), 2), np.int64)
    for group in range(len(firsts)):
        gradient = rest = 0
        end = firsts[group + 1] if group + 1 < len(firsts) else len(cells)
        for cell in range(firsts[group], end):
            gradient += cells[cell, 0]
            rest += cells[cell, 1]
        groups[group, 0], groups[group, 1] = gradient, rest
    return groups


@kernel("void(int64[:, ::1], int64[:, ::1], int64[::1], int64[::1], int64[:, :, ::1])")
def share_out(wholes: Ints, parts: Ints, firsts: Ints, summed: Ints, children: Ints) -> None:
    """Give each group's part to the child that was `summed`, and the rest to its sibling."""
    node, width = 0, children.shape[1]
    for group in range(len(firsts)):
        while firsts[group] >= (node + 1) * width:
            node += 1
        cell, child = firsts[group] - node * width, summed[node]
        for i in range(2):
            children[child, cell, i] = parts[group, i]
            children[child ^ 1, cell, i] = wholes[group, i] - parts[group, i]


@inlined
def _terms(gradient: int, rest: int, units: Units) -> tuple[float, float]:
    return gradient * units[0], (rest >> units[3]) * units[1] + units[2]


@inlined
def _line_up(cells: Ints, way: int, units: Units, line: Ints, keys: Floats) -> int:
    """List the cells that have rows, so that each split to try sends some first ones left.

    Way 0 leaves gaps last, and way 1 puts them first. Way 2 sorts categories by their own best
    value, after Fisher (1958). Returns how many there are.
    """
    size = 0
    for place in range(len(cells)):
        cell = place if way != 1 else place - 1 if place else len(cells) - 1
        if cells[cell, 1]:
            at = size
            if way == 2:
                gradient, hessian = _terms(cells[cell, 0], cells[cell, 1], units)
                key = gradient / hessian
                while at and keys[at - 1] > key:
                    line[at], keys[at], at = line[at - 1], keys[at - 1], at - 1
                keys[at] = key
            line[at], size = cell, size + 1
    return size


@kernel(
    "void(int64[:, :, ::1], int64[::1], boolean[::1], Tuple((float64, float64, float64, int64)), "
    "int64, int64[::1], float64[::1], boolean[:, ::1], int64[:, ::1])"
)
def find_best(
    histograms: Ints,
    starts: Ints,
    categorical: Array,
    units: Units,
    least: int,
    feature: Ints,
    gain: Floats,
    left: Array,
    totals: Ints,
) -> None:
    """Find each node's best split with at `least` so many rows a side. The first wins a tie.

    If there is one, set its feature and gain, mark the bins that go `left`, and give the children's
    `totals`. Categories and gaps that the node has none of go with the larger child.
    """
    line, keys, counts = np.empty(256, np.int64), np.empty(256), (1 << units[3]) - 1
    for node in range(len(histograms)):
        line_of_all = histograms[node, : starts[1]]
        all_gradient, all_rest = line_of_all[:, 0].sum(), line_of_all[:, 1].sum()
        most = (all_rest & counts) - least
        if least > most:
            continue
        g, h = _terms(all_gradient, all_rest, units)
        own = g * g / h
        best, chosen = own * (1 + _LEAST_GAIN), (-1, 0, 0, 0, 0)
        for place in range(len(categorical)):
            cells = histograms[node, starts[place] : starts[place + 1]]
            ways = range(2, 3) if categorical[place] else range(2 if cells[-1, 1] else 1)
            for way in ways:
                gradient = rest = 0
                for taken in range(_line_up(cells, way, units, line, keys) - 1):
                    gradient += cells[line[taken], 0]
                    rest += cells[line[taken], 1]
                    g, h = _terms(gradient, rest, units)
                    other_g, other_h = _terms(all_gradient - gradient, all_rest - rest, units)
                    score = (g * g * other_h + other_g * other_g * h) / (h * other_h)
                    # Way 0 has tried the gaps by themselves.
                    if score > best and least <= rest & counts <= most and (way != 1 or taken):
                        best, chosen = score, (place, way, taken + 1, gradient, rest)
        place, way, taken, gradient, rest = chosen
        if place < 0:
            continue
        cells = histograms[node, starts[place] : starts[place + 1]]
        size, gaps = _line_up(cells, way, units, line, keys), len(cells) - 1
        is_larger = 2 * (rest & counts) > all_rest & counts
        if way == 2:  # the smaller child is put on the left, so that the rest need no mention
            for cell in line[taken:size] if is_larger else line[:taken]:
                left[node, cell] = True
            if is_larger:
                gradient, rest = all_gradient - gradient, all_rest - rest
        else:
            left[node, : line[taken]] = True
            left[node, gaps] = way == 1 if cells[gaps, 1] else is_larger
        feature[node], gain[node] = place, (best - own) / 2
        totals[2 * node, 0], totals[2 * node, 1] = gradient, rest
        totals[2 * node + 1, 0], totals[2 * node + 1, 1] = all_gradient - gradient, all_rest - rest
