"""`receipt.json` and `settings.json`: what the members signed, and how to verify it.

The receipt holds the SHA-256 of each shared result file, and every member's signature on those
digests. One of the files is `settings.json`, which records what the run was asked to do and what
`min_count` did. A signed file must have the same bytes at every member, even if the members run
different versions of this package. The receipt itself is not signed, so it records the version.
"""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from p2p_gnb.analyses.contract import TABLE
from p2p_gnb.config.keys import format_key, parse_key
from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import InputError, VerificationError
from p2p_gnb.evaluation.predictor import METRICS, MODEL
from p2p_gnb.json_text import to_json
from p2p_gnb.ring.protocol import records
from p2p_gnb.ring.protocol.records import Finish, members_digest
from p2p_gnb.util import files
from p2p_gnb.util.sodium import sha256
from p2p_gnb.util.text import listed, printable, trimmed, without_marks
from p2p_gnb.util.version import VERSION

SETTINGS_FORMAT = 1
SETTINGS = "settings.json"
# Which set of defaults filled in what peers.yaml left out. A file without this number used set 1.
DEFAULTS = 2

# A receipt of format 1 signs a single model's two files, and no settings. Format 3 adds `version`.
FORMAT = 3
RECEIPT = "receipt.json"
MODEL_FILES = (MODEL, METRICS)
_PATH = r"(\w[\w .-]*/)?\w[\w.-]*"  # a file in the folder, or in one analysis's subfolder
FRESH_COPY_HINT = "take a fresh copy of the folder from a member of the run"


class Receipt(NamedTuple):
    """The contents of `receipt.json`.

    `members` maps names to public keys, `digests` maps file paths to their SHA-256, and
    `signatures` maps names to the members' `Finish` records, exactly as they were signed.

    `version` is the p2p-gnb version that wrote this copy, or empty in a receipt before format 3.
    Nobody signs it, and it may differ between members.
    """

    run: bytes
    members: Mapping[str, bytes]
    digests: Mapping[str, bytes]
    signatures: Mapping[str, bytes]
    version: str = VERSION

    @property
    def unsigned(self) -> list[str]:
        """The members whose signatures are missing."""
        return [name for name in self.members if name not in self.signatures]

    @property
    def results(self) -> list[str]:
        """The signed files, other than `settings.json`."""
        return [name for name in self.digests if name != SETTINGS]

    @property
    def is_of_one_model(self) -> bool:
        return not any("/" in name for name in self.results)

    def dump(self) -> bytes:
        members = [{"name": n, "public_key": format_key(key)} for n, key in self.members.items()]
        return to_json(
            {
                "format": FORMAT,
                "version": self.version,
                "run": self.run.hex(),
                "complete": not self.unsigned,
                "members": members,
                "digests": {name: digest.hex() for name, digest in self.digests.items()},
                "signatures": {n: base64.b64encode(r).decode() for n, r in self.signatures.items()},
            }
        )

    @classmethod
    def load(cls, folder: Path) -> "Receipt":
        """Read a folder's receipt. This checks its form only; `verify` checks the signatures."""
        content: Any = files.read_json(folder / RECEIPT, "receipt", FORMAT)
        try:
            members = {m["name"].strip(): parse_key(m["public_key"]) for m in content["members"]}
            receipt = cls(
                bytes.fromhex(content["run"]),
                members,
                {name: bytes.fromhex(digest) for name, digest in content["digests"].items()},
                {n: base64.b64decode(r, validate=True) for n, r in content["signatures"].items()},
                content.get("version", "").strip(),
            )
            members_digest(members)  # a name that cannot be encoded fails here
            if len(members) != len(content["members"]) or not members:
                raise ValueError
            if not all(re.fullmatch(_PATH, without_marks(name)) for name in receipt.digests):
                raise ValueError
        except (LookupError, TypeError, ValueError, AttributeError):
            raise InputError(f"{folder / RECEIPT} is damaged", FRESH_COPY_HINT) from None
        return receipt


def verify(folder: Path, federation: Federation | None = None) -> Receipt:
    """Check a folder's files against every member's signature, and return its receipt.

    Given a `federation`, also check that the signers' keys and the signed settings are that
    federation's. A mismatch raises VerificationError.
    """
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}", "give the folder that holds receipt.json")
    if not (folder / RECEIPT).exists():
        _suggest_another_folder(folder)
    try:
        receipt = Receipt.load(folder)
        if not receipt.signatures:
            raise VerificationError(
                "nobody signed the receipt: the run did not finish", "run again"
            )
        if not receipt.results:
            raise VerificationError(
                "there is nothing to verify: no analysis of that run has a result",
                "its report says why",
            )
        _check_files(folder, receipt)
    except InputError as error:
        raise VerificationError(error.message, error.hint) from None
    _check_signatures(receipt)
    if federation:
        _check_members(receipt, federation)
        if SETTINGS in receipt.digests:
            _check_settings(folder, federation)
    if receipt.unsigned:
        raise VerificationError(
            f"the receipt is incomplete: the files match the signatures present, "
            f"but {printable(listed(receipt.unsigned))} did not sign",
            "another member's receipt.json may have every signature; copy it here",
        )
    return receipt


