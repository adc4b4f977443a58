"""One site's part in the likelihood of a model with a random intercept for each group of rows.

A group's rows may be in any batches, so all the site's rows are in memory during a call. They must
be the same rows in every call. Rows that have no `groups` form one group: the site.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints, Rows, batches_of
from p2p_gnb.stats.likelihood import RowByRow, design_matrix, linear_predictors

_NODES = 21
_SHORT_STEP = 1e-7
_MAX_STEPS = 200


class Groups(NamedTuple):
    """A batch's groups: the `order` that sorts the rows by group, and each group's size in it."""

    order: Ints
    sizes: Ints

    @classmethod
    def of(cls, batch: Batch) -> "Groups":
        keys = np.zeros(batch.rows) if batch.groups is None else batch.groups
        return cls(np.argsort(keys, kind="stable"), np.unique(keys, return_counts=True)[1])

    def vary_in(self, values: Array) -> bool:
        """Return whether two rows of some group differ in `values`, which are not yet sorted."""
        group = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return bool(np.diff(values[self.order])[np.diff(group) == 0].any())

    def totals(self, values: Floats) -> Floats:
        """Sum values, whose last axis is the sorted rows, within each group."""
        return np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes, axis=-1)

    def spread(self, values: Floats) -> Floats:
        """Give each sorted row its group's value."""
        return np.repeat(values, self.sizes, axis=-1)


class _Grouped:
    """The base of both likelihoods, which sorts the rows by group."""

    def __init__(self, plain: RowByRow) -> None:
        self._plain = plain
        self._groups: Groups | None = None

    def _sorted(self, rows: Rows) -> tuple[Batch, Groups]:
        batch = Batch.join(batches_of(rows))
        self._groups = self._groups or Groups.of(batch)
        return batch if batch.groups is None else batch.take(self._groups.order), self._groups

    def scores(self, *arguments: object) -> NoReturn:
        raise NotImplementedError(
            "the rows of a group are not independent, so have no robust errors"
        )


class LinearMixed(_Grouped):
    """The `Likelihood` of generalised least squares, from sums that are made once.

    `ratio` is the variance between the groups over that within them.
    """

    def __init__(self, plain: RowByRow, rows: Rows) -> None:
        super().__init__(plain)
        self.ratio = 0.0
        batch, groups = self._sorted(rows)
        _, minus_outcomes = plain.loss.loss_and_slopes(np.zeros((1, batch.rows)), batch)
        columns = np.vstack([design_matrix(plain.design, batch), -minus_outcomes])
        self._sizes = groups.sizes
        self._means = groups.totals(columns) / groups.sizes  # (inputs and the outcome, groups)
        columns -= groups.spread(self._means)
        # A triangular factor keeps the digits that the cross-products of the columns would lose.
        self._within = np.asarray(np.linalg.qr(columns.T, mode="r")).T

    def _factors(self, ratio: float) -> tuple[Floats, Floats]:
        """Return F, where F F' is [X y]' V⁻¹ [X y]; and the rows that a group's mean is worth."""
        worth = self._sizes / (1 + ratio * self._sizes)
        return np.hstack([self._within, self._means * np.sqrt(worth)]), worth

    def reml_sums(self, basis: Floats, ratio: float) -> tuple[Floats, Floats, float]:
        """Return [X y]' V⁻¹ [X y], minus its slope in `ratio`, and the slope of log det V."""
        with_outcome = np.pad(basis, (0, 1))
        with_outcome[-1, -1] = 1
        factors, worth = self._factors(ratio)
        combined = with_outcome @ factors
        between = with_outcome @ self._means * worth
        return combined @ combined.T, between @ between.T, float(worth.sum())

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        factors, _ = self._factors(self.ratio)
        errors = weights @ factors[:-1] - factors[-1]
        return float(np.square(errors).sum()) / 2, errors @ factors[:-1].T

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        inputs = self._factors(self.ratio)[0][:-1]
        combined = inputs if basis is None else basis @ inputs
        return combined @ combined.T

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        return self.products(rows, basis)


class _Node(NamedTuple):
    """One node of the quadrature, in every group at once."""

    effects: Floats  # for each group, its intercept in standard deviations
    densities: Floats  # for each group, the node's weight times its posterior over that at the mode
    scores: Floats  # for each row
    slopes: Floats  # for each row


