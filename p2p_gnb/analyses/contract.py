"""The contract between an analysis and a node.

An `Analysis` declares the sums that it needs. It is then run with a `Cohort`, which adds up its
statistics over all sites, and it returns a `Result` to be written and drawn. An analysis never sees
the network, a key, a file or the privacy checks. docs/development.md has a whole example.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, TypeVar

from p2p_gnb.analyses import options, outcomes
from p2p_gnb.analyses.effects import EffectsSummary
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.outcomes.base import Outcome
from p2p_gnb.batch import Array, Ints, Rows
from p2p_gnb.config.element import Element, Fields
from p2p_gnb.config.schema import Schema
from p2p_gnb.config.settings import without_none
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.sections import Section
from p2p_gnb.stats.release import Query, Release, Within
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.util.events import Topic

T = TypeVar("T")

TABLE = "table.csv"


class Cohort(Protocol):
    """An analysis's access to the rows of all sites (members), as if they were one table.

    Every member runs the same analysis at the same time, so each must make the same calls, in the
    same order. It will, if it decides what to do from totals alone.
    """

    # How many more models to fit, for testing; 0 if the final model is the one tested. Effects are
    # estimated on every row, so for them a holdout counts as one fold.
    folds: int
    sites: Sequence[str]  # the site that each fold is, with `by_site`; otherwise empty
    compares_alone: bool  # whether each site is to compare a model with one from its own rows
    guarantee: dict[str, float] | None  # the run's `epsilon` and `delta`; None if totals are exact
    least: int  # so many rows are sure to be `min_count` people or more; 1 with the guard off
    emptied: Collection[str]  # the categories whose few rows were all left out, as `column=name`
    left_out: int  # for an analysis of complete rows, how many incomplete ones the members have
    has_id: bool  # whether the schema has a column that says whose each row is
    has_repeats: bool  # whether some person has several rows; with epsilon, whether one may
    cores: int  # how many threads this site can keep busy
    hides_site_totals: bool  # whether the guard must keep each site's own totals from showing
    names: Sequence[str]  # of the sites that take part
    members: int  # how many sites take part; 1 for a site alone
    position: int  # this site's position among them, from 0
    secret: bytes  # a seed that only this site knows, and that is the same after a restart

    def total(self, name: str, statistic: Statistic[T]) -> T:
        """Return a statistic summed over all sites. `name` is one of the analysis's `releases`."""

    def totals_by_fold(self, name: str, statistics: Sequence[Statistic[T]]) -> list[T]:
        """Return the total of `statistics[i]` over all sites' rows in fold i, for each fold."""

    def merged_bins(self, name: str, own: Sequence[Ints]) -> list[tuple[Ints, Ints]]:
        """Sum histograms of people over all sites, and agree how to merge bins under `min_count`.

        `own` holds this site's histograms. For each, return the total in every bin, and the indices
        at which the merged bins start (none, if the whole histogram has too few people). Later sums
        and results must not be finer than the merged bins.
        """

    def small_cells(self, name: str, own: Ints, least: int | Ints) -> Array:
        """Return a mask of the cells in which some member finds too few rows, as `min_count` does.

        `own` has this site's rows in each cell, and `least` is how many are enough. A site's count
        stops at `least`.
        """

    def rows(self, name: str) -> Rows:
        """Return this site's rows for the declared sum `name`, so the analysis can keep them."""

    def agree(self, blank: T, compute: Callable[[], T]) -> T:
        """Have one member call `compute`, and give every member its result, bit for bit.

        Use it for linear algebra, whose rounding differs between CPUs. `compute` must use totals
        alone, and return a record of floats shaped like `blank`. One call may follow each sum whose
        release declares an `update`.
        """

    def without(self, fold: int) -> "Cohort":
        """Return the same cohort, less the training rows of one fold."""

    def alone(self) -> "Cohort":
        """Return a cohort of this site's rows alone. Its totals are exact, and nothing is sent.

        Those totals differ between sites, so they must not decide which sums follow.
        """

    def compare_columns(self, name: str) -> None:
        """Warn this site if its columns seem to differ from the other sites' in unit or coding.

        `name` is a declared sum of `Moments` that has already been made. Nothing more is sent.
        """

    def require_same(self, data: bytes) -> None:
        """Make every later sum fail unless all members gave these same bytes here."""

    def save(self, name: str, data: bytes) -> None:
        """Write a result file now, so that it survives if the run is cut short."""

    def tell(self, topic: Topic, text: str, figures: str = "") -> None:
        """Say what is happening. `figures` follow the text on the screen, but are not logged."""

    def progress(self, text: str, fraction: float) -> None:
        """Move a progress bar on the screen. It disappears once `fraction` is 1."""

    def warn(self, text: str) -> None:
        """Give a warning, on the screen and in the report. The log says only that there was one."""


