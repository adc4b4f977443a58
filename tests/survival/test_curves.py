"""Kaplan-Meier curves, against statsmodels on the pooled rows with their times rounded up."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from follow_up import SCHEMA, at_hospitals, followed
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from support import ALL_TRAIN, DATA, config_of, local, needs_data, read_json, run, write
from visits import table_in

from p2p_gnb import InputError
from p2p_gnb.analyses.effects import p_shown
from p2p_gnb.site.study import Study
from p2p_gnb.stats import draws

DAILY = "{kind: kaplan-meier, time: days, times: {every: 1, until: 300}, by: ward}"
FIVE = "\nprivacy: {min_count: 5}"


def curves(folder):
    table = pd.read_csv(Path(folder, "table.csv"), dtype={"group": str})
    assert ",".join(table) == "group,time,at_risk,events,survival,lower,upper"
    return {name: rows.set_index("time") for name, rows in table.groupby("group", sort=False)}


def shown(folder):
    text = re.sub("<.*?>", " ", Path(folder, "report.html").read_text())
    return html.unescape(text).replace("  ", " ")


def rounded_up(frame, times):
    times = np.array([*times, 1e9])
    days = times[times.searchsorted(frame.days)]
    return frame.assign(days=days, died=(frame.died * (days < 1e9)).astype(int))


@pytest.mark.parametrize(
    ("stated", "times"),
    [
        ("{every: 0.1, until: 4.55}", [*np.arange(1, 46) / 10, 4.55]),
        ("[0, 0.5, 1, 1.25]", [0, 0.5, 1, 1.25]),
        ("[2]", [2]),
    ],
)
def test_curves_medians_and_the_log_rank_test(stated, times):
    frame = followed(times=30, gaps=0.02)
    frame["days"] /= 10
    entry = f"model: {{kind: kaplan-meier, time: days, by: ward, times: {stated}}}"
    at_hospitals(frame).run(entry)
    assert len({Path(name, "table.csv").read_bytes() for name in "abc"}) == 1

    complete, found = frame.dropna(subset=["days", "died", "ward"]), curves("a")
    pooled = rounded_up(complete, times)
    assert [*found] == ["all", *"uvw"]
    for name, table in found.items():
        rows = pooled if name == "all" else pooled[pooled.ward == name]
        assert [*table.index] == [*times]
        assert [*table.at_risk] == [(rows.days >= time).sum() for time in times]
        expected = SurvfuncRight(rows.days, rows.died)
        steps = table[table.events > 0]
        assert [*steps.events] == [*expected.n_events]
        np.testing.assert_allclose(steps.survival, expected.surv_prob, atol=1e-12)
        with np.errstate(all="ignore"):
            reach = 1.959963985 * expected.surv_prob_se / (steps.survival * np.log(steps.survival))
            ends = [steps.survival ** np.exp(side * reach) for side in (-1, 1)]
        np.testing.assert_allclose([steps.lower, steps.upper], ends, rtol=1e-8)
        assert table.survival[table.at_risk == 0].fillna(0).eq(0).all()
        if len(times) > 9:
            median, (low, high) = expected.quantile(0.5), expected.quantile_ci(0.5)
            assert f"{median:g} {low:g} to {high:g}" in shown("a")
    statistic, p_value = survdiff(pooled.days, pooled.died, pooled.ward)
    assert f"chi-square {statistic:.4f} on 2 degrees of freedom, p {p_shown(p_value)}" in shown("a")
    assert f"left out for a gap: {len(frame) - len(complete)}." in shown("a")
    assert Path("a/report.html").read_text().count('class="band"') == 3


def test_a_curve_that_reaches_a_half_and_zero_and_a_group_with_nobody():
    tables = ["days,died,ward\n1,1,u\n3,1,u\n", "days,died,ward\n2,1,u\n4,1,u\n"]
    schema = "schema: {label: died, classes: [0, 1], features: [days, {name: ward, categories: "
    entry = "[u, '=v']}]}\nmodel: {kind: kaplan-meier, time: days, by: ward, times: [0, 2, 4, 5]}"
    said = local(tables, schema + entry).stdout
    # The curve rests at a half from 2 to 4, and R's median is the middle of that step.
    assert re.search(r"\nu +4 +4 +3 +2 to not reached", said) and "Log-rank" not in said
    lines = Path("results/s0/table.csv").read_text().splitlines()
    assert lines[1] == "all,0,4,0,1.0,1.0,1.0" and lines[2].startswith("all,2,4,2,0.5,0.0578")
    assert lines[3:6] == ["all,4,2,2,0.0,,", "all,5,0,0,0.0,,", "'=v,0,0,0,,,"]


@pytest.mark.parametrize(("least", "shared"), [(2, False), (5, False), (3, True)])
@pytest.mark.parametrize("seed", range(2))
def test_min_count_leaves_no_member_a_few_people_in_any_interval(seed, least, shared):
    def assert_none_thin(rows, totals):
        own = pd.crosstab(rows.days, rows.site)
        assert [*own.sum(axis=1)] == [total for total in totals if total]
        watched = own if shared else own.rsub(own.sum(axis=1), axis=0)
        assert not watched.isin(range(1, least)).any(axis=None)

    frame = followed(900, seed, times=280)
    privacy = f"privacy: {{min_count: {least}, site_totals: {'shared' if shared else 'hidden'}}}"
    said = at_hospitals(frame).run(f"model: {DAILY}\n{privacy}")["a"].said
    found = curves("a")
    times = found["all"].index
    assert 4 < len(times) < 300 and times[-1] == 300
    for text in (said, str(read_json("a/settings.json")["guarded"])):
        assert f"the 300 intervals were merged into {len(times)} and a few who were" in text
    assert found["all"].at_risk.equals(sum(found[ward].at_risk for ward in "uvw"))
    for ward in "uvw":
        rows, table = rounded_up(frame[frame.ward == ward], times), found[ward]
        assert_none_thin(rows[rows.died == 1], table.events)
        left = table.at_risk - table.events - table.at_risk.shift(-1, fill_value=0)
        # The censored are counted in runs of intervals, whose sizes say where each ends.
        censored = rows[rows.died == 0].sort_values("days")
        runs = np.repeat(left.index, left)
        assert (pd.Series(runs).groupby(censored.days.to_numpy()).nunique() == 1).all()
        assert_none_thin(censored.assign(days=runs), left)

        # The estimates are from finer counts, so are near the truth until few are left.
        exact = SurvfuncRight(frame.days[frame.ward == ward], rows.died)
        truth = np.append(1, exact.surv_prob)[exact.surv_times.searchsorted(times, "right")]
        is_tail = np.array([(rows.days > time).sum() < 20 for time in times])
        np.testing.assert_allclose(table.survival[~is_tail], truth[~is_tail], atol=0.003)
        assert table.survival.notna().equals((table.at_risk > 0) | (table.survival == 0))
        assert table.survival.round(6).equals(table.survival)
        median = re.search(rf" {ward} {len(rows)} \d+ (\S+)", shown("a"))[1]
        assert float(median) == pytest.approx(exact.quantile(0.5), rel=0.1)
    (test,) = re.findall(r"chi-square (\S+)", shown("a"))
    assert float(test) == pytest.approx(survdiff(frame.days, frame.died, frame.ward)[0], rel=0.03)


def test_a_merged_interval_does_not_end_on_the_day_of_its_last_event():
    days = [3 + 14 * step + step % 3 * 2 for step in range(20)]  # odd, and so never round
    frame = pd.DataFrame({"days": [*days, *[*range(1, 301)] * 9], "age": 1, "dose": 1, "ward": "u"})
    frame = frame.assign(died=(frame.index < 20) * 1, site=(frame.index + frame.index // 300) % 3)
    at_hospitals(frame).run(f"model: {DAILY}\nprivacy: {{min_count: 3}}")
    times = curves("a")["all"].index
    assert len(times) > 2 and not {*times} & {*days, days[0] - 1}


def test_a_group_that_is_followed_for_less_keeps_its_estimates():
    frame = followed(600, times=280)
    is_cut = (frame.ward == "u") & (frame.days > 60)
    frame.loc[is_cut, ["days", "died"]] = 60, 0
    at_hospitals(frame).run(f"model: {DAILY}\nprivacy: {{min_count: 20}}")
    table, rows = curves("a")["u"], frame[frame.ward == "u"]
    exact = SurvfuncRight(rows.days, rows.died)
    assert table.survival[table.at_risk > 0].iloc[-1] == pytest.approx(
        exact.surv_prob[-1], abs=0.02
    )
    assert re.search(rf" u {len(rows)} \d+ \d", shown("a"))


def test_min_count_changes_nothing_that_is_not_thin():
    frame = pd.concat([followed(60, times=90)] * 5)
    sites, entry = at_hospitals(frame), f"model: {DAILY}"
    assert "min_count" not in sites.run(entry + FIVE)["a"].said
    guarded = Path("a/table.csv").read_bytes()
    assert "can show when one person had the event" in sites.run(entry)["a"].said
    assert Path("a/table.csv").read_bytes() == guarded


def test_min_count_does_not_send_the_day_of_a_lone_event_even_as_a_count(sums):
    """The large site's own events, which crowd every day, do not hide it from that site."""

    def sent(day):
        sums.clear()
        days = [*range(1, 257)] * 5 + [1] * 20 + [day] + [256] * 20
        frame = pd.DataFrame({"days": days, "site": [0] * 1280 + [1, 2] * 10 + [1] + [1, 2] * 10})
        sites = at_hospitals(frame.assign(died=1, age=1, dose=1, ward="u"))
        sites.run("model: {kind: kaplan-meier, time: days, times: {every: 1, until: 256}}" + FIVE)
        return {each.name: each.total for each in sums}

    assert sent(70) == sent(120) != sent(140)


