"""Each way that a thin cell exposes someone: done with the guard off, and failing with it on."""

import ast
import math
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hospitals import BOTH, SCHEMA, guarded_and_not, hospitals, patients
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import StandardScaler
from support import ALL_TRAIN, needs_data, read_json, write

from p2p_gnb import load_model, simulate
from p2p_gnb.privacy.bins import Ballot
from p2p_gnb.stats import draws
from p2p_gnb.tables.reader import SourceTable

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOGISTIC = "model: {kind: logistic}\n" + ALL_TRAIN
TEN = "privacy: {min_count: 10}"
SHARED = "privacy: {min_count: 10, site_totals: shared}"


def records_in_the_products(sums, less=None):
    """Try each way to isolate one row, and return the ages and doses that come out."""
    model, sent = read_json("a/model.json"), [s for s in sums if s.name == "products"][-3:]
    inputs = len(model["weights"][0])
    for own in [0, *(np.array(s.own[0], object) for s in sent if less)]:
        products = np.zeros((inputs, inputs))
        products[np.triu_indices(inputs)] = np.array(sent[0].total[0], object) - own
        products += np.triu(products, 1).T
        zero = -model["mean"][2] / model["scale"][2]
        gaps = products[-1] - products[3:-1].sum(axis=0)
        for row in (*products[3:-1], gaps, products[2] - zero * products[-1]):
            if abs(row[-1]) > 2**116:  # more than rounding
                yield (row[:2] / row[-1] * model["scale"][:2] + model["mean"][:2]).round(3).tolist()


@pytest.mark.parametrize(
    ("column", "usual", "lone", "note"),
    [
        ("region", None, "island", '"island" with "north" in "region"'),
        ("region", None, np.nan, 'the gaps with "north" in "region"'),
        ("flag", 0, 1, 'the other values of "flag" were merged with 0'),
    ],
)
@pytest.mark.parametrize("common_at_a", [False, True])
def test_one_person_in_a_category(sums, column, usual, lone, note, common_at_a):
    sites = hospitals()
    for table in sites.tables.values():
        table[column] = table[column] if usual is None else usual
    sites.tables["c"].loc[7, column] = lone
    sites.tables["a"].loc[: 40 * common_at_a - 1, column] = lone  # so that a must subtract its own
    secret = sites.tables["c"].loc[7, ["age", "dose"]].tolist()

    said = sites.run(LOGISTIC)["b"].said
    assert secret in [*records_in_the_products(sums, common_at_a)]
    assert ("one or two people" in said) != common_at_a

    assert all(note in ending.said for ending in sites.run(LOGISTIC + TEN).values())
    assert secret not in [*records_in_the_products(sums, common_at_a)]
    assert note in read_json("b/settings.json")["guarded"]["model"][0]
    spent = 'nothing is left to learn from "flag"' in Path("b/report.html").read_text().replace(
        "&quot;", '"'
    )
    assert spent == (column == "flag" and not common_at_a)
    assert "What the guard changed" in Path("b/public-report.html").read_text()


def test_a_merged_category_gives_the_model_of_the_merged_rows_and_is_predicted_alike():
    sites = hospitals()
    sites.tables["c"].loc[7:9, "region"] = "island"
    sites.run(BOTH + ALL_TRAIN + TEN)
    rows = pd.concat(sites.tables.values())
    merged = rows.replace({"region": {"island": "north"}})
    numbers = StandardScaler().fit_transform(rows[["age", "dose", "flag"]])
    z = np.column_stack([numbers, pd.get_dummies(merged.region)])
    expected = LogisticRegression(solver="newton-cg", tol=1e-12).fit(z, rows.y).predict_proba(z)
    np.testing.assert_allclose(load_model("a/logistic").predict_proba(rows), expected, atol=1e-6)
    bayes = load_model("a/naive-bayes")
    assert bayes.category_count_[0].tolist() == pd.crosstab(merged.y, merged.region).values.tolist()
    np.testing.assert_array_equal(bayes.predict_proba(rows), bayes.predict_proba(merged))


def test_a_lone_gap_among_codes_takes_the_commonest():
    sites = hospitals()
    for table in sites.tables.values():
        table["flag"] = (table.index % 3 > 0).astype(float)
    sites.tables["b"].loc[3, "flag"] = np.nan
    assert 'the gaps in "flag" were merged with 1' in sites.run(ALL_TRAIN + TEN)["a"].said
    means = pd.concat(sites.tables.values()).fillna(1).groupby("y").flag.mean()
    np.testing.assert_allclose(load_model("a").theta_[:, 2], means)


