"""Exported SQL, on real databases, against `predict`."""

import itertools
import sqlite3
from contextlib import closing
from datetime import date, timedelta

import numpy as np
import pytest
from adbc_driver_manager import Error as PostgresqlError
from support.commands import ROOT, run
from support.exported_models import Database, model_of, stump, table_of
from support.tree_data import grown, patients

from p2p_gnb.errors import InputError
from p2p_gnb.output.export import sql, xgboost

KINDS = "naive-bayes", "logistic", "regression", "trees"
FEATURES = ["a", {"name": "k", "categories": ["u", "v", "w"], "reference": "v"}, "b"]
ROWS = {
    "a": [
        *np.random.default_rng(1).normal(size=70).tolist(),
        0.0,
        0.125,
        None,
        1e-320,
        3e38,
        -900.0,
    ],
    "k": ["u", "v", "w", None, "other"],
    "b": [1, 2, None, 7, 1, 3, 2],
}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def database(request):
    opened = Database(None if request.param == "sqlite" else request.getfixturevalue("server"))
    with closing(opened.connection):
        yield opened


def with_formula(formula, *others, **more):
    """A model that predicts the formula's value (-77 if missing), or one of its categories."""
    feature = {"name": "f", "formula": formula, **more}
    if "categories" in more:
        return model_of("logistic", [feature, *others])
    model = model_of("regression", [feature, *others], ())
    coefficients = [1.0] + [0.0] * (len(model.terms) - 1)
    fitted = {"coefficients": coefficients, "mean": [-77.0] * len(model.mean)}
    return model_of("regression", [feature, *others], (), intercept=0.0, **fitted)


@pytest.mark.parametrize(
    ("kind", "classes", "changes"),
    [
        *((kind, ("no", "yes"), {}) for kind in KINDS),
        *((kind, (0, 1), {"threshold": 0.3}) for kind in KINDS),
        *((k, (2, 5, 10), {"class_count": [4, 0, 9]}) for k in KINDS if k != "regression"),
        *((kind, (0, 1), {"class_count": [4, 0], "threshold": 0.5}) for kind in KINDS[1::2]),
        ("regression", ("no", "yes"), {"event": "no"}),
        ("regression", (), {}),
        ("regression", (), {"family": "poisson"}),
        ("regression", (), {"family": "poisson", "exposure": "b"}),
        ("naive-bayes", (0, 1), {"theta": [[0, 1], [1, 0]]}),  # a square too small to hold
        ("logistic", (0, 1, 2), {"weights": [[0.0] * 6] * 3}),  # a tie
        ("logistic", (0, 1), {"weights": [[0.0] * 6] * 2, "threshold": 0.5}),
        ("trees", (), {}),
        ("trees", (), {"rounds": 0}),
        ("cox", (0, 1), {}),
    ],
)
def test_every_predictor(database, kind, classes, changes):
    database.agrees(model_of(kind, FEATURES, classes, **changes), ROWS)


@pytest.mark.parametrize(
    ("kind", "classes", "changes"),
    [
        ("regression", (), {}),
        ("cox", (0, 1), {}),
        ("logistic", (0, 1, 2), {"left_out_categories": ["k=w"]}),
    ],
)
def test_splines_and_interactions(database, kind, classes, changes):
    terms = {"splines": {"a": [-1, 0, 0.5, 1.5]}, "interactions": [["a", "k"], ["b", "a"]]}
    model = model_of(kind, FEATURES, classes, **terms, **changes)
    database.agrees(model, ROWS | {"a": [*ROWS["a"][40:], None, None, 1e-99, 2e-29]})
    with pytest.raises(InputError, match="XGBoost takes only trees"):
        xgboost.dump(model)
    if kind != "cox":
        assert "splines or interactions" in model.equivalent().unlike


def test_a_spline_just_beyond_a_knot_does_not_underflow(database):
    database.agrees(model_of("regression", ["a"], (), splines={"a": [0, 1, 1e12]}), {"a": [1e-99]})


