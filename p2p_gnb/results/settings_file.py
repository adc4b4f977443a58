"""`settings.json`: what a run was asked to do, and what `min_count` did. All sign it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from p2p_gnb import files
from p2p_gnb.federation.peers import Federation
from p2p_gnb.json_text import to_json

FORMAT = 1
NAME = "settings.json"
DEFAULTS = 2  # which set of defaults filled in what peers.yaml left out; 1 if the key is absent


def _sections(federation: Federation) -> dict[str, Any]:
    return {"federation": federation.name, "quorum": federation.quorum, **federation.settings}


def dump(federation: Federation, guarded: Mapping[str, Sequence[str]]) -> bytes:
    """`guarded` is by the name of the analysis, which a lone model lacks."""
    changes = {name or "model": [*map(_signed_form, notes)] for name, notes in guarded.items()}
    head = {"format": FORMAT, "defaults": DEFAULTS}
    return to_json(head | {"settings": _sections(federation), "guarded": changes})


def has_first_defaults(folder: Path) -> bool:
    path = folder / NAME
    return path.is_file() and "defaults" not in files.read_json(path, "settings", FORMAT)


def _signed_form(note: str) -> str:
    """Unlike a report, it escapes joiners and special spaces: all releases must sign one text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in note)


def differences(folder: Path, federation: Federation) -> list[str]:
    """Name the sections in which a folder's settings are not the federation's."""
    signed = files.read_json(folder / NAME, "settings", FORMAT).get("settings")
    signed = signed if isinstance(signed, dict) else {}
    given = json.loads(json.dumps(_sections(federation)))
    return [key for key in signed | given if signed.get(key) != given.get(key)]