class Result(ABC):
    """What an analysis found, as data that can be written to files and drawn."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """Return the result files, by name. Every site must get the same bytes, and signs them."""

    @abstractmethod
    def sections(self) -> Iterable[Section]:
        """Return what the report and the terminal show."""

    def with_own_figures(self, alone: Cohort) -> Self:
        """Return this result with figures from this site's rows alone added.

        It is called after signing, and is the only method that may read rows or fit a model.
        """
        return self

    def local_files(self) -> dict[str, bytes]:
        """Return, by name, files of results on this site's rows alone, saved as `local-NAME`."""
        return {}

    def figures(self) -> dict[str, str]:
        """Return a few headline figures, by title, for the table that compares a study's models."""
        return {}

    def rows_used(self) -> int | None:
        """Return how many rows of all sites the analysis used, for a study's flow of patients."""
        return None

    def effects(self) -> EffectsSummary | None:
        """Return the estimated effects, if there are any, for a study to show side by side."""
        return None

    def local_figures(self) -> dict[str, str]:
        """Return headline figures for this site's rows, for the summary of `p2p-gnb local`."""
        return {}


@dataclass(frozen=True)
class Analysis(ABC):
    """The base class of all analyses. A subclass's fields are its options in `peers.yaml`.

    `schema` has just the columns that the analysis uses. If the analysis explains an outcome, that
    column is the schema's label, and rows in which it is missing are left out.
    """

    kind: ClassVar[str]  # its name in `peers.yaml`
    title: ClassVar[str]  # its heading in the report
    infers: ClassVar[bool] = False  # it estimates effects, and so is fitted on every complete row
    writes_table: ClassVar[bool] = False  # it writes `table.csv`

    schema: Schema

    @abstractmethod
    def releases(self) -> list[Release]:
        """Declare every sum that `run` may make. Users are shown these; any other is refused."""

    @abstractmethod
    def run(self, cohort: Cohort) -> Result:
        """Work out the result from totals. Raise FederationError if they allow none."""

    def queries(self) -> list[Query]:
        """Declare the groups of rows that get their own totals, so `min_count` can check them.

        By default every class and every category is such a group. Rows in too small a group are
        left out, so declaring fewer groups keeps more rows.
        """
        every = Within.CLASSES | Within.CATEGORIES | Within.PRODUCTS
        return [Query(self.schema.columns, every, in_folds=every)]

    @classmethod
    def outcome_types(cls, entry: Element | None) -> Sequence[Outcome]:
        """Return the outcome types that this `peers.yaml` entry allows; given None, any entry."""
        return ()

    @classmethod
    def keys(cls) -> list[str]:
        """Return the keys that its entry in `peers.yaml` may have, besides `name` and `kind`."""
        own = [field.name for field in dataclasses.fields(cls) if field.name != "schema"]
        of_outcome = [key for outcome in cls.outcome_types(None) for key in outcome.keys]
        return list(dict.fromkeys(["features", *of_outcome, *own]))

    @classmethod
    def read(cls, entry: Entry) -> Self:
        """Make the analysis from its entry: choose its columns, and then `parse` the other keys."""
        if types := cls.outcome_types(entry.element):
            return cls.parse(entry.fields, outcomes.read(entry, types))
        features = entry.features(entry.schema.features)
        return cls.parse(entry.fields, Schema(None, features, entry.schema.missing))

    @classmethod
    def parse(cls, fields: Fields, schema: Schema) -> Self:
        """Build the analysis from the options in `fields`. Extend this to check them together."""
        return cls(schema, **options.read(cls, fields))

    def chosen(self, whole: Schema) -> dict[str, Any]:
        """Return the `outcome` and `features` settings that pick this analysis's columns.

        `whole` is the study's schema. A setting that would equal its default is left out.
        """
        label, features = self.schema.label, self.schema.features
        keys: dict[str, Any] = {}
        default = whole.label.name if whole.label else None
        if label and label.name != default and "outcome" in self.keys():
            keys["outcome"] = label.name
        if features != whole.features:
            keys["features"] = [feature.name for feature in features]
        return keys

    def settings(self) -> dict[str, Any]:
        """Return its options as plain data, defaults included. All peers must agree on these."""
        return without_none(vars(self) | {"schema": None})

    @property
    def is_tested(self) -> bool:
        """Whether this analysis's model, if it has one, is tested as `evaluation` describes."""
        return True

    @property
    def holds_rows(self) -> bool:
        """Whether it keeps rows in memory between sums, and so cannot use Dask."""
        return False

    def tables(self) -> list[str]:
        """Return the names of the CSV files that it writes, so that no input has such a path."""
        return [TABLE] if self.writes_table else []

    def paths(self) -> dict[str, str]:
        """Return the local path of each file that the analysis reads, by the option naming it."""
        return {}

    def finished_model(self) -> Predictor | None:
        """Return the finished model that this analysis validates, if any."""
        return None

    def prepare(self) -> None:  # noqa: B027 (most have nothing to load)
        """Import any optional library before the run starts. Raise an error if one is missing."""

    def bounded(self) -> "Analysis":
        """Return the version of this analysis to run under differential privacy (`epsilon`).

        If `peers.yaml` sets an option that this version drops or changes, the file is refused.
        """
        return self
