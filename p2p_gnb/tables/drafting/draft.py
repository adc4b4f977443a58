"""Drafting a schema from tables.

No draft lists a value that looks personal. One that is to be shared lists none that few rows have.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import MAX_FEATURES, Column, Schema, Takes
from p2p_gnb.tables.drafting import verdict
from p2p_gnb.tables.drafting.accord import discord
from p2p_gnb.tables.drafting.classes import label_of, number_of
from p2p_gnb.tables.drafting.profile import FEW, GAP_MARK, Profile
from p2p_gnb.tables.drafting.signs import MOST_VISITS, Signs
from p2p_gnb.tables.drafting.survey import Survey
from p2p_gnb.tables.drafting.verdict import LEAST_ROWS, Note, Use, Verdict
from p2p_gnb.tables.formats.frames import LABEL, default_names
from p2p_gnb.tables.grid import Source
from p2p_gnb.tables.spellings import code
from p2p_gnb.text import listed, normalise, quoted

_COMPARED_CODES = 4  # numbers with no more values than this must agree between sites


class Draft(NamedTuple):
    """`complete` is whether every row was seen. `remarks` are by the name of a feature."""

    schema: Schema
    complete: bool = True
    notes: tuple[Note, ...] = ()
    remarks: tuple[tuple[str, Note], ...] = ()

    def comments(self) -> tuple[list[str], dict[str, str]]:
        """The notes and the remarks, as others may see them."""
        remarks = {name: note.text for name, note in self.remarks}
        return [note.text for note in self.notes if note.text], remarks

    def told(self) -> list[Note]:
        """For the screen: the notes, and the remarks that are warnings."""
        warnings = ((name, note) for name, note in self.remarks if note.warning)
        return [*self.notes, *(n._replace(text=f"in {quoted(c)}, {n.text}") for c, n in warnings)]


def draft(
    sites: Sequence[Sequence[Source]],
    label: str | None,
    use: Use,
    ignore: Sequence[str] = (),
    thorough: bool = True,
    person: str | None = None,
    takes: Takes = Takes.CLASSES,
) -> Draft:
    """Unless `thorough`, the first rows of each source will do, if they show only numbers.

    `person` names the id, and `takes` says what the label may be.
    """
    if label and normalise(label) in map(normalise, ignore):
        raise InputError(f"the label {quoted(label)} cannot be left out", "choose another column")
    if label and person and code(label) == code(person):
        raise InputError(f"the label {quoted(label)} cannot be the id", "choose another column")
    table, number = sites[0][0].name, None

    def surveyed(classes: str | None) -> Survey:
        survey = Survey(classes, person, ignore, thorough, strict=use == Use.PYTHON)
        for sources in sites:
            for source in sources:
                survey.add(source, sources[0].name)
        survey.finish()
        return survey

    if label and Takes.NUMBER in takes:  # it is then first read as any other column is
        profile = (survey := surveyed(None)).take_out(label)
        number = number_of(table, profile, takes) if profile else None
    if not number:
        survey = surveyed(label)
    if not (survey.complete or _is_plain(survey)):
        return draft(sites, label, use, ignore, person=person, takes=takes)
    outcome, notes = number or (
        label_of(table, survey.labels, use) if survey.labels else (None, [])
    )
    return _decide(table, survey, use, outcome, notes)


def _is_plain(survey: Survey) -> bool:
    """Whether a sample shows only measurements, and the same few classes at each site."""
    labels = survey.labels
    if labels and (not 2 <= len(labels.words) <= FEW or discord(labels, is_label=True)):
        return False
    return not any(p.word_rows or Signs(p).codes() for p in survey.profiles.values())


def _decide(
    table: str, survey: Survey, use: Use, outcome: Column | None, notes: list[Note]
) -> Draft:
    kept, remarks, reasons = dict[Profile, Column](), list[tuple[str, Note]](), survey.unusable
    for profile, found in _verdicts(survey, use, outcome).items():
        if found.column:
            kept[profile] = found.column
            remarks += [(profile.name, found.note)] if found.note else []
        elif found.note:
            reasons[profile.name] = found.note
    left_out = [n._replace(text=f"left out {quoted(c)}: {n.text}") for c, n in reasons.items()]
    _refuse_if_unfit(table, len(kept), left_out)
    listing = ({survey.labels: outcome} if survey.labels and outcome else {}) | kept
    marked = any(profile.has_gap_mark for profile in (*listing, *survey.taken_out))
    missing = (GAP_MARK,) if marked else ()
    notes += left_out + [Note(f"took {quoted(mark)} for a missing value") for mark in missing]
    if added := listed([*map(quoted, sorted(survey.added))]):  # perhaps by a slip in a name
        notes.append(Note("", f"--convert adds {added}, which the table lacks", warning=True))
    for profile, column in listing.items():
        if column.missing:
            words = listed([*map(quoted, column.missing)])
            notes.append(Note(f"in {quoted(column.name)}, took {words} for a gap", warning=True))
        if use != Use.PYTHON and (
            column.categories or 0 < profile.numbers.codes <= _COMPARED_CODES
        ):
            notes += filter(None, [discord(profile, is_label=column is outcome)])
    schema = Schema(outcome, (*kept.values(),), missing, id=survey.person)
    return Draft(schema, survey.complete, (*notes,), (*remarks,))


def _verdicts(survey: Survey, use: Use, outcome: Column | None) -> dict[Profile, Verdict]:
    profiles, label = [*survey.profiles.values()], outcome and outcome.name
    # No number is left out of a table with one column, or of an array, whose columns are all meant.
    bare = [p.name for p in profiles] == default_names(len(profiles)) and label == LABEL
    if (bare or len(profiles) == 1) and not any(p.word_rows or p.nominal for p in profiles):
        found = {p: verdict.as_numbers(p) or Verdict(None) for p in profiles}
    else:
        found = {p: verdict.on(p, use) for p in profiles}
    # Where a person has several rows, it takes more than two people's to make a value common.
    visits = min((v.visits for v in found.values() if v.visits > 1), default=1)
    visits = survey.people.rows_each if survey.person else visits
    if 1 < visits <= MOST_VISITS:
        listing = [p for p, each in found.items() if each.column and each.column.categories]
        found |= {p: verdict.on(p, use, int((LEAST_ROWS - 1) * visits) + 1) for p in listing}
    # A name that is listed also matches its twin in another case, unless that is listed too.
    twins = Counter(code(p.name) for p, each in found.items() if not each.column)
    for profile, (column, note, fault, _) in found.items():
        if fault and note and use == Use.PYTHON:
            problem = f"column {quoted(profile.name)}: {note.shown}"
            raise InputError(problem, "correct the column, drop it, or give a config with a schema")
        if column and twins[code(profile.name)]:
            found[profile] = Verdict(None, Note("another column has nearly its name; rename one"))
    return found


def _refuse_if_unfit(table: str, features: int, left_out: list[Note]) -> None:
    if features > MAX_FEATURES:
        hint = f"the limit is {MAX_FEATURES:,}: use --ignore, or write the schema"
        raise InputError(f"{table} has {features:,} columns that could be features", hint)
    if not features:
        worst = sorted(left_out, key=lambda note: not note.warning)[:3]
        problem = [f"{table} has no column that could be a feature", *(n.shown for n in worst)]
        hint = "correct it, or write the schema" if worst else "check --delimiter and --ignore"
        raise InputError("; ".join(problem), hint)
