"""What a site would add to a run, for its own eyes: its classes, and each column in brief."""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.federation.schema import Schema, explained
from p2p_gnb.sections import Table
from p2p_gnb.site.check import Finding
from p2p_gnb.site.node import Node
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.site.rows.first_pass import Wanted
from p2p_gnb.stats.moments import Moments, summarise
from p2p_gnb.stats.release import Side
from p2p_gnb.tables import table as tables
from p2p_gnb.text import quoted


class Brief(NamedTuple):
    """`figures` are the lowest value, the mean and the highest, of a number that has any."""

    name: str
    known: int
    is_constant: bool
    figures: tuple[float, ...] = ()


class Contribution(NamedTuple):
    tables: list[Table]
    suspicions: list[Finding]


def read(node: Node, table: tables.Table) -> tuple[SiteData, Contribution]:
    """Read as a run would."""
    study, schema = node.study, Schema(None, node.study.schema.columns)
    own = node.read(table, also=[wanted := Wanted(schema, Side.ALL, Moments(schema))])
    tallied = own.tallied(wanted)
    assert tallied
    summary = summarise(schema, tallied.total())
    rows, briefs = int(summary.rows.sum()), {}
    for place, (known, mean, sd) in zip(schema.numeric, summary.samples(), strict=True):
        low, high = own.extremes.ends[:, place]
        figures = (low, mean, high) if known else ()
        briefs[place] = Brief(schema.features[place].name, int(known), not sd, figures)
    for place, (people,) in zip(schema.categorical, summary.categories, strict=True):
        name = schema.features[place].name
        briefs[place] = Brief(name, int(people.sum()), (people > 0).sum() == 1)
    columns = [briefs[place] for place in sorted(briefs)]
    lines = [
        [c.name, f"{rows - c.known:,}", *([f"{x:.6g}" for x in c.figures] or [""] * 3)]
        for c in columns
    ]
    shown = [Table(["column", "gaps", "lowest", "mean", "highest"], lines)]
    if (label := explained(study.main_outcome)) and label.categories:
        heading = f"{'training rows' if study.trains else 'rows'}{study.qualifier}"
        by_class = zip(label.categories, own.class_rows, strict=True)
        shown.insert(0, Table(["class", heading], [[c.name, f"{n:,}"] for c, n in by_class]))
    return own, Contribution(shown, [*_suspicions(columns, rows)])


def _suspicions(columns: list[Brief], rows: int) -> Iterator[Finding]:
    for name, known, is_constant, _ in columns:
        if rows and not known:
            yield Finding(f"{quoted(name)} is missing in every row", "was it exported?")
        elif known > 1 and is_constant:
            hint = (
                "if that value marks a gap, list it under `missing` in peers.yaml; if it marks "
                "this site, it shows this site's own totals"
            )
            yield Finding(f"{quoted(name)} is constant: the same in every row", hint)
