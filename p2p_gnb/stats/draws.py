"""Random numbers: public ones from a seed, secret ones from a key, and fresh ones from the system.

A draw from a seed or a key depends only on that and the row's position (`Batch.positions`), so it
is the same however the rows are divided into batches.
"""

import math

import numpy as np

from p2p_gnb.batch import Array, Floats, Ints, Words
from p2p_gnb.util.sodium import derive, random_bytes, stream

_PAGE = 1 << 13  # positions that draw from one derived key
_SLOTS = 1 << 16  # entries in a secret table


def scramble(words: Words) -> Words:
    """Hash 64-bit words with the output function of SplitMix64, which is not cryptographic."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def seeded(seed: int, positions: Ints) -> Floats:
    """Return a uniform number in [0, 1) for each row position, repeatable from the `seed`."""
    start = scramble(np.array([seed + 1], np.uint64))
    return _unit(scramble(start + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)))


def secret_positions(coins: bytes, positions: Ints) -> Ints:
    """Replace each row's position in its table with a random integer from the secret key `coins`.

    Whatever is then drawn from the new positions is secret, and independent between rows.
    """
    pages, within = np.divmod(positions, _PAGE)
    drawn = np.empty(len(positions), np.int64)
    for page in set(pages.tolist()):
        words = np.frombuffer(stream(derive("coins", coins, page.to_bytes(8)), 8 * _PAGE), "<i8")
        drawn[pages == page] = words[within[pages == page]]
    return drawn


def secret_table(secret: bytes) -> Floats:
    """Return a table of uniform numbers in [0, 1) that only the holder of `secret` can compute."""
    return _unit(np.frombuffer(stream(derive("table", secret), 8 * _SLOTS), "<u8"))


def draws_from_table(table: Floats, positions: Ints) -> Floats:
    """Return a uniform number in [0, 1) for each row position, looked up in a `secret_table`.

    Two positions get the same entry with a chance of 1 in 65,536.
    """
    return table.take(scramble(positions.astype(np.uint64)) % np.uint64(_SLOTS))


class SecretDraws:
    """A stream of random numbers that only the holder of `secret` can compute, or repeat."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def uniform(self, *shape: int) -> Floats:
        self._secret = derive("next draws", self._secret)
        words = stream(derive("draws", self._secret), 8 * math.prod(shape))
        return _unit(np.frombuffer(words, "<u8")).reshape(shape)

    def normal(self, *shape: int) -> Floats:
        return _box_muller(*self.uniform(2, *shape))


def seeded_normal(seed: int, count: int) -> Floats:
    """Return public draws from the standard normal distribution, repeatable from the `seed`."""
    return _box_muller(*seeded(seed, np.arange(2 * count)).reshape(2, count))


def _box_muller(first: Floats, second: Floats) -> Floats:
    """Turn two arrays of uniform numbers in [0, 1) into one of standard normal numbers."""
    angle = (2 * np.pi * second).astype(np.float32)  # whose cosine is much quicker
    return np.asarray(np.sqrt(-2 * np.log1p(-first)) * np.cos(angle))


def fresh_bytes(count: int) -> Array:
    return np.frombuffer(random_bytes(count), np.uint8)


def fresh_normal(count: int) -> Floats:
    """Return secret draws from the standard normal distribution, by the Box-Muller method."""
    radius, angle = fresh_bytes(8 * count).view(np.uint32).reshape(2, count).astype(np.float32)
    radius = np.sqrt(-2 * np.log((radius + 1) / 2**32))
    return np.asarray(radius * np.cos(angle * np.float32(2 * np.pi / 2**32)), float)


def _unit(words: Words) -> Floats:
    """Map 64-bit words to floats in [0, 1)."""
    return (words >> np.uint64(11)) * 2.0**-53
