"""Several analyses in one run."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn import metrics as reference
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.commands import (
    DATA,
    HOSPITALS,
    IRIS_X,
    IRIS_Y,
    GapsSkipped,
    Sites,
    config_of,
    each,
    federation_in,
    finish,
    heart,
    needs_data,
    read_json,
    run,
    write,
    write_rows,
)
from system.killing import kill_in_a_study

from p2p_gnb import InputError, load_model, simulate
from p2p_gnb.config.template import to_yaml
from p2p_gnb.node.plan import agreed
from p2p_gnb.stats import draws
from p2p_gnb.tables.reader import SourceTable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The inner solver")

BOTH = each("--analysis", ["naive-bayes", "logistic"])
LOGISTIC = make_pipeline(
    StandardScaler(),
    SimpleImputer(strategy="constant", fill_value=0),
    LogisticRegression(solver="newton-cg", tol=1e-12, max_iter=1000),
)


def folds_of(*sizes, count=5):
    return np.concatenate([draws.seeded(0, np.arange(size)) * count for size in sizes]).astype(int)


def assert_out_of_fold(path, estimator, x, y, folds):
    p = cross_val_predict(estimator, x, y, cv=PredefinedSplit(folds), method="predict_proba")
    found, predicted = read_json(path, "metrics.json"), np.unique(y)[p.argmax(axis=1)]
    assert found["confusion_matrix"] == reference.confusion_matrix(y, predicted).tolist()
    assert found["log_loss"] == pytest.approx(reference.log_loss(y, p), abs=1e-6)
    by_fold = [np.mean((predicted == y)[folds == fold]) for fold in np.unique(folds)]
    assert [fold["accuracy"] for fold in found["folds"]] == by_fold
    if p.shape[1] == 2:  # rows are ranked by log-odds less those of their fold's training rows
        priors = [np.mean(y[folds != fold] == np.unique(y)[1]) for fold in folds]
        area = reference.roc_auc_score(y, logit(p[:, 1].clip(0, 1 - 1e-16)) - logit(priors))
        assert found["roc_auc"] == pytest.approx(area, abs=0.002)
    return p


def side_by_side(printed):
    lines = printed.partition("== Side by side\n\n")[2].partition("\n\n")[0].splitlines()
    return [re.split("  +", line) for line in lines]


@needs_data
def test_four_hospitals_on_one_machine_and_as_separate_nodes(start):
    tables = [DATA / f"heart/{name}.csv" for name in HOSPITALS]
    shown = side_by_side(run("local", *each("--site", tables), "--label", "disease", *BOTH).stdout)
    (x, y), folds = heart(), folds_of(*(len(pd.read_csv(table)) for table in tables))
    kinds = {"naive-bayes": GapsSkipped(), "logistic": LOGISTIC}
    for row, (kind, estimator) in zip(shown[1:], kinds.items(), strict=True):
        p = assert_out_of_fold(f"results/va/{kind}", estimator, x, y, folds)
        assert (row[0], *row[3:5]) == (kind, "920", f"{np.mean(p.argmax(axis=1) == y):.4f}")
        assert float(row[5]) == pytest.approx(reference.roc_auc_score(y, p[:, 1]), abs=0.0002)

    sites = Sites(*HOSPITALS)
    drafted = run("init", tables[0], "--label", "disease", *BOTH).stdout
    write(
        "peers.yaml",
        drafted.replace("min_count: 3", "min_count: 1") + sites.peers.partition("\n")[2],
    )
    nodes = [
        start(*sites.node(name, "--data", table, "--min-count", "1"))  # as in that rehearsal
        for name, table in zip(HOSPITALS, tables, strict=True)
    ]
    assert [side_by_side(node.communicate()[0]) for node in nodes] == [shown] * 4
    verified = run("verify", "va", "--config", "peers.yaml").stdout
    for file in (f"{kind}/{stem}.json" for kind in kinds for stem in ("model", "metrics")):
        assert file in verified
        assert len({Path(folder, file).read_bytes() for folder in (*HOSPITALS, "results/va")}) == 1


@pytest.fixture
def flowers():
    sites = [write_rows(f"{n}.csv", IRIS_X[i::3], IRIS_Y[i::3]) for i, n in enumerate("abc")]
    return ["local", *each("--site", sites), "--label", "y"]


def test_one_roster_one_receipt_and_one_report(flowers):
    run(*flowers, *BOTH)
    x, y = (np.concatenate([rows[i::3] for i in range(3)]) for rows in (IRIS_X, IRIS_Y))
    assert_out_of_fold("results/a/naive-bayes", GaussianNB(), x, y, folds_of(50, 50, 50))
    assert_out_of_fold("results/a/logistic", LOGISTIC, x, y, folds_of(50, 50, 50))
    own = {"model.json", "metrics.json", "local-metrics.json"}
    assert {str(p.relative_to("results/b")) for p in Path("results/b").rglob("*.*")} == {
        *("node.log", "receipt.json", "settings.json", "report.html", "public-report.html"),
        *(f"{kind}/{name}" for kind in ("naive-bayes", "logistic") for name in own),
        "logistic/table.csv",
    }
    log, page = Path("results/b/node.log").read_text(), Path("results/report.html").read_text()
    assert log.count(" joined: ") == 1 and log.count(" for naive-bayes; sent") == 3
    assert re.findall('<section id="(.*?)"', page)[:2] == ["eligibility", "side-by-side"]
    assert 'id="naive-bayes/features"' in page and 'id="logistic/features"' not in page
    assert (
        "give one of results/a/logistic and"
        in run("predict", "results/a", "a.csv", status=2).stderr
    )
    assert "of 50 test rows right" in run("predict", "results/a/logistic", "a.csv").stderr

    for path in [*Path("results/a").glob("*/m*.json")]:
        signed = path.read_bytes()
        write(path, signed + b" ")
        assert f"{path} is not the file" in run("verify", "results/a", status=1).stderr
        write(path, signed)
    write("results/a/extra/model.json", signed)
    assert "extra/model.json is not among" in run("verify", "results/a", status=1).stderr
    receipt = Path("results/c/receipt.json")
    write(receipt, receipt.read_text().replace('"logistic/', '"../b/logistic/'))
    assert "damaged" in run("verify", "results/c", status=1).stderr


def test_the_tables_are_read_once(monkeypatch):
    reads, real = [], SourceTable.batches
    monkeypatch.setattr(SourceTable, "batches", lambda self: reads.append(self.name) or real(self))
    study = [{"kind": "logistic"}, {"kind": "naive-bayes"}]
    simulate([(IRIS_X, IRIS_Y)] * 2, config={"study": study}, out="out")
    assert sorted(reads) == ["sites[0]", "sites[1]"]


def test_each_run_moves_the_last_aside_whole_and_leaves_a_persons_own_files(flowers):
    run(*flowers, *BOTH)
    notes = write("results/a/logistic/notes.txt", "mine")
    run(*flowers, "--analysis", "logistic")
    assert read_json("results/a/model.json")["kind"] == "logistic"
    assert [*Path("results/a/logistic").iterdir()] == [notes]
    assert not Path("results/a/naive-bayes").exists()
    run(*flowers, *BOTH)
    assert not Path("results/a/model.json").exists()
    earlier = sorted(Path("results/a/previous").iterdir())
    for folder in (*earlier, "results/a"):
        run("verify", folder)
    assert [len([*folder.rglob("*.*")]) for folder in earlier] == [12, 9]


WARD = """
schema:
  label: y
  classes: [0, 1, 2]
  outcomes: [days, {name: died, categories: [no, yes]}]
  features: [x0, x1, x2, x3]
