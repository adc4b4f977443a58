"""A standing federation as its users meet it: real commands and processes, on loopback."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.commands import (
    dying_in,
    finish,
    posix_only,
    read_json,
    run,
    wait_for_log,
    wait_until,
    write,
)
from support.standing import STUDY, StandingSites
from support.threaded_nodes import BOUNDED, SCHEMA

import p2p_gnb

FIVE = ("ana", "ben", "cleo", "dev", "eve")
TRUST = ("--trust", "stat")
PAPER = """
study:
  - {name: who, kind: describe, by: y}
  - {name: odds, kind: regression}
  - {name: bayes, kind: naive-bayes, var_smoothing: 1e-9}
evaluation: {folds: 2}
"""
FOR_PAPER = SCHEMA.replace("label: y", "label: {name: y, reference: well}").replace("island, ", "")


def test_twenty_revisions_take_two_approvals_at_each_site_and_give_what_node_gives(start):
    with StandingSites(FIVE) as sites:
        sites.serve(more=TRUST)
        revisions = [f"{STUDY}model: {{var_smoothing: {i}e-9}}\n" for i in range(1, 10)]
        revisions += [f"{SCHEMA}\nmodel: {{var_smoothing: {i}e-9}}\n" for i in range(1, 11)]
        revisions.append(FOR_PAPER + PAPER)
        for number, text in enumerate(revisions):
            if number in (0, 9):
                study = sites.propose(text)
                sites.wait_for(study, "waiting for ana, ben, cleo, dev and eve to approve", "eve")
                review = sites.run("eve", "review", study).stdout
                assert ("dose [NEW]" in review) == (number == 9)
                assert ("schema.features gains dose" in review) == (number == 9)
                sites.approve(study)
                sites.results(text)
            else:
                path = write("study.yaml", text)
                results = p2p_gnb.propose(path, key="stat.key", state="stat.state")
        study = results.folder.name
        sites.wait_for(study, "finished", *FIVE, "hub")
        assert sites.run("hub", "studies").stdout.count(": finished\n") == 20
        for name in FIVE:
            log = Path(name, "node.log").read_text()
            assert log.count(f"{name} approved it\n") == 2 and len(sites.runs(name)) == 20
            wait_until(Path(name, study, "approvals.json").exists)

    assert list(results) == ["who", "odds", "bayes"] and results["bayes"].table is None
    assert results["bayes"].metrics["rows"] == 1000 and results["bayes"].model.n_features_in_ == 4
    pooled = pd.concat(sites.tables.values()).assign(y=lambda rows: 1 * (rows.y == "ill"))
    theirs = smf.logit("y ~ age + dose + flag + region", pooled).fit(disp=0).params
    ours = results["odds"].table.set_index("term").estimate
    assert ours["age"] == pytest.approx(theirs["age"], rel=1e-6)

    write("one.yaml", sites.peers + revisions[-1])
    nodes = []
    for name in (*FIVE, "hub"):  # The relay's file has only the peers.
        more = [] if name == "hub" else ["--data", f"{name}.csv", "--config", "one.yaml"]
        nodes.append(start("node", "--key", f"{name}.key", "--out", f"one-{name}", *more))
    for node in nodes:
        finish(node)
    signed = read_json("one-ana/receipt.json")["digests"]
    assert len(signed) == 9
    for file in signed:
        copies = [Path(folder, study, file).read_bytes() for folder in ("results", "stat", *FIVE)]
        assert set(copies) == {Path("one-ana", file).read_bytes()}
    sent = {path.relative_to(results.folder).as_posix() for path in results.folder.rglob("*.*")}
    assert sent - {"warnings.txt"} == {
        *signed,
        "receipt.json",
        "public-report.html",
        "approvals.json",
        "study.yaml",
    }
    held_by_relay = b"".join(path.read_bytes() for path in Path("hub.state").glob("studies.db*"))
    assert b"var_smoothing" in held_by_relay and b"class_prior" not in held_by_relay
    assert not Path("hub", study).exists()


def test_an_analyst_that_was_away_gets_verified_results_and_can_validate_the_model():
    with StandingSites() as sites:
        sites.serve(more=TRUST)
        study = sites.propose(STUDY)
        sites.wait_for(study, "waiting", "hub")
        sites.kill("stat")
        sites.approve(study)
        wait_until(lambda: "sent the results" in Path("hub/node.log").read_text())
        for name in sites.sites:
            sites.kill(name)
        sites.serve("stat")
        assert sites.results(STUDY).stdout.splitlines()[0] == study
        folder = Path("results", study)
        assert (
            f"approved the study {study}" in run("verify", folder, "--config", "peers.yaml").stdout
        )

        sites.serve(*sites.sites, more=TRUST)
        validation = f"model: {{kind: validate, model: {folder.absolute()}}}\n"
        second = sites.results(validation).stdout.splitlines()[0]
        assert read_json("results", second, "metrics.json")["rows"] == 600
        text = sites.run("ana", "review", second, "--text").stdout
        assert "model-1.json" in text and "results" not in text

    approvals = read_json(folder, "approvals.json")
    others = read_json("results", second, "approvals.json")["statements"]
    for statements, complaint in (
        (approvals["statements"][:-1], "has no approval from"),
        ([approvals["statements"][0], *others[1:]], "is damaged, or a signature in it is wrong"),
    ):
        write(folder / "approvals.json", json.dumps(approvals | {"statements": statements}))
        assert complaint in run("verify", folder, "--config", "peers.yaml", status=1).stderr


def test_a_refusal_a_weaker_guard_and_a_withdrawal_run_nothing():
    with StandingSites(settings="timeout: 20s\n") as sites:
        sites.serve(more=TRUST)
        hostile = STUDY + '# \u202e forged\nfederation: "\\e[2Jx"\n'
        study = sites.propose(hostile)
        sites.approve(study, "ana", "ben")
        sites.wait_for(study, "waiting for cleo to approve", "cleo")
        sites.run("cleo", "decline", study, "--reason", "no \x1b[2J\nconsent")
        assert 'declined by cleo: "no \\x1b[2J\\nconsent"' in sites.results(hostile, 4).stderr
        assert "that is final" in sites.run("cleo", "approve", study, status=4).stderr
        shown = [sites.run("ana", *words).stdout for words in (["studies"], ["review", study])]
        shown += [sites.run("ana", "review", study, "--text").stdout, sites.kill("hub")]
        assert not any(text in "".join(shown) for text in ("\x1b", "\nconsent", "\u202e"))
        sites.serve("hub")

        said = sites.results(STUDY + "privacy: {min_count: 2}\n", 4).stderr
        assert "its min_count is 2, below this site's minimum of 3" in said

        again = sites.propose(hostile, "--again")
        assert again != study and sites.propose(hostile) == again
        assert "nothing to approve" in sites.run("stat", "approve", again, status=2).stderr
        sites.run("stat", "decline", again, "--reason", "a slip")
        sites.wait_for(again, "withdrawn by stat", *sites.sites)
        assert not any(map(sites.runs, sites.sites))
        assert not list(Path().glob("*/*/receipt.json"))


def test_a_weaker_guard_that_was_approved_while_the_node_was_stopped_is_declined():
    with StandingSites(("ana", "ben"), relay=False) as sites:
        sites.serve("stat", "ben", more=["--min-count", "1"])
        weak = STUDY + "privacy: {min_count: 1}\n"
        study = sites.propose(weak, by="ana")
        assert "not running" in sites.run("ana", "approve", study).stderr
        sites.serve("ana")
        sites.approve(study, "ben")
        assert "below this site's minimum" in sites.results(weak, 4, by="ana").stderr
        assert not sites.runs("ana")


def test_a_problem_in_a_table_is_found_at_review_and_no_cell_leaves_the_site():
    with StandingSites() as sites:
        sites.tables["ben"].replace("south", "Mrs Okafor").to_csv("ben.csv", index=False)
        sites.serve()
        study = sites.propose(STUDY)
        sites.approve(study, "ana", "cleo")
        sites.wait_for(study, "waiting for ben to approve")  # nobody there has had the table read
        assert "Okafor" in sites.run("ben", "review", study).stdout
        sites.wait_for(study, "ben has a problem with its table")
        assert "Okafor" in sites.run("ben", "approve", study, "--allow", "", status=2).stderr
        elsewhere = [*Path().glob("stat*/*.*"), *Path().glob("hub*/*.*"), Path("ben/node.log")]
        assert not any(b"Okafor" in path.read_bytes() for path in elsewhere)

        sites.tables["ben"].to_csv("ben.csv", index=False)
        sites.approve(study, "ben")
        sites.results(STUDY)


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_study_waits_for_the_one_site_whose_ledger_objects(is_trusted):
    with StandingSites() as sites:
        sites.serve(more=TRUST * is_trusted)
        sites.approve(sites.propose(STUDY))
        sites.results(STUDY)
        revised = STUDY + "study: [{kind: naive-bayes}, {kind: describe, features: [flag]}]\n"
        if not is_trusted:
            study = sites.propose(revised)
            sites.approve(study, "ben")
        sites.tables["ben"].loc[0, "age"] += 1  # which the description does not read
        sites.tables["ben"].to_csv("ben.csv", index=False)
        if is_trusted:
            study = sites.propose(revised)
        else:
            sites.approve(study, "ana", "cleo")
        sites.wait_for(study, "ben must answer an objection from its ledger")
        assert [len(sites.runs(name)) for name in sites.sites] == [1, 1, 1]
        assert ("summed" in Path("ben", study, "node.log").read_text()) != is_trusted

        hint = sites.run("ben", "approve", study, status=4).stderr.split("`")[-2]
        assert hint in sites.run("ben", "review", study).stdout
        sites.run("ben", *hint.split()[1:])
        sites.results(revised)
        assert [len(sites.runs(name)) for name in sites.sites] == [2, 2, 2]
        assert Path("ana/node.log").read_text().count(f"{study}: ana approved") == 1


def test_a_run_with_noise_that_breaks_off_is_not_repeated_without_a_person():
    pytest.importorskip("opendp")
    with StandingSites(("ana", "ben"), relay=False) as sites:
        sites.serve("ana", "stat")
        sites.serve("ben", command=dying_in("node.analyse:Analyses.run", 0))
        noisy = BOUNDED + "\nprivacy: {epsilon: 1}\n"
        study = sites.propose(noisy)
        sites.approve(study)
        assert sites.processes["ben"].wait(60) == 9
        sites.kill("ben")
        next(Path("ben.state/runs").glob("*/journal")).unlink()
        sites.serve("ben")
        sites.wait_for(study, "must approve it again")
        assert [len(sites.runs(name)) for name in sites.sites] == [1, 1]
        sites.approve(study)
        sites.results(noisy)
        assert [len(sites.runs(name)) for name in sites.sites] == [2, 2]


def test_a_study_that_the_guard_refuses_is_over_and_the_next_one_runs():
    with StandingSites(relay=False) as sites:
        sites.serve(more=["--trust", "ana", "--convert", "dose = 2 * dose"])
        rare = STUDY + "  where: [age > 78]\n"
        study = sites.propose(rare, by="ana")  # which is ana's approval too
        sites.approve(study, "ben", "cleo")
        assert "hint:" in sites.results(rare, 4, by="ana").stderr
        sites.wait_for(study, "failed at")
        named = sites.state("stat", study).split()[2].removesuffix(":")
        assert "in the last run" in sites.run(named, "review", study).stdout
        assert Path("results", sites.results(STUDY, by="ana").stdout.split()[0]).is_dir()


def test_warnings_reach_the_proposer_and_a_study_with_no_result_at_all_fails():
    with StandingSites() as sites:
        sites.tables["cleo"].eval("age = 12 * age").to_csv("cleo.csv", index=False)
        sites.serve(more=TRUST)
        both = "study: [{kind: describe}, {kind: naive-bayes}]\n"
        study = sites.propose(STUDY + both)
        sites.approve(study)
        assert "warning: describe: some site seems to differ" in sites.results(STUDY + both).stderr
        assert "highest" in sites.run("cleo", "review", study, "--full").stdout
        nobody = STUDY + "  where: [age < 0]\n" + both
        assert "failed at" in sites.results(nobody, 3).stderr


def test_a_refusal_stops_a_run_that_has_begun():
    with StandingSites() as sites:
        sites.serve("ana", "ben", "stat", "hub")
        sites.serve("cleo", command=dying_in("node.analyse:Analyses.run", 0))
        study = sites.propose(STUDY)
        sites.approve(study)
        sites.processes["cleo"].wait(60)
        sites.kill("cleo")
        said = sites.run("ana", "decline", study, "--reason", "wrong table").stderr
        assert "what it has summed or finished cannot be taken back" in said
        sites.serve("cleo")
        wait_until(lambda: not list(Path().glob("*.state/runs/*")))
        assert not list(Path().glob(f"*/{study}/model.json"))


def test_trust_lapses_when_the_approval_behind_it_is_taken_back():
    with StandingSites(("ana", "ben")) as sites:
        sites.serve(more=TRUST)
        first, second = sites.propose(STUDY), sites.propose(STUDY + "model: {alpha: 2}")
        sites.approve(first, "ana")
        sites.wait_for(second, "waiting for ben to")
        sites.run("ana", "decline", first, "--reason", "not these columns")
        sites.approve(second, "ben")
        sites.wait_for(second, "ana must approve it again")
        assert not sites.runs("ana")


SLOW_TO_REPORT = """
import os, time
from p2p_gnb import cli
from p2p_gnb.node import run
def slow(*arguments, real=run._write_reports):
    while not os.path.exists("go"):
        time.sleep(0.01)
    real(*arguments)
