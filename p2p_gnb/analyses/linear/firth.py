"""`firth: true`: logistic regression with Firth's penalty, which keeps every estimate finite.

The penalty is half the log-determinant of the information. Its optimum is that of a plain fit in
which each row gains h/2 of an event and h/2 of a non-event, where h is the row's leverage. So each
round sums the information, from which a site works out its own leverages, and then takes one Newton
step on those *augmented* rows. The standard errors are theirs too, as in R's logistf.

A matrix in every round would give away anyone who is alone in a pair of categories, so an analysis
that uses this has `min_count` check every pair.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear.fitting import Account, Method, RegressionFit, null_point
from p2p_gnb.analyses.linear.inference import Information, Optimum, site_information
from p2p_gnb.analyses.linear.model import Basis, Family
from p2p_gnb.analyses.linear.site_intercepts import SiteIntercepts, centred
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Batch, Floats, Rows, batches_of
from p2p_gnb.stats.likelihood import RowByRow, design_matrix, weighted
from p2p_gnb.stats.losses import LogLoss
from p2p_gnb.stats.optimisers import weights_from_basis
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals, symmetric, upper_half

_LEVERAGE_SUM = "information for leverages"
_STEP_SUM = "penalised round"

_MAX_ROUNDS = 500
_LONGEST_STEP = 1.0  # in any standardised coefficient
_SHORT_STEP = 1e-9


class Firth(Method):
    """Fits a logistic regression by Firth's penalised likelihood."""

    cures_separation = True
    statistics: Collection[str] | None = ()

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        reveals = "in each round, the curvature of the log-likelihood, with and without its penalty"
        pairs = n_inputs * (n_inputs + 1) // 2
        step_size, update = n_versions * (2 + n_inputs + pairs), n_versions * n_inputs
        return [
            *super().releases(n_inputs, n_versions),
            Release(_LEVERAGE_SUM, (reveals,), n_versions * pairs, _MAX_ROUNDS),
            Release(_STEP_SUM, (), step_size, _MAX_ROUNDS, update),
        ]

    def solve(
        self, cohort: Cohort, family: Family, basis: Basis, datasets: Sequence[Dataset]
    ) -> Optimum:
        sites = [_Augmenter(self, family, basis.matrix, rows) for _, rows in datasets]
        points = [null_point(family, basis)] * len(sites)
        steps = [np.zeros_like(point) for point in points]
        for number in range(1, _MAX_ROUNDS + 1):
            augmented, steps = _round(cohort, family, basis.matrix, sites, points, steps)
            points = [point - step for point, step in zip(points, steps, strict=True)]
            cohort.progress("fitting with Firth's penalty", number / (number + 10))
            if is_done := np.abs(steps).max() < max(_SHORT_STEP, 100 * basis.tol):
                break
        cohort.progress("fitting with Firth's penalty", 1)
        return Optimum(basis.matrix, points, augmented, rounds_ran_out=0 if is_done else number)

    def describe(self, cohort: Cohort, fit: RegressionFit, account: Account) -> None:
        super().describe(cohort, fit, account)
        account.methods.append("Firth's penalty")
        account.notes.append("The estimates have Firth's penalty, which keeps them finite.")
        if fit.specification.is_robust:
            account.notes.append("Any robust standard error below the model's is raised to that.")


class FirthWithinSites(Firth, SiteIntercepts):
    """Firth's penalty with `fixed: site`. It keeps the sites' intercepts finite too."""

    def _judge_own_rows(self, family: Family, rows: Rows) -> tuple[bool, bool]:
        has_rows, _ = super()._judge_own_rows(family, rows)
        return has_rows, has_rows


