"""`fixed: site`: an intercept for each site, which that site works out alone and never sends.

At any coefficients, a site finds the intercept that fits its own rows best, and reports its loss
there. This *profile* likelihood has the same optimum and the same standard errors as a model with a
term for each site.
"""

import math
from collections.abc import Collection
from functools import partial

import numpy as np

from p2p_gnb.analyses import own_cells
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear import inference
from p2p_gnb.analyses.linear.checks import CannotFit
from p2p_gnb.analyses.linear.fitting import Account, Method, RegressionFit
from p2p_gnb.analyses.linear.inference import Optimum
from p2p_gnb.analyses.linear.model import Family
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Batch, Floats, Ints, M, Rows
from p2p_gnb.config.settings import FEWEST_SITES
from p2p_gnb.sections import Medium, Section, significant
from p2p_gnb.stats.likelihood import Likelihood, RowByRow, Summariser, weighted
from p2p_gnb.stats.losses import Loss
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import Reals
from p2p_gnb.util.text import counted

_SITES_SUM = "sites with an intercept"
_CELLS_SUM = "people at sites with an intercept"
_MEAN_SUM = "mean intercept"

_FAR_SCORE = 700.0  # no finite fit has a score so far out
_NEARLY_INFINITE = 30.0  # log-odds that stand in for an infinite intercept
_LONGEST_STEP = 2.0
_SHORT_STEP = 1e-7  # after which the loss is a parabola, to 14 digits
_MAX_STEPS = 500


class SiteIntercepts(Method):
    """Fits a generalised linear model in which each site has its own intercept.

    A site whose rows all have one outcome has an infinite intercept. As in conditional logistic
    regression, it then says nothing about any effect.
    """

    has_intercept = False
    statistics: Collection[str] | None = ("deviance", "aic")

    def __init__(self) -> None:
        self.sites_with_rows = 0
        self.sites_left_out = 0  # of those, how many have an infinite intercept
        self._own_rows = 0  # or 0, if this site has no finite intercept
        self._own_intercept = 0.0

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        sites = (
            "how many sites have only one outcome, and the cross-products within sites (from "
            "which, if the sites are few, a member can work out their sizes and means)"
        )
        mean = "the mean of the sites' intercepts, and the share of the rows at sites that have one"
        return [
            *super().releases(n_inputs, n_versions),
            Release(_SITES_SUM, (sites,), 2),
            own_cells.release(_CELLS_SUM, "in a category at the other sites", 2 * n_inputs + 1),
            Release(_MEAN_SUM, (mean,), 2),
        ]

    def check(self, cohort: Cohort, family: Family, rows: Rows) -> None:
        has_rows, is_finite = self._judge_own_rows(family, rows)
        own = np.array([has_rows, is_finite], float)
        with_rows, finite = map(round, cohort.total(_SITES_SUM, Reals.given(own)))
        self.sites_with_rows = with_rows
        self.sites_left_out = with_rows - finite
        family.site_intercepts = with_rows
        remove = "remove `fixed: site`"
        if not finite:
            detail = "each site's own intercept explains all its rows"
            raise CannotFit.because("one outcome at each site", detail, remove)
        if family.rows <= with_rows + len(family.terms.estimated):
            detail = f"{counted(with_rows, 'site')} and {counted(int(family.rows), 'row')}"
            raise CannotFit.because("too few rows for each site's intercept", detail, remove)
        if not self.sites_left_out or cohort.least == 1:
            return
        if cohort.hides_site_totals and finite < min(FEWEST_SITES, cohort.members):
            raise own_cells.refusal(
                f"only {counted(finite, 'site')} would add to this fit, which shows a site's own "
                "totals: at any other, every row has the same outcome",
                "write `random: site` in place of `fixed: site`, which uses every site",
            )
        schema = family.terms.schema
        counts = own_cells.category_counts(schema, rows) * is_finite
        names = own_cells.category_names(schema)
        names = [f"{name}, at the sites that have both outcomes" for name in names]
        hint = f"merge that category with another, or {remove}"
        own_cells.refuse_small(cohort, _CELLS_SUM, names, counts, hint)

    def _judge_own_rows(self, family: Family, rows: Rows) -> tuple[bool, bool]:
        """Return whether this site has rows, and whether it has a finite intercept."""
        assert isinstance(family.likelihood, RowByRow)
        n_rows, rising, falling = rows.reduce(partial(_pulls, family.likelihood.loss)).tolist()
        return n_rows > 0, bool(rising and falling)

    def likelihood(self, family: Family, plain: Likelihood) -> Likelihood:
        assert isinstance(plain, RowByRow)
        return ProfileLikelihood(plain, family.start)

    def own_weights(self, dataset: Dataset, weights: Floats) -> Floats:
        assert isinstance(dataset.likelihood, ProfileLikelihood)
        return dataset.likelihood.with_intercept(dataset.rows, weights)

    def shared_intercept(self, cohort: Cohort, family: Family, optimum: Optimum) -> float:
        """Return the mean of the sites' finite intercepts, each weighted by its site's rows."""
        each = list(map(self.own_weights, optimum.datasets, optimum.weights))
        weights = np.mean(each, axis=0)[0]
        likelihood = optimum.datasets[0].likelihood
        assert isinstance(likelihood, ProfileLikelihood)
        self._own_rows = likelihood.rows_that_count
        self._own_intercept = inference.in_column_units(family, weights, 0 * weights)[-1]
        own = np.array([1, weights[-1]]) * self._own_rows / family.rows
        share, total = cohort.total(_MEAN_SUM, Reals.given(own)).tolist()
        return family.scale * total / share if share else 0.0

    def describe(self, cohort: Cohort, fit: RegressionFit, account: Account) -> None:
        account.site_adjustment = "each has its own intercept, which stays there"
        if self.sites_left_out:
            account.warnings.append(
                f"at {self.sites_left_out} of the {self.sites_with_rows} sites every row has the "
                "same outcome. Such a site has no finite intercept, and its rows, though counted, "
                "add nothing to the estimates"
            )
        text = f"This site's intercept is {significant(self._own_intercept)}."
        if not self._own_rows:
            text = (
                "This site has no intercept, and added nothing to the estimates: it has no "
                "complete rows, or they all have the same outcome."
            )
        account.sections.append(
            Section("own-intercept", "At this site", text, (), Medium.BOTH, local=True)
        )


