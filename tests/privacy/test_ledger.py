"""Each way that two runs expose someone: refused, and then done by consent."""

import json
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import (
    ALL_TRAIN,
    ROOT,
    UNGUARDED,
    each,
    finish,
    needs_data,
    posix_only,
    read_json,
    run,
    write,
)
from support.simulated_ring import identity_of
from support.threaded_nodes import BOUNDED, SCHEMA, hospitals, patients
from system.real_studies import heart

from p2p_gnb import InputError, load_model
from p2p_gnb.config.keys import Identity
from p2p_gnb.node import consent, session
from p2p_gnb.privacy.ledger import ALL, ROWS, Permit
from p2p_gnb.stats import draws

LOGISTIC = "model: {kind: logistic}\n" + ALL_TRAIN
FOLDS = "evaluation: {folds: 5}\n"
THREE = "privacy: {min_count: 3}\n"


def ages(folder="a"):
    """The sums by class that a model gives away."""
    model = load_model(folder)
    return model.theta_[:, 0] * model.class_count_


def grow(sites, **rows):
    for name, count in rows.items():
        more = patients(count, [ord(name), len(sites.tables[name])])
        sites.tables[name] = pd.concat([sites.tables[name], more], ignore_index=True)


def test_a_site_that_joins_is_told_and_decides():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN, "abc")
    without_d, willing = ages(), {name: ["--allow-difference"] for name in "abc"}
    endings = sites.run(ALL_TRAIN, status=4, **willing)
    assert "would reveal the statistics of this site" in endings["d"].said
    assert all("d declined this run" in endings[name].said for name in "abc")
    assert (ages() == without_d).all() and len(sites.ledger("a")) == 1
    assert "reveal the statistics of d" in sites.check("a")

    assert "by your consent" in sites.run(ALL_TRAIN, d=["--allow", *endings["d"].codes])["d"].said
    np.testing.assert_allclose(ages() - without_d, sites.tables["d"].groupby("y").age.sum())
    for names in ("abcd", "abc"):  # the same again needs no consent
        sites.run(ALL_TRAIN, names)


@pytest.mark.parametrize("in_schema", [True, False])
def test_a_site_that_a_where_excludes_is_asked(in_schema):
    sites = hospitals("abcd", rows=60)
    for name, table in sites.tables.items():
        table["year"] = 2010 if name == "d" else 2020
    sites.schema += "\n  outcomes: [year]"
    sites.run(ALL_TRAIN)
    with_d, settings = ages(), ALL_TRAIN
    if in_schema:
        sites.schema += "\n  where: [year > 2015]"
    else:
        settings = "model: {kind: naive-bayes, where: [year > 2015]}\n" + ALL_TRAIN
    endings = sites.run(settings, status=4)
    assert "had this site's rows" in endings["d"].said and "d declined" in endings["a"].said
    sites.run(settings, d=["--allow", *endings["d"].codes])
    np.testing.assert_allclose(with_d - ages(), sites.tables["d"].groupby("y").age.sum())
    sites.run(settings)  # the same again needs no consent


def test_a_site_that_never_had_rows_raises_no_objection():
    sites = hospitals("abcd", rows=60)
    sites.tables["d"]["age"] = 0
    sites.schema += "\n  where: [age > 0]"
    for names in ("abc", "abcd", "abcd"):
        sites.run(ALL_TRAIN, names)


def test_those_present_answer_for_a_site_that_has_left():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN)
    with_d = ages()
    sites.agree(ALL_TRAIN + "federation: renamed", "abc")
    foreseen = sites.check("a", status=4)
    codes = sites.run_with_consent(ALL_TRAIN + "federation: renamed", "abc")
    assert [*codes] == [*"abc"] and f"--allow {codes['a'][0]}" in foreseen
    np.testing.assert_allclose(with_d - ages(), sites.tables["d"].groupby("y").age.sum())


def test_a_site_that_died_before_any_total_is_told_when_it_returns(start):
    sites = hospitals("abcd")
    sites.agree(ALL_TRAIN + "timeout: 3s")
    dies = "import os; from p2p_gnb import cli; from p2p_gnb.node import gate\n"
    dies += (
        "import time; gate.AnalysisGate.add = lambda *a: (time.sleep(0.3), os._exit(9)); cli.main()"
    )
    start("node", *sites.options("d"), command=[sys.executable, "-c", dies])
    for node in [start("node", *sites.options(name)) for name in "abc"]:
        assert "for d to add to the sum of statistics" in finish(node, status=3)
    assert [*sites.run_with_consent(ALL_TRAIN, "abc")] == [*"abc"]
    Path(sites.options("d")[-1], "journal").unlink()
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["d"]


