"""That each safeguard is connected: what real peers hand to the ring, and what they make of it.

Noise comes from the operating system, so each bound on it is about six standard errors out.
"""

import hashlib
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from support.commands import Sites, finish

from p2p_gnb import simulate
from p2p_gnb.privacy import noise
from p2p_gnb.ring.protocol.records import PROTOCOL
from p2p_gnb.stats import draws
from p2p_gnb.stats.release import Release, Side

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ONE = 2**36  # a count of one, in a private run


def named(sums, start):
    found = [sent for sent in sums if sent.name.startswith(start)]
    assert found, start
    return found


def noise_in(sums, start):
    """The deviation of one member's noise. With no rows, that is all there is in a vector."""
    return np.std([float(v) for sent in named(sums, start) for part in sent.own[:-1] for v in part])


def private_run_without_rows(**settings):
    features = [{"name": "k", "categories": [*range(100)]}]
    schema = {"label": "y", "classes": [*range(20)], "features": features}
    nothing = np.empty((0, 1)), np.empty(0)
    simulate(
        [nothing] * 3, config={"schema": schema, "privacy": {"epsilon": 1}, **settings}, out="out"
    )


def one_members_noise(sensitivity, share):
    """As in the threat model, for three members."""
    return noise.multiplier(1, 1e-6) * sensitivity * ONE / math.sqrt(share * 2)


@pytest.mark.parametrize("evaluation", [{"holdout": 0.3}, {"folds": 2}])
def test_a_private_run_spends_four_fifths_on_the_model_and_a_fifth_on_testing(sums, evaluation):
    private_run_without_rows(evaluation=evaluation)
    assert noise_in(sums, "statistics") == pytest.approx(one_members_noise(2**0.5, 0.8), rel=0.055)
    assert noise_in(sums, "test counts") == pytest.approx(one_members_noise(1.61, 0.2), rel=0.06)


def test_a_studys_analyses_share_the_budget(sums):
    private_run_without_rows(
        study=[{"name": name, "kind": "naive-bayes"} for name in "ab"], evaluation={"holdout": 0.3}
    )
    for name in "ab":
        fitting, testing = (
            noise_in(sums, f"{s} for {name}") for s in ("statistics", "test counts")
        )
        assert fitting == pytest.approx(one_members_noise(2**0.5, 0.4), rel=0.055)
        assert testing == pytest.approx(one_members_noise(1.61, 0.1), rel=0.06)


def test_a_sum_that_is_repeated_for_each_round_and_fold_divides_its_budget():
    rounds = Release("round", (), 1, times=10, budget=3, side=Side.TRAINING)
    tests = Release("tests", (), 1, budget=1, side=Side.TEST)
    of_rounds, of_tests = (noise.budget_share(r, [rounds, tests], 2, 4) for r in (rounds, tests))
    assert (10 * 5 * of_rounds, of_tests) == pytest.approx((3 / 8, 1 / 8))


def test_a_private_run_that_tests_nothing_spends_all_on_the_model(sums):
    private_run_without_rows(evaluation={"holdout": 0})
    assert noise_in(sums, "statistics") == pytest.approx(one_members_noise(2**0.5, 1), rel=0.055)
    assert {sent.name for sent in sums} == {"the roll call", "statistics"}


def test_a_private_holdout_is_not_the_one_that_anyone_can_work_out():
    y = np.arange(20_000) % 10
    schema = {"label": "y", "classes": [*range(10)], "features": [{"name": "x", "bounds": [0, 9]}]}

    def held_out(epsilon):
        config = {"schema": schema, "evaluation": {"holdout": 0.3}, "privacy": {"epsilon": epsilon}}
        own = simulate([(y[:, None], y)] * 2, config=config).local_metrics_
        return tuple(found["support"] for found in own["per_class"].values())

    known = tuple(np.bincount(y[draws.seeded(0, np.arange(len(y))) < 0.3]))
    assert held_out(None) == known
    assert len({known, held_out(1), held_out(1)}) == 3


def test_members_whose_results_differ_say_so_and_nobody_keeps_a_signature(start):
    sites = Sites("ana", "ben", "cleo", settings="")
    faulty = "from p2p_gnb import cli; from p2p_gnb.evaluation import metrics\n"
    faulty += "metrics.Z_95 = 2; cli.main()"
    ben = start(*sites.node("ben"), command=[sys.executable, "-c", faulty])
    for node in [start(*sites.node(name)) for name in ("ana", "cleo")]:
        assert "ben wrote results that differ" in finish(node, status=3)
    assert "ana and cleo wrote results that differ" in finish(ben, status=3)
    assert all('"signatures": {}' in Path(n, "receipt.json").read_text() for n in sites.names)


TINY = {"label": "y", "classes": [0, 1], "features": ["x", {"name": "k", "categories": [0, 1, 2]}]}
TINY_SITES = [([[1, 0], [3, 0]], [0, 0]), ([[7, 2], [None, 1], [9, 2]], [1, 1, 1])]


def test_the_test_counts_are_bound_to_the_model(sums):
    simulate(TINY_SITES, config={"schema": TINY}, out="out")
    digest = hashlib.sha256(Path("out/peer-1/model.json").read_bytes()).hexdigest()
    assert all(digest in sent.premise for sent in named(sums, "test counts"))


def test_members_with_another_layout_get_an_error_and_no_total(start):
    sites = Sites("ana", "ben")
    swapped = """
from p2p_gnb import cli
from p2p_gnb.stats import moments
real, order = moments.tally_moments, ["known", "rows", "sums", "squares", "categories"]
moments.tally_moments = lambda *arguments: real(*arguments).only(order)
cli.main()
"""
    ben = start(*sites.node("ben"), command=[sys.executable, "-c", swapped])
    for node in (start(*sites.node("ana")), ben):
        assert "the members disagree about statistics" in finish(node, status=3)


