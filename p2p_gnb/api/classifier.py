"""A scikit-learn classifier whose `fit` is a run."""

import pkgutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from p2p_gnb.api import running
from p2p_gnb.api.running import Labelled, PathLike, Settings
from p2p_gnb.batch import NO_LABEL, Array, Batch, Floats, Ints
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation import predictor
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.federation.keys import KEYGEN_HINT, Identity
from p2p_gnb.results import model_file
from p2p_gnb.site import node
from p2p_gnb.site.opening.consent import Consent
from p2p_gnb.site.sitting import Results
from p2p_gnb.site.study import Study, agreed
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.tables.formats import frames
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.tables.table import MemoryTable, Table


class FederatedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose `fit` joins a federation, as `p2p-gnb node` does.

    `config` is the federation's `peers.yaml`, as a path or a mapping; it also sets the kind of
    model. `key`, `out`, `state` and `allow_difference` are as for `node`, except that no result
    files are kept unless `out` is given.
    """

    __module__ = "p2p_gnb.estimator"  # pickles name it, so it must stay when the code moves

    classes_: Array
    _given_names: Sequence[str] = ()  # the features of `fit`, of which a model may use only some
    _fitted_on_arrays: bool | None = None  # a model file does not say

    def __init__(
        self,
        config: Settings = "peers.yaml",
        key: PathLike | None = None,
        *,
        out: PathLike | None = None,
        state: PathLike | None = None,
        allow_difference: bool = False,
    ) -> None:
        self.config, self.key, self.out, self.state = config, key, out, state
        self.allow_difference = allow_difference

    def fit(self, X: Any, y: Any, eval_set: Labelled | None = None) -> Self:
        """Train with the other sites, waiting for them up to the timeout.

        Every row trains, unless the file has an `evaluation` section and there is no `eval_set`.
        """
        if self.key is None:
            raise InputError('give this site\'s private key, as key="NAME.key"', KEYGEN_HINT)
        config, identity = running.config_of(self.config), Identity.load(Path(self.key))
        federation, study = agreed(config)
        running.require_folder(study, self.out)
        schema = study.schema
        data = SourceTable([running.source("X", (X, y), study)], schema)
        test: Table | None = None
        tests = eval_set is not None or config.has("evaluation") or study.evaluation.cross_validates
        if eval_set is not None:
            test = SourceTable([running.source("eval_set", eval_set, study)], schema)
        elif not tests:
            test = MemoryTable("", schema, Batch.empty(schema))
        state = None if self.state is None else Path(self.state)
        consent = Consent(to_all=bool(self.allow_difference))
        with running.folder(self.out) as out, running.telling():
            peer = node.Node(federation, study, identity, data, test, out, state)
            results = node.run(peer._replace(consent=consent, tests=tests))
        assert results
        return self._adopt_results(study, results, X)

    def _adopt_results(self, study: Study, results: Results, X: Any) -> Self:
        tested = running.tested(study, results)
        self._adopt(tested.model)
        self.metrics_, self.local_metrics_ = tested.metrics, tested.local_metrics
        self._given_names = [feature.name for feature in study.schema.features]
        self._fitted_on_arrays = frames.names_of(X) is None
        return self

    def _adopt(self, model: Predictor) -> Self:
        self.__dict__ = {k: v for k, v in vars(self).items() if not k.endswith("_")}  # a refit
        self._model = model
        classes = model.schema.classes
        self.classes_ = np.array([False, True] if classes == ["False", "True"] else classes)
        self.feature_names_in_ = np.array([f.name for f in model.schema.features], object)
        self.n_features_in_ = len(model.schema.features)
        self.__dict__ |= model.attributes()
        return self

    def _scores(self, X: Any) -> Floats:
        check_is_fitted(self)
        schema = self._model.schema
        arrays = self._has_no_names() if self._fitted_on_arrays is None else self._fitted_on_arrays
        source = frames.to_predict(X, schema, self._given_names, arrays)
        batches = SourceTable([source], schema, predicting=True).batches()
        scores = [self._model.scores(batch.values) for batch in batches]
        return np.hstack([np.empty((len(self.classes_), 0)), *scores])

    def _has_no_names(self) -> bool:
        return [*self.feature_names_in_] == frames.default_names(self.n_features_in_)

    def _decided(self, X: Any) -> Ints:
        scores = self._scores(X)  # first, since it tells if there is no model yet
        return self._model.decide(scores)

    def predict(self, X: Any) -> Array:
        best = self._decided(X)
        return np.asarray(self.classes_[best])

    def predict_log_proba(self, X: Any) -> Floats:
        return log_probabilities(self._scores(X)).T

    def predict_proba(self, X: Any) -> Floats:
        return np.exp(self.predict_log_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. Labels are read as `fit` reads them, and missing ones left out."""
        best = self._decided(X)
        labels = frames.class_indices(y, len(best), self._model.schema)
        if not (known := labels != NO_LABEL).any():
            raise InputError("y has no labels to score", "give at least one labelled row")
        weights = None if sample_weight is None else np.asarray(sample_weight, float)[known]
        return float(np.average((best == labels)[known], weights=weights))

    def to_sklearn(self) -> Any:
        """Return a plain, fitted `GaussianNB`. Unlike this model, it refuses missing values."""
        check_is_fitted(self)
        if (equivalent := self._model.equivalent()) is None:
            problem = "only naive Bayes on numeric features has a GaussianNB to export to"
            raise InputError(problem, "use this model as it is: it is a scikit-learn classifier")
        if any(feature.formula for feature in self._model.schema.features):
            problem = "a GaussianNB would not work out this model's formulas"
            raise InputError(problem, "use this model as it is: it is a scikit-learn classifier")
        if (threshold := self._model.threshold) is not None:
            lost = f"a GaussianNB predicts the likelier class, and not from threshold {threshold:g}"
            warnings.warn(lost, stacklevel=2)
        plain = pkgutil.resolve_name(equivalent.path)()
        vars(plain).update(equivalent.attributes)
        plain.classes_, plain.n_features_in_ = self.classes_.copy(), self.n_features_in_
        if not self._has_no_names():
            plain.feature_names_in_ = self.feature_names_in_.copy()
        return plain

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    # A pickle holds the model as its versioned file, not as this release's private classes.
    def __getstate__(self) -> dict[str, Any]:
        return {k: predictor.dump(v) if k == "_model" else v for k, v in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state
        if "_model" in state:
            self._model = model_file.parse(state["_model"], "the pickled model")


class FederatedGaussianNB(FederatedClassifier):
    """`FederatedClassifier`, under its first name."""

    __module__ = FederatedClassifier.__module__