def others_mean(sites, label):
    """What a finds by taking its own rows of a class from the model."""
    model, own = load_model("a"), sites.tables["a"].query(f"y == '{label}'").age
    place = model.classes_.tolist().index(label)
    rows = model.class_count_[place]
    return (model.theta_[place, 0] * rows - own.sum()) / (rows - len(own))


def test_a_class_that_is_nearly_all_one_members(sums):
    sites = hospitals(ill=0)
    sites.tables["a"].loc[:3, "y"] = sites.tables["c"].loc[9, "y"] = "ill"
    for ending in sites.run(ALL_TRAIN + "privacy: {min_count: 5}", status=4).values():
        assert 'fewer than 5 rows for class "ill"' in ending.said
    assert not any(sent.name.startswith("statistics") for sent in sums)
    assert not [*Path().glob("*/model.json")] and sites.ledger("c") == []
    assert '"ill"' not in Path("a/node.log").read_text()

    sites.run(ALL_TRAIN)
    assert others_mean(sites, "ill") == pytest.approx(sites.tables["c"].age[9])


def test_a_class_that_is_thin_in_one_fold():
    sites = hospitals(ill=0.02)
    assert (
        " in fold "
        in sites.run("evaluation: {folds: 5}\nprivacy: {min_count: 3}", status=4)["a"].said
    )


def test_a_few_values_in_a_column_that_is_one_members_are_left_out():
    sites = hospitals()
    a, b, c = sites.tables.values()
    b["dose"], c["dose"] = np.nan, c.dose.where(c.index == 5)
    label = int(c.y[5] == "well")
    own = a.groupby("y").dose.agg(["mean", "size"]).iloc[label]

    sites.run(ALL_TRAIN)
    found = load_model("a").theta_[label, 1] * (own["size"] + 1) - own["mean"] * own["size"]
    assert found == pytest.approx(c.dose[5])
    assert 'values of "dose" were left out as gaps' in sites.run(ALL_TRAIN + TEN)["b"].said
    np.testing.assert_allclose(load_model("a").theta_[:, 1], a.groupby("y").dose.mean())


def test_a_table_is_read_again_only_where_it_is_mended_and_must_not_have_changed(monkeypatch):
    sites, reads, real = hospitals(), [], SourceTable.batches
    sites.tables["c"].loc[0, "flag"] = np.nan
    monkeypatch.setattr(SourceTable, "batches", lambda self: reads.append(self.name) or real(self))
    sites.run(TEN)
    assert sorted(reads) == ["a.csv", "b.csv", "c.csv", "c.csv"]

    def changing(self):
        yield from real(self)
        write(self.name, Path(self.name).read_text() + "1,1,1,north,ill\n")

    monkeypatch.setattr(SourceTable, "batches", changing)
    with pytest.raises(AssertionError, match="table changed during the run"):
        sites.run(TEN + "\ntimeout: 1s")


def smallest_bins():
    found = read_json("a/metrics.json")
    positives, negatives = (found["per_class"][name]["support"] for name in ("ill", "well"))
    curve = found["curves"]["ill"]
    rows = (
        np.array(curve["recall"]) * positives + np.array(curve["false_positive_rate"]) * negatives
    )
    groups = [count for each in found["calibration"].values() for count in each["rows"]]
    return round(np.diff(rows, prepend=0).min()), min(groups)


def test_bins_of_test_rows(sums):
    sites = hospitals(ill=0.1)
    sites.run()
    held_out = draws.seeded(0, np.arange(200)) < 0.3
    tested = pd.concat(table[held_out] for table in sites.tables.values())
    risk, bins = load_model("a").predict_proba(tested)[:, 0], read_json("a/metrics.json")
    curve = bins["curves"]["ill"]  # whose first point is one person, of a class that it shows
    (person,) = np.flatnonzero(risk >= curve["threshold"][0])
    assert curve["precision"][0] == (tested.y.iloc[person] == "ill")

    sums.clear()
    assert "thin bins of test rows were merged" in sites.run(TEN)["c"].said
    assert min(smallest_bins()) >= 10
    found = read_json("a/metrics.json")
    assert abs(risk[:, None] - found["calibration"]["ill"]["predicted"]).min() > 1e-6
    assert found["roc_auc"] == pytest.approx(roc_auc_score(tested.y == "ill", risk), abs=0.03)
    assert found["log_loss"] == bins["log_loss"] and not [*exposures(sums, 10)]
    assert read_json("a/local-metrics.json")["rows"] == held_out.sum()


