"""Optional dependencies."""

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
def without(module: str) -> Iterator[None]:
    """Meanwhile a module seems absent, so that an extra which can do without it starts sooner."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules.get(module) is None:
            sys.modules.pop(module, None)