@pytest.mark.parametrize("rare", [1, 0])
def test_min_count_refuses_a_group_with_a_few_events_or_a_few_without(rare, sums):
    frame = followed()
    frame.loc[frame.ward == "w", "died"] = 1 - rare
    frame.loc[frame.index[frame.ward == "w"][:3], "died"] = rare
    said = at_hospitals(frame).run(f"model: {DAILY}{FIVE}", status=4)["a"].said
    assert f'too few of group "w" had {"the" if rare else "no"} event' in said
    assert not any("halves" in each.name for each in sums)


def test_a_thin_group_joins_another_and_folds_do_not_matter():
    frame = followed().assign(died=0, ward=lambda f: f.ward.replace("w", "u"))
    frame.loc[frame.groupby(["site", "ward"]).head(3).index, "died"] = 1
    frame.loc[frame.index[-2:], "ward"] = "w"
    study = f"study: [{DAILY}, {{kind: naive-bayes, outcome: ill}}]"
    schema = SCHEMA.replace("[days]", "[days, {name: ill, categories: [0, 1]}]")
    sites = at_hospitals(frame.assign(ill=frame.index % 2), schema)
    assert "under both names" in sites.run(study + FIVE)["a"].said
    rarer, other = frame.ward.value_counts().index[[1, 0]]
    assert {*curves("a/kaplan-meier")} == {"all", other, f"{rarer} or w"}


