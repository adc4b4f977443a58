"""The guards hold on a regression's own rows, the complete ones, and on a numeric outcome."""

from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from support.commands import ALL_TRAIN, read_json
from support.regression_data import table_in
from support.threaded_nodes import hospitals as any_hospitals
from system.real_studies import left_out, used

from p2p_gnb import load_model

ODDS = "model: {kind: regression}\n" + ALL_TRAIN
FIVE = "privacy: {min_count: 5}\n"
DOSE = """schema:
  label: dose
  features: [age, {name: region, categories: [north, south]}]"""


def hospitals(*names, **more):
    sites = any_hospitals(*names, **more)
    sites.schema = sites.schema.replace("label: y", "label: {name: y, reference: ill}")
    return sites


def two_regions(**more):
    sites = hospitals(**more)
    sites.schema = sites.schema.replace("island, ", "")
    return sites


def assert_pooled(sites, folder):
    """On the complete rows that the sites list as used."""
    rows = used(sites).dropna(subset=["age", "dose", "flag", "region"])
    x = sm.add_constant(rows[["age", "dose", "flag"]].assign(south=rows.region == "south") * 1.0)
    found = sm.Logit(rows.y == "well", x).fit(disp=0)
    np.testing.assert_allclose(table_in(folder).estimate.dropna(), found.params)


@pytest.mark.parametrize("reference", ["", ", reference: west"])
def test_a_category_that_is_small_only_among_complete_rows(sums, reference):
    sites = hospitals()
    sites.schema = sites.schema.replace("island, north, south]", f"north, south, west]{reference}")
    sites.tables["c"].loc[:29, "region"] = "west"
    sites.tables["c"].loc[2:29, "age"] = np.nan
    sites.tables["c"].loc[:1, "y"] = ["ill", "well"]
    sites.run(ODDS)
    assert left_out(sites)["c"] == [0, 1]
    assert_pooled(sites, "a")
    assert read_json("a/model.json")["unseen"] == ["region=west"]
    assert "Reference categories: region=north." in Path("a/report.html").read_text()
    assert sites.check("a") and {s.name for s in sums} >= {"products", "information"}


