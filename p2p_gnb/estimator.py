"""The scikit-learn face."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from p2p_gnb.learning.model import Model, log_probabilities
from p2p_gnb.results import model_file
from p2p_gnb.schema import Batch, Floats
from p2p_gnb.tables import frames
from p2p_gnb.tables.reader import SourceTable

PathLike = str | os.PathLike[str]


class FederatedGaussianNB(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier trained by a federation."""

    def _adopt(self, model: Model) -> Self:
        self._model = model
        self.classes_ = np.array(model.schema.classes)
        self.feature_names_in_ = np.array([f.name for f in model.schema.features], object)
        self.n_features_in_ = len(model.schema.features)
        for name, value in model.attributes().items():
            setattr(self, name, value)
        return self

    def fit(self, X: Any, y: Any) -> Self:
        raise NotImplementedError("train with `p2p-gnb node`, then call load_model")

    def _scores(self, X: Any) -> Floats:
        check_is_fitted(self)
        schema = self._model.schema
        source = frames.source("X", X, None, schema)
        batches = SourceTable([source], schema, predicting=True).batches()
        return np.hstack([self._model.scores(b.values) for b in (Batch.empty(schema), *batches)])

    def predict(self, X: Any) -> NDArray[Any]:
        best = self._scores(X).argmax(axis=0)
        return np.asarray(self.classes_[best])

    def predict_log_proba(self, X: Any) -> Floats:
        return log_probabilities(self._scores(X)).T

    def predict_proba(self, X: Any) -> Floats:
        return np.exp(self.predict_log_proba(X))


def load_model(path: PathLike) -> FederatedGaussianNB:
    """Return the `model.json` that a run wrote as a fitted scikit-learn classifier."""
    return FederatedGaussianNB()._adopt(model_file.load(Path(path)))
