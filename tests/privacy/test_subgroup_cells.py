"""The guard and the ledger on subgroups, on pairs of categories, and on weights and groups."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import ALL_TRAIN, config_of, read_json
from support.threaded_nodes import SCHEMA, hospitals
from system.real_studies import left_out

from p2p_gnb.analyses import kinds
from p2p_gnb.cli.node import make_node, node_command
from p2p_gnb.config.peers import Federation
from p2p_gnb.node import check
from p2p_gnb.node.plan import Plan
from p2p_gnb.standing import review
from p2p_gnb.standing.trust import Footprint

NOBODY = {"a": [], "b": [], "c": []}
ROW_7_OF_C = NOBODY | {"c": [7]}


@pytest.fixture
def examples(monkeypatch):
    added = {name.lower(): f"support.example_analyses:{name}" for name in ("Paired", "Weighted")}
    monkeypatch.setattr(kinds, "KINDS", kinds.KINDS | added)


def study(*conditions, kind="naive-bayes", features="[dose]", rest=ALL_TRAIN):
    """Return a study with an analysis for each condition. "" stands for all the rows."""
    lines = ["study:"]
    for number, condition in enumerate(conditions):
        where = f', where: "{condition}"' if condition else ""
        lines.append(f"  - {{name: s{number}, kind: {kind}, features: {features}{where}}}")
    return "\n".join([*lines, rest])


def with_one_aged_55():
    sites = hospitals()
    sites.tables["c"].loc[7, "age"] = 55
    return sites


@pytest.mark.parametrize(
    ("conditions", "cell"),
    [
        (["age >= 55", "age > 55"], "only one of two analyses"),
        (["", "age >= 55", "age > 45 and age <= 55"], "both where"),
        (["", "age < 55", "age > 55"], "not used by exactly one"),
        (["", "age < 45", "flag == 1", "age >= 45 and age < 55", "age > 55"], "exactly one"),
        (["flag == 0", "flag == 1", "age < 55", "age > 55"], "exactly one"),
    ],
)
def test_one_person_between_subgroups_is_left_out(conditions, cell):
    sites = with_one_aged_55()
    sites.run(study(*conditions))
    assert left_out(sites) == ROW_7_OF_C
    assert cell in pd.read_csv("c/local-left-out.csv").small_cell.item()
    rows = pd.concat(sites.tables.values()).query("age != 55").query(conditions[-1])
    counted = read_json(f"a/s{len(conditions) - 1}/model.json")["class_count"]
    assert counted == rows.groupby("y").size().tolist()


@pytest.mark.parametrize(
    "conditions", [["", "age >= 55", "age > 45 and age <= 55"], ["", "age < 55", "age > 55"]]
)
def test_one_person_of_a_class_between_subgroups_is_left_out(conditions):
    sites = hospitals()
    for table in sites.tables.values():
        table.loc[:9, ["age", "y"]] = 55, "well"
    sites.tables["c"].loc[7, "y"] = "ill"
    sites.run(study(*conditions))
    assert left_out(sites) == ROW_7_OF_C


def test_someone_whom_only_the_subgroups_lack_is_left_out():
    sites = hospitals()
    sites.schema = SCHEMA.replace("label: y", "label: {name: y, reference: well}")
    sites.tables["c"].loc[7, "dose"] = np.nan
    regressions = study("age < 55", "age >= 55", kind="regression", features="[age, dose]", rest="")
    sites.run(regressions + "  - {kind: describe, features: [age]}")
    assert left_out(sites) == ROW_7_OF_C


def test_a_fold_with_few_between_subgroups_is_not_tested():
    sites = hospitals()
    for table in sites.tables.values():
        table.loc[:2, ["age", "y"]] = 55, "well"
    said = sites.run(study("", "age < 55", "age > 55", rest="evaluation: {folds: 5}"))["a"].said
    assert left_out(sites) == NOBODY
    assert "s2: for min_count 3, the model is kept but was not tested" in said


def test_two_validations_cannot_differ_by_one_person():
    sites = with_one_aged_55()
    sites.run(ALL_TRAIN)
    Path("a/model.json").rename("model.json")
    sites.keys.clear()
    sites.run("study: [{kind: validate}, {name: most, kind: validate, where: age != 55}]")
    assert left_out(sites) == ROW_7_OF_C
    assert read_json("a/most/metrics.json")["rows"] == 599


def test_a_costly_remainder_refuses_one_analysis_with_hints_that_work():
    sites = hospitals()
    for table in sites.tables.values():
        table.loc[:5, "age"] = np.nan
    rest = ALL_TRAIN + "privacy: {min_count: 20}"
    said = sites.run(study("", "age < 55", "age >= 55", rest=rest), status=4)["a"].said
    assert "no result for s2, but s0 and s1 finished" in said and left_out(sites) == NOBODY

    sites.keys.clear()
    sites.run(study("", "age < 55", "missing(age) or age >= 55", rest=rest))
    sites.keys.clear()
    sites.schema += "\n  " + re.search(r"give the schema `(.*?)`", said)[1]
    sites.run(study("", "age < 55", "age >= 55", rest=rest))


@pytest.mark.parametrize(
    ("conditions", "problem"),
    [
        (["", "unit == 2 and age > 55"], "fewer than three of the sites contribute rows where"),
        (["", "unit != 2 or age > 55"], "differ by the rows of just one or two sites"),
        (["", "sex == 0", "sex == 1"], "together differ from"),
    ],
)
def test_subgroups_cannot_show_one_site(conditions, problem):
    sites = hospitals("abcd")
    for unit, table in enumerate(sites.tables.values()):
        table["unit"] = unit
        table["sex"] = table.flag if unit else np.nan
    said = sites.run(study(*conditions), status=4)["a"].said
    assert problem in said and f"there is no result for s{len(conditions) - 1}, but s0" in said


def test_a_subgroup_with_one_row_for_each_person_has_intervals():
    sites = hospitals()
    sites.schema += "\n  id: person"
    for site, table in enumerate(sites.tables.values()):
        table["person"], table["visit"] = 1000 * site + table.index // 2, table.index % 2
    sites.run(study("", "visit == 0", rest="evaluation: {holdout: 0.4}"))
    whole, first = (read_json(f"a/{name}/metrics.json") for name in ("s0", "s1"))
    assert first["intervals"] and not whole["intervals"]


def test_the_ledger_asks_when_a_condition_changes_by_one_person():
    sites = with_one_aged_55()
    sites.run(study("age >= 55"))
    endings = sites.run(study("age > 55"), status=4)
    assert endings["c"].codes[0].startswith("rows-") and not endings["a"].codes


def test_review_and_trust_know_what_an_analysis_reads(examples):
    config = config_of(f"{SCHEMA}\nstudy: [{{name: few, kind: weighted, where: hiv > 0}}]")
    plan = Plan.read(config, config.schema())
    federation = Federation("", ())
    assert {"hiv", "w", "ward"} < set(Footprint.of(federation, plan).columns)
    assert review._columns(plan, {"hiv"}, with_entries=True)[:4] == [
        "age, dose, flag, region, hiv [NEW], w, ward, y",
        "for few, only the rows where hiv > 0",
        "for few, w weights the rows",
        "for few, ward puts the rows in groups",
    ]


def test_one_person_in_a_pair_of_categories_is_left_out(examples):
    sites = hospitals()
    for table in sites.tables.values():
        table.loc[table.region == "south", "flag"] = 0
    sites.tables["c"].loc[7, ["region", "flag"]] = "south", 1
    said = sites.run("model: {kind: paired}")["a"].said
    assert left_out(sites) == ROW_7_OF_C and 'rare in "flag" and "region"' in said
    cell = pd.read_csv("c/local-left-out.csv").small_cell.item()
    assert cell == '"flag" other than 0 and "region" = "south"'

    for table in sites.tables.values():
        table.loc[:4, ["region", "flag"]] = "south", 1
    sites.keys.clear()
    said = sites.run("model: {kind: paired}\nprivacy: {min_count: 20}", status=4)["a"].said
    features = re.search(r"give this analysis `(.*?)`", said)[1]
    assert features == "features: [age, dose, region]"
    sites.run(f"model: {{kind: paired, {features}}}\nprivacy: {{min_count: 20}}")


def with_weights():
    sites = hospitals()
    for name, table in sites.tables.items():
        table["w"], table["ward"] = 1.0 + table.index % 4, [f"{name}{i % 5}" for i in table.index]
    return sites


@pytest.mark.parametrize(("column", "value"), [("w", 7.5), ("ward", "c0")])
def test_the_ledger_sees_an_edit_to_a_weight_or_a_group(examples, column, value):
    sites = with_weights()
    sites.run("model: {kind: weighted, features: [age]}")
    sites.tables["c"].loc[7, column] = value
    for features in ("[age]", "[age, dose]"):  # compared by whole rows, and then column by column
        assert sites.run(f"model: {{kind: weighted, features: {features}}}", status=4)["c"].codes


def test_a_lone_weight_is_a_small_cell_and_check_shows_no_hash(examples):
    sites = with_weights()
    for table in sites.tables.values():
        table["w"] = 1.0
    sites.tables["c"].loc[7, "w"] = 2.5
    sites.run("model: {kind: weighted, where: age > 0}")
    assert left_out(sites) == ROW_7_OF_C
    node = make_node(**node_command.make_context("node", sites.options("c")).params)
    _, summary = check.read_with_summary(node, node.own_table())
    assert [line[0] for line in summary.tables[-1].rows] == ["age", "dose", "flag", "region", "w"]
