"""The two cohorts that an analysis can be given: all members' rows, or this site's alone.

Both implement `analyses.contract.Cohort`, which documents their methods. `FederatedCohort` sends
each tally through the privacy checks in `gate`. `LocalCohort` cannot send anything.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Self, TypeVar

import numpy as np

from p2p_gnb.batch import Array, Batch, Ints, Rows
from p2p_gnb.node import counting
from p2p_gnb.node.cells import METRICS
from p2p_gnb.node.comparison import ColumnComparison
from p2p_gnb.node.counting import Counts
from p2p_gnb.node.first_pass import Selection
from p2p_gnb.node.gate import EACH_FOLD, Gate, Statistics, Tallier, Totals, undeclared
from p2p_gnb.node.holdout import Fold, Holdout, fold_count
from p2p_gnb.node.plan import PlannedTally, refits_for_holdout
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.output.folder import RunFiles
from p2p_gnb.stats.moments import Moments
from p2p_gnb.stats.release import Release, Side, Within
from p2p_gnb.stats.statistic import Binned, Statistic
from p2p_gnb.stats.tally import Tally
from p2p_gnb.util import events
from p2p_gnb.util.events import Progress, Topic

T = TypeVar("T")


class _AnalysisRows:
    """This site's rows as one analysis sees them, shared by its federated and local cohorts."""

    def __init__(self, name: str, rows: SiteRows, is_tested: bool) -> None:
        self.name = name
        self.analysis = rows.plan.analyses[name]
        self.rows = rows if is_tested else rows.untested()
        self.evaluation = self.rows.evaluation
        # Effects are estimated on every row, so to test them the holdout is left out like a fold.
        self.holdout_is_a_fold = refits_for_holdout(self.analysis, self.evaluation)
        self.releases = {release.name: release for release in self.analysis.releases()}
        self.sums_classes_in_folds = any(
            Within.CLASSES in query.in_folds for query in self.analysis.queries()
        )
        # By release: the statistics that the analysis gave, and the binned forms that were summed.
        self.binned_forms: dict[str, tuple[Statistics, Statistics]] = {}
        self._selection = Selection(rows.plan.schema, self.analysis.schema)
        self._latest: dict[tuple[str, Side], tuple[Statistics, Tally]] = {}

    def view(self, side: Side, without: int | None = None) -> Rows:
        return self.rows.view(side, self._selection, without)

    def planned_by_fold(self, release: Release, statistic: Statistic[T]) -> Tally:
        """Return each fold's tally of a statistic, reusing any made while the table was read."""
        tally = self.rows.tallied(PlannedTally(self.analysis.schema, release.side, statistic))
        folds = fold_count(self.evaluation, release.side)
        return tally or self.by_fold(release, [statistic] * folds)

    def by_fold(self, release: Release, statistics: Statistics) -> Tally:
        """Tally `statistics[i]` over this site's rows of fold i, and return the tallies stacked.

        The last result is cached, since the figures for this site alone need it again.
        """
        key = release.name, release.side
        earlier, tally = self._latest.get(key, ((), Tally()))
        if not earlier or any(a is not b for a, b in zip(statistics, earlier, strict=False)):
            tally = self._tally_folds(release.side, statistics)
            self._latest[key] = statistics, tally
        return tally

    def _tally_folds(self, side: Side, statistics: Statistics) -> Tally:
        rows, holdout = self.view(side), self.rows.data.holdout
        if statistics[0].adds_up:  # so one pass serves all the folds
            return rows.reduce(partial(_tally_folds_of_batch, holdout, side, statistics))
        return Tally.stack(
            [each.tally(Fold(rows, holdout, side, fold)) for fold, each in enumerate(statistics)]
        )


def _tally_folds_of_batch(
    holdout: Holdout, side: Side, statistics: Statistics, batch: Batch
) -> Tally:
    folds = zip(statistics, holdout.by_fold(side, batch), strict=True)
    return Tally.stack([statistic.tally(fold) for statistic, fold in folds])


