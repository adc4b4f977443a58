"""What a study would do at this site: what a data steward reads before answering.

This needs only the proposal and the audit trail. What the node finds in the table is added to it.
"""

import json
from typing import Any, NamedTuple

from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.schema import Column, where_clause
from p2p_gnb.config.schema_section import plain_column
from p2p_gnb.node import check
from p2p_gnb.node.plan import Plan
from p2p_gnb.standing.client import Client
from p2p_gnb.standing.results import delivery_sentence
from p2p_gnb.standing.study import Study
from p2p_gnb.standing.trust import Footprint, Precedents
from p2p_gnb.util.text import duration


class ReviewPart(NamedTuple):
    """A heading of a review, with its points."""

    title: str
    points: list[str]


def describe(study: Study, client: Client, in_full: bool) -> list[ReviewPart]:
    """Return what a study releases, reads and changes, with what most needs reading last.

    Unless `in_full`, it leaves out what a person has signed off for the last study already.
    """
    federation, plan = client.plan_of(study)
    footprint = Footprint.of(federation, plan)
    precedents = Precedents(client.trail, study.id)
    last = client.trail.study(precedents.last_id) if precedents.last_id else None
    releases = _releases(study, federation, plan)
    settings = _settings(federation, plan)
    if last is None:
        peers = [f"{peer.name} ({peer.role})" for peer in study.terms.peers]
        analyses = settings.get("study") or [settings["model"]]
        rest = {key: settings[key] for key in ("evaluation", "privacy", "quorum")}
        return [
            ReviewPart("What it releases", releases),
            ReviewPart("Peers, with whom nobody here has approved a study yet", [", ".join(peers)]),
            ReviewPart("Analyses", [*map(inline_yaml, analyses), inline_yaml(rest)]),
            ReviewPart("Columns that it reads", _columns(plan, set(), with_entries=True)),
        ]

    earlier = client.plan_of(last)
    if not in_full:
        signed_off = _releases(last, *earlier)
        releases = [point for point in releases if point not in signed_off]
        rest_is = "The rest is" if releases else "It is all"
        releases.append(f"{rest_is} as for {last.name}, and --full lists it.")
    changes = list(check.settings_changes("", _settings(*earlier), settings, in_full=True))
    new = set(precedents.new_columns(footprint))
    parts = [
        ReviewPart("What it releases", releases),
        ReviewPart("Columns that it reads", _columns(plan, new, with_entries=in_full)),
        ReviewPart(f"Changes since {last.name}, which a person here approved", changes or ["none"]),
        ReviewPart("WEAKER PROTECTION than was approved", precedents.weakenings(footprint)),
    ]
    return [part for part in parts if part.points]


def _settings(federation: Federation, plan: Plan) -> Any:
    """Return all that a study file says, as plain data with every default written out."""
    settings = json.loads(json.dumps(plan.settings()))
    for entry in settings.get("study") or [settings["model"]]:
        entry.pop("tested", None)  # which follows from `evaluation`
    settings["federation"] = federation.name
    settings["quorum"] = federation.quorum or "all"
    settings["timeout"] = duration(federation.timeout_s)
    return settings


def _columns(plan: Plan, new: set[str], with_entries: bool) -> list[str]:
    """Return the table's columns that a plan reads, and then every formula and condition.

    `with_entries` adds their categories and missing codes, which can pick out a value too.
    """
    schema = plan.schema

    def name_of(column: Column) -> str:
        names = (column.name, *column.aliases)
        return " or ".join(inline_yaml(name) + (" [NEW]" if name in new else "") for name in names)

    points = [", ".join(dict.fromkeys(map(name_of, schema.read)))]
    if schema.id:
        points.append(f"{inline_yaml(schema.id.name)} tells people apart, and is never sent")
    points += [f"only the rows where {condition.text}" for condition in schema.where]
    conditions = list(schema.where)
    for name, analysis in plan.analyses.items():
        own, who = analysis.schema, name or "the model"
        conditions += own.conditions
        if own.conditions:
            points.append(f"for {who}, only the rows{where_clause(own.conditions)}")
        if own.weights:
            points.append(f"for {who}, {inline_yaml(own.weights.name)} weights the rows")
        if own.groups:
            points.append(f"for {who}, {inline_yaml(own.groups.name)} puts the rows in groups")
    inputs = [column for condition in conditions for column in condition.inputs]
    points += dict.fromkeys(text for c in (*inputs, *schema.listed) for text in _formulas(c))
    if with_entries:
        coded = [c for c in (*schema.read, *schema.listed) if c.categories or c.missing]
        entries = [inline_yaml(plain_column(column._replace(formula=None))) for column in coded]
        if schema.missing:
            entries.append(inline_yaml({"missing": list(schema.missing)}))
        if entries:
            points.append(", ".join(dict.fromkeys(entries)))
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
