"""What a node is given, and what it holds while it runs: its folders, its log and its port.

Nobody may be watching the screen. So the log says why the node stopped, however it did, and long
work that is otherwise silent writes a line now and then.
"""

import contextvars
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from p2p_gnb.config.keys import Identity
from p2p_gnb.config.peers import Address, Federation, Peer
from p2p_gnb.config.settings import MIN_COUNT
from p2p_gnb.errors import InputError, P2PError, PrivacyError, as_p2p_error
from p2p_gnb.node import rows
from p2p_gnb.node.analyse import Results
from p2p_gnb.node.consent import Consent
from p2p_gnb.node.entries import CUSTOM_HINT
from p2p_gnb.node.locations import TableLocations
from p2p_gnb.node.plan import Plan, PlannedTally
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.output import log
from p2p_gnb.output.folder import LOG, Folder
from p2p_gnb.output.log import LogLine
from p2p_gnb.privacy.ledger import Ledger
from p2p_gnb.ring.driver import RingDriver
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.ring.transport import sockets
from p2p_gnb.ring.transport.links import Links, Transport
from p2p_gnb.ring.transport.proxy import Proxy
from p2p_gnb.tables.table import DataTable
from p2p_gnb.util import events, files
from p2p_gnb.util.events import Event, Level, Progress, Topic
from p2p_gnb.util.text import duration, printable
from p2p_gnb.util.version import VERSION

# The files in a state folder.
JOURNAL = "journal"
LEDGER = "ledger.json"
HOLDOUT_SECRET = "coins"  # beside the journal
RUNS = "runs"  # a standing node's journals, in a folder for each study
_LOCK = "lock"

SILENCE_S = 10  # before the first line about silent work
REPEAT_S = 30
_LOOK_S = 1.0

_FINAL_TOPICS = Topic.DONE, Topic.FAILED, Topic.INTERRUPTED


def _never() -> bool:
    return False


class Node(NamedTuple):
    """All that one peer needs for a run: its configuration, key, tables, folders and options."""

    federation: Federation
    plan: Plan
    identity: Identity
    data: DataTable | None
    test: DataTable | None
    out: Path
    state: Path | None = None
    bind: Address | None = None
    consent: Consent = Consent()
    proxy: Proxy | None = None
    tests: bool = True  # false if the site was told to train on every row, whatever the holdout
    port: socket.socket | None = None  # its own port, if that is open already
    cancelled: Callable[[], bool] = _never
    neighbours: int = 1  # how many sites share this machine's cores
    inputs: Sequence[Path] = ()  # the files that all this was read from
    floor: int = MIN_COUNT  # the lowest `min_count` that this site accepts

    @property
    def peer(self) -> Peer:
        return self.federation.peer_with(self.identity.public_key)

    @property
    def state_folder(self) -> Path:
        return self.state or self.identity.default_state_folder()

    def results_folder(self) -> Folder:
        return Folder(self.out, [*self.inputs, *self.plan.input_files, self.state_folder])

    def with_tables(self, locations: TableLocations) -> "Node":
        """Return the node with its site's tables as they now are. No row is read yet."""
        data, test = locations.open(self.plan, self.federation.timeout_s)
        return self._replace(data=data, test=test, inputs=[*self.inputs, *locations.files()])

    def own_table(self) -> DataTable | None:
        """Return the site's table, or None for a relay."""
        peer = self.peer
        if peer.analyst:
            raise InputError(
                f"{peer.name} is an analyst, which takes no part in a run",
                "to get results, have every peer run `p2p-gnb serve`, and use `p2p-gnb propose`",
            )
        if peer.is_site and not self.federation.settings:
            raise InputError(
                "peers.yaml has no schema, so there is nothing to run",
                "draft one with `p2p-gnb init`; or, to run the studies that peers propose, use "
                "`p2p-gnb serve`",
            )
        if peer.is_site and self.plan.is_custom:
            raise InputError("with a custom model, `node` can run only a relay", CUSTOM_HINT)
        check_tables(peer, self.data, self.test)
        return self.data

    def below_floor(self) -> PrivacyError | None:
        """Return the error to stop with, if `peers.yaml` protects less than this site accepts."""
        if not self.peer.is_site or self.plan.meets_floor(self.floor):
            return None
        given = self.plan.privacy.least
        return PrivacyError(
            f"peers.yaml gives min_count {given}, below this site's own minimum of {self.floor}",
            f"have all sites write `privacy: {{min_count: {self.floor}}}`; or, if this site "
            f"accepts the lower one, give --min-count {given} (in Python, min_count={given})",
        )

    def read(
        self, table: DataTable, holdout_secret: bytes = b"", extra: Sequence[PlannedTally] = ()
    ) -> SiteRows:
        """Read the site's table and any test table. See `rows.read`."""
        self.plan.prepare()
        key = self.identity.subkey("rows")
        return rows.read(self.plan, table, self.test, key, holdout_secret or os.urandom(32), extra)

    def listen(self) -> socket.socket | None:
        """Open this peer's port. A peer that only dials out has none."""
        return self.port or listen(self.peer, self.bind)


