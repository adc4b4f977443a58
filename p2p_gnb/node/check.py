"""Checking whether a site is ready for a run. Nothing here writes a file or sends a statistic."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.schema import Schema, as_outcome
from p2p_gnb.config.settings import FEWEST_SITES
from p2p_gnb.errors import FederationError, InputError, P2PError, PrivacyError
from p2p_gnb.node import consent, custom, refusals, session
from p2p_gnb.node.cells import CountedCell, OwnCells
from p2p_gnb.node.plan import PlannedTally
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.node.session import Node
from p2p_gnb.output.chapters import sections_as_text
from p2p_gnb.privacy.ledger import ALL, ROWS, SITE, Ledger, LedgerEntry
from p2p_gnb.privacy.ledger_check import Disclosure, LedgerCheck
from p2p_gnb.ring.diagnosis import probe
from p2p_gnb.ring.journal import Journal
from p2p_gnb.sections import Medium, Section, Table
from p2p_gnb.stats.moments import Moments, summarise
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.small_counts import is_small, rows_needed
from p2p_gnb.tables.table import DataTable
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted, listed, quoted

_MOST_CHANGES = 12


class Finding(NamedTuple):
    """One line of `check`: a problem if it has an exit `status`, or a note if it has a `hint`.

    `code` is the consent that would settle it, if the ledger objects.
    """

    text: str
    hint: str = ""
    status: int = 0
    code: str = ""

    @classmethod
    def of(cls, error: P2PError) -> "Finding":
        return cls(error.message, error.hint, error.status)


class SiteSummary(NamedTuple):
    """A site's classes and columns in brief, for its own eyes, with notes on any odd column."""

    tables: list[Table]
    suspicions: list[Finding]

    def as_text(self) -> str:
        return sections_as_text([Section("", "", "", self.tables, Medium.TERMINAL)])


class _ColumnSummary(NamedTuple):
    name: str
    known: int
    is_constant: bool
    figures: tuple[float, ...] = ()  # of a numeric column: its lowest, mean and highest value


def of_files(node: Node) -> Iterator[Finding]:
    """Check `peers.yaml`, the key, and the results and state folders."""
    yield Finding(f"peers.yaml is valid, with {counted(len(node.federation.peers), 'peer')}")
    yield Finding(f"the key is the one listed for {node.peer.name}")
    if refusal := node.below_floor():
        yield Finding.of(refusal)
    for folder, option in ((node.out, "--out"), (node.state_folder, "--state")):
        if not _is_writable(folder):
            yield Finding.of(
                InputError(f"cannot write in {folder}", f"choose another with {option}")
            )
    if session.is_locked(node.state_folder):  # this site's own node is using its folders
        return
    try:
        results = node.results_folder()
        results.refuse_if_held()
        if not node.peer.relay:
            results.refuse_clashes(node.plan.result_files)
    except InputError as error:
        yield Finding.of(error)
    with events.muting(Topic.RING):
        journal = Journal(node.state_folder / session.JOURNAL, math.inf)
    if journal.saved.is_signed:
        yield Finding(
            "this site has signed a run, and was stopped before it had finished",
            "first run the same `node` command again, with the same table and peers.yaml; it needs "
            "no other site",
        )


