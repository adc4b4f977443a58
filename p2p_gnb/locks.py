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
    descriptor = _locked(path, refusal, if_able)
    if not _is_at(descriptor, path):  # its last holder removed it just now
        os.close(descriptor)
        descriptor = _locked(path, refusal, if_able)
    try:
        yield
    finally:
        with suppress(OSError):
            system.remove_lock(descriptor, path)


def _locked(path: Path, refusal: InputError, if_able: bool) -> int:
    with files.explained("write", path):
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        if system.lock(descriptor):
            return descriptor
    except OSError as error:
        if if_able:
            text = f"{path.parent} cannot be locked, so let no other run use it meanwhile"
            events.warn(Topic.NODE, text)
            return descriptor
        refusal = files.refusal("lock", path.parent, error)
    os.close(descriptor)
    raise refusal


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def is_held(path: Path) -> bool:
    """Whether any process has the lock at this moment. Nothing is written."""
    with suppress(OSError), open(path, "r+b") as file:
        return not system.lock(file.fileno())
    return False
