"""Uncorrelated combinations of the terms, in which the fit is made.

The normal equations square the terms' condition number, and so can lose every digit without a sign.
Here they serve only to find these combinations, and the terms that have none. Later sums are over
the combinations, so they are well conditioned, however roughly those were found. This is Cholesky
QR, done twice. Every member works it out, so it uses only `+ - * /` and square roots.
"""

import math
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear.checks import Unfit, chief, named
from p2p_gnb.analyses.linear.family import Family
from p2p_gnb.analyses.linear.terms import ROUNDING, Term, Terms
from p2p_gnb.batch import Floats, Rows
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.reals import FINE_BYTES, Reals
from p2p_gnb.stats.release import Release
from p2p_gnb.text import quoted

_RESIDUALS = "residuals of collinear terms"

# What is left of a combination of terms, over the squared size of its parts. Below the first, the
# products cannot tell it from nothing. Below the second, it is nothing but rounding.
_COLLINEAR, _ALIASED = 1e-12, 1e-18


class Basis(NamedTuple):
    """`rows` is (combinations, inputs), with any constant first.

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
        least = _negligible(terms, sizes, _COLLINEAR)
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


def release_of_residuals(inputs: int) -> Release:
    return Release(_RESIDUALS, ("whether any collinear terms are exactly so",), inputs)


def without_aliases(cohort: Cohort, terms: Terms, family: Family, basis: Basis) -> Terms:
    """Drop each term that follows from earlier ones, as R does.

    A term that only nearly follows has an estimate, which would be lost by dropping it and cannot
    be computed here, so it is refused. The products cannot tell the two apart; the rows can.
    """
    if not basis.aliases:
        return terms
    combinations = np.array([combination for _, combination in basis.aliases])

    def own(rows: Rows) -> Floats:
        return family.likelihood.products(rows, combinations).diagonal() / family.size

    left = cohort.total(_RESIDUALS, Reals(np.zeros(len(combinations)), own, FINE_BYTES))
    where = family.aliased
    least, dropped = _negligible(terms, basis.sizes, _ALIASED), dict(terms.dropped)
    for (term, combination), square in zip(basis.aliases, left, strict=True):
        others = named(name for name in chief(terms, combination, 1e-3) if name != term.name)
        if square > total(np.square(combination) * least):
            raise Unfit.of(
                "nearly collinear terms",
                f"{quoted(term.name)} all but follows from {others or 'the intercept'}{where}",
                "leave one of those out of `features`; to fit high powers, first centre the "
                "number, as in `(year - 2010) ** 3`",
            )
        dropped[term] = (f"it follows from {others}" if others else "it never varies") + where
    return terms._replace(dropped=dropped)


def _negligible(terms: Terms, sizes: Floats, share: float) -> Floats:
    """Return, by input, a share of its mean square plus the rounding of its values."""
    centre, scale = terms.by_input()
    return np.asarray(share * sizes + np.square(ROUNDING * (1 + np.abs(centre / scale))))
