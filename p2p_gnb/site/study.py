"""What a run is to work out: the analyses of `peers.yaml`, and the settings that they share."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from p2p_gnb.analyses import kinds
from p2p_gnb.analyses.contract import Analysis
from p2p_gnb.federation.config import Config
from p2p_gnb.federation.element import Element, Fields, suggest
from p2p_gnb.federation.peers import Federation, parse_name
from p2p_gnb.federation.schema import MAX_CLASSES, Column, Schema
from p2p_gnb.federation.schema_section import plain_schema
from p2p_gnb.federation.settings import Evaluation, Privacy
from p2p_gnb.privacy import budget, disclosure
from p2p_gnb.results.folder import RESERVED_NAMES
from p2p_gnb.stats.release import Release
from p2p_gnb.text import listed, normalise, quoted, trimmed

MAX_ANALYSES = 50  # so that one record can sign all their files
MAX_CELLS = 400_000  # in a sum of moments, where a category takes a tenth of the room of a number


class Study(NamedTuple):
    """`analyses` are by name, in order. A file with `model` has one, whose name is empty."""

    schema: Schema
    analyses: dict[str, Analysis]
    evaluation: Evaluation = Evaluation()
    privacy: Privacy = Privacy()

    @classmethod
    def read(cls, config: Config, schema: Schema) -> "Study":
        study = cls(schema, {}, config.evaluation(), config.privacy())
        for name, entry in _entries(config):
            analysis = study.analyses[name] = _analysis(name, entry, schema)
            _refuse_too_wide(entry if name else config.section("schema") or entry, analysis, study)
            if (section := config.section("privacy")) and study.privacy.epsilon:
                analysis = study.analyses[name] = _bounded(entry, analysis)
                _refuse_without_noise(entry if name else section, analysis)
        return study

    @property
    def is_one_model(self) -> bool:
        return "" in self.analyses

    @property
    def schemas(self) -> list[Schema]:
        """The different parts of the schema that the analyses use."""
        return [*dict.fromkeys(analysis.schema for analysis in self.analyses.values())]

    @property
    def outcomes(self) -> list[Column | None]:
        """The columns that are explained, the label first. None is for analyses of every row."""
        explained = dict.fromkeys(analysis.schema.label for analysis in self.analyses.values())
        return sorted(explained, key=lambda column: (not column, column != self.schema.label))

    @property
    def main_outcome(self) -> Column | None:
        """The one that a site's rows are counted by."""
        return self.outcomes[0]

    @property
    def qualifier(self) -> str:
        """Follows the word "rows" in those counts, unless the label is all that there is."""
        main = self.main_outcome
        return f" with {quoted(main.name)}" if main and self.outcomes != [self.schema.label] else ""

    def in_folds(self, count: int) -> "Study":
        return self._replace(evaluation=self.evaluation._replace(folds=count))

    def releases(self, name: str) -> list[Release]:
        return budget.released(self.analyses[name].releases(), self.evaluation, self.privacy)

    def disclosure(self, members: Sequence[str], shown: Sequence[str] = ()) -> list[str]:
        """`shown` are the ways, found in a run, in which a site's own totals can be told."""
        releases = {name: self.releases(name) for name in self.analyses}
        outcomes = [outcome.name for outcome in self.outcomes if outcome]
        return [
            *disclosure.describe(releases, outcomes, self.evaluation, self.privacy, members, shown),
            *disclosure.of_rows(self.schema, self.privacy),
        ]

    def settings(self) -> dict[str, Any]:
        """The sections of `peers.yaml` that say all this, with every default spelt out."""
        entries = [self._entry(name, analysis) for name, analysis in self.analyses.items()]
        return {
            "schema": plain_schema(self.schema),
            **({"model": entries[0]} if self.is_one_model else {"study": entries}),
            "evaluation": self.evaluation.plain(),
            "privacy": self.privacy.plain(),
        }

    def _entry(self, name: str, analysis: Analysis) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": name} if name else {}
        entry["kind"], used = analysis.kind, analysis.schema
        if used.label and used.label != self.schema.label:
            entry["outcome"] = used.label.name
        if used.features != self.schema.features:
            entry["features"] = [feature.name for feature in used.features]
        return entry | analysis.settings()


def agreed(config: Config) -> tuple[Federation, Study]:
    """Read the whole of a real federation's file."""
    peers, study = config.peers(), Study.read(config, config.schema())
    return config.federation(peers, study.settings()), study


