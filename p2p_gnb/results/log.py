"""`node.log`: one event a line, as `TIME LEVEL [peer] event: text`.

People share these files. A message that quotes a cell or one of the site's own figures passes
`extra={"logged": ...}`, the wording to write instead; an empty one writes nothing.
"""

import contextvars
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from p2p_gnb import files
from p2p_gnb.text import printable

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

    def __init__(self, peer: str, path: Path | None) -> None:
        super().__init__()
        self.milestones: list[Entry] = []
        self._peer = peer
        with files.explained("write", path or ""):
            self._file = path.open("ab", buffering=0) if path else None

    def emit(self, record: logging.LogRecord) -> None:
        text = getattr(record, "logged", record.getMessage())
        if _current.get() is not self or not text:
            return
        seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        event = getattr(record, "event", record.name.split(".")[1])
        moment = f"{seconds}.{int(record.msecs):03}Z"
        entry = Entry(moment, record.levelname, self._peer, event, printable(text))
        if record.levelno >= logging.INFO:
            self.milestones.append(entry)
        if self._file:
            with suppress(OSError):  # a full disk is reported by the next file that matters
                self._file.write(f"{entry}\n".encode())

    def close(self) -> None:
        if self._file:
            self._file.close()
        super().close()


@contextmanager
def recording(peer: str, path: Path | None) -> Iterator[Recorder]:
    recorder = Recorder(peer, path)
    token = _current.set(recorder)
    _package.setLevel(logging.DEBUG)
    _package.addHandler(recorder)
    try:
        yield recorder
    finally:
        _package.removeHandler(recorder)
        _current.reset(token)
        recorder.close()
