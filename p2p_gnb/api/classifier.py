"""A scikit-learn classifier whose `fit` is a run."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from p2p_gnb.api.fitted import Federated
from p2p_gnb.batch import NO_LABEL, Array, Floats, Ints
from p2p_gnb.errors import InputError
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.tables.formats import frames


class FederatedClassifier(ClassifierMixin, Federated):  # type: ignore[misc]
    """A classifier whose `fit` joins a federation, as `p2p-gnb node` does.

    `config` is the federation's `peers.yaml`, as a path or a mapping; it also sets the kind of
    model. `key`, `out`, `state`, `allow_difference` and `min_count` are as for `node`, except that
    no result files are kept unless `out` is given.
    """

    __module__ = "p2p_gnb.estimator"  # pickles name it, so it must stay when the code moves
    _predicts_classes = True

    def predict(self, X: Any) -> Array:
        scores, _ = self._scores(X)  # first, since it tells if there is no model yet
        return np.asarray(self.classes_[self._decide(scores)])

    def predict_log_proba(self, X: Any) -> Floats:
        scores, _ = self._scores(X)
        return log_probabilities(scores)[self._classes().order].T

    def predict_proba(self, X: Any) -> Floats:
        scores, _ = self._scores(X)
        return np.exp(log_probabilities(scores)[self._classes().order].T)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. Labels are read as `fit` reads them, and missing ones left out."""
        scores, lacking = self._scores(X, warning=False)
        best = self._classes().order[self._decide(scores)]
        labels = frames.class_indices(y, len(best), self._model.schema)
        if not (known := (labels != NO_LABEL) & ~lacking).any():
            raise InputError("y has no labels to score", "give at least one labelled row")
        weights = None if sample_weight is None else np.asarray(sample_weight, float)[known]
        return float(np.average((best == labels)[known], weights=weights))

    def _decide(self, scores: Floats) -> Ints:
        """Return each row's place in `classes_`. As in scikit-learn, a tie goes to the first."""
        order = self._classes().order
        if self._model.threshold is None:
            return np.asarray(scores[order].argmax(axis=0))
        return np.argsort(order)[self._model.decide(scores)]


class FederatedGaussianNB(FederatedClassifier):
    """`FederatedClassifier`, under its first name."""

    __module__ = FederatedClassifier.__module__
