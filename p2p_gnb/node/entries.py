"""Reading the entries under `model` or `study` in `peers.yaml`, each as an analysis of its kind.

Some questions are asked of the entries before there is a schema, so that one can be drafted.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from p2p_gnb.analyses import kinds
from p2p_gnb.analyses.contract import Analysis
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.config.element import Element, suggest
from p2p_gnb.config.loader import Config
from p2p_gnb.config.peers import parse_name
from p2p_gnb.config.schema import Column, Schema
from p2p_gnb.config.schema_section import read_conditions
from p2p_gnb.config.settings import Evaluation, Privacy
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.predictor import MODEL, Predictor
from p2p_gnb.output.folder import RESERVED_NAMES
from p2p_gnb.util import files
from p2p_gnb.util.text import listed, normalise, printable, quoted

CUSTOM_HINT = (
    "with `model: {kind: custom}`, run your own Python program instead: at each site it calls "
    "p2p_gnb.join, or to try it on one machine, p2p_gnb.rehearse"
)
MAX_ANALYSES = 50  # so that one record can sign all their files

# What scikit-learn, XGBoost and LightGBM call some options.
_KEYS_ELSEWHERE = {
    "n_estimators": "trees",
    "max_depth": "depth",
    "max_bin": "bins",
    "max_bins": "bins",
    "min_samples_leaf": "min_leaf",
    "reg_lambda": "l2",
    "max_iter": "max_rounds",
}
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d) *(\..*)?")  # no folder on Windows


def stated_schema(config: Config) -> Schema | None:
    """Return the schema in `peers.yaml`, or else that of the first saved model that it names."""
    if config.has("schema"):
        return config.schema()
    for _, entry in listed_in(config):
        if element := model_named_in(entry):
            model, _ = _model(config, element)
            return model.schema.with_each(partial(_as_known, model))
    return None


def _as_known(model: Predictor, column: Column) -> Column:
    """Return a saved model's column for use in a schema, less categories that it cannot score."""
    # A model of complete rows cannot score a category that it never saw. Others take it as missing.
    is_strict = model.schema.label and model.schema.label.needs
    seen = tuple(c for c in column.categories if not is_strict or model.has_seen(column, c))
    return column._replace(needs=(), categories=seen)


def model_named_in(entry: Element) -> Element | None:
    """Return the path of the saved model that an entry validates, if it validates one."""
    if kind_name(entry) != kinds.CUSTOM and _lacks(entry, "model"):
        return entry._replace(value=MODEL, key="model")
    return entry.get("model")


def kinds_in(config: Config) -> list[tuple[type[Analysis], Element]]:
    """Return each analysis's class and its entry."""
    return [(_kind(entry), entry) for _, entry in listed_in(config)]


def explains(config: Config) -> bool:
    """Return whether any analysis is fitted to an outcome."""
    return any(kind.outcome_types(None) for kind, _ in kinds_in(config))


def predicts(config: Config) -> bool:
    """Return whether any model is fitted to predict, and not to estimate effects."""
    return any(kind.outcome_types(None) and not kind.infers for kind, _ in kinds_in(config))


def infers(config: Config) -> bool:
    """Return whether any analysis gives a table of effects."""
    return any(kind.infers for kind, _ in kinds_in(config))


def evaluation_of(config: Config) -> Evaluation:
    """Return the file's `evaluation`. By default, a study of effects alone holds nothing out."""
    return config.evaluation() if config.has("evaluation") or predicts(config) else Evaluation(0.0)


def lacking(config: Config, key: str) -> bool:
    """Return whether any analysis takes this key, and has no value for it."""
    return any(_lacks(entry, key) for _, entry in listed_in(config))


def _lacks(entry: Element, key: str) -> bool:
    return key in _kind(entry).keys() and not entry.get(key)  # noqa: SIM118 (not a mapping)


def with_keys(config: Config, keys: Mapping[str, Any], origin: str) -> Config:
    """Return the configuration with `keys` added to each analysis that takes and lacks them."""

    def filled(entry: Element) -> Element:
        added = {k: Element.of(value, k, origin) for k, value in keys.items() if _lacks(entry, k)}
        return entry._replace(value=entry.value | added) if isinstance(entry.value, dict) else entry

    if study := config.section("study"):
        entries = [filled(entry) for _, entry in listed_in(config)]
        return config.with_section("study", study._replace(value=entries))
    model = config.section("model")
    return config.with_section("model", filled(model)) if model else config


def listed_in(config: Config) -> Iterator[tuple[str, Element]]:
    """Yield each analysis's name and entry. The one under `model` has the name ""."""
    model, study = config.section("model"), config.section("study")
    if model and isinstance(model.value, list):
        hint = "for several analyses, write `study:` in place of `model:`"
        raise model.error("`model` holds one analysis, and not a list", hint)
    if study is None:
        yield "", model or config.root._replace(value={})
        return
    if model:
        raise study.error("there are both a model and a study", "move the model into the study")
    form = (
        f"write each as `- {{name: NAME, kind: KIND}}`; the kinds are {listed(list(kinds.KINDS))}"
    )
    if not isinstance(study.value, list) or not 1 <= len(study.value) <= MAX_ANALYSES:
        raise study.error(f"a study must be a list of 1 to {MAX_ANALYSES} analyses", form)
    seen = set()
    for entry in study.items():
        if not (kind := entry.get("kind")):
            raise entry.error("this analysis has no kind", form)
        naming = entry.get("name") or kind._replace(value=kind_name(entry))
        name = naming.parsed(_parse_name)
        if normalise(name) in seen:
            raise naming.error(f"two analyses are named {quoted(name)}", "give each its own name")
        seen.add(normalise(name))
        yield name, entry


