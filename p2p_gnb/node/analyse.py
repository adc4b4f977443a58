"""Running a plan's analyses one after another, and having all members sign the results.

In a study, an analysis that fails or is refused stops no other.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from p2p_gnb.analyses.contract import Result
from p2p_gnb.config.element import inline_yaml
from p2p_gnb.config.peers import Federation
from p2p_gnb.config.schema import as_outcome, where_clause
from p2p_gnb.config.settings import Evaluation
from p2p_gnb.errors import P2PError, PrivacyError, as_p2p_error, error_for
from p2p_gnb.node.cohort import FederatedCohort
from p2p_gnb.node.comparison import ColumnComparison, some_site_differs
from p2p_gnb.node.counting import Counts
from p2p_gnb.node.flow import Flow
from p2p_gnb.node.gate import Gate
from p2p_gnb.node.plan import Plan
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.output.chapters import Chapter, run_as_text, sections_as_text
from p2p_gnb.output.folder import RunFiles
from p2p_gnb.output.overview import side_by_side
from p2p_gnb.output.receipt import SETTINGS, Receipt, dump_settings
from p2p_gnb.ring.driver import RingDriver
from p2p_gnb.sections import Section
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed


class Results(NamedTuple):
    """All that a member has at the end of a run."""

    finished: dict[str, Result]  # by the name of the analysis
    failed: dict[str, P2PError]  # likewise, for those that failed or were refused
    chapters: list[Chapter]
    overview: Section | None  # a study's analyses, side by side
    class_rows: list[int]  # this site's training rows in each class
    receipt: Receipt
    released: list[str]  # what the run released, in sentences
    is_fit_to_publish: bool  # whether small counts are hidden, by min_count or by noise
    eligibility: Sequence[Section]  # the flow of patients, if it is shown

    def printed(self) -> str:
        """Return the results that all members share, as text for a terminal."""
        parts = sections_as_text(self.eligibility), run_as_text(self.chapters, self.overview)
        return "\n\n".join(part for part in parts if part)

    def error(self) -> P2PError | None:
        """Return the error that the command should end with, if any analysis has no result."""
        if not self.failed:
            return None
        message = f"there is no result for {listed(list(self.failed))}"
        if self.finished:
            message += f", but {listed(list(self.finished))} finished"
        # A hint with a code for --allow goes last, where the code is easy to copy.
        names_by_hint: dict[str, list[str]] = {}
        for name in sorted(self.failed, key=lambda name: "--allow" in self.failed[name].hint):
            if hint := self.failed[name].hint:
                names_by_hint.setdefault(hint, []).append(name)
        hints = list(names_by_hint)
        if len(hints) > 1:
            hints = [f"for {listed(names)}: {hint}" for hint, names in names_by_hint.items()]
        status = min(error.status for error in self.failed.values())
        return error_for(status)(message, ". And ".join(hints))


class Analyses:
    """The analyses of one run. Call `run`, then this module's `sign`, and then `describe`."""

    def __init__(
        self, rows: SiteRows, counts: Counts, gate: Gate, files: RunFiles, cores: int
    ) -> None:
        self._plan = rows.plan
        self._rows = rows
        self._counts = counts
        self._gate = gate
        self._files = files
        self._comparison = ColumnComparison(rows, counts)
        self._cohorts = {
            name: FederatedCohort(name, rows, counts, gate, files, self._comparison, cores)
            for name in self._plan.analyses
        }
        self._finished: dict[str, Result] = {}
        self._failed: dict[str, P2PError] = {}

    def run(self) -> None:
        """Run each analysis with the other members, and write its shared files."""
        analyses = self._plan.analyses
        for number, (name, analysis) in enumerate(analyses.items(), 1):
            if name:
                events.info(Topic.ANALYSIS, f"{name}: analysis {number} of {len(analyses)}")
            with self._noting_failure(name):
                if name in self._counts.refusals:
                    raise self._counts.refusals[name]
                self._finished[name] = analysis.run(self._cohorts[name])
                for file, content in self._finished[name].files().items():
                    self._files.keep(name, file, content)
        differing = self._comparison.differing_anywhere(self._gate)
        for name in self._finished:
            if used := [c.name for c in analyses[name].schema.columns if c.name in differing]:
                self._cohorts[name].warnings.append(some_site_differs(used))

    @property
    def guard_notes(self) -> dict[str, list[str]]:
        """What `min_count` did to each finished analysis, if it did anything."""
        notes = {name: self._cohorts[name].guard_notes for name in self._finished}
        return {name: texts for name, texts in notes.items() if texts}

    def describe(self, receipt: Receipt, flow: Flow | None) -> Results:
        """Return the run's `Results`, after adding the figures that this site works out alone."""
        plan, evaluation = self._plan, self._rows.evaluation
        chapters = {name: self._empty_chapter(name) for name in plan.analyses}
        for name in list(self._finished):
            with self._noting_failure(name):
                result = self._finished[name].with_own_figures(self._cohorts[name].alone())
                self._finished[name] = result
                for file, content in result.local_files().items():
                    self._files.keep_local(name, file, content)
                sections = list(self._comparison.sections(plan.analyses[name].schema))
                sections += result.sections()
                chapters[name] = chapters[name]._replace(
                    figures=result.figures(),
                    sections=sections,
                    rows=result.rows_used(),
                    effects=result.effects(),
                )
        for name, error in self._failed.items():
            failure = f"{_verdict(name, error)}: {error.message}"
            if written := [path for path in self._files.digests if path.startswith(f"{name}/")]:
                failure += f" ({listed(written)} had already been written)"
            chapters[name] = chapters[name]._replace(failure=failure, hint=error.hint)
        overview = None
        if not plan.is_one_model:
            overview = side_by_side(list(chapters.values()), _basis(plan, evaluation))
        return Results(
            finished=self._finished,
            failed=self._failed,
            chapters=list(chapters.values()),
            overview=overview,
            class_rows=self._rows.class_rows,
            receipt=receipt,
            released=plan.disclosure(self._gate.names, evaluation, self._counts.site_exposures),
            is_fit_to_publish=plan.hides_small_counts,
            eligibility=[flow.section(list(chapters.values()))] if flow else [],
        )

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        """Record an error against one analysis, unless it must stop the whole run."""
        try:
            yield
        except Exception as raised:
            if not self._gate.can_go_on_after(raised):
                raise
            error = as_p2p_error(raised)
            if self._plan.is_one_model:
                raise error from error.__cause__
            self._failed[name] = error
            self._finished.pop(name, None)
            verdict = _verdict(name, error)
            events.warn(Topic.ANALYSIS, f"{verdict}: {error.message}", f"{verdict}: {error.logged}")

    def _empty_chapter(self, name: str) -> Chapter:
        analysis, cohort = self._plan.analyses[name], self._cohorts[name]
        label = as_outcome(analysis.schema.label)
        grouping = None if label else analysis.schema.label
        has_outcome = analysis.outcome_types(None) or analysis.finished_model()
        changed_settings = [
            f"{key}: {inline_yaml(value) if isinstance(value, dict | list | bool) else value}"
            for key, value in analysis.settings().items()
            if value != getattr(type(analysis), key, None) and key != "tested"
        ]
        if where := where_clause(analysis.schema.conditions).strip():
            changed_settings.insert(0, where)
        return Chapter(
            name,
            analysis.title,
            label.name if label and has_outcome else "",
            len(analysis.schema.features),
            changed_settings,
            cohort.warnings,
            cohort.guard_notes,
            conditions=[condition.text for condition in analysis.schema.conditions],
            grouped_by=grouping.name if grouping else "",
        )


