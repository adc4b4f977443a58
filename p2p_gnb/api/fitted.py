"""What the classifier and the regressor share: a `fit` that is a run, and a fitted model."""

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from p2p_gnb.api import plain, running, scaling
from p2p_gnb.api.labels import Classes
from p2p_gnb.api.running import Labelled, PathLike, Settings
from p2p_gnb.batch import Array, Batch, Floats, Ints
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation import predictor
from p2p_gnb.evaluation.predictor import Predictor, gaps_warning, unknown_warning
from p2p_gnb.federation.settings import MIN_COUNT
from p2p_gnb.results import model_file
from p2p_gnb.ring.transport import proxy
from p2p_gnb.site import node
from p2p_gnb.site.opening.consent import Consent
from p2p_gnb.site.sitting import Results
from p2p_gnb.site.study import Study, agreed
from p2p_gnb.tables.formats import frames
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.tables.table import MemoryTable, Table


class Federated(BaseEstimator):  # type: ignore[misc]
    _predicts_classes: ClassVar[bool]  # it stands for a study's first such model
    _given_names: Sequence[str] = ()  # the features of `fit`, of which a model may use only some
    _fitted_on_arrays: bool | None = None  # a model file does not say
    min_count = MIN_COUNT  # for an earlier release's pickle
    _class_order: Ints | None = None  # see `Classes`; an earlier release's pickle has none

    def __init__(
        self,
        config: Settings = "peers.yaml",
        key: PathLike | None = None,
        *,
        out: PathLike | None = None,
        state: PathLike | None = None,
        allow_difference: bool | str = False,
        min_count: int = MIN_COUNT,
    ) -> None:
        self.config, self.key, self.out, self.state = config, key, out, state
        self.allow_difference, self.min_count = allow_difference, min_count

    def fit(self, X: Any, y: Any, eval_set: Labelled | None = None) -> Self:
        """Train with the other sites, waiting for them up to the timeout.

        Every row trains, unless the file has an `evaluation` section and there is no `eval_set`.
        """
        if not isinstance(self.min_count, Integral) or self.min_count < 1:
            raise InputError(
                f"min_count cannot be {self.min_count!r}", "give a whole number from 1"
            )
        identity, config = running.identity(self.key), running.config_of(self.config)
        federation, study = agreed(config)
        running.require_folder(study, self.out)
        schema, name = study.schema, running.first_model(study, self._predicts_classes)

        def training_rows() -> frames.ArraySource:
            source = running.source("X", (X, y), study, name)
            scaling.refuse_if_scaled(source, schema)
            return source

        data = SourceTable([running.Deferred("X", training_rows)], schema)
        test: Table | None = None
        tests = eval_set is not None or config.has("evaluation") or study.evaluation.cross_validates
        if eval_set is not None:
            test_rows = partial(running.source, "eval_set", eval_set, study, name)
            test = SourceTable([running.Deferred("eval_set", test_rows)], schema)
        elif not tests:
            test = MemoryTable("", schema, Batch.empty(schema))
        state = None if self.state is None else Path(self.state)
        allowed = self.allow_difference
        consent = Consent((allowed,)) if isinstance(allowed, str) else Consent(to_all=bool(allowed))
        with running.folder(self.out) as out, running.telling():
            inputs = running.paths(self.config, self.key)
            peer = node.Node(federation, study, identity, data, test, out, state, inputs=inputs)
            peer = peer._replace(floor=int(self.min_count))
            results = node.run(peer._replace(consent=consent, proxy=proxy.chosen(), tests=tests))
        assert results
        return self._adopt_results(study, results, X, [y])

    def _adopt_results(self, study: Study, results: Results, X: Any, ys: Sequence[Any]) -> Self:
        tested = running.tested(results, running.first_model(study, self._predicts_classes))
        self._adopt(tested.model, ys)
        self.metrics_, self.local_metrics_ = tested.metrics, tested.local_metrics
        self._given_names = [feature.name for feature in study.schema.features]
        self._fitted_on_arrays = frames.names_of(X) is None
        return self

    def _adopt(self, model: Predictor, ys: Sequence[Any] = ()) -> Self:
        self.__dict__ = {k: v for k, v in vars(self).items() if not k.endswith("_")}  # a refit
        self._model = model
        attributes = model.attributes()
        if model.schema.predicts_classes:
            classes = Classes.of(model.schema, ys)
            self.classes_, self._class_order = classes
            attributes = classes.arrange(attributes)
        self.feature_names_in_ = np.array([f.name for f in model.schema.features], object)
        self.n_features_in_ = len(model.schema.features)
        self.__dict__ |= attributes
        return self

    def _classes(self) -> Classes:
        if self._class_order is None:
            return Classes(self.classes_, np.arange(len(self.classes_)))
        return Classes(self.classes_, self._class_order)

    def _scores(self, X: Any, warning: bool = True) -> tuple[Floats, Array]:
        """Also marks the rows that the model lacks something of."""
        check_is_fitted(self)
        schema = self._model.schema
        arrays = self._has_no_names() if self._fitted_on_arrays is None else self._fitted_on_arrays
        source = frames.to_predict(X, schema, self._given_names, arrays)
        scores, gaps = [self._model.scores(Batch.empty(schema).values)], [np.empty(0, bool)]
        unknown = Counter[str]()
        for batch in SourceTable([source], schema, predicting=True).batches():
            scores.append(self._model.scores(batch.values))
            gaps.append(self._model.lacks(batch.values))
            unknown += self._model.unknown_in(batch.values)
        if unknown and warning:
            warnings.warn(unknown_warning(unknown), stacklevel=3)
        if (lacking := np.concatenate(gaps)).any() and warning:
            warnings.warn(gaps_warning(int(lacking.sum())), stacklevel=3)
        return np.hstack(scores), lacking

    def _has_no_names(self) -> bool:
        return [*self.feature_names_in_] == frames.default_names(self.n_features_in_)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns of `coef_`, such as `age` and `cp=2`; or, without one, the features."""
        check_is_fitted(self)
        return np.array(self._model.terms, object)

    def to_sklearn(self) -> Any:
        """Return a plain, fitted estimator that predicts the same, but refuses missing values."""
        check_is_fitted(self)
        classes = self._classes() if self._model.schema.predicts_classes else None
        return plain.estimator(self._model, classes, named=not self._has_no_names())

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
