"""Reading, writing and locking files.

A file that is written here appears whole or not at all, even after a crash. An error from the
operating system becomes an InputError that names the file and gives a hint.
"""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from p2p_gnb.errors import InputError
from p2p_gnb.json_text import parse_json
from p2p_gnb.util import events, system
from p2p_gnb.util.events import Topic

MAX_RESULT_BYTES = 1 << 28

_HINTS = {
    errno.ENOENT: "check the path",
    errno.ENOSPC: "free some disk space, then run the same command again",
    errno.EDQUOT: "free some disk space, then run the same command again",
    errno.EFBIG: "raise `ulimit -f`, or use another disk, then run the same command again",
    errno.ENOLCK: "give --state a folder on a local disk",
    errno.EISDIR: "give a file, not a folder",
}


@contextmanager
def explained(action: str, path: Path | str) -> Iterator[None]:
    """Turn an OSError in the block into the InputError "cannot {action} {path}: ..."."""
    try:
        yield
    except BrokenPipeError:
        raise  # This happens after `| head`, and is not a fault.
    except OSError as error:
        raise as_input_error(action, path, error) from None


def as_input_error(action: str, path: Path | str, error: OSError) -> InputError:
    """Return the InputError "cannot {action} {path}: ..." for an OSError, with a hint."""
    hint = _HINTS.get(error.errno or 0, "check the path and its permissions")
    if sys.platform == "win32" and error.errno == errno.EACCES:
        hint = "close it in any other program, such as Excel; or check the path and its permissions"
    return InputError(f"cannot {action} {path}: {error.strerror or error}", hint)


def path_from_name(text: str) -> Path:
    """Return `text` as a Path, naming the file in UTF-8 if the locale cannot encode the name."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return Path(os.fsdecode(text.encode(errors="surrogateescape")))
    return Path(text)


def read(path: Path, limit_bytes: int) -> bytes:
    """Return a file's bytes, or raise an InputError if it is larger than `limit_bytes`."""
    with explained("read", path), path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise InputError(f"{path} is larger than {limit_bytes:,} bytes", "is it the right file?")
    return data


def read_json(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    """Read a JSON file that this package wrote, whose format is at most `newest_format`."""
    return parse_json(read(path, MAX_RESULT_BYTES), str(path), kind, newest_format)


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path`, atomically and durably, if the block succeeds.

    A `private` file can be read only by its owner.
    """
    temporary = path.with_name(f".{path.name}.part")
    with explained("write", path):
        try:
            temporary.unlink(missing_ok=True)  # a leftover would keep its own permissions
            with open(temporary, "xb", opener=system.create_private if private else None) as file:
                yield file
                file.flush()
                system.sync(file.fileno())
            system.move(temporary, path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


def write(path: Path, data: bytes, private: bool = False) -> None:
    """Replace `path` with `data`, atomically and durably. Only its owner reads a `private` file."""
    with replacing(path, private) as file:
        file.write(data)


@contextmanager
def output(path: Path | None) -> Iterator[BinaryIO]:
    """Yield a file for output to where a user chose, or to standard output if `path` is None.

    A regular file is replaced atomically, after following any symbolic link. A device or a pipe is
    written to directly.
    """
    if path is None:
        with explained("write", "standard output"):
            yield sys.stdout.buffer
            sys.stdout.flush()
    elif path.exists() and not path.is_file():
        with explained("write", path), path.open("wb") as file:
            yield file
    else:
        with replacing(path.resolve() if path.is_symlink() else path) as file:
            yield file


@contextmanager
def locked(
    path: Path, failure: InputError, if_able: bool = False, waits: bool = False
) -> Iterator[None]:
    """Hold the lock file `path` during the block, or raise `failure` if another process has it.

    The system releases the lock however this process ends, and the file is removed after the block.
    With `if_able`, a disk that cannot lock, such as some network shares, gives only a warning.
    If it `waits`, another holder is waited for.
    """
    descriptor = _acquire(path, failure, if_able, waits)
    if not _is_at(descriptor, path):  # its last holder removed it just now
        os.close(descriptor)
        descriptor = _acquire(path, failure, if_able, waits)
    try:
        yield
    finally:
        with suppress(OSError):
            system.remove_lock(descriptor, path)


def _acquire(path: Path, failure: InputError, if_able: bool, waits: bool) -> int:
    with explained("write", path):
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        if system.lock(descriptor, waits):
            return descriptor
    except OSError as error:
        if if_able:
            text = f"{path.parent} cannot be locked, so make sure that no other run uses it now"
            events.warn(Topic.NODE, text)
            return descriptor
        failure = as_input_error("lock", path.parent, error)
    os.close(descriptor)
    raise failure


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


def is_locked(path: Path) -> bool:
    """Return whether any process holds the lock file `path` now. Nothing is written."""
    with suppress(OSError), open(path, "r+b") as file:
        return not system.lock(file.fileno())
    return False
