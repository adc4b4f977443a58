"""Typed msgpack: a message is a NamedTuple, checked against its annotations when decoded."""

from functools import cache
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
    message: T = _checked(kind, plain)
    return message


def _checked(kind: Any, value: Any) -> Any:
    if kind in (bytes, int, str, bool):
        if type(value) is not kind or (kind is int and not 0 <= value < 2**63):
            raise Malformed(f"expected {kind.__name__}")
        return value
    if type(value) is not tuple:
        raise Malformed("expected an array")
    if get_origin(kind) is tuple:
        item_kind = get_args(kind)[0]
        return tuple([_checked(item_kind, item) for item in value])
    kinds = _field_kinds(kind)
    if len(value) != len(kinds):
        raise Malformed(f"expected the fields of {kind.__name__}")
    return kind(*map(_checked, kinds, value))


@cache
def _field_kinds(kind: Any) -> tuple[Any, ...]:
    return tuple(get_type_hints(kind).values())