@pytest.mark.parametrize("listed", ["outcomes", "features"])
def test_curves_by_hospital_need_site_totals_to_be_shared(listed):
    schema = SCHEMA.replace(f"{listed}: [", f"{listed}: [{{name: site, categories: [0, 1, 2]}}, ")
    sites, entry = at_hospitals(followed(), schema), f"model: {DAILY.replace('ward', 'site')}"
    assert '"site" set a site apart' in sites.run(entry + FIVE, status=4)["a"].said
    sites.run(entry + "\nprivacy: {min_count: 5, site_totals: shared}")


@pytest.mark.parametrize(
    ("other", "status"),
    [
        ("{kind: cox, time: days, features: [age]}", 0),
        ("{kind: describe, features: [age]}", 0),
        ("{kind: describe, features: [days]}", 4),
        ("{name: other, kind: kaplan-meier, time: days, times: [9]}", 4),
    ],
)
def test_a_curve_is_compared_with_what_could_be_subtracted_from_it(other, status):
    frame = followed()
    frame.loc[0, "ward"] = None
    ended = at_hospitals(frame).run(f"study: [{DAILY}, {other}]\n{ALL_TRAIN}{FIVE}", status=status)
    assert any("differ by 1 row" in each.said for each in ended.values()) == bool(status)
    assert Path("a/kaplan-meier/table.csv").exists() != ("[days]" in other)


def test_a_curve_less_a_model_that_one_site_has_no_rows_for_is_that_site():
    sites = at_hospitals(followed(400, sites=4))
    sites.tables["d"] = sites.tables["d"].assign(dose=np.nan)
    study = f"study: [{DAILY}, {{kind: cox, time: days}}]\n{ALL_TRAIN}{FIVE}"
    assert "differ by the rows of just one or two sites" in sites.run(study, status=4)["a"].said


def test_what_is_thin_for_one_analysis_leaves_the_others_alone():
    frame, tested = followed(600), "evaluation: {holdout: 0.3}"
    is_tested = draws.seeded(0, frame.groupby("site").cumcount().to_numpy()) < 0.3
    frame.loc[frame.index[is_tested & (frame.ward == "w")][2:], "ward"] = "u"
    model = "{kind: logistic, features: [ward]}"
    at_hospitals(frame).run(f"study: [{DAILY}, {model}]\n{tested}{FIVE}")
    assert table_in("a/logistic").index.tolist()[-3:] == ["ward=u", "ward=v", "ward=w"]

    frame.loc[frame.index[frame.ward == "w"][2:], "days"] = np.nan
    table = "{kind: describe, features: [ward]}"
    at_hospitals(frame).run(f"study: [{DAILY}, {table}]{FIVE}")
    assert any(" or w" in name for name in curves("a/kaplan-meier"))
    assert " or w" not in Path("a/describe/table.csv").read_text()