def check_tables(peer: Peer, data: object, test: object) -> None:
    """Raise InputError if a site was given no table, or if a relay or an analyst was given one."""
    if peer.is_site and data is None:
        raise InputError(f"{peer.name} needs its table", "give it with --data")
    if not peer.is_site and (data or test):
        role = "a relay" if peer.relay else "an analyst"
        raise InputError(f"{peer.name} is {role}, which has no data", "leave out --data and --test")


def listen(peer: Peer, bind: Address | None) -> socket.socket | None:
    """Open a peer's port, on the address `bind` if given. A peer that only dials out has none."""
    if bind and not peer.address:
        raise InputError(
            f"{peer.name} has no address in peers.yaml, so it only dials out",
            "leave out --bind, or list an address",
        )
    return sockets.listen(peer.address, bind) if peer.address else None


class RunWatcher:
    """Is told of each stage of a run. A standing node overrides these methods, which do nothing."""

    def read(self, rows: SiteRows, held: "Session") -> None:
        """Note that the table has been read. An error raised here keeps the site out of the run."""

    def gathering(self) -> None:
        """Note that the site has begun to wait for the members of a run to be agreed."""

    def joined(self, roster: Roster, ledger: Ledger) -> None:
        """Note that a run has begun. An error that is raised here ends it before its first sum."""

    def further_releases(self) -> list[str]:
        """Return sentences for the reports on what is released besides the run's totals."""
        return []

    def finished(self, ring: RingDriver, results: Results) -> None:
        """Note that every file is written, while the journal could still resume the run."""


class Session(NamedTuple):
    """What a peer holds while it runs."""

    connect: Callable[[], RingDriver]
    journal: Journal
    ledger: Ledger
    folder: Folder
    log_lines: list[LogLine]


@contextmanager
def opened(node: Node) -> Iterator[Session]:
    """Lock the state and results folders, and open the log and the port, until the block ends."""

    @contextmanager
    def dialling() -> Iterator[Callable[[], Transport]]:
        port = node.listen()  # before reading, since a port in use should not wait for a long read
        with port or nullcontext():
            yield partial(Links, node.federation, node.identity, port, node.proxy)

    state = node.state_folder
    with locked(state), opened_on(node, state / JOURNAL, dialling()) as session:
        yield session


@contextmanager
def opened_on(
    node: Node, journal_path: Path, network: AbstractContextManager[Callable[[], Transport]]
) -> Iterator[Session]:
    """Lock the results folder and open the log, for a caller that has locked the state folder.

    `network` is entered once the log is open, and gives the function that makes the run's links.
    """
    with ExitStack() as stack:
        ledger = started_ledger(node.state_folder)
        journal = Journal(journal_path, 2 * node.federation.timeout_s)
        folder = node.results_folder()
        stack.enter_context(folder.held())
        if not node.peer.relay:
            folder.refuse_clashes(node.plan.result_files)
        log_lines = stack.enter_context(logging_to(folder, node.peer.name, journal.unfinished))
        _announce(node)
        make_links = stack.enter_context(network)

        def connect() -> RingDriver:
            return RingDriver(node.federation, node.identity, make_links(), journal, node.cancelled)

        yield Session(connect, journal, ledger, folder, log_lines)


def open_ledger(state: Path) -> Ledger:
    # A ledger is written before any journal, so a journal without one means that it was lost.
    has_run = (state / JOURNAL).exists() or (state / RUNS).exists()
    return Ledger(state / LEDGER, must_exist=has_run)


def started_ledger(state: Path) -> Ledger:
    """Return the site's ledger, after writing an empty one if it has never had one."""
    ledger = open_ledger(state)
    if not ledger.path.exists():
        ledger.save()
    return ledger


@contextmanager
def locked(state: Path) -> Iterator[None]:
    """Make a state folder that only its owner can read, and keep other nodes out of it."""
    with files.explained("use the state folder", state):
        state.mkdir(0o700, parents=True, exist_ok=True)
    refusal = InputError(
        f"a node is already running with this key or state folder ({state})",
        "let that one finish, or stop it",
    )
    with files.locked(state / _LOCK, refusal):
        yield


def is_locked(state: Path) -> bool:
    return files.is_locked(state / _LOCK)


def announce_start(peer: Peer, federation: Federation, proxy: Proxy | None) -> None:
    where = f"listed at {peer.address}" if peer.address else "dialling out only"
    if proxy:
        where += f", through the proxy {proxy}"
    who = f"{peer.name}, one of {len(federation.peers)} peers"
    events.info(Topic.START, f"starting as {who}, {where} (version {VERSION})")


