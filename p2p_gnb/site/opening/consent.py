"""The opening of a run: what it would reveal beside earlier ones, and whether those exposed agree.

Each site knows only its own ledger. So the members tell a newcomer that its totals would show, add
up any difference in rows over all sites, and go on only if nobody declines.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb import events
from p2p_gnb.errors import PrivacyError
from p2p_gnb.events import Topic
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Federation
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.privacy import fingerprint
from p2p_gnb.privacy.differences import FEW_ROWS, FIGURES, Pair
from p2p_gnb.privacy.guard import FEW_SITES, Doubt, Guard, Objection
from p2p_gnb.privacy.history import Place
from p2p_gnb.privacy.ledger import ROWS, SITE, Entry, Permit, RowSet, checksum
from p2p_gnb.privacy.thin import Limit, is_thin
from p2p_gnb.site.members import Members
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.stats.tally import Tally, counts
from p2p_gnb.text import listed

MAX_DOUBTS = 10_000  # that a site puts to the others; it objects to any more as they stand

_RUN_DIGITS = 11  # of a run's id: as many as fit in a count
_DOUBT_SIZE = 7


class Consent(NamedTuple):
    """What a site has accepted beforehand."""

    codes: tuple[str, ...] = ()
    to_all: bool = False

    def covers(self, objection: Objection) -> bool:
        return self.to_all or objection.code in self.codes

    def unused(self, objections: Sequence[Objection]) -> list[str]:
        return [code for code in self.codes if all(code != each.code for each in objections)]


def how_to_allow(objections: Sequence[Objection]) -> str:
    options = " ".join(f"--allow {objection.code}" for objection in objections)
    hint = f"if this site accepts that, run again with {options} (--allow-difference accepts all)"
    if any(objection.code.startswith(ROWS) for objection in objections):
        hint += "; or keep the earlier rows, `schema` and `evaluation` until more rows have changed"
    return hint


def entries(
    federation: Federation,
    identity: Identity,
    own: SiteData,
    members: Mapping[str, bytes],
    run: bytes,
) -> list[Entry]:
    """Return this run as the ledger would hold it: an entry for each of the study's schemas."""
    study, key = own.study, identity.subkey("ledger")
    privacy, bare = study.privacy, Entry.without_rows(federation, members, run)
    places = {column.name: place for place, column in enumerate(study.schema.columns)}

    def tags(schema: Schema) -> dict[str, str]:
        """The columns that formulas read have none, but are listed, to be found in common."""
        sums = own.column_sums[study.outcomes.index(schema.label)]
        found = {c.name: "" for feature in schema.columns for c in (feature, *feature.read)}
        # A private run gives its rows secret positions, so its slots say nothing.
        used = [] if privacy.epsilon else [f.name for f in schema.columns if f.name in places]
        return found | fingerprint.tags(used, sums[[places[name] for name in used]], key)

    def entry(schema: Schema) -> Entry:
        columns = sorted((_definition(f), f.category_names) for f in schema.columns)
        names = [name for name, analysis in study.analyses.items() if analysis.schema == schema]
        return bare._replace(
            epsilon=privacy.epsilon,
            delta=privacy.delta if privacy.epsilon else None,
            columns=checksum([columns, schema.class_names]),
            sets={name: RowSet.of(rows, key) for name, rows in own.row_sets[schema].items()},
            outcome=schema.label.name if schema.label else "",
            classes=schema.class_names,
            features=tags(schema),
            sums=sorted({release.name for name in names for release in study.releases(name)}),
        )

    return [*map(entry, study.schemas)]


def _definition(column: Column) -> str:
    """Under another formula every row would seem to be edited, which would hide a few that left."""
    if not column.formula:
        return column.name
    inner = (_definition(each) for each in column.formula.inputs if each.formula)
    return "; ".join([f"{column.name} = {column.formula.text}", *inner])


class Opening(NamedTuple):
    """What this site `accepted`, the `permits` that it had already, and whether anyone `tests`."""

    accepted: list[Objection]
    permits: set[Permit]
    tests: bool


def obtain(guard: Guard, consent: Consent, members: Members, tests: bool) -> Opening:
    """Raise PrivacyError if any member declines.

    `tests` says whether this one has rows to test on: by how it was started, not by its rows.
    """
    # A newcomer must hear even of what it has accepted, since its own rows may have changed.
    doubts = [doubt for doubt in guard.doubts if not doubt.known or doubt.permit.kind == SITE]
    asked, overspending = doubts[:MAX_DOUBTS], guard.overspending()
    objecting = bool(overspending or guard.objections([]))
    own = counts(doubts=_at(members, len(asked)), objecting=[objecting], testing=[tests])
    called = members.count("the roll call", own)
    standing, objections = list[Doubt](), list[Objection]()
    if any(sizes := called["doubts"].tolist()):
        standing = [*_standing(guard, asked, sizes, members), *doubts[MAX_DOUBTS:]]
        objections = guard.of_this_site(*_tell_newcomers(standing, members))
    objections += guard.objections(standing)
    if not guard.is_resumed and (unused := consent.unused(objections)):
        events.warn(Topic.NODE, f"no objection has the code {listed(unused)}")
    if any(sizes) or called["objecting"].any():
        refusal = overspending or _refusal(objections, consent)
        _hear_verdicts(members, None if guard.is_resumed else refusal)
    for objection in [] if guard.is_resumed else objections:
        events.warn(Topic.NODE, f"by your consent: {objection}", f"consented to {objection.code}")
    permits = {doubt.permit for doubt in guard.doubts if doubt.known}
    permits |= {doubt.permit for doubt in standing if doubt.permit.kind == SITE}
    return Opening(objections, permits, bool(called["testing"].any()))


