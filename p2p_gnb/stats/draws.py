"""Numbers in [0, 1) that depend only on a seed and a row's position, however the rows are read."""

import numpy as np

from p2p_gnb.batch import Floats, Ints, Words
from p2p_gnb.sodium import derive, stream

_PAGE = 1 << 13


def scramble(words: Words) -> Words:
    """The output function of SplitMix64: well spread, and no secret."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def seeded(seed: int, positions: Ints) -> Floats:
    start = scramble(np.array([seed + 1], np.uint64))
    return _unit(scramble(start + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)))


def secret_positions(coins: bytes, positions: Ints) -> Ints:
    """Give each row a random position, so that what is drawn from it is secret and independent."""
    pages, within = np.divmod(positions, _PAGE)
    drawn = np.empty(len(positions), np.int64)
    for page in set(pages.tolist()):
        words = np.frombuffer(stream(derive("coins", coins, page.to_bytes(8)), 8 * _PAGE), "<i8")
        drawn[pages == page] = words[within[pages == page]]
    return drawn


def _unit(words: Words) -> Floats:
    return (words >> np.uint64(11)) * 2.0**-53
