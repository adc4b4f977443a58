"""`weights` and `treatment`, against statsmodels, and `coxph` in support/r_figures.R."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.method_data import (
    FAMILIES,
    GLMS,
    GUARDED,
    SHARED,
    WITH_ID,
    Study,
    assert_agrees,
    assert_pooled,
    entry,
    from_r,
    patients,
    pooled,
    shared,
    spline_columns,
)

from p2p_gnb import InputError, simulate

ROWS = patients()
ESTIMANDS = ("ate", "att", "overlap")
CONFOUNDERS = "age + ward + dose + sex"
KNOTS = [48, 60, 72]
WEIGHTED = {"a": entry("gaussian", weights="w")}


def propensity_weights(frame, estimand="ate", terms=CONFOUNDERS, weights=None):
    estimate, _ = pooled(frame.assign(ill=frame.drug), "binomial", terms, weights)
    p = 1 / (1 + np.exp(-smf.ols(f"drug ~ {terms}", frame).exog @ estimate.to_numpy()))
    target = {"ate": 1, "att": p, "overlap": p * (1 - p)}[estimand]
    return target / np.where(frame.drug, p, 1 - p) * (1 if weights is None else weights)


@shared
def study():
    entries = {}
    for family in FAMILIES:
        entries[family] = entry(family, weights="w")
        entries[f"{family}-model"] = entry(family, weights="w", errors="model")
        for estimand in ESTIMANDS if family in ("binomial", "cox") else ["ate"]:
            entries[f"{family}-{estimand}"] = entry(family, treatment="drug", estimand=estimand)
    entries["both"] = entry("binomial", treatment="drug", weights="w")
    entries["fixed"] = entry("binomial", treatment="drug", fixed="site")
    entries["spline"] = entry("gaussian", treatment="drug", splines={"age": KNOTS})
    return Study(ROWS, entries, sites=range(4))


@pytest.mark.parametrize("family", GLMS)
def test_sampling_weights_with_robust_errors_or_the_models(study, family):
    assert_pooled(study, family, pooled(ROWS, family, weights=ROWS.w, errors="robust"))
    assert_pooled(study, f"{family}-model", pooled(ROWS, family, weights=ROWS.w))


def test_a_weighted_cox_model_with_ties(study):
    assert_agrees(study, "cox", **from_r("cox weights"), tol=1e-6)
    assert_agrees(study, "cox-model", **from_r("cox weights model"), tol=1e-6)
    for estimand in ESTIMANDS:
        assert_agrees(study, f"cox-{estimand}", **from_r(f"cox {estimand}"), tol=1e-6)


def test_errors_are_clustered_by_id():
    study = Study(ROWS, {family: entry(family, weights="w") for family in FAMILIES}, WITH_ID)
    assert_agrees(study, "cox", **from_r("cox weights id"), tol=1e-6)
    for family in GLMS:
        assert_pooled(study, family, pooled(ROWS, family, weights=ROWS.w, errors="id"))


@pytest.mark.parametrize(
    "name", ["gaussian-ate", "poisson-ate", *(f"binomial-{each}" for each in ESTIMANDS)]
)
def test_the_outcome_is_fitted_on_the_treatment_alone(study, name):
    family, estimand = name.split("-")
    weights = propensity_weights(ROWS, estimand)
    assert_pooled(study, name, pooled(ROWS, family, "drug", weights, "robust"))

    columns = pd.get_dummies(ROWS[["age", "ward", "dose", "sex"]], prefix_sep="=", dtype=float)
    treated, others = (ROWS.drug == arm for arm in (1, 0))
    spread = np.sqrt((columns[treated].var() + columns[others].var()) / 2)
    after = [np.average(columns[arm], 0, weights[arm]) for arm in (treated, others)]
    found = study.table(name, "balance.csv").loc[["age", "dose"]]
    before = (columns[treated].mean() - columns[others].mean()) / spread
    np.testing.assert_allclose(found.smd_before, before[found.index], atol=1e-6)
    np.testing.assert_allclose(
        found.smd_after, ((after[0] - after[1]) / spread)[found.index], atol=1e-6
    )


def test_the_propensity_takes_sampling_weights_site_intercepts_and_splines(study):
    weights = propensity_weights(ROWS, weights=ROWS.w)
    assert_pooled(study, "both", pooled(ROWS, "binomial", "drug", weights, "robust"))
    weights = propensity_weights(ROWS, terms=f"{CONFOUNDERS} + C(site)")
    assert_pooled(study, "fixed", pooled(ROWS, "binomial", "drug + C(site)", weights, "robust"))
    weights = propensity_weights(spline_columns(ROWS, KNOTS), terms=f"{CONFOUNDERS} + age_")
    assert_pooled(study, "spline", pooled(ROWS, "gaussian", "drug", weights, "robust"))


def test_a_site_with_one_treatment_adds_nothing_to_the_effect_or_the_balance_within_sites():
    frame = pd.concat([ROWS, patients(90, 1).assign(site=3, drug=1, age=ROWS.age + 20)])
    keys = {"treatment": "drug", "fixed": "site"}
    study = Study(frame, {each: entry("binomial", estimand=each, **keys) for each in ESTIMANDS[:2]})
    for estimand in ESTIMANDS[:2]:
        weights = propensity_weights(ROWS, estimand, f"{CONFOUNDERS} + C(site)")
        expected = pooled(ROWS, "binomial", "drug + C(site)", weights, "robust")
        assert_pooled(study, estimand, expected)
        assert "at 1 of the 4 sites everyone had the same treatment" in study.warnings(estimand)
        assert study.table(estimand, "balance.csv").smd_after.abs().max() < 0.1


def test_one_person_may_not_have_most_of_a_categorys_weight_and_capping_cures_it():
    frame = ROWS.assign(w=ROWS.w.mask(ROWS.index == 4, 400))
    schema = WITH_ID | {"outcomes": ["stay", {"name": "capped", "formula": "min(w, 20)"}]}
    del schema["id"]
    study = Study(frame, WEIGHTED | {"hinted": entry("gaussian", weights="capped")}, schema)
    assert f'most of a total, in ["ward" = "{ROWS.ward[4]}"]' in study.refusal("a")
    assert "`min(w, 20)`" in study.refusal("a") and "hinted" not in study.errors


@pytest.mark.parametrize("privacy", [GUARDED, SHARED], ids=["less a member's own", "of one site"])
def test_nor_most_of_a_total_that_a_member_can_work_out(privacy):
    weights = ROWS.w.where(ROWS.site > 0, 100).mask(ROWS.index == 4, 2000)
    assert not Study(ROWS.assign(w=weights), WEIGHTED).errors
    study = Study(ROWS.assign(w=weights), WEIGHTED, privacy=privacy)
    assert "one person makes up most of a total" in study.refusal("a")


def test_with_an_id_a_persons_rows_count_together():
    is_theirs = (ROWS.site == 0) & (ROWS.index < 90)
    frame = ROWS.assign(person=ROWS.person.mask(is_theirs, -1), w=ROWS.w.mask(is_theirs, 40))
    assert not Study(frame, WEIGHTED).errors
    assert "one person makes up most of a total" in Study(frame, WEIGHTED, WITH_ID).refusal("a")


def test_extreme_propensities_are_refused_and_overlap_weights_cure_it():
    drug = (ROWS.age + np.random.default_rng(0).logistic(size=len(ROWS)) > 60) * 1
    drug[ROWS.age.idxmin()] = 1
    entries = {e: entry("gaussian", treatment="drug", estimand=e) for e in ("ate", "overlap")}
    study = Study(ROWS.assign(drug=drug), entries)
    assert "write `estimand: overlap`" in study.refusal("ate") and "overlap" not in study.errors


def test_a_weight_of_0_is_refused_as_the_table_is_read():
    frame = ROWS.assign(w=ROWS.w.mask(ROWS.index == 4, 0))
    config = {"schema": {"label": "y", "features": ["age"]}}
    config["model"] = {"kind": "regression", "weights": "w"}
    sites = [(rows[["age", "w"]], rows.stay) for _, rows in frame.groupby("site")]
    with pytest.raises(InputError, match="a weight"):
        simulate(sites, config=config)


def test_a_cox_models_propensity_has_the_site_if_the_sites_treat_differently():
    """The drug does nothing, and is given at random within each site."""
    rng, size = np.random.default_rng(0), 6000
    site = np.arange(size) % 3
    frame = pd.DataFrame({"site": site, "age": rng.normal(size=size) + 1.5 * site, "ill": 1})
    frame["drug"] = (rng.random(size) < 0.2 + 0.3 * site) * 1
    frame["days"] = rng.exponential(np.exp(-frame.age))
    schema = {"label": "ill", "classes": [0, 1], "features": ["age", "drug"], "outcomes": ["days"]}
    study = Study(frame, {"a": entry("cox", treatment="drug")}, schema)
    found = study.table("a").loc["drug"]
    assert found.lower < 0 < found.upper and "from age and the site" in study.report("s0")


def test_a_cox_model_needs_three_sites_that_gave_both_treatments():
    frame = ROWS.assign(drug=ROWS.drug.mask(ROWS.site == 0, 1))
    entries = {"a": entry("cox", treatment="drug")}
    assert "`site_totals: shared`" in Study(frame, entries, privacy=GUARDED).refusal("a")
    assert not Study(frame, entries, privacy=SHARED).errors


def test_weights_that_vary_at_one_site_alone_would_show_its_totals():
    frame = ROWS.assign(w=ROWS.w.where(ROWS.site == 0, 1))
    refusal = Study(frame, WEIGHTED, privacy=GUARDED).refusal("a")
    assert "vary at only one or two sites" in refusal and "site_totals: shared" in refusal
    assert not Study(frame, WEIGHTED, privacy=SHARED).errors


def test_for_att_the_balance_does_not_set_apart_a_site_that_treated_everyone(sums):
    frame = pd.concat([ROWS, patients(90, 1).assign(site=3, drug=1)])
    keys = entry("binomial", treatment="drug", fixed="site", estimand="att")
    assert not Study(frame, {"a": keys}, privacy=GUARDED).errors
    total = next(sent.total[0] for sent in sums if sent.name.startswith("balance"))
    _, before, after, _ = np.reshape(total[len(total) // 2 : -1], (4, -1)).astype(float)
    np.testing.assert_allclose(after / after[-1], before / before[-1], atol=1e-9)
    assert after[-1] == pytest.approx(before[-1])
