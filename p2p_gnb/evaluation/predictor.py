"""`Predictor`, the interface of every fitted model, and its form in `model.json`.

A model can also describe its scores as sums of a few kinds of term (`ScoreSums`), which `export`
translates to SQL or XGBoost. In a term, `feature` is an index into the schema's features. A missing
value adds nothing to the sum, except in a tree, where it follows `missing_left`, and in a
`Product` that has a value to fill it in with.
"""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.config.element import Element
from p2p_gnb.config.schema import Category, Column, Schema
from p2p_gnb.config.schema_section import plain_schema
from p2p_gnb.json_text import to_json
from p2p_gnb.stats.expansion import Expansion, Factor
from p2p_gnb.stats.likelihood import Design, design_column_names
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.util.sodium import sha256
from p2p_gnb.util.text import counted, listed, quoted

# Members sign the bytes of `model.json`, so only a new protocol version can raise its format.
FORMAT = 3
MODEL = "model.json"
METRICS = "metrics.json"

NO_DERIVED_TERMS = "would not work out this model's splines or interactions"  # see `Equivalent`


class LinearTerm(NamedTuple):
    """A part of a model's score: slope * (x - centre), where x is a numeric feature."""

    feature: int
    centre: float
    slope: float


class Parabola(NamedTuple):
    """A part of a model's score: height + curvature * (x - centre) ** 2, for a numeric x."""

    feature: int
    centre: float
    curvature: float
    height: float


class Levels(NamedTuple):
    """A part of a model's score: values[c], where c is the index of a row's category."""

    feature: int
    values: Sequence[float]


class Product(NamedTuple):
    """A part of a model's score: slope * (x - centre), where x is the product of some `factors`.

    That is a term of a spline or an interaction. A category that the model does not know counts as
    missing in it, and `ScoreSums.fills` may stand in for a missing value.
    """

    factors: Sequence[Factor]
    centre: float
    slope: float


class Leaf(NamedTuple):
    """A tree's leaf: the value that it adds to the score, and its number of training rows."""

    value: float
    rows: float


class Split(NamedTuple):
    """A tree's inner node.

    For a numeric feature, a value below `at` goes left. For a categorical one, `at` lists the
    indices of the categories that go left.
    """

    feature: int
    at: float | Sequence[int]
    missing_left: bool
    left: "Node"
    right: "Node"
    rows: float
    gain: float


Node = Leaf | Split
Term = LinearTerm | Parabola | Levels | Product | Node


class Sum(NamedTuple):
    """A formula for a score: a constant (-inf for a class never predicted) plus terms."""

    constant: float
    terms: Sequence[Term] = ()


class Rate(NamedTuple):
    """How a count model turns its score into a prediction: exp(min(score, most_log)) * exposure.

    `exposure` is the index of the exposure feature, if any. `mean` stands in for a missing
    exposure.
    """

    most_log: float
    exposure: int | None = None
    mean: float = 1.0


class ScoreSums(NamedTuple):
    """A model's formulas, for export: a `Sum` for each class, or just one without classes."""

    each: Sequence[Sum]
    rate: Rate | None = None
    fills: Sequence[float] = ()  # by feature: what stands in for a missing value in a `Product`


def fills_of(schema: Schema, expanded: Callable[[Floats], Floats]) -> list[float]:
    """Return what a model's `expanded` puts in place of each feature, if that is missing."""
    n_features = len(schema.features)
    empty_row = np.full((n_features, 1), np.nan)
    return [float(value) for value in expanded(empty_row)[:n_features, 0]]


def linear_sum(design: Design, weights: Floats, expansion: Expansion) -> Sum:
    """Return a linear model's score as a `Sum`, given a weight for each design column.

    The design's last features are the columns of the `expansion`.
    """
    schema, starts = design.schema, design.starts
    slopes = weights[starts[schema.numeric]] / design.scale
    levels = (Levels(i, weights[starts[i] : starts[i + 1]].tolist()) for i in schema.categorical)
    terms: list[Term] = []
    for feature, centre, slope in zip(schema.numeric, design.mean, slopes, strict=True):
        if expansion.derived and feature >= expansion.n_features:
            column = expansion.derived[feature - expansion.n_features]
            terms.append(Product(column.factors, centre, slope))
        else:
            terms.append(LinearTerm(feature, centre, slope))
    return Sum(weights[-1], [*terms, *levels])


