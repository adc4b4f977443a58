"""A site's tables, read once before it joins: every row checked, tallied and, if need be, kept."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import combinations
from typing import NamedTuple

import numpy as np

from p2p_gnb import events
from p2p_gnb.batch import Batch, Ints, M, Rows, Words
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation import drift
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Column, Schema, explained
from p2p_gnb.federation.settings import Evaluation
from p2p_gnb.privacy import mending, noise
from p2p_gnb.privacy.differences import FEW_ROWS
from p2p_gnb.privacy.fingerprint import ALL, FOLD, TEST, TRAINING, Fingerprint
from p2p_gnb.privacy.mending import Mend
from p2p_gnb.site.opening.groups import Counting
from p2p_gnb.site.rows.extremes import Extremes
from p2p_gnb.site.rows.first_pass import Findings, FirstPass, Wanted, bounded_columns
from p2p_gnb.site.rows.holdout import Holdout
from p2p_gnb.site.rows.selection import Selection
from p2p_gnb.site.study import Study, same_rows
from p2p_gnb.sodium import derive
from p2p_gnb.stats.moments import Moments, summarise
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Tally
from p2p_gnb.tables.losses import Losses
from p2p_gnb.tables.table import Table
from p2p_gnb.text import counted, listed, quoted

Mending = Callable[[Batch], Batch]


class _Kept(NamedTuple):
    rows: Rows
    holdout: Holdout


class View(NamedTuple):
    """One side of the kept rows, less any one fold, as an analysis sees them."""

    kept: _Kept
    side: Side
    selection: Selection
    without: int | None = None
    mend: Mending | None = None

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        rows, holdout = self.kept
        return rows.reduce(partial(_in_view, holdout, *self[1:], summarise))


def _in_view(
    holdout: Holdout,
    side: Side,
    selection: Selection,
    without: int | None,
    mend: Mending | None,
    summarise: Callable[[Batch], M],
    batch: Batch,
) -> M:
    batch = holdout.without(without, holdout.side(side, batch))
    return summarise(selection(mend(batch) if mend else batch, batch))


def _positions(batch: Batch) -> list[Ints]:
    return [batch.positions.copy()]  # a view would keep the whole batch


def _counted(counting: Counting, schema: Schema, mends: Sequence[Mend], batch: Batch) -> Tally:
    unmoved = mending.apply(schema, mending.unmoving(mends), batch)
    return counting(batch, mended=(mending.apply(schema, mends, batch), unmoved))


class SiteData(NamedTuple):
    """`row_sets` names each set of rows that the members learn a total of, for the ledger.

    `cells` are the census's counts, for each of its groups. Unless all rows have been kept,
    `again` reads them once more. `drifts` are the warnings about features, by name, that are far
    from a finished model's training rows. `left_out` counts the rows that lack each outcome.
    Analyses draw from the `secret` what must stay the same after a restart.
    """

    study: Study
    wanted: list[Wanted]
    tallies: list[Tally]
    data: _Kept
    test: _Kept
    row_sets: dict[Schema, dict[str, Fingerprint]]
    column_sums: Words
    cells: list[Tally]
    extremes: Extremes
    again: "Callable[[], SiteData] | None"
    drifts: dict[str, str]
    losses: Losses
    left_out: dict[Column | None, int]
    secret: bytes
    mends: tuple[Mend, ...] = ()

    @property
    def mend(self) -> Mending | None:
        return partial(mending.apply, self.study.schema, self.mends) if self.mends else None

    @property
    def class_rows(self) -> list[int]:
        """The training rows in each class of the study's main outcome, if it has one."""
        outcome = self.study.main_outcome
        rows = ALL if self.study.fits_every_row and not self.has_test_table else TRAINING
        return self._sets(outcome)[rows].slots.sum(axis=1).tolist() if outcome else []

    @property
    def has_test_table(self) -> bool:
        return self.test is not self.data

    def sizes(self, outcome: Column | None) -> tuple[int, int]:
        """How many rows with an outcome are trained on, and tested on."""
        sets = self._sets(outcome)
        return sets[TRAINING].rows, sets.get(TEST, sets[ALL]).rows

    def fold_sizes(self, outcome: Column | None) -> list[int]:
        return [rows.rows for name, rows in self._sets(outcome).items() if name.startswith(FOLD)]

    def _sets(self, outcome: Column | None) -> dict[str, Fingerprint]:
        return next(sets for schema, sets in self.row_sets.items() if schema.label == outcome)

    @property
    def digest(self) -> bytes:
        sets = (rows for named in self.row_sets.values() for rows in named.values())
        return derive("rows", *map(Fingerprint.to_bytes, sets))

    def tallied(self, wanted: Wanted) -> Tally | None:
        """Return what the first pass found, with a leading axis of folds, if it still holds."""
        holds = wanted in self.wanted and not self.mend
        return self.tallies[self.wanted.index(wanted)] if holds else None

    def view(self, side: Side, selection: Selection, without: int | None = None) -> View:
        kept = self.test if side == Side.TEST else self.data
        return View(kept, side, selection, without, None if side.is_scored else self.mend)

    def whole(self) -> "SiteData":
        """Return the same with all its rows kept."""
        if self.again is None:
            return self
        events.info(Topic.READ, "reading the rows again, for min_count")
        with events.muting(Topic.READ, Topic.SITE, Topic.DETECTED, Topic.TABLES):
            found = self.again()
        if found.digest != self.digest:
            raise InputError("this site's table changed during the run", "start the node again")
        return found

    def mended(self, mends: Sequence[Mend]) -> "SiteData":
        whole = self.whole()._replace(mends=(*mends,))
        rows, holdout = whole.data
        counting = Counting.of(self.study, holdout)
        cells = rows.reduce(partial(_counted, counting, self.study.schema, whole.mends))
        return whole._replace(cells=cells.split())

    def has_repeats(self) -> bool:
        """Whether an id comes twice among the rows that were kept, which include all test rows."""
        for kept in (self.data, self.test) if self.has_test_table else (self.data,):
            ids = np.concatenate(kept.rows.reduce(_positions))
            if len(np.unique(ids)) < len(ids):
                return True
        return False

    def untested(self) -> "SiteData":
        """Return the same with every row to train on, and none to test on."""
        kept = self.data._replace(holdout=Holdout(Evaluation(0.0)))
        return self._replace(wanted=[], data=kept, test=kept)

    def as_fold(self, own: int, evaluation: Evaluation) -> "SiteData":
        """Return the same as one fold among the members'. The first pass could not know which."""
        kept = self.data._replace(holdout=Holdout(evaluation, own=own))
        return self._replace(wanted=[], data=kept, test=kept)


