"""Naive Bayes, from one pass over the rows and one sum."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import pooled
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.naive_bayes.model import NaiveBayesModel
from p2p_gnb.analyses.naive_bayes.sections import sections
from p2p_gnb.federation.element import Element, Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import listed, quoted


@dataclass(frozen=True)
class NaiveBayes(Learner):
    kind, title = NaiveBayesModel.kind, "Naive Bayes"

    var_smoothing: float = 1e-9
    alpha: float = 1.0
    priors: tuple[float, ...] | None = None

    load = staticmethod(NaiveBayesModel.from_parameters)

    @classmethod
    def parse_own(cls, fields: Fields, schema: Schema) -> Self:
        smoothing, alpha, priors = map(fields.get, ("var_smoothing", "alpha", "priors"))
        return cls(
            schema,
            smoothing.number(0, 1e6) if smoothing else cls.var_smoothing,
            alpha.number(0, 1e12) if alpha else cls.alpha,
            _priors(priors, schema) if priors else None,
        )

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.priors:
            settings["priors"] = dict(zip(self.schema.class_names, self.priors, strict=True))
        return settings

    def fit_releases(self) -> list[Release]:
        return [pooled.release(self.schema)]

    def queries(self) -> list[Query]:
        """A fold's model is made of its classes' totals."""
        return [pooled.query(self.schema, in_folds=Within.CLASSES)]

    def fit(self, cohort: Cohort) -> Fit:
        summary = pooled.summary(cohort, self.schema)
        model, rows = self.model_of(summary), math.fsum(summary.rows)
        shown = sections(self.schema, summary, cohort.least)
        return Fit(model, rows, _cautions(model, summary), shown)

    def model_of(self, summary: Summary) -> NaiveBayesModel:
        epsilon = self.var_smoothing * float(summary.overall_variance.max(initial=0))
        prior = summary.rows
        if self.priors:  # a class that nobody has cannot be predicted, whatever its prior
            given = np.where(summary.rows > 0, self.priors, 0.0)
            prior = given if given.any() else prior
        return NaiveBayesModel(
            self.schema,
            summary.rows,
            prior / math.fsum(prior),
            summary.mean,
            summary.variance + epsilon,
            epsilon,
            summary.categories,
            self.alpha,
        )


def _priors(element: Element, schema: Schema) -> tuple[float, ...]:
    names = schema.class_names
    by_name = f"name each class: `priors: {{{names[0]}: 0.5, ...}}`"
    if isinstance(element.value, dict):
        fields = element.fields(*names, required=names)
        entries = [fields[name] for name in names]
    else:
        entries = element.items()
        if len(entries) != len(names):
            raise element.error(
                f"there are {len(entries)} priors for {len(names)} classes", by_name
            )
        if schema.label and schema.label.reordered:
            raise element.error(
                f"priors could follow the classes as listed or as sorted ({listed(names)})", by_name
            )
    priors = tuple(entry.number(0, 1) for entry in entries)
    if not math.isclose(math.fsum(priors), 1, rel_tol=1e-5):  # scikit-learn's tolerance
        raise element.error(f"priors must add up to 1, not {math.fsum(priors):g}")
    return priors


def _cautions(model: NaiveBayesModel, summary: Summary) -> Iterator[str]:
    yield from pooled.cautions(model.schema, summary)
    names = [quoted(model.schema.features[i].name) for i in model.schema.numeric]
    variance = summary.overall_variance
    if len(swamped := np.flatnonzero((variance > 0) & (variance < 10 * model.epsilon))):
        yield (
            f"smoothing swamps the variance of {listed([names[i] for i in swamped], 4)}, because "
            f"it is set by the far larger one of {names[variance.argmax()]}: lower "
            "`var_smoothing` in peers.yaml, or rescale that column at every site"
        )
    flat = (summary.variance == 0) & (summary.known > 1) & (variance > 1e6 * model.epsilon)
    if len(features := np.flatnonzero(flat.any(axis=0))):
        yield (
            f"some class never varies in {listed([names[i] for i in features], 4)}, so any other "
            "value rules that class out: raise `var_smoothing`, or list codes as `categories`"
        )
