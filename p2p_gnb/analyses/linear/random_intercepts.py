"""`random`: a normally distributed intercept for each site, or for each group within a site.

No group spans two sites, so the likelihood, with each group's intercept integrated out, is a sum of
the sites' own. A linear model has that integral in closed form, and is fitted by REML. Any other is
integrated by adaptive Gauss-Hermite quadrature. Both give the estimates of R's lme4. No group's own
figures are sent, though many rounds can show those of a group that has a size of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.effects import Effect
from p2p_gnb.analyses.linear import fitting
from p2p_gnb.analyses.linear.checks import CannotFit
from p2p_gnb.analyses.linear.fitting import MAX_ROUNDS, Account, Method, RegressionFit
from p2p_gnb.analyses.linear.inference import Optimum
from p2p_gnb.analyses.linear.keys import SITE
from p2p_gnb.analyses.linear.model import Basis, Family
from p2p_gnb.analyses.rounds import Dataset
from p2p_gnb.batch import Batch, Floats, Rows, batches_of
from p2p_gnb.sections import significant
from p2p_gnb.stats.likelihood import Likelihood, RowByRow
from p2p_gnb.stats.mixed import Groups, LinearMixed, MarginalLikelihood
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import FINE_BYTES, Reals, symmetric, upper_half
from p2p_gnb.util.text import counted, quoted

_GROUPS_SUM = "groups"
_REML_SUM = "variance round"
_DISPERSION_SUM = "dispersion"

_FEW_GROUPS = 5
_START_SD = 0.5
_TOL = 1e-9  # the quadrature's gradient is no more exact than this
_MAX_REML_ROUNDS = 200
_MAX_RATIO = 1e12  # of the variance between groups to that within them
_OVERDISPERSED = 1.2  # beyond this, standard errors are a tenth too small


class _RandomIntercepts(Method):
    """What the two kinds of mixed model share. `name` is `SITE` or that of the groups' column.

    Standard errors are the model's. Unless `is_trusted`, the fit is refused where they are known to
    be too small.
    """

    allows_firth = False
    statistics = ()

    def __init__(self, name: str, is_trusted: bool) -> None:
        self.name = name
        self.is_trusted = is_trusted
        self.n_groups = 0

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        reveals = (
            "how many groups have a random intercept, at how many sites the outcome varies within "
            "one, and the cross-products between them (from which, over the rounds, a member can "
            "work out each group's size and means, if the groups are few)"
        )
        return [
            Release(_GROUPS_SUM, (reveals,), 3),
        ]

    def check(self, cohort: Cohort, family: Family, rows: Rows) -> None:
        batch = Batch.join(batches_of(rows))
        groups = Groups.of(batch)
        outcomes = batch.labels if family.terms.schema.class_names else batch.values[-1]
        own = [len(groups.sizes), _has_unmodelled_repeats(batch, groups), groups.vary_in(outcomes)]
        totals = cohort.total(_GROUPS_SUM, Reals.given(np.array(own, float)))
        self.n_groups, sites_with_repeats, sites_that_vary = map(round, totals)
        where = f"the complete rows have {counted(self.n_groups, 'value')} of {quoted(self.name)}"
        if self.n_groups == 1:
            raise CannotFit.because("a single group", where, "remove `random`")
        if self.n_groups == family.rows and not family.is_count:
            hint = "name a column that several rows share, or remove `random`"
            raise CannotFit.because("one row in each group", where, hint)
        if not sites_that_vary and not family.is_count:
            detail = f"the outcome never varies within a {quoted(self.name)}"
            hint = "keep one row for each group, and remove `random`"
            raise CannotFit.because("one outcome in each group", detail, hint)
        if sites_with_repeats and not self.is_trusted:
            raise _too_small("some people have several rows", "give `random` the column of the id")

    def _describe(self, sd: float, estimator: str, account: Account) -> None:
        if self.name == SITE:
            account.methods.append("random intercept")
            account.site_adjustment = "each has a random intercept"
        else:
            account.methods.append(f"random intercept for {quoted(self.name)}")
            account.notes.append(f"Each {quoted(self.name)} within a site has a random intercept.")
        term = f"sd({self.name})"
        account.rows.append(Effect(term, sd))
        note = f"{term} is the SD of the {counted(self.n_groups, 'intercept')}, by {estimator}."
        if self.n_groups < _FEW_GROUPS:
            note += " So few give only a rough SD."
        account.notes.append(note)


def _has_unmodelled_repeats(batch: Batch, groups: Groups) -> bool:
    """Return whether some person has several rows, and yet the groups are not the people."""
    people = len(np.unique(batch.positions))
    are_the_people = people == len(groups.sizes) and not groups.vary_in(batch.positions)
    return people < batch.rows and not are_the_people


def _too_small(cause: str, cure: str) -> CannotFit:
    hint = f"{cure}; or write `errors: model`, to accept them"
    return CannotFit.because("the standard errors would be too small", cause, hint)


class Quadrature(_RandomIntercepts):
    """Fits a generalised linear mixed model by maximum likelihood. The SD is one more parameter."""

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        return [
            *super().releases(n_inputs, n_versions),
            *rounds.releases(n_inputs + 1, MAX_ROUNDS, fits=n_versions),
            Release(_DISPERSION_SUM, ("for counts, the sum of the squared residuals",), 2),
        ]

    def likelihood(self, family: Family, plain: Likelihood) -> Likelihood:
        assert isinstance(plain, RowByRow)
        return MarginalLikelihood(plain, family.unit, _START_SD**2 * family.curvature * family.unit)

    def solve(
        self, cohort: Cohort, family: Family, basis: Basis, datasets: Sequence[Dataset]
    ) -> Optimum:
        # The groups say about as much of the SD as of the intercept, so the two share a scale.
        scale = basis.matrix[0, -1]
        with_sd = np.pad(basis.matrix, (0, 1))
        with_sd[-1, -1] = scale
        start = np.append(fitting.null_point(family, basis), _START_SD / scale)
        optimum = fitting.minimise(cohort, family, with_sd, datasets, start, max(basis.tol, _TOL))
        # An SD and its negative fit alike. Imputations are averaged, so they need the same sign.
        points = [np.append(point[:-1], abs(point[-1])) for point in optimum.points]
        return optimum._replace(points=points)

    def describe(self, cohort: Cohort, fit: RegressionFit, account: Account) -> None:
        weights = fit.optimum.weights
        if fit.family.is_count and not self.is_trusted:
            _check_dispersion(cohort, fit.family, fit.optimum.datasets[0], weights[0])
        sd = math.fsum(each[0, -1] for each in weights) / len(weights)
        sd = round(sd, 7)  # so that an estimate of 0 reads as 0
        self._describe(sd, "maximum likelihood", account)


def _check_dispersion(cohort: Cohort, family: Family, dataset: Dataset, weights: Floats) -> None:
    """Raise `CannotFit` if counts vary clearly more, within their groups, than a Poisson's do."""
    likelihood, rows = dataset
    assert isinstance(likelihood, MarginalLikelihood)
    own = likelihood.squared_residuals(rows, weights) / family.rows
    observed, expected = cohort.total(_DISPERSION_SUM, Reals.given(own)).tolist()
    by_chance = 3 * math.sqrt(2 / family.rows + 1 / family.events)
    if observed > (_OVERDISPERSED + by_chance) * expected:
        raise _too_small(
            f"the counts vary about {significant(observed / expected)} times as much as a Poisson "
            "model allows",
            "write `fixed: site` in place of `random`, which has robust errors",
        )


