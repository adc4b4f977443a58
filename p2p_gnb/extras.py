"""Optional dependencies."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from p2p_gnb.errors import InputError


def require(extra: str, module: str, purpose: str) -> None:
    from importlib.util import find_spec

    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which is not installed",
            f'in your copy of p2p-gnb, run: pip install ".[{extra}]"',
        )


@contextmanager
def importing_quickly(unwanted: str) -> Iterator[None]:
    """Meanwhile no garbage is looked for, and a module that the extra can do without is absent."""
    collecting, hidden = gc.isenabled(), unwanted not in sys.modules
    gc.disable()
    if hidden:
        sys.modules[unwanted] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hidden:
            sys.modules.pop(unwanted, None)
        if collecting:
            gc.enable()
