"""The further columns that splines and interactions add to a linear model's features.

A spline is a natural cubic one, in Harrell's truncated-power form. With K knots it adds K - 2
columns, named `age'`, `age''` and so on, which are 0 up to the first knot and in the feature's own
unit. An interaction adds the product of each term of one feature with each term of the other.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Floats
from p2p_gnb.config.schema import Column, Schema


class Factor(NamedTuple):
    """One term of the feature at index `feature`: its value, a category, or a part of a spline.

    A part of a spline has all the `knots`, and starts to rise at the one with index `rises_at`.
    """

    name: str
    feature: int
    category: int | None = None
    knots: tuple[float, ...] = ()
    rises_at: int = 0

    def of(self, values: Floats) -> Floats:
        """Return this term in each row of a batch's `values`. A missing value stays missing."""
        x: Floats = values[self.feature]
        if self.category is not None:
            return np.where(np.isnan(x), np.nan, x == self.category)
        if not self.knots:
            return x
        start, penultimate, last = self.knots[self.rises_at], self.knots[-2], self.knots[-1]
        # Past the last knot the cubes cancel, so the straight line is written out to keep digits.
        inside = np.minimum(x, last)
        rising = np.maximum(inside - start, 0)
        falling = np.maximum(inside - penultimate, 0)
        curve = rising * rising * rising
        curve -= falling * falling * falling * ((last - start) / (last - penultimate))
        curve += (x - inside) * (3 * (last - start) * (penultimate - start))
        return np.asarray(curve / (last - self.knots[0]) ** 2)


class DerivedColumn(NamedTuple):
    """A product of `factors`. `owner` names the feature or interaction that it is a term of."""

    owner: str
    factors: tuple[Factor, ...]

    @property
    def name(self) -> str:
        return ":".join(factor.name for factor in self.factors)


class Expansion(NamedTuple):
    """A model's splines and interactions. Their `derived` columns follow the `n_features`."""

    n_features: int = 0
    derived: tuple[DerivedColumn, ...] = ()
    knots: Mapping[str, Sequence[float]] = {}  # by the name of the feature
    interactions: Sequence[Sequence[str]] = ()

    @classmethod
    def of(
        cls,
        schema: Schema,
        knots: Mapping[str, Sequence[float]],
        interactions: Sequence[Sequence[str]],
    ) -> "Expansion":
        factors = {
            feature.name: _factors(index, feature, knots.get(feature.name, ()))
            for index, feature in enumerate(schema.features)
        }
        derived = [DerivedColumn(name, (part,)) for name in knots for part in factors[name][1:]]
        for first, second in interactions:
            pairs = product(factors[first], factors[second])
            derived += [DerivedColumn(f"{first}:{second}", pair) for pair in pairs]
        return cls(len(schema.features), tuple(derived), dict(knots), interactions)

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(Column(column.name) for column in self.derived)

    def expanded(self, schema: Schema) -> Schema:
        """Return the schema with each derived column as a further numeric feature."""
        return schema._replace(features=schema.features + self.columns)

    def unexpanded(self, schema: Schema) -> Schema:
        """Undo `expanded`."""
        return schema._replace(features=schema.features[: len(schema.features) - len(self.derived)])

    def derive(self, values: Floats) -> Floats:
        """Return the derived columns of a batch's `values`, with shape (derived, rows)."""
        used = dict.fromkeys(factor for column in self.derived for factor in column.factors)
        factors = {factor: factor.of(values) for factor in used}
        columns = np.ones((len(self.derived), values.shape[1]))
        for column, derived in zip(columns, self.derived, strict=True):
            for factor in derived.factors:
                column *= factors[factor]
        return columns

    def values(self, values: Floats) -> Floats:
        """Return a batch's `values` as the `expanded` schema has them."""
        if not self.derived:
            return values
        features, others = values[: self.n_features], values[self.n_features :]
        return np.concatenate([features, self.derive(values), others])

    def batch(self, batch: Batch) -> Batch:
        return batch._replace(values=self.values(batch.values))

    def plain(self) -> dict[str, Any]:
        """Return the entries that a model file needs to make this expansion again."""
        entries = {
            "splines": {name: list(knots) for name, knots in self.knots.items()},
            "interactions": [list(pair) for pair in self.interactions],
        }
        return {key: value for key, value in entries.items() if value}


def _factors(index: int, feature: Column, knots: Sequence[float]) -> list[Factor]:
    if feature.categories:
        return [
            Factor(f"{feature.name}={name}", index, code)
            for code, name in enumerate(feature.category_names)
            if code != feature.reference_index
        ]
    return spline_factors(index, feature.name, knots)


def spline_factors(index: int, name: str, knots: Sequence[float]) -> list[Factor]:
    """Return a numeric feature's terms: itself, and the further parts of any spline."""
    factors = [Factor(name, index)]
    for start in range(len(knots) - 2):
        factors.append(Factor(name + "'" * (start + 1), index, None, tuple(knots), start))
    return factors