@pytest.mark.parametrize("outcome", ["two", "many", "number"])
def test_trees_that_a_run_grew_with_hostile_names(database, outcome):
    x, y, _ = patients(400, outcome)
    x["ward"] = x.ward + "'); DROP TABLE input; --\\"
    x.columns = ['a"ge', "dose; --", "größe %s", "select"]
    model = grown(x, y, model={"trees": 8})._model
    cells = x.dropna().iloc[:1].to_numpy().tolist() + x.to_numpy(object, na_value=None).tolist()
    database.agrees(model, dict(zip(x.columns, map(list, zip(*cells, strict=True)), strict=True)))


def test_the_deepest_trees_and_many_of_them(database):
    database.agrees(model_of("trees", FEATURES, rounds=1, depth=12), ROWS)
    database.agrees(model_of("trees", FEATURES, rounds=1100, depth=1), ROWS)


def test_a_split_sees_every_bit_of_a_number(database):
    near = [float(np.nextafter(i / 8, way)) for i in range(-16, 16) for way in (-9, i / 8, 9)]
    database.agrees(model_of("trees", ["a"], rounds=20), {"a": near})
    values = [0.0, 0.1, 2.35, 1 / 3, 123456.789e10]
    edges = [*values, *np.nextafter(values, np.inf).tolist()]
    database.agrees(model_of("trees", ["a"], trees=[*map(stump, edges)]), {"a": edges})


def test_postgresql_does_not_stop_to_compile_trees(server):
    with closing((database := Database(server)).connection):
        database.run("CREATE TEMP TABLE input AS SELECT generate_series(1, 50000) AS a")
        query = sql.select(model_of("trees", ["a"], rounds=100, depth=5), "input")
        database.run(  # the driver cannot fetch a plan itself
            "CREATE FUNCTION pg_temp.plan(query text) RETURNS SETOF text LANGUAGE plpgsql "
            "AS $$ BEGIN RETURN QUERY EXECUTE 'EXPLAIN ' || query; END $$"
        )
        _, plan = database.run(f"SELECT pg_temp.plan($${query}$$)")
    assert "JIT" not in str(plan)


def test_numbers_as_text(database):
    cells = [
        *("1", " 2.5 ", "-.5", "+3.", "1e1", "1.5E-2", "007", "-0", "\t4\r", "TRUE", "false"),
        *("", " ", None, "NA", "n/a", "NaN", "null", "#DIV/0!", ".", ".b", "\\N", "<NA>"),
        *("999", "999.0", "9.99e2", "-1", "-1.00", "?", "Not Known", "ÉCHEC", "1e99", "99.9"),
    ]
    feature = {"name": "a", "missing": ["999", "not known", "échec", "99.9"]}
    database.agrees(model_of("regression", [feature], (), ["-1", "?", "1e99"]), {"a": cells})


@pytest.mark.parametrize(
    ("cells", "declared"),
    [
        ([True, False, None], None),
        ([1, 0, 999, None], "BIGINT"),
        ([1.0, 0.1, 999.0, float("nan"), -0.0], None),
        ([1.0, 0.1, 999.0], "REAL"),
        ([1.0, 0.1, 999.0], "NUMERIC(9, 3)"),
        (["1", "0", "999"], "CHAR(80)"),
    ],
)
def test_any_type_of_column(database, cells, declared):
    features = ["a", {"name": "k", "categories": ["0", "1", "0.1"]}]
    model = model_of("logistic", features, missing=["999"])
    database.agrees(model, {"a": cells, "k": cells}, a=declared, k=declared)


