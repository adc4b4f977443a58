"""What a study would do at this site: what a data steward reads before answering.

`describe` needs only the proposal and the audit trail. `check_table` reads the site's rows, so only
the node can do it. Nothing that is found in the rows leaves the site.
"""

import json
from typing import Any, NamedTuple

from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.schema import Column
from p2p_gnb.errors import as_p2p_error
from p2p_gnb.node import check
from p2p_gnb.node.check import Finding
from p2p_gnb.node.locations import TableLocations
from p2p_gnb.node.plan import Plan
from p2p_gnb.node.session import Node
from p2p_gnb.standing import study_file
from p2p_gnb.standing.study import Study
from p2p_gnb.standing.trail import Trail
from p2p_gnb.standing.trust import Footprint, Precedents
from p2p_gnb.util import events
from p2p_gnb.util.events import Event, Level, Progress, Topic
from p2p_gnb.util.text import duration, listed


class ReviewPart(NamedTuple):
    """A heading of a review, with its points."""

    title: str
    points: list[str]


def describe(study: Study, trail: Trail, own: Federation) -> list[ReviewPart]:
    """Return what a study changes, reads and releases. No list is cut short."""
    federation, plan = study_file.read(trail.proposal(study), own)
    footprint = Footprint.of(federation, plan)
    precedents = Precedents(trail, study.id)
    last = trail.study(precedents.last_id) if precedents.last_id else None
    parts = []
    if last:
        before = _settings(*study_file.read(trail.proposal(last), own))
        changes = list(check.settings_changes("", before, _settings(federation, plan)))
        title = f"Changes since {last.name}, the last study approved here"
        parts.append(ReviewPart(title, changes or ["none"]))
    new = set(precedents.new_columns(footprint)) if last else set()
    parts += [
        ReviewPart("WEAKER PROTECTION", precedents.weakenings(footprint)),
        ReviewPart("Analyses", [_analyses(plan)]),
        ReviewPart("Columns that it reads", _columns(plan, new)),
        ReviewPart("What it releases", _releases(study, federation, plan)),
    ]
    return [part for part in parts if part.points]


def _settings(federation: Federation, plan: Plan) -> Any:
    """Return all that a study file says, as plain data with every default written out."""
    settings = plan.settings()
    settings["federation"] = federation.name
    settings["quorum"] = federation.quorum or "all"
    settings["timeout"] = duration(federation.timeout_s)
    return json.loads(json.dumps(settings))


def _analyses(plan: Plan) -> str:
    named = [f"{name} ({each.kind})" if name else each.kind for name, each in plan.analyses.items()]
    return ", ".join(named)


def _columns(plan: Plan, new: set[str]) -> list[str]:
    """Return the table's columns that a plan reads, and then every formula and condition."""
    schema = plan.schema

    def name_of(column: Column) -> str:
        names = (column.name, *column.aliases)
        return " or ".join(inline_yaml(name) + (" [NEW]" if name in new else "") for name in names)

    points = [", ".join(dict.fromkeys(map(name_of, schema.read)))]
    if schema.id:
        points.append(f"{inline_yaml(schema.id.name)} tells people apart, and is never sent")
    points += [f"only the rows where {condition.text}" for condition in schema.where]
    inputs = [column for condition in schema.where for column in condition.inputs]
    points += dict.fromkeys(text for c in (*inputs, *schema.listed) for text in _formulas(c))
    return points


def _formulas(column: Column) -> list[str]:
    if not column.formula:
        return []
    inner = [text for source in column.formula.inputs for text in _formulas(source)]
    return [*inner, f"{inline_yaml(column.name)} = {column.formula.text}"]


def _releases(study: Study, federation: Federation, plan: Plan) -> list[str]:
    points = plan.disclosure(study.sites)
    if federation.quorum:
        waited = duration(federation.timeout_s)
        points.append(f"Any {federation.quorum} sites may run it without the rest, after {waited}.")
    return [*points, delivery_sentence(study)]


def delivery_sentence(study: Study) -> str:
    names = [peer.name for peer in study.recipients]
    return (
        f"The signed files and the public report are sent to {listed(names, len(names))}. Those "
        "include each model.json, which can hold counts that the reports hide."
    )


def check_table(planned: Node, tables: TableLocations) -> list[Finding]:
    """Read the site's table as a run would, and return any warnings, problems and objections."""
    findings: list[Finding] = []

    def keep(event: Event | Progress) -> None:
        if isinstance(event, Event) and event.shown and event.level >= Level.WARNING:
            findings.append(Finding(event.shown, "the run would go ahead"))
        elif isinstance(event, Event) and event.topic == Topic.READ:
            findings.append(Finding(event.shown))

    try:
        with events.listening(keep, alone=True):
            node = planned.with_tables(tables)
            assert node.data
            rows, summary = check.read_with_summary(node, node.data)
            findings += summary.suspicions
            findings += check.of_cells(node, rows)
            findings += check.of_ledger(node, rows, lists_changes=False)
    except Exception as error:  # Someone else wrote the study, and it must not stop the node.
        findings.append(Finding.of(as_p2p_error(error)))
    return findings
