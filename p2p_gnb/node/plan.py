"""The plan of a run: the analyses in `peers.yaml`, and all that follows from them.

A plan is made once, before any row is read, and never changes. Every member makes the same one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from p2p_gnb.analyses import kinds
from p2p_gnb.analyses.contract import Analysis
from p2p_gnb.config.element import Element
from p2p_gnb.config.loader import Config
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.schema import (
    Column,
    Floor,
    Formula,
    Population,
    Schema,
    as_outcome,
    subgroup_column,
    where_clause,
)
from p2p_gnb.config.schema_section import plain_schema
from p2p_gnb.config.settings import MIN_COUNT, Evaluation, Privacy
from p2p_gnb.node import entries
from p2p_gnb.node.holdout import fold_count
from p2p_gnb.output.folder import TOTALS
from p2p_gnb.output.receipt import MODEL_FILES
from p2p_gnb.privacy import disclosure, noise
from p2p_gnb.ring.protocol.records import fit_in_finish
from p2p_gnb.stats.moments import Moments
from p2p_gnb.stats.release import Query, Release, Side, Within
from p2p_gnb.stats.statistic import Statistic

# docs/configuration.md has what each costs. The first two also keep a sum small enough to send.
MAX_CELLS = 400_000  # in a sum of moments, where a category takes a tenth of the room of a number
MAX_IN_A_SUM = 8_000_000
MAX_KEPT = 24_000_000  # by all analyses, since a site keeps their totals until it has reported
MAX_DRAWS = 15_000_000  # of noise, which is sampled exactly and so slowly


class QueryUse(NamedTuple):
    """A query (the columns that an analysis sums), with the rows that it is summed over.

    Those are the training or all rows (`side`) that meet the `conditions`, and whose `label` is
    known. `folds` is how many parts of them also have totals of their own. A holdout and its
    training rows make two parts. If the query is `by_group`, its `groups` are the values of that
    column, or the sites if there is none.
    """

    label: Column | None
    side: Side
    query: Query
    folds: int
    conditions: tuple[Formula, ...] = ()
    groups: Column | None = None

    @property
    def population(self) -> Population:
        return Population(self.label, self.conditions)

    @property
    def schema(self) -> Schema:
        return Schema(self.label, self.query.columns, conditions=self.conditions)

    @property
    def is_counted(self) -> bool:
        """Whether its groups are checked for `min_count`. An optional query relies on the rest."""
        return not self.query.optional


class PlannedTally(NamedTuple):
    """A statistic to tally, by fold, while the table is read. `side` says over which rows."""

    schema: Schema
    side: Side
    statistic: Statistic[Any]

    @classmethod
    def for_drift(cls, schema: Schema) -> "PlannedTally":
        """Return the means and variances to tally, to compare this site with a saved model."""
        return cls(schema, Side.VALIDATION, Moments(schema))


class Plan(NamedTuple):
    """What a run is to work out, and under which protection.

    `analyses` maps each name to its analysis, in the order in which they run. A file with `model`
    has one, named "". A custom model has none, since a program makes its sums.
    """

    schema: Schema
    analyses: Mapping[str, Analysis]
    evaluation: Evaluation = Evaluation()
    privacy: Privacy = Privacy()

    @classmethod
    def read(cls, config: Config, schema: Schema, sites: int = 0, to_run: bool = True) -> "Plan":
        """Make the plan of a file, or raise an error that names the line at fault.

        `sites` is how many sites there are, if the file lists no peers. Clear `to_run` if the plan
        only serves to verify stored results.
        """
        evaluation = entries.evaluation_of(config)
        privacy = config.privacy()
        limits = _SizeLimits(_with_a_fold_per_site(evaluation, config, sites), privacy)
        analyses = {}
        for name, entry in entries.listed_in(config):
            analysis = entries.read(name, entry, schema, config)
            section = config.section("privacy")
            if section and privacy.epsilon:
                analysis = entries.with_noise(entry, analysis, entry if name else section)
            if to_run and privacy.is_guarded:
                entries.refuse_unguarded(analysis, entry)
            if not privacy.shares_site_totals:
                entries.refuse_site_totals(analysis, entry)
            limits.add(analysis, entry if name else config.section("schema") or entry)
            analyses[name] = analysis
        if not any(map(_trains, analyses.values())):
            evaluation = Evaluation(0.0, by_site=evaluation.by_site)
        plan = cls(_with_rules_of(analyses.values(), schema), analyses, evaluation, privacy)
        if to_run and not fit_in_finish(plan.result_files):
            raise (config.section("study") or config.root).error(
                f"the names of the study's {len(plan.result_files)} result files are together too "
                "long to sign",
                "give the analyses shorter names, or make two studies of them",
            )
        return plan

    @property
    def is_custom(self) -> bool:
        return not self.analyses

    @property
    def is_one_model(self) -> bool:
        """Whether the file has a `model` section, and not a `study`."""
        return "" in self.analyses

    @property
    def trains(self) -> bool:
        return any(map(_trains, self.analyses.values()))

    @property
    def is_exact(self) -> bool:
        """Whether totals are sent without noise. If they are not, no count of rows is exact."""
        return not self.privacy.epsilon

    @property
    def hides_small_counts(self) -> bool:
        return self.privacy.is_guarded or not self.is_exact

    def meets_floor(self, min_count: int) -> bool:
        """Return whether a site that insists on this `min_count` can take part.

        Noise protects more than any `min_count` does, and a custom model has no guard to set.
        """
        return self.is_custom or not self.is_exact or self.privacy.least >= min_count

    @property
    def schemas(self) -> list[Schema]:
        """The distinct sets of columns that the analyses use."""
        return list(dict.fromkeys(analysis.schema for analysis in self.analyses.values()))

    @property
    def populations(self) -> list[Population]:
        """The distinct sets of rows that the analyses use.

        Those with an outcome come first, and among them those that are no subgroup, beginning with
        the schema's label.
        """

        def rank(rows: Population) -> tuple[bool, ...]:
            is_other_label = rows.label != self.schema.label
            return not as_outcome(rows.label), bool(rows.conditions), is_other_label

        return sorted(dict.fromkeys(schema.population for schema in self.schemas), key=rank)

    @property
    def main_population(self) -> Population:
        """The rows that messages count: those with the schema's label, if it is used."""
        return self.populations[0]

    @property
    def main_outcome(self) -> Column | None:
        return self.main_population.label

    def analyses_of(self, population: Population) -> list[str]:
        """Name the analyses that use just these rows."""
        return [name for name, a in self.analyses.items() if a.schema.population == population]

    @property
    def qualifier(self) -> str:
        """The words that follow "rows" in a message that counts them, as in ` with "death"`.

        There are none if the schema's label is the only outcome, and some analysis has all of it.
        """
        main = as_outcome(self.main_outcome)
        outcomes = {rows.label for rows in self.populations if as_outcome(rows.label)}
        words = f" with {main.subject}" if main and outcomes != {self.schema.label} else ""
        return words + where_clause(self.main_population.conditions)

    @property
    def fits_every_row(self) -> bool:
        """Whether all analyses of the main outcome estimate effects, and so hold no row out."""
        return all(self.analyses[name].infers for name in self.analyses_of(self.main_population))

    @property
    def input_files(self) -> list[Path]:
        return [Path(path) for a in self.analyses.values() for path in a.paths().values() if path]

    @property
    def result_files(self) -> list[str]:
        """The shared files that a run may write, as paths within its results folder."""
        paths = [TOTALS] if self.is_custom else []
        for name, analysis in self.analyses.items():
            files = [*MODEL_FILES, *analysis.tables()]
            paths += [f"{name}/{file}" if name else file for file in files]
        return paths

    def prepare(self) -> None:
        """Load the libraries that the run needs, or say which extra to install."""
        for analysis in self.analyses.values():
            analysis.prepare()
        if not self.is_exact:
            noise.require()

    def releases(self, name: str, evaluation: Evaluation | None = None) -> list[Release]:
        """Return the sums that an analysis may make, under the file's `evaluation` or another."""
        declared = self.analyses[name].releases()
        return noise.allowed_releases(declared, evaluation or self.evaluation, self.privacy)

    def uses(self, names: Iterable[str] | None = None) -> dict[QueryUse, list[str]]:
        """Return the queries of these analyses, or of all, each with the analyses that make it."""
        uses: dict[QueryUse, list[str]] = {}
        for name in self.analyses if names is None else names:
            analysis = self.analyses[name]
            side, folds = _side_and_folds(analysis, self.evaluation)
            label, conditions = analysis.schema.population
            for query in self._queries(analysis):
                use = QueryUse(label, side, query, 0 if query.optional else folds, conditions)
                if query.by_group:
                    use = use._replace(groups=analysis.schema.groups)
                uses.setdefault(use, []).append(name)
        return uses

    def _queries(self, analysis: Analysis) -> list[Query]:
        queries = analysis.queries()
        if queries or not analysis.finished_model():
            return queries
        # A validation sums no column, but one model's scores of two subgroups can be subtracted.
        if any(a.finished_model() and a.schema.conditions for a in self.analyses.values()):
            return [Query((), Within.ALL_ROWS)]
        return []

    def counted_uses(self) -> list[QueryUse]:
        """Return the queries whose cells are counted as the table is read."""
        return [use for use in self.uses() if use.is_counted] if self.is_exact else []

    def planned_tallies(self) -> list[PlannedTally]:
        """Return the statistics that are known before the table is read, each once."""
        planned = []
        for analysis in self.analyses.values():
            if analysis.finished_model():
                planned.append(PlannedTally.for_drift(analysis.schema))
            for release in analysis.releases():
                if not release.statistic:
                    continue
                # The exact form serves the site's own figures, even in a run with noise.
                planned.append(PlannedTally(analysis.schema, release.side, release.statistic))
                if not self.is_exact:
                    bounded = release.statistic.bounded()
                    planned.append(PlannedTally(analysis.schema, release.side, bounded))
        return [tally for i, tally in enumerate(planned) if tally not in planned[:i]]

    @property
    def keeps_all_rows(self) -> bool:
        """Whether the training rows are needed again after the table has been read."""
        if self.privacy.is_guarded:  # some may have to be left out, and the rest tallied again
            return True
        releases = (r for analysis in self.analyses.values() for r in analysis.releases())
        return any(not r.statistic and r.side != Side.TEST for r in releases)

    @property
    def clipped_side(self) -> Side | None:
        """Which rows (training or all) are clipped to their bounds, or None without noise."""
        if self.is_exact:
            return None
        sides = {release.side for name in self.analyses for release in self.releases(name)}
        return Side.ALL if Side.ALL in sides else Side.TRAINING

    def warnings(self) -> Iterator[str]:
        """Yield what a site should know of these settings before it joins."""
        if not self.is_exact and (self.privacy.min_count or 1) > 1:
            yield "min_count is ignored with epsilon: the check itself would reveal exact counts"
        if not self.privacy.is_guarded:
            releases = (r for analysis in self.analyses.values() for r in analysis.releases())
            for sentence in dict.fromkeys(r.shows for r in releases if r.shows):
                yield sentence[0].lower() + sentence[1:].removesuffix(".")

    @property
    def skips_testing(self) -> bool:
        """Whether test metrics are skipped, as they are with noise and no test rows."""
        return any(len(self.releases(n)) < len(a.releases()) for n, a in self.analyses.items())

    def disclosure(
        self,
        members: Sequence[str],
        evaluation: Evaluation | None = None,
        site_exposures: Sequence[str] = (),
    ) -> list[str]:
        """Return, in sentences, what a run among these members releases.

        After a run, give the `evaluation` that it had, and any ways in which it was found to show
        one site's own totals.
        """
        if self.is_custom:
            return disclosure.describe_custom_sums(self.privacy, members)
        evaluation = evaluation or self.evaluation
        by_analysis = {name: self.releases(name, evaluation) for name in self.analyses}
        releases = [release for declared in by_analysis.values() for release in declared]
        has_parts = evaluation.cross_validates or any(
            refits_for_holdout(analysis, evaluation) for analysis in self.analyses.values()
        )
        return [
            *disclosure.describe_protection(releases, self.schema, self.privacy),
            *disclosure.describe_totals(by_analysis, members, evaluation if has_parts else None),
            *disclosure.describe_subgroups({name: a.schema for name, a in self.analyses.items()}),
            disclosure.describe_counts(self.schema, self.privacy),
            disclosure.describe_masking(self.privacy, len(members), site_exposures),
        ]

    def settings(self, to_run: bool = False) -> dict[str, Any]:
        """Return the plan as sections of `peers.yaml`, with every default written out.

        A model file appears as its digest, which is the same at every site. With `to_run` it
        appears as its path, so that the sections can be run again.
        """
        if self.is_custom:
            return {
                "schema": plain_schema(self.schema),
                "model": {"kind": kinds.CUSTOM},
                "privacy": self.privacy.plain(),
            }
        listed = [self._entry(name, to_run) for name in self.analyses]
        analyses = {"model": listed[0]} if self.is_one_model else {"study": listed}
        return {
            "schema": plain_schema(self.schema, to_run),
            **analyses,
            "evaluation": self.evaluation.plain(),
            "privacy": self.privacy.plain(),
        }

    def _entry(self, name: str, with_paths: bool) -> dict[str, Any]:
        analysis = self.analyses[name]
        entry: dict[str, Any] = {"name": name} if name else {}
        entry["kind"] = analysis.kind
        entry |= analysis.chosen(self.schema._replace(unlisted=())) | analysis.settings()
        if analysis.schema.conditions:
            entry["where"] = [condition.text for condition in analysis.schema.conditions]
        return entry | analysis.paths() if with_paths else entry


