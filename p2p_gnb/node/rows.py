"""A site's rows: its tables are read once, and every row is checked, tallied and, if need be, kept.

Later steps never go back to the files. Leaving rows out, or dividing them anew, gives a new
`SiteRows` over the rows that were kept.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Batch, Ints, M, Rows
from p2p_gnb.config.schema import Column, Formula, Population, Schema, as_outcome, where_clause
from p2p_gnb.config.settings import Evaluation
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation import drift
from p2p_gnb.node.first_pass import Extremes, Findings, FirstPass, Selection, bounds_in_use
from p2p_gnb.node.holdout import Holdout
from p2p_gnb.node.plan import Plan, PlannedTally, QueryUse
from p2p_gnb.privacy.ledger import ALL, FOLD, TEST, TRAINING, Fingerprint
from p2p_gnb.stats.moments import summarise
from p2p_gnb.stats.release import Side
from p2p_gnb.stats.tally import Tally
from p2p_gnb.tables.table import DataTable, RowLosses
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.sodium import derive
from p2p_gnb.util.text import counted, listed, quoted


class KeptTable(NamedTuple):
    """The rows that were kept of one table, and how they are divided for testing."""

    rows: Rows
    holdout: Holdout


class SiteRows(NamedTuple):
    """This site's rows, with the tallies, counts and fingerprints made as they were read."""

    plan: Plan
    evaluation: Evaluation  # how the rows are divided: the plan's, until the members are known
    data: KeptTable
    test: KeptTable  # the same object as `data`, unless --test was given
    planned: list[PlannedTally]  # what `findings.tallies` holds
    findings: Findings  # of both tables
    test_findings: Findings | None
    row_sets: dict[Schema, dict[str, Fingerprint]]  # each set that has a total, for the ledger
    cells: dict[QueryUse, Tally]  # the rows in each cell, by fold
    drifts: dict[str, str]  # a warning for each feature that is far from a finished model's
    losses: RowLosses
    key: bytes  # this site's secret for fingerprints
    # A digest of the rows as they were read. Unlike `digest`, it does not depend on their division,
    # which a run with noise draws afresh each time.
    table_digest: bytes
    rows_read: int  # the eligible rows of both tables
    # For each of the plan's populations: of the rows that lack a value, those no analysis uses.
    lacking_and_unused: Ints
    left_out: Sequence[int] = ()  # where in --data the rows are that `min_count` took out

    @property
    def secret(self) -> bytes:
        """A seed for an analysis's random draws, which stays the same after a restart."""
        return derive("analyses", self.key)

    @property
    def has_test_table(self) -> bool:
        return self.test is not self.data

    @property
    def extremes(self) -> Extremes:
        return self.findings.extremes

    @property
    def rows_used(self) -> int:
        """How many rows of --data some analysis uses."""
        return int(self.findings.counts["rows"][1])

    @property
    def missing(self) -> Ints:
        """How many values are missing in each of the schema's columns, the label among them."""
        return self.findings.counts["missing"][: len(self.plan.schema.with_label)]

    @property
    def having_both(self) -> Ints:
        """A square matrix over the plan's populations: how many rows are in both of two."""
        return self.findings.counts["having_both"]

    @property
    def rows_lacking(self) -> dict[Population, int]:
        """For each population, the rows that meet its conditions but lack a value that it needs."""
        rows = self.lacking_and_unused + self.findings.counts["lacking_but_used"]
        return dict(zip(self.plan.populations, rows.tolist(), strict=True))

    @property
    def class_rows(self) -> list[int]:
        """The training rows in each class of the plan's main outcome, if it has one."""
        main = self.plan.main_population
        name = ALL if self.plan.fits_every_row and not self.has_test_table else TRAINING
        return self._sets(main)[name].slots.sum(axis=1).tolist() if main.label else []

    def class_sizes(self, outcome: Column) -> list[int]:
        """Return how many rows of --data are in each class of an outcome."""
        return list(self.findings.counts[f"classes of {outcome.name}"].tolist())

    def sizes(self, population: Population) -> tuple[int, int]:
        """Return how many rows of a population are trained on, and how many are tested on."""
        sets = self._sets(population)
        return sets[TRAINING].rows, sets.get(TEST, sets[ALL]).rows

    def fold_sizes(self, population: Population) -> list[int]:
        return [rows.rows for name, rows in self._sets(population).items() if name.startswith(FOLD)]

    def _sets(self, population: Population) -> dict[str, Fingerprint]:
        return next(sets for part, sets in self.row_sets.items() if part.population == population)

    def most_rows_of_a_person(self, conditions: tuple[Formula, ...] = ()) -> int:
        """Return the most rows that one `id` has among those kept, or 1 if there is no `id`.

        Only the rows that meet the `conditions` of some analysis count, if those are given.
        """
        most = 1
        if self.plan.schema.id:
            selection = Selection(self.plan.schema, Population(None, conditions).schema)
            for table in (self.data, self.test) if self.has_test_table else (self.data,):
                ids = np.concatenate(table.rows.reduce(partial(_positions, selection)))
                most = max(most, int(np.unique(ids, return_counts=True)[1].max(initial=0)))
        return most

    @property
    def digest(self) -> bytes:
        """A digest of the rows and their train/test split, which must match to resume a run."""
        sets = (rows for named in self.row_sets.values() for rows in named.values())
        return derive("rows", *map(Fingerprint.to_bytes, sets))

    def tallied(self, planned: PlannedTally) -> Tally | None:
        """Return a statistic's tally by fold, if it was made as the table was read; else None."""
        if planned not in self.planned:
            return None
        return self.findings.tallies[self.planned.index(planned)]

    def view(self, side: Side, selection: Selection, without: int | None = None) -> Rows:
        """Return one analysis's training, test or all rows (`side`), less the fold `without`."""
        return _View(self.test if side == Side.TEST else self.data, side, selection, without)

    def rows_at(self, places: Sequence[int]) -> Batch:
        """Return the rows of --data that have these row indices."""
        return Batch.join(self.data.rows.reduce(partial(_rows_at, places)))

    def without(self, places: Sequence[int]) -> "SiteRows":
        """Return a copy less the rows of --data with these indices, with all tallies redone."""
        holdout = self.data.holdout
        data = KeptTable(_Remaining(self.data.rows, np.array(places, np.int64)), holdout)
        first_pass = FirstPass(self.plan, self.planned, holdout, self.key)
        findings = data.rows.reduce(partial(_findings_only, first_pass))
        if self.test_findings:
            findings += self.test_findings
        return self._replace(
            data=data,
            test=self.test if self.has_test_table else data,
            findings=findings,
            row_sets=_row_sets(self.plan, findings),
            cells=dict(zip(self.cells, findings.cells, strict=True)),
            left_out=sorted(places),
        )

    def without_holdout(self) -> "SiteRows":
        """Record that the run has no holdout, since every site was told to train on all its rows.

        No row moves: such a site was given an empty test table, and so held none out.
        """
        return self._replace(evaluation=self.evaluation._replace(holdout=0.0))

    def untested(self) -> "SiteRows":
        """Return the rows of --data, all to train on and none to test on."""
        return self._divided_by(Holdout(Evaluation(0.0)))

    def as_fold(self, position: int, members: int) -> "SiteRows":
        """Return a copy with all rows in fold `position`, for `by_site`: one fold for each site."""
        evaluation = self.evaluation._replace(folds=members)
        return self._divided_by(Holdout(evaluation, own_fold=position))

    def _divided_by(self, holdout: Holdout) -> "SiteRows":
        data = KeptTable(self.data.rows, holdout)
        return self._replace(evaluation=holdout.evaluation, planned=[], data=data, test=data)