CELLS = [
    *("1", "01", "1.0", "+1", "1,0", "1,000", "1.", "'1'", "10", "100.00", "0", "-0", "0.0", "00"),
    *("-1", "-01.50", "-1.5", "0.5", ".5", "0,50", "1e0", "2", "1-2", "1.2.3", "+", "'", "''"),
    *("true", "TRUE", "False", "a", "A", " a ", "'a'", "' A '", "b", "B", "M", "male", "MALE"),
    *("new york", "New   York", "new\tyork", "new\xa0york", "newyork", "\xa0b", "other", "z"),
    *(
        "été",
        "ÉTÉ",
        "Été",
        "e\u0301te\u0301",
        "E\u0301TE\u0301",
        "straße",
        "STRASSE",
        "МОСКВА",
        "東京",
    ),
    *("M\u2003", "\u202fa", "b\x0b", "\x851"),
    *("ΟΔΟΣ", "οδος", "m²", "M2", "2020-01-02", "2020-01-02 00:00:00", "", None, "NA", "none", "?"),
]


@pytest.mark.parametrize(
    "categories",
    [
        ["0", "1", "10", "100", "-1.5", "0.5"],
        ["1", "01", "a", "A", "'b'", "b"],
        ["false", "true"],
        {"false": ["1"], "true": ["2"]},
        {"0": ["1"], "1": ["2"]},
        {"male": ["M", "1"], "None": [], "unknown": ["", "?"]},
        ["New York", "Été", "Straße", "Москва", "東京", "ΟΔΟΣ", "m²", "2020-01-02", "a"],
    ],
)
def test_spellings_of_categories(database, categories):
    model = model_of("logistic", [{"name": "k", "categories": categories}], missing=["?"])
    database.agrees(model, {"k": CELLS})


@pytest.mark.parametrize(
    ("listed", "right", "refused"),
    [
        (["A", "B"], ["a", "Zürich", "大阪", "Ｚ"], ["Ａ", "ｂ", "𝐀"]),
        (["Ａ", "Ｂ"], ["Ａ", "a", "ｂ"], ["Ⓐ"]),
        (["1", "2"], ["01", "３"], ["１", "²"]),
        (["Straße", "x"], ["STRASSE", "straße", "Maße"], ["STRAẞE"]),
        (["New York", "x"], ["new\xa0york"], ["new\u2009york", "new\x0cyork"]),
        (["Été", "x"], ["E\u0301TE\u0301", "té", "Étè"], ["Éte\u0301"]),
        (["İzmir", "Iğdır"], ["İZMIR", "IZMIR", "izmir", "iğdır", "IĞDIR", "ığdır"], ["İZMİR"]),
        (["izmir", "5%"], ["IZMIR", "ızmır", "5%", "55%", "6%"], ["5％"]),
        (["Москва", "Казань"], ["МОСКВА", "Омск", "Тула"], []),
        (["한국", "x"], ["한국", "국", "일본"], ["한\u1100\u116e\u11a8"]),
    ],
)
def test_a_unicode_form_of_a_category_is_right_or_refused(database, listed, right, refused):
    model = model_of("logistic", [{"name": "k", "categories": listed}])
    assert database.refused(model, {"k": right + refused}) == [(cell,) for cell in refused]


@pytest.mark.parametrize("locale", ["tr-x-icu", "und-x-icu", "C.utf8"])
def test_the_locale_of_postgresql_changes_no_category(server, locale):
    with closing((database := Database(server)).connection):
        if not database.run(f"SELECT 1 FROM pg_collation WHERE collname = '{locale}'")[1]:
            pytest.skip(f"PostgreSQL has no collation {locale}")
        for listed in (["izmir", "x"], ["ızmır", "x"], ["İzmir", "x"]):
            model = model_of("logistic", [{"name": "k", "categories": listed}])
            cells = ["IZMIR", "İZMIR", "İzmir", "Izmir", "ızmır"]
            database.agrees(model, {"k": cells}, k=f'TEXT COLLATE "{locale}"')


