"""The guards hold on a regression's own rows, the complete ones, and on a numeric outcome."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hospitals import hospitals as any_hospitals
from support import ALL_TRAIN, read_json
from visits import table_in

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
    """On the complete rows as they were read, with the south against all other regions."""
    rows = pd.concat(sites.tables.values()).dropna(subset=["age", "dose", "flag", "region"])
    x = sm.add_constant(rows[["age", "dose", "flag"]].assign(south=rows.region == "south") * 1.0)
    found = sm.Logit(rows.y == "well", x).fit(disp=0)
    np.testing.assert_allclose(table_in(folder).estimate, found.params)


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
    assert_pooled(sites, "a")
    assert read_json("a/model.json")["terms"][-1] == "region=south"
    assert "region=north or west." in Path("a/report.html").read_text()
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


def test_a_thin_category_joins_a_known_one_though_gaps_are_commoner():
    sites = hospitals()
    for table in sites.tables.values():
        table.loc[:119, "region"] = None
    sites.tables["b"].loc[150:151, "region"] = "island"
    sites.run("study: [{kind: logistic}, {kind: regression}]\n" + ALL_TRAIN + FIVE)
    assert_pooled(sites, "a/regression")


def test_a_gap_that_is_filled_for_another_model_makes_no_row_complete():
    """Or else the description, less the regression, would be of the one row without an age."""
    sites = two_regions()
    sites.schema += "\n  outcomes: [{name: w, categories: [0, 1]}]"
    for table in sites.tables.values():
        table["w"] = table.index.to_series()[:100] % 2
        table.loc[[0, *range(100, 105)], "flag"] = np.nan
    sites.tables["b"].loc[150, "age"] = np.nan
    study = "study: [{kind: naive-bayes, outcome: w}, {kind: regression}, {kind: describe}]\n"
    assert 'the gaps in "flag" were merged' in sites.run(study + ALL_TRAIN + FIVE)["a"].said
    assert sum(read_json("a/regression/model.json")["class_count"]) == 581
    assert "outcome or a feature: 19." in Path("a/report.html").read_text()
    assert_pooled(sites, "a/regression")


def test_a_category_that_is_thin_at_some_sites_is_merged_at_all_and_named_so():
    sites = hospitals()
    sites.tables["a"].loc[:59, "region"] = "island"
    sites.tables["b"].loc[:1, "region"] = "island"
    said = sites.run("model: {kind: regression}\nevaluation: {folds: 2}\n" + FIVE)["a"].said
    assert 'at every site: "island" with "north"' in said and "holdout: 0" in said
    rows = pd.concat(sites.tables.values())
    assert_pooled(sites, "a")
    assert "Reference categories: region=island or north." in Path("a/report.html").read_text()
    one, other = (load_model("a").predict_proba(rows.assign(region=r)) for r in ("island", "north"))
    assert (one == other).all()


def test_an_outcome_is_never_changed_and_then_fitted():
    sites = hospitals()
    sites.schema = DOSE
    for name, table in sites.tables.items():
        table["dose"] = (table.index % 2) * (name == "a") + (table.index == 3) * (name == "b")
    assert 'a few values of "dose"' in sites.run(ODDS + FIVE, status=4)["a"].said


@pytest.mark.parametrize("other", ["logistic", "regression, features: [flag]"])
def test_a_value_that_is_thin_only_among_incomplete_rows_is_kept_in_the_others(other):
    sites, study = two_regions(), f"study: [{{name: odds, kind: regression}}, {{kind: {other}}}]\n"
    for name, table in sites.tables.items():
        table.loc[:19, ["age", "flag"]] = np.nan, 0
        table.loc[0, "flag"] = int(name == "b")
    refused = "regression" in other
    said = sites.run(study + ALL_TRAIN + FIVE, status=4 * refused)["a"].said
    assert ("not missing(age)" if refused else "in rows that only some analyses use") in said
    rows = pd.concat(sites.tables.values()).dropna()
    assert_pooled(sites, "a/odds")
    if not refused:
        flags = read_json("a/logistic/model.json")["mean"][2] * 600
        assert flags == pytest.approx(rows.flag.sum())


def test_another_sites_own_gaps_do_not_hide_a_site_that_lacks_a_column():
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


def test_validating_sees_features_as_they_are_and_needs_an_outcome_that_is_not_mended():
    sites, model = hospitals(), "{name: v, kind: validate, model: a/model.json}"
    sites.schema = DOSE
    sites.run(ODDS)
    sites = hospitals("xyz")
    sites.schema = DOSE
    for table in sites.tables.values():
        table["region"] = ["south", *["north"] * 199]
    said = sites.run(f"study: [{model}, {{kind: regression}}]\n{ALL_TRAIN}{FIVE}")["x"].said
    rows = pd.concat(sites.tables.values())
    assert '"south" with "north"' in said
    assert read_json("x/v/metrics.json")["r2"] == pytest.approx(
        load_model("a").score(rows, rows.dose)
    )

    for name, table in sites.tables.items():
        table["dose"] = 7 * (table.index == 3) * (name == "y")
    sites.keys.clear()
    assert 'a few values of "dose"' in sites.run(f"study: [{model}]\n{FIVE}", status=4)["x"].said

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
    said = sites.run(f"study: [{model}, {{kind: describe}}]\n{FIVE}", status=4)["x"].said
    assert "the difference between the totals" in said


def test_check_says_what_a_regression_releases():
    sites = hospitals()
    sites.schema = DOSE
    sites.agree("model: {kind: regression, errors: robust}")
    said = " ".join(sites.check("a").split())
    for phrase in (
        "left out for a gap",
        "product of each two terms",
        "each term's robust variance",
    ):
        assert phrase in said
    assert "mean and variance of their outcome and of the errors" in said
