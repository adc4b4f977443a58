"""The manual's commands, typed as they stand. Only example hosts and ports are replaced."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support import proxies
from support.commands import (
    DATA,
    ROOT,
    Sites,
    finish,
    free_port,
    posix_only,
    read_json,
    run,
    wait_for_log,
    write,
)
from support.threaded_nodes import Hospitals

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
HOSPITALS = ["ana", "ben", "cleo"]


def section(page, heading=None):
    """Return the text of a page, or of its section with this second-level heading."""
    text = (ROOT / page).read_text()
    if heading is None:
        return text
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def blocks(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def commands(text):
    lines = "".join(blocks(text, "sh")).splitlines()
    return [line for line in lines if line.startswith("p2p-gnb ")]


def make_tutorial_tables():
    subprocess.run([sys.executable, ROOT / "scripts/make_tutorial_data.py"], check=True)
    shutil.copy("ana.csv", "patients.csv")


def on_free_ports(text):
    return re.sub(r"127\.0\.0\.1:555\d", lambda _: f"127.0.0.1:{free_port()}", text)


def output_of(process):
    printed, said = process.communicate(timeout=120)
    assert process.returncode == 0, said
    return said + printed


def assert_shown(example, output):
    """Check that each line of a page's example is in the output. `...` stands for any text."""
    lines = [" ".join(line.split()) for line in output.splitlines()]
    for shown in example.splitlines():
        parts = " ".join(shown.split()).split("...")
        pattern = ".*".join(re.escape(part) for part in parts)
        assert any(re.fullmatch(pattern, line) for line in lines) or not shown, shown


@pytest.fixture
def shell(start):
    if os.name != "posix":
        pytest.skip("the manual's commands are for a POSIX shell")

    def shell(line, folder="."):
        assert "example.org" not in line
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return start(
            f"exec {line}", command=["sh", "-c"], cwd=folder, env=os.environ | {"PATH": path}
        )

    return shell


def test_the_tutorial_runs_as_typed_and_prints_what_it_shows(shell):
    page = on_free_ports(section("docs/tutorial.md"))
    shutil.copytree(ROOT / "scripts", "scripts")
    Path("tutorial").mkdir()
    setup, *steps = blocks(page, "sh")
    finish(shell(setup.splitlines()[-1], "tutorial"))  # the lines before it install the package

    output = Path("tutorial/ana.csv").read_text()
    for step in steps:
        lines = step.splitlines()
        if step.startswith("p2p-gnb keygen"):  # the reader has just edited the draft
            write("tutorial/peers.yaml", blocks(page, "yaml")[0])
        if step.startswith("p2p-gnb node"):  # each has a terminal of its own
            nodes = [shell(line, "tutorial") for line in lines]
            output += "".join(output_of(node) for node in nodes)
        else:
            output += "".join(output_of(shell(line, "tutorial")) for line in lines)
    output += Path("tutorial/predictions.csv").read_text()
    for example in blocks(page, "text"):
        assert_shown(example, output)
    reports = [Path("tutorial/results", name, "public-report.html") for name in HOSPITALS]
    assert len({report.read_bytes() for report in reports}) == 1

    # The last paragraph: without one of its rows, ana is asked for consent.
    rows = Path("tutorial/ana.csv").read_text().splitlines(keepends=True)
    write("tutorial/ana.csv", "".join(rows[:-1]))
    node_lines = [line for line in commands(page) if line.startswith("p2p-gnb node")]
    nodes = [shell(line, "tutorial") for line in node_lines]
    said = [finish(node, status=4) for node in nodes]
    assert "--allow rows-" in said[0]


def test_the_tutorials_script_overwrites_no_table():
    write("ben.csv", "real rows")
    script = [sys.executable, ROOT / "scripts/make_tutorial_data.py"]
    assert subprocess.run(script, capture_output=True).returncode == 1
    assert Path("ben.csv").read_text() == "real rows" and not Path("ana.csv").exists()


