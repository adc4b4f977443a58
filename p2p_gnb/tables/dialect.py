"""Finding how a text table is laid out."""

from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.tables import blocks
from p2p_gnb.tables.grid import ReadOptions, Sought


class Dialect(NamedTuple):
    delimiter: str
    header: list[str]
    header_line: int
    first_line: int
    row_width: int

    def is_padded(self, cells: list[str]) -> bool:
        return False


def detect(head: bytes, name: str, options: ReadOptions, sought: Sought) -> Dialect:
    row = next(blocks.split(blocks.Block(head, 1, False), ",", name), None)
    if row is None:
        raise InputError(f"{name} is empty", "a table needs at least its header line")
    return Dialect(",", row.cells, 1, row.last_line + 1, len(row.cells))