class _Cohort(ABC):
    """A base class that picks the rows for each declared sum. Subclasses add up the tallies."""

    guarantee: dict[str, float] | None = None
    hides_site_totals = False
    members = 1
    position = 0

    def __init__(self, own: _AnalysisRows, counts: Counts, names: list[str], cores: int) -> None:
        self.folds = 1 if own.holdout_is_a_fold else own.evaluation.folds or 0
        self.sites: Sequence[str] = names if own.evaluation.by_site else []
        self.names: Sequence[str] = names
        self.compares_alone = own.evaluation.alone
        self.least = counts.min_rows
        self.emptied: Collection[str] = counts.left_out.emptied.get(own.name, ())
        self.left_out = counts.incomplete_rows.get(own.analysis.schema.population, 0)
        self.has_id = own.rows.plan.schema.id is not None
        self.has_repeats = own.analysis.schema.conditions in counts.with_repeats
        self.cores = cores
        self.secret = own.rows.secret
        self._own = own
        self._without: int | None = None  # the fold that this view leaves out
        # Totals of the statistics that releases name, by release, side, and whether by fold.
        self._planned_totals: dict[tuple[str, Side, bool], Totals] = {}

    @abstractmethod
    def _add(
        self, release: Release, without: int | None, statistics: Statistics, tallier: Tallier
    ) -> Totals: ...

    @abstractmethod
    def _undeclared(self, name: str) -> Release:
        """Return a release to stand for a sum that was not declared, or refuse the sum."""

    def without(self, fold: int) -> Self:
        view = copy.copy(self)  # shallow, so that all views share the totals
        view._without = range(self.folds)[fold]
        return view

    def total(self, name: str, statistic: Statistic[T]) -> T:
        release = self._release(name, [statistic])
        without = self._fold_to_leave_out(release)
        if release.statistic:
            totals = self._planned_total(release, statistic)
            total, folds = totals.whole, len(totals.folds)
            if without is not None:
                total, folds = total - totals.folds[without], folds - 1
        else:
            rows = self.rows(name)
            totals = self._add(
                release, without, [statistic], lambda forms: Tally.stack([forms[0].tally(rows)])
            )
            total, folds = totals.folds[0], 1
        value: T = totals.statistics[0].read(total, totals.noise * math.sqrt(folds))
        return value

    def totals_by_fold(self, name: str, statistics: Sequence[Statistic[T]]) -> list[T]:
        totals = self._add_by_fold(name, statistics)
        pairs = zip(totals.statistics, totals.folds, strict=True)
        return [statistic.read(total, totals.noise) for statistic, total in pairs]

    def _add_by_fold(self, name: str, statistics: Statistics) -> Totals:
        release = self._release(name, statistics)
        return self._add(release, None, statistics, partial(self._own.by_fold, release))

    def rows(self, name: str) -> Rows:
        release = self._release(name, [])
        return self._own.view(release.side, self._fold_to_leave_out(release))

    def progress(self, text: str, fraction: float) -> None:
        if self._without is not None:  # one bar for all the folds, as each may be brief
            text = "cross-validating"
            fraction = (self._without + fraction) / self.folds
        events.emit(Progress(self._about(text), fraction))

    def _about(self, text: str) -> str:
        return f"{self._own.name}: {text}" if self._own.name else text

    def _release(self, name: str, statistics: Statistics) -> Release:
        """Return the declaration of the sum `name`, over all rows if this fit uses them all."""
        release = self._own.releases.get(name) or self._undeclared(name)
        if release.statistic and any(each != release.statistic for each in statistics):
            raise undeclared(f"another statistic as {name}")
        if release.side == Side.TRAINING and self._own.holdout_is_a_fold and self._without is None:
            return release._replace(side=Side.ALL)
        return release

    def _fold_to_leave_out(self, release: Release) -> int | None:
        """Return the cross-validation fold to leave out of this sum's rows, or None."""
        is_by_fold = release.side == Side.TRAINING and not self._own.holdout_is_a_fold
        return self._without if is_by_fold else None

    def _planned_total(self, release: Release, statistic: Statistic[T]) -> Totals:
        """Return the cached totals of a statistic that was declared before the table was read.

        The final fit sums all its rows. Cross-validation makes one more sum, by fold, and subtracts
        the fold left out. With noise only the sum by fold is made, since two would cost twice.
        """
        has_noise = self.guarantee is not None
        by_fold = has_noise or self._without is not None
        is_extra = by_fold and not has_noise

        def tally(forms: Statistics) -> Tally:
            folds = self._own.planned_by_fold(release, forms[0])
            if not by_fold:
                return Tally.stack([folds.total()])
            if is_extra and not self._own.sums_classes_in_folds:
                return Tally.stack([statistic.without_classes(fold) for fold in folds.unstack()])
            return folds

        key = release.name, release.side, by_fold
        if key not in self._planned_totals:
            count = fold_count(self._own.evaluation, release.side) if by_fold else 1
            without = EACH_FOLD if is_extra else None
            self._planned_totals[key] = self._add(release, without, [statistic] * count, tally)
        return self._planned_totals[key]


