"""What releases have promised. Add to these; never change or remove an entry or a sample."""

import inspect
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from support.commands import ROOT, read_json, run, write

import p2p_gnb
from p2p_gnb import load_model
from p2p_gnb.analyses import kinds
from p2p_gnb.api.custom import Ring
from p2p_gnb.cli import group
from p2p_gnb.config.keys import Identity, parse_key
from p2p_gnb.config.loader import Config
from p2p_gnb.node.plan import agreed
from p2p_gnb.output.receipt import verify
from p2p_gnb.privacy.ledger import Ledger
from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import records, vectors
from p2p_gnb.ring.transport import proxy
from p2p_gnb.util.sodium import derive, seal

SAMPLE = ROOT / "tests/samples/1"
ZERO_KEY = "p2pgnb1-secret-" + "a" * 51 + "e4nd6"  # the seed is 32 zero bytes

READING = "--columns --sheet --delimiter --decimal --encoding --convert"
NODE = f"--key --data --test --config --out --state --bind --timeout --allow-difference {READING}"
CLIENT = "--key --config --state"
COMMANDS = {
    "local": f"--site --data --ignore --dataset --test --label --peers --split --config --out "
    "--alone "
    f"--seed --analysis --id --event --time {READING}",
    "keygen": "name --address --analyst",
    "init": f"table --label --analysis --ignore --id --event --time {READING}",
    "check": f"{NODE} --query --dask --network --allow --proxy --min-count",
    "node": f"{NODE} --query --dask --allow --proxy --min-count",
    "serve": f"{NODE} --query --dask --allow --proxy --min-count --trust",
    "propose": f"path {CLIENT} --out --no-wait --again",
    "studies": CLIENT,
    "review": f"study_id {CLIENT} --text --full",
    "approve": f"study_id {CLIENT} --allow",
    "decline": f"study_id {CLIENT} --reason",
    "predict": f"model_path table --out --keep --threshold {READING}",
    "export": "model_path --to --table --keep",
    "logs": "places --peer --follow",
    "verify": "folder --config",
}
SIGNATURES = {
    "FederatedGaussianNB": "config='peers.yaml', key=None, *, "
    "out=None, state=None, allow_difference=False, min_count=3",
    "FederatedClassifier": "config='peers.yaml', key=None, *, "
    "out=None, state=None, allow_difference=False, min_count=3",
    "FederatedRegressor": "config='peers.yaml', key=None, *, "
    "out=None, state=None, allow_difference=False, min_count=3",
    "load_model": "path",
    "join": "config='peers.yaml', key=None, *, out=None, state=None",
    "propose": "study, config='peers.yaml', key=None, *, out='results', state=None, again=False",
    "rehearse": "train, sites, *, out=None",
    "simulate": "sites, *, config=None, eval_sets=None, out=None",
}
METHODS = {
    "fit": "self, X, y, eval_set=None",
    "predict": "self, X",
    "score": "self, X, y, sample_weight=None",
    "predict_proba": "self, X",
    "predict_log_proba": "self, X",
    "to_sklearn": "self",
    "get_feature_names_out": "self, input_features=None",
}
RING = {"sum": "self, values", "average": "self, values, weight=1"}
KINDS = "naive-bayes logistic trees regression cox kaplan-meier describe validate"
EXTRAS = "dp sql readstat trees dask"
ERRORS = {"P2PError": 1, "InputError": 2, "FederationError": 3, "PrivacyError": 4}