def test_a_new_key_does_not_hide_that_another_site_has_left():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN)
    with_d = ages()
    sites.rekey("c")
    assert "reveal the statistics of d\n" in sites.run(ALL_TRAIN, "abc", status=4)["a"].said
    sites.run(ALL_TRAIN, "abc", everyone=["--allow-difference"])
    np.testing.assert_allclose(with_d - ages(), sites.tables["d"].groupby("y").age.sum())


def test_consent_for_one_model_does_not_cover_a_pair_of_another():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN, "abc")
    first = sites.run_with_consent(ALL_TRAIN)
    sites.run(LOGISTIC)  # beside the first run it shows only what d has agreed to
    again = sites.run_with_consent(LOGISTIC, "abc")
    assert [*first] == ["d"] and [*again] == [*"abc"]


def test_one_question_holds_every_objection_and_its_code_fits_no_other():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN)
    sites.agree(ALL_TRAIN, "abc")
    (of_absence,) = re.findall(r"--allow (\S+)", sites.check("a", status=4))
    grow(sites, a=1)
    shown = sites.run(ALL_TRAIN, "abc", status=4)
    (code,) = shown["a"].codes
    assert "statistics of d" in shown["a"].said and "as few as 1 row" in shown["a"].said
    assert "as few as" not in shown["b"].said and len(shown["b"].codes) == 1
    foreseen = sites.check("a", "--allow", of_absence, status=4)
    assert f"--allow {code}" in foreseen and f"the consent code {of_absence}" in foreseen

    others = {name: each("--allow", shown[name].codes) for name in "bc"}
    said = sites.run(ALL_TRAIN, "abc", 4, a=["--allow", of_absence], **others)["b"].said
    assert "a declined" in said
    sites.run(ALL_TRAIN, "abc", a=["--allow", code], **others)
    first, (second,) = (entry["consented_to"] for entry in sites.ledger("a"))
    assert first == [] and second.removesuffix(f" [{code}]") in shown["a"].said


def test_one_row_added():
    sites = hospitals()
    sites.run(ALL_TRAIN)
    before = ages()
    grow(sites, b=1)
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["b"]
    assert (ages() - before).sum() == pytest.approx(sites.tables["b"].age[200])
    for settings in (ALL_TRAIN, LOGISTIC, FOLDS, "model: {features: [age]}"):
        sites.run(settings)


@pytest.mark.parametrize(
    ("added", "settings", "objecting"),
    [
        ({"a": 9, "b": 40, "c": 40}, ALL_TRAIN, ""),
        ({"a": 9, "b": 80}, "", ""),
        ({"a": 4, "b": 5}, ALL_TRAIN, "ab"),
        ({"a": 2, "b": 80}, ALL_TRAIN + THREE, "a"),  # b could subtract its own
        ({"a": 2, "b": 40, "c": 40}, ALL_TRAIN + THREE, ""),
        ({"a": 4, "b": 4, "c": 4}, FOLDS, "abc"),
    ],
)
def test_a_difference_is_judged_over_all_members(added, settings, objecting):
    sites = hospitals()
    sites.run(settings)
    grow(sites, **added)
    endings = sites.run(settings, status=4 * bool(objecting))
    assert "".join(name for name, ending in endings.items() if ending.codes) == objecting


def test_a_difference_is_judged_against_each_earlier_run():
    sites = hospitals()
    first = dict(sites.tables)
    sites.run(ALL_TRAIN)
    grow(sites, a=3, b=80, c=80)
    sites.run(ALL_TRAIN)
    sites.tables |= {name: first[name] for name in "bc"}
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["a"]


def test_one_class_among_the_test_rows_of_another_model_exposes_nobody():
    sites = hospitals()
    sites.run(THREE)
    held_out = draws.seeded(0, np.arange(200, 300)) < 0.3
    for name in "abc":
        ill = np.where(held_out, np.cumsum(held_out) == (name == "a"), np.arange(100) % 2)
        more = patients(100, [7, ord(name)]).assign(
            y=np.where(ill & (held_out.cumsum() > 0), "ill", "well")
        )
        sites.tables[name] = pd.concat([sites.tables[name], more])
    sites.run(THREE)


