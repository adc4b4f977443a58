"""Real peers, one of which gets SIGKILL and is started again.

python tests/killing.py COUNT
python tests/killing.py study
"""

import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path

import forked
from support import (
    ALL_TRAIN,
    COMMAND,
    IRIS_X,
    IRIS_Y,
    Sites,
    each,
    read_json,
    run,
    wait_for_log,
    write,
    write_rows,
)

NAMES = ("ana", "ben", "cleo", "dev")

# Runs a node that kills itself just before or just after its Nth write to the journal.
DYING = """
import os, sys
from p2p_gnb import cli
from p2p_gnb.ring.journal import Journal
left, write = int(sys.argv.pop(1)), Journal.write
def countdown():
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
def dying(self, entries):
    if entries:
        countdown()
        write(self, entries)
        countdown()
Journal.write = dying
cli.main()
"""


STUDY = """
evaluation: {folds: 2}
privacy: {min_count: 6}
study:
  - {name: bayes, kind: naive-bayes, features: [x0, x1]}
  - {name: thin, kind: naive-bayes, outcome: rare}
  - {name: rounds, kind: logistic, features: [x2], max_rounds: 3}
"""


def kill_and_restart(seed, step=None):
    """Kill at the given step, or else at a random moment. Return what the restart did."""
    sites = Sites(*NAMES, settings=ALL_TRAIN + "timeout: 8s\n")
    ending = _with_a_kill(sites, seed, step, 0)
    sites.assert_pooled()
    return ending


def kill_in_a_study(step):
    """One analysis is refused, and the others must end, on mended rows, as if nobody was killed."""
    sites, x = Sites(*NAMES[:3], settings=STUDY + "timeout: 8s\n"), IRIS_X.copy()
    rare = "x2], outcomes: [{name: rare, aliases: [x3], categories: [0.0, 1.0]}]"
    write("peers.yaml", sites.text.replace("x2, x3]", rare))
    x[5:50, 1], x[:, 3] = float("nan"), IRIS_X[:, 0] > 7.5
    tables = [write_rows(f"{n}.csv", x[sites.rows(n)], IRIS_Y[sites.rows(n)]) for n in sites.names]
    ending = _with_a_kill(sites, step, step, 4)
    run("local", *each("--site", tables), "--config", "peers.yaml", status=4)
    unbroken = read_json("results/ana/receipt.json")["digests"]
    assert len(unbroken) == 6
    for name in sites.names:
        digests = {file: sha256(Path(name, file).read_bytes()).hexdigest() for file in unbroken}
        assert read_json(name, "receipt.json")["digests"] == digests == unbroken
    return ending


def _with_a_kill(sites, seed, step, status):
    rng, names = random.Random(seed), sites.names
    victim, processes = rng.choice(names), []

    def start(name, command=COMMAND):
        processes.append(forked.start(sites.node(name, "--state", f"{name}.state"), command))
        return processes[-1]

    try:
        others = [start(name) for name in names if name != victim]
        if step is None:  # the run itself is brief, so aim at it and not at Python starting up
            for name in set(names) - {victim}:
                wait_for_log(name, "read:")
            first = start(victim)
            wait_for_log(victim, "start:")
            time.sleep(rng.uniform(0, 0.06))
            first.kill()
        else:
            first = start(victim, [sys.executable, "-c", DYING, str(step)])
        killed = first.wait(60) != status
        log = Path(victim, "node.log")
        over = (
            Path(victim, "report.html").exists()
            and Path(f"{victim}.state/journal").stat().st_size < 80
        )
        if killed and not over:  # a peer that had ended would begin another run
            others.append(start(victim))
        assert [process.wait(60) for process in others] == [status] * len(others), f"seed {seed}"
        assert len({read_json(name, "receipt.json")["run"] for name in names}) == 1
        assert not [*Path().glob("*/previous/*/**/*.json")], "the run was started over"
        return "had ended" if over else "resumed" if " resumed: " in log.read_text() else "began"
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    endings = Counter()
    study = sys.argv[1] == "study"
    kill = kill_in_a_study if study else kill_and_restart
    while (
        endings["had ended"] < 10
        if study
        else endings["began"] + endings["resumed"] < int(sys.argv[1])
    ):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            endings[kill(endings.total())] += 1
    print(dict(endings))
