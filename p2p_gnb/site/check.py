"""Is this site ready for a run? Nothing here writes a file or sends a statistic."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from p2p_gnb import events
from p2p_gnb.errors import FederationError, InputError, PrivacyError
from p2p_gnb.events import Topic
from p2p_gnb.privacy import cells
from p2p_gnb.privacy.guard import Doubt, Guard
from p2p_gnb.privacy.ledger import ROWS, SITE
from p2p_gnb.privacy.thin import Limit, is_thin
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.probe import probe
from p2p_gnb.site import custom, state
from p2p_gnb.site.node import Node
from p2p_gnb.site.opening.consent import how_to_allow
from p2p_gnb.site.opening.groups import groups_of
from p2p_gnb.site.opening.site_totals import LEAST_SITES
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.text import counted, listed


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
    if not state.is_locked(node.state_folder):  # or else this site's own node has its folders
        yield from _of_folders(node)


def _of_folders(node: Node) -> Iterator[Finding]:
    try:
        results = node.results_folder()
        results.refuse_if_held()
        if not node.peer.relay:
            results.refuse_clashes(node.study.result_files)
    except InputError as error:
        yield Finding(error.message, error.hint, error.status)
    with events.muting(Topic.RING):
        journal = Journal(node.state_folder / state.JOURNAL, math.inf)
    if journal.saved.is_signed:
        yield Finding(
            "this site has signed a run, and was stopped before it had finished",
            "run that command again first, on the same table and peers.yaml; it needs no peer",
        )


def _is_writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK)


def of_ledger(node: Node, own: SiteData) -> Iterator[Finding]:
    """Judge a run of all the sites, as far as one site can."""
    ledger, sites = state.ledger(node.state_folder), node.federation.sites
    guard = node.guard(ledger, own, {peer.name: peer.public_key for peer in sites})
    doubts, status = [doubt for doubt in guard.doubts if not doubt.known], PrivacyError.status
    objections, certain = guard.objections(doubts), {o.code for o in guard.objections([])}
    likely = {o.code for o in guard.objections(d for d in doubts if _is_likely(guard, d))}
    findings = [Finding(e.message, e.hint, status) for e in filter(None, [guard.overspending()])]
    for objection in objections:
        text, hint = str(objection), how_to_allow([objection])
        if objection.code not in certain:
            text += ", unless other sites' changes hide it"
        if node.consent.covers(objection):
            findings.append(Finding(f"by your consent: {text}"))
        else:
            findings.append(Finding(text, hint, status * (objection.code in likely)))
    yield from findings
    if new := listed(sorted({d.permit.subject for d in doubts if d.permit.kind == SITE})):
        text = f"beside an earlier run, this one may reveal the statistics of {new}"
        yield Finding(text, f"if so, the run tells {new}, and goes on only with consent from there")
    if unused := listed(node.consent.unused(objections)):
        hint = "only a run can show one that starts with `site-`"
        yield Finding(f"no objection here has the code {unused}", hint)
    if not any(finding.status for finding in findings):
        spent = f" and epsilon {ledger.spent:g} spent" if ledger.spent else ""
        earlier = counted(len(ledger.runs), "earlier run")
        yield Finding(f"the ledger, with {earlier}{spent}, allows this one")


def of_custom_sums(node: Node) -> Iterator[Finding]:
    hint = "read the program, which decides what is released"
    yield Finding("the model is custom, so its sums are masked but not guarded", hint)
    if node.study.schema.with_label:
        yield Finding("the schema is not applied", "the program must choose and check its rows")
    if caution := custom.beside_a_budget(state.ledger(node.state_folder)):
        yield Finding(caution, "give the program other rows, unless this site accepts that")


def _is_likely(guard: Guard, doubt: Doubt) -> bool:
    """Whether a doubt would stand if the other sites had done much as this one has."""
    found = guard.history.comparisons[doubt.place]
    return found.shows_a_change if doubt.permit.kind == ROWS else not found.has_changed_much


def of_cells(node: Node, own: SiteData) -> Iterator[Finding]:
    """What this site's own counts already say of the census."""
    study, limit = node.study, Limit.of(node.study.privacy)
    if study.privacy.epsilon:
        return
    training, tested = own.sizes(study.main_outcome)
    if not training or (not tested and study.evaluation.holdout):
        rows = "test rows" if training else "rows"
        outcome = (
            "min_count refuses the run" if limit and not limit.within_site else "all are warned"
        )
        hint = f"if fewer than {LEAST_SITES} sites have any, {outcome}"
        yield Finding(f"this site has no {rows}{study.qualifier}", hint)
    if not limit:
        return
    for group, counts in zip(groups_of(study), own.cells, strict=True):
        small = cells.name_classes(group.schema, is_thin(counts["rows"], limit.least))
        if not small or group.outcomes[1:]:
            continue
        text = f"this site has fewer than {limit.least} rows for {listed(small)}"
        if limit.within_site:
            hint = "with `site_totals: shared`, min_count holds within each site"
            yield Finding(text, hint, PrivacyError.status)
        elif group.is_described and group.schema.label:
            hint = (
                "unless other sites have enough, the description will be refused: before the first "
                "run, merge the group with another, or leave its rows out with `where`"
            )
            yield Finding(text, hint)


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
        probes, callers = probe(node.federation, node.identity, port, longest_s, node.proxy)
    # A peer on the ring needs its successor; one that only dials out needs any one peer.
    reached = any(found.fault is None for found in probes)
    needed = probes[:1] if node.peer.address else [] if reached else probes
    for found in probes:
        name = found.peer.name
        if found.fault is None:
            compared = "the list of peers" if node.peer.relay or found.peer.relay else "peers.yaml"
            yield Finding(f"{name} answers at {found.peer.address}; key and {compared} agree")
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
