"""`where`, `formula` and `id` in whole runs."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import GaussianNB
from support.commands import ROOT, Sites, config_of, finish, run, write

from p2p_gnb import InputError, load_model, simulate
from p2p_gnb.cli import group
from p2p_gnb.local import planning
from p2p_gnb.local.planning import PeerSplit
from p2p_gnb.node.drafting import Choices
from p2p_gnb.tables import sources
from p2p_gnb.tables.grid import ReadOptions

_rng = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "age": np.arange(600) % 60 + 10,
        "Kilos": _rng.normal(80, 9, 600).round(),
        "height": _rng.normal(1.7, 0.1, 600),
        "ward": ["maternity" if i in (20, 21) else "general" for i in range(600)],
        "y": _rng.integers(2, size=600),
    }
)
ROWS.loc[::10, "Kilos"] = 999
SCHEMA = {
    "label": "y",
    "classes": [0, 1],
    "where": ["age >= 18", "ward != 'maternity'"],
    "features": [{"name": "age", "bounds": [0, 99]}],
}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def simulated(rows, **config):
    sites = [(rows[i::3].drop(columns="y"), rows.y[i::3]) for i in range(3)]
    return simulate(sites, config=config, out="out")


def account(page="public-report.html"):
    section = re.search('id="eligibility".*?</section>', Path("out/peer-2", page).read_text())
    return " ".join(re.sub("<.*?>", " ", section[0]).split())


def test_the_reports_count_what_each_condition_removed_over_all_members(sums):
    model = simulated(ROWS, schema=SCHEMA)
    assert model.class_count_.sum() == 518
    assert account() == account("report.html")
    assert re.search("read 600 age &gt;= 18 80 520 ward .* 2 518 Eligible rows 518$", account())
    assert "how many rows each condition" in Path("out/peer-1/report.html").read_text()
    with_where, sums[:] = {each.name for each in sums}, []
    simulated(ROWS, schema=SCHEMA | {"where": []})
    assert with_where - {each.name for each in sums} == {"the eligible rows"}


def test_min_count_hides_a_small_count_and_all_that_would_give_it_back():
    simulated(ROWS, schema=SCHEMA, privacy={"min_count": 5})
    assert "&lt;5" in account()
    assert re.findall(r"\b\d+\b", account()) == ["18", "80", "5", "518"]


def test_with_epsilon_nothing_is_counted_and_an_id_needs_no_secret_positions(sums, monkeypatch):
    monkeypatch.delattr("p2p_gnb.stats.draws.secret_positions")
    rows, schema = ROWS.assign(who=np.arange(600) // 2), SCHEMA | {"id": "who"}
    simulated(rows, schema=schema, privacy={"epsilon": 5}, evaluation={"holdout": 0.3})
    assert "the eligible rows" not in {each.name for each in sums}
    assert "not counted" in account() and "80" not in account()
    assert (
        "Epsilon counts rows, so someone with several"
        in Path("out/peer-1/public-report.html").read_text()
    )


def test_formulas_travel_with_a_model_that_has_none_of_their_inputs():
    weight = {"name": "weight", "aliases": ["kilos"], "missing": [999]}
    features = [weight, {"name": "bmi", "formula": "weight / height ** 2"}]
    simulated(ROWS, schema=SCHEMA | {"features": features}, model={"features": ["bmi"]})
    assert "weight / height ** 2" in Path("out/peer-1/public-report.html").read_text()
    rows = ROWS.assign(bmi=ROWS.Kilos / ROWS.height**2)[ROWS.Kilos != 999]
    trained = rows.query("age >= 18 and ward != 'maternity'")
    pooled = GaussianNB().fit(trained[["bmi"]], trained.y)
    prior = ROWS.query("age >= 18 and ward != 'maternity'").y.mean()
    pooled.class_prior_ = np.array([1 - prior, prior])
    expected = np.full(600, prior)  # for a missing value; every row gets a prediction
    expected[rows.index] = pooled.predict_proba(rows[["bmi"]])[:, 1]

    raw = ROWS[["Kilos", "height"]]
    np.testing.assert_allclose(load_model("out/peer-1").predict_proba(raw)[:, 1], expected)
    with pytest.raises(InputError, match="would not work out"):
        load_model("out/peer-1").to_sklearn()
    write("new.csv", raw.assign(height=raw.height * 100).to_csv(index=False))
    printed = run("predict", "out/peer-1", "new.csv", "--convert", "height = height / 100").stdout
    np.testing.assert_allclose(pd.read_csv(io.StringIO(printed)).p_1, expected)


def test_a_label_may_be_a_formula_and_predict_does_without_its_inputs():
    text = """schema: {label: {name: old, formula: age > 40}, classes: [0, 1], features: [height],
    where: age >= 18}"""
    data = write("t.csv", ROWS.to_csv(index=False))
    printed = run("local", "--data", data, "--config", write("c.yaml", text)).stdout
    assert "age >= 18 80 520" in " ".join(printed.split())
    assert run("predict", "results/peer-1", write("new.csv", "height\n1.7\n")).stdout
    with pytest.raises(InputError, match="cannot also have a formula"):
        simulate([(ROWS, ROWS.y)] * 2, config="c.yaml")


def test_check_shows_a_sites_own_counts(capsys):
    sites = Sites("ana", "ben", "cleo")
    write("peers.yaml", sites.text.replace("features:", "where: [x0 > 4.95], features:"))
    assert group.run(sites.node("ana", command="check")) == 0
    printed, said = capsys.readouterr()
    removed = (pd.read_csv("ana.csv").x0 <= 4.95).sum()
    assert f'"x0 > 4.95" removed {removed} of 50 rows' in said and "`where`" in printed


def visits(people=240):
    """Each person has a random label, and features that tell them from everyone else."""
    rng, who = np.random.default_rng(1), np.tile(np.arange(people), 6)
    rows = pd.DataFrame(rng.normal(size=(people, 120))[who]).add_prefix("x")
    return rows.assign(who=who, y=rng.integers(2, size=people)[who])


@pytest.mark.parametrize("evaluation", [{"folds": 5}, {"holdout": 0.5}])
def test_random_labels_with_six_visits_a_person_score_at_chance_with_an_id(evaluation):
    rows = visits()
    schema = {"label": "y", "classes": [0, 1], "features": [*rows.columns[:-2]]}
    evaluation = evaluation | {"alone": True}
    flattered, honest = (
        simulated(rows, schema=schema | more, evaluation=evaluation).metrics_["accuracy"]
        for more in ({}, {"id": "who"})
    )
    assert flattered > 0.7 and abs(honest - 0.5) < 0.12  # chance has a deviation of 0.04 here
    assert "the differences have no intervals" in Path("out/peer-1/report.html").read_text()


@pytest.mark.parametrize("formula", ["y * 2", "half * 2"])
def test_a_feature_may_not_be_worked_out_from_the_outcome(formula):
    schema = SCHEMA | {"outcomes": [{"name": "half", "formula": "y / 2"}]}
    with pytest.raises(InputError, match="the very outcome"):
        simulated(ROWS, schema=schema | {"features": [{"name": "z", "formula": formula}]})


def test_local_deals_whole_people():
    table = sources.find(str(write("t.csv", visits(30).to_csv(index=False))), ReadOptions())
    request = planning.Request(
        config_of("{}"), [table], choices=Choices("y", person="who"), split=PeerSplit()
    )
    dealt = [next(site.data.batches()).positions for site in planning.make_setup(request).sites]
    assert [np.unique(each, return_counts=True)[1].tolist() for each in dealt] == [[6] * 10] * 3


def test_init_takes_an_id_and_needs_a_label_only_to_explain_one(capsys, start):
    table = str(write("t.csv", ROWS.assign(patient_id=np.arange(600) // 6).to_csv(index=False)))
    assert group.run(["init", table, "--label", "y"]) == 0
    assert config_of(capsys.readouterr().out).schema().id.name == "patient_id"
    assert group.run(["init", table]) == 2
    options, toy = (
        ["--id", "patient_id", "--analysis", "above"],
        [sys.executable, ROOT / "tests/support/example_analyses.py"],
    )
    rehearsal = start("local", "--data", table, *options, command=toy)
    schema = config_of(start("init", table, *options, command=toy).communicate()[0]).schema()
    assert (schema.id.name, schema.label) == ("patient_id", None)
    assert [feature.name for feature in schema.features] == ["age", "Kilos", "height", "y"]
    finish(rehearsal)
    assert config_of(Path("results/peers.yaml").read_text()).schema().id == schema.id
