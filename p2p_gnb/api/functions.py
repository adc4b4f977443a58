"""Getting a fitted estimator without joining anyone: from a file, or from a simulation.

For classes, both give a `FederatedGaussianNB`, which is a `FederatedClassifier`, so a test for
either passes.
"""

from collections.abc import Iterable
from pathlib import Path

from p2p_gnb.api import labels, running, scaling
from p2p_gnb.api.classifier import FederatedClassifier, FederatedGaussianNB
from p2p_gnb.api.regressor import FederatedRegressor
from p2p_gnb.api.running import Labelled, PathLike, Settings
from p2p_gnb.errors import InputError
from p2p_gnb.federation.config import Config
from p2p_gnb.federation.schema import Schema
from p2p_gnb.local import plan, rehearsal, threads
from p2p_gnb.results import model_file
from p2p_gnb.site import node
from p2p_gnb.site.drafting import Choices, label_rule
from p2p_gnb.site.entries import explains, infers, stated_schema
from p2p_gnb.site.study import Study
from p2p_gnb.tables.formats import frames

Estimator = FederatedClassifier | FederatedRegressor


def _suiting(schema: Schema) -> type[Estimator]:
    return FederatedGaussianNB if schema.predicts_classes else FederatedRegressor


def load_model(path: PathLike) -> Estimator:
    """Return a run's `model.json`, or its folder, as a fitted scikit-learn estimator."""
    model = model_file.load(Path(path))
    return _suiting(model.schema)()._adopt(model)


def simulate(
    sites: Iterable[Labelled],
    *,
    config: Settings | None = None,
    eval_sets: Iterable[Labelled] | None = None,
    out: PathLike | None = None,
) -> Estimator:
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
    first = running.first_model(study) if study else ""
    tables, test_tables = (
        [[running.source(f"{name}[{i}]", rows, study, first)] for i, rows in enumerate(given)]
        for name, given in (("sites", data), ("eval_sets", tests))
    )
    ys = [y for _, y in data + tests]
    if study is None and explains(settings) and not label_rule(settings).may_be_a_number:
        labels.require_classes(ys, [source.columns[-1] for (source,) in tables + test_tables])
    label = None if study else frames.LABEL
    request = plan.Request(settings, tables, test_tables, Choices(label), in_memory=True)
    with running.folder(out) as folder, running.telling() as cautions:
        planned = plan.make(request, thorough=True)
        running.require_folder(planned.study, out)
        if planned.drafted and explains(settings):
            labels.check_draft(ys, planned.study.schema, label_rule(settings))
        if planned.drafted and infers(settings) and planned.study.schema.class_names:
            is_timed = any(part.outcomes for part in planned.study.schemas)
            labels.refuse_censoring(ys, is_timed)
        for (source,) in tables:
            scaling.refuse_if_scaled(source, planned.study.schema)
        federation, inputs = planned.federation, running.paths(config)
        with rehearsal.staged(federation, planned.study, planned.sites, folder, inputs) as nodes:
            results = next(filter(None, threads.run_all(node.run, nodes)))
        cautions += [note.shown for note in planned.notes]
    study = planned.study
    estimator = _suiting(study.analyses[running.first_model(study)].schema)(config or "peers.yaml")
    return estimator._adopt_results(study, results, data[0][0], ys)