def agreed(config: Config) -> tuple[Federation, Plan]:
    """Read a real federation's `peers.yaml`, and return its peers and the plan of its run."""
    peers = config.peers()
    plan = _custom_plan(config)
    if plan is None:
        schema = entries.stated_schema(config) or config.schema()
        plan = Plan.read(config.with_min_count(MIN_COUNT), schema)
    return config.federation(peers, plan.settings()), plan


def peers_only(config: Config) -> tuple[Federation, Plan]:
    """Read the peers of a `peers.yaml` and nothing about a study, as a relay may."""
    return config.federation(config.peers(), {}), Plan(Schema(None, ()), {})


def agreed_under_first_defaults(config: Config) -> Federation:
    """Read `peers.yaml` with the defaults of release 2.0.0, to verify results that it signed.

    Their `settings.json` has no `defaults` key. Every model was tested, standard errors were
    model-based, and the second category was the event. Trees had pooled splits, which the settings
    did not name. There was no guard unless the file asked for one.
    """
    if _custom_plan(config):
        return agreed(config)[0]
    config = config.with_evaluation(config.evaluation())
    config = entries.with_keys(config, {"errors": "model", "splits": "pooled"}, config.root.where)
    schema = entries.stated_schema(config) or config.schema()
    schema = schema._replace(referenced=frozenset(column.name for column in schema.with_label))
    settings = Plan.read(config, schema, to_run=False).settings()
    for entry in settings.get("study") or [settings["model"]]:
        entry.pop("splits", None)
    return config.federation(config.peers(), settings)


