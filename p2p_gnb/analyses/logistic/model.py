"""A fitted logistic model, and its coefficients as `table.csv` and as a table to read."""

import math
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.derived_terms import stored_expansion
from p2p_gnb.analyses.effects import INTERCEPT, Effect
from p2p_gnb.analyses.rounds import History
from p2p_gnb.batch import Floats
from p2p_gnb.config.schema import Schema
from p2p_gnb.evaluation.predictor import (
    NO_DERIVED_TERMS,
    Equivalent,
    Parameters,
    Predictor,
    ScoreSums,
    Sum,
    linear_sum,
)
from p2p_gnb.sections import MAX_TERMINAL_COLUMNS, Medium, Section, Table
from p2p_gnb.stats.expansion import Expansion
from p2p_gnb.stats.likelihood import Design, design_column_names
from p2p_gnb.stats.portable import indices_of_largest
from p2p_gnb.stats.small_counts import EMPTY_CATEGORY_NOTE
from p2p_gnb.util.text import quoted

_MAX_TERMS_SHOWN = 30


class LogisticModel(Predictor):
    """A fitted penalised logistic regression.

    `weights` is (classes, inputs). It applies to the design's standardised inputs, and its last
    column holds the intercepts. Of two classes, the first has weights of 0.

    The design's last features are the columns of the `expansion`. Such a column is missing if a
    feature in it is, and then takes its own mean, as any numeric feature does.
    """

    kind = "logistic"

    def __init__(
        self,
        design: Design,
        class_count: Floats,
        weights: Floats,
        history: History,
        expansion: Expansion,
    ) -> None:
        self.schema = expansion.unexpanded(design.schema)
        self.expansion = expansion
        self.design = design
        self.class_count = class_count
        self.class_prior = class_count / class_count.sum()
        self.weights = weights
        self.history = history

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        """Rebuild a model from its stored `parameters`. Raise ValueError if they are damaged."""
        n_classes = len(schema.class_names)
        expansion = stored_expansion(schema, stored)
        expanded = expansion.expanded(schema)
        mean = stored.numbers("mean", len(expanded.numeric))
        scale = stored.numbers("scale", len(expanded.numeric), least=1e-200)
        design = Design(expanded, mean, scale)
        class_count = stored.class_count(n_classes)
        n_rounds = int(stored.numbers("rounds", least=0))
        stopped_by = stored.text("stopped_by")
        is_noisy = stored.plain("losses") == []  # a noisy fit sums no losses
        losses = stored.numbers("losses", 0 if is_noisy else n_rounds).tolist()
        weights = stored.numbers("weights", n_classes, design.size)
        return cls(design, class_count, weights, History(n_rounds, losses, stopped_by), expansion)

    def parameters(self) -> dict[str, Any]:
        return {
            "class_count": self.class_count.tolist(),
            **self.expansion.plain(),
            "mean": self.design.mean.tolist(),
            "scale": self.design.scale.tolist(),
            "weights": self.weights.tolist(),
            "rounds": self.history.rounds,
            "stopped_by": self.history.stopped_by,
            "losses": self.history.losses,
        }

    def coefficients(self) -> tuple[Floats, Floats]:
        """Return the (classes, terms) coefficients in the features' units, and the intercepts."""
        numeric = self.design.starts[self.design.schema.numeric]
        coef = self.weights[:, :-1].copy()
        coef[:, numeric] /= self.design.scale
        # Unlike a matrix product, `fsum` gives the same bits on any CPU.
        shifts = [math.fsum(row) for row in (coef[:, numeric] * self.design.mean).tolist()]
        return coef, self.weights[:, -1] - shifts

    @property
    def terms(self) -> list[str]:
        return design_column_names(self.design.schema)

    def attributes(self) -> dict[str, Any]:
        first = 1 if len(self.weights) == 2 else 0  # of two classes, scikit-learn keeps the second
        coef, intercept = self.coefficients()
        return {
            "class_count_": self.class_count,
            "coef_": coef[first:],
            "intercept_": intercept[first:],
            "n_iter_": self.history.rounds,
        }

    def equivalent(self) -> Equivalent:
        fitted = self.attributes()
        intercept = fitted["intercept_"].copy()
        # An infinite intercept stops scikit-learn from predicting a class that had no rows.
        absent = np.flatnonzero(self.class_count == 0)
        if len(intercept) > 1:
            intercept[absent] = -np.inf
        elif len(absent):
            intercept[:] = -np.inf if absent[0] else np.inf
        attributes = {"coef_": fitted["coef_"], "intercept_": intercept}
        difference = NO_DERIVED_TERMS if self.expansion.derived else ""
        return Equivalent("sklearn.linear_model.LogisticRegression", attributes, difference)

    def training_moments(self) -> tuple[Floats, Floats]:
        # A constant column is stored with a scale of 1, but unlike a varying one it has no weight.
        features_only = slice(len(self.schema.numeric))
        scale = self.design.scale[features_only]
        weights = self.weights[:, self.design.starts[self.schema.numeric]]
        is_constant = (scale == 1) & (np.abs(weights) < 1e-12).all(axis=0)
        return self.design.mean[features_only], np.where(is_constant, 0.0, scale)

    def _expanded(self, values: Floats) -> Floats:
        """Return a batch's values with the derived columns, in which no unknown category counts."""
        if not self.expansion.derived:
            return values
        known = values.copy()
        for feature, code in self.unknown_categories():
            known[feature, values[feature] == code] = np.nan
        return np.concatenate([values[: self.expansion.n_features], self.expansion.derive(known)])

    def scores(self, values: Floats) -> Floats:
        scores = np.empty((len(self.weights), values.shape[1]))
        for rows, inputs in self.design.slices(self._expanded(values)):
            scores[:, rows] = self.weights @ inputs
        scores[self.class_count == 0] = -np.inf
        return scores

    def sums(self) -> ScoreSums:
        class_sums = [
            linear_sum(self.design, weights, self.expansion) if count else Sum(-math.inf)
            for weights, count in zip(self.weights, self.class_count, strict=True)
        ]
        return ScoreSums(class_sums)


