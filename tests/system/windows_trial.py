"""Run p2p-gnb under Windows Python, by way of Wine, alone and beside nodes on Linux.

    .venv/bin/python tests/system/windows_trial.py [SCENARIO...]

The first run has micromamba fetch Python from conda-forge, and pip its wheels, into build/windows.
Everything else stays on loopback.
"""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / "build" / "windows"
SITES = ["ana", "ben", "zoë"]  # the last is on Windows
PATIENCE_S = 600
STUDY = """
schema:
  label: ill
  classes: [0, 1]
  outcomes: [days, {name: died, categories: [0, 1]}]
  features: [age, dose, {name: ward, categories: [0, 1, 2]}, {name: l, formula: log(age)}]
study:
  - {name: cohort, kind: describe, by: ill}
  - {name: bayes, kind: naive-bayes}
  - {name: odds, kind: regression, features: [l, dose, ward]}
  - {name: stay, kind: regression, outcome: days, family: poisson, features: [age, dose]}
  - {name: logistic, kind: logistic}
  - {name: boosted, kind: trees, trees: 10, depth: 3}
  - {name: curve, kind: kaplan-meier, time: days, event: died, times: [30, 90, 180], by: ward}
  - {name: hazards, kind: cox, time: days, event: died, features: [age, dose]}
evaluation: {folds: 2}
privacy: {min_count: 5}
"""
API = """
import numpy as np, p2p_gnb
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB
x, y = load_iris(return_X_y=True)
p2p_gnb.simulate([(x[i::3], y[i::3]) for i in range(3)], out="out")
model = p2p_gnb.load_model("out/peer-1")
np.testing.assert_allclose(model.var_, GaussianNB().fit(x, y).var_, rtol=1e-12)
assert p2p_gnb.rehearse(lambda ring, n: int(ring.sum(np.array(n))), [1, 2, 3]) == [6, 6, 6]
"""


def in_wine(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


WINE = os.environ | {
    "WINEPREFIX": str(HOME / "wine"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",  # NumPy aborts on Wine's own C library
    "WINEPATH": in_wine(HOME / "python" / "Library" / "bin"),
    "PYTHONPATH": in_wine(ROOT),
    "PYTHONPYCACHEPREFIX": in_wine(HOME / "cache"),
    "NUMBA_CACHE_DIR": in_wine(HOME / "cache"),
}


def install() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["trees"], "colorama"]
    wanted = [each.partition(";")[0] for each in wanted]  # pip would judge a marker for Linux
    if (stamp := HOME / "installed").exists() and stamp.read_text() == str(wanted):
        return
    shutil.rmtree(HOME, ignore_errors=True)
    python = "--platform", "win-64", "--channel", "conda-forge", "python=3.11"
    subprocess.run(["micromamba", "create", "-qyp", HOME / "python", *python], check=True)
    wheels = "--platform", "win_amd64", "--python-version", "3.11", "--only-binary", ":all:"
    pip = sys.executable, "-m", "pip", "install", "-q", "--no-compile", *wheels
    subprocess.run([*pip, "--target", HOME / "python/Lib/site-packages", *wanted], check=True)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=WINE, check=True)
    stamp.write_text(str(wanted))


