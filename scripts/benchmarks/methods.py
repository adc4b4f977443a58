"""Time each method of an observational study against R on the pooled rows, and compare answers.

`Rscript` must be on the PATH, with data.table, lme4, logistf, metafor, mice, sandwich and survival.
"""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from timing import COMMAND, RIVALS, Timing, show, timed

SIZES = (5_000, 500_000)


class Method(NamedTuple):
    """An analysis's keys, and by how many standard errors the rival's figures may differ."""

    keys: str
    tolerance: float = 1e-3


METHODS = {
    "fixed": Method("fixed: site"),
    "weights": Method("weights: sampling_weight"),
    "treatment": Method("treatment: drug"),
    "cox-treatment": Method("time: days, treatment: drug"),
    "splines": Method("splines: {pressure: [55, 75, 87, 105]}, interactions: [[age, sex]]"),
    "firth": Method("firth: true"),
    "meta": Method("meta: drug"),
    "linear-random": Method("outcome: pressure, random: ward"),
    "random": Method("random: ward", 1),  # the rival's integral is rougher
    "imputations": Method("imputations: 20", 0.3),
}


def settings(name: str) -> str:
    """Return the sections of `peers.yaml` for one method, which reads only the columns it needs."""
    features = [
        "{name: drug, categories: [no, yes]}",
        "age",
        "{name: sex, categories: [F, M]}",
        "{name: stage, categories: [I, II, III]}",
        "diabetes",
    ]
    outcomes = []
    (outcomes if name == "linear-random" else features).append("pressure")
    if name == "imputations":
        features.append("albumin")
    kind = "regression"
    if name.startswith("cox"):
        kind = "cox"
        outcomes.append("days")
    site_totals = "shared" if name == "meta" else "hidden"
    return (
        "schema:\n  label: died\n  classes: [no, yes]\n"
        f"  outcomes: [{', '.join(outcomes)}]\n  features: [{', '.join(features)}]\n"
        f"model: {{kind: {kind}, {METHODS[name].keys}}}\n"
        f"privacy: {{min_count: 3, site_totals: {site_totals}}}\n"
    )


def tables(work: Path, size: int) -> list[Path]:
    folder = work / f"cohort{size}"
    if not folder.exists():
        folder.mkdir()
        script = Path(__file__).resolve().parents[1] / "make_cohort_data.py"
        subprocess.run([sys.executable, script, str(size)], cwd=folder, capture_output=True)
    return sorted(folder.glob("*.csv"))


def drug_effect(folder: Path, name: str) -> list[float]:
    with (folder / ("sites.csv" if name == "meta" else "table.csv")).open() as file:
        *_, row = (row for row in csv.DictReader(file) if row["term"] == "drug=yes")
    return [float(row["estimate"]), float(row["std_error"])]


def compare(bench: Any, names: list[str], runs: int) -> None:
    """Time `local`, `node` and R for each method and size. Stop if their answers differ."""
    if not shutil.which("Rscript"):
        sys.exit(__doc__.splitlines()[-1])
    config = bench.work / "method.yaml"
    for size in SIZES:
        paths = tables(bench.work, size)
        sites = [word for path in paths for word in ("--site", path)]
        for name in names:
            config.write_text(settings(name))
            own_sections = settings(name)[settings(name).index("model:") :]
            timings: dict[str, list[Timing]] = {"local": [], "node": [], "R": []}
            for _ in range(runs):
                shutil.rmtree(bench.out, ignore_errors=True)
                local = [*COMMAND, "local", *sites, "--config", config, "--out", bench.out]
                timings["local"].append(timed(local))
                timings["node"].append(bench.nodes([(path, None) for path in paths], own_sections))
                timings["R"].append(timed(["Rscript", RIVALS / "pooled_methods.R", name, *paths]))
                theirs = json.loads(timings["R"][-1].printed.splitlines()[-1])
                ours = drug_effect(bench.out / "s0", name)
                apart = max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) / theirs[1]
                if apart > METHODS[name].tolerance:
                    sys.exit(f"for {name}, R gave {theirs}, and p2p-gnb {ours}")
            print(f"{name}, {size:,} rows:")
            show(timings, "R")