def refits_for_holdout(analysis: Analysis, evaluation: Evaluation) -> bool:
    """Return whether a model is fitted twice: on every row for its table, and again to test it."""
    return analysis.infers and analysis.is_tested and bool(evaluation.holdout)


def _trains(analysis: Analysis) -> bool:
    return any(release.side == Side.TRAINING for release in analysis.releases())


def _side_and_folds(analysis: Analysis, evaluation: Evaluation) -> tuple[Side, int]:
    """Return which rows an analysis sums, and how many parts of them have their own totals."""
    if refits_for_holdout(analysis, evaluation):
        return Side.ALL, 2
    if not analysis.is_tested:
        return Side.ALL, 0
    side = Side.TRAINING if evaluation.holdout and _trains(analysis) else Side.ALL
    folds = evaluation.folds if analysis.outcome_types(None) else 0
    return side, folds or 0


def _with_rules_of(analyses: Iterable[Analysis], schema: Schema) -> Schema:
    """Return the schema with the analyses' own columns and rules, for reading the table.

    The rules are minimum values, as for a time, and which outcomes' events were guessed.
    """
    unlisted: list[Column] = []
    floors: list[Floor] = []
    subgroup_floors: list[tuple[Column, Floor]] = []
    assumed = set()
    for analysis in analyses:
        if analysis.schema.conditions:
            subgroup = subgroup_column(analysis.schema.conditions)
            unlisted.append(subgroup)
            subgroup_floors += [(subgroup, floor) for floor in analysis.schema.floors]
        else:
            floors += analysis.schema.floors
        unlisted += [c for c in analysis.schema.beside_values if c not in schema.with_label]
        has_event = analysis.infers or analysis.schema.outcomes
        if has_event and analysis.schema.label and not analysis.finished_model():
            assumed.add(analysis.schema.label.name)
    return schema._replace(
        floors=tuple(dict.fromkeys(floors)),
        subgroup_floors=tuple(dict.fromkeys(subgroup_floors)),
        assumed=frozenset(assumed) - schema.referenced,
        unlisted=tuple(dict.fromkeys(unlisted)),
    )


