"""Logistic regression with scikit-learn's L2 penalty, by summed gradients or averaged models."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from p2p_gnb.analyses import pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.logistic.model import LogisticModel, sections, table
from p2p_gnb.analyses.logistic.problem import Distance, Problem, distance_of, release_of_check
from p2p_gnb.batch import Floats
from p2p_gnb.federation.element import Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear.design import inputs_of
from p2p_gnb.stats.linear.optimisers import Gradients, Models, Optimiser, Pair
from p2p_gnb.stats.moments import Moments
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import parse_duration

MAX_ROUNDS = 10_000
MAX_COEFFICIENTS = 400_000

_MOST_REMEMBERED = 0.01  # of a standardised coefficient


@dataclass(frozen=True)
class Logistic(Learner):
    kind, title = LogisticModel.kind, "Logistic regression"
    writes_table = True

    C: float = 1.0
    averaging: str = "gradients"
    tol: float = 1e-10
    max_rounds: int = 1000
    max_time: float | None = None  # in seconds

    load = staticmethod(LogisticModel.from_parameters)

    @classmethod
    def parse_own(cls, fields: Fields, schema: Schema) -> Self:
        averaging = cls.averaging
        if "averaging" in fields:
            averaging = fields["averaging"].choice(["gradients", "models"])
        tol = 1e-5 if averaging == "models" else cls.tol
        if (count := len(schema.class_names) * (inputs_of(schema) - 1)) > MAX_COEFFICIENTS:
            raise fields["kind"].error(
                f"this model would have {count:,} coefficients, and the limit is "
                f"{MAX_COEFFICIENTS:,}",
                "use fewer classes, features or categories",
            )
        return cls(
            schema,
            fields["C"].number(1e-9, 1e9) if "C" in fields else cls.C,
            averaging,
            fields["tol"].number(0, 1) if "tol" in fields else tol,
            most.integer(1, MAX_ROUNDS) if (most := fields.get("max_rounds")) else cls.max_rounds,
            fields["max_time"].parsed(parse_duration) if "max_time" in fields else None,
        )

    def bounded(self) -> "Logistic":
        from p2p_gnb.analyses.logistic.noisy import NoisyLogistic  # which imports this class

        fixed = {key: getattr(Logistic, key) for key in ("averaging", "tol", "max_time")}
        return NoisyLogistic(**vars(self) | fixed)

    def fit_releases(self) -> list[Release]:
        inputs = inputs_of(self.schema)
        parameters = len(self.schema.class_names) * inputs
        vector = "averaged model" if self._averages else "gradient"
        releases = [pooled.release(self.schema)]
        if inputs <= rounds.MAX_INPUTS:
            releases.append(rounds.release_of_products(inputs))
        releases += rounds.releases(parameters, self.max_rounds, vector)
        return [*releases, release_of_check(parameters)] if self._averages else releases

    def queries(self) -> list[Query]:
        """The products only save rounds."""
        moments = pooled.query(self.schema)
        if inputs_of(self.schema) > rounds.MAX_INPUTS:
            return [moments]
        return [moments, Query(moments.columns, Within.PRODUCTS, optional=rounds.PRODUCTS)]

    @property
    def _averages(self) -> bool:
        return self.averaging == "models"

    @property
    def _limits(self) -> rounds.Limits:
        return rounds.Limits(self.max_rounds, self.max_time or math.inf)

    def fit(self, cohort: Cohort) -> Fit:
        problem = Problem(self.schema, pooled.summary(cohort, self.schema), self.C)
        if (inputs := problem.design.size) <= rounds.MAX_INPUTS:
            likelihood = problem.objective.likelihood
            products = rounds.products(cohort, likelihood, inputs, problem.rows)
            problem.products = products if products.any() else None  # the guard may withhold them
        optimiser = self._optimiser(cohort, problem, problem.null_point(), (), 1)
        best, history = rounds.minimise(cohort, optimiser, self._limits)
        distance = None
        if self._averages and not history.cut_short:
            distance = distance_of(cohort, problem, best, self._limits.seconds)
            if lost := distance.cut_short:
                history = history._replace(stopped_by=rounds.UNFINISHED, cut_short=lost)
        model = problem.model(best, history)
        shown = _warnings(model, problem.summary, distance), sections(model, str(distance or ""))
        ending, learnt = (history.converged, history.cut_short), (problem, best, optimiser)
        return Fit(model, problem.rows, *shown, *ending, table(model), learnt=learnt)

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Each is standardised by its own rows, as in a pipeline of scikit-learn's."""
        whole, best, optimiser = final.learnt
        problems = [Problem(self.schema, pooled.summary(v, self.schema), self.C) for v in views]
        optimisers = []
        for fold, problem in enumerate(problems):
            problem.products = whole.products
            start, pairs = problem.null_point(), []
            # The final estimates have seen the test rows, so a fit must forget such a start.
            # It does, to within `tol` over the penalty, even where its rows leave a direction open.
            forgets = final.converged and self.tol * self.C * problem.rows <= _MOST_REMEMBERED
            if forgets and isinstance(optimiser, Gradients) and problem.is_like(whole):
                start, pairs = best, optimiser.pairs
            start = start + problem.confined(rounds.nudge(fold, len(start), problem.rows))
            optimisers.append(self._optimiser(views[fold], problem, start, pairs, len(views)))
        solutions = rounds.minimise_folds(cohort, views, optimisers, self._limits)
        return [
            Fit(problem.model(point, history), problem.rows, converged=history.converged)
            for problem, (point, history) in zip(problems, solutions, strict=True)
        ]

    def _optimiser(
        self, cohort: Cohort, problem: Problem, start: Floats, pairs: Sequence[Pair], fits: int
    ) -> Optimiser:
        objective = problem.objective
        if self._averages:
            own = cohort.alone().total(pooled.NAME, Moments(self.schema))
            return Models(objective, self.tol, math.fsum(own.rows) / problem.rows)
        return Gradients(objective, start, problem.precondition, self.tol, pairs=pairs, fits=fits)


def _warnings(model: LogisticModel, summary: Summary, distance: Distance | None) -> Iterator[str]:
    yield from pooled.cautions(model.schema, summary)
    if not model.history.converged:
        limit = model.history.stopped_by
        yield (
            f"training stopped at {limit} before it had converged: "
            f"raise its `{limit}` in peers.yaml, or lower its `C`"
        )
    if distance and distance.is_large:
        yield f"averaging models ended {distance}: use `averaging: gradients` to reach it"