def read(
    study: Study,
    data: Table,
    test: Table | None,
    key: bytes,
    coins: bytes,
    also: Sequence[Wanted] = (),
    keeping_all: bool = False,
) -> SiteData:
    """`key` is this site's secret for fingerprints, and `coins` a private run's for its holdout."""
    evaluation, private = study.evaluation, bool(study.privacy.epsilon)
    if test and not study.trains:
        raise InputError(
            "no analysis in peers.yaml trains a model, and the others use every row of --data",
            "leave out the test table",
        )
    if test and evaluation.by_site:
        raise InputError(
            "peers.yaml asks for by_site, which tests on each site's --data in turn",
            "leave out the test table",
        )
    if test and evaluation.folds:
        raise InputError(
            "peers.yaml asks for folds, as a study does by default, and they test on the training "
            "rows themselves",
            "leave out the test table, or set `evaluation: {holdout: 0.3}` at every site",
        )
    if private:
        noise.require()
    wanted, needs_all = _plan(study, also)
    keeps_all = keeping_all or needs_all

    def scan(table: Table, held_out: float) -> tuple[Findings, _Kept]:
        # With an id, a row's position depends on no other row, so it need not be secret.
        secret = coins if private and not study.schema.id else b""
        holdout = Holdout(evaluation._replace(holdout=held_out), secret)
        findings, rows = table.scan(FirstPass(study, wanted, holdout, key, keeps_all))
        _warn_of(table, findings.counts, study)
        return findings, _Kept(rows, holdout)

    findings, kept = scan(data, 0 if test else evaluation.holdout)
    kept_for_testing = kept
    if test:
        more, kept_for_testing = scan(test, 1)
        findings += more
    _warn_of_near_twins(study, findings.counts["having_both"])
    named = map(partial(_named, evaluation), study.schemas, findings.fingerprints)
    sets = dict(zip(study.schemas, named, strict=True))
    again = None if keeps_all else partial(read, study, data, test, key, coins, also, True)
    own = SiteData(
        study=study,
        wanted=wanted,
        tallies=findings.tallies,
        data=kept,
        test=kept_for_testing,
        row_sets=sets,
        column_sums=findings.counts["column_sums"],
        cells=findings.cells.split(),
        extremes=findings.extremes,
        again=again,
        drifts=_warn_of_drift(study, wanted, findings.tallies),
        losses=data.losses + test.losses if test else data.losses,
        left_out=dict(zip(study.outcomes, findings.counts["left_out"].tolist(), strict=True)),
        secret=derive("analyses", key),
    )
    training, tested = own.sizes(study.main_outcome)
    rows = counted(training, "row") + study.qualifier
    if study.fits_every_row and not test:
        rows = counted(sum(own.class_rows), "row") + study.qualifier
    elif evaluation.folds:
        rows += f", in {evaluation.folds} folds"
    elif study.trains and not evaluation.by_site:
        rows += f" to train on and {tested:,} to test on"
    events.info(Topic.READ, f"read {data.name}: {rows}", f"read and checked {data.name}")
    return own