def test_disclosures_too_many_to_ask_about_are_taken_as_real(monkeypatch):
    sites = hospitals()
    sites.run(ALL_TRAIN)
    grow(sites, a=3, b=80, c=80)
    monkeypatch.setattr(consent, "MAX_DISCLOSURES", 1)
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["a"]


def test_with_min_count_a_lone_patient_among_many_new_rows_is_refused():
    sites = hospitals()
    sites.run(ALL_TRAIN + THREE)
    sites.tables["a"] = with_one_ill(sites.tables["a"], 100)
    assert '1 row of class "ill"' in sites.run(ALL_TRAIN + THREE, status=4)["a"].said


def with_one_ill(table, more):
    return pd.concat([table, patients(more, 9).assign(y=["ill"] + ["well"] * (more - 1))])


@pytest.mark.parametrize("cover", ["an edit", "a feature", "a unit", "a column"])
def test_other_changes_do_not_hide_one_new_patient(cover):
    sites = hospitals()
    sites.schema = SCHEMA.replace("flag, ", "") if cover == "a feature" else SCHEMA
    sites.run(ALL_TRAIN + THREE)
    (a, b, _), sites.schema = sites.tables.values(), SCHEMA
    if cover == "a unit":
        b["dose"] *= 18
    if cover == "a feature":
        sites.tables |= {n: pd.concat([sites.tables[n], patients(50, 8, ill=0)]) for n in "bc"}
    a = edited(a, {"an edit": 1, "a column": 15}.get(cover, 0))
    sites.tables["a"] = with_one_ill(a, 100 if cover == "an edit" else 1)
    assert [n for n, end in sites.run(ALL_TRAIN + THREE, status=4).items() if end.codes] == ["a"]


def test_many_rows_of_one_class_do_not_hide_one_of_another():
    sites = hospitals()
    sites.run(ALL_TRAIN + THREE)
    a = sites.tables["a"]
    sites.tables["a"] = with_one_ill(a.drop(a.index[a.y == "well"][:15]), 30)
    assert '1 row of class "ill"' in sites.run(ALL_TRAIN + THREE, status=4)["a"].said


def test_edits_that_are_few_in_a_fold_as_a_feature_is_added():
    sites = hospitals()
    sites.run(FOLDS + "model: {features: [age, dose]}")
    sites.tables["a"] = edited(sites.tables["a"], 14)
    assert "site's rows of fold" in sites.run(FOLDS, status=4)["a"].said


def test_a_new_years_table_of_rare_flags_is_not_taken_for_an_edit():
    sites, flags = hospitals(), [f"rare{i}" for i in range(6)]
    sites.schema = SCHEMA.replace("[age,", f"[{', '.join(flags)}, age,")
    for year in (1, 2):
        for name in "abc":
            rare = np.random.default_rng([year, ord(name)]).random((6, 200)) < 0.01
            table = patients(200, [year, ord(name)])
            sites.tables[name] = table.assign(**dict(zip(flags, rare.astype(int), strict=True)))
        sites.run(UNGUARDED)


def test_a_member_that_had_no_rows_is_a_newcomer():
    sites = hospitals("abcd")
    rows, sites.tables["d"] = sites.tables["d"], patients(0, 0)
    sites.run(ALL_TRAIN)
    sites.tables["d"] = rows
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["d"]
    sites.run(ALL_TRAIN)


def test_consent_covers_no_fewer_rows_than_were_shown():
    sites = hospitals()
    sites.run(FOLDS)
    grow(sites, a=9)
    assert "as few as 9 rows from" in sites.run(ALL_TRAIN, status=4)["a"].said
    sites.run_with_consent(ALL_TRAIN)
    said = sites.run(FOLDS, status=4)["a"].said
    assert re.search(r"rows of fold \d differ by as few as 1 row", said)


def test_a_code_that_was_shown_for_nine_rows_does_not_fit_one():
    sites = hospitals()
    sites.run(ALL_TRAIN)
    grow(sites, a=9)
    whole = sites.tables["a"]
    (code,) = sites.run(ALL_TRAIN, status=4)["a"].codes
    sites.tables["a"] = whole[:-1]
    sites.run_with_consent(ALL_TRAIN)
    sites.tables["a"] = whole
    assert "as few as 1 row" in sites.run(ALL_TRAIN, status=4, a=["--allow", code])["a"].said


