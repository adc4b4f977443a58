"""Logistic regression with scikit-learn's L2 penalty, for prediction.

The inputs are standardised by the pooled means and variances, and the model is fitted in rounds, in
one of three ways:

- `averaging: gradients` sums the gradient and runs L-BFGS, which reaches the pooled optimum.
- `averaging: models` averages locally trained models (FedAvg), and then measures how far from the
  optimum that ended.
- With `privacy.epsilon`, `NoisyLogistic` takes a fixed number of steps down a noisy gradient.

The columns of any splines and interactions are inputs like the numeric features, and any weights
multiply the rows' losses (`preparation.py`).

The penalty biases the coefficients, so they come without standard errors or odds ratios. The
`regression` analysis gives those.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses import derived_terms, options, pooled, rounds, weights
from p2p_gnb.analyses.contract import TABLE, Cohort
from p2p_gnb.analyses.derived_terms import DerivedTerms
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.logistic.model import LogisticModel, coefficients_csv, coefficients_section
from p2p_gnb.analyses.logistic.preparation import Preparation
from p2p_gnb.analyses.rounds import History
from p2p_gnb.batch import Floats
from p2p_gnb.config.element import Fields
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import InputError, RunLost
from p2p_gnb.sections import Medium, Section
from p2p_gnb.stats import portable
from p2p_gnb.stats.likelihood import ClippedGradient, Design, RowByRow, design_size
from p2p_gnb.stats.losses import LogLoss
from p2p_gnb.stats.moments import Moments, Summary
from p2p_gnb.stats.optimisers import LBFGS, CurvaturePair, FedAvg, Objective, Optimiser
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted, listed

_MAX_ROUNDS = 10_000
_MAX_COEFFICIENTS = 400_000
_MAX_DERIVED = 700  # columns of splines and interactions, which are made for a whole batch at once
_MIN_VARIANCE = 1e-12  # a combination of inputs that varies less than this is only rounding error
_MAX_WARM_START_BIAS = 0.01  # in a standardised coefficient

# Averaging models, and the check of how far from the optimum it ended.
_AVERAGING_TOL = 1e-5
_CHECK_SUM = "check round"
_CHECK_ROUNDS = 200
_CHECK_TOL = 1e-8
_LARGE_LOSS_EXCESS = 0.01  # as a share of the optimum's loss
_LARGE_WEIGHT_ERROR = 0.1

# Fitting with noise.
_NOISY_ROUNDS = 60
_NOISY_ROUNDS_BUDGET = 4  # times the privacy budget of the first sum
_MOMENTUM = 0.9


@dataclass(frozen=True)
class Logistic(Learner):
    """The `logistic` analysis. As in scikit-learn, a smaller `C` means a stronger penalty."""

    kind = LogisticModel.kind
    title = "Logistic regression"
    writes_table = True

    C: float = options.number(1.0, low=1e-9, high=1e9)
    averaging: str = options.choice("gradients", ["gradients", "models"])
    tol: float = options.number(1e-10, low=0, high=1)
    max_rounds: int = options.integer(1000, low=1, high=_MAX_ROUNDS)
    max_time: float | None = options.duration(None)
    derived: DerivedTerms = field(default_factory=DerivedTerms, kw_only=True)

    load = staticmethod(LogisticModel.from_parameters)

    @classmethod
    def keys(cls) -> list[str]:
        own = super().keys()
        own.remove("derived")
        return [*own, *derived_terms.KEYS, "weights"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        analysis = super().read(entry)
        schema = weights.read(entry, analysis.schema)
        if schema.weights:
            schema = schema.needing([schema.weights])
        analysis = replace(analysis, schema=schema, derived=DerivedTerms.read(entry.fields, schema))
        analysis._check_size(entry.fields)
        return analysis

    @classmethod
    def parse(cls, fields: Fields, schema: Schema) -> Self:
        analysis = super().parse(fields, schema)
        if analysis._averages_models and "tol" not in fields:
            return replace(analysis, tol=_AVERAGING_TOL)
        return analysis

    def _check_size(self, fields: Fields) -> None:
        n_derived = self._n_inputs - design_size(self.schema)
        if n_derived > _MAX_DERIVED:
            raise fields["kind"].error(
                f"this model's splines and interactions have {n_derived:,} terms, and the limit is "
                f"{_MAX_DERIVED}",
                "list fewer of them, or merge some categories in the schema",
            )
        count = len(self.schema.class_names) * (self._n_inputs - 1)
        if count > _MAX_COEFFICIENTS:
            raise fields["kind"].error(
                f"this model would have {count:,} coefficients, and the limit is "
                f"{_MAX_COEFFICIENTS:,}",
                "list fewer `features`, or merge some classes or categories in the schema",
            )

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        del settings["derived"]
        return settings | self._preparing_keys()

    def _preparing_keys(self) -> dict[str, Any]:
        """Return those of `splines`, `interactions` and `weights` that are set."""
        keys = self.derived.plain()
        if self.schema.weights:
            keys["weights"] = self.schema.weights.name
        return keys

    def bounded(self) -> "Logistic":
        """Return the differentially private version, without `averaging`, `tol` or `max_time`."""
        if keys := [f"`{key}`" for key in self._preparing_keys()]:
            problem = f"a logistic model with epsilon cannot have {listed(keys)}"
            raise InputError(problem, f"remove {listed(keys)}, or epsilon")
        return NoisyLogistic(
            self.schema, C=self.C, max_rounds=self.max_rounds, threshold=self.threshold
        )

    def fit_releases(self) -> list[Release]:
        n_inputs = self._n_inputs
        n_parameters = len(self.schema.class_names) * n_inputs
        vector_name = "averaged model" if self._averages_models else "gradient"
        moments = pooled.release(self.schema)
        releases = [moments]
        if self.schema.weights:
            reveals = ("how many rows are left out for a missing weight", *moments.reveals)
            releases = [moments._replace(reveals=reveals), *weights.releases(self.schema)]
        releases += self.derived.releases(self.schema)
        if n_inputs <= rounds.MAX_INPUTS:
            releases.append(rounds.products_release(n_inputs))
        releases += rounds.releases(n_parameters, self.max_rounds, vector_name)
        if self._averages_models:
            releases.append(_check_release(n_parameters))
        return releases

    def queries(self) -> list[Query]:
        """Declare the groups that `min_count` must check. X'X is optional: it only saves rounds."""
        moments = weights.with_column(pooled.query(self.schema), self.schema)
        queries = [moments]
        if pairs := self.derived.pairs(self.schema):
            # An interaction's mean is a sum of products that cannot be done without. It skips the
            # rows that lack either feature, so subtracting it could show those rows' other value.
            paired = {column for pair in pairs for column in pair}
            columns = tuple(column for column in self.schema.features if column in paired)
            within = Within.CATEGORIES | Within.PRODUCTS | Within.MISSING
            queries.append(Query(columns, within, pairs=pairs))
        if self._n_inputs <= rounds.MAX_INPUTS:
            queries.append(Query(moments.columns, Within.PRODUCTS, optional=rounds.PRODUCTS_SUM))
        return queries

    @property
    def _n_inputs(self) -> int:
        """The columns of the design matrix, with those of any splines and interactions."""
        return design_size(self.derived.outline(self.schema).expanded(self.schema))

    @property
    def _averages_models(self) -> bool:
        return self.averaging == "models"

    @property
    def _limits(self) -> rounds.Limits:
        return rounds.Limits(self.max_rounds, self.max_time or math.inf)

    def fit(self, cohort: Cohort) -> Fit:
        problem = self._problem(cohort)
        rows = problem.preparation.rows(cohort.rows(rounds.ROUND_SUM))
        n_inputs = problem.design.size
        if n_inputs <= rounds.MAX_INPUTS:
            likelihood = problem.objective.likelihood
            products = rounds.mean_products(
                cohort, [rounds.Dataset(likelihood, rows)], n_inputs, problem.rows
            )
            if products.any():  # they are all 0 if the guard withheld them
                problem.products = products
        optimiser = self._optimiser(cohort, problem, problem.null_point())
        point, history = rounds.minimise(cohort, rows, optimiser, self._limits)

        distance = None
        if self._averages_models and not history.cut_short:
            distance = _distance_from_optimum(cohort, problem, point, self._limits.seconds)
            if error := distance.cut_short:
                history = history._replace(stopped_by=rounds.UNFINISHED, cut_short=error)
        model = problem.model(point, history)
        return Fit(
            model,
            problem.rows,
            warnings=_warnings(model, problem.summary, distance),
            sections=chain(
                problem.preparation.sections(self.schema),
                _sections(model, cohort.least > 1, distance),
            ),
            converged=history.converged,
            cut_short=history.cut_short,
            tables={TABLE: coefficients_csv(model)},
            refit_state=(problem, point, optimiser),
        )

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit a model to each subset of rows in `views`, whose features it standardises afresh."""
        final_problem, final_point, final_optimiser = final.refit_state
        preparation = final_problem.preparation
        problems = [self._problem(view, preparation) for view in views]
        optimisers = []
        for fold, (view, problem) in enumerate(zip(views, problems, strict=True)):
            problem.products = final_problem.products
            start = problem.null_point()
            pairs = []
            # Starting from the final fit saves rounds, but that fit has seen this fold's test rows,
            # so the start must not affect the answer. Convergence leaves each weight within `tol`
            # over the penalty of its optimum, even in a direction that the rows do not determine.
            max_bias = self.tol * problem.inverse_penalty
            if (
                final.converged
                and max_bias <= _MAX_WARM_START_BIAS
                and isinstance(final_optimiser, LBFGS)
                and problem.has_same_parameters(final_problem)
            ):
                start = final_point
                pairs = final_optimiser.pairs
            start = start + problem.project(rounds.start_offset(fold, len(start), problem.rows))
            optimisers.append(self._optimiser(view, problem, start, pairs, n_fits=len(views)))
        rows = [preparation.rows(view.rows(rounds.FOLD_ROUND_SUM)) for view in views]
        solutions = rounds.minimise_folds(cohort, rows, optimisers, self._limits)
        return [
            Fit(problem.model(point, history), problem.rows, converged=history.converged)
            for problem, (point, history) in zip(problems, solutions, strict=True)
        ]

    def _problem(self, cohort: Cohort, final: Preparation | None = None) -> "_PenalisedProblem":
        """Summarise the cohort's rows. A fold is given the `final` model's preparation."""
        summary = pooled.summary(cohort, self.schema)
        preparation = final or Preparation.find(cohort, self.schema, self.derived, summary)
        return _PenalisedProblem(self.schema, summary, self.C, preparation)

    def _optimiser(
        self,
        cohort: Cohort,
        problem: "_PenalisedProblem",
        start: Floats,
        pairs: Sequence[CurvaturePair] = (),
        n_fits: int = 1,
    ) -> Optimiser:
        objective = problem.objective
        if self._averages_models:
            local = cohort.alone().total(pooled.MOMENTS_SUM, Moments(self.schema))
            return FedAvg(objective, self.tol, math.fsum(local.rows) / problem.rows)
        return LBFGS(objective, start, problem.precondition, self.tol, pairs=pairs, fits=n_fits)


@dataclass(frozen=True)
class NoisyLogistic(Logistic):
    """Logistic regression under `privacy.epsilon`: a fixed number of steps down a noisy gradient.

    Every member computes each step itself, using only `+ - * /` and square roots, so that all get
    the same bits.
    """

    @property
    def _n_rounds(self) -> int:
        return min(_NOISY_ROUNDS, self.max_rounds)

    def settings(self) -> dict[str, Any]:
        """Return the options without `tol`, since a noisy fit takes a fixed number of rounds."""
        return {key: value for key, value in super().settings().items() if key != "tol"}

    def fit_releases(self) -> list[Release]:
        moments = pooled.release(self.schema)
        n_classes = len(self.schema.class_names)
        size = (n_classes if n_classes > 2 else 1) * design_size(self.schema)
        reveals = f"a gradient of the model's loss in each of {counted(self._n_rounds, 'round')}"
        budget = _NOISY_ROUNDS_BUDGET * moments.budget
        return [moments, Release(rounds.ROUND_SUM, (reveals,), size, self._n_rounds, budget=budget)]

    def fit(self, cohort: Cohort) -> Fit:
        problem = self._problem(cohort)
        point = problem.null_point()
        history = History(0, [], rounds.PRIVACY_BUDGET)
        try:
            for latest in _noisy_descent(cohort, problem, self._n_rounds):
                point = latest
                history = history._replace(rounds=history.rounds + 1)
        except RunLost as error:
            if not history.rounds:
                raise
            history = history._replace(stopped_by=rounds.UNFINISHED, cut_short=error)
        model = problem.model(point, history)
        return Fit(
            model,
            problem.rows,
            warnings=pooled.summary_warnings(self.schema, problem.summary),
            sections=_sections(model),
            cut_short=history.cut_short,
            tables={TABLE: coefficients_csv(model)},
            refit_state=(problem, point, None),
        )

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit each fold's model with noise. A site's own model, never shared, needs no noise."""
        if cohort.guarantee:
            return Learner.refit(self, cohort, views, final)
        return Logistic(self.schema, C=self.C).refit(cohort, views, final)