def _entries(config: Config) -> Iterator[tuple[str, Element]]:
    model, study = config.section("model"), config.section("study")
    if study is None:
        yield "", model or config.root._replace(value={})
        return
    if model:
        raise study.error("there are both a model and a study", "move the model into the study")
    form = f"write each as `- {{name: NAME, kind: KIND}}`; the kinds are {listed([*kinds.KINDS])}"
    if not isinstance(study.value, list) or not 1 <= len(study.value) <= MAX_ANALYSES:
        raise study.error(f"a study must be a list of 1 to {MAX_ANALYSES} analyses", form)
    seen = set()
    for entry in study.items():
        if not (kind := entry.get("kind")):
            raise entry.error("this analysis has no kind", form)
        naming = entry.get("name") or kind._replace(value=kind.choice(kinds.KINDS))
        name = naming.parsed(_parse_name)
        if normalise(name) in seen:
            raise naming.error(f"two analyses are named {quoted(name)}", "give each its own name")
        seen.add(normalise(name))
        yield name, entry


def _parse_name(text: str) -> str:
    if text.lower() in RESERVED_NAMES:
        raise ValueError("is reserved")
    if len(text.encode()) > 255:
        raise ValueError("is too long for a folder's name")
    return parse_name(trimmed(text))


def _analysis(name: str, entry: Element, schema: Schema) -> Analysis:
    given = entry.get("kind")
    kind = kinds.load(given.choice(kinds.KINDS) if given else kinds.DEFAULT)
    keys = [*["name"] * bool(name), "kind", "features", *["outcome"] * kind.explains]
    keys += [field.name for field in dataclasses.fields(kind) if field.name != "schema"]
    called = f"a {kind.kind} {'analysis' if name else 'model'}"
    fields = entry._replace(key=called).fields(*keys)
    label = _outcome(entry, fields, schema) if kind.explains else None
    return kind.parse(fields, Schema(label, _features(fields, schema), schema.missing))


def _features(fields: Fields, schema: Schema) -> tuple[Column, ...]:
    """They keep the schema's order, so that an array's columns mean one thing everywhere."""
    if "features" not in fields:
        return schema.features
    known, chosen = {feature.name: feature for feature in schema.features}, set()
    for entry in fields["features"].items():
        if (feature := _column(entry, known, "features")) in chosen:
            raise entry.error(f"{quoted(feature.name)} is listed twice", "remove one of the two")
        chosen.add(feature)
    if not chosen:
        raise fields["features"].error("there are no features", "remove the key to use them all")
    return tuple(feature for feature in schema.features if feature in chosen)


def _outcome(entry: Element, fields: Fields, schema: Schema) -> Column:
    if "outcome" not in fields:
        if schema.label:
            return schema.label
        hint = "add `label` and `classes` to the schema, or name one of its `outcomes` as `outcome`"
        raise entry.error("the schema has no label to predict", hint)
    known = {column.name: column for column in (schema.label, *schema.outcomes) if column}
    outcome = _column(fields["outcome"], known, "label or outcomes")
    if not 2 <= len(outcome.categories) <= MAX_CLASSES:
        raise fields["outcome"].error(
            f"a classifier's outcome needs from 2 to {MAX_CLASSES} categories, and "
            f"{quoted(outcome.name)} has {len(outcome.categories) or 'none'}",
            "list its `categories` in the schema, or choose another outcome",
        )
    return outcome


def _column(element: Element, known: dict[str, Column], among: str) -> Column:
    if (name := trimmed(element.text())) not in known:
        hint = suggest(name, known) if known else "list it under `outcomes` in the schema"
        raise element.error(f"{quoted(name)} is not among the schema's {among}", hint)
    return known[name]


def _refuse_too_wide(element: Element, analysis: Analysis, study: Study) -> None:
    schema = analysis.schema
    width = len(schema.numeric) + sum(len(feature.categories) for feature in schema.features) / 10
    if (cells := len(schema.class_names) * width * (study.evaluation.folds or 1)) > MAX_CELLS:
        raise element.error(
            f"classes times features times folds is {cells:,.0f}, and the limit is {MAX_CELLS:,}",
            "use fewer of one of them",
        )


def _bounded(entry: Element, analysis: Analysis) -> Analysis:
    bounded = analysis.bounded()
    for key, value in analysis.settings().items():
        if (given := entry.get(key)) and bounded.settings().get(key) != value:
            problem = f"a {analysis.kind} model with epsilon cannot have this {key}"
            raise given.error(problem, f"remove `{key}`, or epsilon")
    return bounded


def _refuse_without_noise(element: Element, analysis: Analysis) -> None:
    if not all(release.budget for release in analysis.releases()):
        hint = f"remove epsilon, or use another kind, such as {kinds.DEFAULT}"
        raise element.error(f"a {analysis.kind} model cannot have epsilon", hint)
    if unbounded := [f.name for f in analysis.schema.features if not f.categories and not f.bounds]:
        raise element.error(
            f"epsilon needs bounds for {listed([*map(quoted, unbounded)])}",
            "write `{name: NAME, bounds: [LOW, HIGH]}` in the schema, from what is known of the "
            "subject and never from the data",
        )
