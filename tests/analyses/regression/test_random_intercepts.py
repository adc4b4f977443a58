"""`random`, against lme4's figures in support/r_figures.R."""

import numpy as np
import pandas as pd
import pytest
from support.method_data import (
    GLMS,
    GUARDED,
    TABLES,
    WITH_ID,
    Study,
    assert_agrees,
    entry,
    from_r,
    patients,
    shared,
)

ROWS = patients()


def assert_lme4(study, name, figures, group):
    expected = from_r(figures)
    assert_agrees(study, name, expected["estimate"], expected["covariance"], 1e-3)
    sd = study.table(name).estimate[f"sd({group})"]
    assert sd == pytest.approx(expected["sd"].item(), rel=1e-3, abs=1e-5)


@shared
def study():
    entries = {f"{f}-{by}": entry(f, random=by) for f in GLMS for by in ("site", "clinic")}
    return Study(ROWS, entries, sites=range(4))


@pytest.mark.parametrize("group", ["site", "clinic"])
@pytest.mark.parametrize("family", GLMS)
def test_sites_and_named_groups_beside_a_site_with_no_rows(study, family, group):
    assert_lme4(study, f"{family}-{group}", f"{family} {group}", group)


@pytest.mark.parametrize(
    ("table", "group"), [("alike", "site"), ("pairs", "clinic"), ("huge", "site")]
)
def test_an_sd_of_0_a_large_one_in_groups_of_two_and_three_huge_groups(table, group):
    entries = {family: entry(family, random=group, errors="model") for family in GLMS}
    study = Study(TABLES[table](), entries)
    for family in GLMS:
        assert_lme4(study, family, f"{family} {table}", group)


def test_a_groups_name_may_be_typed_in_several_ways():
    frame = TABLES["pairs"]()
    names = "ward " + frame.clinic.astype(str)
    frame["clinic"] = names.where(frame.index % 6 < 3, names.str.upper() + ". ")
    study = Study(frame, {"a": entry("gaussian", random="clinic")})
    assert_lme4(study, "a", "gaussian pairs", "clinic")


def test_people_with_several_rows_must_be_the_groups_unless_the_errors_are_accepted():
    entries = {family: entry(family, random="person") for family in GLMS}
    entries["site"] = entry("gaussian", random="site")
    entries["visit"] = entry("gaussian", random="visit")
    entries["accepted"] = entry("gaussian", random="site", errors="model")
    study = Study(ROWS.assign(visit=ROWS.person.astype(str) + ROWS.sex), entries, WITH_ID)
    for family in GLMS:
        assert_lme4(study, family, f"{family} person", "person")
    assert "some people have several rows" in study.refusal("site")
    assert "some people have several rows" in study.refusal("visit")
    assert_lme4(study, "accepted", "gaussian site", "site")


def test_a_row_without_a_group_is_left_out():
    more = patients(30, 1).assign(clinic=None)
    frame = ROWS.reindex(range(390)).fillna(more.set_axis(range(360, 390)))
    study = Study(frame.astype({"site": int}), {"a": entry("gaussian", random="clinic")})
    assert_lme4(study, "a", "gaussian clinic", "clinic")
    assert "in the outcome or a feature: 30" in study.path("", "report.html").read_text()


def test_overdispersed_counts_are_refused_and_both_hints_work():
    falls = np.random.default_rng(0).negative_binomial(1, 0.2, len(ROWS))
    entries = {
        "a": entry("poisson", random="site"),
        "accepted": entry("poisson", random="site", errors="model"),
        "fixed": entry("poisson", fixed="site"),
    }
    study = Study(ROWS.assign(falls=falls), entries)
    assert "times as much as a Poisson model allows" in study.refusal("a")
    assert (study.table("fixed").std_error > 1.5 * study.table("accepted").std_error[1:-1]).all()


def test_groups_too_small_for_the_guard_must_together_hold_enough_people():
    lone = ROWS.clinic.mask(ROWS.index == 7, "alone")
    several = ROWS.clinic.mask(ROWS.index < 9, ROWS.index.astype(str))
    frame = ROWS.assign(lone=lone, several=several, one="all", each=ROWS.index)
    entries = {name: entry("gaussian", random=name) for name in ("lone", "several", "each")}
    study = Study(frame, entries, privacy=GUARDED)
    assert "<3 rows were left out of the whole study, as they were in a group" in study.said[0]
    (listed,) = study.folder.glob("*/local-left-out.csv")
    assert list(pd.read_csv(listed).small_cell) == ['the groups of "lone" with 1 row']
    assert study.table("lone").estimate.notna().all()
    assert "one row in each group" in study.refusal("each")
    assert study.table("several").estimate.notna().all()


def test_an_outcome_that_never_varies_within_a_group_is_refused_at_once():
    frame = ROWS.assign(ill=ROWS.person % 2, stay=ROWS.person % 7)
    study = Study(frame, {family: entry(family, random="person") for family in GLMS[:2]})
    for family in GLMS[:2]:
        assert 'the outcome never varies within a "person"' in study.refusal(family)