def _plan(study: Study, also: Sequence[Wanted]) -> tuple[list[Wanted], bool]:
    """Return what to tally at once, and whether any later sum needs more than the test rows."""
    wanted, keeps_all = [*also], False
    for analysis in study.analyses.values():
        wanted += [_moments_of(analysis.schema)] if analysis.finished_model() else []
        for release in analysis.releases():
            if statistic := release.statistic:
                # The exact form serves the site's own comparisons, even in a private run.
                forms = [statistic, statistic.bounded()] if study.privacy.epsilon else [statistic]
                wanted += [Wanted(analysis.schema, release.side, form) for form in forms]
            else:
                keeps_all |= release.side != Side.TEST
    return [each for i, each in enumerate(wanted) if each not in wanted[:i]], keeps_all


def _moments_of(schema: Schema) -> Wanted:
    return Wanted(schema, Side.VALIDATION, Moments(schema))


def _warn_of_drift(study: Study, wanted: list[Wanted], tallies: list[Tally]) -> dict[str, str]:
    found: dict[str, str] = {}
    for analysis in study.analyses.values():
        if model := analysis.finished_model():
            tally = tallies[wanted.index(_moments_of(analysis.schema))]
            found |= drift.drifts(model, summarise(analysis.schema, tally.total()))
    drift.warn_of(Topic.SITE, found)
    return found


def _named(
    evaluation: Evaluation, schema: Schema, fingerprints: list[Fingerprint]
) -> dict[str, Fingerprint]:
    *folds, held_out = fingerprints
    training = reduce(Fingerprint.merged, folds)
    sets = {TRAINING: training, ALL: training.merged(held_out)}
    if not explained(schema.label):  # its only total is of all the rows
        return dict.fromkeys(sets, sets[ALL])
    if evaluation.folds:
        return sets | {f"{FOLD} {number}": fold for number, fold in enumerate(folds, 1)}
    return sets if evaluation.by_site else sets | {TEST: held_out}


def _warn_of_near_twins(study: Study, having_both: Ints) -> None:
    """Two analyses' exact totals differ by the rows that only one of them uses."""
    places = {explained(outcome): place for place, outcome in enumerate(study.outcomes)}
    summed = {explained(schema.label) for schema in study.summing.values()}
    names = {i: o.subject if o else "every row" for o, i in places.items() if o in summed}
    for i, j in [] if study.privacy.epsilon else combinations(names, 2):
        each = having_both[i, i], having_both[j, j]
        apart = int(sum(each) - 2 * having_both[i, j])
        is_near = apart and (apart < FEW_ROWS or not all(each))
        if is_near and study.can_subtract(study.outcomes[i], study.outcomes[j]):
            rows = counted(apart, "row") if all(each) else "all the rows"
            risk = "which subtracting their results may reveal"
            if study.privacy.min_count:
                risk = "so min_count will refuse one unless they differ enough at other sites too"
            cure = "give both outcomes for the same rows"
            if j == places.get(None):
                cure = f"leave out the rows that lack {names[i]} with `where`"
            cure = same_rows(study.outcomes[i], study.outcomes[j]) or cure
            text = (
                f"the analyses of {names[i]} and of {names[j]} differ by {rows} of this site, "
                f"{risk}: {cure}, or use epsilon"
            )
            events.warn(Topic.SITE, text, "")


def _warn_of(table: Table, counts: Tally, study: Study) -> None:
    names = [column.name for column in study.schema.columns]
    gaps = Counter(dict(zip(names, counts["gaps"].tolist(), strict=False))).most_common()
    for outcome, rows in zip(study.outcomes, counts["left_out"], strict=True):
        if outcome and rows:
            lacking = quoted(outcome.name) if study.qualifier else "a label"
            lacking += " or with a gap" * bool(outcome.needs)
            worst = [f"{quoted(name)} ({n:,})" for name, n in gaps if name in outcome.needs and n]
            named = f" in {listed(worst, 4, 'or')}" if worst else ""
            only = ", from its analyses" if study.outcomes[1:] else ""
            events.warn(
                Topic.SITE,
                f"{table.name}: left out {counted(rows, 'row')} without {lacking}{named}{only}",
                f"{table.name}: left out rows without {lacking}{only}",
            )
    if (outside := counts["outside"]).any():
        names = [study.schema.columns[i].name for i in bounded_columns(study)]
        where = [f"{n:,} of {quoted(name)}" for name, n in zip(names, outside, strict=True) if n]
        values = counted(outside.sum(), "value")
        text = (
            f"used {values} outside the bounds: {listed(where)}; look for another unit or a gap "
            "code, or leave such rows out with `where`"
        )
        if study.privacy.epsilon:
            text = f"clipped {values} to the bounds: {listed(where)}"
        events.warn(Topic.SITE, f"{table.name}: {text}", "")