def _at(members: Members, value: int) -> list[int]:
    return [value * (position == members.position) for position in range(members.size)]


def _standing(
    guard: Guard, doubts: Sequence[Doubt], sizes: list[int], members: Members
) -> list[Doubt]:
    """Return those of this site's doubts that the other sites' changes do not lay to rest."""
    mine = [(int(d.place.run[:_RUN_DIGITS], 16), *d.place[1:], *d.pair) for d in doubts]
    slots, first = np.zeros((sum(sizes), _DOUBT_SIZE), np.int64), sum(sizes[: members.position])
    slots[first : first + len(mine)] = np.reshape(mine, (-1, _DOUBT_SIZE))
    everyones = members.count("the doubts", counts(doubts=slots))["doubts"].tolist()
    questions = {each: i for i, each in enumerate(dict.fromkeys(map(tuple, everyones)))}

    limit, own = Limit.of(guard.privacy), _answers(guard, [*questions])
    total = members.count("the changed rows", own)
    # Few in a class count by themselves where the rows are much the same, and only classes differ.
    few = is_thin(total["rows"], FEW_ROWS) & (total["whole"] < FEW_ROWS)
    if limit:
        marks = counts(thin=limit.marks(own["rows"], total["rows"]))
        few |= members.count("the thin changes", marks)["thin"] > 0
    return [
        doubt
        for doubt, i in zip(doubts, map(questions.__getitem__, mine), strict=True)
        if (
            few[i].any()
            if doubt.permit.kind == ROWS
            else doubt.sites + total["sites"][i] <= FEW_SITES
        )
    ]


def _answers(guard: Guard, questions: Sequence[tuple[int, ...]]) -> Tally:
    """The rows between each pair, and between its whole sets; and whether this site changed much.

    One that was not in that run hides nobody. Nor does any in a private run, which sends nothing
    exact.
    """
    runs = {int(run[:_RUN_DIGITS], 16): run for run in guard.history.earlier}
    rows, sites = np.zeros((2, len(questions), FIGURES), np.int64), [False] * len(questions)
    for i, (run, new, old, *places) in enumerate([] if guard.privacy.epsilon else questions):
        if found := guard.history.comparisons.get(Place(runs.get(run, ""), new, old)):
            pair, sites[i] = Pair(*places), found.has_changed_much
            rows[:, i] = found.apart(pair), found.apart(pair.whole)
    rows = np.minimum(rows, max(FEW_ROWS, guard.privacy.min_count or 0))  # more changes nothing
    return counts(rows=rows[0], whole=rows[1], sites=sites)


def _tell_newcomers(standing: Sequence[Doubt], members: Members) -> tuple[int, bool]:
    """Return a token for the runs beside which this site would show, and whether all knew that."""
    of_sites = [doubt for doubt in standing if doubt.permit.kind == SITE]
    about = [[d for d in of_sites if d.permit.subject == name] for name in members.names]
    runs = [sorted({doubt.place.run for doubt in some}) for some in about]
    own = counts(
        tokens=[1 + int(checksum(some)[:8], 16) if some else 0 for some in runs],
        news=[not all(doubt.known for doubt in some) for some in about],
    )
    told = members.count("the newcomers", own)
    return int(told["tokens"][members.position]), not told["news"][members.position]


def _refusal(objections: Sequence[Objection], consent: Consent) -> PrivacyError | None:
    if not (remaining := [each for each in objections if not consent.covers(each)]):
        return None
    return PrivacyError(
        "; also, ".join(map(str, remaining)),
        how_to_allow(objections),
        "set beside an earlier run, it would reveal more than that site has agreed to",
    )


def _hear_verdicts(members: Members, refusal: PrivacyError | None) -> None:
    try:
        declining = members.count("the verdicts", counts(no=_at(members, bool(refusal))))["no"]
    except PrivacyError:  # another has declined and left already
        if not refusal:
            raise
    if refusal:
        raise refusal
    if who := listed([name for name, no in zip(members.names, declining, strict=True) if no]):
        hint = f"ask {who}, whose screen says what would be revealed and what to do"
        raise PrivacyError(f"{who} declined this run", hint).as_secondhand()