class Command(subprocess.Popen[str]):
    """Wine wants pipes for all three streams."""

    def __init__(self, windows: bool, *arguments: str, module: bool = True) -> None:
        python = ["wine", str(HOME / "python" / "python.exe")] if windows else [sys.executable]
        super().__init__(
            [*python, *(["-m", "p2p_gnb"] if module else []), *arguments],
            env=WINE if windows else None,
            encoding="utf-8",
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.said = ""
        self._reader = threading.Thread(target=self._listen, daemon=True)
        self._reader.start()
        started.append(self)

    def _listen(self) -> None:
        for line in self.stderr:
            self.said += line

    def until(self, text: str) -> "Command":
        deadline = time.monotonic() + PATIENCE_S
        while text not in self.said:
            expect(self._reader.is_alive() and time.monotonic() < deadline, text, self.said)
            time.sleep(0.005)
        return self

    def finish(self, status: int = 0) -> str:
        printed = self.stdout.read()
        self._reader.join(PATIENCE_S)
        ended = self.wait(PATIENCE_S) == status and "Traceback" not in self.said
        expect(ended, f"status {status}", f"status {self.returncode}\n{self.said}")
        return printed


started: list[Command] = []


def expect(holds: object, what: str, seen: str = "") -> None:
    if not holds:
        sys.exit(f"expected {what}\n{seen}")


def own_options(name: str) -> list[str]:
    return ["--key", f"{name}.key", "--state", f"{name}.state"]


def node(name: str, command: str = "node") -> Command:
    options = [*own_options(name), "--data", f"{name}.csv", "--out", name]
    return Command(name == SITES[-1], command, *options)


def federation() -> None:
    text, rng = "peers:\n", np.random.default_rng(0)
    for name in SITES:
        with socket.create_server(("127.0.0.1", 0)) as port:
            address = f"127.0.0.1:{port.getsockname()[1]}"
        text += Command(name == SITES[-1], "keygen", name, "--address", address).finish()
        age, dose, ward = rng.uniform(30, 90, 600), rng.normal(size=600), rng.integers(3, size=600)
        ill = rng.logistic(age / 15 - 4 + dose) > 0
        days, died = np.ceil(rng.exponential(9000 / age)), rng.random(600) < 0.7
        rows = np.column_stack([age, dose, ward, ill, days, died])
        np.savetxt(
            f"{name}.csv", rows, "%g", ",", header="age,dose,ward,ill,days,died", comments=""
        )
    Path("peers.yaml").write_text(text + STUDY)


def finish_alike(nodes: list[Command]) -> str:
    for each in nodes:
        each.finish()
        expect("starts again" not in each.said, "one run", each.said)
    shared = [
        path.relative_to("ana")
        for path in Path("ana").rglob("*.*")
        if path.name not in ("node.log", "report.html") and not path.name.startswith("local-")
    ]
    differing = [p for p in shared if len({Path(name, p).read_bytes() for name in SITES}) > 1]
    expect(len(shared) > 20 and not differing, "the same bytes at every site", str(differing))
    Command(True, "verify", "ana", "--config", "peers.yaml").finish()
    return f"{len(shared)} files are byte-identical"


def mixed() -> str:
    federation()
    return finish_alike([node(name) for name in SITES])


def killed() -> str:
    federation()
    *others, victim = (node(name) for name in SITES)
    victim.until("odds: analysis 3").kill()
    victim.wait()
    expect(not Path(SITES[-1], "hazards").exists(), "the kill to fall in the middle of the run")
    again = node(SITES[-1]).until("resuming this peer's unfinished run")
    return f"resumed, and {finish_alike([*others, again])}"


def standing() -> str:
    """The Windows site proposes, is killed in the run, and serves again."""
    federation()
    Path("peers.yaml").write_text(Path("peers.yaml").read_text().removesuffix(STUDY))
    Path("study.yaml").write_text(STUDY)
    *others, last = SITES
    for name in others:
        node(name, command="serve")
    victim = node(last, command="serve").until("every peer is connected")
    proposal = Command(True, "propose", "study.yaml", *own_options(last))
    study = proposal.stdout.readline().strip()
    for name in others:
        while study not in Command(False, "studies", *own_options(name)).finish():
            time.sleep(0.1)
    review = Command(True, "review", study, *own_options(last)).finish()
    expect(f"read {last}.csv" in review, "the node to read its table", review)
    for name in others:
        Command(False, "approve", study, *own_options(name)).finish()
    victim.until("odds: analysis 3").kill()
    victim.wait()
    node(last, command="serve").until("resuming this peer's unfinished run")
    proposal.finish()
    for folder in (last, "results"):
        Command(True, "verify", f"{folder}/{study}", "--config", "peers.yaml").finish()
    return "proposed, reviewed, resumed after a kill, and verified"


def guarded() -> str:
    """Wine keeps an access list as a mode, in which the last digit stands for everyone else."""
    federation()
    first = node(SITES[-1]).until("waiting for")
    expect("can read" not in first.said, "a private key", first.said)
    for path in (Path(f"{SITES[-1]}.key"), *Path().glob("*.state/[jl][oe]*")):
        expect(path.name == "lock" or not path.stat().st_mode & 0o007, f"{path} to be private")
    Path(f"{SITES[-1]}.key").chmod(0o644)
    node(SITES[-1]).until("run: icacls").until("already running").finish(2)
    first.send_signal(signal.SIGINT)
    first.finish(130)
    logged = Command(True, "logs", SITES[-1]).finish()
    expect("interrupted by Ctrl-C" in logged, "the log to say why it stopped", logged)
    return "files are private, the state is locked, and Ctrl-C is logged"


def windowless() -> str:
    """Detached, pythonw has no streams at all."""
    start = "import subprocess as s, sys; pythonw = sys.executable[:-4] + 'w.exe'\n"
    start += (
        "sys.exit(s.call([pythonw, '-m', 'p2p_gnb', 'node'], creationflags=s.DETACHED_PROCESS))"
    )
    Command(True, "-c", start, module=False).finish(2)
    logged = Path("results/node.log").read_text()
    expect("could not start" in logged, "the log to say why it did not start", logged)
    return "with no console, a failed start is logged"


def local() -> str:
    iris = "--dataset", "iris", "--config", in_wine(ROOT / "peers.yaml")
    printed = Command(True, "local", *iris).finish()
    expect("44 of 45" in printed, "44 of 45", printed)
    Command(False, "local", "--dataset", "iris", "--config", ROOT / "peers.yaml", "--out", "linux")
    started[-1].finish()
    models = {Path(out, "peer-1/model.json").read_bytes() for out in ("results", "linux")}
    expect(len(models) == 1, "the model that Linux gives")
    return re.search(r"\d+ of \d+ test rows right", printed)[0]


def api() -> str:
    Command(True, "-c", API, module=False).finish()
    return "simulate, load_model and rehearse agree with scikit-learn and arithmetic"


SCENARIOS: dict[str, Callable[[], str]] = {
    f.__name__: f for f in (mixed, killed, standing, guarded, windowless, local, api)
}


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        try:
            yield
        finally:
            while started:
                started.pop().kill()


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(SCENARIOS):
        sys.exit(f"unknown: {', '.join(unknown)}; the scenarios are {', '.join(SCENARIOS)}")
    if not shutil.which("wine"):
        print("skipped: it needs Wine, such as Debian's wine and wine64")
        return
    if not shutil.which("micromamba"):
        print("skipped: it needs micromamba, to fetch Python for Windows")
        return
    install()
    for name in sys.argv[1:] or SCENARIOS:
        with scratch():
            print(f"{name}: {SCENARIOS[name]()}", flush=True)


if __name__ == "__main__":
    main()
