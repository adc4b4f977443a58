"""Drafting a schema from tables."""

from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import MAX_CLASSES, MAX_FEATURES, Column, Schema
from p2p_gnb.tables import header, numbers
from p2p_gnb.tables.drafting.profile import FEW, GAP_MARK, Profile
from p2p_gnb.tables.formats.frames import LABEL, default_names
from p2p_gnb.tables.grid import Expected, Grid, Source
from p2p_gnb.text import normalise, quoted, trimmed

_SAMPLE_CELLS = 15_000


class Draft(NamedTuple):
    """`complete` is whether every row was seen. `left_out` and `remarks` are by column name."""

    schema: Schema
    complete: bool = True
    left_out: tuple[tuple[str, str], ...] = ()
    remarks: tuple[tuple[str, str], ...] = ()

    def notes(self) -> list[str]:
        notes = [f"left out {quoted(name)}: {reason}" for name, reason in self.left_out]
        return notes + [f"took {quoted(mark)} for a missing value" for mark in self.schema.missing]


def draft(
    sources: Sequence[Source],
    label: str,
    leave_out: Sequence[str] = (),
    thorough: bool = True,
    strict: bool = False,
) -> Draft:
    """Unless `thorough`, the first rows of each source will do, if they show only numbers.

    If `strict`, labels that are spelt differently are different classes.
    """
    labels, profiles, complete = Profile(label, strict), dict[str, Profile](), True
    ignored, unnamed = {normalise(name) for name in leave_out}, set[int]()
    ignored.add(normalise(label))
    cells, first_header = 0, None
    for source in sources:
        grid = source.open(Expected((Column(label),), sampling=not thorough))
        (labelled,) = header.locate(grid, [Column(label)])
        first_header, places = first_header or grid.header, dict[int, Profile]()
        if thorough or cells < _SAMPLE_CELLS or grid.header != first_header:
            places = _profiles_for(grid, ignored, profiles)
            unnamed |= {i for i in range(max(places, default=0)) if not grid.header[i].strip()}
        else:  # enough is known of these features, but each site may have classes of its own
            complete = False
        for i, parse in enumerate(grid.chunks([*places], [labelled])):
            if i and not thorough:
                complete = False
                break
            chunk = parse()
            mark, coded = numbers.decimal_mark(chunk, [*places], grid.header), chunk.texts[labelled]
            labels.add_words(chunk, coded, [*range(len(coded.cells))])
            for place, profile in places.items():
                profile.add(chunk, place, mark)
            cells += chunk.rows * len(places)
    if not complete and (
        not 2 <= len(labels.words) <= FEW or any(p.word_rows for p in profiles.values())
    ):
        return draft(sources, label, leave_out, strict=strict)
    result = _decide(sources[0].name, labels, [*profiles.values()])
    nameless = tuple((f"column {i + 1}", "it has no name") for i in sorted(unnamed))
    return result._replace(complete=complete, left_out=nameless + result.left_out)


def _profiles_for(grid: Grid, ignored: set[str], known: dict[str, Profile]) -> dict[int, Profile]:
    """Return the profile for each place in the header, adding any new ones to `known`."""
    names = [
        trimmed(name) for name in grid.header if name.strip() and normalise(name) not in ignored
    ]
    places = header.locate(grid, [*map(Column, dict.fromkeys(names))])
    # Columns that differ only in case are apart in one file, and the same across files.
    keys = [*map(normalise, names)] if len({*map(normalise, names)}) == len(names) else names
    columns = zip(places, keys, names, strict=True)
    return {place: known.setdefault(key, Profile(name)) for place, key, name in columns}


def _decide(name: str, labels: Profile, profiles: list[Profile]) -> Draft:
    classes = labels.categories()
    if not 1 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{name}: column {quoted(labels.name)} has "
            + (f"more than {MAX_CLASSES} different values" if classes else "no values"),
            "give --label the column that holds each row's class",
        )
    if len(classes) > max(FEW, labels.word_rows / 2):
        raise InputError(
            f"{name}: column {quoted(labels.name)} has {len(classes)} different values in "
            f"{labels.word_rows} rows, so they do not look like classes",
            "give --label the column that holds each row's class, or write the schema",
        )
    verdicts = [(profile, profile.unfit()) for profile in profiles]
    # Nothing is left out of a table with one column, or of an array, whose columns are all meant.
    bare = [p.name for p in profiles] == default_names(len(profiles)) and labels.name == LABEL
    if (bare or len(profiles) == 1) and not any(profile.word_rows for profile in profiles):
        verdicts = [(profile, "") for profile in profiles]
    kept = [profile for profile, reason in verdicts if not reason]
    if not 1 <= len(kept) <= MAX_FEATURES:
        raise InputError(
            f"{name} has {len(kept):,} columns that could be features",
            f"there must be from 1 to {MAX_FEATURES:,}; check --delimiter, or write the schema",
        )
    features = [Column(p.name, categories=p.categories() if p.word_rows else ()) for p in kept]
    missing = (GAP_MARK,) if any(profile.has_gap_mark for profile in [labels, *kept]) else ()
    schema = Schema(Column(trimmed(labels.name), categories=classes), tuple(features), missing)
    left_out = tuple((profile.name, reason) for profile, reason in verdicts if reason)
    remarks = tuple((p.name, remark) for p in kept if (remark := _remark(p)))
    return Draft(schema, True, left_out, remarks)


def _remark(profile: Profile) -> str:
    if profile.word_rows:
        return ""
    if not profile.number_rows:
        return "empty in this table"
    if 2 < profile.codes <= min(10, profile.number_rows / 4):
        return f"only {profile.codes} values: if they are codes, list them as `categories`"
    return ""