@pytest.mark.parametrize(
    ("formula", "right", "refused"),
    [
        ("s == 'a'", ["A", "Zürich", "Straße", "女"], ["Ａ", "ＮＡ"]),
        ("s == '男'", ["男", "女"], ["㊚"]),
        ("missing(s)", ["José", "na", "2020-01-02"], ["ＮＡ", "-nan(ind)"]),
        ("s in ['a', 1000]", ["1e3", "1000.0", "12-34", "e"], ["1 000", "1,000", "１０００"]),
    ],
)
def test_text_in_a_formula_is_right_or_refused(database, formula, right, refused):
    found = database.refused(with_formula(formula), {"s": right + refused})
    assert found == [(cell,) for cell in refused]


def test_two_columns_of_text_are_compared_rightly_or_refused(database):
    right = [("É", "É"), ("É", "e"), ("Zürich", "Bern"), ("東京", "東京"), ("1,5", "1.5")]
    right += [("12345678901234567890", "12345678901234567891"), ("1 000", "a"), ("5%", "6%")]
    refused = [("É", "é"), ("x－y", "x-y"), ("1 000", "1000"), ("1e15", "1000000000000000")]
    s, t = zip(*right, *refused, strict=True)
    assert database.refused(with_formula("s == t"), {"s": s, "t": t}) == refused


@pytest.mark.parametrize(
    "feature",
    [
        {"name": "k", "categories": ["5", "0.3", "1000000", "0.00001", "1000000000000000"]},
        {"name": "f", "formula": "k in ['0.3', '1000000', '1000000000000000']"},
    ],
)
def test_a_code_that_a_database_prints_in_its_own_way_is_refused(database, feature):
    model = model_of("logistic", [feature])
    found = database.refused(model, {"k": [5.0, 7.0, 0.3, 1e6]}, k="REAL")
    assert found == ([] if database.is_sqlite else [(1e6,)])
    found = database.refused(model, {"k": [5.0, 1e6, 1e15, 0.1 + 0.2]})
    assert set(found) <= {(1e15,), (0.1 + 0.2,)}  # which of them depends on the digits printed
    database.agrees(model, {"k": [5, 1_000_000, 10**15]}, k="BIGINT")


def test_floats_in_a_formula_are_compared_as_numbers(database):
    model = with_formula("missing(a) + (a in ['x', 1000000])")
    database.agrees(model, {"a": [1e6, 1e15, 1e-7, 1 / 3, None]})
    database.agrees(model, {"a": [1e6, 2e6]}, a="REAL")


def misread_by_sqlite():
    with closing(sqlite3.connect(":memory:")) as connection:
        for digits in range(1, 100_000):
            cell = f"0.{digits:06}"
            if connection.execute("SELECT CAST(? AS REAL)", [cell]).fetchone() != (float(cell),):
                return cell
    pytest.skip("this SQLite reads such decimals exactly")


def test_a_decimal_that_sqlite_misreads_is_refused_only_on_a_limit(database):
    cell = misread_by_sqlite()
    for model in (
        with_formula(f"(a >= {cell}) + (a <= {cell})"),
        with_formula(f"a in [{cell}]"),
        model_of("regression", ["a"], (), missing=[cell]),
        model_of("trees", ["a"], trees=[stump(float(cell))]),
    ):
        found = database.refused(model, {"a": [cell, "0.5"]})
        assert found == ([(cell,)] if database.is_sqlite else [])
    database.agrees(with_formula("a >= 0.123456"), {"a": [cell, "0.123456"]})


@pytest.mark.parametrize(
    "cell",
    [
        "abc",
        "12abc",
        "1,5",
        "1 000",
        "-",
        "1e",
        "e5",
        "2020-01-02",
        "inf",
        "1e39",
        "0x10",
    ],
)
def test_a_cell_that_is_no_plain_number_gets_no_prediction(database, cell):
    database.load({"id": [1, 2], "a": [cell, "1"]})
    _, rows = database.run(sql.select(model_of("naive-bayes", ["a"]), "input", ["id"]))
    assert rows[0] == (1, None, None, None)
    assert None not in rows[1]


