"""A predictor's scores as sums of a few kinds of term, so that they can be worked out elsewhere.

A `feature` is a place among the schema's features. A gap adds nothing, except in a tree.
"""

from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.batch import Floats
from p2p_gnb.stats.linear.design import Design


class Line(NamedTuple):
    """slope * (x - centre)"""

    feature: int
    centre: float
    slope: float


class Parabola(NamedTuple):
    """height + curvature * (x - centre) ** 2"""

    feature: int
    centre: float
    curvature: float
    height: float


class Levels(NamedTuple):
    """One of the `values` for each category."""

    feature: int
    values: Sequence[float]


class Leaf(NamedTuple):
    value: float
    rows: float


class Split(NamedTuple):
    """A number below `at`, or a category among them, goes left."""

    feature: int
    at: float | Sequence[int]
    gaps_left: bool
    left: "Node"
    right: "Node"
    rows: float
    gain: float


Node = Leaf | Split
Term = Line | Parabola | Levels | Node


class Sum(NamedTuple):
    """The `constant` is minus infinity for a class that is never predicted."""

    constant: float
    terms: Sequence[Term] = ()


class Rate(NamedTuple):
    """The prediction is exp(min(sum, `most_log`)), times any `exposure`, or its `mean` at a gap."""

    most_log: float
    exposure: int | None = None
    mean: float = 1.0


class Sums(NamedTuple):
    """One for each row of `Predictor.scores`."""

    each: Sequence[Sum]
    rate: Rate | None = None


def linear(design: Design, weights: Floats) -> Sum:
    """There is a weight for each of the design's inputs."""
    schema, starts = design.schema, design.starts
    slopes = weights[starts[schema.numeric]] / design.scale
    levels = (Levels(i, weights[starts[i] : starts[i + 1]].tolist()) for i in schema.categorical)
    return Sum(weights[-1], [*map(Line, schema.numeric, design.mean, slopes), *levels])
