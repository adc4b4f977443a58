"""A regression is a predictor like any other: tested, validated, loaded and exported."""

import io
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn import metrics
from sklearn.base import is_regressor
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from support.commands import IRIS_X, IRIS_Y, KILLED, ROOT, Sites, finish, read_json, run, write
from support.regression_data import (
    OUTCOMES,
    TERMS,
    complete,
    config,
    dealt,
    fit,
    pooled,
    predicted,
    table_in,
    visits,
)
from support.threaded_nodes import Hospitals
from system.killing import DYING

from p2p_gnb import FederatedClassifier, FederatedRegressor, InputError, load_model, simulate
from p2p_gnb.stats import draws

pytestmark = pytest.mark.filterwarnings("ignore:with two")

ROWS = visits(missing=0.02)
NUDGED = """
import numpy as np
solve, eigh = np.linalg.solve, np.linalg.eigh
np.linalg.solve = lambda *given: np.nextafter(solve(*given), np.inf)
np.linalg.eigh = lambda given: [np.nextafter(each, np.inf) for each in eigh(given)]
"""


def errors_of(true, found):
    scores = metrics.root_mean_squared_error, metrics.mean_absolute_error, metrics.r2_score
    return pytest.approx([len(true), *(score(true, found) for score in scores)], rel=1e-9)


def figures(found):
    return [found[key] for key in ("rows", "rmse", "mae", "r2")]


@pytest.mark.parametrize("family", OUTCOMES)
@pytest.mark.parametrize("by_site", [False, True])
def test_cross_validation_is_that_of_the_pooled_complete_rows(family, by_site):
    sites = [
        site.assign(fold=i if by_site else (draws.seeded(0, np.arange(len(site))) * 3).astype(int))
        for i, site in enumerate(dealt(ROWS))
    ]
    evaluation = {"evaluation": {"by_site": True} if by_site else {"folds": 3}}
    model, _ = fit(sites, config(family) | evaluation | {"privacy": {"site_totals": "shared"}})
    rows = complete(pd.concat(sites), family).assign(found=0.0)
    for fold, tested in rows.groupby("fold"):
        others = pooled(rows[rows.fold != fold], family)
        rows.loc[tested.index, "found"] = predicted(others, tested, family)
    true, found = rows[OUTCOMES[family]], model.metrics_
    if family == "binomial":
        assert found["log_loss"] == pytest.approx(metrics.log_loss(true, rows.found), rel=1e-6)
        return
    assert figures(found) == errors_of(true, rows.found)
    first, own = rows[rows.fold == 0], rows[rows.index.isin(sites[0].index)]
    part = found["sites"]["peer-1"] if by_site else found["folds"][0]
    assert figures(part) == errors_of(first[true.name], first.found)
    assert figures(model.local_metrics_) == errors_of(own[true.name], own.found)
    assert f"{found['rmse']:#.4g}" in Path("out/peer-1/public-report.html").read_text()


def test_a_small_site_is_told_that_joining_paid():
    frame = visits(1200)
    small, tested = frame[:9], frame[1000:]
    sites, tests = [small, frame[9:1000]], [tested, tested[:0]]
    simulate(
        [(site, site.weight) for site in sites],
        config=config("gaussian") | {"evaluation": {"alone": True, "holdout": 0}},
        eval_sets=[(site, site.weight) for site in tests],
        out="out",
    )
    together, alone = (
        (predicted(pooled(rows, "gaussian"), tested, "gaussian") - tested.weight).abs()
        for rows in (frame[:1000], small)
    )
    low, high = stats.norm.interval(0.95, (together - alone).mean(), (together - alone).sem())
    page = Path("out/peer-1/report.html").read_text()
    assert f"<td>{alone.mean():#.4g}</td>" in page and f"{low:+.3f} to {high:+.3f}" in page
    assert "has a better squared error and absolute error" in page
    assert "fitted on 1,000 complete rows" in page


