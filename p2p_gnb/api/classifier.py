"""A scikit-learn classifier whose `fit` is a run."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from p2p_gnb.api.fitted import Federated
from p2p_gnb.batch import NO_LABEL, Array, Floats
from p2p_gnb.errors import InputError
from p2p_gnb.federation.schema import Takes
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.tables.formats import frames


class FederatedClassifier(ClassifierMixin, Federated):  # type: ignore[misc]
    """A classifier whose `fit` joins a federation, as `p2p-gnb node` does.

    `config` is the federation's `peers.yaml`, as a path or a mapping; it also sets the kind of
    model. `key`, `out`, `state` and `allow_difference` are as for `node`, except that no result
    files are kept unless `out` is given.
    """

    __module__ = "p2p_gnb.estimator"  # pickles name it, so it must stay when the code moves
    _takes = Takes.CLASSES

    def predict(self, X: Any) -> Array:
        scores, _ = self._scores(X)  # first, since it tells if there is no model yet
        return np.asarray(self.classes_[self._model.decide(scores)])

    def predict_log_proba(self, X: Any) -> Floats:
        return log_probabilities(self._scores(X)[0]).T

    def predict_proba(self, X: Any) -> Floats:
        return np.exp(log_probabilities(self._scores(X)[0]).T)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. Labels are read as `fit` reads them, and missing ones left out."""
        scores, lacking = self._scores(X, warning=False)
        best = self._model.decide(scores)
        labels = frames.class_indices(y, len(best), self._model.schema)
        if not (known := (labels != NO_LABEL) & ~lacking).any():
            raise InputError("y has no labels to score", "give at least one labelled row")
        weights = None if sample_weight is None else np.asarray(sample_weight, float)[known]
        return float(np.average((best == labels)[known], weights=weights))


class FederatedGaussianNB(FederatedClassifier):
    """`FederatedClassifier`, under its first name."""

    __module__ = FederatedClassifier.__module__
