"""Files that appear whole or not at all, and failures that have a plain cause."""

import errno
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from p2p_gnb.errors import InputError

MAX_RESULT_BYTES = 1 << 28

_HINTS = {
    errno.ENOENT: "check the path",
    errno.ENOSPC: "free some disk space, then run the same command again",
    errno.EDQUOT: "free some disk space, then run the same command again",
    errno.EISDIR: "give a file, not a folder",
}


@contextmanager
def explained(action: str, path: Path | str) -> Iterator[None]:
    """Turn the operating system's refusal to `action` (a verb) `path` into an InputError."""
    try:
        yield
    except BrokenPipeError:
        raise  # as after `| head`, which is no fault
    except OSError as error:
        hint = _HINTS.get(error.errno or 0, "check the path and its permissions")
        raise InputError(f"cannot {action} {path}: {error.strerror or error}", hint) from None


def read(path: Path, limit_bytes: int) -> bytes:
    with explained("read", path), path.open("rb") as file:
        data = file.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise InputError(f"{path} is larger than {limit_bytes:,} bytes", "is it the right file?")
    return data


def read_json(path: Path, kind: str, newest_format: int) -> dict[str, Any]:
    return parse_json(read(path, MAX_RESULT_BYTES), str(path), kind, newest_format)


def parse_json(data: bytes, path: str, kind: str, newest_format: int) -> dict[str, Any]:
    """Parse a versioned JSON file of this package; `kind` names it in errors."""
    hint = f"give a {kind} file as p2p-gnb wrote it"
    try:
        content = json.loads(data)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg})", hint) from None
    except (ValueError, RecursionError):
        raise InputError(f"{path} is not JSON", hint) from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a {kind} file: it has no format number", hint)
    if version > newest_format:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {newest_format}",
            "upgrade p2p-gnb",
        )
    return dict(content)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that durably takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{path.name}.part")
    with explained("write", path):
        try:
            draft.unlink(missing_ok=True)  # a leftover would keep its own permissions
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write(path: Path, data: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(data)


def to_json(content: Any) -> bytes:
    """Serialise with one line for each list of plain values: readable, and quick for long ones."""
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode

    def lines(value: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(value, dict) and value:
            items = [f"{inner}{encode(key)}: {lines(item, inner)}" for key, item in value.items()]
            return "{\n" + ",\n".join(items) + f"\n{indent}}}"
        if isinstance(value, list) and value and isinstance(value[0], dict | list):
            return "[\n" + ",\n".join(inner + lines(item, inner) for item in value) + f"\n{indent}]"
        return encode(value)

    return (lines(content, "") + "\n").encode()


@contextmanager
def output(path: Path | None) -> Iterator[BinaryIO]:
    """Like `replacing`, for where a user chose: also a link, a device or standard output."""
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