@pytest.mark.parametrize("family", OUTCOMES)
def test_it_is_loaded_by_python_and_predict_and_validated(family):
    fitted, _ = fit(dealt(ROWS), config(family))
    model, outcome, new = load_model("out/peer-2"), OUTCOMES[family], visits(90, 1, missing=0.04)
    rows, found = complete(ROWS, family), pooled(complete(ROWS, family), family)
    assert type(model) is type(fitted) and is_regressor(model) == (family != "binomial")
    assert [*model.get_feature_names_out()] == TERMS[1:]
    np.testing.assert_allclose(np.append(model.intercept_, model.coef_), found.params)

    filled = new.fillna({"ward": "v", **rows[["age", "dose", "years"]].mean()})
    expected, whole = predicted(found, filled, family), complete(new, family)
    done = run("predict", "out/peer-1", write("new.csv", new.to_csv(index=False)))
    np.testing.assert_allclose(pd.read_csv(io.StringIO(done.stdout)).iloc[:, -1], expected)
    assert "fitted on complete rows" in done.stderr and f"{len(whole)} test rows" in done.stderr
    with pytest.warns(UserWarning, match="filled in the mean of a numeric column or formula"):
        copy = pickle.loads(pickle.dumps(model))
        again = copy.predict_proba(new)[:, 1] if family == "binomial" else copy.predict(new)
    np.testing.assert_allclose(again, expected)

    validating = write("v.yaml", "model: {kind: validate, model: out/peer-1/model.json}")
    run("local", "--data", "new.csv", "--config", validating)
    validated, true = read_json("results/peer-1/metrics.json"), whole[outcome]
    score = model.score(new, new[outcome])
    if family == "binomial":
        assert (
            score
            == validated["accuracy"]
            == ((expected[whole.index] > 0.5) == (true == "yes")).mean()
        )
    else:
        assert figures(validated) == errors_of(true, expected[whole.index])
        assert score == pytest.approx(validated["r2"])


def test_a_table_to_predict_needs_no_outcome_and_a_damaged_model_is_refused():
    model, _ = fit(dealt(visits(), 2), config("poisson"))
    frame = visits(9)[["years", "dose", "ward", "age"]]
    done = run("predict", "out/peer-1", write("t.csv", frame.to_csv(index=False)))
    assert done.stdout.split()[0] == "prediction" and "RMSE" not in done.stderr
    np.testing.assert_allclose(np.array(done.stdout.split()[1:], float), model.predict(frame))
    stored = read_json("out/peer-1/model.json")
    changes = {"family": "binomial", "exposure": "ward", "terms": TERMS[:0:-1], "fit": {"aic": "x"}}
    for key, value in [*changes.items(), ("coefficients", [1.0]), ("class_count", [0])]:
        with pytest.raises(InputError, match="is damaged"):
            load_model(write("m.json", json.dumps(stored | {key: value})))


def test_a_drafted_label_is_a_number_if_the_model_takes_one():
    x, y = load_diabetes(return_X_y=True)
    model = simulate(
        [(x[i::2], y[i::2]) for i in range(2)], config={"model": {"kind": "regression"}}
    )
    expected, plain = LinearRegression().fit(x, y), model.to_sklearn()
    np.testing.assert_allclose(model.coef_, expected.coef_)
    assert type(plain) is LinearRegression and plain.score(x, y) == pytest.approx(model.score(x, y))

    table = write("t.csv", visits()[["age", "ward", "weight", "ill"]].to_csv(index=False))
    for label, has_classes in (("weight", False), ("ill", True)):
        draft = run("init", table, "--label", label, "--analysis", "regression").stdout
        assert f"label: {label}" in draft and ("classes:" in draft) == has_classes
    printed = run("local", "--data", table, "--label", "weight", "--analysis", "regression").stdout
    assert "RMSE" not in printed and "Linear regression" in printed and "ill=yes" in printed


def test_a_regressor_joins_nodes_and_a_classifier_says_that_it_cannot(start):
    sites = Sites("ana", "ben", settings="model: {kind: regression}\nevaluation: {holdout: 0}")
    text = sites.text.replace("label: y, classes: [0, 1, 2]", "label: x3").replace(", x3]", "]")
    own = sites.rows("ana")
    with pytest.raises(InputError, match="use FederatedClassifier"):
        FederatedRegressor(
            write("c.yaml", sites.text.replace("regression", "logistic")), "ana.key"
        ).fit(IRIS_X, IRIS_Y)
    with pytest.raises(InputError, match="use FederatedRegressor"):
        FederatedClassifier(write("peers.yaml", text), "ana.key").fit(IRIS_X, IRIS_Y)
    other = start(*sites.node("ben"))
    model = FederatedRegressor(key="ana.key").fit(IRIS_X[own, :3], IRIS_X[own, 3])
    finish(other)
    np.testing.assert_allclose(
        model.coef_, LinearRegression().fit(IRIS_X[:, :3], IRIS_X[:, 3]).coef_
    )


