"""Splines, interactions and weights in a logistic model, against scikit-learn on pooled rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from support.commands import read_json
from support.threaded_nodes import BOUNDED, SCHEMA, hospitals, patients

from p2p_gnb import InputError, PrivacyError, load_model, simulate
from p2p_gnb.config.loader import Config
from p2p_gnb.node.plan import agreed

pytestmark = pytest.mark.filterwarnings("ignore:The inner solver")

KEYS = {"splines": {"age": [40, 50, 58, 70]}, "interactions": [["dose", "region"]], "weights": "w"}
DERIVED = ["age'", "age''", "dose:region=south"]


def rows(n=300, classes=2):
    table = patients(n, 1).drop(columns="flag")
    rng = np.random.default_rng(2)
    table["w"] = rng.uniform(1, 9, n) * np.where(table.y == "ill", 2, 1)
    if classes > 2:
        table["y"] = table.y.mask(table.dose > 12, "worse")
    for column in ("age", "dose", "region", "w"):
        table[column] = table[column].mask(rng.random(n) < 0.06)
    return table


def fitted(table, config=(), **keys):
    features = ["age", "dose", {"name": "region", "categories": ["north", "south"]}]
    schema = {"label": "y", "classes": sorted(set(table.y)), "features": features}
    config = {"schema": schema, "model": {"kind": "logistic", **keys}, **dict(config)}
    sites = [(table[i::3].drop(columns="y"), table.y[i::3]) for i in range(3)]
    return simulate(sites, config=config, out="out")


def inputs(table, own, final):
    """Standardise the features by the rows `own`, and the derived columns by the rows `final`."""
    *starts, penultimate, last = KEYS["splines"]["age"]

    def cube(knot):
        return np.maximum(table.age - knot, 0) ** 3

    parts = [
        cube(k) - (cube(penultimate) * (last - k) - cube(last) * (penultimate - k)) / 12
        for k in starts
    ]
    derived = np.column_stack([*parts, table.dose * table.region.map({"north": 0, "south": 1})])
    numbers = table[["age", "dose"]].to_numpy()
    columns = [
        StandardScaler().fit(numbers[own]).transform(numbers),
        pd.get_dummies(table.region),
        StandardScaler().fit(derived[final]).transform(derived),
    ]
    return np.nan_to_num(np.hstack(columns))


def reference(table, own, final, C=1.0):
    """Return every row's probabilities, from scikit-learn's fit to the rows `own`."""
    z = inputs(table, own, final)
    pooled = LogisticRegression(C=C, solver="newton-cg", tol=1e-12, max_iter=1000)
    return pooled.fit(z[own], table.y[own], sample_weight=table.w[own]).predict_proba(z)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_model_and_each_fold_are_those_of_scikit_learn(classes, sums):
    table = rows(classes=classes)
    by_site = {"evaluation": {"by_site": True}, "privacy": {"site_totals": "shared"}}
    model = fitted(table, by_site, C=0.01, **KEYS)
    used = table.w.notna().to_numpy()
    expected = reference(table, used, used, C=0.01)
    for each in (model, load_model(next(Path("out").glob("*/model.json")))):
        found = each.predict_proba(table[["age", "dose", "region"]])
        np.testing.assert_allclose(found, expected, atol=1e-6)
        assert list(each.get_feature_names_out()[-3:]) == DERIVED and each.coef_.shape[1] == 7

    for i in range(3):
        in_fold = table.index % 3 == i
        expected[in_fold] = reference(table, used & ~in_fold, used, C=0.01)[in_fold]
    assert model.metrics_["log_loss"] == pytest.approx(log_loss(table.y[used], expected[used]))
    names = [each.name for each in sums]
    assert names.count("statistics of derived terms") == names.count("weights") == 3  # one a site

    folder = next(Path("out").glob("*/model.json")).parent
    assert pd.read_csv(folder / "table.csv").term.iloc[-1].endswith(DERIVED[-1])
    assert "are computed, without weights" in (folder / "report.html").read_text()
    with pytest.raises(InputError, match="would not work out this model's splines"):
        model.to_sklearn()


def test_averaging_models_measures_its_distance_on_the_same_weighted_terms():
    table = rows()
    model = fitted(table, averaging="models", C=0.01, **KEYS)
    used = table.w.notna().to_numpy()
    expected = reference(table, used, used, C=0.01)
    np.testing.assert_allclose(model.predict_proba(table), expected, atol=0.03)


def test_one_person_with_most_of_the_weight_is_refused():
    table = rows()
    table.loc[0, "w"] = 1e5
    with pytest.raises(PrivacyError, match="one person makes up most"):
        fitted(table, weights="w")


@pytest.mark.parametrize("key", ["splines: {age: 3}", "interactions: [[age, flag]]", "weights: w"])
def test_none_goes_with_epsilon(key):
    sites = hospitals(rows=5)
    sites.schema = BOUNDED
    sites.agree(f"model: {{kind: logistic, {key}}}\nprivacy: {{epsilon: 1}}")
    with pytest.raises(InputError, match=f"with epsilon cannot have `{key.partition(':')[0]}`"):
        agreed(Config.load(Path("peers.yaml")))


def test_the_guard_sees_a_lone_pair_a_lone_missing_value_and_a_lone_weight():
    sites = hospitals(rows=100)
    for table in sites.tables.values():
        table["w"] = 1
        table.loc[table.region == "south", "flag"] = 0
    sites.tables["a"].loc[0, ["region", "flag"]] = "south", 1
    sites.tables["b"].loc[0, "dose"] = None
    sites.tables["c"].loc[0, "w"] = 2
    keys = "interactions: [[region, flag], [age, dose]], weights: w, splines: {age: 3}"
    sites.run(f"model: {{kind: logistic, {keys}}}\nevaluation: {{holdout: 0}}")
    assert sum(read_json("a/model.json")["class_count"]) == 297


def test_too_many_derived_terms_are_refused():
    features = [{"name": name, "categories": list(range(30))} for name in "ab"]
    schema = {"label": "y", "classes": [0, 1], "features": features}
    model = {"kind": "logistic", "interactions": [["a", "b"]]}
    with pytest.raises(InputError, match="841 terms, and the limit is 700"):
        simulate([], config={"schema": schema, "model": model})


def test_an_interaction_cannot_show_the_one_of_a_category_that_a_regression_lacks():
    sites = hospitals(rows=100)
    sites.schema = SCHEMA.replace("label: y", "label: {name: y, reference: well}")
    for table in sites.tables.values():
        table.loc[:9, ["dose", "region"]] = None, "north"
    sites.tables["a"].loc[0, "region"] = "south"
    logistic = "{kind: logistic, features: [age, region], interactions: [[age, region]]}"
    sites.run(f"study: [{logistic}, {{kind: regression}}]\nevaluation: {{holdout: 0}}")
    assert sum(read_json("a/logistic/model.json")["class_count"]) < 300
