"""Running nodes as child processes, none of which outlives the command."""

import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from p2p_gnb.errors import InputError, P2PError, error_for
from p2p_gnb.node import Node, run
from p2p_gnb.tables import progress

# macOS has fork, but its system libraries are not safe across one.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_CAUSE_S = 5  # how long to wait for the cause, when a peer reports only its effect

log = logging.getLogger(__name__)


class Scorecard(NamedTuple):
    """A site's training rows by class, and the accuracy of two models on its own test rows."""

    rows: list[int]
    alone: float | None
    together: float | None


def run_all(nodes: Sequence[Node]) -> dict[str, Scorecard]:
    """Return each site's scorecard, or raise the error of the one that made them fail."""
    context: Any = multiprocessing.get_context(START_METHOD)
    children: dict[Connection, tuple[str, BaseProcess]] = {}
    gc.freeze()  # a child's collector would otherwise copy every inherited page
    try:
        for node in nodes:
            reader, writer = context.Pipe(duplex=False)
            inherited = [n.port for n in nodes if n is not node] if START_METHOD == "fork" else []
            arguments = node, writer, node is nodes[0], os.getpid(), inherited
            process = context.Process(target=_child, args=arguments, daemon=True)
            children[reader] = node.peer.name, process
            try:
                process.start()
            except OSError as error:
                raise InputError(f"cannot start a peer: {error.strerror}", "use fewer") from None
            writer.close()
            if node.port:
                node.port.close()
        return _supervise(children)
    finally:
        started = [process for _, process in children.values() if process.pid]
        for process in started:
            process.kill()
        for process in started:
            process.join()


def _supervise(children: dict[Connection, tuple[str, BaseProcess]]) -> dict[str, Scorecard]:
    running, scorecards = set(children), {}
    said: set[str] = set()
    failure: P2PError | None = None
    give_up_at = 0.0
    while running:
        ready: Any = wait(running, max(0, give_up_at - time.monotonic()) if failure else None)
        if not ready:
            break
        for reader in ready:
            name, process = children[reader]
            try:
                kind, *details = json.loads(reader.recv_bytes())
            except EOFError:
                process.join()
                raise P2PError(
                    f"{name} ended unexpectedly (status {process.exitcode})",
                    "see any message above; a status of -9 may mean that memory ran out",
                ) from None
            if kind == "progress":
                progress.report(details[0], details[1], 1)
                continue
            if kind == "log":
                if details[1] not in said:  # most warnings come from every peer alike
                    said.add(details[1])
                    log.log(details[0], "%s", details[1])
                continue
            running.remove(reader)
            if kind == "done" and details:
                scorecards[name] = Scorecard(*details)
            elif kind == "error":
                status, message, hint, secondhand = details
                error = error_for(status)(f"{name}: {message}", hint)
                if not secondhand:
                    raise error
                if failure is None:
                    failure, give_up_at = error, time.monotonic() + _CAUSE_S
    if failure:
        raise failure
    return {name: scorecards[name] for name, _ in children.values() if name in scorecards}


class _ToParent(logging.Handler):
    def __init__(self, writer: Connection, level: int) -> None:
        super().__init__(level)
        self._writer = writer

    def emit(self, record: logging.LogRecord) -> None:
        own = getattr(record, "event", "") in ("start", "read", "done", "detected", "signed")
        if (fraction := getattr(record, "progress", None)) is not None:
            self.tell("progress", record.getMessage(), fraction)
        elif record.levelno >= logging.INFO and getattr(record, "shown", True) and not own:
            self.tell("log", record.levelno, record.getMessage())

    def tell(self, *message: Any) -> None:
        assert self.lock
        with self.lock:
            self._writer.send_bytes(json.dumps(message).encode())


def _child(node: Node, writer: Connection, speaks: bool, parent: int, inherited: list[Any]) -> None:
    """One peer speaks for the run's progress; the others add only their warnings."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides, and ends everyone
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for port in filter(None, inherited):
        port.close()
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    handler = _ToParent(writer, logging.DEBUG if speaks else logging.WARNING)
    logging.getLogger("p2p_gnb").handlers = [handler]
    try:
        results = run(node)
    except P2PError as error:
        handler.tell("error", error.status, error.message, error.hint, error.secondhand)
        return
    if results is None:
        handler.tell("done")
    else:
        alone = results.alone and results.alone["accuracy"]
        handler.tell("done", results.own_rows, alone, results.local_metrics["accuracy"])


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
