"""`describe`, against pandas on the pooled rows."""

import ast
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from support.commands import DATA, UNGUARDED, config_of, needs_data, read_json, run
from support.threaded_nodes import BOUNDED, SCHEMA, Hospitals, hospitals, patients, real
from system.real_studies import left_out, used

from p2p_gnb import InputError, simulate
from p2p_gnb.analyses import describe, quantiles
from p2p_gnb.analyses.quantiles import Spread
from p2p_gnb.batch import Batch
from p2p_gnb.node.plan import Plan
from p2p_gnb.privacy import noise
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.histograms import ALL
from p2p_gnb.stats.moments import Moments

BY_REGION = "model: {kind: describe, by: region}\n"
WITH_A_MODEL = "study: [{name: cohort, kind: describe, by: %s}, {kind: naive-bayes}]\n"
TEN = "privacy: {min_count: 10}\n"


def described(path):
    table = pd.read_csv(path, dtype={"category": str, "group": str})
    return table.fillna({"category": ""}).set_index(["column", "category", "group"]).sort_index()


def rank_error(values, share, found):
    """Return how many rows away from its true rank a quantile is."""
    rank = share * len(values)
    return max((values < found).sum() - rank, rank - (values <= found).sum(), 0)


def assert_describes(path, frame, by=None, rows_off=0):
    groups = {"all": frame} | ({str(k): v for k, v in frame.groupby(by)} if by else {})
    for (column, category, group), found in described(path).iterrows():
        cells = groups.get(group, frame[:0])[column]
        known = cells.dropna()
        assert found.missing == cells.isna().sum()
        assert found.rows == ((known.astype(str) == category).sum() if category else len(known))
        if category or not len(known):
            assert found["mean":"q3"].isna().all()
            continue
        assert [found["mean"], found.sd] == pytest.approx([known.mean(), known.std()], nan_ok=True)
        if not rows_off:
            assert [*found["q1":"q3"]] == pytest.approx(
                [*known.quantile([0.25, 0.5, 0.75])], rel=1e-12
            )
            continue
        for share, quartile in zip((0.25, 0.5, 0.75), found["q1":"q3"], strict=True):
            assert rank_error(known, share, quartile) <= max(len(known) / 1000, rows_off)


def test_every_row_and_column_is_described_by_group_and_in_all():
    sites = hospitals()
    sites.schema += "\n  outcomes: [days]"
    for seed, table in enumerate(sites.tables.values()):
        rng = np.random.default_rng(seed)
        table["days"] = rng.pareto(0.7, len(table))
        for column in ("dose", "region", "y"):
            table[column] = table[column].mask(rng.random(len(table)) < 0.1)
    said = sites.run(BY_REGION + UNGUARDED)["a"].said
    pooled = pd.concat(sites.tables.values())
    assert_describes("a/table.csv", pooled, "region")
    table = Path("a/table.csv").read_text()
    assert table.startswith("column,category,group,rows,missing,mean,sd,q1,median,q3\n")
    assert table == Path("c/table.csv").read_text()
    assert {*described("a/table.csv").index.levels[0]} == {*pooled}
    assert {*described("a/table.csv").index.levels[2]} == {"all", "island", "north", "south"}
    page = Path("a/public-report.html").read_text()
    assert (
        f"{pooled.region.isna().sum()} are missing &quot;region&quot;" in page
        and page.count("<figure>") == 3
    )
    assert "read a.csv: 200 rows\n" in said and "table.csv" in run("verify", "b").stdout


class OneSite:
    """Just enough of a cohort to search one site's values."""

    position = 0

    def __init__(self, values, least, shares=3):
        self.shares = shares
        self.batch = Batch(values[None], np.zeros(len(values), np.int64), np.arange(len(values)))
        self.least = least

    def rows(self, name):
        return self.batch

    def total(self, name, statistic):
        assert statistic.own.size <= quantiles.most_counts(self.shares)
        return statistic.own

    def merged_bins(self, name, own):
        assert not own  # there are no others, so it keeps its rounded counts
        return []

    def progress(self, text, fraction):
        pass


