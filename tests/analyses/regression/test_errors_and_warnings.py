"""The errors and warnings of a regression. Each names its cause, and a failed fit has no table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support.commands import Sites, federation_in, run, write
from support.regression_data import OUTCOMES, config, dealt, fit, pooled, visits

from p2p_gnb import FederationError, InputError, load_model
from p2p_gnb.analyses.linear import fitting

ROWS = visits()
HIGH, ILL = ROWS.age > 65, ROWS.ill == "yes"

FAILURES = {
    "complete separation": (
        "binomial",
        {"ill": np.where(ROWS.age + ROWS.dose > 66, "yes", "no")},
        'separation: .* predicted perfectly by "age" and "dose"',
    ),
    "one row separated": (
        "binomial",
        {"dose": 1e-3 * (ROWS.index == 5)},
        'separation: .* perfectly by "dose", so',
    ),
    "a category with one outcome": (
        "binomial",
        {"ill": ROWS.ill.mask(ROWS.ward == "v", "no")},
        'separation: all the rows with "ward=v" have the same outcome',
    ),
    "a category with no counts": (
        "poisson",
        {"falls": ROWS.falls * (ROWS.ward != "w")},
        'separation: .* perfectly by "ward=w", so',
    ),
    "nearly collinear": (
        "gaussian",
        {"dose": 0.1 * ROWS.age + 1e-8 * ROWS.dose},
        'nearly collinear terms: "dose" is almost determined by "age"\n',
    ),
    "more terms than rows": (
        "gaussian",
        {"age": ROWS.age.where(ROWS.index.isin([*ROWS.drop_duplicates("ward").index, 239]))},
        "more terms than rows: 5 terms, with the intercept, and 4 complete rows",
    ),
    "no complete row": (
        "gaussian",
        {"age": np.nan},
        "too few rows.*\n.*missing value are not used: look for an empty",
    ),
    "no events": ("poisson", {"falls": 0}, 'a constant outcome: "falls" is the same in all'),
    "an outcome that is constant but for rounding": (
        "gaussian",
        {"weight": np.where(HIGH, 0.1 + 0.2, 0.3)},
        'a constant outcome: "weight"',
    ),
    "one class": ("binomial", {"ill": "no"}, 'a constant outcome: "ill"'),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_fit_names_its_cause_and_has_no_result(case):
    family, changes, message = FAILURES[case]
    with pytest.raises(FederationError, match=message):
        fit(dealt(ROWS.assign(**changes), 2), config(family))
    assert {path.name for path in Path("out/peer-1").iterdir()} == {"node.log"}
    assert "ward=" not in Path("out/peer-1/node.log").read_text()


# Each has the family, the changes, the term that R's `glm` drops or never makes, and the reason.
DROPPED = {
    "collinear": (
        "gaussian",
        {"dose": 0.1 * ROWS.age - 3 * (ROWS.ward == "w")},
        "dose",
        'it is collinear with "age" and "ward=w"',
    ),
    "adding up to 1": (
        "binomial",
        {"age": HIGH * 1, "dose": 1 - HIGH},
        "dose",
        'collinear with "age"',
    ),
    "constant": ("poisson", {"dose": 0.1}, "dose", "it never varies"),
    "constant but for rounding": (
        "gaussian",
        {"dose": np.where(HIGH, 0.1 + 0.2, 0.3)},
        "dose",
        "it never varies",
    ),
    "an empty category": (
        "gaussian",
        {"age": ROWS.age.mask(ROWS.ward == "w")},
        "ward=w",
        "no complete row has it",
    ),
    "an empty reference": (
        "binomial",
        {"ward": ROWS.ward.replace("v", "w")},
        "ward=v",
        "no complete row has it",
    ),
}


@pytest.mark.parametrize("case", DROPPED)
def test_a_term_that_cannot_be_estimated_is_dropped_and_named(case):
    family, changes, dropped, reason = DROPPED[case]
    frame = ROWS.assign(**changes)
    model, table = fit(dealt(frame, 2), config(family, errors="model"))
    assert table.index[table.isna().all(axis=1)].tolist() == [dropped]
    assert f'no estimate for "{dropped}" (' in model.said and reason in model.said

    rows, kept = frame.dropna(), table.drop(dropped)
    x = pd.get_dummies(rows, columns=["ward"], prefix_sep="=").assign(intercept=1)[kept.index]
    y = rows[OUTCOMES[family]].replace({"no": 0, "yes": 1}).astype(float)
    more = {"exposure": rows.years} if family == "poisson" else {}
    found = sm.GLM(y, x.astype(float), getattr(sm.families, family.title())(), **more).fit(
        tol=1e-13
    )
    np.testing.assert_allclose(kept.iloc[:, :2].T, [found.params, found.bse], rtol=1e-6)
    if family == "gaussian":
        np.testing.assert_allclose(load_model("out/peer-1").predict(rows), found.predict())


def test_a_term_that_is_collinear_but_for_rounding_is_dropped():
    frame = ROWS.assign(age=ROWS.age + 1e13, dose=(ROWS.age + 1e13) * 0.1)
    model, table = fit(dealt(frame, 2), config("binomial"))
    assert '"dose" (it is collinear with "age")' in model.said and table.estimate.count() == 4


def test_a_category_that_no_training_row_had_is_not_passed_off_as_the_reference():
    fit(dealt(ROWS[ROWS.ward != "w"], 2), config("gaussian"))
    with pytest.warns(UserWarning, match=f"a missing value in {sum(ROWS.ward == 'w')} rows"):
        load_model("out/peer-1").predict(ROWS)


def test_no_convergence(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_ROUNDS", 2)
    with pytest.raises(FederationError, match=r"no convergence: .* after 2 rounds"):
        fit(dealt(ROWS, 2), config("binomial"))


def test_a_single_cluster():
    sites = [ROWS.assign(person=1), ROWS[:0]]
    with pytest.raises(FederationError, match="a single cluster"):
        fit(sites, config("gaussian", with_id=True, errors="robust"))


def test_two_terms_cannot_have_one_name():
    text = Sites("a", "b").text.replace("x1", "intercept").replace(", 2]", "]", 1)
    with pytest.raises(InputError, match='two terms of this regression would be named "intercept"'):
        federation_in(text + "model: {kind: regression}")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("binomial", {"ill": np.where(HIGH ^ (ROWS.age - 65).abs().lt(1), "yes", "no")}),
        ("binomial", {"dose": ROWS.dose.mask(ROWS.index == 3, 999_999)}),
        ("poisson", {"falls": ROWS.falls.mask(ROWS.index == 3, 10**7)}),
        ("poisson", {"falls": 1}),
    ],
)
def test_a_steep_fit_or_an_outlier_is_not_taken_for_separation(family, changes):
    frame = ROWS.assign(**changes)
    _, table = fit(dealt(frame, 2), config(family, errors="model"))
    found = pooled(frame, family, start_params=table.estimate.to_numpy() * 1.001)
    np.testing.assert_allclose(table.iloc[:, :2].T, [found.params, found.bse], rtol=1e-6)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("4,-1,2", 'line 3, column "falls": "-1" is a count, so it must be 0 or more'),
        ("4,1,0", 'line 3, column "years": "0" is an exposure, so it must be above 0'),
    ],
)
def test_a_negative_count_or_no_exposure_is_refused_by_its_line(cell, message):
    text = "schema: {label: falls, features: [age], outcomes: [years]}\n"
    text += "model: {kind: regression, family: poisson, exposure: years}"
    table = write("t.csv", f"age,falls,years\n3,0,1\n{cell}\n")
    said = run("local", "--data", table, "--config", write("c.yaml", text), status=2).stderr
    assert f"t.csv, {message}" in said and "where: [" in said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("}", 'have two categories, but "y" has 3'),
        (", outcome: two, family: gaussian}", 'must be numeric, and "two" has categories'),
        (", outcome: n, family: binomial}", 'needs from 2 to 500 categories, and "n" has none'),
        (", outcome: n, family: gamma}", "family .*gamma"),
        (", outcome: n, exposure: x0}", "only a Poisson regression can have an `exposure`"),
        (
            ", outcome: n, family: poisson, exposure: two}",
            "must be a numeric column other than the outcome",
        ),
        (
            ", outcome: n, family: poisson, exposure: n}",
            "must be a numeric column other than the outcome",
        ),
        (", outcome: n, family: poisson, exposure: x0, features: [x0, x1]}", "both the exposure"),
        (", outcome: n, threshold: 0.5}", "this outcome is a number"),
        (", outcome: two}\nprivacy: {epsilon: 1}", "a regression model cannot have epsilon"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_their_line(keys, message):
    text = Sites("a", "b").text.partition("evaluation")[0]
    text = text.replace("features:", "outcomes: [n, {name: two, categories: [0, 1]}], features:")
    with pytest.raises(InputError, match=f"line (9|10): .*{message}"):
        federation_in(f"{text}model: {{kind: regression{keys}")


def test_the_limit_on_terms():
    wide = f"[{{name: x, categories: {[*range(700)]}}}]"
    text = Sites("a", "b").text.replace("[x0, x1, x2, x3]", wide).replace(", 2]", "]", 1)
    with pytest.raises(
        InputError, match="700 numeric columns and categories, and the limit is 699"
    ):
        federation_in(text + "model: {kind: regression}")


@pytest.mark.parametrize(
    ("family", "frame", "keys", "warning"),
    [
        ("binomial", ROWS[:30], {}, "for 4 terms: with fewer than 5 events for each term"),
        (
            "gaussian",
            ROWS,
            {"with_id": True, "errors": "model"},
            "if people have several rows, set `errors: robust`",
        ),
        (
            "gaussian",
            ROWS.assign(person=ROWS.index % 8),
            {"with_id": True, "errors": "robust"},
            "only 8 clusters",
        ),
        (
            "poisson",
            ROWS.assign(falls=ROWS.falls * 9),
            {"errors": "model"},
            "as much as a Poisson model allows",
        ),
        ("gaussian", ROWS[(ROWS.ward != "w") | (ROWS.index < 9)], {"errors": "robust"}, '"ward=w"'),
        ("poisson", ROWS, {"errors": "robust"}, ""),
    ],
)
def test_errors_that_cannot_be_trusted_are_warned_of(family, frame, keys, warning):
    said = fit(dealt(frame, 2), config(family, **keys))[0].said.splitlines()
    said = [line for line in said if "with two sites" not in line and "the model" not in line]
    assert [warning in line for line in said] == [True] * bool(warning)


def test_a_failed_fit_in_a_fold_alone_does_not_lose_the_table():
    """One site has all of a ward, and without another the dose separates the classes."""
    dose = np.where(ILL, 1, -1) * ROWS.dose
    sites = [
        ROWS[ROWS.ward == "w"].assign(dose=dose),
        ROWS[ROWS.ward != "w"][::2].assign(dose=dose),
        ROWS[ROWS.ward != "w"][1::2],
    ]
    more = {"evaluation": {"by_site": True}, "privacy": {"site_totals": "shared"}}
    model, table = fit(sites, config("binomial") | more)
    np.testing.assert_allclose(table.estimate, pooled(pd.concat(sites), "binomial").params)
    assert "for 1 of the 3 folds, some terms separated the training rows" in model.said
    assert model.metrics_["rows"] == 240
