"""What every kind of model offers."""

from typing import Any, Protocol

import numpy as np

from p2p_gnb.schema import Floats, Schema


class Model(Protocol):
    title: str
    schema: Schema
    class_prior: Floats

    def scores(self, values: Floats) -> Floats:
        """Return (classes, rows) log-probabilities, up to a constant for each row."""

    def parameters(self) -> dict[str, Any]:
        """Return plain data for the model file."""

    def attributes(self) -> dict[str, Any]:
        """Return the fitted attributes, under scikit-learn's names."""


def log_probabilities(scores: Floats) -> Floats:
    shifted: Floats = scores - scores.max(axis=0)
    shifted -= np.log(np.exp(shifted).sum(axis=0))
    return shifted


def checked(plain: Any, *shape: int, least: float = -np.inf) -> Floats:
    """Return a model file's numbers as an array, or raise ValueError."""
    array = np.array(plain)
    if array.dtype.kind not in "if" or array.shape != shape:
        raise ValueError(f"is not {' by '.join(map(str, shape)) or 'one'} numbers")
    if not (np.isfinite(array) & (array >= least)).all():
        raise ValueError("holds a number out of range")
    return array.astype(float)
