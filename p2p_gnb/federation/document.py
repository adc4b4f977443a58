"""Reading YAML into elements, within limits on its size and depth."""

import codecs
from pathlib import Path
from typing import Any

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.federation.element import SYNTAX_HINT, Element
from p2p_gnb.text import printable, quoted

MAX_BYTES = 2 << 20
MAX_VALUES = 500_000  # counted with aliases expanded, which stops an alias bomb
MAX_DEPTH = 12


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
        raise InputError(f"{name}, line {line + 1}: {printable(problem)}", SYNTAX_HINT) from None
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
                raise here.error(f"no anchor is named {quoted(event.anchor)}", SYNTAX_HINT)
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
