"""The `splines` and `interactions` keys, and the sums that a linear model needs for them.

`stats/expansion.py` computes their columns. Those can set people apart as a category does: a
spline the people between two knots, and an interaction those in a pair of categories.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.analyses import own_cells, quantiles
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.batch import Array, Batch, ChangedRows, Ints, Rows
from p2p_gnb.config.element import Element, inline_yaml
from p2p_gnb.config.schema import MAX_MAGNITUDE, Column, Schema
from p2p_gnb.errors import FederationError, InputError
from p2p_gnb.evaluation.predictor import Parameters
from p2p_gnb.stats.expansion import Expansion
from p2p_gnb.stats.moments import Moments, Summary
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import OfRows
from p2p_gnb.util.text import quoted

KEYS = ("splines", "interactions")

_MOMENTS_SUM = "statistics of derived terms"
_CELLS_SUM = "people between knots"

# Where a number of knots go, as in Harrell's "Regression Modeling Strategies".
_QUANTILES = {
    3: (0.1, 0.5, 0.9),
    4: (0.05, 0.35, 0.65, 0.95),
    5: (0.05, 0.275, 0.5, 0.725, 0.95),
    6: (0.05, 0.23, 0.41, 0.59, 0.77, 0.95),
    7: (0.025, 0.1833, 0.3417, 0.5, 0.6583, 0.8167, 0.975),
}
_FEWEST_KNOTS = min(_QUANTILES)
_MOST_KNOTS = max(_QUANTILES)
_SPLINES_HINT = "write `splines: {age: 4}` for four knots, or `splines: {age: [40, 55, 70]}`"
_INTERACTIONS_HINT = "write each as a pair, as in `interactions: [[age, sex]]`"


class DerivedTerms(NamedTuple):
    """The splines and interactions that an analysis asks for, by the names of their features.

    Each spline has its knots, or just their number.
    """

    splines: tuple[tuple[str, int | tuple[float, ...]], ...] = ()
    interactions: tuple[tuple[str, str], ...] = ()

    @classmethod
    def read(cls, fields: Mapping[str, Element], schema: Schema) -> "DerivedTerms":
        """Read the two keys, which may name any of the features in `schema`."""
        splines = _read_splines(fields["splines"], schema) if "splines" in fields else {}
        pairs = _read_pairs(fields["interactions"], schema) if "interactions" in fields else []
        return cls(tuple(splines.items()), tuple(pairs))

    def plain(self) -> dict[str, Any]:
        """Return the keys as `peers.yaml` has them, less any that is empty."""
        splines = {name: k if isinstance(k, int) else list(k) for name, k in self.splines}
        entries = {"splines": splines, "interactions": list(map(list, self.interactions))}
        return {key: value for key, value in entries.items() if value}

    @property
    def features(self) -> set[str]:
        """The names of the features that have a spline or are in an interaction."""
        return {*dict(self.splines), *(name for pair in self.interactions for name in pair)}

    def pairs(self, schema: Schema) -> tuple[tuple[Column, Column], ...]:
        """Return the columns of each interaction, for a `Query`."""
        columns = {feature.name: feature for feature in schema.features}
        return tuple((columns[first], columns[second]) for first, second in self.interactions)

    def outline(self, schema: Schema) -> Expansion:
        """Return an expansion with the right columns, though not yet the right knots."""
        knots = {name: range(k) if isinstance(k, int) else k for name, k in self.splines}
        return Expansion.of(schema, knots, self.interactions)

    def releases(self, schema: Schema) -> list[Release]:
        """Declare the sums of `expansion` and `DerivedColumns.summed`."""
        outline = self.outline(schema)
        if not outline.derived:
            return []
        reveals = "the mean and variance of each term of a spline or an interaction"
        declared = [Release(_MOMENTS_SUM, (reveals,), _moments(outline).size)]
        if self.splines:
            size = len(_interval_names(schema, outline))
            declared.append(own_cells.release(_CELLS_SUM, "between two knots of a spline", size))
        if searched := [name for name, knots in self.splines if isinstance(knots, int)]:
            declared += quantiles.releases(len(searched))
        return declared

    def expansion(self, cohort: Cohort, rows: Rows, schema: Schema, summary: Summary) -> Expansion:
        """Place any knots at their quantiles, and check that enough people lie between knots."""
        names = [feature.name for feature in schema.features]
        shares = {
            names.index(name): _QUANTILES[k] for name, k in self.splines if isinstance(k, int)
        }
        found = quantiles.find(cohort, rows, schema, summary, shares) if shares else {}
        knots: dict[str, Sequence[float]] = {}
        for name, given in self.splines:
            # Quantiles coincide where many people have one value, such as 0.
            knots[name] = (
                sorted(set(found.get(names.index(name), ()))) if isinstance(given, int) else given
            )
            if len(knots[name]) < _FEWEST_KNOTS:
                raise FederationError(
                    f"{quoted(name)} has too few values, or too many that are equal, to place "
                    "knots at its quantiles",
                    f"list the knots, as in `{inline_yaml({name: [1, 2, 5]})}`, or remove it",
                    "a spline's knots cannot be placed at its feature's quantiles",
                )
        expansion = Expansion.of(schema, knots, self.interactions)
        if knots and cohort.least > 1:
            own = rows.reduce(partial(_count_intervals, schema, expansion))
            hint = "give that spline fewer knots, or move them to where more people are"
            own_cells.refuse_small(
                cohort, _CELLS_SUM, _interval_names(schema, expansion), own, hint
            )
        return expansion


def stored_expansion(schema: Schema, stored: Parameters) -> Expansion:
    """Rebuild a model's expansion from its file. Raise ValueError if that is damaged."""
    fields = {key: Element.of(stored.plain(key), key, key) for key in KEYS if stored.plain(key)}
    try:
        terms = DerivedTerms.read(fields, schema)
    except InputError as error:
        raise ValueError(error.message) from None
    if any(isinstance(knots, int) for _, knots in terms.splines):
        raise ValueError("a spline has no knots")
    return terms.outline(schema)