class _PenalisedProblem:
    """What a logistic fit minimises on one set of rows: the mean log loss plus |w|^2 / (2 C rows).

    The intercepts are not penalised. A *point* is the flattened weights of the classes that have
    any: one class of two, or else every class that has rows.

    As in scikit-learn, `C` multiplies the sum of the rows' weighted losses. The rows' weights are
    divided by their mean here, so `C` is multiplied by it.
    """

    def __init__(
        self, schema: Schema, summary: Summary, C: float, preparation: Preparation
    ) -> None:
        self.summary = summary  # of the features alone
        self.preparation = preparation
        self.rows = math.fsum(summary.rows)
        self.inverse_penalty = C * preparation.mean_weight * self.rows
        summary = preparation.derived.added_to_summary(summary, schema)
        schema = preparation.derived.expansion.expanded(schema)
        self.design = Design.of(schema, summary)
        # The inputs' mean products, if summed. Without them, `precondition` assumes no correlation.
        self.products: Floats | None = None
        self._loss = LogLoss(np.flatnonzero(summary.rows))
        penalty = np.full((len(self._loss.free), self.design.size), 1 / self.inverse_penalty)
        penalty[:, -1] = 0
        self.objective = Objective(RowByRow(self.design, self._loss), self.rows, penalty)
        # A category's mean is its share. A standardised column has mean 0, and variance 1 or 0.
        self._means = self.design.category_counts(summary)[:-1] / self.rows
        self._variances = self._means * (1 - self._means)
        self._variances[self.design.starts[schema.numeric]] = summary.overall_variance > 0

    def has_same_parameters(self, other: "_PenalisedProblem") -> bool:
        """Return whether both problems have rows of the same classes, and the same inputs vary."""
        same_classes = np.array_equal(self.summary.rows > 0, other.summary.rows > 0)
        return same_classes and np.array_equal(self._variances > 0, other._variances > 0)

    def null_point(self) -> Floats:
        """Return the intercept-only fit, which predicts each class's share of the rows."""
        logs = portable.log(self.summary.rows[self.summary.rows > 0])
        point = np.zeros(self.objective.penalty.shape)
        point[:, -1] = logs[1:] - logs[0] if len(logs) <= 2 else logs - math.fsum(logs) / len(logs)
        return point.ravel()

    def project(self, move: Floats) -> Floats:
        """Remove from a change of weights the directions that the rows cannot determine.

        Those are the weights of constant inputs, and any shift that all the classes share. Both are
        0 at the optimum.
        """
        move = move.reshape(self.objective.penalty.shape) * np.append(self._variances > 0, True)
        if len(move) > 1:
            move -= sum(move) / len(move)  # Python's `sum` adds in order, so any CPU agrees
        return np.ravel(move)

    def model(self, point: Floats, history: History) -> LogisticModel:
        by_class = np.zeros((len(self.summary.rows), self.design.size))
        by_class[self._loss.free] = self.objective.weights(point)
        design = self.design._replace(schema=_for_scoring(self.design.schema))
        expansion = self.preparation.derived.expansion
        return LogisticModel(design, self.summary.rows, by_class, history, expansion)

    @cached_property
    def _principal_axes(self) -> tuple[Floats, Floats | None]:
        """Eigenvalues and eigenvectors of the inputs' covariance; without X'X, just variances."""
        if self.products is None:
            return self._variances, None
        means = self.products[-1, :-1]
        return np.linalg.eigh(self.products[:-1, :-1] - np.outer(means, means))

    def precondition(self, gradient: Floats) -> Floats:
        """Multiply a gradient by the inverse Hessian of the intercept-only fit, class by class."""
        penalty = self.objective.penalty
        variances, axes = self._principal_axes
        priors = self.summary.rows[self._loss.free, None] / self.rows
        curvature = priors * (1 - priors)
        gradient = self.project(gradient).reshape(penalty.shape)
        # Centring the inputs makes the intercepts independent of the slopes.
        slopes = gradient[:, :-1] - gradient[:, -1:] * self._means
        if axes is not None:
            slopes = slopes @ axes
        slopes /= curvature * np.maximum(variances, _MIN_VARIANCE) + penalty[:, :-1]
        if axes is not None:
            slopes = slopes @ axes.T
        intercepts = gradient[:, -1:] / curvature - slopes @ self._means[:, None]
        return self.project(np.hstack([slopes, intercepts]))


