"""Identity keys: each site has one Ed25519 key, which signs its records and secures its links.

A key is written as one line with a prefix and a checksum, so a slip in copying is caught.
"""

import base64
import os
from functools import cache
from pathlib import Path

from nacl import bindings
from nacl.exceptions import CryptoError

from p2p_gnb.errors import InputError
from p2p_gnb.util import events, files, system
from p2p_gnb.util.events import Topic
from p2p_gnb.util.sodium import derive

PUBLIC_PREFIX = "p2pgnb1-"
SECRET_PREFIX = "p2pgnb1-secret-"
KEYGEN_HINT = "each site runs `p2p-gnb keygen NAME` and shares the line in NAME.pub"


class Identity:
    """A site's private key."""

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self.public_key, self._signing_key = bindings.crypto_sign_seed_keypair(seed)

    @classmethod
    def generate(cls) -> "Identity":
        return cls(os.urandom(32))

    @classmethod
    def load(cls, path: Path) -> "Identity":
        """Read a private key's file, and warn if other users of the machine can read it."""
        if not path.exists():
            raise InputError(f"there is no key file {path}", KEYGEN_HINT)
        line = files.read(path, 4096).decode("utf-8-sig", "replace").strip()
        seed = _decode(SECRET_PREFIX, line)
        if seed is None:  # never quote the line: it may be most of a secret
            what = "a public key" if _decode(PUBLIC_PREFIX, line) else "not an intact private key"
            raise InputError(
                f"{path}, line 1: this is {what}", "give the NAME.key that `p2p-gnb keygen` wrote"
            )
        if command := system.how_to_hide(path):
            events.warn(Topic.NODE, f"other users of this machine can read {path}; run: {command}")
        return cls(seed)

    def save(self, path: Path) -> None:
        """Write the private key, readable by its owner alone, and the public key beside it.

        Neither file is ever overwritten.
        """
        public = path.with_suffix(".pub")
        for target in (path, public):
            if os.path.lexists(target):
                raise InputError(
                    f"{target} already exists, and a key is never overwritten",
                    "keep using that key, or choose another name",
                )
        files.write(path, f"{_encode(SECRET_PREFIX, self._seed)}\n".encode(), private=True)
        files.write(public, f"{format_key(self.public_key)}\n".encode())

    def sign(self, digest: bytes) -> bytes:
        return bindings.crypto_sign(digest, self._signing_key)[: bindings.crypto_sign_BYTES]

    def link_secret(self) -> bytes:
        """Return the X25519 form of the private key, which CurveZMQ uses."""
        return bindings.crypto_sign_ed25519_sk_to_curve25519(self._signing_key)

    def unseal(self, sealed: bytes) -> bytes:
        """Return what `seal_for` encrypted to this key, or b"" if it is for another or altered."""
        try:
            return bindings.crypto_box_seal_open(
                sealed, link_key(self.public_key), self.link_secret()
            )
        except CryptoError:
            return b""

    def default_state_folder(self) -> Path:
        """Return the folder of this key's ledger, so that renaming a peer resets no history."""
        # On Windows too: under LOCALAPPDATA, a Python from the Store keeps files to itself.
        base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return Path(base) / "p2p-gnb" / self.public_key[:8].hex()

    def subkey(self, purpose: str) -> bytes:
        """Return a secret that is derived from this key, and differs for each `purpose`."""
        return derive(purpose, self._seed)


def seal_for(public_key: bytes, plain: bytes) -> bytes:
    """Encrypt a short text so that only this key's owner can read it, in a libsodium sealed box."""
    return bindings.crypto_box_seal(plain, link_key(public_key))


def is_signed(public_key: bytes, digest: bytes, signature: bytes) -> bool:
    """Return whether `signature` is a valid signature of the digest by this key's owner."""
    try:
        return bindings.crypto_sign_open(signature + digest, public_key) == digest
    except CryptoError:
        return False


@cache
def link_key(public_key: bytes) -> bytes:
    """Return the X25519 form of a public key, which CurveZMQ uses."""
    return bindings.crypto_sign_ed25519_pk_to_curve25519(public_key)


@cache
def format_key(public_key: bytes) -> str:
    """Return a public key as it is written in `peers.yaml` and NAME.pub."""
    return _encode(PUBLIC_PREFIX, public_key)


def parse_key(text: str) -> bytes:
    """Read a public key. A ValueError never quotes the text, which may be a private key."""
    if text.lower().startswith(SECRET_PREFIX):
        raise ValueError("is a private key, which must never be shared: make a new one")
    if not text.lower().startswith(PUBLIC_PREFIX):
        raise ValueError(f"does not start with {PUBLIC_PREFIX}")
    key = _decode(PUBLIC_PREFIX, text)
    if key is None:
        raise ValueError("fails its checksum, so it was mistyped or cut short")
    try:
        link_key(key)
    except CryptoError:
        raise ValueError("is not a usable key") from None
    return key


def _encode(prefix: str, key: bytes) -> str:
    checked = key + derive("checksum", prefix.encode(), key)[:3]
    return prefix + base64.b32encode(checked).decode().lower()


def _decode(prefix: str, text: str) -> bytes | None:
    """Decode a key from its text, or return None if the prefix, length or checksum is wrong."""
    try:
        key = base64.b32decode(text[len(prefix) :], casefold=True)[:32]
    except ValueError:
        return None
    return key if len(key) == 32 and _encode(prefix, key) == text.lower() else None
