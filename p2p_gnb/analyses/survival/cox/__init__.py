"""Cox regression with a baseline for each site, as R's `coxph` with `strata(site)`.

No risk set spans two sites, so the likelihood and its derivatives are sums of the sites' own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from p2p_gnb.analyses import outcomes
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.linear.analysis import EffectsModel
from p2p_gnb.analyses.linear.checks import Unfit
from p2p_gnb.analyses.linear.estimates import Estimates
from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.analyses.linear.model import MOST_LOG, LinearModel
from p2p_gnb.analyses.linear.terms import Terms, refuse_unwieldy
from p2p_gnb.analyses.outcomes import time_to_event
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.outcomes.time_to_event import KEY, Pairs, of_pairs
from p2p_gnb.analyses.survival.chi_square import ChiSquare
from p2p_gnb.analyses.survival.cox import proportional
from p2p_gnb.analyses.survival.cox.likelihood import PartialLikelihood
from p2p_gnb.batch import Floats
from p2p_gnb.evaluation.metrics import interval
from p2p_gnb.evaluation.predictor import Parameters
from p2p_gnb.evaluation.sums import Rate, Sums, linear
from p2p_gnb.federation.element import Element
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Section, figure, span
from p2p_gnb.stats.linear.design import inputs_of
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.small_counts import shown
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted

_TESTS = "proportional_hazards"

_PAIRS = "pairs"


@dataclass
class CoxModel(LinearModel):
    """A hazard is relative to that of someone with the numbers' means and the references.

    It has no baseline: those stay at the sites.
    """

    kind = "cox"

    proportional: Sequence[ChiSquare] = ()

    @classmethod
    def from_parameters(cls, schema: Schema, stored: Parameters) -> Self:
        if len(schema.class_names) != 2 or [c.categories for c in schema.outcomes] != [()]:
            raise ValueError("the schema does not have an event and a time")
        if stored.text("event") != schema.class_names[schema.event] or stored.plain("exposure"):
            raise ValueError("event does not match the schema")
        tests = stored.numbers(_TESTS, len(schema.features) + 1, 3, least=0).tolist()
        return cls.read(
            time_to_event.with_rules(schema),
            stored,
            0.0,
            proportional=[ChiSquare(*t) for t in tests],
        )

    def parameters(self) -> dict[str, Any]:
        event, tests = self.schema.class_names[self.schema.event], map(list, self.proportional)
        return {"event": event, **super().parameters(), _TESTS: list(tests)}

    def attributes(self) -> dict[str, Any]:
        return {"coef_": self.coefficients.copy()}

    def scores(self, values: Floats) -> Floats:
        return np.exp(np.minimum(self.ranking(values)[None], MOST_LOG))

    def ranking(self, values: Floats) -> Floats:
        """Return each row's log relative hazard, which keeps its order however large it is.

        It goes a feature at a time: a product of matrices may round like rows unlike.
        """
        schema, starts, logs = self.schema, self._design.starts, np.zeros(values.shape[1])
        for place, mean in zip(schema.numeric, self.mean, strict=True):
            logs += self._weights[starts[place]] * np.nan_to_num(values[place] - mean)
        for place in schema.categorical:
            codes = np.nan_to_num(values[place], nan=schema.features[place].reference_place)
            logs += self._weights[starts[place] + codes.astype(np.intp)]
        return logs

    def sums(self) -> Sums:
        return Sums([linear(self._design, self._weights)], Rate(MOST_LOG))


class Hazards(Family):
    """The sites' baselines stand for the intercept, and the loss is a mean over the events."""

    ratio, has_intercept, robust_errors = "Hazard ratio", False, "Lin and Wei's"
    aliased, unbounded = " within a site", "an estimate runs off"
    perfect = "some events are predicted perfectly"

    def __init__(self, terms: Terms, summary: Summary) -> None:
        super().__init__(terms, summary)
        self._event = terms.schema.event
        self.size = self.events = float(summary.rows[self._event])
        if not self.events:
            raise Unfit.of("no events", *time_to_event.no_events(terms.schema, int(self.rows)))
        self.likelihood = PartialLikelihood(terms.design)
        self.subject = (
            f"Cox regression for the hazard that {time_to_event.in_words(terms.schema)} "
            f"({counted(int(self.events), 'event')}), with a baseline for each site and "
            "Efron's ties"
        )

    def one_sided(self, rows: Floats) -> str:
        if rows[self._event]:
            return ""
        return "no row with {} has the event, so a hazard ratio would be 0 or infinite"


@dataclass(frozen=True)
class Cox(EffectsModel):
    kind, title = CoxModel.kind, "Cox regression"
    holds_rows, family_type = True, Hazards

    time: str = ""
    event: str = ""

    load = staticmethod(CoxModel.from_parameters)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        return [outcomes.TIME_TO_EVENT]

    @classmethod
    def keys(cls) -> list[str]:
        return ["features", "time", "event", "errors", "tested"]

    @classmethod
    def read(cls, entry: Entry) -> Self:
        schema = time_to_event.with_rules(outcomes.read(entry, cls.outcome_types(None)))
        refuse_unwieldy(entry.element, schema)
        assert schema.label
        return cls(schema, schema.outcomes[0].name, schema.label.name).with_common_keys(entry)

    def fit_releases(self) -> list[Release]:
        pairs = Release(
            _PAIRS, (f"on the training rows, {time_to_event.REVEALS}",), time_to_event.SIZE
        )
        return [*super().fit_releases(), proportional.release(inputs_of(self.schema)), pairs]

    def model_of(self, family: Family, estimates: Floats) -> CoxModel:
        return CoxModel.of(family, estimates)

    def conclude(self, cohort: Cohort, found: Estimates) -> tuple[CoxModel, list[Section]]:
        tests = proportional.tests(cohort, found)
        model = self.model_of(found.family, found.inferred.estimates)
        fitted = of_pairs(cohort.total(_PAIRS, Pairs(model)))

        likelihood = -found.inferred.loss * found.family.events
        figures = {
            "log_likelihood": likelihood,
            "null_log_likelihood": likelihood - tests.ratio.statistic / 2,
            "aic": 2 * len(found.basis) - 2 * likelihood,
        }
        text = f"Log partial likelihood {likelihood:,.2f}, AIC {figures['aic']:,.2f}."
        if not cohort.has_repeats:  # it would take each row for another person
            text += f" Likelihood ratio test: {tests.ratio}."
        if fitted[KEY] is not None:
            figures[KEY] = fitted[KEY]
            ends = "" if cohort.has_repeats else span(interval(fitted, KEY))
            text += f" Concordance on these rows, within sites: {figure(fitted[KEY])}"
            text += f" ({ends})." if ends else "."
        sections = [
            *found.sections(text, shown(cohort.left_out, cohort.least)),
            proportional.section(self.schema, tests),
        ]
        return replace(model, figures=figures, proportional=tests.proportional), sections
