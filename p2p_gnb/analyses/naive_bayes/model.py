"""A fitted naive Bayes model: `GaussianNB` for numbers and `CategoricalNB` for categories."""

import math
from functools import cached_property
from typing import Any, Self

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.predictor import Equivalent, Parameters, Predictor
from p2p_gnb.evaluation.sums import Levels, Parabola, Sum, Sums
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.moments import FRACTION_BITS

LEAST_VARIANCE = 2.0 ** (-2 * FRACTION_BITS)  # the resolution of the sums; keeps 1/variance finite
_LEAST_PROBABILITY = 1e-100  # so that, with alpha 0, a row that fits no class still has an answer


class NaiveBayesModel(Predictor):
    """`theta` and `var` are (classes, numeric features); `var` includes `epsilon`."""

    kind = "naive-bayes"

    def __init__(
        self,
        schema: Schema,
        class_count: Floats,
        class_prior: Floats,
        theta: Floats,
        var: Floats,
        epsilon: float,
        category_count: list[Floats],
        alpha: float,
    ) -> None:
        self.schema, self.class_count, self.class_prior = schema, class_count, class_prior
        self.theta, self.var, self.epsilon = theta, var, epsilon
        self.category_count, self.alpha = category_count, alpha

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        read = stored.numbers
        classes, numeric = len(schema.class_names), len(schema.numeric)
        sizes = [len(schema.features[feature].categories) for feature in schema.categorical]
        prior = read("class_prior", classes, least=0)
        if not math.isclose(prior.sum(), 1):
            raise ValueError("class_prior does not add up to 1")
        return cls(
            schema,
            read("class_count", classes, least=0),
            prior,
            read("theta", classes, numeric),
            read("var", classes, numeric, least=0),
            float(read("epsilon", least=0)),
            [
                read("category_count", classes, size, least=0, item=i)
                for i, size in enumerate(sizes)
            ],
            float(read("alpha", least=0)),
        )

    def parameters(self) -> dict[str, Any]:
        return {
            "class_count": self.class_count.tolist(),
            "class_prior": self.class_prior.tolist(),
            "epsilon": self.epsilon,
            "theta": self.theta.tolist(),
            "var": self.var.tolist(),
            "alpha": self.alpha,
            "category_count": [counts.tolist() for counts in self.category_count],
        }

    def attributes(self) -> dict[str, Any]:
        names = ("class_count", "class_prior", "theta", "var", "epsilon", "category_count")
        fitted = {f"{name}_": getattr(self, name) for name in names}
        return {**fitted, "feature_log_prob_": self._category_log_probability}

    def training_moments(self) -> tuple[Floats, Floats]:
        """Approximate if the classes differ in their share of gaps, which is not kept."""
        shares = self.class_count / max(self.class_count.sum(), 1)
        first = self.theta[shares.argmax()]  # measured from it, a constant stays exactly that
        mean = first + shares @ (self.theta - first)
        variance = shares @ (np.maximum(self.var - self.epsilon, 0) + np.square(self.theta - mean))
        return mean, np.sqrt(variance)

    def equivalent(self) -> Equivalent | None:
        if self.schema.categorical:
            return None
        attributes = {
            "class_count_": self.class_count.copy(),
            "class_prior_": self.class_prior.copy(),
            "theta_": self.theta.copy(),
            "var_": np.maximum(self.var, LEAST_VARIANCE),
            "epsilon_": self.epsilon,
        }
        return Equivalent("sklearn.naive_bayes.GaussianNB", attributes)

    @cached_property
    def _category_log_probability(self) -> list[Floats]:
        tables = []
        for place, counts in zip(self.schema.categorical, self.category_count, strict=True):
            feature = self.schema.features[place]
            is_known = np.array([self.has_seen(feature, each) for each in feature.categories])
            smoothed = (counts + self.alpha) * is_known
            smoothed[smoothed.sum(axis=1) == 0] = 1
            shares = smoothed / smoothed.sum(axis=1, keepdims=True)
            tables.append(np.where(is_known, np.log(np.maximum(shares, _LEAST_PROBABILITY)), 0))
        return tables

    @cached_property
    def _gaussians(self) -> tuple[list[int], Floats, Floats]:
        # A feature that is the same in every class adds one term to all, and far from its mean
        # that term would round the informative ones away.
        useful = ((self.theta != self.theta[0]) | (self.var != self.var[0])).any(axis=0)
        features = [
            feature for feature, used in zip(self.schema.numeric, useful, strict=True) if used
        ]
        return features, self.theta[:, useful], np.maximum(self.var[:, useful], LEAST_VARIANCE)

    def scores(self, values: Floats) -> Floats:
        features, theta, var = self._gaussians
        x = values if len(features) == len(values) else values[features]
        gaps = np.isnan(x)
        any_gaps = gaps.any()
        with np.errstate(divide="ignore"):
            scores = np.repeat(np.log(self.class_prior)[:, None], x.shape[1], axis=1)
        log_scale = np.log(2 * np.pi * var)
        scores -= 0.5 * (log_scale @ ~gaps if any_gaps else log_scale.sum(axis=1, keepdims=True))
        distance = np.empty(x.shape)
        for label in range(len(scores)):
            np.square(np.subtract(x, theta[label, :, None], out=distance), out=distance)
            if any_gaps:
                distance[gaps] = 0
            scores[label] -= (0.5 / var[label]) @ distance
        tables = zip(self.schema.categorical, self._category_log_probability, strict=True)
        for feature, table in tables:
            known = ~np.isnan(values[feature])
            scores[:, known] += table[:, values[feature, known].astype(np.intp)]
        return scores

    def sums(self) -> Sums:
        (features, theta, var), each = self._gaussians, []
        tables = [*zip(self.schema.categorical, self._category_log_probability, strict=True)]
        for label, prior in enumerate(self.class_prior):
            heights = -0.5 * np.log(2 * np.pi * var[label])
            bells = map(Parabola, features, theta[label], -0.5 / var[label], heights)
            levels = (Levels(feature, table[label]) for feature, table in tables)
            each.append(Sum(math.log(prior), [*bells, *levels]) if prior else Sum(-math.inf))
        return Sums(each)
