"""Matching a table's header to the schema's columns, by name and never by position."""

from collections.abc import Collection, Sequence

from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import Column
from p2p_gnb.tables.grid import Expected, Grid
from p2p_gnb.tables.spellings import Lookup, code, gap_codes, is_word
from p2p_gnb.text import listed, nearest, quoted

_LIKELY_CLASSES = 10


def lookup_of(columns: Sequence[Column]) -> Lookup:
    return Lookup((column.name, *column.aliases) for column in columns)


def misfits(header: Sequence[str], rows: Sequence[Sequence[str]], expected: Expected) -> int:
    """Count the cells that the schema would refuse, if the rows stood under this header."""
    lookup, count = lookup_of(expected.columns), 0
    for place, name in enumerate(header):
        if (index := lookup.find(name)) is None or expected.columns[index].name in expected.free:
            continue
        column = expected.columns[index]
        gaps = gap_codes(column.missing + expected.missing)
        cells = [row[place] for row in rows if place < len(row) and code(row[place]) not in gaps]
        if expected.drafting:  # all that is known of a label is that it has few values
            count += max(0, len({*cells}) - _LIKELY_CLASSES)
        elif column.categories:
            count += [*map(Lookup.of(column.categories).find, cells)].count(None)
        else:
            count += sum(map(is_word, cells))
    return count


def locate(
    grid: Grid, columns: Sequence[Column], optional: Collection[str] = (), hint: str = ""
) -> list[int]:
    """Return each column's place in the header; -1 for an `optional` one that is absent.

    `hint` replaces the usual advice for a column that is absent.
    """
    lookup, places = lookup_of(columns), [-1] * len(columns)
    for place, name in enumerate(grid.header):
        if (index := lookup.find(name)) is None:
            continue
        if places[index] >= 0:
            raise InputError(
                f"{grid.header_place}: columns {places[index] + 1} and {place + 1} could both be "
                f"{quoted(columns[index].name)}",
                "rename or remove one of them",
            )
        places[index] = place
    absent = [
        c for c, place in zip(columns, places, strict=True) if place < 0 and c.name not in optional
    ]
    if not absent:
        return places
    names, first = listed([quoted(c.name) for c in absent]), absent[0].name
    problem = f"{grid.header_place}: there is no column {names}"
    taken = set(places)
    spare = [name for place, name in enumerate(grid.header) if place not in taken and name.strip()]
    others = f"; the others are {listed([quoted(name) for name in spare])}" if spare else ""
    usual = "rename the column, or add its name to `aliases` in peers.yaml"
    if close := nearest(first, spare):
        others = f"; the nearest is {quoted(close)}"
        usual = f"if that is {quoted(first)}, rename it or add it to its `aliases` in peers.yaml"
    elif max(places) < 0:
        usual = "check the name; if the file has no header line, name its columns with --columns"
    hint = hint or usual
    sought = "".join(name for c in absent for name in (c.name, *c.aliases))
    if not sought.isascii() and not "".join(spare).isascii():
        hint = f"if the names are garbled, give --encoding; otherwise {hint}"
    # The first line may be a row of data, so the log gets none of it.
    raise InputError(problem + others, hint, problem)
