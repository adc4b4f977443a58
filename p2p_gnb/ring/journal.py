"""The journal: what a peer must remember of its run if it is killed.

    magic | entry | entry ...        entry = length (4) | its complement (4) | checksum (16) | data

The first entry is a Begin and the rest are Notes. An entry cut short was never synced, so nothing
made from it left, and it is dropped. Any other damage discards the run: the peer could not know
what it had already added.
"""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from p2p_gnb import events, files
from p2p_gnb.events import Topic
from p2p_gnb.ring.protocol import codec
from p2p_gnb.ring.protocol.machine import Saved
from p2p_gnb.ring.protocol.signer import Begin, Note
from p2p_gnb.sodium import derive

MAGIC = b"p2p-gnb journal 1\n"
_HEAD_BYTES = 24


class Journal:
    def __init__(self, path: Path, expiry_s: float) -> None:
        """A run last written to more than `expiry_s` ago is over: its members have given up."""
        self._path = path
        self.saved, self._size = Saved(), 0
        if not path.exists():
            return
        with files.explained("read", path):
            data, age_s = path.read_bytes(), time.time() - path.stat().st_mtime
        try:
            self.saved, self._size = _parse(data)
        except codec.Malformed:
            events.warn(Topic.RING, f"the journal {path} is damaged, so this peer starts afresh")
        if self.unfinished and age_s > expiry_s:
            events.info(
                Topic.RING,
                "the unfinished run in the journal has expired, so this peer starts afresh",
            )
            self.saved = Saved(Begin(self.saved.begin.number))

    @property
    def unfinished(self) -> bool:
        return bool(self.saved.begin.secret)

    def write(self, entries: Sequence[Begin | Note]) -> None:
        """Return only once the entries are on disk."""
        starts = [i for i, entry in enumerate(entries) if isinstance(entry, Begin)]
        data = b"".join(map(_framed, entries[max(starts, default=0) :]))
        if starts:
            files.write(self._path, MAGIC + data, 0o600)
            self._size = len(MAGIC) + len(data)
        elif data:
            with files.explained("write", self._path), self._path.open("r+b") as file:
                file.truncate(file.seek(self._size))
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            self._size += len(data)


def _framed(entry: Begin | Note) -> bytes:
    data = codec.encode(entry)
    return _lengths(len(data)) + derive("journal", data)[:16] + data


def _lengths(length: int) -> bytes:
    # Twice, so that a damaged length is not mistaken for an entry cut short.
    return length.to_bytes(4) + (length ^ 0xFFFFFFFF).to_bytes(4)


def _parse(data: bytes) -> tuple[Saved, int]:
    """Return the journal's contents, and the number of bytes that hold them."""
    entries, at = [], len(MAGIC)
    while at + _HEAD_BYTES <= len(data):
        length, start = int.from_bytes(data[at : at + 4]), at + _HEAD_BYTES
        if data[at : at + 8] != _lengths(length):
            raise codec.Malformed
        if start + length > len(data):
            break
        entries.append(data[start : start + length])
        if derive("journal", entries[-1])[:16] != data[at + 8 : start]:
            raise codec.Malformed
        at = start + length
    if not data.startswith(MAGIC) or not entries:
        raise codec.Malformed
    return Saved(codec.decode(Begin, entries[0]), [codec.decode(Note, e) for e in entries[1:]]), at
