"""`report.html`: a run for a person to read. One file, with no script and no outside request."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from p2p_gnb.federation.disclosure import describe
from p2p_gnb.federation.keys import format_key
from p2p_gnb.federation.terms import Federation
from p2p_gnb.learning.logistic import History
from p2p_gnb.learning.metrics import Metrics
from p2p_gnb.learning.training import Trained
from p2p_gnb.results import charts, report_quality
from p2p_gnb.results.charts import Axis, Series
from p2p_gnb.results.log import Entry
from p2p_gnb.results.markup import Markup, join, section, shaded, table, tag
from p2p_gnb.results.receipt import Receipt
from p2p_gnb.results.report_features import features
from p2p_gnb.text import counted, listed, quoted

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""
_SPREAD = Markup("<!-- spread -->")
_MAX_EVENTS = 24
_MAX_SPREAD_CLASSES = 16


class Results(NamedTuple):
    """All that a member has at the end of a run. `alone` scores the model of its own rows."""

    trained: Trained
    metrics: Metrics
    local_metrics: Metrics
    alone: Metrics | None
    own_rows: list[int]
    receipt: Receipt


def render(federation: Federation, name: str, results: Results, events: Sequence[Entry]) -> bytes:
    schema, trained, receipt = federation.schema, results.trained, results.receipt
    title = federation.name or f"A model of {schema.label.name}"
    signed = tag(
        "span.badge.bad",
        f"receipt incomplete: {listed(receipt.unsigned)} did not sign",
        id="receipt",
    )
    if not receipt.unsigned:
        signed = tag("span.badge.good", f"signed by all {len(receipt.members)} sites", id="receipt")
    about = f"{trained.model.title} for {quoted(schema.label.name)}, "
    about += f"trained by {listed([*receipt.members], 6)}. "
    cautions = tag("ul.cautions", [tag("li", f"{c[0].upper()}{c[1:]}.") for c in trained.cautions])
    body = [
        tag("header", tag("h1", title), tag("p.lead", about, signed)),
        report_quality.headline(results.metrics, trained.summary.rows.sum()),
        cautions if trained.cautions else "",
        *report_quality.sections(results.metrics),
        _rounds(trained.history) if trained.history else "",
        features(schema, trained.summary),
        report_quality.comparison(name, results.local_metrics, results.alone),
        _SPREAD,
        section(
            "privacy",
            "What this run released",
            "",
            tag("ul", [tag("li", line) for line in describe(federation, [*receipt.members])]),
        ),
        _members(federation, receipt),
        _timeline(name, events),
        tag(
            "footer",
            f"Run {receipt.run.hex()[:8]}, as seen at {name}. To check its files: ",
            tag("code", "p2p-gnb verify DIR --config peers.yaml"),
        ),
    ]
    style = Markup(Path(__file__).with_name("report.css").read_text())
    return join(Markup(_HEAD), tag("title", title), tag("style", style), tag("body", body)).encode()


def _rounds(history: History) -> Markup:
    losses, count = history.losses, len(history.losses)
    axes = Axis("Round", 0, max(count, 5)), Axis("Loss", 0, 1.05 * losses[0] or 1)
    series = [Series(0, range(1, count + 1), losses)]
    chart = charts.lines("Loss by round", *axes, series, 200, "dots" if count <= 40 else "")
    ending = "converged" if history.stopped_by == "tol" else f"stopped at {history.stopped_by}"
    explanation = (
        f"Training {ending} after {counted(count, 'round')}, at a loss of {min(losses):.4f}."
    )
    return section("rounds", "Training", explanation, tag("div.charts", chart))


def _members(federation: Federation, receipt: Receipt) -> Markup:
    rows = []
    for peer in federation.peers:
        part = "signed the results" if peer.name in receipt.signatures else "did not sign"
        part = part if peer.name in receipt.members else "relay" if peer.relay else "absent"
        rows.append([peer.name, part, tag("code", format_key(peer.public_key))])
    explanation = "A site's signature says that it holds exactly this model and these figures."
    return section(
        "members", "Who took part", explanation, table(["Peer", "Part", "Key"], rows, "words")
    )


def _timeline(name: str, events: Sequence[Entry]) -> Markup:
    steps = [entry for entry in events if entry.level == "INFO" and entry.event != "round"]
    if len(steps) > _MAX_EVENTS:
        del steps[_MAX_EVENTS // 2 : -_MAX_EVENTS // 2]
    times = [datetime.fromisoformat(entry.time) for entry in steps]
    rows = [
        [f"{(t - times[0]).total_seconds():,.2f} s", e.text]
        for t, e in zip(times, steps, strict=True)
    ]
    began = f"{name} started on {times[0]:%Y-%m-%d at %H:%M:%S} UTC." if times else ""
    return section("timeline", "Timeline", began, table(["After", "Event"], rows, "words"))


def with_spread(page: bytes, classes: Sequence[str], rows: Mapping[str, Sequence[int]]) -> bytes:
    """Add each peer's training rows by class, which only a local rehearsal can know."""
    most = max(1, *(count for counts in rows.values() for count in counts))
    lines = [
        [
            name,
            *(shaded(f"{n:,}", n / most) for n in counts[:_MAX_SPREAD_CLASSES]),
            f"{sum(counts):,}",
        ]
        for name, counts in rows.items()
    ]
    spread = section(
        "spread",
        "How the classes were spread",
        "Training rows at each peer. In a real federation no site would see this table.",
        table(["Peer", *classes[:_MAX_SPREAD_CLASSES], "All"], lines, "heat"),
    )
    return page.replace(_SPREAD.encode(), spread.encode())
