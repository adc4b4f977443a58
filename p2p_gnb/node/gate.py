"""The gate: every sum that leaves a site passes through here, so each protection is applied once.

There are four kinds of sum, and the plan decides which a run may make:

- An analysis's sums (`AnalysisGate`) must have been declared, and keep within the declaration. With
  `epsilon` they get noise. With `min_count`, cells of the statistic's own making are counted first,
  and merged or refused if they are small.
- Exact counts of rows (`ExactCounts`) find the small cells before any value is summed. With
  `epsilon` there is no such object, so none can be sent.
- Polls (`Gate.poll`) carry consent and questions about the ledger, but no count or value.
- A custom model's sums (`Gate.sum_unguarded`) are only masked.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from p2p_gnb.batch import Array, Batch, Floats, Ints
from p2p_gnb.config.settings import Evaluation
from p2p_gnb.errors import PrivacyError
from p2p_gnb.node.members import Members
from p2p_gnb.node.plan import Plan
from p2p_gnb.privacy.cells import LOGGED, STOP_SHARING, Cuts, Limit, Merger
from p2p_gnb.privacy.noise import Noise, budget_share
from p2p_gnb.ring.driver import RingDriver
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.small_counts import is_small
from p2p_gnb.stats.statistic import Binned, Merging, Record, Statistic, flattened, shaped_like
from p2p_gnb.stats.tally import Part, Tally, counts
from p2p_gnb.util.sodium import sha256
from p2p_gnb.util.text import counted, listed

Statistics = Sequence[Statistic[Any]]
Tallier = Callable[[Statistics], Tally]  # returns this site's tally of each statistic, stacked
Note = Callable[[str, bool], None]  # is told what `min_count` did, and whether that is a warning

EACH_FOLD = -1  # given as the fold to leave out, it means that one sum holds every fold's tally

_FLOAT_BYTES = 10  # the 64 bits of a float, and the room that any sum needs


class Gate:
    """The one object through which a site sends sums in a run, so that privacy rules are applied.

    `names` lists the members in ring order, and `position` is this site's index in it.
    """

    def __init__(self, plan: Plan, ring: RingDriver, roster: Roster) -> None:
        self._plan = plan
        self._members = Members(ring, roster)
        self.names = self._members.names
        self.position = self._members.position
        self.exact = None if plan.privacy.epsilon else ExactCounts(self._members)

    def for_analysis(
        self,
        name: str,
        evaluation: Evaluation,
        min_rows: int,
        withheld: Collection[str],
        note: Note,
    ) -> "AnalysisGate":
        """Return the object that sends one analysis's sums, except those named in `withheld`."""
        releases = [r for r in self._plan.releases(name, evaluation) if r.name not in withheld]
        folds = evaluation.folds or 0
        return AnalysisGate(self._plan, self._members, name, releases, folds, min_rows, note)

    def poll(self, name: str, answers: Tally) -> Tally:
        """Return the total of the members' answers about consent and their ledgers."""
        return self._members.sum(name, "", lambda: answers, lambda: answers)

    def sum_unguarded(self, name: str, own: Tally, shapes: Sequence[str]) -> Tally:
        """Return the total of a custom model's arrays, which `shapes` describes in words."""
        if not self._plan.is_custom:
            raise undeclared(f"an unguarded sum of {name}")
        return self._members.sum(name, "", lambda: own, lambda: own, shapes=shapes)

    def can_go_on_after(self, error: Exception) -> bool:
        """Return whether the members are still in step, so that another analysis can run."""
        return self._members.can_go_on_after(error)


class ExactCounts:
    """Sums the members' row counts, and their votes on which counts are small, without noise."""

    def __init__(self, members: Members) -> None:
        self._members = members

    def sum(self, name: str, own: Tally) -> Tally:
        return self._members.sum(name, "", lambda: own, lambda: own)


class Totals:
    """The total of one sum, for each fold, with the statistics that can read them.

    `noise` is the standard deviation of the noise in each number.
    """

    def __init__(self, statistics: Statistics, stacked: Tally, noise: float = 0.0) -> None:
        self.statistics = statistics
        self.folds = stacked.unstack()
        self.noise = noise
        self._stacked = stacked

    @cached_property
    def whole(self) -> Tally:
        return self._stacked.total()


def undeclared(what: str) -> PrivacyError:
    return PrivacyError(
        f"the analysis asked for {what}, which it did not declare, so that was not sent",
        "this is a bug in the analysis: its `releases` must list every sum",
    )


