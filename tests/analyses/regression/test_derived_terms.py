"""`splines` and `interactions`, against statsmodels on columns made here."""

import numpy as np
import pytest
from support.method_data import (
    FAMILIES,
    GUARDED,
    TERMS,
    Study,
    assert_pooled,
    entry,
    patients,
    pooled,
    shared,
    spline_columns,
)

ROWS = patients()
KNOTS = [48, 57, 63, 72]
SHAPED = {"splines": {"age": KNOTS}, "interactions": [["ward", "sex"], ["age", "drug"]]}
SHAPED_TERMS = f"{TERMS} + ward:sex + age_ + age__ + (age + age_ + age__):drug"


@shared
def study():
    entries = {family: entry(family, errors="model", **SHAPED) for family in FAMILIES}
    entries["counted"] = entry("gaussian", splines={"age": 4})
    entries["all"] = entry("poisson", fixed="site", weights="w", where="dose > 4", **SHAPED)
    return Study(ROWS, entries, sites=range(4))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_spline_that_interacts_and_two_categorical_features_that_do(study, family):
    assert len(study.table(family)) == 14 - (family == "cox")
    assert_pooled(study, family, pooled(spline_columns(ROWS, KNOTS), family, SHAPED_TERMS))


def test_they_combine_with_site_intercepts_weights_and_a_subgroup(study):
    frame = spline_columns(ROWS, KNOTS).query("dose > 4")
    expected = pooled(frame, "poisson", f"{SHAPED_TERMS} + C(site)", frame.w, "robust")
    assert_pooled(study, "all", expected)


def test_a_number_of_knots_go_at_harrells_quantiles(study):
    knots = study.json("counted", "model.json")["splines"]["age"]
    shares = [(ROWS.age <= knot).mean() for knot in knots]
    np.testing.assert_allclose(shares, [0.05, 0.35, 0.65, 0.95], atol=0.01)
    expected = pooled(spline_columns(ROWS, knots), "gaussian", f"{TERMS} + age_ + age__")
    assert_pooled(study, "counted", expected)


def test_few_people_may_not_lie_between_knots_nor_few_values_have_many():
    frame = ROWS.assign(age=ROWS.age.round().mask(ROWS.index == 5, 60.5))
    entries = {
        "few": entry("gaussian", splines={"age": [48, 60, 61, 72]}),
        "hinted": entry("gaussian", splines={"age": [48, 60, 72]}),
        "flag": entry("gaussian", splines={"drug": 3}),
    }
    study = Study(frame, entries, privacy=GUARDED)
    assert 'too few people are in ["age" between 60 and 61]' in study.refusal("few")
    assert '"drug" has too few values, or too many that are equal' in study.refusal("flag")
    assert "hinted" not in study.errors


@pytest.mark.parametrize(
    "keys", [{}, {"interactions": [["ward", "sex"]]}, {"firth": True}], ids=str
)
def test_someone_alone_in_a_pair_of_categories_is_left_out_if_the_pair_has_its_own_totals(keys):
    frame = ROWS.assign(sex=ROWS.sex.mask(ROWS.ward == "w", "f"))
    frame.loc[7, ["ward", "sex"]] = ["w", "m"]
    study = Study(frame, {"a": entry("binomial", **keys)}, privacy=GUARDED)
    assert sum(study.json("a", "model.json")["class_count"]) == len(ROWS) - bool(keys)


def test_under_the_guard_robust_covariances_are_summed_only_within_each_feature():
    study = Study(ROWS, {"a": entry("binomial", errors="robust", **SHAPED)}, privacy=GUARDED)
    found = study.table("a", "covariance.csv")
    owners = found.index.str.replace(r"=\w+|'", "", regex=True).to_numpy()
    np.testing.assert_array_equal(found.notna(), owners == owners[:, None])
    assert study.table("a", "tests.csv").chi_square.notna().all()
