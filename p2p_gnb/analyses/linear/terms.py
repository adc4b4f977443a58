"""A regression's terms: the inputs of a design, less the reference categories and any exposure."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.effects import INTERCEPT
from p2p_gnb.analyses.rounds import MAX_INPUTS
from p2p_gnb.batch import Array, Floats
from p2p_gnb.federation.element import Element
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.linear.design import Design, inputs_of, terms_of
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import quoted

ROUNDING = 1e-14  # of a value, which may have been through a formula

# What is left of a combination of terms, over the squared size of its parts. Below the first, the
# products cannot tell it from nothing. Below the second, it is nothing but rounding.
_COLLINEAR, ALIASED = 1e-12, 1e-18


class Term(NamedTuple):
    """`place` is its input in the design. The intercept has no `feature`."""

    name: str
    place: int
    feature: str = ""


def refuse_unwieldy(entry: Element, schema: Schema) -> None:
    if (count := inputs_of(schema)) > MAX_INPUTS:
        raise entry.error(
            f"this regression has {count - 1:,} numbers and categories, and the limit is "
            f"{MAX_INPUTS - 1}",
            "list fewer `features`, or merge categories",
        )
    names = Counter([INTERCEPT, *terms_of(schema)])
    if twice := [quoted(name) for name, count in names.items() if count > 1]:
        hint = "give its column another `name` in the schema, with the present one in `aliases`"
        raise entry.error(f"two terms would be named {twice[0]}", hint)


def terms_in(design: Design, exposure: str | None) -> list[Term]:
    """Without the intercept."""
    names, starts = terms_of(design.schema), design.starts.tolist()
    return [
        Term(names[place], place, feature.name)
        for feature, start, end in zip(design.schema.features, starts, starts[1:], strict=False)
        for place in range(start, end)
        if feature.name != exposure
        if not (feature.categories and place == start + feature.reference_place)
    ]


def varying(summary: Summary) -> Array:
    """Mark the numbers that differ between rows by more than rounding."""
    spread = np.sqrt(summary.overall_variance)
    return np.asarray(spread > 10 * ROUNDING * np.abs(summary.overall_mean))


def rounded(mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
    """A centre and a scale of so few bits that standardising by them loses hardly any digit."""
    scale = np.ldexp(1.0, np.frexp(np.sqrt(variance))[1])
    return np.where(variance > 0, np.rint(mean / scale * 16) * scale / 16, mean), scale


class Terms(NamedTuple):
    """`each` starts with any intercept. `dropped` says why each of some cannot be estimated.

    `people` has the rows in each category, by its name as a term.
    """

    design: Design
    exposure: str | None
    each: list[Term]
    dropped: dict[Term, str]
    people: dict[str, int]

    @classmethod
    def of(cls, schema: Schema, summary: Summary, exposure: str | None, intercept: bool) -> "Terms":
        """A reference that no row has gives way to the first category that some have, as in R."""
        features, numbers = [*schema.features], slice(len(schema.numeric))
        for place, by_class in zip(schema.categorical, summary.categories, strict=True):
            column, seen = features[place], by_class.sum(axis=0) > 0
            if not seen[column.reference_place]:
                features[place] = column._replace(reference=column.category_names[seen.argmax()])
        mean, variance = summary.overall_mean[numbers], summary.overall_variance[numbers]
        design = Design(schema._replace(features=(*features,)), *rounded(mean, variance))
        counts, numeric = design.category_counts(summary), design.starts[schema.numeric].tolist()
        varies = counts > 0
        varies[numeric] = varying(summary)[numbers]
        names = enumerate(terms_of(schema))
        named = {name: int(counts[place]) for place, name in names if place not in numeric}
        each = terms_in(design, exposure)
        dropped = {
            term: "no complete row has it" if term.name in named else "it never varies"
            for term in each
            if not varies[term.place]
        }
        if intercept:
            each.insert(0, Term(INTERCEPT, design.size - 1))
        return cls(design, exposure, each, dropped, named)

    @property
    def schema(self) -> Schema:
        return self.design.schema

    @property
    def exposure_place(self) -> int | None:
        names = [feature.name for feature in self.schema.features]
        return names.index(self.exposure) if self.exposure else None

    @property
    def used(self) -> list[Term]:
        return [term for term in self.each if term not in self.dropped]

    @property
    def unseen(self) -> list[str]:
        return [name for name, rows in self.people.items() if not rows]

    def by_input(self) -> tuple[Floats, Floats]:
        """Return each input's centre and scale. A category's are 0 and 1, as are the constant's."""
        design = self.design
        centre, scale = np.zeros(design.size), np.ones(design.size)
        places = design.starts[self.schema.numeric]
        centre[places], scale[places] = design.mean, design.scale
        return centre, scale

    def negligible(self, sizes: Floats, share: float) -> Floats:
        """Return, by input, a share of its mean square plus the rounding of its values."""
        centre, scale = self.by_input()
        return np.asarray(share * sizes + np.square(ROUNDING * (1 + np.abs(centre / scale))))


class Basis(NamedTuple):
    """Uncorrelated combinations of the terms, in which the fit is made.

    The normal equations square the terms' condition number, and so can lose every digit without a
    sign. Here they serve only to find these combinations. Later sums are over those, so they are
    well conditioned, however roughly they were found: this is Cholesky QR, done twice. Every member
    works it out, so it uses only `+ - * /` and square roots.

    `rows` is (combinations, inputs), with any constant first.
    Each of the `aliases` is a term, and its combination with earlier ones that is 0 in every row,
    or nearly so. `sizes` are the inputs' mean squares.
    """

    rows: Floats
    aliases: list[tuple[Term, Floats]]
    sizes: Floats

    @classmethod
    def of(cls, terms: Terms, products: Floats) -> "Basis":
        """`products` are the mean products of the inputs, under any weights."""
        used, sizes = terms.used, products.diagonal()
        least = terms.negligible(sizes, _COLLINEAR)
        places = [term.place for term in used]
        # Elimination leaves, beside each term's products, the combination that they are now of.
        work = np.hstack([products[np.ix_(places, places)], np.eye(len(products))[places]])
        kept, aliases = [], []
        for i, term in enumerate(used):
            line, left = work[i], work[i, i]
            if left <= total(np.square(line[len(used) :]) * least):
                aliases.append((term, line[len(used) :]))
                continue
            line /= math.sqrt(left)
            work[i + 1 :] -= line[i + 1 : len(used), None] * line
            kept.append(i)
        return cls(work[kept, len(used) :], aliases, sizes)

    @property
    def tol(self) -> float:
        """As small a gradient as rounding allows, which is larger if terms are nearly collinear."""
        return 1e-12 + 1e-14 * float(np.abs(self.rows).max(initial=0))
