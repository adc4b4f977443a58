"""Waking a thread from a poll of its sockets: by another thread, or by another process."""

import io
import math
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol


class Waker(Protocol):
    """Something that a poll can watch, and that becomes readable to end the poll early."""

    def fileno(self) -> int: ...


class Alarm:
    """A `Waker` by which one thread wakes another. It stays readable from `ring` to `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def ring(self) -> None:
        with suppress(OSError):  # it is full, and so is ringing already; or it is closed
            self._writer.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class Doorbell:
    """A named pipe at `path`, by which other processes wake this one with `ring_doorbell`.

    The owner polls the `wakers` for at most `interval_s` at a time, and the bell has rung if all
    are readable. Windows has no pipe that ZeroMQ can poll, so there it rings at every interval.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.wakers: list[io.FileIO] = []
        self.interval_s = 0.25
        if sys.platform != "win32":
            path.unlink(missing_ok=True)
            os.mkfifo(path, 0o600)
            # It is opened for writing too, or it would stay readable once a writer had closed it.
            self.wakers = [io.FileIO(os.open(path, os.O_RDWR | os.O_NONBLOCK))]
            self.interval_s = math.inf

    def clear(self) -> None:
        for pipe in self.wakers:
            pipe.read(4096)

    def close(self) -> None:
        for pipe in self.wakers:
            pipe.close()
            self._path.unlink(missing_ok=True)


def ring_doorbell(path: Path) -> None:
    """Wake the process that has a `Doorbell` at `path`, if there is one."""
    if sys.platform != "win32":
        with suppress(OSError), io.FileIO(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w") as pipe:
            pipe.write(b"!")
