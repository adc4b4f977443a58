"""Uncorrelated combinations of the terms, in which the fit is made.

The normal equations square the terms' condition number, and so can lose every digit without a sign.
Here they serve only to find these combinations, and the terms that have none. Later sums are over
the combinations, so they are well conditioned, however roughly those were found. This is Cholesky
QR, done twice. Every member works it out, so it uses only `+ - * /` and square roots.
"""

import math
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.linear.terms import ROUNDING, Term, Terms
from p2p_gnb.batch import Batch, Floats
from p2p_gnb.stats.linear.design import Design
from p2p_gnb.stats.linear.objective import symmetric, upper_half
from p2p_gnb.stats.portable import total
from p2p_gnb.stats.reals import Reals
from p2p_gnb.stats.release import Release

NAME = "products"

_COLLINEAR = 1e-12  # of the squared size of a combination's parts: what must be left of them


class Basis(NamedTuple):
    """`rows` is (combinations, inputs), with any constant first.

    Each of the `aliases` is a term, and its combination with earlier ones that is 0 in every row.
    """

    rows: Floats
    aliases: list[tuple[Term, Floats]]

    @property
    def tol(self) -> float:
        """As small a gradient as rounding allows, which is larger if terms are nearly collinear."""
        return 1e-12 + 1e-14 * float(np.abs(self.rows).max(initial=0))


def release(inputs: int) -> Release:
    return Release(NAME, ("the sum of the product of each two terms",), inputs * (inputs + 1) // 2)


def find(cohort: Cohort, terms: Terms, rows: float) -> Basis:
    own = methodcaller("reduce", partial(_products, terms.design, rows))
    return of_products(terms, symmetric(cohort.total(NAME, Reals(own))))


def of_products(terms: Terms, products: Floats) -> Basis:
    """`products` are the mean products of the inputs, under any weights."""
    used, (centre, scale) = terms.used, terms.by_input()
    least = _COLLINEAR * products.diagonal() + np.square(ROUNDING * centre / scale)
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
    return Basis(work[kept, len(used) :], aliases)


def _products(design: Design, rows: float, batch: Batch) -> Floats:
    found = np.zeros((design.size,) * 2)
    for _, x in design.slices(batch.values):
        found += x @ x.T
    return upper_half(found) / rows
