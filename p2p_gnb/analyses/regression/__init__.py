"""Unpenalised linear, logistic and Poisson regression, with standard errors, as in R's `glm`.

A fit sums the moments, the products of the terms, Newton's rounds, and last the information at the
estimate. Trouble is looked for after each, before the next is sent.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import effects, event, pooled
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Fit
from p2p_gnb.analyses.linear import basis, fitting
from p2p_gnb.analyses.linear import troubles as usual_troubles
from p2p_gnb.analyses.linear.analysis import ROBUST_ERRORS, EffectsModel
from p2p_gnb.analyses.linear.estimates import Estimates
from p2p_gnb.analyses.linear.terms import Terms, refuse_unwieldy
from p2p_gnb.analyses.linear.troubles import Trouble
from p2p_gnb.analyses.regression import information, troubles
from p2p_gnb.analyses.regression.families import BINOMIAL, FAMILIES, GAUSSIAN, POISSON
from p2p_gnb.analyses.regression.findings import Findings
from p2p_gnb.analyses.regression.inference import infer
from p2p_gnb.analyses.regression.model import RegressionModel, with_rules
from p2p_gnb.federation.element import Element, Fields
from p2p_gnb.federation.schema import Column, Schema, Takes
from p2p_gnb.stats.linear.design import inputs_of
from p2p_gnb.stats.linear.objective import Objective
from p2p_gnb.stats.release import Release
from p2p_gnb.text import quoted


@dataclass(frozen=True)
class Regression(EffectsModel):
    """Its label `needs` every feature, so it sees complete rows. An exposure is one of them."""

    kind, title = RegressionModel.kind, "Regression"
    if_unconverged = (
        "some terms separated the training rows, so a few predictions are extreme, which hurts the "
        "metrics but not the table: use fewer folds, or merge rare categories"
    )

    family: str | None = None
    exposure: str | None = None

    load = staticmethod(RegressionModel.from_parameters)

    @classmethod
    def takes(cls, entry: Element | None) -> Takes:
        if not (given := entry and entry.get("family")):
            return Takes.EITHER
        return Takes.CLASSES if given.choice(FAMILIES) == BINOMIAL else Takes.NUMBER

    @classmethod
    def read(cls, entry: Entry) -> Self:
        found = super().read(entry)
        found = found.with_common_keys(entry, may_be_overdispersed=found.family == POISSON)
        schema = found.schema
        if "exposure" in entry.fields:
            exposure = _exposure(entry, found)
            features = (c for c in entry.schema.columns if c == exposure or c in schema.features)
            schema = schema._replace(features=(*features,))
            found = replace(found, exposure=exposure.name)
        refuse_unwieldy(entry.element, schema)
        if schema.label and schema.class_names:
            schema = schema._replace(label=event.settled(entry, schema.label))
        return replace(found, schema=with_rules(schema, str(found.family), found.exposure))

    @classmethod
    def parse_own(cls, fields: Fields, schema: Schema) -> Self:
        if schema.label and (count := len(schema.class_names)) > 2:
            raise (fields.get("outcome") or fields["kind"]).error(
                f"a regression's outcome is a number or has two categories, and "
                f"{quoted(schema.label.name)} has {count}",
                "join them into two in the schema, or use `kind: logistic`",
            )
        family = GAUSSIAN if schema.has_numeric_label else BINOMIAL
        return cls(schema, fields["family"].choice(FAMILIES) if "family" in fields else family)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        keys = super().chosen(whole)
        if "features" in keys:
            keys["features"] = [name for name in keys["features"] if name != self.exposure]
        return keys

    def fit_releases(self) -> list[Release]:
        inputs = inputs_of(self.schema)
        first = pooled.release(self.schema)
        return [
            first._replace(reveals=("how many rows are left out for a gap", *first.reveals)),
            basis.release(inputs),
            basis.release_of_residuals(inputs),
            fitting.release(inputs),
            information.release(inputs, self.errors == ROBUST_ERRORS),
        ]

    def fit(self, cohort: Cohort) -> Fit:
        return self._fit(cohort, final=True)

    def refit(self, cohort: Cohort) -> Fit:
        """A model that only has to predict can put up with separation, as R's does."""
        try:
            return self._fit(cohort, final=False)
        except Trouble as trouble:
            raise trouble.in_a_fold() from None

    def _fit(self, cohort: Cohort, final: bool) -> Fit:
        summary = pooled.summary(cohort, self.schema)
        rows = math.fsum(summary.rows)
        terms = Terms.of(self.schema, summary, self.exposure)
        troubles.of_rows(terms, summary)
        if final:
            troubles.of_categories(terms, summary)

        directions = basis.find(cohort, terms, rows)
        if final:
            squares = partial(basis.mean_squares, terms.design, rows)
            terms = basis.without_aliases(cohort, terms, directions, squares)
        family = FAMILIES[str(self.family)](terms, summary)
        objective = Objective(terms.design, family.loss, rows, basis=directions.rows)
        start = np.zeros(len(directions.rows))
        start[0] = family.start
        point, history = fitting.minimise(
            cohort, objective, directions.tol, start, family.last_step
        )

        robust = final and self.errors == ROBUST_ERRORS
        weights = objective.weights(point)
        found = information.total(cohort, objective, weights, family, robust)
        usual_troubles.of_clusters(found.clusters)
        inferred = infer(cohort, terms, family, objective, weights, found)
        if final:
            troubles.of_runaway(terms, family, inferred.runaway)
            usual_troubles.of_rounds(history)
        shown = Estimates(terms, inferred[:3], inferred.reach, family.ratio, robust, found.clusters)
        findings = Findings(shown, family, inferred, history, cohort.left_out)
        model = RegressionModel.of(terms, family, summary, inferred.estimates, findings.figures)
        converged = history.converged and not inferred.runaway.any()
        if not final:
            return Fit(model, rows, converged=converged)
        cautions, table = findings.cautions(cohort.has_repeats), effects.to_table(shown.effects)
        return Fit(model, rows, cautions, table=table, findings=findings.sections())


def _exposure(entry: Entry, found: Regression) -> Column:
    column, given, schema = entry.column("exposure"), entry.fields["exposure"], found.schema
    name = quoted(column.name)
    if found.family != POISSON:
        raise given.error("only a count has an exposure", "add `family: poisson`, or remove it")
    if column.categories or column == schema.label:
        hint = "name the time that each row was at risk, or the size of its population"
        raise given.error(f"the exposure must be another number, which {name} is not", hint)
    if column in schema.features and ("features" in entry.fields or not schema.features[1:]):
        raise given.error(f"{name} cannot be both the exposure and a term", "list other `features`")
    return column