def search(values, least=1):
    sd = values.std(ddof=1) if len({*values}) > 1 else 0
    spread = Spread(len(values), values.mean() if sd else values[0], sd)
    return describe.find_distributions(OneSite(values, least), {(0, ALL): spread}).quartiles.get(
        (0, ALL), []
    )


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 400), st.sampled_from([3, 10]))
def test_quartiles_are_found_in_any_distribution(seed, rows, least):
    rng = np.random.default_rng(seed)
    kinds = [
        rng.integers(0, 5, rows) / 3,
        rng.standard_cauchy(rows) ** 3,
        1.7e9 + rng.normal(size=rows),
        np.where(rng.random(rows) < 0.6, 0, rng.exponential(1e-7, rows)),
        np.append(rng.normal(size=rows), 3e38),
    ]
    values = kinds[seed % len(kinds)].astype(float)
    expected = np.quantile(values, [0.25, 0.5, 0.75])
    np.testing.assert_allclose(search(values), expected, rtol=1e-14)
    for share, found in zip((0.25, 0.5, 0.75), search(values, least), strict=False):
        assert rank_error(values, share, found) <= 3 * least
    assert bool(search(values, least)) == (len(values) > 2 * least)


KNOTS = [0.025, 0.1833, 0.3417, 0.5, 0.6583, 0.8167, 0.975]


def knots(values, least):
    schema = config_of("schema: {features: [x]}\nmodel: {kind: describe}").schema()
    site, moments = OneSite(values, least, len(KNOTS)), Moments(schema)
    summary = moments.read(moments.tally(site.batch), 0)
    return quantiles.find(site, site.batch, schema, summary, {0: KNOTS}).get(0)


@pytest.mark.parametrize("rows", [2, 25, 1000])
def test_any_quantiles_are_found_even_in_long_tails(rows):
    rng = np.random.default_rng(rows)
    two_heaps = np.where(np.arange(rows) < 0.03 * rows, -50, 0) + rng.normal(size=rows)
    for values in (two_heaps, rng.lognormal(0, 2, rows), 1.7e9 + rng.normal(size=rows)):
        assert knots(values, 1) == pytest.approx(np.quantile(values, KNOTS), rel=1e-14)
        if rows == 2:
            assert knots(values, 3) is None
            continue
        for share, found in zip(KNOTS, knots(values, 3), strict=True):
            assert rank_error(values, share, found) <= 9 and len(repr(found)) < 16


def test_under_the_guard_no_quantile_is_among_the_few_most_extreme_values():
    lowest, *_, highest = knots(np.arange(100.0), 10)
    assert lowest >= 10 and highest <= 90


def test_between_two_values_the_median_is_their_mean():
    assert search(np.array([1.0, 2, 3, 4])) == [1.75, 2.5, 3.25]
    assert search(np.array([1.0, 2, 4, 13, 27, 60, 100, 370]))[1] == 20


def people_behind(sums, name, less_own=True):
    """For each member, the others' known values of each numeric column in each group."""
    for sent in (sent for sent in sums if sent.name == name):
        layout = ast.literal_eval(sent.premise.partition(" ")[2])
        at = [key for key, _, _ in layout].index("known")
        yield (
            (np.array(sent.total[at]) - np.array(sent.own[at]) * less_own)
            .reshape(layout[at][1])
            .sum(axis=0)
        )


@pytest.mark.parametrize(("column", "value"), [("region", "island"), ("region", None), ("y", None)])
def test_a_few_rows_that_would_be_described_apart_are_left_out(sums, column, value):
    sites = hospitals(rows=300)
    sites.tables["b"].loc[7, [column, "age"]] = value, 1234.5
    sites.run(WITH_A_MODEL % "region" + TEN)
    assert left_out(sites) == {"a": [], "b": [7], "c": []}
    assert_describes("a/cohort/table.csv", used(sites), "region", rows_off=10)
    for people in people_behind(sums, "statistics for cohort"):
        assert not ((people > 0) & (people < 10)).any()


