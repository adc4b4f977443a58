"""A scikit-learn regressor whose `fit` is a run."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from p2p_gnb.analyses import outcomes
from p2p_gnb.api.fitted import Federated
from p2p_gnb.batch import NO_LABEL, Batch, Floats
from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import Schema
from p2p_gnb.tables.formats import frames
from p2p_gnb.tables.reader import SourceTable


class FederatedRegressor(RegressorMixin, Federated):  # type: ignore[misc]
    """As `FederatedClassifier`, for a `peers.yaml` whose model predicts a number."""

    __module__ = "p2p_gnb.estimator"
    _predicts_classes = False

    def predict(self, X: Any) -> Floats:
        return np.asarray(self._scores(X)[0][0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R². `y` is read as `fit` reads it, and rows with a gap are left out.

        A model of a time to an event gives its concordance instead.
        """
        check_is_fitted(self)
        if outcomes.of(self._model.schema) is outcomes.TIME_TO_EVENT:
            return self._concordance(X, y, sample_weight)
        (predicted,), lacking = self._scores(X, warning=False)
        label, missing = self._model.schema.columns[-1], self._model.schema.missing
        schema = Schema(None, (label._replace(formula=None),), missing)
        table = SourceTable([frames.outcome_alone(y, len(predicted), label.name)], schema)
        (true,) = Batch.join([Batch.empty(schema), *table.batches()]).values
        if not (known := ~np.isnan(true) & ~lacking).any():
            raise InputError("no row has both y and every feature", "give a complete row to score")
        weights = None if sample_weight is None else np.asarray(sample_weight, float)[known]
        return float(r2_score(true[known], predicted[known], sample_weight=weights))

    def _concordance(self, X: Any, y: Any, sample_weight: Any) -> float:
        model, outcome = self._model, outcomes.TIME_TO_EVENT
        if sample_weight is not None:
            raise InputError("a concordance takes no sample_weight", "leave it out")
        label = model.schema.label
        schema = model.schema._replace(label=label and label._replace(formula=None))
        table = SourceTable([frames.labelled("X", (X, y), schema)], schema)
        rows = Batch.join([Batch.empty(schema), *table.batches()])
        rows = rows.take((rows.labels != NO_LABEL) & ~model.lacks(rows.values))
        scored = outcome.of_scored(model, model.scores(rows.values), rows)
        found = outcome.of_parts(model, scored)["concordance"]
        if found is None:
            raise InputError("these rows are too few for a concordance", "give more complete rows")
        return float(found)