def _round(
    cohort: Cohort,
    family: Family,
    basis: Floats,
    sites: Sequence["_Augmenter"],
    points: Sequence[Floats],
    previous: Sequence[Floats],
) -> tuple[list[Dataset], list[Floats]]:
    """Return each version's augmented rows at its point, and the Newton step to subtract."""
    pairs = list(zip(sites, points, strict=True))
    own = [upper_half(site.information(point)) / family.size for site, point in pairs]
    totals = cohort.total(_LEVERAGE_SUM, Reals.given(own, FINE_BYTES))
    augmented = [
        site.augmented(point, np.linalg.inv(symmetric(total)) / family.size)
        for (site, point), total in zip(pairs, totals, strict=True)
    ]
    own_parts = [
        site_information(family, Optimum(basis, [point], [dataset]))
        for dataset, point in zip(augmented, points, strict=True)
    ]
    parts = cohort.total(_STEP_SUM, Reals.given(own_parts, FINE_BYTES))
    return augmented, cohort.agree(
        list(points), lambda: list(map(partial(_next_step, basis), parts, previous))
    )


def _next_step(basis: Floats, information: Information, previous: Floats) -> Floats:
    """Return Newton's step, shortened where a sparse category would make it overshoot.

    A step that turns back goes at most halfway, so that two cannot undo each other for ever.
    """
    _, step = information.newton()
    step = step / max(1.0, float(np.abs(step @ basis).max()) / _LONGEST_STEP)
    back = -float(step @ previous)
    if 2 * back > previous @ previous:
        step *= previous @ previous / (2 * back)
    return step


class _ShareLoss(NamedTuple):
    """The logistic loss of rows that are each partly an event. The share is their last value."""

    def loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[Floats, Floats]:
        shares = batch.values[-1]
        log_odds_plus_one = np.maximum(scores, 0) + np.log1p(np.exp(-np.abs(scores)))
        return log_odds_plus_one - shares * scores, np.exp(scores - log_odds_plus_one) - shares

    def curvatures(self, scores: Floats, batch: Batch) -> Floats:
        return LogLoss(np.arange(2)).curvatures(scores, batch)


class _Augmenter:
    """Works out the leverages of one version of a site's rows, which it holds in memory."""

    def __init__(self, method: Method, family: Family, basis: Floats, rows: Rows) -> None:
        self._method = method
        self._family = family
        self._basis = basis
        self._rows = rows
        self._latest: Dataset | None = None

    def information(self, point: Floats) -> Floats:
        """Return the site's part of the information of the rows as they are."""
        _, combined, _ = self._scaled_inputs(point)
        return combined @ combined.T

    def augmented(self, point: Floats, inverse: Floats) -> Dataset:
        """Return the augmented rows, given the inverse of all sites' information."""
        batch, combined, curvatures = self._scaled_inputs(point)
        leverages = np.einsum("ij,ij->j", inverse @ combined, combined)
        if not self._method.has_intercept:  # the site's own intercept has a leverage too
            leverages += curvatures / (curvatures.sum() or 1)
        own_weights = weighted(np.ones(batch.rows), batch)
        events = own_weights * (batch.labels == self._family.terms.schema.event) + leverages / 2
        row_weights = own_weights + leverages
        values = np.vstack([batch.values, events / row_weights])
        plain = RowByRow(self._family.terms.design, _ShareLoss())
        likelihood = self._method.likelihood(self._family, plain)
        self._latest = Dataset(likelihood, batch._replace(values=values, row_weights=row_weights))
        return self._latest

    def _scaled_inputs(self, point: Floats) -> tuple[Batch, Floats, Floats]:
        """Return the rows, their combinations times the root of their curvatures, and those."""
        batch = Batch.join(batches_of(self._rows))
        weights = weights_from_basis(self._basis, point)
        if self._latest:
            weights = self._method.own_weights(self._latest, weights)
        x = design_matrix(self._family.terms.design, batch)
        curvatures = weighted(_ShareLoss().curvatures(weights[0] @ x, batch), batch)
        basis = self._basis if self._method.has_intercept else centred(self._basis, x @ curvatures)
        return batch, basis @ x * np.sqrt(curvatures), curvatures
