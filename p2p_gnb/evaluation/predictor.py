"""What every fitted model offers, and its form in `model.json`."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from p2p_gnb.batch import Floats
from p2p_gnb.federation.schema import Schema
from p2p_gnb.federation.schema_section import plain_schema
from p2p_gnb.json_text import to_json

FORMAT = 1
MODEL, METRICS = "model.json", "metrics.json"  # the files that all members sign


class Equivalent(NamedTuple):
    """A scikit-learn estimator that predicts alike: its class, and its fitted attributes."""

    path: str
    attributes: dict[str, Any]


class Predictor(Protocol):
    kind: str
    schema: Schema
    class_prior: Floats

    def scores(self, values: Floats) -> Floats:
        """Return (classes, rows) log-probabilities, up to a constant for each row."""

    def parameters(self) -> dict[str, Any]:
        """Return plain data for the model file."""

    def attributes(self) -> dict[str, Any]:
        """Return the fitted attributes, under scikit-learn's names."""

    def equivalent(self) -> Equivalent | None: ...


def dump(model: Predictor) -> bytes:
    schema = model.schema
    head = {"format": FORMAT, "classes": schema.classes, "schema": plain_schema(schema)}
    return to_json(head | {"kind": model.kind} | model.parameters())


class Parameters:
    """A model file's entries, checked as they are taken. A fault raises ValueError."""

    def __init__(self, content: dict[str, Any]) -> None:
        self._content = content

    def text(self, name: str) -> str:
        if not isinstance(text := self._content.get(name), str):
            raise ValueError(f"{name} is missing")
        return text

    def is_empty(self, name: str) -> bool:
        return bool(self._content.get(name) == [])

    def numbers(
        self, name: str, *shape: int, least: float = -np.inf, item: int | None = None
    ) -> Floats:
        try:
            array = np.array(self._content[name] if item is None else self._content[name][item])
        except (LookupError, TypeError):
            raise ValueError(f"{name} is missing") from None
        except ValueError:
            raise ValueError(f"{name} has rows of unequal length") from None
        if array.dtype.kind not in "if" or array.shape != shape:
            raise ValueError(f"{name} is not {' by '.join(map(str, shape)) or 'one'} numbers")
        if not (np.isfinite(array) & (array >= least)).all():
            raise ValueError(f"{name} holds a number out of range")
        return array.astype(float)