def read(
    plan: Plan,
    data: DataTable,
    test: DataTable | None,
    key: bytes,
    holdout_secret: bytes,
    extra: Sequence[PlannedTally] = (),
) -> SiteRows:
    """Read a site's tables, warn of what is odd in them, and tally what the plan and `extra` ask.

    `key` is this site's secret for fingerprints. A run with noise draws its holdout by
    `holdout_secret`.
    """
    if test:
        _refuse_a_test_table(plan)
    planned = plan.planned_tallies()
    planned += [tally for tally in extra if tally not in planned]
    # With an id, a row's position depends on no other row, so it need not be secret.
    secret = b"" if plan.is_exact or plan.schema.id else holdout_secret

    def scan(table: DataTable, held_out: float) -> tuple[Findings, KeptTable]:
        holdout = Holdout(plan.evaluation._replace(holdout=held_out), secret)
        findings, rows = table.scan(FirstPass(plan, planned, holdout, key))
        _warn_of_empty_subgroups(plan, table, findings.counts)
        _warn_of_unused_rows(plan, table, findings.counts)
        _warn_of_values_outside_bounds(plan, table, findings.counts["outside"])
        return findings, KeptTable(rows, holdout)

    findings, kept_data = scan(data, 0 if test else plan.evaluation.holdout)
    test_findings, kept_test = scan(test, 1) if test else (None, kept_data)
    if test_findings:
        findings += test_findings
    row_sets = _row_sets(plan, findings)
    rows = SiteRows(
        plan=plan,
        evaluation=plan.evaluation,
        data=kept_data,
        test=kept_test,
        planned=planned,
        findings=findings,
        test_findings=test_findings,
        row_sets=row_sets,
        cells=dict(zip(plan.counted_uses(), findings.cells, strict=True)),
        drifts=_warn_of_drift(plan, planned, findings.tallies),
        losses=data.losses + test.losses if test else data.losses,
        key=key,
        table_digest=derive("rows", *(sets[ALL].to_bytes() for sets in row_sets.values())),
        rows_read=int(findings.counts["rows"][0]),
        lacking_and_unused=findings.counts["lacking"] - findings.counts["lacking_but_used"],
    )
    shown = f"read {data.name}: {_describe_size(rows)}"
    events.info(Topic.READ, shown, f"read and checked {data.name}")
    return rows