def test_a_long_number_is_never_cut_short(database):
    database.load({"a": ["0" * 70 + "12", " " * 62 + "12"]})
    for (found,) in database.run(sql.select(with_formula("a"), "input"))[1]:
        assert found in (12, None)


def test_an_exposure_of_zero_gets_no_prediction(database):
    database.load({"b": [0, -1]})
    model = model_of("regression", ["b"], (), family="poisson", exposure="b")
    assert database.run(sql.select(model, "input"))[1] == [(None,), (None,)]


EDGES = [0.0, 1.0, -1.0, 2.0, 7.0, -2.5, 0.5, 800.0, -800.0, 1e-200, 3e38, None]


@pytest.mark.parametrize(
    "formula",
    [
        *("a + b", "a - -b", "a * b", "a / b", "a ** b", "-a ** 2", "a / 0", "2 ** a", "1 / a / 2"),
        *("log(a)", "log(a * b)", "exp(a)", "sqrt(a)", "abs(+a)", "a + log(0)", "a * sqrt(4)"),
        *("a + exp(800)", "a + exp(-800)", "a + sqrt(-1)", "a + (1 in [1]) + missing(2)"),
        *("min(a, b, 1)", "max(a, b)", "(a < b) / ((a >= b) + (a <= 1) + (b > 1))"),
        *("a == b", "a != 2", "a in [1, -2.5]", "a not in [0]", "not a", "a and b", "a or b"),
        *("missing(a) or a > 1", "b > 1 and not missing(a)", "missing(a / b)", "missing(a)"),
    ],
)
def test_formulas_of_numbers(database, formula):
    a, b = zip(*itertools.product(EDGES, EDGES), strict=True)
    database.agrees(with_formula(formula), {"a": a, "b": b})


def test_integers_are_divided_as_numbers(database):
    database.agrees(with_formula("a / b + a * a"), {"a": [7, 2_000_000_000], "b": [2]})


SEX = {"name": "s", "categories": {"male": ["M", "1"], "female": ["F", "2"]}}
GRADE = {"name": "t", "categories": {"1": ["a"], "2": ["male"]}}
WORDS = ["M", "male", "f", "1", "1.0", "2", "2e0", "true", "a", "A ", "9", "9e0", "NA", None]


@pytest.mark.parametrize(
    ("formula", "others", "more"),
    [
        *((f, [], {}) for f in ("s == 'm'", "s in ['a', 1, 'NA']", "s != 'TRUE'", "s == t")),
        ("missing(s) + 2 * ('a' == 'A')", [], {}),
        *((f, [SEX], {}) for f in ("s == 'M'", "s not in ['female']", "missing(s)", "t == s")),
        *((f, [SEX, GRADE], {}) for f in ("s == t", "t != s", "t * 3", "t + s", "t", "t > 1")),
        ("missing(t) or t > s", [SEX, GRADE], {}),
        ("s == 'a'", [], {"categories": ["false", "true"]}),
        ("t / 2", [GRADE], {"categories": {"half": ["0.50"], "none": [""]}}),
        ("s", [SEX], {"categories": ["male", "x"]}),
        ("s", [], {"categories": ["1", "a"], "inputs": [{"name": "s", "missing": ["a"]}]}),
        ("g * 2", [{"name": "g", "formula": "s == 'a'", "categories": ["0", "1"]}], {}),
        ("g + 1", [{"name": "g", "formula": "3 * missing(s)"}], {}),
    ],
)
def test_formulas_of_text(database, formula, others, more):
    s, t = zip(*itertools.product(WORDS, WORDS), strict=True)
    database.agrees(with_formula(formula, *others, **more), {"s": s, "t": t})


