"""Reading `peers.yaml`. Every error names its line.

The file comes from someone else, so it is read within limits on its size and depth.
"""

import codecs
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from p2p_gnb.config.element import SYNTAX_HINT, Element
from p2p_gnb.config.keys import KEYGEN_HINT, link_key, parse_key
from p2p_gnb.config.peers import MIN_MEMBERS, Address, Federation, Peer, parse_name
from p2p_gnb.config.schema import Schema
from p2p_gnb.config.schema_section import SCHEMA_KEYS, read_schema
from p2p_gnb.config.settings import (
    MAX_PEERS,
    MIN_COUNT,
    Evaluation,
    Privacy,
    read_evaluation,
    read_privacy,
)
from p2p_gnb.errors import InputError
from p2p_gnb.util import files
from p2p_gnb.util.text import normalise, parse_duration, printable, quoted

FORMAT = 1
STUDY_FOLDS = 5

MAX_BYTES = 2 << 20
MAX_VALUES = 500_000  # counted with aliases expanded, which stops an alias bomb
MAX_DEPTH = 12

_KEYS = (
    "format",
    "federation",
    "peers",
    "quorum",
    "timeout",
    "schema",
    "model",
    "study",
    "evaluation",
    "privacy",
)

# Hints for unknown keys that people are likely to write.
_HINTS = {
    **dict.fromkeys(SCHEMA_KEYS, "put it under `schema:`, indented"),
    **dict.fromkeys(Evaluation._fields, "put it under `evaluation:`, indented"),
    **dict.fromkeys(Privacy._fields, "put it under `privacy:`, indented"),
    **dict.fromkeys(
        ["analysis", "analyses", "models"],
        "put one analysis under `model`, or a list under `study`",
    ),
    **dict.fromkeys(["sites", "nodes", "members"], "list the sites under `peers`"),
    "kind": "put it under `model:`, indented",
    "name": "to name the federation, write `federation: NAME`",
    "data": "remove it: each site gives its own table to `p2p-gnb node`, with --data",
}
_PEER_HINTS = {
    **dict.fromkeys(["host", "ip", "port", "url"], "write `address: HOST:PORT`"),
    **dict.fromkeys(["key", "pubkey"], "write `public_key`, with the line in that site's NAME.pub"),
    "data": _HINTS["data"],
}


