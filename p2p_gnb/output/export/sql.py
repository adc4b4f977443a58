"""Exporting a model as one SQL query that gives the same columns as `p2p-gnb predict`."""

import math
from collections.abc import Sequence

from p2p_gnb.analyses import outcomes
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.predictor import (
    Leaf,
    Levels,
    LinearTerm,
    Node,
    Parabola,
    Predictor,
    Product,
    Rate,
    Split,
    Sum,
    Term,
)
from p2p_gnb.output.export.formulas import SqlFeatures, exp, product
from p2p_gnb.output.export.query import TOO_LARGE, SqlQuery, among, case, number, real, text
from p2p_gnb.stats.expansion import Factor
from p2p_gnb.stats.portable import float32_threshold

MAX_TERMS = 250_000  # a tree has one for each leaf

_NEGLIGIBLE = 1e-100  # PostgreSQL stops at a product too small to hold
_NEGLIGIBLE_SHARE = 1e-30  # of the distance between a spline's outer knots, which is then cubed


def select(model: Predictor, table: str, keep: Sequence[str] = ()) -> str:
    """Return a query that predicts for each row of `table`, and copies the columns in `keep`.

    The predictions are NULL for any row that SQL might read differently from `p2p-gnb predict`.
    """
    sums = model.sums()
    size = sum(_size(term) for score in sums.each for term in score.terms)
    if size > MAX_TERMS:
        problem = f"this model has {size:,} terms or leaves, and the limit for SQL is {MAX_TERMS:,}"
        raise InputError(problem, TOO_LARGE)
    query = SqlQuery(table)
    kept = [(name, query.column(name)) for name in keep]
    scorer = _Scorer(query, model, sums.fills)
    scores = {i: scorer.total(s) for i, s in enumerate(sums.each) if s.constant > -math.inf}
    if model.schema.predicts_classes:
        results = _class_columns(query, model, scores)
    elif sums.rate:
        results = [scorer.count(scores[0], sums.rate)]
    else:
        results = [scores[0]]
    if refusals := scorer.refusals():
        refused = query.let(case([(condition, "1") for condition in refusals]))
        results = [case([(f"{refused} IS NULL", result)]) for result in results]
    header = outcomes.type_of(model.schema).header(model.schema)
    return query.select([*kept, *zip(header, results, strict=True)])


def _size(term: Term) -> int:
    return _size(term.left) + _size(term.right) if isinstance(term, Split) else 1


def _class_columns(query: SqlQuery, model: Predictor, scores: dict[int, str]) -> list[str]:
    """Return SQL for the predicted class, and then for each class's probability.

    `scores` maps the index of each class that can be predicted to the SQL for its score.
    """
    top = query.extreme(list(scores.values()), ">=")
    shifted = {i: f"({score} - {top})" for i, score in scores.items()}
    log_total = query.let(f"ln({query.total(list(map(exp, shifted.values())))})")
    names = [text(name) if isinstance(name, str) else str(name) for name in model.schema.classes]
    shares = [
        exp(f"{shifted[i]} - {log_total}") if i in scores else real("0") for i in range(len(names))
    ]
    if model.threshold is None:
        return [case([(score, names[i]) for i, score in scores.items()], of=top), *shares]
    event = model.schema.event
    reached = f"{shares[event]} >= {number(model.threshold)}"
    return [case([(reached, names[event])], names[1 - event]), *shares]


