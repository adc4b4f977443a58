"""A keyed fingerprint of a set of rows, which shows whether they changed and roughly how many did.

Each row is hashed by its content into one of 256 buckets, whatever its place in the file. The row
hash is built for speed: it only has to tell honest files apart. Only keyed digests are stored.
"""

from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Ints
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sodium import derive, stream
from p2p_gnb.stats.draws import Words, scramble

BUCKETS = 256


class Fingerprint(NamedTuple):
    """The rows in each bucket, the sum of their hashes, and the rows in each class."""

    counts: Ints
    sums: Words
    classes: Ints

    def merged(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def to_bytes(self) -> bytes:
        return self.counts.astype("<i8").tobytes() + self.sums.astype("<u8").tobytes()


class Fingerprinter:
    def __init__(self, schema: Schema, key: bytes) -> None:
        # Each column's weight goes by the order of its name, so reordering them changes nothing.
        names = [feature.name for feature in schema.columns]
        drawn = stream(derive("fingerprint", key), 8 * (len(names) + 1))
        words = np.frombuffer(drawn, "<u8") | np.uint64(1)
        self._classes = len(schema.classes)
        self._label_weight, self._weights = words[0], words[1:][np.argsort(np.argsort(names))]

    def __call__(self, batch: Batch) -> Fingerprint:
        bits = batch.values.view(np.uint64)
        folded = bits >> np.uint64(32)  # a round number's low bits are all zero
        folded ^= bits
        linear = np.einsum("f,fr->r", self._weights, folded)
        hashes = scramble(linear + self._label_weight * (batch.labels + 1).astype(np.uint64))
        buckets = (hashes >> np.uint64(56)).astype(np.intp)
        sums = np.zeros(BUCKETS, np.uint64)
        np.add.at(sums, buckets, hashes)
        classes = np.bincount(batch.labels + 1, minlength=self._classes + 1)[1:]  # if there are any
        return Fingerprint(np.bincount(buckets, minlength=BUCKETS), sums, classes)
