"""A study's analyses, one after another on one roster, and then one receipt for them all."""

from pathlib import Path
from typing import NamedTuple

from p2p_gnb import events
from p2p_gnb.analyses.contract import Result
from p2p_gnb.errors import InputError, P2PError, PrivacyError, error_for
from p2p_gnb.events import Topic
from p2p_gnb.report.chapters import Chapter
from p2p_gnb.results.folder import Folder, RunFiles
from p2p_gnb.results.receipt import Receipt
from p2p_gnb.ring.driver import Ring
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.site.cohort import SiteCohort
from p2p_gnb.site.data import SiteData
from p2p_gnb.site.members import Members
from p2p_gnb.site.study import Study
from p2p_gnb.text import listed


class Results(NamedTuple):
    """All that a member has at the end of a run. An analysis is `finished`, or has `failed`."""

    finished: dict[str, Result]
    failed: dict[str, P2PError]
    chapters: list[Chapter]
    class_rows: list[int]
    receipt: Receipt

    def error(self) -> P2PError | None:
        """What the command should end with, if any analysis has no result."""
        if not self.failed:
            return None
        first = min(self.failed.values(), key=lambda error: error.status)
        message = f"there is no result for {listed([*self.failed])}"
        if self.finished:
            message += f"; that of {listed([*self.finished])} is written"
        return error_for(first.status)(message, first.hint)


def run(ring: Ring, roster: Roster, study: Study, data: SiteData, folder: Folder) -> Results:
    members, files = Members(ring, roster), folder.begin(roster.run, roster.members)
    cohorts = {name: SiteCohort(study, name, data, members, files) for name in study.analyses}
    finished, failed = dict[str, Result](), dict[str, P2PError]()
    for number, (name, analysis) in enumerate(study.analyses.items(), 1):
        if name:
            events.info(Topic.ANALYSIS, f"{name}: analysis {number} of {len(study.analyses)}")
        try:
            finished[name] = _written(name, analysis.run(cohorts[name]), files)
        except Exception as raised:
            if members.lost or isinstance(raised, InputError):
                raise
            error = failed[name] = raised if isinstance(raised, P2PError) else _bug(raised)
            if study.is_one_model:
                raise error from error.__cause__
            told = f"{name} {_verdict(error)}"
            events.warn(Topic.ANALYSIS, f"{told}: {error.message}", f"{told}: {error.logged}")

    receipt = files.sign(ring.finish(files.digests))
    if receipt.unsigned:
        late = listed(receipt.unsigned)
        events.warn(Topic.NODE, f"the receipt is incomplete: {late} did not sign in time")
    else:
        events.info(Topic.SIGNED, "every member has signed the receipt")
    chapters = [
        _chapter(study, name, cohort.cautions, finished.get(name), failed.get(name))
        for name, cohort in cohorts.items()
    ]
    return Results(finished, failed, chapters, data.class_rows, receipt)


def _written(analysis: str, result: Result, files: RunFiles) -> Result:
    for name, content in result.files().items():
        files.keep(analysis, name, content)
    for name, content in result.local_files().items():
        files.keep_local(analysis, name, content)
    return result


def _bug(raised: Exception) -> P2PError:
    import traceback

    frame = traceback.extract_tb(raised.__traceback__)[-1]
    what = f"{type(raised).__name__} at {Path(frame.filename).name}, line {frame.lineno}"
    hint = "unless memory ran out, this is a bug: please report this message"
    error = P2PError(f"{what}: {raised}", hint, what)  # its own words might quote a cell
    error.__cause__ = raised
    return error


def _verdict(error: P2PError) -> str:
    return "was refused" if isinstance(error, PrivacyError) else "failed"


def _chapter(
    study: Study, name: str, cautions: list[str], result: Result | None, error: P2PError | None
) -> Chapter:
    analysis = study.analyses[name]
    label, features = analysis.schema.label, len(analysis.schema.features)
    chapter = Chapter(name, analysis.title, label.name if label else "", features, cautions)
    if result is not None:
        return chapter._replace(figures=result.figures(), sections=[*result.sections()])
    assert error
    return chapter._replace(failure=f"{name} {_verdict(error)}: {error.message}", hint=error.hint)