class Equivalent(NamedTuple):
    """The scikit-learn estimator that matches a model: its import path and fitted attributes.

    A `coef_` has a column for each numeric feature and each category. If the estimator would
    predict differently, `unlike` says how, completing the error "a PoissonRegressor ...".
    """

    path: str
    attributes: dict[str, Any]
    unlike: str = ""


class Predictor(ABC):
    """A fitted model, which can score rows and be written to `model.json`.

    Wherever a method takes `values`, they have shape (columns, rows), as in a `Batch`.
    """

    kind: str
    schema: Schema
    class_prior: Floats
    threshold: float | None = None  # the probability from which the event is predicted
    emptied: tuple[str, ...] = ()  # the categories that `min_count` left out, as `column=name`

    @abstractmethod
    def scores(self, values: Floats) -> Floats:
        """Return log-probabilities, up to a constant for each row, with shape (classes, rows).

        A model that does not predict classes returns its predictions instead, with shape (1, rows).
        """

    def ranking(self, values: Floats) -> Floats:
        """Return numbers that order the rows exactly as their predictions do, ties included."""
        return np.asarray(self.scores(values)[0])

    @abstractmethod
    def sums(self) -> ScoreSums:
        """Return the formulas that `scores` computes, for `export` to translate."""

    @abstractmethod
    def parameters(self) -> dict[str, Any]:
        """Return the fitted parameters as plain JSON data, for the model file."""

    @abstractmethod
    def attributes(self) -> dict[str, Any]:
        """Return the fitted attributes, under scikit-learn's names."""

    @abstractmethod
    def training_moments(self) -> tuple[Floats, Floats]:
        """Return the training rows' mean and standard deviation of each numeric feature."""

    @property
    def terms(self) -> list[str]:
        """A name for each column of `coef_` or, in a model without one, for each feature."""
        return [feature.name for feature in self.schema.features]

    def lacks(self, values: Floats) -> Array:
        """Return a mask of the rows that miss a value which the fit required.

        Such rows still get predictions, but are left out of the metrics.
        """
        needs = self.schema.label.needs if self.schema.label else ()
        columns = [i for i, feature in enumerate(self.schema.features) if feature.name in needs]
        return np.asarray(np.isnan(values[columns]).any(axis=0))

    def has_seen(self, feature: Column, category: Category) -> bool:
        """Return whether the model was trained on any row with this category of its schema."""
        return f"{feature.name}={category.name}" not in self.emptied

    def unknown_categories(self) -> dict[tuple[int, int], str]:
        """Name each category that `min_count` left out, by its feature's index and its own."""
        unknown: dict[tuple[int, int], str] = {}
        if not self.emptied:
            return unknown
        for index in self.schema.categorical:
            feature = self.schema.features[index]
            for code, name in enumerate(feature.category_names):
                term = f"{feature.name}={name}"
                if term in self.emptied:
                    unknown[index, code] = term
        return unknown

    def unknown_in(self, values: Floats) -> Counter[str]:
        """Count the rows in each category that `min_count` left out, omitting counts of 0."""
        counts: Counter[str] = Counter()
        for (index, code), term in self.unknown_categories().items():
            if rows := int(np.count_nonzero(values[index] == code)):
                counts[term] = rows
        return counts

    def without_categories(self, emptied: Collection[str]) -> Self:
        """Return a copy that records these `column=name` categories as left out of the training.

        Such a category is scored as a missing value. Names that are not in the schema are ignored.
        """
        model = copy.copy(self)
        model.emptied = tuple(term for term in design_column_names(self.schema) if term in emptied)
        return model

    def equivalent(self) -> Equivalent | None:
        """Return the scikit-learn estimator that corresponds to this model, if there is one."""
        return None

    def with_threshold(self, threshold: float | None) -> Self:
        """Return a copy that predicts the event from this probability up. It is not validated."""
        model = copy.copy(self)
        model.threshold = threshold
        return model

    def with_reference(self, reference: str) -> Self:
        """Return a copy in which this class is the reference, so the other class is the event."""
        model = copy.copy(self)
        if label := self.schema.label:
            model.schema = self.schema._replace(label=label._replace(reference=reference))
        return model

    def decide(self, scores: Floats) -> Ints:
        """Return the index of the predicted class for each row."""
        if self.threshold is None:
            return np.asarray(scores.argmax(axis=0))
        event = self.schema.event
        # Compare the probabilities as `predict` shows them, so that rounding cannot set them apart.
        reached = np.exp(log_probabilities(scores))[event] >= self.threshold
        return np.where(reached, event, 1 - event)


