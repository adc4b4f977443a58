"""What a run would give away when set beside the earlier ones in this site's ledger.

Two totals that differ by little reveal that little by subtraction. Each such exposure is an
objection, with a code by which the site consents to it and to nothing else.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.settings import SHARED, Privacy
from p2p_gnb.privacy.differences import Comparison, Pair
from p2p_gnb.privacy.ledger import ABSENT, BUDGET, ROUNDING, ROWS, SITE, Entry, Ledger, checksum
from p2p_gnb.text import listed

FEW_SITES = 2


class Objection(NamedTuple):
    """`runs` are the earlier ones that it concerns."""

    code: str
    text: str
    runs: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.text} [{self.code}]"


class Doubt(NamedTuple):
    """Two sets that few of this site's rows lie between. Other sites' rows may hide them.

    `new` is the place of an entry among this run's, and `old` among those of the earlier `run`.
    """

    run: str
    new: int
    old: int
    pair: Pair


class Guard:
    """Judges, and then records, this site's part in a run.

    `entries` has one for each schema that some analysis uses.
    """

    def __init__(self, ledger: Ledger, entries: Sequence[Entry], privacy: Privacy) -> None:
        self._ledger, self._entries, self._privacy = ledger, entries, privacy
        self._members = entries[0].members
        self.is_resumed = entries[0].run in ledger.runs
        self._earlier: dict[str, list[Entry]] = {}
        for entry in ledger.entries:
            if entry.run != entries[0].run:
                self._earlier.setdefault(entry.run, []).append(entry)
        self._comparisons: dict[tuple[str, int, int], Comparison] = {}
        self._settled, self._accepted = set[tuple[str, str]](), list[str]()

    def _related(self) -> Iterator[tuple[tuple[str, int, int], Entry, Entry]]:
        """Yield the pairs of entries that have some column in common, the latest first."""
        for run, entries in reversed(self._earlier.items()):
            for j, old in enumerate(entries):
                for i, new in enumerate(self._entries):
                    if new.features.keys() & old.features.keys() or new.outcome == old.outcome:
                        yield (run, i, j), new, old

    def comparison(self, run: str, new: int, old: int) -> Comparison | None:
        """None if this site has no such entry."""
        if (run, new, old) not in self._comparisons and old < len(self._earlier.get(run, [])):
            found = Comparison(self._entries[new], self._earlier[run][old])
            self._comparisons[run, new, old] = found
        return self._comparisons.get((run, new, old))

    def run_starting(self, digits: str) -> str:
        return next((run for run in self._earlier if run.startswith(digits)), "")

    def _is_known(self, kinds: Sequence[str], place: tuple[str, int, int]) -> bool:
        """Whether a run on the same rows, by the same members, was allowed this exposure, and
        made all the sums that it rests on."""
        run, i, j = place
        new, old = self._entries[i], self._earlier[run][j]
        beside = new if BUDGET in kinds else old
        sums, features = {*new.sums} & {*beside.sums}, new.features.keys() & beside.features.keys()
        for (between, k, _), same in self._repeats.items():
            allowed = any([k_, run] in same.settled or [k_, between] in old.settled for k_ in kinds)
            if k == i and allowed and sums <= {*same.sums} and features <= same.features.keys():
                split_alike = same.settings["evaluation"] == new.settings["evaluation"]
                if split_alike or ROWS not in kinds or place not in self._repeats:
                    self._settled.add((kinds[0], run))
                    return True
        return False

    @cached_property
    def _repeats(self) -> dict[tuple[str, int, int], Entry]:
        """The earlier entries of the same members and rows, with no more noise than this run."""
        return {
            place: old
            for place, new, old in self._related()
            if old.members.keys() == new.members.keys() and (new.epsilon or not old.epsilon)
            if (found := self.comparison(*place)) and found.has_same_rows
        }

    def _sites_apart(self) -> Iterator[tuple[tuple[str, int, int], list[str], list[str]]]:
        """Yield the earlier runs that lack, and that have, just a site or two more than this."""
        for place, new, old in self._related():
            if (apart := _apart(new.members, old.members)) and not (new.epsilon and old.epsilon):
                joined, absent = apart
                yield (
                    place,
                    [] if self._privacy.shares_site_totals else joined,
                    [] if old.privacy.get("site_totals") == SHARED else absent,
                )

    def newcomers(self) -> dict[str, list[str]]:
        """The members whose totals this run would show, each with the runs that lacked it."""
        found: dict[str, list[str]] = {}
        for place, joined, _ in self._sites_apart():
            for name in joined if joined and not self._is_known([SITE], place) else []:
                found.setdefault(name, []).append(place[0])
        return found

    def of_this_site(self, token: int) -> Objection:
        """What a newcomer is asked. `token` stands for the runs that the others have in mind."""
        text = (
            "other members have run without this site, so setting the two runs side by side "
            "would reveal the statistics of this site"
        )
        return Objection(self._code(SITE, token), text)

    def of_absent(self) -> list[Objection]:
        """Those present answer for a site that is not."""
        found = [
            (absent, place[0], f"the statistics of {listed(absent)}, which only that run has")
            for place, _, absent in self._sites_apart()
            if absent and not self._is_known([ABSENT, SITE], place)
        ]
        return self._grouped(ABSENT, found)

    def doubts(self) -> list[Doubt]:
        """Noise hides a row from any subtraction, and so do many sites that only one run has."""
        return [
            Doubt(*place, pair)
            for place, new, old in self._related()
            if not (new.epsilon or old.epsilon) and _apart(new.members, old.members) is not None
            if (found := self.comparison(*place))
            if (near := [*found.near(self._privacy.min_count or 0, self._as_before(*place))])
            if not self._is_known([ROWS], place)
            for pair in near
        ]

    def _as_before(self, run: str, i: int, j: int) -> set[str]:
        """The sets that the earlier run had too: what they show beside its others is known."""
        shared = self._entries[i].features.keys() & self._earlier[run][j].features.keys()
        return {
            name
            for k, old in enumerate(self._earlier[run])
            if shared <= old.features.keys() and (found := self.comparison(run, i, k))
            for name in found.unchanged
        }

    def is_of_a_change(self, doubt: Doubt) -> bool:
        return self._comparisons[doubt[:3]].shows_a_change

    def of_rows(self, doubts: Iterable[Doubt]) -> list[Objection]:
        found = []
        for run, new, old, pair in sorted(doubts, key=lambda d: not self.is_of_a_change(d)):
            comparison = self._comparisons[run, new, old]
            found.append(([*map(_state, self._earlier[run])], run, comparison.describe(pair)))
        return self._grouped(ROWS, found)

    def _grouped(self, kind: str, found: Iterable[tuple[object, str, str]]) -> list[Objection]:
        """One objection for each subject, however many earlier runs and sets show it."""
        objections: dict[str, Objection] = {}
        for subject, run, what in found:
            code, day = self._code(kind, subject), self._earlier[run][0].time[:10]
            text = f"set beside run {run[:8]} of {day}, this run would reveal {what}"
            first = objections.setdefault(code, Objection(code, text))
            objections[code] = first._replace(runs=(*dict.fromkeys([*first.runs, run]),))
        return [*objections.values()]

    def _code(self, kind: str, subject: object) -> str:
        return f"{kind}-{checksum([subject, self._identity])[:6]}"

    @cached_property
    def _identity(self) -> str:
        return checksum([[_state(e), e.sums, e.epsilon] for e in self._entries])

    def overspending(self) -> PrivacyError | None:
        """No consent helps against the budget in this run's own file."""
        epsilon, budget, spent = self._privacy.epsilon, self._privacy.budget, self._spent
        if not (epsilon and budget and spent + epsilon > budget * ROUNDING):
            return None
        return PrivacyError(
            f"this site has spent epsilon {spent:g} of its budget of {budget:g}, "
            f"and this run would cost {epsilon:g}",
            "lower privacy.epsilon, or have all sites agree on a larger privacy.budget",
            "its privacy budget does not cover the run",
        )

    @property
    def _spent(self) -> float:
        return self._ledger.spent - self.is_resumed * (self._privacy.epsilon or 0)

    def of_budget(self) -> list[Objection]:
        """A budget that an earlier file set holds until the site consents to pass it."""
        budget, epsilon, spent = self._ledger.budget, self._privacy.epsilon, self._spent
        if budget is None:
            return []
        start = f"an earlier run set a budget of {budget:g}, of which epsilon {spent:g} is spent"
        if epsilon:
            text = f"{start}, and this run would cost {epsilon:g}"
            over = spent + epsilon > budget * ROUNDING
            return [Objection(self._code(BUDGET, spent), text)] if over else []
        runs = [
            place[0]
            for place, _, old in self._related()
            if old.epsilon and (found := self.comparison(*place)) and found.may_overlap
            if not self._is_known([BUDGET], place)
        ]
        text = f"{start}, and this run would give totals of the same rows with no noise at all"
        return [Objection(self._code(BUDGET, spent), text, (*runs,))] if runs else []

    def settle(self, accepted: Sequence[Objection]) -> None:
        """Note what this site has accepted, and that every newcomer has."""
        self._settled |= {(o.code.partition("-")[0], run) for o in accepted for run in o.runs}
        self._settled |= {(SITE, run) for runs in self.newcomers().values() for run in runs}
        self._accepted = [*map(str, accepted)]

    def record(self, going: Sequence[bool]) -> None:
        """Call before any value is summed, marking the entries of which some will be."""
        if self.is_resumed:
            return
        accepted, settled = self._accepted, [[*each] for each in sorted(self._settled)]
        chosen = (entry for entry, goes in zip(self._entries, going, strict=True) if goes)
        self._ledger.entries += [e._replace(consented_to=accepted, settled=settled) for e in chosen]
        self._ledger.save()


def _state(entry: Entry) -> object:
    """Whose rows an entry has, which ones, and how they are divided."""
    rows = entry.sets["rows"]
    return sorted(entry.members), entry.columns, rows.digests, entry.settings["evaluation"]


def _apart(new: Mapping[str, str], old: Mapping[str, str]) -> tuple[list[str], list[str]] | None:
    """Return the names that only the new run has, and only the old; None if those are many.

    A name under another key may be the same site, or another: whichever leaves few.
    """
    joined, absent = ([a[key] for key in a if key not in b] for a, b in ((new, old), (old, new)))
    if len(joined + absent) > FEW_SITES:
        joined, absent = (
            [n for n in a if n not in b] for a, b in ((joined, absent), (absent, joined))
        )
    return (joined, absent) if len(joined + absent) <= FEW_SITES else None