def spelt(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def test_commands_and_flags():
    commands = {
        name: group.commands.get_command(None, name) for name in group.commands.list_commands(None)
    }
    found = {
        name: {o for param in command.params for o in param.opts}
        for name, command in commands.items()
    }
    assert found == {name: {*flags.split()} for name, flags in COMMANDS.items()}


def test_public_names():
    assert {*p2p_gnb.__all__} == {*SIGNATURES, *ERRORS}
    assert {name: spelt(getattr(p2p_gnb, name)) for name in SIGNATURES} == SIGNATURES
    assert {name: spelt(getattr(p2p_gnb.FederatedGaussianNB, name)) for name in METHODS} == METHODS
    assert {name: getattr(p2p_gnb, name).status for name in ERRORS} == ERRORS


def test_the_ring_the_regressor_kinds_extras_and_the_proxys_variable():
    assert {name: spelt(getattr(Ring, name)) for name in RING} == RING
    for name in ("fit", "predict", "score", "to_sklearn", "get_feature_names_out"):
        assert spelt(getattr(p2p_gnb.FederatedRegressor, name)) == METHODS[name]
    assert ({*kinds.KINDS}, kinds.CUSTOM) == ({*KINDS.split()}, "custom")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {*project["optional-dependencies"]} >= {*EXTRAS.split()}
    assert proxy.VARIABLE == "P2P_GNB_PROXY"


def test_keys_and_peers_yaml():
    identity = Identity.load(write("ana.key", ZERO_KEY))
    assert identity.public_key == parse_key((SAMPLE / "ana.pub").read_text().strip())
    federation = agreed(Config.load(SAMPLE / "peers.yaml"))[0]
    assert federation.peer_with(identity.public_key).name == "ana"
    assert derive("test", *federation.section_digests().values()).hex()[:16] == "db00a9e6b9672494"


def test_a_naive_bayes_model_and_its_pickled_form():
    model = load_model(SAMPLE / "model.json")
    unpickled = type(model).__new__(type(model))
    unpickled.__setstate__(vars(model) | {"_model": (SAMPLE / "model.json").read_bytes()})
    assert type(model).__module__ == "p2p_gnb.estimator"
    for each in (model, unpickled):
        assert each.predict_proba([[4, None]])[0, 0] == pytest.approx(0.9975273767)
        assert each.predict_proba([[-1, "u"]])[0, 0] == pytest.approx(9 / 13)
    fitted = "classes class_count class_prior theta var epsilon category_count feature_log_prob"
    assert {f"{name}_" for name in fitted.split()} <= {*vars(model)}


def test_a_logistic_model():
    inputs = np.column_stack([(np.array([1, 3, 7, 9]) - 5) / 10**0.5, [1, 1, 0, 0], [0, 0, 1, 0]])
    expected = LogisticRegression(tol=1e-12).fit(inputs, [0, 0, 1, 1]).predict_proba(inputs[:1])
    model = load_model(SAMPLE / "logistic.json")
    np.testing.assert_allclose(model.predict_proba([[1, "u"]]), expected, atol=1e-6)
    assert model.coef_.shape == (1, 3) and model.intercept_.shape == (1,)


def test_trees():
    """One tree, of six rows: 0 for a low x; for a high or missing x, 10 for u and 20 for v."""
    model, rows = (
        load_model(SAMPLE.with_name("2") / "trees.json"),
        [[2, "v"], [9, "u"], [None, "v"]],
    )
    np.testing.assert_allclose(model.predict(rows), [0, 10, 20], atol=1e-5)
    assert model.feature_importances_ == pytest.approx([0.75, 0.25])


def test_trees_from_proposed_splits():
    """Two trees, each of one split at 5."""
    model = load_model(SAMPLE.with_name("3") / "trees.json")
    scores = [-0.891947 - 0.739629, 0.865075 + 0.733235]
    first, second = model.predict_proba([[1], [9]]).T
    assert np.log(second / first) == pytest.approx(scores)


def test_a_regression():
    """Six rows: a count of 6 in 4 years for u, and of 9 in 2 for v."""
    model = load_model(SAMPLE.with_name("2") / "regression/model.json")
    assert model.predict([["u", 2], ["v", 2]]) == pytest.approx([3, 9])
    assert type(model).__module__ == "p2p_gnb.estimator" and model.coef_ == pytest.approx(np.log(3))
    assert "table.csv" in run("verify", SAMPLE.with_name("2") / "regression").stdout


def test_a_cox_model():
    """Two sites, each with deaths in the order u, v, u: a likelihood of h / (h + 2) / (h + 1)."""
    model = load_model(SAMPLE.with_name("2") / "cox.json")
    assert model.predict([["u"], ["v"]]) == pytest.approx([1, 2**0.5])


def test_a_model_with_ordered_categories_and_dates():
    """The mean is 1, plus 2 for each day, plus 10 for `mid` or 20 for `high`."""
    model = load_model(SAMPLE.with_name("3") / "model.json")
    rows = {"start": "2024-02-28", "stop": 20240301, "grade": ["low", "mid", "high"]}
    assert model.predict(pd.DataFrame(rows)) == pytest.approx([5, 15, 25])
    assert [*model.get_feature_names_out()] == ["stay", "grade=mid", "grade=high"]


def test_a_model_with_a_category_that_was_left_out():
    path = SAMPLE.with_name("3") / "left-out/model.json"
    assert read_json(path)["left_out_categories"] == ["ward=x"]
    model = load_model(path)
    with pytest.warns(UserWarning, match='does not know "ward=x"'):
        unknown, missing, known = model.predict_proba([[50, ward] for ward in ("x", None, "u")])
    assert unknown == pytest.approx(missing) and unknown != pytest.approx(known)


def test_a_receipt_with_its_metrics_and_log():
    assert (
        "signed by ana and ben" in run("verify", SAMPLE, "--config", SAMPLE / "peers.yaml").stdout
    )
    assert run("logs", SAMPLE).stdout == (SAMPLE / "node.log").read_text()


def test_a_studys_receipt():
    said = run(
        "verify", SAMPLE.with_name("2"), "--config", SAMPLE.with_name("2") / "peers.yaml"
    ).stdout
    assert "one/model.json, one/metrics.json, two/model.json and two/metrics.json" in said
    assert load_model(SAMPLE.with_name("2") / "two").classes_.tolist() == ["u", "v"]


def test_a_receipt_with_a_version_and_those_without():
    sample = SAMPLE.with_name("3") / "versioned"
    assert "so are the settings" in run("verify", sample, "--config", sample / "peers.yaml").stdout
    assert verify(sample).version == "2.0.0"
    assert verify(SAMPLE).version == verify(SAMPLE.with_name("2")).version == ""


def test_a_custom_run_and_its_journal_in_the_second_sum():
    sample = SAMPLE.with_name("2") / "custom"
    assert "totals.json" in run("verify", sample, "--config", sample / "peers.yaml").stdout
    saved = Journal(sample / "journal", float("inf")).saved
    assert (len(saved.totals), saved.vector.step, len(saved.vector.pieces)) == (1, 1, 1)
    assert len(Ledger(sample / "ledger.json").runs) == 1


def test_a_state_folder_still_knows_its_rows():
    shutil.copytree(SAMPLE, "site")
    assert Journal(Path("site/journal"), 1).saved.begin.number > 0
    check = ["check", "--key", write("ana.key", ZERO_KEY), "--config", "site/peers.yaml"]
    check += ["--state", "site", "--data", "site/ana.csv", "--test", "site/ana.csv"]
    check += ["--min-count", "2"]  # as its peers.yaml has
    assert "with 1 earlier run, allows this run" in run(*check).stdout
    write("site/ana.csv", (SAMPLE / "ana.csv").read_text().replace("7", "8"))
    assert "training rows differ by as few as 1 row" in run(*check, status=4).stdout


def test_the_bytes_of_the_protocol():
    record = records.sign(Identity(bytes(32)), "ana", 7, 1, records.Passed(b"run", 2))
    assert record.raw[32:-64].hex() == "05" + "0000000000000007" + "00000001" + "92c40372756e02"
    assert record.raw[-8:].hex() == "7070a32800f6bc0f"
    assert seal(bytes(32), b"text")[-8:].hex() == "007a4a0da12e0fdc"
    (piece,) = vectors.pack([vectors.Segment(np.array([-1, 2]), 3)])
    assert piece.words.tobytes()[:6].hex() == "ff7f00028000"
    vectors.apply_masks(piece, [b"a", b"b", b"c"], 1, b"sum")
    assert piece.words.tobytes()[:6].hex() == "f355014e1bf5"
