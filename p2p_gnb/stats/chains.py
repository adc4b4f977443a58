"""One site's chains of imputed values, and the models that they are drawn from.

A numeric feature is drawn from a linear regression on all the other inputs, whose coefficients are
first drawn from their posterior. To its prediction is added the residual of a row at the same site
that has a similar one, so that a skewed feature stays skewed.

A categorical or 0/1 feature is drawn from a multinomial logistic regression. That takes one Newton
step in each round, with a Hessian that is approximated from X'X, because a true one in every round
would show anyone who is alone in a pair of categories. Each site adds noise to its gradient, which
makes the step a draw from the posterior.

Every member derives the same models from the totals, up to rounding. The values are secret.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints
from p2p_gnb.config.schema import Schema
from p2p_gnb.stats.draws import SecretDraws, seeded_normal
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.statistic import symmetric, upper_half

_RIDGE = 1e-9  # of each mean square, so that collinear inputs do no harm
_LOCAL_PRIOR = 2.0  # in rows: a site with few draws its first values from the pooled distribution
_PRIOR_PRECISION = 0.1  # of a logistic coefficient, which keeps it finite under separation
_LONGEST_STEP = 1.5  # in any logistic coefficient
_FEWEST_DONORS = 30  # a site with fewer known values draws normal residuals
_NEAREST_DONORS = 10
_NORMAL_SHARE = (
    0.3  # of a residual's SD, so that each redrawn row changes even if its donor does not
)
_CURVATURE_NOISE = 0.1  # relative: a step needs only a rough curvature


class Encoding(NamedTuple):
    """How a feature becomes inputs that have a mean of 0 over all sites.

    A numeric feature is standardised. Otherwise it has `levels`, with these `shares` of the rows,
    and an input for each level but the first.
    """

    levels: Floats
    shares: Floats
    mean: float = 0.0
    sd: float = 1.0

    @classmethod
    def of_features(cls, schema: Schema, summary: Summary) -> list["Encoding"]:
        encodings = {}
        for place, index in enumerate(schema.numeric):
            mean, variance = summary.overall_mean[place], summary.overall_variance[place]
            if summary.is_binary[place]:
                encodings[index] = cls(np.arange(2.0), np.array([1 - mean, mean]))
            elif variance:
                encodings[index] = cls(np.empty(0), np.empty(0), mean, np.sqrt(variance))
            else:
                encodings[index] = cls(np.array([mean]), np.ones(1))
        for index, by_class in zip(schema.categorical, summary.categories, strict=True):
            counts = by_class.sum(axis=0)
            levels = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
            encodings[index] = cls(levels.astype(float), counts[levels] / counts.sum())
        return [encodings[index] for index in sorted(encodings)]

    @property
    def is_numeric(self) -> bool:
        return not len(self.levels)

    def inputs(self, values: Floats) -> Floats:
        """Return the inputs of some rows, as (inputs, rows). A missing value gives zeros."""
        if self.is_numeric:
            return np.nan_to_num((values[None] - self.mean) / self.sd)
        centred = (values == self.levels[1:, None]) - self.shares[1:, None]
        return np.where(np.isnan(values), 0, centred)


class ChainSums(NamedTuple):
    """What a round sums for one chain. All are means over the rows of all sites."""

    products: Floats  # the upper triangle of X'X
    # For each incomplete categorical feature: (levels, inputs).
    gradients: list[Floats]
    curvatures: list[Floats]  # the diagonals of the Hessian


class _Incomplete:
    """A feature that some site misses values of, with its state in each chain."""

    def __init__(
        self, index: int, encoding: Encoding, slots: slice, lacks: Array, times: int
    ) -> None:
        self.index = index
        self.encoding = encoding
        self.slots = slots  # of its inputs
        self.rows = np.flatnonzero(lacks)
        self.donors = np.flatnonzero(~lacks)
        self.redrawn = np.arange(len(self.rows))  # indices into `rows`
        self.values = np.zeros((times, len(self.rows)))
        self.coefficients = np.zeros(0)  # (chains, levels, inputs)
        self.offsets = np.tile(np.log(encoding.shares), (times, 1))  # (chains, levels)

    def probabilities(self, chain: int, inputs: Floats) -> Floats:
        odds = self.coefficients[chain] @ inputs + self.offsets[chain][:, None]
        odds -= odds.max(axis=0)
        np.exp(odds, out=odds)
        return np.asarray(odds / odds.sum(axis=0))


class Chains:
    """Several completed versions of a site's `values`, which all start from one first draw.

    `incomplete` lists the features that any site misses values of. `further` has more predictors,
    as (predictors, rows). If `within_sites`, this site's inputs are centred on its own means.

    Two chains may differ in just one row's category, and their X'X then by that row. So if `noise`
    is above 0, this site adds that many rows' worth of noise to those categories' products.
    """

    def __init__(
        self,
        values: Floats,
        encodings: Sequence[Encoding],
        incomplete: Sequence[int],
        further: Floats,
        times: int,
        within_sites: bool,
        draws: SecretDraws,
        noise: float = 0.0,
    ) -> None:
        self._values = values
        self._times = times
        self._within_sites = within_sites
        self._draws = draws
        parts = [encoding.inputs(x) for encoding, x in zip(encodings, values, strict=False)]
        self._inputs = np.vstack([*parts, further, np.ones((1, values.shape[1]))])
        self.n_inputs = len(self._inputs)
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        self._features = []
        products = self._inputs @ self._inputs.T
        for index in incomplete:
            slots = slice(starts[index], starts[index + 1])
            feature = _Incomplete(index, encodings[index], slots, np.isnan(values[index]), times)
            feature.coefficients = np.zeros((times, len(feature.encoding.levels), self.n_inputs))
            feature.values[:] = self._first_draw(feature, products)
            self._features.append(feature)
        self._categorical = [each for each in self._features if len(each.encoding.levels) > 1]
        self._is_category = np.zeros(self.n_inputs, bool)
        for feature in self._categorical:
            self._is_category[feature.slots] = True
        self._noise = noise if self._categorical else 0.0

    def redraw_only(self, masks: Array) -> None:
        """Keep the first draw in every row but those that each incomplete feature's mask marks."""
        for feature, mask in zip(self._features, masks, strict=True):
            feature.redrawn = np.flatnonzero(mask[feature.rows])

    def rows_by_level(self) -> Ints:
        """Count, for each level of each categorical feature, the rows that any chain gave it."""
        counts = [
            np.count_nonzero((feature.values == level).any(axis=0))
            for feature in self._categorical
            for level in feature.encoding.levels
        ]
        return np.array(counts, np.int64)

    def leave_levels(self, to_leave: Array, to_avoid: Array, attempt: int) -> None:
        """Move the imputed values out of some levels, given masks in the order of `rows_by_level`.

        They go to the feature's first level that is not to be avoided. If there is none, each
        `attempt` tries another.
        """
        start = 0
        for feature in self._categorical:
            levels = feature.encoding.levels
            own = slice(start, start + len(levels))
            start = own.stop
            free = levels[~to_avoid[own]]
            target = free[0] if len(free) else levels[attempt % len(levels)]
            feature.values[np.isin(feature.values, levels[to_leave[own]])] = target

    def completed(self, chain: int) -> Floats:
        values = self._values.copy()
        for feature in self._features:
            values[feature.index, feature.rows] = feature.values[chain]
        return values

    def _first_draw(self, feature: _Incomplete, products: Floats) -> Floats:
        """Draw a feature's missing values from a linear regression on this site's rows alone."""
        lacking = self._inputs[:, feature.rows]
        known = products - lacking @ lacking.T
        others = self._others(feature)
        penalised = known[np.ix_(others, others)] + _LOCAL_PRIOR * np.eye(len(others))
        coefficients = np.linalg.solve(penalised, known[others, feature.slots])
        predicted = coefficients.T @ lacking[others]
        encoding = feature.encoding
        if not encoding.is_numeric:
            shares = np.maximum(predicted + encoding.shares[1:, None], 0)
            shares = np.vstack([np.maximum(1 - shares.sum(axis=0), 0), shares])
            return self._draw_levels(encoding, shares / shares.sum(axis=0))
        own = feature.slots.start
        squares = known[own, own] - coefficients[:, 0] @ known[others, own]
        degrees = max(known[-1, -1] - len(others), 0)
        spread = np.sqrt((squares + _LOCAL_PRIOR) / (degrees + _LOCAL_PRIOR))
        fitted = coefficients[:, 0] @ self._inputs[others]
        return self._draw_numbers(feature, predicted[0], spread, fitted)

    def _others(self, feature: _Incomplete) -> Ints:
        return np.delete(np.arange(self.n_inputs), feature.slots)

    def _draw_levels(self, encoding: Encoding, probabilities: Floats) -> Floats:
        uniform = self._draws.uniform(probabilities.shape[1])
        return np.asarray(
            encoding.levels[(probabilities.cumsum(axis=0)[:-1] <= uniform).sum(axis=0)]
        )

    def _draw_numbers(
        self, feature: _Incomplete, predicted: Floats, spread: float, fitted: Floats
    ) -> Floats:
        """Add a residual, of SD `spread`, to each prediction. `fitted` predicts every row."""
        residuals = spread * self._draws.normal(len(predicted))
        if len(feature.donors) >= _FEWEST_DONORS:
            fitted = fitted[feature.donors]
            own_residuals = self._inputs[feature.slots.start, feature.donors] - fitted
            donors = _nearby(fitted, predicted, self._draws)
            residuals *= _NORMAL_SHARE
            residuals += math.sqrt(1 - _NORMAL_SHARE**2) * own_residuals[donors]
        return np.asarray(feature.encoding.mean + feature.encoding.sd * (predicted + residuals))

    def _load(self, chain: int) -> Floats:
        """Put a chain's values among the inputs. Return what to subtract from them, as a column."""
        for feature in self._features:
            self._inputs[feature.slots, feature.rows] = feature.encoding.inputs(
                feature.values[chain]
            )
        centres = np.zeros((self.n_inputs, 1))
        if self._within_sites and self._inputs.shape[1]:
            centres[:-1, 0] = self._inputs[:-1].mean(axis=1)
        return centres

    def sums(self, n_rows: float) -> list[ChainSums]:
        """Return this site's part of each chain's sums. `n_rows` counts the rows of all sites."""
        return [self._chain_sums(chain, n_rows) for chain in range(self._times)]

    def _chain_sums(self, chain: int, n_rows: float) -> ChainSums:
        centres = self._load(chain)
        inputs = self._inputs - centres if self._within_sites else self._inputs
        products = inputs @ inputs.T
        if not self._categorical:
            return ChainSums(upper_half(products) / n_rows, [], [])
        squares = np.square(inputs)
        root = np.linalg.cholesky(_correlations(products))
        if self._noise:
            products += self._noise_for(products, root)
        sums = ChainSums(upper_half(products) / n_rows, [], [])
        for feature in self._categorical:
            observed = self._inputs[feature.slots] + feature.encoding.shares[1:, None]
            observed = np.vstack([1 - observed.sum(axis=0), observed])
            expected = feature.probabilities(chain, inputs)
            n_levels = len(expected)
            # With this factor, from LogitBoost, each level can take its step alone.
            curvature = expected * (1 - expected) @ squares.T * (n_levels / (n_levels - 1))
            noise = self._draws.normal(2, n_levels, self.n_inputs)
            gradient = (observed - expected) @ inputs.T + np.sqrt(curvature) * (noise[0] @ root.T)
            sums.gradients.append(gradient / n_rows)
            sums.curvatures.append(curvature * np.exp(_CURVATURE_NOISE * noise[1]) / n_rows)
            if self._within_sites:
                ratios = (observed.sum(axis=1) + 0.5) / (expected.sum(axis=1) + 0.5)
                feature.offsets[chain] += np.log(ratios)
        return sums

    def _noise_for(self, products: Floats, root: Array) -> Floats:
        """Return noise for the categories' products. `root` is a root of the inputs' correlations.

        It is correlated as the inputs are, so that it hides a row in every direction, and yet does
        not blur a close relation between them. The counts of categories stay exact.
        """
        spreads = np.sqrt(products.diagonal() / max(products[-1, -1], 1))
        normals = self._draws.normal(int(self._is_category.sum()), self.n_inputs)
        noise = np.zeros_like(products)
        noise[self._is_category] = self._noise * spreads * (normals @ root.T)
        noise[:, -1] = 0
        np.fill_diagonal(noise, 0)
        return np.asarray(noise + noise.T)

    def redraw(self, totals: Sequence[ChainSums], n_rows: float, seed: int) -> None:
        """Draw each chain's models from all sites' sums, and then its missing values from those."""
        shape = self._times, len(self._features), self.n_inputs + 1
        public = seeded_normal(seed, int(np.prod(shape))).reshape(shape)
        for chain, total in enumerate(totals):
            products = symmetric(total.products) * n_rows
            if self._noise:
                products = _with_ridge(products, self._is_category)
            correlations = _correlations(products)
            for feature, *derivatives in zip(self._categorical, *total[1:], strict=True):
                gradient, curvature = (each * n_rows for each in derivatives)
                self._step(feature, chain, correlations, gradient, curvature)
            scales = 1 / np.sqrt(np.maximum(products.diagonal(), _RIDGE))
            root = scales[:, None] * np.linalg.inv(np.linalg.cholesky(correlations)).T
            centres = self._load(chain)
            for feature, normals in zip(self._features, public[chain], strict=True):
                if len(feature.redrawn):
                    self._redraw_feature(feature, chain, centres, root, normals, n_rows)

    def _step(
        self,
        feature: _Incomplete,
        chain: int,
        correlations: Floats,
        gradient: Floats,
        curvature: Floats,
    ) -> None:
        """Move one chain's logistic coefficients by an approximate Newton step."""
        others = self._others(feature)
        coefficients = feature.coefficients[chain]
        roots = np.sqrt(curvature[:, others])
        hessians = roots[:, :, None] * correlations[np.ix_(others, others)] * roots[:, None, :]
        hessians += _PRIOR_PRECISION * np.eye(len(others))
        penalised = (gradient - _PRIOR_PRECISION * coefficients)[:, others]
        step = np.linalg.solve(hessians, penalised[:, :, None])[:, :, 0]
        coefficients[:, others] += step / max(1, np.abs(step).max() / _LONGEST_STEP)

    def _redraw_feature(
        self,
        feature: _Incomplete,
        chain: int,
        centres: Floats,
        root: Floats,
        normals: Floats,
        n_rows: float,
    ) -> None:
        """Draw one feature anew. `root` times its transpose is the inverse of X'X."""
        rows = feature.rows[feature.redrawn]
        inputs = self._inputs.take(rows, axis=1) - centres
        if feature.encoding.is_numeric:
            own = feature.slots.start
            estimates, coefficients, spread = _draw_regression(root, own, normals, n_rows)
            predicted = coefficients @ inputs + centres[own]
            fitted = estimates @ self._inputs - estimates @ centres + centres[own]
            drawn = self._draw_numbers(feature, predicted, spread, fitted)
        else:
            drawn = self._draw_levels(feature.encoding, feature.probabilities(chain, inputs))
        feature.values[chain, feature.redrawn] = drawn
        self._inputs[feature.slots, rows] = feature.encoding.inputs(drawn)


