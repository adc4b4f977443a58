"""`meta`, against each site's own fit and metafor's summary, in support/r_figures.R."""

import numpy as np
import pandas as pd
import pytest
from support.commands import config_of
from support.method_data import FAMILIES, Study, entry, from_r, patients, shared, uneven

from p2p_gnb import P2PError
from p2p_gnb.node.plan import Plan


def assert_metafor(study, name, term, figures):
    expected = from_r(figures)
    sites = study.table(name, "sites.csv").query("term == @term").dropna(subset="estimate")
    assert sites.index.tolist() == ["s0", "s1", "s2", "all sites"]
    np.testing.assert_allclose(sites.estimate, expected["estimate"], rtol=1e-4)
    np.testing.assert_allclose(sites.std_error, expected["std_error"], rtol=1e-4)
    found = study.table(name, "heterogeneity.csv").loc[term]
    np.testing.assert_allclose(found, expected["heterogeneity"], rtol=1e-3, atol=1e-8)


@shared
def study():
    entries = {family: entry(family, meta="drug") for family in FAMILIES}
    entries["ward"] = entry("binomial", meta="ward")
    entries["treatment"] = entry("binomial", meta="drug", treatment="drug")
    return Study(patients(), entries, sites=range(4))


@pytest.mark.parametrize("name", [*FAMILIES, "treatment"])
def test_effects_that_differ_between_sites_one_of_which_has_no_rows(study, name):
    assert_metafor(study, name, "drug", f"meta {name}")
    assert study.table(name, "heterogeneity.csv").tau_squared.item() > 0
    assert 'the meta-analysis leaves out "s3"' in study.warnings(name)
    assert "no estimate of its own: no complete rows" in study.report("s3")
    assert "no estimate of its own" not in study.report("s3", "public-")


def test_each_of_a_features_terms_has_its_own_summary(study):
    for category in "vw":
        assert_metafor(study, "ward", f"ward={category}", f"meta ward{category}")


def test_one_arm_or_no_events_leaves_a_site_out_but_separation_in_another_feature_does_not():
    study = Study(uneven(), {"a": entry("binomial", meta="drug")})
    assert_metafor(study, "a", "drug", "meta uneven")
    assert 'leaves out "s3" and "s4"' in study.warnings("a")
    assert "no contrast in" in study.report("s3") and "a constant outcome" in study.report("s4")


def test_under_the_guard_all_must_have_agreed_to_share_their_own_figures():
    text = "schema: {label: y, features: [a, b]}\nmodel: {kind: regression, meta: a}\n"
    config = config_of(text + "privacy: {min_count: 3}")
    with pytest.raises(P2PError, match="meta: a") as caught:
        Plan.read(config, config.schema())
    assert "site_totals: shared" in caught.value.hint
    config = config_of(text + "privacy: {min_count: 3, site_totals: shared}")
    Plan.read(config, config.schema())


def test_a_tiny_sites_robust_error_is_no_less_than_its_models():
    frame = pd.concat([patients(), patients(9, 3).assign(site=3)])
    entries = {kind: entry("gaussian", meta="drug", errors=kind) for kind in ("robust", "model")}
    study = Study(frame, entries)
    robust, model = (study.table(kind, "sites.csv").std_error for kind in entries)
    assert robust["s3"] == pytest.approx(model["s3"]) and robust["s0"] != pytest.approx(model["s0"])