def missing_warning(rows: int) -> str:
    """Return the warning that this many rows were predicted with missing values filled in."""
    return (
        f"this model was fitted on complete rows, but found a missing value in "
        f"{counted(rows, 'row')}. It filled in the mean of a numeric column or formula, or the "
        "reference category. A category that no training row had counts as missing. Scores and "
        "metrics leave such rows out"
    )


def unknown_warning(rows: Counter[str]) -> str:
    """Return the warning that rows have categories which `min_count` left out of the training."""
    names = listed([f"{quoted(term)} ({counted(n, 'row')})" for term, n in rows.items()])
    return (
        f"the model does not know {names}: too few people had that category, so min_count left "
        "them out of the training, and it is treated as a missing value"
    )


def read_threshold(element: Element | None, schema: Schema) -> float | None:
    """Return the `threshold` that a user gave, if any, after checking that it suits the outcome."""
    if element is None:
        return None
    if not schema.predicts_classes:
        problem = "a threshold needs two classes, and this outcome is a number"
        raise element.error(problem, "leave out the threshold")
    classes = len(schema.class_names)
    if classes != 2:
        problem = f"a threshold needs two classes, and there are {classes}"
        raise element.error(problem, "leave it out: the likeliest class is then predicted")
    threshold = element.number()
    if not 0 < threshold < 1:
        problem = f"threshold must be above 0 and below 1, not {element.text()}"
        raise element.error(problem, "give it as a probability, such as 0.2")
    return threshold


def dump(model: Predictor) -> bytes:
    """Return the bytes of the model's `model.json`."""
    return _serialise(model, FORMAT)


def digest(model: Predictor) -> str:
    """Return the SHA-256 that identifies this model in the signed settings of a validation.

    Stored results hold this digest, and `verify --config` computes it again, so it must not change
    when `FORMAT` does. It therefore covers the model's file with the format number, 1 or 2, that
    release 2.0.0 would have put in it.
    """
    schema = plain_schema(model.schema)
    columns = [c for c in (schema["label"], *schema["features"]) if isinstance(c, dict)]
    is_format_2 = (
        model.threshold is not None
        or not model.schema.predicts_classes
        or any("reference" in column or "formula" in column for column in columns)
    )
    return sha256(_serialise(model, 2 if is_format_2 else 1))


def _serialise(model: Predictor, format_number: int) -> bytes:
    content: dict[str, Any] = {
        "format": format_number,
        "classes": model.schema.classes,
        "schema": plain_schema(model.schema),
        "kind": model.kind,
    }
    if model.threshold is not None:
        content["threshold"] = model.threshold
    if model.emptied:
        content["left_out_categories"] = list(model.emptied)
    return to_json(content | model.parameters())


class Parameters:
    """The entries of a model file, each checked as it is read. A bad one raises ValueError."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content

    def text(self, name: str) -> str:
        text = self._content.get(name)
        if not isinstance(text, str):
            raise ValueError(f"{name} is missing")
        return text

    def plain(self, name: str) -> Any:
        """Return an entry without checking it, or None if it is absent."""
        return self._content.get(name)

    def class_count(self, classes: int) -> Floats:
        count = self.numbers("class_count", classes, least=0)
        if not count.any():
            raise ValueError("class_count is all zero")
        return count

    def named_numbers(self, name: str) -> dict[str, float]:
        entries = self._content.get(name)
        if not isinstance(entries, dict):
            raise ValueError(f"{name} is missing")
        return {key: float(Parameters(entries).numbers(key)) for key in entries}

    def numbers(
        self, name: str, *shape: int, least: float = -np.inf, item: int | None = None
    ) -> Floats:
        """Return an entry as finite floats of this shape, none below `least`.

        If `item` is given, the entry is a list of arrays, and that one is returned.
        """
        try:
            array = np.array(self._content[name] if item is None else self._content[name][item])
        except (LookupError, TypeError):
            raise ValueError(f"{name} is missing") from None
        except ValueError:
            raise ValueError(f"{name} has rows of unequal length") from None
        if array.dtype.kind not in "if" or array.shape != shape:
            expected = f"{' by '.join(map(str, shape))} numbers" if shape else "a number"
            raise ValueError(f"{name} is not {expected}")
        if not (np.isfinite(array) & (array >= least)).all():
            raise ValueError(f"{name} holds a number out of range")
        return array.astype(float)
