"""Gradient-boosted trees: `kind: trees`.

`fitting` has the steps of a fit. There are three ways to choose the splits, each in its own file:
`proposed_splits` is the default, `pooled_splits` is exact but reveals much, and `random_splits` is
used with `epsilon`. Numba is needed for training only, so `fitting` is imported late.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self

from p2p_gnb.analyses import outcomes, pooled
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.trees import edges
from p2p_gnb.analyses.trees.model import STOPPED_EARLY, TreesModel
from p2p_gnb.analyses.trees.sections import report_sections
from p2p_gnb.analyses.trees.settings import TreeSettings, min_site_rows, read_settings
from p2p_gnb.analyses.trees.tree import POOLED, PROPOSED, RANDOM
from p2p_gnb.config.element import Element, Fields
from p2p_gnb.config.schema import Schema
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.release import Query, Release
from p2p_gnb.util import extras
from p2p_gnb.util.text import counted

# A site with fewer rows than this many times `min_site_rows` proposes mostly poor trees.
_SMALL_SITE = 5


@dataclass(frozen=True)
class Trees(TreeSettings, Learner):
    """The analysis that fits gradient-boosted trees to classes or to a numeric outcome."""

    kind = TreesModel.kind
    title = "Boosted trees"

    load = staticmethod(TreesModel.from_parameters)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        return [outcomes.CLASSES, outcomes.NUMBER]

    @classmethod
    def parse(cls, fields: Fields, schema: Schema) -> Self:
        values = read_settings(fields, schema)
        return replace(super().parse(fields, schema), **values)

    @property
    def holds_rows(self) -> bool:
        return True

    def prepare(self) -> None:
        extras.require("trees", "numba", "`kind: trees`")
        with extras.without("scipy.linalg.cython_blas"):  # the kernels never call it
            import_module(f"{__name__}.fitting")

    def fit_releases(self) -> list[Release]:
        schema = self.schema
        releases = [pooled.release(schema)]
        if schema.numeric and self.splits == RANDOM:
            releases.append(edges.noisy_release(schema))
        elif schema.numeric:
            releases.append(edges.search_release(schema, self.bins, is_exact=self.splits == POOLED))
        return releases + self.tree_releases(schema)

    def queries(self) -> list[Query]:
        """Have `min_count` check only the initial means and counts. Sites guard the leaves."""
        return [pooled.query(self.schema)]

    def bounded(self) -> Self:
        return replace(self, splits=RANDOM)

    def settings(self) -> dict[str, Any]:
        """Return the options that sites must agree on, without those that `epsilon` ignores."""
        unused = ("splits", "min_leaf") if self.splits == RANDOM else ()
        return {key: value for key, value in super().settings().items() if key not in unused}

    def refit(self, cohort: Cohort, views: Sequence[Cohort], final: Fit) -> list[Fit]:
        """Fit a model to each view: the cohort without one fold, or this site alone.

        A site alone adds no noise, so it uses proposed splits even in a run with `epsilon`.
        """
        if self.splits == RANDOM and not cohort.guarantee:
            return replace(self, splits=PROPOSED).refit(cohort, views, final)
        return super().refit(cohort, views, final)

    def fit(self, cohort: Cohort) -> Fit:
        from p2p_gnb.analyses.trees import fitting  # this imports Numba

        summary = pooled.summary(cohort, self.schema)
        model, lost = fitting.fit(cohort, self.schema, summary, self)
        warnings = self._warnings(cohort, model, summary)
        rows = float(summary.rows.sum())
        return Fit(model, rows, warnings, report_sections(model), cut_short=lost)

    def _warnings(self, cohort: Cohort, model: TreesModel, summary: Summary) -> Iterator[str]:
        yield from pooled.noisy_class_warnings(self.schema, summary)
        yield from pooled.unseen_class_warnings(self.schema, summary)
        rows_per_site = summary.rows.sum() / cohort.members
        if self.splits == PROPOSED and rows_per_site < _SMALL_SITE * min_site_rows(cohort):
            yield (
                f"the sites have {rows_per_site:,.0f} training rows on average, too few to propose "
                "good trees: use another kind, such as `logistic` or `regression`"
            )
        grown = len(model.trees) // model.trained_outputs
        if model.training.stopped_by == STOPPED_EARLY and self.underfits(grown):
            yield (
                f"training stopped at {grown} trees, since more would reveal too much about so few "
                "rows, and at this learning rate they fit poorly: raise `learning_rate`"
            )
        if self.schema.has_numeric_label and not model.trees:
            yield "the outcome is the same in every training row: check that it is the right column"
        unused = len(self.schema.features) - self.trees
        if self.splits == RANDOM and unused > 0:
            yield (
                f"with epsilon each tree has one feature, so {counted(unused, 'feature')} got no "
                "tree: use fewer features, or raise `trees`"
            )
        losses = model.training.losses
        if model.trees and not model.gains().any():
            yield (
                "no tree found a split, so every row gets the same prediction: if there are few "
                f"rows, lower `min_leaf` from {self.min_leaf}"
            )
        elif self.splits == POOLED and losses and losses[-1] > losses[0]:
            yield "the training loss rose: lower `learning_rate`, or raise `l2` or `min_leaf`"
