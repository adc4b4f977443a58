"""The plot of each spline in a regression, with its 95% band."""

from collections.abc import Iterator, Sequence

import numpy as np

from p2p_gnb.analyses.linear.fitting import RegressionFit
from p2p_gnb.sections import Axis, Chart, Charts, Section, Series
from p2p_gnb.stats.expansion import spline_factors

_POINTS = 81
_MAX_LOG_RATIO = 20.0  # a band that is wider than this is cut off


def sections(fit: RegressionFit) -> Iterator[Section]:
    """Yield one section with a chart for each spline, if there are any."""
    expansion = fit.terms.expansion
    if not expansion.knots:
        return
    charts = [_chart(fit, name, knots) for name, knots in expansion.knots.items()]
    if len(charts) == 1:
        charts = [charts[0]._replace(wide=True)]
    lead = (
        "Each curve runs between the outer knots, and compares a value with the one that its title "
        "names, with the other terms held equal. The band is a 95% interval."
    )
    if any(name in pair for name in expansion.knots for pair in expansion.interactions):
        lead += " A feature that it interacts with is at 0, or at its reference."
    yield Section("splines", "Splines", lead, [Charts(charts)])


def _chart(fit: RegressionFit, name: str, knots: Sequence[float]) -> Chart:
    """Plot a spline against its value at the middle of its knots."""
    middle = float(np.median(knots))
    x = np.union1d(np.linspace(knots[0], knots[-1], _POINTS), [middle])
    values = np.append(x, middle)[None]
    columns = np.array([factor.of(values) for factor in spline_factors(0, name, knots)])
    contrasts = columns[:, :-1] - columns[:, -1:]
    inputs = [term.input for term in fit.terms.all if term.feature == name]
    inferred = fit.inference
    curve = inferred.estimates[inputs] @ contrasts
    covariance = np.nan_to_num(inferred.covariance[np.ix_(inputs, inputs)])
    variances = np.maximum((covariance @ contrasts * contrasts).sum(axis=0), 0)
    reach = inferred.critical_values[inputs].max() * np.sqrt(variances)
    lines = np.array([curve, curve - reach, curve + reach])

    ratio = fit.family.ratio
    if ratio:
        lines = np.exp(np.clip(lines, -_MAX_LOG_RATIO, _MAX_LOG_RATIO))
        axis = Axis(ratio, lines.min() / 1.05, lines.max() * 1.05, logarithmic=True)
    else:
        margin = 0.04 * np.ptp(lines) or 1
        axis = Axis("Difference", lines.min() - margin, lines.max() + margin)
    band = Series(0, np.append(x, x[::-1]), np.append(lines[1], lines[2, ::-1]), band=True)
    series = [band, Series(0, x, lines[0])]
    x_axis = Axis(name, knots[0], knots[-1])
    return Chart(f"{name}, against {middle:g}", x_axis, axis, series, level=1 if ratio else 0)
