"""One peer's run, from top to bottom: read, count, analyse, sign, report."""

import os

from p2p_gnb.config.peers import Federation
from p2p_gnb.node import analyse, consent, counting, flow, session
from p2p_gnb.node.analyse import Analyses, Results
from p2p_gnb.node.consent import Decision
from p2p_gnb.node.counting import Counts
from p2p_gnb.node.gate import Gate
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.node.session import Node, RunWatcher, Session
from p2p_gnb.node.small_cells import LeftOut
from p2p_gnb.output import report
from p2p_gnb.output.folder import LEFT_OUT, PUBLIC_REPORT, REPORT, Folder
from p2p_gnb.privacy.ledger import Ledger, LedgerEntry
from p2p_gnb.privacy.ledger_check import LedgerCheck
from p2p_gnb.ring.driver import RingDriver, RunAbandoned
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.tables.table import DataTable
from p2p_gnb.tables.threads import cores
from p2p_gnb.util import events, files
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted, listed

_SECRET_BYTES = 32


def run(node: Node) -> Results | None:
    """Take part in one run, and write its results. A relay has none, and returns None."""
    table = node.own_table()
    if refusal := node.below_floor():
        raise refusal
    with session.opened(node) as held, session.logging_progress(has_work=table is not None):
        if table is None:
            with held.connect() as ring:
                ring.relay()
            events.info(Topic.DONE, "the sites have finished their run")
            return None
        return run_site(node, table, held, RunWatcher())


def run_site(node: Node, table: DataTable, held: Session, watcher: RunWatcher) -> Results:
    """Take part in one run as a site, in a session that is already open."""
    with held.connect() as ring:  # before reading, so that the others know this site is busy
        rows = _read(node, table, held.journal)
        watcher.read(rows, held)
        results = _until_finished(node, held, ring, rows, watcher)
        _write_reports(node, held, results, watcher.further_releases())
        watcher.finished(ring, results)
    events.info(Topic.DONE, f"the results are in {held.folder.path}")
    return results


def join(ring: RingDriver, federation: Federation, rows_digest: bytes = b"") -> Roster:
    """Wait until the members of a run are agreed, and say who they are."""
    roster = ring.join(rows_digest)
    names = list(roster.members)
    events.info(Topic.JOINED, f"run {roster.run.hex()[:8]} has begun with {listed(names)}")
    if absent := [peer.name for peer in federation.sites if peer.name not in names]:
        events.warn(Topic.NODE, f"a quorum of sites is going ahead without {listed(absent)}")
    return roster


def _read(node: Node, table: DataTable, journal: Journal) -> SiteRows:
    """Read the site's rows. With noise, store the secret of the train/test split, for resuming."""
    if node.plan.is_exact:
        return node.read(table)
    saved = journal.saved
    path = journal.path.with_name(session.HOLDOUT_SECRET)
    if saved.begin.secret and path.exists():
        stored = files.read(path, 2 * _SECRET_BYTES)
        secret, digest = stored[:_SECRET_BYTES], stored[_SECRET_BYTES:]
        rows = node.read(table, secret)
        if rows.digest == digest or saved.is_signed:  # a signed run goes on to refuse other rows
            return rows
    secret = os.urandom(_SECRET_BYTES)
    rows = node.read(table, secret)
    files.write(path, secret + rows.digest, private=True)
    return rows


def _until_finished(
    node: Node, held: Session, ring: RingDriver, rows: SiteRows, watcher: RunWatcher
) -> Results:
    while True:
        watcher.gathering()
        roster = join(ring, node.federation, rows.digest)
        watcher.joined(roster, held.ledger)
        try:
            return _take_part(node, held, ring, roster, rows)
        except RunAbandoned as reason:
            events.warn(Topic.RESTART, f"{reason}, so the run starts again")


def _take_part(
    node: Node, held: Session, ring: RingDriver, roster: Roster, rows: SiteRows
) -> Results:
    gate = Gate(node.plan, ring, roster)

    rows, counts = counting.count_cells(rows, gate)
    # Consent comes second, since it is the remaining rows that may differ from an earlier run's.
    decision = _obtain_consent(node, held.ledger, roster, gate, rows, counts)
    counts = counts._replace(refusals={**decision.refusals(node.plan), **counts.refusals})
    counting.warn_of(node.plan, counts)
    counts = counting.count_values(rows, counts, gate)
    eligibility = flow.count(rows, counts, gate)
    if not decision.anyone_tests:
        rows = rows.without_holdout()
    if node.plan.evaluation.by_site:
        rows = rows.as_fold(gate.position, len(gate.names))

    run_files = held.folder.begin(roster.run, roster.members)
    analyses = Analyses(rows, counts, gate, run_files, cores(node.neighbours))
    analyses.run()

    receipt = analyse.sign(ring, run_files, node.federation, analyses.guard_notes)
    results = analyses.describe(receipt, eligibility)
    _list_left_out(node, held.folder, counts.left_out)
    return results


def _obtain_consent(
    node: Node, ledger: Ledger, roster: Roster, gate: Gate, rows: SiteRows, counts: Counts
) -> Decision:
    plan = node.plan
    schemas = list(dict.fromkeys(plan.analyses[name].schema for name in counts.running(plan)))
    if not schemas:
        return Decision({}, anyone_tests=True)
    start = LedgerEntry.without_rows(node.federation, roster.members, roster.run)
    entries = consent.ledger_entries(start, node.identity, rows, schemas)
    check = LedgerCheck(
        ledger, entries, plan.privacy, node.peer.name, counts.min_rows, rows.table_digest
    )
    return consent.obtain(check, schemas, node.consent, gate, node.tests)


def _list_left_out(node: Node, folder: Folder, left_out: LeftOut) -> None:
    if node.data and left_out.own:
        folder.write(LEFT_OUT, counting.left_out_as_csv(left_out, node.data))
        rows = counted(len(left_out.own), "row")
        text = (
            f"for privacy, left out {rows} here, from groups of fewer than "
            f"{node.plan.privacy.least} people (`min_count`): see {folder.path / LEFT_OUT}"
        )
        events.info(Topic.NODE, text, f"listed the rows that were left out in {LEFT_OUT}")


def _write_reports(node: Node, held: Session, results: Results, further: list[str]) -> None:
    details = report.RunDetails(
        node.federation,
        node.peer.name,
        results.receipt,
        results.released + further,
        held.log_lines,
        results.eligibility,
        flow.formula_sections(node.plan.schema),
    )
    pages = report.render(details, results.chapters, results.overview)
    for name, content in zip((REPORT, PUBLIC_REPORT), pages, strict=True):
        held.folder.write(name, content)
