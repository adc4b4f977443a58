"""A finished regression as files and as sections of the report: its table, tests and plots."""

import math
from collections.abc import Iterator

import numpy as np

from p2p_gnb.analyses import effects
from p2p_gnb.analyses.contract import TABLE, Cohort
from p2p_gnb.analyses.effects import INTERCEPT, MAX_PLOTTED, Effect
from p2p_gnb.analyses.linear import spline_plots
from p2p_gnb.analyses.linear.fitting import Account, RegressionFit
from p2p_gnb.analyses.linear.model import Term
from p2p_gnb.sections import Content, Medium, Section, Table, percent
from p2p_gnb.stats.small_counts import EMPTY_CATEGORY_NOTE, format_count
from p2p_gnb.util.text import counted, listed, quoted, to_csv

TESTS = "tests.csv"
COVARIANCE = "covariance.csv"

# Below these, the table comes with a warning.
_MIN_EVENTS_PER_TERM = 5
_MIN_CLUSTERS = 30
_MIN_CATEGORY_ROWS = 10  # for robust errors


class EffectsTable:
    """The results of a `fit`, with what its methods have added to the `account`."""

    def __init__(self, fit: RegressionFit, account: Account) -> None:
        self._fit = fit
        self._account = account
        self._family = fit.family
        self._terms = fit.terms
        self._covariance = fit.inference.covariance
        self._clusters = int(fit.inference.clusters)
        self._is_robust = fit.specification.is_robust
        self._rows = {term: self._effect(term) for term in fit.terms.all}

    def _effect(self, term: Term) -> Effect:
        """Return a row of the table of estimates. A term that was dropped has only its name."""
        if term in self._terms.dropped:
            return Effect(term.name)
        inferred, index = self._fit.inference, term.input
        return Effect.from_estimate(
            term.name,
            estimate=float(inferred.estimates[index]),
            std_error=math.sqrt(max(self._covariance[index, index], 0)),
            p_value=float(inferred.p_values[index]),
            critical_value=float(inferred.critical_values[index]),
            is_log_ratio=bool(self._family.ratio),
        )

    def single_effects(self) -> dict[str, list[Effect]]:
        """Return the rows of each feature whose terms can be read alone, unlike a spline's."""
        expansion = self._terms.expansion
        entangled = {*expansion.knots, *(name for pair in expansion.interactions for name in pair)}
        by_feature: dict[str, list[Effect]] = {}
        for term, effect in self._rows.items():
            if term.feature and term.feature not in entangled:
                by_feature.setdefault(term.feature, []).append(effect)
        return by_feature

    def files(self) -> dict[str, bytes]:
        """Return the CSV files, by name."""
        tests: list[list[str | float | None]] = [["feature", "df", "chi_square", "p_value"]]
        for name, test in self._feature_tests():
            figures = [test.statistic, test.p_value] if test.degrees else [None, None]
            tests.append([name, int(test.degrees), *figures])

        terms = self._terms.all
        inputs = [term.input for term in terms]
        is_dropped = np.array([term in self._terms.dropped for term in terms])
        matrix = self._covariance[np.ix_(inputs, inputs)]
        is_empty = np.isnan(matrix) | is_dropped | is_dropped[:, None]
        cells = np.where(is_empty, np.array(None), matrix).tolist()
        covariance = [["term", *(term.name for term in terms)]]
        covariance += [[term.name, *row] for term, row in zip(terms, cells, strict=True)]
        return {
            TABLE: effects.csv_file([*self._rows.values(), *self._account.rows]),
            TESTS: to_csv(tests),
            COVARIANCE: to_csv(covariance),
            **self._account.tables,
        }

    def _feature_tests(self) -> list[tuple[str, effects.ChiSquare]]:
        return list(zip(self._terms.by_feature, self._fit.inference.tests, strict=True))

    def warnings(self, has_repeats: bool) -> Iterator[str]:
        """Yield reasons to distrust the estimates. `has_repeats`: someone has several rows."""
        n_terms = len(self._terms.estimated)
        n_slopes = len([term for term in self._terms.estimated if term.feature])
        events = self._family.events
        if dropped := self._dropped_with_reasons():
            yield f"the table has no estimate for {listed(dropped)}"
        method = self._fit.specification.method
        if events < _MIN_EVENTS_PER_TERM * n_slopes and not method.cures_separation:
            yield (
                f"the events are only {events:,.0f} for {counted(n_slopes, 'term')}: with fewer "
                f"than {_MIN_EVENTS_PER_TERM} events for each term, estimated ratios tend to be "
                "too far from 1, and their intervals are unreliable"
            )
        if has_repeats and not (self._is_robust or self._terms.schema.groups):
            yield (
                "the standard errors treat each row as a different person, though the schema has "
                "an `id`: if people have several rows, set `errors: robust`"
            )
        if 0 < self._clusters < max(_MIN_CLUSTERS, n_terms + 1):
            yield (
                f"the standard errors rest on only {counted(self._clusters, 'cluster')}, for "
                f"{counted(n_terms, 'term')}, so they are likely to be too small"
            )
        category_rows = self._terms.category_rows.items()
        small = [quoted(name) for name, rows in category_rows if 0 < rows < _MIN_CATEGORY_ROWS]
        if small and self._is_robust:
            yield (
                f"fewer than {_MIN_CATEGORY_ROWS} rows have {listed(small)}, so robust standard "
                "errors are too small for any comparison with such a category"
            )
        if self._fit.has_statistic("deviance"):
            loss = self._fit.inference.loss
            yield from self._family.warnings(loss, self._fit.n_parameters, self._is_robust)
        yield from self._account.warnings

    def sections(self, cohort: Cohort, imputes: bool) -> Iterator[Section]:
        """Yield the report's table of estimates, the joint tests, the plots, and then the rest."""
        family = self._family
        if imputes:
            lead = f"{family.subject}, fitted on {counted(int(family.rows), 'row')}."
        else:
            lead = (
                f"{family.subject}, fitted on {counted(int(family.rows), 'complete row')}. Rows "
                "left out for a missing value in the outcome or a feature: "
                f"{format_count(cohort.left_out, cohort.least)}."
            )
        how = self._account.site_adjustment
        lead += f" It is adjusted for site: {how}." if how else " It is not adjusted for site."
        notes = " ".join([*self._account.notes, *self._notes(is_guarded=cohort.least > 1)])
        content: list[Content] = [self._report_table(), notes]
        yield Section("estimates", "Estimates", lead, content, Medium.BOTH)
        yield from self._test_sections()
        yield from self._forest_sections()
        yield from spline_plots.sections(self._fit)
        yield from self._account.sections

    def _report_table(self) -> Table:
        table = effects.report_table(
            [*self._rows.values(), *self._account.rows], self._family.ratio
        )
        if not self._fit.is_imputed:
            return table
        fractions = self._fit.inference.missing_information
        cells = [
            percent(None if t in self._terms.dropped else fractions[t.input]) for t in self._rows
        ]
        cells += [percent(None)] * len(self._account.rows)
        rows = [[*row, cell] for row, cell in zip(table.rows, cells, strict=True)]
        return Table([*table.header, "FMI"], rows)

    def _test_sections(self) -> Iterator[Section]:
        """Yield the joint tests of several terms. That of one term is in the table already."""
        rows = [[name, *test.cells()] for name, test in self._feature_tests() if test.degrees > 1]
        if not rows:
            return
        curves = zip(self._terms.by_curve, self._fit.inference.curve_tests, strict=True)
        rows += [[f"{name}, beyond a straight line", *test.cells()] for name, test in curves]
        table = Table(["Feature", "Chi-square", "Degrees of freedom", "p"], rows)
        lead = "Each is Wald's test that all of a feature's terms are 0."
        yield Section("tests", "Joint tests", lead, [table], Medium.BOTH)

    def _forest_sections(self) -> Iterator[Section]:
        curved = {c.name for c in self._terms.expansion.derived if any(f.knots for f in c.factors)}
        plotted = [
            effect
            for term, effect in self._rows.items()
            if effect.estimate is not None and term.name != INTERCEPT
            if term.name not in curved and term.feature not in self._terms.expansion.knots
        ]
        if not plotted:
            return
        ratio = self._family.ratio
        lead = "Each is for one unit of a numeric feature, or for a category against its "
        lead += "reference, with the other terms held equal. A line is a 95% interval."
        if len(plotted) > MAX_PLOTTED:
            lead += f" These are the first {MAX_PLOTTED} terms."
        title = f"{ratio}s" if ratio else "Effects"
        yield Section("forest", title, lead, [effects.forest_plot(plotted, ratio)])

    def _dropped_with_reasons(self) -> list[str]:
        reasons = {term.name: reason for term, reason in self._terms.dropped.items()}
        for feature in self._terms.schema.features:
            if len(feature.categories) == 1:
                reasons[feature.name] = "it has only one category"
        return [f"{quoted(name)} ({reason})" for name, reason in reasons.items()]

    def _notes(self, is_guarded: bool) -> Iterator[str]:
        terms = self._terms
        if dropped := self._dropped_with_reasons():
            yield f"Dropped from the model: {listed(dropped, len(dropped))}."
        if is_guarded and terms.unseen_categories:
            yield EMPTY_CATEGORY_NOTE
        columns = [column for column in terms.schema.features if column.categories]
        if references := [f"{c.name}={c.category_names[c.reference_index]}" for c in columns]:
            yield f"Reference categories: {listed(references, len(references))}."
        for name, knots in terms.expansion.knots.items():
            places = listed([f"{knot:g}" for knot in knots], len(knots))
            yield f"The spline of {quoted(name)} has knots at {places}."
        if terms.expansion.interactions:
            yield "A term that interacts is its effect where the other is 0, or at its reference."
        if self._clusters:
            errors = f"robust, clustered by id ({counted(self._clusters, 'cluster')})"
        elif self._is_robust:
            errors = f"robust ({self._family.robust_errors_name})"
        else:
            errors = "model-based"
        degrees = self._family.degrees_of_freedom(self._fit.n_parameters, self._clusters)
        if self._fit.is_imputed:
            distribution = "t with Barnard and Rubin's degrees of freedom"
        elif math.isinf(degrees):
            distribution = "the normal distribution"
        else:
            distribution = f"t with {degrees:,.0f} degrees of freedom"
        yield f"Standard errors are {errors}."
        yield f"Intervals and p-values are Wald's, from {distribution}."
        if self._fit.is_imputed:
            yield "FMI is the fraction of missing information."
