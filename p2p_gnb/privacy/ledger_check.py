"""What a run would give away when it is compared with the earlier runs in this site's ledger.

Two totals that differ by a few rows, or by one site, reveal those by subtraction. Each such
difference is a possible `Disclosure`, which other sites' changes may still hide. Those that remain
make up one `Question`, with a code by which the site consents to this run and to no other.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import NamedTuple

from p2p_gnb.config.settings import SHARED, Privacy
from p2p_gnb.errors import PrivacyError
from p2p_gnb.privacy.differences import RowComparison, SetPair, SummedRows
from p2p_gnb.privacy.ledger import (
    ABSENT,
    ALL,
    BUDGET,
    ROUNDING,
    ROWS,
    SITE,
    Ledger,
    LedgerEntry,
    Permit,
    checksum,
)
from p2p_gnb.util.text import listed

FEW_SITES = 2  # if two runs differ by more sites than this, no one site's totals show


class EntryPair(NamedTuple):
    """The indices of two ledger entries to compare: one of this run, one of an earlier `run`."""

    run: str
    new: int
    old: int


class Disclosure(NamedTuple):
    """Something that subtracting two runs' totals may reveal, unless other sites hide it."""

    entries: EntryPair
    sets: SetPair
    permit: Permit  # what the site would have to accept
    sites: int  # how many sites are in only one of the two runs
    is_accepted: bool = False  # whether a repeat of this run has that permit already


class Question(NamedTuple):
    """A request for a site's consent: `text` says what would be revealed, and `code` grants it."""

    code: str
    text: str
    entries: set[int]  # the indices of the ledger entries of this run that need it
    permits: set[Permit]


class EarlierRuns:
    """Compares this run's ledger `entries` with earlier runs', and finds consents given before."""

    def __init__(self, ledger: Ledger, entries: Sequence[LedgerEntry]) -> None:
        self.entries = entries
        self.earlier: dict[str, list[LedgerEntry]] = {}
        for entry in ledger.entries:
            # This run is in the ledger if it is being resumed. A custom run has no rows to compare.
            if entry.run != entries[0].run and entry.sets:
                self.earlier.setdefault(entry.run, []).append(entry)

    def both(self, pair: EntryPair) -> tuple[LedgerEntry, LedgerEntry]:
        """Return a pair's entry of this run, and then its earlier entry."""
        return self.entries[pair.new], self.earlier[pair.run][pair.old]

    @cached_property
    def comparisons(self) -> dict[EntryPair, RowComparison]:
        """Each entry of this run, compared with each earlier entry that shares a column with it.

        The most recent run comes first. Earlier entries of the same rows share their comparisons.
        """
        new_rows = [SummedRows(entry) for entry in self.entries]
        made: dict[Hashable, dict[int, RowComparison]] = {}
        comparisons = {}
        for run, old_entries in reversed(self.earlier.items()):
            for j, entry in enumerate(old_entries):
                old = SummedRows(entry)
                alike = made.setdefault(old.key, {})
                if not alike:
                    for i, new in enumerate(new_rows):
                        if new.features.keys() & old.features.keys() or new.outcome == old.outcome:
                            alike[i] = RowComparison(new, old)
                for i, comparison in alike.items():
                    comparisons[EntryPair(run, i, j)] = comparison
        return comparisons

    @cached_property
    def repeats(self) -> list[list[LedgerEntry]]:
        """For each ledger entry of this run, the earlier entries with the same members and rows."""
        repeats: list[list[LedgerEntry]] = [[] for _ in self.entries]
        for pair in filter(self._is_repeat, self.comparisons):
            repeats[pair.new].append(self.earlier[pair.run][pair.old])
        return repeats

    def _is_repeat(self, pair: EntryPair) -> bool:
        """Return whether the earlier entry of a pair has the same members and rows as the new one.

        An entry with noise does not count if this run has none, since it revealed less.
        """
        comparison = self.comparisons.get(pair)
        if not comparison or comparison.has_any_change:
            return False
        new, old = self.both(pair)
        return new.members.keys() == old.members.keys() and bool(new.epsilon or not old.epsilon)

    def permits(self, pair: EntryPair, beside: LedgerEntry) -> Iterator[tuple[Permit, LedgerEntry]]:
        """Yield past consents that carry over to this run's comparison with the run in `pair`.

        Each comes with the *repeat* that it was given for: an earlier entry with this run's members
        and rows, which made all the sums that this run shares with `beside`.
        """
        new, old = self.both(pair)
        given = list(self._permits_of_repeats[pair.new].get(old.run, ()))
        for permit in old.permits:
            for index, entry in enumerate(self.earlier.get(permit.run, ())):
                if self._is_repeat(EntryPair(permit.run, pair.new, index)):
                    given.append((permit._replace(run=old.run), entry))
        for permit, repeat in given:
            if _covers(repeat, new, beside):
                yield permit, repeat

    @cached_property
    def _permits_of_repeats(self) -> list[dict[str, list[tuple[Permit, LedgerEntry]]]]:
        """For each ledger entry of this run, its repeats' permits, by the run each is about."""
        by_run: list[dict[str, list[tuple[Permit, LedgerEntry]]]] = [{} for _ in self.entries]
        for permits, repeats in zip(by_run, self.repeats, strict=True):
            for repeat in repeats:
                for permit in repeat.permits:
                    permits.setdefault(permit.run, []).append((permit, repeat))
        return by_run

    def old_sets_repeated(self, pair: EntryPair) -> set[str]:
        """Name the earlier entry's sets of rows that this run sums again, unchanged.

        They need no comparison, since `min_count` has compared this run's sets with each other.
        """
        new, old = self.both(pair)
        names: set[str] = set()
        for i, entry in enumerate(self.entries):
            comparison = self.comparisons.get(EntryPair(pair.run, i, pair.old))
            if comparison and (entry is new or _covers(entry, new, old)):
                names.update(comparison.unchanged)
        return names

    def new_sets_seen_before(self, pair: EntryPair) -> set[str]:
        """Name this run's sets of rows that the earlier run also summed, unchanged."""
        new, old = self.both(pair)
        names: set[str] = set()
        for j, entry in enumerate(self.earlier[pair.run]):
            comparison = self.comparisons.get(EntryPair(pair.run, pair.new, j))
            if comparison and (entry is old or _covers(entry, new, old)):
                names.update(comparison.unchanged)
        return names


