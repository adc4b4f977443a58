"""The parts of a regression: its family, its terms, the basis it is fitted in, and the result.

An *input* is a column of the design matrix: one for each numeric feature, one for each category,
and last the constant. A *term* is an input that gets a coefficient, so not a reference category or
an exposure. An array that is *by input* has one entry for each input.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses.derived_terms import stored_expansion
from p2p_gnb.analyses.effects import INTERCEPT
from p2p_gnb.analyses.rounds import MAX_INPUTS
from p2p_gnb.batch import Array, Floats, Rows
from p2p_gnb.config.element import Element
from p2p_gnb.config.schema import Category, Column, Schema
from p2p_gnb.evaluation.predictor import Parameters, Predictor
from p2p_gnb.stats.expansion import Expansion
from p2p_gnb.stats.likelihood import Design, Likelihood, design_column_names, design_size
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.portable import total
from p2p_gnb.util.text import quoted

MAX_LOG_RATE = 600  # caps a predicted log rate or log hazard, so that no exposure overflows it

_RELATIVE_ROUNDING = 1e-14  # of a value, which may have been through a formula

# Two thresholds for the mean square of a combination of terms, relative to those of its parts.
_NEARLY_COLLINEAR = 1e-12  # below this, the summed products cannot tell it from 0
EXACTLY_COLLINEAR = 1e-18  # below this, it is only rounding error


class Family:
    """One kind of regression: its likelihood, the units it is fitted in, and its wording.

    An instance is made for each fit, from the totals of that fit's rows. The fit is in standard
    units, so that one tolerance and one fixed-point format suit any outcome: the linear predictor
    is `centre + scale * score`. Every member computes these attributes and signs what follows from
    them, so take logarithms with `stats.portable`, which gives the same bits on any CPU.
    """

    ratio: ClassVar[str] = ""  # the title of exp(estimate), such as "Odds ratio", if it has one
    has_intercept: ClassVar[bool] = True
    is_linear: ClassVar[bool] = False  # whether the Hessian is the same at every point
    # A model of counts may have an exposure, and has robust errors by default.
    is_count: ClassVar[bool] = False

    # Wording for the report and for errors.
    robust_errors_name: ClassVar[str] = "HC0"
    compared: ClassVar[str] = "the rows"  # whose differences within a site the estimates rest on
    divergence_name: ClassVar[str] = "separation"  # what an infinite estimate is called
    divergence_cause: ClassVar[str] = "some rows' {} is predicted perfectly"  # {} is the outcome
    divergence_cure = ""  # ends the hint of that error

    # A subclass's `__init__` sets these.
    likelihood: Likelihood
    subject: str  # the opening words above the table, such as "Linear regression for ..."
    unit = 1.0  # the negative log-likelihood is this times the loss
    centre = 0.0
    scale = 1.0
    start = 0.0  # the score of the intercept-only fit
    curvature = 1.0  # roughly the loss's second derivative there
    events = math.inf  # how many events the rows hold, for the warning about too few for each term

    # The engine sets these.
    site_intercepts = 0  # how many were estimated at the sites, each at a degree of freedom's cost
    mean_weight = 1.0  # of the rows, whose weights were divided by it

    def __init__(self, terms: "Terms", summary: Summary) -> None:
        """Set up one fit. A subclass raises `CannotFit` if, say, the outcome never varies."""
        self.terms = terms
        self.summary = summary
        self.rows = math.fsum(summary.rows)
        self.size = self.rows  # the summed loss is divided by this

    def category_problem(self, class_rows: Floats) -> str:
        """Say why a category would have an infinite estimate, or return "" if it would not.

        `class_rows` counts its rows in each class. The text has `{}` where its name goes.
        """
        return ""

    def dispersion(self, loss: float, n_terms: int) -> float:
        """Return the factor that turns the inverse information into the estimates' covariance.

        Weights count as frequencies here, as in R's `glm` and `coxph`.
        """
        return 1 / self.mean_weight

    def cluster_correction(self, n_terms: int, clusters: int) -> float:
        """Return the small-sample factor by which cluster-robust variances are multiplied."""
        return 1.0

    def degrees_of_freedom(self, n_terms: int, clusters: int) -> float:
        """Return the degrees of freedom of the t tests, or infinity for normal tests."""
        return math.inf

    def saturated(self, rows: Rows) -> float:
        """Return the log-likelihood of a site's rows under a model that fits each one exactly."""
        return 0.0

    def warnings(self, loss: float, n_terms: int, is_robust: bool) -> Iterable[str]:
        """Return any warnings about a finished fit that has this mean loss."""
        return ()