def test_another_model_of_the_earlier_rows_does_not_excuse_a_table_of_effects():
    sites = hospitals()
    sites.schema = SCHEMA.replace("label: y", "label: {name: y, reference: well}")
    sites.tables["b"].loc[:4, ["dose", "y", "region"]] = np.nan, "ill", "north"
    crude = "{kind: regression, features: [age, region]}"
    sites.run(f"study: [{crude}]\n{ALL_TRAIN}")
    study = "study: [{kind: naive-bayes}, {kind: regression, features: [age, region, dose]}]\n"
    said = sites.run(study + ALL_TRAIN, status=4)["b"].said
    assert "as few as 5 rows" in said and "but naive-bayes finished" in said


@posix_only
def test_a_site_that_declined_and_was_killed_still_sees_its_code(start):
    sites = hospitals()
    sites.schema = SCHEMA.replace("label: y", "label: {name: y, reference: well}")
    sites.tables["b"].loc[:4, ["dose", "y"]] = np.nan, "ill"
    sites.run("model: {kind: regression, features: [age]}\n" + ALL_TRAIN)
    study = "study: [{kind: naive-bayes}, {kind: regression, features: [age, dose]}]\n"
    sites.agree(study + ALL_TRAIN)
    dies = "import os; from p2p_gnb import cli; from p2p_gnb.node import gate\n"
    dies += "gate.AnalysisGate.add = lambda *a: os._exit(9); cli.main()"
    others = [start("node", *sites.options(name)) for name in "ac"]
    finish(start("node", *sites.options("b"), command=[sys.executable, "-c", dies]), status=9)
    said = finish(start("node", *sites.options("b")), status=4)
    assert "resuming" in said and "--allow rows-" in said and "b declined" not in said
    assert all("b declined" in finish(node, status=4) for node in others)


def test_a_newcomer_is_asked_again_about_other_rows():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN, "abc")
    sites.run_with_consent(ALL_TRAIN)
    sites.tables["d"] = patients(300, 77)
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["d"]


def test_a_site_that_returns_is_told_although_another_has_agreed_about_the_same_two_runs():
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN, "abc")
    assert [*sites.run_with_consent(ALL_TRAIN, "abd")] == [*"abd"]
    assert [*sites.run_with_consent(ALL_TRAIN, "abc")] == ["c"]


@pytest.mark.parametrize(("grown", "status"), [("a", 4), ("ab", 0)])
def test_a_site_that_has_left_is_hidden_once_two_others_have_changed_much(grown, status):
    sites = hospitals("abcd")
    sites.run(ALL_TRAIN)
    grow(sites, **dict.fromkeys(grown, 100))
    sites.run(ALL_TRAIN, "abc", status)


def edited(table, rows):
    return table.assign(age=table.age + (table.index < rows))


@pytest.mark.parametrize(
    ("change", "settings", "refused"),
    [
        (lambda t: t[::-1], ALL_TRAIN, False),
        (lambda t: t[9:], ALL_TRAIN, True),
        (lambda t: t[10:], ALL_TRAIN, False),
        (lambda t: edited(t, 9), ALL_TRAIN, True),
        (lambda t: edited(t, 15), ALL_TRAIN, False),
        (lambda t: edited(t, 1).assign(dose=t.dose * 18), ALL_TRAIN, True),
        (lambda t: t.drop(5), "", True),
        (lambda t: t.iloc[np.r_[3:-1:-1, 4:200]], FOLDS, True),
    ],
)
def test_what_one_site_may_change(change, settings, refused, monkeypatch):
    # Fingerprints are keyed, and under a rare key a class's edits collide and seem fewer.
    monkeypatch.setattr(Identity, "generate", iter(map(identity_of, "abc")).__next__)
    sites = hospitals()
    sites.run(settings)
    sites.tables["a"] = change(sites.tables["a"])
    sites.run(settings, status=4 * refused)
    assert len(sites.ledger("a")) == 2 - refused


def flipped(table):
    return table.assign(y=table.y.mask(table.index == 3, "well" if table.y[3] == "ill" else "ill"))


