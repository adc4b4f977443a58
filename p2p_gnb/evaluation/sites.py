"""A model's figures site by site, beside the pooled ones."""

from collections.abc import Iterator, Sequence

from p2p_gnb.evaluation.metrics import Metrics, interval
from p2p_gnb.sections import (
    Axis,
    Cell,
    Content,
    Estimate,
    Forest,
    Medium,
    Panel,
    Section,
    Table,
    decimal,
    figure,
    span,
)
from p2p_gnb.text import counted, listed, quoted

_MUCH_LOWER = 0.05  # than the pooled AUC
_FIT = {"slope": "Slope", "intercept": "Intercept", "observed_expected": "O/E"}

Named = Sequence[tuple[str, Metrics]]


def worse(metrics: Metrics, surely: bool) -> str:
    """List the sites with a much lower AUC. It is `surely` so if the whole interval is lower."""
    pooled, found = metrics["roc_auc"], []
    for name, site in (metrics["sites"] or {}).items():
        if None not in (pooled, area := site["roc_auc"]) and area <= pooled - _MUCH_LOWER:
            ends = interval(site, "roc_auc")
            found += [(area, name)] * (bool(ends and ends[1] < pooled) == surely)
    return listed([f"{name} ({area:.3f})" for area, name in sorted(found)], 4)


def section(metrics: Metrics, held_out: bool) -> Section:
    named, lead = by_name(metrics), basis(held_out)
    if metrics["privacy"]:
        lead += " The figures include noise."
    elif metrics["intervals"]:
        lead += " AUCs have 95% intervals."
    if metrics["calibration_fit"]:
        lead += (
            " A calibration slope below 1 means that the probabilities are too extreme. O/E is the "
            f"rows of {quoted(metrics['event'])} observed, over those that the model expected."
        )
    forest = Forest([name for name, _ in named], [*_panels(named)])
    return Section("sites", "Site by site", lead, [forest, _table(named), *_findings(metrics)])


def brief(metrics: Metrics, held_out: bool) -> Section:
    content: list[Content] = [_table(by_name(metrics)), *_findings(metrics)]
    return Section("site-figures", "", basis(held_out), content, Medium.TERMINAL)


def own(metrics: Metrics, heading: Section) -> Iterator[Section]:
    """`metrics` are this site's."""
    if metrics["rows"]:
        yield heading._replace(content=[_table([("This site", metrics)])])
        area, loss = figure(metrics["roc_auc"]), figure(metrics["log_loss"])
        rows = counted(metrics["rows"], "test row")
        line = f"On this site's {rows}: ROC AUC {area}, log loss {loss}"
        yield Section("own-figures", "", line, medium=Medium.TERMINAL, local=True)


def by_name(metrics: Metrics) -> Named:
    return [*metrics["sites"].items(), ("All sites", metrics)]


def basis(held_out: bool) -> str:
    if held_out:
        return "Each site was tested with a model trained on the others. The final one uses all."
    return "The same model was tested at each site."


def _findings(metrics: Metrics) -> list[str]:
    sure, unsure, said = worse(metrics, surely=True), worse(metrics, surely=False), []
    if sure:
        said.append(f"The pooled AUC of {metrics['roc_auc']:.3f} hides a much lower one at {sure}.")
    if unsure:
        doubt = "that may be noise" if metrics["privacy"] else "with those rows it may be chance"
        said.append(f"The AUC is {'also ' * bool(sure)}much lower at {unsure}, but {doubt}.")
    return [" ".join(said)] if said else []


def _table(named: Named) -> Table:
    fit = _FIT if named[-1][1]["calibration_fit"] else {}
    rows: list[list[str | Cell]] = [
        [
            name,
            f"{found['rows']:,}",
            Cell(decimal(found["roc_auc"]), span(interval(found, "roc_auc"))),
            *(decimal(found[key]) for key in ("accuracy", "log_loss")),
            *(decimal(found["calibration_fit"][key]) for key in fit),
        ]
        for name, found in named
    ]
    return Table(["Site", "Rows", "ROC AUC", "Accuracy", "Log loss", *fit.values()], rows)


def _panels(named: Named) -> Iterator[Panel]:
    each, pooled = [found for _, found in named], named[-1][1]
    areas = [Estimate(found["roc_auc"], interval(found, "roc_auc")) for found in each]
    lowest = max(min(_reached(areas, 0.5)) - 0.02, 0)
    yield Panel(Axis("ROC AUC", lowest, 1), areas, pooled["roc_auc"])
    if pooled["calibration_fit"]:
        for key, title in (("slope", "Calibration slope"), ("observed_expected", "O/E")):
            yield from_zero(title, [Estimate(found["calibration_fit"][key]) for found in each], 1)
    else:
        losses = [Estimate(found["log_loss"]) for found in each]
        yield from_zero("Log loss", losses, pooled["log_loss"])


def from_zero(title: str, estimates: list[Estimate], line: float) -> Panel:
    reached = _reached(estimates, line)
    return Panel(Axis(title, min(0, *reached), 1.15 * max(reached) or 1), estimates, line)


def _reached(estimates: list[Estimate], line: float) -> list[float]:
    return [
        line,
        *(x for value, ends in estimates for x in (value, *(ends or ())) if x is not None),
    ]