class AnalysisGate:
    """Sends one analysis's sums, after checking that they were declared and protecting them.

    It adds noise, or merges or refuses groups of fewer than `min_rows` rows, as the plan says.
    """

    def __init__(
        self,
        plan: Plan,
        members: Members,
        name: str,
        releases: Sequence[Release],
        folds: int,
        min_rows: int,
        note: Note,
    ) -> None:
        self._plan = plan
        self._members = members
        self.names = members.names
        self.position = members.position
        self.guarantee = plan.privacy.guarantee
        self._name = name
        self._releases = releases
        self._folds = folds
        self._limit = Limit.of(self._plan.privacy)._replace(least=min_rows)
        self._note = note
        self._no_rows = Batch.empty(self._plan.analyses[name].schema)
        self._times_summed: Counter[tuple[str, int | None]] = Counter()
        self._premise = ""  # the digests of all that was given to `require_same`
        self._latest_sum = ""
        self._floats_allowed = 0  # in the next call of `agree`

    def require_same(self, data: bytes) -> None:
        """Make every later sum fail unless all members gave the same `data` here."""
        self._premise += sha256(data)

    def add(
        self, release: Release, without: int | None, statistics: Statistics, tallier: Tallier
    ) -> Totals:
        """Return all members' totals of a declared sum. `without` is any fold that is left out.

        `tallier` gives this site's part, once each statistic is in any noisy or binned form that it
        needs. A sum that is withheld is not sent, and gives the totals of no rows.
        """
        if all(release.name != allowed.name for allowed in self._releases):
            return Totals(statistics, self._blank(statistics))
        if release.for_each_fold:
            folds = self._folds or 1
            release = release._replace(size=release.size * folds, update=release.update * folds)
        name = self._next_name(release, without)
        self._latest_sum = name
        self._floats_allowed = release.update
        checked = partial(_within_declaration, release, tallier)
        if self._plan.privacy.epsilon:
            return self._add_with_noise(name, release, statistics, checked)
        if self._limit.least > 1:
            binned = [form for statistic in statistics if (form := statistic.binned())]
            if binned:
                return self._add_merged(name, binned, checked)
        return self._add_exactly(name, statistics, checked)

    def merged_bins(self, release: Release, own: Sequence[Ints]) -> list[tuple[Ints, Ints]]:
        """Sum histograms. Return each one's totals, and the start of each bin after merging."""
        if self._plan.privacy.epsilon:
            raise undeclared(f"a sum of {release.name} that cannot take noise")
        name = self._next_name(release, None)
        tally = counts(people=np.concatenate([np.zeros(0, np.int64), *own]))
        if tally.size > release.size:
            raise undeclared(f"a sum of {release.name} with more than {release.size:,} numbers")
        people = self._sum(name, lambda: tally, lambda: tally)["people"]
        lines = np.split(people, np.cumsum([len(line) for line in own]))[:-1]
        if self._limit.least == 1:
            return [(line, np.arange(len(line))) for line in lines]
        merger = Merger([line[None] for line in lines], self._limit.least)
        agreed = self._vote_on_bins(name, merger, lambda: [line[None] for line in own])
        return [(line, np.array(cuts, np.int64)) for line, cuts in zip(lines, agreed, strict=True)]

    def small_cells(
        self, release: Release, without: int | None, own: Ints, least: int | Ints
    ) -> Array:
        """Count cells as far as `least`, and return a mask of those that any member finds small."""
        if self._plan.privacy.epsilon or own.size > release.size:
            raise undeclared(f"a count of {counted(own.size, 'cell')} for {release.name}")
        name = self._next_name(release, without)
        capped = counts(people=np.minimum(own, least))
        total = self._sum(name, lambda: capped, lambda: capped)
        watched = self._limit.watched(capped["people"], total["people"])
        votes = counts(small=is_small(watched, least))
        return self._sum(f"votes on {name}", lambda: votes, lambda: votes)["small"] > 0

    def agree(self, blank_record: Record, compute: Callable[[], Record]) -> Record:
        """Have the first member call `compute`, and give all members its result, bit for bit."""
        size = flattened(blank_record).size
        allowed, self._floats_allowed = self._floats_allowed, 0
        if not 0 < size <= allowed:
            raise undeclared(f"an update of {counted(size, 'number')}")

        def blank() -> Tally:
            return _as_bits(np.zeros(size))

        def own() -> Tally:
            return _as_bits(flattened(compute()).reshape(size)) if self.position == 0 else blank()

        name = f"the update after {self._latest_sum}"
        # Computed even after a restart, since an optimiser keeps state from one update to the next.
        total = self._members.sum(name, self._premise, own, blank, even_if_replayed=True)
        return shaped_like(blank_record, total["x"].astype(np.int64).view(float))

    def _next_name(self, release: Release, without: int | None) -> str:
        """Return the next sum's name, as in "round 3". Refuse more sums than were declared."""
        self._times_summed[release.name, without] += 1
        number = self._times_summed[release.name, without]
        if number > release.times:
            raise undeclared(f"sum number {number} of {release.name}")
        name = f"{release.name} {number}" if release.times > 1 else release.name
        if without == EACH_FOLD:
            name += " in each fold"
        elif without is not None:
            name += f" without fold {without + 1}" if self._folds else " without the test rows"
        return f"{name} for {self._name}" if self._name else name

    def _blank(self, statistics: Statistics) -> Tally:
        return Tally.stack([statistic.blank(self._no_rows) for statistic in statistics])

    def _sum(self, name: str, own: Callable[[], Tally], blank: Callable[[], Tally]) -> Tally:
        return self._members.sum(name, self._premise, own, blank)

    def _add_exactly(self, name: str, statistics: Statistics, tallier: Tallier) -> Totals:
        @cache
        def own() -> Tally:
            return tallier(statistics)

        blank = partial(self._blank, statistics)
        parts = statistics[0].counts
        if self._limit.least > 1 and parts:
            self._refuse_small_cells(name, lambda: own().only(parts), lambda: blank().only(parts))
        return Totals(statistics, self._sum(name, own, blank))

    def _refuse_small_cells(
        self, name: str, own: Callable[[], Tally], blank: Callable[[], Tally]
    ) -> None:
        """Sum a statistic's counts of people. If any is too small, all members raise an error."""
        people = self._sum(f"counts in {name}", own, blank)

        def votes() -> Tally:
            mine = own()
            return counts(**{p: self._limit.finds_small(mine[p], people[p]) for p in people.parts})

        total = self._sum(f"votes on small cells in {name}", votes, blank)
        if small := [part for part in total.parts if total[part].any()]:
            problem = f"{self._limit} are in {listed(small)}, so no value was summed"
            hint = "bring in more rows, or more sites"
            if self._limit.within_site:
                hint += f"; or {STOP_SHARING}"
            raise PrivacyError(problem, hint, LOGGED)

    def _add_merged(self, name: str, forms: Sequence[Binned[Any]], tallier: Tallier) -> Totals:
        """Return the totals of binned statistics, after the members agree to merge small bins."""
        form = forms[0]
        blank = partial(self._blank, forms)

        @cache
        def own() -> Tally:
            return tallier(forms)

        def people_in(stacked: Tally) -> Tally:
            return counts(people=[form.people(fold) for fold in stacked.unstack()])

        people = self._sum(
            f"counts in {name}", lambda: people_in(own()), lambda: people_in(blank())
        )["people"]
        line_shape = people.shape[-2:]

        def own_lines() -> list[Ints]:
            return list(people_in(own())["people"].reshape(-1, *line_shape))

        merger = Merger(list(people.reshape(-1, *line_shape)), self._limit.least)
        agreed = self._vote_on_bins(name, merger, own_lines)
        if not all(agreed):
            self._tell(f"there are too few {form.rows} to release their figures", is_warning=True)
            return Totals(forms, blank())

        def merged() -> Tally:
            targets = merger.into(agreed, own_lines()).reshape(*people.shape[:-2], -1)
            folds = zip(own().unstack(), targets, strict=True)
            return Tally.stack([form.merged(fold, Merging(into)) for fold, into in folds])

        total = self._sum(name, merged, blank)
        totals = Totals(forms, total)
        if (people_in(total)["people"] != people).any():
            self._tell(f"small bins of {form.rows} were merged with neighbours", is_warning=False)
        for text in form.warnings(people.sum(axis=0), totals.whole):
            self._tell(text, is_warning=True)
        return totals

    def _vote_on_bins(
        self, name: str, merger: Merger, own_lines: Callable[[], Sequence[Ints]]
    ) -> list[Cuts]:
        def vetoes() -> Tally:
            watched = map(self._limit.watched, own_lines(), merger.lines)
            return counts(no=merger.vetoes(list(watched)))

        blank = partial(counts, no=[0] * merger.size)
        return merger.outcome(self._sum(f"votes on small bins in {name}", vetoes, blank)["no"])

    def _tell(self, text: str, is_warning: bool) -> None:
        self._note(f"for min_count {self._plan.privacy.least}, {text}", is_warning)

    def _add_with_noise(
        self, name: str, release: Release, statistics: Statistics, tallier: Tallier
    ) -> Totals:
        forms = [statistic.bounded() for statistic in statistics]
        sensitivities = [form.sensitivity() or 0 for form in forms]
        if not all(sensitivities):
            raise undeclared(f"a sum of {release.name} that cannot take noise")
        share = budget_share(release, self._releases, len(self._plan.analyses), self._folds)
        # A row is in one fold only, so it moves just one of the stacked tallies.
        noise = Noise.calibrated(self._plan.privacy, share, max(sensitivities), len(self.names))
        total = self._sum(name, lambda: noise.added_to(tallier(forms)), partial(self._blank, forms))
        return Totals(forms, total, noise.in_total)


def _within_declaration(release: Release, tallier: Tallier, statistics: Statistics) -> Tally:
    own = tallier(statistics)
    if own.size > release.size * len(statistics):
        raise undeclared(f"a sum of {release.name} with more than {release.size:,} numbers")
    if any(part.values.dtype.kind not in "iuO" for part in own.parts.values()):
        raise TypeError("a tally holds integers; `fixed` makes them from floats")
    return own


def _as_bits(floats: Floats) -> Tally:
    return Tally(x=Part(floats.astype(float).view(np.int64).astype(object), _FLOAT_BYTES))
