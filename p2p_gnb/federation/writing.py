"""A federation as plain data: for its digests, and for writing `peers.yaml`."""

import json
import re
from typing import Any

from p2p_gnb.federation.keys import format_key
from p2p_gnb.federation.schema_section import plain_schema
from p2p_gnb.federation.terms import Federation, Peer
from p2p_gnb.sodium import derive
from p2p_gnb.text import duration

_BARE = re.compile(r"\w(?:[\w ().:/-]*[\w)])?")


def settings_of(federation: Federation) -> dict[str, Any]:
    """The sections that shape the totals, with every default spelt out."""
    privacy = federation.privacy
    model: dict[str, Any] = {"kind": federation.model.kind, **federation.model._asdict()}
    if model.get("priors"):
        model["priors"] = dict(zip(federation.schema.class_names, model["priors"], strict=True))
    return {
        "schema": plain_schema(federation.schema),
        "model": _given(model),
        "evaluation": _given(federation.evaluation._asdict()),
        "privacy": _given(privacy._asdict() | ({} if privacy.epsilon else {"delta": None})),
    }


def section_digests(federation: Federation) -> dict[str, bytes]:
    """Digest what all peers must agree on. Layout, addresses and the timeout may differ."""
    sections = {
        "federation": federation.name,
        "peers": [[peer.name, peer.public_key.hex(), peer.relay] for peer in federation.peers],
        "quorum": federation.quorum,
        **settings_of(federation),
    }
    return {key: derive("section", json.dumps(value).encode()) for key, value in sections.items()}


def to_yaml(federation: Federation) -> str:
    lines = [f"federation: {flow(federation.name)}"] if federation.name else []
    lines += ["peers:", *map(peer_entry, federation.peers)]
    lines += [f"quorum: {federation.quorum or 'all'}", f"timeout: {duration(federation.timeout_s)}"]
    for section, entries in settings_of(federation).items():
        lines += [f"{section}:"] if entries else []
        for key, value in entries.items():
            if key == "features":
                lines += ["  features:", *(f"    - {flow(feature)}" for feature in value)]
            else:
                lines.append(f"  {key}: {flow(value)}")
    return "\n".join(lines) + "\n"


def peer_entry(peer: Peer) -> str:
    lines = [f"  - name: {flow(peer.name)}"]
    lines += [f"    address: {flow(str(peer.address))}"] if peer.address else []
    lines += [f"    public_key: {format_key(peer.public_key)}"]
    lines += ["    relay: true"] if peer.relay else []
    return "\n".join(lines)


def flow(value: Any) -> str:
    """Write a value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(k)}: {flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    if not isinstance(value, str):
        return repr(value)
    if _BARE.fullmatch(value) and ": " not in value and value != "null":
        return value
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped) + '"'


def _given(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}