def test_a_term_that_the_guard_emptied_is_left_blank():
    sites = two_regions()
    for table in sites.tables.values():
        table["flag"] = 0
    sites.tables["b"].loc[:1, ["flag", "y"]] = [[1, "ill"], [1, "well"]]
    assert 'no estimate for "flag"' in sites.run(ODDS + FIVE)["a"].said
    assert table_in("a").isna().all(axis=1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("other", ["naive-bayes", "describe", "regression, features: [dose]"])
def test_two_analyses_that_differ_by_a_few_incomplete_rows(other):
    sites, study = two_regions(), f"study: [{{name: odds, kind: regression}}, {{kind: {other}}}]\n"
    sites.tables["b"].loc[3:4, "age"] = np.nan
    assert "that only some analyses would use" in sites.run(study + ALL_TRAIN)["a"].said
    assert left_out(sites) == {"a": [], "b": [3, 4], "c": []}
    assert_pooled(sites, "a/odds")


@pytest.mark.parametrize("order", [1, -1])
def test_the_model_that_needs_more_columns_is_refused_and_its_edit_works(order):
    sites = two_regions()
    for table in sites.tables.values():
        table["y"] = np.where(table.index < 12, "ill", "well")
        table.loc[20:29, "age"] = np.nan
    sites.tables["b"].loc[:1, "age"] = np.nan
    entries = ["{name: more, kind: regression}", "{kind: regression, features: [dose, flag]}"]
    study = f"study: [{', '.join(entries[::order])}]\n"
    said = sites.run(study, status=4)["a"].said
    assert "no result for more, but regression" in said and "`where: [not missing(age)]`" in said
    assert not any(left_out(sites).values())
    assert "`features: [dose, flag, region]`" in said
    sites.run(study.replace("more, ", "more, features: [dose, flag, region], "))
    sites.schema += "\n  where: [not missing(age)]"
    assert "b" in sites.run_with_consent(study)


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


def test_an_outcome_that_is_one_sites_loses_the_one_row_elsewhere():
    sites = hospitals()
    sites.schema = DOSE.replace("label: dose", "label: {name: dose, bounds: [0, 5]}")
    for name, table in sites.tables.items():
        table["dose"] = (table.index % 2) * (name == "a") + 7 * (table.index == 3) * (name == "b")
    assert 'outside the bounds: 1 of "dose"' in sites.run(ODDS)["b"].said
    rows = used(sites)
    assert len(rows) == 599 and rows.dose.max() == 1
    x = sm.add_constant(rows[["age"]].assign(south=(rows.region == "south") * 1.0))
    np.testing.assert_allclose(table_in("a").estimate, sm.OLS(rows.dose, x).fit().params)


def test_a_linear_model_is_not_tested_in_folds_whose_categories_are_small(sums):
    """Its rounds would give each fold's products, and so the record of someone alone there."""
    sites = hospitals()
    sites.schema = DOSE.replace("north,", "island, north,")
    for table in sites.tables.values():
        table.loc[:2, "region"] = "island"
    said = sites.run("model: {kind: regression}\nevaluation: {folds: 5}")["a"].said
    assert 'not tested, since the rows that test it have too few people for "region"' in said
    assert table_in("a").estimate.notna().all() and not any("fold" in sent.name for sent in sums)


@pytest.mark.parametrize("other", ["logistic", "regression, features: [dose, flag]"])
def test_someone_alone_in_a_category_among_the_incomplete_rows(sums, other):
    sites, study = two_regions(), f"study: [{{name: odds, kind: regression}}, {{kind: {other}}}]\n"
    for name, table in sites.tables.items():
        table.loc[:19, ["age", "flag"]] = np.nan, 0
        table.loc[0, "flag"] = int(name == "b")
    sites.run(study + ALL_TRAIN)
    assert_pooled(sites, "a/odds")
    # A logistic model can do without its products, which spares the row.
    assert left_out(sites)["b"] == ([] if other == "logistic" else [0])
    assert "products for logistic" not in {sent.name for sent in sums}


def test_another_sites_own_missing_values_do_not_hide_a_site_that_lacks_a_column():
    sites, study = two_regions(names="abcd"), "study: [{kind: naive-bayes}, {kind: regression}]\n"
    sites.tables["d"]["age"] = sites.tables["a"].loc[:29, "age"] = np.nan
    assert "just one or two sites" in sites.run(study + ALL_TRAIN + FIVE, status=4)["a"].said
    sites = two_regions(names="wxyz")
    sites.tables["z"]["age"] = np.nan
    sites.tables["w"].loc[:29, "age"] = sites.tables["x"].loc[:29, "age"] = np.nan
    sites.run(study + ALL_TRAIN + FIVE)


def test_the_one_test_row_that_has_any_count_is_not_summed():
    sites = hospitals()
    sites.schema = DOSE
    sites.tables["a"].assign(dose=0).to_csv("none.csv", index=False)
    sites.tables["b"].assign(dose=[7, *[0] * 199]).to_csv("one.csv", index=False)
    tests = {name: ["--test", "one.csv" if name == "b" else "none.csv"] for name in "abc"}
    assert "too few test rows" in sites.run(ODDS + FIVE, **tests)["a"].said
    assert read_json("a/metrics.json")["rows"] == 0


def test_validating_scores_the_rows_that_the_study_keeps():
    sites, model = hospitals(), "{name: v, kind: validate, model: a/model.json}"
    sites.schema = DOSE
    sites.run(ODDS)
    sites = hospitals("xyz")
    sites.schema = DOSE
    for table in sites.tables.values():
        table["region"] = ["south", *["north"] * 199]
    sites.run(f"study: [{model}, {{kind: regression}}]\n{ALL_TRAIN}{FIVE}")
    rows = used(sites)
    assert len(rows) == read_json("x/v/metrics.json")["rows"] == 597
    expected = load_model("a").score(rows, rows.dose)
    assert read_json("x/v/metrics.json")["r2"] == pytest.approx(expected)

    sites.schema = DOSE.replace("north,", "island, north,")
    assert 'does not know "island"' in sites.run(f"study: [{model}]", status=2)["x"].said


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
    sites.run(f"study: [{model}, {{kind: describe}}]\n{FIVE}")
    assert left_out(sites)["y"] == [3]


def test_check_says_what_a_regression_releases():
    sites = hospitals()
    sites.schema = DOSE
    sites.agree("model: {kind: regression, errors: robust}")
    said = " ".join(sites.check("a").split())
    for phrase in (
        "left out for a missing value",
        "product of each pair of terms",
        "the robust covariance of each feature's terms",
    ):
        assert phrase in said
    assert "mean and variance of their outcome and of the errors" in said
