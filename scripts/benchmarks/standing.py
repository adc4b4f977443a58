"""A standing federation of five sites and an analyst: its speed, memory and idle CPU.

Memory and CPU time are read from /proc, so this part needs Linux.
"""

import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from timing import COMMAND, FIRST_PORT, RIVALS, Timing, show, tables_in, timed

import p2p_gnb

STUDIES = 200
IDLE_S = 20
ANALYST = "stat"


class Standing:
    """The files of a federation in `folder`, and its analyst's proposals."""

    def __init__(self, folder: Path, workload: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder = folder
        self.tables = {f"s{i}": tables for i, tables in enumerate(tables_in(workload))}
        self._revisions = count(1)
        peers = "peers:\n"
        for i, name in enumerate(self.tables):
            peers += self.output("keygen", name, "--address", f"127.0.0.1:{FIRST_PORT + i}")
        peers += self.output("keygen", ANALYST, "--analyst")
        (folder / "peers.yaml").write_text(peers)
        features = self.tables["s0"][0].read_text().partition("\n")[0].split(",")
        features.remove("label")
        self._schema = f"{{label: label, classes: [0, 1, 2], features: [{', '.join(features)}]}}"

    def output(self, *arguments: object) -> str:
        command = [*COMMAND, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, check=True)
        return done.stdout

    def options(self, name: str) -> dict[str, Path]:
        own = self.folder / name
        config = self.folder / "peers.yaml"
        return {"key": own.with_suffix(".key"), "config": config, "state": own / "state"}

    def flags(self, name: str) -> list[str]:
        return [f"--{option}={value}" for option, value in self.options(name).items()]

    @contextmanager
    def serving(self) -> Iterator[list[int]]:
        """Start every node, have the sites approve one study, and yield the sites' process ids."""
        with ExitStack() as stack:
            pids = []
            for name in (*self.tables, ANALYST):
                command = [*COMMAND, "serve", *self.flags(name), f"--out={self.folder / name}/out"]
                if name != ANALYST:
                    train, test = self.tables[name]
                    command += [f"--data={train}", f"--test={test}", f"--trust={ANALYST}"]
                process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
                stack.callback(process.terminate)
                pids.append(process.pid)
            first = self.revision()
            study = self.output("propose", first, *self.flags(ANALYST), "--no-wait").strip()
            for name in self.tables:
                while study not in self.output("studies", *self.flags(name)):
                    time.sleep(0.1)
                self.output("approve", study, *self.flags(name))
            self.output("propose", first, *self.flags(ANALYST))
            yield pids[:-1]

    def revision(self) -> Path:
        """Write a study that differs from all before it, and return its path."""
        path = self.folder / "study.yaml"
        model = f"{{kind: naive-bayes, var_smoothing: {next(self._revisions)}e-9}}"
        path.write_text(f"schema: {self._schema}\nmodel: {model}\n")
        return path

    def from_python(self) -> Timing:
        path = self.revision()
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            results = p2p_gnb.propose(path, out=self.folder / "results", **self.options(ANALYST))
        seconds = time.perf_counter() - began
        if results["model"].metrics["accuracy"] < 0.9:
            sys.exit("the standing federation gave a wrong model")
        return Timing(seconds, 0, b"")

    def from_the_command(self) -> Timing:
        out = f"--out={self.folder / 'results'}"
        return timed([*COMMAND, "propose", self.revision(), *self.flags(ANALYST), out])


def _memory_mb(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def _cpu_s(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def measure(work: Path, workload: Path, python: Path, runs: int) -> None:
    """Time revisions against MPyC's whole job, and then measure memory and idle CPU."""
    standing = Standing(work, workload)
    with standing.serving() as pids:
        for _ in range(4):
            standing.from_python()
        after_five = [_memory_mb(pid) for pid in pids]

        def compare(title: str) -> None:
            timings: dict[str, list[Timing]] = {"Python": [], "command": [], "mpyc": []}
            for _ in range(runs):
                for tool, job in (
                    ("Python", standing.from_python),
                    ("command", standing.from_the_command),
                    ("mpyc", lambda: timed([python, RIVALS / "mpyc_gnb.py", workload])),
                ):
                    time.sleep(0.2)  # so that the last job's tidying up is not timed
                    timings[tool].append(job())
            print(f"from proposal to results, {title}:")
            show(timings, "mpyc")

        compare("after 5 studies")
        for _ in range(STUDIES - 5 - 2 * runs):
            standing.from_python()
        then, now = max(
            zip(after_five, map(_memory_mb, pids), strict=True), key=lambda mb: mb[1] / mb[0]
        )
        print(f"the site that grew most: {then:.1f} MB after 5 studies, {now:.1f} after {STUDIES}")
        compare(f"after {STUDIES} studies")

        time.sleep(2)
        before = [_cpu_s(pid) for pid in pids]
        time.sleep(IDLE_S)
        used_s = max(_cpu_s(pid) - start for pid, start in zip(pids, before, strict=True))
        print(f"idle, the busiest site used {100 * used_s / IDLE_S:.2f}% of a core")
