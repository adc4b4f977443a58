"""Running nodes as child processes, none of which outlives the command."""

import gc
import json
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

from p2p_gnb import events, system
from p2p_gnb.errors import InputError, P2PError, error_for
from p2p_gnb.events import Event, Level, Progress, Topic
from p2p_gnb.site.node import Node, run
from p2p_gnb.site.sitting import Results

# macOS has fork, but its system libraries are not safe across one.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"

_AT_ONCE = 60  # Windows waits on no more than 63 pipes
_CAUSE_S = 5  # how long to wait for the cause, when a peer reports only another's failure
_ONE_PEERS_OWN = (Topic.START, Topic.DETECTED, Topic.READ, Topic.MOVED, Topic.SIGNED, Topic.DONE)
_ABOUT_ONE_SITE = (Topic.SITE, Topic.TABLES)


class PeerInputError(InputError):
    """A peer that had started found something wrong with its input."""


class Scorecard(NamedTuple):
    """What a site reports at the end.

    `rows` are its training rows by class, and `figures` its own, by title. `printed` is the text
    of the shared results, and `error` the status, message and hint if an analysis has none.
    """

    rows: list[int]
    figures: dict[str, str]
    printed: str
    error: tuple[int, str, str] | None

    @classmethod
    def of(cls, results: Results, prints: bool) -> "Scorecard":
        figures = {
            f"{name} {title}".strip(): value
            for name, result in results.finished.items()
            for title, value in result.local_figures().items()
        }
        printed, error = (
            results.printed() if prints else "",
            results.error(),
        )
        ending = (error.status, error.message, error.hint) if error else None
        return cls(results.class_rows, figures, printed, ending)


def run_all(nodes: Sequence[Node]) -> dict[str, Scorecard]:
    """Return each site's scorecard, or raise the error of the one that made them fail."""
    context: Any = multiprocessing.get_context(START_METHOD)
    children: dict[Connection, tuple[str, BaseProcess]] = {}
    first_site = next(node for node in nodes if node.data)
    if START_METHOD == "spawn" and os.name == "posix":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # now, since starting it undoes `sparing_children`
    gc.freeze()  # a child's collector would otherwise copy every inherited page
    try:
        for node in nodes:
            reader, writer = context.Pipe(duplex=False)
            inherited = [n.port for n in nodes if n is not node] if START_METHOD == "fork" else []
            arguments = node, writer, node is first_site, inherited
            process = context.Process(target=_child, args=arguments, daemon=True)
            children[reader] = node.peer.name, process
            try:
                with system.sparing_children():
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
    running, scorecards = [*children], dict[str, Scorecard]()
    said: set[str] = set()
    failure: P2PError | None = None
    give_up_at = 0.0
    while running and not (failure and time.monotonic() > give_up_at):
        for reader in _readable(running):
            name, process = children[reader]
            match _received(reader, name, process):
                case ["progress", *progress]:
                    events.emit(Progress(*progress))
                case ["event", level, topic, shown] if shown not in said:
                    said.add(shown)  # most warnings come from every peer alike
                    events.emit(Event(Level(level), Topic(topic), shown, ""))
                case ["done", *scorecard]:
                    running.remove(reader)
                    scorecards |= {name: Scorecard(*scorecard)} if scorecard else {}
                case ["error", status, message, hint, secondhand]:
                    running.remove(reader)
                    kind = PeerInputError if status == InputError.status else error_for(status)
                    error = kind(f"{name}: {message}", hint)
                    if not secondhand:
                        raise error
                    if failure is None:
                        failure, give_up_at = error, time.monotonic() + _CAUSE_S
    if failure:
        raise failure
    return {name: scorecards[name] for name, _ in children.values() if name in scorecards}


def _readable(readers: list[Connection]) -> list[Any]:
    first, *others = (readers[at : at + _AT_ONCE] for at in range(0, len(readers), _AT_ONCE))
    return [reader for group in others for reader in wait(group, 0)] or wait(first, 0.05)


def _received(reader: Connection, name: str, process: BaseProcess) -> Any:
    try:
        return json.loads(reader.recv_bytes())
    except (EOFError, BrokenPipeError):
        process.join()
        raise P2PError(
            f"{name} ended unexpectedly (status {process.exitcode})",
            "see any message above; a status of -9 may mean that memory ran out",
        ) from None


def _child(node: Node, writer: Connection, speaks: bool, inherited: list[Any]) -> None:
    """One peer speaks for the run's progress and results; the others add only their warnings."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides, and ends everyone
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for port in filter(None, inherited):
        port.close()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    lock, least = threading.Lock(), Level.INFO if speaks else Level.WARNING

    def tell(*message: Any) -> None:
        with lock:
            writer.send_bytes(json.dumps(message).encode())

    def pass_on(event: Event | Progress) -> None:
        if isinstance(event, Progress):
            if speaks:
                tell("progress", *event)
        elif event.shown and event.level >= least and event.topic not in _ONE_PEERS_OWN:
            whose = f"{node.peer.name}: " if event.topic in _ABOUT_ONE_SITE else ""
            tell("event", event.level, event.topic, whose + event.shown)

    try:
        with events.listening(pass_on, alone=True):
            results = run(node)
    except P2PError as error:
        tell("error", error.status, error.message, error.hint, error.secondhand)
    else:
        tell("done", *(Scorecard.of(results, speaks) if results else ()))


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