class DerivedColumns(NamedTuple):
    """An `expansion` with the means and variances of its columns. By default there are none."""

    expansion: Expansion = Expansion()
    summary: Summary | None = None

    @classmethod
    def summed(cls, cohort: Cohort, rows: Rows, expansion: Expansion) -> "DerivedColumns":
        """Sum the moments of any derived columns of `rows`, for all classes together."""
        if not expansion.derived:
            return cls()
        moments = _moments(expansion)
        derived = ChangedRows(rows, partial(_derived_only, expansion))
        statistic = OfRows(moments, derived, Batch.empty(moments.schema))
        return cls(expansion, cohort.total(_MOMENTS_SUM, statistic))

    def added_to_rows(self, rows: Rows) -> Rows:
        return ChangedRows(rows, self.expansion.batch) if self.summary else rows

    def added_to_summary(self, summary: Summary, schema: Schema) -> Summary:
        """Return the `summary` of a `schema`'s columns, with these after its numeric features."""
        return summary.with_numeric(len(schema.numeric), self.summary) if self.summary else summary


def _moments(expansion: Expansion) -> Moments:
    return Moments(Schema(None, expansion.columns))


def _derived_only(expansion: Expansion, batch: Batch) -> Batch:
    return Batch(expansion.derive(batch.values), np.zeros_like(batch.labels), batch.positions)


def _read_splines(element: Element, schema: Schema) -> dict[str, int | tuple[float, ...]]:
    if not isinstance(element.value, dict):
        raise element.error("`splines` must give each feature its knots", _SPLINES_HINT)
    splines: dict[str, int | tuple[float, ...]] = {}
    for name, given in element.value.items():
        feature = Entry.feature(given._replace(value=name), schema)
        if feature.categories:
            problem = f"a spline needs a numeric feature, and {quoted(name)} has categories"
            raise given.error(problem, "remove it from `splines`")
        if not isinstance(given.value, list):
            number = given._replace(key="the number of knots")
            splines[feature.name] = number.integer(_FEWEST_KNOTS, _MOST_KNOTS)
            continue
        knots = tuple(knot.number(-MAX_MAGNITUDE, MAX_MAGNITUDE) for knot in given.items())
        if len(knots) not in _QUANTILES or any(low >= high for low, high in pairwise(knots)):
            problem = f"a spline needs {_FEWEST_KNOTS} to {_MOST_KNOTS} knots, in rising order"
            raise given.error(problem, _SPLINES_HINT)
        splines[feature.name] = knots
    return splines


def _read_pairs(element: Element, schema: Schema) -> list[tuple[str, str]]:
    pairs: list[tuple[str, str]] = []
    for item in element.value if isinstance(element.value, list) else [element]:
        if not isinstance(item.value, list) or len(item.value) != 2:
            raise item.error("an interaction is a pair of features", _INTERACTIONS_HINT)
        first, second = (Entry.feature(each, schema).name for each in item.value)
        if first == second:
            problem = f"{quoted(first)} cannot interact with itself"
            raise item.error(problem, "for a curve, give it a spline")
        if (first, second) in pairs or (second, first) in pairs:
            raise item.error("this interaction is listed twice", "remove one of the two")
        pairs.append((first, second))
    return pairs


def _intervals(schema: Schema, expansion: Expansion, batch: Batch) -> Iterator[tuple[str, Array]]:
    """Yield the name and the mask of each group of rows that the splines' terms can set apart.

    Those are the rows between two knots, alone and in each category of a feature that the spline
    interacts with. A spline is straight beyond its outer knots, so those two divide nothing.
    """
    parts: dict[str, list[tuple[str, Array]]] = {}
    for feature, values in zip(schema.features, batch.values, strict=False):
        if feature.name in expansion.knots:
            edges = pairwise([-np.inf, *expansion.knots[feature.name][1:-1], np.inf])
            parts[feature.name] = [
                (_between(feature.name, low, high), (low < values) & (values < high))
                for low, high in edges
            ]
            yield from parts[feature.name]
        elif any(feature.name in pair for pair in expansion.interactions):
            alone = batch._replace(values=values[None])
            parts[feature.name] = list(own_cells.categories(Schema(None, (feature,)), alone))[1:]
    for first, second in expansion.interactions:
        if first in expansion.knots or second in expansion.knots:
            for (one, in_one), (other, in_other) in product(parts[first], parts[second]):
                yield f"{one} and {other}", in_one & in_other


def _between(name: str, low: float, high: float) -> str:
    if low == -np.inf:
        return f"{quoted(name)} below {high:g}"
    if high == np.inf:
        return f"{quoted(name)} above {low:g}"
    return f"{quoted(name)} between {low:g} and {high:g}"


def _interval_names(schema: Schema, expansion: Expansion) -> list[str]:
    return [name for name, _ in _intervals(schema, expansion, Batch.empty(schema))]


def _count_intervals(schema: Schema, expansion: Expansion, batch: Batch) -> Ints:
    return np.array([np.count_nonzero(mask) for _, mask in _intervals(schema, expansion, batch)])
