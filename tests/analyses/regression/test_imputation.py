"""`imputations`, against mice's figures in support/r_figures.R, and what its rounds show."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from support.method_data import (
    GUARDED,
    TABLES,
    Study,
    assert_pooled,
    entry,
    from_r,
    patients,
    pooled,
    with_missing,
)
from system import imputation_coverage

from p2p_gnb.stats import rubin
from p2p_gnb.stats.chains import Chains, Encoding
from p2p_gnb.stats.draws import SecretDraws
from p2p_gnb.stats.statistic import symmetric

ROWS = patients()


@pytest.mark.parametrize(
    ("table", "family", "figures"),
    [
        ("rare", "binomial", "rare"),
        ("unmeasured", "gaussian", "unmeasured"),
        ("incomplete", "cox", "cox"),
    ],
)
def test_it_is_within_a_third_of_a_standard_error_of_mice(table, family, figures):
    study = Study(TABLES[table](), {"a": entry(family, imputations=50)})
    found, mice = study.table("a"), from_r(f"mice {figures}")
    assert (abs(found.estimate - mice["estimate"]) < mice["std_error"] / 3).all()
    np.testing.assert_allclose(found.std_error, mice["std_error"], rtol=0.2)
    fractions = study.table("a", "imputation.csv").missing_information
    np.testing.assert_allclose(fractions, mice["missing_information"], atol=0.2)


def test_with_nothing_missing_it_is_the_plain_fit():
    assert_pooled(
        Study(ROWS, {"a": entry("gaussian", imputations=2)}), "a", pooled(ROWS, "gaussian")
    )


def imputed_fit(frame, seed, times=5, rounds=6):
    """Impute one table of the coverage trial in this process, and pool the linear fits."""
    ward = frame.ward.map({"u": 0, "v": 1, "w": 2})
    values = np.array([frame.age, frame.dose, ward])
    numeric = [Encoding(np.empty(0), np.empty(0), np.nanmean(x), np.nanstd(x)) for x in values[:2]]
    shares = ward.value_counts(normalize=True).sort_index().to_numpy()
    encodings = [*numeric, Encoding(np.arange(3.0), shares)]
    y, draws = frame.y.to_numpy(), SecretDraws(seed.to_bytes(32))
    chains = Chains(values, encodings, [1, 2], y[None] - y.mean(), times, False, draws)
    for number in range(rounds):
        chains.redraw(chains.sums(len(y)), len(y), number)
    estimates, within = [], 0
    for age, dose, ward in map(chains.completed, range(times)):
        x = np.array([np.ones(len(y)), age, dose, ward == 1, ward == 2])
        estimate, (squares,), *_ = np.linalg.lstsq(x.T, y)
        estimates.append(estimate)
        within += np.linalg.inv(x @ x.T) * squares / (len(y) - len(x)) / times
    covariance, degrees, _ = rubin.pool(np.array(estimates), within, len(y) - len(x))
    return np.mean(estimates, axis=0), stats.t.ppf(0.975, degrees) * covariance.diagonal() ** 0.5


def test_intervals_cover_the_truth_after_imputation_and_not_from_complete_rows():
    truth, imputed, complete = imputation_coverage.TRUTH.to_numpy(), [], []
    for seed in range(100):
        frame = imputation_coverage.table("gaussian", seed, rows=300)
        estimate, reach = imputed_fit(frame, seed)
        imputed.append(abs(estimate - truth) < reach)
        rows = frame.dropna()
        x = np.array([np.ones(len(rows)), rows.age, rows.dose, rows.ward == "v", rows.ward == "w"])
        lower, upper = sm.OLS(rows.y.to_numpy(), x.T).fit().conf_int().T
        complete.append((lower < truth) & (truth < upper))
    assert 0.92 <= np.mean(imputed) <= 0.98 and np.mean(complete) < 0.9


def totals(sums, start):
    """Return the first member's view of each total whose name starts so, as a flat array."""
    named = defaultdict(list)
    for sent in sums:
        if sent.name.startswith(start):
            named[sent.name] = np.array([x for part in sent.total[:-1] for x in part], object)
    return list(named.values())


