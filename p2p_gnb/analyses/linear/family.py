"""What one kind of regression gives the engine: a likelihood, its units, and its words."""

import math
from collections.abc import Iterable
from typing import ClassVar

from p2p_gnb.analyses.linear.terms import Terms
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.stats.linear.likelihood import Likelihood
from p2p_gnb.stats.summary import Summary


class Family:
    """One is made for each fit, from the totals of its rows.

    It is fitted in standard units, so that one tolerance and one fixed point suit any outcome: the
    linear predictor is `centre + scale * score`. Every member works these attributes out, and all
    sign what follows from them, so use `stats.portable` for logarithms.
    """

    ratio: ClassVar[str] = ""  # the title of an estimate's exponential, if that means anything
    has_intercept: ClassVar[bool] = True
    is_linear: ClassVar[bool] = False  # whether the Hessian is the same at every point
    robust_errors: ClassVar[str] = "HC0"
    aliased: ClassVar[str] = ""  # where a term may follow from others, if not in all the rows
    unbounded: ClassVar[str] = "separation"  # what it is called when an estimate is infinite
    perfect: ClassVar[str] = "some rows' {} is predicted perfectly"  # given the label's name

    likelihood: Likelihood
    subject: str  # opens the table's lead
    centre, scale = 0.0, 1.0
    start = 0.0  # the score that fits the intercept alone
    curvature = 1.0  # roughly that of the loss there
    events = math.inf  # how many there are of what is counted

    def __init__(self, terms: Terms, summary: Summary) -> None:
        """A subclass sets the rest, or raises `Unfit` if no terms could explain this outcome."""
        self.terms, self.summary, self.rows = terms, summary, math.fsum(summary.rows)
        self.size = self.rows  # the loss is a mean over so many

    def one_sided(self, rows: Floats) -> str:
        """Given a category's rows in each class, say if its estimate would be infinite.

        The sentence has `{}` in place of the category.
        """
        return ""

    def dispersion(self, loss: float, count: int) -> float:
        """What turns the inverse of the information into the covariance of `count` terms."""
        return 1.0

    def cluster_correction(self, count: int, clusters: int) -> float:
        """What robust variances are multiplied by if the rows are in clusters."""
        return 1.0

    def degrees(self, count: int, clusters: int) -> float:
        """The degrees of freedom of t. Where the dispersion is known, it is the normal."""
        return math.inf

    def saturated(self, rows: Rows) -> float:
        """The log-likelihood of a site's rows, if each were fitted exactly."""
        return 0.0

    def warnings(self, loss: float, count: int, is_robust: bool) -> Iterable[str]:
        return ()