def _refuse_a_test_table(plan: Plan) -> None:
    hint = "leave out the test table"
    if not plan.trains:
        problem = "a test table has no use, since no analysis in peers.yaml trains a model"
        raise InputError(problem, hint)
    if plan.evaluation.by_site:
        problem = "a test table has no use with by_site, which tests on each site's --data in turn"
        raise InputError(problem, hint)
    if plan.evaluation.folds:
        raise InputError(
            "a test table has no use, since peers.yaml asks for folds (cross-validation), as a "
            "study does by default",
            f"{hint}, or set `evaluation: {{holdout: 0.3}}` at every site",
        )


def _describe_size(rows: SiteRows) -> str:
    plan = rows.plan
    if plan.fits_every_row and not rows.has_test_table:
        return counted(sum(rows.class_rows), "row") + plan.qualifier
    training, tested = rows.sizes(plan.main_population)
    text = counted(training, "row") + plan.qualifier
    if plan.evaluation.folds:
        return f"{text}, in {plan.evaluation.folds} folds"
    if plan.trains and not plan.evaluation.by_site:
        return f"{text} to train on and {tested:,} to test on"
    return text


def _warn_of_empty_subgroups(plan: Plan, table: DataTable, counts: Tally) -> None:
    sizes = counts["having_both"].diagonal() + counts["lacking"]
    meeting = {rows.conditions: size for rows, size in zip(plan.populations, sizes, strict=True)}
    for conditions, size in meeting.items():
        if counts["rows"][0] and not size:
            advice = "check that this site's spellings and units match those in the condition"
            text = f"{table.name}: there is no row{where_clause(conditions)}: {advice}"
            events.warn(Topic.TABLES, text, "")


def _warn_of_unused_rows(plan: Plan, table: DataTable, counts: Tally) -> None:
    """Warn of the rows that lack an outcome, or a feature that its analyses cannot do without."""
    names = [column.name for column in plan.schema.with_label]
    missing = Counter(dict(zip(names, counts["missing"].tolist(), strict=False)))
    scope = ". Analyses that do not need those values keep the rows"
    if len({population.label for population in plan.populations}) == 1:
        scope = ""
    for population, rows in zip(plan.populations, counts["lacking"].tolist(), strict=True):
        outcome, conditions = population
        if not (outcome and rows):
            continue
        if conditions and Population(outcome) in plan.populations:  # whose warning covers these
            continue
        needed = [(name, n) for name, n in missing.most_common() if n and name in outcome.needs]
        worst = [f"{quoted(name)} ({n:,})" for name, n in needed]
        if conditions:  # the counts are of the whole table
            worst = [quoted(name) for name, _ in needed]
        columns = f" in {listed(worst, 4, 'or')}" if worst else ""
        reasons = []
        if missing[outcome.name] or not needed:
            reasons.append(f"without {quoted(outcome.name) if plan.qualifier else 'a label'}")
        if needed:
            reasons.append("with a missing value")
        reason = " or ".join(reasons)
        among = f", among those{where_clause(conditions)}" if conditions else ""
        events.warn(
            Topic.SITE,
            f"{table.name}: left out {counted(rows, 'row')} {reason}{columns}{among}{scope}",
            f"{table.name}: left out rows {reason}{scope}",
        )


