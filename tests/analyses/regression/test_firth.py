"""`firth`, against logistf's figures in support/r_figures.R."""

import pytest
from support.method_data import TABLES, Study, assert_agrees, entry, from_r


@pytest.mark.parametrize("table", ["patients", "separated", "uneven"])
def test_it_is_logistfs_fit_with_and_without_a_term_for_each_site(table):
    frame = TABLES[table]()
    entries = {
        "plain": entry("binomial"),
        "firth": entry("binomial", firth=True),
        "fixed": entry("binomial", firth=True, fixed="site"),
    }
    sites = frame.site.nunique()
    study = Study(frame, entries, sites=range(sites + 1))
    assert_agrees(study, "firth", **from_r(f"firth {table}"), tol=1e-5)
    assert_agrees(study, "fixed", **from_r(f"firth fixed {table}"), tol=1e-5, skip=sites)
    if table == "separated":
        assert "write `firth: true`" in study.refusal("plain")
