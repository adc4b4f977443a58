"""Lock files, which keep a folder to one process. The system lets go however that process ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from p2p_gnb import events, files, system
from p2p_gnb.errors import InputError
from p2p_gnb.events import Topic


@contextmanager
def held(path: Path, refusal: InputError, if_able: bool = False) -> Iterator[None]:
    """Hold the lock, or raise the `refusal` if another has it. The file is removed afterwards.

    Some network shares have no locks. There, `if_able` goes on without one.
    """
    while True:
        with files.explained("write in", path.parent):
            descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            if not _take(descriptor, path, if_able):
                raise refusal
        except BaseException:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:
            break
        os.close(descriptor)  # its last holder removed it just now
    try:
        yield
    finally:
        with suppress(OSError):
            system.remove_lock(descriptor, path)


def _take(descriptor: int, path: Path, if_able: bool) -> bool:
    try:
        return system.lock(descriptor)
    except OSError as error:
        if not if_able:
            raise files.refusal("lock", path.parent, error) from None
    events.warn(Topic.NODE, f"{path.parent} cannot be locked, so let no other run use it meanwhile")
    return True


def is_held(path: Path) -> bool:
    """Whether any process has the lock at this moment. Nothing is written."""
    with suppress(OSError), open(path, "r+b") as file:
        return not system.lock(file.fileno())
    return False
