"""The scikit-learn face."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.validation import check_is_fitted

from p2p_gnb import node
from p2p_gnb.errors import InputError
from p2p_gnb.federation.config import Config
from p2p_gnb.federation.document import Element
from p2p_gnb.federation.keys import KEYGEN_HINT, Identity
from p2p_gnb.learning.model import Model, log_probabilities
from p2p_gnb.learning.naive_bayes import LEAST_VARIANCE, NaiveBayes
from p2p_gnb.local import plan, rehearsal, threads
from p2p_gnb.results import model_file
from p2p_gnb.results.report import Results
from p2p_gnb.schema import Batch, Floats
from p2p_gnb.tables import frames
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.tables.table import MemoryTable, Table
from p2p_gnb.text import printable

PathLike = str | os.PathLike[str]
Settings = PathLike | Mapping[str, Any]
Rows = tuple[Any, Any]


class FederatedGaussianNB(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier whose `fit` joins a federation, as `p2p-gnb node` does.

    `config` is the federation's `peers.yaml`, as a path or a mapping; it also sets the kind of
    model. `key`, `out`, `state` and `allow_difference` are as for `node`, except that no result
    files are kept unless `out` is given.
    """

    classes_: NDArray[Any]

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

    def fit(self, X: Any, y: Any, eval_set: Rows | None = None) -> Self:
        """Train with the other sites, waiting for them up to the timeout.

        Every row trains, unless the file has an `evaluation` section and there is no `eval_set`.
        """
        if self.key is None:
            raise InputError('give this site\'s private key, as key="NAME.key"', KEYGEN_HINT)
        config, identity = _config(self.config), Identity.load(Path(self.key))
        federation = config.federation()
        schema, test = federation.schema, None
        data: Table = SourceTable([frames.labelled("X", (X, y), schema)], schema)
        if eval_set is not None:
            test = SourceTable([frames.labelled("eval_set", eval_set, schema)], schema)
        nothing = None if config.has("evaluation") else MemoryTable("", schema, Batch.empty(schema))
        with _folder(self.out) as out, _Echo() as echo:
            state = None if self.state is None else Path(self.state)
            results = node.run(
                node.Node(
                    federation,
                    identity,
                    data,
                    test or nothing,
                    out,
                    state,
                    None,
                    self.allow_difference,
                    echo=echo,
                )
            )
        assert results
        return self._adopt_results(results)

    def _adopt_results(self, results: Results) -> Self:
        self._adopt(results.trained.model)
        self.metrics_, self.local_metrics_ = results.metrics, results.local_metrics
        return self

    def _adopt(self, model: Model) -> Self:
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
        batches = SourceTable([frames.source("X", X, schema)], schema, predicting=True).batches()
        scores = [self._model.scores(batch.values) for batch in batches]
        return np.hstack([np.empty((len(self.classes_), 0)), *scores])

    def predict(self, X: Any) -> NDArray[Any]:
        best = self._scores(X).argmax(axis=0)
        return np.asarray(self.classes_[best])

    def predict_log_proba(self, X: Any) -> Floats:
        return log_probabilities(self._scores(X)).T

    def predict_proba(self, X: Any) -> Floats:
        return np.exp(self.predict_log_proba(X))

    def to_sklearn(self) -> GaussianNB:
        """Return a plain, fitted `GaussianNB`. Unlike this model, it refuses missing values."""
        check_is_fitted(self)
        if not isinstance(self._model, NaiveBayes) or self._model.schema.categorical:
            problem = "only naive Bayes on numeric features has a GaussianNB to export to"
            raise InputError(problem, "use this model as it is: it is a scikit-learn classifier")
        plain = GaussianNB()
        for name in ("classes_", "class_count_", "class_prior_", "theta_"):
            setattr(plain, name, getattr(self, name).copy())
        plain.var_, plain.epsilon_ = (
            np.maximum(self._model.var, LEAST_VARIANCE),
            self._model.epsilon,
        )
        plain.n_features_in_ = self.n_features_in_
        if self.feature_names_in_.tolist() != frames.default_names(self.n_features_in_):
            plain.feature_names_in_ = self.feature_names_in_.copy()
        return plain

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    # A pickle holds the model as its versioned file, not as this release's private classes.
    def __getstate__(self) -> dict[str, Any]:
        return {k: model_file.dump(v) if k == "_model" else v for k, v in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ |= state
        if "_model" in state:
            self._model = model_file.parse(state["_model"], "the pickled model")


def load_model(path: PathLike) -> FederatedGaussianNB:
    """Return a run's `model.json`, or its folder, as a fitted scikit-learn classifier."""
    return FederatedGaussianNB()._adopt(model_file.load(Path(path)))


def simulate(
    sites: Iterable[Rows],
    *,
    config: Settings | None = None,
    eval_sets: Iterable[Rows] | None = None,
    out: PathLike | None = None,
) -> FederatedGaussianNB:
    """Train a federation on this machine, one peer for each `(X, y)`, over real sockets.

    `config` may hold any part of a `peers.yaml`; a schema is drafted if it has none. Every row
    trains, unless it has an `evaluation` section. `eval_sets` has one `(X, y)` for each site.
    """
    settings = Config() if config is None else _config(config)
    schema = settings.schema() if settings.has("schema") else None
    data, tests = [*sites], [] if eval_sets is None else [*eval_sets]
    if len(data) < 2 or len(tests) not in (0, len(data)):
        raise InputError(
            f"there are {len(data)} sites and {len(tests)} eval_sets",
            "give at least two sites, and either no eval_sets or one for each",
        )
    tables, test_tables = (
        [[frames.labelled(f"{name}[{i}]", rows, schema)] for i, rows in enumerate(given)]
        for name, given in (("sites", data), ("eval_sets", tests))
    )
    label = None if schema else frames.LABEL
    request = plan.Request(settings, tables, test_tables, label, in_memory=True)
    with _folder(out) as folder, _Echo() as echo:
        planned = plan.make(request, thorough=True)
        with rehearsal.staged(planned, folder) as nodes:
            results = threads.run_all([peer._replace(echo=echo) for peer in nodes])
        echo.cautions += planned.notes
    return FederatedGaussianNB(config or "peers.yaml")._adopt_results(results)


def _config(settings: Settings) -> Config:
    if isinstance(settings, Mapping):
        return Config(Element.of(dict(settings), "config", "config"))
    return Config.load(Path(settings))


@contextmanager
def _folder(out: PathLike | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="p2p-gnb-") as scratch:
        yield Path(scratch if out is None else out)


class _Echo:
    """Prints what a wait is for as it happens, and raises the other warnings at the end."""

    def __init__(self) -> None:
        self.cautions: list[str] = []

    def __call__(self, record: logging.LogRecord) -> None:
        if record.name.startswith("p2p_gnb.ring"):
            print(f"p2p-gnb: {printable(record.getMessage())}", file=sys.stderr)
        elif record.levelno >= logging.WARNING:
            self.cautions.append(record.getMessage())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        for caution in dict.fromkeys([] if kind else self.cautions):
            warnings.warn(caution, stacklevel=3)
