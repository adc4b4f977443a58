"""Time p2p-gnb and its rivals in turn on the same files, and check that their answers agree.

    python scripts/benchmarks/benchmark.py [small many wide tall peers rows] [--runs 5] [--flower]
    python scripts/benchmarks/benchmark.py [regression cox logistic]
    python scripts/benchmarks/benchmark.py [methods | fixed weights treatment random ...]
    python scripts/benchmarks/benchmark.py [sums distance averaging resuming standing]
    python scripts/benchmarks/benchmark.py [large adult tree-rows]
    python scripts/benchmarks/benchmark.py small many wide tall --against CHECKOUT

The rivals are installed in an environment of their own, under --work. `peers` and `rows` are
p2p-gnb alone, at scale. With --against, the only rival is another checkout of p2p-gnb, such as a
release. Everything stays on loopback.
"""

import argparse
import compileall
import csv
import itertools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import methods
import standing
import sums
import trees
from timing import COMMAND, FIRST_PORT, RIVALS, Timing, show, tables_in, timed

ROOT = Path(__file__).resolve().parents[2]

WORKLOADS = {
    "small": "--sites 5",
    "many": "--sites 50 --rows 500",
    "wide": "--sites 5 --rows 10000 --features 784 --classes 10",
    "tall": "--sites 4 --rows 2000000 --features 20",
}
FAMILIES = {f: f"kind: regression, family: {f}" for f in ("binomial", "gaussian", "poisson")}
REGRESSIONS = {  # the workload's options, and each family's entry
    "regression": ("--classes 2", FAMILIES),
    "cox": ("--classes 2 --survival", {"cox": "kind: cox, time: days"}),
}
PHASES = ("read", "joined", "model", "metrics", "done")


class Bench:
    def __init__(self, work: Path) -> None:
        self.work, self.out = work, work / "out"
        self.python = work / "rivals" / "bin" / "python"
        ready, wanted = work / "rivals" / "ready", (RIVALS / "requirements.txt").read_text()
        if not ready.exists() or ready.read_text() != wanted:
            subprocess.run([sys.executable, "-m", "venv", work / "rivals"], check=True)
            install = "-m", "pip", "install", "-q", "-r", RIVALS / "requirements.txt"
            subprocess.run([self.python, *install], check=True)
            ready.write_text(wanted)
        for folder in (ROOT / "p2p_gnb", RIVALS):  # as any installed package would be
            compileall.compile_dir(folder, quiet=1)

    def workload(self, options: str) -> Path:
        folder = self.work / options.replace(" ", "").strip("-")
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            subprocess.run(
                [self.python, RIVALS / "make_workload.py", folder, *options.split()], check=True
            )
            (folder / "ready").touch()
        return folder

    def local(self, tables: list[tuple[Path, Path]], *more: object) -> Timing:
        shutil.rmtree(self.out, ignore_errors=True)
        sites = [word for train, test in tables for word in ("--site", train, "--test", test)]
        return timed([*COMMAND, "local", *sites, "--label", "label", "--out", self.out, *more])

    def nodes(
        self, tables: Sequence[tuple[Path, Path | None]], model: str = "", detour: int = 0
    ) -> Timing:
        """Time one `p2p-gnb node` for each table, with the schema of the last `local` run.

        The analysis is also that run's, unless `model` gives another. `min_count` has its default
        for nodes. Each peer adds `detour` to the ports that it dials: see `sums.detours`.
        """
        folder = self.work / "keys"
        folder.mkdir(exist_ok=True)
        drafted = re.sub(r"(?m)^privacy:.*\n( .*\n)*", "", (self.out / "peers.yaml").read_text())
        end = re.search("\n(model|study):", drafted).start() if model else None
        names, commands = [f"s{i}" for i in range(len(tables))], []
        for name in names:
            if not (folder / f"{name}.pub").exists():
                subprocess.run([*COMMAND, "keygen", name], cwd=folder, capture_output=True)
        for me, (train, test) in zip(names, tables, strict=True):
            text = "peers:\n"
            for i, name in enumerate(names):
                port = FIRST_PORT + i + (0 if name == me else detour)
                text += f"  - name: {name}\n    address: 127.0.0.1:{port}\n"
                text += f"    public_key: {(folder / f'{name}.pub').read_text()}"
            config = folder / f"{me}.yaml"
            config.write_text(f"{text}{drafted[drafted.index('quorum:') : end]}\n{model}")
            own = {"config": config, "key": folder / f"{me}.key", "data": train, "test": test}
            own |= {"out": self.out / me, "state": self.out / f"{me}.state"}
            commands.append([*COMMAND, "node", *(f"--{k}={v}" for k, v in own.items() if v)])
        shutil.rmtree(self.out)
        return timed(*commands)

    def answer(self) -> dict[str, Any]:
        folder = min(self.out.glob("*/model.json")).parent
        model, metrics = (
            json.loads((folder / f"{name}.json").read_text()) for name in ("model", "metrics")
        )
        return model | {"confusion": metrics["confusion_matrix"]}

    def logs(self) -> str:
        """Summarise the peers' logs: the median seconds in each phase, and median bytes sent."""
        rows = []
        for log in self.out.glob("*/node.log"):
            text = log.read_text()
            times = {
                e: datetime.fromisoformat(t)
                for t, e in re.findall(r"(?m)^(\S+) .*?\] (\w+):", text)
            }
            steps = itertools.pairwise(times[event] for event in ("start", *PHASES))
            sent = [
                int(re.findall(rf"{what}sent (\d+)", text)[0])
                for what in ("statistics; ", "left: ")
            ]
            rows.append([*((b - a).total_seconds() for a, b in steps), *sent])
        *seconds, in_sum, in_all = map(statistics.median, zip(*rows, strict=True))
        phases = ", ".join(f"{name} {s:.2f}" for name, s in zip(PHASES, seconds, strict=True))
        return f"seconds: {phases}; bytes sent: {in_sum:,.0f} for statistics, {in_all:,.0f} in all"


