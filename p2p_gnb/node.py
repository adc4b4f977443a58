"""One peer's run, top to bottom: read, join, fit, evaluate, write."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from p2p_gnb import files, site
from p2p_gnb.errors import FederationError, InputError, P2PError
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.terms import Address, Federation, Peer
from p2p_gnb.learning import metrics
from p2p_gnb.learning.tally import Alone, Tally
from p2p_gnb.learning.training import pool_tests, tally_hits, tally_tests, train
from p2p_gnb.results import model_file, receipt, report, state
from p2p_gnb.results.folder import LOCAL_METRICS, METRICS, MODEL, REPORT, Folder
from p2p_gnb.results.guard import Guard
from p2p_gnb.results.ledger import Ledger, RowSet
from p2p_gnb.results.log import Echo, recording
from p2p_gnb.results.receipt import Receipt
from p2p_gnb.results.report import Results
from p2p_gnb.ring import sockets
from p2p_gnb.ring.driver import Ring, RunAbandoned
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.masks import Block
from p2p_gnb.ring.outcomes import Roster
from p2p_gnb.sodium import sha256
from p2p_gnb.tables.table import Table
from p2p_gnb.text import listed

log = logging.getLogger(__name__)


class Node(NamedTuple):
    """Everything one peer is given. `port` is its own port, if that is already open."""

    federation: Federation
    identity: Identity
    data: Table | None
    test: Table | None
    out: Path
    state: Path | None = None
    bind: Address | None = None
    allow_difference: bool = False
    port: socket.socket | None = None
    cancelled: Callable[[], bool] = bool
    echo: Echo | None = None

    @property
    def peer(self) -> Peer:
        return self.federation.peer_with(self.identity.public_key)

    @property
    def state_folder(self) -> Path:
        return self.state or state.default_folder(self.identity.public_key)

    def own_data(self) -> Table | None:
        """Return the site's table, or None for a relay."""
        peer = self.peer
        if peer.relay and (self.data or self.test):
            raise InputError(
                f"{peer.name} is a relay, which has no data", "leave out --data and --test"
            )
        if not peer.relay and self.data is None:
            raise InputError(f"{peer.name} needs its table", "give it with --data")
        return self.data

    def read(self, data: Table, coins: bytes = b"") -> site.Holdings:
        key = self.identity.subkey("rows")
        return site.read(self.federation, data, self.test, key, coins or os.urandom(32))

    def guard(self, ledger: Ledger, holdings: site.Holdings) -> Guard:
        key, released = self.identity.subkey("ledger"), holdings.reading.released()
        sets = {name: RowSet.of(fingerprint, key) for name, fingerprint in released.items()}
        return Guard(ledger, self.federation, sets, self.allow_difference)

    def listen(self) -> socket.socket | None:
        if self.bind and not self.peer.address:
            raise InputError(
                f"{self.peer.name} has no address in peers.yaml, so it only dials out",
                "leave out --bind, or list an address",
            )
        return self.port or (self.peer.address and sockets.listen(self.peer.address, self.bind))


class _Members:
    """The ring as learning's Pool: the one place where the two halves meet."""

    def __init__(self, ring: Ring, roster: Roster) -> None:
        self._ring, self.size, self.leads = ring, len(roster.members), roster.position == 0

    @property
    def replaying(self) -> bool:
        return self._ring.replayable > 0

    def sum(self, name: str, own: Tally) -> Tally:
        return own.refilled(self._ring.sum(name, [Block(*part) for part in own.flatten()]))


def run(node: Node) -> Results | None:
    """Take part in one run. A relay has no results."""
    federation, peer, data = node.federation, node.peer, node.own_data()
    with ExitStack() as stack:
        stack.enter_context(state.locked(node.state_folder))
        ledger = Ledger(node.state_folder)
        if not ledger.path.exists():
            ledger.save()
        journal = Journal(node.state_folder / state.JOURNAL, 2 * federation.timeout_s)
        folder = Folder(node.out)
        events = stack.enter_context(
            recording(peer.name, folder.start_log(journal.unfinished), node.echo)
        )
        stack.enter_context(_logging_the_end(folder))
        _announce(federation, peer)
        if port := node.listen():  # first, since a port in use should not wait for a long read
            stack.callback(port.close)
        connect = partial(Ring, federation, node.identity, port, journal, cancelled=node.cancelled)
        if data is None:
            with connect(b"") as ring:
                ring.relay()
            log.info("the sites have finished their run", extra={"event": "done"})
            return None
        holdings = _read(node, data, journal.unfinished)
        guard = node.guard(ledger, holdings)
        with connect(holdings.digest, guard.judge) as ring:
            results = _take_part(ring, federation, holdings, guard, folder)
            folder.write(REPORT, report.render(federation, peer.name, results, events.milestones))
        log.info("the results are in %s", folder.path, extra={"event": "done"})
        return results