def coefficients_csv(model: LogisticModel) -> bytes:
    """Return the coefficients as `table.csv`. With over two classes, a row is `class: term`."""
    coef, intercept = model.coefficients()
    seen = np.flatnonzero(model.class_count).tolist()
    if len(seen) == len(model.class_count) == 2:
        prefixes = {1: ""}
    else:
        prefixes = {label: f"{model.schema.class_names[label]}: " for label in seen}
    estimates = _for_event(model, np.column_stack([intercept, coef]))
    names = [INTERCEPT, *model.terms]
    return effects.csv_file(
        Effect(prefix + name, value)
        for label, prefix in prefixes.items()
        for name, value in zip(names, estimates[label].tolist(), strict=True)
    )


def _event_is_first(model: LogisticModel) -> bool:
    has_two = np.count_nonzero(model.class_count) == len(model.class_count) == 2
    return has_two and model.schema.event == 0


def _for_event(model: LogisticModel, values: Floats) -> Floats:
    """Return the weights `values` as the event's log-odds: negated if it is the first class."""
    sign = -1 if _event_is_first(model) else 1
    return sign * values + 0.0  # adding 0.0 turns -0.0 into 0.0


def coefficients_section(model: LogisticModel, is_guarded: bool) -> Section:
    """Tabulate the strongest terms."""
    schema, terms = model.schema, model.terms
    seen = np.flatnonzero(model.class_count)
    if len(seen) == 2:
        event = seen[0] if _event_is_first(model) else seen[1]
        lead = f"The change in the log-odds of {quoted(schema.class_names[event])}"
        classes = seen[1:]
        header = ["Term", "Coefficient"]
    else:
        lead = "The change in each class's score"
        classes = seen[indices_of_largest(model.class_count[seen], MAX_TERMINAL_COLUMNS)]
        header = ["Term", *(schema.class_names[label] for label in classes)]

    coef, intercept = (_for_event(model, values) for values in model.coefficients())
    shown = indices_of_largest(np.abs(model.weights[:, :-1]).max(axis=0), _MAX_TERMS_SHOWN)
    rows = [[INTERCEPT, *(f"{value:.4g}" for value in intercept[classes])]]
    for index in shown:
        rows.append([terms[index], *(f"{value:.4g}" for value in coef[classes, index])])
    numeric = set(model.design.starts[model.design.schema.numeric].tolist())
    if len(seen) == 2 and numeric:
        standardised = _for_event(model, model.weights[seen[1]])
        header.append("Per standard deviation")
        rows[0].append("")
        for row, index in zip(rows[1:], shown, strict=True):
            row.append(f"{standardised[index]:.4g}" if index in numeric else "")

    lead += " for one unit of a numeric feature, or for being in a category."
    if model.expansion.knots:
        lead += " A name with a prime (') is a further term of that feature's spline."
    if model.expansion.interactions:
        lead += " A name with a colon is the product of two terms."
    lead += " The penalty shrinks them towards zero, so do not report them as odds ratios: "
    lead += "`kind: regression` gives those."
    if len(shown) < len(terms):
        lead += f" These are the {len(shown)} strongest of {len(terms):,} terms."
    if len(seen) > MAX_TERMINAL_COLUMNS:
        lead += f" These are the {len(classes)} largest classes."
    if is_guarded and schema.categorical and not coef[:, shown].any(axis=0).all():
        lead += f" A term that no row has gets 0. {EMPTY_CATEGORY_NOTE}"
    return Section("coefficients", "Coefficients", lead, [Table(header, rows)], Medium.BOTH)
