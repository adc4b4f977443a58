"""What the guard does by default, on separate nodes: in the cases that once went wrong."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.commands import ALL_TRAIN, UNGUARDED, each, needs_data, read_json, run, write
from support.people_in_totals import views
from support.regression_data import table_in
from support.threaded_nodes import SCHEMA, Hospitals, hospitals, patients
from system import real_studies
from system.real_studies import left_out, study_of, used

from p2p_gnb import FederatedClassifier, PrivacyError, load_model, simulate


def test_a_file_with_no_privacy_section_is_guarded_and_so_is_its_rehearsal():
    sites = hospitals()
    sites.tables["b"].loc[7, "region"] = "island"
    sites.run(ALL_TRAIN)
    assert left_out(sites)["b"] == [7] and read_json("a/settings.json")["settings"]["privacy"] == {
        "min_count": 3
    }
    tables = each("--site", ["a.csv", "b.csv", "c.csv"])
    run("local", *tables, "--config", "peers.yaml")
    assert Path("results/a/model.json").read_bytes() == Path("a/model.json").read_bytes()
    rows = [(table.drop(columns="y"), table.y) for table in sites.tables.values()]
    with pytest.warns(UserWarning, match="left out of the whole study"):
        assert simulate(rows, config="peers.yaml").class_count_.sum() == 599

    # One person holds every row, and the file that is written says that the guard was off.
    run("local", *tables, "--config", write("own.yaml", f"{SCHEMA}\n{ALL_TRAIN}"))
    assert load_model("results/a").class_count_.sum() == 600
    run("verify", "results/a", "--config", "results/peers.yaml")


@pytest.mark.parametrize(
    ("settings", "floor", "status"),
    [("", "5", 4), (UNGUARDED, "3", 4), ("privacy: {min_count: 5}", "5", 0), (UNGUARDED, "1", 0)],
)
def test_no_file_lowers_a_sites_own_floor(settings, floor, status):
    sites = hospitals()
    sites.agree(settings)
    assert ("own minimum" in sites.check("a", "--min-count", floor, status=status)) == bool(status)
    ending = sites.run(settings, status=status, everyone=["--min-count", floor])["a"]
    assert ("has begun" in ending.said) != bool(status)


def test_an_estimator_has_a_floor_and_epsilon_needs_none():
    sites = hospitals()
    sites.agree(UNGUARDED)
    with pytest.raises(PrivacyError, match="min_count=1"):
        FederatedClassifier(key="a.key").fit(sites.tables["a"], sites.tables["a"].y)
    sites.schema = (
        "schema: {label: y, classes: [ill, well], features: [{name: age, bounds: [0, 99]}]}"
    )
    sites.run("privacy: {epsilon: 1}", everyone=["--min-count", "50"])


def test_an_estimator_consents_only_with_the_right_code():
    sites = hospitals()
    sites.run(ALL_TRAIN)
    sites.tables["a"] = sites.tables["a"][1:]
    sites.agree(ALL_TRAIN)

    def fit(name, code):
        options = {"key": f"{name}.key", "state": sites.options(name)[-1], "allow_difference": code}
        try:
            FederatedClassifier(**options).fit(sites.tables[name], sites.tables[name].y)
        except PrivacyError as error:
            return error.hint.split()[-1]

    with ThreadPoolExecutor(3) as pool, pytest.warns(UserWarning, match="by your consent"):
        code, *_ = pool.map(fit, "abc", ["rows-000000", False, False])
        assert [*pool.map(fit, "abc", [code, False, False])] == [None] * 3


def test_a_site_that_declines_sees_its_code_beside_another_refusal():
    sites = hospitals()
    sites.run(ALL_TRAIN)
    sites.tables["a"] = sites.tables["a"][1:].assign(died="well")
    sites.tables["b"]["died"] = sites.tables["c"]["died"] = ["ill", *["well"] * 199]
    sites.schema += "\n  outcomes: [{name: died, categories: [ill, well]}]"
    study = "study: [{name: rare, kind: naive-bayes, outcome: died}, {kind: naive-bayes}, %s]\n"
    other = "{kind: describe, features: [died]}"
    hint = sites.run(study % other + ALL_TRAIN, status=4)["a"].said.rpartition("hint: ")[2]
    assert re.fullmatch(r"for rare: bring in .* And for naive-bayes: .* --allow rows-\w+", hint)


def test_a_description_by_a_small_class_does_not_spoil_the_hint():
    sites = hospitals()
    sites.schema = SCHEMA.replace("[ill, well]", "[ill, odd, well]")
    sites.tables["a"].loc[:2, "y"] = sites.tables["b"].loc[0, "y"] = "odd"
    said = sites.run("study: [{kind: describe, by: y}, {kind: naive-bayes}]", status=4)["a"].said
    assert 'are in ["y" = "odd"];' in said and """`where: ["y != 'odd'"]`""" in said


def test_two_severe_grades_keep_their_own_terms_in_five_folds():
    rng = np.random.default_rng(1)
    grade = rng.permutation([*[1] * 1400, *[2] * 271, *[3] * 16, *[4] * 13])
    frame = pd.DataFrame({"age": rng.normal(62, 11, 1700).round(), "grade": grade})
    frame["died"] = (rng.random(1700) < np.array([0, 0.06, 0.15, 0.4, 0.55])[grade]).astype(int)
    ends = np.cumsum([0, *real_studies.RHC_SIZES[:-1], 150])
    tables = {name: frame[ends[i] : ends[i + 1]] for i, name in enumerate("abcde")}
    sites = real_studies.sites_of(tables, "died", "0", ["grade"])
    sites.run("study: [{kind: regression}, {kind: logistic}]\nevaluation: {folds: 5}")
    assert not any(left_out(sites).values())
    expected = smf.logit("died ~ age + C(grade)", frame).fit(disp=0)
    found = table_in("a/regression").estimate
    np.testing.assert_allclose(found[["grade=2", "grade=3", "grade=4"]], expected.params[1:4])
    worst = frame[frame.grade == 4]
    risk = load_model("a/regression").predict_proba(worst)[:, 1].mean()
    assert risk == pytest.approx(worst.died.mean())
    for name in ("regression", "logistic"):
        assert read_json("a", name, "metrics.json")["rows"] == 1700


@needs_data
def test_a_regression_on_all_of_hearts_columns_merges_no_type_of_pain():
    sites = real_studies.heart(13)
    sites.schema = real_studies.schema_of(
        pd.concat(sites.tables.values()), "disease", "absent", ["cp"]
    )
    said = sites.run("model: {kind: regression}", status=4)["va"].said
    assert 'left out of [the rows with "disease" (complete in 13 columns)]' in said

    (edit,) = re.findall(r"`(features: .*?)`", said)
    sites.run(f"model: {{kind: regression, {edit}}}")
    features = re.findall(r"\w+", edit)[1:]
    rows = used(sites).dropna(subset=features).assign(ill=lambda f: (f.disease == "present") * 1)
    others = " + ".join(name for name in features if name != "cp")
    expected = smf.logit(f"ill ~ C(cp) + {others}", rows).fit(disp=0).params[1:4]
    np.testing.assert_allclose(table_in("va").estimate[["cp=2", "cp=3", "cp=4"]], expected)


@needs_data
@pytest.mark.parametrize("order", [1, -1])
def test_a_sensitivity_analysis_does_not_cost_the_primary_one(order):
    sites = real_studies.rhc(real_studies.RHC_SIZES)
    entries = [
        "{name: primary, kind: regression, features: [rhc, trauma]}",
        "{name: more, kind: regression, features: [rhc, trauma, urin1]}",
    ]
    sites.run(f"study: [{', '.join(entries[::order])}]")
    rows = used(sites).assign(died=lambda f: (f.dth30 == "Yes") * 1)
    assert len(rows) >= 1660
    for name, terms in (("primary", "rhc + trauma"), ("more", "rhc + trauma + urin1")):
        expected = smf.logit(f"died ~ {terms}", rows).fit(disp=0).params
        np.testing.assert_allclose(table_in(f"s0/{name}").estimate, expected, rtol=1e-6)


@needs_data
@pytest.mark.parametrize("title", ["heart", "rhc", "stroke DIED 0"])
def test_an_ordinary_study_of_a_real_table_runs_and_is_fit_to_publish(title):
    make, exposure = real_studies.STUDIES[title]
    sites = make()
    sites.run(study_of(exposure))
    assert len(used(sites)) >= 0.98 * sum(map(len, sites.tables.values()))
    for name in ("bayes", "logistic"):
        metrics = read_json(next(iter(sites.tables)), name, "metrics.json")
        assert metrics["rows"] == len(used(sites))
        for label, curve in metrics["curves"].items():
            positives = metrics["per_class"][label]["support"]
            rates = np.array([curve["recall"], curve["false_positive_rate"]])
            ends = np.rint([positives, metrics["rows"] - positives] @ rates)
            assert np.diff(ends, prepend=0).min() >= 10 and len(ends) > 20
            # Or a group and a step would differ by a few people.
            assert {*np.cumsum(metrics["calibration"][label]["rows"][::-1])} <= {*ends}


@needs_data
def test_the_drafted_study_of_heart_runs():
    sites = real_studies.heart(13)
    pd.concat(sites.tables.values()).to_csv("all.csv", index=False)
    draft = run("init", "all.csv", "--label", "disease", "--analysis", "regression").stdout
    sites.schema = draft[draft.index("schema:") : draft.index("\nmodel:")]
    assert "  kind: regression\n  fixed: site    # an intercept" in draft
    sites.run("""study:
      - {kind: describe, by: disease}
      - {name: crude, kind: regression, fixed: site, features: [sex]}
      - {kind: regression, fixed: site, features: [sex, age, cp, thalach]}""")
    assert len(used(sites)) >= 910


@needs_data
def test_no_member_finds_one_other_person_in_a_bar_or_a_cut_of_heart(sums):
    real_studies.heart(13).run("model: {kind: describe}")
    seen = views(sums)
    counted = [
        t["people"]
        for view in seen.values()
        for n, t in view.items()
        if n.startswith(("ranges", "bins"))
    ]
    assert len(counted) > 10 and not any((people == 1).any() for people in counted)


def visits(person, region):
    table = patients(60, person).loc[np.arange(60).repeat(6)].reset_index()
    table["age"] += np.tile(np.arange(6), 60)
    table.loc[12:17, "region"] = region
    return table.assign(person=table["index"] + 100 * person)


def test_six_visits_are_one_person(sums):
    tables = {"a": visits(1, "north"), "b": visits(2, "island"), "c": visits(3, "north")}
    sites = Hospitals(tables, SCHEMA)
    sites.run(ALL_TRAIN)
    assert not any(left_out(sites).values())

    sites = Hospitals(tables, SCHEMA + "\n  id: person")
    sites.run(ALL_TRAIN)
    assert left_out(sites) == {"a": [], "b": [*range(12, 18)], "c": []}

    # Three people with one such visit each are enough. A bin of scores needs three people's rows.
    tables["b"].loc[[12, 13, 14, 15, 16, 20, 30], "region"] = [*["north"] * 5, "island", "island"]
    sites.keys.clear()
    sums.clear()
    sites.run("model: {kind: logistic}\nevaluation: {folds: 2}")
    assert not any(left_out(sites).values())
    for view in views(sums).values():
        rows = view["test counts"]["own"] + view["test counts"]["others"]
        assert rows[rows > 0].min() > 12


def test_a_quartile_is_left_empty_where_many_visits_make_it_a_guess():
    sites = hospitals(rows=100)
    sites.schema += "\n  id: person"
    for name, table in sites.tables.items():
        table["person"] = [f"{name}{max(row, 19)}" for row in table.index]
    sites.run("model: {kind: describe, by: y, features: [age]}")
    table = pd.read_csv("a/table.csv").set_index("group")
    assert table["median"].isna().to_dict() == {"all": False, "ill": True, "well": True}
    assert "may be out by about 49 rows" in Path("a/report.html").read_text()


def test_one_more_condition_is_one_question_at_each_exposed_site():
    sites = hospitals("abcd")
    study = "study: [{kind: describe}, {kind: naive-bayes}, {kind: logistic}]\n"
    sites.tables["a"].loc[3, "age"] = sites.tables["b"].loc[5, "age"] = 110
    sites.run(study)
    sites.schema += "\n  where: [age < 100]"
    endings = sites.run(study, status=4)
    assert [len(ending.codes) for ending in endings.values()] == [1, 1, 0, 0]
    question = r"this site's [a-z ]+ differ by as few as 1 row from those of the run of \d+ \w+ 20"
    assert re.search(question, endings["a"].said) and "a and b declined" in endings["c"].said
    assert "schema gains where" in sites.check("a", status=4)
    sites.run(study, **{name: each("--allow", end.codes) for name, end in endings.items()})
    assert "nothing has changed" in sites.check("a")


def test_only_the_analyses_concerned_are_held_back():
    sites = hospitals()
    entries = [
        f"{{name: {name}, kind: naive-bayes, features: [{name}]}}" for name in ("age", "dose")
    ]
    sites.schema += "\n  outcomes: [{name: died, categories: [ill, well]}]"
    for seed, table in enumerate(sites.tables.values()):
        table["died"] = patients(200, seed + 9).y
    study = f"study: [{entries[0]}, {entries[1][:-1]}, outcome: died}}]\n{ALL_TRAIN}"
    sites.run(study)
    sites.tables["b"].loc[3, "dose"] += 1
    endings = sites.run(study, status=4)
    assert all("no result for dose, but age finished" in end.said for end in endings.values())
    assert [entry["outcome"] for entry in sites.ledger("a")] == ["y", "died", "y"]
    sites.run(study, b=["--allow", endings["b"].codes[0]])


def test_a_row_that_only_one_run_leaves_out_is_a_question_and_a_repeat_is_none():
    sites = hospitals()
    sites.tables["b"].loc[7, "region"] = "island"
    for _ in range(2):
        sites.run(ALL_TRAIN)
        assert "allows this run" in sites.check("b")
    fewer = "model: {features: [age, dose]}\n" + ALL_TRAIN
    assert "leaves other rows out this time" in sites.run(fewer, status=4)["b"].said
    assert [*sites.run_with_consent(fewer)] == ["b"]


def test_a_site_with_no_rows_joins_unasked_and_is_asked_once_it_has_some():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN, "abc")
    rows, sites.tables["d"] = sites.tables["d"], patients(0, 0)
    sites.run(ALL_TRAIN)
    sites.tables["d"] = rows
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["d"]


@needs_data
def test_revisions_of_the_heart_study_ask_only_where_two_sets_of_rows_newly_differ_by_a_few():
    sites, earlier, asked = real_studies.heart(), set(), []
    is_full = bool(os.environ.get("ALL_REVISIONS"))
    revisions = [*real_studies.revisions()]
    for study, features in revisions if is_full else [revisions[i] for i in (0, 3, 4, 7)]:
        endings = sites.run(study, status=None)
        codes = {name: ["--allow", end.codes[0]] for name, end in endings.items() if end.codes}
        if codes:
            sites.run(study, **codes)
        rows = pd.concat(sites.tables).droplevel(0).set_axis(range(920))
        starts = dict(zip(sites.tables, np.cumsum([0, *map(len, sites.tables.values())])))  # noqa: B905
        rows = rows.drop([starts[n] + row for n, own in left_out(sites).items() for row in own])
        sets = {frozenset(rows.index), frozenset(rows.dropna(subset=features).index)}
        is_exposed = any(0 < len(new ^ old) < 10 for new in sets - earlier for old in earlier)
        assert bool(codes) == is_exposed, study
        earlier |= sets
        asked.append(bool(codes))
    assert sum(asked) == (2 if is_full else 1)


def many_outcomes(count, rows):
    sites, names = hospitals(rows=rows), [f"o{i}" for i in range(count)]
    for seed, name in enumerate("abc"):
        rng = np.random.default_rng(seed)
        drawn = np.where(
            rng.random((count, rows)) < 0.1, np.nan, rng.integers(2, size=(count, rows))
        )
        sites.tables[name] = sites.tables[name].assign(**dict(zip(names, drawn, strict=True)))
    outcomes = ", ".join(f"{{name: {name}, categories: [0, 1]}}" for name in names)
    sites.schema += f"\n  outcomes: [{outcomes}]"
    entries = ", ".join(f"{{name: {name}, kind: naive-bayes, outcome: {name}}}" for name in names)
    return sites, f"study: [{entries}]\n{ALL_TRAIN}"


def test_fifty_outcomes_are_all_compared_with_each_other():
    sites, study = many_outcomes(50, 2000)
    for table in sites.tables.values():
        table["o49"] = table.o0
    row = sites.tables["b"].o0.first_valid_index()
    sites.tables["b"].loc[row, "o49"] = np.nan
    sites.run(study)
    assert left_out(sites) == {"a": [], "b": [row], "c": []}
