"""What Linux, macOS and Windows each do in their own way: private files, syncs, locks and signals.

Each function behaves alike on all three. `windows.py` has the Win32 calls that Python lacks.
"""

import errno
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    from p2p_gnb.util import windows
else:
    import fcntl
    import resource

# The errors with which network shares and the like say that they cannot sync.
_CANNOT_SYNC = errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY, errno.ENOSYS


def create_private(path: Path | str, flags: int) -> int:
    """Create a file that only its owner can ever read. Use it as `opener` in `open(path, "xb")`."""
    if sys.platform == "win32":
        return windows.create_private(os.fspath(path))
    return os.open(path, flags, 0o600)


def how_to_hide(path: Path) -> str:
    """Return a shell command that makes a file private, or "" if it is private already."""
    if sys.platform == "win32":
        edit = f'icacls "{path}"'
        user = os.environ.get("USERNAME")
        command = f'{edit} /reset && {edit} /inheritance:r /grant:r "{user}:F"'
        return command if windows.is_shared(str(path)) else ""
    return f"chmod 600 {path}" if path.stat().st_mode & 0o077 else ""


def sync(descriptor: int, times_too: bool = True) -> None:
    """Return once a file's data is on the disk itself; with `times_too`, its timestamps as well."""
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # a network share has nothing better than fsync
            if error.errno not in _CANNOT_SYNC:
                raise
    flush = os.fsync if times_too else getattr(os, "fdatasync", os.fsync)
    flush(descriptor)


def move(source: Path, target: Path) -> None:
    """Rename `source` to `target`, replacing any file there, and sync the folder if possible."""
    if sys.platform == "win32":
        windows.move(str(source), str(target))
    else:
        source.replace(target)
        try:
            folder = os.open(target.parent, os.O_RDONLY)
            try:
                sync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            if error.errno not in (*_CANNOT_SYNC, errno.EBADF, errno.EACCES):
                raise


def lock(descriptor: int, waits: bool = False) -> bool:
    """Lock an open file. Return False if it is already locked elsewhere, unless this `waits`.

    The system releases the lock when the file is closed, even by the death of the process.
    """
    try:
        if sys.platform == "win32":
            msvcrt.locking(descriptor, msvcrt.LK_LOCK if waits else msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def remove_lock(descriptor: int, path: Path) -> None:
    """Close and remove a lock file, in an order that never removes a lock held by another."""
    if sys.platform == "win32":  # which removes no file that any process has open
        os.close(descriptor)
        path.unlink()
    else:
        try:
            path.unlink()
        finally:
            os.close(descriptor)


def allow_open_files(wanted: int) -> int:
    """Raise the limit on open files towards `wanted`. Return the new limit, at most `wanted`."""
    if sys.platform != "win32":  # which does not count sockets
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            allowed = wanted if hard < 0 else min(wanted, hard)
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                return allowed
            return soft
    return wanted


def on_stop(handler: Callable[[str], None]) -> None:
    """Have the main thread call `handler`, with the cause, when this process is asked to stop."""
    causes = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}
    if sys.platform == "win32":
        causes[signal.SIGBREAK] = "Ctrl-Break"
        causes[signal.SIGTERM] = "the closing of its window, or a shutdown"
        windows.raise_on_closing(signal.SIGTERM)
    for number, cause in causes.items():
        if signal.getsignal(number) != signal.SIG_IGN:  # as a shell leaves a background job
            signal.signal(number, lambda *_, cause=cause: handler(cause))


def outlive_terminal() -> None:
    """Keep running if the terminal closes. This does nothing on Windows, which forbids it."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


@contextmanager
def sparing_children() -> Iterator[None]:
    """Make processes started in the block ignore Ctrl-C, even while they are still importing."""
    if sys.platform == "win32":
        with windows.ignoring_ctrl_c():
            yield
    else:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
