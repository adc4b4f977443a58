"""Writing `peers.yaml`: the commented draft that `init` prints, and a federation's whole file."""

from collections.abc import Iterable, Mapping
from typing import Any

from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.keys import format_key
from p2p_gnb.config.loader import STUDY_FOLDS, Config
from p2p_gnb.config.peers import Address, Federation, Peer
from p2p_gnb.config.schema import Schema
from p2p_gnb.config.schema_section import plain_schema
from p2p_gnb.util.text import duration, printable

_HEAD = """\
# A draft made from one site's table. Every site will see the names and values listed here, so
# read it before you share it. Add any classes and categories that only other sites have.
"""
_EVALUATIONS = {
    "model": "holdout: 0.3    # the share of a site's rows to test on, unless it gives --test",
    "study": f"folds: {STUDY_FOLDS}        # each row is tested by a model that has not seen it",
}
_FIXED = "fixed: site"
_FIXED_REMARK = "# an intercept for each site, so that effects are adjusted for site"
_TAIL = """
privacy:
  min_count: 3    # the default: no total may describe fewer people than this

timeout: 10m      # how long to wait for the others to arrive

# Each site runs `p2p-gnb keygen NAME --address HOST:PORT` and sends the entry that it prints.
# Paste the entries below. Their order is the order of the ring.
peers:
"""


def draft_yaml(
    schema: Schema, config: Config, tests: bool, notes: Iterable[str], remarks: Mapping[str, str]
) -> str:
    """Return a draft of `peers.yaml`, with this schema and the analyses in `config`.

    The draft has an `evaluation` section only if `tests` is true. The `notes` go at the top as
    comments, and the `remarks` go beside the features that they name.
    """
    lines = [_HEAD, *(f"# Note: {printable(note)}." for note in notes)]
    plain = plain_schema(schema, to_run=True)
    features = plain.pop("features")
    lines += [
        *section_lines("schema", plain),
        "  features:       # a bare name is a numeric column",
    ]
    for column, feature in zip(schema.features, features, strict=True):
        remark = f"    # {remarks[column.name]}" if column.name in remarks else ""
        lines.append(f"    - {inline_yaml(feature)}{remark}")
    key = "study" if config.has("study") else "model"
    lines.append("")
    for line in section_lines(key, config.root.plain()[key]):
        lines.append(f"{line}    {_FIXED_REMARK}" if _FIXED in line else line)
    if tests:
        lines += ["", "evaluation:", f"  {_EVALUATIONS[key]}"]
    return "\n".join([*lines, _TAIL])


def to_yaml(federation: Federation) -> str:
    """Return a `peers.yaml` for a federation, with every setting spelt out."""
    lines = [f"federation: {inline_yaml(federation.name)}"] if federation.name else []
    lines += ["peers:", *map(peer_entry, federation.peers)]
    lines += [f"quorum: {federation.quorum or 'all'}", f"timeout: {duration(federation.timeout_s)}"]
    for key, section in federation.settings.items():
        if section:
            lines += section_lines(key, section)
    return "\n".join(lines) + "\n"


def section_lines(key: str, value: Any, indent: str = "") -> list[str]:
    """Return a section as lines of YAML: one for each entry, and for each column or analysis."""
    if isinstance(value, dict) and not indent:
        return [f"{key}:", *(line for k, v in value.items() for line in section_lines(k, v, "  "))]
    if key in ("study", "features", "outcomes"):
        return [f"{indent}{key}:", *(f"{indent}  - {inline_yaml(item)}" for item in value)]
    return [f"{indent}{key}: {inline_yaml(value)}"]


def peer_entry(peer: Peer) -> str:
    """Return a peer's entry, ready to paste under `peers:`."""
    lines = [f"  - name: {inline_yaml(peer.name)}"]
    if peer.address:
        lines.append(f"    address: {_address(peer.address)}")
    lines.append(f"    public_key: {format_key(peer.public_key)}")
    if not peer.is_site:
        lines.append(f"    {peer.role}: true")
    return "\n".join(lines)


def _address(address: Address) -> str:
    """Return an address as YAML, in which the brackets of an IPv6 address need quotes."""
    return inline_yaml(str(address)) if ":" in address.host else str(address)
