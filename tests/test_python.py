"""The Python API."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support import IRIS_SCHEMA, IRIS_X, IRIS_Y, ROOT, Sites, finish, write, write_rows

from p2p_gnb import FederatedGaussianNB, FederationError, InputError, simulate

FRAME = pd.DataFrame(IRIS_X, columns=[*"abcd"])


def thirds(x, y=IRIS_Y):
    return [(x[i::3], y[i::3]) for i in range(3)]


@pytest.mark.parametrize("x", [IRIS_X, IRIS_X.tolist(), FRAME, pl.from_pandas(FRAME)], ids=type)
def test_simulate_takes_arrays_and_frames_and_trains_on_every_row(x):
    model, pooled = simulate(thirds(x)), GaussianNB().fit(IRIS_X, IRIS_Y)
    np.testing.assert_allclose(model.predict_proba(x), pooled.predict_proba(IRIS_X), atol=1e-12)
    assert model.score(x, IRIS_Y) == 144 / 150
    assert model.metrics_["rows"] == 0 and model.metrics_["accuracy"] is None
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_frames_are_matched_by_name_and_may_hold_nulls_and_categories(convert):
    frame = FRAME.assign(kind=pd.Categorical(np.where(IRIS_Y, "big", "small"))).convert_dtypes()
    frame.loc[::7, ["a", "kind"]] = pd.NA
    sites = thirds(frame)
    sites[1] = sites[1][0].iloc[:, ::-1], sites[1][1]
    model = simulate([(convert(x), y) for x, y in sites])
    np.testing.assert_allclose(
        model.theta_, frame[[*"abcd"]].groupby(IRIS_Y).mean().to_numpy(float)
    )
    assert model.category_count_[0].tolist() == pd.crosstab(IRIS_Y, frame.kind).to_numpy().tolist()


@pytest.mark.parametrize("y", [IRIS_Y > 0, IRIS_Y * 10.0 - 5, np.array([*"zAb"])[IRIS_Y]])
def test_labels_come_back_as_scikit_learn_would_give_them(y):
    model, pooled = simulate(thirds(IRIS_X, y)), GaussianNB().fit(IRIS_X, y)
    assert model.predict(IRIS_X).tolist() == pooled.predict(IRIS_X).tolist()


def test_an_array_keeps_a_column_that_looks_like_row_numbers():
    x = np.column_stack([np.arange(150), IRIS_X])
    assert simulate(thirds(x)).n_features_in_ == 5


def test_the_model_clones_pickles_and_exports():
    model = simulate(thirds(FRAME))
    expected = model.predict_proba(FRAME)
    assert is_classifier(model) and b"learning" not in pickle.dumps(model)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(FRAME), expected)
    plain = model.to_sklearn()
    assert type(plain) is GaussianNB
    np.testing.assert_allclose(plain.predict_proba(FRAME), expected, atol=1e-12)
    with pytest.raises(NotFittedError):
        clone(model).predict(FRAME)
    with pytest.raises(InputError, match="numeric features"):
        simulate(thirds(FRAME.assign(kind=[*"uv"] * 75))).to_sklearn()


def test_fit_joins_nodes_from_inside_a_pipeline(start):
    sites = Sites("ana", "ben", "cleo", settings="")
    for name in ("ben", "cleo"):
        write_rows(f"{name}.csv", np.log(IRIS_X[sites.rows(name)]), IRIS_Y[sites.rows(name)])
    nodes = [start(*sites.node(name, "--test", f"{name}.csv")) for name in ("ben", "cleo")]
    pipeline = make_pipeline(
        FunctionTransformer(np.log), FederatedGaussianNB(key="ana.key", out="ana")
    )
    pipeline = clone(pipeline).fit(IRIS_X[sites.rows("ana")], IRIS_Y[sites.rows("ana")])
    for node in nodes:
        finish(node)
    pooled = GaussianNB().fit(np.log(IRIS_X), IRIS_Y)
    np.testing.assert_allclose(
        pipeline.predict_proba(IRIS_X), pooled.predict_proba(np.log(IRIS_X)), atol=1e-12
    )
    assert pipeline[-1].metrics_["rows"] == 100
    assert Path("ana/model.json").read_bytes() == Path("ben/model.json").read_bytes()


def test_a_wait_is_printed_and_ends_in_the_packages_own_error(capsys):
    Sites("ana", "ben", settings="timeout: 2s")
    with pytest.raises(FederationError, match="for ben"):
        FederatedGaussianNB(key="ana.key").fit(IRIS_X, IRIS_Y)
    assert "waiting for ben" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ((IRIS_X[:, :3], IRIS_Y), r"sites\[2\] has 3 columns"),
        ((IRIS_X, IRIS_Y[:9]), "150 rows, and its labels"),
        ((IRIS_X * np.inf, IRIS_Y), r"sites\[2\], row 0, column \"x0\": \"inf\" is infinite"),
        ((IRIS_X, IRIS_Y + 1), "row 100, .* not one of the classes"),
        (IRIS_X, "not a pair"),
        ((IRIS_X[0], [0]), "rows and columns"),
    ],
)
def test_one_sites_bad_input_stops_the_simulation_with_its_reason(last, message):
    with pytest.raises(InputError, match=message):
        simulate([*thirds(IRIS_X)[:2], last], config=write("c.yaml", IRIS_SCHEMA))


def test_every_example_in_the_docs_runs_as_a_script_without_a_main_guard(start):
    wine, sites = load_wine(as_frame=True).frame, Sites("ana", "ben")
    wine.to_csv("ben.csv")
    write(
        "peers.yaml", f"{sites.peers}schema: {{label: target, classes: [0, 1, 2], features: [ash]}}"
    )
    ben = start(*sites.node("ben"))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        if examples := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            subprocess.run([sys.executable, write("example.py", "".join(examples))], check=True)
    finish(ben)
