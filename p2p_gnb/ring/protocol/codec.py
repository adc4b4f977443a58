"""Typed msgpack: a message is a NamedTuple, checked against its annotations when decoded."""

from collections.abc import Callable
from functools import cache
from operator import call
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import msgpack

T = TypeVar("T")

MAX_ITEMS = 4096  # in one array; also stops nested headers from reserving memory


class Malformed(ValueError):
    """Bytes that are not what they claim to be. They are dropped, whoever sent them."""


def encode(message: tuple[Any, ...]) -> bytes:
    data: bytes = msgpack.packb(message)
    return data


def decode(kind: type[T], data: bytes | memoryview) -> T:
    try:
        plain = msgpack.unpackb(
            data,
            use_list=False,
            max_array_len=MAX_ITEMS,
            max_map_len=0,
            max_ext_len=0,
            max_str_len=4096,
        )
    except (ValueError, TypeError):
        raise Malformed("not msgpack") from None
    hashable: type = kind
    message: T = _checker(hashable)(plain)
    return message


@cache
def _checker(kind: Any) -> Callable[[Any], Any]:
    """Return a function that checks a plain value and gives it its type."""
    if kind in (bytes, int, str, bool):

        def scalar(value: Any) -> Any:
            if type(value) is not kind or (kind is int and not 0 <= value < 2**63):
                raise Malformed(f"expected {kind.__name__}")
            return value

        return scalar
    repeated = get_origin(kind) is tuple
    parts = [*map(_checker, get_args(kind)[:1] if repeated else get_type_hints(kind).values())]

    def array(value: Any) -> Any:
        if type(value) is not tuple or not (repeated or len(value) == len(parts)):
            raise Malformed(f"expected {kind.__name__}")
        return tuple(map(parts[0], value)) if repeated else kind._make(map(call, parts, value))

    return array
