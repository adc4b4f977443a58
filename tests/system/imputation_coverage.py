"""How often 95% intervals cover the truth when values are missing at random, under the guard.

From tests/: python -m system.imputation_coverage gaussian|binomial [REPLICATES]
Each replicate is a real run of three nodes. The tables and the keys are seeded, so it repeats.
"""

import contextlib
import sys
import tempfile

import numpy as np
import pandas as pd
from scipy.special import expit
from support.method_data import GUARDED, WARD, Study

TRUTH = pd.Series({"intercept": -0.5, "age": 0.5, "dose": 0.7, "ward=v": 0.6, "ward=w": -0.6})
IMPUTATIONS = 10


def table(family, seed, rows=600):
    """About 30% lack `dose` and 25% `ward`, at rates that depend on the outcome and on `age`."""
    rng = np.random.default_rng(seed)
    age = rng.normal(size=rows)
    ward = (rng.gumbel(size=(3, rows)) + np.outer([0, 0.5, -0.5], age)).argmax(axis=0)
    dose = 0.4 * age + 0.5 * (ward == 1) + rng.normal(size=rows)
    score = TRUTH.to_numpy() @ [np.ones(rows), age, dose, ward == 1, ward == 2]
    if family == "gaussian":
        y = score + rng.normal(size=rows)
        risk = 0.8 * y - 0.5 * age
    else:  # odds ratios from complete rows are biased only if the two causes interact
        y = (rng.random(rows) < expit(score)) * 1
        risk = y * (0.6 + 1.2 * age) - 0.3
    frame = pd.DataFrame({"site": np.arange(rows) % 3, "y": y, "age": age})
    frame["dose"] = np.where(rng.random(rows) < expit(risk - 0.9), np.nan, dose)
    frame["ward"] = pd.Series(np.array([*"uvw"])[ward]).mask(rng.random(rows) < expit(risk - 1.2))
    return frame


def replicate(family, seed):
    """Return the table of estimates from the imputed rows, and that from the complete ones."""
    schema = {"label": "y", "features": ["age", "dose", WARD]}
    schema |= {"classes": [0, 1]} if family == "binomial" else {}
    entries = {
        "imputed": {"kind": "regression", "imputations": IMPUTATIONS},
        "complete": {"kind": "regression"},
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        study = Study(table(family, seed), entries, schema, seed=seed, privacy=GUARDED)
        return pd.concat({name: study.table(name) for name in entries}, names=["rows"])


def summary(tables):
    found = pd.concat(tables).reset_index()
    truth = found.term.map(TRUTH)
    found["covers"] = (found.lower < truth) & (truth < found.upper)
    found["error"] = found.estimate - truth
    return found.groupby(["rows", "term"], sort=False).agg(
        coverage=("covers", "mean"),
        bias=("error", "mean"),
        sd=("error", "std"),
        std_error=("std_error", "mean"),
    )


def main(family, replicates=1000):
    figures = summary([replicate(family, seed) for seed in range(int(replicates))])
    print(figures.round(3))
    holds = figures.coverage.between(0.92, 0.98)
    assert holds["imputed"].all() and not holds["complete"].all()


if __name__ == "__main__":
    main(*sys.argv[1:])
