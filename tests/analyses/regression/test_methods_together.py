"""The methods of a regression combine, under the guard, and their keys are checked."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support.commands import KILLED, config_of, finish
from support.method_data import (
    GUARDED,
    SCHEMA,
    SHARED,
    Study,
    entry,
    patients,
    shared_files,
    with_missing,
)
from support.threaded_nodes import Hospitals
from system.killing import DYING

from p2p_gnb import InputError
from p2p_gnb.node.plan import Plan

SPLINE = {"splines": {"age": 3}}
COMBINED = {
    "shaped": entry("gaussian", fixed="site", weights="w", **SPLINE),
    "treated": entry("poisson", treatment="drug", fixed="site", weights="w", **SPLINE),
    "both": entry("cox", treatment="drug", estimand="att", imputations=5),
    "linear": entry("gaussian", random="clinic", imputations=5),
    "mixed": entry("binomial", random="site", imputations=5, features=["dose", "drug"]),
    "firth": entry("binomial", firth=True, imputations=5),
    "cox": entry("cox", imputations=5, interactions=[["dose", "sex"]]),
}
BY_SITE = {
    "meta": entry("cox", meta="drug", imputations=2),
    "effect": entry("gaussian", meta="drug", treatment="drug", imputations=2),
}

# Another CPU's last bit, in everything that IEEE 754 leaves open.
NUDGED = """
import numpy as np
def nudged(function):
    return lambda *given, **keys: function(*given, **keys) * (1 + 2.0**-52)
for name in ("solve", "inv", "cholesky", "qr"):
    setattr(np.linalg, name, nudged(getattr(np.linalg, name)))
for name in ("exp", "log", "log1p"):
    setattr(np, name, nudged(getattr(np, name)))
