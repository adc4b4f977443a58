"""The few libsodium primitives in use, each bound to a stated purpose."""

from nacl import bindings
from nacl.exceptions import CryptoError

_NONCE_BYTES = bindings.crypto_aead_xchacha20poly1305_ietf_NPUBBYTES


def derive(purpose: str, *parts: bytes) -> bytes:
    """Return BLAKE2b-256 of the purpose and the parts, each preceded by its length."""
    pieces = (f"p2p-gnb/{purpose}".encode(), *parts)
    data = b"".join([x for piece in pieces for x in (len(piece).to_bytes(4), piece)])
    return bindings.crypto_generichash_blake2b_salt_personal(data, 32)


def sha256(data: bytes) -> str:
    """Return the digest that `sha256sum` prints."""
    return bindings.crypto_hash_sha256(data).hex()


def short_digest(key: bytes, data: bytes) -> bytes:
    """Return SipHash-2-4 under the first half of a derived key."""
    return bindings.crypto_shorthash_siphash24(data, key[:16])


def stream(seed: bytes, size: int) -> bytes:
    """Expand a seed with ChaCha20. There is no nonce, so a seed serves one purpose only."""
    return bindings.randombytes_buf_deterministic(size, seed)


def seal(key: bytes, plain: bytes) -> bytes:
    """Encrypt with XChaCha20-Poly1305.

    The nonce is a keyed hash of the text, so it repeats only if the whole message does.
    """
    nonce = derive("nonce", key, plain)[:_NONCE_BYTES]
    return nonce + bindings.crypto_aead_xchacha20poly1305_ietf_encrypt(plain, None, nonce, key)


def unseal(key: bytes, sealed: bytes) -> bytes | None:
    """Undo `seal`, or return None if the key or the text is wrong."""
    nonce, body = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
    if len(body) < bindings.crypto_aead_xchacha20poly1305_ietf_ABYTES:
        return None
    try:
        return bindings.crypto_aead_xchacha20poly1305_ietf_decrypt(body, None, nonce, key)
    except CryptoError:
        return None
