"""Gradient-boosted trees, grown from summed histograms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Self

from p2p_gnb import extras
from p2p_gnb.analyses import outcomes, pooled
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.learner import Fit, Learner
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.analyses.trees import edges, settings
from p2p_gnb.analyses.trees.model import TreesModel
from p2p_gnb.analyses.trees.sections import sections
from p2p_gnb.analyses.trees.settings import Settings
from p2p_gnb.federation.element import Element, Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.summary import Summary


@dataclass(frozen=True)
class Trees(Settings, Learner):
    kind, title = TreesModel.kind, "Boosted trees"
    holds_rows = True

    load = staticmethod(TreesModel.from_parameters)

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        return [outcomes.CLASSES, outcomes.NUMBER]

    @classmethod
    def parse_own(cls, fields: Fields, schema: Schema) -> Self:
        return cls(schema, **settings.read(fields, schema))

    def prepare(self) -> None:
        extras.require("trees", "numba", "`kind: trees`")
        with extras.without("scipy.linalg.cython_blas"):  # which the kernels never call
            import_module(f"{__name__}.fitting")

    def fit_releases(self) -> list[Release]:
        schema = self.schema
        for_bins = [edges.release(schema, self.bins)] if schema.numeric else []
        return [pooled.release(schema), *for_bins, *self.tree_releases(schema)]

    def fit(self, cohort: Cohort) -> Fit:
        from p2p_gnb.analyses.trees import fitting  # which needs Numba, as nothing else here does

        summary = pooled.summary(cohort, self.schema)
        model, lost = fitting.fit(cohort, self.schema, summary, self)
        cautions = self._cautions(model, summary)
        return Fit(model, float(summary.rows.sum()), cautions, sections(model), cut_short=lost)

    def _cautions(self, model: TreesModel, summary: Summary) -> Iterator[str]:
        yield from pooled.unseen_classes(self.schema, summary)
        losses = model.training.losses
        if losses and not model.gains().any():
            yield (
                "no tree found a split, so every row gets the same prediction: if there are few "
                f"rows, lower `min_leaf` from {self.min_leaf}"
            )
        elif losses and losses[-1] > losses[0]:
            yield "the training loss rose: lower `learning_rate`, or raise `l2` or `min_leaf`"
