"""A YAML document as a tree of text in which every value knows its line.

Scalars stay text until a caller asks for a type. YAML's own guesses would turn the class `no`
into False and the code `010` into 8 or 10.
"""

import codecs
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.text import listed, nearest, printable, quoted

T = TypeVar("T")

MAX_BYTES = 2 << 20
MAX_VALUES = 500_000  # counted with aliases expanded, which stops an alias bomb
MAX_DEPTH = 12
MAX_TEXT = 1_000

_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SYNTAX_HINT = "use plain spaces, not tabs, and quote text that holds : # [ ] { } or a comma"


class Element(NamedTuple):
    """One value. `key` is what messages call it, and `where` is its file and line."""

    value: "str | list[Element] | dict[str, Element]"
    key: str
    where: str
    null: bool = False

    @classmethod
    def of(cls, value: Any, key: str, where: str) -> "Element":
        """Wrap plain data, such as the schema inside a model file."""
        if isinstance(value, dict):
            return cls({str(k): cls.of(v, str(k), where) for k, v in value.items()}, key, where)
        if isinstance(value, list | tuple):
            return cls([cls.of(item, key, where) for item in value], key, where)
        return cls(str(value), key, where, value is None)

    def error(self, problem: str, hint: str = "") -> InputError:
        return InputError(f"{self.where}: {problem}", hint or "correct that line")

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"{self.key} must be a single value", _SYNTAX_HINT)
        if len(self.value) > MAX_TEXT:
            raise self.error(f"{self.key} is longer than {MAX_TEXT:,} characters")
        if re.search("[\ud800-\udfff]", self.value):
            raise self.error(f"{self.key} holds an escape that is not a character")
        return self.value.strip()

    def parsed(self, parse: Callable[[str], T]) -> T:
        """Apply a parser whose ValueError completes the sentence `KEY "TEXT" ...`."""
        text = self.text()
        try:
            return parse(text)
        except ValueError as error:
            raise self.error(f"{self.key} {quoted(text)} {error}") from None

    def number(self, low: float = -math.inf, high: float = math.inf) -> float:
        text = self.text()
        if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text)):
            raise self.error(f"{self.key} must be a number, not {quoted(text)}")
        if not low <= value <= high:
            span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise self.error(f"{self.key} must be {span}, not {text}")
        return value + 0.0  # -0 and 0 must have one digest

    def integer(self, low: int, high: int) -> int:
        if not (value := self.number(low, high)).is_integer():
            raise self.error(f"{self.key} must be a whole number, not {self.text()}")
        return int(value)

    def choice(self, choices: Collection[str]) -> str:
        if (text := self.text().lower()) not in choices:
            raise self.error(f"{self.key} cannot be {quoted(text)}", _suggest(text, choices))
        return text

    def flag(self) -> bool:
        return _FLAGS[self.choice(_FLAGS)]

    def items(self) -> list["Element"]:
        if not isinstance(self.value, list):
            raise self.error(f"{self.key} must be a list", f"write it as `{self.key}: [a, b]`")
        return self.value

    def texts(self) -> tuple[str, ...]:
        """A list of values, or a single one standing for a list of one."""
        return tuple(n.text() for n in ([self] if isinstance(self.value, str) else self.items()))

    def fields(self, *known: str, required: Collection[str] = ()) -> dict[str, "Element"]:
        """The entries of a mapping, less those left empty."""
        if not isinstance(self.value, dict):
            raise self.error(
                f"{self.key} must hold `key: value` entries", f"its keys are {listed(known, 12)}"
            )
        for key, element in self.value.items():
            if key not in known:
                raise element.error(
                    f"unknown key {quoted(key)} in {self.key}", _suggest(key, known)
                )
        found = {key: element for key, element in self.value.items() if not element.null}
        for key in required:
            if key not in found:
                raise self.error(f"{self.key} has no {key}", f"add `{key}:` there")
        return found


def _suggest(text: str, choices: Collection[str]) -> str:
    close = nearest(text, choices)
    return f"did you mean {quoted(close)}?" if close else f"choose from {listed([*choices], 12)}"


def load(path: Path) -> Element:
    data = files.read(path, MAX_BYTES)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return parse(data.decode("utf-16" if wide else "utf-8-sig"), str(path))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text", "save the file as UTF-8") from None


def parse(text: str, name: str) -> Element:
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    builder = _Builder(name)
    try:
        for event in YAML(typ="base").parse(text):
            builder.take(event)
    except InputError:
        raise
    # ruamel asserts on an unknown %YAML version, and lets chr() fail on an escape out of range.
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if (start := getattr(error, "context_mark", None)) and start.line != line:
            problem += f", in what starts on line {start.line + 1}"
        raise InputError(f"{name}, line {line + 1}: {printable(problem)}", _SYNTAX_HINT) from None
    if not builder.documents:
        raise InputError(f"{name} is empty", "draft one with `p2p-gnb init TABLE --label COLUMN`")
    if len(builder.documents) > 1:
        raise builder.documents[1].error("a second document starts here", "remove the `---`")
    return builder.documents[0]


class _Builder:
    """Builds the tree from parser events, so that depth and size are refused as they appear."""

    def __init__(self, name: str) -> None:
        self.documents: list[Element] = []
        self._name = name
        self._open: list[
            tuple[Any, list[Element], int]
        ] = []  # start event, children, values before
        self._anchors: dict[str, tuple[Element, int]] = {}
        self._values = 0

    def take(self, event: Any) -> None:
        kind = type(event).__name__
        here = Element("", "the file", f"{self._name}, line {event.start_mark.line + 1}")
        if kind in ("SequenceStartEvent", "MappingStartEvent"):
            if len(self._open) == MAX_DEPTH:
                raise here.error("this is nested too deeply")
            self._open.append((event, [], self._values))
        elif kind in ("SequenceEndEvent", "MappingEndEvent"):
            start, children, before = self._open.pop()
            value = children if kind == "SequenceEndEvent" else _mapping(children)
            where = f"{self._name}, line {start.start_mark.line + 1}"
            self._add(Element(value, "the file", where), start.anchor, before)
        elif kind == "ScalarEvent":
            null = not event.style and event.value in ("", "~", "null")
            if event.value or not null or self._open:  # a closing `---` is no second document
                self._add(here._replace(value=event.value, null=null), event.anchor, self._values)
        elif kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise here.error(f"no anchor is named {quoted(event.anchor)}", _SYNTAX_HINT)
            element, size = self._anchors[event.anchor]
            self._values += size
            self._add(element._replace(where=here.where), None, 0)

    def _add(self, element: Element, anchor: str | None, before: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            raise element.error(f"the file holds more than {MAX_VALUES:,} values")
        if anchor:
            self._anchors[anchor] = element, self._values - before
        (self._open[-1][1] if self._open else self.documents).append(element)


def _mapping(children: list[Element]) -> dict[str, Element]:
    entries: dict[str, Element] = {}
    merged: dict[str, Element] = {}
    for name, element in zip(children[::2], children[1::2], strict=True):
        key = name._replace(key="a key").text()
        if key == "<<" and isinstance(element.value, dict):
            merged |= element.value
            continue
        if key in entries:
            raise name.error(f"{quoted(key)} is given twice", "remove one of the two")
        label, value = printable(key), element.value
        if isinstance(value, list):
            value = [item._replace(key=f"an entry of {label}") for item in value]
        entries[key] = Element(value, label, name.where, element.null)
    return merged | entries
