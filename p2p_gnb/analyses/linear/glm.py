"""The base of the generalised linear models, and the logistic one, which propensities need too."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from p2p_gnb.analyses import outcomes
from p2p_gnb.analyses.linear.checks import CannotFit
from p2p_gnb.analyses.linear.model import Family, Terms, varying_columns
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.batch import Floats
from p2p_gnb.stats import portable
from p2p_gnb.stats.likelihood import RowByRow
from p2p_gnb.stats.losses import LogLoss, Loss
from p2p_gnb.stats.moments import Summary
from p2p_gnb.util.text import counted, quoted


class GLM(Family, ABC):
    """The base of generalised linear models. A row's deviance is 2 * `unit` * its loss."""

    outcome: ClassVar[Outcome] = outcomes.NUMBER
    # The class in `sklearn.linear_model` that predicts the same. Without one, there is no export.
    estimator: ClassVar[str] = ""

    def __init__(self, terms: Terms, summary: Summary) -> None:
        super().__init__(terms, summary)
        assert terms.schema.label
        self.label = quoted(terms.schema.label.name)
        self.subject = f"Regression for {self.label}"
        if _outcome_is_constant(terms.schema.label.name, terms, summary):
            raise CannotFit.because(
                "a constant outcome",
                f"{self.label} is the same in all {counted(int(self.rows), 'complete row')}",
                "check how it is coded, and which rows `where` and `features` leave out",
            )
        self.likelihood = RowByRow(terms.design, self.loss(terms, summary))

    @abstractmethod
    def loss(self, terms: Terms, summary: Summary) -> Loss:
        """Return the loss function for one row, which must give 0 for a perfect fit.

        Also set any attributes that depend on the outcome, such as `start` and `subject`.
        """

    @staticmethod
    def predicted(linear: Floats) -> Floats:
        """Convert the linear predictor to the event's log-odds, the log of a count, or the mean."""
        return linear

    def dispersion(self, loss: float, n_terms: int) -> float:
        return 1 / (self.unit * self.mean_weight)

    def cluster_correction(self, n_terms: int, clusters: int) -> float:
        """Return Stata's and statsmodels' small-sample factor for cluster-robust variances."""
        return clusters / (clusters - 1) * (self.rows - 1) / (self.rows - n_terms)

    def fit_statistics(
        self, loss: float, null_loss: float, saturated: float, n_terms: int
    ) -> dict[str, float]:
        """Return the deviances and the AIC. The first three arguments are means over the rows."""
        deviance = 2 * self.unit * self.rows * loss
        null_deviance = 2 * self.unit * self.rows * null_loss
        aic = deviance - 2 * self.rows * saturated + 2 * n_terms
        return {"deviance": deviance, "null_deviance": null_deviance, "aic": aic}

    def describe_fit(self, statistics: dict[str, float]) -> list[str]:
        """Return the parts of a sentence that states whichever `fit_statistics` it is given."""
        titles = {"deviance": "deviance", "null_deviance": "null deviance", "aic": "AIC"}
        return [f"{titles[key]} {value:,.2f}" for key, value in statistics.items()]


class Binomial(GLM):
    """Logistic regression, for an outcome with two classes."""

    outcome = outcomes.EVENT
    ratio = "Odds ratio"
    estimator = "LogisticRegression"
    divergence_cure = "; or write `firth: true`, which keeps the estimates finite"
    title = "Logistic regression for the odds"

    def loss(self, terms: Terms, summary: Summary) -> Loss:
        order = [1 - terms.schema.event, terms.schema.event]
        other_name, event_name = (quoted(terms.schema.class_names[i]) for i in order)
        others, events = summary.rows[order].tolist()
        self.start = log(events / others)
        self.curvature = events * others / self.rows**2
        self.events = min(events, others)
        self.subject = f"{self.title} that {self.label} is {event_name} ({events:,.0f} rows) "
        self.subject += f"and not {other_name} ({others:,.0f})"
        return LogLoss(np.array(order))

    def category_problem(self, class_rows: Floats) -> str:
        if class_rows.all():
            return ""
        return "all the rows with {} have the same outcome, so an odds ratio would be 0 or infinite"


def log(value: float) -> float:
    return float(portable.log(np.array(value)))


def _outcome_is_constant(outcome: str, terms: Terms, summary: Summary) -> bool:
    """Return whether one class has every row, or a numeric outcome leaves nothing to explain."""
    if not summary.rows.all():
        return True
    numeric = [column.name for column in terms.schema.columns if not column.categories]
    varies = varying_columns(summary)
    constant = {name for name, differs in zip(numeric, varies, strict=True) if not differs}
    # A constant count other than 0 still gives different rates if the exposure varies.
    rates_vary = terms.exposure and terms.exposure not in constant and summary.overall_mean[-1]
    return outcome in constant and not rates_vary
