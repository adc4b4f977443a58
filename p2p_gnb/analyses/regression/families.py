"""The families of generalised linear model: binomial, Gaussian and Poisson.

To add one, subclass `GLM` and list it in `FAMILIES`.
"""

import math
from collections.abc import Iterator

import numpy as np

from p2p_gnb.analyses.linear.glm import GLM, Binomial, log
from p2p_gnb.analyses.linear.model import Terms, coarse_units
from p2p_gnb.batch import Batch, Rows
from p2p_gnb.sections import significant
from p2p_gnb.stats.losses import Loss, PoissonLoss, SquaredLoss
from p2p_gnb.stats.moments import Summary
from p2p_gnb.util.text import quoted

BINOMIAL = "binomial"
GAUSSIAN = "gaussian"
POISSON = "poisson"

_OVERDISPERSED = 2  # the deviance over its degrees of freedom, above which there is a warning
_PERFECT_FIT_LOSS = 1e-24  # in standard units; smaller residuals are only rounding error
_LARGE_COUNT = 1e5


class Gaussian(GLM):
    """Linear regression by least squares, with t tests."""

    estimator = "LinearRegression"
    is_linear = True

    def loss(self, terms: Terms, summary: Summary) -> Loss:
        mean = summary.overall_mean[-1]  # the outcome is the last numeric column
        centre, scale = coarse_units(mean, summary.overall_variance[-1])
        self.centre = float(centre)
        self.scale = float(scale)
        self.start = float(mean - self.centre) / self.scale
        self.subject = f"Linear regression for the mean of {self.label}"
        return SquaredLoss(self.centre, self.scale)

    def dispersion(self, loss: float, n_terms: int) -> float:
        return 2 * loss * self.rows / (self.rows - n_terms)

    def degrees_of_freedom(self, n_terms: int, clusters: int) -> float:
        return clusters - 1 if clusters else self.rows - n_terms

    def fit_statistics(
        self, loss: float, null_loss: float, saturated: float, n_terms: int
    ) -> dict[str, float]:
        return {
            "r2": 1 - loss / null_loss,
            "adjusted_r2": 1 - loss / null_loss * (self.rows - 1) / (self.rows - n_terms),
            "residual_sd": self.scale * math.sqrt(self.dispersion(loss, n_terms)),
        }

    def describe_fit(self, statistics: dict[str, float]) -> list[str]:
        titles = {
            "r2": "R²",
            "adjusted_r2": "adjusted R²",
            "residual_sd": "residual standard deviation",
        }
        return [f"{titles[key]} {significant(value)}" for key, value in statistics.items()]

    def warnings(self, loss: float, n_terms: int, is_robust: bool) -> Iterator[str]:
        if loss < _PERFECT_FIT_LOSS:
            yield (
                "the terms fit the outcome perfectly, so the standard errors and p-values reflect "
                "only rounding error"
            )


class Poisson(GLM):
    """Poisson regression for a count, or for a rate if there is an exposure."""

    is_count = True
    ratio = "Rate ratio"
    estimator = "PoissonRegressor"

    def loss(self, terms: Terms, summary: Summary) -> Loss:
        self.unit = float(summary.overall_mean[-1])  # the mean count
        self.events = self.unit * self.rows
        self.subject = f"Poisson regression for the rate of {self.label}"
        exposure = terms.exposure_index
        mean_exposure = 1.0
        if exposure is not None:
            mean_exposure = float(summary.overall_mean[terms.schema.numeric.index(exposure)])
            self.subject += f" for each unit of {quoted(str(terms.exposure))}"
        self.subject += f" ({self.events:,.0f} in all)"
        self.centre = log(self.unit / mean_exposure)
        return PoissonLoss(self.unit, self.rows, exposure, mean_exposure)

    def saturated(self, rows: Rows) -> float:
        return rows.reduce(_saturated_poisson)

    def warnings(self, loss: float, n_terms: int, is_robust: bool) -> Iterator[str]:
        dispersion = 2 * self.events * loss / (self.rows - n_terms)
        if dispersion > _OVERDISPERSED and not is_robust:
            yield (
                f"the counts vary about {significant(dispersion)} times as much as a Poisson model "
                "allows, so its standard errors are too small: set `errors: robust`"
            )


FAMILIES: dict[str, type[GLM]] = {BINOMIAL: Binomial, GAUSSIAN: Gaussian, POISSON: Poisson}


def _saturated_poisson(batch: Batch) -> float:
    """Return a batch's Poisson log-likelihood when each row's mean equals its own count."""
    counts, rows = np.unique(batch.values[-1], return_counts=True)
    direct = [y * math.log(y) - y - math.lgamma(y + 1) if y else 0.0 for y in counts.tolist()]
    # For a large count those terms cancel, whereas Stirling's series keeps every digit.
    large = np.maximum(counts, _LARGE_COUNT)
    stirling = -np.log(2 * np.pi * large) / 2 - 1 / (12 * large)
    return float(rows @ np.where(counts > _LARGE_COUNT, stirling, direct))