def _warn_of_values_outside_bounds(plan: Plan, table: DataTable, outside: Ints) -> None:
    if not outside.any():
        return
    names = [plan.schema.columns[index].name for index in bounds_in_use(plan)]
    where = [f"{n:,} of {quoted(name)}" for name, n in zip(names, outside, strict=True) if n]
    values = counted(outside.sum(), "value")
    if plan.clipped_side:
        text = f"clipped {values} to the bounds: {listed(where)}"
    else:
        text = (
            f"used {values} outside the bounds: {listed(where)}; look for another unit or a "
            "missing-value code, or leave such rows out with `where`"
        )
    events.warn(Topic.SITE, f"{table.name}: {text}", "")


def _warn_of_drift(plan: Plan, planned: list[PlannedTally], tallies: list[Tally]) -> dict[str, str]:
    """Warn of features that are unlike a saved model's training data, and return the warnings."""
    warnings: dict[str, str] = {}
    for analysis in plan.analyses.values():
        if model := analysis.finished_model():
            tally = tallies[planned.index(PlannedTally.for_drift(analysis.schema))]
            warnings |= drift.drift_warnings(model, summarise(analysis.schema, tally.total()))
    drift.warn_about_columns(Topic.SITE, warnings)
    return warnings


def _row_sets(plan: Plan, findings: Findings) -> dict[Schema, dict[str, Fingerprint]]:
    return {
        schema: _named_sets(plan.evaluation, schema, fingerprints)
        for schema, fingerprints in zip(plan.schemas, findings.fingerprints, strict=True)
    }


def _named_sets(
    evaluation: Evaluation, schema: Schema, fingerprints: list[Fingerprint]
) -> dict[str, Fingerprint]:
    """Return the fingerprints by their names in the ledger, such as "training rows"."""
    *folds, held_out = fingerprints
    training = reduce(Fingerprint.merged, folds)
    sets = {TRAINING: training, ALL: training.merged(held_out)}
    if not as_outcome(schema.label):  # its only total is of all the rows
        return dict.fromkeys(sets, sets[ALL])
    if evaluation.folds:
        return sets | {f"{FOLD} {number}": fold for number, fold in enumerate(folds, 1)}
    return sets if evaluation.by_site else sets | {TEST: held_out}


# The functions below run on each batch, perhaps on a Dask worker. They are not methods, since
# pickling a method would send the whole table along with it.


class _View(NamedTuple):
    table: KeptTable
    side: Side
    selection: Selection
    without: int | None

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        rows, holdout = self.table
        return rows.reduce(
            partial(_summarise_view, holdout, self.side, self.selection, self.without, summarise)
        )


def _summarise_view(
    holdout: Holdout,
    side: Side,
    selection: Selection,
    without: int | None,
    summarise: Callable[[Batch], M],
    batch: Batch,
) -> M:
    return summarise(selection(holdout.without(without, holdout.side(side, batch))))


class _Remaining(NamedTuple):
    rows: Rows
    left_out: Ints

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        return self.rows.reduce(partial(_summarise_remaining, self.left_out, summarise))


def _summarise_remaining(left_out: Ints, summarise: Callable[[Batch], M], batch: Batch) -> M:
    return summarise(batch.take(~np.isin(batch.places, left_out)))


def _rows_at(places: Sequence[int], batch: Batch) -> list[Batch]:
    return [batch.take(np.flatnonzero(np.isin(batch.places, places)))]


def _positions(selection: Selection, batch: Batch) -> list[Ints]:
    return [batch.positions[selection.meets_conditions(batch)]]


def _findings_only(first_pass: FirstPass, batch: Batch) -> Findings:
    return first_pass(batch)[0]