class _Bracket(NamedTuple):
    """A search for the variance ratio at which the slope of the REML criterion is 0.

    `low` and `high` enclose it. `excess` is the `_excess` at the `previous` ratio.
    """

    ratio: float = 0.0  # to try next
    is_done: float = 0.0
    low: float = 0.0
    high: float = math.inf
    previous: float = 0.0
    excess: float = 0.0

    def after(self, excess: float) -> "_Bracket":
        """Return the next state, by the secant method if that stays inside the bracket."""
        ratio = self.ratio
        if self.is_done or (excess >= 0 and not ratio) or ratio >= _MAX_RATIO:
            return self._replace(is_done=True)
        low, high = (self.low, ratio) if excess >= 0 else (ratio, self.high)
        guess = math.nan
        if ratio and excess != self.excess:
            guess = ratio - excess * (ratio - self.previous) / (excess - self.excess)
        if not low < guess <= high:
            guess = (low + high) / 2 if high < math.inf else max(4 * low, _START_SD**2)
        is_done = abs(guess - ratio) <= 1e-7 * ratio
        return _Bracket(min(guess, _MAX_RATIO), is_done, low, high, ratio, excess)


class _Products(NamedTuple):
    """The sums behind the REML criterion's slope, as `LinearMixed.reml_sums` gives them."""

    weighted: Floats
    between: Floats
    trace: float