@pytest.mark.parametrize(
    "change", [flipped, lambda t: flipped(t)[::-1], lambda t: edited(t, 1), lambda t: t[1:]]
)
def test_one_correction_as_a_feature_is_added(change):
    sites = hospitals()
    sites.schema = SCHEMA.replace("dose, ", "")
    sites.run(ALL_TRAIN)
    before, table = ages(), sites.tables["b"]
    sites.schema, sites.tables["b"] = SCHEMA, change(table)
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["b"]
    moved = sites.tables["b"].groupby("y").age.sum() - table.groupby("y").age.sum()
    assert moved.any() and ages() - before == pytest.approx(moved.to_numpy(), abs=1e-6)


def test_a_class_of_one_row_merged_in_two_ways():
    sites = hospitals()
    sites.tables["c"].loc[8, "y"] = "odd"
    sites.schema = SCHEMA.replace("[ill, well]", "{any: [ill, odd], none: [well]}")
    sites.run(ALL_TRAIN)
    before, sites.schema = ages(), SCHEMA.replace("[ill, well]", "{ill: [ill], rest: [odd, well]}")
    assert [*sites.run_with_consent(ALL_TRAIN)] == ["c"]
    assert (before - ages())[0] == pytest.approx(sites.tables["c"].age[8])


@pytest.mark.parametrize("order", [1, -1])
def test_a_holdout_beside_seven_folds(sums, order):
    sites = hospitals(rows=100)
    sites.tables["a"] = patients(450, 9)
    first, second = ["", "evaluation: {folds: 7}"][::order]
    sites.run(first)
    assert "folds 1 to 2" in sites.run(second, status=4)["a"].said
    assert "--allow rows-" in sites.check("a")  # a note, since other sites' rows might hide these
    sites.run(second, everyone=["--allow-difference"])
    statistics = [sent for sent in sums if sent.name.startswith("statistics")]
    in_folds = next(sent for sent in statistics if "each fold" in sent.name)
    training = [sent for sent in statistics if sent.name == "statistics"][0 if order == 1 else -1]
    totals = {len(s.total[0]): np.array(s.total[2], object) for s in (in_folds, training)}
    between = totals[14].reshape(7, 2, 3)[2:].sum(axis=0) - totals[2].reshape(2, 3)
    drawn = draws.seeded(0, np.arange(450))
    few = sites.tables["a"][(drawn >= 2 / 7) & (drawn < 0.3)]
    assert 0 < len(few) < 10 and between[:, 0].sum() / 2**192 == pytest.approx(few.age.sum())
    sites.run("evaluation: {folds: 17}", status=4)  # other people, so the consent does not carry


@needs_data
@pytest.mark.parametrize("guard", [UNGUARDED, THREE])
def test_the_heart_hospitals_change_from_a_holdout_to_folds(guard):
    sites = heart()
    for name, table in sites.tables.items():  # or only some of these runs leave those two out
        sites.tables[name] = table.dropna(subset="restecg")
    sites.run(guard)
    sites.agree(FOLDS + guard)
    sites.check("switzerland")
    for settings in (FOLDS, "model: {kind: logistic, features: [age, sex]}\n", ALL_TRAIN):
        sites.run(settings + guard)


def test_small_sites_may_bring_the_same_rows_to_quite_another_federation():
    sites = hospitals("abcdef", rows=20)
    sites.run()
    grow(sites, a=1)
    sites.run(names="abc")


def test_with_site_totals_shared_members_come_and_go_but_an_earlier_absentee_is_answered_for():
    sites, shared = hospitals("abcde"), "privacy: {site_totals: shared}"
    sites.run(shared, "abc")
    sites.run(shared, "abcd")
    sites.run(shared, "abc")
    assert [*sites.run_with_consent("", "abce")] == ["e"]
    assert "statistics of c" in sites.run(shared, "abe", status=4)["a"].said


def test_a_budget_outlives_its_file():
    sites = hospitals("abcde")
    sites.schema, private = BOUNDED, "privacy: {epsilon: 0.5, budget: 1}"
    sites.run(private)
    sites.run(private.replace("1}", "9}"), "abcd")  # between private runs only the budget counts
    spent = sites.run(private, status=4, everyone=["--allow-difference"])["a"].said
    assert "spent epsilon 1 of its budget of 1" in spent
    for settings in ("privacy: {epsilon: 50}", "privacy: {epsilon: 1, budget: 9}", ""):
        said = sites.run(settings, "abcd", status=4)["a"].said
        assert "an earlier run set a budget of 1" in said and "--allow " in said
        assert "set a budget of 1" in sites.check("a", status=4)
    sites.run_with_consent("privacy: {epsilon: 1, budget: 3}", "abcd")
    sites.run("privacy: {epsilon: 1}", "abcd")
    sites.run("privacy: {epsilon: 1}", "abcd", status=4)