class _Scorer:
    """Writes SQL for a model's scores, each of which is a sum of terms or trees."""

    def __init__(self, query: SqlQuery, model: Predictor, fills: Sequence[float]) -> None:
        self._query = query
        self._fills = fills
        self._unknown = model.unknown_categories()
        self._schema = model.schema
        self._features = SqlFeatures(query, model.schema)
        self._variables: dict[int, str] = {}  # by the feature's index

    def total(self, score: Sum) -> str:
        return self._query.total([real(number(score.constant)), *map(self._term, score.terms)])

    def count(self, score: str, rate: Rate) -> str:
        """Return SQL for an expected count: e to the score, times any exposure."""
        count = exp(self._query.extreme([score, number(rate.most_log)], "<="))
        if rate.exposure is None:
            return count
        exposure = f"coalesce({self._value(rate.exposure)}, {number(rate.mean)})"
        return product(self._query.let(count), exposure)

    def refusals(self) -> list[str]:
        """Return the SQL conditions under which a row gets no prediction. Call this last."""
        indices = {feature.name: index for index, feature in enumerate(self._schema.features)}
        floors = [
            f"{self._value(indices[name])} {'<=' if strict else '<'} 0"
            for name, _, strict in self._schema.floors
            if name in indices
        ]
        return [*self._features.cells.refusals, *floors]

    def _term(self, term: Term) -> str:
        """Return SQL for one term. Except in a tree, a missing value makes the term 0."""
        match term:
            case LinearTerm(feature, centre, slope):
                value = f"{number(slope)} * ({self._factor(feature)} - {number(centre)})"
            case Parabola(feature, centre, curvature, height):
                offset = f"({self._factor(feature)} - {number(centre)})"
                value = f"{number(height)} + {number(curvature)} * {offset} * {offset}"
            case Product(factors, centre, slope):
                column = " * ".join(map(self._part_of_product, factors))
                value = f"{number(slope)} * ({column} - {number(centre)})"
            case Levels(feature, values):
                arms = [(str(i), number(value)) for i, value in enumerate(values)]
                return case(arms, real("0"), of=self._value(feature))
            case _:
                return self._tree(term, typed=True)
        return f"coalesce({value}, 0)"

    def _value(self, feature: int) -> str:
        if feature not in self._variables:
            self._variables[feature] = self._features.value(self._schema.features[feature])
        return self._variables[feature]

    def _factor(self, feature: int) -> str:
        """Return SQL for a feature's value, or 0 if so tiny that a product could underflow."""
        return self._unless_tiny(self._value(feature))

    def _unless_tiny(self, value: str) -> str:
        return self._query.let(case([(f"abs({value}) < {_NEGLIGIBLE}", "0.0")], value))

    def _part_of_product(self, factor: Factor) -> str:
        """Return SQL for `Factor.of`, once any missing value has been filled in."""
        value = self._value(factor.feature)
        for feature, code in self._unknown:
            if feature == factor.feature:
                value = f"nullif({value}, {code})"
        if self._fills:
            value = f"coalesce({value}, {number(self._fills[factor.feature])})"
        value = self._query.let(value)
        if factor.category is not None:
            arms = [(f"{value} = {factor.category}", "1"), (f"{value} IS NOT NULL", "0")]
            return self._query.let(real(case(arms)))
        value = self._unless_tiny(value)
        return self._unless_tiny(self._spline(value, factor)) if factor.knots else value

    def _spline(self, x: str, factor: Factor) -> str:
        """Return SQL for one part of a spline of `x`, which is NULL if `x` is."""
        start, penultimate, last = factor.knots[factor.rises_at], *factor.knots[-2:]
        width = last - factor.knots[0]
        inside = self._query.let(case([(f"{x} > {number(last)}", number(last))], x))

        def cube_beyond(knot: float) -> str:
            share = f"({inside} - {number(knot)}) / {number(width)}"
            beyond = self._query.let(case([(f"{share} < {_NEGLIGIBLE_SHARE}", "0.0")], share))
            return f"{beyond} * {beyond} * {beyond}"

        ratio = number((last - start) / (last - penultimate))
        curve = f"{number(width)} * ({cube_beyond(start)} - {ratio} * {cube_beyond(penultimate)})"
        final_slope = number(3 * (last - start) * (penultimate - start) / width**2)
        return self._query.let(f"{curve} + {final_slope} * ({x} - {inside})")

    def _tree(self, node: Node, typed: bool = False) -> str:
        """Return a tree as nested CASE expressions.

        NULL meets no condition, so the branch that missing values take is always the ELSE. If
        `typed`, one leaf is cast to a double, which gives the whole expression that type.
        """
        arms = []
        while not isinstance(node, Leaf):
            other, rest = (node.right, node.left) if node.missing_left else (node.left, node.right)
            arms.append((self._branch_condition(node), self._tree(other)))
            node = rest
        return case(arms, real(number(node.value)) if typed else number(node.value))

    def _branch_condition(self, split: Split) -> str:
        """Return the SQL condition for the branch of a split that missing values do not take."""
        value = self._value(split.feature)
        if isinstance(split.at, Sequence):
            goes_left = among(value, map(str, split.at))
            return f"NOT {goes_left}" if split.missing_left else goes_left
        column = self._schema.features[split.feature]
        # A threshold that training has moved to suit 32 bits is not a decimal that a cell holds.
        if not column.formula and float32_threshold(split.at) != split.at:
            self._features.cells.refuse_misread(column, [split.at])
        return f"{value} {'>=' if split.missing_left else '<'} {number(split.at)}"