def _for_scoring(schema: Schema) -> Schema:
    """Return a schema without what chose and weighted the training rows, as a model's file is."""
    return schema._replace(weights=None, floors=(), conditions=()).needing([])


class _DistanceFromOptimum(NamedTuple):
    """How far from the optimum `averaging: models` ended, measured by continuing with gradients.

    If columns are nearly equal or a class is rare, averaging stops improving long before the
    optimum, and nothing in its own rounds shows that.
    """

    loss: float  # of the averaged model
    best_loss: float  # the lowest that the gradients reached
    weight_error: float  # the largest difference in a standardised coefficient
    converged: bool  # if not, the true optimum may be lower than `best_loss`
    cut_short: RunLost | None

    @property
    def is_large(self) -> bool:
        loss_is_high = self.loss > (1 + _LARGE_LOSS_EXCESS) * self.best_loss
        return loss_is_high or self.weight_error > _LARGE_WEIGHT_ERROR

    def __str__(self) -> str:
        excess = f"{self.loss - self.best_loss:.2g}"
        optimum = f"{self.best_loss:.4g}"
        weight_error = f"{self.weight_error:.2g}"
        if not self.converged:
            excess = f"at least {excess}"
            optimum = f"{optimum} or less"
            weight_error = f"roughly {weight_error}"
        return (
            f"{excess} from the optimum in loss ({self.loss:.4g} against {optimum}), "
            f"and {weight_error} in a standardised coefficient"
        )