class LedgerCheck:
    """Finds what this run would reveal if subtracted from earlier runs, and then records the run.

    `name` is this site's. A change to a class of fewer than `min_rows` rows needs consent.
    `rows_digest` is a digest of this site's table, as it was read.
    """

    def __init__(
        self,
        ledger: Ledger,
        entries: Sequence[LedgerEntry],
        privacy: Privacy,
        name: str,
        min_rows: int,
        rows_digest: bytes,
    ) -> None:
        self._ledger = ledger
        self._name = name
        self._rows_digest = rows_digest
        self.privacy = privacy
        self.min_rows = min_rows
        self.history = EarlierRuns(ledger, entries)
        self.is_resumed = entries[0].run in ledger.runs

    @cached_property
    def disclosures(self) -> list[Disclosure]:
        """All that subtracting an earlier run may reveal, as far as this site's ledger can tell.

        Changed rows are ignored if either run has noise, and changed sites if both have.
        """
        disclosures: list[Disclosure] = []
        for pair in self.history.comparisons:
            new, old = self.history.both(pair)
            changed = _changed_members(new.members, old.members)
            if changed is None:
                continue
            joined, absent = changed
            if not (new.epsilon and old.epsilon):
                disclosures += self._sites_disclosed(pair, joined, absent)
            if not (new.epsilon or old.epsilon):
                disclosures += self._rows_disclosed(pair, len(joined) + len(absent))
        return disclosures

    def _sites_disclosed(
        self, pair: EntryPair, joined: list[str], absent: list[str]
    ) -> Iterator[Disclosure]:
        comparison = self.history.comparisons[pair]
        sites = len(joined) + len(absent)
        if comparison.is_empty_in_one:  # which only this site can know
            joined = [*joined, self._name]
        if not (joined or absent):
            return
        _, old = self.history.both(pair)
        given = {permit for permit, _ in self.history.permits(pair, old)}
        if not self.privacy.shares_site_totals:
            for name in joined:
                permit = Permit(SITE, pair.run, name)
                yield Disclosure(pair, comparison.all_rows, permit, sites, permit in given)
        if old.privacy.get("site_totals") != SHARED:
            for name in absent:
                permit = Permit(ABSENT, pair.run, name)
                is_accepted = permit in given or permit._replace(kind=SITE) in given
                yield Disclosure(pair, comparison.all_rows, permit, sites, is_accepted)

    def _rows_disclosed(self, pair: EntryPair, sites: int) -> Iterator[Disclosure]:
        """Yield a disclosure for each set of rows that differs from an earlier run's by a few.

        An earlier consent to 3 rows covers a difference of 3 or more, and none smaller. If only the
        train/test split differs, a consent covers just that split.
        """
        history = self.history
        comparison = history.comparisons[pair]
        skip_new, skip_old = history.new_sets_seen_before(pair), history.old_sets_repeated(pair)
        near_pairs = list(comparison.near_pairs(self.min_rows, skip_new, skip_old))
        if not near_pairs:
            return
        new, old = history.both(pair)
        accepted_sizes = {
            int(permit.subject)
            for permit, repeat in history.permits(pair, old)
            if permit.kind == ROWS
            if comparison.has_any_change or repeat.splits_as(new)
        }
        for sets in near_pairs:
            rows = comparison.fewest_apart(sets)
            is_accepted = any(rows >= size for size in accepted_sizes)
            yield Disclosure(pair, sets, Permit(ROWS, pair.run, str(rows)), sites, is_accepted)

    def question(self, real: Iterable[Disclosure], is_new_site: bool = False) -> Question | None:
        """Return what this site must be asked, given the disclosures that no other site hides.

        `is_new_site` is whether the others say that this site's own totals would show.
        """
        unaccepted = [disclosure for disclosure in real if not disclosure.is_accepted]
        absent = [d for d in unaccepted if d.permit.kind == ABSENT]
        rows = [d for d in unaccepted if d.permit.kind == ROWS]
        absent_names = listed(sorted({d.permit.subject for d in absent}))
        budget_text, permits = self._beyond_earlier_budget()
        emptied = [d for d in unaccepted if self._loses_all_rows(d)]
        texts = {}
        if emptied:
            texts[SITE] = (
                f"{self._earlier_run(emptied[0])} had this site's rows, and an analysis of this "
                "run has none of them, so subtracting the two results would reveal the statistics "
                "of this site"
            )
        elif is_new_site:
            texts[SITE] = (
                "an earlier run was made without this site's rows, or without this key, so "
                "subtracting the two results would reveal the statistics of this site"
            )
        if absent:
            texts[ABSENT] = (
                f"{self._earlier_run(absent[0])} had {absent_names}, now absent or under another "
                f"key, so subtracting the two results would reveal the statistics of {absent_names}"
            )
        if rows:
            texts[ROWS] = self._describe_changed_rows(rows)
        if budget_text:
            texts[BUDGET] = budget_text
        if not texts:
            return None

        entries = {d.entries.new for d in absent + rows}
        if SITE in texts or budget_text:
            entries = set(range(len(self.history.entries)))
        permits |= {d.permit for d in absent + rows}
        # The code must outlast a run that is partly declined, so it leaves out the earlier runs.
        first = self.history.entries[0]
        run = [sorted(first.members), first.settings, self._rows_digest.hex()]
        fewest = min((int(d.permit.subject) for d in rows), default=0)
        kinds = list(texts)
        digest = checksum([kinds, absent_names, fewest, budget_text, run])
        return Question(f"{kinds[0]}-{digest[:6]}", "; and ".join(texts.values()), entries, permits)

    def _loses_all_rows(self, disclosure: Disclosure) -> bool:
        """Return whether it is of this site, which had rows in the earlier run and has none now."""
        if (disclosure.permit.kind, disclosure.permit.subject) != (SITE, self._name):
            return False
        new, old = self.history.both(disclosure.entries)
        return any(old.sets[ALL].classes) and not any(new.sets[ALL].classes)

    def _earlier_run(self, disclosure: Disclosure) -> str:
        _, old = self.history.both(disclosure.entries)
        day = date.fromisoformat(old.time[:10])
        return f"the run of {day.day} {day:%B %Y}"

    def _describe_changed_rows(self, disclosures: Sequence[Disclosure]) -> str:
        """Describe the smallest difference in rows, preferring a changed table to a new split."""
        comparisons = self.history.comparisons
        smallest = min(
            disclosures,
            key=lambda d: (int(d.permit.subject), not comparisons[d.entries].shows_a_change),
        )
        comparison = comparisons[smallest.entries]
        text = (
            f"this site's {comparison.describe(smallest.sets)} of {self._earlier_run(smallest)}, "
            "so subtracting the two results would reveal the values in that difference"
        )
        new, old = self.history.both(smallest.entries)
        if list(new.left_out) != list(old.left_out):
            text += " (min_count leaves other rows out this time)"
        return text

    def overspending(self) -> PrivacyError | None:
        """Return an error if the run would exceed the epsilon budget. Consent cannot allow that."""
        epsilon, budget, spent = self.privacy.epsilon, self.privacy.budget, self._ledger.spent
        if not (epsilon and budget and spent + epsilon > budget * ROUNDING):
            return None
        hint = "have all sites agree on a larger privacy.budget"
        if spent < budget / ROUNDING:
            hint = f"lower privacy.epsilon, or {hint}"
        return PrivacyError(
            f"this site has spent epsilon {spent:g} of its budget of {budget:g}, "
            f"and this run would cost {epsilon:g}",
            hint,
            "its privacy budget does not cover the run",
        )

    def _beyond_earlier_budget(self) -> tuple[str, set[Permit]]:
        """Say how this run would exceed an earlier run's epsilon budget, or "" if it would not.

        Also return the consents to record. Such a budget holds until the site agrees to exceed it.
        """
        budget, epsilon, spent = self._ledger.budget, self.privacy.epsilon, self._ledger.spent
        if budget is None or self.overspending():
            return "", set()
        start = f"an earlier run set a budget of {budget:g}, of which epsilon {spent:g} is spent"
        if epsilon:
            is_over = spent + epsilon > budget * ROUNDING
            return f"{start}, and this run would cost {epsilon:g}" if is_over else "", set()
        permits = set()
        for pair, comparison in self.history.comparisons.items():
            new, old = self.history.both(pair)
            if old.epsilon and comparison.may_overlap:
                given = self.history.permits(pair, new)
                if all(permit.kind != BUDGET for permit, _ in given):
                    permits.add(Permit(BUDGET, pair.run))
        text = f"{start}, and this run would give totals of the same rows with no noise at all"
        return text if permits else "", permits

    def record(
        self, declined: Collection[int], accepted: Question | None, permits: set[Permit]
    ) -> None:
        """Add the entries that were not `declined` to the ledger, before any value is summed.

        `permits` are those that carry over from earlier runs, besides the `accepted` question's.
        """
        if self.is_resumed:
            return
        consented_to = []
        if accepted:
            consented_to = [f"{accepted.text} [{accepted.code}]"]
            permits = permits | accepted.permits
        for index, entry in enumerate(self.history.entries):
            if index not in declined:
                entry = entry._replace(consented_to=consented_to, permits=sorted(permits))
                self._ledger.entries.append(entry)
        self._ledger.save()


def _covers(entry: LedgerEntry, one: LedgerEntry, other: LedgerEntry) -> bool:
    """Return whether an entry has every sum and every column that two others have in common."""
    sums = set(one.sums) & set(other.sums)
    features = one.features.keys() & other.features.keys()
    return sums <= set(entry.sums) and features <= entry.features.keys()


def _changed_members(
    new: Mapping[str, str], old: Mapping[str, str]
) -> tuple[list[str], list[str]] | None:
    """Return the sites that joined and that left between two runs, or None if more than two did.

    A name under a new key counts as one of each, unless that makes more than two changes.
    """
    joined = [name for key, name in new.items() if key not in old]
    absent = [name for key, name in old.items() if key not in new]
    if len(joined) + len(absent) > FEW_SITES:
        rekeyed = set(joined) & set(absent)
        joined = [name for name in joined if name not in rekeyed]
        absent = [name for name in absent if name not in rekeyed]
    return (joined, absent) if len(joined) + len(absent) <= FEW_SITES else None