@pytest.mark.parametrize("by", ["y", "region"])
def test_a_category_that_was_left_out_is_explained_but_looks_like_one_that_nobody_has(by):
    """The public report must not reveal that someone has a rare value."""
    note, sites, tables = "A category with 0 rows may have had a few", hospitals(), []
    model = f"model: {{kind: describe, by: {by}}}"
    sites.tables["b"].loc[7, "region"] = "island"
    sites.run(f"study: [{{name: cohort, kind: describe, by: {by}}}, {{kind: naive-bayes}}]\n{TEN}")
    assert left_out(sites)["b"] == [7] and note in Path("a/public-report.html").read_text()
    tables.append(described("a/cohort/table.csv"))
    sites.tables["b"] = sites.tables["b"].drop(index=7)
    sites.run(f"{model}\n{TEN}")
    assert note in Path("a/public-report.html").read_text()
    assert described("a/table.csv").loc["region"].equals(tables[0].loc["region"])
    sites.run(model + "\n" + UNGUARDED)
    assert note not in Path("a/public-report.html").read_text()


def test_a_label_that_has_no_name_is_called_y_in_the_report():
    rows = np.arange(60.0)[:, None], np.arange(60) % 2
    study = [{"kind": "describe"}, {"kind": "naive-bayes"}]
    simulate([rows] * 3, config={"study": study}, out="out")
    page = Path("out/peer-1/public-report.html").read_text()
    assert "the label y, n (%)" in page and "(label)," not in page
    assert "(label)" in described("out/peer-1/describe/table.csv").index.levels[0]


def test_min_count_finds_no_quartiles_of_few_values():
    sites = hospitals(rows=30)
    sites.schema = "schema: {features: [age, dose]}"
    for table in sites.tables.values():
        table.loc[6:, "dose"] = None
    sites.run("model: {kind: describe}\n" + TEN)
    dose = described("a/table.csv").loc["dose", "", "all"]
    assert dose.rows == 18 and dose.isna().tolist() == [False] * 4 + [True] * 3


def test_two_people_in_a_category_are_not_shown_and_cannot_be_subtracted():
    sites = hospitals()
    rare = sites.tables["a"].query("y == 'ill'").index[:2]
    for table in sites.tables.values():
        table["flag"] = (table.y == "well") & (table.index % 2 == 0)
    sites.tables["a"].loc[rare, ["region", "flag"]] = "island", True
    sites.tables["b"].loc[0, "dose"] = None
    sites.run("model: {kind: describe, by: y}")
    assert not any(left_out(sites).values())
    table = described("a/table.csv")
    region = table.loc["region"].rows.unstack()
    assert region.loc["island"].tolist() == ["<3", "<3", "<3"]
    assert region.loc["south"].tolist() == ["*"] * 3 and region.loc["north"].str.isdigit().all()
    assert table.loc["dose", "", "all"][["rows", "missing"]].tolist() == ["*", "<3"]
    assert table.loc["flag", "", "ill"][2:].isna().all()  # its mean would be 2 of them

    page = Path("a/public-report.html").read_text()
    south = pd.concat(sites.tables.values()).region.eq("south").sum()
    assert "&lt;3" in page and ">2 (" not in page and f">{south} (" not in page


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(2, 5), st.integers(1, 4), st.sampled_from([3, 5]))
def test_no_hidden_count_follows_from_those_that_are_shown(seed, rows, columns, least):
    """A linear programme finds the least and the most that a reader could take each to be."""
    inner = np.random.default_rng(seed).choice([0, 1, 2, 3, 4, 9, 40], (rows, columns))
    inner[0] += 20
    table, marks = (
        np.column_stack([inner, inner.sum(axis=1)]),
        small_counts.suppression_marks(inner, least),
    )
    is_small = (table > 0) & (table < least)
    assert marks[is_small].all() and (table[marks == small_counts.UNDER_K] < least).all()
    # Another description of the same rows, by another column, hides the same totals.
    assert (marks[:, -1] == small_counts.suppression_marks(table[:, -1:], least)[:, -1]).all()

    across = np.kron(np.eye(rows), np.append(np.ones(columns), -1))
    sums = np.vstack([across, np.kron(np.ones(rows), np.eye(columns + 1))])
    totals = np.append(np.zeros(rows), table.sum(axis=0))
    may_be_zero = is_small[:, -1:] & (np.arange(columns + 1) < columns)
    low = np.choose(marks, [table, np.where(may_be_zero, 0, 1), 0]).ravel()
    high = np.choose(marks, [table, least - 1, 999]).ravel()
    for unit in np.eye(table.size)[is_small.ravel()]:
        limits = {
            "A_eq": sums,
            "b_eq": totals,
            "bounds": [*zip(low, high, strict=True)],
        }
        assert linprog(unit, **limits).fun < -linprog(-unit, **limits).fun - 0.5


