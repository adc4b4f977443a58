"""The counts that open a run, before any value is summed.

They find the rows that `min_count` leaves out, and the analyses that would show one site's own
totals. Such an analysis is refused or, with the guard off, warned of. A run with noise has no exact
counts, and so skips all of this.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.learner import TEST_SUM
from p2p_gnb.batch import PLACES_PER_FILE, Ints
from p2p_gnb.config.schema import Formula, Population
from p2p_gnb.errors import P2PError
from p2p_gnb.node import refusals, site_totals
from p2p_gnb.node.cells import METRICS, CountedCell
from p2p_gnb.node.gate import ExactCounts, Gate
from p2p_gnb.node.plan import Plan, QueryUse
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.node.small_cells import LeftOut, SmallCellRule
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.tally import Tally, counts
from p2p_gnb.tables.table import DataTable
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed, quoted, to_csv

WARNED = "gave a warning, which is not logged since it may quote a value from the table"

# A site says only which of these numbers of rows its most frequent person exceeds.
_ROWS_PER_PERSON = np.array(
    [1, 2, 3, 4, 5, *(factor << power for power in range(1, 40) for factor in (3, 4))]
)


class Counts(NamedTuple):
    """What the counts at the start of a run decided: the rows left out, refusals and warnings."""

    left_out: LeftOut = LeftOut()  # only its `own` differs between members
    # The next three are by the name of the analysis.
    refusals: Mapping[str, P2PError] = MappingProxyType({})
    warnings: Mapping[str, Sequence[str]] = MappingProxyType({})
    withheld: Mapping[str, Mapping[str, str]] = MappingProxyType({})  # releases, with any warning
    site_exposures: Sequence[str] = ()  # the ways in which one site's own totals can be told
    min_rows: int = 1  # so many rows are sure to belong to `min_count` people or more
    # The conditions of each subgroup in which some person may have several rows. () is all rows.
    with_repeats: Collection[tuple[Formula, ...]] = ()
    # `count_values` adds these: how many 0s, 1s and 2s each numeric column has, and for each
    # population that needs complete rows, how many rows are not.
    codes: Mapping[QueryUse, Ints] = MappingProxyType({})
    incomplete_rows: Mapping[Population, int] = MappingProxyType({})

    def running(self, plan: Plan) -> list[str]:
        return [name for name in plan.analyses if name not in self.refusals]


def count_cells(rows: SiteRows, gate: Gate) -> tuple[SiteRows, Counts]:
    """Apply `min_count` with the other members. Return the rows that remain, and the outcome."""
    plan, exact = rows.plan, gate.exact
    subgroups = [(), *plan.schema.subgroups] if plan.schema.id else []
    if exact is None:
        return rows, Counts(with_repeats=subgroups)
    min_count = plan.privacy.least
    own_most = rows.most_rows_of_a_person()
    own = counts(
        incomplete=rows.missing > 0,
        reaches=own_most > _ROWS_PER_PERSON,
        repeats=[own_most > 1 and rows.most_rows_of_a_person(each) > 1 for each in subgroups],
    )
    joined = Tally.joined([site_totals.tally(rows), own])
    sites, total = exact.sum("the opening counts", joined).split()
    most = int(_ROWS_PER_PERSON[np.count_nonzero(total["reaches"])])
    verdicts = _Verdicts(plan, exact, len(gate.names))
    verdicts.check_site_totals(rows, LeftOut(), sites)
    verdicts.skip_empty_tests(sites)

    columns = zip(plan.schema.with_label, total["incomplete"], strict=True)
    incomplete = {column.name for column, sites_missing in columns if sites_missing}
    own_min_rows = small_counts.rows_needed(min_count, own_most)
    min_rows = small_counts.rows_needed(min_count, most)
    rule = SmallCellRule(rows, exact, incomplete, own_min_rows, min_rows)
    left_out = LeftOut()
    if plan.privacy.is_guarded:
        rows, left_out = verdicts.leave_out_small_cells(rule, rows)
    return rows, Counts(
        left_out,
        verdicts.refusals,
        dict(verdicts.warnings),
        dict(verdicts.withheld),
        verdicts.site_exposures,
        min_rows=min_rows,
        with_repeats=list(compress(subgroups, total["repeats"])),
    )


class _Verdicts:
    """Gathers, while the members count, what each analysis is refused or warned of."""

    def __init__(self, plan: Plan, exact: ExactCounts, members: int) -> None:
        self._plan = plan
        self._exact = exact
        self._members = members
        self.refusals: dict[str, P2PError] = {}
        self.warnings: dict[str, list[str]] = defaultdict(list)
        self.withheld: dict[str, dict[str, str]] = defaultdict(dict)
        self.site_exposures: list[str] = []

    def _running(self) -> list[str]:
        return [name for name in self._plan.analyses if name not in self.refusals]

    def leave_out_small_cells(
        self, rule: SmallCellRule, rows: SiteRows
    ) -> tuple[SiteRows, LeftOut]:
        """Leave out the rows of groups below `min_count`. Return the rows kept and those left out.

        If an analysis is refused, start again from all the `rows` with the other analyses.
        """
        while running := self._running():
            outcome = rule.apply(running)
            if isinstance(outcome, dict):
                self.refusals |= outcome
                continue
            remaining, left_out = outcome
            if left_out.rows:  # a site that had only a few rows may now have none
                sites = self._exact.sum("the sites that are left", site_totals.tally(remaining))
                self.check_site_totals(remaining, left_out, sites)
            if self._running() == running:
                for name, release, cell in left_out.withheld:
                    warning = self._why_untested(cell) if release == METRICS else ""
                    self.withheld[name].setdefault(release, warning)
                return remaining, left_out
        return rows, LeftOut()

    def check_site_totals(self, rows: SiteRows, left_out: LeftOut, sites: Tally) -> None:
        """Refuse or warn of each analysis that would show one site's own totals."""
        plan, privacy = self._plan, self._plan.privacy
        must_hide = privacy.is_guarded and not privacy.shares_site_totals
        mostly_missing = site_totals.mostly_missing(plan, sites)
        for name in site_totals.in_empty_subgroups(plan, sites):
            self.refusals.setdefault(name, refusals.for_empty_subgroup(plan, name, left_out.rows))
        for exposure, names in site_totals.exposures(rows, self._exact, self._members, sites):
            if names and not must_hide and exposure.text not in self.site_exposures:
                self.site_exposures.append(exposure.text)
            for name in names:
                if must_hide and exposure.optional_release:
                    warning = f"{exposure.text}, so there are no metrics"
                    self.withheld[name][exposure.optional_release] = warning
                elif must_hide:
                    refusal = refusals.for_site_totals(
                        plan, name, exposure, left_out.cells, mostly_missing
                    )
                    self.refusals.setdefault(name, refusal)
                elif not privacy.shares_site_totals:
                    self.warnings[name].append(exposure.text)

    def skip_empty_tests(self, sites: Tally) -> None:
        """Skip the large sum that tests a table of effects, if no site has a row to test it on."""
        plan = self._plan
        testing = dict(zip(plan.populations, sites["has_rows"][:, 1], strict=True))
        for name, analysis in plan.analyses.items():
            if analysis.infers and not (analysis.is_tested and testing[analysis.schema.population]):
                self.withheld[name].setdefault(TEST_SUM, "")

    def _why_untested(self, cell: CountedCell) -> str:
        start = f"for min_count {self._plan.privacy.least}, the model is kept but was not tested"
        if cell.is_difference:
            return (
                f"{start}, since the rows that test it differ from another analysis's by too few "
                "people: give both the same rows with `where`"
            )
        columns = _columns_of([cell])
        for_columns = f" for {columns}" if columns else ""
        return (
            f"{start}, since the rows that test it have too few people{for_columns}: use fewer "
            "folds, a holdout, or other columns"
        )