def _is_writable(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    return existing.is_dir() and os.access(existing, os.W_OK)


def read_with_summary(node: Node, table: DataTable) -> tuple[SiteRows, SiteSummary]:
    """Read the table as a run would, and summarise its classes and columns."""
    plan = node.plan
    # A subgroup's mark and a hash of free text are not values that anyone would recognise.
    in_table = [c for c in plan.schema.columns if not (c.conditions or c.any_text)]
    schema = Schema(None, tuple(in_table))
    planned = PlannedTally(schema, Side.ALL, Moments(schema))
    rows = node.read(table, extra=[planned])
    tally = rows.tallied(planned)
    assert tally
    summary = summarise(schema, tally.total())
    size = int(summary.rows.sum())

    index_of = {column.name: index for index, column in enumerate(plan.schema.columns)}
    by_index = {}
    for index, (known, mean, sd) in zip(schema.numeric, summary.samples(), strict=True):
        low, high = rows.extremes.ends[:, index_of[schema.features[index].name]]
        figures = (low, mean, high) if known else ()
        by_index[index] = _ColumnSummary(schema.features[index].name, int(known), not sd, figures)
    for index, (people,) in zip(schema.categorical, summary.categories, strict=True):
        name = schema.features[index].name
        by_index[index] = _ColumnSummary(name, int(people.sum()), (people > 0).sum() == 1)
    columns = [by_index[index] for index in sorted(by_index)]

    tables = []
    label = as_outcome(plan.main_outcome)
    if label and label.categories:
        heading = f"{'training rows' if plan.trains else 'rows'}{plan.qualifier}"
        by_class = zip(label.categories, rows.class_rows, strict=True)
        tables.append(Table(["class", heading], [[c.name, f"{n:,}"] for c, n in by_class]))
    lines = []
    for column in columns:
        shown = [f"{figure:.6g}" for figure in column.figures] or ["", "", ""]
        lines.append([column.name, f"{size - column.known:,}", *shown])
    tables.append(Table(["column", "missing", "lowest", "mean", "highest"], lines))
    return rows, SiteSummary(tables, list(_odd_columns(columns, size)))


def _odd_columns(columns: list[_ColumnSummary], rows: int) -> Iterator[Finding]:
    for column in columns:
        name = quoted(column.name)
        if rows and not column.known:
            yield Finding(f"{name} is missing in every row", "check that the export filled it")
        elif column.known > 1 and column.is_constant:
            yield Finding(
                f"{name} is constant: the same in every row",
                "if that value means missing, list it under `missing` in peers.yaml; if it "
                "identifies this site, a run could show this site's own totals",
            )


def of_cells(node: Node, rows: SiteRows) -> Iterator[Finding]:
    """Yield a note if this site has no rows to train or test on, or groups below `min_count`."""
    plan, privacy = node.plan, node.plan.privacy
    if not plan.is_exact:
        return
    training, tested = rows.sizes(plan.main_population)
    if not training or (not tested and plan.evaluation.holdout):
        refuses = privacy.is_guarded and not privacy.shares_site_totals
        outcome = "the run is refused for privacy" if refuses else "a site's own totals will show"
        yield Finding(
            f"this site has no {'test rows' if training else 'rows'}{plan.qualifier}",
            f"if fewer than {FEWEST_SITES} sites have any, {outcome}",
        )
    cells: list[CountedCell] = []
    for use, counts in rows.cells.items():
        table = OwnCells(use)
        small = np.flatnonzero(is_small(table.rows(counts), privacy.least))
        cells += [table.cell(index) for index in small.tolist()]
    if not cells:
        return
    hint = "if the other sites have too few as well, these rows are left out"
    if privacy.shares_site_totals:
        hint = (
            "with `site_totals: shared`, min_count holds within each site, so these rows are left "
            "out; if they are too many, the analysis is refused"
        )
    names = refusals.named(refusals.broadest(cells))
    yield Finding(f"this site has fewer than {privacy.least} rows in {names}", hint)


def of_ledger(node: Node, rows: SiteRows, lists_changes: bool = True) -> Iterator[Finding]:
    """Yield what has changed since this site's last run, and any consent that a run would need."""
    ledger = session.open_ledger(node.state_folder)
    check = _forecast(node, rows, ledger)
    if lists_changes:
        yield from _since_the_last_run(check)
    findings = list(_questions(node, check))
    yield from findings
    if not any(finding.status for finding in findings):
        spent = f" and epsilon {ledger.spent:g} spent" if ledger.spent else ""
        earlier = counted(len(ledger.runs), "earlier run")
        yield Finding(f"this site's ledger, with {earlier}{spent}, allows this run")


def objections(node: Node, rows: SiteRows, ledger: Ledger) -> list[Finding]:
    """Return the ledger's likely objections to a run, as far as this site can tell by itself."""
    findings = _questions(node, _forecast(node, rows, ledger))
    return [finding for finding in findings if finding.status]


def _forecast(node: Node, rows: SiteRows, ledger: Ledger) -> LedgerCheck:
    """Return the ledger's check of a run among all the sites.

    Only a run shows which rows `min_count` leaves out, so they are taken to be the last run's.
    """
    plan = node.plan
    min_rows = rows_needed(plan.privacy.least, rows.most_rows_of_a_person())
    if plan.privacy.is_guarded and ledger.entries and ledger.entries[-1].left_out:
        rows = rows.without(ledger.entries[-1].left_out)
    members = {peer.name: peer.public_key for peer in node.federation.sites}
    start = LedgerEntry.without_rows(node.federation, members, b"")
    entries = consent.ledger_entries(start, node.identity, rows, plan.schemas)
    return LedgerCheck(ledger, entries, plan.privacy, node.peer.name, min_rows, rows.table_digest)


def _questions(node: Node, check: LedgerCheck) -> Iterator[Finding]:
    if overspending := check.overspending():
        yield Finding.of(overspending)
    possible = [disclosure for disclosure in check.disclosures if not disclosure.is_accepted]
    question = check.question(possible)
    if question:
        text = question.text
        if not check.question([]):
            text += ", unless other sites' changes hide it"
        if node.consent.covers(question):
            yield Finding(f"allowed by your consent: {text}")
        else:
            is_likely = check.question(d for d in possible if _is_likely(check, d))
            status = PrivacyError.status if is_likely else 0
            yield Finding(text, consent.how_to_allow(question), status, question.code)
    other_sites = {d.permit.subject for d in possible if d.permit.kind == SITE} - {node.peer.name}
    if new := listed(sorted(other_sites)):
        yield Finding(
            f"an earlier run was made without the site {new}, or with another key for it, so "
            f"subtracting the two results may reveal the statistics of {new}",
            f"if so, {new} will be asked to consent, and the run cannot go on without that",
        )
    if unused := listed(node.consent.unused(question)):
        hint = "only a real run can check a code that starts with `site-`"
        yield Finding(f"nothing in this run needs the consent code {unused}", hint)


def _is_likely(check: LedgerCheck, disclosure: Disclosure) -> bool:
    """Return whether a disclosure would stand if the other tables changed as this site's has."""
    comparison = check.history.comparisons[disclosure.entries]
    if disclosure.permit.kind == ROWS:
        return comparison.shows_a_change
    return not comparison.has_changed_much


def _since_the_last_run(check: LedgerCheck) -> Iterator[Finding]:
    history = check.history
    if not history.earlier:
        return
    run = list(history.earlier)[-1]
    last = history.earlier[run][0]
    changes = list(settings_changes("", _as_stored(last), _as_stored(history.entries[0])))
    alike = [
        comparison
        for entries, comparison in history.comparisons.items()
        if entries.run == run and comparison.new.columns == comparison.old.columns
    ]
    if alike and not any(comparison.has_same_rows for comparison in alike):
        before, now = (sum(entry.sets[ALL].counts) for entry in (alike[0].old, alike[0].new))
        changes.append(f"the rows, from {before:,} to {now:,}")
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES:] = [f"and {len(changes) - _MOST_CHANGES} more"]
    what = f"these have changed: {'; '.join(changes)}" if changes else "nothing has changed"
    yield Finding(f"since this site's last run, on {last.time[:10]}, {what}")


