"""A study's results beyond the ring: the approvals kept with them, and their delivery.

A delivery holds the files that all members signed, the receipt and the public report. It is
encrypted, so that a relay can keep it for a recipient that is away. The recipient trusts nothing in
it until the receipt has been verified.
"""

import base64
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from p2p_gnb.config.keys import seal_for
from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import FederationError, InputError, P2PError, VerificationError
from p2p_gnb.json_text import to_json
from p2p_gnb.output import receipt as receipts
from p2p_gnb.output.chapters import Chapter
from p2p_gnb.output.folder import PUBLIC_REPORT, Folder
from p2p_gnb.output.receipt import FRESH_COPY_HINT, RECEIPT, Receipt
from p2p_gnb.ring.protocol.records import Malformed, decode_typed, encode
from p2p_gnb.standing import statements, study_file
from p2p_gnb.standing.statements import (
    MAX_DELIVERY_BYTES,
    Approval,
    Delivery,
    NamedFile,
    StudyProposal,
)
from p2p_gnb.standing.study import Study, when
from p2p_gnb.standing.trail import Trail
from p2p_gnb.util import files
from p2p_gnb.util.sodium import KEY_BYTES, NONCE_BYTES, seal, unseal
from p2p_gnb.util.text import listed, printable

FORMAT = 1
APPROVALS = "approvals.json"
STUDY = "study.yaml"
WARNINGS = "warnings.txt"

_MAX_UNPACKED_BYTES = 8 * MAX_DELIVERY_BYTES


class _Files(NamedTuple):
    files: tuple[NamedFile, ...]


def approval_files(study: Study, trail: Trail) -> dict[str, bytes]:
    """Return the study file as it was proposed, and its signed proposal and approvals, by name."""
    steps = [step for step in study.steps if isinstance(step.body, StudyProposal | Approval)]
    signed = [
        {
            "time": when(step.time_ms),
            "what": step.text,
            "signed": base64.b64encode(trail.raw(step.key)).decode(),
        }
        for step in steps
    ]
    content = {"format": FORMAT, "study": study.id.hex(), "statements": signed}
    return {STUDY: trail.proposal(study).text, APPROVALS: to_json(content)}


def warnings_file(chapters: Sequence[Chapter]) -> dict[str, bytes]:
    """Return the file of the warnings that the public report has, by name, if there are any."""
    lines = [
        printable(f"{chapter.name}: {text}" if chapter.name else text) + "\n"
        for chapter in chapters
        for text in chapter.warnings
    ]
    return {WARNINGS: "".join(lines).encode()} if lines else {}


def warnings_in(folder: Path) -> list[str]:
    path = folder / WARNINGS
    data = files.read(path, files.MAX_RESULT_BYTES) if path.exists() else b""
    return [printable(line) for line in data.decode(errors="replace").splitlines()]


def verify(folder: Path, own: Federation) -> tuple[Receipt, Study]:
    """Check a study's results against `peers.yaml`, and that every member had approved it."""
    study, proposal = _read_approvals(folder / APPROVALS)
    if study.terms.peers != statements.listed_peers(own.peers):
        problem = f"the study {study.name} was proposed to other peers than peers.yaml lists"
        raise VerificationError(problem, "check that this is the peers.yaml of that run")
    receipt = receipts.verify(folder, study_file.read(proposal, own)[0])
    if silent := [name for name in receipt.members if name not in study.approvers]:
        names = printable(listed(silent))
        raise VerificationError(
            f"{folder / APPROVALS} has no approval from {names}", FRESH_COPY_HINT
        )
    text = folder / STUDY
    if text.exists() and files.read(text, files.MAX_RESULT_BYTES) != proposal.text:
        raise VerificationError(f"{text} is not the study that was approved", FRESH_COPY_HINT)
    return receipt, study


def _read_approvals(path: Path) -> tuple[Study, StudyProposal]:
    try:
        content: Any = files.read_json(path, "signed approvals", FORMAT)
        raws = [base64.b64decode(each["signed"], validate=True) for each in content["statements"]]
        signed = [statements.decode(raw) for raw in raws]
        first = next(each for each in signed if isinstance(each.body, StudyProposal))
        study = Study.of(first)
        for statement in signed:
            study = study.with_statement(statement)
        if study.id.hex() != content["study"]:
            raise ValueError
    except InputError as error:
        raise VerificationError(error.message, error.hint) from None
    except (LookupError, TypeError, ValueError, StopIteration):
        problem = f"{path} is damaged, or a signature in it is wrong"
        raise VerificationError(problem, FRESH_COPY_HINT) from None
    assert isinstance(first.body, StudyProposal)
    return study, first.body


