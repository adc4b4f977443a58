"""`firth`, against logistf's figures in support/r_figures.R."""

import numpy as np
import pytest
from support.method_data import TABLES, Study, assert_agrees, entry, from_r


@pytest.mark.parametrize("table", ["separated", "uneven"])
def test_it_is_logistfs_fit_with_and_without_a_term_for_each_site(table):
    frame = TABLES[table]()
    entries = {
        "plain": entry("binomial"),
        "firth": entry("binomial", firth=True),
        "fixed": entry("binomial", firth=True, fixed="site"),
        "robust": entry("binomial", firth=True, errors="robust"),
    }
    sites = frame.site.nunique()
    study = Study(frame, entries, sites=range(sites + 1))
    assert_agrees(study, "firth", **from_r(f"firth {table}"), tol=1e-5)
    assert_agrees(study, "fixed", **from_r(f"firth fixed {table}"), tol=1e-5, skip=sites)
    ratios = study.table("robust").std_error / study.table("firth").std_error
    assert ratios.between(1 - 1e-9, 1.2).all()
    if table == "separated":
        np.testing.assert_allclose(ratios, 1)  # the sandwich alone gives about a tenth
        assert "write `firth: true`" in study.refusal("plain")
