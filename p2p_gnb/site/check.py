"""Is this site ready for a run? Nothing here writes a file or sends a statistic."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from p2p_gnb.errors import FederationError, InputError, PrivacyError
from p2p_gnb.federation.schema import Schema
from p2p_gnb.ring.probe import probe
from p2p_gnb.site import state
from p2p_gnb.site.data import SiteData
from p2p_gnb.site.first_pass import Wanted
from p2p_gnb.site.node import Node
from p2p_gnb.stats.moments import Moments, summarise
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.summary import Summary
from p2p_gnb.tables.table import Table
from p2p_gnb.text import counted, listed, quoted


class Finding(NamedTuple):
    """`status` is the exit status that a problem calls for. A `hint` alone makes it a note."""

    text: str
    hint: str = ""
    status: int = 0


def of_files(node: Node) -> Iterator[Finding]:
    federation, peer = node.federation, node.peer
    yield Finding(f"peers.yaml is valid, with {counted(len(federation.peers), 'peer')}")
    yield Finding(f"the key is the one listed for {peer.name}")
    for folder, option in ((node.out, "--out"), (node.state_folder, "--state")):
        if not _is_writable(folder):
            yield Finding(
                f"cannot write in {folder}", f"choose another with {option}", InputError.status
            )


def _is_writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK)


def of_ledger(node: Node, own: SiteData) -> Finding:
    """Judge a run of all the sites, as the ledger would."""
    ledger, federation = state.ledger(node.state_folder), node.federation
    try:
        node.guard(ledger, own).judge({peer.name: peer.public_key for peer in federation.sites})
    except PrivacyError as error:
        return Finding(error.message, error.hint, error.status)
    spent = f" and epsilon {ledger.spent:g} spent" if ledger.spent else ""
    return Finding(
        f"the ledger, with {counted(len(ledger.runs), 'earlier run')}{spent}, allows this one"
    )


class Contribution(NamedTuple):
    """What a site would add to a run, for its own eyes."""

    rows_by_class: dict[str, int]
    gaps_by_feature: dict[str, int]
    suspicions: list[Finding]


def read(node: Node, table: Table) -> tuple[SiteData, Contribution | None]:
    """Read as a run would. The contribution is by the classes of the main outcome, if any."""
    whole, label = node.study.schema, node.study.main_outcome
    if label is None:
        return node.read(table), None
    schema = Schema(label, whole.features, whole.missing)
    wanted = Wanted(schema, Side.TRAINING, Moments(schema))
    own = node.read(table, also=[wanted])
    return own, _contribution(schema, summarise(schema, own.tallied(wanted).total()))


def _contribution(schema: Schema, summary: Summary) -> Contribution:
    rows = int(summary.rows.sum())
    counts = [table.sum(axis=0) for table in summary.categories]
    known = [*summary.known.sum(axis=0), *(found.sum() for found in counts)]
    constant = [*(summary.overall_variance == 0), *((found > 0).sum() == 1 for found in counts)]
    facts = sorted(zip(schema.numeric + schema.categorical, known, constant, strict=True))
    gaps, suspicions = {}, []
    for feature, count, is_constant in facts:
        name = schema.features[feature].name
        gaps[name] = rows - int(count)
        if rows and not count:
            suspicions.append(
                Finding(f"{quoted(name)} is missing in every row", "was it exported?")
            )
        elif count > 1 and is_constant:
            hint = "if that value marks a gap, list it under `missing` in peers.yaml"
            suspicions.append(Finding(f"{quoted(name)} is constant: the same in every row", hint))
    by_class = dict(zip(schema.class_names, map(int, summary.rows), strict=True))
    return Contribution(by_class, gaps, suspicions)


def of_network(node: Node, longest_s: float) -> Iterator[Finding]:
    try:
        port = node.listen()
    except InputError as error:
        port = None
        if state.is_locked(node.state_folder):
            yield Finding("this site's node is running, and answers other sites' checks itself")
        else:
            yield Finding(error.message, error.hint, error.status)
    with port or nullcontext():
        probes, callers = probe(node.federation, node.identity, port, longest_s)
    # A peer on the ring needs its successor; one that only dials out needs any one peer.
    reached = any(found.fault is None for found in probes)
    needed = probes[:1] if node.peer.address else [] if reached else probes
    for found in probes:
        name = found.peer.name
        if found.fault is None:
            yield Finding(f"{name} answers at {found.peer.address}; key and peers.yaml agree")
        elif found.unreachable and found not in needed:
            yield Finding(
                found.fault[0], f"this matters only if a nearer peer is absent; {found.fault[1]}"
            )
        else:
            yield Finding(*found.fault, FederationError.status)
    if callers:
        yield Finding(f"{listed(sorted(callers))} reached this site's port")
    elif port:
        yield Finding(
            "nobody dialled this site, so its own port is untested",
            "run `check --network --timeout 5m` while the other sites run theirs",
        )