def _as_stored(entry: LedgerEntry) -> Any:
    return json.loads(json.dumps({"peers": sorted(entry.members.values()), **entry.settings}))


def settings_changes(path: str, old: Any, new: Any, in_full: bool = False) -> Iterator[str]:
    """Name each difference between two runs' settings. A list's items are matched by name.

    If `in_full`, an entry that is gained is given whole, and a new order is a difference too.
    """
    if json.dumps(old) == json.dumps(new):  # unlike ==, this sees the order of a mapping
        return
    if isinstance(old, list) or isinstance(new, list):
        keyed = _by_name(old), _by_name(new)
        if None not in keyed:
            old, new = keyed
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield f"{path} from {inline_yaml(old)} to {inline_yaml(new)}"
        return
    if in_full and [key for key in old if key in new] != [key for key in new if key in old]:
        yield f"{path} are in a new order: {inline_yaml(list(new))}"
    for key in old | new:
        if key in old and key in new:
            inner = f"{path}.{key}" if path else key
            yield from settings_changes(inner, old[key], new[key], in_full)
            continue
        value = new.get(key, old.get(key))
        is_cut = isinstance(value, dict) and not (in_full and key in new)
        what = key if value == key or is_cut else f"{key}: {inline_yaml(value)}"
        yield f"{path or 'the file'} {'gains' if key in new else 'loses'} {what}"


def _by_name(items: Any) -> dict[str, Any] | None:
    """Return a list's items by their names, or None if it is no list or they have none."""
    if not isinstance(items, list):
        return None
    names = [item.get("name") if isinstance(item, dict) else item for item in items]
    by_name = {name: item for name, item in zip(names, items, strict=True) if isinstance(name, str)}
    return by_name if len(by_name) == len(items) else None


def of_custom_sums(node: Node) -> Iterator[Finding]:
    """Say what goes unchecked when the model is a program of the user's own."""
    hint = "read the program, which decides what is released"
    yield Finding("a custom model's sums are only masked: min_count and noise do not apply", hint)
    if node.plan.schema.with_label:
        hint = "the program must choose and check its rows"
        yield Finding("a custom model ignores the schema in peers.yaml", hint)
    if warning := custom.budget_warning(session.open_ledger(node.state_folder)):
        yield Finding(warning, "give the program other rows, unless this site accepts that")


def of_network(node: Node, longest_s: float) -> Iterator[Finding]:
    """Test the link to each peer, and answer the peers' tests, for at most `longest_s` seconds."""
    try:
        port = node.listen()
    except InputError as error:
        port = None
        if session.is_locked(node.state_folder):
            yield Finding("this site's node is running, and answers other sites' checks itself")
        else:
            yield Finding.of(error)
    with port or nullcontext():
        probes, callers = probe(node.federation, node.identity, port, longest_s, node.proxy)
    if node.peer.address:  # a peer on the ring needs its successor
        needed = probes[:1]
    else:  # one that only dials out needs any one peer
        needed = [] if any(result.fault is None for result in probes) else probes
    for result in probes:
        peer = result.peer
        if result.fault is None:
            has_no_study = node.peer.relay or peer.relay or result.is_serving
            compared = "the list of peers" if has_no_study else "peers.yaml"
            yield Finding(f"{peer.name} answers at {peer.address}; key and {compared} agree")
            continue
        problem, hint = result.fault
        if result.unreachable and result not in needed:
            yield Finding(problem, f"this matters only if a nearer peer is absent; {hint}")
        else:
            yield Finding(problem, hint, FederationError.status)
    if callers:
        yield Finding(f"{listed(sorted(callers))} reached this site's port")
    elif port:
        yield Finding(
            "nobody dialled this site, so its own port is untested",
            "run `check --network --timeout 5m` while the other sites run theirs",
        )
