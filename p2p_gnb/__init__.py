"""Federated learning on tables, with no server.

Each site keeps its own rows. The sites add up masked statistics round a ring of encrypted links,
and all end with the same model. Only these names are public:

    simulate              Train a federation on this machine, from one (X, y) for each site.
    FederatedClassifier   Join a real federation from Python, and predict classes.
    FederatedGaussianNB   The same class, under the name that a naive Bayes model is returned as.
    FederatedRegressor    Join a real federation from Python, and predict a number.
    load_model            Open a run's model.json as a fitted scikit-learn estimator.
    join                  Sum or average arrays with the other sites, for a model of your own.
    rehearse              Try a program that is written for `join` on this machine.
    propose               Ask a standing federation to run a study, and get its results.
    P2PError              The base of InputError, FederationError and PrivacyError.

For the command line, run `p2p-gnb --help`.
"""

from importlib import import_module

from p2p_gnb.errors import FederationError, InputError, P2PError, PrivacyError

TYPE_CHECKING = False  # importing `typing` would delay the moment when a command catches Ctrl-C
if TYPE_CHECKING:
    from typing import Any

    from p2p_gnb.api.custom import join, rehearse
    from p2p_gnb.api.estimators import (
        FederatedClassifier,
        FederatedGaussianNB,
        FederatedRegressor,
        load_model,
        simulate,
    )
    from p2p_gnb.api.proposing import propose

__all__ = [
    "FederatedClassifier",
    "FederatedGaussianNB",
    "FederatedRegressor",
    "FederationError",
    "InputError",
    "P2PError",
    "PrivacyError",
    "join",
    "load_model",
    "propose",
    "rehearse",
    "simulate",
]
_MODULES = {"join": "custom", "rehearse": "custom", "propose": "proposing"}


def __getattr__(name: str) -> "Any":
    """Import a public name on first use: scikit-learn takes longer to import than most runs."""
    if name in __all__:
        module = _MODULES.get(name, "estimators")
        return getattr(import_module(f"{__name__}.api.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