class REML(_RandomIntercepts):
    """Fits a linear mixed model by restricted maximum likelihood.

    Each round tries one ratio of the variance between groups to that within them. At any ratio, the
    coefficients are those of generalised least squares.
    """

    def __init__(self, name: str, is_trusted: bool) -> None:
        super().__init__(name, is_trusted)
        self._ratios: list[float] = []

    def releases(self, n_inputs: int, n_versions: int) -> list[Release]:
        reveals = "in each round, those cross-products with the groups weighted anew by their sizes"
        size = n_versions * (1 + (n_inputs + 1) * (n_inputs + 2))
        update = n_versions * (len(_Bracket._fields) + n_inputs)
        declared = Release(_REML_SUM, (reveals,), size, _MAX_REML_ROUNDS, update)
        return [*super().releases(n_inputs, n_versions), declared]

    def solve(
        self, cohort: Cohort, family: Family, basis: Basis, datasets: Sequence[Dataset]
    ) -> Optimum:
        plain = family.likelihood
        assert isinstance(plain, RowByRow)
        models = [LinearMixed(plain, rows) for _, rows in datasets]
        searches = [_Bracket()] * len(models)
        for _ in range(_MAX_REML_ROUNDS):
            searches, points = _reml_round(cohort, family, basis.matrix, models, searches)
            if is_done := all(search.is_done for search in searches):
                break
        self._ratios = [search.ratio for search in searches]
        fitted = []
        for model, ratio, (_, rows) in zip(models, self._ratios, datasets, strict=True):
            model.ratio = ratio
            fitted.append(Dataset(model, rows))
        return Optimum(basis.matrix, points, fitted, 1.0, 0 if is_done else _MAX_REML_ROUNDS)

    def describe(self, cohort: Cohort, fit: RegressionFit, account: Account) -> None:
        family = fit.family
        residual_variance = family.dispersion(fit.inference.loss, fit.n_parameters)
        sds = [math.sqrt(ratio * residual_variance) for ratio in self._ratios]
        self._describe(family.scale * math.fsum(sds) / len(sds), "REML", account)


class _Round(NamedTuple):
    searches: list[_Bracket]
    points: list[Floats]


def _reml_round(
    cohort: Cohort,
    family: Family,
    basis: Floats,
    models: Sequence[LinearMixed],
    searches: Sequence[_Bracket],
) -> _Round:
    """Try each search's ratio. Return where the searches go next, and the estimates so far."""
    own = []
    for model, search in zip(models, searches, strict=True):
        weighted, between, trace = model.reml_sums(basis, search.ratio)
        size = family.size
        own.append(
            _Products(upper_half(weighted) / size, upper_half(between) / size**2, trace / size)
        )
    totals = cohort.total(_REML_SUM, Reals.given(own, 2 * FINE_BYTES))

    def decide() -> _Round:
        decided = _Round([], [])
        for search, total in zip(searches, totals, strict=True):
            excess, point = _excess(total, family.rows)
            decided.searches.append(search.after(excess))
            decided.points.append(point)
        return decided

    return cohort.agree(_Round(list(searches), [basis[:, 0]] * len(models)), decide)


def _excess(total: _Products, rows: float) -> tuple[float, Floats]:
    """Return how far a ratio is above its REML estimate, roughly in proportion; and the estimates.

    That is the groups' variance that the ratio implies, over the one in the residuals, minus 1.
    """
    weighted, between = symmetric(total.weighted), symmetric(total.between)
    inverse = np.linalg.inv(weighted[:-1, :-1])
    point = inverse @ weighted[-1, :-1]
    residual = np.append(-point, 1)
    variance = float(residual @ weighted @ residual) / (rows - len(point))
    implied = (total.trace - float((inverse * between[:-1, :-1]).sum())) * variance
    observed = float(residual @ between @ residual)
    if not observed > 0 or not implied > 1e-12 * total.trace * variance:
        return 0.0, point  # the terms leave nothing between the groups
    return implied / observed - 1, point
