"""A site's state folder: private, and used by one process at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from p2p_gnb import files, locks
from p2p_gnb.errors import InputError
from p2p_gnb.privacy.ledger import Ledger

JOURNAL = "journal"
LEDGER = "ledger.json"
COINS = "coins"

_LOCK = "lock"


def default_folder(public_key: bytes) -> Path:
    """One for each key, so that no change of name or file starts a site's history afresh."""
    # On Windows too: under LOCALAPPDATA, a Python from the Store keeps files to itself.
    base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(base) / "p2p-gnb" / public_key[:8].hex()


def ledger(folder: Path) -> Ledger:
    # A ledger is written before any journal, so a journal without one means that it was lost.
    return Ledger(folder / LEDGER, must_exist=(folder / JOURNAL).exists())


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with files.explained("use the state folder", folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    refusal = InputError(
        f"a node is already running with this key or state folder ({folder})",
        "let that one finish, or stop it",
    )
    with locks.held(folder / _LOCK, refusal):
        yield


def is_locked(folder: Path) -> bool:
    return locks.is_held(folder / _LOCK)
