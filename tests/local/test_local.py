"""`local`, and the commands that read what it leaves."""

import io
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from support import (
    IRIS_X,
    IRIS_Y,
    ROOT,
    each,
    finish,
    read_json,
    run,
    wait_until,
    write,
    write_rows,
)

from p2p_gnb import InputError, load_model
from p2p_gnb.local.splits import Split
from p2p_gnb.stats import draws


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("iris")
    done = run("local", "--dataset", "iris", "--config", ROOT / "peers.yaml", "--out", out)
    assert "44 of 45" in done.stdout
    return out


@pytest.fixture
def iris(finished):
    return Path(shutil.copytree(finished, "out"))


def test_the_example_federation(iris):
    assert read_json(iris, "peer-5/metrics.json")["confusion_matrix"] == [
        [19, 0, 0],
        [0, 12, 1],
        [0, 0, 13],
    ]
    for name in ("model.json", "metrics.json", "receipt.json"):
        assert len({path.read_bytes() for path in iris.glob(f"peer-?/{name}")}) == 1
    assert [read_json(path)["rows"] for path in iris.glob("*/local-metrics.json")] == [9] * 5


@pytest.mark.parametrize(
    ("name", "split"),
    [("wine", "by-class"), ("breast-cancer", "dirichlet:0.1"), ("digits", "even")],
)
def test_bundled_data_gives_the_pooled_model_under_any_split(name, split):
    run("local", "--dataset", name, "--peers", 4, "--split", split, "--seed", 3)
    bunch = getattr(datasets, f"load_{name.replace('-', '_')}")()
    x, x_test, y, y_test = train_test_split(
        bunch.data, bunch.target_names[bunch.target], test_size=0.3, random_state=42
    )
    pooled, model = GaussianNB().fit(x, y), load_model("results/peer-4/model.json")
    assert model.classes_.tolist() == pooled.classes_.tolist()
    np.testing.assert_allclose(model.var_, pooled.var_, rtol=1e-12)
    expected = confusion_matrix(y_test, pooled.predict(x_test))
    assert read_json("results/peer-1/metrics.json")["confusion_matrix"] == expected.tolist()


def test_a_holdout_is_tested_on_and_not_trained_on():
    run("local", "--data", write_rows("t.csv", IRIS_X, IRIS_Y), "--label", "y", "--seed", 5)
    held = draws.seeded(5, np.arange(150)) < 0.3
    pooled = GaussianNB().fit(IRIS_X[~held], IRIS_Y[~held])
    np.testing.assert_allclose(load_model("results/peer-1/model.json").theta_, pooled.theta_)
    assert read_json("results/peer-1/metrics.json")["rows"] == held.sum()


def test_a_column_can_name_the_peers():
    frame = (
        pd.DataFrame(IRIS_X).add_prefix("x").assign(y=IRIS_Y, ward=["North", "St. Mary", "7"] * 50)
    )
    frame.to_csv("t.csv", index=False)
    done = run(
        "local", "--data", "t.csv", "--test", "t.csv", "--label", "y", "--split", "column:ward"
    )
    assert "144 of 150" in done.stdout
    assert {p.parent.name for p in Path("results").glob("*/model.json")} == {
        "North",
        "St.-Mary",
        "7",
    }


def test_splits_skew_as_they_say():
    labels = np.arange(600) % 3

    def spread(split, peers):
        owners = Split.parse(split).owners(labels, 3, peers, seed=0)
        return np.bincount(owners * 3 + labels, minlength=3 * peers).reshape(peers, 3)

    assert spread("even", 4).sum(axis=1).tolist() == [150] * 4
    assert (spread("by-class", 5) > 0).sum(axis=1).tolist() == [1] * 5
    assert (spread("by-class", 2) > 0).sum(axis=0).tolist() == [1] * 3
    assert spread("dirichlet:0.01", 4).max(axis=0).min() > 150
    assert spread("dirichlet:1000", 4).max() < 60


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give one of --site, --data and --dataset"),
        ("--site t.csv --label y", "that makes 1 peer"),
        ("--site t.csv --site t.csv --test t.csv", "one --test for each"),
        ("--data t.csv", "which column is to be predicted"),
        ("--data nowhere.csv --label y", "nowhere.csv"),
        ("--data t.csv --label y --split dirichlet:-1", "needs an ALPHA"),
        ("--data t.csv --label y --peers 257", "257"),
    ],
)
def test_options_that_do_not_fit(arguments, message):
    write_rows("t.csv", IRIS_X, IRIS_Y)
    assert message in run("local", *arguments.split(), status=2).stderr