def _announce(node: Node) -> None:
    federation = node.federation
    announce_start(node.peer, federation, node.proxy)
    if len(federation.sites) == 2:
        text = "with two sites, each can subtract its own part and see the other's statistics"
        events.warn(Topic.NODE, text)
    for text in node.plan.warnings():
        events.warn(Topic.NODE, text)
    if node.plan.skips_testing:
        text = (
            "the model will not be tested, because differential privacy (`epsilon`) is on and "
            "`holdout` is 0; to test it, set `holdout` above 0 in peers.yaml"
        )
        events.info(Topic.NODE, text)


@contextmanager
def logging_to(folder: Folder, name: str, is_resuming: bool) -> Iterator[list[LogLine]]:
    """Write events to a folder's log, and then why the block ended if that was by an exception.

    A resumed run goes on with its log, and any other moves the old one aside.
    """
    path = folder.path / LOG
    last = log.last_line(path)
    _log_a_sudden_end(path)
    moves: list[Event | Progress] = []  # held back, to be told in the new log
    if not is_resuming or (last and last.topic == Topic.DONE):
        with events.listening(moves.append, alone=True):
            folder.set_aside([LOG])
    with log.recording(name, path) as lines, _logging_the_end(folder, is_resuming):
        for move in moves:
            events.emit(move)
        yield lines


@contextmanager
def _logging_the_end(folder: Folder, is_resuming: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, P2PError) and (remark := folder.remark_after_failure(is_resuming)):
            events.warn(Topic.NODE, remark)
        log_failure(as_p2p_error(error))
        raise
    except BaseException as error:
        text = "interrupted"
        if isinstance(error, KeyboardInterrupt) and error.args and error.args[0]:
            text += f" by {error.args[0]}"
        events.emit(Event(Level.WARNING, Topic.INTERRUPTED, "", text))
        raise


def log_failure(error: P2PError, preface: str = "") -> None:
    """Write an error to the log file alone, since the command line prints errors itself."""
    hint = f" ({error.hint})" if error.hint and error.logged == error.message else ""
    events.emit(Event(Level.ERROR, Topic.FAILED, "", preface + error.logged + hint))


def log_a_failed_start(error: P2PError, key: Path | None, out: Path) -> None:
    """Log an error that came before the log was open. A running node's log is left alone."""
    with suppress(InputError), Folder(out).held():
        _log_a_sudden_end(out / LOG)
        with log.recording(printable(key.stem) if key else "node", out / LOG):
            log_failure(error, "could not start: ")


def _log_a_sudden_end(path: Path) -> None:
    """If the log has no closing line, add one that says that the node was killed or crashed."""
    last = log.last_line(path)
    if last and last.topic not in _FINAL_TOPICS:
        text = (
            "the node stopped after the line above: it was killed, or lost its memory, disk or "
            "power"
        )
        with log.recording(last.peer, path):
            events.emit(Event(Level.WARNING, Topic.INTERRUPTED, "", text))


class ProgressLog:
    """Listens to a node's events, and says what the node is doing once it has long been silent."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._began = clock()
        self._due = self._began + SILENCE_S
        self._is_waiting = False
        self._progress: Progress | None = None

    def __call__(self, event: Event | Progress) -> None:
        if isinstance(event, Progress):
            self._progress = event if event.fraction < 1 else None
            self._is_waiting = False
        elif event.topic != Topic.BUSY:
            # The ring says for itself whom it awaits, until the next sum or step.
            if event.topic not in (Topic.RING, Topic.LINK):
                self._is_waiting = event.topic == Topic.WAITING
            if event.shown:
                self._due = max(self._due, self._clock() + SILENCE_S)
                self._progress = None

    def report_if_due(self) -> None:
        now, progress = self._clock(), self._progress
        if now < self._due or self._is_waiting:
            return
        self._due = now + REPEAT_S
        doing = f"{progress.doing}, {int(100 * progress.fraction)}%" if progress else "working"
        events.info(Topic.BUSY, f"after {duration(round(now - self._began))}: {doing}")


@contextmanager
def logging_progress(has_work: bool = True) -> Iterator[None]:
    """Log progress from a background thread, so that even one long step is not silent."""
    progress, ended = ProgressLog(), threading.Event()

    def keep_time() -> None:
        while has_work and not ended.wait(_LOOK_S):
            progress.report_if_due()

    run = contextvars.copy_context().run  # so that this peer's listeners hear it
    thread = threading.Thread(target=run, args=[keep_time], name="progress", daemon=True)
    thread.start()
    try:
        with events.listening(progress):
            yield
    finally:
        ended.set()
        thread.join()