def changing_products(frame, sums, **settings):
    """Return which entries of the first chain's X'X differ between rounds.

    Its inputs are age, ward's two, dose, sex, drug, the outcome and the constant.
    """
    sums.clear()
    study = Study(frame, {"a": entry("gaussian", imputations=2)}, **settings)
    assert not study.errors
    rounds = np.array(totals(sums, "imputation round"))[:, :36]
    matrices = np.zeros((len(rounds), 8, 8))
    matrices[:, *np.triu_indices(8)] = rounds / rounds[0, -1] * len(frame)
    return matrices - matrices[0]


def test_a_few_who_lack_a_value_keep_their_first_draw_or_the_rounds_would_show_them(sums):
    few = ROWS.query("ward == 'u' and sex == 'f' and drug == 0").groupby("site").head(2).index
    frame = ROWS.assign(dose=ROWS.dose.mask(ROWS.index.isin(few)))  # enough for every category
    assert not changing_products(frame, sums, privacy=GUARDED).any()

    # With the guard off and one such row, the change in X'X is that row times the change in dose.
    change = changing_products(ROWS.assign(dose=ROWS.dose.mask(ROWS.index == 4)), sums)[1]
    age = change[0, 3] / change[3, 7] * ROWS.age.std(ddof=0) + ROWS.age.mean()
    assert age == pytest.approx(ROWS.age[4])


def test_so_do_the_few_in_one_category_though_many_lack_the_value(sums):
    lacks = (ROWS.index < 120) & (ROWS.sex == "f")
    lacks[ROWS.index[ROWS.sex == "m"][0]] = True
    frame = ROWS.assign(dose=ROWS.dose.mask(lacks))
    for settings, is_hidden in (({"privacy": GUARDED}, True), ({}, False)):
        change = changing_products(frame, sums, **settings)[1:]
        in_sex = change[:, 3, 4] / change[:, 3, 7]  # constant, if only women's doses change
        assert (np.ptp(in_sex) < 1e-6) == is_hidden


@pytest.mark.parametrize("people", [1, 2])
def test_one_or_two_who_lack_a_number_are_left_out_before_any_total(people):
    frame = ROWS.assign(dose=ROWS.dose.mask(ROWS.index < people))
    study = Study(frame, {"a": entry("gaussian", imputations=2)}, privacy=GUARDED)
    assert_pooled(study, "a", pooled(ROWS[people:], "gaussian"))


def test_one_information_matrix_is_summed_however_many_imputations(sums):
    sizes = []
    for times in (2, 4):
        sums.clear()
        Study(with_missing(ROWS), {"a": entry("binomial", imputations=times, errors="robust")})
        matrices = totals(sums, ("products", "information", "robust"))
        sizes.append([len(total) for total in matrices])
        assert max(map(len, totals(sums, "round"))) == times * (1 + 7)
    assert sizes[0] == sizes[1] and len(sizes[0]) == 3


def test_a_site_that_lacks_a_column_is_still_adjusted_for_it_in_a_meta_analysis():
    frame = TABLES["unmeasured"]()
    entries = {name: entry("gaussian", imputations=5, meta=name) for name in ("drug", "dose")}
    study = Study(frame, entries)
    assert 'the meta-analysis leaves out "s0"' in study.warnings("dose")
    found = study.table("drug", "sites.csv").loc["s0"]
    crude, _ = pooled(frame[frame.site == 0], "gaussian", "age + ward + sex + drug")
    assert pd.notna(found.estimate) and found.estimate - crude["drug"] > 1


