"""The splines, interactions and weights of a logistic model, as all its fits share them.

The knots, the derived columns' means and scales, and the mean weight are found once, on the final
model's rows. The folds reuse them, because a fold's own totals could set a few people apart. None
depends on an outcome, so a fold's model still knows nothing of its test rows' classes.
"""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.analyses import pooled, weights
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.derived_terms import DerivedColumns, DerivedTerms
from p2p_gnb.analyses.weights import Weighting
from p2p_gnb.batch import Rows
from p2p_gnb.config.schema import Schema
from p2p_gnb.sections import Medium, Section
from p2p_gnb.stats.moments import Summary


class Preparation(NamedTuple):
    """What turns a site's rows into those that are fitted. By default it changes nothing."""

    derived: DerivedColumns = DerivedColumns()
    weighting: Weighting | None = None

    @classmethod
    def find(
        cls, cohort: Cohort, schema: Schema, terms: DerivedTerms, summary: Summary
    ) -> "Preparation":
        """Check any weights and place any knots, with the other members."""
        rows = cohort.rows(pooled.MOMENTS_SUM)
        weighting = None
        if schema.weights:
            n_rows = summary.rows.sum()
            weighting = weights.check(cohort, schema, rows, n_rows, weights.SAMPLING_HINT)
        expansion = terms.expansion(cohort, rows, schema, summary)
        return cls(DerivedColumns.summed(cohort, rows, expansion), weighting)

    @property
    def mean_weight(self) -> float:
        """The number by which `rows` divides the weights."""
        return self.weighting.mean if self.weighting else 1.0

    def rows(self, rows: Rows) -> Rows:
        """Return the rows with their derived columns, and with weights that average about 1."""
        return self.derived.added_to_rows(weights.scaled(rows, self.mean_weight))

    def sections(self, schema: Schema) -> Iterator[Section]:
        """Yield the report's account of any weights."""
        if not self.weighting:
            return
        lead = (
            f"{self.weighting.note(schema)} Rows without a weight are left out. Only the loss is "
            "weighted: the features are standardised, and the test metrics are computed, without "
            "weights. As in scikit-learn, doubling every weight is the same as doubling `C`, and "
            f"these weights average {self.mean_weight:.4g}."
        )
        yield Section("weights", "Weights", lead, medium=Medium.BOTH)
