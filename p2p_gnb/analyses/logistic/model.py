"""A fitted logistic regression, and its coefficients by name: as sections, and as `table.csv`."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.effects import INTERCEPT, Effect
from p2p_gnb.analyses.rounds import History
from p2p_gnb.batch import Floats, Ints
from p2p_gnb.evaluation.predictor import Equivalent, Parameters, Predictor
from p2p_gnb.evaluation.sums import Sum, Sums, linear
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import MAX_TERMINAL_COLUMNS, Medium, Section, Table
from p2p_gnb.stats.linear.design import Design, terms_of
from p2p_gnb.text import quoted

_MAX_TERMS = 30


class LogisticModel(Predictor):
    """`weights` is (classes, inputs of the design), with the intercepts last."""

    kind = "logistic"

    def __init__(
        self, design: Design, class_count: Floats, weights: Floats, history: History
    ) -> None:
        self.schema, self.design = design.schema, design
        self.weights, self.history = weights, history
        self.class_count, self.class_prior = class_count, class_count / class_count.sum()

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        read = stored.numbers
        classes, numeric = len(schema.class_names), len(schema.numeric)
        design = Design(schema, read("mean", numeric), read("scale", numeric, least=1e-200))
        class_count = stored.class_count(classes)
        rounds, stopped_by = int(read("rounds", least=0)), stored.text("stopped_by")
        is_noisy = stored.plain("losses") == []  # such a fit sums no losses
        losses = read("losses", 0 if is_noisy else rounds).tolist()
        weights = read("weights", classes, design.size)
        return cls(design, class_count, weights, History(rounds, losses, stopped_by))

    def parameters(self) -> dict[str, Any]:
        return {
            "class_count": self.class_count.tolist(),
            "mean": self.design.mean.tolist(),
            "scale": self.design.scale.tolist(),
            "weights": self.weights.tolist(),
            "rounds": self.history.rounds,
            "stopped_by": self.history.stopped_by,
            "losses": self.history.losses,
        }

    def coefficients(self) -> tuple[Floats, Floats]:
        """Return (classes, terms) in the features' own units, and the intercepts."""
        coef, numeric = self.weights[:, :-1].copy(), self.design.starts[self.schema.numeric]
        coef[:, numeric] /= self.design.scale
        shifts = [*map(math.fsum, (coef[:, numeric] * self.design.mean).tolist())]  # on any CPU
        return coef, self.weights[:, -1] - shifts

    @property
    def terms(self) -> list[str]:
        return terms_of(self.schema)

    def attributes(self) -> dict[str, Any]:
        first = int(len(self.weights) == 2)  # of two classes, scikit-learn keeps the second
        coef, intercept = self.coefficients()
        return {
            "class_count_": self.class_count,
            "coef_": coef[first:],
            "intercept_": intercept[first:],
            "n_iter_": self.history.rounds,
        }

    def equivalent(self) -> Equivalent:
        fitted, (absent,) = self.attributes(), np.nonzero(self.class_count == 0)
        intercept = fitted["intercept_"].copy()
        if len(intercept) > 1:
            intercept[absent] = -np.inf
        elif len(absent):
            intercept[:] = -np.inf if absent[0] else np.inf
        attributes = {"coef_": fitted["coef_"], "intercept_": intercept}
        return Equivalent("sklearn.linear_model.LogisticRegression", attributes)

    def training_moments(self) -> tuple[Floats, Floats]:
        # A constant column is stored with a scale of 1, but unlike a varying one has no weight.
        scale, weights = self.design.scale, self.weights[:, self.design.starts[self.schema.numeric]]
        constant = (scale == 1) & (np.abs(weights) < 1e-12).all(axis=0)
        return self.design.mean, np.where(constant, 0.0, scale)

    def scores(self, values: Floats) -> Floats:
        scores = np.empty((len(self.weights), values.shape[1]))
        for rows, inputs in self.design.slices(values):
            scores[:, rows] = self.weights @ inputs
        scores[self.class_count == 0] = -np.inf
        return scores

    def sums(self) -> Sums:
        pairs = zip(self.weights, self.class_count, strict=True)
        return Sums([linear(self.design, row) if seen else Sum(-math.inf) for row, seen in pairs])


def table(model: LogisticModel) -> bytes:
    """A penalised estimate has no error or ratio. Of many classes, each term is named with one."""
    (coef, intercept), names = model.coefficients(), [INTERCEPT, *model.terms]
    classes = {i: f"{name}: " for i, name in enumerate(model.schema.class_names)}
    if len(seen := np.flatnonzero(model.class_count)) == len(classes) == 2:
        classes = {1: ""}
    estimates = _sign(model, seen) * np.column_stack([intercept, coef]) + 0.0
    return effects.to_table(
        Effect(classes[label] + name, value)
        for label in sorted(classes.keys() & {*seen.tolist()})
        for name, value in zip(names, estimates[label].tolist(), strict=True)
    )


def _sign(model: LogisticModel, seen: Ints) -> int:
    """The weights are the second class's, which may be the reference."""
    return -1 if len(seen) == len(model.class_count) == 2 and not model.schema.event else 1


def sections(model: LogisticModel, distance: str = "") -> Iterator[Section]:
    yield model.history.section("stopped improving" if distance else "converged")
    if distance:
        lead = f"Averaging models ended {distance}."
        yield Section("optimality", "Distance from the optimum", lead, medium=Medium.BOTH)
    if len(seen := np.flatnonzero(model.class_count)) > 1:
        yield _coefficients(model, seen)


def _coefficients(model: LogisticModel, seen: Ints) -> Section:
    schema, terms, (coef, intercept) = model.schema, model.terms, model.coefficients()
    names, strength = schema.class_names, np.abs(model.weights[:, :-1]).max(axis=0)
    shown = _largest(strength, _MAX_TERMS)
    sign = _sign(model, seen)
    coef, intercept, weights = sign * coef + 0.0, sign * intercept + 0.0, sign * model.weights + 0.0
    if len(seen) == 2:
        lead = f"The change in the log-odds of {quoted(names[seen[int(sign > 0)]])}"
        classes, header = seen[1:], ["Coefficient"]
    else:
        lead = "The change in each class's score"
        classes = seen[_largest(model.class_count[seen], MAX_TERMINAL_COLUMNS)]
        header = [names[label] for label in classes]
    rows = [[INTERCEPT, *(f"{value:.4g}" for value in intercept[classes])]]
    rows += [[terms[i], *(f"{value:.4g}" for value in coef[classes, i])] for i in shown]
    lead += " for one unit of a number, or for being in a category."
    if len(seen) == 2 and schema.numeric:
        numeric = {*model.design.starts[schema.numeric].tolist()}
        per_deviation = [f"{weights[seen[1], i]:.4g}" if i in numeric else "" for i in shown]
        rows = [[*row, cell] for row, cell in zip(rows, ["", *per_deviation], strict=True)]
        header.append("Per standard deviation")
    lead += " The penalty shrinks them towards zero, so do not report them as odds ratios: "
    lead += "`kind: regression` gives those."
    if len(shown) < len(terms):
        lead += f" These are the {len(shown)} strongest of {len(terms):,} terms."
    if len(seen) > MAX_TERMINAL_COLUMNS:
        lead += f" These are the {len(classes)} largest classes."
    table = Table(["Term", *header], rows)
    return Section("coefficients", "Coefficients", lead, [table], Medium.BOTH)


def _largest(values: Floats, most: int) -> Ints:
    """The places of the largest values, in their own order."""
    return np.sort(np.argsort(-values, kind="stable")[:most])