def test_two_chains_that_differ_in_one_rows_category_do_not_show_that_row(sums):
    rng = np.random.default_rng(5)
    drug = np.where(rng.random(360) < 0.1, np.nan, rng.random(360) < 0.03)
    frame = ROWS.assign(drug=drug)
    ages = ((frame.age - frame.age.mean()) / frame.age.std(ddof=0))[frame.drug.isna()].to_numpy()
    for settings, shows in (({"privacy": GUARDED}, False), ({}, True)):
        change = changing_products(frame, sums, **settings)
        change = (change[:, None] - change).reshape(-1, 8, 8)
        one_more = np.isclose(change[:, 5, 7], 1)
        assert one_more.any()
        assert np.isclose(change[one_more, 0, 5, None], ages, atol=1e-9).any() == shows


def test_no_category_is_imputed_for_just_one_or_two_people(sums):
    """Less the complete rows' total, that category's would be their records."""
    few = ROWS.query("site == 1 and sex == 'f' and drug == 0").index[:4]
    frame = ROWS.assign(ward=ROWS.ward.mask(ROWS.index.isin(few)))
    entries = {"complete": entry("gaussian"), "imputed": entry("gaussian", imputations=2)}
    Study(frame, entries, privacy=GUARDED)
    counts = []
    for name, rows in (("complete", 356), ("imputed", 360)):
        (total,) = totals(sums, f"products for {name}")
        counts.append(symmetric((total / total[-1]).astype(float))[1:4, -1] * rows)
    assert sorted((counts[1] - counts[0]).round()) == [0, 0, 4]


def test_a_skewed_feature_is_imputed_with_its_skew():
    rng = np.random.default_rng(0)
    values = np.where(np.arange(2000) < 800, np.nan, rng.exponential(size=2000))[None]
    encoding = Encoding(np.empty(0), np.empty(0), 1.0, 1.0)
    chains = Chains(values, [encoding], [0], rng.normal(size=(1, 2000)), 1, False, SecretDraws(b""))
    chains.redraw(chains.sums(2000), 2000, 0)
    assert 1.2 < stats.skew(chains.completed(0)[0, :800]) < 2.8  # an exponential's is 2


def test_a_skewed_feature_and_an_interaction_keep_their_effects():
    rng, size = np.random.default_rng(1), 1800
    frame = pd.DataFrame({"site": np.arange(size) % 3, "drug": rng.integers(2, size=size)})
    frame = frame.assign(dose=rng.lognormal(1, 1.2, size), age=rng.normal(size=size))
    frame["ill"] = (0.1 * frame.dose + rng.logistic(size=size) > 1.5) * 1
    frame["stay"] = frame.age * frame.drug + rng.normal(size=size)
    schema = {"label": "ill", "classes": [0, 1], "features": ["dose", "age", "drug"]}
    entries = {
        "skewed": entry("binomial", features=["dose", "drug"], imputations=10),
        "varying": entry("gaussian", features=["age", "drug"], imputations=10),
    }
    entries["varying"]["interactions"] = [["age", "drug"]]
    study = Study(
        with_missing(frame, 0.4, ["dose", "age"]), entries, schema | {"outcomes": ["stay"]}
    )
    for name, term, truth in (("skewed", "dose", 0.1), ("varying", "age:drug", 1)):
        found = study.table(name).loc[term]
        assert found.lower < truth < found.upper


def test_counts_that_are_too_uneven_are_not_imputed():
    frame = with_missing(
        ROWS.assign(years=ROWS.years**4, falls=(ROWS.falls * ROWS.years**3).round())
    )
    study = Study(frame, {"a": entry("poisson", imputations=2), "hinted": entry("poisson")})
    assert "remove `imputations`" in study.refusal("a") and "hinted" not in study.errors


def test_few_imputed_categories_at_many_sites_still_settle():
    frame = patients(360, 4).assign(site=np.arange(360) % 6)
    frame = with_missing(frame, 0.04, ["drug", "sex", "dose"], 4)
    assert not Study(frame, {"b": entry("binomial", imputations=3)}, privacy=GUARDED).errors
