"""A made-up table for the methods of a regression, and a quick way to run a study of it."""

import contextlib
import hashlib
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

from p2p_gnb.cli.node import make_node, node_command
from p2p_gnb.config.keys import Identity
from p2p_gnb.node import run as node
from p2p_gnb.util import events
from support.simulated_ring import unflushed
from support.threaded_nodes import Hospitals

WARD = {"name": "ward", "categories": [*"uvw"]}
SEX = {"name": "sex", "categories": [*"fm"]}
SCHEMA = {
    "label": "ill",
    "classes": [0, 1],
    "features": ["age", WARD, "dose", SEX, "drug"],
    "outcomes": ["stay", "falls", "years", "days"],
}
WITH_ID = SCHEMA | {"id": "person"}
FAMILIES = {
    "binomial": {"kind": "regression"},
    "gaussian": {"kind": "regression", "outcome": "stay"},
    "poisson": {"kind": "regression", "outcome": "falls", "family": "poisson", "exposure": "years"},
    "cox": {"kind": "cox", "time": "days"},
}
TERMS = "age + ward + dose + sex + drug"
GLMS = ("binomial", "gaussian", "poisson")
GUARDED = {"min_count": 3}
SHARED = {"min_count": 3, "site_totals": "shared"}


def patients(rows=360, seed=0):
    """Three sites differ in their baselines, and in the effect of `drug`. Many `days` are tied.

    A `clinic` has about 20 rows and a `person` about 3, and each lies within one site.
    """
    rng = np.random.default_rng(seed)
    site = np.arange(rows) % 3
    clinic = 3 * rng.integers(max(rows // 60, 1), size=rows) + site
    frame = pd.DataFrame({"site": site, "clinic": [f"clinic {each}" for each in clinic]})
    frame["person"] = 3 * rng.integers(rows // 9, size=rows) + site
    frame["age"] = (rng.normal(58, 9, rows) + 2 * site).round(2)
    frame["ward"] = rng.choice([*"uvw"], rows)
    frame["dose"] = rng.gamma(6, 1, rows).round(2)
    frame["sex"] = rng.choice([*"fm"], rows)
    frame["drug"] = (0.04 * (frame.age - 60) + 0.3 * site + rng.logistic(size=rows) > 0.3) * 1
    frame["w"] = rng.uniform(1, 4, rows).round(2)
    frame["years"] = rng.uniform(0.5, 3, rows).round(2)
    score = 0.03 * (frame.age - 60) + 0.4 * (frame.ward == "v") - 0.08 * (frame.dose - 6)
    score += (site - 1) * (0.2 + 0.8 * frame.drug) + rng.normal(0, 0.4, rows)[clinic]
    frame["ill"] = (score + rng.logistic(size=rows) > 0) * 1
    frame["stay"] = (20 + 3 * score + rng.normal(0, 1 + frame.dose / 4)).round(2)
    frame["falls"] = rng.poisson(frame.years * np.exp(score / 2))
    frame["days"] = np.ceil(rng.exponential(12 * np.exp(-score)))
    return frame


def with_missing(frame, share=0.2, columns=("dose", "ward"), seed=1):
    rng = np.random.default_rng(seed)
    return frame.assign(**{c: frame[c].mask(rng.random(len(frame)) < share) for c in columns})


def pairs():
    """Each `clinic` has two rows, and the clinics differ by far more than their rows do."""
    frame, rng = patients(), np.random.default_rng(2)
    clinic = frame.index // 6 * 3 + frame.site
    effect = rng.normal(0, 2.5, len(frame))[clinic]
    return frame.assign(
        clinic=clinic,
        ill=(effect + frame.drug + rng.logistic(size=len(frame)) > 0) * 1,
        stay=(frame.stay + 30 * effect).round(2),
        falls=rng.poisson(frame.years * np.exp(effect / 2)),
    )


def alike():
    """Every site has the same rows, so the SD of their intercepts is 0."""
    return pd.concat(patients(120).assign(site=site) for site in range(3))


def separated():
    """Everyone over 60 is ill and nobody else is."""
    frame = patients(60)
    return frame.assign(ill=(frame.age > 60) * 1)


def uneven():
    """Site 2 has no event in ward w, site 3 has one arm, and site 4 has no event at all."""
    frame = pd.concat([patients(), patients(120, 1).assign(site=np.resize([3, 4], 120))])
    frame = frame.reset_index(drop=True)
    frame.loc[(frame.site == 2) & (frame.ward == "w") | (frame.site == 4), "ill"] = 0
    frame.loc[frame.site == 3, "drug"] = 1
    return frame


def rare():
    """One in 12 has `drug`, which has an odds ratio of 12 and is missing more often in the ill."""
    frame, rng = patients(1500), np.random.default_rng(3)
    drug = (0.06 * (frame.age - 60) + rng.logistic(size=1500) > 2.5) * 1
    ill = (0.03 * (frame.age - 60) + 2.5 * drug + rng.logistic(size=1500) > 1.2) * 1
    return frame.assign(ill=ill, drug=drug.mask(rng.random(1500) < 0.2 + 0.25 * ill))


def unmeasured():
    """Site 0 has no `dose`, and site 1 has no `ward`."""
    frame = patients(900)
    frame["stay"] -= frame.dose - 6
    frame["dose"] += 2 * frame.drug
    return frame.assign(
        dose=frame.dose.mask(frame.site == 0), ward=frame.ward.mask(frame.site == 1)
    )


# The tables that r_figures.R reads.
TABLES = {
    "patients": patients,
    "pairs": pairs,
    "alike": alike,
    "huge": lambda: patients(9000),
    "separated": separated,
    "uneven": uneven,
    "rare": rare,
    "unmeasured": unmeasured,
    "incomplete": lambda: with_missing(patients()),
}


def pooled(frame, family, terms=TERMS, weights=None, errors="model"):
    """Return statsmodels' estimates and covariance. `errors` is "model", "robust" or "id"."""
    if family == "cox":
        ending = {"status": frame.ill.values, "strata": frame.site.values, "ties": "efron"}
        found = smf.phreg(f"days ~ {terms}", frame, **ending).fit(tol=1e-12)
        return pd.Series(found.params, found.model.exog_names), found.cov_params()
    options = {
        "model": {},
        "robust": {"cov_type": "HC0"},
        "id": {"cov_type": "cluster", "cov_kwds": {"groups": frame.person.values}},
    }[errors]
    weights = np.ones(len(frame)) if weights is None else np.asarray(weights)
    if family == "gaussian":
        found = smf.wls(f"stay ~ {terms}", frame, weights=weights).fit(**options)
    else:
        outcome, keys = "ill", {"family": sm.families.Binomial()}
        if family == "poisson":
            outcome, keys = "falls", {"family": sm.families.Poisson(), "exposure": frame.years}
        model = smf.glm(f"{outcome} ~ {terms}", frame, var_weights=weights, **keys)
        found = model.fit(tol=1e-11, tol_criterion="params", **options)
    return found.params, found.cov_params()


def in_our_order(fit, terms):
    """Return the estimates and covariance of these `terms`, as we name them, from `pooled`."""
    estimate, covariance = fit
    names = [re.sub(r"\[T\.(\w+)\]", r"=\1", name).replace("_", "'") for name in estimate.index]
    order = [[name.lower() for name in names].index(term) for term in terms]
    return estimate.to_numpy()[order], np.asarray(covariance)[np.ix_(order, order)]


def assert_pooled(study, name, fit, tol=1e-6):
    terms = study.table(name).dropna(subset="std_error").index
    assert_agrees(study, name, *in_our_order(fit, terms), tol)


def spline_columns(frame, knots):
    """Add Harrell's `rcs` terms of age, as `age_`, `age__` and so on."""
    *_, before, last = knots
    cube = {knot: np.maximum(frame.age - knot, 0) ** 3 for knot in knots}
    columns = {}
    for number, knot in enumerate(knots[:-2], 1):
        tail = (cube[before] * (last - knot) - cube[last] * (before - knot)) / (last - before)
        columns["age" + "_" * number] = (cube[knot] - tail) / (last - knots[0]) ** 2
    return frame.assign(**columns)


def shared(make):
    """Turn a function that runs a `Study` into a fixture that the tests of a module share."""

    @pytest.fixture(scope="module", name=make.__name__)
    def fixture(tmp_path_factory):
        with contextlib.chdir(tmp_path_factory.mktemp("study")):
            return make()

    return fixture


def from_r(name):
    """Return the figures that r_figures.R saved under this name, as arrays."""
    figures = json.loads(Path(__file__).with_name("r_figures.json").read_text())[name]
    return {key: np.array(values) for key, values in figures.items()}


def assert_agrees(study, name, estimate, covariance, tol, skip=0):
    """Check an analysis's three tables against another's fit, less its first `skip` terms.

    Estimates and covariances are compared in units of the standard errors.
    """
    size = len(estimate)
    estimate = np.asarray(estimate)[skip:]
    covariance = np.reshape(np.asarray(covariance), (size, size))[skip:, skip:]
    errors = np.sqrt(covariance.diagonal())
    table = study.table(name).dropna(subset="std_error")
    np.testing.assert_allclose(table.estimate / errors, estimate / errors, rtol=0, atol=tol)
    np.testing.assert_allclose(table.std_error, errors, rtol=tol)
    found = study.table(name, "covariance.csv").loc[table.index, table.index]
    units = np.outer(errors, errors)
    np.testing.assert_allclose(found / units, covariance / units, rtol=0, atol=2 * tol)
    owners = table.index.str.replace(r"=\w+|'", "", regex=True)
    tests = study.table(name, "tests.csv")
    assert set(tests.index) == set(owners) - {"intercept"}
    for feature, test in tests.iterrows():
        own = owners == feature
        wald = estimate[own] @ np.linalg.solve(covariance[np.ix_(own, own)], estimate[own])
        assert test.df == own.sum()
        np.testing.assert_allclose(test.chi_square**0.5, wald**0.5, rtol=tol, atol=tol)
        np.testing.assert_allclose(test.p_value, stats.chi2.sf(test.chi_square, test.df))


def entry(family, **keys):
    return FAMILIES[family] | keys


class Study:
    """A finished run of `entries`, by name, at a real node for each value of the frame's `site`.

    The keys are fixed, so that imputations repeat. Every member must get the same files.
    """

    def __init__(self, frame, entries, schema=SCHEMA, sites=None, seed=0, **settings):
        sites = sorted(set(frame.site)) if sites is None else sites
        tables = {f"s{site}": frame[frame.site == site].drop(columns="site") for site in sites}
        study = [{"name": name, **keys} for name, keys in entries.items()]
        defaults = {"privacy": SHARED | {"min_count": 1}, "evaluation": {"holdout": 0}}
        self.config = defaults | settings | {"schema": schema, "study": study}
        text = "".join(f"{key}: {json.dumps(value)}\n" for key, value in self.config.items())
        self.folder = Path(tempfile.mkdtemp(dir=".")).resolve()
        with contextlib.chdir(self.folder), unflushed():
            hospitals = Hospitals(tables, text.replace('"min_count"', "min_count"))
            for name in tables:
                hospitals.keys[name] = Identity(hashlib.sha256(f"{name} {seed}".encode()).digest())
                hospitals.keys[name].save(Path(f"{name}.key"))
            with ThreadPoolExecutor(len(tables)) as pool:
                endings = list(pool.map(_take_part, map(hospitals.options, hospitals.agree())))
        self.said = [said for _, said in endings]
        self.errors = endings[0][0].failed
        self._chapters = {chapter.name: chapter for chapter in endings[0][0].chapters}
        assert all(results.failed.keys() == self.errors.keys() for results, _ in endings)
        files = [shared_files(self.folder / name) for name in tables]
        assert all(each == files[0] for each in files)
        self._out = self.folder / next(iter(tables))

    def path(self, name, file):
        assert name not in self.errors, self.errors[name]
        return self._out / name / file

    def table(self, name, file="table.csv"):
        return pd.read_csv(self.path(name, file), index_col=0)

    def json(self, name, file):
        return json.loads(self.path(name, file).read_text())

    def report(self, site, prefix=""):
        return (self.folder / site / f"{prefix}report.html").read_text()

    def refusal(self, name):
        return f"{self.errors[name].message}; {self.errors[name].hint}"

    def warnings(self, name):
        assert name not in self.errors, self.errors[name]
        return "\n".join(self._chapters[name].warnings)


def shared_files(folder):
    files = [path for path in Path(folder).glob("*/*.*") if path.suffix in (".csv", ".json")]
    return {p.relative_to(folder): p.read_bytes() for p in files if not p.name.startswith("local")}


def _take_part(arguments):
    said = []
    with events.listening(lambda event: said.append(getattr(event, "shown", "")), alone=True):
        results = node.run(make_node(**node_command.make_context("node", arguments).params))
    return results, "\n".join(said)


if __name__ == "__main__":
    for table_name, make in TABLES.items():
        make().to_csv(f"{table_name}.csv", index=False)
