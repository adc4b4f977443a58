"""Getting a fitted classifier without joining anyone: from a file, or from a simulation.

Both give a `FederatedGaussianNB`, which is a `FederatedClassifier`, so a test for either passes.
"""

from collections.abc import Iterable
from pathlib import Path

from p2p_gnb.api import running
from p2p_gnb.api.classifier import FederatedClassifier, FederatedGaussianNB
from p2p_gnb.api.running import Labelled, PathLike, Settings
from p2p_gnb.errors import InputError
from p2p_gnb.federation.config import Config
from p2p_gnb.local import plan, rehearsal, threads
from p2p_gnb.results import model_file
from p2p_gnb.site.study import Study, stated_schema
from p2p_gnb.tables.formats import frames


def load_model(path: PathLike) -> FederatedClassifier:
    """Return a run's `model.json`, or its folder, as a fitted scikit-learn classifier."""
    return FederatedGaussianNB()._adopt(model_file.load(Path(path)))


def simulate(
    sites: Iterable[Labelled],
    *,
    config: Settings | None = None,
    eval_sets: Iterable[Labelled] | None = None,
    out: PathLike | None = None,
) -> FederatedClassifier:
    """Train a federation on this machine, one peer for each `(X, y)`, over real sockets.

    `config` may hold any part of a `peers.yaml`; a schema is drafted if it has none. Every row
    trains, unless it has an `evaluation` section. `eval_sets` has one `(X, y)` for each site.
    """
    settings = Config() if config is None else running.config_of(config)
    study = Study.read(settings, schema) if (schema := stated_schema(settings)) else None
    data, tests = [*sites], [] if eval_sets is None else [*eval_sets]
    if len(data) < 2 or len(tests) not in (0, len(data)):
        raise InputError(
            f"there are {len(data)} sites and {len(tests)} eval_sets",
            "give at least two sites, and either no eval_sets or one for each",
        )
    tables, test_tables = (
        [[running.source(f"{name}[{i}]", rows, study)] for i, rows in enumerate(given)]
        for name, given in (("sites", data), ("eval_sets", tests))
    )
    label = None if study else frames.LABEL
    request = plan.Request(settings, tables, test_tables, label, in_memory=True)
    with running.folder(out) as folder, running.telling() as cautions:
        planned = plan.make(request, thorough=True)
        running.require_folder(planned.study, out)
        with rehearsal.staged(planned, folder) as nodes:
            results = threads.run_all(nodes)
        cautions += [note.shown for note in planned.notes]
    classifier = FederatedGaussianNB(config or "peers.yaml")
    return classifier._adopt_results(planned.study, results, data[0][0])
