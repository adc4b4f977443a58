"""A model's estimates as `table.csv`, as a table to read and as a forest plot; chi-square tests."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.sections import Axis, Estimate, Forest, Panel, Table, significant, span
from p2p_gnb.stats import portable
from p2p_gnb.util.text import to_csv

INTERCEPT = "intercept"
MAX_PLOTTED = 60

_MAX_LOG_RATIO = 700  # the exponential of much more than this overflows a float
_ROUNDING_PER_EVENT = 1e-12  # a smaller variance of a score is only rounding error


class Effect(NamedTuple):
    """One row of `table.csv`, whose columns are these fields. A figure that is absent is None."""

    term: str
    estimate: float | None = None
    std_error: float | None = None
    lower: float | None = None
    upper: float | None = None
    p_value: float | None = None
    ratio: float | None = None
    ratio_lower: float | None = None
    ratio_upper: float | None = None

    @classmethod
    def from_estimate(
        cls,
        term: str,
        estimate: float,
        std_error: float,
        p_value: float,
        critical_value: float,
        is_log_ratio: bool,
    ) -> "Effect":
        """Build a row whose interval is the estimate ± `critical_value` standard errors.

        If the estimate is the log of an odds, rate or hazard ratio, the row has that ratio too.
        """
        lower = estimate - critical_value * std_error
        upper = estimate + critical_value * std_error
        effect = cls(term, estimate, std_error, lower, upper, p_value if std_error else None)
        if not is_log_ratio:
            return effect
        return effect._replace(
            ratio=_ratio(estimate), ratio_lower=_ratio(lower), ratio_upper=_ratio(upper)
        )


class EffectsSummary(NamedTuple):
    """What a study's overview needs of one model, to show an effect across models side by side."""

    outcome: str  # the name of its column
    ratio: str  # the title of a ratio, such as "Odds ratio"; empty for a difference in means
    rows: int
    by_feature: Mapping[str, Sequence[Effect]]  # each feature's rows of the table
    exposure: str  # the feature that the analysis is about, if one of its keys says so
    methods: Sequence[str]  # how it differs from a plain fit, as in "imputed 20 times"
    covariates: int  # how many features besides one it is adjusted or weighted for
    is_site_adjusted: bool


def _ratio(log_ratio: float) -> float | None:
    return float(portable.exp(np.array(log_ratio))) if abs(log_ratio) < _MAX_LOG_RATIO else None


def csv_file(effects: Iterable[Effect]) -> bytes:
    return to_csv([Effect._fields, *effects])


def report_table(effects: Sequence[Effect], ratio_title: str) -> Table:
    """Format the estimates for the report. With no `ratio_title`, the ratios are left off."""
    header = ["Term", "Estimate", "Std. error", "95% interval", "p"]
    if ratio_title:
        header += [ratio_title, "95% interval"]
    rows = []
    for effect in effects:
        row = [
            effect.term,
            significant(effect.estimate),
            significant(effect.std_error),
            _format_interval(effect.lower, effect.upper),
            format_p_value(effect.p_value),
        ]
        if ratio_title:
            row.append(significant(effect.ratio))
            row.append(_format_interval(effect.ratio_lower, effect.ratio_upper))
        rows.append(row)
    return Table(header, rows)


def _format_interval(lower: float | None, upper: float | None) -> str:
    return "–" if lower is None or upper is None else span([lower, upper], significant)


def format_p_value(value: float | None) -> str:
    if value is None:
        return "–"
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def forest_plot(effects: Sequence[Effect], ratio_title: str, most: int = MAX_PLOTTED) -> Forest:
    """Plot the estimates with their intervals or, given a `ratio_title`, the ratios.

    Ratios go on a logarithmic axis, where 0.5 is as far from 1 as 2 is.
    """
    effects = effects[:most]
    no_effect = 1.0 if ratio_title else 0.0
    estimates = []
    on_axis = [no_effect]
    for effect in effects:
        if ratio_title:
            value, ends = effect.ratio, (effect.ratio_lower, effect.ratio_upper)
        else:
            value, ends = effect.estimate, (effect.lower, effect.upper)
        known_ends = [end for end in ends if end is not None]
        if value is not None and len(known_ends) == 2:
            estimates.append(Estimate(value, known_ends))
            on_axis += known_ends
        else:
            estimates.append(Estimate(None, known_ends))

    low, high = min(on_axis), max(on_axis)
    if ratio_title:
        low, high = max(low, 1e-100), min(high, 1e100)
        margin = max((high / low) ** 0.04, 1.0001)
        axis = Axis(ratio_title, low / margin, high * margin, logarithmic=True)
    else:
        margin = (high - low) * 0.04 or 1
        axis = Axis("Estimate", low - margin, high + margin)
    names = [effect.term for effect in effects]
    return Forest(names, [Panel(axis, estimates, no_effect)], pooled=False)


class ChiSquare(NamedTuple):
    """The result of a chi-square test. With 0 `degrees` of freedom, there was nothing to test."""

    statistic: float = 0.0
    degrees: float = 0.0
    p_value: float = 1.0

    @classmethod
    def from_statistic(cls, statistic: float, degrees: int) -> "ChiSquare":
        if not degrees:
            return cls()
        statistic = max(statistic, 0.0)
        return cls(statistic, degrees, _chi_square_tail(statistic, int(degrees)))

    @classmethod
    def score_test(cls, scores: Floats, variance: Floats, events: float) -> "ChiSquare":
        """Make a score test from a vector of scores and their covariance matrix.

        The degrees of freedom are the matrix's rank. The number of `events` sets how small an
        eigenvalue must be to count as zero.
        """
        eigenvalues, axes = np.linalg.eigh(variance)
        varies = eigenvalues > _ROUNDING_PER_EVENT * events
        statistic = float(np.square(scores @ axes)[varies] @ (1 / eigenvalues[varies]))
        return cls.from_statistic(statistic, varies.sum())

    def cells(self) -> list[str]:
        if not self.degrees:
            return ["–", "0", "–"]
        return [f"{self.statistic:,.4f}", f"{self.degrees:.0f}", format_p_value(self.p_value)]

    def __str__(self) -> str:
        statistic, degrees, p_value = self.cells()
        noun = "degree" if degrees == "1" else "degrees"
        return f"chi-square {statistic} on {degrees} {noun} of freedom, p {p_value}"


def _chi_square_tail(statistic: float, degrees: int) -> float:
    """Return the chance of a larger statistic, by the finite series for whole `degrees`.

    SciPy has this function, but takes longer to import than a small regression takes to run.
    """
    half = statistic / 2
    if not half:
        return 1.0
    tail = math.erfc(math.sqrt(half)) if degrees % 2 else 0.0
    for step in range(degrees // 2):
        power = step + degrees % 2 / 2
        tail += math.exp(power * math.log(half) - half - math.lgamma(power + 1))
    return min(tail, 1.0)
