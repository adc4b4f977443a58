"""What differs between binomial, Gaussian and Poisson regression.

Each is fitted in standard units, so that one tolerance and one fixed point suit any outcome. The
linear predictor is `centre + scale * score`. All members sign the figures, hence `portable`.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from p2p_gnb.analyses.linear.fitting import LAST_STEP
from p2p_gnb.analyses.linear.terms import Terms, rounded
from p2p_gnb.batch import Batch
from p2p_gnb.stats import portable
from p2p_gnb.stats.losses import LogLoss, Loss, PoissonLoss, SquaredLoss
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import quoted

BINOMIAL, GAUSSIAN, POISSON = "binomial", "gaussian", "poisson"


def _log(value: float) -> float:
    return float(portable.log(np.array(value)))


class Family(ABC):
    """`start` is the score that fits the intercept alone. A row's deviance is its loss times twice
    `unit`, and `events` is how many there are of what is counted."""

    name: ClassVar[str]
    ratio: ClassVar[str] = ""  # the title of an estimate's exponential, if that means anything
    is_linear: ClassVar[bool] = False  # if so, its dispersion is estimated, and it cannot separate

    loss: Loss
    subject: str
    start, centre, scale, unit, events = 0.0, 0.0, 1.0, 1.0, math.inf

    def __init__(self, terms: Terms, summary: Summary) -> None:
        assert terms.schema.label
        self.rows, self.outcome = math.fsum(summary.rows), quoted(terms.schema.label.name)
        self._prepare(terms, summary)

    @abstractmethod
    def _prepare(self, terms: Terms, summary: Summary) -> None: ...

    @property
    def last_step(self) -> float:
        """So short a step of Newton's moves no row's score by 0.0003, and leaves its square."""
        return LAST_STEP / math.sqrt(self.rows)

    def dispersion(self, loss: float, count: int) -> float:
        """What turns the inverse of the summed Hessian into the covariance of `count` terms."""
        return 1 / self.unit

    @staticmethod
    def saturated(batch: Batch) -> float:
        """The log-likelihood of these rows, if each were fitted exactly."""
        return 0.0

    def figures(self, loss: float, null: float, saturated: float, count: int) -> dict[str, float]:
        """The first three are means over the rows."""
        deviance, null_deviance = (2 * self.unit * self.rows * each for each in (loss, null))
        aic = deviance - 2 * self.rows * saturated + 2 * count
        return {"deviance": deviance, "null_deviance": null_deviance, "aic": aic}


class Binomial(Family):
    name, ratio = BINOMIAL, "Odds ratio"

    def _prepare(self, terms: Terms, summary: Summary) -> None:
        order = [1 - terms.schema.event, terms.schema.event]
        other, event = (quoted(terms.schema.class_names[i]) for i in order)
        others, events = summary.rows[order].tolist()
        self.loss, self.start = LogLoss(np.array(order)), _log(events / others)
        self.events = min(events, others)
        self.subject = f"Logistic regression for the odds that {self.outcome} is {event}"
        self.subject += f" ({events:,.0f} rows) and not {other} ({others:,.0f})"


class Gaussian(Family):
    name, is_linear = GAUSSIAN, True

    def _prepare(self, terms: Terms, summary: Summary) -> None:
        mean = summary.overall_mean[-1]
        self.centre, self.scale = map(float, rounded(mean, summary.overall_variance[-1]))
        self.loss, self.unit = SquaredLoss(self.centre, self.scale), self.scale * self.scale
        self.start = float(mean - self.centre) / self.scale
        self.subject = f"Linear regression for the mean of {self.outcome}"

    @property
    def last_step(self) -> float:
        return math.inf  # the first is exact

    def dispersion(self, loss: float, count: int) -> float:
        return 2 * loss * self.rows / (self.rows - count)

    def figures(self, loss: float, null: float, saturated: float, count: int) -> dict[str, float]:
        return {
            "r2": 1 - loss / null,
            "adjusted_r2": 1 - loss / null * (self.rows - 1) / (self.rows - count),
            "residual_sd": self.scale * math.sqrt(self.dispersion(loss, count)),
        }


class Poisson(Family):
    name, ratio = POISSON, "Rate ratio"

    def _prepare(self, terms: Terms, summary: Summary) -> None:
        self.unit, place, exposure = float(summary.overall_mean[-1]), terms.exposure_place, 1.0
        self.subject = f"Poisson regression for the rate of {self.outcome}"
        if place is not None:
            exposure = float(summary.overall_mean[terms.schema.numeric.index(place)])
            self.subject += f" for each unit of {quoted(str(terms.exposure))}"
        self.loss = PoissonLoss(self.unit, self.rows, place, exposure)
        self.centre, self.events = _log(self.unit / exposure), self.unit * self.rows
        self.subject += f" ({self.events:,.0f} in all)"

    @staticmethod
    def saturated(batch: Batch) -> float:
        counts, rows = np.unique(batch.values[-1], return_counts=True)
        each = [y * math.log(y) - y - math.lgamma(y + 1) if y else 0.0 for y in counts.tolist()]
        # Those terms cancel for a large count, for which Stirling's series has all the digits.
        large = np.maximum(counts, 1e5)
        stirling = -np.log(2 * np.pi * large) / 2 - 1 / (12 * large)
        return float(rows @ np.where(counts > 1e5, stirling, each))


FAMILIES: dict[str, type[Family]] = {each.name: each for each in (Binomial, Gaussian, Poisson)}
