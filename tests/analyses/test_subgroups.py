"""An analysis's own `where`, against statsmodels and pandas on the pooled rows that meet it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.commands import config_of, read_json, run
from support.threaded_nodes import BOUNDED, SCHEMA, Hospitals, hospitals, patients

from p2p_gnb import InputError, simulate
from p2p_gnb.node.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

STUDY = """study:
  - {name: all, kind: describe, features: [age]}
  - {name: table, kind: describe, features: [age], where: "ward == 'east'"}
  - {name: groups, kind: describe, by: region, features: [age], where: "ward == 'east'"}
  - {name: old, kind: regression, features: [age, dose], where: [age >= 52, stay > 0]}
  - {name: cox, kind: cox, time: stay, features: [age, dose], where: [age >= 52, stay > 0]}
  - {name: curve, kind: kaplan-meier, time: stay, times: [5], where: [age >= 52, stay > 0]}
  - {name: bayes, kind: naive-bayes, features: [age], where: "ward == 'east'"}
  - {name: nobody, kind: naive-bayes, where: age > 500}
evaluation: {holdout: 0}
"""


def test_each_analysis_is_that_of_the_pooled_rows_that_meet_its_conditions():
    tables = {name: patients(200, seed) for seed, name in enumerate("abc")}
    for seed, table in enumerate(tables.values()):
        rng = np.random.default_rng(seed + 10)
        table["ward"] = rng.choice(["east", "west", None], 200)
        table["stay"] = rng.exponential(9, 200).round(3) + 0.01
        table.loc[:19, "stay"] = -5  # which no time may be, but in rows that no model of it uses
        table.loc[20:59, "dose"] = np.nan
    schema = SCHEMA.replace("label: y", "label: {name: y, reference: well}")
    sites = Hospitals(tables, f"{schema}\n  outcomes: [stay]")
    said = sites.run(STUDY, status=3)["a"].said
    assert "nobody failed: no site has a row where age > 500" in said
    assert "a.csv: there is no row where age > 500" in said
    assert not Path("a/local-left-out.csv").exists()

    pooled = (
        pd.concat(tables, names=["site"])
        .reset_index()
        .assign(ill=lambda rows: (rows.y == "ill") * 1)
    )
    east, old = pooled[pooled.ward == "east"], pooled.query("age >= 52 and stay > 0")
    expected = smf.logit("ill ~ age + dose", old).fit(disp=0)
    np.testing.assert_allclose(pd.read_csv("a/old/table.csv").estimate, expected.params, 1e-5)
    complete = old.dropna(subset="dose")
    ending = {"status": complete.ill.values, "strata": complete.site.values, "ties": "efron"}
    expected = smf.phreg("stay ~ age + dose", complete, **ending).fit()
    np.testing.assert_allclose(pd.read_csv("a/cox/table.csv").estimate, expected.params, 1e-5)
    for name in ("table", "groups"):
        described = pd.read_csv(f"a/{name}/table.csv").query("group == 'all'")
        assert described["mean"].item() == pytest.approx(east.age.mean())
    assert read_json("a/bayes/model.json")["class_count"] == east.groupby("y").size().tolist()

    page = Path("a/public-report.html").read_text()
    assert "(where age &gt;= 52 and stay &gt; 0" in page
    assert f"in the outcome or a feature: {old.dose.isna().sum()}." in page
    checked = sites.check("a")
    for text in (page, said, checked, Path("a/old/model.json").read_text()):
        assert "where [" not in text
    assert "stay" not in Path("a/old/model.json").read_text()
    entries = read_json("a/settings.json")["settings"]["study"]
    assert "where" not in entries[0] and entries[3]["where"] == ["age >= 52", "stay > 0"]
    run("verify", "a")


def test_a_model_of_a_subgroup_predicts_without_the_columns_of_its_conditions():
    rows = patients(600, 0)
    X, y = rows.drop(columns="y"), rows.y
    schema = {"label": "y", "classes": ["ill", "well"], "features": ["age"]}
    config = {"schema": schema, "model": {"where": "region == 'north'"}}
    model = simulate([(X[i::3], y[i::3]) for i in range(3)], config=config)
    north = rows[rows.region == "north"]
    np.testing.assert_allclose(model.theta_[:, 0], north.groupby("y").age.mean())
    assert len(model.predict(X[["age"]])) == 600


def test_a_site_converts_a_column_before_the_condition_reads_it():
    sites = hospitals()
    rows = pd.concat(sites.tables.values())
    for table in sites.tables.values():
        table["months"] = table.age * 12
    sites.tables["b"]["months"] /= 12
    convert = ["--convert", "months = months * 12"]
    sites.run("model: {where: months > 600}\nevaluation: {holdout: 0}", b=convert)
    assert sum(read_json("a/model.json")["class_count"]) == (rows.age > 50).sum()


def test_a_subgroup_can_have_noise():
    sites = hospitals()
    sites.schema = BOUNDED
    sites.run("model: {where: flag == 1}\nevaluation: {holdout: 0}\nprivacy: {epsilon: 10}")
    rows = sum(table.flag.sum() for table in sites.tables.values())
    assert sum(read_json("a/model.json")["class_count"]) == pytest.approx(rows, abs=40)


def test_a_bad_condition_is_an_error_at_its_line():
    with pytest.raises(InputError, match=r"line 2.*the formula"):
        Plan.read(config_of("model:\n  where: age = 5"), config_of(SCHEMA).schema())