def _parse_name(text: str) -> str:
    if text.lower() in RESERVED_NAMES or _DEVICE.fullmatch(text.strip()):
        raise ValueError("is reserved")
    if len(text.encode()) > 255:
        raise ValueError("is too long for a folder's name")
    return parse_name(text)


def read(name: str, entry: Element, schema: Schema, config: Config) -> Analysis:
    """Return the analysis that an entry describes, with its columns chosen from the schema."""
    kind = _kind(entry)
    called = f"a {kind.kind} {'analysis' if name else 'model'}"
    keys = ["name", "kind", *kind.keys()] if name else ["kind", *kind.keys()]
    fields = entry._replace(key=called).fields(*keys, "where", advise=_about_key)
    if model := model_named_in(entry):
        fields["model"] = model
    # The default folds of a study are for its predictors alone.
    tests_effects = config.has("evaluation") or not predicts(config)
    analysis = kind.read(Entry(entry, fields, schema, partial(_model, config), tests_effects))
    if "where" not in fields:
        return analysis
    conditions = read_conditions(fields["where"], schema)
    return replace(analysis, schema=analysis.schema._replace(conditions=conditions))


def _about_key(key: str, known: Collection[str]) -> str:
    if key in Privacy._fields:
        return f"`{key}` belongs in the `privacy` section, as in `privacy: {{{key}: ...}}`"
    if key in Evaluation._fields:
        return f"`{key}` belongs in the `evaluation` section, as in `evaluation: {{{key}: ...}}`"
    if _KEYS_ELSEWHERE.get(key) in known:
        return f"here that is called `{_KEYS_ELSEWHERE[key]}`"
    if owners := kinds.taking(key):  # so it is not a misspelling
        return f"that is a key of {listed(owners)}; this kind takes {listed(list(known), 12)}"
    return suggest(key, known)


def kind_name(entry: Element) -> str:
    given = entry.get("kind")
    return given.choice([*kinds.KINDS, kinds.CUSTOM]) if given else kinds.DEFAULT


def _kind(entry: Element) -> type[Analysis]:
    if (name := kind_name(entry)) == kinds.CUSTOM:
        problem = "a custom model is a program of your own, which no command or study can run"
        raise entry.error(problem, CUSTOM_HINT)
    return kinds.load(name)


def _model(config: Config, element: Element) -> tuple[Predictor, str]:
    from p2p_gnb.output import model_file

    if config.attachments is not None:  # someone else wrote this file, so it may read no path
        name = element.text()
        if name not in config.attachments:
            raise element.error(f"the model {quoted(name)} did not come with the proposal")
        return model_file.parse(config.attachments[name], printable(name)), ""
    path = config.folder / files.path_from_name(element.text())
    try:
        return model_file.load(path), str(path.absolute())
    except InputError as error:
        hint = (
            f"every site needs a copy of the model, as {MODEL} beside peers.yaml or at the path "
            "that `model:` gives from there"
        )
        raise element.error(error.message, error.hint if os.path.exists(path) else hint) from None


def refuse_unguarded(analysis: Analysis, entry: Element) -> None:
    """Refuse an analysis whose totals would show single people in spite of `min_count`."""
    for release in analysis.releases():
        if setting := release.unguarded:
            raise entry.error(
                f"min_count cannot protect `{setting}`, whose totals show single people",
                f"remove `{setting}`; or write `privacy: {{min_count: 1}}`, if the sites may see "
                "each other's rows",
            )


def refuse_site_totals(analysis: Analysis, entry: Element) -> None:
    """Refuse an analysis that would show each site's own figures."""
    for release in analysis.releases():
        if setting := release.by_site:
            raise entry.error(
                f"`{setting}` shows each site's own figures to the others, and in the results",
                "if all sites accept that, write `privacy: {site_totals: shared}`; or remove "
                f"`{setting}`",
            )


def with_noise(entry: Element, analysis: Analysis, where: Element) -> Analysis:
    """Return the analysis's differentially private form. If it has none, fail at `where`."""
    bounded = analysis.bounded()
    for key, value in analysis.settings().items():
        if (given := entry.get(key)) and bounded.settings().get(key) != value:
            problem = f"a {analysis.kind} model with epsilon cannot have `{key}: {given.text()}`"
            raise given.error(problem, f"remove `{key}`, or epsilon")
    _refuse_without_noise(where, bounded)
    return bounded


def _refuse_without_noise(element: Element, analysis: Analysis) -> None:
    if not all(release.budget for release in analysis.releases()):
        if analysis.finished_model():
            raise element.error("only a classifier can be validated with epsilon", "remove epsilon")
        if all(release.budget or release.side.is_scored for release in analysis.releases()):
            problem = f"a {analysis.kind} model can have epsilon only if its outcome has classes"
            raise element.error(problem, "remove epsilon, or make classes of it with a formula")
        hint = f"remove epsilon, or use another kind, such as {kinds.DEFAULT}"
        raise element.error(f"a {analysis.kind} model cannot have epsilon", hint)
    only_scores = all(release.side.is_scored for release in analysis.releases())
    summed = () if only_scores else analysis.schema.features
    if unbounded := [f.name for f in summed if not f.categories and not f.bounds]:
        raise element.error(
            f"epsilon needs bounds for {listed([quoted(name) for name in unbounded])}",
            "write `{name: NAME, bounds: [LOW, HIGH]}` in the schema, from what is known of the "
            "subject and never from the data",
        )
