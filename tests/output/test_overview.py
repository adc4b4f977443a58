"""What a study's report opens with: the flow of patients, and one effect across its models."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support.threaded_nodes import hospitals

from p2p_gnb.analyses.effects import Effect, EffectsSummary
from p2p_gnb.node.flow import Flow
from p2p_gnb.output.chapters import Chapter, run_as_text, sections_as_text
from p2p_gnb.output.overview import side_by_side
from p2p_gnb.sections import Forest

SCHEMA = """schema:
  label: {name: y, reference: ill}
  classes: [ill, well]
  features: [age, dose, flag, {name: region, categories: [north, south]}]"""


def words_of(key):
    page = Path("a/public-report.html").read_text()
    section = re.search(f'id="{key}">(.*?)</section>', page)[1]
    return " ".join(re.sub("<.*?>", " ", section).replace("&quot;", '"').split())


def test_a_study_opens_with_its_rows_and_then_the_exposure_in_each_model():
    sites = hospitals()
    sites.schema = SCHEMA + "\n  outcomes: [days]"
    for table in sites.tables.values():
        table["dose"] = table.dose.mask(table.index < 20)
        table["days"] = table.age + table.index % 7
    sites.run("""study:
      - {name: crude, kind: regression, features: [flag]}
      - {name: full, kind: regression}
      - {name: other, kind: regression, features: [age, region]}
      - {name: bayes, kind: naive-bayes, features: [age]}
      - {name: stay, kind: regression, outcome: days, features: [flag]}""")
    flow = words_of("eligibility")
    assert "Rows read 600 Eligible rows 600" in flow
    assert re.findall(r'" (\d+)', flow) == ["600", "540", "600", "600", "600"]

    pooled = pd.concat(sites.tables.values()).assign(well=lambda rows: 1 * (rows.y == "well"))
    fit = smf.logit("well ~ flag + age + dose + region", pooled).fit(disp=0)
    overview = words_of("side-by-side")
    shown = re.search(r"full 3 covariates no 540 (\S+) \((\S+) to (\S+)\) (\S+)", overview)
    expected = [*np.exp([fit.params.flag, *fit.conf_int().loc["flag"]]), fit.pvalues.flag]
    assert [float(text) for text in shown.groups()] == pytest.approx(expected, abs=1e-3)
    assert "crude crude no 600" in overview and "other" not in overview
    assert re.search('"flag" on "days".* Difference p stay', overview)


def test_a_lone_incomplete_row_cannot_be_had_from_the_flow(sums):
    sites = hospitals()
    sites.schema = SCHEMA
    sites.tables["b"].loc[3, "dose"] = None
    sites.run("model: {kind: regression}")
    assert "the eligible rows" not in {each.name for each in sums}
    sites.run("study: [{kind: regression}]")
    assert re.findall(r"\d+", words_of("eligibility")) == ["599"]


def chapter(name, **fields):
    return Chapter(name, "Regression", "y", 1, [], [], **fields)


def flow_of(*chapters):
    return " ".join(sections_as_text([Flow([], 600, [], 3).section(chapters)]).split())


def test_subgroups_that_leave_out_a_few_hide_the_eligible_rows():
    men = chapter("men", rows=300, conditions=["sex == 'M'"])
    women = chapter("women", rows=299, conditions=["sex == 'F'"])
    assert "600" not in flow_of(men, women) and "sex == 'M' 300" in flow_of(men, women)
    assert "Eligible rows 600" in flow_of(men, women._replace(rows=300))
    assert "600" not in flow_of(chapter("everyone", rows=600), chapter("most", rows=598))
    assert flow_of(men, chapter("lost", failure="lost failed")).endswith("no result")


def model(name, features, exposure="", ratio="Odds ratio", methods=(), within_sites=False):
    terms = {f: [Effect.from_estimate(f, 0.5, 0.1, 0.01, 1.96, bool(ratio))] for f in features}
    summary = EffectsSummary(
        "y", ratio, 100, terms, exposure, methods, len(features) - 1, within_sites
    )
    return chapter(name, effects=summary)


@pytest.mark.parametrize(
    ("chapters", "exposures"),
    [
        ([model("1", "a"), model("2", "abc", exposure="b")], ["b"]),
        ([chapter("0", grouped_by="b"), model("1", "a"), model("2", "abc")], ["a"]),
        ([chapter("0", grouped_by="b"), model("1", "ac"), model("2", "ab")], ["b"]),
        ([chapter("0", grouped_by="z"), model("1", "ac"), model("2", "ab")], ["a"]),
        ([model("1", "ab"), model("2", "abc")], []),
    ],
)
def test_which_feature_is_the_exposure(chapters, exposures):
    printed = run_as_text([], side_by_side(chapters, ""))
    assert re.findall('The effect of "(.)"', printed) == exposures


def test_scales_are_kept_apart_and_a_failure_is_named():
    chapters = [
        model("odds", "a", methods=["weighted for ate"])._replace(conditions=["age > 65"]),
        model("hazards", "ab", ratio="Hazard ratio", within_sites=True),
        chapter("lost", failure="lost was refused: too few rows"),
    ]
    overview = side_by_side(chapters, "")
    plots = [each for each in overview.content if isinstance(each, Forest)]
    assert [plot.names for plot in plots] == [["odds"], ["hazards"]]
    printed = " ".join(run_as_text([], overview).split())
    assert "odds age > 65 weighted for ate no 100 1.649 (1.355 to 2.006) 0.0100" in printed
    assert "hazards 1 covariate yes 100" in printed and "lost was refused" in printed
