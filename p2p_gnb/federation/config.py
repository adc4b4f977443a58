"""Reading `peers.yaml`. Every refusal names its line."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from p2p_gnb.errors import InputError
from p2p_gnb.federation import document
from p2p_gnb.federation.element import Element
from p2p_gnb.federation.keys import KEYGEN_HINT, link_key, parse_key
from p2p_gnb.federation.peers import MIN_MEMBERS, Address, Federation, Peer, parse_name
from p2p_gnb.federation.schema import Schema
from p2p_gnb.federation.schema_section import read_schema
from p2p_gnb.federation.settings import (
    MAX_PEERS,
    MIN_COUNT,
    Evaluation,
    Privacy,
    read_evaluation,
    read_privacy,
)
from p2p_gnb.text import normalise, parse_duration, quoted

FORMAT = 1
STUDY_FOLDS = 5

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


class Config:
    """A parsed file, whose peers and schema may still be missing: `local` supplies its own.

    Any paths in it start from `folder`.
    """

    def __init__(self, root: Element | None = None, folder: Path = Path()) -> None:
        self.root, self.folder = root or Element({}, "the file", "the settings"), folder
        stated = self.root.get("format")
        if stated and stated.integer(1, 10**6) > FORMAT:  # before the keys a newer one may add
            raise stated.error(f"format {stated.text()} is too new", "upgrade p2p-gnb")
        self._fields = self.root.fields(*_KEYS)

    @classmethod
    def load(cls, path: Path) -> "Config":
        if not path.exists():
            raise InputError(
                f"there is no file {path}", "give the federation's peers.yaml with --config"
            )
        return cls(document.load(path), path.parent)

    def has(self, section: str) -> bool:
        return section in self._fields

    def section(self, name: str) -> Element | None:
        return self._fields.get(name)

    def schema(self) -> Schema:
        return read_schema(self.root.fields(*_KEYS, required=["schema"])["schema"])

    def peers(self, rehearsal: bool = False) -> tuple[Peer, ...]:
        """For a rehearsal, which brings its own keys and ports, only names and roles count."""
        if not (element := self._fields.get("peers")):
            place = self.root.value.get("peers") if isinstance(self.root.value, dict) else None
            hint = "list under `peers:` the entry that `p2p-gnb keygen` prints at each site"
            raise (place or self.root).error("there are no peers", hint)
        entries = element.items()
        if len(entries) > MAX_PEERS:
            raise element.error(f"there are {len(entries)} peers, and the limit is {MAX_PEERS}")
        peers = tuple(_peer(entry, rehearsal) for entry in entries)
        _refuse_shared(entries, peers)
        if sum(not peer.relay for peer in peers) < MIN_MEMBERS:
            raise element.error(
                "a federation needs at least two peers with data", "list the others"
            )
        if not rehearsal and not any(peer.address for peer in peers):
            raise element.error(
                "no peer has an address, so none can be dialled",
                "give at least one an address, or add a relay",
            )
        return peers

    def federation(self, peers: tuple[Peer, ...], settings: dict[str, Any]) -> Federation:
        found, fields = Federation(peers, settings), self._fields
        if "federation" in fields:
            found = found._replace(name=fields["federation"].text())
        if "timeout" in fields:
            found = found._replace(timeout_s=fields["timeout"].parsed(parse_duration))
        if "quorum" in fields:
            found = found._replace(quorum=_quorum(fields["quorum"], len(found.sites)))
        return found

    def evaluation(self) -> Evaluation:
        default = Evaluation(0.0, folds=STUDY_FOLDS) if self.has("study") else Evaluation()
        if not (section := self.section("evaluation")):
            return default
        evaluation = read_evaluation(section, default)
        if evaluation.by_site and not self.privacy().shares_site_totals:
            raise (section.get("by_site") or section).error(
                "by_site shows every member each site's own totals and figures",
                "if all sites agree to that, add `privacy: {site_totals: shared}`",
            )
        return evaluation

    def privacy(self) -> Privacy:
        section = self.section("privacy")
        return read_privacy(section) if section else Privacy()

    def with_min_count(self, default: int) -> "Config":
        """Return the same file with this `min_count`, unless it has its own, or has `epsilon`."""
        privacy = self.privacy()
        if privacy.min_count or privacy.epsilon:
            return self
        section = self.section("privacy") or Element.of({}, "privacy", self.root.where)
        fields = section.fields(*Privacy._fields)
        fields["min_count"] = Element.of(default, "min_count", section.where)
        return self.with_section("privacy", section._replace(value=fields))

    def rehearsed(self) -> "Config":
        """Return the file as a rehearsal runs it, with the guard on only where a node's would be.

        A file that lists no public key is run by one person, who holds every row already.
        """
        peers = self.section("peers")
        is_real = peers and any(entry.get("public_key") for entry in peers.items())
        return self.with_min_count(MIN_COUNT if is_real else 1)

    def with_section(self, name: str, section: Element) -> "Config":
        return Config(self.root._replace(value=self._fields | {name: section}), self.folder)

    def with_evaluation(self, evaluation: Evaluation, origin: str = "") -> "Config":
        section = Element.of(evaluation.plain(), "evaluation", origin or self.root.where)
        return self.with_section("evaluation", section)

    def with_kinds(self, kinds: Sequence[str]) -> "Config":
        """Return the same file with these kinds of analysis, at their defaults, for its own."""
        kept = {k: v for k, v in self._fields.items() if k not in ("model", "study")}
        key, section = analyses_section(kinds)
        kept[key] = Element.of(section, key, "--analysis")
        return Config(self.root._replace(value=kept), self.folder)


def analyses_section(kinds: Sequence[str]) -> tuple[str, Any]:
    """One kind is a `model`. Several are a `study`, each named by its kind."""
    if len(kinds) == 1:
        return "model", {"kind": kinds[0]}
    return "study", [{"name": kind, "kind": kind} for kind in kinds]


def _peer(element: Element, rehearsal: bool) -> Peer:
    fields = element.fields("name", "address", "public_key", "relay", required=["name"])
    name = fields["name"].parsed(parse_name)
    address = fields["address"].parsed(Address.parse_dialled) if "address" in fields else None
    relay = "relay" in fields and fields["relay"].flag()
    if rehearsal:
        return Peer(name, b"", address, relay)
    if relay and not address:
        raise element.error(f"the relay {quoted(name)} has no address", "a relay must be dialled")
    if "public_key" not in fields:
        raise element.error(f"peer {quoted(name)} has no public_key", KEYGEN_HINT)
    text = fields["public_key"].text()
    try:
        return Peer(name, parse_key(text), address, relay)
    except ValueError as error:
        problem = f"the public_key of {quoted(name)} {error}"
        raise fields["public_key"].error(problem, KEYGEN_HINT) from None


def _refuse_shared(entries: list[Element], peers: tuple[Peer, ...]) -> None:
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
    if element.text().lower() == "all":
        return None
    quorum, least = element.integer(0, MAX_PEERS), min(sites, max(3, sites // 2 + 1))
    if not least <= quorum <= sites:
        raise element.error(
            f"a quorum of {quorum} does not suit {sites} sites",
            f"use `all`, or from {least} to {sites}: more than half, and at least 3",
        )
    return None if quorum == sites else quorum
