"""Checking that a column means the same thing at every site: the same unit, and the same codes.

Each site compares its own moments with the total less its own part. It has both already, so nothing
is sent for this. A study adds one sum at the end, from which the members learn only in which
columns some site saw a difference.
"""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.config.schema import Column, Population, Schema, as_outcome
from p2p_gnb.evaluation import drift
from p2p_gnb.node.counting import WARNED, Counts
from p2p_gnb.node.gate import Gate
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.sections import Lines, Section
from p2p_gnb.stats import distributions
from p2p_gnb.stats.distributions import Sample
from p2p_gnb.stats.moments import Summary, summarise
from p2p_gnb.stats.tally import Part, Tally
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted, listed, quoted

_PRIME = 2**61 - 1
_FLAG_BYTES = 18


class Mismatch(NamedTuple):
    """A column whose unit or coding differs. `warning` is "" if another site may be at fault."""

    column: str
    warning: str = ""


class ColumnComparison:
    """Compares this site's columns with the other sites', and remembers those that differ."""

    def __init__(self, rows: SiteRows, counts: Counts) -> None:
        self._plan = rows.plan
        self._rows = rows
        self._counts = counts
        self._mismatches = dict(rows.drifts)  # each column's warning, which may be empty
        self._compared: set[str] = set()

    def compare(self, analysis: str, schema: Schema, own: Tally, total: Tally) -> None:
        """Warn of the columns that differ, given this site's `Moments` and all members'.

        Each column is judged once, and if some analysis allows, on all rows and within classes.
        """
        skipped = set(self._compared)
        population = self._plan.analyses[analysis].schema.population
        for use in self._plan.uses():
            if _fitness(use.population) > _fitness(population):
                skipped.update(column.name for column in use.query.columns)
        names = [feature.name for feature in schema.features if feature.name not in skipped]
        if not names:
            return
        self._compared.update(names)
        here, there = summarise(schema, own), summarise(schema, total - own)
        mismatches = list(self._numeric_mismatches(analysis, schema, here, there))
        mismatches += _category_mismatches(schema, here, there)
        skipped.update(self._mismatches)
        new = {column: warning for column, warning in mismatches if column not in skipped}
        self._mismatches |= new
        drift.warn_about_columns(
            Topic.SITE, {column: warning for column, warning in new.items() if warning}
        )
        unclear = [column for column, warning in new.items() if not warning]
        if unclear and self._plan.is_one_model:
            events.warn(Topic.MODEL, some_site_differs(unclear), WARNED)

    def _numeric_mismatches(
        self, analysis: str, schema: Schema, own: Summary, others: Summary
    ) -> Iterator[Mismatch]:
        index_of = {column.name: i for i, column in enumerate(self._plan.schema.columns)}
        codes = self._code_counts(analysis)
        ends = self._rows.extremes.ends.T.tolist()
        rows_at_ends = self._rows.extremes.rows_at_ends.T.tolist()
        # The extremes are the whole table's, and may lie far outside a subgroup.
        is_subgroup = bool(self._plan.analyses[analysis].schema.conditions)
        columns = [schema.features[index] for index in schema.numeric]
        by_class_mix = _explained_by_class_mix(schema, own, others)
        for column, here, there, is_explained in zip(
            columns, own.samples(), others.samples(), by_class_mix, strict=True
        ):
            index = index_of[column.name]
            for value, rows in zip(ends[index], rows_at_ends[index], strict=True):
                if not is_subgroup and distributions.is_missing_code(value, rows, here, there):
                    yield _missing_code(column, value, counted(rows, "row"), there)
                    break
            else:
                if not is_explained:
                    yield from _compare_numbers(column, here, there, *codes[column.name])

    def _code_counts(self, analysis: str) -> dict[str, tuple[list[int], list[int]]]:
        """Return how many 0s, 1s and 2s each numeric column has here, and at the other sites."""
        use = next(iter(self._plan.uses([analysis])))
        own = self._rows.cells[use].total()["coded"]
        others = self._counts.codes[use] - own
        names = [column.name for column in use.query.columns if not column.categories]
        return dict(zip(names, zip(own.T.tolist(), others.T.tolist(), strict=True), strict=True))

    def differing_anywhere(self, gate: Gate) -> list[str]:
        """Return the columns that some member found to differ. All members must call this."""
        if self._plan.is_one_model or gate.exact is None:
            return []
        names = [column.name for column in self._plan.schema.with_label]
        flags = np.array([_flag(name in self._mismatches) for name in names], object)
        total = gate.exact.sum("the columns that differ", Tally(flags=Part(flags, _FLAG_BYTES)))
        differing = [name for name, n in zip(names, total["flags"], strict=True) if n % _PRIME]
        if differing:
            events.warn(Topic.MODEL, some_site_differs(differing), WARNED)
        return differing

    def sections(self, schema: Schema) -> Iterator[Section]:
        """Yield a section for this site's own report, if any of these columns differ."""
        names = [column.name for column in schema.columns if column.name in self._mismatches]
        lines = [self._mismatches[name] for name in names if self._mismatches[name]]
        unclear = [name for name in names if not self._mismatches[name]]
        if unclear and self._plan.is_one_model:
            lines.append(some_site_differs(unclear))
        if lines:
            content = [Lines([f"{line[0].upper()}{line[1:]}." for line in lines])]
            yield Section("columns", "Do the columns mean the same?", "", content, local=True)