class Term(NamedTuple):
    """One row of the table of effects, such as `age`, `ward=east` or the intercept."""

    name: str
    input: int  # its column in the design matrix
    feature: str = ""  # the name of its feature or interaction; the intercept has none


class Terms(NamedTuple):
    """A regression's terms, and which of them its rows cannot estimate."""

    design: Design
    exposure: str | None  # the name of the feature that is an offset, and so not a term
    all: list[Term]  # with any intercept first
    dropped: dict[Term, str]  # the reason why each of these has no estimate
    category_rows: dict[str, int]  # the rows in each category, by `column=name`
    expansion: Expansion  # whose columns are the last features of the design

    @classmethod
    def from_summary(
        cls,
        schema: Schema,
        summary: Summary,
        exposure: str | None,
        has_intercept: bool,
        expansion: Expansion,
    ) -> "Terms":
        """List the terms, dropping the categories that have no rows and the constant columns.

        Both `schema` and `summary` include the columns of the `expansion`.
        """
        features_only = slice(len(schema.numeric))  # the summary ends with any numeric outcome
        centre, scale = coarse_units(
            summary.overall_mean[features_only], summary.overall_variance[features_only]
        )
        design = Design(with_observed_references(schema, summary), centre, scale)
        counts = design.category_counts(summary)
        numeric = design.starts[schema.numeric].tolist()
        varies = counts > 0
        varies[numeric] = varying_columns(summary)[features_only]
        category_rows = {
            name: int(counts[i])
            for i, name in enumerate(design_column_names(schema))
            if i not in numeric
        }
        terms = _feature_terms(design, exposure, expansion)
        dropped = {
            term: "no complete row has it" if term.name in category_rows else "it never varies"
            for term in terms
            if not varies[term.input]
        }
        if has_intercept:
            terms.insert(0, Term(INTERCEPT, design.size - 1))
        return cls(design, exposure, terms, dropped, category_rows, expansion)

    @property
    def schema(self) -> Schema:
        return self.design.schema

    @property
    def exposure_index(self) -> int | None:
        names = [feature.name for feature in self.schema.features]
        return names.index(self.exposure) if self.exposure else None

    @property
    def estimated(self) -> list[Term]:
        return [term for term in self.all if term not in self.dropped]

    @property
    def has_intercept(self) -> bool:
        """Whether all sites share an intercept. If not, each has its own, or its own baseline."""
        return any(not term.feature for term in self.all)

    @property
    def by_feature(self) -> dict[str, list[int]]:
        """The design columns of each feature's and each interaction's estimated terms."""
        inputs: dict[str, list[int]] = {term.feature: [] for term in self.all if term.feature}
        for term in self.estimated:
            if term.feature:
                inputs[term.feature].append(term.input)
        return inputs

    @property
    def by_curve(self) -> dict[str, list[int]]:
        """The design columns of each spline's estimated terms, less its straight line."""
        curved = [term for term in self.estimated if term.name != term.feature]
        return {
            name: [term.input for term in curved if term.feature == name]
            for name in self.expansion.knots
        }

    @property
    def unseen_categories(self) -> list[str]:
        return [name for name, rows in self.category_rows.items() if not rows]

    def input_units(self) -> tuple[Floats, Floats]:
        """Return each design column's centre and scale: 0 and 1, except for numeric features."""
        design = self.design
        numeric = design.starts[self.schema.numeric]
        centre = np.zeros(design.size)
        centre[numeric] = design.mean
        scale = np.ones(design.size)
        scale[numeric] = design.scale
        return centre, scale

    def noise_floor(self, mean_squares: Floats, share: float) -> Floats:
        """Return, for each design column, a mean square that is too small to tell from 0.

        That is `share` of the column's own mean square, plus its values' squared rounding error.
        """
        centre, scale = self.input_units()
        rounding = _RELATIVE_ROUNDING * (1 + np.abs(centre / scale))
        return np.asarray(share * mean_squares + np.square(rounding))


def with_observed_references(schema: Schema, summary: Summary) -> Schema:
    """Replace each reference category that has no rows by the first that has some, as R does."""
    features = list(schema.features)
    for index, counts in zip(schema.categorical, summary.categories, strict=True):
        column = features[index]
        seen = counts.sum(axis=0) > 0
        if not seen[column.reference_index]:
            features[index] = column._replace(reference=column.category_names[seen.argmax()])
    return schema._replace(features=tuple(features))