class LocalCohort(_Cohort):
    """A cohort of this site's rows alone. Its totals are exact, and it sends and saves nothing."""

    def _add(
        self, release: Release, without: int | None, statistics: Statistics, tallier: Tallier
    ) -> Totals:
        return Totals(statistics, tallier(statistics))

    def _add_by_fold(self, name: str, statistics: Statistics) -> Totals:
        # If the members summed binned forms of these, this site's tally of those is still at hand.
        asked, binned = self._own.binned_forms.get(name, ((), ()))
        return super()._add_by_fold(name, binned if statistics is asked else statistics)

    def _undeclared(self, name: str) -> Release:
        return Release(name, (), 0, side=Side.TRAINING)  # nothing is sent, so anything may be asked

    def alone(self) -> Self:
        return self

    def agree(self, blank: T, compute: Callable[[], T]) -> T:
        return compute()

    def merged_bins(self, name: str, own: Sequence[Ints]) -> list[tuple[Ints, Ints]]:
        raise NotImplementedError("a site's own bins need no merging")

    def small_cells(self, name: str, own: Ints, least: int | Ints) -> Array:
        return np.zeros(own.shape, bool)

    def _about(self, text: str) -> str:
        return super()._about(f"{text} on this site's rows alone")

    def compare_columns(self, name: str) -> None:
        pass

    def require_same(self, data: bytes) -> None:
        pass

    def save(self, name: str, data: bytes) -> None:
        pass

    def tell(self, topic: Topic, text: str, figures: str = "") -> None:
        pass

    def warn(self, text: str) -> None:
        pass


class FederatedCohort(_Cohort):
    """All members' rows as one, for the analysis of that `name`.

    It gathers `warnings` for the report, and in `guard_notes` all that `min_count` did.
    """

    def __init__(
        self,
        name: str,
        rows: SiteRows,
        counts: Counts,
        gate: Gate,
        files: RunFiles,
        comparison: ColumnComparison,
        cores: int,
    ) -> None:
        withheld = counts.withheld.get(name, {})
        is_tested = rows.plan.analyses[name].is_tested and METRICS not in withheld
        own = _AnalysisRows(name, rows, is_tested)
        super().__init__(own, counts, gate.names, cores)
        self._local = LocalCohort(own, counts, gate.names, cores)
        self._gate = gate.for_analysis(name, rows.evaluation, self.least, withheld, self._note)
        self._files = files
        self._comparison = comparison
        self.guarantee = self._gate.guarantee
        privacy = rows.plan.privacy
        self.hides_site_totals = privacy.is_guarded and not privacy.shares_site_totals
        self.members = len(gate.names)
        self.position = gate.position
        self.guard_notes = counting.describe_left_out(rows.plan, counts.left_out)
        self.guard_notes += [warning for warning in withheld.values() if warning]
        self.warnings = [*counts.warnings.get(name, ()), *self.guard_notes]

    def _add(
        self, release: Release, without: int | None, statistics: Statistics, tallier: Tallier
    ) -> Totals:
        if self._own.holdout_is_a_fold:  # only the sum's name then tells the two fits apart
            without = self._without
        return self._gate.add(release, without, statistics, tallier)

    def _add_by_fold(self, name: str, statistics: Statistics) -> Totals:
        totals = super()._add_by_fold(name, statistics)
        if isinstance(totals.statistics[0], Binned):
            self._own.binned_forms[name] = statistics, totals.statistics
        return totals

    def _undeclared(self, name: str) -> Release:
        raise undeclared(f"a sum of {name}")

    def alone(self) -> LocalCohort:
        return self._local if self._without is None else self._local.without(self._without)

    def agree(self, blank: T, compute: Callable[[], T]) -> T:
        return self._gate.agree(blank, compute)

    def merged_bins(self, name: str, own: Sequence[Ints]) -> list[tuple[Ints, Ints]]:
        return self._gate.merged_bins(self._release(name, []), own)

    def small_cells(self, name: str, own: Ints, least: int | Ints) -> Array:
        return self._gate.small_cells(self._release(name, []), self._without, own, least)

    def compare_columns(self, name: str) -> None:
        release = self._release(name, [])
        moments = release.statistic
        assert isinstance(moments, Moments)
        # A fold's view has nothing new to compare, and noise would swamp the others' part.
        if self._without is None and self.guarantee is None:
            total = self._planned_totals[name, release.side, False].whole
            own = self._own.planned_by_fold(release, moments).total()
            schema = moments.schema._replace(label=self._own.analysis.schema.label)
            self._comparison.compare(self._own.name, schema, own, total)

    def require_same(self, data: bytes) -> None:
        self._gate.require_same(data)

    def save(self, name: str, data: bytes) -> None:
        self._files.keep(self._own.name, name, data)

    def tell(self, topic: Topic, text: str, figures: str = "") -> None:
        fold = self._without
        if fold is not None:
            text = f"without {self.sites[fold] if self.sites else f'fold {fold + 1}'}, {text}"
        text = self._about(text)
        if fold is not None and topic == Topic.ROUND:  # every fold's rounds would flood the screen
            events.debug(topic, text)
        else:
            events.info(topic, f"{text}: {figures}" if figures else text, text)

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        events.warn(Topic.MODEL, self._about(text), self._about(counting.WARNED))

    def _note(self, text: str, is_warning: bool) -> None:
        self.guard_notes.append(text)
        if is_warning:
            self.warn(text)
        else:
            events.info(Topic.MODEL, self._about(text))