@pytest.mark.parametrize("classes", [2, 4])
def test_merged_bins_keep_the_figures_of_many_rows(classes):
    rng = np.random.default_rng(classes)
    y = rng.integers(classes, size=6000)
    x = rng.normal(size=(6000, 3)) + np.eye(4)[y, :3]
    sites = [(x[i::3], y[i::3]) for i in range(3)]
    exact, merged = (
        simulate(sites, eval_sets=sites, config={"privacy": {"min_count": k}}).metrics_
        for k in (None, 10)
    )
    assert merged["confusion_matrix"] == exact["confusion_matrix"]
    p = GaussianNB().fit(x, y).predict_proba(x)
    for label, found in enumerate(merged["calibration"].values()):
        area = roc_auc_score(y == label, p[:, label])
        assert merged["per_class"][str(label)]["roc_auc"] == pytest.approx(area, abs=0.002)
        assert np.dot(found["rows"], found["predicted"]) == pytest.approx(
            p[:, label].sum(), abs=0.1
        )
        assert np.dot(found["rows"], found["observed"]) == pytest.approx(sum(y == label), abs=0.1)


def test_small_sites_do_not_blur_a_large_one(sums):
    sites = hospitals(rows=60, ill=0.3)
    sites.tables["a"] = patients(5000, 9, ill=0.3)
    sites.run()
    exact = read_json("a/metrics.json")
    sums.clear()
    said, found = sites.run(TEN)["b"].said, read_json("a/metrics.json")
    calls = [np.sum(each["confusion_matrix"], axis=0)[0] for each in (exact, found)]
    assert (
        0 < (moved := abs(calls[0] - calls[1])) < 30 and f"{moved} test rows had to count" in said
    )
    assert found["roc_auc"] == pytest.approx(exact["roc_auc"], abs=0.01)
    assert "few bins" not in said and not [*exposures(sums, 10)]
    assert "rest on few bins" in hospitals(rows=60).run(TEN)["a"].said


def test_too_few_test_rows_give_a_model_and_no_metrics(sums):
    sites = hospitals()
    patients(2, 9).to_csv("t.csv", index=False)
    assert "too few" in sites.run(TEN, everyone=["--test", "t.csv"])["a"].said
    assert read_json("a/metrics.json")["rows"] == 0 and load_model("a").class_count_.sum() == 600
    assert "test counts" not in {sent.name for sent in sums}


@pytest.mark.parametrize("lacking", ["rows", "test rows"])
def test_fewer_than_three_sites_contribute(sums, lacking):
    sites = hospitals()
    patients(0, 0).to_csv("none.csv", index=False)
    if lacking == "rows":
        sites.tables["c"], options = patients(0, 0), {}
    else:
        options = {name: ["--test", "none.csv"] for name in "ab"}
    told = f"fewer than three of the sites contribute {lacking}"
    assert all(told in end.said for end in sites.run(TEN, status=4, **options).values())
    assert not any(sent.name.startswith("statistics") for sent in sums)

    assert all(told in end.said for end in sites.run(ALL_TRAIN * (not options), **options).values())
    assert "Not every site&#x27;s own part is hidden" in Path("a/report.html").read_text()
    if lacking == "rows":
        assert others_mean(sites, "ill") == pytest.approx(
            sites.tables["b"].query("y=='ill'").age.mean()
        )
        assert "this site has no rows" in sites.check("c")
    else:
        assert read_json("a/metrics.json") == read_json("c/local-metrics.json")


def test_a_sparse_column_whose_sites_share_no_category_is_merged_and_not_refused():
    sites = hospitals()
    for table, (rows, region) in zip(
        sites.tables.values(), [(3, "north"), (1, "south"), (0, "")], strict=True
    ):
        table["region"] = np.where(table.index < rows, region, "")
    assert '"south" with the gaps' in sites.run(ALL_TRAIN + "privacy: {min_count: 3}")["a"].said


@pytest.mark.parametrize("feature", ["{name: site, categories: [1, 2, 7]}", "site"])
def test_a_feature_that_names_the_site(sums, feature):
    sites = hospitals()
    sites.schema = SCHEMA.replace("[age,", f"[{feature}, age,")
    for table, value in zip(sites.tables.values(), (1, 2, 7), strict=True):
        table["site"] = value
    told = 'the values of "site" set a site apart'
    for ending in sites.run(ALL_TRAIN + TEN, status=4).values():
        assert told in ending.said and "site_totals: shared" in ending.said
    assert not any(sent.name.startswith("statistics") for sent in sums)

    assert all(told in ending.said for ending in sites.run(ALL_TRAIN).values())
    model, ill = load_model("a"), [(table.y == "ill").sum() for table in sites.tables.values()]
    found = model.category_count_[0][0]
    if feature == "site":
        mean, rows = model.theta_[0, 0], model.class_count_[0]
        powers = [rows, rows * mean, rows * (model.var_[0, 0] + mean**2)]
        found = np.linalg.solve(np.vander([1, 2, 7], increasing=True).T, powers).round()
    assert found.tolist() == ill
    assert "own part is masked" not in Path("a/report.html").read_text()

    sites.run(ALL_TRAIN + SHARED)
    assert "agreed that they may learn each site" in Path("a/public-report.html").read_text()