def _feature_terms(design: Design, exposure: str | None, expansion: Expansion) -> list[Term]:
    """Return the terms in the table's order: each feature's together, and interactions last."""
    owners = {column.name: column.owner for column in expansion.derived}
    names = design_column_names(design.schema)
    starts = design.starts.tolist()
    terms: dict[str, list[Term]] = {}
    for feature, start, end in zip(design.schema.features, starts, starts[1:], strict=False):
        if feature.name == exposure:
            continue
        reference = start + feature.reference_index if feature.categories else None
        owner = owners.get(feature.name, feature.name)
        own = [Term(names[i], i, owner) for i in range(start, end) if i != reference]
        terms.setdefault(owner, []).extend(own)
    return [term for own in terms.values() for term in own]


def check_design(entry: Element, schema: Schema) -> None:
    """Raise an error if the design matrix would have too many columns, or two with one name."""
    n_inputs = design_size(schema)
    if n_inputs > MAX_INPUTS:
        raise entry.error(
            f"this regression has {n_inputs - 1:,} numeric columns and categories, and the limit "
            f"is {MAX_INPUTS - 1}",
            "list fewer `features`, or merge categories",
        )
    names = Counter([INTERCEPT, *design_column_names(schema)])
    if repeated := [quoted(name) for name, count in names.items() if count > 1]:
        hint = "change the column's `name` in the schema, and list its old name under `aliases`"
        raise entry.error(f"two terms of this regression would be named {repeated[0]}", hint)


def varying_columns(summary: Summary) -> Array:
    """Mark the numeric columns whose values differ by more than rounding error."""
    sd = np.sqrt(summary.overall_variance)
    return np.asarray(sd > 10 * _RELATIVE_ROUNDING * np.abs(summary.overall_mean))