DATES = [
    *("2024-01-31", "2024/02/29", " 2000-02-29 ", "1900-03-01", "1800-01-01", "2299-12-31"),
    *("20231231", "20240131.0", "202401311030", "20240131103015", "2024-01-31 10:30"),
    *("2024-01-31T23:59:59", "2024-01-31 10:30:15.25", "2024-01-31 10:30:15.123456789"),
    *("2024-01-31T10:30:15Z", "2024-01-31 10:30:15.5+01", "2024-01-31T10:30-05:30"),
    *("2024-01-31 00:00:00+0545", "", None, "NA", "1900-01-01", "1900-01-01 00:00:00", "0"),
]


def test_days_between_dates_of_every_form(database):
    a, b = zip(*itertools.product(DATES, DATES), strict=True)
    inputs = [{"name": name, "missing": ["1900-01-01", "0"]} for name in "ab"]
    database.agrees(with_formula("days(a, b)", inputs=inputs), {"a": a, "b": b})


def test_days_counts_every_day_of_the_calendar(database):
    first = [date(year, 1, 1) for year in (1899, 1999, 2023, 2099)]
    days = [str(day + timedelta(i)) for day in first for i in range(731)]
    database.agrees(with_formula("days('1970-01-01', a)"), {"a": days})


@pytest.mark.parametrize(
    ("cells", "declared"),
    [
        (["2024-01-31", "1969-07-20", None], "DATE"),
        (["2024-01-31 10:30:15.25", "2024-01-31 00:00:00", None], "TIMESTAMP"),
        (["2024-01-31 10:30:15+05:30", None], "TIMESTAMPTZ"),
        ([20240131, 20240131103015, None], "BIGINT"),
        ([20240131.0, 20240130.0, None], None),
        ([20240131, None], "NUMERIC(12, 2)"),
    ],
)
def test_days_in_any_type_of_column(database, cells, declared):
    database.agrees(with_formula("days(a, '2025-06-01 12:00')"), {"a": cells}, a=declared)


@pytest.mark.parametrize(
    ("formula", "others"),
    [
        ("days(20200101, max(a, b))", []),
        ("days('2020-01-01', '2021-01-01') + days(a, b)", []),
        ("days(a, b) > 30", ["a"]),
        ("days(a, b)", [{"name": "a", "categories": ["20240131", "20230101"]}]),
        ("days(g, b)", [{"name": "g", "formula": "min(a, b)"}]),
    ],
)
def test_days_of_any_operand(database, formula, others):
    table = {"a": [20240131, 20230101, None], "b": [20240301, None, 20191231, 20240229]}
    database.agrees(with_formula(formula, *others), table)


def test_a_cell_that_is_no_date_gets_no_prediction(database):
    cells = [
        *("01/02/2024", "2023-02-29", "1900-02-29", "2024-04-31", "2024-13-01", "2024-00-10"),
        *("20240100", "0000-01-01", "2024-1-5", "2024", "45000", "soon", "20240131.5", "2e7"),
        *("2024-01-31 24:00", "2024-01-31 10:60", "2024-01-31 10:30:60", "2024-01-31 10:30 PM"),
        *("2024-01-31 10:30:15.1.2", "2024-01-31 10:30+25", "2024-01-31Z", "２０２４-01-31"),
        *("1799-12-31", "2300-01-01", "9999-12-31"),
    ]
    database.load({"a": cells})
    _, rows = database.run(sql.select(with_formula("days('2020-01-01', a)"), "input", ["a"]))
    assert dict(rows) == dict.fromkeys(cells)
    database.load({"a": [20240131.5, 3e38, -20240131.0, 20240230.0]})
    _, rows = database.run(sql.select(with_formula("days('2020-01-01', +a)"), "input"))
    assert rows == [(None,)] * 4


def test_a_constant_that_is_no_date_is_refused():
    with pytest.raises(InputError, match="but that is not a date"):
        sql.select(with_formula("days('01/02/2024', a)"), "input")


