"""Drafting a schema from tables."""

from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.schema import MAX_CLASSES, Category, Column, Schema, exact, sort_categories
from p2p_gnb.tables import cells, header
from p2p_gnb.tables.grid import Sought, Source
from p2p_gnb.text import fold, quoted


class Draft(NamedTuple):
    """`complete` is whether every row was looked at."""

    schema: Schema
    complete: bool


def draft(
    sources: Sequence[Source], label: str, leave_out: Sequence[str] = (), thorough: bool = True
) -> Draft:
    """Take every column but the label for a numeric feature."""
    classes: set[str] = set()
    features: dict[str, Column] = {}
    for source in sources:
        grid = source.open(Sought((Column(label),)))
        (place,) = header.locate(grid, [Column(label)])
        for parse in grid.chunks([], [place]):
            classes |= {
                exact(c) for c in parse().texts[place].cells if fold(c) not in cells.NA_FOLDED
            }
        skipped = {fold(name) for name in (label, "", *leave_out)}
        features = features or {
            fold(n): Column(exact(n)) for n in grid.header if fold(n) not in skipped
        }
    if not 2 <= len(classes) <= MAX_CLASSES or not features:
        raise InputError(f"column {quoted(label)} has {len(classes)} values", "check --label")
    categories = sort_categories([Category(name) for name in classes])
    return Draft(Schema(Column(label, categories=categories), (*features.values(),)), True)