class Config:
    """A parsed `peers.yaml`, each of whose sections is checked when it is asked for.

    The peers and the schema may be absent, since `p2p-gnb local` can supply its own. Any paths in
    the file are relative to `folder`. A proposed study has `attachments` instead: the only files
    that it can name, by those names.
    """

    def __init__(
        self,
        root: Element | None = None,
        folder: Path = Path(),
        attachments: Mapping[str, bytes] | None = None,
    ) -> None:
        self.root = root or Element({}, "the file", "the settings")
        self.folder = folder
        self.attachments = attachments
        stated = self.root.get("format")
        # The format is checked first, since a newer one may have keys that are unknown here.
        if stated and stated.integer(1, 10**6) > FORMAT:
            raise stated.error(f"format {stated.text()} is too new", "upgrade p2p-gnb")
        self._fields = self.root.fields(*_KEYS, hints=_HINTS)

    @classmethod
    def load(cls, path: Path) -> "Config":
        if not path.exists():
            raise InputError(
                f"there is no file {path}", "give the federation's peers.yaml with --config"
            )
        return cls(load_yaml(path), path.parent)

    def has(self, section: str) -> bool:
        return section in self._fields

    def section(self, name: str) -> Element | None:
        return self._fields.get(name)

    def schema(self) -> Schema:
        return read_schema(self.root.fields(*_KEYS, required=["schema"])["schema"])

    def peers(self, rehearsal: bool = False) -> tuple[Peer, ...]:
        """Return the peers, in ring order.

        A `rehearsal` on one machine makes its own keys and ports, so the file need not give any.
        It has no analysts.
        """
        element = self._fields.get("peers")
        if not element:
            empty = self.root.value.get("peers") if isinstance(self.root.value, dict) else None
            hint = "list under `peers:` the entry that `p2p-gnb keygen` prints at each site"
            raise (empty or self.root).error("there are no peers", hint)
        entries = element.items()
        if len(entries) > MAX_PEERS:
            raise element.error(f"there are {len(entries)} peers, and the limit is {MAX_PEERS}")
        peers = tuple(_peer(entry, rehearsal) for entry in entries)
        _refuse_shared(entries, peers)
        if sum(peer.is_site for peer in peers) < MIN_MEMBERS:
            raise element.error(
                "a federation needs at least two peers with data", "add the other sites"
            )
        if not rehearsal and not any(peer.address for peer in peers):
            raise element.error(
                "no peer has an address, so none can be dialled",
                "give at least one an address, or add a relay",
            )
        return tuple(peer for peer in peers if not (rehearsal and peer.analyst))

    def federation(self, peers: tuple[Peer, ...], settings: dict[str, Any]) -> Federation:
        """Return a federation of these peers, with the file's name, timeout and quorum."""
        federation = Federation(peers, settings)
        if name := self.section("federation"):
            federation = federation._replace(name=name.text())
        if timeout := self.section("timeout"):
            federation = federation._replace(timeout_s=timeout.parsed(parse_duration))
        if quorum := self.section("quorum"):
            federation = federation._replace(quorum=_quorum(quorum, len(federation.sites)))
        return federation

    def evaluation(self) -> Evaluation:
        """Return how models are tested: by default, on folds for a `study`, else on a holdout."""
        default = Evaluation(0.0, folds=STUDY_FOLDS) if self.has("study") else Evaluation()
        section = self.section("evaluation")
        if not section:
            return default
        evaluation = read_evaluation(section, default)
        if evaluation.by_site and not self.privacy().shares_site_totals:
            raise (section.get("by_site") or section).error(
                "testing with `by_site` would show each site's own totals and figures to all sites",
                "if all sites agree to that, add `privacy: {site_totals: shared}`",
            )
        return evaluation

    def privacy(self) -> Privacy:
        section = self.section("privacy")
        return read_privacy(section) if section else Privacy()

    def with_min_count(self, default: int) -> "Config":
        """Return a copy with `min_count` set to `default`, unless it or `epsilon` is given."""
        privacy = self.privacy()
        if privacy.min_count or privacy.epsilon:
            return self
        section = self.section("privacy") or Element.of({}, "privacy", self.root.where)
        fields = section.fields(*Privacy._fields)
        fields["min_count"] = Element.of(default, "min_count", section.where)
        return self.with_section("privacy", section._replace(value=fields))

    def rehearsed(self) -> "Config":
        """Return the settings with a default `min_count` for a trial run on one machine.

        A file that lists public keys is meant for real sites, and gets `MIN_COUNT`. Any other is
        run by one person, who holds every row already, and gets 1, which is no limit.
        """
        peers = self.section("peers")
        is_real = peers and any(entry.get("public_key") for entry in peers.items())
        return self.with_min_count(MIN_COUNT if is_real else 1)

    def with_section(self, name: str, section: Element) -> "Config":
        """Return the same file with one section added or replaced."""
        root = self.root._replace(value=self._fields | {name: section})
        return Config(root, self.folder, self.attachments)

    def with_evaluation(self, evaluation: Evaluation, origin: str = "") -> "Config":
        """Return the same file with this `evaluation`. Errors about it will name the `origin`."""
        section = Element.of(evaluation.plain(), "evaluation", origin or self.root.where)
        return self.with_section("evaluation", section)

    def with_kinds(self, kinds: Sequence[str]) -> "Config":
        """Return the same file with its analyses replaced by these kinds, at their defaults."""
        kept = {k: v for k, v in self._fields.items() if k not in ("model", "study")}
        key, section = _analyses_section(kinds)
        kept[key] = Element.of(section, key, "--analysis")
        return Config(self.root._replace(value=kept), self.folder)


def _analyses_section(kinds: Sequence[str]) -> tuple[str, Any]:
    """Return the section that runs these analyses, and its name: `model` for one, else `study`."""
    if len(kinds) == 1:
        return "model", {"kind": kinds[0]}
    return "study", [{"name": kind, "kind": kind} for kind in kinds]


def _peer(element: Element, rehearsal: bool) -> Peer:
    keys = ("name", "address", "public_key", "relay", "analyst")
    fields = element.fields(*keys, required=["name"], hints=_PEER_HINTS)
    name = fields["name"].parsed(parse_name)
    address = fields["address"].parsed(Address.parse_dialled) if "address" in fields else None
    relay = "relay" in fields and fields["relay"].flag()
    analyst = "analyst" in fields and fields["analyst"].flag()
    if relay and analyst:
        hint = "remove `relay`: an analyst that has an address forwards messages too"
        raise element.error(f"peer {quoted(name)} is both a relay and an analyst", hint)
    if rehearsal:
        return Peer(name, b"", address, relay, analyst)
    if relay and not address:
        hint = "add `address: HOST:PORT`, since the other peers connect to a relay"
        raise element.error(f"the relay {quoted(name)} has no address", hint)
    if "public_key" not in fields:
        raise element.error(f"peer {quoted(name)} has no public_key", KEYGEN_HINT)
    text = fields["public_key"].text()
    try:
        return Peer(name, parse_key(text), address, relay, analyst)
    except ValueError as error:
        problem = f"the public_key of {quoted(name)} {error}"
        raise fields["public_key"].error(problem, KEYGEN_HINT) from None