def test_three_nodes_on_one_machine(shell):
    (script,) = blocks(section("docs/machines.md", "Three nodes on one machine"), "sh")
    shutil.copytree(ROOT / "scripts", "p2p-gnb/scripts")
    write("trial/script.sh", on_free_ports(script))
    output = output_of(shell("sh -e script.sh", "trial"))
    assert all(f"[{name}] done:" in output for name in HOSPITALS)
    models = [Path("trial/results", name, "model.json") for name in HOSPITALS]
    assert len({model.read_bytes() for model in models}) == 1


def test_three_machines_from_nothing_to_a_shared_model(shell):
    steps = section("docs/machines.md", "Three nodes on three machines")
    keygen, init, node = commands(steps)
    (check,) = commands(section("docs/machines.md", "Checking before the day"))
    assert len(commands(section("docs/machines.md"))) == 12  # the rest are on one machine
    make_tutorial_tables()
    entries = ""
    for name in HOSPITALS:
        write(f"{name}/patients.csv", Path(f"{name}.csv").read_bytes())
        line = keygen.replace("ana.example.org:5555", f"127.0.0.1:{free_port()}")
        entries += shell(line.replace("ana", name), name).communicate()[0]
    finish(shell(init, "ana"))
    config = Path("ana/peers.yaml").read_text() + entries
    for name in HOSPITALS:
        write(f"{name}/peers.yaml", config)
    for process in [shell(check.replace("ana", name), name) for name in HOSPITALS]:
        finish(process)

    nodes = []
    for name in reversed(HOSPITALS):
        nodes.append(shell(node.replace("ana", name), name))
        wait_for_log(f"{name}/results", "read:")
    for process in nodes:
        finish(process)
    assert len({Path(name, "results/model.json").read_bytes() for name in HOSPITALS}) == 1
    (verify,) = commands(section("docs/files.md"))
    assert_shown(blocks(section("docs/files.md"), "text")[0], output_of(shell(verify, "ben")))

    # The same rows from other sources; `check` reads as `node` does.
    rows = pd.read_csv("ana.csv")
    Path("ana/exports/january").mkdir(parents=True)
    rows.to_csv("ana/exports/january/2024-01.csv.gz", index=False)
    with closing(sqlite3.connect("ana/clinic.db")) as database:
        rows.to_sql("patients", database)
    for line in commands(section("docs/tables.md", "Large sites")):
        if "--dask" not in line:
            finish(shell(line.replace("p2p-gnb node", "p2p-gnb check"), "ana"))


def test_a_standing_federation_as_typed(shell):
    page = on_free_ports(section("docs/standing.md"))
    setup, serving, proposing, answering = blocks(page, "sh")
    shutil.copytree(ROOT / "scripts", "p2p-gnb/scripts")
    write("trial/setup.sh", setup)
    finish(shell("sh -e setup.sh", "trial"))
    nodes = [shell(line, "trial") for line in serving.splitlines()]
    proposal = shell(proposing, "trial")
    study = proposal.stdout.readline().strip()
    output = ""
    for name in HOSPITALS:
        wait_for_log(f"trial/{name}", "stat proposed it")
        lines = answering.replace("ID", study[:6]).replace("ana", name).splitlines()
        for line in lines if name == "ana" else lines[-1:]:
            output += output_of(shell(line, "trial"))
    assert_shown(blocks(page, "text")[0], output)
    finish(proposal)
    path = Path("trial/study.yaml")
    path.write_text(path.read_text().replace("naive-bayes", "logistic"))
    revised = shell(proposing, "trial").communicate(timeout=120)[0].split()[0]
    assert read_json("trial/results", revised, "model.json")["kind"] == "logistic"
    for node in nodes:
        node.terminate()
        finish(node, 130)