def lines_of(path):
    """Return the cells of each line of the report's tables, by the line's heading."""
    rows = re.findall("<tr>(.*?)</tr>", Path(path).read_text())
    cells = [re.findall("<t[hd].*?>(.*?)</t[hd]>", row) for row in rows]
    return {first: rest for first, *rest in cells}


def test_two_groups_are_compared_by_standardised_differences_as_in_a_journal():
    sites = hospitals()
    sites.schema = SCHEMA.replace("[island, north, south]", "[north, south], reference: south")
    sites.schema += "\n  outcomes: [pills]"
    for table in sites.tables.values():
        table["flag"] = table.flag.mask(table.index % 10 == 0)
        table["pills"] = 1.0
        for _, rows in table.groupby("region"):  # these have the mean and SD of some 0s and 1s
            table.loc[rows.index[:9], "pills"] = [0.5] * 8 + [2]
    sites.run(BY_REGION + UNGUARDED)
    pooled = pd.concat(sites.tables.values()).assign(ill=lambda rows: rows.y == "ill")
    north, south = (rows for _, rows in pooled.groupby("region"))
    smd = described("a/table.csv").smd
    for key, column, ddof in (
        (("age", ""), "age", 1),
        (("flag", ""), "flag", 0),
        (("y", "ill"), "ill", 0),
    ):
        a, b = north[column], south[column]
        expected = (a.mean() - b.mean()) / np.sqrt((a.var(ddof=ddof) + b.var(ddof=ddof)) / 2)
        assert smd[key].tolist() == pytest.approx([expected] * 3)

    lines = lines_of("a/public-report.html")
    assert lines["Characteristic"] == [
        "All (n = 600)",
        f"region: north (n = {len(north)})",
        f"region: south (n = {len(south)})",
        "SMD",
    ]
    shares = [f"{rows.flag.sum():.0f} ({rows.flag.mean():.1%})" for rows in (pooled, north, south)]
    assert lines["flag, n (%)"] == [*shares, f"{smd['flag', '', 'all']:.3f}"]
    assert lines["missing, n"][0] == "60" and "pills, mean (SD)" in lines
    assert "<figcaption>flag" not in Path("a/public-report.html").read_text()


def test_no_standardised_difference_comes_from_a_hidden_figure():
    sites = hospitals()
    sites.schema = SCHEMA.replace("island, ", "") + "\n  outcomes: [nearly_all, once]"
    for table in sites.tables.values():
        table["flag"] = (table.y == "well") & (table.index % 2 == 0)
        table["nearly_all"] = ~table.flag
        table["once"] = table.dose.where(table.y == "well", 0)
    ill = sites.tables["a"].query("y == 'ill'").index
    sites.tables["a"].loc[ill[:2], ["flag", "nearly_all", "region"]] = True, False, None
    sites.tables["a"].loc[ill[0], "once"] = 7.5
    sites.run("model: {kind: describe, by: y}")
    table = described("a/table.csv")
    assert table.smd.dropna().index.unique("column").tolist() == ["age", "dose"]
    for column in ("flag", "nearly_all"):
        assert table.loc[column].loc[:, "mean":].drop("all", level="group").isna().all(axis=None)
    lines = lines_of("a/public-report.html")
    assert lines["flag, n (%)"][1:] == ["&lt;3", "*", "–"]
    assert lines["nearly_all, n (%)"][1:] == ["*", "*", "–"]


