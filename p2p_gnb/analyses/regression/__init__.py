"""Unpenalised linear, logistic and Poisson regression, with standard errors, as in R's `glm`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from p2p_gnb.analyses import outcomes
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.linear.analysis import EffectsModel
from p2p_gnb.analyses.linear.estimates import Estimates
from p2p_gnb.analyses.linear.terms import Terms, refuse_unwieldy
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.regression.families import BINOMIAL, FAMILIES, GAUSSIAN, GLM, POISSON
from p2p_gnb.analyses.regression.model import RegressionModel, with_rules
from p2p_gnb.batch import Floats
from p2p_gnb.federation.element import Element, Fields
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.sections import Section
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import quoted


@dataclass(frozen=True)
class Regression(EffectsModel):
    """Its label `needs` every feature, so it sees complete rows. An exposure is one of them."""

    kind, title = RegressionModel.kind, "Regression"

    family: str | None = None
    exposure: str | None = None

    load = staticmethod(RegressionModel.from_parameters)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        if given := entry and entry.get("family"):
            return [FAMILIES[given.choice(FAMILIES)].outcome]
        return [outcomes.EVENT, outcomes.NUMBER]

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
        return replace(found, schema=with_rules(schema, str(found.family), found.exposure))

    @classmethod
    def parse_own(cls, fields: Fields, schema: Schema) -> Self:
        family = GAUSSIAN if schema.has_numeric_label else BINOMIAL
        return cls(schema, fields["family"].choice(FAMILIES) if "family" in fields else family)

    def chosen(self, whole: Schema) -> dict[str, Any]:
        keys = super().chosen(whole)
        if "features" in keys:
            keys["features"] = [name for name in keys["features"] if name != self.exposure]
        return keys

    @property
    def family_type(self) -> type[GLM]:
        return FAMILIES[str(self.family)]

    @property
    def offset(self) -> str | None:
        return self.exposure

    def model_of(self, terms: Terms, summary: Summary, estimates: Floats) -> RegressionModel:
        return RegressionModel.of(terms, str(self.family), summary, estimates)

    def conclude(self, cohort: Cohort, found: Estimates) -> tuple[RegressionModel, list[Section]]:
        family, loss = found.family, found.inferred.loss
        assert isinstance(family, GLM)
        saturated = found.information.saturated
        figures = family.figures(loss, found.null_loss, saturated, len(found.basis))
        model = self.model_of(found.terms, found.summary, found.inferred.estimates)
        sections = found.sections(family.in_words(figures), cohort.left_out)
        return replace(model, figures=figures), list(sections)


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
