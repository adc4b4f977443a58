"""The flow of patients: the rows that were read, removed and eligible, and each analysis's rows.

It is public, so under `min_count` no count from 1 to k-1 is shown, or follows by subtraction. Each
analysis states its own rows in its chapter, so it is the totals before them that must be hidden.
"""

from collections.abc import Sequence
from typing import NamedTuple

from p2p_gnb.config.schema import Schema
from p2p_gnb.node.counting import Counts
from p2p_gnb.node.gate import Gate
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.output.chapters import Chapter
from p2p_gnb.sections import Cell, Content, Medium, Section, Table
from p2p_gnb.stats.small_counts import HIDDEN, format_count
from p2p_gnb.stats.tally import counts


class Flow(NamedTuple):
    """The rows that all sites read, and those that each condition then removed."""

    conditions: Sequence[Cell]
    read: int | None  # None with noise, since nothing is then counted
    removed: Sequence[int] = ()
    least: int = 1  # a count under this is small

    def section(self, chapters: Sequence[Chapter]) -> Section:
        """Return the account of these rows, which for a study goes on to each analysis's rows."""
        if self.read is None:
            lead = (
                "With epsilon nothing exact is sent, so the rows that these removed are not "
                "counted."
            )
            table = Table(["Condition"], [[condition] for condition in self.conditions], "words")
            return Section("eligibility", "Who is eligible", lead, [table], Medium.BOTH)

        eligible = self.read - sum(self.removed)
        is_hidden = self._leaves_a_few(eligible, chapters)
        content = self._eligibility(self.read, HIDDEN if is_hidden else self._shown(eligible))
        lead = ""
        if self.conditions:
            lead = (
                "A row is counted under the first condition that it fails. A missing value fails "
                "one."
            )
        if not chapters[0].name:
            return Section("eligibility", "Who is eligible", lead, content, Medium.BOTH)
        content.append(self._analyses(chapters, eligible if is_hidden else None))
        return Section("eligibility", "Flow of patients", lead, content, Medium.BOTH)

    def _shown(self, rows: int) -> str:
        return format_count(rows, self.least)

    def _leaves_a_few(self, eligible: int, chapters: Sequence[Chapter]) -> bool:
        """Return whether the eligible rows, less an analysis's or some subgroups', are a few."""
        used = [chapter.rows for chapter in chapters if chapter.rows is not None]
        if any(0 < eligible - rows < self.least for rows in used):
            return True
        if eligible in used:  # the number is then public, and the guard compares that analysis
            return False
        # Subgroups may add up to all but a few, as men and women do if one sex is unknown.
        sums = {0}
        for chapter in chapters:
            if chapter.conditions and chapter.rows:
                sums |= {total + chapter.rows for total in sums if total + chapter.rows < eligible}
        return eligible - max(sums) < self.least and max(sums) > 0

    def _eligibility(self, read: int, eligible: str) -> list[Content]:
        """Return the steps from the rows read to the `eligible` rows, as those may be shown."""
        steps = list(zip(self.conditions, self.removed, strict=True))
        lines: list[list[str | Cell]]
        has_small = any(0 < rows < self.least for rows in (*self.removed, read - sum(self.removed)))
        if has_small or eligible == HIDDEN:
            lines = [[condition, self._shown(rows), HIDDEN] for condition, rows in steps]
            lines.insert(0, ["Rows read", "", HIDDEN])
            notes = [f"A count is shown as {HIDDEN} if subtracting it would give a small count."]
        else:
            left = read
            lines = [["Rows read", "", self._shown(left)]]
            for condition, rows in steps:
                left -= rows
                lines.append([condition, self._shown(rows), self._shown(left)])
            notes = []
        lines.append(["Eligible rows", "", eligible])
        if not steps:
            return [Table(["Step", "Rows"], [[name, rows] for name, _, rows in lines]), *notes]
        return [Table(["Step", "Rows removed", "Rows left"], lines), *notes]

    def _analyses(self, chapters: Sequence[Chapter], hidden: int | None) -> Table:
        """Return the table of each analysis's rows, in which the count `hidden` is not shown."""
        header = ["Analysis", "Kind", "Conditions", "Rows used"]
        lines: list[list[str | Cell]] = []
        for chapter in chapters:
            if chapter.failure:
                rows = "no result"
            elif chapter.rows is None:
                rows = "–"
            else:
                rows = HIDDEN if chapter.rows == hidden else self._shown(chapter.rows)
            lines.append([chapter.name, chapter.subject, chapter.conditions_cell, rows])
        return Table(header, lines, text_columns=3).without_empty_columns()


def count(rows: SiteRows, settled: Counts, gate: Gate) -> Flow | None:
    """Sum the rows that were read and that `where` removed, if the report is to show them.

    It does if any row may have been removed, and for a study that gives a paper's tables.
    """
    plan, left_out = rows.plan, settled.left_out.rows
    where = plan.schema.where
    conditions = [Cell(condition.text, code=True) for condition in where]
    if gate.exact is None:
        return Flow(conditions, None) if where else None
    has_tables = any(plan.analyses[name].writes_table for name in settled.running(plan))
    if not (where or left_out or (has_tables and not plan.is_one_model)):
        return None
    own = [rows.losses.rows, *(rows.losses.removed[i] for i in range(len(where)))]
    read, *removed = gate.exact.sum("the eligible rows", counts(rows=own))["rows"].tolist()
    if left_out:
        conditions.append(Cell(f"not in a small cell (min_count {plan.privacy.least})"))
        removed.append(left_out)
    return Flow(conditions, read, removed, settled.min_rows)


def formula_sections(schema: Schema) -> list[Section]:
    """Return the report's list of the columns that come from formulas, if there are any."""
    lines: list[list[str | Cell]] = [
        [column.name, Cell(column.formula.text, code=True)]
        for column in schema.with_label
        if column.formula
    ]
    table = Table(["Column", "Formula"], lines, "words")
    return [Section("formulas", "Columns that are worked out", "", [table])] if lines else []