def test_a_cox_model_of_the_same_groups_does_not_merge_the_curves_for_its_folds():
    frame = followed(600)
    frame.loc[frame.index[frame.ward == "w"][35:], "ward"] = "u"
    study = f"study: [{DAILY}, {{kind: cox, time: days, features: [ward]}}]"
    at_hospitals(frame).run(f"{study}\nevaluation: {{folds: 5}}{FIVE}")
    assert [*curves("a/kaplan-meier")] == ["all", *"uvw"]
    assert "ward=u or w" in read_json("a/cox/model.json")["terms"]


def test_times_in_another_unit_are_warned_of():
    sites = at_hospitals(followed())
    said = sites.run("model: {kind: kaplan-meier, time: days, times: [99, 999]}")["a"].said
    assert 'is "days" in their unit?' in said


def test_a_curve_needs_one_row_for_each_person():
    frame = followed()
    frame["visit"] = frame.groupby("person").cumcount()
    sites = at_hospitals(frame, SCHEMA + "\n  id: person")
    said = sites.run(f"model: {DAILY}", status=3)["a"].said
    assert "some people have several rows" in said and "with `where`" in said
    at_hospitals(frame, SCHEMA + "\n  id: person\n  where: [visit == 0]").run(f"model: {DAILY}")
    assert curves("a")["all"].at_risk.iloc[0] == frame.person.nunique()


def test_a_time_that_passes_an_agreed_one_by_rounding_is_in_its_interval():
    frame = followed(times=12)
    frame["days"] += 1
    entry = (frame.age + frame.dose / 10).round(1)
    years = (entry + frame.days / 5).round(1) - entry
    model = "model: {kind: kaplan-meier, time: days, times: {every: 0.2, until: 2.4}}"
    at_hospitals(frame.assign(days=years)).run(model)
    expected = SurvfuncRight(frame.days, frame.died.to_numpy(int))
    found = curves("a")["all"].survival.to_numpy()[expected.surv_times.astype(int) - 1]
    np.testing.assert_allclose(found, expected.surv_prob)


@pytest.mark.parametrize("entry", [DAILY, "{kind: cox, time: days}"])
def test_a_negative_time_no_events_and_epsilon(entry):
    frame = followed()
    sites = at_hospitals(frame.assign(died=0))
    said = sites.run(f"model: {entry}", status=3)["a"].said
    assert "no events: " in said and '"died" is "1" in none of the' in said
    assert not Path("a/table.csv").exists()
    assert "when one person had the event" in " ".join(sites.check("a").split()) or "cox" in entry

    sites.tables["a"].iloc[6, frame.columns.get_loc("days")] = -1
    sites.agree(f"model: {entry}")
    said = run("check", *sites.options("a"), status=2)
    assert re.search(r"a\.csv, line 8.*days.*is a time, so it must be 0 or more", said.stderr)
    sites.agree(f"model: {entry}\nprivacy: {{epsilon: 1}}")
    assert "cannot have epsilon" in run("check", *sites.options("a"), status=2).stderr


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("by: ward", "has no `times`"),
        ("times: 30", "must list some times"),
        ("times: []", "must list some times"),
        ("times: [1, 3, 3]", "must rise, but 3 follows 3"),
        ("times: [-1]", "must be from 0 to"),
        ("times: {every: 0, until: 3}", "must be above 0"),
        ("times: {every: 30}", "times has no until"),
        ("times: {every: 1e-300, until: 1e30}", "more than 20,000 times"),
        ("times: [1], by: died", '"died" is or uses "died"'),
        ("times: [1], by: age", "needs a column with 1 to 100 categories"),
    ],
)
def test_a_mistake_is_named_with_its_line(keys, message):
    config = config_of(f"{SCHEMA}\nmodel: {{kind: kaplan-meier, time: days, {keys}}}")
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        Study.read(config, config.schema())


@needs_data
def test_lung_cancer_day_by_day():
    """The medians' intervals are from R's survival 3.8, with `conf.type = "log-log"`."""
    settings = """
    schema:
      label: {name: status, reference: 1}
      classes: [1, 2]
      features: [time, {name: sex, categories: [1, 2]}]
    model: {kind: kaplan-meier, time: time, by: sex, times: {every: 1, until: 1022}}"""
    said = run("local", "--data", DATA / "lung/lung.csv", "--config", write("c.yaml", settings))
    assert curves("results/peer-1")["all"].survival[365] == pytest.approx(0.409242, abs=5e-7)
    for figures in ("all 228 165 310 ", "2 90 53 426 345 to 524", "chi-square 10.3267 on 1 "):
        assert figures in " ".join(said.stdout.split())