study:
  - {name: wide, kind: naive-bayes}
  - {name: small, kind: logistic, features: [x3, x0], C: 1}
  - {name: death, kind: naive-bayes, outcome: died, features: [x1]}
"""


def ward():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(IRIS_X).add_prefix("x").assign(y=IRIS_Y, days=rng.integers(99, size=150))
    frame["died"] = np.where(IRIS_X[:, 1] + rng.normal(0, 0.3, 150) > 3, "yes", "no")
    return frame.assign(y=frame.y.mask(frame.index % 7 == 0), died=frame.died.mask(frame.days < 30))


def test_each_analysis_has_its_own_features_outcome_and_rows():
    frame, folds = ward(), folds_of(150)
    frame.to_csv("t.csv", index=False)
    done = run("local", "--data", "t.csv", "--config", write("c.yaml", WARD))
    for name, estimator, features, outcome in [
        ("wide", GaussianNB(), ["x0", "x1", "x2", "x3"], "y"),
        ("small", LOGISTIC, ["x0", "x3"], "y"),
        ("death", GaussianNB(), ["x1"], "died"),
    ]:
        rows, path = frame.dropna(subset=outcome), f"results/peer-2/{name}"
        assert_out_of_fold(path, estimator, rows[features], rows[outcome], folds[rows.index])
        assert load_model(path).feature_names_in_.tolist() == features
        assert load_model(path).class_count_.sum() == len(rows)
    assert 'For "y"' in done.stdout and 'For "died"' in done.stdout
    assert 'without "died". Analyses that do not need those' in done.stderr
    page = Path("results/report.html").read_text()
    assert "or the difference of two, may be over one or two rows" in page


def test_the_ledger_sees_a_change_in_any_outcome(start):
    sites, frame = Sites("ana", "ben"), ward()
    write("peers.yaml", sites.peers + WARD)
    for name in sites.names:
        frame.to_csv(f"{name}.csv", index=False)
    for node in [start(*sites.node(name)) for name in sites.names]:
        finish(node)
    assert "allows this run" in run(*sites.node("ana", command="check")).stdout
    frame.loc[7, "died"] = "yes" if frame.died[7] == "no" else "no"  # a row without a label
    frame.to_csv("ana.csv", index=False)
    said = run(*sites.node("ana", command="check"), status=4).stdout
    assert "training rows differ by as few as 1 row" in said


@pytest.mark.parametrize(
    "change",
    [
        ("", ""),
        ("study:\n", "study:\n  - {name: new, kind: naive-bayes, outcome: died}\n"),
        ("outcomes: [days,", "outcomes: ["),
    ],
    ids=["the same study", "another outcome first", "another schema"],
)
def test_other_columns_do_not_hide_one_more_row_from_the_ledger(start, change):
    sites, frame = Sites("ana", "ben"), ward()
    write("peers.yaml", sites.peers + WARD)
    for name in sites.names:
        frame[:-1].to_csv(f"{name}.csv", index=False)
    for node in [start(*sites.node(name)) for name in sites.names]:
        finish(node)
    write("peers.yaml", sites.peers + WARD.replace(*change))
    assert "with 1 earlier run, allows" in run(*sites.node("ana", command="check")).stdout
    frame.assign(days=frame.days + 30, x1=frame.x1 + 1, died=frame.died[:-1]).to_csv("ana.csv")
    said = run(*sites.node("ana", command="check"), status=4).stdout
    assert "differ by as few as 1 row" in said


def test_a_private_study_costs_its_epsilon_once_and_says_that_its_figures_are_noisy(start):
    study = "study: [{kind: naive-bayes}, {name: b, kind: naive-bayes, features: [x0]}]\n"
    sites = Sites("ana", "ben", settings=study + "privacy: {epsilon: 1, budget: 2}")
    bounded = [{"name": f"x{i}", "bounds": [0, 8]} for i in range(4)]
    write("peers.yaml", sites.text.replace("[x0, x1, x2, x3]", str(bounded)))
    for node in [start(*sites.node(name)) for name in sites.names]:
        assert "holds noise" in node.communicate()[0].partition("== Side by side")[2]
    assert "1 earlier run and epsilon 1 spent" in run(*sites.node("ana", command="check")).stdout


def test_a_refused_analysis_stops_no_other(start):
    study = """
