"""Logistic regression with scikit-learn's L2 penalty, by summed gradients or averaged models."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from p2p_gnb.analyses import pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.logistic.model import LogisticModel, sections, table
from p2p_gnb.analyses.logistic.problem import (
    Distance,
    Preconditioner,
    Problem,
    distance_of,
    release_of_check,
)
from p2p_gnb.batch import Floats
from p2p_gnb.federation.element import Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear.design import inputs_of
from p2p_gnb.stats.linear.optimisers import Gradients, Models, Optimiser, Pair
from p2p_gnb.stats.moments import Moments
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import parse_duration

MAX_ROUNDS = 10_000
MAX_COEFFICIENTS = 400_000

_MOST_REMEMBERED = 0.01  # of a standardised coefficient


class _Learnt(NamedTuple):
    """What the folds may take from the final fit."""

    problem: Problem
    products: Floats | None
    point: Floats
    optimiser: Optimiser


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
            fields["max_rounds"].integer(1, MAX_ROUNDS)
            if "max_rounds" in fields
            else cls.max_rounds,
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

    @property
    def _averages(self) -> bool:
        return self.averaging == "models"

    @property
    def _limits(self) -> rounds.Limits:
        return rounds.Limits(self.max_rounds, self.max_time or math.inf)

    def fit(self, cohort: Cohort) -> Fit:
        problem = Problem.of(self.schema, pooled.summary(cohort, self.schema), self.C)
        products = None
        if problem.design.size <= rounds.MAX_INPUTS:
            likelihood, rows, *_ = problem.objective
            products = rounds.products(cohort, likelihood, problem.design.size, rows)
        optimiser = self._optimiser(cohort, problem, products, problem.null_point())
        best, history = rounds.minimise(cohort, optimiser, self._limits)
        distance = None
        if self._averages and not history.cut_short:
            distance = distance_of(cohort, problem, products, best, self._limits.seconds)
            if lost := distance.cut_short:
                history = history._replace(stopped_by=rounds.UNFINISHED, cut_short=lost)
        model = problem.model(best, history)
        return Fit(
            model,
            problem.objective.size,
            _warnings(model, problem.summary, distance),
            sections(model, str(distance or "")),
            history.converged,
            history.cut_short,
            table(model),
            learnt=_Learnt(problem, products, best, optimiser),
        )

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Each is standardised by its own rows, as in a pipeline of scikit-learn's."""
        learnt: _Learnt | None = final.learnt
        problems, optimisers = [], []
        for fold, view in enumerate(views):
            problem = Problem.of(self.schema, pooled.summary(view, self.schema), self.C)
            start, pairs = problem.null_point(), list[Pair]()
            if learnt and final.converged and self._may_start_from(learnt, problem):
                assert isinstance(learnt.optimiser, Gradients)
                start, pairs = learnt.point, learnt.optimiser.pairs
            start = start + problem.confined(rounds.nudge(fold, len(start), problem.objective.size))
            products = learnt.products if learnt else None
            problems.append(problem)
            optimisers.append(self._optimiser(view, problem, products, start, pairs, len(views)))
        solutions = rounds.minimise_folds(cohort, views, optimisers, self._limits)
        return [
            Fit(problem.model(point, history), problem.objective.size, converged=history.converged)
            for problem, (point, history) in zip(problems, solutions, strict=True)
        ]

    def _may_start_from(self, learnt: _Learnt, problem: Problem) -> bool:
        """The final estimates have seen the test rows, so a fold's fit must forget its start.

        It does, to within `tol` over the penalty, even in a direction that its rows leave open.
        """
        is_forgotten = self.tol * self.C * problem.objective.size <= _MOST_REMEMBERED
        return is_forgotten and not self._averages and problem.is_like(learnt.problem)

    def _optimiser(
        self,
        cohort: Cohort,
        problem: Problem,
        products: Floats | None,
        start: Floats,
        pairs: Sequence[Pair] = (),
        fits: int = 1,
    ) -> Optimiser:
        objective = problem.objective
        if self._averages:
            own = cohort.alone().total(pooled.NAME, Moments(self.schema))
            return Models(objective, self.tol, math.fsum(own.rows) / objective.size)
        precondition = Preconditioner(problem, products)
        return Gradients(objective, start, precondition, self.tol, pairs=pairs, fits=fits)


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
