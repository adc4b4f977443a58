"""A logistic model's training, and its coefficients by name: as sections, and as `table.csv`."""

from collections.abc import Iterator

import numpy as np

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.effects import INTERCEPT, Effect
from p2p_gnb.analyses.logistic.model import LogisticModel
from p2p_gnb.analyses.logistic.optimality import Distance
from p2p_gnb.batch import Floats, Ints
from p2p_gnb.sections import MAX_TERMINAL_COLUMNS, Medium, Section, Table
from p2p_gnb.text import quoted

_MAX_TERMS = 30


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


def sections(model: LogisticModel, distance: Distance | None = None) -> Iterator[Section]:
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
