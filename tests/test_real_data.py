"""Published tables, read as they are, against figures computed elsewhere."""

from pathlib import Path

import pytest
from support import DATA, HOSPITALS, each, needs_data, read_json, run

from p2p_gnb import load_model

pytestmark = needs_data


def on_all_rows(paths, *more):
    """Train and test on each site's whole table, and return the model and the metrics."""
    run("local", *each("--site", paths), *each("--test", paths), *more)
    folders = [path.parent for path in Path("results").glob("*/model.json")]
    assert len(folders) == len(paths)
    for name in ("model.json", "metrics.json"):
        assert len({(folder / name).read_bytes() for folder in folders}) == 1
    return load_model(folders[0] / "model.json"), read_json(folders[0], "metrics.json")


def assert_heart(model, metrics):
    assert model.class_count_.tolist() == [411, 509]
    assert model.theta_[:, 0] == pytest.approx([50.547445, 55.903733], abs=1e-6)
    assert model.theta_[:, 11] == pytest.approx([0.278788, 1.131944], abs=1e-6)
    assert metrics["confusion_matrix"] == [[330, 81], [75, 434]]


def test_four_hospitals():
    assert_heart(
        *on_all_rows([DATA / f"heart/{name}.csv" for name in HOSPITALS], "--label", "disease")
    )