def test_a_budget_leaves_other_rows_alone_and_asks_once_about_the_same():
    sites = hospitals(rows=1000)
    sites.schema, first = BOUNDED, dict(sites.tables)
    sites.run("privacy: {epsilon: 1, budget: 1}")
    sites.tables = {name: patients(1000, [9, ord(name)]) for name in "abc"}
    sites.run()
    sites.tables = {name: table.round(1) for name, table in first.items()}
    assert [*sites.run_with_consent()] == [*"abc"]
    sites.run()


def test_a_node_shows_its_objection_and_takes_the_code(start):
    sites = hospitals()
    sites.run(ALL_TRAIN)
    grow(sites, a=1)
    sites.agree(ALL_TRAIN)
    a, *others = [finish(n, 4) for n in [start("node", *sites.options(name)) for name in "abc"]]
    assert all("a declined this run" in said and "as few as" not in said for said in others)
    code = a.partition("--allow ")[2].split()[0]
    nodes = [start("node", *sites.options(n), *["--allow", code] * (n == "a")) for n in "abc"]
    assert "by your consent" in next(iter([*map(finish, nodes)]))
    assert "as few as" not in run("logs", "a").stdout and read_json("a/receipt.json")["complete"]


def a_ledger():
    sites = hospitals("ab")
    sites.run()
    return Path(sites.options("a")[-1], "ledger.json")


def test_a_damaged_ledger_is_never_an_empty_history():
    shutil.copy(a_ledger(), "ledger.json")
    whole = Path("ledger.json").read_text()
    emptied = json.dumps(json.loads(whole) | {"runs": []})
    for text in ("", "{}", whole[:-9], whole.replace('"run": "', '"run": "0'), emptied):
        write("ledger.json", text)
        with pytest.raises(InputError, match="is damaged"):
            session.open_ledger(Path())
    Path("ledger.json").rename("journal")
    with pytest.raises(InputError, match="is missing"):
        session.open_ledger(Path())


@pytest.mark.parametrize("sample", ["1/runs/bayes-folds", "2/guarded", "3/left-out"])
def test_a_saved_ledger_keeps_every_entry_and_stores_each_set_of_rows_once(sample):
    shutil.copy(ROOT / "tests/samples" / sample / "ledger.json", "ledger.json")
    ledger = session.open_ledger(Path())
    ledger.save()
    permits = [Permit(ROWS, ledger.entries[0].run, "3")]
    ledger.entries.append(ledger.entries[0]._replace(run="00", permits=permits))
    ledger.save()
    reopened = session.open_ledger(Path()).entries
    assert [entry._replace(left_out=list(entry.left_out)) for entry in ledger.entries] == reopened
    repeated = read_json("ledger.json")["runs"][-1]["sets"]
    assert {type(number) for number in repeated.values()} == {int}


def test_a_ledger_that_is_edited_while_open_is_neither_believed_nor_saved():
    whole = (ROOT / "tests/samples/3/left-out/ledger.json").read_bytes()
    write("ledger.json", whole)
    ledger = session.open_ledger(Path())
    write("ledger.json", whole.replace(b'"digests": "A', b'"digests": "B'))
    for use in (ledger.entries[0].sets[ALL].digests, ledger.save):
        with pytest.raises(InputError, match="was edited"):
            use()


@posix_only
def test_the_ledger_survives_a_kill_at_any_moment(start):
    shutil.copy(a_ledger(), "ledger.json")
    writer = """
from pathlib import Path
from p2p_gnb.node import session
ledger = session.open_ledger(Path())
for _ in range(300):
    ledger.entries.append(ledger.entries[0])
    ledger.save()
    print(len(ledger.entries), flush=True)
"""
    for attempt in range(12):
        process = start(command=[sys.executable, "-c", writer])
        first = process.stdout.readline()
        time.sleep(attempt / 700)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        promised = int((first + process.stdout.read()).split()[-1])
        assert len(session.open_ledger(Path()).entries) in (promised, promised + 1)