run._write_reports = slow
cli.main()
"""


def test_a_refusal_after_signing_keeps_the_results_from_the_analyst():
    with StandingSites(("ana", "ben")) as sites:
        sites.serve(command=[sys.executable, "-c", SLOW_TO_REPORT])
        study = sites.propose(STUDY)
        sites.approve(study)
        wait_for_log(f"ana/{study}", "every member has signed")
        sites.run("ana", "decline", study, "--reason", "wrong table")
        sites.wait_for(study, "declined", "ben")
        write("go", "")
        wait_until(lambda: not list(Path().glob("*.state/runs/*")))
        assert all("declined" in sites.state(name, study) for name in sites.sites)


def test_a_member_that_cannot_finish_a_signed_run_is_sent_the_results():
    with StandingSites() as sites:
        sites.serve("ana", "ben", "stat", "hub")
        sites.serve("cleo", command=dying_in("node.analyse:Analyses.describe", 0))
        study = sites.propose(STUDY)
        sites.approve(study)
        sites.results(STUDY)
        sites.processes["cleo"].wait(60)
        sites.kill("cleo")
        sites.tables["cleo"][20:].to_csv("cleo.csv", index=False)
        sites.serve("cleo")
        wait_for_log("cleo", "the results are in")
        run("verify", Path("cleo", study), "--config", "peers.yaml")
        assert "stop `serve` and start it again" in sites.kill("cleo")
        sites.tables["cleo"].to_csv("cleo.csv", index=False)
        sites.serve("cleo")
        wait_for_log("cleo", "cleo finished the run")
        assert Path("cleo", study, "report.html").exists() and len(sites.runs("cleo")) == 1


def test_a_second_node_with_one_key_stops_and_a_changed_list_of_peers_is_noticed(start):
    with StandingSites() as sites:
        sites.serve("ana", "hub")
        wait_for_log("hub", "linked with ana")
        assert "no node has ever used" in run("studies", "--key", "ana.key").stderr
        twin = start("serve", "--key", "ana.key", "--data", "ana.csv")
        assert "already serving with the key of ana" in finish(twin, 2)
        assert sites.is_serving("ana")
        write("peers.yaml", sites.peers.replace("cleo", "chloe"))
        assert "stop `serve` and start it again" in sites.run("ana", "studies", status=2).stderr


@posix_only
def test_node_runs_through_a_serving_relay(start):
    with StandingSites(("ana", "ben")) as sites:
        sites.serve("hub")
        write("one.yaml", sites.peers + STUDY)
        more = ["--config", "one.yaml"]
        nodes = [
            start("node", f"--key={n}.key", f"--data={n}.csv", f"--out={n}", *more)
            for n in sites.sites
        ]
        for node in nodes:
            finish(node)
        said = run("node", "--key", "stat.key", *more, status=2).stderr
        assert "stat is an analyst" in said
        assert (
            "use `p2p-gnb serve`" in run("node", "--key=ana.key", "--data=ana.csv", status=2).stderr
        )
        sites.processes["hub"].terminate()
        finish(sites.processes["hub"], 130)
        assert not Path("hub.state/doorbell").exists()


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("serve --key ana.key", "ana needs its table"),
        ("serve --key ana.key --data none.csv", "none.csv"),
        ("serve --key stat.key --data ana.csv", "stat is an analyst, which has no data"),
        ("serve --key ana.key --data ana.csv --trust stta", 'did you mean "stat"?'),
        ("serve --key hub.key --trust stat", "approves nothing"),
        ("propose study.yaml --key hub.key", "hub is a relay, which cannot propose"),
        ("review abcdef --key ana.key", "start `p2p-gnb serve`"),
    ],
)
def test_a_slip_in_a_command_is_explained(words, complaint):
    StandingSites()
    write("study.yaml", STUDY)
    assert complaint in run(*words.split(), status=2).stderr
