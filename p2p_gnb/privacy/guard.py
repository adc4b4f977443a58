"""What a run would give away when set beside the earlier ones in this site's ledger.

Two totals that differ by little reveal that little by subtraction. A site first has *doubts*, which
other sites' changes may lay to rest. Those that stand make up one *question*, with a code by which
the site consents to this run and to no other.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.settings import SHARED, Privacy
from p2p_gnb.privacy.differences import Comparison, Pair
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
from p2p_gnb.text import listed

FEW_SITES = 2

_OF_THIS_SITE = (
    "an earlier run was made without this site's rows, or without this key, so subtracting the two "
    "results would reveal the statistics of this site"
)


class Doubt(NamedTuple):
    """`permit` is what would settle it, and `known` says that a repeat of this run was given that.

    `sites` is how many the two runs differ by.
    """

    place: Place
    pair: Pair
    permit: Permit
    sites: int
    known: bool = False


class Question(NamedTuple):
    """What the run would reveal, through these of its `entries`, and the `permits` to do so."""

    code: str
    text: str
    entries: set[int]
    permits: set[Permit]


class Guard:
    """Judges, and then records, this site's part in a run.

    A class needs `least` rows. `rows_digest` stands for this site's table, as it was read.
    """

    def __init__(
        self,
        ledger: Ledger,
        entries: Sequence[Entry],
        privacy: Privacy,
        name: str,
        least: int,
        rows_digest: bytes,
    ) -> None:
        self._ledger, self.privacy, self._name, self.least = ledger, privacy, name, least
        self._rows_digest, self.history = rows_digest, History(ledger, entries)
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
            if permit.kind == ROWS
            and (each.apart(each.all_rows).any() or repeat.splits_as(each.new))
        ]
        passed_over = self.history.as_before(place), self.history.repeated(place)
        for pair in each.near(self.least, *passed_over):
            rows = each.fewest(pair)
            known = any(rows >= least for least in shown)
            yield Doubt(place, pair, Permit(ROWS, place.run, str(rows)), sites, known)

    def question(self, standing: Iterable[Doubt], is_new: bool = False) -> Question | None:
        """Return what this site must be asked, if anything. `is_new` if the others say so of it."""
        doubts = [doubt for doubt in standing if not doubt.known]
        absent, rows = ([d for d in doubts if d.permit.kind == kind] for kind in (ABSENT, ROWS))
        names = listed(sorted({doubt.permit.subject for doubt in absent}))
        of_budget, permits = self._of_budget()
        texts = {
            SITE: _OF_THIS_SITE if is_new else "",
            ABSENT: absent
            and (
                f"{self._earlier_run(absent[0])} had {names}, now absent or under another key, so "
                f"subtracting the two results would reveal the statistics of {names}"
            ),
            ROWS: rows and self._of_changes(rows),
            BUDGET: of_budget,
        }
        if not (said := {kind: text for kind, text in texts.items() if text}):
            return None
        entries = {doubt.place.new for doubt in absent + rows}
        if is_new or of_budget:
            entries = set(range(len(self.history.entries)))
        permits |= {doubt.permit for doubt in absent + rows}
        # The code must outlast a run that is partly held back, so it leaves out the earlier runs.
        first = self.history.entries[0]
        run = [sorted(first.members), first.settings, self._rows_digest.hex()]
        fewest = min((int(doubt.permit.subject) for doubt in rows), default=0)
        code = checksum([list(said), names, fewest, of_budget, run])[:6]
        return Question(
            f"{next(iter(said))}-{code}", "; and ".join(said.values()), entries, permits
        )

    def _earlier_run(self, doubt: Doubt) -> str:
        day = date.fromisoformat(self.history.comparisons[doubt.place].old.time[:10])
        return f"the run of {day.day} {day:%B %Y}"

    def _of_changes(self, doubts: Sequence[Doubt]) -> str:
        """The smallest difference speaks for all."""
        each = self.history.comparisons
        first = min(doubts, key=lambda d: (int(d.permit.subject), not each[d.place].shows_a_change))
        text = (
            f"this site's {each[first.place].describe(first.pair)} of {self._earlier_run(first)}, "
            "so subtracting the two results would reveal the values in that difference"
        )
        if list(each[first.place].new.left_out) != list(each[first.place].old.left_out):
            text += " (min_count leaves other rows out this time)"
        return text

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

    def _of_budget(self) -> tuple[str, set[Permit]]:
        """A budget that an earlier file set holds until the site consents to pass it."""
        budget, epsilon, spent = self._ledger.budget, self.privacy.epsilon, self._ledger.spent
        if budget is None or self.overspending():
            return "", set()
        start = f"an earlier run set a budget of {budget:g}, of which epsilon {spent:g} is spent"
        if epsilon:
            is_over = spent + epsilon > budget * ROUNDING
            return f"{start}, and this run would cost {epsilon:g}" if is_over else "", set()
        permits = {
            Permit(BUDGET, place.run)
            for place, each in self.history.comparisons.items()
            if each.old.epsilon and each.may_overlap
            if all(permit.kind != BUDGET for permit, _ in self.history.permits(place, each.new))
        }
        text = f"{start}, and this run would give totals of the same rows with no noise at all"
        return text if permits else "", permits

    def record(self, going: Sequence[bool], accepted: Question | None, known: set[Permit]) -> None:
        """Call before any value is summed, marking the entries of which some will be.

        `known` are the permits that this site did not have to give now.
        """
        if self.is_resumed:
            return
        shown = [f"{accepted.text} [{accepted.code}]"] if accepted else []
        given = sorted(known | accepted.permits if accepted else known)
        chosen = (entry for entry, goes in zip(self.history.entries, going, strict=True) if goes)
        self._ledger.entries += [e._replace(consented_to=shown, permits=given) for e in chosen]
        self._ledger.save()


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