def assert_agree(ours: dict[str, Any], theirs: dict[str, Any], name: str) -> None:
    pairs = [
        zip(*map(itertools.chain.from_iterable, (ours[k], theirs[k])), strict=True)
        for k in ("theta", "var")
    ]
    close = all(abs(a - b) <= 1e-9 * (1 + abs(b)) for a, b in itertools.chain(*pairs))
    if not close or ours["confusion"] != theirs["confusion"]:
        sys.exit(f"{name} gave a different answer")


def compare(bench: Bench, name: str, runs: int, rivals: list[str]) -> None:
    folder = bench.workload(WORKLOADS[name])
    timings: dict[str, list[Timing]] = {tool: [] for tool in ("local", "node", *rivals)}
    for _ in range(runs):
        timings["local"].append(bench.local(tables_in(folder)))
        ours, logs = bench.answer(), bench.logs()
        timings["node"].append(bench.nodes(tables_in(folder)))
        assert_agree(ours, bench.answer(), "node")
        for rival in rivals:
            timings[rival].append(timed([bench.python, RIVALS / f"{rival}_gnb.py", folder]))
            assert_agree(ours, json.loads(timings[rival][-1].printed.splitlines()[-1]), rival)
    print(f"{name}: a peer's {logs}")
    show(timings, "mpyc")


def compare_checkouts(bench: Bench, name: str, runs: int, other: Path) -> None:
    tables = tables_in(bench.workload(WORKLOADS[name]))
    compileall.compile_dir(other / "p2p_gnb", quiet=1)
    seconds: dict[tuple[str, Path], list[float]] = {}
    for run in range(runs):
        answers = []
        for checkout in (ROOT, other)[:: 1 if run % 2 else -1]:
            os.environ["PYTHONPATH"] = str(checkout)
            for tool, job in (("local", bench.local), ("node", bench.nodes)):
                seconds.setdefault((tool, checkout), []).append(job(tables).seconds)
            answers.append(bench.answer())
        assert_agree(*answers, str(other))
    del os.environ["PYTHONPATH"]
    for tool in ("local", "node"):
        ours, theirs = (statistics.median(seconds[tool, checkout]) for checkout in (ROOT, other))
        print(
            f"{name:<6}{tool:<6}{ours:7.3f} s against {theirs:.3f} s: {ours / theirs:.2f}",
            flush=True,
        )


def in_turn(
    bench: Bench, options: str, settings: str, rival: list[Any], runs: int
) -> Iterator[Any]:
    """Time `local`, `node` and a rival that pools the rows, `runs` times on a million rows.

    Yield the rival's answer after each run, and print the timings at the end.
    """
    folder = bench.workload(f"--sites 4 --rows 1250000 --features 20 {options}")
    tables, config = [train for train, _ in tables_in(folder)], bench.work / "model.yaml"
    config.write_text(settings)
    sites = [word for table in tables for word in ("--site", table)]
    timings: dict[str, list[Timing]] = {"local": [], "node": [], "pooled": []}
    for _ in range(runs):
        shutil.rmtree(bench.out, ignore_errors=True)
        more = "--label", "label", "--config", config, "--out", bench.out
        timings["local"].append(timed([*COMMAND, "local", *sites, *more]))
        timings["node"].append(bench.nodes([(table, None) for table in tables], settings))
        timings["pooled"].append(timed([bench.python, *rival, *tables]))
        yield json.loads(timings["pooled"][-1].printed)
    show(timings, "pooled")


