"""`walking.walk`, compiled: a run scores its test rows several times."""

import numpy as np

from p2p_gnb.analyses.trees.kernels import kernel
from p2p_gnb.analyses.trees.walking import Nodes
from p2p_gnb.batch import Array, Floats, Ints

_ROWS = 128  # go down a tree together, so that none waits for its own last step
_NONE = -(2**40)  # a start or a category's index, where there is none
_INTS, _PLACES, _FLOATS, _MARKS = "int64[::1]", "uint32[::1]", "float64[::1]", "boolean[::1]"


def walk(nodes: Nodes, values: Floats, scores: Floats) -> None:
    column = (2 * nodes.feature + nodes.gaps_go_right).astype(np.uint32)
    start, goes_right = np.where(nodes.start, nodes.start, _NONE), nodes.goes_right.copy()
    goes_right[0] = False  # where any negative index is taken to
    rules = column, nodes.threshold, start, goes_right, nodes.left.astype(np.uint32)
    _walk(
        np.require(values, float, "W"),
        scores,
        nodes.roots,
        nodes.outputs,
        nodes.depths,
        nodes.value,
        *rules,
    )


@kernel(
    f"void(float64[:, :], float64[:, ::1], {_INTS}, {_INTS}, {_INTS}, {_FLOATS}, {_PLACES}, "
    f"{_FLOATS}, {_INTS}, {_MARKS}, {_PLACES})"
)
def _walk(
    values: Floats,
    scores: Floats,
    roots: Ints,
    outputs: Ints,
    depths: Ints,
    value: Floats,
    column: Array,
    threshold: Floats,
    start: Ints,
    goes_right: Array,
    left: Array,
) -> None:
    """Each feature has two columns, in which a missing value is the lowest and the highest."""
    some, at = np.empty((2 * len(values), _ROWS)), np.empty(_ROWS, np.uint32)
    codes, has_categories = np.empty(some.shape, np.int64), len(goes_right) > 1
    for first in range(0, values.shape[1], _ROWS):
        rows = min(_ROWS, values.shape[1] - first)
        for place in range(len(values)):
            for row in range(rows):
                x = values[place, first + row]
                some[2 * place, row] = x if x == x else -np.inf
                some[2 * place + 1, row] = x if x == x else np.inf
                if has_categories:
                    code = int(x) if 0 <= x < len(goes_right) else _NONE
                    codes[2 * place, row] = codes[2 * place + 1, row] = code
        for tree in range(len(roots)):
            at[:] = roots[tree]
            for _ in range(depths[tree]):
                for row in range(rows):
                    node = at[row]
                    right = some[column[node], row] >= threshold[node]
                    if has_categories:  # at any node, since a branch would be a guess
                        named = start[node] + codes[column[node], row]
                        right |= goes_right[np.uint64(max(named, 0))]
                    at[row] = left[node] + right
            added = scores[outputs[tree], first:]
            for row in range(rows):
                added[row] += value[at[row]]
