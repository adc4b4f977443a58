"""Several peers' logs as one timeline."""

from collections.abc import Sequence
from pathlib import Path

from p2p_gnb import events, files
from p2p_gnb.events import Topic
from p2p_gnb.results.earlier import LOG
from p2p_gnb.results.log import LogLine
from p2p_gnb.text import printable


class Timeline:
    """Each of `places` is a log, a result folder, or a folder of result folders."""

    def __init__(self, places: Sequence[Path]) -> None:
        self._places = places
        self._read: dict[Path, tuple[int, int, int]] = {}  # inode, bytes and lines so far

    @staticmethod
    def logs_in(place: Path) -> list[Path]:
        return [place] if place.is_file() else [*place.glob(LOG), *sorted(place.glob(f"*/{LOG}"))]

    def news(self, whole_lines: bool = False) -> list[LogLine]:
        """Return the entries written since the last call, in order of time."""
        paths = dict.fromkeys(p.resolve() for place in self._places for p in self.logs_in(place))
        entries = [entry for path in paths for entry in self._news_in(path, whole_lines)]
        return sorted(entries, key=lambda entry: entry.time)

    def _news_in(self, path: Path, whole_lines: bool) -> list[LogLine]:
        with files.explained("read", path):
            inode = path.stat().st_ino
            known, offset, lines = self._read.get(path, (inode, 0, 0))
            if known != inode:  # a new run has replaced the log
                offset = lines = 0
            with path.open("rb") as file:
                file.seek(offset)
                data = file.read()
        data = data[: data.rfind(b"\n") + 1] if whole_lines else data
        self._read[path] = inode, offset + len(data), lines + data.count(b"\n")
        text = data.decode("utf-16" if data[:2] == b"\xff\xfe" else "utf-8-sig", "replace")
        entries, unread = [], []
        for number, line in enumerate(text.splitlines(), lines + 1):
            if entry := LogLine.parse(printable(line.strip())):
                entries.append(entry)
            elif line.strip():
                unread.append(number)
        if unread:
            events.warn(
                Topic.NODE, f"{path}, line {unread[0]}: not a log entry ({len(unread)} skipped)"
            )
        return entries
