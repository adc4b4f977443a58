"""Finding rows of totals in text, without slowing the many tables that have none."""

from contextlib import suppress
from itertools import islice

from p2p_gnb.errors import InputError
from p2p_gnb.tables.grid import Expected
from p2p_gnb.tables.shape import totals
from p2p_gnb.tables.shape.layout import Row, is_blank
from p2p_gnb.tables.text import blocks
from p2p_gnb.tables.text.blocks import Block
from p2p_gnb.tables.text.dialect import Dialect

_TAIL_BYTES = 1 << 17


def without_totals(
    block: Block, is_last: bool, dialect: Dialect, expected: Expected, name: str
) -> Block:
    """Only the first and the last block are looked at, and closely only if there is a sign."""
    is_first, sample = block.line == dialect.layout.first_line, dialect.sample
    may_end = is_last and _may_end(block, dialect, is_first)
    worded = [row for row in sample if "".join(row).strip("-+.,0123456789 ")] if is_first else []
    if not may_end and totals.first_subtotal(worded) is None:
        return block
    rows: list[Row] = []
    with suppress(InputError):  # whoever parses the block reports it
        filled = (r for r in blocks.split(block, dialect.delimiter, name) if not is_blank(r.cells))
        rows = [*islice(filled, None if may_end else totals.SEARCHED_ROWS)]

    def place(row: int) -> str:
        return f"{name}, line {rows[row].line}"

    found, earlier = [row.cells for row in rows], () if is_first else sample
    kept = totals.rows_above(found, earlier, expected, place) if may_end else len(rows)
    totals.refuse_subtotals(found[:kept] if is_first else [], place)
    below = blocks.skip_lines(block.data, rows[kept].line - block.line) if rows[kept:] else b""
    return block._replace(data=block.data[: len(block.data) - len(below)])


def _may_end(block: Block, dialect: Dialect, is_whole: bool) -> bool:
    lines = block.data[-_TAIL_BYTES:].rstrip(b"\n\t ,;|").rsplit(b"\n", 2)[-2:]
    texts = (line.decode(errors="replace").replace('"', "") for line in lines)
    *before, last = (text.split(dialect.delimiter) for text in texts)
    return totals.may_end([*dialect.sample[:-1], *before], last, is_whole)
