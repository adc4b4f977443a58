"""What every run that is started from Python needs: its settings, rows, folder and messages."""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from p2p_gnb.analyses.learner import Learner, TestedModel
from p2p_gnb.config.element import Element
from p2p_gnb.config.keys import KEYGEN_HINT, Identity
from p2p_gnb.config.loader import Config
from p2p_gnb.errors import InputError
from p2p_gnb.node.analyse import Results
from p2p_gnb.node.entries import CUSTOM_HINT
from p2p_gnb.node.plan import Plan
from p2p_gnb.tables.formats import frames
from p2p_gnb.tables.formats.frames import ArraySource
from p2p_gnb.tables.grid import Expected
from p2p_gnb.util import events
from p2p_gnb.util.events import Event, Level, Progress, Topic
from p2p_gnb.util.text import printable

PathLike = str | os.PathLike[str]
Settings = PathLike | Mapping[str, Any]  # a peers.yaml, as a path or as its content
Labelled = tuple[Any, Any]  # (X, y)

_PRINTED_TOPICS = (Topic.WAITING, Topic.RESUMED, Topic.RING, Topic.MOVED)


def load_config(settings: Settings) -> Config:
    if isinstance(settings, Mapping):
        return Config(Element.of(dict(settings), "config", "config"))
    return Config.load(Path(settings))


def input_files(*arguments: Settings | None) -> list[Path]:
    """Return the arguments that are file paths, skipping mappings and None."""
    return [Path(a) for a in arguments if a is not None and not isinstance(a, Mapping)]


def load_identity(key: PathLike | None) -> Identity:
    if key is None:
        raise InputError('give this site\'s private key, as key="NAME.key"', KEYGEN_HINT)
    return Identity.load(Path(key))


def first_model(plan: Plan, predicts_classes: bool | None = None) -> str:
    """Return the name of the analysis whose model becomes the estimator.

    That is the first one that fits a model: of classes if `predicts_classes` is true, of a number
    if it is false, and of either if it is None. A study's other results stay in its folder.
    """
    models = {name: a for name, a in plan.analyses.items() if isinstance(a, Learner)}
    for name, model in models.items():
        if predicts_classes in (None, model.schema.predicts_classes):
            return name
    if plan.is_custom:
        raise InputError(
            "peers.yaml has a custom model, which an estimator cannot fit", CUSTOM_HINT
        )
    if not models:
        raise InputError(
            "no analysis in peers.yaml trains a model that an estimator could hold",
            "run these analyses with `p2p-gnb node`",
        )
    if not predicts_classes:
        raise InputError("the outcome in peers.yaml has classes", "use FederatedClassifier")
    raise InputError("the outcome in peers.yaml is a number", "use FederatedRegressor")


def require_folder(plan: Plan, out: PathLike | None) -> None:
    """Raise if there are several analyses, and no folder in which to keep their results."""
    if len(plan.analyses) > 1 and out is None:
        raise InputError(
            "a study has several results, and only its first model is returned",
            "give out=FOLDER to keep them all",
        )


def model_result(results: Results, name: str) -> TestedModel:
    """Return the fitted model and metrics of the analysis `name`, or raise its error."""
    if name in results.failed:
        raise results.failed[name]
    result = results.finished[name]
    assert isinstance(result, TestedModel)
    return result


def as_source(name: str, rows: Labelled, plan: Plan | None, model: str) -> ArraySource:
    """Return `(X, y)` as a table, called `name` in messages. `plan` is None if there is no schema.

    `y` is the outcome of the analysis `model`. X must hold the schema's other outcomes only if some
    analysis uses them.
    """
    if plan is None:
        return frames.labelled_source(name, rows, None)
    used: set[str] = set()
    for outcome, _ in plan.populations:
        if outcome:
            used.add(outcome.name)
            used.update(outcome.needs)
    schema = plan.schema
    unused = [c for c in (schema.label, *schema.outcomes) if c and c.name not in used]
    label = plan.analyses[model].schema.label
    return frames.labelled_source(name, rows, schema._replace(label=label), unused)


class DeferredSource:
    """A source of rows that is built when it is first read.

    Converting a large frame is slow. By the time it is read the node has connected, so the other
    sites know that this one is at work.
    """

    def __init__(self, name: str, make: Callable[[], ArraySource]) -> None:
        self.name = name
        self._make = make
        self._source: ArraySource | None = None

    def open(self, expected: Expected) -> ArraySource:
        if self._source is None:
            self._source = self._make()
        return self._source


@contextmanager
def results_folder(out: PathLike | None) -> Iterator[Path]:
    """Yield `out`, or a temporary folder if it is None."""
    with tempfile.TemporaryDirectory(prefix="p2p-gnb-") as scratch:
        yield Path(scratch if out is None else out)


@contextmanager
def reporting() -> Iterator[list[str]]:
    """Report a run's events to the program that called the API.

    Notices, such as who is awaited, go to standard error at once. Warnings are collected in the
    list that is yielded, and issued with `warnings.warn` when the block ends without an error.
    """
    pending: list[str] = []
    logger = logging.getLogger("p2p_gnb")

    def listen(event: Event | Progress) -> None:
        if isinstance(event, Event) and event.shown:
            if logger.handlers:  # the program has asked for this package's messages
                logger.log(event.level, "%s", event.shown)
            is_notice = event.topic == Topic.STUDY and event.level < Level.WARNING
            if is_notice or event.topic in _PRINTED_TOPICS:
                print(f"p2p-gnb: {printable(event.shown)}", file=sys.stderr)
            elif event.level >= Level.WARNING:
                pending.append(event.shown)

    with events.listening(listen):
        yield pending
    for text in dict.fromkeys(pending):
        warnings.warn(text, stacklevel=4)