def sign(
    ring: RingDriver,
    files: RunFiles,
    federation: Federation,
    guard_notes: Mapping[str, Sequence[str]],
) -> Receipt:
    """Write `settings.json`, exchange signatures on the shared files, and write the receipt."""
    files.keep("", SETTINGS, dump_settings(federation, guard_notes))
    receipt = files.sign(ring.finish(files.digests))
    if receipt.unsigned:
        late = listed(receipt.unsigned)
        events.warn(Topic.NODE, f"the receipt is incomplete: no signature came from {late}")
    else:
        events.info(Topic.SIGNED, "every member has signed the receipt")
    return receipt


def _verdict(name: str, error: P2PError) -> str:
    return f"{name} was refused" if isinstance(error, PrivacyError) else f"{name} failed"


def _basis(plan: Plan, evaluation: Evaluation) -> str:
    if evaluation.by_site:
        text = "On all sites' rows together, with each site held out of the training in turn."
    elif evaluation.folds:
        text = f"Cross-validated in {evaluation.folds} folds of all sites together."
    else:
        text = "On the test rows of all sites together."
    if validated := [name for name, each in plan.analyses.items() if each.finished_model()]:
        sentence = f"Every row tested the finished model of {listed(validated)}."
        text = f"{text} {sentence}" if plan.trains else sentence
    if not plan.is_exact:
        text += (
            " Every figure and count holds noise, since the analyses share epsilon "
            f"{plan.privacy.epsilon:g}. With few rows, a difference between models may be nothing "
            "but noise."
        )
    return text