def compare_regressions(bench: Bench, part: str, runs: int) -> None:
    """Time each regression in `part` against statsmodels, and check that the estimates agree."""
    # The label is 0 or 1, which suits every family. Both tools fit every row.
    options, entries = REGRESSIONS[part]
    for family, entry in entries.items():
        print(f"{family} regression:")
        settings, rival = f"model: {{{entry}, errors: model}}\n", RIVALS / "pooled_regression.py"
        for printed in in_turn(bench, options, settings, [rival, family], runs):
            with (bench.out / "s0" / "table.csv").open() as file:
                ours = [float(cell) for row in list(csv.reader(file))[1:] for cell in row[1:3]]
            theirs = itertools.chain(*zip(*printed, strict=True))
            if any(abs(a - b) > 1e-6 * abs(b) for a, b in zip(ours, theirs, strict=True)):
                sys.exit(f"statsmodels gave a different {family} regression")


def compare_logistic(bench: Bench, runs: int) -> None:
    """Time 5-fold logistic regression against scikit-learn. Each tool draws its own folds."""
    print("logistic, in five folds:")
    settings = "model: {kind: logistic}\nevaluation: {folds: 5}\n"
    for theirs in in_turn(bench, "--classes 2", settings, [RIVALS / "pooled_logistic.py"], runs):
        ours = json.loads((bench.out / "s0" / "metrics.json").read_text())
        if any(abs(ours[key] - value) > 1e-3 * value for key, value in theirs.items()):
            sys.exit("scikit-learn gave a different logistic model")


def scale_peers(bench: Bench) -> None:
    for peers in (5, 50, 256):
        timing = bench.local(tables_in(bench.workload(f"--sites {peers} --rows {10 * peers}")))
        print(f"{peers} peers: {timing.seconds:.1f} s; {bench.logs()}", flush=True)


def scale_rows(bench: Bench) -> None:
    """Print time and memory as one site's table grows to 20 million rows; the other is small."""
    train, test = tables_in(bench.workload(WORKLOADS["tall"]))[0]
    big, small = bench.work / "big.csv", bench.work / "small.csv"
    with test.open("rb") as file:
        header, *first = itertools.islice(file, 100)
    small.write_bytes(b"".join([header, *first]))
    for millions in (1, 2, 10, 20):
        with big.open("wb") as file:
            file.write(header)
            for path in (train, test) * 2 * millions:
                with path.open("rb") as part:
                    part.readline()
                    shutil.copyfileobj(part, file)
        jobs = {
            "naive Bayes": ([(big, test), (small, small)], ""),
            "describe": ([(big, None), (small, None)], "model: {kind: describe, by: label}"),
        }
        for name, job in jobs.items():
            bench.local([(small, small)] * 2)
            seconds, peak_mb, _ = bench.nodes(*job)
            print(f"{name}, {millions} million rows: {seconds:.1f} s, {peak_mb:.0f} MB", flush=True)
    big.unlink()


def main() -> None:
    scales = {"peers": scale_peers, "rows": scale_rows}
    parts = [*WORKLOADS, *REGRESSIONS, "logistic", "standing", *scales, *sums.PARTS, *trees.PARTS]
    parts.append("methods")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--flower", action="store_true", help="also time Flower, which is slow")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "benchmark")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*parts, *methods.METHODS}:
        parser.error(f"unknown: {', '.join(unknown)}")
    bench = Bench(arguments.work.resolve())
    for part in arguments.parts:
        if part in scales:
            scales[part](bench)
        elif part in sums.PARTS:
            sums.PARTS[part](bench.work / "sums", bench.python, arguments.runs)
        elif part in trees.PARTS:
            trees.PARTS[part](bench, arguments.runs)
        elif part in REGRESSIONS:
            compare_regressions(bench, part, arguments.runs)
        elif part == "methods" or part in methods.METHODS:
            names = list(methods.METHODS) if part == "methods" else [part]
            methods.compare(bench, names, arguments.runs)
        elif part == "standing":
            workload = bench.workload(WORKLOADS["small"])
            standing.measure(bench.work / part, workload, bench.python, arguments.runs)
        elif part == "logistic":
            compare_logistic(bench, arguments.runs)
        elif arguments.against:
            compare_checkouts(bench, part, arguments.runs, arguments.against.resolve())
        else:
            rivals = ["mpyc", "pooled"]
            if arguments.flower:
                rivals.append("flower")
            compare(bench, part, arguments.runs, rivals)


if __name__ == "__main__":
    main()
