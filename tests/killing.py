"""Real peers, one of which gets SIGKILL and is started again.

python tests/killing.py COUNT
"""

import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import ALL_TRAIN, COMMAND, Sites, read_json, wait_for_log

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


def kill_and_restart(seed, step=None):
    """Kill at the given step, or else at a random moment. Return what the restart did."""
    rng, sites = random.Random(seed), Sites(*NAMES, settings=ALL_TRAIN + "timeout: 8s\n")
    victim, processes = rng.choice(NAMES), []

    def start(name, command=COMMAND):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes.append(
            subprocess.Popen([*command, *sites.node(name, "--state", f"{name}.state")], **quiet)
        )
        return processes[-1]

    try:
        others = [start(name) for name in NAMES if name != victim]
        if step is None:  # the run itself is brief, so aim at it and not at Python starting up
            for name in set(NAMES) - {victim}:
                wait_for_log(name, "read:")
            first = start(victim)
            wait_for_log(victim, "start:")
            time.sleep(rng.uniform(0, 0.06))
            first.kill()
        else:
            first = start(victim, [sys.executable, "-c", DYING, str(step)])
        killed = first.wait(60) != 0
        log = Path(victim, "node.log")
        over = (
            Path(victim, "report.html").exists()
            and Path(f"{victim}.state/journal").stat().st_size < 80
        )
        if killed and not over:  # a peer that had ended would begin another run
            others.append(start(victim))
        assert [process.wait(60) for process in others] == [0] * len(others), f"seed {seed}"
        sites.assert_pooled()
        assert len({read_json(name, "receipt.json")["run"] for name in NAMES}) == 1
        assert not [*Path().glob("*/previous/*/model.json")], "the run was started over"
        return "had ended" if over else "resumed" if " resumed: " in log.read_text() else "began"
    finally:
        for process in processes:
            process.kill()
            process.wait()


if __name__ == "__main__":
    endings = Counter()
    while endings["began"] + endings["resumed"] < int(sys.argv[1]):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            endings[kill_and_restart(seed=endings.total())] += 1
    print(dict(endings))
