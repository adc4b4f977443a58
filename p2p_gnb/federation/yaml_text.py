"""Writing `peers.yaml`."""

from typing import Any

from p2p_gnb.federation.flow import flow
from p2p_gnb.federation.keys import format_key
from p2p_gnb.federation.peers import Address, Federation, Peer
from p2p_gnb.text import duration


def to_yaml(federation: Federation) -> str:
    lines = [f"federation: {flow(federation.name)}"] if federation.name else []
    lines += ["peers:", *map(peer_entry, federation.peers)]
    lines += [f"quorum: {federation.quorum or 'all'}", f"timeout: {duration(federation.timeout_s)}"]
    for key, section in federation.settings.items():
        lines += block(key, section) if section else []
    return "\n".join(lines) + "\n"


def block(key: str, value: Any, indent: str = "") -> list[str]:
    """Write a section with a line for each entry, and for each column or analysis."""
    if isinstance(value, dict) and not indent:
        return [f"{key}:", *(line for k, v in value.items() for line in block(k, v, "  "))]
    if key in ("study", "features", "outcomes"):
        return [f"{indent}{key}:", *(f"{indent}  - {flow(item)}" for item in value)]
    return [f"{indent}{key}: {flow(value)}"]


def peer_entry(peer: Peer) -> str:
    lines = [f"  - name: {flow(peer.name)}"]
    lines += [f"    address: {_address(peer.address)}"] if peer.address else []
    lines += [f"    public_key: {format_key(peer.public_key)}"]
    lines += ["    relay: true"] if peer.relay else []
    return "\n".join(lines)


def _address(address: Address) -> str:
    return flow(str(address)) if ":" in address.host else str(address)