# Each sum's parts, as name:bytes of a number*numbers. To change one, raise PROTOCOL.
ROLL_CALL = "disclosures:7*2 objecting:7*1 testing:7*1"
LAYOUTS = {
    3: {
        "the roll call": ROLL_CALL,
        "the opening counts": "has_rows_0:7*2 varies_0:7*2 holds_out_0:7*0 in_folds_0:7*0 "
        "mostly_missing_0:7*3 differs_0:7*1 differs_by_own_part_0:7*1 some_remain_0:7*0 "
        "all_remain_0:7*0 categories_0:7*4 "
        "incomplete_1:7*3 reaches_1:7*83 repeats_1:7*0",
        "the sites that stand apart": "constants:7*0 columns:7*3",
        "the counts of codes": "coded_0:7*3 lacking_1:7*0",
        "statistics": "rows:7*2 known:7*2 sums:48*2 squares:88*2 categories:7*6",
        "products": "x:24*15",
        "round": "x:14*6",
        "the update after round": "x:10*7",
        "test counts": "confusion:7*4 histogram:7*4096 places:7*1024 losses:12*2 expected:12*2",
    },
}
GUARDED_LAYOUTS = {
    3: {
        "the cell counts": "values:7*14",
        "the votes on small cells": "values:7*14",
        "counts in test counts": "people:7*2048",
        "votes on small bins in test counts": "no:7*2",
        "test counts": "confusion:7*4 unmerged:7*1024 others:7*2048 own:7*2048 "
        "places:7*2048 predicted:12*2048 losses:12*2",
    },
}
PRIVATE_LAYOUTS = {
    3: {
        "the roll call": ROLL_CALL,
        "statistics": "rows:13*2 numbers:13*6 categories:13*6",
        "test counts": "confusion:13*4 histogram:13*128 losses:13*2",
    },
}
TREE_LAYOUTS = {
    3: {
        "proposers": "proposes:7*3",
        "leaves 1": "leaves:6*0 held_out:7*2 shapes:8*2",
        "leaves 2": "leaves:6*12 held_out:7*2 shapes:8*0",
        "leaves": "leaves:13*12",
    },
}


def layouts(sums):
    """Less the last part, which says who failed."""
    assert all((sent.widths[-1], sent.total[-1]) == (8, [0] * 8) for sent in sums)
    return {
        sent.name: " ".join(
            f"{name}:{sent.widths[i]}*{len(sent.own[i])}"
            for i, name in enumerate(re.findall(r"'(\w+)'", sent.premise))
        )
        for sent in sums
    }


def test_a_private_runs_sums_are_laid_out_as_this_protocol_has_them(sums):
    schema = TINY | {"features": [{"name": "x", "bounds": [0, 9]}, TINY["features"][1]]}
    simulate(
        TINY_SITES, config={"schema": schema, "privacy": {"epsilon": 1}, "evaluation": {"seed": 0}}
    )
    assert layouts(sums) == PRIVATE_LAYOUTS[PROTOCOL]


def test_the_trees_sums_are_laid_out_as_this_protocol_has_them(sums):
    """Two stumps. A private run's shapes are public, and are not sent."""
    x = np.tile([[1], [8]], (100, 1))
    schema = {"label": "y", "classes": [0, 1], "features": [{"name": "x", "categories": [1, 8]}]}
    config = {"schema": schema, "model": {"kind": "trees", "trees": 2, "depth": 1}}
    for privacy in ({}, {"epsilon": 1}):
        simulate([(x, np.arange(200) % 2)] * 3, config=config | {"privacy": privacy})
    assert layouts(sums).items() >= TREE_LAYOUTS[PROTOCOL].items()


def test_the_sums_are_laid_out_as_this_protocol_has_them(sums):
    config = {"schema": TINY, "model": {"kind": "logistic", "max_rounds": 1}}
    larger = [(x * 9, y * 9) for x, y in TINY_SITES]
    simulate(larger, config=config | {"privacy": {"min_count": 2, "site_totals": "shared"}})
    assert layouts(sums) == LAYOUTS[PROTOCOL] | GUARDED_LAYOUTS[PROTOCOL]
    sums.clear()
    simulate(TINY_SITES, config=config)
    assert layouts(sums) == LAYOUTS[PROTOCOL]
    rows, known, firsts, seconds = [2, 3], [2, 2], [4 << 192, 16 << 192], [10 << 384, 130 << 384]
    with_rows, varying = [2, 0], [2, 1]  # sites that train and that test; that vary in x and in k
    assert named(sums, "the opening counts")[0].total[:2] == [with_rows, varying]
    categories = [2, 0, 0, 0, 1, 2]
    assert named(sums, "statistics")[0].total[:5] == [rows, known, firsts, seconds, categories]


@pytest.mark.parametrize("seed", [1330, 2649])
def test_outliers_that_throw_newtons_method_off_still_give_the_optimum(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_cauchy((30, 2)).round(1)
    y, z = (x[:, 0] + rng.normal(size=30) > 0).astype(int), StandardScaler().fit_transform(x)
    config = {"model": {"kind": "logistic", "C": 1e4, "max_rounds": 60}}
    model = simulate([(x[i::3], y[i::3]) for i in range(3)], config=config)
    pooled = LogisticRegression(C=1e4, solver="newton-cg", tol=1e-12, max_iter=1000).fit(z, y)
    np.testing.assert_allclose(model.predict_proba(x), pooled.predict_proba(z), atol=1e-5)