def test_the_longest_formula(database):
    database.agrees(with_formula("a" + " - a" * 199), {"a": [3.0, 0.0]})


HOSTILE = [
    *('x"; DROP TABLE input; --', "it's", "back\\", "\\'; --", "100% %s :a ? $1", "two\nlines"),
    *("größe 東京", "v1", "step1", "t", "column1", "select", "a.b", "{0}", "é" * 40),
]


@pytest.mark.parametrize("table", ["step1", "STEP2", 'a"; b\\.c', "t"])
def test_hostile_names(database, table):
    features = [*HOSTILE, {"name": "prediction", "categories": HOSTILE}]
    rows = {name: [i / 4, None, -1.0] for i, name in enumerate(HOSTILE)} | {"prediction": HOSTILE}
    database.agrees(model_of("logistic", features, HOSTILE[:-1], HOSTILE[:4]), rows, table)


def test_a_backslash_is_no_escape_whatever_postgresql_is_set_to(server):
    model = model_of("logistic", [{"name": "k", "categories": HOSTILE}])
    with closing((database := Database(server)).connection):
        database.load({"k": HOSTILE})
        usual = database.run(query := sql.select(model, "input"))
        database.run("SET standard_conforming_strings = off")
        assert database.run(query) == usual


def test_the_query_has_no_percent_sign_for_a_driver_to_take_for_a_parameter():
    model = with_formula("days(a, b) + (s == 'x')", FEATURES[1])
    assert "%" not in sql.select(model, "input")


def test_as_many_features_as_the_manual_says_fit_in_a_query():
    numeric = [f"x{i}" for i in range(830)]
    categorical = [{"name": f"x{i}", "categories": ["0", "1"]} for i in range(550)]
    for features in (numeric, categorical):
        assert sql.select(model_of("logistic", features), "input")


def test_a_column_that_is_absent_is_an_error(database):
    database.load({"other": [1]})
    with pytest.raises((sqlite3.OperationalError, PostgresqlError), match="column"):
        database.run(sql.select(model_of("logistic", [FEATURES[1]]), "input"))


@pytest.mark.parametrize(
    ("features", "classes", "keep", "said"),
    [
        (["age", "Age"], "ab", [], 'could not tell "age" from "Age"'),
        (["é" * 32 + "a", "é" * 32 + "b"], "ab", [], "could not tell"),
        (["a"], "xX", [], 'could not tell "p_X" from "p_x"'),
        (["a"], "ab", ["prediction"], "could not tell"),
        (["a\0b"], "ab", [], "SQL cannot hold"),
        ([f"x{i}" for i in range(900)], "ab", [], "PostgreSQL allows 1,664"),
        (
            [{"name": n, "formula": f"{m}{' + 1' * 150}"} for n, m in ("fa", "gf")],
            "ab",
            [],
            "the limit for SQL is 250",
        ),
    ],
)
def test_what_a_database_cannot_take_is_refused(features, classes, keep, said):
    with pytest.raises(InputError, match=said):
        sql.select(model_of("logistic", features, classes), "input", keep)


def test_too_many_leaves_are_refused(monkeypatch):
    monkeypatch.setattr(sql, "MAX_TERMS", 47)
    with pytest.raises(InputError, match="48 terms or leaves"):
        sql.select(model_of("trees", FEATURES), "input")


def test_the_command_makes_a_view_that_joins_to_its_table(database):
    folder = ROOT / "tests/samples/2/regression"
    query = run("export", folder, "--to", "sql", "--table", "stays", "--keep", "id").stdout
    database.load(table_of({"id": [7, 8], "kind": ["u", "v"], "years": [2]}), "stays")
    database.run(f"CREATE TEMP VIEW expected AS {query}")
    _, rows = database.run("SELECT kind, prediction FROM stays JOIN expected USING (id)")
    assert dict(rows) == pytest.approx({"u": 3, "v": 9})