def _refuse_shared(entries: list[Element], peers: tuple[Peer, ...]) -> None:
    """Refuse two peers that have the same name, key or address."""
    owners: dict[Hashable, str] = {}
    for entry, peer in zip(entries, peers, strict=True):
        # Two identity keys can have one link key, so compare those.
        key = peer.public_key and link_key(peer.public_key)
        for what, value in (
            ("name", normalise(peer.name)),
            ("public_key", key),
            ("address", peer.address),
        ):
            if value and value in owners:
                raise entry.error(
                    f"peer {quoted(peer.name)} has the same {what} as {quoted(owners[value])}",
                    f"give each peer its own {what}",
                )
            owners[value] = peer.name


def _quorum(element: Element, sites: int) -> int | None:
    """Read `quorum`, the fewest sites that may run without the rest. None means every site."""
    if element.text().lower() == "all":
        return None
    quorum = element.integer(0, MAX_PEERS)
    least = min(sites, max(3, sites // 2 + 1))
    if not least <= quorum <= sites:
        choices = "use `all`" if least == sites else f"use `all`, or from {least} to {sites}"
        raise element.error(
            f"`quorum`, the fewest sites that may run, cannot be {quorum} with {sites} sites",
            f"{choices}: a quorum is more than half, and at least 3",
        )
    return None if quorum == sites else quorum


def load_yaml(path: Path) -> Element:
    return parse_yaml(read_text(path), str(path))


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8, or in UTF-16 if it has a byte order mark."""
    data = files.read(path, MAX_BYTES)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text", "save the file as UTF-8") from None


def parse_yaml(text: str, name: str) -> Element:
    """Parse one YAML document. Errors call it `name`."""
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
        start = getattr(error, "context_mark", None)
        if start and start.line != line:
            problem += f", in what starts on line {start.line + 1}"
        raise InputError(f"{name}, line {line + 1}: {printable(problem)}", SYNTAX_HINT) from None
    if not builder.documents:
        raise InputError(f"{name} is empty", "draft one with `p2p-gnb init TABLE --label COLUMN`")
    if len(builder.documents) > 1:
        raise builder.documents[1].error("a second YAML document starts here", "remove the `---`")
    return builder.documents[0]


class _Builder:
    """Builds `Element`s from the YAML parser's events, within limits on depth and number."""

    def __init__(self, name: str) -> None:
        self.documents: list[Element] = []
        self._name = name
        # For each unfinished list or mapping: its start event, its children, and `_values` then.
        self._open: list[tuple[Any, list[Element], int]] = []
        self._anchors: dict[str, tuple[Element, int]] = {}  # each with its number of values
        self._values = 0

    def take(self, event: Any) -> None:
        kind = type(event).__name__
        here = Element("", "the file", f"{self._name}, line {event.start_mark.line + 1}")
        if kind in ("SequenceStartEvent", "MappingStartEvent"):
            if len(self._open) == MAX_DEPTH:
                raise here.error(f"this is nested too deeply: the limit is {MAX_DEPTH} levels")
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
                text = quoted(f"*{event.anchor}")
                problem = f"YAML reads the * in {text} as a reference to a name that no & defines"
                raise here.error(problem, f"if you mean it as text, put it in quotes: {text}")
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
    """Build a mapping from alternating keys and values. YAML's key `<<` merges in another."""
    entries: dict[str, Element] = {}
    merged: dict[str, Element] = {}
    for name, element in zip(children[::2], children[1::2], strict=True):
        key = name._replace(key="a key").text()
        if key == "<<" and isinstance(element.value, dict):
            merged |= element.value
            continue
        if key in entries:
            raise name.error(f"{quoted(key)} is given twice", "remove one of the two")
        label = printable(key)
        value = element.value
        if isinstance(value, list):
            value = [item._replace(key=f"an entry of {label}") for item in value]
        entries[key] = Element(value, label, name.where, element.null)
    return merged | entries
