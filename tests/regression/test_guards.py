"""The guards hold on a regression's own rows, the complete ones, and on a numeric outcome."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hospitals import hospitals
from support import ALL_TRAIN, read_json
from visits import table_in

ODDS = "model: {kind: regression}\n" + ALL_TRAIN
FIVE = "privacy: {min_count: 5}\n"
DOSE = """schema:
  label: dose
  features: [age, {name: region, categories: [north, south]}]"""


def two_regions(**more):
    sites = hospitals(**more)
    sites.schema = sites.schema.replace("island, ", "")
    return sites


@pytest.mark.parametrize("reference", ["", ", reference: west"])
def test_a_category_that_is_thin_only_among_complete_rows(sums, reference):
    sites = hospitals()
    sites.schema = sites.schema.replace("island, north, south]", f"north, south, west]{reference}")
    sites.tables["c"].loc[:29, "region"] = "west"
    sites.tables["c"].loc[2:29, "age"] = np.nan
    sites.tables["c"].loc[:1, "y"] = ["ill", "well"]
    assert "one or two people" in sites.run(ODDS)["a"].said
    assert "region=west" in table_in("a").index or reference

    sums.clear()
    assert '"west" with "north"' in sites.run(ODDS + FIVE)["a"].said
    rows = pd.concat(sites.tables.values()).dropna()
    x = sm.add_constant(rows[["age", "dose", "flag"]].assign(south=rows.region == "south") * 1.0)
    found = sm.Logit(1.0 * (rows.y == "well"), x).fit(disp=0)
    np.testing.assert_allclose(table_in("a").estimate, found.params)
    assert read_json("a/model.json")["terms"][-1] == "region=south"
    assert sites.check("a") and {s.name for s in sums} >= {"products", "information"}


def test_a_term_that_the_guard_emptied_is_left_blank():
    sites = two_regions()
    for table in sites.tables.values():
        table["flag"] = 0
    sites.tables["b"].loc[:1, ["flag", "y"]] = [[1, "ill"], [1, "well"]]
    assert 'nothing to estimate for "flag"' in sites.run(ODDS + FIVE)["a"].said
    assert table_in("a").isna().all(axis=1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("other", ["naive-bayes", "describe", "regression, features: [dose]"])
def test_two_analyses_that_differ_by_a_few_incomplete_rows(other):
    sites, study = two_regions(), f"study: [{{name: odds, kind: regression}}, {{kind: {other}}}]\n"
    sites.tables["b"].loc[3:4, "age"] = np.nan
    said = sites.run(study + ALL_TRAIN + FIVE, status=4)["a"].said
    assert "the difference between the totals" in said and "not missing(age)" in said

    sites = two_regions()
    sites.tables["b"].loc[3:4, "age"] = np.nan
    sites.schema += "\n  where: [not missing(age)]"
    sites.run(study + ALL_TRAIN + FIVE)


def test_the_ledger_sees_incomplete_rows_and_an_edited_outcome():
    sites = two_regions()
    sites.tables["b"].loc[3, "age"] = np.nan
    sites.run(ALL_TRAIN)
    assert "as few as 1" in sites.run(ODDS, status=4)["b"].said

    sites = two_regions()
    sites.schema = DOSE
    sites.run(ODDS)
    sites.tables["b"].loc[3, "dose"] += 1
    for model in (ODDS, ODDS.replace("}", ", features: [age]}", 1)):
        assert "as few as 1" in sites.run(model, status=4)["b"].said


def test_an_outcome_by_formula_hides_no_change_from_the_ledger():
    sites = hospitals()
    sites.schema = DOSE
    sites.run(ODDS)
    sites.schema = "schema: {label: {name: twice, formula: 2 * dose}, features: [flag]}"
    sites.tables["b"] = sites.tables["b"][:-1]
    assert "as few as 1" in sites.run(ODDS, status=4)["b"].said

    sites = hospitals()
    sites.schema = "schema: {label: dose, features: [age]}"
    sites.run(ODDS)
    sites.schema = sites.schema.replace("dose", "{name: dose, formula: 2 * dose}")
    sites.tables["b"].loc[3, "age"] += 1
    assert "as few as 1" in sites.run(ODDS, status=4)["b"].said


def test_an_outcome_that_sets_a_site_apart_is_refused():
    sites = hospitals()
    sites.schema = DOSE
    for number, table in enumerate(sites.tables.values()):
        table["dose"] = 10 + number
    assert 'the values of "dose" set a site apart' in sites.run(ODDS + FIVE, status=4)["a"].said


def test_an_outcome_is_warned_of_like_a_feature():
    sites = hospitals()
    sites.schema = "schema: {features: [age], outcomes: [{name: dose, bounds: [0, 5]}]}"
    for name, table in sites.tables.items():
        table["dose"] = 7 * (table.index == 3) * (name == "b")
    said = sites.run(ODDS.replace("}", ", outcome: dose}", 1))["b"].said
    assert "one or two people" in said and 'outside the bounds: 1 of "dose"' in said


def test_rows_that_a_mend_leaves_with_a_gap_are_counted_as_left_out():
    sites = hospitals()
    for table in sites.tables.values():
        table.loc[:119, "region"] = None
    sites.tables["b"].loc[150:151, "region"] = "island"
    sites.run("study: [{kind: logistic}, {kind: regression}]\n" + ALL_TRAIN + FIVE)
    assert sum(read_json("a/regression/model.json")["class_count"]) == 238
    assert "outcome or a feature: 362." in Path("a/report.html").read_text()


def test_the_few_who_have_any_count_are_not_summed_even_in_testing():
    sites = hospitals()
    sites.schema = DOSE
    for name, table in sites.tables.items():
        table["dose"] = (table.index % 2) * (name == "a") + 7 * (table.index == 3) * (name == "b")
    settings = "model: {kind: regression, family: poisson}\nevaluation: {folds: 2}\n"
    assert 'other values of "dose" were merged with 0' in sites.run(settings + FIVE)["a"].said
    found = read_json("a/metrics.json")
    assert found["rmse"] ** 2 / (1 - found["r2"]) == pytest.approx(1 / 6 * 5 / 6)


def test_too_few_test_rows_are_withheld():
    sites = hospitals()
    sites.schema = DOSE
    sites.tables["a"][:1].to_csv("one.csv", index=False)
    said = sites.run(ODDS + FIVE, everyone=["--test", "one.csv"])["a"].said
    assert "too few test rows" in said and read_json("a/metrics.json")["rows"] == 0
    assert read_json("a/local-metrics.json")["rows"] == 1


def test_validating_sums_a_numeric_outcome_so_its_rows_are_compared_too():
    sites = hospitals()
    sites.schema = DOSE
    sites.run(ODDS)
    model = "{kind: validate, model: a/model.json}"
    sites = hospitals("xyz")
    sites.schema, sites.tables["y"].loc[3, "age"] = DOSE, np.nan
    said = sites.run(f"study: [{model}, {{kind: describe}}]\n{FIVE}", status=4)["x"].said
    assert "the difference between the totals" in said


def test_check_says_what_a_regression_releases():
    sites = hospitals()
    sites.schema = DOSE
    sites.agree("model: {kind: regression, errors: robust}")
    said = " ".join(sites.check("a").split())
    for phrase in ("left out for a gap", "product of each two terms", "each row's gradient"):
        assert phrase in said
    assert "mean and variance of their outcome and of the errors" in said