def _suggest_another_folder(folder: Path) -> None:
    """Raise an error with a hint if the receipt is one level above this folder, or one below."""
    outer = folder.absolute().parent
    if (outer / RECEIPT).exists():
        raise VerificationError(
            f"{folder} has no receipt of its own",
            f"if it is part of a study, give the study's folder, {outer}",
        )
    if inner := min(folder.glob(f"*/{RECEIPT}"), default=None):
        raise InputError(
            f"{folder} holds several peers' results",
            f"give one peer's folder, such as {inner.parent}",
        )


def _check_files(folder: Path, receipt: Receipt) -> None:
    for name, digest in receipt.digests.items():
        if (
            sha256(files.read(folder / files.path_from_name(name), files.MAX_RESULT_BYTES))
            != digest.hex()
        ):
            raise VerificationError(
                f"{folder / name} is not the file that was signed", FRESH_COPY_HINT
            )
    # An unsigned model here would pass for one of the run's, unless it has its own receipt.
    inner = [] if receipt.is_of_one_model else sorted(folder.glob("*/"))
    signed = {folder / files.path_from_name(name) for name in receipt.digests}
    analysis_folders = {path.parent for path in signed} - {folder}
    without_receipt = [subfolder for subfolder in inner if not (subfolder / RECEIPT).exists()]
    for parent in (folder, *without_receipt):
        names = list(MODEL_FILES)
        if parent in analysis_folders:  # elsewhere, a table.csv may be the user's own
            names.append(TABLE)
        for name in names:
            path = parent / name
            if path.exists() and path not in signed:
                raise VerificationError(
                    f"{path} is not among the files that were signed", FRESH_COPY_HINT
                )


def _check_signatures(receipt: Receipt) -> None:
    expected = receipt.run, members_digest(receipt.members), receipt.digests
    for name, raw in receipt.signatures.items():
        try:
            body = records.decode(raw, {receipt.members[name]: name}).body
            valid = (
                isinstance(body, Finish) and (body.run, body.members, dict(body.files)) == expected
            )
        except (KeyError, ValueError):
            valid = False
        if not valid:
            problem = f"the signature of {printable(name)} is not valid for this receipt"
            raise VerificationError(problem, FRESH_COPY_HINT)


def _check_members(receipt: Receipt, federation: Federation) -> None:
    sites = {peer.name: peer.public_key for peer in federation.sites}
    hint = "check that this is the peers.yaml of that run"
    unlisted = [name for name, key in receipt.members.items() if sites.get(trimmed(name)) != key]
    if unlisted:
        names = printable(listed(unlisted))
        raise VerificationError(f"peers.yaml does not list the key that signed as {names}", hint)
    needed = federation.quorum or len(sites)
    if len(receipt.members) < needed:
        problem = f"the run had {len(receipt.members)} sites, and peers.yaml requires {needed}"
        raise VerificationError(problem, hint)


def _check_settings(folder: Path, federation: Federation) -> None:
    if sections := _settings_differences(folder, federation):
        raise VerificationError(
            f"the run was made under other settings: peers.yaml differs in {listed(sections)}",
            f"compare it with {folder / SETTINGS}, which has the settings that were signed",
        )


def dump_settings(federation: Federation, guarded: Mapping[str, Sequence[str]]) -> bytes:
    """Return the bytes of `settings.json`.

    `guarded` maps each analysis's name (empty for a single model) to notes on what was left out or
    hidden because it covered fewer than `min_count` people.
    """
    changes = {
        name or "model": [_signed_form(note) for note in notes] for name, notes in guarded.items()
    }
    return to_json(
        {
            "format": SETTINGS_FORMAT,
            "defaults": DEFAULTS,
            "settings": _sections(federation),
            "guarded": changes,
        }
    )


def has_first_defaults(folder: Path) -> bool:
    """Return whether a stored run used p2p-gnb's original default settings, and not today's."""
    path = folder / SETTINGS
    return path.is_file() and "defaults" not in files.read_json(path, "settings", SETTINGS_FORMAT)


def _sections(federation: Federation) -> dict[str, Any]:
    return {"federation": federation.name, "quorum": federation.quorum, **federation.settings}


def _signed_form(note: str) -> str:
    """Return a note as `settings.json` stores it, with every unprintable character escaped.

    Members on different versions must sign the same text, so this must not follow `printable`,
    which keeps some joiners and spaces.
    """
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in note)


def _settings_differences(folder: Path, federation: Federation) -> list[str]:
    """Return the sections of `peers.yaml` that differ from a folder's signed settings."""
    signed = files.read_json(folder / SETTINGS, "settings", SETTINGS_FORMAT).get("settings")
    signed = signed if isinstance(signed, dict) else {}
    given = json.loads(json.dumps(_sections(federation)))
    return [key for key in signed | given if signed.get(key) != given.get(key)]
