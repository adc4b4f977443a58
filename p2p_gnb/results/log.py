"""`node.log`: one event a line, as `TIME LEVEL [peer] event: text`.

People share these files. A message that quotes a cell or one of the site's own figures passes
`extra={"logged": ...}`, the wording to write instead; an empty one writes nothing.
"""

import contextvars
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from p2p_gnb import files
from p2p_gnb.text import printable

Echo = Callable[[logging.LogRecord], None]

_handlers_lock = threading.Lock()
_LINE = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]{12}Z) (\w+) +\[([^\]]+)\] ([\w-]+): (.*)")
_package = logging.getLogger("p2p_gnb")
_current: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("log", default=None)


class Entry(NamedTuple):
    time: str
    level: str
    peer: str
    event: str
    text: str

    @classmethod
    def parse(cls, line: str) -> "Entry | None":
        match = _LINE.fullmatch(line)
        return cls(*match.groups()) if match else None

    def __str__(self) -> str:
        return f"{self.time} {self.level:<7} [{self.peer}] {self.event}: {self.text}"


class Recorder(logging.Handler):
    """Keeps one peer's events, even where several peers run as threads of one process."""

    def __init__(self, peer: str, path: Path, echo: Echo | None) -> None:
        super().__init__()
        self.milestones: list[Entry] = []
        self._peer, self._echo = peer, echo
        with files.explained("write", path):
            self._file = path.open("ab", buffering=0)

    def emit(self, record: logging.LogRecord) -> None:
        if _current.get() is not self:
            return
        if self._echo and record.levelno >= logging.INFO and getattr(record, "shown", True):
            self._echo(record)
        if not (text := getattr(record, "logged", record.getMessage())):
            return
        seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        event = getattr(record, "event", record.name.split(".")[1])
        moment = f"{seconds}.{int(record.msecs):03}Z"
        entry = Entry(moment, record.levelname, self._peer, event, printable(text))
        if record.levelno >= logging.INFO:
            self.milestones.append(entry)
        with suppress(OSError):  # a full disk is reported by the next file that matters
            self._file.write(f"{entry}\n".encode())

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def recording(peer: str, path: Path, echo: Echo | None = None) -> Iterator[Recorder]:
    """`echo` is also given each event that a person should see."""
    recorder = Recorder(peer, path, echo)
    token = _current.set(recorder)
    _package.setLevel(logging.DEBUG)
    _package.propagate = False  # a program's own log did not ask for every link and batch
    with _handlers_lock:  # a new list, as other peers' threads may be going through the old one
        _package.handlers = [*_package.handlers, recorder]
    try:
        yield recorder
    finally:
        with _handlers_lock:
            _package.handlers = [other for other in _package.handlers if other is not recorder]
        _current.reset(token)
        recorder.close()