privacy: {min_count: 3}
evaluation: {folds: 2}
study:
  - {name: first, kind: logistic, features: [x0]}
  - {name: marked, kind: naive-bayes, features: [x3]}
  - {name: last, kind: naive-bayes, features: [x0, x1]}
"""
    sites, x = Sites("ana", "ben", "cleo", settings=study), IRIS_X.copy()
    x[:, 3] = np.arange(150) % 3
    for name in sites.names:
        write_rows(f"{name}.csv", x[sites.rows(name)], IRIS_Y[sites.rows(name)])
    for node in [start(*sites.node(name)) for name in sites.names]:
        printed, said = node.communicate()
        assert node.returncode == 4 and "no result for marked, but first and last finished" in said
        assert [row[0] for row in side_by_side(printed)[1:]] == ["first", "last"]
        assert 'marked was refused: no value was summed, because the values of "x3"' in printed
        assert '"x3" set a site apart' in printed
    assert "summed statistics for marked" not in run("logs", ".").stdout
    page = Path("ana/report.html").read_text()
    assert "no result for marked" in page and "marked was refused" in page
    assert "marked" not in run("verify", "ben", "--config", "peers.yaml").stdout
    tables = each("--site", [f"{name}.csv" for name in sites.names])
    assert "marked was refused" in run("local", *tables, "--config", "peers.yaml", status=4).stdout


def test_a_study_in_which_everything_fails_still_has_a_report():
    config = write("c.yaml", WARD)
    table = write("t.csv", "x0,x1,x2,x3,y,days,died\n")
    done = run("local", "--data", table, "--config", config, status=3)
    assert "small failed: there are too few rows to train on" in done.stdout
    assert "no result for wide, small and death" in Path("results/report.html").read_text()
    assert "no analysis" in run("verify", "results/peer-1", status=1).stderr


@pytest.mark.parametrize("step", range(9, 170, 22))
def test_a_kill_anywhere_resumes(step):
    assert kill_in_a_study(step) in ("resumed", "had ended")


def test_test_tables_replace_the_default_folds_only_in_a_rehearsal(flowers):
    tests = each("--test", ["a.csv", "b.csv", "c.csv"])
    assert "144 of 150" in run(*flowers, *tests, *BOTH).stdout
    sites = Sites("ana", "ben", settings="study: [{kind: logistic}]")
    assert "holdout" in run(*sites.node("ana", "--test", "ana.csv"), status=2).stderr


def test_analysis_replaces_what_a_file_has(flowers):
    config = write("c.yaml", "model: {alpha: 2}\nevaluation: {folds: 3}")
    assert "takes the place of the `model`" in run(*flowers, "--config", config, *BOTH).stderr
    assert len(read_json("results/a/logistic/metrics.json")["folds"]) == 3
    assert "given twice" in run(*flowers, *BOTH, *BOTH, status=2).stderr
    drafted = run("init", "a.csv", "--label", "y", "--analysis", "logistic").stdout
    assert "model:\n  kind: logistic\n\nevaluation:\n  holdout: 0.3" in drafted


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("study:", "model: {}\nstudy:", "15: there are both a model and a study"),
        ("name: small", "name: WIDE", '16: two analyses are named "WIDE"'),
        ("name: small", "name: ../small", "16: name .* may hold up to 64"),
        ("name: small", "name: report.html", "16: name .* is reserved"),
        ("name: small", "name: Aux.x", "16: name .* is reserved"),
        ("name: small", "name: previous", "16: name .* is reserved"),
        (", kind: logistic", "", "16: this analysis has no kind"),
        ("kind: logistic", "kind: logit", '16: kind cannot be "logit"\nhint: .*"logistic"'),
        ("C: 1", "alpha: 1", '16: unknown key "alpha" in a logistic analysis'),
        ("[x3, x0]", "[x3, days]", '16: "days" is not among the schema\'s features'),
        ("[x3, x0]", "[x3, x3]", '16: "x3" is listed twice'),
        ("[x3, x0]", "[]", "16: `features` is empty"),
        ("outcome: died", "outcome: x0", '17: "x0" is not among the schema\'s label or outcomes'),
        ("outcome: died", "outcome: days", '17: .* "days" has none'),
        ("[days,", "[x0,", '12: "x0" is listed twice'),
        ("  label: y\n  classes: [0, 1, 2]\n", "", "13: the schema has no label to predict"),
        ("x1, x2, x3]\n", "x1, x2, x3]\nprivacy: {epsilon: 1}\n", "16: epsilon needs bounds"),
        ("  - {name: wide", "  - {kind: logistic}\n" * 50 + "  - {name: wide", "14: .* 1 to 50"),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(InputError, match=f"peers.yaml, line {message}"):
        federation_in(Sites("a", "b").peers + WARD.replace(old, new))


def test_a_study_is_agreed_in_every_detail_and_survives_being_written():
    text = Sites("a", "b").peers + WARD
    federation, study = agreed(config_of(text))
    assert study.evaluation.folds == 5
    assert agreed(config_of(to_yaml(federation))) == (federation, study)
    digests = federation.section_digests()
    assert federation_in(text.replace("[x3, x0], C: 1", "[x0, x3]")).section_digests() == digests
    for change in [
        ("[x3, x0]", "[x3]"),
        ("outcome: died, ", ""),
        ("wide", "all"),
        ("C: 1", "C: 2"),
    ]:
        other = federation_in(text.replace(*change)).section_digests()
        assert [name for name in digests if digests[name] != other[name]] == ["study"]