def test_an_earlier_run_is_moved_aside_whole(iris):
    first = (iris / "peer-1/receipt.json").read_bytes()
    run("local", "--data", write_rows("t.csv", IRIS_X, IRIS_Y), "--label", "y", "--out", iris)
    (earlier,) = (iris / "peer-1/previous").iterdir()
    assert (earlier / "receipt.json").read_bytes() == first and (earlier / "node.log").exists()
    run("verify", earlier, "--config", *iris.glob("previous/*/peers.yaml"))
    run("verify", iris / "peer-1", "--config", iris / "peers.yaml")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(start, number):
    stuck = "import time; from p2p_gnb import cli; from p2p_gnb.site import data\n"
    stuck += "data.read = lambda *a: time.sleep(300); cli.main()"
    sites = each("--site", [write_rows("t.csv", IRIS_X, IRIS_Y)] * 3)
    launcher = start(
        "local", *sites, "--label", "y", command=[sys.executable, "-c", stuck], process_group=0
    )
    wait_until(lambda: len([*Path().glob("results/*/node.log")]) == 3)
    (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)
    finish(launcher, -number if number == signal.SIGKILL else 130)  # waits on the children's pipes


def test_peers_can_be_spawned_where_there_is_no_fork():
    code = "from p2p_gnb import cli; from p2p_gnb.local import processes\n"
    code += "processes.START_METHOD = 'spawn'; cli.main()"
    table = write_rows("t.csv", IRIS_X, IRIS_Y)
    arguments = [
        "local",
        *each("--site", [table] * 2),
        *each("--test", [table] * 2),
        "--label",
        "y",
    ]
    assert b"288 of 300" in subprocess.check_output([sys.executable, "-c", code, *arguments])


def test_verify_passes_and_says_what_it_did_not_check(iris):
    assert "identities are unchecked" in run("verify", iris / "peer-2").stdout
    assert "unchecked" not in run("verify", iris / "peer-2", "--config", iris / "peers.yaml").stdout


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("model.json", "[31.0", "[32.0", "model.json is not the file that was signed"),
        (
            "metrics.json",
            '"rows": 45',
            '"rows": 46',
            "metrics.json is not the file that was signed",
        ),
        ("receipt.json", "peer-3", "mallory", "does not fit this receipt"),
        ("receipt.json", '"run": "', '"run": "00', "does not fit this receipt"),
        ("receipt.json", '"members"', '"embers"', "damaged"),
        ("receipt.json", '"peer-5": "', '"peer-4": "', "does not fit this receipt"),
    ],
)
def test_verify_fails_on_any_change(iris, name, old, new, message):
    path = iris / "peer-1" / name
    write(path, path.read_text().replace(old, new))
    assert message in run("verify", iris / "peer-1", status=1).stderr


def test_verify_fails_on_a_missing_signature_or_another_federation(iris):
    run("local", "--data", write_rows("t.csv", IRIS_X, IRIS_Y), "--label", "y")
    assert (
        "does not list"
        in run("verify", "results/peer-1", "--config", iris / "peers.yaml", status=1).stderr
    )
    path = iris / "peer-1/receipt.json"
    write(path, "".join(line for line in path.read_text().splitlines() if '"peer-2": ' not in line))
    assert "peer-2 did not sign" in run("verify", iris / "peer-1", status=1).stderr


def test_logs_are_merged_in_order_of_time(iris):
    lines = run("logs", iris).stdout.splitlines()
    assert [line[:24] for line in lines] == sorted(line[:24] for line in lines)
    assert sum(" joined: " in line for line in lines) == 5
    alone = run("logs", iris / "peer-1", iris / "peer-2", "--peer", "peer-2").stdout
    assert alone == (iris / "peer-2/node.log").read_text()


def test_logs_can_be_followed(iris, start):
    log = iris / "peer-1/node.log"
    follower = start("logs", log.parent, "--follow")
    for line in log.read_text().splitlines(keepends=True):
        assert follower.stdout.readline() == line
    with log.open("a") as file:
        file.write(late := "2030-01-01T00:00:00.000Z INFO    [peer-1] done: again\n")
    assert follower.stdout.readline() == late


def test_predict_matches_the_loaded_model(iris):
    bunch = datasets.load_iris(as_frame=True)
    bunch.data.assign(species=bunch.target_names[bunch.target]).iloc[:, ::-1].to_csv(
        "t.csv", index=False
    )
    done, model = (
        run("predict", iris / "peer-1/model.json", "t.csv"),
        load_model(iris / "peer-1/model.json"),
    )
    found = pd.read_csv(io.StringIO(done.stdout))
    assert [*found] == ["prediction", "p_setosa", "p_versicolor", "p_virginica"]
    assert found.prediction.tolist() == model.predict(bunch.data).tolist()
    np.testing.assert_allclose(found.iloc[:, 1:], model.predict_proba(IRIS_X), rtol=1e-9)
    assert "of 150 test rows right" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 99', "upgrade"),
        ('"theta": [', '"theta": [[1],', "theta"),
        ('"var": [\n    [', '"var": [\n    [-', "var holds a number out of range"),
        ('"class_prior"', '"prior"', "class_prior is missing"),
        ("{", "", "line 2: not JSON"),
    ],
)
def test_a_damaged_model_is_refused(iris, old, new, message):
    text = (iris / "peer-1/model.json").read_text()
    with pytest.raises(InputError, match=message):
        load_model(write("m.json", text.replace(old, new, 1)))