def test_a_constant_that_all_sites_share_sets_none_apart():
    sites = hospitals()
    for table in sites.tables.values():
        table["dose"], table["region"] = 7, "north"
    assert "apart" not in sites.run(TEN)["a"].said


def test_with_site_totals_shared_min_count_holds_within_each_site():
    sites = hospitals()
    sites.tables["c"] = patients(200, 5, ill=0.02)
    sites.run(ALL_TRAIN + TEN)
    assert "some site has fewer than 10" in sites.run(ALL_TRAIN + SHARED, status=4)["a"].said
    assert 'fewer than 10 rows for class "ill"' in sites.check("c", status=4)


@pytest.mark.parametrize("change", ["one row lacks it", "one row differs", "a site lacks it"])
def test_two_outcomes_of_nearly_the_same_rows(change):
    sites = hospitals("abcd")
    sites.schema += "\n  outcomes: [{name: died, categories: [ill, well]}]"
    for table in sites.tables.values():
        table["died"] = table.y
    c = sites.tables["c"]
    changed = c.index == 4 if "one row" in change else c.index >= 0
    c.loc[changed, "died"] = {"ill": "well", "well": "ill"}[c.y[4]] if "differs" in change else None
    study = "study: [{name: p, kind: naive-bayes}, {name: q, kind: naive-bayes, outcome: died}]\n"

    assert (
        "no result for q, but p finished" in sites.run(study + ALL_TRAIN + TEN, status=4)["a"].said
    )
    assert not Path("a/q").exists()
    sites.run(study + ALL_TRAIN, everyone=["--allow-difference"])
    p, q = (m.theta_[:, 0] * m.class_count_ for m in map(load_model, ("a/p", "a/q")))
    label = int(c.y[4] == "well")
    assert (p - q)[label] == pytest.approx(c.age[changed & (c.y == c.y[4])].sum())


@given(st.integers(0, 2**32), st.integers(2, 6), st.integers(1, 12), st.booleans())
def test_no_member_finds_a_merged_bin_thin(seed, members, least, within_site):
    rng = np.random.default_rng(seed)
    own = rng.poisson(rng.exponential(1, (members, 1, 2, 1)) ** 3, (members, 1, 2, 40))
    watched, ballot = own if within_site else own.sum(axis=0) - own, Ballot(own.sum(axis=0), least)
    agreed = ballot.outcome(np.sum([ballot.vetoes(each) for each in watched], axis=0))
    assert (agreed is None) == any(0 < each.sum() < least for each in watched)
    if agreed:
        parts = np.array([np.bincount(ballot.into(agreed, o)[0], o.ravel(), 80) for o in own])
        merged = parts if within_site else parts.sum(axis=0) - parts
        assert not ((merged > 0) & (merged < least)).any()


COUNTS = ("the roll call", "the census", "census ", "the thin", "the sites that", "counts in")
COUNTS += ("the columns that", "histograms", "quartiles")


def people_in(name, parts):
    """The people behind each sum of values that a vector holds, worked out from the vector alone.

    The tables' numbers are age, dose and flag, which is 0 or 1; then come a feature's categories.
    """
    if name.startswith("statistics"):
        rows, known, categories = parts["rows"], parts["known"], parts["categories"].sum(axis=1)
        ones = np.rint(parts["sums"][..., 2].sum(axis=1).astype(float) / 2**192)
        gaps = rows.sum(axis=1) - categories.sum(axis=1)
        flags = np.array([ones, known[..., 2].sum(axis=1) - ones])
        return {"class": rows, "all": rows.sum(axis=1), "known": known.sum(axis=1)} | {
            "known in class": known,
            "category": np.column_stack([categories, gaps]),
            "flag": flags,
        }
    if name.startswith("test counts") and "own" in parts:
        people = parts["own"] + parts["others"]
        assert parts["unmerged"].sum() == people.sum()  # counts alone, which went first
        assert not (parts["predicted"] + parts["places"])[people == 0].any()
        return {"bin": people, "side": people.sum(axis=-1)}
    if name.startswith("test counts"):
        return {"bin": parts["histogram"].sum(axis=2)}
    assert name.startswith((*COUNTS, "products", "round", "fold round", "the update")), name
    return {}