eigh = np.linalg.eigh
np.linalg.eigh = lambda given: [np.nextafter(each, np.inf) for each in eigh(given)]
"""


def plan_of(settings):
    config = config_of(json.dumps(settings))
    return Plan.read(config, config.schema())


@pytest.mark.parametrize(
    ("entries", "privacy"), [(COMBINED, GUARDED), (BY_SITE, SHARED)], ids=["hidden", "shared"]
)
def test_in_a_subgroup_beside_a_site_with_no_rows_imputing_nearly_restores_each_fit(
    entries, privacy
):
    whole = patients(900)
    entries = {name: keys | {"where": ["years > 1"]} for name, keys in entries.items()}
    frame = with_missing(whole, 0.15)
    study = Study(frame, entries, sites=range(-1, 3), privacy=privacy)
    plain = {name: dict(keys) for name, keys in entries.items() if "imputations" in keys}
    for keys in plain.values():
        del keys["where"], keys["imputations"]
    expected = Study(whole[whole.years > 1], plain)
    assert not study.errors
    for name in plain:
        found, before = (each.table(name).dropna(subset="std_error") for each in (study, expected))
        assert (abs(found.estimate - before.estimate) < 1.5 * before.std_error).all(), name
        np.testing.assert_allclose(found.std_error, before.std_error, rtol=0.4, err_msg=name)

    written = study.json("", "settings.json")["settings"]
    again = plan_of({key: written[key] for key in ("schema", "study", "privacy", "evaluation")})
    assert again.analyses == plan_of(study.config).analyses


def test_a_member_killed_while_imputing_resumes_on_a_cpu_that_rounds_differently(start):
    frame = with_missing(patients(450))
    entries = {
        "first": entry("binomial", imputations=2, firth=True, fixed="site"),
        "linear": entry("gaussian", random="clinic", **SPLINE),
        "mixed": entry("poisson", random="site", features=["drug"]),
        "effect": entry("cox", treatment="drug", weights="w", meta="drug"),
    }
    study = [{"name": name, **keys} for name, keys in entries.items()]
    tables = {name: frame[frame.site == site] for site, name in enumerate("abc")}
    sites = Hospitals(tables, f"schema: {json.dumps(SCHEMA)}\nstudy: {json.dumps(study)}")
    sites.agree("privacy: {min_count: 1, site_totals: shared}")
    others = [start("node", *sites.options(name)) for name in "bc"]
    first = "node", *sites.options("a")
    dying = DYING.replace("left = int(", KILLED_IN_ROUND_3 + "left = int(")
    finish(start(*first, command=[sys.executable, "-c", dying, "99999"]), KILLED)
    assert not Path("a/first/table.csv").exists()
    again = start(*first, command=[sys.executable, "-c", NUDGED + DYING, "99999"])
    assert not any("starts again" in finish(node) for node in (again, *others))
    assert shared_files("a") == shared_files("b") == shared_files("c")
    assert {path.parts[0] for path in shared_files("a")} == set(entries)


KILLED_IN_ROUND_3 = """
from p2p_gnb.stats.chains import Chains
redraw = Chains.redraw
Chains.redraw = lambda *given, seed: os.kill(os.getpid(), 9) if seed == 3 else redraw(*given, seed)
"""

AGE = {"features": ["age"]}
# The keys, a part of their error, and the keys as its hint would have them.
ERRORS = [
    ({"outcome": "stay", "firth": True}, "only a binomial regression", {"firth": True}),
    ({"estimand": "att"}, "needs a `treatment`", {"estimand": "att", "treatment": "drug"}),
    ({"estimand": "all", "treatment": "drug"}, "overlap", {"treatment": "drug"}),
    ({"treatment": "age", **AGE}, "no feature is left", {"treatment": "drug", **AGE}),
    ({"treatment": "ill"}, "has another part", {"treatment": "sex"}),
    ({"treatment": "ward"}, "needs two values", {"treatment": "sex"}),
    ({"fixed": "ward"}, "can only be `site`", {"features": ["ward"]}),
    ({"random": "site", "fixed": "site"}, "`fixed` cannot go with", {"random": "site"}),
    ({"random": "site", "weights": "w"}, "`weights` cannot go", {"fixed": "site", "weights": "w"}),
    ({"random": "site", "treatment": "drug"}, "cannot go", {"fixed": "site", "treatment": "drug"}),
    ({"random": "site", "firth": True}, "not defined", {"fixed": "site", "firth": True}),
    ({"random": "site", "errors": "robust"}, "no robust", {"fixed": "site", "errors": "robust"}),
    ({"random": "ill"}, "is an outcome", {"random": "clinic", "firth": False}),
    ({"random": "age", **AGE}, "both a feature and `random`", {"random": "ward", **AGE}),
    ({"firth": True, "tested": True}, "is not tested", {"firth": True}),
    ({"imputations": 1}, "2", {"imputations": 2}),
    ({"weights": "ward"}, "must be a numeric column", {"weights": "w"}),
    ({"meta": "age", "treatment": "drug"}, "`meta: drug`", {"meta": "drug", "treatment": "drug"}),
    ({"meta": "age", **SPLINE}, "no one effect", {"meta": "drug", **SPLINE}),
    ({"meta": "drug", **AGE}, "not among this analysis's features", {"meta": "age", **AGE}),
    ({"splines": ["age"]}, "`splines: {age: 4}`", {"splines": {"age": 4}}),
    ({"splines": {"ward": 3}}, "needs a numeric feature", {}),
    ({"splines": {"age": 2}}, "the number of knots", SPLINE),
    ({"splines": {"age": [55, 40, 70]}}, "rising order", {"splines": {"age": [40, 55, 70]}}),
    ({"splines": {"drug": 3}, "treatment": "drug"}, "not among", {"treatment": "drug"}),
    ({"interactions": ["age", "sex"]}, "is a pair", {"interactions": [["age", "sex"]]}),
    ({"interactions": [["age", "age"]]}, "with itself", SPLINE),
    ({"interactions": [["age", "sex"], ["sex", "age"]]}, "listed twice", {}),
]


def plan_with(keys, schema=SCHEMA):
    return plan_of({"schema": schema, "model": entry("binomial", **keys), "privacy": SHARED})


@pytest.mark.parametrize(("keys", "problem", "hinted"), ERRORS, ids=[e[1] for e in ERRORS])
def test_each_wrong_key_has_an_error_whose_hint_works(keys, problem, hinted):
    with pytest.raises(InputError) as caught:
        plan_with(keys)
    assert problem in f"{caught.value.message} {caught.value.hint}"
    plan_with(hinted)


def test_a_column_named_site_must_be_renamed_for_a_random_intercept():
    with pytest.raises(InputError, match="could mean the federation's sites"):
        plan_with({"random": "site"}, SCHEMA | {"features": ["age", "site"]})
    renamed = SCHEMA | {"features": ["age", {"name": "place", "aliases": ["site"]}]}
    for groups in ("site", "place"):
        plan_with({"random": groups}, renamed)