def _check_release(n_parameters: int) -> Release:
    """Declare the extra rounds that measure how far from the optimum model averaging ended."""
    reveals = (
        f"the loss and gradient in up to {_CHECK_ROUNDS} more rounds, to find how far from the "
        "optimum averaging ended"
    )
    release = rounds.releases(n_parameters, _CHECK_ROUNDS)[0]
    return release._replace(name=_CHECK_SUM, reveals=(reveals,))


def _distance_from_optimum(
    cohort: Cohort, problem: _PenalisedProblem, point: Floats, max_seconds: float
) -> _DistanceFromOptimum:
    optimiser = LBFGS(problem.objective, point, problem.precondition, _CHECK_TOL)
    limits = rounds.Limits(_CHECK_ROUNDS, max_seconds)
    rows = problem.preparation.rows(cohort.rows(_CHECK_SUM))
    optimum, history = rounds.minimise(cohort, rows, optimiser, limits, _CHECK_SUM)
    losses = history.losses or [0.0]
    weight_error = float(np.abs(optimum - point).max(initial=0))
    return _DistanceFromOptimum(
        losses[0], min(losses), weight_error, history.converged, history.cut_short
    )


def _noisy_descent(cohort: Cohort, problem: _PenalisedProblem, n_rounds: int) -> Iterator[Floats]:
    """Run gradient descent with momentum (Polyak's heavy ball), yielding weights after each round.

    After halfway it yields the mean of the weights since halfway, which cancels much of the noise.
    """
    rows = problem.rows
    penalty = problem.objective.penalty
    squared_length = len(problem.design.schema.features) + 1  # of a row's inputs, on average
    clip_length = math.sqrt(squared_length) * _clip_factor(problem.summary.noise_rows / rows)
    # With such inputs, this bounds the loss's curvature in any direction. The descent is stable
    # with any step below 2 (1 + momentum) / curvature.
    curvature = squared_length / (4 if len(penalty) == 1 else 2)
    # Starting from zero, momentum would overshoot a rare class's intercept and return too slowly.
    previous = point = problem.null_point().reshape(penalty.shape)
    halfway = n_rounds // 2
    second_half_sum = np.zeros(penalty.shape)
    for number in range(1, n_rounds + 1):
        summed = cohort.total(rounds.ROUND_SUM, ClippedGradient(problem.design, point, clip_length))
        cohort.tell(Topic.ROUND, f"round {number} of {n_rounds}")
        cohort.progress("training", number / n_rounds)
        gradient = summed.total / rows
        noise = summed.noise / rows
        # With steps of 1, all the rounds' noise would move a weight this far. Keep that below 1.
        drift = noise * math.sqrt(n_rounds) / (1 - _MOMENTUM)
        step = 1 / (curvature / 3 + drift)
        momentum = _momentum(point - previous, gradient + penalty * point, noise)
        previous = point
        # Applying the penalty by division is stable however small C is.
        point = (point + momentum - step * gradient) / (1 + step * penalty)
        if number > halfway:
            second_half_sum += point
            yield second_half_sum / (number - halfway)
        else:
            yield point
    cohort.tell(Topic.MODEL, f"trained for {counted(n_rounds, 'round')}, with privacy noise")