class MarginalLikelihood(_Grouped):
    """The `Likelihood` of a generalised linear mixed model, by adaptive Gauss-Hermite quadrature.

    Its weights have one more entry than the design has columns: the SD of the intercepts. The
    negative log-likelihood is `unit` times the loss. `rough_ratio` guesses at the variance of the
    intercepts times a row's curvature.
    """

    def __init__(self, plain: RowByRow, unit: float, rough_ratio: float) -> None:
        super().__init__(plain)
        self._unit = unit
        self._rough_ratio = rough_ratio
        self._modes: Floats | None = None  # the latest, from which the next search starts

    def products(self, rows: Rows, basis: Floats | None) -> Floats:
        """Return X' V⁻¹ X, and not X'X, since a few large groups say little about the intercept."""
        rough = LinearMixed(self._plain, rows)
        rough.ratio = self._rough_ratio
        return rough.products(rows, basis)

    def loss_and_gradient(self, rows: Rows, weights: Floats) -> tuple[float, Floats]:
        batch, groups = self._sorted(rows)
        loss_at_modes, nodes = self._quadrature(batch, groups, weights)
        integrals, in_sd = np.zeros((2, len(groups.sizes)))
        slopes = np.zeros(batch.rows)
        for node in nodes:
            integrals += node.densities
            in_sd += node.densities * node.effects * groups.totals(node.slopes)
            slopes += groups.spread(node.densities) * node.slopes
        slopes /= groups.spread(integrals)
        gradient = np.zeros(self._plain.design.size)
        for part, x in self._plain.design.slices(batch.values):
            gradient += x @ slopes[part]
        loss = float((loss_at_modes - np.log(integrals)).sum()) / self._unit
        return loss, np.append(gradient, (in_sd / integrals).sum())[None]

    def information(self, rows: Rows, weights: Floats, basis: Floats) -> Floats:
        """Return the Hessian by Louis's formula: its mean, less the gradient's variance."""
        batch, groups = self._sorted(rows)
        integrals = sum(node.densities for node in self._quadrature(batch, groups, weights)[1])
        x = basis[:, :-1] @ design_matrix(self._plain.design, batch)
        in_sd = basis[:, -1:]  # the SD is the coefficient of a column that holds the effects
        moments = np.zeros((3, batch.rows))  # of the curvature times the effect to the 0, 1 and 2
        mean_gradients = np.zeros((len(basis), len(groups.sizes)))
        squares = np.zeros((len(basis), len(basis)))
        for node in self._quadrature(batch, groups, weights)[1]:
            posterior = node.densities / integrals
            powers = posterior * node.effects ** np.arange(3)[:, None]
            moments += groups.spread(powers) * self._curvatures(node.scores, batch)
            gradients = groups.totals(x * node.slopes)
            gradients += in_sd * (node.effects * groups.totals(node.slopes))
            mean_gradients += gradients * posterior
            squares += gradients * posterior @ gradients.T
        cross = np.outer(x @ moments[1], in_sd)
        mean = x * moments[0] @ x.T + cross + cross.T + in_sd @ in_sd.T * moments[2].sum()
        return np.asarray(mean - self._unit * (squares - mean_gradients @ mean_gradients.T))

    def squared_residuals(self, rows: Rows, weights: Floats) -> Floats:
        """Return the sum of the squared residuals, and what the model expects it to be."""
        batch, groups = self._sorted(rows)
        fixed = linear_predictors(self._plain.design, weights[0, :-1], batch)
        modes, _ = self._find_modes(batch, groups, fixed, weights[0, -1])
        scores = fixed + groups.spread(weights[0, -1] * modes)
        _, slopes = self._loss_and_slopes(scores, batch)
        expected = self._curvatures(scores, batch).sum() / self._unit
        return np.array([slopes @ slopes, expected])

    def _loss_and_slopes(self, scores: Floats, batch: Batch) -> tuple[Floats, Floats]:
        losses, slopes = self._plain.loss.loss_and_slopes(scores[None], batch)
        return losses.ravel(), slopes.ravel()

    def _curvatures(self, scores: Floats, batch: Batch) -> Floats:
        return self._plain.loss.curvatures(scores[None], batch).ravel()

    def _quadrature(
        self, batch: Batch, groups: Groups, weights: Floats
    ) -> tuple[Floats, Iterator[_Node]]:
        """Return each group's negative log posterior at its mode, and the nodes around that."""
        sd = float(weights[0, -1])
        fixed = linear_predictors(self._plain.design, weights[0, :-1], batch)
        modes, precisions = self._find_modes(batch, groups, fixed, sd)
        widths = 1 / np.sqrt(precisions)

        def at(effects: Floats) -> tuple[Floats, Floats, Floats]:
            scores = fixed + groups.spread(sd * effects)
            losses, slopes = self._loss_and_slopes(scores, batch)
            return self._unit * groups.totals(losses) + np.square(effects) / 2, scores, slopes

        least, _, _ = at(modes)

        def nodes() -> Iterator[_Node]:
            for place, weight in _rule():
                effects = modes + place * widths
                loss, scores, slopes = at(effects)
                yield _Node(effects, weight * widths * np.exp(least - loss), scores, slopes)

        return least, nodes()

    def _find_modes(
        self, batch: Batch, groups: Groups, fixed: Floats, sd: float
    ) -> tuple[Floats, Floats]:
        """Return each group's likeliest effect, and the log posterior's curvature there.

        This is Newton's method, with a limit on each group's step that halves at each overshoot.
        """
        factor = self._unit * sd
        modes = np.zeros(len(groups.sizes)) if self._modes is None else self._modes
        limits = np.full(len(modes), 2 / max(abs(sd), 0.5))
        steps = np.zeros(len(modes))
        for _ in range(_MAX_STEPS):
            scores = fixed + groups.spread(sd * modes)
            gradients = factor * groups.totals(self._loss_and_slopes(scores, batch)[1]) + modes
            precisions = factor * sd * groups.totals(self._curvatures(scores, batch)) + 1
            limits = np.where(gradients * steps < 0, np.abs(steps) / 2, 1.5 * limits)
            steps = np.clip(gradients / precisions, -limits, limits)
            modes = modes - steps
            if np.abs(steps).max(initial=0) < _SHORT_STEP:
                break
        self._modes = modes
        return modes, precisions


@cache
def _rule() -> list[tuple[float, float]]:
    """Return the places and weights that integrate a function shaped like the normal density."""
    places, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    weights = weights * np.exp(np.square(places) / 2) / np.sqrt(2 * np.pi)
    return list(zip(places.tolist(), weights.tolist(), strict=True))
