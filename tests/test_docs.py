"""The manual's commands, typed as they stand. Only example hosts are replaced, by loopback."""

import os
import re
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import ROOT, finish, free_port, run, wait_for_log, write

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [line for block in blocks for line in block.splitlines() if line.startswith("p2p-gnb ")]


def patients(path, seed):
    rng = np.random.default_rng(seed)
    ill = rng.integers(2, size=80)
    frame = pd.DataFrame({"id": np.arange(80), "age": rng.normal(50 + 9 * ill, 9).round()})
    frame = frame.assign(smokes=rng.choice(["yes", "no"], 80), disease=np.array(["no", "yes"])[ill])
    write(path, frame.to_csv(index=False))
    return frame


@pytest.fixture
def shell(start):
    def shell(line, folder="."):
        assert "example.org" not in line
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return start(
            f"exec {line}", command=["sh", "-c"], cwd=folder, env=os.environ | {"PATH": path}
        )

    return shell


def test_three_machines_from_nothing_to_a_shared_model(shell):
    keygen, init, node, check = commands("docs/machines.md")
    names, entries = ["ana", "ben", "cleo"], ""
    for seed, name in enumerate(names):
        patients(f"{name}/patients.csv", seed)
        line = keygen.replace("ana.example.org:5555", f"127.0.0.1:{free_port()}")
        entries += shell(line.replace("ana", name), name).communicate()[0]
    finish(shell(init, "ana"))
    config = Path("ana/peers.yaml").read_text() + entries
    for name in names:
        write(f"{name}/peers.yaml", config)
    for process in [shell(check.replace("ana", name), name) for name in names]:
        finish(process)

    nodes = []
    for name in reversed(names):
        nodes.append(shell(node.replace("ana", name), name))
        wait_for_log(f"{name}/results", "read:")
    for process in nodes:
        finish(process)
    assert len({Path(name, "results/model.json").read_bytes() for name in names}) == 1
    for line in commands("docs/results.md") + commands("docs/tables.md"):
        finish(shell(line, "ben"))

    # The same rows from other sources; `check` reads as `node` does.
    rows = patients("ana/exports/january/2024-01.csv", 0)
    Path("ana/exports/january/2024-01.csv").unlink()
    rows.to_csv("ana/exports/january/2024-01.csv.gz", index=False)
    with closing(sqlite3.connect("ana/clinic.db")) as database:
        rows.to_sql("patients", database)
    for line in commands("docs/large-sites.md"):
        if "--dask" not in line:
            finish(shell(line.replace("p2p-gnb node", "p2p-gnb check"), "ana"))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/commands.md",
        "docs/studies.md",
        "docs/describing.md",
        "docs/cohort.md",
        "docs/regression.md",
        "docs/trees.md",
    ],
)
def test_commands_on_one_machine(shell, page):
    for seed, name in enumerate(["patients", "ana", "ben", "cleo"]):
        patients(f"{name}.csv", seed)
    assert commands(page)
    for line in commands(page):
        finish(shell(line))


def test_the_readmes_table_is_what_its_command_prints():
    readme = (ROOT / "README.md").read_text()
    (options,) = re.findall(r"(?m)^scripts/launch_local.sh (--.*)", readme)
    printed = re.findall(
        r"(?m)^(peer-\d)[ \d]+ (\S+) +(\S+) +(better.*)", run("local", *options.split()).stdout
    )
    assert len(printed) == 5 and all(f"| {' | '.join(row)} |" in readme for row in printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [heading.replace(" ", "-").rstrip("?") for heading in headings]
