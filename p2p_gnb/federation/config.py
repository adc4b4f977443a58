"""Reading `peers.yaml`. Every refusal names its line."""

from collections.abc import Hashable
from pathlib import Path

from p2p_gnb.errors import InputError
from p2p_gnb.federation import document, settings
from p2p_gnb.federation.document import Element
from p2p_gnb.federation.keys import KEYGEN_HINT, link_key, parse_key
from p2p_gnb.federation.schema_section import read_schema
from p2p_gnb.federation.terms import (
    MAX_PEERS,
    MIN_MEMBERS,
    Address,
    Evaluation,
    Federation,
    Peer,
    parse_duration,
    parse_name,
)
from p2p_gnb.schema import Schema
from p2p_gnb.text import normalise, quoted

FORMAT = 1
_KEYS = (
    "format",
    "federation",
    "peers",
    "quorum",
    "timeout",
    "schema",
    "model",
    "evaluation",
    "privacy",
)


class Config:
    """A parsed file, whose peers and schema may still be missing: `local` supplies its own."""

    def __init__(self, root: Element | None = None) -> None:
        self._root = root or Element({}, "the file", "the settings")
        entries = self._root.value
        stated = entries.get("format") if isinstance(entries, dict) else None
        if stated and stated.integer(1, 10**6) > FORMAT:  # before the keys a newer one may add
            raise stated.error(f"format {stated.text()} is too new", "upgrade p2p-gnb")
        self._fields = self._root.fields(*_KEYS)

    @classmethod
    def load(cls, path: Path) -> "Config":
        if not path.exists():
            raise InputError(
                f"there is no file {path}", "give the federation's peers.yaml with --config"
            )
        return cls(document.load(path))

    def has(self, section: str) -> bool:
        return section in self._fields

    def schema(self) -> Schema:
        return read_schema(self._root.fields(*_KEYS, required=["schema"])["schema"])

    def peers(self, rehearsal: bool = False) -> tuple[Peer, ...]:
        """For a rehearsal, which brings its own keys and ports, only names and roles count."""
        if not (element := self._fields.get("peers")):
            place = self._root.value.get("peers") if isinstance(self._root.value, dict) else None
            hint = "list under `peers:` the entry that `p2p-gnb keygen` prints at each site"
            raise (place or self._root).error("there are no peers", hint)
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

    def federation(
        self, peers: tuple[Peer, ...] | None = None, schema: Schema | None = None
    ) -> Federation:
        fields = self._fields
        found = Federation(peers or self.peers(), schema or self.schema())
        if "federation" in fields:
            found = found._replace(name=fields["federation"].text())
        if "timeout" in fields:
            found = found._replace(timeout_s=fields["timeout"].parsed(parse_duration))
        if "quorum" in fields:
            found = found._replace(quorum=_quorum(fields["quorum"], len(found.sites)))
        if "model" in fields:
            section = fields["schema"].value if "schema" in fields else None
            classes = section.get("classes") if isinstance(section, dict) else None
            found = found._replace(
                model=settings.read_model(fields["model"], found.schema, classes)
            )
        if "privacy" in fields:
            found = found._replace(privacy=settings.read_privacy(fields["privacy"], found.schema))
        found = found._replace(evaluation=self.evaluation())
        settings.refuse_unworkable(fields, self._root, found)
        return found

    def evaluation(self) -> Evaluation:
        section = self._fields.get("evaluation")
        return settings.read_evaluation(section) if section else Evaluation()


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