def exposures(sums, least):
    """Yield each sum of values over too few people: in a total, less a part, or between two."""
    views = {}
    for sent in sums:
        layout = ast.literal_eval(sent.premise.partition(" ")[2])
        total, own = (
            {key: np.array(flat, object).reshape(shape) for (key, shape, _), flat in zip(layout, v)}  # noqa: B905
            for v in (sent.total, sent.own)
        )
        views["all", sent.name] = total
        views[sent.member, sent.name] = {key: total[key] - own[key] for key in total}
    found = {key: people_in(key[1], parts) for key, parts in views.items()}
    for (member, name), parts in views.items():
        if name.startswith("products"):  # which are means over the rows
            rows = views["all", name.replace("products", "statistics")]["rows"].sum()
            found[member, name] = {"category": categories_in(parts["x"][0], rows)}
    for (member, name), cells in found.items():
        for kind, people in cells.items():
            between = [people]
            if name == "statistics for second":
                first = found.get((member, name.replace(" for second", " for first")))
                between += [first[kind] - people] if first else []
            if any(((abs(each) > 0) & (abs(each) < least)).any() for each in between):
                yield member, name, kind


def categories_in(vector, rows):
    inputs = math.isqrt(2 * len(vector))
    products = np.zeros((inputs, inputs))
    products[np.triu_indices(inputs)] = vector
    counts = np.rint(products[3:, -1] / 2**136 * rows)
    return np.append(counts[:-1], counts[-1] - counts[:-1].sum())


def random_federation(seed):
    rng, tables = np.random.default_rng(seed), []
    for site in range(rng.integers(2, 5)):
        rows = rng.integers(30, 120)
        table = patients(rows, [seed, site])

        def some(rows=rows):
            return rng.random(rows) < rng.choice([0, 0.01, 0.03, 0.3, 0.97, 1])

        table["flag"] = some().astype(float)
        table.loc[some() & some(), "region"] = "island"
        table["dose"] = table.dose.where(some())
        for column in ("flag", "region"):
            table[column] = table[column].mask(some() & some())
        table.loc[:1, "region"] = "north"  # or a feature might set a site apart
        table.loc[: 5 * (site == 0) - 1, "flag"] = [0, 1, 0, 1, 0] * (site == 0)
        table["died"] = table.y.mask(rng.random(rows) < [0, 0.01, 0.4][seed % 3])
        lacking = table.died.isna() & (table.y == "ill")  # whose few doses only a difference shows
        table["dose"] = table.dose.mask(lacking & (rng.random(rows) < 0.9))
        tables.append((table.drop(columns="y"), table.y))
    study = [
        {"name": "first", "kind": "naive-bayes"},
        {"name": "rounds", "kind": "logistic", "max_rounds": 2},
        {"name": "second", "kind": "naive-bayes", "outcome": "died"},
    ]
    regions = {"name": "region", "categories": ["island", "north", "south"]}
    schema = {
        "label": "y",
        "classes": ["ill", "well"],
        "features": ["age", "dose", "flag", regions],
    }
    schema["outcomes"] = [{"name": "died", "categories": ["ill", "well"]}]
    evaluation = {"folds": 2} if seed % 2 else {"holdout": 0.3}
    return tables, {"schema": schema, "study": study, "evaluation": evaluation}


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "12"))))
def test_random_federations_sum_no_value_over_too_few_people(sums, seed):
    (tables, config), least = random_federation(seed), [2, 3, 5, 3][seed % 4]
    simulate(tables, config=config | {"privacy": {"min_count": least}}, out="out")
    assert [*exposures(sums, least)] == []
    assert {"statistics for first", "round 1 for rounds"} <= {sent.name for sent in sums}


def test_without_min_count_the_same_search_finds_every_kind_of_exposure(sums):
    kinds = set()
    for seed in range(4):
        tables, config = random_federation(seed)
        sums.clear()
        simulate(tables, config=config, out="out")
        kinds |= {(name.split()[0], kind) for _, name, kind in exposures(sums, 3)}
    in_statistics = {("statistics", kind) for kind in ("all", "known in class", "category", "flag")}
    assert kinds >= {*in_statistics, ("products", "category"), ("test", "bin")}


@needs_data
def test_the_heart_hospitals_lose_little_to_min_count():
    guarded, plain = guarded_and_not("heart")
    assert guarded == pytest.approx(plain, abs=0.005) and guarded != plain
