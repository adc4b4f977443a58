"""Giving all of one person's rows one position, so that every draw treats them alike."""

from collections.abc import Callable

import numpy as np

from p2p_gnb.batch import Ints
from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import Column
from p2p_gnb.tables.grid import Coded
from p2p_gnb.tables.spellings import code
from p2p_gnb.text import quoted


def positions(
    column: Column, coded: Coded, gaps: frozenset[str], place: Callable[[int], str]
) -> Ints:
    """Return 63 bits of a hash of each row's id: the same for 7, 7.0 and "7", in any file."""
    from hashlib import blake2b

    # Most ids are plain integers, and there may be millions.
    keys = [c if c.isascii() and c.isdigit() and c[0] != "0" else code(c) for c in coded.cells]
    if not gaps.isdisjoint(keys):
        row = int(np.array([key in gaps for key in keys]).take(coded.codes).argmax())
        name = column.name if column.name.isidentifier() else f"`{column.name}`"
        raise InputError(
            f"{place(row)}, column {quoted(column.name)}: the id is missing",
            f"fill it in, or leave such rows out with `where: [not missing({name})]` in the schema",
        )
    hashes = (blake2b(key.encode(errors="replace"), digest_size=8).digest() for key in keys)
    words = np.frombuffer(b"".join(hashes), "<u8") >> 1
    return np.asarray(words, np.int64).take(coded.codes)
