"""Logistic regression with scikit-learn's L2 penalty, by summed gradients or averaged models."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from p2p_gnb.analyses import pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.logistic import shortfall
from p2p_gnb.analyses.logistic.model import LogisticModel
from p2p_gnb.analyses.logistic.sections import sections, table
from p2p_gnb.analyses.logistic.shortfall import Shortfall
from p2p_gnb.federation.element import Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear import optimisers
from p2p_gnb.stats.linear.design import Design, inputs_of
from p2p_gnb.stats.linear.objective import Objective
from p2p_gnb.stats.losses import LogLoss
from p2p_gnb.stats.moments import Moments
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import parse_duration

MAX_ROUNDS = 10_000
MAX_COEFFICIENTS = 400_000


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
        parameters = len(self.schema.class_names) * inputs_of(self.schema)
        reveals = (
            "each round's loss, and its gradient and curvature or averaged model",
            "how long the first member has spent on the rounds",
        )
        size = optimisers.largest_contribution(parameters)
        each = Release(rounds.NAME, reveals, size, self.max_rounds, update=parameters + 3)
        checks = [shortfall.release(each)] if self.averaging == "models" else []
        return [pooled.release(self.schema), each, *checks]

    def fit(self, cohort: Cohort) -> Fit:
        return self._fit(cohort, checked=self.averaging == "models")

    def refit(self, cohort: Cohort) -> Fit:
        return self._fit(cohort, checked=False)

    def _fit(self, cohort: Cohort, checked: bool) -> Fit:
        summary = pooled.summary(cohort, self.schema)
        design, rows = Design.of(self.schema, summary), math.fsum(summary.rows)
        loss = LogLoss(np.flatnonzero(summary.rows))
        objective = Objective(design, loss, rows, self.C)
        optimiser: optimisers.Optimiser = optimisers.Gradients(objective, self.tol)
        if self.averaging == "models":
            own = cohort.alone().total(pooled.NAME, Moments(self.schema))
            optimiser = optimisers.Models(objective, self.tol, math.fsum(own.rows) / rows)
        best, history = rounds.minimise(
            cohort, optimiser, objective.penalty, self.max_rounds, self.max_time
        )
        short = None
        if checked and not history.cut_short:
            short = shortfall.measure(cohort, objective, best, self.max_time)
            if short.cut_short:
                history = history._replace(stopped_by=rounds.UNFINISHED, cut_short=short.cut_short)
        weights = np.zeros((len(summary.rows), design.size))
        weights[loss.free] = objective.weights(best)
        model = LogisticModel(design, summary.rows, weights, history)
        cautions, shown = _cautions(model, summary, short), sections(model, short)
        return Fit(model, rows, cautions, shown, history.converged, history.cut_short, table(model))


def _cautions(model: LogisticModel, summary: Summary, short: Shortfall | None) -> Iterator[str]:
    yield from pooled.cautions(model.schema, summary)
    if not model.history.converged:
        limit = model.history.stopped_by
        yield (
            f"training stopped at {limit} before it had converged: "
            f"raise its `{limit}` in peers.yaml, or lower its `C`"
        )
    if short and short.is_large:
        yield f"averaging models ended {short}: use `averaging: gradients` to reach it"
