"""How many rows each condition of `where` removed, over all members; and the formulas."""

from itertools import accumulate
from operator import sub

from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Cell, Content, Medium, Section, Table
from p2p_gnb.site.members import Members
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.stats.tally import counts

_LEAD = "A row is counted under the first condition that it fails, and a gap fails a condition."


def count(data: SiteData, members: Members) -> list[Section]:
    """Return the account for the report, which is the same at every member."""
    where, privacy = data.study.schema.where, data.study.privacy
    if not where:
        return []
    conditions = [Cell(condition.text, code=True) for condition in where]
    if privacy.epsilon:  # nothing exact may be sent
        lead = "With epsilon nothing exact is sent, so the rows that these removed are not counted."
        return [_section(lead, Table(["Condition"], [[each] for each in conditions], "words"))]
    own = [data.losses.rows, *(data.losses.removed[place] for place in range(len(where)))]
    read, *removed = members.count("the eligible rows", counts(rows=own))["rows"].tolist()
    return [_account(conditions, read, removed, privacy.min_count or 0)]


def formulas(schema: Schema) -> list[Section]:
    lines: list[list[str | Cell]] = [
        [each.name, Cell(each.formula.text, code=True)]
        for each in schema.with_label
        if each.formula
    ]
    table = Table(["Column", "Formula"], lines, "words")
    return [Section("formulas", "Columns that are worked out", "", [table])] if lines else []


def _account(conditions: list[Cell], read: int, removed: list[int], least: int) -> Section:
    def shown(rows: int) -> str:
        return f"fewer than {least}" if 0 < rows < least else f"{rows:,}"

    left = [*accumulate(removed, sub, initial=read)]
    lines: list[list[str | Cell]] = [
        [condition, shown(rows)] for condition, rows in zip(conditions, removed, strict=True)
    ]
    if not any(0 < rows < least for rows in (*removed, left[-1])):
        lines.insert(0, ["All rows", ""])
        lines = [[*line, shown(rows)] for line, rows in zip(lines, left, strict=True)]
        return _section(_LEAD, Table(["Condition", "Rows removed", "Rows left"], lines))
    # The eligible rows can be read elsewhere in the report, so it is the others that must go.
    note = (
        f"Eligible rows: {shown(left[-1])}. For min_count, the rows before each condition are not "
        "shown, since subtracting them would give back a small count."
    )
    return _section(_LEAD, Table(["Condition", "Rows removed"], lines), note)


def _section(lead: str, *content: Content) -> Section:
    return Section("eligibility", "Who is eligible", lead, content, Medium.BOTH)
