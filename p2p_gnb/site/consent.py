"""The opening of a run: what it would reveal beside earlier ones, and whether those exposed agree.

Each site knows only its own ledger. So the members tell a newcomer that its totals would show, add
up any difference in rows over all sites, and go on only if nobody declines.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb import events
from p2p_gnb.errors import PrivacyError
from p2p_gnb.events import Topic
from p2p_gnb.federation.keys import Identity, format_key
from p2p_gnb.federation.peers import Federation
from p2p_gnb.federation.schema import Schema
from p2p_gnb.privacy import fingerprint
from p2p_gnb.privacy.differences import FEW_ROWS, Pair
from p2p_gnb.privacy.guard import Doubt, Guard, Objection
from p2p_gnb.privacy.ledger import Entry, RowSet, checksum
from p2p_gnb.privacy.thin import Limit, is_thin
from p2p_gnb.site.data import SiteData
from p2p_gnb.site.members import Members
from p2p_gnb.stats.tally import counts
from p2p_gnb.text import listed

MAX_DOUBTS = 2_000  # that a site puts to the others; it objects to any more as they stand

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
    return f"if this site accepts that, run again with {options} (--allow-difference accepts all)"


def entries(
    federation: Federation,
    identity: Identity,
    own: SiteData,
    members: Mapping[str, bytes],
    run: bytes,
) -> list[Entry]:
    """Return this run as the ledger would hold it: an entry for each of the study's schemas."""
    study, key = own.study, identity.subkey("ledger")
    privacy, now = study.privacy, time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    sums = dict(zip(study.schema.columns, own.column_sums, strict=True))
    # A private run gives its rows secret positions, so its slots say nothing.
    tags = {c: "" if privacy.epsilon else fingerprint.tags(c.name, sums[c], key) for c in sums}

    def entry(schema: Schema) -> Entry:
        columns = sorted((f.name, [c.name for c in f.categories]) for f in schema.columns)
        names = [name for name, analysis in study.analyses.items() if analysis.schema == schema]
        return Entry(
            run=run.hex(),
            time=now,
            federation=federation.name,
            members={format_key(public): name for name, public in members.items()},
            settings=federation.settings,
            epsilon=privacy.epsilon,
            delta=privacy.delta if privacy.epsilon else None,
            consented_to=[],
            columns=checksum([columns, schema.class_names]),
            sets={name: RowSet.of(rows, key) for name, rows in own.row_sets[schema].items()},
            outcome=schema.label.name if schema.label else "",
            classes=schema.class_names,
            features={feature.name: tags[feature] for feature in schema.features},
            sums=sorted({release.name for name in names for release in study.releases(name)}),
            settled=[],
        )

    return [*map(entry, study.schemas)]


def obtain(
    guard: Guard, consent: Consent, members: Members, limit: Limit | None, tests: bool
) -> bool:
    """Raise PrivacyError if any member declines. Returns whether any has rows to test on.

    `tests` says whether this one has: by how it was started, and not by what its rows are.
    """
    newcomers, doubts = guard.newcomers(), guard.doubts()
    objections, overspending = [*guard.of_absent(), *guard.of_budget()], guard.overspending()
    own = counts(
        exposed=[_token(newcomers[name]) if name in newcomers else 0 for name in members.names],
        doubts=_at(members, min(len(doubts), MAX_DOUBTS)),
        objecting=[bool(objections or overspending)],
        testing=[tests],
    )
    called = members.count("the roll call", own)
    if token := int(called["exposed"][members.position]):
        objections.append(guard.of_this_site(token))
    if called["doubts"].any():
        exposed = _exposed(guard, doubts[:MAX_DOUBTS], called["doubts"].tolist(), members, limit)
        objections += guard.of_rows([*exposed, *doubts[MAX_DOUBTS:]])
    refusal = None if guard.is_resumed else overspending or _refusal(objections, consent)
    if any(called[part].any() for part in ("exposed", "doubts", "objecting")):
        _hear_verdicts(members, refusal)
    for objection in [] if guard.is_resumed else objections:
        events.warn(Topic.NODE, f"by your consent: {objection}", f"consented to {objection.code}")
    if not guard.is_resumed and (unused := consent.unused(objections)):
        events.warn(Topic.NODE, f"no objection has the code {listed(unused)}")
    guard.settle(objections)
    return bool(called["testing"].any())


def _token(runs: Sequence[str]) -> int:
    return 1 + int(checksum(sorted({*runs}))[:8], 16)


def _at(members: Members, value: int) -> list[int]:
    return [value * (position == members.position) for position in range(members.size)]


def _exposed(
    guard: Guard, doubts: Sequence[Doubt], sizes: list[int], members: Members, limit: Limit | None
) -> list[Doubt]:
    """Return those of this site's doubts that the other sites' rows do not lay to rest."""
    mine = [(int(d.run[:_RUN_DIGITS], 16), d.new, d.old, *d.pair) for d in doubts]
    slots, first = np.zeros((sum(sizes), _DOUBT_SIZE), np.int64), sum(sizes[: members.position])
    slots[first : first + len(mine)] = np.reshape(mine, (-1, _DOUBT_SIZE))
    everyones = members.count("the doubts", counts(doubts=slots))["doubts"].tolist()
    asked = {question: i for i, question in enumerate(dict.fromkeys(map(tuple, everyones)))}

    most = max(FEW_ROWS, limit.least if limit else 0)  # beyond which a number changes nothing
    own = np.minimum([_answer(guard, *question) for question in asked], most)
    total = members.count("the changed rows", counts(rows=own))["rows"]
    apart, in_whole_sets = total.T
    # A class's few rows count by themselves where the rows are the same and only classes differ.
    few = is_thin(apart, FEW_ROWS) & ((in_whole_sets == 0) | (in_whole_sets == apart))
    if limit:
        marks = counts(thin=limit.marks(own[:, 0], apart))
        few |= members.count("the thin changes", marks)["thin"] > 0
    return [doubt for doubt, question in zip(doubts, mine, strict=True) if few[asked[question]]]


def _answer(guard: Guard, run: int, new: int, old: int, *pair: int) -> tuple[int, int]:
    """A site that was not in that run, or has lost its ledger, hides nobody."""
    found = guard.comparison(guard.run_starting(f"{run:0{_RUN_DIGITS}x}"), new, old)
    return (found.apart(Pair(*pair)), found.apart(Pair(*pair).whole)) if found else (0, 0)


def _refusal(objections: Sequence[Objection], consent: Consent) -> PrivacyError | None:
    if all(map(consent.covers, objections)):
        return None
    return PrivacyError(
        "; also, ".join(map(str, objections)),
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
