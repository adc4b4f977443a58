"""Optional dependencies."""

from p2p_gnb.errors import InputError


def require(extra: str, module: str, purpose: str) -> None:
    from importlib.util import find_spec

    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which is not installed",
            f'in your copy of p2p-gnb, run: pip install ".[{extra}]"',
        )
