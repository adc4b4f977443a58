"""Drafting a schema from tables.

No draft lists a value that looks personal. One that is to be shared lists none that few rows have.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import MAX_CLASSES, MAX_FEATURES, Column, Schema
from p2p_gnb.tables.drafting import verdict
from p2p_gnb.tables.drafting.accord import discord
from p2p_gnb.tables.drafting.profile import FEW, GAP_MARK, Profile, categories
from p2p_gnb.tables.drafting.signs import MOST_VISITS, Signs
from p2p_gnb.tables.drafting.survey import Survey
from p2p_gnb.tables.drafting.verdict import LEAST_ROWS, Note, Use, Verdict
from p2p_gnb.tables.formats.frames import LABEL, default_names
from p2p_gnb.tables.grid import Source
from p2p_gnb.tables.spellings import code
from p2p_gnb.text import listed, normalise, quoted, trimmed

_LABEL_HINT = "give --label the column that holds each row's class"
_STAND_INS = "another class", "one more class"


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
    label: str,
    use: Use,
    ignore: Sequence[str] = (),
    thorough: bool = True,
) -> Draft:
    """Unless `thorough`, the first rows of each source will do, if they show only numbers."""
    if normalise(label) in map(normalise, ignore):
        raise InputError(
            f"{quoted(label)} is the label, so it cannot be left out", "choose another column"
        )
    survey = Survey(label, ignore, thorough, strict=use == Use.PYTHON)
    for sources in sites:
        for source in sources:
            survey.add(source, sources[0].name)
    survey.finish()
    profiles, labels = [*survey.profiles.values()], survey.labels
    doubt = discord(labels, is_label=True)
    if not survey.complete and (
        doubt
        or not 2 <= len(labels.words) <= FEW
        or any(p.word_rows or Signs(p).codes() for p in profiles)
    ):
        return draft(sites, label, use, ignore)
    name, verdicts = sites[0][0].name, _verdicts(profiles, labels, use)
    outcome, notes = _label(name, labels, use)
    reasons = survey.unusable | {
        p.name: v.note for p, v in verdicts.items() if v.note and not v.column
    }
    left_out = [
        n._replace(text=f"left out {quoted(column)}: {n.text}") for column, n in reasons.items()
    ]
    kept = {profile: found.column for profile, found in verdicts.items() if found.column}
    _refuse_if_unfit(name, len(kept), left_out)
    missing = (GAP_MARK,) if any(profile.has_gap_mark for profile in [labels, *kept]) else ()
    notes += left_out + [Note(f"took {quoted(mark)} for a missing value") for mark in missing]
    notes += filter(
        None,
        [
            doubt,
            *(
                discord(p, False)
                for p, c in kept.items()
                if c.categories or 0 < p.numbers.codes <= 4
            ),
        ],
    )
    remarks = tuple((p.name, note) for p in kept if (note := verdicts[p].note))
    return Draft(Schema(outcome, (*kept.values(),), missing), survey.complete, (*notes,), remarks)


def _verdicts(profiles: list[Profile], labels: Profile, use: Use) -> dict[Profile, Verdict]:
    # No number is left out of a table with one column, or of an array, whose columns are all meant.
    bare = [p.name for p in profiles] == default_names(len(profiles)) and labels.name == LABEL
    if (bare or len(profiles) == 1) and not any(p.word_rows or p.nominal for p in profiles):
        found = {p: verdict.as_numbers(p) or Verdict(None) for p in profiles}
    else:
        found = {p: verdict.on(p, use) for p in profiles}
    # Where a person has several rows, it takes more than two people's to make a value common.
    visits = min((v.visits for v in found.values() if v.visits > 1), default=1)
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


def _label(name: str, labels: Profile, use: Use) -> tuple[Column, list[Note]]:
    counts, where, notes = labels.values(), f"{name}: column {quoted(labels.name)}", list[Note]()
    if not 1 <= len(counts) <= MAX_CLASSES:
        problem = f"more than {MAX_CLASSES} different values" if counts else "no values"
        raise InputError(f"{where} has {problem}", _LABEL_HINT)
    if len(counts) > max(FEW, labels.rows / 2):
        problem = f"has {len(counts)} different values in {labels.rows} rows"
        raise InputError(
            f"{where} {problem}, so they do not look like classes",
            f"{_LABEL_HINT}, or write the schema",
        )
    if verdict.are_too_long(counts):
        raise InputError(f"{where} holds long texts, which do not look like classes", _LABEL_HINT)
    classes = [*counts]
    if use == Use.SHARING:
        if Signs(labels).surely_personal() or Signs(labels).dates():
            raise InputError(
                f"{where} looks like personal details or dates",
                f"{_LABEL_HINT}, or write the schema",
            )
        classes, notes = _classes_to_share(counts)
    elif len(classes) < 2:
        raise InputError(f"{where} has one class only", _LABEL_HINT)
    return Column(trimmed(labels.name), categories=categories(classes)), notes


def _classes_to_share(counts: dict[str, int]) -> tuple[list[str], list[Note]]:
    common = [name for name, rows in counts.items() if rows >= LEAST_ROWS]
    rare = listed([quoted(name) for name in counts if name not in common])
    if len(counts) == 2 and rare:  # any study of this label knows its two classes
        return [*counts], [
            Note("", f"{rare}: listed, though fewer than {LEAST_ROWS} rows have it", True)
        ]
    text = (
        f"classes that fewer than {LEAST_ROWS} rows have are not listed: add them, "
        "or empty those cells, or this table will be refused"
    )
    notes = [Note(text, rare, warning=True)] if rare else []
    if len(common) < 2:
        lack = "has one class only" if len(counts) == 1 else "has too few common classes"
        text = f"this table {lack}: put the others in place of {quoted(_STAND_INS[0])}"
        return [*dict.fromkeys([*common, *_STAND_INS])][:2], [*notes, Note(text, warning=True)]
    return common, notes


def _refuse_if_unfit(name: str, features: int, left_out: list[Note]) -> None:
    if features > MAX_FEATURES:
        problem = f"{name} has {features:,} columns that could be features"
        raise InputError(
            problem, f"the limit is {MAX_FEATURES:,}: use --ignore, or write the schema"
        )
    if not features:
        reasons = "".join(
            f"; {note.shown}" for note in sorted(left_out, key=lambda n: not n.warning)[:3]
        )
        hint = (
            "correct the table, or write the schema"
            if left_out
            else "check --delimiter and --ignore"
        )
        raise InputError(f"{name} has no column that could be a feature{reasons}", hint)