def test_the_commands_for_a_proxy(shell, proxy, start):
    sites = Sites("ana", "ben", "hub", relays=["hub"], dial_out=["ana", "ben"])
    Path("ana.csv").rename("patients.csv")
    others = [start(*sites.node(name)) for name in ("hub", "ben")]
    url = proxy("http").format(proxies.LOGIN)
    page = section("docs/networks.md")
    lines = [line.replace("http://proxy.example.org:3128", url) for line in commands(page)]
    output = "".join(output_of(shell(line)) for line in lines)
    assert_shown(blocks(page, "text")[0], output)
    for other in others:
        finish(other)
    assert Path("results/model.json").read_bytes() == Path("ben/model.json").read_bytes()


@posix_only
def test_the_systemd_units_fit_the_statuses_that_a_node_ends_with(shell):
    relay, site = blocks(section("docs/machines.md"), "ini")
    Sites("ana", "ben", "hub", relays=["hub"])
    Path("ana.csv").rename("patients.csv")

    def listed(unit, key):
        return re.search(f"{key}=(.*)", unit)[1].split()

    (standing,) = blocks(section("docs/standing.md"), "ini")
    for unit in (relay, standing, site):
        line = " ".join(listed(unit, "ExecStart")).removeprefix("/opt/p2p-gnb/bin/")
        node = shell(f"{line} --out out{len(unit)}")
        wait_for_log(f"out{len(unit)}", "start:")
        node.terminate()
        assert str(node.wait()) in listed(unit, "SuccessExitStatus")
        if shutil.which("systemd-analyze"):
            path = write("a.service", unit.replace("/opt/p2p-gnb", sys.prefix)).absolute()
            said = subprocess.run(["systemd-analyze", "verify", path], capture_output=True).stderr
            assert b"a.service" not in said
    assert str(shell(f"{line} --timeout 0.1s").wait()) in listed(site, "RestartPreventExitStatus")
    assert listed(site, "Restart") == ["on-failure"]  # on-abnormal ignores a crash's status


def test_the_readme_shows_what_the_demo_prints_and_logs():
    _, printed, separate, logged = blocks(section("README.md"), "text")
    demo = run("local", "--dataset", "iris", "--config", ROOT / "peers.yaml")
    assert_shown(printed, demo.stdout)
    assert_shown(logged.replace("[peer-2]", "...[peer-2]"), run("logs", "results").stdout)
    tested = commands(section("docs/machines.md", "Three nodes on three machines"))
    assert [line.partition("#")[0].strip() for line in separate.splitlines()] == tested


def test_the_readmes_commands(shell):
    make_tutorial_tables()
    lines = commands(section("README.md"))
    assert lines
    for line in lines:
        finish(shell(line))


@pytest.mark.parametrize("name", ["commands", "tables", "studies", "regression", "prediction"])
def test_a_pages_commands_print_what_it_shows(shell, name):
    make_tutorial_tables()
    page = section(f"docs/{name}.md")
    output = ""
    for line in commands(page):
        if not line.startswith("p2p-gnb node"):  # tested with three machines, above
            output += output_of(shell(line))
    if name == "tables":
        output += Path("peers.yaml").read_text()
    assert_shown(blocks(page, "text")[0], output)


def strokes(seed):
    rng = np.random.default_rng(seed)
    age, state = rng.normal(70, 11, 600).round(), rng.choice([*"DFU"], 600, p=[0.3, 0.5, 0.2])
    end = rng.weibull(0.5, 600) * 400 / np.exp(0.08 * (age - 70) + 2 * (state != "F"))
    days = np.ceil(np.minimum(end, rng.uniform(150, 220, 600)))
    frame = pd.DataFrame({"AGE": age, "RSBP": rng.normal(160, 25, 600).round(), "RCONSC": state})
    frame = frame.assign(SEX=rng.choice([*"FM"], 600), RXASP=rng.choice([*"NY"], 600))
    frame = frame.assign(ID14=(end <= 14) * 1, DIED=(end <= days) * 1, TD=days)
    frame.loc[0, "TD"] = np.nan
    return frame


