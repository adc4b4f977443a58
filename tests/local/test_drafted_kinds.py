"""A draft of any kind of analysis runs as it is, with no file written by hand."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import SurvfuncRight
from support.commands import DATA, config_of, each, needs_data, read_json, run, write
from support.regression_data import table_in
from support.survival_data import by_site, followed, pooled

from p2p_gnb.analyses.kinds import KINDS

FRAME = followed(450)
TABLE = FRAME[["age", "dose", "days"]].assign(status=np.where(FRAME.died, "DOD", "NED"))


def sites(table=TABLE):
    parts = by_site(table.assign(site=FRAME.site))
    tables = (rows.drop(columns="site").to_csv(index=False) for rows in parts)
    return each("--site", [write(f"s{i}.csv", text) for i, text in enumerate(tables)])


def options(kind, label, event, time):
    if kind == "validate":
        return ["--analysis", kind]
    timed = ["--time", time] if kind in ("cox", "kaplan-meier") else []
    return ["--analysis", kind, "--label", label, "--event", event, *timed]


def with_a_model(*tables):
    run("local", *tables, "--label", "status", "--out", "earlier")
    shutil.copy(next(Path("earlier").glob("*/model.json")), ".")


@pytest.mark.parametrize("kind", KINDS)
def test_an_unedited_draft_runs(kind):
    tables = sites()
    if kind == "validate":
        with_a_model(*tables)
    draft = run("init", "s0.csv", *options(kind, "status", "DOD", "days"))
    assert "not ready" not in draft.stderr
    assert ("fixed: site" in draft.stdout) == (kind == "regression")
    run("local", *tables, "--config", write("c.yaml", draft.stdout.removesuffix("peers:\n")))
    if kind in ("regression", "cox"):
        model = read_json("results/s0/model.json")
        assert (model["event"], sum(model["class_count"])) == ("DOD", 450)
    if kind == "cox":
        expected = pooled(FRAME, FRAME[["age", "dose"]].to_numpy()).params
        np.testing.assert_allclose(table_in("results/s0").estimate, expected)


@needs_data
@pytest.mark.parametrize("kind", KINDS)
def test_the_lung_data_needs_no_file(kind):
    table = ["--data", DATA / "lung/lung.csv"]
    if kind == "validate":
        with_a_model(*table)
    said = run("local", *table, *options(kind, "status", "2", "time")).stdout
    assert kind != "kaplan-meier" or "all 228 165 310 " in " ".join(said.split())


@pytest.mark.parametrize("command", ["init", "local"])
def test_each_hint_leads_on_to_a_result(command):
    tables = sites() if command == "local" else sites()[1:2]
    given = [command, *tables, "--analysis", "cox", "--analysis", "kaplan-meier"]
    assert "give --time COLUMN" in run(*given, status=2).stderr
    assert "give --label COLUMN" in run(*given, "--time", "days", status=2).stderr
    given += ["--time", "days", "--label", "status"]
    refused = run(*given, status=2)
    assert not refused.stdout
    assert '"DOD" or "NED"' in run(*given, "--event", "dead", status=2).stderr
    run(*given, *shlex.split(re.search("--event DOD", refused.stderr)[0]))


@pytest.mark.parametrize("unit", [1, 0.01, 3600])
def test_the_drafted_times_are_as_fine_as_the_table(unit):
    table = TABLE.assign(days=((FRAME.days + 1) * unit).round(2))
    run("local", *sites(table), *options("kaplan-meier", "status", "DOD", "days"))
    expected = SurvfuncRight(table.days, FRAME.died.to_numpy(int))
    found = pd.read_csv("results/s0/table.csv", index_col="time").survival
    np.testing.assert_allclose(found[expected.surv_times], expected.surv_prob)


def test_a_shared_draft_does_not_show_the_longest_time():
    write("t.csv", TABLE.assign(days=[1437, *TABLE.days[1:] * 30]).to_csv(index=False))
    draft = run("init", "t.csv", *options("kaplan-meier", "status", "DOD", "days")).stdout
    assert "times: {every: 1, until: 3000}" in draft


def test_a_time_of_dates_is_refused_and_the_hint_works():
    start = pd.Timestamp("2020-01-01") + pd.to_timedelta(FRAME.age, "D")
    dates = {"START": start, "END": start + pd.to_timedelta(FRAME.days, "D")}
    given = ["local", *sites(TABLE.drop(columns="days").assign(**dates))]
    given += options("cox", "status", "DOD", "END")
    hint = run(*given, status=2).stderr.partition("as in ")[2]
    run(*given, *shlex.split(hint))
    expected = pooled(FRAME, FRAME[["age", "dose"]].to_numpy()).params
    np.testing.assert_allclose(table_in("results/s0").estimate, expected)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--label status --time days", "no analysis here needs --time"),
        ("--label status --analysis cox --time day", 'no column "day"'),
        (
            "--label status --analysis cox --time status",
            'the label "status" cannot also be the time',
        ),
        (
            "--label status --analysis cox --time days --ignore days",
            "cannot also be named in --ignore",
        ),
        ("--label ward --analysis regression --event u", "has 3 values, and --event needs two"),
    ],
)
def test_options_that_cannot_work(more, message):
    write("t.csv", TABLE.assign(ward=FRAME.ward).to_csv(index=False))
    assert message in run("init", "t.csv", *more.split(), status=2).stderr


def test_the_hint_makes_an_event_of_one_of_three_values():
    given = ["local", *sites(TABLE.assign(status=FRAME.ward)), "--analysis", "regression"]
    hint = run(*given, "--label", "status", "--event", "u", status=2).stderr
    more = re.search("--convert .* --event 1", hint)[0].replace("VALUE", "u")
    run(*given, "--label", "status", *shlex.split(more))
    assert read_json("results/s0/model.json")["class_count"][1] == sum(FRAME.ward == "u")


def test_a_models_schema_is_not_steered_in_silence():
    with_a_model(*(tables := sites()))
    for command in (["init", "s0.csv"], ["local", *tables]):
        command += ["--analysis", "validate"]
        assert "only for drafting" in run(*command, "--ignore", "age", status=2).stderr
        assert 'label given is "age"' in run(*command, "--label", "age", status=2).stderr


def test_sites_that_number_their_patients_alike_share_no_person():
    table = TABLE.assign(patient_id=1001 + 2 * FRAME.groupby("site").cumcount())
    run("local", *sites(table), *options("regression", "status", "DOD", "days"))
    model = read_json("results/s0/settings.json")["settings"]["model"]
    assert model["errors"] == "model" and "fixed" not in model


def test_a_site_where_nobody_had_the_event_drafts_both_values():
    write("t.csv", TABLE.assign(status="NED").to_csv(index=False))
    schema = config_of(
        run("init", "t.csv", *options("cox", "status", "DOD", "days")).stdout
    ).schema()
    assert schema.class_names[schema.event] == "DOD"


def test_no_figure_is_published_from_a_value_that_may_mark_a_missing_one():
    tables = sites(TABLE.assign(age=TABLE.age.mask(TABLE.index < 9, 999)))
    said = run("local", *tables, "--analysis", "describe").stderr
    assert 'left out "age": 999 may mark' in said
    assert "age" not in Path("results/s0/table.csv").read_text()


def test_sites_in_different_encodings_do_not_make_two_categories_of_one_word():
    text = TABLE.assign(state=np.resize(["sağ", "ölü"], 450)).to_csv(index=False)
    tables = each("--site", [write("a.csv", text.encode("cp1254")), write("b.csv", text)])
    said = run("local", *tables, "--label", "status", status=2).stderr
    assert 'a.csv, column "state"' in said and "save this table as UTF-8" in said
    write("a.csv", text)
    run("local", *tables, "--label", "status")
