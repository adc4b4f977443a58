"""The loops over a site's rows: binning them, dividing them among nodes, and adding them up.

`order` lists the rows once for each output, and a node's rows are its span of that list. Indices
are unsigned, which spares Numba a test for negative ones in every step.
"""

import numpy as np

from p2p_gnb.analyses.trees.kernels import kernel
from p2p_gnb.batch import Array, Floats, Ints

_BINS, _ORDER, _SPANS = "uint8[:, ::1]", "uint32[::1]", "int64[:, ::1]"


@kernel("void(float64[:], float64[::1], uint8[:])")
def find_bins(values: Floats, edges: Floats, bins: Array) -> None:
    """Count the edges at or below each value. A gap is in the bin after the last."""
    padded = np.full(256, np.inf)
    padded[: len(edges)] = edges
    for row in range(len(values)):
        x, below = values[row], np.uint64(0)
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            below += np.uint64(step) * np.uint64(x >= padded[below + np.uint64(step - 1)])
        bins[row] = below if x == x else len(edges) + 1


@kernel(f"void({_BINS}, {_ORDER}, {_ORDER}, {_SPANS}, int64[::1], boolean[:, ::1], {_SPANS})")
def divide(
    bins: Array, order: Array, spare: Array, spans: Ints, feature: Ints, left: Array, children: Ints
) -> None:
    """Put first in each span the rows whose bins are marked `left`, and give both parts' spans.

    Each part keeps its order, so that memory is always read forwards.
    """
    for node in range(len(spans)):
        start, end = spans[node]
        rows, column, goes_left = order[start:end], bins[:, feature[node]], left[node]
        lefts = rights = np.uint64(0)
        for place in range(len(rows)):
            row = rows[lefts] = spare[rights] = rows[place]  # both, since a branch would be a guess
            is_left = np.uint64(goes_left[column[row]])
            lefts += is_left
            rights += np.uint64(1) - is_left
        middle = start + np.int64(lefts)
        moved = order[middle:end]
        for place in range(len(moved)):
            moved[place] = spare[place]
        children[2 * node, 0], children[2 * node, 1] = start, middle
        children[2 * node + 1, 0], children[2 * node + 1, 1] = middle, end


@kernel(f"void({_ORDER}, {_SPANS}, float64[::1], float32[:, ::1])")
def add_values(order: Array, spans: Ints, values: Floats, scores: Array) -> None:
    for node in range(len(spans)):
        start, end = spans[node]
        if start < end:
            rows, own, value = order[start:end], scores[start // scores.shape[1]], values[node]
            for place in range(len(rows)):
                own[rows[place]] += value


@kernel(
    f"void({_BINS}, int64[:, ::1], {_ORDER}, {_SPANS}, int64[::1], UniTuple(int64, 3), "
    "int64[:, :, ::1])"
)
def add_up(
    bins: Array,
    words: Ints,
    order: Array,
    spans: Ints,
    starts: Ints,
    bits: tuple[int, int, int],
    histograms: Ints,
) -> None:
    """Add each node's rows to (nodes, cells, 2) `histograms`. A feature's cells begin at its start.

    A cell has its gradient, and then its Hessian above its count. Words are added in blocks, and
    then moved to those wider fields.
    """
    block_bits, hessian_bits, count_bits = bits
    block, shift, features = (1 << block_bits) - 4, 2 * block_bits + hessian_bits, bins.shape[1]
    sums = np.zeros((features, 256 + 8), np.int64)  # the 8 keep features apart in the cache
    for node in range(len(spans)):
        start, end = spans[node]
        for first in range(start, end, block):
            rows, word = order[first : min(first + block, end)], words[start // len(bins)]
            for four in range(len(rows) // 4):  # so that the waits for their memory overlap
                a, b, c, d = (
                    rows[4 * four],
                    rows[4 * four + 1],
                    rows[4 * four + 2],
                    rows[4 * four + 3],
                )
                of_a, of_b, of_c, of_d = word[a], word[b], word[c], word[d]
                for feature in range(features):
                    sums[feature, bins[a, feature]] += of_a
                    sums[feature, bins[b, feature]] += of_b
                    sums[feature, bins[c, feature]] += of_c
                    sums[feature, bins[d, feature]] += of_d
            for row in rows[len(rows) // 4 * 4 :]:
                for feature in range(features):
                    sums[feature, bins[row, feature]] += word[row]
            for feature in range(features):
                cells, added = (
                    histograms[node, starts[feature] : starts[feature + 1]],
                    sums[feature],
                )
                for cell in range(len(cells)):
                    both, added[cell] = added[cell], 0
                    hessian = (both & ((1 << shift) - 1)) >> block_bits
                    cells[cell, 0] += both >> shift
                    cells[cell, 1] += (hessian << count_bits) + (both & ((1 << block_bits) - 1))