def test_a_whole_study_in_one_run(shell):
    page = (ROOT / "docs/studies.md").read_text()
    config, command = re.search(
        r"(?s)## A whole study.*?```yaml\n(.*?)```.*?`(p2p.*?)`", page
    ).groups()
    tables = {name: strokes(seed) for seed, name in enumerate(["ana", "ben", "cleo"])}
    for name, table in tables.items():
        write(f"{name}/table.csv", table.to_csv(index=False))
        run("keygen", name, cwd=name)
        config = config.replace(f"{name}.example.org:5555", f"127.0.0.1:{free_port()}")
        config = config.replace("p2pgnb1-...", Path(name, f"{name}.pub").read_text().strip(), 1)
    assert "example.org" not in config
    for name in tables:
        write(f"{name}/peers.yaml", config)
    lines = {name: command.replace("NAME", name).replace("TABLE", "table.csv") for name in tables}
    for node in [shell(line, name) for name, line in lines.items()]:
        finish(node)
    assert len({Path(name, "results/public-report.html").read_bytes() for name in tables}) == 1
    run("verify", "results", "--config", "peers.yaml", cwd="cleo")

    def table(name):
        return pd.read_csv(f"ben/results/{name}/table.csv", index_col=0)

    rows = pd.concat(tables).dropna()
    x = np.column_stack(
        [rows.AGE, rows.RSBP, rows.SEX == "M", *(c == rows.RCONSC for c in "DU"), rows.RXASP == "Y"]
    )
    assert table("cohort")["mean"]["AGE"].iloc[0] == pytest.approx(rows.AGE.mean())
    odds = sm.Logit(rows.ID14, sm.add_constant(x)).fit(disp=0)
    np.testing.assert_allclose(table("odds").estimate, odds.params, rtol=1e-6)
    for name in ("bayes", "logistic", "trees"):
        metrics = read_json("ben/results", name, "metrics.json")
        assert metrics["rows"] == len(rows) and metrics["roc_auc"] > 0.65
    curve = sm.SurvfuncRight(rows.TD, rows.DIED)
    time, survival = table("curves").query("time < 150").loc["all", ["time", "survival"]].iloc[-1]
    expected = curve.surv_prob[time >= curve.surv_times][-1]  # nobody is censored so soon
    assert survival == pytest.approx(expected, abs=5e-4)  # min_count leaves three digits
    sites = rows.index.get_level_values(0)
    hazards = sm.PHReg(rows.TD.to_numpy(), x, rows.DIED, strata=sites, ties="efron").fit()
    np.testing.assert_allclose(table("hazards").estimate, hazards.params, rtol=1e-6)


def test_an_observational_paper_as_typed(shell):
    page = section("docs/observational.md")
    make_tables, command = blocks(page, "sh")
    shutil.copytree(ROOT / "scripts", "p2p-gnb/scripts")
    write("paper/paper.yaml", blocks(page, "yaml")[0])
    finish(shell(make_tables, "paper"))
    output = output_of(shell(command, "paper"))
    assert_shown(blocks(page, "text")[0], output)
    assert "warning" not in output

    report = Path("paper/results/ana/public-report.html").read_text()
    parts = ["Flow of patients", "Side by side", "SMD", "Splines", "Overlap", "FMI", "by site"]
    places = [report.index(part, report.index("<body")) for part in parts]
    assert places == sorted(places)

    rows = pd.concat({name: pd.read_csv(f"paper/{name}.csv") for name in HOSPITALS}, names=["site"])
    older = rows.reset_index("site").query("age >= 70").assign(y=lambda t: (t.died == "yes") * 1)
    terms = "drug + age + sex + stage + diabetes + pressure + site"
    expected = sm.Logit.from_formula(f"y ~ {terms}", older).fit(disp=0)
    found = pd.read_csv("paper/results/ben/older/table.csv", index_col="term").loc["drug=yes"]
    assert found.estimate == pytest.approx(expected.params["drug[T.yes]"], abs=1e-7)
    assert found.std_error == pytest.approx(expected.bse["drug[T.yes]"], abs=1e-7)