def test_no_rows_are_no_description():
    sites = hospitals()
    sites.schema += "\n  where: age > 999"
    assert "no site has any rows" in sites.run(BY_REGION, status=3)["a"].said


def test_a_description_that_is_refused_costs_a_model_nothing():
    sites = hospitals()
    sites.schema += "\n  outcomes: [{name: ward, categories: [0, 1, 2, 3, 4]}]"
    for table in sites.tables.values():
        table["ward"] = np.where(table.index < 8, 1 + table.index % 4, 0)
    said = sites.run(WITH_A_MODEL % "ward" + TEN, status=4)["a"].said
    assert "no result for cohort" in said and "where: [" in said
    assert sum(read_json("a/naive-bayes/model.json")["class_count"]) == 600


def test_a_site_that_alone_lacks_the_groups_would_show():
    sites = hospitals()
    sites.tables["c"]["region"] = None
    assert '"region" set a site apart' in sites.run(BY_REGION + TEN, status=4)["a"].said


def test_min_count_leaves_out_a_groups_few_values_and_draws_no_small_bar():
    sites = hospitals()
    for name, table in sites.tables.items():
        table["dose"] = table.dose.where(
            (table.region == "north") | (table.index < 2 * (name == "a"))
        )
    sites.tables["a"].loc[:1, "region"] = "south"
    sites.tables["c"].loc[9, "age"] = 300
    sites.run(BY_REGION + TEN)
    assert left_out(sites)["a"] == [0, 1]
    assert described("a/table.csv").loc["dose", "", "south"].drop("missing").fillna(0).sum() == 0
    outline = Path("a/report.html").read_text().partition("<polyline")[2].split('"')[1]
    x, y = np.array([point.split(",") for point in outline.split()], float).T
    areas = np.diff(x) * (y[0] - y[1:])
    assert (600 * areas / areas.sum())[areas > 0].min() > 9


def test_describing_by_site_needs_site_totals_shared():
    sites = hospitals()
    sites.schema += "\n  outcomes: [{name: site, categories: [a, b, c]}]"
    for name, table in sites.tables.items():
        table["site"] = name
    by_site = "model: {kind: describe, by: site, features: [age]}\n"
    assert '"site" set a site apart' in sites.run(by_site + TEN, status=4)["a"].said
    sites.run(by_site + "privacy: {min_count: 10, site_totals: shared}")
    assert_describes("a/table.csv", pd.concat(sites.tables.values()), "site", rows_off=10)


def test_with_epsilon_all_of_it_holds_noise_and_is_near(sums):
    sites = Hospitals({n: patients(8000, i) for i, n in enumerate("abc")}, BOUNDED)
    for table in sites.tables.values():
        table["dose"] = None
    sites.run("model: {kind: describe, by: y}\nprivacy: {epsilon: 2}")
    assert {sent.name for sent in sums} == {"the roll call", "statistics", "histograms"}
    pooled, table = pd.concat(sites.tables.values()), described("a/table.csv")
    for group, ages in (("all", pooled.age), ("ill", pooled.age[pooled.y == "ill"])):
        found = table.loc["age", "", group]
        assert found["mean"] != ages.mean() and found.rows == pytest.approx(len(ages), abs=150)
        assert found["mean":"q3"].tolist() == pytest.approx(
            [ages.mean(), ages.std(), *ages.quantile([0.25, 0.5, 0.75])], abs=1.5
        )
    assert table.loc["flag", "", "all"].q1 == 0 and not (table.missing == 0).any()
    assert table.loc["dose"]["mean"].isna().any() and table.loc["region"].missing.isna().any()
    # The bars of `flag` above 1 are empty. A row is in one bar of each of three columns.
    own = [sent.own[0][-20:] for sent in sums if sent.name == "histograms"]
    scale = noise.multiplier(2, 1e-6) * 3**0.5 * 2**36 / (0.5 * 2) ** 0.5
    assert np.std(np.array(own, float)) == pytest.approx(scale, rel=0.5)