def _pulls(loss: Loss, batch: Batch) -> Ints:
    """Count a batch's rows, then those that pull the intercept up, then those that pull it down.

    The best intercept is finite if there are some of both.
    """
    far = np.full((1, batch.rows), _FAR_SCORE)
    _, at_low = loss.loss_and_slopes(-far, batch)
    _, at_high = loss.loss_and_slopes(far, batch)
    return np.array([batch.rows, np.count_nonzero(at_low < 0), np.count_nonzero(at_high > 0)])


def centred(basis: Floats, totals: Floats) -> Floats:
    """Return a basis whose combinations have a mean of 0, given a total of each design column.

    The totals may be weighted. The last is the constant's, and so is the sum of the weights.
    """
    moved = basis.copy()
    if totals[-1] > 0:
        moved[:, -1] -= basis @ totals / totals[-1]
    return moved


class ProfileLikelihood:
    """The `Likelihood` of one site's rows at their own best intercept.

    The rows must be the same in every call. The constant's weight is ignored.
    """

    def __init__(self, plain: RowByRow, start: float) -> None:
        self._plain = plain
        self._intercept = start  # the latest, from which the next search starts
        self._pulls: list[int] = []
        self._slopes: Floats | None = None  # at which `_latest` was found
        self._latest = 0.0, np.zeros(0), np.zeros(0)

    @property
    def rows_that_count(self) -> int:
        """The site's rows, or 0 if its intercept is infinite. It is set by any call at weights."""
        n_rows, rising, falling = self._pulls
        return n_rows if rising and falling else 0

    def with_intercept(self, rows: Rows, weights: Floats) -> Floats:
        """Return the weights with this site's best intercept as the constant's."""
        self._profile(rows, weights)
        return np.append(weights[:, :-1], self._intercept)[None]

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        loss, gradient, _ = self._profile(rows, weights)
        return loss, gradient[None]

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        """Return the cross-products about this site's own means.

        A site with an infinite intercept adds its own too. Otherwise, subtracting this total from
        another analysis's would show that site's.
        """
        identity = np.eye(self._plain.design.size)
        totals = rows.reduce(partial(_column_totals, self._plain))
        # The constant is carried along, to take out what rounding leaves of the means.
        basis = np.vstack([centred(identity if basis is None else basis, totals), identity[-1]])
        products = self._plain.products(rows, basis)
        left = products[-1, :-1]
        return np.asarray(products[:-1, :-1] - np.outer(left, left) / (products[-1, -1] or 1))

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        return self._plain.information(rows, *self._own(rows, weights, basis))

    def scores(self, rows: Rows, weights: Floats, basis: Floats, summarise: Summariser[M]) -> M:
        return self._plain.scores(rows, *self._own(rows, weights, basis), summarise)

    def _own(self, rows: Rows, weights: Floats, basis: Floats) -> tuple[Floats, Floats]:
        """Return the weights and the basis at which the plain likelihood gives the profile's."""
        _, _, cross = self._profile(rows, weights)
        own_basis = centred(basis, cross) if self.rows_that_count else np.zeros_like(basis)
        return self.with_intercept(rows, weights), own_basis

    def _profile(self, rows: Rows, weights: Floats) -> tuple[float, Floats, Floats]:
        """Return the loss, the gradient, and the Hessian's row for the constant."""
        slopes = weights[0, :-1]
        if self._slopes is None or (slopes != self._slopes).any():
            _, _, cross = self._latest
            if self._slopes is not None and cross[-1] > 0:  # start where the last fit points
                self._intercept -= float(cross[:-1] @ (slopes - self._slopes) / cross[-1])
            self._latest = self._search(rows, slopes)
            self._slopes = slopes
        return self._latest

    def _search(self, rows: Rows, slopes: Floats) -> tuple[float, Floats, Floats]:
        """Find the best intercept by Newton's method, with a limit that halves on overshooting."""
        self._pulls = self._pulls or rows.reduce(partial(_pulls, self._plain.loss)).tolist()
        if not self.rows_that_count:
            self._intercept = _NEARLY_INFINITE if self._pulls[1] else -_NEARLY_INFINITE
            return 0.0, np.zeros(len(slopes) + 1), np.zeros(len(slopes) + 1)
        limit, previous = _LONGEST_STEP, 0.0
        for _ in range(_MAX_STEPS):
            weights = np.append(slopes, self._intercept)[None]
            sums = rows.reduce(partial(_derivatives, self._plain, weights))
            loss, (gradient, cross) = float(sums[0]), sums[1:].reshape(2, -1)
            step = float(gradient[-1]) / max(float(cross[-1]), 1e-300)
            if step * previous < 0:
                limit = abs(previous) / 2
            elif abs(previous) == limit:
                limit *= 1.5
            step = math.copysign(min(abs(step), limit), step)
            self._intercept -= step
            previous = step
            if abs(step) < _SHORT_STEP:
                break
        return loss - step * float(gradient[-1]) / 2, gradient - step * cross, cross


def _column_totals(plain: RowByRow, batch: Batch) -> Floats:
    totals = np.zeros(plain.design.size)
    for part, x in plain.slices(batch):
        totals += weighted(x, part).sum(axis=1)
    return totals


def _derivatives(plain: RowByRow, weights: Floats, batch: Batch) -> Floats:
    """Return a batch's loss, its gradient, and its Hessian's row for the constant, end to end."""
    loss, vectors = 0.0, np.zeros((2, plain.design.size))
    for part, x in plain.slices(batch):
        scores = weights @ x
        losses, slopes = plain.loss.loss_and_slopes(scores, part)
        loss += weighted(losses, part).sum()
        vectors += weighted(np.vstack([slopes, plain.loss.curvatures(scores, part)]), part) @ x.T
    return np.append(loss, vectors)
