"""Finding the best split of each node, which every member does from the same totals.

A histogram is (cells, 2): each cell's gradient, and its Hessian above its count.
"""

import numpy as np

from p2p_gnb.analyses.trees.kernels import inlined, kernel
from p2p_gnb.batch import Array, Floats, Ints

_LEAST_GAIN = 1e-10  # of the node's own score: less is rounding

Units = tuple[float, float, float, int]
"""What 1 is in a gradient and in a Hessian, the `l2` penalty, and the bits of a count."""


@inlined
def _terms(gradient: int, rest: int, units: Units) -> tuple[float, float]:
    return gradient * units[0], (rest >> units[3]) * units[1] + units[2]


@inlined
def _line_up(
    cells: Ints, way: int, units: Units, fewest: int, line: Ints, keys: Floats
) -> tuple[int, int]:
    """List the cells that have rows, so that each split to try sends some first ones left.

    Way 0 leaves gaps last, and way 1 puts them first. Way 2 sorts categories by their own best
    value, after Fisher (1958). Returns how many there are, and the rows that were passed over:
    those of a category, or of the missing values, with under `fewest`.
    """
    size = passed_over = 0
    for place in range(len(cells)):
        cell = place if way != 1 else place - 1 if place else len(cells) - 1
        rows = cells[cell, 1] & ((1 << units[3]) - 1)
        if rows < fewest and (way == 2 or cell == len(cells) - 1):
            passed_over += rows
        elif rows:
            at = size
            if way == 2:
                gradient, hessian = _terms(cells[cell, 0], cells[cell, 1], units)
                key = gradient / hessian
                while at and keys[at - 1] > key:
                    line[at], keys[at], at = line[at - 1], keys[at - 1], at - 1
                keys[at] = key
            line[at], size = cell, size + 1
    return size, passed_over


@kernel(
    "int64(int64[:, :, ::1], int64[::1], boolean[::1], Tuple((float64, float64, float64, int64)), "
    "UniTuple(int64, 2), int64[:, ::1], int64[::1], float64[::1], boolean[:, ::1])"
)
def split_level(
    histograms: Ints,
    starts: Ints,
    categorical: Array,
    units: Units,
    limits: tuple[int, int],
    totals: Ints,
    feature: Ints,
    gain: Floats,
    left: Array,
) -> int:
    """Give each node its best split. The first wins a tie.

    That sets its `feature` and `gain`, marks the bins that go `left`, and puts its children's
    `totals` after the level's own. Categories and gaps that a node has none of go with the larger
    child. Returns how many children there are.

    `limits` are the least rows a side, and the fewest that a split may tell of. If that is above
    1, a category or gaps with fewer count as absent, and a threshold is midway between two rows.
    """
    least, fewest = limits
    line, keys, counts = np.empty(256, np.int64), np.empty(256), (1 << units[3]) - 1
    child = len(histograms)
    for node in range(len(histograms)):
        all_gradient, all_rest = totals[node]
        most = (all_rest & counts) - least
        if least > most:
            continue
        g, h = _terms(all_gradient, all_rest, units)
        own = g * g / h
        best, chosen = own * (1 + _LEAST_GAIN), (-1, 0, 0, 0)
        for place in range(len(categorical)):
            cells = histograms[node, starts[place] : starts[place + 1]]
            has_gaps = cells[-1, 1] & counts >= fewest
            ways = range(2, 3) if categorical[place] else range(1 + has_gaps)
            for way in ways:
                gradient = rest = 0
                size, passed_over = _line_up(cells, way, units, fewest, line, keys)
                for taken in range(size - 1):
                    gradient += cells[line[taken], 0]
                    rest += cells[line[taken], 1]
                    g, h = _terms(gradient, rest, units)
                    other_g, other_h = _terms(all_gradient - gradient, all_rest - rest, units)
                    score = (g * g * other_h + other_g * other_g * h) / (h * other_h)
                    # Way 0 has tried the gaps by themselves.
                    if score > best and (way != 1 or taken):  # noqa: SIM102 (the first is rare)
                        if least <= rest & counts <= most - passed_over:
                            best, chosen = score, (place, way, taken + 1, rest & counts)
        place, way, taken, rows = chosen
        if place < 0:
            continue
        cells = histograms[node, starts[place] : starts[place + 1]]
        size, gaps = _line_up(cells, way, units, fewest, line, keys)[0], len(cells) - 1
        is_larger = 2 * rows > all_rest & counts
        left[node] = False
        if way == 2:  # the smaller child is put on the left, so that the rest need no mention
            for cell in line[taken:size] if is_larger else line[:taken]:
                left[node, cell] = True
        else:
            cut = line[taken]
            if fewest > 1 and cut < gaps:
                cut = (line[taken - 1] + cut) // 2 + 1
            left[node, :cut] = True
            left[node, gaps] = way == 1 if cells[gaps, 1] & counts >= fewest else is_larger
        gradient = rest = 0
        for cell in range(len(cells)):
            gradient += cells[cell, 0] * left[node, cell]
            rest += cells[cell, 1] * left[node, cell]
        feature[node], gain[node] = place, (best - own) / 2
        totals[child, 0], totals[child, 1] = gradient, rest
        totals[child + 1, 0], totals[child + 1, 1] = all_gradient - gradient, all_rest - rest
        child += 2
    return child - len(histograms)