def _fitness(population: Population) -> tuple[bool, bool]:
    """Rank a set of rows by how well a column can be judged on it."""
    return not population.conditions, bool(as_outcome(population.label))


def some_site_differs(columns: Sequence[str]) -> str:
    """Return the warning that some unnamed site has another unit or coding in these columns."""
    return (
        f"some site seems to differ in {listed([quoted(name) for name in columns])}, by a unit, a "
        "coding or a missing-value code: before trusting the results, compare the ranges that "
        "`p2p-gnb check` shows"
    )


def _flag(is_raised: bool) -> int:
    """Return a random number that is a multiple of the prime unless the flag is raised.

    A total of these says whether any member raised its flag, and hides how many did.
    """
    multiple = int.from_bytes(os.urandom(8)) * _PRIME
    residue = 1 + int.from_bytes(os.urandom(8)) % (_PRIME - 1)
    return multiple + residue if is_raised else multiple


def _explained_by_class_mix(schema: Schema, own: Summary, others: Summary) -> list[bool]:
    """Return, for each numeric column, whether the mix of classes may explain this site's mean."""
    if not as_outcome(schema.label):
        return [False] * len(schema.numeric)
    weights = own.known * (others.known >= 3)
    comparable = weights.sum(axis=0)
    within = (weights * (own.mean - others.mean)).sum(axis=0) / np.maximum(comparable, 1)
    shrinks = 2 * np.abs(within) < np.abs(own.overall_mean - others.overall_mean)
    is_incomparable = 2 * comparable < own.known.sum(axis=0)
    return list((shrinks | is_incomparable).tolist())


def _compare_numbers(
    column: Column, here: Sample, there: Sample, own_codes: list[int], other_codes: list[int]
) -> Iterator[Mismatch]:
    """Yield any mismatch of unit or coding in a numeric column. The codes count 0s, 1s and 2s."""
    own = [*own_codes, here.people - sum(own_codes)]  # and last, all its other values
    others = [*other_codes, there.people - sum(other_codes)]
    nonzero_here, nonzero_there = here.without(own[0]), there.without(others[0])
    if distributions.has_zeros_for_missing(own, others, nonzero_there):
        yield _missing_code(column, 0, f"{own[0] / here.people:.0%} of its values", nonzero_there)
    elif not (own[-1] and others[-1]) and distributions.has_another_coding(own, others):
        yield _other_coding(column, f"it has {here} here and {there} at the other sites")
    elif distributions.has_another_unit(nonzero_here, nonzero_there):
        text = drift.unit_warning(column, nonzero_here, nonzero_there, "at the other sites")
        text += " (comparing that run with this one would reveal this site's total of the column)"
        yield Mismatch(column.name, text)
    elif distributions.some_have_another_unit(nonzero_here, nonzero_there):
        yield Mismatch(column.name)


def _category_mismatches(schema: Schema, own: Summary, others: Summary) -> Iterator[Mismatch]:
    is_comparable = ((own.rows > 0) & (others.rows > 0)) | (not as_outcome(schema.label))
    tables = zip(schema.categorical, own.categories, others.categories, strict=True)
    for index, own_by_class, others_by_class in tables:
        column = schema.features[index]
        here = own_by_class[is_comparable].sum(axis=0)
        there = others_by_class[is_comparable].sum(axis=0)
        if distributions.has_another_coding(here.tolist(), there.tolist()):
            only_here = np.flatnonzero((here != 0) & (there == 0))
            names = [quoted(column.categories[i].name) for i in only_here]
            yield _other_coding(column, f"only this site has {listed(names, 4)}")


def _missing_code(column: Column, value: float, how_often: str, others: Sample) -> Mismatch:
    return Mismatch(
        column.name,
        f"{quoted(column.name)} is {value:g} in {how_often} here, while the other sites have "
        f"{others}: if that marks a missing value, give the column `missing: [{value:g}]` in "
        "peers.yaml",
    )


def _other_coding(column: Column, evidence: str) -> Mismatch:
    return Mismatch(
        column.name,
        f"{quoted(column.name)} may be coded differently at this site: {evidence}; if so, recode "
        "it with --convert, or map the codes under `categories` in peers.yaml",
    )
