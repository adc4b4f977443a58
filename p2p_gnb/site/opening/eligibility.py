"""How many rows `where` and `min_count` removed, over all members; and the formulas."""

from itertools import accumulate
from operator import sub

from p2p_gnb.batch import PLACES_PER_FILE
from p2p_gnb.csv_text import to_csv
from p2p_gnb.federation.schema import Schema
from p2p_gnb.sections import Cell, Content, Medium, Section, Table
from p2p_gnb.site.members import Members
from p2p_gnb.site.opening.census import Census
from p2p_gnb.stats.small_counts import shown
from p2p_gnb.stats.tally import counts
from p2p_gnb.tables import table as tables

_LEAD = "A row is counted under the first condition that it fails. A missing value fails one."


def count(census: Census, members: Members) -> list[Section]:
    """Return the account for the report, which is the same at every member."""
    where, privacy, losses = census.study.schema.where, census.study.privacy, census.data.losses
    if not (where or census.kept.rows):
        return []
    conditions = [Cell(condition.text, code=True) for condition in where]
    if privacy.epsilon:  # nothing exact may be sent
        lead = "With epsilon nothing exact is sent, so the rows that these removed are not counted."
        return [_section(lead, Table(["Condition"], [[each] for each in conditions], "words"))]
    own = [losses.rows, *(losses.removed[place] for place in range(len(where)))]
    read, *removed = members.count("the eligible rows", counts(rows=own))["rows"].tolist()
    if census.kept.rows:
        conditions.append(Cell(f"in no small cell (min_count {privacy.least})"))
        removed.append(census.kept.rows)
    return [_account(conditions, read, removed, privacy.least)]


def own_left_out(census: Census, table: tables.Table) -> bytes:
    """List this site's rows that `min_count` left out. A file's first row of data is row 1."""
    lines: list[list[str | float | None]] = [["table", "row", "small_cell"]]
    for place, cell in sorted(census.kept.own.items()):
        file, row = divmod(place, PLACES_PER_FILE)
        lines.append([table.file_name(file), row + 1, str(cell)])
    return to_csv(lines)


def formulas(schema: Schema) -> list[Section]:
    lines: list[list[str | Cell]] = [
        [each.name, Cell(each.formula.text, code=True)]
        for each in schema.with_label
        if each.formula
    ]
    table = Table(["Column", "Formula"], lines, "words")
    return [Section("formulas", "Columns that are worked out", "", [table])] if lines else []


def _account(conditions: list[Cell], read: int, removed: list[int], least: int) -> Section:
    left = [*accumulate(removed, sub, initial=read)]
    lines: list[list[str | Cell]] = [
        [condition, shown(rows, least)] for condition, rows in zip(conditions, removed, strict=True)
    ]
    if not any(0 < rows < least for rows in (*removed, left[-1])):
        lines.insert(0, ["All rows", ""])
        lines = [[*line, shown(rows, least)] for line, rows in zip(lines, left, strict=True)]
        return _section(_LEAD, Table(["Condition", "Rows removed", "Rows left"], lines))
    # The eligible rows can be read elsewhere in the report, so it is the others that must go.
    note = (
        f"Eligible rows: {shown(left[-1], least)}. The rows before each condition are not shown, "
        "since subtracting them would give back a small count."
    )
    return _section(_LEAD, Table(["Condition", "Rows removed"], lines), note)


def _section(lead: str, *content: Content) -> Section:
    return Section("eligibility", "Who is eligible", lead, content, Medium.BOTH)
