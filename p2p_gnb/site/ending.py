"""However a node stops, its log says why: nobody may have been watching the screen."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2p_gnb import events
from p2p_gnb.errors import InputError, P2PError, as_ours
from p2p_gnb.events import Event, Level, Topic
from p2p_gnb.results import log
from p2p_gnb.results.earlier import LOG
from p2p_gnb.results.folder import Folder
from p2p_gnb.text import printable

_LAST_WORDS = Topic.DONE, Topic.FAILED, Topic.INTERRUPTED
_SUDDEN = "the node stopped after the line above: it was killed, or lost its memory, disk or power"


def log_failure(error: P2PError, preface: str = "") -> None:
    """The command line prints errors itself, so this goes to the log file alone."""
    hint = f" ({error.hint})" if error.hint and error.logged == error.message else ""
    events.emit(Event(Level.ERROR, Topic.FAILED, "", preface + error.logged + hint))


@contextmanager
def logged(folder: Folder, resuming: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if remark := isinstance(error, P2PError) and folder.remark_after_failure(resuming):
            events.warn(Topic.NODE, remark)
        log_failure(as_ours(error))
        raise
    except BaseException as error:
        cause = error.args[0] if isinstance(error, KeyboardInterrupt) and error.args else ""
        text = f"interrupted by {cause}" if cause else "interrupted"
        events.emit(Event(Level.WARNING, Topic.INTERRUPTED, "", text))
        raise


def note_a_sudden_one(path: Path) -> None:
    """A node that is killed can say nothing, so the next to start says it."""
    if (last := log.last_line(path)) and last.topic not in _LAST_WORDS:
        with log.recording(last.peer, path):
            events.emit(Event(Level.WARNING, Topic.INTERRUPTED, "", _SUDDEN))


def log_a_failed_start(error: P2PError, key: Path | None, out: Path) -> None:
    """For an error that came before the log was open. A running node's log is left alone."""
    with suppress(InputError), Folder(out).held():
        note_a_sudden_one(out / LOG)
        with log.recording(printable(key.stem) if key else "node", out / LOG):
            log_failure(error, "could not start: ")
