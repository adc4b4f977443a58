"""`propose`: asking a standing federation to run a study, and reading its results."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from p2p_gnb.analyses.contract import TABLE
from p2p_gnb.api import running
from p2p_gnb.api.running import PathLike, Settings
from p2p_gnb.evaluation.predictor import FORMAT, METRICS, MODEL
from p2p_gnb.node.plan import peers_only
from p2p_gnb.output.receipt import Receipt
from p2p_gnb.standing import study_file
from p2p_gnb.standing.client import Client
from p2p_gnb.util import files

_ONE_MODEL = "model"  # the name of the analysis in a file that has `model`, and not `study`


class AnalysisResults:
    """One analysis's files in its `folder`. An attribute is None if there is no such file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def table(self) -> Any:
        """table.csv as a pandas frame. This needs pandas."""
        import pandas as pd

        path = self.folder / TABLE
        # Only an empty cell is missing: "NA" and "None" may be the names of categories.
        return pd.read_csv(path, keep_default_na=False, na_values=[""]) if path.exists() else None

    @property
    def metrics(self) -> dict[str, Any] | None:
        path = self.folder / METRICS
        return files.read_json(path, "metrics", FORMAT) if path.exists() else None

    @property
    def model(self) -> Any:
        """The fitted estimator, as `load_model` returns it."""
        from p2p_gnb.api.estimators import load_model

        return load_model(self.folder) if (self.folder / MODEL).exists() else None

    def __repr__(self) -> str:
        return f"AnalysisResults({str(self.folder)!r})"


class StudyResults(Mapping[str, AnalysisResults]):
    """The results in a run's `folder`, by the name of each analysis that has any."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._analyses = {}
        for path in Receipt.load(folder).results:
            name = path.rpartition("/")[0]
            self._analyses[name or _ONE_MODEL] = AnalysisResults(
                folder / files.path_from_name(name)
            )

    def __getitem__(self, name: str) -> AnalysisResults:
        return self._analyses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._analyses)

    def __len__(self) -> int:
        return len(self._analyses)

    def __repr__(self) -> str:
        return f"StudyResults({str(self.folder)!r}, analyses={list(self)})"


def propose(
    study: Settings,
    config: Settings = "peers.yaml",
    key: PathLike | None = None,
    *,
    out: PathLike = "results",
    state: PathLike | None = None,
    again: bool = False,
) -> StudyResults:
    """Propose a study to a standing federation, wait until it has run, and return its results.

    `study` is a study file, as a path or as its content. This peer's `p2p-gnb serve` must be
    running, with the same `config`, `key` and `state`. The files are written to `out`/ID. Calling
    this again picks up the same proposal, unless that has ended and `again` is true.

    Raises PrivacyError if a site declines. If only some analyses fail, that is a warning.
    """
    identity = running.load_identity(key)
    federation, _ = peers_only(running.load_config(config))
    if isinstance(study, Mapping):
        proposal = study_file.from_config(running.load_config(study), federation, "study")
    else:
        proposal = study_file.from_file(Path(study), federation)
    client = Client(federation, identity, None if state is None else Path(state))
    with closing(client), running.reporting():
        proposed = client.propose(proposal, again)
        folder = Path(out, proposed.name)
        error = client.await_results(proposed, folder)
    if error:
        warnings.warn(str(error), stacklevel=2)
    return StudyResults(folder)