def test_one_row_moves_the_noisy_histograms_by_their_sensitivity():
    config = config_of(f"{BOUNDED}\n{BY_REGION}privacy: {{epsilon: 1}}")
    (analysis,) = Plan.read(config, config.schema()).analyses.values()
    statistic = analysis.releases()[1].statistic.bounded()
    row = Batch(np.array([[-5.0], [1e9], [0], [1], [0]]), np.array([1]), np.array([0]))
    moved = statistic.tally(row)["people"].astype(float)
    assert np.linalg.norm(moved) == pytest.approx(statistic.sensitivity())


def test_users_text_stays_text():
    sites = hospitals()
    sites.schema = SCHEMA.replace("north", "'=1+1,<b>'")
    for table in sites.tables.values():
        table["region"] = table.region.replace("north", "=1+1,<b>")
    sites.run(BY_REGION)
    assert "'=1+1,<b>" in described("a/table.csv").index.levels[2]
    assert "=1+1,&lt;b&gt;" in Path("a/report.html").read_text()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("by: age", "`by` needs a column with 1 to 100 categories"),
        ("by: regoin", "is not among the schema's columns"),
        ("by: ward", 'has a category "all"'),
        ("outcome: y", 'unknown key "outcome"'),
    ],
)
def test_a_miswritten_entry_names_its_line(entry, message):
    ward = "\n  outcomes: [{name: ward, categories: [all, day]}]"
    config = config_of(f"{SCHEMA}{ward}\nmodel: {{kind: describe, {entry}}}")
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        Plan.read(config, config.schema())


@needs_data
def test_the_heart_hospitals():
    sites = real("heart")
    sites.run("model: {kind: describe, by: disease}" + UNGUARDED)
    assert_describes("va/table.csv", pd.concat(sites.tables.values()), "disease")
    table = described("va/table.csv")
    age = table.loc["age", "", "all"][["mean", "sd", "median"]].tolist()
    assert age == pytest.approx([53.510870, 9.424685, 54], abs=1e-6)
    assert table.loc["ca", "", "all"].missing == 611


STROKE = """schema:
  label: ID14
  classes: [0, 1]
  features: [AGE, RSBP, RDELAY, {name: SEX, categories: [F, M]}, {name: RXASP, categories: [N, Y]},
    {name: RCONSC, categories: [D, F, U]}, {name: RATRIAL, categories: [N, Y]},
    {name: STYPE, categories: [LACS, OTH, PACS, POCS, TACS]},
    {name: RXHEP, categories: [H, L, M, N]}]
  outcomes: [DIED, TD]"""


@needs_data
def test_the_stroke_trials_deaths_by_aspirin_with_no_false_alarm():
    """The International Stroke Trial, Lancet 1997."""
    sites = Hospitals({path.stem: pd.read_csv(path) for path in DATA.glob("stroke/*.csv")}, STROKE)
    endings = sites.run(WITH_A_MODEL % "RXASP" + "privacy: {min_count: 3}")
    deaths = described("uk/cohort/table.csv").loc["ID14"].rows.astype(int)
    assert [deaths["1", "Y"], deaths[:, "Y"].sum()] == [872, 9720]
    assert [deaths["1", "N"], deaths[:, "N"].sum()] == [909, 9715]
    assert not any(" may " in end.said or "differ" in end.said for end in endings.values())
    assert not any("marks a missing value" in end.said for end in endings.values())
