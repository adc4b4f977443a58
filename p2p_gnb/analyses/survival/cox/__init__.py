"""Cox regression with a baseline for each site, as R's `coxph` with `strata(site)`.

No risk set spans two sites, so the members sum only the likelihood and its derivatives. A fit sums
the moments, the first curvature, Newton's rounds, the information, and last the concordance.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from p2p_gnb.analyses import effects, pooled, rounds
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Fit
from p2p_gnb.analyses.linear import basis, fitting
from p2p_gnb.analyses.linear import troubles as usual_troubles
from p2p_gnb.analyses.linear.analysis import ROBUST_ERRORS, EffectsModel
from p2p_gnb.analyses.linear.estimates import Estimates
from p2p_gnb.analyses.linear.terms import Terms, refuse_unwieldy
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.cox import inference, pairs, troubles, yardstick
from p2p_gnb.analyses.survival.cox.findings import Findings
from p2p_gnb.analyses.survival.cox.likelihood import Likelihood
from p2p_gnb.analyses.survival.cox.model import CoxModel
from p2p_gnb.analyses.survival.cox.risk_sets import AtPoint
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.evaluation.metrics import Z_95
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear.design import Design, inputs_of
from p2p_gnb.stats.linear.objective import symmetric
from p2p_gnb.stats.reals import FINE_BYTES, Reals
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.summary import Summary

_CURVATURE, _PAIRS = "curvature", "pairs"


class _Optimum(NamedTuple):
    summary: Summary
    terms: Terms
    likelihood: Likelihood
    point: Floats
    history: rounds.History


@dataclass(frozen=True)
class Cox(EffectsModel):
    kind, title = CoxModel.kind, "Cox regression"
    holds_rows, more_outcomes = True, 1

    time: str = ""
    event: str = ""

    load = staticmethod(CoxModel.from_parameters)

    @classmethod
    def keys(cls) -> list[str]:
        return ["features", "time", "event", "errors", "tested"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        time, event = outcome.read(entry)
        features = entry.features(entry.schema.features)
        if "features" not in entry.fields:  # a draft lists the time among them
            features = (*(feature for feature in features if feature != time),) or features
        outcome.refuse_circular(features, entry.fields, time, event)
        schema = outcome.with_rules(Schema(event, features, entry.schema.missing, (time,)))
        refuse_unwieldy(entry.element, schema)
        return cls(schema, time.name, event.name).with_common_keys(entry)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        return {key: value for key, value in super().chosen(whole).items() if key != "outcome"}

    def judged_by(self) -> type[yardstick.OfHazards]:
        return yardstick.OfHazards

    def fit_releases(self) -> list[Release]:
        inputs = inputs_of(self.schema)
        first, each_round = pooled.release(self.schema), fitting.release(inputs)
        return [
            first._replace(reveals=(*outcome.reveals(self.schema), *first.reveals)),
            Release(_CURVATURE, (), each_round.size),
            basis.release_of_residuals(inputs),
            each_round,
            inference.release(inputs, self.errors == ROBUST_ERRORS),
            Release(_PAIRS, (f"on the training rows, {pairs.REVEALS}",), pairs.SIZE),
        ]

    def fit(self, cohort: Cohort) -> Fit:
        summary, terms, likelihood, point, history = self._optimum(cohort, final=True)
        robust, rows = self.errors == ROBUST_ERRORS, summary.rows.sum()
        found = inference.total(cohort, likelihood, point, robust)
        usual_troubles.of_clusters(found.clusters)
        inferred = inference.infer(cohort, terms, likelihood, point, found, history.losses[0], rows)
        troubles.of_runaway(terms, inferred.runaway)
        usual_troubles.of_rounds(history)

        model = CoxModel.of(terms, summary, inferred.figures[0])
        fitted = yardstick.of_total(cohort.total(_PAIRS, pairs.Pairs(model)))
        shown = Estimates(terms, inferred.figures, Z_95, "Hazard ratio", robust, found.clusters)
        findings = Findings(shown, inferred, fitted, cohort.left_out)
        return Fit(
            replace(model, figures=findings.figures, proportional=inferred.proportional),
            rows,
            shown.cautions(likelihood.events, cohort.has_repeats),
            table=effects.to_table(shown.effects),
            findings=findings.sections(cohort.has_repeats),
        )

    def refit(self, cohort: Cohort) -> Fit:
        """A model that only has to predict can put up with an estimate that runs off."""
        try:
            summary, terms, likelihood, point, history = self._optimum(cohort, final=False)
        except usual_troubles.Trouble as trouble:
            raise trouble.in_a_fold() from None
        model = CoxModel.of(terms, summary, point @ likelihood.basis / terms.by_input()[1])
        return Fit(model, summary.rows.sum(), converged=history.converged)

    def _optimum(self, cohort: Cohort, final: bool) -> _Optimum:
        summary = pooled.summary(cohort, self.schema)
        troubles.of_events(self.schema, summary)
        terms, events = Terms.of(self.schema, summary, None), summary.rows[self.schema.event]
        terms = terms._replace(each=terms.each[1:])  # the baselines stand for the intercept
        if final:
            troubles.of_categories(self.schema, summary)

        directions = _directions(cohort, terms, events)
        if final:
            squares = partial(_variances, terms.design, events)
            terms = basis.without_aliases(cohort, terms, directions, squares, " within a site")
            troubles.of_terms(terms)
        likelihood = Likelihood(terms.design, directions.rows, events)
        last_step = fitting.LAST_STEP / events**0.5
        point, history = fitting.minimise(cohort, likelihood, directions.tol, None, last_step)
        return _Optimum(summary, terms, likelihood, point, history)


def _directions(cohort: Cohort, terms: Terms, events: float) -> basis.Basis:
    """Only differences within a risk set tell, so the curvature stands for the terms' products."""
    chosen = np.eye(terms.design.size)[[term.place for term in terms.used]]
    own = partial(Likelihood(terms.design, chosen, events).of_site, np.zeros(len(chosen)), True)
    summed = cohort.total(_CURVATURE, Reals(own, FINE_BYTES))  # a rare category has very little
    return basis.of_products(terms, chosen.T @ symmetric(summed[1 + len(chosen) :]) @ chosen)


def _variances(design: Design, events: float, combinations: Floats, rows: Rows) -> Floats:
    """Return a site's part of each combination's mean variance within the risk sets."""
    sets = Likelihood(design, combinations, events).held(rows).sets
    return AtPoint(sets, np.zeros(len(combinations))).hessian().diagonal() / events