def _nearby(values: Floats, targets: Floats, draws: SecretDraws) -> Ints:
    """Return, for each target, the index of a random one of the `values` that are near it."""
    order = np.argsort(values)
    ordered = values[order]
    above = np.clip(ordered.searchsorted(targets), 1, len(values) - 1)
    nearest = ordered[above - (targets - ordered[above - 1] < ordered[above] - targets)]
    # Many values may be equal, as when all predictors are categories. Any of those will do.
    start, end = ordered.searchsorted(nearest), ordered.searchsorted(nearest, "right")
    width = np.maximum(end - start, _NEAREST_DONORS)
    first = np.clip((start + end - width) // 2, 0, len(values) - width)
    chosen: Ints = first + (draws.uniform(len(targets)) * width).astype(np.int64)
    return order[chosen]


def _with_ridge(products: Floats, is_noisy: Array) -> Floats:
    """Make an X'X positive definite again, changing only the inputs whose products have noise."""
    exact = products[np.ix_(~is_noisy, ~is_noisy)]
    slopes = np.linalg.pinv(exact, 1e-7, hermitian=True) @ products[np.ix_(~is_noisy, is_noisy)]
    cross = exact @ slopes  # less any noise in a direction in which the exact inputs never vary
    noisy = products[np.ix_(is_noisy, is_noisy)]
    lowest = float(np.linalg.eigvalsh(noisy - cross.T @ slopes)[0])
    ridged = products.copy()
    ridged[np.ix_(~is_noisy, is_noisy)] = cross
    ridged[np.ix_(is_noisy, ~is_noisy)] = cross.T
    ridged[is_noisy, is_noisy] += _LOCAL_PRIOR - 2 * min(lowest, 0)
    return ridged


def _correlations(products: Floats) -> Floats:
    """Scale X'X to a diagonal of just over 1, which makes it positive definite."""
    scales = 1 / np.sqrt(np.maximum(products.diagonal(), _RIDGE))
    correlations: Floats = products * np.outer(scales, scales)
    np.fill_diagonal(correlations, 1 + _RIDGE)
    return correlations


def _draw_regression(
    root: Floats, own: int, normals: Floats, n_rows: float
) -> tuple[Floats, Floats, float]:
    """Regress input `own` on the others. Return the estimates, and draws of them and the SD."""
    inverse_row = root @ root[own]
    slopes = inverse_row / inverse_row[own]
    degrees = max(n_rows - len(root) + 1, 3)
    # Wilson and Hilferty's transform turns a normal draw into a chi-square one.
    cube_root = 1 - 2 / (9 * degrees) + normals[-1] * np.sqrt(2 / (9 * degrees))
    spread = float(np.sqrt(1 / inverse_row[own] / (degrees * max(cube_root, 0.1) ** 3)))
    noise = root @ normals[:-1]
    estimates = np.where(np.arange(len(root)) == own, 0, -slopes)
    return estimates, estimates + spread * (noise - slopes * noise[own]), spread