def test_the_manuals_study_resumes_after_a_kill_on_a_cpu_that_rounds_differently(start):
    rng, frame = np.random.default_rng(0), visits(600).rename(columns={"weight": "stay"})
    frame = frame.assign(cp=rng.integers(1, 5, 600), disease=rng.choice(["absent", "present"], 600))
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/regression.md").read_text(), re.DOTALL)[1]
    sites = Hospitals(zip("abc", dealt(frame), strict=True), text)
    sites.agree("evaluation: {holdout: 0}")
    others = [start("node", *sites.options(name)) for name in "bc"]
    first = "node", *sites.options("a")
    assert "round 2" in finish(start(*first, command=[sys.executable, "-c", DYING, "59"]), KILLED)
    again = start(*first, command=[sys.executable, "-c", NUDGED + DYING, "9999"])
    assert not any("starts again" in finish(node) for node in (again, *others))
    assert "falls/table.csv" in run("verify", "a", "--config", "peers.yaml").stdout
    x = sm.add_constant(pd.get_dummies(frame[["age", "cp"]], columns=["cp"], dtype=float))
    found = sm.OLS(frame.stay, x.drop(columns="cp_4")).fit(cov_type="HC0")
    np.testing.assert_allclose(table_in("b/stay").std_error, found.bse)


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("case", [*OUTCOMES, "logistic", "three classes"])
def test_a_linear_model_is_exported_with_its_categories(case, as_array):
    frame = visits().assign(stage=np.resize([10, 2, 2, 1], 240))
    X, y = frame[["age", "ward", "stage", "years"]], frame[OUTCOMES.get(case, "ill")]
    y = y.mask(frame.dose > 8, "other") if case == "three classes" else y
    X = X.to_numpy() if as_array else X
    names = [f"x{i}" for i in range(4)] if as_array else [*X]
    ward = {"name": names[1], "categories": {"u or v": [*"uv"], "w": None}}
    features = [names[0], ward, {"name": names[2], "categories": [1, 2, 10]}, names[3]]
    schema = {"label": "y", "features": features} | (
        {} if y.dtype == float else {"classes": [*{*y}]}
    )
    kind = {"kind": "regression", "family": case} if case in OUTCOMES else {"kind": "logistic"}
    model = simulate(
        [(X[i::2], y[i::2]) for i in range(2)], config={"schema": schema, "model": kind}
    )
    plain, given = (
        pickle.loads(pickle.dumps(model.to_sklearn())),
        X if as_array else X.iloc[:, ::-1],
    )
    assert b"p2p_gnb" not in pickle.dumps(plain)
    assert len(model.get_feature_names_out()) == model.coef_.shape[-1]
    if not is_regressor(model):
        np.testing.assert_allclose(plain.predict_proba(given), model.predict_proba(X))
    assert plain.predict(given).tolist() == pytest.approx(model.predict(X).tolist())


def test_an_export_takes_fractions_as_categories():
    frame = visits().assign(dose=np.resize([0.5, 1, 1.5], 240))
    X, dose = frame[["age", "dose"]], {"name": "dose", "categories": [0.5, 1, 1.5]}
    schema = {"label": "y", "features": ["age", dose]}
    sites = [(X[i::2], frame.weight[i::2]) for i in range(2)]
    model = simulate(sites, config={"schema": schema, "model": {"kind": "regression"}})
    np.testing.assert_allclose(model.to_sklearn().predict(X), model.predict(X))


def test_a_categorical_of_numbers_is_not_taken_for_a_number():
    X = visits()[["age"]].assign(arm=pd.Categorical(np.arange(240) % 3))
    model = simulate([(X, visits().weight)] * 2, config={"model": {"kind": "regression"}})
    assert [*model.get_feature_names_out()] == ["age", "arm=1", "arm=2"]


def test_a_site_is_told_which_columns_cost_it_rows():
    frame = visits()
    frame.loc[:9, "dose"], frame.loc[8:11, "ward"] = np.nan, None
    said = fit([frame, visits(seed=1)], config("gaussian"))[0].said
    assert '12 rows with a missing value in "dose" (10) or "ward" (4)' in said
    frame.loc[20, "weight"] = np.nan
    said = fit([frame, visits(seed=1)], config("gaussian"))[0].said
    assert '13 rows without "weight" or with a missing value in "dose" (10) or "ward" (4)' in said