def coarse_units(mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
    """Return a centre and a scale with so few bits that standardising by them is nearly exact.

    The scale is the power of 2 above the standard deviation, and the centre is the mean rounded to
    a sixteenth of that: a mean of 60.3 and a standard deviation of 9 give 60 and 16.
    """
    scale = np.ldexp(1.0, np.frexp(np.sqrt(variance))[1])
    return np.where(variance > 0, np.rint(mean / scale * 16) * scale / 16, mean), scale


class Basis(NamedTuple):
    """Uncorrelated linear combinations of a regression's terms, which are fitted in their place.

    Solving with X'X squares the condition number, and so can silently lose every digit. Here X'X is
    used only to find the combinations. Later sums are over the combinations, and so are well
    conditioned even if X'X was imprecise: this is Cholesky QR, done twice. Every member computes
    the basis, so it uses only `+ - * /` and square roots, which round alike on any CPU.
    """

    matrix: Floats  # (combinations, inputs), with any constant first
    # Each term that is, or nearly is, a linear combination of earlier ones, with the weights by
    # input that make it and them add up to 0 in every row.
    collinear: list[tuple[Term, Floats]]
    mean_squares: Floats  # by input

    @classmethod
    def from_products(cls, terms: Terms, products: Floats) -> "Basis":
        """Orthonormalise the terms, given their mean cross-products X'X / rows (or X'WX / rows)."""
        estimated = terms.estimated
        n_terms = len(estimated)
        mean_squares = products.diagonal()
        floor = terms.noise_floor(mean_squares, _NEARLY_COLLINEAR)
        inputs = [term.input for term in estimated]
        # Gaussian elimination. The left part of a row holds a combination's products with the
        # terms, and the right part its weights by input.
        work = np.hstack([products[np.ix_(inputs, inputs)], np.eye(len(products))[inputs]])
        kept = []
        collinear = []
        for i, term in enumerate(estimated):
            row = work[i]
            residual_square = row[i]
            if residual_square <= total(np.square(row[n_terms:]) * floor):
                collinear.append((term, row[n_terms:]))
                continue
            row /= math.sqrt(residual_square)
            work[i + 1 :] -= row[i + 1 : n_terms, None] * row
            kept.append(i)
        return cls(work[kept, n_terms:], collinear, mean_squares)

    @property
    def tol(self) -> float:
        """The gradient size that counts as converged. It is larger for nearly collinear terms."""
        return 1e-12 + 1e-14 * float(np.abs(self.matrix).max(initial=0))


@dataclass
class LinearModel(Predictor):
    """A fitted regression: an intercept and a coefficient for each term, in the columns' units."""

    schema: Schema
    exposure: str | None
    intercept: float
    coefficients: Floats  # one for each term but the intercept
    expansion: Expansion
    mean: Floats  # of each numeric feature and then each derived column, in the training rows
    sd: Floats
    unseen: list[str]  # the categories that no training row had, as `column=name`
    class_count: Floats  # the training rows in each class; one entry if there are no classes
    fit_statistics: dict[str, float]  # such as the deviance and the AIC

    def __post_init__(self) -> None:
        self.class_prior = self.class_count / self.class_count.sum()

    @classmethod
    def from_fit(cls, family: Family, estimates: Floats, /, **subclass_fields: Any) -> Self:
        """Build a model from `estimates`, which has an entry for each column of the design."""
        terms, summary = family.terms, family.summary
        features_only = slice(len(terms.schema.numeric))
        schema = terms.expansion.unexpanded(terms.schema)
        schema = schema._replace(weights=None, groups=None, conditions=())
        names = [column.name for column in schema.columns]
        schema = schema._replace(floors=tuple(f for f in schema.floors if f.name in names))
        return cls(
            schema.on_complete_rows(),
            terms.exposure,
            intercept=float(estimates[-1]) if family.has_intercept else 0.0,
            expansion=terms.expansion,
            coefficients=estimates[[term.input for term in terms.all if term.feature]],
            mean=summary.overall_mean[features_only],
            sd=np.sqrt(summary.overall_variance[features_only]),
            unseen=terms.unseen_categories,
            class_count=summary.rows,
            fit_statistics={},
            **subclass_fields,
        )

    @classmethod
    def _from_stored(
        cls, schema: Schema, stored: Parameters, intercept: float, **subclass_fields: Any
    ) -> Self:
        exposure = stored.plain("exposure")
        expansion = stored_expansion(schema, stored)
        expanded = expansion.expanded(schema)
        mean = stored.numbers("mean", len(expanded.numeric))
        sd = stored.numbers("sd", len(expanded.numeric), least=0)
        terms = _feature_terms(Design(expanded, mean, sd), exposure, expansion)
        names = [term.name for term in terms]
        if stored.plain("terms") != names:
            raise ValueError("terms does not match the schema")
        unseen = stored.plain("unseen") or []
        known = design_column_names(schema)
        if not isinstance(unseen, list) or any(name not in known for name in unseen):
            raise ValueError("unseen does not match the schema")
        return cls(
            schema,
            exposure,
            intercept,
            coefficients=stored.numbers("coefficients", len(names)),
            expansion=expansion,
            mean=mean,
            sd=sd,
            unseen=unseen,
            class_count=stored.class_count(schema.strata),
            fit_statistics=stored.named_numbers("fit"),
            **subclass_fields,
        )

    def parameters(self) -> dict[str, Any]:
        # Keep the order of these keys, which the model's digest depends on.
        stored: dict[str, Any] = {"class_count": self.class_count.tolist(), "terms": self.terms}
        stored |= self.expansion.plain()
        if self.unseen:
            stored["unseen"] = self.unseen
        if not self.schema.outcomes:  # a model of a time to an event has no intercept
            stored["intercept"] = self.intercept
        stored["coefficients"] = self.coefficients.tolist()
        stored["mean"] = self.mean.tolist()
        stored["sd"] = self.sd.tolist()
        stored["fit"] = self.fit_statistics
        return stored

    def has_seen(self, feature: Column, category: Category) -> bool:
        return f"{feature.name}={category.name}" not in self.unseen

    def lacks(self, values: Floats) -> Array:
        """Mark the rows that have a missing value, or a category that no training row had."""
        lacking = super().lacks(values)
        if not self.unseen:
            return lacking
        for index in self.schema.categorical:
            feature = self.schema.features[index]
            is_unseen = [not self.has_seen(feature, category) for category in feature.categories]
            lacking |= np.isin(values[index], np.flatnonzero(is_unseen))
        return lacking

    @cached_property
    def _design(self) -> Design:
        schema = self.expansion.expanded(self.schema)
        return Design(schema, self.mean, np.ones(len(self.mean)))  # centred, but not scaled

    def _expanded(self, values: Floats) -> Floats:
        """Return a batch's values with the derived columns, once missing values are filled in."""
        if not self.expansion.derived:
            return values
        fills = np.array([float(feature.reference_index) for feature in self.schema.features])
        fills[self.schema.numeric] = self.training_moments()[0]
        features = values[: len(fills)]
        return self.expansion.values(np.where(np.isnan(features), fills[:, None], features))

    @cached_property
    def _terms(self) -> list[Term]:
        return _feature_terms(self._design, self.exposure, self.expansion)

    @property
    def terms(self) -> list[str]:
        return [term.name for term in self._terms]

    @cached_property
    def _weights(self) -> Floats:
        """A coefficient for each design column: 0 for a reference or exposure; intercept last."""
        weights = np.append(np.zeros(self._design.size - 1), self.intercept)
        weights[[term.input for term in self._terms]] = self.coefficients
        return weights

    def training_moments(self) -> tuple[Floats, Floats]:
        features_only = slice(len(self.schema.numeric))
        return self.mean[features_only], self.sd[features_only]
