"""`fixed: site`, against statsmodels with a term for each site."""

import numpy as np
import pytest
from sklearn.metrics import log_loss
from support.method_data import (
    GLMS,
    GUARDED,
    TERMS,
    WITH_ID,
    Study,
    assert_pooled,
    entry,
    in_our_order,
    patients,
    pooled,
    shared,
    spline_columns,
    uneven,
)

from p2p_gnb.stats import draws

ROWS = patients()
WITHIN = f"{TERMS} + C(site)"
KNOTS = [48, 57, 63, 72]
FIXED = {"a": entry("binomial", fixed="site")}


@shared
def study():
    kinds = [(family, errors) for family in GLMS for errors in ("model", "robust")]
    entries = {f"{f}-{errors}": entry(f, fixed="site", errors=errors) for f, errors in kinds}
    return Study(ROWS, entries, sites=range(4))


@pytest.mark.parametrize("errors", ["model", "robust"])
@pytest.mark.parametrize("family", GLMS)
def test_it_is_the_fit_with_a_term_for_each_site_that_has_rows(study, family, errors):
    assert_pooled(study, f"{family}-{errors}", pooled(ROWS, family, WITHIN, errors=errors))


def test_errors_are_clustered_by_id():
    study = Study(ROWS, {family: entry(family, fixed="site") for family in GLMS}, WITH_ID)
    for family in GLMS:
        assert_pooled(study, family, pooled(ROWS, family, WITHIN, errors="id"))


def test_a_site_with_one_outcome_adds_nothing_and_all_are_told():
    frame = uneven()
    study = Study(frame, FIXED)
    assert_pooled(study, "a", pooled(frame[frame.site < 4], "binomial", WITHIN))
    assert "at 1 of the 5 sites every row has the same outcome" in study.warnings("a")


@pytest.mark.parametrize("evaluation", [{"folds": 2}, {"holdout": 0.5}], ids=str)
def test_the_test_rows_are_scored_by_a_weighted_fit_of_the_others_at_the_mean_intercept(evaluation):
    keys = {"fixed": "site", "weights": "w", "splines": {"age": KNOTS}, "features": ["age", "dose"]}
    study = Study(ROWS, {"a": entry("binomial", tested=True, **keys)}, evaluation=evaluation)
    frame = spline_columns(ROWS, KNOTS)
    frame["fold"] = (draws.seeded(0, frame.index.to_numpy() // 3) * 2).astype(int)
    columns = ["age", "age_", "age__", "dose"]
    terms = f"0 + C(site) + {' + '.join(columns)}"
    losses = []
    for fold in range(evaluation.get("folds", 1)):
        others, tested = frame[frame.fold != fold], frame[frame.fold == fold]
        estimate, _ = pooled(others, "binomial", terms, others.w)
        intercept = estimate.to_numpy()[others.site].mean()
        chances = 1 / (1 + np.exp(-intercept - tested[columns] @ estimate[columns]))
        losses.append([log_loss(tested.ill, chances), len(tested)])
    expected = np.average(np.array(losses)[:, 0], weights=np.array(losses)[:, 1])
    assert study.json("a", "metrics.json")["log_loss"] == pytest.approx(expected, rel=1e-6)
    table = study.table("a")
    estimate, _ = in_our_order(pooled(frame, "binomial", terms, frame.w), table.index)
    np.testing.assert_allclose(table.estimate, estimate, rtol=1e-6)


def test_two_sites_may_not_be_all_that_add_to_the_fit_but_a_random_intercept_uses_every_site():
    frame = ROWS.assign(ill=ROWS.ill.where(ROWS.site > 0, 0))
    study = Study(frame, FIXED | {"hinted": entry("binomial", random="site")}, privacy=GUARDED)
    assert "only 2 sites would add to this fit" in study.refusal("a")
    assert "write `random: site`" in study.refusal("a")
    assert study.table("hinted").estimate.notna().all()


def test_a_category_may_not_be_small_among_the_sites_that_add_to_the_fit():
    frame = patients(480).assign(site=np.arange(480) % 5)
    frame.loc[frame.site > 2, "ill"] = frame.site - 3
    frame.loc[(frame.site < 3) & (frame.ward == "w"), "ward"] = "v"
    frame.loc[[0, 1], ["ward", "ill"]] = [["w", 0], ["w", 1]]
    study = Study(frame, FIXED | {"hinted": entry("binomial")}, privacy=GUARDED)
    assert '["ward" = "w", at the sites that have both outcomes]' in study.refusal("a")
    assert study.table("hinted").estimate.notna().all()


def test_nor_may_two_sites_be_all_that_add_to_a_folds_fit():
    in_first_fold = draws.seeded(0, ROWS.index.to_numpy() // 3) < 0.5
    frame = ROWS.assign(ill=ROWS.ill.where((ROWS.site > 0) | in_first_fold, 0))
    keys = entry("binomial", fixed="site", features=["age"])
    entries = {"a": keys | {"tested": True}, "hinted": keys | {"tested": False}}
    study = Study(frame, entries, privacy=GUARDED, evaluation={"folds": 2})
    assert "with the test rows held out, only 2 sites would add" in study.refusal("a")
    assert "`tested: false`" in study.refusal("a") and "hinted" not in study.errors


def test_folds_are_fitted_under_the_guard_beside_a_site_with_one_outcome():
    keys = entry("binomial", fixed="site", features=["age"], tested=True)
    assert not Study(uneven(), {"a": keys}, privacy=GUARDED, evaluation={"folds": 2}).errors