def _read(node: Node, data: Table, resuming: bool) -> site.Holdings:
    """A private run draws its holdout by coins, which are kept so that it can be resumed."""
    if not node.federation.privacy.epsilon:
        return node.read(data)
    path = node.state_folder / state.COINS
    if resuming and path.exists():
        kept = files.read(path, 64)
        if (holdings := node.read(data, kept[:32])).digest == kept[32:]:
            return holdings
    holdings = node.read(data, coins := os.urandom(32))
    files.write(path, coins + holdings.digest, 0o600)
    return holdings


def _take_part(
    ring: Ring, federation: Federation, holdings: site.Holdings, guard: Guard, folder: Folder
) -> Results:
    while True:
        roster = ring.join()
        names = listed([*roster.members])
        log.info("run %s has begun with %s", roster.run.hex()[:8], names, extra={"event": "joined"})
        if absent := [peer.name for peer in federation.sites if peer.name not in roster.members]:
            log.warning("a quorum is going ahead without %s", listed(absent))
        for exposure in guard.record(roster.run, roster.members)[:1]:
            log.warning(
                "by your consent: %s", exposure, extra={"logged": "consented to a difference"}
            )
        try:
            return _run_with(ring, roster, federation, holdings, folder)
        except RunAbandoned as reason:
            log.warning("%s, so the run starts again", reason, extra={"event": "restart"})


def _run_with(
    ring: Ring, roster: Roster, federation: Federation, holdings: site.Holdings, folder: Folder
) -> Results:
    members = _Members(ring, roster)
    trained = train(federation, holdings.reading.statistics, holdings.training_rows, members)
    for caution in trained.cautions:
        log.warning("%s", caution, extra={"event": "model"})
    shared = {MODEL: model_file.dump(trained.model)}
    folder.claim(Receipt(roster.run, roster.members, {}, {}))
    folder.write(MODEL, shared[MODEL])  # now, so that it is kept whatever happens next
    log.info("wrote the model", extra={"event": "model"})

    own = holdings.test_rows.reduce(partial(tally_tests, federation, trained))
    # The name binds the masks to the model, so counts from two models can never be added.
    pooled = pool_tests(federation, own, members, f"test counts:{sha256(shared[MODEL])}")
    local = metrics.of_folds(federation.schema, own)
    shared[METRICS] = files.to_json(pooled)
    folder.write(METRICS, shared[METRICS])
    folder.write(LOCAL_METRICS, files.to_json(local))
    log.info("wrote the metrics", extra={"event": "metrics"})

    digests = {name: bytes.fromhex(sha256(data)) for name, data in shared.items()}
    signed = Receipt(roster.run, roster.members, digests, ring.finish(digests))
    folder.write(receipt.NAME, signed.dump())
    if signed.unsigned:
        log.warning("the receipt is incomplete: %s did not sign in time", listed(signed.unsigned))
    else:
        log.info("every member has signed the receipt", extra={"event": "signed"})
    alone, own_rows = _trained_alone(federation, holdings), holdings.reading.training.classes
    return Results(trained, pooled, local, alone, own_rows.tolist(), signed)


def _trained_alone(federation: Federation, holdings: site.Holdings) -> metrics.Metrics | None:
    """Score, on this site's test rows, the model that its own rows would have given."""
    if not holdings.reading.testing.rows:
        return None
    try:
        trained = train(
            site.without_privacy(federation),
            holdings.reading.exact,
            holdings.training_rows,
            Alone(),
        )
    except FederationError:  # too few rows
        return None
    hits = holdings.test_rows.reduce(partial(tally_hits, federation, trained))
    return metrics.of_confusion(federation.schema, hits.total()["confusion"])


def _announce(federation: Federation, peer: Peer) -> None:
    where = f"listed at {peer.address}" if peer.address else "dialling out only"
    size = len(federation.peers)
    log.info(
        "starting as %s, one of %d peers, %s", peer.name, size, where, extra={"event": "start"}
    )
    if len(federation.sites) == 2:
        log.warning("with two sites, each can subtract its own part and see the other's statistics")
    if federation.privacy.epsilon and federation.privacy.min_count:
        log.warning("min_count is ignored with epsilon: the check itself would reveal exact counts")
    if not federation.releases_metrics:
        log.info("with epsilon and a holdout of 0, no global metrics are released")


@contextmanager
def _logging_the_end(folder: Folder) -> Iterator[None]:
    """The command line prints errors itself, so these go to the log file alone."""
    try:
        yield
    except P2PError as error:
        if (folder.path / MODEL).exists():
            origin = (
                "was summed before this, and is kept" if folder.claimed else "is an earlier run's"
            )
            log.warning("%s %s", folder.path / MODEL, origin)
        hint = f" ({error.hint})" if error.hint and error.logged == error.message else ""
        log.error("%s%s", error.logged, hint, extra={"event": "failed", "shown": False})
        raise
    except KeyboardInterrupt:
        log.warning("interrupted", extra={"event": "interrupted", "shown": False})
        raise