def delivery_sentence(study: Study) -> str:
    names = [peer.name for peer in study.recipients]
    return (
        f"The signed files and the public report are sent to {listed(names, len(names))}. Those "
        "include each model.json, which can hold counts that the reports hide."
    )


def sealed(folder: Path, study: Study, run: bytes) -> Delivery:
    """Return the shared files of this site's `run`, sealed for the study's recipients."""
    receipt = receipts.verify(folder)  # someone may have put other files there since
    if receipt.run != run:
        raise VerificationError(f"{folder} holds the results of another run")
    names = [*receipt.digests, RECEIPT, PUBLIC_REPORT]
    if (folder / WARNINGS).exists():
        names.append(WARNINGS)
    contents = [files.read(folder / files.path_from_name(n), files.MAX_RESULT_BYTES) for n in names]
    packed = encode(_Files(tuple(map(NamedFile, names, contents))))
    compressed = zlib.compress(packed, 1)
    if len(compressed) > MAX_DELIVERY_BYTES or len(packed) > _MAX_UNPACKED_BYTES:
        return Delivery((), b"")
    key = os.urandom(KEY_BYTES)
    readers = {peer.name for peer in study.recipients}.union(receipt.members)
    peers = study.terms.peers
    keys = tuple(seal_for(peer.public_key, key) if peer.name in readers else b"" for peer in peers)
    return Delivery(keys, bytes(seal(key, compressed, os.urandom(NONCE_BYTES))))


def has_results(folder: Path, study: Study) -> bool:
    """Return whether a folder already holds the whole, signed results of a study."""
    with suppress(P2PError):
        return (folder / APPROVALS).exists() and receipts.verify(folder).run in study.finished_runs
    return False


def save(study: Study, trail: Trail, own: Federation, folder: Path) -> None:
    """Write the results that were delivered to this peer into a folder, once they are verified."""
    if has_results(folder, study):
        return
    federation = study_file.read(trail.proposal(study), own)[0]
    error: P2PError = FederationError(
        f"the results of {study.name} are larger than {MAX_DELIVERY_BYTES >> 20} MB, which is the "
        "limit for sending them"
    )
    for statement in trail.of_kind(study, Delivery):
        assert isinstance(statement.body, Delivery)
        if not statement.body.sealed_files:
            continue
        try:
            contents = _verified(_opened(statement.body, study, trail), study, federation)
        except (Malformed, VerificationError) as fault:
            reason = fault.message if isinstance(fault, P2PError) else fault
            error = VerificationError(f"the results that were sent are not valid: {reason}")
            continue
        _write(folder, contents | approval_files(study, trail))
        return
    raise type(error)(error.message, f"ask a site for a copy of its folder {study.name}")


def _opened(delivery: Delivery, study: Study, trail: Trail) -> dict[str, bytes]:
    names = [peer.name for peer in study.terms.peers]
    sealed_key = dict(zip(names, delivery.sealed_keys, strict=False)).get(trail.peer.name, b"")
    key = trail.identity.unseal(sealed_key)
    compressed = unseal(key, delivery.sealed_files) if len(key) == KEY_BYTES else None
    if compressed is None:
        raise Malformed("this peer's key does not open them")
    try:
        packed = zlib.decompressobj().decompress(compressed, _MAX_UNPACKED_BYTES)
    except zlib.error:
        raise Malformed("they are damaged") from None
    return dict(decode_typed(_Files, packed).files)


def _verified(sent: Mapping[str, bytes], study: Study, federation: Federation) -> dict[str, bytes]:
    """Return the files that the receipt lists, and the public report and its warnings."""
    with tempfile.TemporaryDirectory(prefix="p2p-gnb-") as scratch, files.explained("use", scratch):
        folder = Path(scratch)
        (folder / RECEIPT).write_bytes(sent.get(RECEIPT, b""))
        try:
            names = list(Receipt.load(folder).digests)  # which refuses a path out of the folder
        except InputError:
            raise Malformed("the receipt is damaged") from None
        for name in names:
            path = folder / files.path_from_name(name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(sent.get(name, b""))
        receipt = receipts.verify(folder, federation)
    # An earlier study's files have valid signatures too, so the run must be this study's.
    if receipt.run not in study.finished_runs:
        raise Malformed("they are of another run")
    return {name: sent[name] for name in (*names, PUBLIC_REPORT, WARNINGS, RECEIPT) if name in sent}


def _write(path: Path, contents: Mapping[str, bytes]) -> None:
    """Write files into a folder, and first move aside any there that differ from them."""
    folder = Folder(path)
    with folder.held(waits=True):  # the node and `propose` may both be writing the same files
        changed = {name: data for name, data in contents.items() if not folder.holds(name, data)}
        folder.set_aside(changed)
        for name, data in changed.items():
            folder.write(name, data)
