"""What a Cox model adds to its estimates: its fit, and the test of proportional hazards."""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.analyses.linear.estimates import Estimates, on_which_rows
from p2p_gnb.analyses.linear.troubles import named
from p2p_gnb.analyses.survival import outcome
from p2p_gnb.analyses.survival.cox.inference import Inferred
from p2p_gnb.analyses.survival.cox.yardstick import KEY
from p2p_gnb.evaluation.metrics import Metrics, interval
from p2p_gnb.sections import Medium, Section, Table, figure, span
from p2p_gnb.text import counted

_DOUBTFUL = 0.05


class Findings(NamedTuple):
    """`fitted` are the metrics of the rows that the model was fitted on."""

    estimates: Estimates
    inferred: Inferred
    fitted: Metrics
    left_out: int

    @property
    def figures(self) -> dict[str, float]:
        found, count = self.inferred, len(self.estimates.terms.used)
        likelihood = -found.loss * self.fitted["events"]
        figures = {
            "log_likelihood": likelihood,
            "null_log_likelihood": likelihood - found.ratio_test.statistic / 2,
            "aic": 2 * count - 2 * likelihood,
        }
        return figures | ({} if self.fitted[KEY] is None else {KEY: self.fitted[KEY]})

    def sections(self, has_repeats: bool) -> Iterator[Section]:
        schema, fitted, figures = self.estimates.terms.schema, self.fitted, self.figures
        lead = (
            f"Cox regression for the hazard that {outcome.in_words(schema)} "
            f"({counted(fitted['events'], 'event')}), with a baseline for each site and Efron's "
            f"ties, {on_which_rows(fitted['rows'], self.left_out)}"
        )
        fit = f"Log partial likelihood {figures['log_likelihood']:,.2f}, AIC {figures['aic']:,.2f}."
        if not has_repeats:  # it would take each row for another person
            fit += f" Likelihood ratio test: {self.inferred.ratio_test}."
        if fitted[KEY] is not None:
            ends = "" if has_repeats else span(interval(fitted, KEY))
            fit += f" Concordance on these rows, within sites: {figure(fitted[KEY])}"
            fit += f" ({ends})." if ends else "."
        yield from self.estimates.sections(lead, fit, "Lin and Wei's", "the normal")
        yield self._proportional()

    def _proportional(self) -> Section:
        *tests, of_all = self.inferred.proportional
        features = (feature.name for feature in self.estimates.terms.schema.features)
        each = dict(zip(features, tests, strict=True))
        lead = "A small p suggests that a hazard ratio changes with time, so that its estimate is "
        lead += "an average over the follow-up. This is Grambsch and Therneau's test, with time "
        lead += "measured by each site's own Kaplan-Meier curve."
        if doubtful := [name for name, test in each.items() if test.p_value < _DOUBTFUL]:
            lead += f" Here p is below {_DOUBTFUL} for {named(doubtful)}."
        rows = [[name, *test.cells()] for name, test in (*each.items(), ("All together", of_all))]
        table = Table(["Feature", "Chi-square", "Degrees of freedom", "p"], rows)
        return Section("proportional", "Proportional hazards", lead, [table], Medium.BOTH)
