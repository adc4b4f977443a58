"""What a run would give away when set beside the earlier ones in this site's ledger.

Two totals that differ by little reveal that little by subtraction. A site first has *doubts*, which
other sites' changes may lay to rest. Those that stand are *objections*, each with a code by which
the site consents to it and to nothing else.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.settings import SHARED, Privacy
from p2p_gnb.privacy.differences import Comparison, Pair
from p2p_gnb.privacy.fingerprint import ALL
from p2p_gnb.privacy.history import History, Place
from p2p_gnb.privacy.ledger import (
    ABSENT,
    BUDGET,
    ROUNDING,
    ROWS,
    SITE,
    Entry,
    Ledger,
    Permit,
    checksum,
)
from p2p_gnb.text import counted

FEW_SITES = 2


class Doubt(NamedTuple):
    """`permit` is what would settle it, and `known` says that a repeat of this run was given that.

    `sites` is how many the two runs differ by.
    """

    place: Place
    pair: Pair
    permit: Permit
    sites: int
    known: bool = False


class Objection(NamedTuple):
    code: str
    text: str
    permits: tuple[Permit, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} [{self.code}]"


class Guard:
    """Judges, and then records, this site's part in a run."""

    def __init__(
        self, ledger: Ledger, entries: Sequence[Entry], privacy: Privacy, name: str
    ) -> None:
        self._ledger, self.privacy, self._name = ledger, privacy, name
        self.history = History(ledger, entries)
        self.is_resumed = entries[0].run in ledger.runs

    @cached_property
    def doubts(self) -> list[Doubt]:
        """Noise hides a row from any subtraction, and so do many sites that only one run has."""
        found: list[Doubt] = []
        for place, each in self.history.comparisons.items():
            noisy = [entry for entry in (each.new, each.old) if entry.epsilon]
            if (apart := _apart(each.new.members, each.old.members)) is not None:
                found += [] if noisy[1:] else self._of_sites(place, each, *apart)
                found += [] if noisy else self._of_rows(place, each, sum(map(len, apart)))
        return found

    def _of_sites(
        self, place: Place, each: Comparison, joined: list[str], absent: list[str]
    ) -> Iterator[Doubt]:
        sites, given = len(joined + absent), {g for g, _ in self.history.permits(place, each.old)}
        joined = joined + [self._name] * each.is_empty_in_one  # which only this site can know
        for name in [] if self.privacy.shares_site_totals else joined:
            permit = Permit(SITE, place.run, name)
            yield Doubt(place, each.all_rows, permit, sites, permit in given)
        for name in [] if each.old.privacy.get("site_totals") == SHARED else absent:
            permit = Permit(ABSENT, place.run, name)
            known = permit in given or permit._replace(kind=SITE) in given
            yield Doubt(place, each.all_rows, permit, sites, known)

    def _of_rows(self, place: Place, each: Comparison, sites: int) -> Iterator[Doubt]:
        """A permit covers no fewer rows than were shown; and another split, only of that change."""
        shown = [
            int(permit.subject)
            for permit, repeat in self.history.permits(place, each.old)
            if permit.kind == ROWS and (each.shows_a_change or repeat.splits_as(each.new))
        ]
        for pair in each.near(self.privacy.min_count or 0, self.history.as_before(place)):
            rows = each.fewest(pair)
            known = any(rows >= least for least in shown)
            yield Doubt(place, pair, Permit(ROWS, place.run, str(rows)), sites, known)

    def objections(self, standing: Iterable[Doubt]) -> list[Objection]:
        """This site's own: one for each subject, however many earlier runs and sets show it."""
        subjects: dict[str, list[Doubt]] = {}
        for doubt in (each for each in standing if not each.known and each.permit.kind != SITE):
            kind, run, name = doubt.permit
            subject = name if kind == ABSENT else [*map(_state, self.history.earlier[run])]
            subjects.setdefault(self._code(kind, subject), []).append(doubt)
        found = [
            Objection(c, self._text(d), (*{e.permit for e in d},)) for c, d in subjects.items()
        ]
        return [*found, *self._of_budget()]

    def _text(self, doubts: Sequence[Doubt]) -> str:
        comparisons, first = self.history.comparisons, doubts[0]
        what = f"the statistics of {(name := first.permit.subject)}, which only that run has"
        if name in self.history.entries[0].members.values():
            what = f"the statistics of {name}, whose key has changed, if its rows have too"
        if first.permit.kind == ROWS:
            doubts = [doubt for doubt in doubts if doubt.place.run == first.place.run]
            first = min(
                doubts,
                key=lambda d: (int(d.permit.subject), not comparisons[d.place].shows_a_change),
            )
            what = comparisons[first.place].describe(first.pair)
            what += f", and {counted(len(doubts) - 1, 'like difference')}" if doubts[1:] else ""
        day = comparisons[first.place].old.time[:10]
        return f"set beside run {first.place.run[:8]} of {day}, this run would reveal {what}"

    def of_this_site(self, token: int, known: bool) -> list[Objection]:
        """What a newcomer is asked. `token` stands for the runs that the others have in mind, and
        `known` says that it has accepted those before, though perhaps with other rows."""
        if not token or (known and all(self.history.repeats)):
            return []
        text = (
            "a run was made without this site's rows, or without this key, so setting the two "
            "runs side by side would reveal the statistics of this site"
        )
        return [Objection(self._code(SITE, token), text)]

    def _code(self, kind: str, subject: object) -> str:
        return f"{kind}-{checksum([subject, self._identity])[:6]}"

    @cached_property
    def _identity(self) -> str:
        return checksum([[_state(e), e.sums, e.epsilon] for e in self.history.entries])

    def overspending(self) -> PrivacyError | None:
        """No consent helps against the budget in this run's own file."""
        epsilon, budget, spent = self.privacy.epsilon, self.privacy.budget, self._ledger.spent
        if not (epsilon and budget and spent + epsilon > budget * ROUNDING):
            return None
        return PrivacyError(
            f"this site has spent epsilon {spent:g} of its budget of {budget:g}, "
            f"and this run would cost {epsilon:g}",
            "lower privacy.epsilon, or " * (spent < budget / ROUNDING)
            + "have all sites agree on a larger privacy.budget",
            "its privacy budget does not cover the run",
        )

    def _of_budget(self) -> list[Objection]:
        """A budget that an earlier file set holds until the site consents to pass it."""
        budget, epsilon, spent = self._ledger.budget, self.privacy.epsilon, self._ledger.spent
        if budget is None or self.overspending():
            return []
        code = self._code(BUDGET, spent)
        start = f"an earlier run set a budget of {budget:g}, of which epsilon {spent:g} is spent"
        if epsilon:
            over = spent + epsilon > budget * ROUNDING
            return [Objection(code, f"{start}, and this run would cost {epsilon:g}")] * over
        permits = {
            Permit(BUDGET, place.run)
            for place, each in self.history.comparisons.items()
            if each.old.epsilon and each.may_overlap
            if all(permit.kind != BUDGET for permit, _ in self.history.permits(place, each.new))
        }
        text = f"{start}, and this run would give totals of the same rows with no noise at all"
        return [Objection(code, text, (*permits,))] * bool(permits)

    def record(
        self, going: Sequence[bool], accepted: Sequence[Objection], permits: set[Permit]
    ) -> None:
        """Call before any value is summed, marking the entries of which some will be.

        `permits` are those that this site did not have to give now.
        """
        if self.is_resumed:
            return
        shown, given = [*map(str, accepted)], sorted(permits.union(*(o.permits for o in accepted)))
        chosen = (entry for entry, goes in zip(self.history.entries, going, strict=True) if goes)
        self._ledger.entries += [e._replace(consented_to=shown, permits=given) for e in chosen]
        self._ledger.save()


def _state(entry: Entry) -> object:
    """Whose rows an entry has, which ones, and how they are divided."""
    rows = entry.sets[ALL]
    return sorted(entry.members), entry.columns, rows.digests, entry.split


def _apart(new: Mapping[str, str], old: Mapping[str, str]) -> tuple[list[str], list[str]] | None:
    """Return the names that only the new run has, and only the old; None if those are many.

    A name under another key may be the same site, or another: whichever gives few.
    """
    joined, absent = ([a[key] for key in a if key not in b] for a, b in ((new, old), (old, new)))
    if len(joined + absent) > FEW_SITES:
        both = {*joined} & {*absent}
        joined, absent = (
            [name for name in names if name not in both] for names in (joined, absent)
        )
    return (joined, absent) if len(joined + absent) <= FEW_SITES else None