def _momentum(last_move: Floats, gradient: Floats, noise: float) -> Floats:
    """Return the momentum term: a share of the last move, or 0 if that clearly leads uphill."""
    rise = math.fsum((last_move * gradient).flat)
    length = math.sqrt(math.fsum((last_move * last_move).flat))
    return last_move * (0 if rise > 3 * noise * length else _MOMENTUM)


def _clip_factor(relative_noise: float) -> float:
    """Return the norm to clip a row's gradient to, as a multiple of a typical row's norm.

    `relative_noise` is the privacy noise in a count divided by the number of rows. Clipping biases
    the fit, but a larger norm needs more noise, so the factor grows as the noise matters less.
    """
    return min(max(math.sqrt(math.sqrt(0.001 / relative_noise)), 0.5), 8)


def _warnings(
    model: LogisticModel, summary: Summary, distance: _DistanceFromOptimum | None
) -> Iterator[str]:
    yield from pooled.summary_warnings(model.schema, summary)
    if not model.history.converged:
        limit = model.history.stopped_by
        yield (
            f"training stopped at {limit} before it had converged: "
            f"raise its `{limit}` in peers.yaml, or lower its `C`"
        )
    if distance and distance.is_large:
        yield f"averaging models ended {distance}: use `averaging: gradients` instead"


def _sections(
    model: LogisticModel, is_guarded: bool = False, distance: _DistanceFromOptimum | None = None
) -> Iterator[Section]:
    yield model.history.section("stopped improving" if distance else "converged")
    if distance:
        lead = f"Averaging models ended {distance}."
        yield Section("optimality", "Distance from the optimum", lead, medium=Medium.BOTH)
    if np.count_nonzero(model.class_count) > 1:
        yield coefficients_section(model, is_guarded)