def _custom_plan(config: Config) -> Plan | None:
    model = config.section("model")
    if not model or config.has("study") or entries.kind_name(model) != kinds.CUSTOM:
        return None
    model._replace(key="a custom model").fields("kind")
    if evaluation := config.section("evaluation"):
        problem = "a custom model has no evaluation: its program chooses what to test on"
        raise evaluation.error(problem, "remove the section")
    privacy = config.section("privacy")
    for key in ("min_count", "epsilon"):
        if privacy and (given := privacy.get(key)):
            raise given.error(
                f"a custom model cannot have {key}: its sums are only masked",
                f"remove `{key}` if all sites accept that, or use a built-in kind",
            )
    schema = config.schema() if config.has("schema") else Schema(None, ())
    return Plan(schema, {}, privacy=config.privacy())


def _with_a_fold_per_site(evaluation: Evaluation, config: Config, sites: int) -> Evaluation:
    if not evaluation.by_site:
        return evaluation
    if config.has("peers"):
        sites = sum(peer.is_site for peer in config.peers(rehearsal=True))
    return evaluation._replace(folds=sites)


class _SizeLimits:
    """Adds up the sizes of the sums that a study declares, and refuses a study that is too large.

    The limits on classes, features and folds do not bound their product. These do, from
    `peers.yaml` alone, so that no site first reads its table or waits for the others.
    """

    def __init__(self, evaluation: Evaluation, privacy: Privacy) -> None:
        self._evaluation = evaluation
        self._privacy = privacy
        self._numbers_kept = 0
        self._noise_draws = 0

    def add(self, analysis: Analysis, where: Element) -> None:
        """Raise an error at `where` if this analysis takes the study past a limit."""

        def check(size: float, limit: int, problem: str, hint: str) -> None:
            if size > limit:
                raise where.error(f"{problem}, and the limit is {limit:,}", hint)

        evaluation, schema = self._evaluation, analysis.schema
        folds = evaluation.folds or 1
        width = len(schema.numeric) + sum(len(f.categories) for f in schema.features) / 10
        cells = schema.strata * width * (folds if analysis.outcome_types(None) else 1)
        problem = f"classes times features times folds is {cells:,.0f}"
        check(cells, MAX_CELLS, problem, "use fewer of one of them")

        use_fewer = "use fewer folds, a holdout, or fewer" if folds > 1 else "use fewer"
        if evaluation.by_site:
            use_fewer = "by_site makes a fold of each site: use a holdout, or fewer"
        over_folds = f", over {folds} folds," if folds > 1 else ""
        for release in noise.allowed_releases(analysis.releases(), evaluation, self._privacy):
            size = release.size
            # Other sums are not kept, and their analyses limit them: most declare far too much.
            if release.statistic or release.side.is_scored:
                size *= fold_count(evaluation, release.side)
                self._numbers_kept += size
                problem = f"the sum of {release.name}{over_folds} would hold {size:,} numbers"
                check(size, MAX_IN_A_SUM, problem, f"{use_fewer} classes")
            if self._privacy.epsilon:
                sums = release.times * noise.fit_count(release, evaluation.folds or 0)
                self._noise_draws += size * sums

        kept = self._numbers_kept
        problem = f"with this analysis, a site would keep {kept:,} numbers of the study's sums"
        check(kept, MAX_KEPT, problem, f"{use_fewer} analyses, classes or features")

        hint = f"{use_fewer} classes, features or analyses"
        if "max_rounds" in analysis.settings():
            hint += "; or lower `max_rounds`"
        problem = f"with epsilon, each site would draw noise for {self._noise_draws:,} numbers"
        check(self._noise_draws, MAX_DRAWS, problem, hint)
