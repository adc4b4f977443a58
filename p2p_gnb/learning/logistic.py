"""Logistic regression: the model, and a site's part of its loss, gradient and Hessian."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.learning.model import Parameters, log_probabilities
from p2p_gnb.learning.moments import Summary
from p2p_gnb.schema import Batch, Floats, Ints, Schema

_BLOCK_CELLS = 1 << 19


class Design(NamedTuple):
    """Raw rows as inputs: a standardised number, or a column for each category, in schema order.

    A missing number takes the pooled mean, and a missing category sets none of its columns.
    """

    schema: Schema
    mean: Floats
    scale: Floats

    @classmethod
    def of(cls, schema: Schema, summary: Summary) -> "Design":
        variance = summary.overall_variance
        return cls(schema, summary.overall_mean, np.where(variance > 0, np.sqrt(variance), 1.0))

    @property
    def starts(self) -> Ints:
        """Each feature's first input. The last input, after these, is the constant 1."""
        return np.cumsum([0, *(len(f.categories) or 1 for f in self.schema.features)])

    def blocks(self, values: Floats) -> Iterator[tuple[slice, Floats]]:
        """Yield (inputs, rows) a few rows at a time, since categories can make it very wide."""
        starts, numeric, categorical = self.starts, self.schema.numeric, self.schema.categorical
        step = max(16, _BLOCK_CELLS // starts[-1])
        for first in range(0, values.shape[1], step):
            rows = slice(first, first + step)
            x = values[:, rows]
            inputs = np.zeros((starts[-1] + 1, x.shape[1]))
            numbers = (x[numeric] - self.mean[:, None]) / self.scale[:, None]
            inputs[starts[numeric]], inputs[-1] = np.where(np.isnan(numbers), 0, numbers), 1
            for feature in categorical:
                known = np.flatnonzero(~np.isnan(x[feature]))
                inputs[starts[feature] + x[feature, known].astype(np.intp), known] = 1
            yield rows, inputs


class Objective(NamedTuple):
    """scikit-learn's, divided by C and by the rows: mean loss + |w|^2 / (2 C rows).

    Parameters are flat: (inputs,) for each free class. Only classes that have rows are `seen`,
    and of two the first is fixed at zero, as in binary logistic regression.
    """

    design: Design
    seen: Ints
    rows: float
    C: float

    @property
    def free(self) -> Ints:
        return self.seen[1:] if len(self.seen) <= 2 else self.seen

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.free), int(self.design.starts[-1]) + 1

    @property
    def stiffness(self) -> Floats:
        """The penalty's curvature at each parameter. Intercepts are free."""
        each = np.full(self.shape, 1 / (self.C * self.rows))
        each[:, -1] = 0
        return each.ravel()

    def share(self, parameters: Floats, with_hessian: bool, batch: Batch) -> Floats:
        """Return these rows' part of the mean loss, its gradient and its Hessian's upper half."""
        weights, size = parameters.reshape(self.shape), len(parameters)
        fixed = len(self.seen) - len(self.free)
        loss, gradient = 0.0, np.zeros(self.shape)
        hessian = np.zeros((*self.shape, *self.shape)) if with_hessian else None
        for rows, x in self.design.blocks(batch.values):
            is_true = self.seen[:, None] == batch.labels[rows]
            log_p = log_probabilities(np.vstack([np.zeros((fixed, x.shape[1])), weights @ x]))
            p = np.exp(log_p[fixed:])
            loss -= log_p[is_true].sum()
            gradient += (p - is_true[fixed:]) @ x.T
            for j, k in zip(*np.triu_indices(len(p) * with_hessian), strict=True):
                assert hessian is not None
                hessian[j, :, k] += (x * (p[j] * ((j == k) - p[k]))) @ x.T
        upper = (
            np.empty(0) if hessian is None else hessian.reshape(size, size)[np.triu_indices(size)]
        )
        return np.asarray(np.concatenate([[loss], gradient.ravel(), upper]) / self.rows)


class History(NamedTuple):
    """The objective at each round, and the setting that ended them."""

    losses: list[float]
    stopped_by: str


class Logistic:
    """`weights` is (classes, inputs of the design), with the intercepts last."""

    kind, title = "logistic", "Logistic regression"

    def __init__(
        self, design: Design, class_count: Floats, weights: Floats, history: History
    ) -> None:
        self.schema, self.design, self.weights, self.history = (
            design.schema,
            design,
            weights,
            history,
        )
        self.class_count, self.class_prior = class_count, class_count / class_count.sum()

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        read = stored.numbers
        classes, numeric = len(schema.label.categories), len(schema.numeric)
        design = Design(schema, read("mean", numeric), read("scale", numeric, least=1e-200))
        if not (class_count := read("class_count", classes, least=0)).any():
            raise ValueError("class_count is all zero")
        losses = read("losses", int(read("rounds", least=0))).tolist()
        weights = read("weights", classes, design.starts[-1] + 1)
        return cls(design, class_count, weights, History(losses, stored.text("stopped_by")))

    def parameters(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "class_count": self.class_count.tolist(),
            "mean": self.design.mean.tolist(),
            "scale": self.design.scale.tolist(),
            "weights": self.weights.tolist(),
            "rounds": len(self.history.losses),
            "stopped_by": self.history.stopped_by,
            "losses": self.history.losses,
        }

    def attributes(self) -> dict[str, Any]:
        weights = self.weights[1:] if len(self.weights) == 2 else self.weights
        coef, numeric = weights[:, :-1].copy(), self.design.starts[self.schema.numeric]
        coef[:, numeric] /= self.design.scale
        return {
            "class_count_": self.class_count,
            "coef_": coef,
            "intercept_": weights[:, -1] - coef[:, numeric] @ self.design.mean,
            "n_iter_": len(self.history.losses),
        }

    def scores(self, values: Floats) -> Floats:
        scores = np.empty((len(self.weights), values.shape[1]))
        for rows, inputs in self.design.blocks(values):
            scores[:, rows] = self.weights @ inputs
        scores[self.class_count == 0] = -np.inf
        return scores
