"""`walking.walk`, compiled: a run scores its test rows several times."""

import numpy as np

from p2p_gnb.analyses.trees.kernels import kernel
from p2p_gnb.analyses.trees.walking import Nodes
from p2p_gnb.batch import Array, Floats, Ints

_ROWS = 128  # go down a tree together, so that none waits for its own last step
_INTS, _FLOATS, _MARKS = "int64[::1]", "float64[::1]", "boolean[::1]"


def walk(nodes: Nodes, values: Floats, scores: Floats) -> None:
    _walk(np.require(values, float, "W"), scores, *nodes)


@kernel(
    f"void(float64[:, :], float64[:, ::1], {_INTS}, {_INTS}, int64, {_INTS}, {_FLOATS}, {_INTS}, "
    f"{_MARKS}, {_MARKS}, {_INTS}, {_FLOATS})"
)
def _walk(
    values: Floats,
    scores: Floats,
    roots: Ints,
    outputs: Ints,
    depth: int,
    feature: Ints,
    threshold: Floats,
    start: Ints,
    goes_right: Array,
    gaps_go_right: Array,
    left: Ints,
    value: Floats,
) -> None:
    some, at = np.empty((len(values), _ROWS)), np.empty(_ROWS, np.uint64)
    for first in range(0, values.shape[1], _ROWS):
        rows = min(_ROWS, values.shape[1] - first)
        for place in range(len(values)):
            for row in range(rows):
                some[place, row] = values[place, first + row]
        for tree in range(len(roots)):
            at[:] = roots[tree]
            for _ in range(depth):
                for row in range(rows):
                    node = at[row]
                    x = some[np.uint64(feature[node]), row]
                    right = x >= threshold[node]
                    if x != x:
                        right = gaps_go_right[node]
                    elif start[node]:
                        right = goes_right[np.uint64(start[node] + int(x))]
                    at[row] = left[node] + right
            added = scores[outputs[tree], first:]
            for row in range(rows):
                added[row] += value[at[row]]
