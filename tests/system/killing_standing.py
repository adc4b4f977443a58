"""A standing federation of real processes, in which a random peer gets SIGKILL during each study.

From tests/: python -m system.killing_standing COUNT
Half the kills are among sites that dial out to a relay, and half on a ring.
"""

import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from support import forked
from support.commands import read_json, wait_until
from support.standing import STUDY, StandingSites

SITES = ("ana", "ben", "cleo", "dev")
TRUST = ("--trust", "stat")
LONGEST_S = 0.5  # from a proposal to the kill, which is about the time that two studies take


def kill_during_studies(kills, relay, seed):
    """Return where each kill landed. Every approved study must run once, and no other ever."""
    draw, landings = random.Random(seed), Counter()
    with StandingSites(SITES, relay, "timeout: 30s\n") as sites:
        sites.serve(more=TRUST)
        unapproved = sites.propose(STUDY.replace("age, flag", "age, dose"))
        studies = [sites.propose(STUDY)]
        sites.approve(studies[0])
        sites.results(STUDY)
        sites.approve(unapproved, *SITES[1:])
        for number in range(kills):
            texts = [
                f"{STUDY}model: {{kind: {kind}}} # {number}" for kind in ("naive-bayes", "logistic")
            ]
            with sites.client("stat") as analyst:
                pair = [sites.propose_in(analyst, text) for text in texts]
            time.sleep(draw.uniform(0, LONGEST_S))
            victim = draw.choice(sites.names)
            sites.kill(victim)
            landings[_stage(victim, pair)] += 1
            time.sleep(draw.choice([0, 0.3]))
            sites.serve(victim, more=TRUST)
            for text in texts:
                sites.results(text)
            studies += pair
        wait_until(lambda: not list(Path().glob("*.state/runs/*")))

    runs = set()
    for study in studies:
        receipt = read_json("results", study, "receipt.json")
        runs.add(receipt["run"])
        for name in SITES:
            own = read_json(name, study, "receipt.json")
            assert own["complete"] and own["run"] == receipt["run"], (seed, name, study)
            for file in (*receipt["digests"], "public-report.html"):
                assert (
                    Path(name, study, file).read_bytes()
                    == Path("results", study, file).read_bytes()
                )
    assert len(runs) == len(studies) and all(sites.runs(name) == runs for name in SITES), seed
    assert not list(Path().glob(f"*/{unapproved}"))
    return landings


def _stage(victim, studies):
    """Return how far the victim's run had got, by the last line of its log."""
    if victim not in SITES:
        return "an analyst or a relay"
    logs = [path for study in studies for path in Path(victim, study).glob("node.log")]
    unfinished = [text for text in map(Path.read_text, logs) if " done: " not in text]
    if not unfinished:
        return "a site between runs"
    if " signed: " in unfinished[0]:
        return "a site that had signed"
    return "a site in a run" if " joined: " in unfinished[0] else "a site before its run"


if __name__ == "__main__":
    # Each peer imports this file again, which should not take longer than a study.
    forked.PRELOADED += ["pandas", "pytest", "sklearn.datasets", "sklearn.naive_bayes"]
    landings = Counter()
    for seed in range(int(sys.argv[1]) // 10):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            landings += kill_during_studies(10, relay=seed % 2, seed=seed)
    print(dict(landings))