RHC = """schema:
  label: dth30
  classes: [No, Yes]
  outcomes: [days, {name: death, categories: [No, Yes]}]
  features:
    - {name: rhc, categories: [No RHC, RHC]}
    - age
    - {name: sex, categories: [Female, Male]}
    - {name: ca, categories: [No, Yes, Metastatic], reference: No}
    - {name: dnr1, categories: [No, Yes]}
    - aps1
    - surv2md1
    - meanbp1
    - pafi1
    - urin1
"""
IN_RHC = {
    "pressure]": "pressure, surv2md1, pafi1]",
    "stage, diabetes": "ca, dnr1, aps1",
    "albumin": "urin1",
    "drug": "rhc",
    "pressure": "meanbp1",
    "ward}": "site}",
    "time: days": "time: days, event: death",
}


@pytest.mark.skipif(not DATA.exists(), reason="needs the real data")
def test_the_same_paper_on_real_patients_at_five_nodes_under_the_default_guard():
    study = blocks(section("docs/observational.md"), "yaml")[0].partition("study:")[2]
    study = re.sub(r"  min_count: .*\n", "", study)
    for invented, real in IN_RHC.items():
        study = study.replace(invented, real)
    rows = pd.read_csv(DATA / "rhc/rhc.csv.gz")
    Hospitals({name: rows[i::5] for i, name in enumerate("abcde")}, RHC).run(f"study:{study}")

    def effect(name):
        return pd.read_csv(f"c/{name}/table.csv", index_col="term").estimate["rhc=RHC"]

    assert read_json("c/settings.json")["settings"]["privacy"]["min_count"] == 3
    assert len({Path(name, "public-report.html").read_bytes() for name in "abcde"}) == 1
    assert effect("crude") == pytest.approx(0.327646, abs=1e-5)  # R's glm
    rows = rows.assign(y=(rows.dth30 == "Yes") * 1, site=rows.index % 5)
    model = "y ~ rhc + age + sex + ca + dnr1 + aps1 + surv2md1 + meanbp1 + pafi1 + C(site)"
    for name, subgroup in {"younger": "age < 70", "older": "age >= 70"}.items():
        expected = sm.Logit.from_formula(model, rows.query(subgroup)).fit(disp=0)
        assert effect(name) == pytest.approx(expected.params["rhc[T.RHC]"], abs=1e-7)


def test_the_readmes_table_is_what_its_command_prints():
    readme = (ROOT / "README.md").read_text()
    (options,) = re.findall(r"(?m)^scripts/launch_local.sh (--.* --alone)", readme)
    said = run("local", *options.split()).stdout
    printed = re.findall(r"(?m)^peer-\d[ \d]+ (\S+) +(\S+) +\D+$", said)
    shown = re.findall(r"(?m)^\| peer-\d \| (\S+) \| (\S+) \| better", readme)
    assert len(printed) == len(shown) == 5
    # Trees draw secret samples, so no two runs agree in the last digits.
    alone, together = np.array(printed, float).mean(axis=0)
    np.testing.assert_allclose([alone, together], np.array(shown, float).mean(axis=0), atol=0.005)
    assert together > alone


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page).lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]*)', prose_of(page)):
        target, _, anchor = link.partition("#")
        linked = page.parent / target if target else page
        assert linked.exists(), link
        if anchor:
            assert anchor in anchors_of(linked), link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_scripts_and_tests_that_a_page_names_exist(page):
    for path in re.findall(r"\b(?:scripts|tests)/[\w/]+\.(?:py|sh)\b", page.read_text()):
        assert (ROOT / path).exists(), path