def count_values(rows: SiteRows, settled: Counts, gate: Gate) -> Counts:
    """Return `settled` with all sites' counts of incomplete rows and of the values 0, 1 and 2.

    These counts are exact, so call this only after rows are left out and all sites have consented.
    """
    plan = rows.plan
    running = settled.running(plan)
    if gate.exact is None or not running:
        return settled
    uses = [use for use in plan.uses(running) if use.is_counted]
    populations = dict.fromkeys(plan.analyses[name].schema.population for name in running)
    strict = [each for each in populations if each.label and each.label.needs]
    own = [rows.cells[use].total().only(["coded"]) for use in uses]
    own.append(counts(lacking=[rows.rows_lacking[each] for each in strict]))
    *codes, lacking = gate.exact.sum("the counts of codes", Tally.joined(own)).split()
    return settled._replace(
        codes={use: total["coded"] for use, total in zip(uses, codes, strict=True)},
        incomplete_rows=dict(zip(strict, lacking["lacking"].tolist(), strict=True)),
    )


def warn_of(plan: Plan, settled: Counts) -> None:
    """Warn of rows left out, metrics withheld and site totals shown, if any analysis will run."""
    running = settled.running(plan)
    if not running:
        return
    texts = list(dict.fromkeys(text for texts in settled.warnings.values() for text in texts))
    texts += describe_left_out(plan, settled.left_out)
    for name in running:
        warnings = [text for text in settled.withheld.get(name, {}).values() if text]
        texts += [f"{name}: {text}" if name else text for text in warnings]
    for text in texts:
        events.warn(Topic.MODEL, text, WARNED)


def describe_left_out(plan: Plan, left_out: LeftOut) -> list[str]:
    """Return a sentence on the rows left out, if any. It is public, so it names no category."""
    if not left_out.rows:
        return []
    cells = refusals.broadest(left_out.cells)
    reasons = []
    rare = [cell for cell in cells if not (cell.is_difference or cell.is_of_groups)]
    if columns := _columns_of(rare):
        reasons.append(f"rare in {columns}")
    if any(cell.is_of_groups for cell in cells):
        reasons.append("in a group or site too small to have an intercept of its own")
    if any(cell.is_difference for cell in cells):
        reasons.append("among the few that only some analyses would use")
    min_count = plan.privacy.least
    rows = small_counts.format_count(left_out.rows, min_count)
    return [
        f"for min_count {min_count}, {rows} rows were left out of the whole study, as they were "
        f"{', or '.join(reasons) or 'too few'}"
    ]


def _columns_of(cells: Sequence[CountedCell]) -> str:
    traits = [trait for cell in cells for trait in (cell.trait_or_class, cell.second_trait)]
    names = dict.fromkeys(trait.column.name for trait in traits)
    return listed([quoted(name) for name in names if name])


def left_out_as_csv(left_out: LeftOut, table: DataTable) -> bytes:
    """List this site's rows that `min_count` left out. A file's first row of data is row 1."""
    lines: list[list[str | float | None]] = [["table", "row", "small_cell"]]
    for place, cell in sorted(left_out.own.items()):
        file, row = divmod(place, PLACES_PER_FILE)
        lines.append([table.file_name(file), row + 1, str(cell)])
    return to_csv(lines)
