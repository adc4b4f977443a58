"""Making a proposal of a study file, and reading a proposal as the plan of a run.

A proposal is someone else's input. It is read by the same code as `peers.yaml`, within the same
limits, except that it can name no file on this machine and no program.
"""

from pathlib import Path
from typing import Any

from p2p_gnb.analyses import kinds
from p2p_gnb.config import loader
from p2p_gnb.config.element import Element
from p2p_gnb.config.loader import Config
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.settings import MIN_COUNT
from p2p_gnb.config.template import section_lines
from p2p_gnb.errors import InputError
from p2p_gnb.node import entries
from p2p_gnb.node.plan import Plan
from p2p_gnb.output import model_file
from p2p_gnb.standing.statements import (
    MAX_PROPOSAL_BYTES,
    NamedFile,
    StudyProposal,
    listed_peers,
)
from p2p_gnb.util import files
from p2p_gnb.util.text import parse_duration, printable

MIN_TIMEOUT_S = 1.0

_MAX_TITLE = 60
_NAME = "the proposal"  # in errors, where a file's name would be


def from_file(path: Path, federation: Federation) -> StudyProposal:
    """Return a proposal of the study file at `path`, or raise an error that names the line."""
    if not path.exists():
        hint = "give a study file: that is a peers.yaml without its `peers`"
        raise InputError(f"there is no file {path}", hint)
    text = loader.read_text(path)
    config = Config(loader.parse_yaml(text, str(path)), path.parent)
    return from_config(config, federation, path.stem, text)


def from_config(
    config: Config, federation: Federation, title: str, text: str = ""
) -> StudyProposal:
    """Return a proposal of a parsed study file. Its `text`, if given, is sent as it was written."""
    _refuse_what_is_no_study(config)
    models, content = _attach_models(config)
    _plan(config, federation)
    is_rewritten = bool(models) or not text
    if is_rewritten:  # so that it names the attachments, and no path on this machine
        text = "".join(f"{line}\n" for key in content for line in section_lines(key, content[key]))
    stated = config.federation(federation.peers, {})
    proposal = StudyProposal(
        peers=listed_peers(federation.peers),
        title=printable(title)[:_MAX_TITLE],
        attempt=0,
        federation=stated.name if config.has("federation") else federation.name,
        quorum=(stated.quorum if config.has("quorum") else federation.quorum) or 0,
        timeout_ms=round(1000 * stated.timeout_s) if config.has("timeout") else 0,
        text=text.encode(),
        models=models,
    )
    if len(proposal.text) + sum(len(model.data) for model in models) > MAX_PROPOSAL_BYTES:
        raise InputError(
            f"the study and its models are larger than {MAX_PROPOSAL_BYTES >> 20} MB, which is "
            "the limit for a proposal",
            "validate fewer models in one study; or send the model to each site, and use `node`",
        )
    if is_rewritten:
        read(proposal, federation)  # as every site will
    return proposal


def _attach_models(config: Config) -> tuple[tuple[NamedFile, ...], dict[str, Any]]:
    """Return the models that a study validates, and the study as plain data that names them."""
    content = _plain(config.root)
    plain_entries = content.get("study") or [content.get("model")]
    names: dict[bytes, str] = {}
    for (_, entry), plain_entry in zip(entries.listed_in(config), plain_entries, strict=True):
        if element := entries.model_named_in(entry):
            path = model_file.located(config.folder / files.path_from_name(element.text()))
            if not path.exists():
                hint = "give the path of a model.json or its folder, from the study file's folder"
                raise element.error(f"there is no model {path}", hint)
            data = files.read(path, files.MAX_RESULT_BYTES)
            plain_entry["model"] = names.setdefault(data, f"model-{len(names) + 1}.json")
    return tuple(NamedFile(name, data) for data, name in names.items()), content


def _plain(element: Element) -> Any:
    """Return settings as plain data, without the keys that were left empty."""
    if isinstance(element.value, dict):
        return {key: _plain(inner) for key, inner in element.value.items() if not inner.null}
    if isinstance(element.value, list):
        return [_plain(inner) for inner in element.value]
    return element.value


def read(
    proposal: StudyProposal, federation: Federation, timeout_s: float | None = None
) -> tuple[Federation, Plan]:
    """Return the federation and the plan of a proposal's run, given this site's own federation.

    `timeout_s`, if given, takes the place of the study's timeout and of the site's.
    """
    if len(proposal.text) > loader.MAX_BYTES:
        raise InputError(f"{_NAME} is larger than {loader.MAX_BYTES:,} bytes", "use fewer columns")
    root = loader.parse_yaml(proposal.text.decode(errors="replace"), _NAME)
    config = Config(root, attachments=dict(proposal.models))

    # The nodes schedule by the proposal's own fields, so the text must not say otherwise.
    terms = {"federation": proposal.federation, "quorum": proposal.quorum or "all"}
    if proposal.timeout_ms:
        terms["timeout"] = f"{proposal.timeout_ms}ms"
    for key, value in terms.items():
        if value and not config.has(key):
            config = config.with_section(key, Element.of(value, key, _NAME))
    _refuse_what_is_no_study(config)
    plan = _plan(config, federation)
    stated = config.federation(federation.peers, plan.settings())
    timeout_ms = round(1000 * stated.timeout_s) if config.has("timeout") else 0
    given = proposal.federation, proposal.quorum, proposal.timeout_ms
    if (stated.name, stated.quorum or 0, timeout_ms) != given:
        raise InputError(f"{_NAME} contradicts its own text", "make it with `p2p-gnb propose`")
    return stated._replace(timeout_s=timeout_s or timeout_ms / 1000 or federation.timeout_s), plan


def _plan(config: Config, federation: Federation) -> Plan:
    schema = entries.stated_schema(config) or config.schema()
    return Plan.read(config.with_min_count(MIN_COUNT), schema, len(federation.sites))


def _refuse_what_is_no_study(config: Config) -> None:
    if peers := config.section("peers"):
        hint = "remove `peers` from it: each node takes them from its own peers.yaml"
        raise peers.error("a study file cannot list peers", hint)
    for _, entry in entries.listed_in(config):
        if entries.kind_name(entry) == kinds.CUSTOM:
            raise entry.error(
                "a custom model is a program, which cannot be proposed",
                "have each site read that program and run it, with p2p_gnb.join",
            )
    timeout = config.section("timeout")
    if timeout and timeout.parsed(parse_duration) < MIN_TIMEOUT_S:
        raise timeout.error(f"a study's timeout must be at least {MIN_TIMEOUT_S:g}s")
