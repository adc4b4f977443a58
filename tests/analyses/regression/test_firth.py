"""`firth`, against logistf's figures in support/r_figures.R."""

import numpy as np
import pandas as pd
import pytest
from support.method_data import TABLES, WARD, Study, assert_agrees, entry, from_r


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


def test_it_converges_where_newtons_steps_would_overshoot_for_ever():
    """With only a term for each category, the estimate adds a half to each count."""
    counts = {"u": (4, 0), "v": (1, 3), "w": (110, 2)}  # the ill, and the well
    rows = [(ward, ill) for ward, (n, well) in counts.items() for ill in [1] * n + [0] * well]
    frame = pd.DataFrame(rows, columns=["ward", "ill"]).assign(site=np.arange(120) % 3)
    schema = {"label": "ill", "classes": [0, 1], "features": [WARD]}
    found = Study(frame, {"a": entry("binomial", firth=True)}, schema).table("a").estimate
    u, v, w = (np.log((ill + 0.5) / (well + 0.5)) for ill, well in counts.values())
    np.testing.assert_allclose(found, [u, v - u, w - u], atol=1e-6)
