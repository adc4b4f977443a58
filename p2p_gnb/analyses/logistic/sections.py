"""A logistic model's own sections: its training, and its coefficients by name."""

from collections.abc import Iterator

import numpy as np

from p2p_gnb.analyses.logistic.model import LogisticModel
from p2p_gnb.batch import Floats, Ints
from p2p_gnb.sections import MAX_TERMINAL_COLUMNS, Medium, Section, Table
from p2p_gnb.text import quoted

_MAX_TERMS = 30


def sections(model: LogisticModel) -> Iterator[Section]:
    yield model.history.section()
    if len(seen := np.flatnonzero(model.class_count)) > 1:
        yield _coefficients(model, seen)


def _coefficients(model: LogisticModel, seen: Ints) -> Section:
    schema, terms, (coef, intercept) = model.schema, model.design.terms, model.coefficients()
    names, strength = schema.class_names, np.abs(model.weights[:, :-1]).max(axis=0)
    shown = _largest(strength, _MAX_TERMS)
    if len(seen) == 2:
        lead = f"The change in the log-odds of {quoted(names[seen[1]])}"
        classes, header = seen[1:], ["Coefficient"]
    else:
        lead = "The change in each class's score"
        classes = seen[_largest(model.class_count[seen], MAX_TERMINAL_COLUMNS)]
        header = [names[label] for label in classes]
    rows = [["intercept", *(f"{value:.4g}" for value in intercept[classes])]]
    rows += [[terms[i], *(f"{value:.4g}" for value in coef[classes, i])] for i in shown]
    lead += " for one unit of a number, or for being in a category."
    if len(seen) == 2 and schema.numeric:
        numeric = {*model.design.starts[schema.numeric].tolist()}
        per_deviation = [f"{model.weights[seen[1], i]:.4g}" if i in numeric else "" for i in shown]
        rows = [[*row, cell] for row, cell in zip(rows, ["", *per_deviation], strict=True)]
        header.append("Per standard deviation")
    lead += " The penalty shrinks them towards zero, so do not report them as odds ratios."
    if len(shown) < len(terms):
        lead += f" These are the {len(shown)} strongest of {len(terms):,} terms."
    if len(seen) > MAX_TERMINAL_COLUMNS:
        lead += f" These are the {len(classes)} largest classes."
    table = Table(["Term", *header], rows)
    return Section("coefficients", "Coefficients", lead, [table], Medium.BOTH)


def _largest(values: Floats, most: int) -> Ints:
    """The places of the largest values, in their own order."""
    return np.sort(np.argsort(-values, kind="stable")[:most])
