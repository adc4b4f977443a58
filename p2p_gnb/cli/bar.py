"""A progress bar, which appears only once some work on a terminal has proved long."""

import sys
import time
from typing import Any

from p2p_gnb.text import printable

_DELAY_S = 0.5


class Bar:
    def __init__(self) -> None:
        self._name, self._since = "", 0.0
        self._shown: Any = None

    @property
    def is_shown(self) -> bool:
        return self._shown is not None

    def update(self, name: str, fraction: float) -> None:
        if name != self._name or fraction >= 1:
            self.clear()
            self._name, self._since = name, time.monotonic()
        if self._shown:
            self._shown.update(self._shown.task_ids[0], completed=fraction, refresh=True)
        elif time.monotonic() - self._since > _DELAY_S and sys.stderr.isatty():
            self._start(name, fraction)

    def _start(self, name: str, fraction: float) -> None:
        from rich import progress
        from rich.console import Console

        self._shown = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._shown.add_task(printable(name), total=1, completed=fraction)
        self._shown.start()

    def clear(self) -> None:
        if self._shown:
            self._shown.stop()
            self._shown = None
